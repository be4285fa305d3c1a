//! Tensors that have a type and no contents.

use firesteel_ir::{Bindings, Size, TensorType};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::torch::Torch;
use crate::convert::{Raise, device_to_py, dtype_to_py};

/// Makes tensors of one type whose elements all share one place, which nothing reads.
pub struct StandIn {
    sizes: Vec<Size>,
    options: Py<PyDict>,
}

impl StandIn {
    pub fn new(py: Python<'_>, ty: TensorType) -> PyResult<Self> {
        let options = PyDict::new(py);
        options.set_item("dtype", dtype_to_py(py, ty.dtype)?)?;
        options.set_item("device", device_to_py(py, ty.device)?)?;
        Ok(Self { sizes: ty.sizes, options: options.unbind() })
    }

    pub fn make<'py>(&self, py: Python<'py>, bindings: &Bindings) -> PyResult<Bound<'py, PyAny>> {
        let sizes = self.sizes.iter().map(|size| size.evaluate(bindings)).collect::<Result<Vec<_>, _>>();
        let shape = (sizes.map_err(Raise::raise)?, vec![0i64; self.sizes.len()]);
        Torch::get(py)?.empty_strided.bind(py).call(shape, Some(self.options.bind(py)))
    }
}
