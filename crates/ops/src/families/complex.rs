//! The rules for calls on complex numbers, added to the entries of the other families. Derivatives are PyTorch's.
//!
//! A CPU kernel of eager's has a vector loop and a scalar one, which differ in the last bit of a product and in the sign
//! of a negated zero. These rules follow the loop that eager takes.

use firesteel_ir::prim::Part;

use super::prelude::*;
use super::reductions::{Axes, USUAL, WHOLE, total};
use super::vectors::vector_norm;
use super::views::selected;
use crate::complex::Complex;

pub(super) fn define(t: &mut Table) {
    moves(t);
    conversions(t);
    fills(t);
    arithmetic(t);
    functions(t);
    choices(t);
    sums(t);
}

/// Besides the views. Scatters are left out: on a GPU the two parts of an element could come from different writers.
fn moves(t: &mut Table) {
    let copies = [aten::clone, aten::copy, aten::_to_copy, aten::cat, aten::stack, aten::repeat, aten::constant_pad_nd];
    let rearrangements = [aten::flip, aten::roll, aten::rot90, aten::tril, aten::triu, aten::diag_embed];
    let gathers = [aten::index::Tensor, aten::_unsafe_index::Tensor, aten::index_select, aten::gather];
    let writes = [aten::slice_scatter, aten::select_scatter, aten::diagonal_scatter, aten::as_strided_scatter];
    let backwards = [aten::slice_backward, aten::select_backward, aten::diagonal_backward];
    let blanks = [aten::empty::memory_format, aten::empty_like, aten::new_empty, aten::empty_strided];
    let zeros = [aten::zeros, aten::zeros_like, aten::new_zeros, aten::zero, aten::new_empty_strided];
    let ones = [aten::ones, aten::ones_like, aten::new_ones, aten::eye, aten::eye::m];
    let fills = [aten::fill::Tensor, aten::masked_fill::Scalar];
    for op in [&copies[..], &rearrangements, &gathers, &writes, &backwards, &blanks, &zeros, &ones, &fills].concat() {
        t.entry(op).moves_complex();
    }
}

/// A tensor argument that is complex.
fn parts<'a>(c: &Site<'a>, at: usize) -> Option<Complex<'a>> {
    c.tensor(at).filter(|x| x.dtype().is_complex()).map(Expr::parts)
}

/// A tensor or a number, with parts of `dtype`.
fn converted<'a>(c: &Site<'a>, at: usize, dtype: DType) -> Option<Complex<'a>> {
    let number = |scalar: Scalar| c.build(|builder| builder.scalar(&scalar, dtype, c.device));
    match c.arg(at) {
        Arg::Complex([re, im]) => Some(Complex { re: number(re.to_f64().into()), im: number(im.to_f64().into()) }),
        Arg::Tensor(x) if x.dtype().is_complex() => Some(x.parts().map(|part| part.cast(dtype))),
        _ => Some(c.converted(at, dtype)?.parts()),
    }
}

/// As [`converted`], for a number that eager refuses unless it fits.
fn fitted<'a>(c: &Site<'a>, at: usize, dtype: DType) -> Option<Complex<'a>> {
    let Arg::Complex(number) = c.arg(at) else { return Some(c.fitted(&c.scalar_or(at, 1)?, dtype)?.parts()) };
    let [re, im] = number.map(|part| c.fitted(&part.to_f64().into(), dtype));
    Some(Complex { re: re?, im: im? })
}

/// Two arguments, converted to their common dtype.
fn promoted<'a>(c: &Site<'a>, args: [usize; 2]) -> Option<[Complex<'a>; 2]> {
    c.broadcast(&args)?;
    let dtype = c.promoted(Floats, &args).filter(|dtype| dtype.complex().is_some())?;
    Some([converted(c, args[0], dtype)?, converted(c, args[1], dtype)?])
}

/// Whether each operand is consecutive or constant along the result's innermost dimension, on the CPU.
fn takes_vector_loop(c: &Site) -> bool {
    let Some(result) = c.recorded(0).filter(|_| c.on_cpu()) else { return false };
    let Some(inner) = result.order().into_iter().rfind(|&dim| result.sizes[dim] != 1) else { return true };
    Arg::tensors(&c.0).into_iter().all(|x| {
        // One of another dtype is converted first.
        let ty = if x.dtype() == result.dtype { x.ty() } else { x.ty().densified() };
        let own = (inner + ty.rank()).checked_sub(result.rank()).filter(|&dim| ty.sizes[dim] != 1);
        own.is_none_or(|dim| ty.strides[dim] == 0 || ty.strides[dim] == 1)
    })
}

fn multiply<'a>(c: &Site<'a>, a: Complex<'a>, b: Complex<'a>) -> Complex<'a> {
    if takes_vector_loop(c) { a * b } else { a.contracted_mul(b) }
}

fn conversions(t: &mut Table) {
    /// Two real tensors that can be the parts of a complex one.
    fn pair<'a>(c: &Site<'a>) -> Option<[Expr<'a>; 2]> {
        let first = c.tensor(0).filter(|x| x.dtype().complex().is_some() && c.hosted.is_empty())?;
        c.broadcast(&[0, 1])?;
        Some([first, c.tensor_of(1, first.dtype())?])
    }
    t.op(aten::complex).capturable().lower(|c| pair(c).map(|[re, im]| Complex { re, im }.join()));
    t.op(aten::polar)
        .capturable()
        .lower(|c| pair(c).map(|[modulus, angle]| Complex::unit(angle).map(|part| modulus * part).join()));
    t.entry(aten::view_as_complex).lower(|c| {
        let x = c.tensor(0).filter(|x| x.dtype().complex().is_some())?;
        let last = x.rank().checked_sub(1).filter(|&last| x.size(last).may_equal(&2.into()))?;
        let [re, im] = Part::BOTH.map(|part| selected(x, last, &(part as i64).into()));
        Some(Complex { re, im }.join())
    });
    t.entry(aten::view_as_real).lower_complex(|c| {
        let (Complex { re, im }, last) = (parts(c, 0)?, c.tensor(0)?.rank());
        Some(Expr::concat(last, &[re.unsqueeze(last), im.unsqueeze(last)]))
    });
    t.entry(aten::_conj).lower_complex(|c| Some(parts(c, 0)?.conj().join()));
    t.op(aten::_conj_physical).lower_complex(|c| Some(parts(c, 0)?.conj().join()));
}

fn fills(t: &mut Table) {
    let with_positions =
        [(aten::scalar_tensor, 0), (aten::full, 1), (aten::full_like, 1), (aten::fill::Scalar, 1), (aten::new_full, 2)];
    for (op, at) in with_positions {
        t.entry(op).lower_complex(move |c| {
            // Pinned memory is the library's to give.
            let ty = c.recorded(0).filter(|ty| !ty.opaque && c.flag(at + 4) == Some(false))?;
            let there = Site { args: Args(c.rest(0)), device: ty.device, hosted: Vec::new(), ..*c };
            Some(fitted(&there, at, ty.dtype.part()?)?.join().expand(&ty.sizes))
        });
    }
}

fn arithmetic(t: &mut Table) {
    // Eager multiplies by `alpha` even if it is 1, so an infinity in one part makes the other NaN.
    for (op, args, sign) in
        [(aten::add::Tensor, [0, 1], 1), (aten::sub::Tensor, [0, 1], -1), (aten::rsub::Tensor, [1, 0], -1)]
    {
        t.entry(op).lower_complex(move |c| {
            let is_bool = |at: usize| c.promoted(Any, &[at]) == Some(DType::Bool);
            require(!is_bool(2) && (sign > 0 || !args.into_iter().any(is_bool)))?;
            let [a, b] = promoted(c, args)?;
            let alpha = fitted(c, 2, a.re.dtype())?;
            let alpha = match c.arg(2) {
                Arg::Complex(_) => alpha.map(|part| part * sign),
                _ => (alpha.re * sign).parts(),
            };
            Some((a + multiply(c, alpha, b)).join())
        });
    }
    t.entry(aten::neg).lower_complex(|c| {
        let z = parts(c, 0)?;
        Some(if takes_vector_loop(c) { z.map(|part| 0.0 - part) } else { -z }.join())
    });
    t.entry(aten::mul::Tensor).lower_complex(|c| promoted(c, [0, 1]).map(|[a, b]| multiply(c, a, b).join()));
    t.entry(aten::div::Tensor).lower_complex(|c| {
        let [a, b] = promoted(c, [0, 1]).filter(|_| !c.given(2))?;
        let by_reciprocal = !c.on_cpu() && c.is_host_number(1);
        Some(if by_reciprocal { multiply(c, a, b.reciprocal()) } else { a / b }.join())
    });
    // A GPU's kernel has special cases of its own for infinities.
    t.entry(aten::reciprocal).lower_complex(|c| Some(parts(c, 0).filter(|_| c.on_cpu())?.reciprocal().join()));
    t.entry(aten::pow::Tensor_Scalar).lower_complex(|c| {
        let z = parts(c, 0)?;
        let power = match (c.number(1)?, c.on_cpu()) {
            (1.0, _) => z,
            (2.0, _) => multiply(c, z, z),
            (3.0, true) => multiply(c, multiply(c, z, z), z),
            (-1.0, true) => z.reciprocal(),
            (-2.0, true) => multiply(c, z, z).reciprocal(),
            _ => return None,
        };
        Some(power.join())
    });
}

fn functions(t: &mut Table) {
    t.entry(aten::abs).lower_complex(|c| Some(parts(c, 0)?.abs()));
    t.entry(aten::angle).lower_complex(|c| Some(parts(c, 0)?.angle()));
    t.entry(aten::sgn).lower_complex(|c| {
        let z = parts(c, 0)?;
        let modulus = z.abs();
        let direction = if takes_vector_loop(c) { z.map(|part| part / modulus) } else { z / modulus.parts() };
        Some(direction.map(|part| modulus.eq(0).select(0, part)).join())
    });
    t.entry(aten::exp).lower_complex(|c| Some(parts(c, 0)?.exp().join()));
    // Near the unit circle the logarithm needs the modulus to more bits than the parts have.
    t.entry(aten::log).lower_complex(|c| {
        let z = parts(c, 0).filter(|z| z.re.dtype() == DType::F32)?;
        let re = z.map(|part| part.cast(DType::F64)).abs().log().cast(DType::F32);
        (c.on_cpu() || c.known.has_fast_float64).then(|| Complex { re, im: z.angle() }.join())
    });
}

fn choices(t: &mut Table) {
    t.entry(aten::eq::Tensor).lower_complex(|c| promoted(c, [0, 1]).map(|[a, b]| a.re.eq(b.re) & a.im.eq(b.im)));
    t.entry(aten::ne::Tensor).lower_complex(|c| promoted(c, [0, 1]).map(|[a, b]| a.re.ne(b.re) | a.im.ne(b.im)));
    t.entry(aten::isnan).lower_complex(|c| parts(c, 0).map(|z| z.re.is_nan() | z.im.is_nan()));
    t.entry(aten::r#where::self_).lower_complex(|c| {
        c.broadcast(&[0, 1, 2])?;
        let [yes, no] = promoted(c, [1, 2])?;
        Some(no.unless(c.tensor_of(0, DType::Bool)?, yes).join())
    });
}

fn sums(t: &mut Table) {
    /// The operand in the dtype that the argument at `at` asks for.
    fn terms<'a>(c: &Site<'a>, at: usize) -> Option<Complex<'a>> {
        let x = c.tensor(0)?;
        let dtype = c.dtype(at).unwrap_or(x.dtype());
        dtype.is_complex().then(|| x.cast(dtype).parts())
    }
    for (sum, mean, places, dtype_at) in
        [(aten::sum, aten::mean, WHOLE, 1), (aten::sum::dim_IntList, aten::mean::dim, USUAL, 3)]
    {
        t.entry(sum).lower_complex(move |c| {
            let axes = Axes::of(c, places)?;
            let sum = terms(c, dtype_at)?.map(|part| total(part, &axes.dims)).join();
            Some(axes.finish(sum, sum.dtype()))
        });
        t.entry(mean).lower_complex(move |c| {
            let (axes, z) = (Axes::of(c, places)?, terms(c, dtype_at)?);
            let count = z.re.number(z.re.count(&axes.dims));
            let mean = (z.map(|part| total(part, &axes.dims)) / count.parts()).join();
            Some(axes.finish(mean, mean.dtype()))
        });
    }
    for (op, conjugates) in [(aten::dot, false), (aten::vdot, true)] {
        t.entry(op).lower_complex(move |c| {
            let a = c.tensor(0).filter(|a| a.rank() == 1)?;
            let b = c.tensor_of(1, a.dtype()).filter(|b| may_match(&a.sizes(), &b.sizes()))?;
            let left = if conjugates { a.parts().conj() } else { a.parts() };
            Some((left * b.parts()).map(|part| total(part, &[0]).squeeze(&[0])).join())
        });
    }
    t.entry(aten::linalg_vector_norm).lower_complex(|c| vector_norm(c, parts(c, 0).filter(|_| !c.given(4))?.abs()));
}
