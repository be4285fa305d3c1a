//! Tensors, between their Python objects and libtorch's handles.

use std::sync::OnceLock;

use firesteel_libtorch::{Handle, Incompatible, Object, Tensor, function};
use pyo3::ffi;
use pyo3::prelude::*;

use super::python::Interpreter;
use crate::convert::Raise;

struct Variables {
    class: Py<PyAny>,
    wrap: unsafe extern "C" fn(Handle) -> *mut ffi::PyObject,
}

static VARIABLES: OnceLock<Variables> = OnceLock::new();

pub(super) fn load(py: Python<'_>) -> PyResult<()> {
    let class = py.import("firesteel._compat")?.getattr("TensorBase")?.unbind();
    // SAFETY: this is the signature that `python_variable.h` gives the symbol.
    let wrap = unsafe { function(c"_Z16THPVariable_WrapRKN2at10TensorBaseE") }.map_err(Incompatible::raise)?;
    VARIABLES.get_or_init(|| Variables { class, wrap });
    Ok(())
}

fn variables() -> &'static Variables {
    VARIABLES.get().expect("they are found when the module is imported")
}

// SAFETY: a `THPVariable` has its `at::Tensor` right after the object's header, as the import checks.
unsafe impl Object<Interpreter<'_>> for Bound<'_, PyAny> {
    fn handle(&self) -> Option<Handle> {
        // SAFETY: both are live objects, and `self` proves that we hold the GIL.
        let is_tensor = unsafe { ffi::PyObject_TypeCheck(self.as_ptr(), variables().class.as_ptr().cast()) } != 0;
        is_tensor.then(|| self.as_ptr().wrapping_add(1).cast())
    }
}

/// The tensor's one Python object.
pub(super) fn tensor_to_py<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: we hold the GIL, and the function gives a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(py, (variables().wrap)(tensor.handle())) }
}
