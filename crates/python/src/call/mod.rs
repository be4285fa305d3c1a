//! The call path: compiles a trace, and runs the result in place of the user's function.
//!
//! A call checks what the compile [assumed](assumptions), runs the forward as one program, and then carries out the
//! call plan's [actions], which attach [autograd nodes](node) and rebuild what the caller can observe. Nothing here
//! holds a lock while Python runs, and nothing outlives a call but what its autograd nodes save.

mod actions;
mod assumptions;
mod cache;
mod formulas;
mod interpret;
mod node;
mod saved;
mod stages;
mod torch;
mod twin;

use std::sync::Arc;

use firesteel_ir::trace::Trace;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use self::actions::Plan;
use self::assumptions::Assumptions;
use self::stages::stage;
use crate::convert::{Raise, catch_panic};
use crate::host::Runner;
use crate::record::RecordedTrace;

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
#[pyfunction]
#[pyo3(signature = (trace, respecialize=None, check_overlap=true, replay=false))]
fn compile(
    py: Python<'_>,
    trace: &RecordedTrace,
    respecialize: Option<Py<PyAny>>,
    check_overlap: bool,
    replay: bool,
) -> PyResult<Compiled> {
    catch_panic(|| Compiled::new(py, &trace.take()?, respecialize, check_overlap, replay))
}

/// A compiled program. It takes the trace's arguments and returns a tuple of its outputs.
#[pyclass(frozen, weakref, module = "firesteel._core")]
struct Compiled {
    assumptions: Assumptions,
    forward: Runner,
    plan: Plan,
    respecialize: Option<Py<PyAny>>,
}

impl Compiled {
    fn new(
        py: Python<'_>,
        trace: &Trace,
        respecialize: Option<Py<PyAny>>,
        check_overlap: bool,
        replay: bool,
    ) -> PyResult<Self> {
        stages::log("trace", trace);
        let pure = stage("functionalize", || firesteel_functionalize::functionalize(trace)).map_err(Raise::raise)?;
        stages::log("pure graph", &pure);
        let (graph, boundary) = pure;
        stages::verify(&graph).map_err(Raise::raise)?;
        let assumptions = Assumptions::new(trace, &graph, &boundary, check_overlap);
        let seen = graph.outputs.len();
        let prepared =
            stage("differentiate", || firesteel_autograd::prepare(graph, &boundary)).map_err(Raise::raise)?;
        tracing::debug!("call plan:\n{}", prepared.plan);
        let hidden = firesteel_ops::Hidden { outputs: prepared.forward.outputs.len() - seen, channels_last: &[] };
        let forward = stages::load(py, "forward", &prepared.forward, hidden, &[], replay)?;
        let backwards = prepared.backwards.into_iter().map(|backward| Arc::new(node::Backwards::new(backward, replay)));
        let plan = Plan::load(py, prepared.plan, &backwards.collect::<Vec<_>>())?;
        Ok(Self { assumptions, forward, plan, respecialize })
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
            slots.extend(self.forward.run(py, inputs, &mut bindings)?);
            Ok(self.plan.finish(py, slots, &bindings)?.into_any())
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.respecialize)
    }
}
