//! Transcendental functions, written in terms of the operations that a vector unit has.
//!
//! One formula serves `F32` and `F64`, with a polynomial for each. Every function is within 2 ulp of the truth over
//! its whole range, and right for NaN, infinities, signed zeros and subnormals. The tests measure that.
//! An expansion keeps to one width, converts nothing between integers and floats, and shifts only by constants.

mod algebraic;
mod coefficients;
mod emit;
mod exponential;
mod inverse;
mod logarithm;
#[cfg(test)]
mod tests;
mod trigonometry;
mod value;

use std::cell::RefCell;

pub(crate) use emit::Emit;
use firesteel_ir::{Binary, ElementOp, Unary};
use value::Value;

/// Emits `op` as simpler operations. `None`, with nothing emitted, if it has no such form.
pub(crate) fn expand<E: Emit>(emit: &mut E, op: ElementOp, operands: &[E::V]) -> Option<E::V> {
    let sink = RefCell::new(emit);
    let operand = |index: usize| Value { raw: operands[index], sink: &sink };
    let x = operand(0);
    let result = match op {
        ElementOp::Unary(op) => match op {
            Unary::Exp => exponential::exp(x),
            Unary::Exp2 => exponential::exp2(x),
            Unary::Expm1 => exponential::expm1(x),
            Unary::Sigmoid => exponential::sigmoid(x),
            Unary::Tanh => exponential::tanh(x),
            Unary::Erf => exponential::erf(x),
            Unary::Erfc => exponential::erfc(x),
            Unary::Sinh | Unary::Cosh => exponential::sinh_or_cosh(op, x),
            Unary::Log => logarithm::log(x),
            Unary::Log1p => logarithm::log1p(x),
            Unary::Log2 => logarithm::log2(x),
            Unary::Log10 => logarithm::log10(x),
            Unary::Sin | Unary::Cos | Unary::Tan => trigonometry::sin_cos_or_tan(op, x),
            Unary::Asin => inverse::asin(x),
            Unary::Acos => inverse::acos(x),
            Unary::Atan => inverse::atan(x),
            Unary::Asinh => inverse::asinh(x),
            Unary::Acosh => inverse::acosh(x),
            Unary::Atanh => inverse::atanh(x),
            Unary::Rsqrt => x.constant(1.0) / x.unary(Unary::Sqrt),
            _ => return None,
        },
        ElementOp::Binary(Binary::Pow) => logarithm::pow(x, operand(1)),
        ElementOp::Binary(Binary::Atan2) => inverse::atan2(x, operand(1)),
        ElementOp::Binary(Binary::Hypot) => algebraic::hypot(x, operand(1)),
        ElementOp::Binary(Binary::Rem) if x.dtype().is_float() => algebraic::remainder(x, operand(1)),
        _ => return None,
    };
    Some(result.raw)
}
