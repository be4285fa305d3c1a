//! Finds what a function may change before `explain` calls it, so that it can be put back.
//!
//! The arguments of its graphs come too late for what it does before them, such as `zero_grad`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyModule, PyTuple, PyType};
use rustc_hash::FxHashMap;

use crate::convert::Object;
use crate::host::TensorRef;
use crate::specialize::fixed_parts;

/// How many references are followed from the function and its arguments.
const DEPTH: usize = 4;
/// A longer container is taken for a data set, and not searched.
const LONGEST: usize = 1000;

/// The tensors that `function` takes or names, and the instances of `owners`, such as modules, that are near it.
#[pyfunction]
pub fn within_reach<'py>(
    function: Object<'py>,
    args: Vec<Object<'py>>,
    owners: &Object<'py>,
) -> PyResult<Vec<Object<'py>>> {
    let mut found = [args.clone(), references(&function)].concat();
    found.retain(|value| TensorRef::of(value).is_some());
    // It keeps each object alive, so that no other gets its address.
    let mut seen = FxHashMap::default();
    let mut level = [vec![function], args].concat();
    for depth in 0..=DEPTH {
        level.retain(|value| seen.insert(value.as_ptr(), value.clone()).is_none());
        for value in &level {
            if value.get_type().is_subclass(owners)? {
                found.push(value.clone());
            }
        }
        if depth < DEPTH {
            level = level.iter().flat_map(references).collect();
        }
    }
    Ok(found)
}

/// None where they cannot be read: a closure's cell may be empty, and a weak proxy dead.
fn references<'py>(value: &Object<'py>) -> Vec<Object<'py>> {
    try_references(value).unwrap_or_default()
}

fn try_references<'py>(value: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    let values = |table: Object<'py>| table.call_method0("values")?.try_iter()?.collect::<PyResult<Vec<_>>>();
    let inspect = value.py().import("inspect")?;
    let is_table = value.is_instance_of::<PyDict>();
    if inspect.call_method1("isfunction", (value,))?.is_truthy()? {
        let named = inspect.call_method1("getclosurevars", (value,))?;
        Ok([values(named.getattr("nonlocals")?)?, values(named.getattr("globals")?)?].concat())
    } else if is_table || value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        match value.len()? {
            length if length > LONGEST => Ok(Vec::new()),
            _ if is_table => values(value.clone()),
            _ => value.try_iter()?.collect(),
        }
    } else if let Some(parts) = fixed_parts(value)? {
        Ok(parts.iter().flat_map(|part| [vec![part.clone()], references(part)].concat()).collect())
    } else if value.is_instance_of::<PyModule>() || value.is_instance_of::<PyType>() {
        Ok(Vec::new())
    } else {
        values(value.getattr("__dict__")?)
    }
}
