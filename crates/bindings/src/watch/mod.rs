//! Shows a compile and its runs to an observer, for `explain` and for verify mode.
//!
//! An observer is a `firesteel._debug.observer.Observer`. It belongs to a thread, and sees what is compiled while it is
//! set: each stage's time and result, and later the backwards and the runs of those programs. Nothing else is kept or
//! measured, so a compile without one pays for reading a thread-local variable.

mod reference;
mod stage;
mod stand_in;
mod tap;

use std::cell::RefCell;
use std::time::Duration;

use firesteel_autograd::Decision;
use firesteel_driver::{self as driver, Error};
use pyo3::prelude::*;

pub use self::stage::Stage;
pub use self::tap::{Run, Tap, time_step, timed_device};
use crate::call::front_end;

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

    pub fn for_driver(self, py: Python<'_>) -> Option<Box<dyn driver::Observer + '_>> {
        Some(Box::new(Shown(self.0?.into_bound(py))))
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

#[pyclass(frozen, module = "firesteel._core")]
pub struct Decisions(pub Vec<Decision>);

struct Shown<'py>(Bound<'py, PyAny>);

impl driver::Observer for Shown<'_> {
    /// The observer may answer with another stage to go on with, which is how tests plant faults.
    fn made(&self, name: &str, stage: driver::Stage) -> Result<Option<driver::Stage>, Error> {
        let ask = || {
            let shown = Bound::new(self.0.py(), Stage(stage))?;
            let answer = self.0.call_method1("made", (name, &shown))?.cast_into::<Stage>()?;
            Ok((!answer.is(&shown)).then(|| answer.get().0.clone()))
        };
        ask().map_err(front_end)
    }

    fn took(&self, pass: &str, time: Duration) {
        // A report that lacks a time is no reason to fail a compile.
        self.0.call_method1("took", (pass, time.as_secs_f64())).ok();
    }

    fn decided(&self, decisions: Vec<Decision>) -> Result<(), Error> {
        self.0.call_method1("decided", (Decisions(decisions),)).map(drop).map_err(front_end)
    }
}
