//! [`firesteel_record`] for Python, and PyTorch for it.

mod cache;
mod cuts;
mod host;
pub mod operator;
mod recorder;
mod shared;
mod sympy;
mod trace;
pub mod values;

use pyo3::prelude::*;

pub use self::trace::RecordedTrace;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<RecordedTrace>()?;
    module.add_class::<cache::ResultCache>()?;
    module.add_class::<cuts::Cuts>()?;
    module.add_class::<operator::Operator>()?;
    module.add_class::<recorder::Recorder>()?;
    module.add_class::<shared::Call>()?;
    module.add_function(wrap_pyfunction!(operator::describe, module)?)?;
    module.add_function(wrap_pyfunction!(operator::describe_named, module)?)
}
