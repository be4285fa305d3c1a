//! Runs a program as the CUDA graphs that [`Graphs`] asks for, if it can be captured. `firesteel._run.replay` makes them.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, PoisonError};

use firesteel_cuda::graphs::{self, Captured, Graphs};
use firesteel_ir::program::{Program, Step, View};
use firesteel_ir::{Arg, Bindings, Call, Device, aten, builtin};
use firesteel_libtorch::cuda;
use firesteel_ops::{Capture, facts};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::{MutexExt, PyOnceLock};
use pyo3::types::{PyCFunction, PyDict, PyTuple};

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

type Object<'py> = Bound<'py, PyAny>;

/// Python knows the class only so that tests can drive it without a GPU.
#[pyclass(frozen, module = "firesteel._core")]
pub(super) struct Replayer {
    /// Locked until a replay is queued, and its outputs are held.
    graphs: Mutex<Graphs<Py<PyAny>>>,
    module: Py<PyModule>,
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
                Step::Routine(_) => capturable = false,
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
        Self::new(py, ordinal, written, drops, family.finish()).map(Some)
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
        let as_function = || {
            let (loaded, bindings) = (loaded.clone(), bindings.clone());
            let run = move |args: &Bound<'_, PyTuple>, _: Option<&Bound<'_, PyDict>>| -> PyResult<Vec<Py<PyAny>>> {
                let outputs = loaded.run(args.py(), args.get_item(0)?.extract()?, &mut bindings.clone())?;
                Ok(outputs.into_iter().map(Bound::unbind).collect())
            };
            Ok(PyCFunction::new_closure(py, None, None, run)?.into_any())
        };
        match self.replay(py, &as_function, &inputs, key)? {
            Some(outputs) => outputs.extract(),
            None => loaded.run(py, inputs, bindings),
        }
    }

    /// The outputs, unless the call is to run without a graph. `run` gives the program as a function of a list.
    fn replay<'py>(
        &self,
        py: Python<'py>,
        run: &dyn Fn() -> PyResult<Object<'py>>,
        inputs: &[Object<'py>],
        mut key: Key,
    ) -> PyResult<Option<Object<'py>>> {
        static CONTEXTS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        let context = self.module.bind(py).call_method1(intern!(py, "context"), (self.ordinal,))?;
        if context.is_none() {
            return Ok(None);
        }
        // Each is known by the address of the first that equalled it.
        let contexts = CONTEXTS.get_or_init(py, || PyDict::new(py).unbind()).bind(py);
        contexts.call_method1(intern!(py, "setdefault"), (&context, &context))?.as_ptr().hash(&mut key);
        let addresses = inputs.iter().map(|input| TensorRef::of(input).map_or(0, TensorRef::data_ptr)).collect();
        let mut graphs = self.graphs.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let graph = graphs.choose(&key.0, &Replay { py, replayer: self, run, inputs, addresses })?;
        graph.map(|graph| graph.bind(py).call_method1(intern!(py, "replay"), (inputs,))).transpose()
    }
}

#[pymethods]
impl Replayer {
    #[new]
    fn new(py: Python<'_>, ordinal: u8, written: Vec<usize>, drops: bool, family: u64) -> PyResult<Self> {
        let (graphs, module) = (Graphs::new(ordinal, written, family), py.import("firesteel._run.replay")?);
        Ok(Self { graphs: Mutex::new(graphs), module: module.unbind(), ordinal, drops })
    }

    #[classattr]
    const MOST_FURTHER_BYTES: usize = graphs::MOST_FURTHER_BYTES;

    fn __call__<'py>(&self, run: &Object<'py>, inputs: Vec<Object<'py>>, sizes: &Object<'py>) -> PyResult<Object<'py>> {
        let key = Key(sizes.to_string().into_bytes());
        self.replay(run.py(), &|| Ok(run.clone()), &inputs, key)?.map_or_else(|| run.call1((inputs,)), Ok)
    }
}

struct Replay<'a, 'py> {
    py: Python<'py>,
    replayer: &'a Replayer,
    run: &'a dyn Fn() -> PyResult<Object<'py>>,
    inputs: &'a [Object<'py>],
    addresses: Vec<usize>,
}

impl graphs::Call for Replay<'_, '_> {
    type Graph = Py<PyAny>;
    type Error = PyErr;

    fn addresses(&self) -> &[usize] {
        &self.addresses
    }

    fn is_dense(&self, input: usize) -> bool {
        TensorRef::of(&self.inputs[input]).and_then(TensorRef::layout).is_some_and(|layout| layout.is_dense())
    }

    fn is_free(&self, graph: &Py<PyAny>) -> PyResult<bool> {
        graph.bind(self.py).call_method0(intern!(self.py, "is_free"))?.is_truthy()
    }

    fn capture(&self, staged: &[usize]) -> PyResult<Option<Captured<Py<PyAny>>>> {
        let Replayer { module, ordinal, drops, .. } = self.replayer;
        let args = ((self.run)()?, self.inputs, staged, *drops, *ordinal);
        let captured: Option<_> = module.bind(self.py).call_method1("capture", args)?.extract()?;
        Ok(captured.map(|(graph, outputs, bytes)| Captured { graph, outputs, bytes }))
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
