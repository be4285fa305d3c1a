//! Runs a [`Program`] on real bytes, with fresh memory poisoned and every access checked.

use std::collections::BTreeMap;
use std::ops::Range;

use firesteel_ir::program::{Buffer, Factor, Launch, Param, Program, Step, Stream, View};
use firesteel_ir::{Bindings, BrokenIr, Call, DType, Element, ensure};

use crate::prim::Results;
use crate::{Library, RunError, Tensor, evaluate_sizes, indices, kernel, structured};

const POISON: u8 = 0x7b;

/// `bindings` must hold every symbol that no call binds.
pub fn interpret(
    program: &Program,
    inputs: &[Tensor],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Results, RunError> {
    let mut inputs = inputs.to_vec();
    Ok(Results { outputs: interpret_in_place(program, &mut inputs, bindings, library)?, inputs })
}

/// As [`interpret`], and leaves in `inputs` what the caller finds there, also after a failure.
pub fn interpret_in_place(
    program: &Program,
    inputs: &mut [Tensor],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Vec<Tensor>, RunError> {
    RunError::unless_real(program.buffers.values())?;
    let mut machine =
        Machine { program, bindings, memory: BTreeMap::new(), places: BTreeMap::new(), started: Vec::new() };
    for (&buffer, tensor) in program.inputs.iter().zip(&*inputs) {
        machine.allocate(buffer)?;
        machine.write(&whole(buffer), tensor)?;
    }
    let outcome = program.steps.iter().try_for_each(|step| machine.step(step, library));
    for (&buffer, tensor) in program.inputs.iter().zip(inputs) {
        if machine.memory.contains_key(&buffer) {
            *tensor = machine.read(&whole(buffer))?;
        }
    }
    outcome?;
    program.outputs.iter().map(|view| machine.read(view)).collect()
}

fn whole(buffer: Buffer) -> View {
    View { buffer, window: None }
}

struct Machine<'a> {
    program: &'a Program,
    bindings: &'a mut Bindings,
    memory: BTreeMap<Buffer, Vec<u8>>,
    /// The bytes of the arena that live buffers have.
    places: BTreeMap<Buffer, Range<i64>>,
    /// What started calls will have written by their waits, and no sooner.
    started: Vec<(Stream, &'a View, Tensor)>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, step: &'a Step, library: &mut Library) -> Result<(), RunError> {
        match step {
            Step::Allocate(buffer) => self.allocate(*buffer)?,
            Step::Reuse { from, to } => {
                let bytes = self.take(*from)?;
                self.memory.insert(*to, bytes);
                let place = self.places.remove(from);
                self.places.extend(place.map(|place| (*to, place)));
            }
            Step::Release(buffer) => {
                self.take(*buffer)?;
                self.places.remove(buffer);
            }
            Step::Launch(launch) => self.launch(launch)?,
            Step::Routine(routine) => {
                let (op, call) = (&routine.structured.op, &routine.structured.call);
                let mut factor = None;
                if let Some(launch) = &routine.prologue {
                    factor = Factor::computed_by(&self.program.kernels[launch.kernel], launch);
                    factor.into_iter().try_for_each(|factor| self.allocate(factor))?;
                    self.launch(launch)?;
                }
                let type_of = |view: &View| view.type_in(&self.program.buffers[view.buffer]);
                let types: Vec<_> = call.results.iter().map(|result| result.map(type_of)).collect();
                let results =
                    self.apply(call, &mut |call, bindings| structured::evaluate(op, call, &types, bindings, library))?;
                call.tensor_results().zip(&results).try_for_each(|(view, tensor)| self.write(view, tensor))?;
                factor.into_iter().try_for_each(|factor| self.take(factor).map(drop))?;
                routine.epilogue.iter().try_for_each(|launch| self.launch(launch))?;
            }
            Step::Call(call) => {
                self.call(call, library)?.iter().try_for_each(|(view, tensor)| self.write(view, tensor))?;
            }
            Step::Start { stream, call } => {
                let writes = self.call(call, library)?;
                self.started.extend(writes.into_iter().map(|(view, tensor)| (*stream, view, tensor)));
            }
            Step::Wait(stream) => {
                let writes: Vec<_> = self.started.extract_if(.., |(own, ..)| own == stream).collect();
                writes.iter().try_for_each(|(_, view, tensor)| self.write(view, tensor))?;
            }
            Step::Batch(_) => {}
        }
        Ok(())
    }

    fn dtype(&self, buffer: Buffer) -> DType {
        self.program.buffers[buffer].dtype
    }

    /// The view's sizes, and the offset of each of its elements.
    fn offsets(&self, view: &View) -> Result<(Vec<i64>, Vec<usize>), RunError> {
        let ty = &self.program.buffers[view.buffer];
        let (sizes, strides) = view.window.as_ref().map_or((&ty.sizes, &ty.strides), |w| (&w.sizes, &w.strides));
        let start = view.window.as_ref().map_or(Ok(0), |window| window.offset.evaluate(self.bindings))?;
        let (sizes, strides) = (evaluate_sizes(sizes, self.bindings)?, evaluate_sizes(strides, self.bindings)?);
        let offset = |index: Vec<i64>| start + index.iter().zip(&strides).map(|(at, by)| at * by).sum::<i64>();
        let offsets = indices(&sizes).map(|index| offset(index) as usize).collect();
        Ok((sizes, offsets))
    }

    fn allocate(&mut self, buffer: Buffer) -> Result<(), RunError> {
        let span = self.offsets(&whole(buffer))?.1.into_iter().max().map_or(0, |last| last + 1);
        let (bytes, arena) = (span * self.dtype(buffer).bytes(), &self.program.arena);
        self.memory.insert(buffer, vec![POISON; bytes]);
        if let Some(offset) = arena.offsets.get(&buffer) {
            let start = offset.evaluate(self.bindings)?;
            let end = start + bytes as i64;
            ensure!(0 <= start && end <= arena.bytes.evaluate(self.bindings)?, "{buffer} leaves the arena");
            let is_clear = |other: &Range<i64>| other.end.min(end) <= other.start.max(start);
            ensure!(self.places.values().all(is_clear), "{buffer} overlaps a live buffer in the arena");
            self.places.insert(buffer, start..end);
        }
        Ok(())
    }

    fn take(&mut self, buffer: Buffer) -> Result<Vec<u8>, BrokenIr> {
        self.memory.remove(&buffer).ok_or_else(|| BrokenIr(format!("{buffer} does not exist")))
    }

    fn element(&self, buffer: Buffer, offset: usize) -> Result<Element, BrokenIr> {
        let dtype = self.dtype(buffer);
        let bytes = self.memory.get(&buffer).and_then(|bytes| bytes.chunks(dtype.bytes()).nth(offset));
        let bytes = bytes.ok_or_else(|| BrokenIr(format!("{buffer} has no element {offset}")))?;
        Ok(Element::from_bits(dtype, bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))))
    }

    fn read(&self, view: &View) -> Result<Tensor, RunError> {
        let (sizes, offsets) = self.offsets(view)?;
        let elements = offsets.into_iter().map(|offset| self.element(view.buffer, offset)).collect::<Result<_, _>>()?;
        Ok(Tensor { dtype: self.dtype(view.buffer), sizes, elements })
    }

    fn write(&mut self, view: &View, tensor: &Tensor) -> Result<(), RunError> {
        let ((sizes, offsets), width) = (self.offsets(view)?, tensor.dtype.bytes());
        ensure!((&sizes, self.dtype(view.buffer)) == (&tensor.sizes, tensor.dtype), "{} has another type", view.buffer);
        let mut bytes = self.take(view.buffer)?;
        for (offset, element) in offsets.into_iter().zip(&tensor.elements) {
            bytes[offset * width..][..width].copy_from_slice(&element.bits.to_le_bytes()[..width]);
        }
        self.memory.insert(view.buffer, bytes);
        Ok(())
    }

    fn launch(&mut self, launch: &Launch) -> Result<(), RunError> {
        let word = |param: &Param| -> Result<u64, RunError> {
            Ok(match param {
                Param::Scalar(scalar) => scalar.evaluate(self.bindings)?.bits,
                Param::Element { buffer, offset } => {
                    self.element(*buffer, offset.evaluate(self.bindings)? as usize)?.bits
                }
            })
        };
        let params = launch.params.iter().map(word).collect::<Result<Vec<_>, _>>()?;
        let mut buffers = launch.buffers.iter().map(|&buffer| self.take(buffer)).collect::<Result<Vec<_>, _>>()?;
        let faults = kernel::interpret(&self.program.kernels[launch.kernel], &mut buffers, &params)?;
        self.memory.extend(launch.buffers.iter().copied().zip(buffers));
        let Some(fault) = faults.first() else { return Ok(()) };
        let (failure, _) = &launch.failures[fault.code as usize];
        let message = failure.describe(fault.witness, failure.bound.evaluate(self.bindings)?);
        Err(RunError::Raised { kind: failure.kind, message })
    }

    fn apply(&mut self, call: &Call<View>, library: &mut Library) -> Result<Vec<Tensor>, RunError> {
        let views = call.operands();
        let operands = views.iter().map(|view| self.read(view)).collect::<Result<Vec<_>, _>>()?;
        let mut operands = operands.iter();
        let mut given = call.with_operands(|_| operands.next().expect("one for each view"));
        let placeholder = Tensor::from_f64(DType::Bool, &[0], &[]);
        given.results = call.results.iter().map(|result| result.map(|_| &placeholder)).collect();
        crate::control::call(&given, self.bindings, library)
    }

    /// Gives what the call writes, and where.
    fn call(&mut self, call: &'a Call<View>, library: &mut Library) -> Result<Vec<(&'a View, Tensor)>, RunError> {
        let (views, results) = (call.operands(), self.apply(call, library)?);
        for result in call.tensor_results() {
            self.allocate(result.buffer)?;
        }
        let targets = call.tensor_results().chain(call.writes.iter().map(|&at| views[at]));
        Ok(targets.zip(results).collect())
    }
}
