//! Shows a compile and its runs to an observer, for `explain` and for verify mode.
//!
//! An observer is a `firesteel._debug.observer.Observer`. It belongs to a thread, and sees only what is compiled while it is
//! set: each stage's time and result, and later the backwards and the runs of those programs. Nothing else is kept or
//! measured, so a compile without one pays for reading a thread-local variable.

mod reference;
mod stage;
mod stand_in;
mod tap;

use std::cell::RefCell;
use std::time::Instant;

use firesteel_autograd::{Backward, Decision, Request};
use firesteel_ir::graph::Graph;
use firesteel_rewrite::Hidden;
use pyo3::prelude::*;

use self::stage::Shown;
pub use self::stage::Stage;
pub use self::tap::{Run, Tap, time_step, timed_device};
use crate::convert::Raise;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Stage>()?;
    module.add_class::<Run>()?;
    module.add_class::<tap::Symbols>()?;
    module.add_function(wrap_pyfunction!(swap_observer, module)?)
}

thread_local! {
    static OBSERVER: RefCell<Option<Py<PyAny>>> = const { RefCell::new(None) };
}

/// Sets this thread's observer, and gives the one before.
#[pyfunction]
fn swap_observer(observer: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
    OBSERVER.replace(observer)
}

/// Calls `tell` with this thread's observer, if it has one.
fn notify<T>(tell: impl for<'py> FnOnce(Bound<'py, PyAny>) -> PyResult<T>) -> PyResult<Option<T>> {
    let Observer(Some(observer)) = Observer::current() else { return Ok(None) };
    Python::attach(|py| tell(observer.into_bound(py)).map(Some))
}

/// The observer of a compile, kept for the parts that are compiled later and perhaps on another thread.
pub struct Observer(Option<Py<PyAny>>);

impl Observer {
    pub fn current() -> Self {
        OBSERVER.with_borrow(|observer| Self(observer.as_ref().map(|it| Python::attach(|py| it.clone_ref(py)))))
    }

    /// Makes it this thread's observer while the result lives.
    pub fn resume(&self, py: Python<'_>) -> Resumed {
        Resumed(swap_observer(self.0.as_ref().map(|observer| observer.clone_ref(py))))
    }
}

/// Holds the observer that was set before.
pub struct Resumed(Option<Py<PyAny>>);

impl Drop for Resumed {
    fn drop(&mut self) {
        swap_observer(self.0.take());
    }
}

/// Shows a stage's result. The observer may answer with another to go on with, which is how tests plant faults.
pub fn show<T: Shown>(name: &str, stage: &T) -> PyResult<Option<T>> {
    let ask = |observer: Bound<'_, PyAny>| {
        let shown = Bound::new(observer.py(), stage.to_stage())?;
        let answer = observer.call_method1("made", (name, &shown))?.cast_into::<Stage>()?;
        Ok((!answer.is(&shown)).then(|| T::of(answer.get())).flatten())
    };
    Ok(notify(ask)?.flatten())
}

/// As [`show`], for a result that is passed on.
pub fn pass<T: Shown>(name: &str, stage: T) -> PyResult<T> {
    Ok(show(name, &stage)?.unwrap_or(stage))
}

pub fn timed<T>(stage: &str, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    // A report that lacks a time is no reason to fail a compile.
    notify(|observer| observer.call_method1("took", (stage, start.elapsed().as_secs_f64())).map(drop)).ok();
    result
}

/// Shows a graph as lowering will see it.
pub fn laid_out(graph: &Graph, hidden: Hidden) -> PyResult<()> {
    let target = crate::host::target()?;
    let stage = || firesteel_rewrite::assign_layouts(graph, hidden, &target).as_ref().unwrap_or(graph).to_stage();
    notify(|observer| observer.call_method1("made", ("layouts", stage())).map(drop)).map(drop)
}

#[pyclass(frozen, module = "firesteel._core")]
pub struct Decisions(pub Vec<Decision>);

/// Shows what the autograd nodes of a compile save and what they compute again.
pub fn decided<'a>(backwards: impl IntoIterator<Item = &'a Backward>) -> PyResult<()> {
    let decisions = backwards.into_iter().flat_map(|backward| backward.decisions.iter().cloned());
    notify(|observer| observer.call_method1("decided", (Decisions(decisions.collect()),)).map(drop)).map(drop)
}

/// Shows a backward as the derivative rules gave it, with the inputs and outputs of the graph that is compiled.
pub fn derived(backward: &Backward, request: &Request) -> PyResult<()> {
    let graph = || backward.unsimplified(request).map(|gradients| gradients.graph).map_err(Raise::raise);
    notify(|observer| observer.call_method1("made", ("derivatives", graph()?.to_stage())).map(drop)).map(drop)
}
