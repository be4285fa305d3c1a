//! Relatives of the error function, and the modified Bessel functions of the first kind.
//!
//! They are formulas over the element operations, with series whose coefficients are worked out here.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2, TAU};

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    error_functions(t);
    bessel_functions(t);
}

/// Lowers a function of one tensor for which eager has no half-precision kernel.
fn unhalved<'a>(c: &Site<'a>, compute: impl FnOnce(Expr<'a>) -> Expr<'a>) -> Option<Expr<'a>> {
    let (dtype, [x]) = c.promote(ToFloat, [0])?;
    (dtype == x.dtype()).then(|| compute(x).cast(dtype))
}

/// The coefficients of a power series that starts with 1, in which each is the one before times `ratio(k)`. It stops
/// where a term at `reach` no longer matters to the precision of `dtype`.
fn series(dtype: DType, reach: f64, ratio: impl Fn(f64) -> f64) -> Vec<f64> {
    let tolerance = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() } / 8.0;
    let (mut coefficients, mut term, mut sum) = (vec![1.0], 1.0, 1.0);
    while f64::abs(term / sum) > tolerance {
        let factor = ratio(coefficients.len() as f64);
        coefficients.push(coefficients[coefficients.len() - 1] * factor);
        term *= factor * reach;
        sum += term;
    }
    coefficients
}

fn error_functions(t: &mut Table) {
    t.op(aten::special_erfcx)
        .lower(|c| {
            unhalved(c, |x| {
                let x = x.cast(DType::F64);
                x.lt(0).select(x.square().exp() * 2 - scaled_erfc(x.abs()), scaled_erfc(x.abs()))
            })
        })
        .grad(0, |d, g| Some((d.tensor(0)? * 2.0 * d.result(0)? - FRAC_2_SQRT_PI) * g));
    t.op(aten::special_log_ndtr)
        .lower(|c| {
            unhalved(c, |x| {
                let t = x * FRAC_1_SQRT_2;
                x.lt(-1).select((scaled_erfc(-t) / 2).log() - t.square(), (-t.unary(Unary::Erfc) / 2).log1p())
            })
        })
        .grad(0, |d, g| Some(g * (1.0 / TAU.sqrt()) * (-(d.result(0)? + d.tensor(0)?.pow(2) * 0.5)).apply(aten::exp)));
    t.op(aten::erfinv)
        .lower(|c| c.map(ToFloat, [0], |[y]| repays_inverting(c).then(|| inverse_erf(y, 1.0 - y.abs()))))
        .grad(0, |d, g| Some(d.tensor(0)?.apply(aten::erfinv).pow(2).apply(aten::exp) * (PI.sqrt() / 2.0) * g));
    t.op(aten::special_ndtri)
        .lower(|c| {
            unhalved(c, |p| inverse_erf(p.mul_add(2, -1), p.min(1.0 - p) * 2) * SQRT_2).filter(|_| repays_inverting(c))
        })
        .grad(0, |d, g| Some(g * TAU.sqrt() * (d.result(0)?.pow(2) * 0.5).apply(aten::exp)));
}

/// `exp(x²)·erfc(x)` for `x ≥ 0`. An asymptotic series takes over before either factor leaves the range.
fn scaled_erfc(x: Expr) -> Expr {
    let (far, square) = (if x.dtype() == DType::F64 { 25.0 } else { 8.0 }, x.square());
    let tail = (1.0 / square).polynomial(&series(x.dtype(), 1.0 / (far * far), |k| 0.5 - k));
    let near = square.exp() * x.unary(Unary::Erfc);
    x.gt(far).select(tail * (FRAC_2_SQRT_PI / 2.0) / x, near.mul_add(x.mul_add(x, -square), near))
}

/// In float64 the CPU's own rational approximations are several times as quick as [`inverse_erf`].
fn repays_inverting(c: &Site) -> bool {
    !c.on_cpu() || c.promoted(ToFloat, &[0]) != Some(DType::F64)
}

/// The inverse of the error function at `y`, given also `rest = 1 - |y|`, which may be more precise than `y`.
fn inverse_erf<'a>(y: Expr<'a>, rest: Expr<'a>) -> Expr<'a> {
    // Winitzki's approximation has three digits, and so has the leading term of the asymptotic series far out.
    const SHAPE: f64 = 0.147;
    let (size, central, log_rest) = (y.abs(), rest.gt(0.5), rest.log());
    let depth = -central.select((-y.square()).log1p(), log_rest + size.log1p());
    let middle = depth.mul_add(-0.5, 2.0 / (PI * SHAPE));
    let guess = depth / SHAPE / (middle.mul_add(middle, depth / SHAPE).sqrt() + middle);
    let mut x = log_rest.lt(-12).select((log_rest * -PI).log().mul_add(-0.5, -log_rest), guess).sqrt();
    // Each step takes four terms of the inverse's Taylor series, and so multiplies the digits by five.
    for _ in 0..if y.dtype() == DType::F64 { 2 } else { 1 } {
        let in_the_tail = x.mul_add(x, log_rest).exp() - scaled_erfc(x);
        let step = central.select((x.erf() - size) * x.square().exp(), in_the_tail) / FRAC_2_SQRT_PI;
        let (third, fourth) =
            (x.square().polynomial(&[1.0 / 3.0, 4.0 / 3.0]), x * x.square().polynomial(&[7.0 / 6.0, 2.0]));
        let t = -step;
        x = fourth.mul_add(t, third).mul_add(t, x).mul_add(t.square(), t) + x;
    }
    rest.eq(0).select(f64::INFINITY, x).copysign(y)
}

fn bessel_functions(t: &mut Table) {
    t.op(aten::i0)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(bessel_i(0, x, false))))
        .grad(0, |d, g| Some(g * d.tensor(0)?.apply(aten::special_i1)));
    t.op(aten::special_i0e).lower(|c| c.map(ToFloat, [0], |[x]| Some(bessel_i(0, x, true)))).grad(0, |d, g| {
        Some(g * (d.tensor(0)?.apply(aten::special_i1e) - d.tensor(0)?.apply(aten::sgn) * d.result(0)?))
    });
    for (name, scaled) in [(aten::special_i1, false), (aten::special_i1e, true)] {
        t.op(name).lower(move |c| c.map(ToFloat, [0], |[x]| Some(bessel_i(1, x, scaled)))).grad(0, move |d, g| {
            let (x, y) = (d.tensor(0)?, d.result(0)?);
            let epsilon = match x.dtype() {
                DType::F64 => f64::EPSILON,
                DType::F32 => f32::EPSILON.into(),
                _ => return None,
            };
            let tiny = x.apply(aten::abs).le(epsilon);
            let x = x.call(aten::masked_fill::Scalar, args![tiny, epsilon]);
            let (zeroth, factor) = match scaled {
                true => (x.apply(aten::special_i0e), x.apply(aten::sgn) + x.apply(aten::reciprocal)),
                false => (x.apply(aten::i0), x.apply(aten::reciprocal)),
            };
            Some(g * (zeroth - y * factor).call(aten::masked_fill::Scalar, args![tiny, 0.5]))
        });
    }
    for (name, order) in [(aten::special_modified_bessel_i0, 0), (aten::special_modified_bessel_i1, 1)] {
        t.op(name).lower(move |c| unhalved(c, |x| bessel_i(order, x, false)));
    }
    t.op(aten::special_spherical_bessel_j0)
        .lower(|c| unhalved(c, |x| x.is_infinite().select(0, x.eq(0).select(1, x.unary(Unary::Sin) / x))));
}

/// `Iₙ(x)` for `order` 0 or 1, times `exp(-|x|)` if `scaled`. The power series has terms of one sign, and serves
/// until the asymptotic one gets as precise as the dtype.
fn bessel_i(order: i32, x: Expr, scaled: bool) -> Expr {
    let (dtype, n, size) = (x.dtype(), f64::from(order), x.abs().cast(DType::F64));
    let far = if dtype == DType::F64 { 22.0 } else { 12.0 };
    let rising = size.square().polynomial(&series(dtype, far * far, |k| 0.25 / (k * (k + n))));
    let rising = if order == 0 { rising } else { rising * size * 0.5 };
    let falling = series(dtype, 1.0 / far, |k| ((2.0 * k - 1.0).powi(2) - 4.0 * n * n) / (8.0 * k));
    let (falling, root) = ((1.0 / size).polynomial(&falling) / TAU.sqrt(), size.sqrt());
    // Eager overflows where the exponential does, in the operand's own width.
    let value = match scaled {
        true => size.gt(far).select(falling / root, rising * (-size).exp()),
        false => size.gt(far).select(falling * x.abs().exp().cast(DType::F64) / root, rising),
    };
    if order == 0 { value } else { x.lt(0).select(-value, value) }
}
