//! The operations that an expansion may ask of a code path.

use firesteel_ir::{Binary, Compare, DType, Element, ElementOp};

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
