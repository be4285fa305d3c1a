//! The extension module `firesteel._core`: the only crate that knows Python.

mod call;
pub mod convert;
mod debug;
mod envelope;
mod flatten;
mod functorch;
pub mod host;
mod likeness;
mod model;
mod record;
mod specialize;
mod watch;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    start_logging()?;
    module.add("TILE", firesteel_ir::structured::Tiled::SIDE)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    convert::register(module)?;
    host::register(module)?;
    record::register(module)?;
    specialize::register(module)?;
    envelope::register(module)?;
    flatten::register(module)?;
    likeness::register(module)?;
    functorch::register(module)?;
    model::register(module)?;
    watch::register(module)?;
    debug::register(module)?;
    call::register(module)
}

/// Sends what `FIRESTEEL_LOG` selects to standard error.
fn start_logging() -> PyResult<()> {
    let Some(filter) = std::env::var("FIRESTEEL_LOG").ok().filter(|filter| !filter.is_empty()) else { return Ok(()) };
    let targets: Targets = filter.parse().map_err(|error| {
        PyValueError::new_err(format!(
            "FIRESTEEL_LOG={filter:?}: {error}; expected a filter such as debug or firesteel_runtime=trace"
        ))
    })?;
    let printer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    // This fails only on a second import of the module, and then the first subscriber stays.
    tracing_subscriber::registry().with(printer).with(targets).try_init().ok();
    Ok(())
}
