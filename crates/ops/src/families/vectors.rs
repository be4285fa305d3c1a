//! Norms, and the operators that rescale by them or multiply vectors without summing over a long dimension.

use firesteel_ir::ErrorKind;

use super::prelude::*;
use super::reductions::{Axes, accumulated};
use crate::site::promote;

pub(super) fn define(t: &mut Table) {
    norms(t);
    rescalings(t);
    products(t);
}

/// `Σ |x|^order`. Order 0 counts the elements that are not zero.
fn power_sum<'a>(x: Expr<'a>, order: f64, dims: &[usize]) -> Expr<'a> {
    let powers = match order {
        0.0 => x.ne(0).cast(x.dtype()),
        1.0 => x.abs(),
        2.0 => x.square(),
        _ => x.abs().binary(Binary::Pow, order),
    };
    powers.sum(dims)
}

fn norm<'a>(x: Expr<'a>, order: f64, dims: &[usize]) -> Expr<'a> {
    match order {
        0.0 | 1.0 => power_sum(x, order, dims),
        _ if x.count(dims) == 1 => x.abs(),
        2.0 => power_sum(x, order, dims).sqrt(),
        f64::INFINITY => x.abs().reduce(Reduction::Max, dims),
        f64::NEG_INFINITY => x.abs().reduce(Reduction::Min, dims),
        _ => power_sum(x, order, dims).binary(Binary::Pow, 1.0 / order),
    }
}

fn order<T: Copy>(args: &Args<T>, at: usize) -> Option<f64> {
    let order = if args.given(at) { args.number(at)? } else { 2.0 };
    // One that float32 would turn into an infinity is left to the library.
    (order.is_infinite() || (order as f32).is_finite()).then_some(order)
}

/// The gradient of `x`, from that of its Euclidean `norm`. It is 0 at the origin.
fn toward<'a>(g: Var<'a>, x: Var<'a>, norm: Var<'a>) -> Var<'a> {
    g * (x / norm).except_where(norm.eq(0))
}

const PLACES: Option<(usize, usize)> = Some((2, 3));

/// The norm of `x` that the call asks for, in the dtype of `x`.
pub(super) fn vector_norm<'a>(c: &Site<'a>, x: Expr<'a>) -> Option<Expr<'a>> {
    let order = order(c, 1)?;
    let has_identity = (0.0..f64::INFINITY).contains(&order);
    let axes = if has_identity { Axes::of(c, PLACES)? } else { Axes::filled(c, PLACES, ErrorKind::Runtime)? };
    Some(axes.finish(norm(x, order, &axes.dims), x.dtype()))
}

fn norms(t: &mut Table) {
    /// The operand in the dtype that the call asks for, which must not be narrower.
    fn operand<'a>(c: &Site<'a>) -> Option<(Expr<'a>, DType)> {
        accumulated(c, 4).filter(|&(_, dtype)| c.float(0).is_some_and(|x| promote(x.dtype(), dtype) == dtype))
    }
    t.op([aten::linalg_vector_norm, aten::norm::ScalarOpt_dim, aten::norm::ScalarOpt_dim_dtype, aten::norm::Scalar])
        .contiguous()
        .lower(|c| operand(c).and_then(|(x, dtype)| Some(vector_norm(c, x)?.cast(dtype))))
        .grad(0, |d, g| {
            let (axes, x) = (Axes::of(d, PLACES)?, d.tensor(0)?);
            (order(d, 1)? == 2.0).then_some(toward(axes.restore(g, x), x, axes.restore(d.result(0)?, x)))
        });
    t.op(aten::linalg__powsum).contiguous().lower(|c| {
        let (axes, order, (x, dtype)) = (Axes::of(c, PLACES)?, order(c, 1)?, operand(c)?);
        (order > 0.0 && order.is_finite()).then(|| axes.finish(power_sum(x, order, &axes.dims), dtype))
    });
    t.op(aten::dist)
        .lower(|c| {
            let (dtype, [a, b]) = c.promote(Floats, [0, 1])?;
            let (apart, order) = ((a - b).through(dtype), order(c, 2)?);
            require((0.0..f64::INFINITY).contains(&order) || Size::ZERO.surely_lt(&apart.numel()))?;
            Some(norm(apart, order, &apart.all_dims()).cast(dtype).squeeze(&apart.all_dims()))
        })
        .grads(&[0, 1], |d, g| {
            let gradient = toward(g, d.tensor(0)? - d.tensor(1)?, d.result(0)?);
            (order(d, 2)? == 2.0).then(|| vec![Some(gradient), Some(-gradient)])
        });
}

/// Every dimension of argument 0 but the one in argument 2.
fn others<T: Typed>(args: &Args<T>) -> Option<Vec<usize>> {
    let x = args.tensor(0)?;
    Some(without(&x.all_dims(), &[args.dim(2, x.rank())?]))
}

fn rescalings(t: &mut Table) {
    t.op(aten::renorm).lower(|c| {
        let (x, order, limit) = (c.float(0).filter(|x| x.rank() > 1 && x.numel() != 0)?, order(c, 1)?, c.number(3)?);
        require(order > 0.0 && limit >= 0.0)?;
        let norms = norm(x.widen(), order, &others(c)?);
        Some((x.widen() * norms.gt(limit).select(limit / (norms + 1e-7), 1).through(x.dtype())).cast(x.dtype()))
    });
    t.op(aten::_weight_norm_interface)
        .contiguous()
        .lower_all(|c| {
            let (v, dims) = (c.float(0).filter(|v| v.rank() > 0 && v.numel() != 0)?, others(c)?);
            let length = c.tensor_of(1, v.dtype()).filter(|length| may_match(&length.sizes(), &v.kept_sizes(&dims)))?;
            require([0, v.rank() as i64 - 1].contains(&c.int_or(2, 0)?))?;
            let norms = power_sum(v.widen(), 2.0, &dims).sqrt();
            Some(vec![Some((v.widen() * (length.widen() / norms)).cast(v.dtype())), Some(norms)])
        })
        .grads(&[0, 1], |d, g| {
            let (wide, dims) = (g.dtype().widened(), others(d)?);
            let (g, v, length) = (g.to(wide), d.tensor(0)?.to(wide), d.tensor(1)?.to(wide));
            // As in eager, a second derivative takes the norms to be constant.
            let scale = d.result(1)?.apply(aten::reciprocal);
            let by_length = (g * v).sum(&dims) * scale;
            Some(vec![Some((g - v * (by_length * scale)) * (length * scale)), Some(by_length)])
        });
}

fn products(t: &mut Table) {
    t.op(aten::addr)
        .lower(|c| {
            let (dtype, [x, a, b]) = (c.tensor(0)?.dtype(), [0, 1, 2].map(|at| c.tensor(at)));
            let [x, a, b] = [x?, a?, b?];
            require([a, b].iter().all(|vector| (vector.dtype(), vector.rank()) == (dtype, 1)))?;
            require(may_broadcast(&x.sizes(), &[a.size(0), b.size(0)]))?;
            let suits = |kind| kind == ScalarKind::Int || (kind == ScalarKind::Float && dtype.is_float());
            require((3..5).all(|at| c.scalar(at).is_none_or(|number| suits(number.kind()))))?;
            let [beta, alpha] = [3, 4].map(|at| Some(c.fitted(&c.scalar_or(at, 1)?, dtype)?.widen()));
            let outer = (alpha? * a.widen().with_trailing(1)).through(dtype) * b.widen();
            // A factor of 0 hides NaN and infinities.
            Some(beta?.eq(0).select(outer, (beta? * x.widen()).through(dtype) + outer.through(dtype)).cast(dtype))
        })
        .grad(0, |d, g| Some(d.scaled(g, 3)))
        .grad(1, |d, g| Some(d.scaled((g * d.tensor(2)?).call(aten::sum::dim_IntList, args![vec![1]]), 4)))
        .grad(2, |d, g| Some(d.scaled((g.t() * d.tensor(1)?).call(aten::sum::dim_IntList, args![vec![1]]), 4)));
    t.op(aten::linalg_cross)
        .contiguous()
        .lower(|c| {
            let (dtype, [a, b]) = c.promote(Numbers, [0, 1])?;
            let dim = wrap_dim(c.int_or(2, -1)?, a.rank())?;
            require(c.tensors(0)?.iter().chain(&c.tensors(1)?).all(|x| x.dtype() == dtype && x.size(dim) == 3))?;
            require(a.rank() == b.rank())?;
            let part = |x, at: i64| Expr::narrow(x, dim, &(at % 3).into(), &Size::ONE);
            let product = |i, j| (part(a, i) * part(b, j)).through(dtype);
            Some(Expr::concat(
                dim,
                &[0, 1, 2].map(|at| (product(at + 1, at + 2) - product(at + 2, at + 1)).cast(dtype)),
            ))
        })
        .grad(0, |d, g| Some(d.tensor(1)?.call(aten::linalg_cross, args![g, d.arg(2)])))
        .grad(1, |d, g| Some(g.call(aten::linalg_cross, args![d.arg(0), d.arg(2)])));
}
