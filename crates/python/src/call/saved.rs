//! What a node has kept for its backward, and the checks on it that autograd does not make for us.

use firesteel_autograd::Backward;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::node::Tensor;
use crate::host::TensorRef;

/// Unless the graph is retained, these are the only references, and a program drops each when it is done with it.
pub fn take<'py>(ctx: &Bound<'py, PyAny>) -> PyResult<Vec<Tensor<'py>>> {
    let saved = ctx.getattr(intern!(ctx.py(), "saved_tensors"))?.cast::<PyTuple>()?.iter().collect();
    ctx.call_method0(intern!(ctx.py(), "maybe_clear_saved_tensors"))?;
    Ok(saved)
}

/// The positions of the large saved tensors that nothing else can reach, so that gradients may be written over them.
pub fn disposable(backward: &Backward, saved: &[Tensor<'_>]) -> Vec<usize> {
    const SMALLEST_BYTES: usize = 1 << 18;
    let is_disposable = |tensor: &Tensor<'_>| {
        // SAFETY: the object is alive.
        let is_unshared = unsafe { pyo3::ffi::Py_REFCNT(tensor.as_ptr()) } == 1;
        let real = TensorRef::of(tensor).filter(|real| real.is_ordinary() && !real.has_other_owners());
        // A saved-tensor hook may give back memory that torch only borrows, from NumPy or from a file.
        let is_torchs = || tensor.call_method0("untyped_storage")?.call_method0("resizable")?.is_truthy();
        is_unshared
            && real.is_some_and(|real| real.storage_bytes() >= SMALLEST_BYTES && real.storage_offset() == 0)
            && is_torchs().unwrap_or(false)
    };
    backward.private.iter().copied().filter(|&at| is_disposable(&saved[at])).collect()
}

/// The saved tensors that were compiled as expanded, as (position, dimension).
pub struct Expanded(Vec<(usize, usize)>);

impl Expanded {
    pub fn of(backward: &Backward) -> Self {
        let strides =
            backward.saved_types().enumerate().flat_map(|(at, ty)| (0..).zip(&ty.strides).map(move |s| (at, s)));
        Self(strides.filter(|(_, (_, stride))| **stride == 0).map(|(at, (dim, _))| (at, dim)).collect())
    }

    /// Expands again what a saved-tensor hook has given back as a dense copy.
    pub fn restore(&self, saved: &mut [Tensor<'_>]) -> PyResult<()> {
        for &(at, dim) in &self.0 {
            let is_dense = |real: TensorRef<'_>| real.sizes().get(dim) > Some(&1) && real.strides()[dim] != 0;
            if TensorRef::of(&saved[at]).is_some_and(is_dense) {
                saved[at] = saved[at].call_method1("narrow", (dim, 0, 1))?.call_method1("expand_as", (&saved[at],))?;
            }
        }
        Ok(())
    }
}

/// Notices later writes to an argument that eager saves after writing to it, and that we cannot: its history and its
/// version are settled only after the node is attached.
pub struct Watch {
    /// Shares the argument's version counter, and neither its memory nor its history.
    witness: Py<PyAny>,
    expected: u32,
}

impl Watch {
    pub fn new(argument: &Tensor<'_>, pending: u32) -> PyResult<Self> {
        let witness = argument.call_method0("detach")?;
        witness.setattr("data", witness.call_method1("new_empty", (0,))?)?;
        Ok(Self { expected: version(argument).wrapping_add(pending), witness: witness.unbind() })
    }

    pub fn check(&self, py: Python<'_>) -> PyResult<()> {
        let (found, expected) = (version(self.witness.bind(py)), self.expected);
        if found == expected {
            return Ok(());
        }
        Err(PyRuntimeError::new_err(format!(
            "one of the variables needed for gradient computation has been modified by an inplace operation: \
             an argument of a compiled function is at version {found}; expected version {expected} instead"
        )))
    }
}

fn version(tensor: &Tensor<'_>) -> u32 {
    TensorRef::of(tensor).map_or(0, TensorRef::version)
}
