//! Operators that make a tensor from numbers, or copy one.

use firesteel_ir::{Device, contiguous_strides, dense_strides};

use super::prelude::*;
use crate::float8::convert;
use crate::site::{limits, promote};

pub(super) fn define(t: &mut Table) {
    filled(t);
    counted(t);
    copies(t);
}

/// `like` with the dtype, layout, device and pinning that are the four arguments from `first`.
fn with_options<T: Copy>(args: &Args<T>, first: usize, like: TensorType) -> Option<TensorType> {
    require(matches!(args.text(first + 1), None | Some("strided")) && !args.flag(first + 3)? && !like.opaque)?;
    let device = if args.given(first + 2) { args.device(first + 2)? } else { like.device };
    Some(TensorType { dtype: args.dtype(first).unwrap_or(like.dtype), device, ..like })
}

/// `ty` laid out in a memory format; by default, its own.
fn formatted(ty: TensorType, format: Option<&str>) -> Option<TensorType> {
    let strides = match (format, ty.rank()) {
        (None | Some("preserve_format"), _) => return Some(ty.densified()),
        (Some("contiguous_format"), _) => contiguous_strides(&ty.sizes),
        (Some("channels_last"), 4) | (Some("channels_last_3d"), 5) => channels_last_strides(&ty.sizes),
        _ => return None,
    };
    Some(TensorType { strides, ..ty })
}

pub(super) fn channels_last_strides(sizes: &[Size]) -> Vec<Size> {
    dense_strides(sizes, &[0].into_iter().chain(2..sizes.len()).chain([1]).collect::<Vec<_>>())
}

/// The value that a fill writes: a number or a tensor with no dimensions, which must fit `dtype`.
pub(super) fn filler<'a>(c: &Site<'a>, at: usize, dtype: DType) -> Option<Expr<'a>> {
    let Some(value) = c.tensor(at) else { return c.fitted(&c.scalar(at)?, dtype) };
    require(value.rank() == 0)?;
    if promote(value.dtype(), dtype) != dtype {
        require(matches!(dtype, DType::F32 | DType::BF16))?;
        // Eager reads a GPU's number back to check it, and raises an error that the process survives.
        let checked = if c.on_cpu() { value } else { c.on_host(&value.as_const()?.to_f64().into(), DType::F64) };
        c.ensure_fits(checked.cast(DType::F64), dtype, limits(dtype));
    }
    Some(value.cast(dtype))
}

/// A tensor of type `ty` that holds `value`, or nothing in particular.
fn full<'a>(c: &Site<'a>, ty: &TensorType, value: Option<Scalar>) -> Option<Expr<'a>> {
    require(ty.sizes.iter().all(|size| size.as_const().is_none_or(|size| size >= 0)))?;
    let Some(value) = value else { return Some(c.build(|builder| builder.undefined(ty))) };
    let there = Site { args: Args(Vec::new()), device: ty.device, hosted: Vec::new(), ..*c };
    // Eager converts a single half-precision element without looking at its range.
    let wide = if ty.dtype.is_float() && ty.numel() == 1 && there.on_cpu() { ty.dtype.widened() } else { ty.dtype };
    let full = there.fitted(&value, wide)?.cast(ty.dtype).expand(&ty.sizes);
    Some(if c.recorded(0).is_some() { full } else { full.with_strides(&ty.strides) })
}

fn filled(t: &mut Table) {
    for (name, like, new, constant) in [
        (aten::empty::memory_format, aten::empty_like, aten::new_empty, None),
        (aten::zeros, aten::zeros_like, aten::new_zeros, Some(0)),
        (aten::ones, aten::ones_like, aten::new_ones, Some(1)),
        (aten::full, aten::full_like, aten::new_full, None),
    ] {
        // Only `full` takes its value as an argument, which comes just before the options.
        let extra = usize::from(name == aten::full);
        let placement = if extra == 1 || constant.is_some() { Placement::Fill } else { Placement::Unknown };
        let value = move |c: &Site, at: usize| if extra == 1 { c.scalar(at) } else { constant.map(Scalar::from) };
        t.op(name).placement(placement).any_dtype().lower(move |c| {
            let dtype = if extra == 1 { c.dtype_of(c.scalar(1)?.kind()) } else { c.default_float() };
            let ty = with_options(c, 1 + extra, TensorType::contiguous(dtype, Device::Cpu, c.sizes(0)?))?;
            full(c, &formatted(ty, c.text(5 + extra))?, value(c, 1))
        });
        t.op(like).placement(placement).takes_template().stops_gradient().any_dtype().lower(move |c| {
            let ty = with_options(c, 1 + extra, c.tensor(0)?.ty())?;
            full(c, &formatted(ty, c.text(5 + extra))?, value(c, 1))
        });
        t.op(new).takes_template().stops_gradient().any_dtype().lower(move |c| {
            let like = TensorType::contiguous(c.tensor(0)?.dtype(), c.device, c.sizes(1)?);
            full(c, &with_options(c, 2 + extra, like)?, value(c, 2))
        });
    }
    for (name, first) in [(aten::empty_strided, 0), (aten::new_empty_strided, 1)] {
        t.op(name).stops_gradient().any_dtype().lower(move |c| {
            let dtype = c.tensor(0).map_or(c.default_float(), Typed::dtype);
            let like =
                TensorType { strides: c.sizes(first + 1)?, ..TensorType::contiguous(dtype, c.device, c.sizes(first)?) };
            require(like.strides.len() == like.rank() && like.is_dense())?;
            full(c, &with_options(c, first + 2, like)?, None)
        });
    }
    t.op(aten::scalar_tensor).lower(|c| {
        let like = TensorType::contiguous(c.default_float(), Device::Cpu, Vec::new());
        full(c, &with_options(c, 1, like)?, Some(c.scalar(0)?))
    });
    t.op(aten::zero)
        .placement(Placement::Fill)
        .takes_template()
        .any_dtype()
        .lower(|c| full(c, &c.tensor(0)?.ty().densified(), Some(0.into())))
        .flat(0);
    t.op(aten::fill::Scalar)
        .placement(Placement::Fill)
        .takes_template()
        .lower(|c| full(c, &c.tensor(0)?.ty().densified(), Some(c.scalar(1)?)))
        .flat(0);
    t.op(aten::fill::Tensor)
        .placement(Placement::Fill)
        .takes_template()
        .lower(|c| {
            let (x, value) = (c.tensor(0)?, c.tensor(1).filter(|value| value.rank() == 0)?);
            Some(value.cast(x.dtype()).expand(&x.sizes()))
        })
        .flat(0)
        .passes(1);
}

fn counted(t: &mut Table) {
    for (name, given) in [(aten::arange, 1), (aten::arange::start, 2), (aten::arange::start_step, 3)] {
        t.op(name).lower(move |c| arange(c, given));
    }
    for (name, given) in [(aten::eye, 1), (aten::eye::m, 2)] {
        t.op(name).lower(move |c| {
            let like = TensorType::contiguous(c.default_float(), Device::Cpu, vec![c.size(0)?, c.size(given - 1)?]);
            let ty = with_options(c, given, like)?;
            let offset = c.build(|builder| builder.position(ty.device, &ty.sizes, |index| &index[0] - &index[1]));
            Some(offset.eq(0).cast(ty.dtype))
        });
    }
}

/// Takes whole numbers only: with fractions, eager's rounding depends on the width of the machine's vectors.
fn arange<'a>(c: &Site<'a>, given: usize) -> Option<Expr<'a>> {
    let whole = |at: usize| {
        let float = || c.number(at).filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
        c.size(at).or_else(|| float().map(|number| Size::from(number as i64)))
    };
    let (start, end) = if given == 1 { (Size::ZERO, whole(0)?) } else { (whole(0)?, whole(1)?) };
    let step = if given == 3 && c.given(2) { whole(2)? } else { Size::ONE };
    let count = match c.recorded(0) {
        Some(recorded) => recorded.sizes.first()?.clone(),
        None if Size::ZERO.surely_lt(&step) => (end - &start).ceil_div(&step),
        None => return None,
    };
    let kind = (0..given).filter_map(|at| c.scalar(at)).map(|scalar| scalar.kind()).max()?;
    let ty = with_options(c, given, TensorType::contiguous(c.dtype_of(kind), Device::Cpu, vec![count]))?;
    require(ty.dtype != DType::Bool)?;
    Some(c.build(|builder| builder.position(ty.device, &ty.sizes, |index| &index[0] * step + start)).cast(ty.dtype))
}

fn copies(t: &mut Table) {
    t.op(aten::clone)
        .linear(Linearity::InFirst)
        .typed(|a| formatted(a.tensor(0).filter(|ty| !ty.opaque)?.clone(), a.text(1)))
        .lower(|c| c.tensor(0))
        .passes(0);
    t.op(aten::_to_copy)
        .linear(Linearity::InFirst)
        .typed(|a| formatted(with_options(a, 1, a.tensor(0)?.clone())?, a.text(6)))
        .lower(|c| {
            let ty = with_options(c, 1, c.tensor(0)?.ty())?;
            require(ty.device == c.device)?;
            convert(c, c.tensor(0)?, ty.dtype)
        })
        .passes(0);
    t.op(aten::copy)
        .takes_template()
        .typed(|a| {
            let (target, source) = (a.tensor(0)?, a.tensor(1)?);
            may_broadcast(&source.sizes, &target.sizes).then(|| target.densified())
        })
        .lower(|c| {
            let (target, source) = (c.tensor(0)?, c.tensor(1)?);
            require(may_broadcast(&source.sizes(), &target.sizes()))?;
            Some(convert(c, source, target.dtype())?.expand(&target.sizes()))
        })
        .flat(0)
        // Unlike other operators, it converts before the engine sums over what broadcast.
        .grad(1, |d, g| Some(if d.tensor(1)?.device() == g.device() { g.to(d.tensor(1)?.dtype()) } else { g }));
    t.op(builtin::graft).aliasing(Aliasing::View).kind(Kind::Identity).constant(&[0]).passes(1);
    t.op(builtin::custom).aliasing(Aliasing::View).kind(Kind::Identity);
}
