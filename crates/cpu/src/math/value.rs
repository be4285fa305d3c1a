//! A value in an expansion, with operators, so that formulas read as formulas and serve both float widths.

use std::cell::{RefCell, RefMut};
use std::ops;

use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, Unary};

use super::emit::Emit;

/// The coefficients for `F32` and for `F64`, lowest term first.
pub(super) struct Polynomial {
    pub single: &'static [f64],
    pub double: &'static [f64],
}

/// Lets many values share one emitter.
pub(super) trait Sink<V> {
    fn emit(&self) -> RefMut<'_, dyn Emit<V = V> + '_>;
}

impl<E: Emit> Sink<E::V> for RefCell<&mut E> {
    fn emit(&self) -> RefMut<'_, dyn Emit<V = E::V> + '_> {
        RefMut::map(self.borrow_mut(), |emit| &mut **emit as &mut dyn Emit<V = E::V>)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Value<'a, V> {
    pub raw: V,
    pub sink: &'a dyn Sink<V>,
}

/// A value, or a number that takes the type of the value it meets.
pub(super) trait Operand<'a, V>: Copy {
    fn like(self, other: Value<'a, V>) -> Value<'a, V>;
}

impl<'a, V: Copy> Operand<'a, V> for Value<'a, V> {
    fn like(self, _: Self) -> Self {
        self
    }
}

impl<'a, V: Copy> Operand<'a, V> for f64 {
    fn like(self, other: Value<'a, V>) -> Value<'a, V> {
        let element = Element::float(other.dtype(), self);
        other.derive(|emit| emit.constant(element))
    }
}

impl<'a, V: Copy> Operand<'a, V> for i64 {
    fn like(self, other: Value<'a, V>) -> Value<'a, V> {
        let element = Element::int(other.dtype(), self);
        other.derive(|emit| emit.constant(element))
    }
}

macro_rules! binary_operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, V: Copy, O: Operand<'a, V>> ops::$trait<O> for Value<'a, V> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.apply(ElementOp::Binary(Binary::$op), [self, other.like(self)])
            }
        }
    )*};
}

binary_operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl
);

impl<V: Copy> ops::Neg for Value<'_, V> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl<'a, V: Copy> Value<'a, V> {
    fn derive(self, make: impl FnOnce(&mut dyn Emit<V = V>) -> V) -> Self {
        Self { raw: make(&mut *self.sink.emit()), ..self }
    }

    fn apply<const N: usize>(self, op: ElementOp, operands: [Self; N]) -> Self {
        self.derive(|emit| emit.apply(op, &operands.map(|operand| operand.raw)))
    }

    pub fn dtype(self) -> DType {
        self.sink.emit().dtype(self.raw)
    }

    /// `single` if this value is 32 bits wide, else `double`.
    pub fn by_width<T>(self, single: T, double: T) -> T {
        if self.dtype().bytes() == 4 { single } else { double }
    }

    pub fn mantissa_bits(self) -> i64 {
        self.by_width(23, 52)
    }

    pub fn exponent_bias(self) -> i64 {
        self.by_width(127, 1023)
    }

    /// `number` rounded to this value's type.
    pub fn rounded(self, number: f64) -> f64 {
        Element::float(self.dtype(), number).to_f64()
    }

    /// The constant `high + low` as two numbers of this value's type.
    pub fn split(self, (high, low): (f64, f64)) -> (f64, f64) {
        (self.rounded(high), high - self.rounded(high) + low)
    }

    pub fn constant(self, number: f64) -> Self {
        number.like(self)
    }

    pub fn unary(self, op: Unary) -> Self {
        self.apply(ElementOp::Unary(op), [self])
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn mul_add(self, factor: impl Operand<'a, V>, addend: impl Operand<'a, V>) -> Self {
        self.apply(ElementOp::Fma, [self, factor.like(self), addend.like(self)])
    }

    pub fn compare(self, op: Compare, other: impl Operand<'a, V>) -> Self {
        self.apply(ElementOp::Compare(op), [self, other.like(self)])
    }

    pub fn lt(self, other: impl Operand<'a, V>) -> Self {
        self.compare(Compare::Lt, other)
    }

    pub fn gt(self, other: impl Operand<'a, V>) -> Self {
        other.like(self).lt(self)
    }

    pub fn is_nan(self) -> Self {
        self.compare(Compare::Ne, self)
    }

    /// This value, or `other` where `condition` holds.
    pub fn unless(self, condition: Self, other: impl Operand<'a, V>) -> Self {
        self.apply(ElementOp::Select, [condition, other.like(self), self])
    }

    /// This value where `condition` holds, else `other`.
    pub fn only_if(self, condition: Self, other: impl Operand<'a, V>) -> Self {
        other.like(self).unless(condition, self)
    }

    /// Keeps NaN.
    pub fn at_most(self, limit: f64) -> Self {
        let limit = self.constant(limit);
        self.derive(|emit| emit.lesser(limit.raw, self.raw))
    }

    /// Keeps NaN.
    pub fn at_least(self, limit: f64) -> Self {
        let limit = self.constant(limit);
        self.derive(|emit| emit.greater(limit.raw, self.raw))
    }

    pub fn bits(self) -> Self {
        self.apply(ElementOp::Bitcast(self.by_width(DType::I32, DType::I64)), [self])
    }

    pub fn float(self) -> Self {
        self.apply(ElementOp::Bitcast(self.by_width(DType::F32, DType::F64)), [self])
    }

    pub fn shift_right(self, count: i64) -> Self {
        self.derive(|emit| emit.shift_right_unsigned(self.raw, count as u32))
    }

    pub fn sign_bit(self) -> Self {
        self.bits() & self.by_width(i32::MIN.into(), i64::MIN)
    }

    /// Negated where the sign bit of `other` is set.
    pub fn times_sign_of(self, other: Self) -> Self {
        (self.bits() ^ other.sign_bit()).float()
    }

    pub fn try_scale(self, power: Self) -> Option<Self> {
        let raw = self.sink.emit().scale(self.raw, power.raw)?;
        Some(Self { raw, ..self })
    }

    pub fn patched<const N: usize>(self, needs_exact: Self, op: ElementOp, operands: [Self; N]) -> Self {
        self.derive(|emit| emit.patch(self.raw, needs_exact.raw, op, &operands.map(|operand| operand.raw)))
    }

    pub fn polynomial(self, polynomial: &Polynomial) -> Self {
        self.horner(self.by_width(polynomial.single, polynomial.double))
    }

    pub fn horner(self, coefficients: &[f64]) -> Self {
        let (&highest, lower) = coefficients.split_last().expect("a polynomial has a term");
        lower.iter().rev().fold(self.constant(highest), |sum, &coefficient| sum.mul_add(self, coefficient))
    }

    /// `self · factor`, rounded to a whole number, by an addition that leaves no bits for a fraction. The low bits of
    /// that sum hold the number plus `bias`, which saves a conversion that AVX2 lacks.
    pub fn nearest(self, factor: f64, bias: i64) -> Whole<'a, V> {
        let shift = ((3 << (self.mantissa_bits() - 1)) + bias) as f64;
        let sum = self.mul_add(factor, shift);
        Whole { value: sum - shift, biased: sum.bits() }
    }

    /// The float whose exponent field is the low bits of this integer.
    pub fn into_exponent(self) -> Self {
        (self << self.mantissa_bits()).float()
    }
}

#[derive(Clone, Copy)]
pub(super) struct Whole<'a, V> {
    pub value: Value<'a, V>,
    pub biased: Value<'a, V>,
}

/// A number of about twice the precision, as the unevaluated sum of two floats.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a, V> {
    pub high: Value<'a, V>,
    pub low: Value<'a, V>,
}

impl<'a, V: Copy> Pair<'a, V> {
    pub fn exact(high: Value<'a, V>) -> Self {
        Self { high, low: high.constant(0.0) }
    }

    /// Exact if `large` is a multiple of the ulp of `small`, as it is when it is larger or zero.
    pub fn sum(large: Value<'a, V>, small: Value<'a, V>) -> Self {
        let high = large + small;
        Self { high, low: large - high + small }
    }

    pub fn unordered_sum(a: Value<'a, V>, b: Value<'a, V>) -> Self {
        let swap = a.abs().lt(b.abs());
        Self::sum(a.unless(swap, b), b.unless(swap, a))
    }

    pub fn product(a: Value<'a, V>, b: impl Operand<'a, V>) -> Self {
        let high = a * b;
        Self { high, low: a.mul_add(b, -high) }
    }

    pub fn times(self, other: Self) -> Self {
        let Self { high, low } = Self::product(self.high, other.high);
        Self { high, low: self.high.mul_add(other.low, self.low.mul_add(other.high, low)) }
    }

    pub fn over(self, divisor: Self) -> Self {
        let reciprocal = self.high.constant(1.0) / divisor.high;
        let high = self.high * reciprocal;
        let remainder = (-high).mul_add(divisor.low, (-high).mul_add(divisor.high, self.high) + self.low);
        Self { high, low: remainder * reciprocal }
    }

    pub fn plus_low(self, small: Value<'a, V>) -> Self {
        Self { low: self.low + small, ..self }
    }

    pub fn sqrt(self) -> Self {
        let high = self.high.unary(Unary::Sqrt);
        // The bound keeps the root of 0 from dividing by it.
        Self { high, low: ((-high).mul_add(high, self.high) + self.low) / (high + high).at_least(1e-30) }
    }

    pub fn rounded(self) -> Value<'a, V> {
        self.high + self.low
    }
}
