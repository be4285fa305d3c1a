//! Transcendental functions, written in terms of the operations that a vector unit has.
//!
//! One formula serves `F32` and `F64`, with a polynomial for each. Every function is within 2 ulp of the truth over
//! its whole range, and right for NaN, infinities, signed zeros and subnormals. The tests measure that.
//! An expansion keeps to one width, converts nothing between integers and floats, and shifts only by constants.

mod algebraic;
mod coefficients;
mod exponential;
mod inverse;
mod logarithm;
#[cfg(test)]
mod tests;
mod trigonometry;
mod value;

use std::cell::RefCell;

use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, Unary};
use value::Value;

/// Where an expansion puts its instructions.
pub(crate) trait Emit {
    type V: Copy;

    fn constant(&mut self, value: Element) -> Self::V;
    fn apply(&mut self, op: ElementOp, operands: &[Self::V]) -> Self::V;
    fn dtype(&self, value: Self::V) -> DType;
    /// `fast`, except that lanes where the bool `needs_exact` holds are `op.apply(operands)`, by scalar code.
    fn patch(&mut self, fast: Self::V, needs_exact: Self::V, op: ElementOp, operands: &[Self::V]) -> Self::V;

    /// `if a < b { a } else { b }` on floats: x86's `min`, which lets a NaN through only as `b`.
    fn lesser(&mut self, a: Self::V, b: Self::V) -> Self::V {
        let less = self.apply(ElementOp::Compare(Compare::Lt), &[a, b]);
        self.apply(ElementOp::Select, &[less, a, b])
    }

    /// `if a > b { a } else { b }` on floats: x86's `max`.
    fn greater(&mut self, a: Self::V, b: Self::V) -> Self::V {
        let more = self.apply(ElementOp::Compare(Compare::Lt), &[b, a]);
        self.apply(ElementOp::Select, &[more, a, b])
    }

    /// Shifts an `I32` or `I64` right by `count` in `1..bits`, bringing in zeros.
    fn shift_right_unsigned(&mut self, value: Self::V, count: u32) -> Self::V {
        let dtype = self.dtype(value);
        let kept = self.constant(Element::from_bits(dtype, Element::int(dtype, -1).bits >> count));
        let count = self.constant(Element::int(dtype, count.into()));
        let shifted = self.apply(ElementOp::Binary(Binary::Shr), &[value, count]);
        self.apply(ElementOp::Binary(Binary::And), &[shifted, kept])
    }

    /// `value · 2^power` rounded once, for a float `power` that is a whole number, if the target has an instruction
    /// for it, as AVX-512 has.
    fn scale(&mut self, _value: Self::V, _power: Self::V) -> Option<Self::V> {
        None
    }
}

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
