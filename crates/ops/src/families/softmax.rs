//! Softmax and log-softmax, with their backward operators.

use firesteel_ir::prim::Prim;
use firesteel_ir::{Compare, ElementOp};

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    for (name, backward, log) in [
        (aten::_softmax, aten::_softmax_backward_data, false),
        (aten::_log_softmax, aten::_log_softmax_backward_data, true),
    ] {
        t.op(name)
            .contiguous()
            .lower(move |c| {
                let (x, half_to_float) = (c.float(0)?, c.flag(2)?);
                require(!half_to_float || !c.on_cpu() && x.dtype() == DType::F16)?;
                let dims = [c.dim(1, x.rank())?];
                let shifted = x.widen() - x.widen().reduce(Reduction::Max, &dims);
                let sum = shifted.exp().sum(&dims);
                let y = if log { shifted - sum.log() } else { shifted.exp() * (1.0 / sum) };
                Some(if half_to_float { y } else { y.cast(x.dtype()) })
            })
            .grad(0, move |d, g| Some(g.call(backward, args![d.result(0)?, d.arg(1), d.tensor(0)?.dtype()])));
    }
    t.op(aten::_safe_softmax)
        .contiguous()
        .lower(|c| {
            let dtype = c.dtype(2).unwrap_or(c.float(0)?.dtype());
            let x = c.tensor(0).filter(|_| dtype.is_float())?.through(dtype);
            let dims = [c.dim(1, x.rank())?];
            // A row of -inf gives zeros, and is told by its maximum.
            let peak = x.reduce(Reduction::Max, &dims);
            let masked = peak.eq(f64::NEG_INFINITY);
            let exps = (x - masked.select(0, peak)).exp();
            Some((exps * masked.select(0, 1.0 / exps.sum(&dims))).cast(dtype))
        })
        .grad(0, |d, g| Some(g.call(aten::_softmax_backward_data, args![d.result(0)?, d.arg(1), g.dtype()])));
    t.op(aten::_softmax_backward_data)
        .contiguous()
        .lower(|c| lower_backward(c, |g, y, dims| y * (g - (g * y).sum(dims))))
        .grad(0, |d, g| {
            Some(
                g.to(d.tensor(1)?.dtype())
                    .call(aten::_softmax_backward_data, args![d.arg(1), d.arg(2), d.tensor(1)?.dtype()]),
            )
        })
        .grad(1, |d, g| {
            let (tangent, y, dims) = (d.tensor(0)?, d.tensor(1)?, d.dims(2, g.rank())?);
            Some(g * (tangent - (tangent * y).sum(&dims)) - tangent * (g * y).sum(&dims))
        });
    t.op(aten::_log_softmax_backward_data)
        .contiguous()
        .lower(|c| {
            lower_backward(c, |g, y, dims| y.exp().mul_add(-one_hot_sum(g, dims[0]).unwrap_or_else(|| g.sum(dims)), g))
        })
        .grad(0, |d, g| Some(g - (g * d.tensor(1)?.apply(aten::exp)).sum(&d.dims(2, g.rank())?)))
        .grad(1, |d, g| Some(-d.tensor(0)?.sum(&d.dims(2, g.rank())?) * d.tensor(1)?.apply(aten::exp) * g));
}

fn lower_backward<'a>(c: &Site<'a>, gradient: fn(Expr<'a>, Expr<'a>, &[usize]) -> Expr<'a>) -> Option<Expr<'a>> {
    let g = c.float(0)?;
    let y = c.tensor_of(1, g.dtype()).filter(|y| may_match(&y.sizes(), &g.sizes()))?;
    let half_to_float = !c.on_cpu() && (c.dtype(3)?, g.dtype()) == (DType::F16, DType::F32);
    let dtype = if half_to_float { DType::F16 } else { g.dtype() };
    Some(gradient(g.widen(), y.widen(), &[c.dim(2, g.rank())?]).cast(dtype))
}

/// The sums along `dim` of what `nll_loss_backward` gives, without a reduction: each row has at most one term.
fn one_hot_sum(g: Expr, dim: usize) -> Option<Expr> {
    fn uncast(x: Expr) -> Expr {
        x.operands_of(ElementOp::Cast(x.dtype())).map_or(x, |[source]| source)
    }
    let [chosen, term, rest] = uncast(g).operands_of(ElementOp::Select)?;
    let [places, target] = chosen.operands_of(ElementOp::Compare(Compare::Eq))?;
    let is_fixed = |x: Expr| x.rank() == 0 || x.rank() == g.rank() && x.size(dim) == 1;
    require(
        matches!(places.dtype(), DType::I32 | DType::I64)
            && places.rank() == g.rank()
            && is_fixed(target)
            && is_fixed(term),
    )?;
    require(uncast(places).prim() == Prim::Position(Size::index(dim, &g.size(dim))) && !rest.as_const()?.is_true())?;
    let target = target.cast(DType::I64);
    Some((target.ge(0) & target.lt(g.size(dim))).select(term.cast(g.dtype()), 0))
}
