//! Exported models in Python: what `firesteel.export` and `firesteel.load` give.

mod tree;
mod weights;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use firesteel_driver::Driver;
use firesteel_ir::program::Program;
use firesteel_ir::{Device, OpId};
use firesteel_model::{Argument, DimRange, Error, Library, Linker, Model, Recorded, Runner, Signature};
use pyo3::exceptions::{PyOSError, PyTypeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};

use self::tree::Structure;
use crate::call::link;
use crate::convert::{Object, Raise, Unsupported, catch_panic, device_from_py, device_to_py};
use crate::host::{self, TensorRef};
use crate::record::RecordedTrace;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ExportedModel>()?;
    module.add_class::<Structure>()?;
    module.add_function(wrap_pyfunction!(tree::structure_of, module)?)?;
    module.add_function(wrap_pyfunction!(export, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)
}

impl Raise for Error {
    fn raise(self) -> PyErr {
        match self {
            Self::Io { path, cause } if let Some(code) = cause.raw_os_error() => {
                let reason = cause.to_string().replace(&format!(" (os error {code})"), "");
                PyOSError::new_err((code, reason, path.into_os_string()))
            }
            Self::Io { .. } => PyOSError::new_err(self.to_string()),
            Self::BadFile(message) | Self::Mismatch(message) => PyValueError::new_err(message),
            Self::Unsupported(message) => Unsupported::new_err(message),
            Self::Operator { op, .. } => {
                Unsupported::new_err(format!("{self}. If you trust the file, load it with operators=[\"{op}\"]"))
            }
        }
    }
}

/// Links for libtorch.
struct TorchLinker<'py>(Python<'py>);

enum Failure {
    Model(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Model(error)
    }
}

impl Raise for Failure {
    fn raise(self) -> PyErr {
        match self {
            Self::Model(error) => error.raise(),
            Self::Python(error) => error,
        }
    }
}

impl Linker for TorchLinker<'_> {
    type Code = host::Runner;
    type Error = Failure;

    fn driver(&self) -> Result<Driver<'_>, Failure> {
        // The probe would run a dropout of whatever sizes the file says.
        Ok(Driver { dropout_probe: None, observer: None, ..link::driver(self.0).map_err(Failure::Python)? })
    }

    fn link(&self, driver: &Driver<'_>, program: Program) -> Result<host::Runner, Failure> {
        link::link(self.0, driver, program, None).map_err(Failure::Python)
    }
}

/// A program with its weights. Call it as the model was called at export.
#[pyclass(frozen, module = "firesteel")]
pub struct ExportedModel {
    model: Arc<Model>,
    trusted: Vec<OpId>,
    /// Whether it moves to the device of each call's inputs.
    follows_inputs: bool,
    /// Held for the whole of a run that changes a weight.
    placed: Mutex<Arc<Placed>>,
}

/// The weights and the code on one device.
struct Placed {
    device: Device,
    weights: Vec<Py<PyAny>>,
    runner: Runner<host::Runner>,
}

impl Placed {
    fn new(model: &Arc<Model>, trusted: &[OpId], device: Device, weights: Vec<Object<'_>>) -> PyResult<Arc<Self>> {
        let runner = Runner::new(model.clone(), device, Library::PyTorch { trusted: trusted.to_vec() });
        let (weights, runner) = (weights.into_iter().map(Bound::unbind).collect(), runner.map_err(Raise::raise)?);
        Ok(Arc::new(Self { device, weights, runner }))
    }

    fn weights<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        self.weights.iter().map(|weight| weight.bind(py).clone()).collect()
    }
}

/// The keywords of `export`. The weights, inputs and outputs are as in [`Recorded`].
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Request<'py> {
    weights: Vec<(String, Object<'py>)>,
    literals: usize,
    tied: BTreeMap<String, String>,
    arguments: Vec<(String, bool, Structure)>,
    results: Structure,
    ranges: Vec<(usize, usize, i64, Option<i64>)>,
}

#[pyfunction]
#[pyo3(signature = (trace, **request))]
fn export(py: Python<'_>, trace: &RecordedTrace, request: Option<Bound<'_, PyDict>>) -> PyResult<ExportedModel> {
    let Request { mut weights, literals, tied, arguments, results, ranges } =
        request.unwrap_or_else(|| PyDict::new(py)).extract()?;
    let arguments =
        arguments.into_iter().map(|(name, positional, value)| Argument { name, positional, value: value.0 });
    let recorded = Recorded {
        trace: trace.take()?,
        literals,
        weight_names: weights.iter().map(|(name, _)| name.clone()).collect(),
        signature: Signature { arguments: arguments.collect(), results: results.0, tied },
        ranges: ranges.into_iter().map(|(input, dim, least, most)| DimRange { input, dim, least, most }).collect(),
    };
    let cannot_export = |error: Error| Unsupported::new_err(format!("the model cannot be exported: {error}"));
    let model = Arc::new(catch_panic(|| Model::from_trace(recorded).map_err(cannot_export))?);
    weights.sort_by(|a, b| a.0.cmp(&b.0));
    let (names, originals): (Vec<_>, Vec<_>) = weights.into_iter().unzip();
    if let Some((written, other)) = weights::overlap(&originals, model.written().filter(|&at| at < names.len())) {
        let problem = format!("it writes to {}, which shares memory with {}", names[written], names[other]);
        return Err(cannot_export(Error::Unsupported(problem)));
    }
    let (weights, mut trusted) = (weights::copies(model.weights(), &originals, Device::Cpu)?, Vec::new());
    loop {
        let placed = Placed::new(&model, &trusted, Device::Cpu, weights.clone())?;
        match placed.runner.warm_up(&TorchLinker(py)) {
            Ok(()) => break warn_of(py, &trusted).map(|()| ExportedModel::new(model, trusted, true, placed)),
            Err(Failure::Model(Error::Operator { op, .. })) => trusted.push(op),
            Err(Failure::Model(error)) => break Err(cannot_export(error)),
            Err(Failure::Python(error)) => break Err(error),
        }
    }
}

fn warn_of(py: Python<'_>, unlisted: &[OpId]) -> PyResult<()> {
    if unlisted.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = unlisted.iter().map(|op| op.name()).collect();
    let message = format!("firesteel-run cannot run this model, and firesteel.load will need operators={names:?}");
    PyErr::warn(py, &py.get_type::<PyUserWarning>(), &std::ffi::CString::new(message)?, 2)
}

/// Reads, verifies and compiles a file that `ExportedModel.save` has written.
///
/// Without `device`, the model moves to where the inputs of a call are. `operators` names further operators that the
/// file is trusted to call, such as `"mylib.op.default"`.
#[pyfunction]
#[pyo3(signature = (path, *, device = None, operators = Vec::new()))]
fn load(py: Python<'_>, path: PathBuf, device: Option<Object<'_>>, operators: Vec<String>) -> PyResult<ExportedModel> {
    py.import("firesteel._options")?.call_method0("check_torch_version")?;
    let chosen = device.map(|device| {
        let refusal = || PyValueError::new_err(format!("a model runs on the CPU or on a CUDA device, not on {device}"));
        device_from_py(&py.import("torch")?.call_method1("device", (&device,))?)?.ok_or_else(refusal)
    });
    let chosen = chosen.transpose()?;
    let (model, mut weights) = weights::read(py, &path)?;
    let (model, device) = (Arc::new(model), chosen.unwrap_or(Device::Cpu));
    if device != Device::Cpu {
        weights = weights::copies(model.weights(), &weights, device)?;
    }
    let trusted: Vec<OpId> = operators.iter().map(|name| OpId::named(name)).collect();
    let placed = Placed::new(&model, &trusted, device, weights)?;
    placed.runner.warm_up(&TorchLinker(py)).map_err(|failure| match failure {
        Failure::Model(error) => error.in_file(&path).raise(),
        Failure::Python(error) => error,
    })?;
    Ok(ExportedModel::new(model, trusted, chosen.is_none(), placed))
}

impl ExportedModel {
    fn new(model: Arc<Model>, trusted: Vec<OpId>, follows_inputs: bool, placed: Arc<Placed>) -> Self {
        Self { model, trusted, follows_inputs, placed: Mutex::new(placed) }
    }

    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, Arc<Placed>> {
        self.placed.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn run<'py>(&self, py: Python<'py>, inputs: &[Object<'py>]) -> PyResult<Vec<Object<'py>>> {
        let model = &self.model;
        let name = |at: usize| model.inputs().nth(at).map_or("", |(name, _)| name);
        let not_plain = |at: usize| {
            PyTypeError::new_err(format!("{} is a {}, and must be a plain tensor", name(at), inputs[at].get_type()))
        };
        let layout = |at: usize| TensorRef::of(&inputs[at]).filter(|real| real.is_ordinary())?.layout();
        let tensors = (0..inputs.len()).map(|at| layout(at).ok_or_else(|| not_plain(at)));
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;

        let mut guard = self.lock(py);
        // As in eager, a CPU tensor with no dimensions goes with any device.
        let travels = |at: usize| tensors[at].device == Device::Cpu && tensors[at].sizes.is_empty();
        let first = (0..inputs.len()).find(|&at| !travels(at) && self.follows_inputs);
        let device = first.map_or(guard.device, |at| tensors[at].device);
        let written = || model.written().filter_map(|at| at.checked_sub(model.weights().len()));
        let strays = |&at: &usize| tensors[at].device != device && (!travels(at) || written().any(|it| it == at));
        if let Some(at) = (0..inputs.len()).find(strays) {
            let message = format!("{} is on {}, and the model runs on {device}", name(at), tensors[at].device);
            return Err(PyValueError::new_err(message));
        }
        if device != guard.device {
            let weights = weights::copies(model.weights(), &guard.weights(py), device)?;
            *guard = Placed::new(model, &self.trusted, device, weights)?;
        }
        let placed = guard.clone();
        let _alone = model.written().any(|at| at < placed.weights.len()).then_some(guard);

        let mut all = placed.weights(py);
        for (input, tensor) in inputs.iter().zip(&tensors) {
            let is_there = tensor.device == device;
            all.push(if is_there { input.clone() } else { input.call_method1("to", (device_to_py(py, device)?,))? });
        }
        if let Some((at, _)) = weights::overlap(&all, written().map(|at| placed.weights.len() + at)) {
            let name = name(at - placed.weights.len());
            return Err(PyValueError::new_err(format!("the model writes to {name}, which overlaps another tensor")));
        }
        let types: Vec<_> = tensors.iter().map(|tensor| (tensor.dtype, tensor.sizes)).collect();
        let execute =
            |code: &host::Runner, inputs, bindings: &mut _| code.run(py, inputs, bindings).map_err(Failure::Python);
        let outputs = placed.runner.run(&TorchLinker(py), all.clone(), &types, execute).map_err(Raise::raise)?;
        let changed = model.written().filter_map(|at| TensorRef::of(&all[at]));
        changed.filter(|tensor| !tensor.is_inference()).for_each(|tensor| tensor.bump_version(1));
        Ok(outputs)
    }
}

#[pymethods]
impl ExportedModel {
    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(&self, args: &Bound<'py, PyTuple>, kwargs: Option<&Bound<'py, PyDict>>) -> PyResult<Object<'py>> {
        let (py, Signature { arguments, results, .. }) = (args.py(), self.model.signature());
        catch_panic(|| tree::build(py, results, &mut self.run(py, &tree::bind(arguments, args, kwargs)?)?.into_iter()))
    }

    /// Writes the program and the weights as they are now. The file is replaced at once, or not at all.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let placed = self.lock(py);
        let mut tensors = placed.weights(py);
        if placed.device != Device::Cpu {
            tensors = weights::copies(self.model.weights(), &tensors, Device::Cpu)?;
        }
        weights::write(&path, &self.model, &tensors)
    }

    /// The weights by name, tied ones under each of theirs. They share the model's memory until it moves.
    fn state_dict<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (weights, state) = (self.lock(py).weights(py), PyDict::new(py));
        for name in self.model.weights().iter().map(|weight| &weight.name).chain(self.model.signature().tied.keys()) {
            let at = self.model.weight_position(name).expect("each name is of a weight");
            state.set_item(name, weights[at].call_method0("detach")?)?;
        }
        Ok(state)
    }

    fn __repr__(&self) -> String {
        let inputs: Vec<_> = self.model.inputs().map(|(name, ty)| format!("{name}: {ty}")).collect();
        let outputs: Vec<_> = self.model.outputs().map(|(name, ty)| format!("{name}: {ty}")).collect();
        format!("<firesteel.ExportedModel ({}) -> ({})>", inputs.join(", "), outputs.join(", "))
    }
}
