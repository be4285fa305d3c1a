//! Functions of real numbers, element by element.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LN_10, LOG2_E, PI};

use super::prelude::*;
use crate::site::limits;

pub(super) fn define(t: &mut Table) {
    elementary(t);
    trigonometric(t);
    rounding(t);
    composite(t);
    of_two(t);
    representation(t);
}

/// Adds a function that is a primitive. Its derivative is given `g`, the argument and the result.
fn function(t: &mut Table, name: OpId, op: Unary, gradient: for<'a> fn(Var<'a>, Var<'a>, Var<'a>) -> Var<'a>) {
    t.op(name)
        .lower(move |c| c.map(ToFloat, [0], |[x]| Some(x.unary(op))))
        .grad(0, move |d, g| Some(gradient(g, d.tensor(0)?, d.result(0)?)));
}

fn elementary(t: &mut Table) {
    function(t, aten::sqrt, Unary::Sqrt, |g, _, y| g / (y * 2));
    function(t, aten::rsqrt, Unary::Rsqrt, |g, _, y| g * -0.5 * y.pow(3));
    function(t, aten::exp, Unary::Exp, |g, _, y| g * y);
    function(t, aten::exp2, Unary::Exp2, |g, _, y| g * y * LN_2);
    function(t, aten::expm1, Unary::Expm1, |g, _, y| g * (y + 1));
    function(t, aten::log, Unary::Log, |g, x, _| g / x);
    function(t, aten::log2, Unary::Log2, |g, x, _| g / (x * LN_2));
    function(t, aten::log10, Unary::Log10, |g, x, _| g / (x * LN_10));
    function(t, aten::log1p, Unary::Log1p, |g, x, _| g / (x + 1));
    function(t, aten::erf, Unary::Erf, |g, x, _| (-x.pow(2)).apply(aten::exp) * FRAC_2_SQRT_PI * g);
    function(t, aten::erfc, Unary::Erfc, |g, x, _| (-x.pow(2)).apply(aten::exp) * -FRAC_2_SQRT_PI * g);
    function(t, aten::sigmoid, Unary::Sigmoid, |g, _, y| g.call(aten::sigmoid_backward, args![y]));
}

fn trigonometric(t: &mut Table) {
    function(t, aten::sin, Unary::Sin, |g, x, _| g * x.apply(aten::cos));
    function(t, aten::cos, Unary::Cos, |g, x, _| g * -x.apply(aten::sin));
    function(t, aten::tan, Unary::Tan, |g, _, y| g * (y.pow(2) + 1));
    function(t, aten::asin, Unary::Asin, |g, x, _| g * (-x * x + 1).apply(aten::rsqrt));
    function(t, aten::acos, Unary::Acos, |g, x, _| g * -(-x * x + 1).apply(aten::rsqrt));
    function(t, aten::atan, Unary::Atan, |g, x, _| g / (x * x + 1));
    function(t, aten::sinh, Unary::Sinh, |g, x, _| g * x.apply(aten::cosh));
    function(t, aten::cosh, Unary::Cosh, |g, x, _| g * x.apply(aten::sinh));
    function(t, aten::tanh, Unary::Tanh, |g, _, y| g.call(aten::tanh_backward, args![y]));
    function(t, aten::asinh, Unary::Asinh, |g, x, _| g * (x.pow(2) + 1).apply(aten::rsqrt));
    function(t, aten::acosh, Unary::Acosh, |g, x, _| g * (x * x - 1).apply(aten::rsqrt));
    function(t, aten::atanh, Unary::Atanh, |g, x, _| g / x.pow(2).subtracted_from(1));
    for (name, factor) in [(aten::deg2rad, PI / 180.0), (aten::rad2deg, 180.0 / PI)] {
        t.op(name).lower(move |c| c.map(ToFloat, [0], |[x]| Some(x * factor))).grad(0, move |_, g| Some(g * factor));
    }
}

fn rounding(t: &mut Table) {
    for (name, op) in [
        (aten::floor, Unary::Floor),
        (aten::ceil, Unary::Ceil),
        (aten::trunc, Unary::Trunc),
        (aten::round, Unary::Round),
    ] {
        t.op(name)
            .lower(move |c| c.map(Numbers, [0], |[x]| Some(if x.dtype().is_float() { x.unary(op) } else { x })))
            .flat(0);
    }
    t.op(aten::round::decimals)
        .lower(|c| {
            let decimals = i32::try_from(c.int(1)?).ok()?;
            let scale = 10f64.powi(decimals.checked_abs()?);
            let (dtype, [x]) = c.promote(Floats, [0])?;
            // The CUDA kernel computes in a half dtype itself.
            let step = if c.on_cpu() { x.dtype() } else { dtype };
            let (scale, round) = (x.number(scale).through(step), |x| Expr::through(x, step).unary(Unary::Round));
            Some((if decimals < 0 { round(x / scale) * scale } else { round(x * scale) / scale }).cast(dtype))
        })
        .flat(0);
    t.op(aten::frac).lower(|c| c.map(Floats, [0], |[x]| Some(x - x.trunc()))).passes(0);
}

fn composite(t: &mut Table) {
    t.op(aten::angle).lower(|c| {
        let dtype = c.promoted(ToFloat, &[0])?;
        require(c.on_cpu() || dtype == dtype.widened())?;
        c.map(ToFloat, [0], |[x]| Some(x.is_nan().select(x, x.bits().lt(0).select(PI, x.number(0)))))
    });
    t.op(aten::sinc)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(x.eq(0).select(1, (x * PI).unary(Unary::Sin) / (x * PI)))));
    t.op(aten::special_entr)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(x.lt(0).select(f64::NEG_INFINITY, x.eq(0).select(0, -x * x.log())))))
        .grad(0, |d, g| Some(g * -(d.tensor(0)?.apply(aten::log) + 1)));
    t.op(aten::logit)
        .lower(|c| {
            let (dtype, [x]) = c.promote(ToFloat, [0])?;
            let (eps, step) =
                (if c.given(1) { c.number(1)? } else { -1.0 }, if c.on_cpu() { dtype } else { x.dtype() });
            let low = c.fitted(&eps.into(), x.dtype())?.through(step);
            let high = (1.0 - low).through(step);
            let x = if eps < 0.0 { x } else { x.lt(low).select(low, x.gt(high).select(high, x)) };
            Some((x / (1.0 - x).through(step)).through(step).log().cast(dtype))
        })
        .grad(0, |d, g| Some(g.call(aten::logit_backward, d.rest(0))));
    t.op(aten::logit_backward)
        .grad(0, |d, g| Some(g.call(aten::logit_backward, d.rest(1))))
        .grad(1, |d, g| {
            let once = (g * d.tensor(0)? * (d.tensor(1)? * 2 - 1)).call(aten::logit_backward, d.rest(1));
            Some(once.call(aten::logit_backward, d.rest(1)))
        })
        .lower(|c| {
            let eps = if c.given(2) { c.number(2)? } else { -1.0 };
            c.map(Floats, [0, 1], |[g, x]| {
                let (low, outside) = if eps < 0.0 { (x.number(0), f64::NAN) } else { (x.number(eps), 0.0) };
                // A GPU lets the gradient pass a NaN.
                let inside = if c.on_cpu() { x.ge(low) & x.le(1.0 - low) } else { !(x.lt(low) | x.gt(1.0 - low)) };
                Some(inside.select(g / (x * (1.0 - x)), outside))
            })
        });
    t.op(aten::nan_to_num)
        .lower(|c| {
            let Some(dtype) = c.float(0).map(Typed::dtype) else { return c.tensor(0) };
            let (least, most) = limits(dtype);
            let (nan, high, low) = (c.scalar_or(1, 0.0)?, c.scalar_or(2, most)?, c.scalar_or(3, least)?);
            c.map(Floats, [0], |[x]| {
                Some(x.is_nan().select(nan, x.eq(f64::INFINITY).select(high, x.eq(f64::NEG_INFINITY).select(low, x))))
            })
        })
        .grad(0, |d, g| Some(g * d.tensor(0)?.apply(aten::abs).lt(f64::INFINITY)));
}

fn of_two(t: &mut Table) {
    t.op(aten::atan2).lower(|c| c.map(ToFloat, [0, 1], |[y, x]| Some(y.binary(Binary::Atan2, x))));
    t.op(aten::hypot)
        .lower(|c| c.map(Floats, [0, 1], |[a, b]| Some(a.binary(Binary::Hypot, b))))
        .grad(0, |d, g| Some(g * d.arg(0) / d.result(0)?))
        .grad(1, |d, g| Some(g * d.arg(1) / d.result(0)?));
    t.op([aten::copysign::Tensor, aten::copysign::Scalar])
        .lower(|c| c.map(ToFloat, [0, 1], |[x, sign]| Some(x.copysign(sign))))
        .grad(0, |d, g| Some(g * (d.result(0)? / d.tensor(0)?).except_where(d.tensor(0)?.eq(0))))
        .flat(1);
    t.op(aten::ldexp::Tensor).lower(|c| {
        c.broadcast(&[0, 1])?;
        let (x, exponent) = (c.tensor(0)?, c.tensor(1)?);
        if x.dtype().is_float() && exponent.dtype().is_integer() {
            // A double holds every power of two that can matter to a narrower float, and the product exactly.
            require(x.dtype() != DType::F64)?;
            let power = (exponent.cast(DType::I64).max(-400).min(400) + 1023).binary(Binary::Shl, 52);
            return Some((x.cast(DType::F64) * power.bitcast(DType::F64)).cast(x.dtype()));
        }
        let (dtype, own) = (c.promoted(ToFloat, &[0, 1])?, c.promoted(ToFloat, &[1])?);
        let power = exponent.through(own).unary(Unary::Exp2).cast(own);
        Some((x.through(dtype) * power.through(dtype)).cast(dtype))
    });
    t.op(aten::heaviside).lower(|c| {
        c.tensor_of(1, c.tensor(0)?.dtype())?;
        c.map(Any, [0, 1], |[x, at_zero]| Some(x.eq(0).select(at_zero, x.gt(0).cast(x.dtype()))))
    });
    for (names, log) in [
        (overloads!(xlogy: Tensor, Scalar_Self, Scalar_Other), Unary::Log),
        (
            [aten::special_xlog1py, aten::special_xlog1py::self_scalar, aten::special_xlog1py::other_scalar],
            Unary::Log1p,
        ),
    ] {
        t.op(names).lower(move |c| {
            let (dtype, [x, y]) = c.promote(ToFloat, [0, 1])?;
            Some(y.is_nan().select(y, x.eq(0).select(0, x * y.unary(log))).cast(dtype))
        });
    }
    for (name, power, exp, unit) in
        [(aten::logaddexp, aten::exp, Unary::Exp, 1.0), (aten::logaddexp2, aten::exp2, Unary::Exp2, LOG2_E)]
    {
        t.op(name)
            .lower(move |c| {
                c.map(Floats, [0, 1], |[a, b]| {
                    let sum = a.max(b) + (-(a - b).abs()).unary(exp).log1p() * unit;
                    Some((a.is_infinite() & a.eq(b)).select(a, sum))
                })
            })
            .grad(0, move |d, g| Some(g / ((d.tensor(1)? - d.tensor(0)?).apply(power) + 1)))
            .grad(1, move |d, g| Some(g / ((d.tensor(0)? - d.tensor(1)?).apply(power) + 1)));
    }
}

/// Operators on the bits of a float.
fn representation(t: &mut Table) {
    t.op(aten::frexp::Tensor)
        .lower_all(|c| {
            // Every narrower subnormal is a normal double, and scaling lifts a double's own.
            let (dtype, x) = (c.float(0)?.dtype(), c.converted(0, DType::F64)?);
            let (subnormal, regular) = (x.abs().lt(f64::MIN_POSITIVE), x.ne(0) & x.abs().lt(f64::INFINITY));
            let (bits, half) = (subnormal.select(x * 2f64.powi(64), x).bits(), x.number(0.5).bits());
            let field = x.number(f64::INFINITY).bits();
            let exponent = ((bits & field) - half).binary(Binary::Shr, 52) - subnormal.select(64, bits.number(0));
            let mantissa = regular.select(((bits & !field) | half).bitcast(DType::F64), x);
            Some(vec![Some(mantissa.cast(dtype)), Some(regular.select(exponent, 0).cast(DType::I32))])
        })
        .grad(0, |d, g| Some(g / d.result(1)?.apply(aten::exp2)));
    t.op(aten::nextafter).lower(|c| {
        let (dtype, [x, toward]) = c.promote(Floats, [0, 1])?;
        let word = [DType::I16, DType::I32, DType::I64].into_iter().find(|word| word.bytes() == dtype.bytes())?;
        // Floats of one sign are in the order of their bits. A zero takes the sign of the way that it goes.
        let bits = x.eq(0).select(x.copysign(toward), x).cast(dtype).bitcast(word).widen();
        let outward = x.eq(0) | (x.lt(toward) ^ x.lt(0));
        let next = outward.select(bits + 1, bits - 1).cast(word).bitcast(dtype);
        Some((x.is_nan() | toward.is_nan()).select(f64::NAN, x.eq(toward).select(toward.cast(dtype), next)))
    });
}
