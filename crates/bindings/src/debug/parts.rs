//! The plain tensors behind the values of an outcome, and which of them share memory.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

use crate::convert::Object;
use crate::flatten::is_wrapper;
use crate::host::TensorRef;

/// The plain tensors inside a wrapper subclass, under names such as "scale of NAME". Any other is its own part.
#[pyfunction]
#[pyo3(signature = (tensor, name=""))]
pub fn parts_of<'py>(tensor: &Object<'py>, name: &str) -> PyResult<Bound<'py, PyDict>> {
    let parts = PyDict::new(tensor.py());
    if !is_wrapper(tensor)? {
        parts.set_item(name, tensor)?;
        return Ok(parts);
    }
    for field in tensor.call_method0("__tensor_flatten__")?.get_item(0)?.try_iter()? {
        let field = field?.str()?;
        let inner = tensor.getattr(&field)?;
        if TensorRef::of(&inner).is_some() {
            parts.update(parts_of(&inner, &format!("{field} of {name}"))?.as_mapping())?;
        }
    }
    Ok(parts)
}

/// `values` with the class and the parts of each wrapper subclass in its place, by which it is compared.
#[pyfunction]
pub fn without_wrappers<'py>(values: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
    let plain = PyDict::new(values.py());
    for (name, value) in values {
        if is_wrapper(&value)? {
            plain.set_item(&name, format!("a {}", value.get_type().name()?))?;
        }
        plain.update(parts_of(&value, name.extract()?)?.as_mapping())?;
    }
    Ok(plain)
}

/// For each plain tensor with elements among `values`, the name of the first that is in the same memory.
#[pyfunction]
pub fn aliases_among<'py>(values: &Bound<'py, PyDict>) -> PyResult<Bound<'py, PyDict>> {
    let (aliases, mut owners) = (PyDict::new(values.py()), FxHashMap::default());
    for (name, value) in without_wrappers(values)? {
        if let Some(layout) = TensorRef::of(&value).and_then(TensorRef::layout)
            && !layout.sizes.contains(&0)
        {
            aliases.set_item(&name, &*owners.entry(layout.storage).or_insert_with(|| name.clone()))?;
        }
    }
    Ok(aliases)
}
