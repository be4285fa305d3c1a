//! Hands the runs of a program to `firesteel._run.replay`, which captures them as CUDA graphs, if they can be captured.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use firesteel_ir::program::{Program, Step, View};
use firesteel_ir::{Arg, Bindings, Call, Device, aten, builtin};
use firesteel_libtorch::cuda;
use firesteel_ops::{Capture, facts};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCFunction, PyDict, PyTuple};

use super::{Loaded, TensorRef};
use crate::convert::Raise;

fn is_capturable(call: &Call<View>) -> bool {
    let mut hosted = false;
    call.args.iter().for_each(|arg| arg.for_each_leaf(&mut |leaf| hosted |= matches!(leaf, Arg::Host(_))));
    let is_zero = |arg: &Arg<View>| matches!(arg, Arg::Scalar(it) if it.as_const().is_some_and(|it| !it.is_true()));
    match facts(call.op).capture {
        Capture::Unknown => false,
        Capture::Safe => !hosted,
        Capture::WithoutDropout { rate_at } => !hosted && call.args.get(rate_at).is_none_or(is_zero),
    }
}

pub(super) struct Replayer {
    graphs: Py<PyAny>,
    ordinal: u8,
    /// Whether the program has a dropout, whose numbers depend on how its operand is aligned.
    drops: bool,
}

impl Replayer {
    /// `None` for a program that touches the CPU or a second GPU, or may wait for the GPU or run the user's code.
    pub fn of(py: Python<'_>, program: &Program) -> PyResult<Option<Self>> {
        let reserved = program.steps.iter().flat_map(|step| match step {
            Step::Call(call) if call.op == builtin::reserve_draws => {
                call.tensor_results().map(|view| view.buffer).collect()
            }
            _ => Vec::new(),
        });
        // What a reservation leaves on the CPU holds for every replay.
        let reserved: HashSet<_> = reserved.collect();
        let types = || program.buffers.iter().filter(|(buffer, _)| !reserved.contains(buffer)).map(|(_, ty)| ty);
        let Some(device @ Device::Cuda(ordinal)) = types().next().map(|ty| ty.device) else { return Ok(None) };
        let mut capturable = types().all(|ty| ty.device == device && !ty.opaque);
        let (mut written, mut works) = (Vec::new(), false);
        let mut family = DefaultHasher::new();
        for step in &program.steps {
            match step {
                Step::Call(call) if call.op == builtin::reserve_draws => continue,
                Step::Call(call) | Step::Start { call, .. } => {
                    capturable &= is_capturable(call);
                    call.op.hash(&mut family);
                    written.extend(call.writes.iter().map(|&at| call.operands()[at].buffer));
                }
                Step::Launch(launch) => {
                    launch.name.hash(&mut family);
                    written.extend(program.kernels[launch.kernel].stores().map(|(to, _)| launch.buffers[to.buffer]));
                }
                Step::Allocate(_) | Step::Reuse { .. } | Step::Release(_) | Step::Batch(_) | Step::Wait(_) => continue,
            }
            works = true;
        }
        if !(capturable && works) {
            return Ok(None);
        }
        written.sort_unstable();
        let written: Vec<usize> =
            (0..program.inputs.len()).filter(|&at| written.binary_search(&program.inputs[at]).is_ok()).collect();
        let drops = program.steps.iter().any(
            |step| matches!(step, Step::Call(call) if matches!(call.op, builtin::reserve_draws | aten::native_dropout)),
        );
        let arguments = (ordinal, written, drops, family.finish());
        let graphs = py.import("firesteel._run.replay")?.call_method1("Replayer", arguments)?.unbind();
        Ok(Some(Self { graphs, ordinal, drops }))
    }

    /// No size of such a program depends on data, so the run binds nothing that the caller needs.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        loaded: &Arc<Loaded>,
        inputs: Vec<Bound<'py, PyAny>>,
        bindings: &mut Bindings,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        // A graph would keep the multiprocessors of the context that it was captured in.
        if cuda::is_in_green_context(self.ordinal).map_err(Raise::raise)? {
            return loaded.run(py, inputs, bindings);
        }
        let Some(key) = key(&inputs, bindings, self.drops) else { return loaded.run(py, inputs, bindings) };
        let (loaded, bindings) = (loaded.clone(), bindings.clone());
        let run = move |args: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| -> PyResult<Vec<Py<PyAny>>> {
            let outputs = loaded.run(args.py(), args.get_item(0)?.extract()?, &mut bindings.clone())?;
            Ok(outputs.into_iter().map(Bound::unbind).collect())
        };
        self.graphs
            .bind(py)
            .call1((PyCFunction::new_closure(py, None, None, run)?, inputs, PyBytes::new(py, &key.0)))?
            .extract()
    }
}

/// Keeps all that is hashed into it, so equal keys mean equal calls.
struct Key(Vec<u8>);

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

/// `None` unless every input is a plain array.
fn key(inputs: &[Bound<'_, PyAny>], bindings: &Bindings, by_alignment: bool) -> Option<Key> {
    let mut key = Key(Vec::new());
    bindings.hash(&mut key);
    for input in inputs {
        let tensor = TensorRef::of(input)?;
        let layout = tensor.layout().filter(|layout| !layout.lazy)?;
        let misalignment = (by_alignment && layout.dtype.is_float()).then(|| tensor.data_ptr() % 16);
        (layout.sizes, layout.strides, misalignment).hash(&mut key);
    }
    Some(key)
}
