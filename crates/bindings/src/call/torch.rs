//! The few Python objects that the call path uses, looked up once.

use firesteel_ir::TensorType;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;

use crate::convert::compat;
use crate::host::ambient::engine;
use crate::host::{TensorRef, ambient};

pub type Tensor<'py> = Bound<'py, PyAny>;

pub struct Torch {
    tensor_type: Py<PyAny>,
    parameter_type: Py<PyAny>,
    pub empty_strided: Py<PyAny>,
    /// The module `firesteel._run.node`, its `attach`, and the type of the nodes that this makes.
    pub node_module: Py<PyModule>,
    pub attach: Py<PyAny>,
    pub node_type: Py<PyAny>,
    /// Gives what autograd holds for such a node.
    pub saved_tensors: Py<PyAny>,
    forward_ad: Py<PyModule>,
    is_any_autocast_enabled: Py<PyAny>,
    are_overrides_enabled: Py<PyAny>,
    current_pass: Py<PyAny>,
    dual_level: Py<PyString>,
    saving_hooks: Py<PyAny>,
    is_anomaly_enabled: Py<PyAny>,
    is_nan_check_enabled: Py<PyAny>,
    accumulator_type: Py<PyAny>,
    will_execute: Py<PyAny>,
}

/// While it lives, Dynamo takes up no Python frame. It would ours, in a `backward()` that compiled code has called.
pub struct HiddenFromDynamo<'py> {
    set: Bound<'py, PyAny>,
    callback: Bound<'py, PyAny>,
}

impl<'py> HiddenFromDynamo<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        let set = compat!(py, "set_frame_callback");
        Ok(Self { callback: set.call1((py.None(),))?, set: set.clone() })
    }
}

impl Drop for HiddenFromDynamo<'_> {
    fn drop(&mut self) {
        if !self.callback.is_none() {
            self.set.call1((&self.callback,)).map_err(|error| error.write_unraisable(self.set.py(), None)).ok();
        }
    }
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let (torch, node_module) = (py.import("torch")?, py.import("firesteel._run.node")?);
            let public = |name: &str| PyResult::Ok(torch.getattr(name)?.unbind());
            let private = |name: &str| PyResult::Ok(py.import("firesteel._compat")?.getattr(name)?.unbind());
            Ok(Self {
                tensor_type: public("Tensor")?,
                parameter_type: py.import("torch.nn")?.getattr("Parameter")?.unbind(),
                empty_strided: public("empty_strided")?,
                attach: node_module.getattr("attach")?.unbind(),
                node_type: node_module.getattr("Node")?.unbind(),
                saved_tensors: private("saved_tensors")?,
                node_module: node_module.unbind(),
                forward_ad: py.import("torch.autograd.forward_ad")?.unbind(),
                is_any_autocast_enabled: private("is_any_autocast_enabled")?,
                are_overrides_enabled: private("are_overrides_enabled")?,
                current_pass: private("current_pass")?,
                dual_level: private("DUAL_LEVEL")?.extract(py)?,
                saving_hooks: private("saving_hooks")?,
                is_anomaly_enabled: public("is_anomaly_enabled")?,
                is_nan_check_enabled: public("is_anomaly_check_nan_enabled")?,
                accumulator_type: private("AccumulateGrad")?,
                will_execute: private("will_execute")?,
            })
        })
    }

    pub fn is_any_autocast_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_any_autocast_enabled.call0(py)?.is_truthy(py)
    }

    /// A number for the backward pass that this thread is running.
    pub fn current_pass(&self, py: Python<'_>) -> PyResult<i64> {
        self.current_pass.call0(py)?.extract(py)
    }

    /// Whether the backward pass in progress runs `node`, or returns the gradient that is sent to it.
    pub fn will_run(&self, node: &Bound<'_, PyAny>) -> PyResult<bool> {
        if node.get_type().is(&self.accumulator_type) {
            // Python would raise for it under `autograd.grad`.
            // SAFETY: the object of one of autograd's C++ nodes has the node's address right after its header.
            return Ok(engine::will_run(unsafe { node.as_ptr().add(1).cast::<usize>().read() }));
        }
        Ok(!node.is_none() && self.will_execute.bind(node.py()).call1((node,))?.is_truthy()?)
    }

    /// The saved-tensor hooks that are in force, as a pair.
    pub fn saving_hooks<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        Ok(Some(self.saving_hooks.bind(py).call1((false,))?).filter(|hooks| !hooks.is_none()))
    }

    /// Whether anomaly mode is on, and looks for NaN.
    pub fn checks_for_nan(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.is_anomaly_enabled.call0(py)?.is_truthy(py)? && self.is_nan_check_enabled.call0(py)?.is_truthy(py)?)
    }

    /// Whether a `torch.func` transform or forward-mode differentiation has to see the operators on these tensors.
    pub fn is_transformed<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        tensors: impl IntoIterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<bool> {
        if ambient::is_under_transform() {
            return Ok(true);
        }
        let forward_ad = self.forward_ad.bind(py);
        if forward_ad.getattr(&self.dual_level)?.extract::<i64>()? < 0 {
            return Ok(false);
        }
        for tensor in tensors {
            if !forward_ad.call_method1("unpack_dual", (tensor,))?.get_item(1)?.is_none() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn is_parameter(&self, tensor: &Bound<'_, PyAny>) -> bool {
        tensor.get_type().is(&self.parameter_type)
    }

    /// Whether it is a tensor, of no subclass that changes what operators do.
    pub fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> bool {
        tensor.get_type().is(&self.tensor_type) || self.is_parameter(tensor) || self.is_muted(tensor)
    }

    /// Whether its subclass has no `__torch_dispatch__`, and this thread has turned `__torch_function__` off.
    fn is_muted(&self, tensor: &Bound<'_, PyAny>) -> bool {
        let are_enabled = || self.are_overrides_enabled.bind(tensor.py()).call0()?.is_truthy();
        TensorRef::of(tensor).is_some_and(TensorRef::is_ordinary) && matches!(are_enabled(), Ok(false))
    }

    /// Whether it is the kind of tensor that `ty` stands for, in no wrapper or subclass that changes what operators do.
    pub fn can_run_on(&self, tensor: &Bound<'_, PyAny>, ty: &TensorType) -> bool {
        self.is_plain(tensor) && (ty.opaque || TensorRef::of(tensor).is_some_and(TensorRef::is_ordinary))
    }
}
