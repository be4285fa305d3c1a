//! An operator that a call plan makes again under autograd, mostly to rebuild a view among the results.

use firesteel_ir::{Bindings, Call};
use firesteel_libtorch::TensorRef;
use firesteel_libtorch::dispatcher::BoxedCall;
use pyo3::prelude::*;
use smallvec::{SmallVec, smallvec};

use super::tensor::tensor_to_py;
use super::{Operator, boxing};

pub struct Replayed {
    operator: Operator,
    /// For one tensor from one other. Python's binding would parse its arguments and hand over the GIL.
    boxed: Option<BoxedCall>,
}

impl Replayed {
    /// Only the first `results` tensors are wanted.
    pub fn load<T>(py: Python<'_>, call: &Call<T>, results: usize) -> PyResult<Self> {
        let operator = Operator::load(py, call)?;
        let is_unary = call.operands().len() == 1 && operator.returns_operand == [false];
        let boxed = if is_unary && results == 1 { boxing::prepare(py, &operator, call)? } else { None };
        Ok(Self { operator, boxed })
    }

    /// The tensors that it makes.
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        operands: &[Bound<'py, PyAny>],
        bindings: &Bindings,
    ) -> PyResult<SmallVec<[Bound<'py, PyAny>; 4]>> {
        if let Some((boxed, operand)) = self.boxed.as_ref().zip(operands.first().and_then(TensorRef::of))
            && let Some(made) = boxed.apply(operand, bindings).map_err(|thrown| boxing::translate(py, &thrown))?
        {
            return Ok(smallvec![tensor_to_py(py, &made)?]);
        }
        self.operator.flatten(self.operator.call(py, operands, bindings)?)
    }
}
