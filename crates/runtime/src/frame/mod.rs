//! One run of an executable: the memory that each buffer has now, and the steps that change it.

mod admit;
mod capture;
mod control;
mod failure;
mod record;
mod replay;
mod streams;
mod watched;

use admit::Origin;
use cranelift_entity::PrimaryMap;
use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::catch_out_of_memory;
use firesteel_ir::program::{Arena, Buffer, Param};
use firesteel_ir::{Bindings, BrokenIr, DType, Device, Element, Outcome, Size};
use smallvec::SmallVec;
use streams::Started;

use crate::cuda::Queue;
use crate::executable::{Action, Callee, Executable, LibraryCall, Place};
use crate::kernels::KernelCall;
use crate::memory::Block;
use crate::routines::{Operand, Routine};
use crate::shape::{Extents, Shape};
use crate::{Host, Resolved, Returned, Returns, RunError};

/// Kernels with fewer points than this end within microseconds.
const LONG_KERNEL_POINTS: i64 = 1 << 14;

type Words<T> = SmallVec<[T; 16]>;

struct Frame<'r, H: Host> {
    executable: &'r Executable<H::Operator>,
    host: &'r H,
    bindings: &'r mut Bindings,
    slots: PrimaryMap<Buffer, Option<Slot<H::Tensor>>>,
    /// Overwritten inputs that had to be copied, each with the caller's tensor and our copy.
    write_backs: Vec<(Buffer, H::Tensor, H::Tensor)>,
    /// Outputs as their library gave them, where kernels needed a copy.
    originals: Vec<(Buffer, H::Tensor)>,
    queue: Queue<'r>,
    started: Vec<Started<'r, H>>,
    arena: Option<Block>,
    /// The position of the step that is next, or is under way.
    next: usize,
    is_watched: bool,
}

struct Slot<T> {
    /// Of the first element. Null unless the buffer is addressed.
    address: *mut u8,
    memory: Memory<T>,
}

enum Memory<T> {
    Tensor(T),
    /// Only kernels see it.
    Private {
        /// `None` if it is in the arena, or belongs to the loop that runs this frame.
        _block: Option<Block>,
    },
}

impl<O> Executable<O> {
    /// Runs the program, and drops each input after its last use. Any number of runs may be under way at once.
    ///
    /// A symbol without a value in `bindings` gets it from the first input or result that has it as a size or stride.
    /// An input that the program overwrites must not overlap another.
    pub fn run<H: Host<Operator = O>>(
        &self,
        host: &H,
        inputs: Vec<H::Tensor>,
        bindings: &mut Bindings,
    ) -> Result<Vec<H::Tensor>, H::Error> {
        Frame::new(self, host, bindings).run(inputs)
    }
}

impl<'r, H: Host> Frame<'r, H> {
    fn new(executable: &'r Executable<H::Operator>, host: &'r H, bindings: &'r mut Bindings) -> Self {
        let slots = executable.buffers.values().map(|_| None).collect();
        Self {
            executable,
            host,
            bindings,
            slots,
            write_backs: Vec::new(),
            originals: Vec::new(),
            queue: Queue::default(),
            started: Vec::new(),
            arena: None,
            next: 0,
            is_watched: host.is_watched() || tracing::enabled!(tracing::Level::TRACE),
        }
    }

    fn run(mut self, inputs: Vec<H::Tensor>) -> Result<Vec<H::Tensor>, H::Error> {
        let executable = self.executable;
        if inputs.len() != executable.inputs.len() {
            let message = format!("expected {} input tensors, got {}", executable.inputs.len(), inputs.len());
            return Err(RunError::Mismatch(message).into());
        }
        // The strides of one input may be in terms of the sizes of a later one.
        executable.inputs.iter().zip(&inputs).for_each(|(&buffer, tensor)| self.bind(buffer, tensor));
        for (position, (&buffer, tensor)) in executable.inputs.iter().zip(inputs).enumerate() {
            self.admit(buffer, tensor, Origin::Input(position), false)?;
        }
        self.arena = self.allocate_arena();
        self.perform()?;
        self.write_back()?;
        executable.outputs.iter().map(|output| self.take_output(output)).collect()
    }

    fn perform(&mut self) -> Result<(), H::Error> {
        let executable = self.executable;
        self.next = 0;
        let outcome = catch_out_of_memory(|| {
            for (span, shelf) in &executable.spans {
                self.advance_to(span.steps.start)?;
                self.run_span(span, shelf)?;
            }
            self.advance_to(executable.actions.len())
        });
        if let Err(error) = outcome.unwrap_or_else(|refusal| Err(RunError::from(refusal).into())) {
            let failed = self.next.min(executable.actions.len() - 1);
            self.abandon(&executable.actions[..failed], &executable.actions[failed]);
            return Err(error);
        }
        Ok(())
    }

    /// Performs the steps before `end`, one by one.
    fn advance_to(&mut self, end: usize) -> Result<(), H::Error> {
        for action in &self.executable.actions[self.next..end] {
            if self.is_watched { self.step_watched(action) } else { self.step(action) }?;
            self.next += 1;
        }
        Ok(())
    }

    fn advance(&mut self) -> Result<(), H::Error> {
        self.advance_to(self.next + 1)
    }

    fn write_back(&self) -> Result<(), H::Error> {
        self.write_backs.iter().try_for_each(|(_, theirs, ours)| self.copy_elements(theirs, ours))
    }

    /// The threads for work on this many elements.
    fn begin_work(&self, elements: i64) -> Result<&'r dyn ThreadPool, H::Error> {
        if elements >= LONG_KERNEL_POINTS {
            self.host.check_interrupt()?;
            self.host.expect_long_work();
        }
        Ok(self.host.threads_for(elements))
    }

    fn step(&mut self, action: &'r Action<H::Operator>) -> Result<(), H::Error> {
        match *action {
            Action::Allocate(buffer) => self.slots[buffer] = Some(self.allocate(buffer)?),
            Action::Release(buffer) => self.slots[buffer] = None,
            Action::Reuse { from, to, reshape } => {
                let mut slot = self.slots[from].take().ok_or_else(|| dead(from))?;
                if let (true, Memory::Tensor(tensor)) = (reshape, &slot.memory) {
                    slot.memory = Memory::Tensor(self.view(tensor, &self.executable.buffers[to].shape)?);
                }
                self.slots[to] = Some(slot);
            }
            Action::Launch(ref call) => self.launch(call)?,
            Action::Routine(ref routine) => self.routine(routine)?,
            Action::Call(ref call) => self.admit_results(call, self.call(call)?)?,
            Action::Start(stream, ref call) => self.start(stream, call)?,
            Action::Wait(stream) => self.wait(stream)?,
            Action::Batch(batch) => self.queue.batch = Some(batch),
            Action::Item { buffer, ref offset, symbol } => {
                let value = self.element(buffer, offset)?;
                symbol.into_iter().for_each(|symbol| self.bindings.set(symbol, value));
            }
        }
        Ok(())
    }

    /// Without it, each buffer is allocated by itself, and any error comes from there.
    fn allocate_arena(&self) -> Option<Block> {
        let bytes = self.executable.arena.as_ref()?.evaluate(self.bindings).ok()?;
        if (0..=Arena::MOST_BYTES).contains(&bytes) { Block::new(bytes as usize) } else { None }
    }

    fn allocate(&self, buffer: Buffer) -> Result<Slot<H::Tensor>, H::Error> {
        let declared = &self.executable.buffers[buffer];
        if let (Some(arena), Some(offset)) = (&self.arena, &declared.offset) {
            let offset = offset.evaluate(self.bindings).map_err(RunError::from)?;
            let address = arena.address().wrapping_offset(offset as isize);
            return Ok(Slot { address, memory: Memory::Private { _block: None } });
        }
        let extents = declared.shape.evaluate(self.bindings).map_err(RunError::from)?;
        if declared.usage.escapes || declared.device != Device::Cpu {
            return self.slot_of(buffer, self.allocate_tensor(buffer, &extents)?, true);
        }
        let bytes = extents.span.and_then(|span| (span as usize).checked_mul(declared.dtype.bytes()));
        let block = bytes.and_then(Block::new).ok_or_else(|| RunError::Allocation(extents.sizes.to_vec()))?;
        Ok(Slot { address: block.address(), memory: Memory::Private { _block: Some(block) } })
    }

    fn allocate_tensor(&self, buffer: Buffer, extents: &Extents) -> Result<H::Tensor, H::Error> {
        let declared = &self.executable.buffers[buffer];
        extents.span.ok_or_else(|| RunError::Allocation(extents.sizes.to_vec()))?;
        self.host.allocate(declared.dtype, declared.device, &extents.sizes, &extents.strides)
    }

    fn allocate_declared(&self, buffer: Buffer) -> Result<H::Tensor, H::Error> {
        let extents = self.executable.buffers[buffer].shape.evaluate(self.bindings).map_err(RunError::from)?;
        self.allocate_tensor(buffer, &extents)
    }

    /// `tensor` must have the buffer's declared type if the buffer is addressed.
    fn slot_of(&self, buffer: Buffer, tensor: H::Tensor, for_writing: bool) -> Result<Slot<H::Tensor>, H::Error> {
        let addressed = self.executable.buffers[buffer].usage.addressed;
        let address = if addressed { self.host.address(&tensor, for_writing)? } else { std::ptr::null_mut() };
        Ok(Slot { address, memory: Memory::Tensor(tensor) })
    }

    /// Adds the addresses and the parameters of a launch.
    #[inline]
    fn arguments(
        &self,
        call: &KernelCall,
        buffers: &mut Words<*mut u8>,
        params: &mut Words<u64>,
    ) -> Result<(), RunError> {
        for &buffer in &call.launch.buffers {
            buffers.push(self.slot(buffer)?.address);
        }
        self.params(call, params)
    }

    #[inline]
    fn params(&self, call: &KernelCall, params: &mut Words<u64>) -> Result<(), RunError> {
        call.words.iter().for_each(|&word| params.push(word));
        for &(position, dtype) in &call.late {
            params[position] = self.param(&call.launch.params[position], dtype)?;
        }
        Ok(())
    }

    fn launch(&mut self, call: &'r KernelCall) -> Result<(), H::Error> {
        let (launch, mut buffers, mut params) = (&call.launch, Words::new(), Words::new());
        self.arguments(call, &mut buffers, &mut params)?;
        if let Some(cuda) = &call.cuda {
            // SAFETY: as below, and a verified program releases nothing within a batch, and has no race in one.
            return unsafe { cuda.launch(self.host, &buffers, &params, &mut self.queue) };
        }
        let points = call.extents.iter().fold(1i64, |points, extent| points.saturating_mul(extent.value(&params)));
        let threads = self.begin_work(points)?;
        // SAFETY: a checked program keeps its kernels within the declared types of their buffers, and every buffer was
        // allocated with that type or admitted as having it.
        match unsafe { self.executable.kernels.launch(launch, &buffers, &params, threads) }.map_err(RunError::from)? {
            Some(fault) => Err(RunError::from_fault(fault, launch, self.bindings).into()),
            None => Ok(()),
        }
    }

    fn routine(&self, routine: &Routine) -> Result<(), H::Error> {
        let factor = routine.prologue.as_ref().map(|&(_, factor)| factor);
        let address = |buffer| match Some(buffer) == factor {
            true => Ok(std::ptr::null_mut()),
            false => self.slot(buffer).map(|slot| slot.address),
        };
        let (mut sources, mut words) = (Words::new(), Words::new());
        if let Some((call, _)) = &routine.prologue {
            call.launch.buffers.iter().try_for_each(|&buffer| address(buffer).map(|it| sources.push(it)))?;
            self.params(call, &mut words)?;
        }
        let mut operands = SmallVec::<[Operand; 4]>::new();
        for &(buffer, ref shape) in &routine.tensors {
            let extents = shape.evaluate(self.bindings).map_err(RunError::from)?;
            let prologue = (Some(buffer) == factor).then_some((&sources[..], &words[..]));
            operands.push(Operand { address: address(buffer)?, extents, prologue });
        }
        let threads = self.begin_work(operands.iter().filter_map(|operand| operand.extents.span).max().unwrap_or(0))?;
        if let Some(((call, epilogue), product)) = routine.epilogue.as_ref().zip(routine.body.as_product()) {
            let (mut buffers, mut params) = (Words::new(), Words::new());
            self.arguments(call, &mut buffers, &mut params)?;
            let epilogue = epilogue.bind(&buffers, &params);
            // SAFETY: as below and as for a launch, and an epilogue is free to run part by part.
            return Ok(unsafe { product.multiply(&operands, threads, &|part| epilogue.run(part)) }?);
        }
        // SAFETY: a checked program keeps its windows within their buffers, each of which was allocated with its declared
        // type or admitted as having it.
        Ok(unsafe { routine.body.run(&operands, self.bindings, threads) }?)
    }

    fn param(&self, param: &Param, dtype: DType) -> Result<u64, RunError> {
        let value = match param {
            Param::Scalar(scalar) => scalar.evaluate(self.bindings)?,
            Param::Element { buffer, offset } => self.element(*buffer, offset)?,
        };
        Ok(if value.dtype == dtype { value.bits } else { value.cast(dtype).bits })
    }

    /// Reads from an addressed CPU buffer.
    fn element(&self, buffer: Buffer, offset: &Size) -> Result<Element, RunError> {
        let declared = &self.executable.buffers[buffer];
        let (offset, span) = (offset.evaluate(self.bindings)?, declared.shape.evaluate(self.bindings)?.span);
        if !(0..span.unwrap_or(0)).contains(&offset) || declared.device != Device::Cpu || declared.dtype.is_foreign() {
            return Err(BrokenIr(format!("cannot read element {offset} of {buffer}")).into());
        }
        let (width, mut bytes) = (declared.dtype.bytes(), [0; 8]);
        // SAFETY: the element is within the buffer, and a native element has at most 8 bytes.
        unsafe { self.slot(buffer)?.address.add(offset as usize * width).copy_to(bytes.as_mut_ptr(), width) };
        Ok(Element::from_bits(declared.dtype, u64::from_le_bytes(bytes)))
    }

    fn call(&self, call: &LibraryCall<H::Operator>) -> Result<Returns<H::Tensor>, H::Error> {
        self.host.check_interrupt()?;
        if let Callee::Regions(transfer) = &call.callee {
            return self.transfer(transfer, &call.operands);
        }
        let mut windows = SmallVec::<[Option<H::Tensor>; 8]>::new();
        for place in &call.operands {
            windows.push(self.window(place)?);
        }
        let mut operands = SmallVec::<[&H::Tensor; 8]>::new();
        for (place, window) in call.operands.iter().zip(&windows) {
            operands.push(window.as_ref().map_or_else(|| self.tensor(place.buffer), Ok)?);
        }
        self.invoke(call, &operands)
    }

    /// The tensor that a place stands for, if it is not the buffer's own.
    fn window(&self, Place { buffer, window }: &Place) -> Result<Option<H::Tensor>, H::Error> {
        window.as_ref().map(|window| self.view(self.tensor(*buffer)?, window)).transpose()
    }

    fn invoke(&self, call: &LibraryCall<H::Operator>, operands: &[&H::Tensor]) -> Result<Returns<H::Tensor>, H::Error> {
        match (&call.callee, &call.results[..]) {
            (Callee::Library(Resolved::Fills(operator)), &[Outcome::Tensor(buffer)]) => {
                let tensor = self.allocate_declared(buffer)?;
                let all: SmallVec<[_; 4]> = operands.iter().copied().chain([&tensor]).collect();
                self.host.call(operator, &all, self.bindings)?;
                drop(all);
                Ok(SmallVec::from_iter([Returned::Tensor { tensor, shared: false }]))
            }
            (Callee::Library(resolved), _) => self.host.call(resolved.operator(), operands, self.bindings),
            (Callee::Regions(_), _) => unreachable!("a region is no library's"),
        }
    }

    fn take_output(&mut self, Place { buffer, window }: &Place) -> Result<H::Tensor, H::Error> {
        if let Some(window) = window {
            return self.view(self.tensor(*buffer)?, window);
        }
        if let Some(at) = self.originals.iter().position(|(original, _)| original == buffer) {
            return Ok(self.originals.swap_remove(at).1);
        }
        match self.slots[*buffer].take() {
            Some(Slot { memory: Memory::Tensor(tensor), .. }) => Ok(tensor),
            _ => Err(dead(*buffer).into()),
        }
    }

    fn view(&self, base: &H::Tensor, shape: &Shape) -> Result<H::Tensor, H::Error> {
        let extents = shape.evaluate(self.bindings).map_err(RunError::from)?;
        // The offset of an empty window means nothing, and may lie outside the memory.
        let offset = if extents.span == Some(0) { 0 } else { extents.offset };
        self.host.view(base, offset, &extents.sizes, &extents.strides)
    }

    fn slot(&self, buffer: Buffer) -> Result<&Slot<H::Tensor>, RunError> {
        self.slots[buffer].as_ref().ok_or_else(|| dead(buffer))
    }

    fn tensor(&self, buffer: Buffer) -> Result<&H::Tensor, RunError> {
        match &self.slot(buffer)?.memory {
            Memory::Tensor(tensor) => Ok(tensor),
            Memory::Private { .. } => Err(dead(buffer)),
        }
    }
}

#[cold]
fn dead(buffer: Buffer) -> RunError {
    BrokenIr(format!("buffer {buffer} is used while it has no tensor")).into()
}
