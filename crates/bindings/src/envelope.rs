//! Wraps our part of a file that `save_compiled_function` writes, so that a newer or damaged one is never unpickled.
//!
//! It is `MAGIC`, the format's version in four bytes with the lowest first, the SHA-256 of the contents, and the contents.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use sha2::{Digest, Sha256};

const MAGIC: &[u8] = b"firesteel compiled graph\n";
/// It moves with any change to what `firesteel._saving` writes, the names that its pickles refer to included.
const VERSION: u32 = 1;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(cpu_target, module)?)?;
    module.add_function(wrap_pyfunction!(seal, module)?)?;
    module.add_function(wrap_pyfunction!(unseal, module)?)
}

/// Differs between processors that are compiled for differently.
#[pyfunction]
fn cpu_target() -> PyResult<String> {
    Ok(format!("{:?}", crate::host::target()?.cpu))
}

#[pyfunction]
fn seal(contents: &[u8]) -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes(), &Sha256::digest(contents), contents].concat()
}

#[pyfunction]
fn unseal(data: &[u8]) -> PyResult<&[u8]> {
    let refuse = |why: &str| PyRuntimeError::new_err(format!("firesteel cannot load this compiled function: {why}"));
    let damaged = || refuse("the file is damaged; compile and save it again");
    let (version, rest) = data.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk).ok_or_else(damaged)?;
    let version = u32::from_le_bytes(*version);
    if version > VERSION {
        return Err(refuse(&format!(
            "its format is version {version}, and this firesteel reads up to {VERSION}; upgrade, or compile it again"
        )));
    }
    match rest.split_at_checked(Sha256::output_size()) {
        Some((checksum, contents)) if version == VERSION && checksum == &Sha256::digest(contents)[..] => Ok(contents),
        _ => Err(damaged()),
    }
}
