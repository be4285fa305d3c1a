//! Sums, extremes and moments. Each accumulates in the widened dtype, and rounds once.

use firesteel_ir::ErrorKind;

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    sums(t);
    extremes(t);
    positions(t);
    truths(t);
    moments(t);
}

/// The dimensions that a call reduces.
pub(super) struct Axes {
    pub dims: Vec<usize>,
    keep: bool,
}

/// Where an overload has its `dim` and its `keepdim`. One that has neither reduces everything.
type Places = Option<(usize, usize)>;
pub(super) const WHOLE: Places = None;
pub(super) const USUAL: Places = Some((1, 2));

impl Axes {
    pub fn of<T: Typed>(args: &Args<T>, places: Places) -> Option<Self> {
        let x = args.tensor(0)?;
        let Some((dim, keep)) = places else { return Some(Self { dims: x.all_dims(), keep: false }) };
        Some(Self { dims: args.reduced_dims(dim, x.rank())?, keep: args.flag(keep)? })
    }

    /// As [`Self::of`], for a reduction that has no identity, and so raises `error` if there are no elements.
    pub fn filled(c: &Site, places: Places, error: ErrorKind) -> Option<Self> {
        let (axes, x) = (Self::of(c, places)?, c.tensor(0)?);
        let count = x.count(&axes.dims);
        require(count != 0)?;
        if !Size::ZERO.surely_lt(&count) {
            let count = c.on_host(&count.into(), DType::I64);
            c.ensure_or(count.gt(0), error, "Expected reduction dim to have non-zero size.");
        }
        Some(axes)
    }

    pub fn finish<'a>(&self, reduced: Expr<'a>, dtype: DType) -> Expr<'a> {
        if self.keep { reduced.cast(dtype) } else { reduced.cast(dtype).squeeze(&self.dims) }
    }

    /// A result or its gradient with the reduced dimensions of `x` put back, so that the two broadcast.
    pub fn restore<'a>(&self, reduced: Var<'a>, x: Var<'a>) -> Var<'a> {
        reduced.reshape(x.kept_sizes(&self.dims))
    }
}

/// The operand converted to the `dtype` argument at `at`, widened, and that dtype. Integers default to `I64`.
pub(super) fn accumulated<'a>(c: &Site<'a>, at: usize) -> Option<(Expr<'a>, DType)> {
    let x = c.tensor(0)?;
    let dtype = c.dtype(at).unwrap_or(if x.dtype().is_float() { x.dtype() } else { DType::I64 });
    Some((x.through(dtype), dtype))
}

/// Eager's sums start from +0, so even that of one element clears a negative zero.
pub(super) fn total<'a>(x: Expr<'a>, dims: &[usize]) -> Expr<'a> {
    if x.count(dims) == 1 { x + 0 } else { x.sum(dims) }
}

fn sums(t: &mut Table) {
    for (name, places, dtype_at) in [(aten::sum, WHOLE, 1), (aten::sum::dim_IntList, USUAL, 3)] {
        t.op(name)
            .linear(Linearity::InFirst)
            .any_dtype()
            .contiguous()
            .lower(move |c| {
                let (axes, (x, dtype)) = (Axes::of(c, places)?, accumulated(c, dtype_at)?);
                Some(axes.finish(total(x, &axes.dims), dtype))
            })
            .grad(0, move |d, g| Some(Axes::of(d, places)?.restore(g, d.tensor(0)?)));
    }
    for (name, places, dtype_at) in [(aten::mean, WHOLE, 1), (aten::mean::dim, USUAL, 3)] {
        t.op(name)
            .contiguous()
            .lower(move |c| {
                let (axes, (x, dtype)) = (Axes::of(c, places)?, accumulated(c, dtype_at)?);
                dtype.is_float().then(|| axes.finish(total(x, &axes.dims) / x.count(&axes.dims), dtype))
            })
            .grad(0, move |d, g| {
                let (axes, x) = (Axes::of(d, places)?, d.tensor(0)?);
                Some(axes.restore(g, x) / x.count(&axes.dims))
            });
    }
    for (name, places, dtype_at) in [(aten::prod, WHOLE, 1), (aten::prod::dim_int, USUAL, 3)] {
        t.op(name)
            .contiguous()
            .lower(move |c| {
                let (axes, (x, dtype)) = (Axes::of(c, places)?, accumulated(c, dtype_at)?);
                Some(axes.finish(x.reduce(Reduction::Prod, &axes.dims), dtype))
            })
            .grad(0, move |d, g| {
                let (axes, x) = (Axes::of(d, places)?, d.tensor(0)?.to(g.dtype()));
                Some(axes.restore(g, x) * product_of_others(x, axes.restore(d.result(0)?, x), &axes.dims))
            });
    }
    t.op(aten::nansum)
        .contiguous()
        .lower(|c| {
            let (axes, (x, dtype)) = (Axes::of(c, USUAL)?, accumulated(c, 3)?);
            require(dtype.is_float() || c.float(0).is_none())?;
            Some(axes.finish(total(x.is_nan().select(0, x), &axes.dims), dtype))
        })
        .grad(0, |d, g| {
            let (axes, x) = (Axes::of(d, USUAL)?, d.tensor(0)?);
            Some(axes.restore(g.to(x.dtype()), x) * x.eq(x))
        });
    t.op([aten::count_nonzero, aten::count_nonzero::dim_IntList]).contiguous().lower(|c| {
        let (axes, x) = (Axes::of(c, USUAL)?, c.converted(0, DType::Bool)?);
        Some(axes.finish(x.cast(DType::I64).sum(&axes.dims), DType::I64))
    });
    for op in [aten::dot, aten::vdot] {
        t.op(op)
            .linear(Linearity::Multilinear)
            .workload(Workload::Matmul)
            .capturable()
            .lower(|c| {
                let a = c
                    .tensor(0)
                    .filter(|a| a.rank() == 1 && (a.dtype().is_float() || a.dtype().is_integer() && c.on_cpu()))?;
                let b = c.tensor_of(1, a.dtype()).filter(|b| may_match(&a.sizes(), &b.sizes()))?;
                Some(total(a.widen() * b.widen(), &[0]).cast(a.dtype()).squeeze(&[0]))
            })
            .grad(0, |d, g| Some(g * d.arg(1)))
            .grad(1, |d, g| Some(g * d.arg(0)));
    }
    t.op(aten::trace)
        .lower(|c| {
            let (x, dtype) = accumulated(c, 1).filter(|(x, _)| x.rank() == 2)?;
            require(c.tensor(0)?.dtype() != DType::Bool)?;
            let diagonal = x.view(&[x.size(0).minimum(&x.size(1))], |index| vec![index[0].clone(); 2]);
            Some(total(diagonal, &[0]).cast(dtype).squeeze(&[0]))
        })
        .grad(0, |d, g| {
            let x = d.tensor(0)?;
            Some(g.expand(vec![x.size(0).minimum(&x.size(1))]).call(aten::diagonal_backward, args![x.sizes(), 0, 0, 1]))
        });
    t.op(aten::logsumexp)
        .contiguous()
        .lower(|c| {
            require(!c.list(1)?.is_empty() || c.tensor(0)?.rank() == 0)?;
            let (axes, (dtype, [x])) = (Axes::of(c, USUAL)?, c.promote(ToFloat, [0])?);
            let peak = x.reduce(Reduction::Max, &axes.dims);
            let shift = peak.is_infinite().select(0, peak);
            Some(axes.finish((x - shift).exp().sum(&axes.dims).log() + shift, dtype))
        })
        .grad(0, |d, g| {
            let (axes, x) = (Axes::of(d, USUAL)?, d.tensor(0)?);
            Some(axes.restore(g, x) * (x - axes.restore(d.result(0)?, x)).apply(aten::exp))
        });
}

/// For each factor of `product`, the product of the other ones. The zeros are kept as factors, not replaced by a
/// constant, so that this can be differentiated twice more.
fn product_of_others<'a>(x: Var<'a>, product: Var<'a>, dims: &[usize]) -> Var<'a> {
    let is_zero = x.eq(0);
    let (nonzero, zeros, count) =
        (x.call(aten::masked_fill::Scalar, args![is_zero, 1]), x.only_where(is_zero), is_zero.sum(dims));
    let multiply =
        |factors: Var<'a>| dims.iter().fold(factors, |part, &dim| part.call(aten::prod::dim_int, args![dim, true]));
    let rest = multiply(nonzero);
    let (sum, squares) = (zeros.sum(dims) - zeros, (zeros * zeros).sum(dims) - zeros * zeros);
    let other_zeros = count.eq(2).select(sum, ((sum * sum - squares) * 0.5).only_where(count.eq(3)));
    // Eager divides only if there is no zero anywhere. Otherwise a NaN or an infinity stays out of its own gradient.
    let (is_nan, is_infinite) = (x.apply(aten::isnan), x.apply(aten::isinf));
    let tame = is_infinite.select(x.apply(aten::sign), x).call(aten::masked_fill::Scalar, args![is_nan, 1]);
    let elsewhere = |mask: Var<'a>| mask.sum(dims).gt(mask);
    let wild = (x.zeros() + 1).call(aten::masked_fill::Scalar, args![elsewhere(is_infinite), f64::INFINITY]);
    let wild = wild.call(aten::masked_fill::Scalar, args![elsewhere(is_nan), f64::NAN]);
    let is_spared = (is_nan | is_infinite) & is_zero.apply(aten::any);
    let of_nonzero = is_spared.select(multiply(tame) * tame.apply(aten::sign) * wild, product / nonzero);
    is_zero.select(count.eq(1).select(rest, rest * other_zeros), of_nonzero)
}

fn extreme<'a>(c: &Site<'a>, op: Reduction, places: Places) -> Option<Expr<'a>> {
    let error = if c.ints(1).is_some_and(|dims| !dims.is_empty()) { ErrorKind::Index } else { ErrorKind::Runtime };
    let (axes, x) = (Axes::filled(c, places, error)?, c.tensor(0)?);
    Some(axes.finish(x.widen().reduce(op, &axes.dims), x.dtype()))
}

fn extremes(t: &mut Table) {
    for (name, along, op) in [(aten::max, aten::amax, Reduction::Max), (aten::min, aten::amin, Reduction::Min)] {
        t.op(name).lower(move |c| extreme(c, op, WHOLE)).grad(0, |d, g| {
            let (x, result) = (d.tensor(0)?, d.result(0)?);
            let chosen = x.eq(result) | (x.apply(aten::isnan) & result.apply(aten::isnan));
            let share = g / chosen.apply(aten::sum);
            if x.device() != firesteel_ir::Device::Cpu {
                return Some(chosen * share);
            }
            Some(share.only_where(chosen).call(aten::clone, vec![Arg::Named("contiguous_format".into())]))
        });
        t.op(along).contiguous().lower(move |c| extreme(c, op, USUAL)).grad(0, |d, g| {
            let (axes, x) = (Axes::of(d, USUAL)?, d.tensor(0)?);
            let chosen = axes.restore(d.result(0)?, x).eq(x);
            Some(axes.restore(g, x) / chosen.sum(&axes.dims) * chosen)
        });
    }
    t.op(aten::aminmax)
        .contiguous()
        .lower_all(|c| Some(vec![Some(extreme(c, Reduction::Min, USUAL)?), Some(extreme(c, Reduction::Max, USUAL)?)]));
}

/// The first NaN, or else the first extreme, and its row-major position among the reduced dimensions.
fn first_extreme<'a>(c: &Site<'a>, op: Reduction) -> Option<[Expr<'a>; 2]> {
    let (axes, x) = (Axes::filled(c, USUAL, ErrorKind::Index)?, c.tensor(0)?.widen());
    let (peak, is_float) = (x.reduce(op, &axes.dims), x.dtype().is_float());
    let found = if is_float { x.eq(peak) | x.is_nan() } else { x.eq(peak) };
    let sizes = x.kept_sizes(&without(&x.all_dims(), &axes.dims));
    let places = x.positions(&sizes, |index| Size::dot(index, &firesteel_ir::contiguous_strides(&sizes)) * 2);
    let end = x.count(&axes.dims) * 2;
    let places = if end.surely_le(&i64::from(i32::MAX).into()) { places.cast(DType::I32) } else { places };
    // Zeros of both signs tie, so the lowest bit carries the sign of the element that is picked.
    let places = if is_float { places + x.bits().lt(0).cast(places.dtype()) } else { places };
    let first = found.select(places, end).reduce(Reduction::Min, &axes.dims);
    let value = if is_float { (first & 1).eq(0).select(peak.abs(), -peak.abs()) } else { peak };
    Some([axes.finish(value, c.tensor(0)?.dtype()), axes.finish(first.binary(Binary::Shr, 1), DType::I64)])
}

fn positions(t: &mut Table) {
    for (position, both, op) in
        [(aten::argmax, aten::max::dim, Reduction::Max), (aten::argmin, aten::min::dim, Reduction::Min)]
    {
        t.op(position)
            .contiguous()
            .lower(move |c| c.promoted(Numbers, &[0]).and_then(|_| Some(first_extreme(c, op)?[1])));
        t.op(both).contiguous().lower_all(move |c| Some(first_extreme(c, op)?.map(Some).to_vec())).grad(0, |d, g| {
            let (axes, x) = (Axes::of(d, USUAL)?, d.tensor(0)?);
            let &[dim] = &axes.dims[..] else { return Some(g) };
            // A comparison fuses, where eager's scatter into zeros would not.
            let places = g.emit(aten::arange, args![x.size(dim), DType::I64, Arg::None, g.device()]);
            let places = places.reshape(x.kept_sizes(&without(&x.all_dims(), &[dim])));
            Some(axes.restore(g, x).only_where(places.eq(axes.restore(d.result(1)?, x))))
        });
    }
}

fn truths(t: &mut Table) {
    for (names, wanted) in
        [([aten::any, aten::any::dim, aten::any::dims], true), ([aten::all, aten::all::dim, aten::all::dims], false)]
    {
        t.op(names).contiguous().lower(move |c| {
            let (mut axes, x) = (Axes::of(c, USUAL)?, c.tensor(0)?);
            if c.list(1).is_some_and(<[_]>::is_empty) {
                axes.dims.clear();
            }
            let ones = x.cast(DType::Bool).widen();
            // Each test also gives the right answer for no elements, where the reduction gives its identity.
            let holds = ones.reduce(if wanted { Reduction::Max } else { Reduction::Min }, &axes.dims).gt(0);
            Some(axes.finish(holds, if x.dtype() == DType::U8 { DType::U8 } else { DType::Bool }))
        });
    }
}

fn freedom(count: Size, correction: Scalar) -> Scalar {
    Scalar::apply(ScalarOp::Sub, &[count.into(), Scalar::apply(ScalarOp::Float, &[correction])])
}

fn moments(t: &mut Table) {
    const PLACES: Places = Some((1, 3));
    for (name, root, with_mean) in [
        (aten::var::correction, false, false),
        (aten::std::correction, true, false),
        (aten::var_mean::correction, false, true),
        (aten::std_mean::correction, true, true),
    ] {
        t.op(name)
            .contiguous()
            .lower_all(move |c| {
                let (axes, (dtype, [x])) = (Axes::of(c, PLACES)?, c.promote(Floats, [0])?);
                // Eager's CPU kernel accumulates in float64, where the squares of large or tiny floats stay in range.
                let x = if c.on_cpu() { x.cast(DType::F64) } else { x };
                let mean = x.mean(&axes.dims);
                let freedom = freedom(x.count(&axes.dims), c.scalar_or(2, 1)?);
                // The second term removes the error of the mean, which matters when the spread is far below it.
                let (offsets, count) = (x - mean, x.count(&axes.dims).maximum(&Size::ONE));
                let squares = (offsets.square().sum(&axes.dims) - offsets.sum(&axes.dims).square() / count).max(0);
                let variance = squares / x.number(freedom.clone()).gt(0).select(freedom, x.number(0));
                let results = [if root { variance.sqrt() } else { variance }, mean];
                Some(
                    results[..=usize::from(with_mean)].iter().map(|&result| Some(axes.finish(result, dtype))).collect(),
                )
            })
            .grads_from_all(&[0], move |d| {
                let (axes, x) = (Axes::of(d, PLACES)?, d.tensor(0)?);
                let (count, correction) = (x.count(&axes.dims), d.scalar_or(2, 1)?);
                // Eager has special cases for no degrees of freedom.
                require(Size::from(correction.as_const()?.to_f64().floor() as i64).surely_lt(&count))?;
                let freedom = freedom(count.clone(), correction);
                let (result, factor) = (d.result(0)?, Scalar::apply(ScalarOp::TrueDiv, &[2.0.into(), freedom]));
                let by_spread = d.tangent(0).map(|g| {
                    let g = if root { (g / (result * 2)).except_where(result.eq(0)) } else { g };
                    axes.restore(g, x) * factor * (x - x.call(aten::mean::dim, args![axes.dims.clone(), true]))
                });
                let by_mean = d.tangent(1).map(|g| axes.restore(g, x) / count);
                Some(vec![by_spread.into_iter().chain(by_mean).reduce(|a, b| a + b)])
            });
    }
}
