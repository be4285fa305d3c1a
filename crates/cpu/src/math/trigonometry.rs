//! Sine, cosine and tangent.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

use firesteel_ir::{Compare, ElementOp, Unary};

use super::coefficients::{COS, SIN};
use super::value::{Pair, Value};

pub(super) const HALF_PI_PARTS: (f64, f64) = (FRAC_PI_2, 6.123_233_995_736_766e-17);

/// Writes `|x| = n·π/2 + r`, and picks from `sin r` and `cos r` by the quadrant `n`.
pub(super) fn sin_cos_or_tan<V: Copy>(op: Unary, x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs();
    // The cosine is the sine one quadrant on.
    let n = size.nearest(FRAC_2_PI, (op == Unary::Cos).into());
    let (first, second) = x.split(HALF_PI_PARTS);
    let third = x.by_width(-1.715_124_499_442_883e-15, -1.497_384_904_859_169_8e-33);
    let product = Pair::product(n.value, -second);
    let Pair { high: r, low } = Pair::sum(n.value.mul_add(-first, size), product.high);
    let low = n.value.mul_add(-third, low + product.low);

    let square = r * r;
    let sine_tail = (square * r).mul_add(square.polynomial(&SIN), low);
    let cosine_tail = square.mul_add(square.polynomial(&COS), -r * low);
    let even = (n.biased & 1).compare(Compare::Eq, 0);
    let width = x.by_width(32, 64);
    let result = if op == Unary::Tan {
        let (sine, cosine) = (Pair::sum(r, sine_tail), Pair::sum(x.constant(1.0), cosine_tail));
        let quotient = pick(even, sine, cosine).over(pick(even, cosine, sine)).rounded();
        (quotient.bits() ^ (n.biased << (width - 1))).float()
    } else {
        (r + sine_tail).only_if(even, cosine_tail + 1.0).times_sign_of((n.biased << (width - 2)).float())
    };
    let result = if op == Unary::Cos { result } else { result.times_sign_of(x) };
    // Three parts of π are too few beyond this.
    result.patched(size.gt(x.by_width(131_072.0, 1e12)), ElementOp::Unary(op), [x])
}

fn pick<'a, V: Copy>(first: Value<'a, V>, a: Pair<'a, V>, b: Pair<'a, V>) -> Pair<'a, V> {
    Pair { high: a.high.only_if(first, b.high), low: a.low.only_if(first, b.low) }
}
