//! The dtypes that real kernels give where fake kernels give others. [`probe`](crate::probe) corrects layouts.

use firesteel_ir::{DType, Device};

use crate::error::HostResult;
use crate::fake::Fake;
use crate::operator::Operator;
use crate::value::Value;

/// How a fake kernel is wrong.
#[derive(Clone, Copy)]
pub enum Correction {
    /// Older ones give attention's logarithms in single precision, also for float64.
    Logarithms,
    /// Beside float32 parameters, the CPU keeps a norm's statistics in float32. The fake kernels round them.
    Statistics,
    /// The first result has the dtype of the argument at this position.
    LikeArgument(usize),
}

impl Correction {
    pub fn of(operator: &Operator) -> Option<Self> {
        let correction = match operator.family {
            "_scaled_dot_product_flash_attention_for_cpu" => Self::Logarithms,
            "native_layer_norm" | "native_group_norm" | "native_batch_norm" => Self::Statistics,
            family if family.starts_with("_native_batch_norm_legit") => Self::Statistics,
            "huber_loss" => Self::LikeArgument(0),
            "native_group_norm_backward" => Self::LikeArgument(1),
            _ => return None,
        };
        operator.returns_no_operand().then_some(correction)
    }

    /// For each result, its real dtype if that is another than the fake's.
    pub fn real_dtypes(self, values: &[Value<Fake>], results: &[Value<Fake>]) -> HostResult<Vec<Option<DType>>> {
        let dtype = |value: &Value<Fake>| value.tensor().map(|fake| Ok(fake.ty()?.dtype)).transpose();
        let fakes: Vec<Option<DType>> = results.iter().map(dtype).collect::<HostResult<_>>()?;
        let (positions, real) = match self {
            Self::Logarithms => (1..2, fakes[0].filter(|&output| output == DType::F64)),
            Self::LikeArgument(at) => (0..1, dtype(&values[at])?),
            Self::Statistics => {
                let operands = Value::tensors(values).into_iter().map(|it| it.ty()).collect::<HostResult<Vec<_>>>()?;
                let is_mixed = operands[0].device == Device::Cpu && operands.iter().any(|it| it.dtype == DType::F32);
                (1..3, (is_mixed && fakes[1].is_some_and(|it| it.bytes() == 2)).then_some(DType::F32))
            }
        };
        let is_wrong = |at: usize| positions.contains(&at) && fakes[at].is_some() && fakes[at] != real;
        Ok((0..fakes.len()).map(|at| real.filter(|_| is_wrong(at))).collect())
    }
}
