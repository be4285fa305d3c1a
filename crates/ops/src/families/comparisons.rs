//! Comparisons, tests of floats, and the operators that choose between values.

use super::prelude::*;
use crate::site::limits;

pub(super) fn define(t: &mut Table) {
    predicates(t);
    choices(t);
    extremes(t);
    clamps(t);
}

fn predicates(t: &mut Table) {
    let mut comparison = |ops: [OpId; 2], compare: for<'a> fn(Expr<'a>, Expr<'a>) -> Expr<'a>| {
        t.op(ops).lower(move |c| c.promote(Any, [0, 1]).map(|(_, [a, b])| compare(a, b)));
    };
    comparison(overloads!(eq: Tensor, Scalar), |a, b| a.eq(b));
    comparison(overloads!(ne: Tensor, Scalar), |a, b| a.ne(b));
    comparison(overloads!(lt: Tensor, Scalar), |a, b| a.lt(b));
    comparison(overloads!(le: Tensor, Scalar), |a, b| a.le(b));
    comparison(overloads!(gt: Tensor, Scalar), |a, b| a.gt(b));
    comparison(overloads!(ge: Tensor, Scalar), |a, b| a.ge(b));
    let mut float_test = |name: OpId, test: fn(Expr) -> Expr| {
        t.op(name).lower(move |c| {
            let x = c.tensor(0)?;
            Some(if x.dtype().is_float() { test(x.widen()) } else { x.cast(DType::Bool).filled(&x.sizes(), false) })
        });
    };
    float_test(aten::isnan, |x| x.is_nan());
    float_test(aten::isinf, |x| x.is_infinite());
    float_test(aten::isposinf, |x| x.eq(f64::INFINITY));
    float_test(aten::isneginf, |x| x.eq(f64::NEG_INFINITY));
    t.op(aten::signbit)
        .lower(|c| c.tensor(0).map(Expr::widen).map(|x| if x.dtype().is_float() { x.bits() } else { x }.lt(0)));
    t.op([aten::_assert_async, aten::_assert_async::msg]).lower_all(|c| {
        let holds = c.tensor(0).filter(|x| x.numel() == 1)?.cast(DType::Bool);
        let message = c.text(1).unwrap_or("Expected Tensor with single nonzero value, but got zero");
        c.ensure(holds, if message.is_empty() { "Assertion is failed" } else { message });
        Some(Vec::new())
    });
}

fn choices(t: &mut Table) {
    t.op(aten::r#where::self_)
        .lower(|c| {
            c.broadcast(&[0, 1, 2])?;
            let dtype = c.promoted(Any, &[1, 2])?;
            Some(c.tensor_of(0, DType::Bool)?.select(c.converted(1, dtype)?, c.converted(2, dtype)?))
        })
        .grad(1, |d, g| Some(g.only_where(d.tensor(0)?)))
        .grad(2, |d, g| Some(g.except_where(d.tensor(0)?)));
    t.op([aten::masked_fill::Scalar, aten::masked_fill::Tensor])
        .contiguous()
        .lower(|c| {
            c.broadcast(&[0, 1])?;
            let x = c.tensor(0)?;
            Some(c.tensor_of(1, DType::Bool)?.select(super::creation::filler(c, 2, x.dtype())?, x))
        })
        .grad(0, |d, g| Some(g.except_where(d.tensor(1)?)))
        .grad(2, |d, g| Some(g.only_where(d.tensor(1)?)));
}

fn extremes(t: &mut Table) {
    for (name, op) in [(aten::maximum, Binary::Max), (aten::minimum, Binary::Min)] {
        let operator = t.op(name).lower(move |c| c.map(Any, [0, 1], |[a, b]| Some(a.binary(op, b))));
        for arg in [0, 1] {
            operator.grad(arg, move |d, g| {
                let (a, b) = (d.tensor(0)?, d.tensor(1)?);
                let loses_if_less = (arg == 0) == (op == Binary::Max);
                Some(a.eq(b).select(g / 2, g).except_where(if loses_if_less { a.lt(b) } else { a.gt(b) }))
            });
        }
    }
    for (name, op) in [(aten::fmax, Binary::Max), (aten::fmin, Binary::Min)] {
        t.op(name).lower(move |c| {
            c.map(Any, [0, 1], |[a, b]| Some(a.is_nan().select(b, b.is_nan().select(a, a.binary(op, b)))))
        });
    }
}

fn clamps(t: &mut Table) {
    // The positions of the lower and the upper bound. No call has an argument 3.
    for (name, by_tensors, low, high) in [
        (aten::clamp, aten::clamp::Tensor, 1, 2),
        (aten::clamp_min, aten::clamp_min::Tensor, 1, 3),
        (aten::clamp_max, aten::clamp_max::Tensor, 3, 1),
    ] {
        t.op(by_tensors).lower(move |c| clamp(c, low, high));
        t.op(name).lower(move |c| clamp(c, low, high)).grad(0, move |d, g| {
            let x = d.tensor(0)?;
            let inside = [d.given(low).then(|| x.gt(d.arg(low))), d.given(high).then(|| x.lt(d.arg(high)))];
            Some(g.only_where(inside.into_iter().flatten().reduce(|a, b| a & b)?))
        });
    }
}

fn clamp<'a>(c: &Site<'a>, low: usize, high: usize) -> Option<Expr<'a>> {
    let args: Vec<usize> = [0, low, high].into_iter().filter(|&at| c.given(at)).collect();
    require(args.len() > 1)?;
    c.broadcast(&args)?;
    let dtype = c.promoted(Numbers, &args)?;
    let (least, most) = limits(dtype);
    let mut x = c.operand(0, dtype, false)?;
    for (at, op) in [(low, Binary::Max), (high, Binary::Min)].into_iter().filter(|&(at, _)| c.given(at)) {
        let bound = match c.scalar(at) {
            // A bound beyond the dtype's range on its own side changes nothing.
            Some(Scalar::Int(bound)) if dtype.is_integer() && dtype != DType::I64 => {
                let bound = if at == low {
                    bound.maximum(&(least as i64).into())
                } else {
                    bound.minimum(&(most as i64).into())
                };
                require(dtype != DType::U8 || at == low || bound.surely_nonnegative())?;
                c.fitted(&bound.into(), dtype)?.widen()
            }
            Some(bound) => c.fitted(&bound, dtype)?.widen(),
            None => c.operand(at, dtype, false)?,
        };
        // With one bound that is a tensor, eager runs `maximum` or `minimum`.
        let is_extreme = !c.on_cpu() && args.len() == 2 && c.tensor(at).is_some();
        x = if is_extreme { x.binary(op, bound) } else { bounded(c, x, op, bound) };
    }
    Some(x.cast(dtype))
}

/// The `Max` or `Min` of `x` and `bound`. A zero bound leaves the sign of a zero alone wherever eager's does.
pub(super) fn bounded<'a>(c: &Site<'a>, x: Expr<'a>, op: Binary, bound: Expr<'a>) -> Expr<'a> {
    let constant = bound.as_const();
    let orders_zeros = c.known.orders_zeros && !c.on_cpu();
    if !x.dtype().is_float() || orders_zeros || constant.is_some_and(|bound| bound.is_true()) {
        return x.binary(op, bound);
    }
    let is_beyond = if op == Binary::Max { x.lt(bound) } else { x.gt(bound) };
    (if constant.is_some() { is_beyond } else { is_beyond | bound.is_nan() }).select(bound, x)
}
