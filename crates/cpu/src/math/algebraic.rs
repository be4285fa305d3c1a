//! Functions of two arguments that need no polynomial. Scalar code takes the lanes at the ends of the range.

use firesteel_ir::{Binary, Compare, ElementOp, Unary};

use super::value::Value;

pub(super) fn hypot<'a, V: Copy>(a: Value<'a, V>, b: Value<'a, V>) -> Value<'a, V> {
    let (squares, limit) = (a.mul_add(a, b * b), a.by_width(1e30, 1e280));
    let underflows = squares.lt(1.0 / limit) & (a.abs() + b.abs()).gt(0.0);
    let irregular = underflows | squares.gt(limit) | squares.is_nan();
    squares.unary(Unary::Sqrt).patched(irregular, ElementOp::Binary(Binary::Hypot), [a, b])
}

/// Exact: while whole numbers are, the rounded quotient is right or one too large, and either rest is a float.
pub(super) fn remainder<'a, V: Copy>(a: Value<'a, V>, b: Value<'a, V>) -> Value<'a, V> {
    let quotient = (a.abs() / b.abs()).unary(Unary::Trunc);
    let rest = (-quotient).mul_add(b.abs(), a.abs());
    let irregular = a.constant((1i64 << a.mantissa_bits()) as f64).compare(Compare::Le, quotient) | rest.is_nan();
    rest.unless(rest.lt(0.0), rest + b.abs()).times_sign_of(a).patched(
        irregular,
        ElementOp::Binary(Binary::Rem),
        [a, b],
    )
}
