//! Describes the real arguments of a call to the driver's guards and to its specializer.

use firesteel_driver::specialize::{Extra, Observed, Sharing, Value};
use firesteel_driver::{Arguments, Tensor};
use firesteel_ir::{DType, Element};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use super::Object;
use super::torch::Torch;
use crate::convert::element_from_py;
use crate::host::{TensorRef, ambient};

pub struct Real<'a, 'py> {
    pub torch: &'static Torch,
    pub args: &'a [Object<'py>],
}

impl Arguments for Real<'_, '_> {
    fn count(&self) -> usize {
        self.args.len()
    }

    fn number(&self, at: usize, dtype: DType) -> Option<Element> {
        element_from_py(&self.args[at], dtype).ok()
    }

    fn tensor(&self, at: usize) -> Option<Tensor<'_>> {
        if self.is_plain(at) { describe(&self.args[at]) } else { None }
    }

    fn is_plain(&self, at: usize) -> bool {
        self.torch.is_plain(&self.args[at])
    }
}

impl Real<'_, '_> {
    pub fn value(&self, at: usize) -> Value<'_> {
        let arg = &self.args[at];
        match self.tensor(at) {
            Some(tensor) => Value::Tensor { tensor, is_parameter: self.torch.is_parameter(arg) },
            None if arg.is_exact_instance_of::<PyFloat>() => Value::Float,
            None if arg.is_exact_instance_of::<PyInt>() => arg.extract().map_or(Value::Other, Value::Integer),
            None => Value::Other,
        }
    }
}

fn describe<'a>(object: &'a Object<'_>) -> Option<Tensor<'a>> {
    let real = TensorRef::of(object).filter(|real| real.is_ordinary())?;
    let start = real.storage_start();
    Some(Tensor {
        dtype: real.dtype(),
        device: real.device()?,
        sizes: real.sizes(),
        strides: real.strides(),
        offset: real.storage_offset(),
        storage: start..start.wrapping_add(real.storage_bytes()),
        requires_grad: real.requires_grad(),
        has_lazy_sign: real.is_conj() || real.is_neg(),
        is_writable: !real.is_inference() || ambient::is_inference_mode_enabled(),
    })
}

/// The arguments of a call, for a module that depends on how they share memory.
pub struct Exact<'py> {
    pub sharing: Sharing,
    /// Without their lazy signs, which the trace puts on again.
    pub unsigned: Vec<Object<'py>>,
    bases: Vec<Object<'py>>,
}

/// What `firesteel._compile.arguments.histories` gives for each argument.
#[derive(FromPyObject)]
struct History<'py>(Object<'py>, Object<'py>, Option<bool>, bool);

impl<'py> Exact<'py> {
    /// `None` unless all tensors are plain.
    pub fn of(py: Python<'py>, args: &[Object<'py>]) -> PyResult<Option<Self>> {
        let real = Real { torch: Torch::get(py)?, args };
        if (0..args.len()).any(|at| TensorRef::of(&args[at]).is_some() && real.tensor(at).is_none()) {
            return Ok(None);
        }
        let histories = real.torch.node_module.bind(py).call_method1(intern!(py, "histories"), (args,))?;
        let histories: Vec<History<'py>> = histories.extract()?;
        let observed: Vec<_> = args.iter().zip(&histories).map(|(arg, history)| observe(arg, history)).collect();
        let sharing = Sharing::of(&observed);
        let (unsigned, bases) = histories.into_iter().map(|History(unsigned, base, ..)| (unsigned, base)).unzip();
        Ok(Some(Self { sharing, unsigned, bases }))
    }

    /// `None` unless they share memory as `expected`.
    pub fn matching(py: Python<'py>, args: &[Object<'py>], expected: &Sharing) -> PyResult<Option<Self>> {
        if ambient::is_under_transform() || !expected.may_be_of(&Real { torch: Torch::get(py)?, args }) {
            return Ok(None);
        }
        Ok(Self::of(py, args)?.filter(|exact| exact.sharing == *expected))
    }

    pub fn extras(&self, extras: &[Extra]) -> PyResult<Vec<Object<'py>>> {
        let make = |extra: &Extra| match *extra {
            Extra::Base(at) => Ok(self.bases[at].clone()),
            Extra::Storage(at) => {
                let (tensor, py) = (&self.unsigned[at], self.unsigned[at].py());
                let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
                tensor.call_method1(intern!(py, "new_empty"), (0,))?.call_method1(intern!(py, "set_"), (storage,))
            }
        };
        extras.iter().map(make).collect()
    }
}

fn observe<'a>(arg: &Object<'_>, history: &'a History<'_>) -> Option<Observed<'a>> {
    let (real, History(unsigned, base, is_leaf, has_own_history)) = (TensorRef::of(arg)?, history);
    Some(Observed {
        tensor: describe(unsigned)?,
        signs: (real.is_conj(), real.is_neg()),
        id: unsigned.as_ptr().addr(),
        storage_id: real.storage_id(),
        is_leaf: *is_leaf,
        has_own_history: *has_own_history,
        base: describe(base).map(|tensor| (base.as_ptr().addr(), tensor)),
    })
}
