//! Inverses of the trigonometric and hyperbolic functions.

use firesteel_ir::{Binary, ElementOp};

use super::coefficients::{ASIN, ATAN};
use super::logarithm::log1p_of_sum;
use super::trigonometry::HALF_PI_PARTS;
use super::value::{Pair, Value};

/// Beyond this, `x² ± 1` is `x²` in either width.
const HUGE: f64 = (1 << 28) as f64;

/// The arcsine of `|x|` up to 1/2. Where `far` holds, beyond it, that of `√((1 - |x|)/2)`, which is half the arccosine.
fn reduced_asin<'a, V: Copy>(x: Value<'a, V>, far: Value<'a, V>) -> Pair<'a, V> {
    let square = (x * x).unless(far, x.abs().mul_add(-0.5, 0.5));
    let root = Pair::exact(square).sqrt();
    let high = x.abs().unless(far, root.high);
    Pair { high, low: (square * high).mul_add(square.polynomial(&ASIN), root.low.only_if(far, 0.0)) }
}

pub(super) fn asin<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let far = x.abs().gt(0.5);
    let (angle, (high, low)) = (reduced_asin(x, far), x.split(HALF_PI_PARTS));
    angle.rounded().unless(far, angle.high.mul_add(-2.0, high) + angle.low.mul_add(-2.0, low)).times_sign_of(x)
}

pub(super) fn acos<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let far = x.abs().gt(0.5);
    let (angle, (high, low)) = (reduced_asin(x, far), x.split(HALF_PI_PARTS));
    let quarters = x.constant(1.0).unless(far, x.constant(2.0).only_if(x.lt(0.0), 0.0));
    let factor = x.constant(-1.0).unless(far, 2.0).times_sign_of(x);
    quarters.mul_add(high, angle.high.mul_add(factor, angle.low.mul_add(factor, quarters * low)))
}

/// Beyond 1, `atan x = π/2 + atan(-1/x)`.
pub(super) fn atan<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs();
    let large = size.gt(1.0);
    let r = size.unless(large, x.constant(-1.0) / size);
    let (high, low) = x.split(HALF_PI_PARTS);
    let square = r * r;
    let tail = (square * r).mul_add(square.polynomial(&ATAN), x.constant(low).only_if(large, 0.0));
    (x.constant(high).only_if(large, 0.0) + (r + tail)).times_sign_of(x)
}

/// A whole number of quarter turns, plus or minus the arctangent of the lesser size over the greater.
pub(super) fn atan2<'a, V: Copy>(y: Value<'a, V>, x: Value<'a, V>) -> Value<'a, V> {
    let steep = x.abs().lt(y.abs());
    let (near, far) = (y.abs().unless(steep, x.abs()), x.abs().unless(steep, y.abs()));
    let r = near / far;
    let square = r * r;
    // The rounding of the quotient, times about the slope of the arctangent.
    let lost = (-r).mul_add(far, near) / far * square.mul_add(-0.5, 1.0);
    let tail = (square * r).mul_add(square.polynomial(&ATAN), lost);
    let side = x.constant(1.0).times_sign_of(x);
    let (quarters, factor) = ((x.constant(1.0) - side).unless(steep, 1.0), side.unless(steep, -side));
    let (high, low) = x.split(HALF_PI_PARTS);
    let angle = r.mul_add(factor, quarters * high) + tail.mul_add(factor, quarters * low);
    // A NaN, an infinity or two zeros leave no tail.
    angle.times_sign_of(y).patched(tail.is_nan(), ElementOp::Binary(Binary::Atan2), [y, x])
}

/// `ln(1 + excess)`, or `ln 2x` for a huge `x`, whose square may have overflowed.
fn log_of_root<'a, V: Copy>(x: Value<'a, V>, excess: Pair<'a, V>) -> Value<'a, V> {
    let huge = x.gt(HUGE);
    let excess = Pair { high: excess.high.unless(huge, x), low: excess.low.unless(huge, -1.0) };
    log1p_of_sum(excess.high, Some(excess.low), Some(huge))
}

/// `ln(x + √(x² + 1))`.
pub(super) fn asinh<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let (size, square) = (x.abs(), Pair::product(x, x));
    let root = Pair::unordered_sum(square.high, x.constant(1.0)).plus_low(square.low).sqrt();
    log_of_root(size, Pair::sum(size, root.high - 1.0).plus_low(root.low)).times_sign_of(x)
}

/// `ln(x + √(x² - 1))`.
pub(super) fn acosh<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let square = Pair::product(x, x);
    let less_one = Pair::sum(square.high, x.constant(-1.0));
    let root = Pair::sum(less_one.high, less_one.low + square.low).sqrt();
    log_of_root(x, Pair::sum(root.high, x - 1.0).plus_low(root.low)).unless(x.lt(1.0), f64::NAN)
}

/// `ln(1 + 2x/(1 - x)) / 2`.
pub(super) fn atanh<V: Copy>(x: Value<'_, V>) -> Value<'_, V> {
    let size = x.abs();
    let excess = Pair::exact(size + size).over(Pair::sum(x.constant(1.0), -size));
    (log1p_of_sum(excess.high, Some(excess.low), None) * 0.5).times_sign_of(x)
}
