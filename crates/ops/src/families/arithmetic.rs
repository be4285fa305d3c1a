//! Sums, products, quotients, powers and bit operations, element by element.
//!
//! Whether a Python number is rounded to a half dtype before use differs between operators and devices. These rules
//! follow the real kernels.

use super::indexing::add_embedding_gradient;
use super::prelude::*;
use super::segments::add_segment_sums;

pub(super) fn define(t: &mut Table) {
    sums(t);
    products(t);
    quotients(t);
    divisors(t);
    powers(t);
    bits(t);
}

fn sums(t: &mut Table) {
    t.op([aten::add::Tensor, aten::add::Scalar])
        .linear(Linearity::Additive)
        .any_dtype()
        .lower(|c| add(c, [0, 1], false))
        .passes(0)
        .grad(1, |d, g| Some(d.scaled(g, 2)));
    t.op([aten::sub::Tensor, aten::sub::Scalar])
        .linear(Linearity::Additive)
        .lower(|c| add(c, [0, 1], true))
        .passes(0)
        .grad(1, |d, g| Some(d.scaled(-g, 2)));
    t.op([aten::rsub::Tensor, aten::rsub::Scalar])
        .lower(|c| add(c, [1, 0], true))
        .grad(0, |d, g| Some(d.scaled(-g, 2)))
        .passes(1);
    t.op(aten::neg).linear(Linearity::InFirst).lower(|c| c.map(Numbers, [0], |[x]| Some(-x))).grad(0, |_, g| Some(-g));
    t.op(aten::abs)
        .lower(|c| c.map(if c.on_cpu() { Numbers } else { Any }, [0], |[x]| Some(x.abs())))
        .grad(0, |d, g| Some(g * d.tensor(0)?.apply(aten::sgn)));
    for op in [aten::sign, aten::sgn] {
        t.op(op).lower(|c| c.map(Any, [0], |[x]| Some(x.sign()))).flat(0);
    }
    t.op([aten::lerp::Scalar, aten::lerp::Tensor])
        .lower(lerp)
        .grad(0, |d, g| match d.tensor(2) {
            Some(weight) => Some(g * weight.subtracted_from(1)),
            None => Some(g * Scalar::apply(ScalarOp::Sub, &[1.0.into(), d.scalar(2)?])),
        })
        .grad(1, |d, g| Some(g * d.arg(2)))
        .grad(2, |d, g| Some(g * (d.tensor(1)? - d.tensor(0)?)));
}

fn add<'a>(c: &Site<'a>, args: [usize; 2], subtract: bool) -> Option<Expr<'a>> {
    c.broadcast(&args)?;
    let dtype = c.promoted(Any, &args)?;
    let is_bool = |at: usize| c.promoted(Any, &[at]) == Some(DType::Bool);
    require(!(subtract && args.into_iter().any(is_bool)))?;
    match c.scalar_or(2, 1)?.kind() {
        ScalarKind::Bool => require(dtype == DType::Bool)?,
        ScalarKind::Int => {}
        ScalarKind::Float => require(dtype.is_float())?,
    }
    let [a, b] = args.map(|at| c.operand(at, dtype, !c.on_cpu() && c.is_host_number(at)));
    let (a, b) = (a?, b?);
    let add_in_place = |sum, table| add_segment_sums(sum, table, dtype).or_else(|| add_embedding_gradient(sum, table));
    if c.is_one(2)
        && !subtract
        && let Some(sum) = add_in_place(a, b).or_else(|| add_in_place(b, a))
    {
        return Some(sum.cast(dtype));
    }
    if c.is_one(2) {
        return Some((if subtract { a - b } else { a + b }).cast(dtype));
    }
    // Eager negates first, so it is the negated number that has to fit.
    let alpha = if subtract { Scalar::apply(ScalarOp::Neg, &[c.scalar(2)?]) } else { c.scalar(2)? };
    let alpha = c.as_coefficient(&alpha, dtype)?;
    Some(b.mul_add(if c.on_cpu() { alpha.through(dtype) } else { alpha }, a).cast(dtype))
}

fn lerp<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let dtype = c.float(0)?.dtype();
    c.broadcast(&[0, 1, 2])?;
    require(c.tensor(2).is_none_or(|weight| {
        weight.dtype() == dtype || weight.rank() == 0 && c.tensor(0).is_some_and(|x| x.rank() > 0)
    }))?;
    let (start, end) = (c.tensor(0)?.widen(), c.tensor_of(1, dtype)?.widen());
    let weight = match c.scalar(2) {
        Some(_) => c.coefficient(2, dtype)?,
        None => c.operand(2, dtype, c.is_host_number(2))?,
    };
    // Starting from the nearer end makes both ends exact.
    let small = weight.abs().lt(0.5);
    let (slope, base) = match small.as_const() {
        Some(small) if small.is_true() => (weight, start),
        Some(_) => (weight - 1, end),
        None => (small.select(weight, weight - 1), small.select(start, end)),
    };
    Some((end - start).mul_add(slope, base).cast(dtype))
}

/// The operands of a product or a quotient. CPU kernels keep the precision of a single number on the right, and CUDA
/// kernels that of a number from the host.
fn factors<'a>(c: &Site<'a>, domain: Domain) -> Option<(DType, Expr<'a>, Expr<'a>)> {
    c.broadcast(&[0, 1])?;
    let dtype = c.promoted(domain, &[0, 1])?;
    Some((dtype, c.operand(0, dtype, keeps_precision(c, 0))?, c.operand(1, dtype, keeps_precision(c, 1))?))
}

fn keeps_precision(c: &Site, at: usize) -> bool {
    if c.on_cpu() { at == 1 && c.tensor(at).is_none_or(|x| x.numel() == 1) } else { c.is_host_number(at) }
}

fn products(t: &mut Table) {
    t.op([aten::mul::Tensor, aten::mul::Scalar])
        .linear(Linearity::Multilinear)
        .lower(|c| factors(c, Any).map(|(dtype, a, b)| (a * b).cast(dtype)))
        .grad(0, |d, g| Some(g * d.arg(1)))
        .grad(1, |d, g| Some(g * d.arg(0)));
    t.op(aten::addcmul)
        .lower(|c| {
            let (dtype, [x, a, b]) = c.promote(Numbers, [0, 1, 2])?;
            let value = c.coefficient(3, dtype)?;
            let sum = match (c.is_one(3), c.on_cpu()) {
                (true, _) => a.mul_add(b, x),
                (false, true) => (a * value).mul_add(b, x),
                (false, false) => (a * b).mul_add(value, x),
            };
            Some(sum.cast(dtype))
        })
        .passes(0)
        .grad(1, |d, g| Some(g * d.scaled(d.tensor(2)?, 3)))
        .grad(2, |d, g| Some(g * d.scaled(d.tensor(1)?, 3)));
    t.op(aten::addcdiv)
        .lower(|c| {
            c.promoted(Floats, &[1, 2])?;
            let (dtype, [x, a, b]) = c.promote(Floats, [0, 1, 2])?;
            let value = c.coefficient(3, dtype)?;
            Some((if c.on_cpu() { x + a * value / b } else { (a / b).mul_add(value, x) }).cast(dtype))
        })
        .passes(0)
        .grad(1, |d, g| Some(g * d.scaled(d.tensor(2)?.apply(aten::reciprocal), 3)))
        .grad(2, |d, g| Some(-g * (d.scaled(d.tensor(1)?, 3) / (d.tensor(2)? * d.tensor(2)?))));
    // Dynamo writes `add_` and `addcmul_` with this when their coefficient is a tensor.
    t.op(prims::fma)
        .lower(|c| c.map(Numbers, [0, 1, 2], |[a, b, x]| Some(a.mul_add(b, x))))
        .grad(0, |d, g| Some(g * d.arg(1)))
        .grad(1, |d, g| Some(g * d.arg(0)))
        .passes(2);
}

fn quotients(t: &mut Table) {
    t.op([aten::div::Tensor, aten::div::Scalar, aten::div::Tensor_mode, aten::div::Scalar_mode])
        .linear(Linearity::InFirst)
        .lower(|c| match c.text(2) {
            None => divide(c),
            Some("trunc") => divide_whole(c, false),
            Some("floor") => divide_whole(c, true),
            Some(_) => None,
        })
        .grad(0, |d, g| Some(if d.given(2) { g.zeros() } else { g / d.arg(1) }))
        .grad(1, |d, g| {
            let (a, b) = (d.tensor(0)?, d.tensor(1)?);
            Some(if d.given(2) { g.zeros() } else { -g * (a / b / b) })
        });
    t.op([aten::floor_divide, aten::floor_divide::Scalar]).lower(|c| divide_whole(c, true));
    t.op(aten::reciprocal)
        .lower(|c| c.map(ToFloat, [0], |[x]| Some(1.0 / x)))
        .grad(0, |d, g| Some(-g * (d.result(0)? * d.result(0)?)));
    for (names, mode) in [
        (&overloads!(fmod: Tensor, Scalar)[..], "trunc"),
        (&overloads!(remainder: Tensor, Scalar, Scalar_Tensor), "floor"),
    ] {
        t.op(names)
            .lower(move |c| {
                c.map(Numbers, [0, 1], |[a, b]| {
                    check_divisor(c, a, b);
                    let rest = a % b;
                    Some(if mode == "floor" { rounded_up(rest, b).select(rest + b, rest) } else { rest })
                })
            })
            .passes(0)
            .grad(1, move |d, g| Some(-g * d.tensor(0)?.call(aten::div::Tensor_mode, args![d.arg(1), mode])));
    }
}

fn divisors(t: &mut Table) {
    /// Narrow integers wrap when their sign is dropped, as in eager.
    fn greatest<'a>(c: &Site<'a>) -> Option<(DType, [Expr<'a>; 3])> {
        let (dtype, [a, b]) = c.promote(Integers, [0, 1])?;
        Some((dtype, [a, b, a.abs().through(dtype).binary(Binary::Gcd, b.abs().through(dtype))]))
    }
    t.op(aten::gcd).lower(|c| greatest(c).map(|(dtype, [.., divisor])| divisor.cast(dtype)));
    t.op(aten::lcm).lower(|c| greatest(c).map(|(dtype, [a, b, divisor])| (a / divisor * b).abs().cast(dtype)));
}

fn divide<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let (dtype, a, b) = factors(c, ToFloat)?;
    let by_reciprocal = !c.on_cpu() && c.is_host_number(1);
    // Dropout divides a mask by a number, and then there are only two quotients.
    if let Some(mask) = a.as_mask().filter(|_| b.rank() == 0 && !by_reciprocal) {
        return Some(mask.select((1.0 / b).cast(dtype), (0.0 / b).cast(dtype)));
    }
    let quotient = if by_reciprocal { a * (1.0 / c.converted(1, DType::F64)?).cast(a.dtype()) } else { a / b };
    Some(quotient.cast(dtype))
}

fn divide_whole<'a>(c: &Site<'a>, floor: bool) -> Option<Expr<'a>> {
    let (dtype, a, b) = factors(c, Numbers)?;
    check_divisor(c, a, b);
    if !dtype.is_float() {
        return Some((if floor { a / b - rounded_up(a % b, b).cast(a.dtype()) } else { a / b }).cast(dtype));
    }
    // A kernel for two tensors computes in their own dtype.
    let step = if keeps_precision(c, 1) { dtype.widened() } else { dtype };
    let quotient = (a / b).through(step);
    if !floor {
        return Some(quotient.trunc().cast(dtype));
    }
    // Python's way, which agrees with the remainder where flooring the rounded quotient would not.
    let rest = a % b;
    let near = ((a - rest).through(step) / b).through(step);
    let near = rounded_up(rest, b).select((near - 1).through(step), near);
    let whole = (near - near.floor()).gt(0.5).select(near.floor() + 1, near.floor());
    Some(b.eq(0).select(quotient, near.eq(0).select(a.number(0).copysign(quotient), whole)).cast(dtype))
}

/// Whether the truncating division that left `rest` gave more than the floor.
fn rounded_up<'a>(rest: Expr<'a>, divisor: Expr<'a>) -> Expr<'a> {
    rest.ne(0) & (rest.lt(0) ^ divisor.lt(0))
}

/// Eager refuses an integer zero divisor on the CPU only, and only if there is something to divide.
fn check_divisor<'a>(c: &Site<'a>, dividend: Expr<'a>, divisor: Expr<'a>) {
    let count = dividend.numel();
    if !c.on_cpu() || divisor.dtype().is_float() || count == 0 || divisor.as_const().is_some_and(|it| it.is_true()) {
        return;
    }
    let holds = if Size::ZERO.surely_lt(&count) { divisor.ne(0) } else { divisor.ne(0) | c.length(count).eq(0) };
    c.ensure(holds, "ZeroDivisionError");
}

fn powers(t: &mut Table) {
    t.op([aten::pow::Tensor_Scalar, aten::pow::Tensor_Tensor, aten::pow::Scalar])
        .lower(pow)
        .grad(0, pow_base_gradient)
        .grad(1, |d, g| {
            let (exponent, result) = (d.tensor(1)?, d.result(0)?);
            let Some(base) = d.tensor(0) else {
                let base = d.number(0).filter(|&base| base != 0.0)?;
                return Some(g * (result * base.ln()));
            };
            let slope = result * base.to(result.dtype()).apply(aten::log);
            Some(g * slope.except_where(base.eq(0) & exponent.ge(0)))
        });
}

fn pow<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let (dtype, [x, exponent]) = c.promote(Numbers, [0, 1])?;
    // The CPU's float32 kernel takes its exponent as a double.
    if let Some(scalar) = c.scalar(1).filter(|scalar| dtype != DType::F32 || scalar.as_const().is_some()) {
        c.fitted(&scalar, dtype)?;
    }
    // Rounding it to a whole number would give a negative base another sign, or a number for NaN.
    let rounds_to_whole = |exact: f64| (exact as f32).fract() == 0.0 && f64::from(exact as f32) != exact;
    if c.on_cpu() && dtype == DType::F32 && c.number(1).is_some_and(rounds_to_whole) {
        return Some(x.cast(DType::F64).binary(Binary::Pow, c.scalar(1)?).cast(dtype));
    }
    let power = match (dtype.is_float(), c.number(1)) {
        (_, Some(0.0)) => x.filled(&x.sizes(), 1),
        (_, Some(1.0)) => x,
        (true, Some(constant)) => float_power(c, x, constant, dtype).unwrap_or_else(|| x.binary(Binary::Pow, exponent)),
        (true, None) => match c.scalar(1) {
            Some(exact) => changing_power(c, x, exponent, &exact, dtype),
            None => x.binary(Binary::Pow, exponent),
        },
        (false, Some(_)) => x.powi(c.int(1)?.try_into().ok()?),
        (false, None) => {
            if let Some(exponent) = c.scalar(1) {
                c.ensure(
                    c.on_host(&exponent, DType::I64).ge(0),
                    "Integers to negative integer powers are not allowed.",
                );
            }
            integer_power(x, exponent, dtype)
        }
    };
    Some(power.cast(dtype))
}

/// A power whose exponent is a Python number that changes between calls, and is `exact` before it is rounded.
fn changing_power<'a>(c: &Site<'a>, x: Expr<'a>, exponent: Expr<'a>, exact: &Scalar, dtype: DType) -> Expr<'a> {
    let equals = |other: Scalar| {
        let is_equal = Scalar::apply(ScalarOp::Compare(firesteel_ir::Compare::Eq), &[exact.clone(), other]);
        c.build(|builder| builder.scalar(&is_equal, DType::Bool, c.device))
    };
    let mut power = if c.on_cpu() && dtype == DType::F32 && exact.kind() == ScalarKind::Float {
        // A fraction that rounds to a whole number, zero included, is a fraction still.
        let on_host = |scalar: &Scalar| c.build(|builder| builder.scalar(scalar, DType::F64, c.device));
        let is_fraction = on_host(&Scalar::apply(ScalarOp::Mod, &[exact.clone(), 1.0.into()])).gt(0);
        let least = f64::from(f32::MIN_POSITIVE);
        let tiny = on_host(exact).lt(0).select(x.number(-least), least);
        let power = x.binary(Binary::Pow, (is_fraction & exponent.eq(0)).select(tiny, exponent));
        is_fraction.select((x.lt(0) & x.gt(f64::NEG_INFINITY)).select(f64::NAN, power.abs()), power)
    } else {
        x.binary(Binary::Pow, exponent)
    };
    for special in [-2.0, -1.0, -0.5, 0.5, 1.0, 2.0, 3.0] {
        if let Some(simpler) = float_power(c, x, special, dtype) {
            power = equals(special.into()).select(simpler, power);
        }
    }
    power
}

/// The exponents for which eager does not call `pow`.
fn float_power<'a>(c: &Site<'a>, x: Expr<'a>, exponent: f64, dtype: DType) -> Option<Expr<'a>> {
    let unrounded = c.on_cpu() && dtype == DType::F16;
    let square = || if unrounded { x.square() } else { x.square().through(dtype) };
    Some(match exponent {
        1.0 => x,
        2.0 => x.square(),
        3.0 => square() * x,
        -2.0 => 1.0 / square(),
        -1.0 => 1.0 / x,
        0.5 if !unrounded => x.sqrt(),
        -0.5 if !unrounded => x.rsqrt(),
        _ => return None,
    })
}

fn integer_power<'a>(x: Expr<'a>, exponent: Expr<'a>, dtype: DType) -> Expr<'a> {
    let (mut power, mut factor) = (x.number(1), x);
    for bit in 0..8 * dtype.bytes() as i64 - i64::from(dtype != DType::U8) {
        power = (exponent & (1 << bit)).ne(0).select(power * factor, power);
        factor = factor.square();
    }
    // The low bits of a negative exponent already give the right powers of 1 and -1.
    (exponent.lt(0) & x.abs().ne(1)).select(0, power)
}

fn pow_base_gradient<'a>(d: &Backward<'a>, g: Var<'a>) -> Option<Var<'a>> {
    let x = d.tensor(0)?;
    if let Some(exponent) = d.tensor(1) {
        let gradient = g * (exponent * x.call(aten::pow::Tensor_Tensor, args![exponent - 1]));
        return Some(gradient.except_where(exponent.eq(0.0)));
    }
    let exponent = Scalar::apply(ScalarOp::Float, &[d.scalar(1)?]);
    let gradient = || g * (x.pow(Scalar::apply(ScalarOp::Sub, &[exponent.clone(), 1.0.into()])) * exponent.clone());
    Some(match d.number(1) {
        Some(0.0) => x.zeros(),
        Some(_) => gradient(),
        None => {
            let exponent = g.emit(aten::scalar_tensor, args![exponent.clone(), DType::F64, Arg::None, g.device()]);
            gradient().except_where(exponent.eq(0))
        }
    })
}

fn bits(t: &mut Table) {
    for (bitwise, logical, op) in [
        (overloads!(bitwise_and: Tensor, Scalar, Scalar_Tensor), aten::logical_and, Binary::And),
        (overloads!(bitwise_or: Tensor, Scalar, Scalar_Tensor), aten::logical_or, Binary::Or),
        (overloads!(bitwise_xor: Tensor, Scalar, Scalar_Tensor), aten::logical_xor, Binary::Xor),
    ] {
        t.op(bitwise).lower(move |c| {
            let dtype = c.promoted(Bits, &[0, 1])?;
            let [a, b] = [0, 1].map(|at| Some(c.converted(at, dtype)?.cast(dtype.widened())));
            c.broadcast(&[0, 1]).and(Some(a?.binary(op, b?).cast(dtype)))
        });
        t.op(logical).lower(move |c| {
            c.broadcast(&[0, 1])?;
            Some(c.converted(0, DType::Bool)?.binary(op, c.converted(1, DType::Bool)?))
        });
    }
    t.op(aten::bitwise_not).lower(|c| {
        let dtype = c.promoted(Bits, &[0])?;
        Some((!c.converted(0, dtype.widened())?).cast(dtype))
    });
    t.op(aten::logical_not).lower(|c| Some(!c.converted(0, DType::Bool)?));
    for (named, dunder, op) in [
        (
            overloads!(bitwise_left_shift: Tensor, Tensor_Scalar, Scalar_Tensor),
            overloads!(__lshift__: Tensor, Scalar),
            Binary::Shl,
        ),
        (
            overloads!(bitwise_right_shift: Tensor, Tensor_Scalar, Scalar_Tensor),
            overloads!(__rshift__: Tensor, Scalar),
            Binary::Shr,
        ),
    ] {
        t.op([&named[..], &dunder].concat())
            .lower(move |c| c.map(Integers, [0, 1], |[x, count]| Some(x.binary(op, count))));
    }
}
