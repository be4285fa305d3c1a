//! The call path: links a compiled module, and runs it in place of the user's function.
//!
//! A call checks the module's guards on its [arguments], runs the forward as one program, and then carries out the
//! call plan's [actions], which attach [autograd nodes](node) and rebuild what the caller can observe. Nothing here
//! holds a lock while Python runs, and nothing outlives a call but what its autograd nodes save.

mod actions;
pub mod arguments;
mod backwards;
mod formulas;
mod hooks;
pub mod interpret;
pub mod link;
mod linked;
mod node;
mod options;
mod pass;
mod relay;
mod saved;
mod stand_in;
mod state;
pub mod torch;

use std::sync::Arc;

use firesteel_autograd::Budget;
use firesteel_driver::specialize::{Extra, Sharing};
use firesteel_driver::{Budgeted, Cache, Convention, Driver, Error, Guards, Miss, Module, Options};
use firesteel_ir::{Bindings, HostObject};
use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;

use self::arguments::{Exact, Real};
use self::formulas::Interpreter;
pub use self::link::front_end;
use self::linked::Linked;
use self::torch::{HiddenFromDynamo, Torch};
use crate::convert::{Raise, Unsupported, catch_panic, host_object_from_py, host_object_to_py};
use crate::host::{Replay, to_bare};
use crate::record::RecordedTrace;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("MODES", options::MODES)?;
    module.add_class::<Compiled>()?;
    module.add_function(wrap_pyfunction!(options::read_options, module)?)?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(node::node_forward, module)?)?;
    module.add_function(wrap_pyfunction!(node::node_backward, module)?)?;
    module.add_function(wrap_pyfunction!(node::node_saved_tensors, module)?)?;
    module.add_function(wrap_pyfunction!(link::_census, module)?)
}

/// The keywords of `compile`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Request<'py> {
    /// The values of the trace's first arguments.
    constants: Vec<Object<'py>>,
    /// The other arguments, if every call is to share memory just as these do.
    #[pyo3(default)]
    exact: Option<Vec<Object<'py>>>,
    budget: (Option<u64>, f64),
    replay: Replay,
    /// Given the tensors that go before the trace's arguments, it brings a user's partitioner and compilers.
    #[pyo3(default)]
    delegate: Option<Object<'py>>,
    /// A function of no arguments, and what it must give.
    assumed: Option<(Py<PyAny>, Py<PyAny>)>,
    /// Tells whether a list of arguments meets what the recording has assumed of its symbols.
    #[pyo3(default)]
    accepts: Option<Py<PyAny>>,
    /// Changes the thread's settings as the program does.
    leave: Option<Py<PyAny>>,
    /// Takes the calls that the guards refuse. Without it, they give `NotImplemented`.
    #[pyo3(default)]
    respecialize: Option<Py<PyAny>>,
    /// What was recorded, if it is the backward of one of our nodes.
    #[pyo3(default)]
    formulas: Option<Py<Interpreter>>,
}

#[pyfunction]
#[pyo3(signature = (trace, **request))]
fn compile(py: Python<'_>, trace: &RecordedTrace, request: Option<Bound<'_, PyDict>>) -> PyResult<Compiled> {
    let request = request.unwrap_or_else(|| PyDict::new(py)).extract()?;
    catch_panic(|| Compiled::new(py, trace, request))
}

/// Whether each set of values of the symbols is accepted.
type Answers = Cache<SmallVec<[i64; 4]>, bool, 4096>;

/// A linked module. It takes the caller's arguments and returns a tuple of the trace's outputs.
#[pyclass(frozen, weakref, module = "firesteel._core")]
pub struct Compiled {
    sharing: Option<Sharing>,
    extras: Vec<Extra>,
    constants: Vec<HostObject>,
    guards: Guards,
    assumed: Option<(Py<PyAny>, Py<PyAny>)>,
    /// With its answers, so that sizes which come again take no Python.
    accepts: Option<(Py<PyAny>, Answers)>,
    linked: Arc<Linked>,
    /// Chooses another program for each call's sizes, if there is a budget in bytes.
    budgeted: Option<Budgeted<Linked>>,
    replay: Replay,
    leave: Option<Py<PyAny>>,
    respecialize: Option<Py<PyAny>>,
}

impl Compiled {
    fn new(py: Python<'_>, recorded: &RecordedTrace, request: Request<'_>) -> PyResult<Self> {
        let trace = &recorded.take()?;
        let Request { constants, exact, budget, replay, delegate, assumed, accepts, leave, respecialize, formulas } =
            request;
        let not_plain = || Unsupported::new_err("an argument is not a plain tensor");
        let exact = exact.map(|args| Exact::of(py, &args)?.ok_or_else(not_plain)).transpose()?;
        let options = Options {
            convention: Convention::Autograd,
            budget: Budget { bytes: budget.0, fraction: budget.1 },
            constants: constants.iter().map(host_object_from_py).collect(),
            sharing: exact.as_ref().map(|exact| exact.sharing.clone()),
            origin: formulas.map(|formulas| formulas.get().origin.clone()),
        };
        let mut driver = link::driver(py)?;
        if let Some(delegate) = delegate {
            let target = driver.target;
            driver.delegate = Some(Box::new(move |graph, boundary, extras| {
                let extras = exact.as_ref().map_or(Ok(Vec::new()), |exact| exact.extras(extras));
                let compilers = extras.and_then(|extras| delegate.call1((extras,))).map_err(front_end)?;
                crate::functorch::prepare(graph, boundary, &target, &compilers)
            }));
        }
        let Module { sharing, extras, constants, guards, code, pure } =
            driver.compile(trace, &options).map_err(|error| {
                if let Error::Compile(error) = &error {
                    recorded.blame(trace, error);
                }
                error.raise()
            })?;
        let linked = Arc::new(Linked::new(py, &driver, code, replay)?);
        let budgeted = pure.map(|pure| Budgeted::new(pure, linked.clone()));
        let accepts = accepts.map(|function| (function, Cache::default()));
        Ok(Self { sharing, extras, constants, guards, assumed, accepts, linked, budgeted, replay, leave, respecialize })
    }

    /// The outputs of a call, or else why the module does not hold for it. Nothing has been done then.
    pub fn attempt<'py>(
        &self,
        py: Python<'py>,
        mut slots: Vec<Object<'py>>,
    ) -> PyResult<Result<Bound<'py, PyTuple>, Miss>> {
        let torch = Torch::get(py)?;
        if let Some(sharing) = &self.sharing {
            let Some(exact) = Exact::matching(py, &slots, sharing)? else { return Ok(Err(Miss::Other)) };
            slots = exact.extras(&self.extras)?;
            slots.extend(exact.unsigned);
        }
        if !self.constants.is_empty() {
            let constants = self.constants.iter().map(|constant| host_object_to_py(py, constant));
            slots.splice(self.extras.len()..self.extras.len(), constants.collect::<PyResult<Vec<_>>>()?);
        }
        let mut bindings = match self.guards.check(&Real { torch, args: &slots }) {
            Ok(bindings) => bindings,
            Err(miss) => return Ok(Err(miss)),
        };
        let tensors = || self.guards.tensor_positions().map(|at| &slots[at]);
        if torch.is_transformed(py, tensors())? || !self.meets_assumptions(py, &slots, &bindings)? {
            return Ok(Err(Miss::Other));
        }
        let inputs = to_bare(tensors().cloned())?;
        let chosen = self.budgeted.as_ref().map(|budgeted| self.choose(py, budgeted, &bindings)).transpose()?;
        let linked = chosen.as_ref().unwrap_or(&self.linked);
        let results = linked.forward.run_bare(py, inputs, &mut bindings)?;
        if let Some(budgeted) = &self.budgeted {
            budgeted.check(linked, &bindings).map_err(PyRuntimeError::new_err)?;
        }
        let outputs = linked.plan.finish(py, slots, results, &bindings)?;
        if let Some(leave) = &self.leave {
            leave.call0(py)?;
        }
        Ok(Ok(outputs))
    }

    /// Checks what the recording has assumed and the trace does not say.
    fn meets_assumptions(&self, py: Python<'_>, slots: &[Object<'_>], bindings: &Bindings) -> PyResult<bool> {
        if let Some((question, answer)) = &self.assumed
            && question.bind(py).call0()?.ne(answer)?
        {
            return Ok(false);
        }
        let Some((accepts, answers)) = &self.accepts else { return Ok(true) };
        let ask = || match accepts.bind(py).call1((&slots[self.extras.len() + self.constants.len()..],)) {
            // For one, a guard may divide by a size that is now 0.
            Err(error) if error.is_instance_of::<PyException>(py) => Ok(false),
            answer => answer?.is_truthy(),
        };
        Ok(*answers.get(&self.guards.varying_integers(bindings), ask)?)
    }

    /// The program for a call, which is refused here if its sizes already show that it would save too much.
    fn choose(&self, py: Python<'_>, budgeted: &Budgeted<Linked>, bindings: &Bindings) -> PyResult<Arc<Linked>> {
        let link = |driver: &Driver<'_>, code| Linked::new(py, driver, code, self.replay).map_err(front_end);
        let chosen = budgeted.choose(bindings, || link::driver(py).map_err(front_end), link).map_err(Raise::raise)?;
        budgeted.check(&chosen, bindings).map_err(PyRuntimeError::new_err)?;
        Ok(chosen)
    }
}

#[pymethods]
impl Compiled {
    /// Dynamo's bytecode may call this with no wrapper of its own around it.
    #[pyo3(signature = (*args))]
    fn __call__<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        let (py, _hidden) = (args.py(), HiddenFromDynamo::new(args.py())?);
        // The forward's results go after the arguments.
        let mut slots = Vec::with_capacity(2 * args.len() + 2);
        slots.extend(args);
        catch_panic(|| match (self.attempt(py, slots)?, &self.respecialize) {
            (Ok(outputs), _) => Ok(outputs.into_any()),
            (Err(_), Some(respecialize)) => respecialize.bind(py).call1(args),
            (Err(_), None) => Ok(py.NotImplemented().into_bound(py)),
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.accepts.as_ref().map(|(function, _)| function))?;
        visit.call(&self.respecialize)
    }
}
