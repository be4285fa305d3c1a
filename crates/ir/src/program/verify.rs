//! Checks all that a program shows by itself, so that a loader need not trust whoever made it:
//!
//! - Each buffer is defined once, and used only until it is freed.
//! - A launch passes what its kernel takes, and no window is known to leave its buffer.
//! - A routine is well typed and writes none of its operands, and its prologue and its epilogue have their forms.
//! - A symbol that a step binds is not used before that step. Other symbols come from the caller.
//! - Nothing disturbs a batch, or work that was started and not yet waited for.
//! - Buffers that are alive together do not overlap in the arena.
//!
//! That it computes the right values is for the scheduler's check to prove.

use cranelift_entity::{EntitySet, SecondaryMap};
use rustc_hash::FxHashSet;

use super::{
    Access, Accesses, Batch, Buffer, Factor, Launch, Param, Program, Routine, Step, Stream, View, Window, arena,
};
use crate::kernel::{Action, Int, Write};
use crate::structured::{Convolution, Operation, Structured};
use crate::{BrokenIr, Call, Device, Effect, Outcome, Size, Symbol, TensorType, ensure};

impl Program {
    pub fn verify(&self) -> Result<(), BrokenIr> {
        self.kernels.iter().try_for_each(|kernel| kernel.verify())?;
        for (buffer, ty) in &self.buffers {
            ensure!(ty.opaque || ty.sizes.len() == ty.strides.len(), "{buffer} needs one stride for each size");
        }
        let calls = self.steps.iter().filter_map(|step| if let Step::Call(call) = step { Some(call) } else { None });
        crate::verify_regions(calls, Self::verify)?;
        // The later checks index by what this one has found in range.
        self.steps.iter().try_for_each(|step| self.verify_types(step))?;
        self.outputs.iter().try_for_each(|output| self.verify_view(output))?;
        self.verify_lifetimes()?;
        self.verify_symbols()?;
        self.verify_batches()?;
        self.verify_streams()?;
        arena::verify(self)
    }

    fn ty(&self, buffer: Buffer) -> Result<&TensorType, BrokenIr> {
        self.buffers.get(buffer).ok_or_else(|| BrokenIr(format!("{buffer} has no type")))
    }

    fn verify_types(&self, step: &Step) -> Result<(), BrokenIr> {
        match step {
            &Step::Allocate(buffer) => ensure!(!self.ty(buffer)?.opaque, "the opaque {buffer} is allocated"),
            &Step::Reuse { from, to } => {
                let (old, new) = (self.ty(from)?, self.ty(to)?);
                let fits = (old.dtype, old.device) == (new.dtype, new.device) && old.numel().may_equal(&new.numel());
                ensure!(fits, "{to} is a {new}, and reuses a {old}");
            }
            Step::Launch(launch) => self.verify_launch(launch)?,
            Step::Routine(routine) => self.verify_routine(routine)?,
            Step::Call(call) => {
                ensure!(call.effect != Effect::Async, "{} must be started and waited for", call.op);
                self.verify_call(call)?;
            }
            Step::Start { call, .. } => {
                ensure!(symbols_bound_by(step).next().is_none(), "{} gives a number before its wait", call.op);
                self.verify_call(call)?;
            }
            Step::Release(_) | Step::Batch(_) | Step::Wait(_) => {}
        }
        Ok(())
    }

    fn verify_launch(
        &self,
        Launch { kernel, device, name, buffers, params, failures }: &Launch,
    ) -> Result<(), BrokenIr> {
        let kernel = self.kernels.get(*kernel).ok_or_else(|| BrokenIr(format!("`{name}` has no kernel")))?;
        ensure!(buffers.len() == kernel.buffers.len(), "`{name}` takes {} buffers", kernel.buffers.len());
        ensure!(params.len() == kernel.params.len(), "`{name}` takes {} parameters", kernel.params.len());
        for (&buffer, &dtype) in buffers.iter().zip(&kernel.buffers) {
            let ty = self.ty(buffer)?;
            let fits = (ty.dtype.held_as(), ty.device) == (dtype, *device) && ty.is_addressable();
            ensure!(fits, "`{name}` takes {dtype} on {device}, and {buffer} is a {ty}");
        }
        for param in params {
            if let Param::Element { buffer, offset } = param {
                let ty = self.ty(*buffer)?;
                ensure!(ty.device == Device::Cpu && ty.is_native(), "the host cannot read an element of {buffer}");
                ensure!(may_hold(ty, offset, offset), "{buffer} has no element {offset}");
            }
        }
        for effect in &kernel.effects {
            match effect.action {
                Action::Check { code, .. } => {
                    ensure!((code as usize) < failures.len(), "`{name}` lacks failure {code}")
                }
                Action::Store { ref address, .. } => {
                    let stored = buffers[address.buffer];
                    let is_alone = buffers.iter().filter(|&&buffer| buffer == stored).count() == 1;
                    ensure!(is_alone, "`{name}` stores to {stored}, which it is given twice");
                }
            }
        }
        Ok(())
    }

    fn verify_routine(&self, Routine { structured, prologue, epilogue }: &Routine) -> Result<(), BrokenIr> {
        let (call, op) = (&structured.call, structured.call.op);
        structured.tensors().into_iter().try_for_each(|view| self.verify_view(view))?;
        ensure!(
            structured.is_well_typed(|view| view.type_in(&self.buffers[view.buffer])),
            "the routine of {op} is mistyped"
        );
        let mut written: Vec<Buffer> = call.tensor_results().map(|view| view.buffer).collect();
        if let Some(launch) = epilogue {
            self.verify_launch(launch)?;
            let kernel = &self.kernels[launch.kernel];
            let gives_matrix = matches!(
                structured.op,
                Operation::Product(_) | Operation::Convolution(Convolution { transposed: false, backward: false, .. })
            );
            let has_axes = kernel.rows.len() == 2 && kernel.spaces.iter().map(Vec::len).eq([1]);
            let assigns = kernel.stores().filter(|&(_, write)| write == Write::Assign).count() == kernel.effects.len();
            ensure!(
                gives_matrix && has_axes && assigns && !kernel.reduces_rows(),
                "`{}` is no epilogue of {op}",
                launch.name
            );
            written.extend(kernel.stores().map(|(address, _)| launch.buffers[address.buffer]));
        }
        if let Some(launch) = prologue {
            self.verify_prologue(structured, launch)?;
            ensure!(launch.buffers.iter().all(|read| !written.contains(read)), "{op} writes what its prologue reads");
        }
        // A product may add to its result, and so have that as its addend.
        let operands = call.operands();
        let adds_in_place = matches!(structured.op, Operation::Product(_))
            && matches!(operands[..], [addend, _, _] if call.tensor_results().eq([addend]));
        ensure!(
            operands[usize::from(adds_in_place)..].iter().all(|view| !written.contains(&view.buffer)),
            "{op} writes over what it reads"
        );
        Ok(())
    }

    fn verify_prologue(&self, structured: &Structured<View>, launch: &Launch) -> Result<(), BrokenIr> {
        self.verify_launch(launch)?;
        let is_prologue = || {
            let Operation::Product(product) = &structured.op else { return None };
            let (operands, kernel) = (structured.call.operands(), &self.kernels[launch.kernel]);
            let computed = Factor::computed_by(kernel, launch)?;
            let mut places = (0..operands.len()).filter(|&at| operands[at].buffer == computed);
            let at = places.next().filter(|&at| at + 2 >= operands.len() && places.next().is_none())?;
            let matrices = product.as_matrices(&structured.windows(&self.buffers))?;
            let factor = Factor::of(&matrices[at], &self.buffers[computed].numel())?;
            let count = |axes: &[Int]| axes.iter().map(|extent| extent.hint()).product::<i64>();
            let length = count(&kernel.spaces[0]) * kernel.effects.len() as i64;
            Some((count(&kernel.rows), length) == (factor.lines.hint(), factor.length.hint()))
        };
        ensure!(is_prologue() == Some(true), "`{}` is no prologue of {}", launch.name, structured.call.op);
        Ok(())
    }

    fn verify_call(&self, call: &Call<View>) -> Result<(), BrokenIr> {
        let operands = call.operands();
        operands.iter().try_for_each(|operand| self.verify_view(operand))?;
        let mut written = call.writes.iter().chain(call.through.iter().map(|through| &through.operand));
        ensure!(written.all(|&at| at < operands.len()), "{} writes an operand that it lacks", call.op);
        ensure!(call.tensor_results().all(|view| view.window.is_none()), "a result of {} is a window", call.op);
        Ok(())
    }

    fn verify_view(&self, View { buffer, window }: &View) -> Result<(), BrokenIr> {
        let ty = self.ty(*buffer)?;
        let Some(Window { offset, sizes, strides }) = window else { return Ok(()) };
        ensure!(sizes.len() == strides.len(), "a window on {buffer} needs one stride for each size");
        // The offset and the strides of an empty window mean nothing.
        if !ty.opaque && sizes.iter().all(|size| Size::ZERO.surely_lt(size)) {
            let runs_backwards = |(size, stride): (&Size, &Size)| *size != 1 && stride.surely_lt(&Size::ZERO);
            ensure!(!sizes.iter().zip(strides).any(runs_backwards), "a window on {buffer} has a negative stride");
            ensure!(may_hold(ty, offset, &(offset + reach(sizes, strides))), "a window leaves {buffer}");
        }
        Ok(())
    }

    fn verify_lifetimes(&self) -> Result<(), BrokenIr> {
        let mut lives = SecondaryMap::<Buffer, Life>::new();
        let inputs = self.inputs.iter().map(|&input| (input, Access::Define));
        for (buffer, access) in inputs.chain(self.steps.iter().flat_map(|step| self.accesses(step))) {
            self.ty(buffer)?;
            lives[buffer] = match (lives[buffer], access) {
                (Life::Undefined, Access::Define) | (Life::Live, Access::Read | Access::Write) => Life::Live,
                (Life::Live, Access::Free) => Life::Freed,
                (_, Access::Define) => return Err(BrokenIr(format!("{buffer} is defined twice"))),
                (Life::Undefined, _) => return Err(BrokenIr(format!("{buffer} is used before it is defined"))),
                (Life::Freed, _) => return Err(BrokenIr(format!("{buffer} is used after it is freed"))),
            };
        }
        let mut returned = EntitySet::new();
        for &View { buffer, .. } in &self.outputs {
            ensure!(lives[buffer] == Life::Live, "the output {buffer} is not alive");
            ensure!(returned.insert(buffer), "{buffer} is returned twice");
        }
        ensure!(self.stamps.is_sorted_by_key(|&(at, ..)| at), "the stamps are out of order");
        let inputs: FxHashSet<Buffer> = self.inputs.iter().copied().collect();
        for &(at, buffer, _) in &self.stamps {
            ensure!(at <= self.steps.len(), "a stamp of {buffer} comes after the end");
            ensure!(inputs.contains(&buffer) && lives[buffer] == Life::Live, "{buffer} is stamped, but no held input");
        }
        Ok(())
    }

    fn verify_symbols(&self) -> Result<(), BrokenIr> {
        let mut unbound: FxHashSet<Symbol> = self.steps.iter().flat_map(symbols_bound_by).collect();
        if unbound.is_empty() {
            return Ok(());
        }
        let (mut given, mut used) = (Vec::new(), Vec::new());
        self.inputs.iter().for_each(|&input| self.buffers[input].collect_symbols(&mut given));
        for step in &self.steps {
            given.drain(..).for_each(|symbol| _ = unbound.remove(&symbol));
            self.collect_symbols(step, &mut used, &mut given);
            if let Some(early) = used.drain(..).find(|symbol| unbound.contains(symbol)) {
                return Err(BrokenIr(format!("s{} is used before it is bound", early.id)));
            }
            given.extend(symbols_bound_by(step));
        }
        Ok(())
    }

    /// Adds the symbols that a step needs to `used`, and those in the types of a call's results to `given`.
    fn collect_symbols(&self, step: &Step, used: &mut Vec<Symbol>, given: &mut Vec<Symbol>) {
        for param in step.launches().flat_map(|launch| &launch.params) {
            match param {
                Param::Scalar(scalar) => scalar.collect_symbols(used),
                Param::Element { offset, .. } => offset.collect_symbols(used),
            }
        }
        let call = match step {
            &Step::Allocate(buffer) | &Step::Reuse { to: buffer, .. } => {
                return self.buffers[buffer].collect_symbols(used);
            }
            Step::Routine(routine) => &routine.structured.call,
            Step::Call(call) | Step::Start { call, .. } => call,
            _ => return,
        };
        call.collect_symbols(used);
        for Window { offset, sizes, strides } in call.operands().iter().filter_map(|view| view.window.as_ref()) {
            sizes.iter().chain(strides).chain([offset]).for_each(|size| size.collect_symbols(used));
        }
        call.tensor_results().for_each(|result| self.buffers[result.buffer].collect_symbols(given));
    }

    fn verify_batches(&self) -> Result<(), BrokenIr> {
        let mut steps = self.steps.iter();
        while let Some(step) = steps.next() {
            if let Step::Batch(batch) = *step {
                self.verify_batch(batch, &mut steps)?;
            }
        }
        Ok(())
    }

    /// Takes the steps up to the batch's last launch.
    fn verify_batch(&self, batch: Batch, steps: &mut std::slice::Iter<Step>) -> Result<(), BrokenIr> {
        let (mut launched, mut device) = (0, None);
        let (mut used, mut written) = (FxHashSet::default(), FxHashSet::default());
        ensure!(batch.launches > 0, "a batch is empty");
        while launched < batch.launches {
            let step = steps.next().ok_or_else(|| BrokenIr("a batch has too few launches".into()))?;
            match step {
                Step::Launch(launch) if launch.device != Device::Cpu => {
                    ensure!(*device.get_or_insert(launch.device) == launch.device, "a batch spans two devices");
                    launched += 1;
                }
                Step::Allocate(_) | Step::Reuse { .. } | Step::Launch(_) if !batch.unordered && !step.may_raise() => {}
                _ => return Err(BrokenIr("a batch is interrupted".into())),
            }
            if batch.unordered {
                let accesses = self.accesses(step);
                for &(buffer, access) in &accesses {
                    let others = if access == Access::Write { &used } else { &written };
                    ensure!(!others.contains(&buffer), "the launches of an unordered batch race on {buffer}");
                }
                used.extend(accesses.iter().map(|&(buffer, _)| buffer));
                written.extend(accesses.iter().filter(|pair| pair.1 == Access::Write).map(|&(buffer, _)| buffer));
            }
        }
        Ok(())
    }

    fn verify_streams(&self) -> Result<(), BrokenIr> {
        let mut in_flight: Vec<(Stream, Accesses)> = Vec::new();
        for step in &self.steps {
            for (stream, theirs) in &in_flight {
                for (buffer, access) in self.accesses(step) {
                    let races = |&(other, its): &(Buffer, Access)| {
                        other == buffer && (access, its) != (Access::Read, Access::Read)
                    };
                    ensure!(!theirs.iter().any(races), "{buffer} is touched before the wait for {stream}");
                }
            }
            match *step {
                Step::Start { stream, .. } => in_flight.push((stream, self.accesses(step))),
                Step::Wait(stream) => {
                    ensure!(in_flight.iter().any(|pair| pair.0 == stream), "nothing was started on {stream}");
                    in_flight.retain(|pair| pair.0 != stream);
                }
                _ => {}
            }
        }
        in_flight.first().map_or(Ok(()), |(stream, _)| Err(BrokenIr(format!("{stream} is never waited for"))))
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Life {
    #[default]
    Undefined,
    Live,
    Freed,
}

fn symbols_bound_by(step: &Step) -> impl Iterator<Item = Symbol> {
    let results = if let Step::Call(call) | Step::Start { call, .. } = step { &call.results[..] } else { &[] };
    results.iter().filter_map(|result| if let Outcome::Symbol(symbol) = *result { Some(symbol) } else { None })
}

/// From the first element of an array that has some to its last.
fn reach(sizes: &[Size], strides: &[Size]) -> Size {
    Size::dot(&sizes.iter().map(|size| size - 1).collect::<Vec<_>>(), strides)
}

/// False only if `first` or `last` is known to lie outside the buffer: guards may make unlike sizes equal.
fn may_hold(ty: &TensorType, first: &Size, last: &Size) -> bool {
    !first.surely_lt(&Size::ZERO) && !reach(&ty.sizes, &ty.strides).surely_lt(last)
}
