//! The call path: compiles a trace, and runs the result in place of the user's function.
//!
//! A call checks what the compile [assumed](assumptions), runs the forward as one program, and then carries out the
//! call plan's [actions], which attach [autograd nodes](node) and rebuild what the caller can observe. Nothing here
//! holds a lock while Python runs, and nothing outlives a call but what its autograd nodes save.

mod actions;
mod assumptions;
mod budget;
mod cache;
mod formulas;
mod hooks;
pub mod interpret;
mod node;
mod pass;
mod saved;
mod stages;
mod torch;
mod twin;

use std::sync::Arc;

use firesteel_autograd::{Budget, Footprint, Prepared, prepare_within};
use firesteel_ir::trace::Trace;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use self::actions::Plan;
use self::assumptions::Assumptions;
use self::budget::Budgeted;
use self::stages::stage;
use crate::convert::catch_panic;
use crate::host::Runner;
use crate::record::{RecordedTrace, blame};
use crate::watch;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Compiled>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(node::node_forward, module)?)?;
    module.add_function(wrap_pyfunction!(node::node_backward, module)?)?;
    module.add_function(wrap_pyfunction!(stages::_census, module)?)
}

/// Compiles a trace. A call that it does not fit goes to `respecialize`, or else returns `NotImplemented`.
///
/// Without `check_overlap`, the caller vouches that the arguments share memory just as they did in the trace.
/// With a `delegate`, a user's partitioner and compilers take the place of ours.
#[pyfunction]
#[pyo3(signature = (trace, respecialize=None, check_overlap=true, replay=false, budget=(None, 1.0), delegate=None))]
fn compile(
    py: Python<'_>,
    trace: &RecordedTrace,
    respecialize: Option<Py<PyAny>>,
    check_overlap: bool,
    replay: bool,
    budget: (Option<u64>, f64),
    delegate: Option<&Bound<'_, PyAny>>,
) -> PyResult<Compiled> {
    let budget = Budget { bytes: budget.0, fraction: budget.1 };
    catch_panic(|| Compiled::new(py, &trace.take()?, respecialize, check_overlap, replay, budget, delegate))
}

/// A compiled program. It takes the trace's arguments and returns a tuple of its outputs.
#[pyclass(frozen, weakref, module = "firesteel._core")]
struct Compiled {
    assumptions: Assumptions,
    loaded: Arc<Loaded>,
    /// Chooses another program for each call's sizes, if there is a budget in bytes.
    budgeted: Option<Budgeted>,
    respecialize: Option<Py<PyAny>>,
}

/// A forward, and the plan that follows it.
struct Loaded {
    forward: Runner,
    plan: Plan,
    footprint: Footprint,
}

impl Compiled {
    fn new(
        py: Python<'_>,
        trace: &Trace,
        respecialize: Option<Py<PyAny>>,
        check_overlap: bool,
        replay: bool,
        budget: Budget,
        delegate: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        watch::show("trace", trace)?;
        let pure = watch::timed("functionalize", || firesteel_driver::functionalize(trace));
        let (graph, boundary) = watch::pass("pure graph", pure.map_err(|error| blame(py, trace, error))?)?;
        let assumptions = Assumptions::new(trace, &graph, &boundary, check_overlap);
        let (seen, kept) = (graph.outputs.len(), budget.bytes.map(|_| graph.clone()));
        let prepared = stage("differentiate", || match delegate {
            Some(delegate) => crate::functorch::prepare(graph, &boundary, delegate),
            None => Ok(prepare_within(graph, &boundary, budget, &<_>::default(), &crate::host::target()?)),
        })?;
        let loaded = Arc::new(Loaded::new(py, prepared.map_err(|error| blame(py, trace, error))?, seen, replay)?);
        let budgeted = kept.map(|graph| Budgeted::new(graph, boundary, budget, replay, loaded.clone()));
        Ok(Self { assumptions, loaded, budgeted, respecialize })
    }
}

impl Loaded {
    /// The caller sees the first `seen` outputs of the forward.
    fn new(py: Python<'_>, prepared: Prepared, seen: usize, replay: bool) -> PyResult<Self> {
        tracing::debug!("call plan:\n{}", prepared.plan);
        watch::decided(&prepared.backwards)?;
        let hidden = firesteel_rewrite::Hidden { outputs: prepared.forward.outputs.len() - seen, channels_last: &[] };
        let forward = stages::load(py, "forward", &prepared.forward, hidden, &[], replay)?;
        let backwards = prepared.backwards.into_iter().map(|backward| Arc::new(node::Backwards::new(backward, replay)));
        let plan = Plan::load(py, prepared.plan, &backwards.collect::<Vec<_>>())?;
        Ok(Self { forward, plan, footprint: prepared.footprint })
    }
}

#[pymethods]
impl Compiled {
    #[pyo3(signature = (*args))]
    fn __call__<'py>(&self, args: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyAny>> {
        let py = args.py();
        catch_panic(|| {
            let mut slots: Vec<_> = args.iter().collect();
            let Some(mut bindings) = self.assumptions.check(py, &slots)? else {
                return match &self.respecialize {
                    Some(respecialize) => respecialize.bind(py).call1(args),
                    None => Ok(py.NotImplemented().into_bound(py)),
                };
            };
            let inputs = self.assumptions.tensor_positions().map(|at| slots[at].clone()).collect();
            let chosen = self.budgeted.as_ref().map(|budgeted| budgeted.choose(py, &bindings)).transpose()?;
            let Loaded { forward, plan, footprint } = &**chosen.as_ref().unwrap_or(&self.loaded);
            slots.extend(forward.run(py, inputs, &mut bindings)?);
            self.budgeted.iter().try_for_each(|budgeted| budgeted.check(footprint, &bindings))?;
            Ok(plan.finish(py, slots, &bindings)?.into_any())
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.respecialize)
    }
}
