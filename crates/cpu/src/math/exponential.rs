//! The exponential, and the functions made from it.
//!
//! Each writes its argument as `n·ln 2 + r` with `n` whole and `r` small, and approximates a function of `r`.

use std::f64::consts::{LN_2, LOG2_E};

use firesteel_ir::{ElementOp, Unary};

use super::coefficients::{COSH, ERF, ERFC, EXP, EXP2, SINH, TANH};
use super::logarithm::precise_log;
use super::value::{Pair, Value, Whole};

pub(super) const LN_2_PARTS: (f64, f64) = (LN_2, 2.319_046_813_846_299_6e-17);

/// `x - n·ln 2`, rounded once: the first step is exact.
fn reduce<'a, V: Copy>(x: Value<'a, V>, n: Whole<'a, V>) -> Value<'a, V> {
    let (high, low) = x.split(LN_2_PARTS);
    n.value.mul_add(-low, n.value.mul_add(-high, x))
}

/// `x · 2^n`, for an `n` with twice the exponent bias. Two steps reach the subnormals and infinity.
fn scale<'a, V: Copy>(x: Value<'a, V>, n: Whole<'a, V>) -> Value<'a, V> {
    x.try_scale(n.value).unwrap_or_else(|| {
        let half = n.biased.shift_right(1);
        x * half.into_exponent() * (n.biased - half).into_exponent()
    })
}

/// Beyond this size, the exponential of an argument is 0 or infinite.
pub(super) fn saturation<V: Copy>(x: Value<'_, V>) -> f64 {
    x.by_width(150.0, 1200.0)
}

pub(super) fn exp<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    exp_of_sum(x, None)
}

/// `exp(x + correction)`, for a correction of a few ulps of `x`.
pub(super) fn exp_of_sum<'a, V: Copy>(x: Value<'a, V>, correction: Option<Value<'a, V>>) -> Value<'a, V> {
    let x = x.at_most(saturation(x)).at_least(-saturation(x));
    let n = x.nearest(LOG2_E, 2 * x.exponent_bias());
    let r = reduce(x, n);
    let r = correction.map_or(r, |correction| r + correction);
    scale(r.polynomial(&EXP).mul_add(r, 1.0).mul_add(r, 1.0), n)
}

pub(super) fn exp2<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let x = x.at_most(1.5 * saturation(x)).at_least(-1.5 * saturation(x));
    let n = x.nearest(1.0, 2 * x.exponent_bias());
    let r = x - n.value;
    scale(r.polynomial(&EXP2).mul_add(r, 1.0), n)
}

pub(super) fn expm1<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let clamped = x.at_most(x.by_width(89.0, 710.0)).at_least(-40.0);
    // Working with half the result keeps the power of two finite.
    let n = clamped.nearest(LOG2_E, x.exponent_bias() - 1);
    let half_power = n.biased.into_exponent();
    let (high, low) = x.split(LN_2_PARTS);
    let r = Pair::sum(n.value.mul_add(-high, clamped), n.value * -low);
    let tail = (r.high * r.high).mul_add(r.high.polynomial(&EXP), r.low);
    let half = half_power.mul_add(tail, half_power.mul_add(r.high, half_power - 0.5));
    (half + half).unless(x.abs().lt(1e-20), x)
}

/// `1 / (1 + 2^n·exp(r))`, with both sides scaled down so that results can be subnormal.
pub(super) fn sigmoid<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    const SHRINK: i32 = 64;
    let x = x.at_most(40.0).at_least(x.by_width(-105.0, -746.0));
    let n = x.nearest(-LOG2_E, x.exponent_bias() - i64::from(SHRINK));
    let (high, low) = x.split(LN_2_PARTS);
    let minus_r = n.value.mul_add(low, n.value.mul_add(high, x));
    let (one, power) = (x.constant(2f64.powi(-SHRINK)), n.biased.into_exponent());
    one / (power + (-power).mul_add(one_minus_exp_of_minus(minus_r), one))
}

/// `1 - exp(-r)` for a reduced `r`. The signs go into the coefficients, where they are free.
fn one_minus_exp_of_minus<V: Copy>(r: Value<'_, V>) -> Value<'_, V> {
    let signs = [-1.0, 1.0].into_iter().cycle();
    let coefficients: Vec<_> = r.by_width(EXP.single, EXP.double).iter().zip(signs).map(|(c, sign)| c * sign).collect();
    (r * r).mul_add(r.horner(&coefficients), r)
}

/// With `|x| = n·ln(2)/2 + r`, `t = tanh r` and `h = 2^(n-1)`, the addition theorem gives `u / (u + 1 - t)` for
/// `u = (h - ½) + (h + ½)·t`. Rounding `n` down keeps both terms positive, and the error of `u` cancels near 1.
pub(super) fn tanh<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs().at_most(20.0);
    let n = (size - 0.173).nearest(2.0 * LOG2_E, x.exponent_bias() - 1);
    let r = n.value.mul_add(-LN_2 / 2.0, size);
    let square = r * r;
    let t = (square * r).mul_add(square.polynomial(&TANH), r);
    let h = n.biased.into_exponent();
    let u = (h + 0.5).mul_add(t, h - 0.5);
    (u / (u + (x.constant(1.0) - t))).times_sign_of(x)
}

/// `1 - exp(-q)` for a polynomial `q`: one formula for the whole range, with no division.
pub(super) fn erf<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs().at_most(x.by_width(3.95, 5.95));
    let q = size.mul_add(size.polynomial(&ERF), size);
    let n = q.nearest(-LOG2_E, x.exponent_bias());
    let power = n.biased.into_exponent();
    power.mul_add(one_minus_exp_of_minus(n.value.mul_add(LN_2, q)), x.constant(1.0) - power).times_sign_of(x)
}

/// Every factor is moved into the exponent, where it can be summed with extra bits.
pub(super) fn erfc<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs().at_most(x.by_width(10.4, 27.5));
    let t = size / (size + 2.0);
    let divisor = Pair::sum(x.constant(1.0), size + size);
    let (square, logarithm) = (Pair::product(size, size), precise_log(divisor.high));
    let large = Pair::unordered_sum(square.high, logarithm.high);
    let exponent = Pair::sum(-large.high, t * (t - 0.5).polynomial(&ERFC));
    let correction = exponent.low - (large.low + square.low + logarithm.low + divisor.low / divisor.high);
    let tail = exp_of_sum(exponent.high, Some(correction));
    tail.unless(x.lt(0.0), x.constant(2.0) - tail)
}

/// The addition theorems, from `sinh` and `cosh` of `n·ln 2` and of `r`.
pub(super) fn sinh_or_cosh<V: Copy>(op: Unary, x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs();
    let n = size.nearest(LOG2_E, x.exponent_bias() - 1);
    let rising = n.biased.into_exponent();
    let falling = (x.constant(0.25).bits() + x.constant(1.0).bits() - rising.bits()).float();
    let (sinh_n, cosh_n) = (Pair::sum(rising, -falling), Pair::sum(rising, falling));
    let (same, other) = if op == Unary::Sinh { (sinh_n, cosh_n.high) } else { (cosh_n, sinh_n.high) };
    let r = reduce(size, n);
    let square = r * r;
    let tail = (other * r).mul_add(square.polynomial(&SINH), same.high * square.polynomial(&COSH));
    let result = same.high + other.mul_add(r, square.mul_add(tail, same.low));
    let result = if op == Unary::Sinh { result.times_sign_of(x) } else { result };
    result.patched(size.gt(x.by_width(80.0, 700.0)), ElementOp::Unary(op), [x])
}
