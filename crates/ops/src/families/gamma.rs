//! The logarithm of the gamma function, and its derivatives.
//!
//! Each is a formula in float64, whatever the operand, so a narrower result is rounded once.

use std::f64::consts::{PI, TAU};

use super::prelude::*;

/// The Bernoulli numbers `B₂, B₄, ..`, from which all the asymptotic series are made.
const BERNOULLI: [f64; 8] =
    [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0, -3617.0 / 510.0];
/// Those series are precise from here on.
const FAR: i64 = 10;
const HIGHEST_ORDER: i64 = 8;
const MOST_VARIATES: i64 = 64;

pub(super) fn define(t: &mut Table) {
    t.op(aten::lgamma)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(log_gamma(x))))
        .grad(0, |d, g| Some(g * d.tensor(0)?.apply(aten::digamma)));
    t.op(aten::digamma)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(polygamma(0, x))))
        .grad(0, |d, g| Some(g * g.emit(aten::polygamma, args![1, d.arg(0)])));
    t.op(aten::polygamma)
        .lower(|c| {
            let order = c.int(0).filter(|order| (0..=HIGHEST_ORDER).contains(order))?;
            c.map(ToFloat, [1], |[x]| Some(if order == 1 { trigamma(x) } else { polygamma(order, x) }))
        })
        .grad(1, |d, g| Some(g * g.emit(aten::polygamma, args![d.int(0)? + 1, d.arg(1)])));
    t.op(aten::mvlgamma)
        .lower(|c| {
            let (dtype, [x]) = c.promote(ToFloat, [0]).filter(|_| c.promoted(Numbers, &[0]).is_some())?;
            let (count, last) = (c.int(1).filter(|count| (1..=MOST_VARIATES).contains(count))?, [x.rank()]);
            let steps = x.positions(&[count.into()], |index| index[0].clone()).cast(x.dtype()) * 0.5;
            let terms = log_gamma((x.with_trailing(1) - steps).through(dtype)).through(dtype);
            let sum = terms.sum(&last).squeeze(&last).through(dtype);
            Some((sum + x.number((count * (count - 1)) as f64 * PI.ln() / 4.0).through(dtype)).cast(dtype))
        })
        .grad(0, |d, g| {
            let steps = g.emit(aten::arange, args![d.arg(1), g.dtype(), Arg::None, g.device()]) * 0.5;
            let terms = (d.tensor(0)?.call(aten::unsqueeze, args![-1]) + steps.subtracted_from(0)).apply(aten::digamma);
            Some(g * terms.call(aten::sum::dim_IntList, args![vec![-1]]))
        });
}

fn factorial(n: i64) -> f64 {
    (1..=n).map(|k| k as f64).product()
}

/// `Σ 1/nˢ` from `n = 2`: some terms, and the Euler-Maclaurin formula for the rest.
fn zeta_less_one(s: i64) -> f64 {
    let power = |n: i64, exponent: i64| (n as f64).powi(-exponent as i32);
    let weights = tail_weights(s - 1).into_iter().zip(1..).map(|(weight, k)| weight * power(20, 2 * k + s - 1));
    let rest = power(20, s - 1) / (s - 1) as f64 + power(20, s) / 2.0 + weights.sum::<f64>() / factorial(s - 1);
    (2..20).rev().fold(rest, |sum, n| sum + power(n, s))
}

/// The coefficient of `1/y^(2k + order)` in the series of a polygamma function, from `k = 1`. Order -1 is `ln Γ`.
fn tail_weights(order: i64) -> Vec<f64> {
    BERNOULLI.iter().zip(1..).map(|(number, k)| number * factorial(2 * k + order - 1) / factorial(2 * k)).collect()
}

fn log_gamma(operand: Expr) -> Expr {
    const EULER: f64 = 0.577_215_664_901_532_9;
    let x = operand.cast(DType::F64);
    let y = x.lt(0).select(1.0 - x, x);
    // A series about 2 keeps the zeros at 1 and 2 exact, and the recurrence reaches it with one logarithm.
    let whole = y.unary(Unary::Round);
    let (z, terms) = (y - whole, if operand.dtype() == DType::F64 { 27 } else { 13 });
    let series = (2..terms).map(|k| zeta_less_one(k) / k as f64 * if k % 2 == 0 { 1.0 } else { -1.0 });
    let about_two = z * z.polynomial(&[1.0 - EULER].into_iter().chain(series).collect::<Vec<_>>());
    let rising = (2..FAR).fold(y.number(1), |product, k| whole.gt(k).select(product * (z + k), product));
    let far = whole.gt(FAR);
    let logarithm = (far | whole.eq(1)).select(y, whole.eq(0).select(y * (y + 1), rising)).log();
    let near = whole.lt(2).select(about_two - logarithm, about_two + logarithm);
    let tail = (1.0 / y.square()).polynomial(&tail_weights(-1)) / y;
    let positive = far.select((y - 0.5).mul_add(logarithm - 1, tail + (TAU.ln() - 1.0) / 2.0), near);
    let sine = ((x - x.unary(Unary::Round)) * PI).unary(Unary::Sin);
    x.is_infinite().select(f64::INFINITY, x.lt(0).select(-(sine.abs() / PI).log() - positive, positive))
}

fn polygamma(order: i64, x: Expr) -> Expr {
    let (x, sign) = (x.cast(DType::F64), if order % 2 == 0 { -1.0 } else { 1.0 });
    let y = x.lt(0).select(1.0 - x, x);
    let (r, scale) = (1.0 / (y + FAR), factorial(order));
    let rest = r * r.mul_add(r.square().polynomial(&tail_weights(order)), scale / 2.0);
    let tail = if order == 0 { rest - (y + FAR).log() } else { (rest + factorial(order - 1)) * r.powi(order as u64) };
    let near = (0..FAR).rev().map(|k| (1.0 / if k == 0 { y } else { y + k }).powi(order as u64 + 1));
    let positive = near.fold(tail, |sum, term| term.mul_add(scale, sum)) * sign;
    let cotangent = 1.0 / ((x - x.unary(Unary::Round)) * PI).unary(Unary::Tan);
    let reflected = positive * -sign - cotangent.polynomial(&cotangent_derivative(order)) * PI.powi(order as i32 + 1);
    let (value, is_whole) = (x.lt(0).select(reflected, positive), x.eq(x.floor()));
    if order == 0 {
        (is_whole & x.lt(0)).select(f64::NAN, value)
    } else {
        (is_whole & x.le(0)).select(sign * f64::INFINITY, x.is_infinite().select(f64::NAN, value))
    }
}

/// A derivative of the cotangent, as a polynomial in the cotangent.
fn cotangent_derivative(order: i64) -> Vec<f64> {
    (0..order).fold(vec![0.0, 1.0], |last, _| {
        let slope = |at: usize| last.get(at).map_or(0.0, |coefficient| coefficient * at as f64);
        (0..=last.len()).map(|at| -slope(at + 1) - slope(at.saturating_sub(1))).collect()
    })
}

/// Eager stops this series at ten digits, and reflects in the operand's precision, so its poles are finite.
fn trigamma(x: Expr) -> Expr {
    const SHIFT: i64 = 6;
    let reflects = x.lt(0.5);
    let y = reflects.select(1.0 - x, x);
    let pole = reflects.select(x.number(PI).square() / (x * PI).unary(Unary::Sin).square(), 0);
    let (r, near) = (1.0 / (y + SHIFT), (0..SHIFT).fold(-pole, |sum, k| sum + 1.0 / (y + k).square()));
    let sum = r.mul_add(r.mul_add(r.mul_add(r.square().polynomial(&BERNOULLI[..3]), 0.5), 1), near);
    reflects.select(-sum, sum)
}
