//! Runs regions. A branch or an invoked body is a run of its own. A loop keeps one frame for all turns, and between
//! them only moves the addresses of the body's inputs from row to row.

use firesteel_ir::program::Buffer;
use firesteel_ir::{Bindings, BrokenIr, DType, Device, Element, Loop, Trips};

use super::{Frame, Memory, Slot};
use crate::control::Transfer;
use crate::executable::{Executable, Place};
use crate::shape::{Extents, Numbers};
use crate::{Host, Returned, Returns, RunError};

/// A loop lets other threads and signals in after this many turns, and again after as many more.
const TURNS_BETWEEN_POLLS: i64 = 256;
/// The stacks of a `while` have room for this many turns at first, and double when they are full.
const FIRST_CAPACITY: i64 = 4;

/// The memory behind one input of a loop's body.
struct Port<T> {
    input: Buffer,
    tensor: T,
    address: *mut u8,
    /// Of the input itself.
    extents: Extents,
    /// Elements from one turn's to the next's.
    pitch: i64,
}

impl<H: Host> Frame<'_, H> {
    pub(super) fn transfer(
        &self,
        transfer: &Transfer<H::Operator>,
        places: &[Place],
    ) -> Result<Returns<H::Tensor>, H::Error> {
        let mut operands = places.iter().map(|place| self.alias(place)).collect::<Result<Vec<_>, _>>()?;
        let body = match transfer {
            Transfer::Loop(body, looping) => return self.iterate(body, looping, operands),
            Transfer::Invoke(body) => body,
            Transfer::If { then, otherwise } => {
                let predicate = operands.pop().ok_or_else(|| misfit("a branch has no predicate"))?;
                // SAFETY: the tensor outlives the read.
                if unsafe { self.flag(&predicate)?.read() } != 0 { then } else { otherwise }
            }
        };
        let outputs = body.run(self.host, operands, &mut self.bindings.clone())?;
        Ok(outputs.into_iter().map(|tensor| Returned::Tensor { tensor, shared: false }).collect())
    }

    /// A tensor of its own for what a place shows.
    fn alias(&self, Place { buffer, window }: &Place) -> Result<H::Tensor, H::Error> {
        self.view(self.tensor(*buffer)?, window.as_ref().unwrap_or(&self.executable.buffers[*buffer].shape))
    }

    /// The one byte of a predicate.
    fn flag(&self, predicate: &H::Tensor) -> Result<*mut u8, H::Error> {
        match self.host.layout(predicate) {
            Some(real) if (real.dtype, real.device, real.sizes) == (DType::Bool, Device::Cpu, &[]) => {
                self.host.address(predicate, false)
            }
            _ => Err(misfit("a predicate is not one bool on the CPU").into()),
        }
    }

    /// Gives the stacks, and then how many turns a `while` took.
    fn iterate(
        &self,
        body: &Executable<H::Operator>,
        Loop { carried, scanned, trips }: &Loop,
        operands: Vec<H::Tensor>,
    ) -> Result<Returns<H::Tensor>, H::Error> {
        let (mut capacity, proceeds) = match trips {
            Trips::Counted { count, .. } => (count.evaluate(self.bindings).map_err(RunError::from)?, None),
            Trips::While => (FIRST_CAPACITY, Some(self.flag(&operands[0])?)),
        };
        let (mut bindings, first_stack): (Bindings, _) = (self.bindings.clone(), operands.len());
        let mut frame = Frame::new(body, self.host, &mut bindings);
        frame.arena = frame.allocate_arena();
        let mut ports = Vec::with_capacity(body.inputs.len());
        for (at, (&input, operand)) in body.inputs.iter().zip(operands).enumerate() {
            ports.push(frame.port(input, operand, (*carried..carried + scanned).contains(&at).then_some(capacity))?);
        }
        for &input in &body.inputs[first_stack..] {
            ports.push(frame.stack(input, capacity)?);
        }

        let mut turn = 0;
        // SAFETY: the first port keeps the predicate alive.
        while proceeds.map_or(turn < capacity, |flag| unsafe { flag.read() } != 0) {
            if turn == capacity {
                capacity *= 2;
                for port in &mut ports[first_stack..] {
                    let full = std::mem::replace(port, frame.stack(port.input, capacity)?);
                    self.host.copy(&frame.rows(port, turn)?, &full.tensor)?;
                }
            }
            let row = trips.row(turn, capacity);
            ports.iter().try_for_each(|port| frame.seat(port, row))?;
            frame.perform()?;
            frame.bindings.clone_from(self.bindings);
            turn += 1;
            if turn % TURNS_BETWEEN_POLLS == 0 {
                self.host.check_interrupt()?;
                self.host.expect_long_work();
            }
        }

        let mut returns = Returns::new();
        for port in ports.drain(first_stack..) {
            let tensor = if turn == capacity { port.tensor } else { frame.rows(&port, turn)? };
            returns.push(Returned::Tensor { tensor, shared: false });
        }
        returns.extend(proceeds.map(|_| Returned::Number(Element::int(DType::I64, turn))));
        Ok(returns)
    }

    /// Checks that `tensor` is of the input's declared type, or is so many `rows` of that type.
    fn port(&self, input: Buffer, tensor: H::Tensor, rows: Option<i64>) -> Result<Port<H::Tensor>, H::Error> {
        let declared = &self.executable.buffers[input];
        let extents = declared.shape.evaluate(self.bindings).map_err(RunError::from)?.into_owned();
        let real = self.host.layout(&tensor).ok_or_else(|| misfit("a loop's operand is not dense"))?;
        let outer = usize::from(rows.is_some());
        let fits = (real.dtype, real.device) == (declared.dtype, declared.device)
            && real.sizes.iter().eq(rows.iter().chain(&extents.sizes))
            && (rows == Some(0) || extents.has_strides(&real.strides[outer..]));
        if !fits {
            return Err(misfit("a loop's operand is not what its body was compiled for").into());
        }
        let pitch = if rows.is_some() && extents.span != Some(0) { real.strides[0] } else { 0 };
        let address = self.host.address(&tensor, declared.usage.written)?;
        Ok(Port { input, tensor, address, extents, pitch })
    }

    fn stack(&self, input: Buffer, rows: i64) -> Result<Port<H::Tensor>, H::Error> {
        let declared = &self.executable.buffers[input];
        let row = declared.shape.evaluate(self.bindings).map_err(RunError::from)?;
        let (sizes, strides) = stacked(&row, rows);
        self.port(input, self.host.allocate(declared.dtype, declared.device, &sizes, &strides)?, Some(rows))
    }

    /// The first rows of a stack.
    fn rows(&self, stack: &Port<H::Tensor>, count: i64) -> Result<H::Tensor, H::Error> {
        let (sizes, strides) = stacked(&stack.extents, count);
        self.host.view(&stack.tensor, 0, &sizes, &strides)
    }

    /// Gives an input its memory for one turn. Only a library needs that as a tensor.
    fn seat(
        &mut self,
        Port { input, tensor, address, extents, pitch }: &Port<H::Tensor>,
        row: i64,
    ) -> Result<(), H::Error> {
        let (declared, offset) = (&self.executable.buffers[*input], row * pitch);
        let memory = if declared.usage.escapes {
            Memory::Tensor(self.host.view(tensor, offset, &extents.sizes, &extents.strides)?)
        } else {
            Memory::Private { _block: None }
        };
        let address = address.wrapping_add(offset as usize * declared.dtype.bytes());
        self.slots[*input] = Some(Slot { address, memory });
        Ok(())
    }
}

/// The sizes and strides of `count` dense rows.
fn stacked(row: &Extents, count: i64) -> (Numbers, Numbers) {
    let after = |first: i64, rest: &[i64]| std::iter::once(first).chain(rest.iter().copied()).collect();
    (after(count, &row.sizes), after(row.sizes.iter().map(|&size| size.max(1)).product(), &row.strides))
}

#[cold]
fn misfit(problem: &str) -> RunError {
    BrokenIr(problem.into()).into()
}
