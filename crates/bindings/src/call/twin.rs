//! Gives the values that a backward recalls the history that they have in eager.
//!
//! Without it, terms of higher order would vanish under `create_graph`. The values become the outputs of a *twin* of
//! the original node. The twin's only input is the original's *relay*, an empty extra output, so the engine runs it
//! first. It leaves the gradients that it receives with the original, whose backward takes them as further tangents.
//! A call that is never differentiated twice thus pays for one empty tensor, and keeps none of its inputs alive.

use std::sync::Mutex;

use firesteel_driver::lock;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyDict, PyTuple};

use super::node::State;
use super::torch::{Tensor, Torch};

pub fn relay(py: Python<'_>) -> PyResult<Tensor<'_>> {
    static TEMPLATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let template = TEMPLATE.get_or_try_init(py, || {
        let (torch, options) = (py.import("torch")?, PyDict::new(py));
        options.set_item("device", "cpu")?;
        PyResult::Ok(torch.call_method("empty", (0,), Some(&options))?.unbind())
    })?;
    // The quickest way to a new tensor.
    template.bind(py).getattr(intern!(py, "data"))
}

#[pyclass(frozen)]
pub struct Twin {
    pub original: Py<State>,
}

impl Twin {
    pub fn attach<'py>(original: &Bound<'py, State>, relay: &Tensor<'py>, values: Vec<&Tensor<'py>>) -> PyResult<()> {
        let py = original.py();
        let parts = (Self { original: original.clone().unbind() }, PyTuple::new(py, values)?, ());
        Torch::get(py)?.node_module.call_method1(py, "attach_untransformed", (parts, relay)).map(drop)
    }

    /// Gives the relay no gradient. The engine runs the original all the same.
    pub fn backward<'py>(&self, tangents: &Bound<'py, PyTuple>) -> PyResult<Vec<Option<Tensor<'py>>>> {
        let (py, torch) = (tangents.py(), Torch::get(tangents.py())?);
        let pass = torch.current_pass(py)?;
        lock(&self.original.get().returned.0).push((pass, tangents.clone().unbind()));
        // A pass that asks only for gradients of the original's outputs ends without running it.
        let original = self.original.clone_ref(py);
        let discard = PyCFunction::new_closure(py, None, None, move |_, _| drop(original.get().returned.remove(pass)))?;
        torch.node_module.call_method1(py, "after_this_pass", (discard,))?;
        Ok(vec![None])
    }
}

/// What twins have left with a node: gradients of its exposed values, and the backward pass that they belong to.
#[derive(Default)]
pub struct Returned(Mutex<Vec<(i64, Py<PyTuple>)>>);

impl Returned {
    /// The sums for the pass in progress: none at all, or one for each exposed value.
    pub fn take<'py>(&self, py: Python<'py>) -> PyResult<Vec<Option<Tensor<'py>>>> {
        let mut sums: Vec<Option<Tensor<'py>>> = Vec::new();
        if lock(&self.0).is_empty() {
            return Ok(sums);
        }
        for list in self.remove(Torch::get(py)?.current_pass(py)?) {
            let list = list.into_bound(py);
            sums.resize(list.len(), None);
            for (sum, gradient) in sums.iter_mut().zip(list).filter(|(_, gradient)| !gradient.is_none()) {
                *sum = Some(sum.take().map_or_else(|| Ok(gradient.clone()), |sum| sum.add(&gradient))?);
            }
        }
        Ok(sums)
    }

    fn remove(&self, pass: i64) -> Vec<Py<PyTuple>> {
        lock(&self.0).extract_if(.., |(owner, _)| *owner == pass).map(|(_, list)| list).collect()
    }
}
