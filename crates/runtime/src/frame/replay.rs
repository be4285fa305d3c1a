//! Runs a span: plainly at first, then while recording it, and from then on from its [`Tape`].

use cranelift_entity::SecondaryMap;
use firesteel_cuda::graph::{Node, Sink};
use firesteel_cuda::{Launch, Stream};
use firesteel_ir::program::Buffer;

use super::capture::{Attempt, Blocks, Site};
use super::{Frame, Memory, Slot, Words, dead};
use crate::executable::Action;
use crate::kernels::KernelCall;
use crate::replay::{
    Allocation, Block, Form, Kernels, Key, Libraries, Library, Op, Place, Segment, Shelf, Span, Tape, Turn, Work,
};
use crate::shape::span;
use crate::{Host, Layout, Performer, Returned, RunError, Watched};

/// A tape forgets its libraries' captures when it has this many, or so many for each op if that is more.
const MOST_CAPTURES: usize = 1024;
const MOST_CAPTURES_FOR_AN_OP: usize = 8;

/// The memory of one replay.
struct Holdings<T> {
    addresses: SecondaryMap<Block, u64>,
    /// By the first block of each allocation.
    tensors: Vec<Option<T>>,
}

impl<'r, H: Host> Frame<'r, H> {
    pub(super) fn run_span(&mut self, span: &'r Span, shelf: &Shelf) -> Result<(), H::Error> {
        let end = span.steps.end;
        let Some(site) = self.site(span)? else { return self.advance_to(end) };
        let symbols = span.symbols.iter().map(|&it| self.bindings.get(it).ok().map(|value| value.bits)).collect();
        let (stream, settings) = (site.stream, site.libraries.settings);
        let key = Key { stream, thread: std::thread::current().id(), settings, symbols };
        let tapes = match shelf.take(&key) {
            Turn::Run => return self.advance_to(end),
            Turn::Record { is_first_try } => self.record_span(&site, span, is_first_try)?,
            Turn::Replay(mut tapes) => self.replay_span(&site, end, &mut tapes)?.then_some(tapes),
        };
        shelf.put(key, tapes);
        self.advance_to(end)
    }

    /// Says whether the tapes are worth keeping. If not, it may have stopped early.
    fn replay_span(&mut self, site: &Site<'r, H>, end: usize, tapes: &mut [Tape]) -> Result<bool, H::Error> {
        for tape in tapes {
            if !self.admits(site, tape)? || !self.replay_watched(site, tape)? {
                return Ok(false);
            }
            self.advance_to(end.min(tape.end + 1))?;
        }
        Ok(true)
    }

    fn site(&self, span: &'r Span) -> Result<Option<Site<'r, H>>, H::Error> {
        let (ordinal, gpu) = (span.ordinal, span.backend.device());
        let (Some(capturer), Some(graphs)) = (self.host.capturer(), gpu.graphs()) else { return Ok(None) };
        if tracing::enabled!(tracing::Level::TRACE) {
            return Ok(None);
        }
        let stream = Stream(self.host.cuda_stream(ordinal)?);
        // SAFETY: the host's current stream is alive.
        if !unsafe { graphs.can_launch_on(stream) } {
            return Ok(None);
        }
        let libraries = match span.calls_a_library {
            true => capturer.libraries(ordinal)?,
            false => Libraries { settings: self.host.deterministic()?.into(), workspace: 0 },
        };
        Ok(Some(Site { ordinal, stream, gpu, graphs, capturer, libraries, insists: span.insists }))
    }

    pub(super) fn array_on<'t>(&self, site: &Site<'r, H>, tensor: &'t H::Tensor) -> Option<Layout<'t>> {
        let is_whole = |it: &Layout<'_>| span(it.sizes, it.strides).is_some_and(|span| span <= it.capacity.max(0));
        self.host.layout(tensor).filter(|it| it.device == site.device() && !it.lazy && is_whole(it))
    }

    /// Also of a buffer that is not addressed.
    pub(super) fn address_of(&self, buffer: Buffer) -> Result<u64, H::Error> {
        let address = match self.slot(buffer)? {
            Slot { address, memory: Memory::Tensor(tensor) } if address.is_null() => {
                self.host.address(tensor, self.executable.buffers[buffer].usage.written)?
            }
            slot => slot.address,
        };
        Ok(address.addr() as u64)
    }

    fn admits(&self, site: &Site<'r, H>, tape: &Tape) -> Result<bool, RunError> {
        for (buffer, form) in &tape.guards {
            let tensor = self.tensor(*buffer)?;
            let holds = match form {
                Some(form) => self.array_on(site, tensor).is_some_and(|real| form.describes(&real)),
                None => site.capturer.is_undefined(tensor),
            };
            if !holds {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn replay_watched(&mut self, site: &Site<'r, H>, tape: &mut Tape) -> Result<bool, H::Error> {
        let (host, is_watched, mut is_sound) = (self.host, self.is_watched, true);
        if tape.ops.is_empty() {
            return Ok(true);
        }
        let mut work = || self.replay(site, tape).map(|sound| is_sound = sound);
        let step =
            Watched { performer: Performer::Routine, name: "replay", buffers: &[], shapes: &[], structured: None };
        if is_watched { host.watch(step, &mut work) } else { work() }?;
        Ok(is_sound)
    }

    /// Does all the tape's work, and says whether the tape is worth keeping.
    fn replay(&mut self, site: &Site<'r, H>, tape: &mut Tape) -> Result<bool, H::Error> {
        let (mut memory, mut is_sound) = (self.enter(tape)?, true);
        let (mut arguments, mut moved, mut misses) = (Vec::new(), 0, 0);
        for Segment { ops, allocations, releases, graph } in &mut tape.segments {
            let ops = &mut tape.ops[ops.clone()];
            self.next = ops[0].step();
            self.host.check_interrupt()?;
            // The driver makes us wait when the GPU is far behind.
            self.host.expect_long_work();
            for (Form { dtype, sizes, strides, .. }, blocks) in &*allocations {
                let tensor = self.host.allocate(*dtype, site.device(), sizes, strides)?;
                let address = self.host.address(&tensor, true)?.addr() as u64;
                blocks.iter().for_each(|&block| memory.addresses[block] = address);
                memory.tensors[blocks[0].as_u32() as usize] = Some(tensor);
            }
            let (blocks, mut is_ready) = (Blocks { extents: &tape.blocks, addresses: &memory.addresses }, is_sound);
            for (link, op) in ops.iter_mut().enumerate() {
                self.gather(site, op, blocks, &mut arguments)?;
                if !is_ready || op.arguments.as_ref() == Some(&arguments) {
                    continue;
                }
                match self.nodes(site, &mut op.work, blocks, &arguments, &mut misses)? {
                    Attempt::Made(nodes) => {
                        moved += 1;
                        graph.replace(link, nodes);
                        op.arguments = Some(arguments.clone());
                    }
                    Attempt::Refused => (is_ready, is_sound) = (false, false),
                    Attempt::Postponed => is_ready = false,
                }
            }
            // SAFETY: every node was made for the present addresses of its blocks, which are freed in stream order.
            if !(is_ready && unsafe { graph.launch(site.gpu, site.stream, site.insists) }.map_err(RunError::from)?) {
                is_sound &= !is_ready;
                ops.iter().try_for_each(|op| self.perform_directly(site, &op.work, blocks))?;
            }
            for &block in &*releases {
                match tape.blocks[block].entry {
                    Some(buffer) => self.slots[buffer] = None,
                    None => memory.tensors[block.as_u32() as usize] = None,
                }
            }
        }
        self.leave(site, tape, memory)?;
        self.next = tape.end;
        tracing::debug!(ops = tape.ops.len(), graphs = tape.segments.len(), moved, captured = misses, "replayed");
        Ok(is_sound && tape.account(misses))
    }

    fn enter(&mut self, tape: &Tape) -> Result<Holdings<H::Tensor>, H::Error> {
        tape.numbers.iter().for_each(|&(symbol, value)| self.bindings.set(symbol, value));
        let mut addresses = SecondaryMap::with_capacity(tape.blocks.len());
        for &(block, buffer) in &tape.entries {
            addresses[block] = self.address_of(buffer)?;
        }
        Ok(Holdings { addresses, tensors: tape.blocks.keys().map(|_| None).collect() })
    }

    fn leave(&mut self, site: &Site<'r, H>, tape: &Tape, mut memory: Holdings<H::Tensor>) -> Result<(), H::Error> {
        let host = self.host;
        for (buffer, exit) in &tape.exits {
            let Some((owner, form)) = exit else {
                self.slots[*buffer] = Some(self.slot_of(*buffer, site.capturer.undefined(), false)?);
                continue;
            };
            let held = &mut memory.tensors[owner.as_u32() as usize];
            if let Some(entry) = tape.blocks[*owner].entry {
                match self.slots[entry].take().ok_or_else(|| dead(entry))? {
                    Slot { memory: Memory::Tensor(tensor), .. } => *held = Some(tensor),
                    private => {
                        self.slots[*buffer] = Some(private);
                        continue;
                    }
                }
            }
            let base = held.take().ok_or_else(|| dead(*buffer))?;
            let is_itself = !tape.shared.contains(owner) && form.place.offset == 0;
            let tensor = if is_itself && host.layout(&base).is_some_and(|real| form.describes(&real)) {
                base
            } else {
                let offset = (form.place.offset / form.dtype.bytes()) as i64;
                host.view(held.insert(base), offset, &form.sizes, &form.strides)?
            };
            self.slots[*buffer] = Some(self.slot_of(*buffer, tensor, false)?);
        }
        Ok(())
    }

    pub(super) fn kernel_call(&self, step: usize) -> &'r KernelCall {
        let Action::Launch(call) = &self.executable.actions[step] else { unreachable!("a tape names its own steps") };
        call
    }

    /// Finds what [`Op::arguments`] should be now.
    fn gather(
        &self,
        site: &Site<'r, H>,
        op: &Op,
        blocks: Blocks<'_>,
        arguments: &mut Vec<u64>,
    ) -> Result<(), RunError> {
        arguments.clear();
        arguments.extend(op.blocks.iter().map(|&block| blocks.addresses[block]));
        arguments.extend(matches!(op.work, Work::Library(_)).then_some(site.libraries.workspace));
        for call in op.late.iter().map(|&step| self.kernel_call(step)) {
            for &(position, dtype) in &call.late {
                arguments.push(self.param(&call.launch.params[position], dtype)?);
            }
        }
        Ok(())
    }

    pub(super) fn bind_kernels(
        &self,
        kernels: &Kernels,
        addresses: &SecondaryMap<Block, u64>,
    ) -> Result<Vec<Launch<'r>>, H::Error> {
        let bind = |(step, places): &(usize, Vec<Place>)| {
            let (call, mut params) = (self.kernel_call(*step), Words::new());
            self.params(call, &mut params)?;
            let buffers: Words<u64> = places.iter().map(|it| addresses[it.block] + it.offset as u64).collect();
            call.cuda.as_ref().expect("a span's kernels are on a GPU").bind(self.host, &buffers, &params)
        };
        kernels.launches.iter().map(bind).collect()
    }

    fn nodes(
        &self,
        site: &Site<'r, H>,
        work: &mut Work,
        blocks: Blocks<'_>,
        arguments: &[u64],
        misses: &mut usize,
    ) -> Result<Attempt<Vec<Node>>, H::Error> {
        match work {
            Work::Kernels(kernels) => {
                let (launches, mut nodes) = (self.bind_kernels(kernels, blocks.addresses)?, Vec::new());
                let (scratch, room) =
                    kernels.scratch.map_or((0, 0), |it| (blocks.addresses[it], blocks.extents[it].bytes));
                // Another alignment may have chosen another tiling.
                if Launch::scratch_for(&launches, kernels.unordered) > room {
                    return Ok(Attempt::Refused);
                }
                // SAFETY: nothing runs.
                unsafe { Launch::issue(&launches, kernels.unordered, scratch, &mut Sink::Nodes(&mut nodes)) }
                    .map_err(RunError::from)?;
                Ok(Attempt::Made(nodes))
            }
            Work::Library(Library { step, operands, recipe, requests, captures }) => {
                if !captures.contains_key(arguments) {
                    let lend =
                        |&it: &Block| Allocation { address: blocks.addresses[it], bytes: blocks.extents[it].bytes };
                    let lent: Vec<_> = requests.iter().map(lend).collect();
                    // SAFETY: a capture queues nothing.
                    let tensors = unsafe { self.borrow(site, operands.iter().map(Option::as_ref), blocks)? };
                    match self.capture(site, *step, &tensors, Some(&lent))? {
                        Attempt::Made((captured, same)) if same == *recipe => {
                            captures.insert(arguments.to_vec(), captured)
                        }
                        Attempt::Postponed => return Ok(Attempt::Postponed),
                        _ => return Ok(Attempt::Refused),
                    };
                    *misses += 1;
                }
                Ok(Attempt::Made(vec![Node::Library(captures[arguments].clone())]))
            }
        }
    }

    /// Does an op's work without a graph, and leaves its results where the tape expects them.
    #[cold]
    fn perform_directly(&self, site: &Site<'r, H>, work: &Work, blocks: Blocks<'_>) -> Result<(), H::Error> {
        match work {
            Work::Kernels(kernels) => {
                let launches = self.bind_kernels(kernels, blocks.addresses)?;
                // SAFETY: the blocks have the sizes of the recorded buffers, and are freed in stream order.
                unsafe { crate::cuda::issue(self.host, site.ordinal, &launches, kernels.unordered) }
            }
            Work::Library(Library { step, operands, recipe, requests, .. }) => {
                // SAFETY: the blocks are freed in stream order.
                let tensors = unsafe { self.borrow(site, operands.iter().map(Option::as_ref), blocks)? };
                for (returned, form) in self.call_on(*step, &tensors)?.iter().zip(&recipe.results) {
                    if let (Returned::Tensor { tensor, .. }, Some(form @ Form { place: Some((request, offset)), .. })) =
                        (returned, form)
                        // One that is on the CPU is an unread seed, and copying it would wait for the GPU.
                        && self.host.layout(tensor).is_none_or(|real| real.device == site.device())
                    {
                        let form = form.at(Place { block: requests[*request], offset: *offset });
                        // SAFETY: as above.
                        self.copy_elements(&unsafe { self.borrow(site, [Some(&form)], blocks)? }[0], tensor)?;
                    }
                }
                Ok(())
            }
        }
    }
}

impl Tape {
    /// Notes a replay that captured so many calls. Says whether addresses come back often enough for replays to pay.
    fn account(&mut self, misses: usize) -> bool {
        (self.replays, self.misses) = (self.replays + 1, self.misses + misses);
        if self.misses <= MOST_CAPTURES.max(MOST_CAPTURES_FOR_AN_OP * self.ops.len()) {
            return true;
        }
        let mut calls = 0;
        for op in &mut self.ops {
            if let Work::Library(library) = &mut op.work {
                library.captures.clear();
                calls += 1;
            }
        }
        2 * std::mem::take(&mut self.misses) < std::mem::take(&mut self.replays) * calls
    }
}
