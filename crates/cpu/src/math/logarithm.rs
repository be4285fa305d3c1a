//! Logarithms and powers.
//!
//! Each writes its argument as `2^exponent · (1 + fraction)`, with the second factor between `√½` and `√2`.

use std::f64::consts::{FRAC_1_SQRT_2, LOG2_E, LOG10_2, LOG10_E};

use firesteel_ir::{Binary, Compare, Element, ElementOp, Unary};

use super::coefficients::{ATANH, LOG};
use super::exponential::{LN_2_PARTS, exp_of_sum, saturation};
use super::value::{Pair, Value};

struct Parts<'a, V> {
    exponent: Value<'a, V>,
    fraction: Value<'a, V>,
}

impl<'a, V: Copy> Parts<'a, V> {
    /// For a positive normal `x`. `excess` turns the bias of the exponent into all that is to be taken off it.
    fn of_normal(x: Value<'a, V>, excess: impl FnOnce(f64) -> Value<'a, V>) -> Self {
        let bits = |number| Element::float(x.dtype(), number).bits as i64;
        let shifted = x.bits() + (bits(1.0) - bits(FRAC_1_SQRT_2));
        let mantissa = (shifted & ((1 << x.mantissa_bits()) - 1)) + bits(FRAC_1_SQRT_2);
        // An integer put in the low bits of this float adds itself to it.
        let carrier = (1i64 << x.mantissa_bits()) as f64;
        let exponent = (shifted.shift_right(x.mantissa_bits()) | bits(carrier)).float();
        Self { exponent: exponent - excess(carrier + x.exponent_bias() as f64), fraction: mantissa.float() - 1.0 }
    }

    fn of(x: Value<'a, V>) -> Self {
        let subnormal = x.lt(x.by_width(f32::MIN_POSITIVE.into(), f64::MIN_POSITIVE));
        let normal = x.unless(subnormal, x * 2f64.powi(54));
        Self::of_normal(normal, |bias| x.constant(bias).unless(subnormal, bias + 54.0))
    }

    /// `ln(1 + fraction) - fraction + addend`.
    fn tail(&self, addend: Value<'a, V>) -> Value<'a, V> {
        (self.fraction * self.fraction).mul_add(self.fraction.polynomial(&LOG), addend)
    }
}

/// The logarithm of `x`, given what it is if `x` is positive and finite.
fn with_special_cases<'a, V: Copy>(logarithm: Value<'a, V>, x: Value<'a, V>) -> Value<'a, V> {
    let not_positive = x.constant(f64::NEG_INFINITY).only_if(x.compare(Compare::Eq, 0.0), f64::NAN);
    logarithm.only_if(x.lt(f64::INFINITY), x).only_if(x.gt(0.0), not_positive)
}

pub(super) fn log<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let (parts, (high, low)) = (Parts::of(x), x.split(LN_2_PARTS));
    with_special_cases(parts.exponent.mul_add(high, parts.fraction + parts.tail(parts.exponent * low)), x)
}

pub(super) fn log1p<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    log1p_of_sum(x, None, None)
}

/// `ln(1 + x + correction)` for a correction of a few ulps of `1 + x`, plus `ln 2` where `doubled` holds.
pub(super) fn log1p_of_sum<'a, V: Copy>(
    x: Value<'a, V>,
    correction: Option<Value<'a, V>>,
    doubled: Option<Value<'a, V>>,
) -> Value<'a, V> {
    let sum = x + 1.0;
    let excess = |bias| doubled.map_or(x.constant(bias), |doubled| x.constant(bias).unless(doubled, bias - 1.0));
    let (parts, (high, low)) = (Parts::of_normal(sum, excess), x.split(LN_2_PARTS));
    let lost = x - (sum - 1.0);
    let lost = correction.map_or(lost, |correction| lost + correction) / sum;
    let logarithm = parts.exponent.mul_add(high, parts.fraction + parts.tail(parts.exponent.mul_add(low, lost)));
    with_special_cases(logarithm, sum).unless(x.compare(Compare::Eq, 0.0), x)
}

pub(super) fn log2<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let (parts, (high, low)) = (Parts::of(x), x.split((LOG2_E, 2.035_527_374_093_103_3e-17)));
    let small = parts.tail(parts.fraction * (low / high)) * high;
    with_special_cases(parts.exponent + parts.fraction.mul_add(high, small), x)
}

pub(super) fn log10<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let (parts, (high, low)) = (Parts::of(x), x.split((LOG10_E, 1.098_319_650_216_765e-17)));
    let (two_high, two_low) = x.split((LOG10_2, -2.803_728_127_785_170_4e-18));
    let small = parts.tail(parts.fraction * (low / high)).mul_add(high, parts.exponent * two_low);
    with_special_cases(parts.exponent.mul_add(two_high, parts.fraction.mul_add(high, small)), x)
}

/// `ln x` with ten more bits than a float has, since a power multiplies the error by up to the largest exponent.
/// It is `exponent·ln 2 + 2·atanh(s)` for `s = fraction / (2 + fraction)`.
pub(super) fn precise_log<V: Copy>(x: Value<'_, V>) -> Pair<'_, V> {
    let Parts { exponent, fraction } = Parts::of(x);
    let s = Pair::exact(fraction).over(Pair::sum(x.constant(2.0), fraction));
    let (third_high, third_low) = x.split((1.0 / 3.0, 1.850_371_707_708_594e-17));
    let square = s.times(s);
    let rest = square.high.mul_add(square.high.polynomial(&ATANH), third_low);
    let cubic = square.times(s).times(Pair::sum(x.constant(third_high), rest));
    let atanh = Pair::sum(s.high, cubic.high);
    let (high, low) = x.split(LN_2_PARTS);
    let whole = Pair::product(exponent, high);
    let sum = Pair::sum(whole.high, atanh.high + atanh.high);
    let low = (atanh.low + cubic.low + s.low).mul_add(2.0, exponent.mul_add(low, whole.low) + sum.low);
    Pair { high: with_special_cases(sum.high, x), low }
}

pub(super) fn pow<'a, V: Copy>(x: Value<'a, V>, y: Value<'a, V>) -> Value<'a, V> {
    let logarithm = precise_log(x.abs());
    let Pair { high, low } = Pair::product(logarithm.high, y);
    let correction = logarithm.low.mul_add(y, low).only_if(high.abs().lt(saturation(x)), 0.0);
    let size = exp_of_sum(high, Some(correction));
    let has_fraction = |v: Value<'a, V>| v.unary(Unary::Round).compare(Compare::Ne, v);
    let power = size.times_sign_of(x).only_if(has_fraction(y * 0.5), size).unless(has_fraction(y), size);
    let power = power.unless(x.lt(0.0) & x.gt(f64::NEG_INFINITY) & has_fraction(y), f64::NAN);
    // What is left: NaN, and zero times infinity.
    power.patched(high.is_nan(), ElementOp::Binary(Binary::Pow), [x, y])
}
