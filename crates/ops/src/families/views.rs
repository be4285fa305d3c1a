//! Views, each with the operators that undo it: its `_scatter`, which writes through it, and its `_backward`.

use firesteel_ir::contiguous_strides;

use super::prelude::*;
use super::windows::{Slide, overlap_add};

pub(super) fn define(t: &mut Table) {
    reshapes(t);
    permutations(t);
    slices(t);
    splits(t);
    diagonals(t);
    strided(t);
    reinterpretations(t);
}

fn reshapes(t: &mut Table) {
    fn reshaping(
        t: &mut Table,
        names: impl AsRef<[OpId]>,
        copying: OpId,
        sizes: fn(&Site, Vec<Size>) -> Option<Vec<Size>>,
    ) -> &mut Operator {
        t.view(names, copying)
            .lower(move |c| Some(c.tensor(0)?.reshape(&sizes(c, c.tensor(0)?.sizes())?)))
            .grad(0, |d, g| Some(g.reshape(d.tensor(0)?.sizes())))
    }
    fn identity(t: &mut Table, view: OpId, copying: OpId) -> &mut Operator {
        t.op([view, copying]).kind(Kind::Identity).aliasing(Aliasing::View).except(copying, Aliasing::Fresh).passes(0)
    }
    identity(t, aten::alias, aten::alias_copy);
    identity(t, aten::detach, aten::detach_copy).aliasing(Aliasing::Detached).stops_gradient();
    identity(t, aten::lift_fresh, aten::lift_fresh_copy);
    reshaping(t, [aten::view, aten::_unsafe_view, aten::reshape], aten::view_copy, reshaped_sizes)
        .except(aten::_unsafe_view, Aliasing::Unsafe);
    reshaping(t, aten::_reshape_alias, aten::_reshape_alias_copy, reshaped_sizes);
    reshaping(t, aten::unsqueeze, aten::unsqueeze_copy, |c, mut sizes| {
        sizes.insert(c.dim(1, sizes.len() + 1)?, Size::ONE);
        Some(sizes)
    });
    for (name, copying) in [
        (aten::squeeze, aten::squeeze_copy),
        (aten::squeeze::dim, aten::squeeze_copy::dim),
        (aten::squeeze::dims, aten::squeeze_copy::dims),
    ] {
        reshaping(t, name, copying, |c, sizes| {
            if let Some(recorded) = c.recorded(0) {
                return Some(recorded.sizes.clone());
            }
            let mut dims = if c.given(1) { c.dims(1, sizes.len())? } else { (0..sizes.len()).collect() };
            dims.retain(|&dim| sizes[dim] == 1);
            Some(without(&sizes, &dims))
        });
    }
    t.view(aten::expand, aten::expand_copy)
        .lower(|c| {
            let (x, mut sizes) = (c.tensor(0)?, c.sizes(1)?);
            for (size, own) in sizes.iter_mut().rev().zip(x.sizes().into_iter().rev()).filter(|(size, _)| **size == -1)
            {
                *size = own;
            }
            may_broadcast(&x.sizes(), &sizes).then(|| x.expand(&sizes))
        })
        .passes(0);
}

fn reshaped_sizes(c: &Site, from: Vec<Size>) -> Option<Vec<Size>> {
    let (mut sizes, count) =
        (c.recorded(0).map_or_else(|| c.sizes(1), |ty| Some(ty.sizes.clone()))?, Size::product(&from));
    if let Some(open) = sizes.iter().position(|size| *size == -1) {
        let others = Size::product(&without(&sizes, &[open]));
        sizes[open] = count.exact_div(&others).unwrap_or_else(|| count.floor_div(&others));
    }
    Size::product(&sizes).may_equal(&count).then_some(sizes)
}

fn permutations(t: &mut Table) {
    fn swapped(x: Expr, a: usize, b: usize) -> Expr {
        let swap = |dim| {
            if dim == a {
                b
            } else if dim == b {
                a
            } else {
                dim
            }
        };
        x.permute(&(0..x.rank()).map(swap).collect::<Vec<_>>())
    }
    t.view(aten::t, aten::t_copy)
        .lower(|c| c.tensor(0).filter(|x| x.rank() <= 2).map(|x| swapped(x, 0, x.rank().saturating_sub(1))))
        .grad(0, |_, g| Some(g.t()));
    t.view(aten::transpose::int, aten::transpose_copy::int)
        .lower(|c| c.tensor(0).and_then(|x| Some(swapped(x, c.dim(1, x.rank())?, c.dim(2, x.rank())?))))
        .grad(0, |d, g| Some(g.call(aten::transpose::int, d.rest(1))));
    t.view(aten::permute, aten::permute_copy)
        .lower(|c| {
            c.tensor(0).and_then(|x| Some(x.permute(&c.dims(1, x.rank()).filter(|dims| dims.len() == x.rank())?)))
        })
        .grad(0, |d, g| {
            let dims = d.dims(1, g.rank())?;
            let mut inverse = g.all_dims();
            inverse.sort_by_key(|&dim| dims[dim]);
            Some(g.call(aten::permute, args![inverse]))
        });
}

/// `index`, counted from the end of `size` if it is negative.
fn from_front(index: &Size, size: &Size) -> Size {
    let minus_one_if_negative = index.minimum(&Size::ZERO).maximum(&(-1).into());
    index - minus_one_if_negative * size
}

/// The elements that a slice or a selection takes along one dimension.
struct Range {
    dim: usize,
    start: Size,
    length: Size,
    step: Size,
}

impl Range {
    /// Reads `dim`, `start`, `end` and `step` from argument `first` on, clamped as in Python.
    fn of_slice(c: &Site, first: usize, sizes: &[Size]) -> Option<Self> {
        let dim = c.dim(first, sizes.len())?;
        let size = sizes.get(dim)?;
        let place = |bound: Size| match bound.as_const() {
            // These stand for "no bound", and would overflow in arithmetic.
            Some(bound) if bound.unsigned_abs() >> 62 != 0 => size * i64::from(bound > 0),
            _ => from_front(&bound, size),
        };
        // The length needs each bound clamped on one side only. With both it would name `size` twice, and its formula
        // would double with every slice of a slice.
        let start = place(c.size_or(first + 1, 0)?).maximum(&Size::ZERO);
        let end = place(c.size_or(first + 2, i64::MAX)?).minimum(size);
        let step =
            c.size_or(first + 3, 1).filter(|step| step.as_const().is_none_or(|step| (1..1 << 62).contains(&step)))?;
        let length = (end - &start).maximum(&Size::ZERO).ceil_div(&step);
        Some(Self { dim, start: start.minimum(size), length, step })
    }

    /// Reads `dim` and `index` from argument `first` on.
    fn of_selection(c: &Site, first: usize, sizes: &[Size]) -> Option<Self> {
        let dim = c.dim(first, sizes.len())?;
        let (size, index) = (sizes.get(dim)?, c.size(first + 1)?);
        let start = from_front(&index, size);
        require(!(start.surely_lt(&Size::ZERO) || size.surely_le(&start)))?;
        Some(Self { dim, start, length: Size::ONE, step: Size::ONE })
    }

    fn read<'a>(&self, x: Expr<'a>) -> Expr<'a> {
        x.slice(self.dim, &self.start, &self.length, &self.step)
    }

    fn write<'a>(&self, base: Expr<'a>, source: Expr<'a>) -> Option<Expr<'a>> {
        let &Self { dim, ref start, ref step, .. } = self;
        require(may_match(&source.sizes(), &replaced(&base.sizes(), dim, &self.length)))?;
        let (source, end) = (source.cast(base.dtype()), start + source.size(dim));
        if *step == 1 && (base.is_uniform() || source.size(dim) == base.size(dim)) {
            // A concatenation fuses with its neighbours, where an update is a kernel of its own.
            let (before, after) =
                (base.narrow(dim, &Size::ZERO, start), base.narrow(dim, &end, &(base.size(dim) - &end)));
            return Some(if source.size(dim) == base.size(dim) {
                source
            } else {
                Expr::concat(dim, &[before, source, after])
            });
        }
        Some(base.update_view(source, false, |index| replaced(index, dim, &index[dim] * step + start)))
    }
}

/// Adds the operator that replaces what `view` shows of its first argument by its second.
fn scatter(t: &mut Table, name: OpId, view: OpId) -> &mut Operator {
    t.op(name)
        .workload(Workload::Streaming)
        .any_dtype()
        .grad(0, move |d, g| Some(g.call(name, [args![d.tensor(1)?.zeros()], d.rest(2)].concat())))
        .grad(1, move |d, g| Some(g.call(view, d.rest(2))))
}

/// Adds the gradient of `view`, which takes the sizes of the viewed tensor and then the view's own arguments.
fn backward(t: &mut Table, name: OpId, view: OpId) -> &mut Operator {
    t.op(name).any_dtype().contiguous().grad(0, move |d, g| Some(g.call(view, d.rest(2))))
}

/// The zeros that a `_backward` operator writes its gradient into.
fn blank<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    Some(c.tensor(0)?.filled(&c.sizes(1)?, 0))
}

fn slices(t: &mut Table) {
    t.view(aten::slice::Tensor, aten::slice_copy::Tensor)
        .lower(|c| {
            let mut range = Range::of_slice(c, 1, &c.tensor(0)?.sizes())?;
            if let Some(length) = c.recorded(0).and_then(|ty| ty.sizes.get(range.dim)) {
                range.length = length.may_equal(&range.length).then(|| length.clone())?;
            }
            Some(range.read(c.tensor(0)?))
        })
        .grad(0, |d, g| {
            let sizes = d.tensor(0)?.sizes();
            let (start, end, step) = (d.size_or(2, 0)?, d.size_or(3, i64::MAX)?, d.size_or(4, 1)?);
            let whole = g.sizes() == sizes;
            Some(if whole { g } else { g.call(aten::slice_backward, args![sizes, d.int_or(1, 0)?, start, end, step]) })
        });
    scatter(t, aten::slice_scatter, aten::slice::Tensor)
        .linear(Linearity::Additive)
        .lower(|c| Range::of_slice(c, 2, &c.tensor(0)?.sizes())?.write(c.tensor(0)?, c.tensor(1)?));
    backward(t, aten::slice_backward, aten::slice::Tensor)
        .lower(|c| Range::of_slice(c, 2, &c.sizes(1)?)?.write(blank(c)?, c.tensor(0)?));

    fn write_selection<'a>(c: &Site<'a>, base: Expr<'a>, source: Expr<'a>) -> Option<Expr<'a>> {
        let range = Range::of_selection(c, 2, &base.sizes())?;
        require(source.rank() + 1 == base.rank())?;
        range.write(base, source.unsqueeze(range.dim))
    }
    t.view(aten::select::int, aten::select_copy::int)
        .lower(|c| {
            let range = Range::of_selection(c, 1, &c.tensor(0)?.sizes())?;
            Some(selected(c.tensor(0)?, range.dim, &range.start))
        })
        .grad(0, |d, g| Some(g.call(aten::select_backward, args![d.tensor(0)?.sizes(), d.arg(1), d.arg(2)])));
    scatter(t, aten::select_scatter, aten::select::int)
        .linear(Linearity::Additive)
        .lower(|c| write_selection(c, c.tensor(0)?, c.tensor(1)?));
    backward(t, aten::select_backward, aten::select::int).lower(|c| write_selection(c, blank(c)?, c.tensor(0)?));
}

pub(super) fn selected<'a>(x: Expr<'a>, dim: usize, at: &Size) -> Expr<'a> {
    x.view(&without(&x.sizes(), &[dim]), |index| [&index[..dim], std::slice::from_ref(at), &index[dim..]].concat())
}

fn splits(t: &mut Table) {
    fn splitting(
        t: &mut Table,
        [name, unsafe_form, copying]: [OpId; 3],
        lengths: fn(&Site, &Size) -> Option<Vec<Size>>,
    ) {
        t.view([name, unsafe_form], copying)
            .except(unsafe_form, Aliasing::Unsafe)
            .lower_all(move |c| {
                let x = c.tensor(0).filter(|x| x.rank() > 0)?;
                let dim = c.dim(2, x.rank())?;
                let recorded = |results: &[firesteel_ir::Outcome<TensorType>]| {
                    results.iter().map(|result| result.tensor()?.sizes.get(dim).cloned()).collect()
                };
                let mut start = Size::ZERO;
                let piece = |length: Size| {
                    let piece = x.narrow(dim, &start, &length);
                    start = &start + length;
                    Some(piece)
                };
                let pieces = c
                    .known
                    .results
                    .map_or_else(|| lengths(c, &x.size(dim)), recorded)?
                    .into_iter()
                    .map(piece)
                    .collect();
                start.may_equal(&x.size(dim)).then_some(pieces)
            })
            .grads_from_all(&[0], |d| {
                Some(vec![Some(d.tensor(0)?.emit(aten::cat, args![d.tangents_or_zeros()?, d.int_or(2, 0)?]))])
            });
    }
    splitting(t, [aten::split_with_sizes, aten::unsafe_split_with_sizes, aten::split_with_sizes_copy], |c, _| {
        c.sizes(1)
    });
    splitting(t, [aten::split::Tensor, aten::unsafe_split::Tensor, aten::split_copy::Tensor], |c, size| {
        let length = c.size(1)?;
        let count = size.ceil_div(&length).as_const()?.max(1);
        Some((0..count).map(|piece| (size - &length * piece).minimum(&length)).collect())
    });
    t.view(aten::unbind::int, aten::unbind_copy::int)
        .lower_all(|c| {
            let x = c.tensor(0).filter(|x| x.rank() > 0)?;
            let dim = c.dim(1, x.rank())?;
            let count = c.known.results.map(|results| results.len() as i64).or(x.size(dim).as_const())?;
            Some((0..count).map(|at| Some(selected(x, dim, &at.into()))).collect())
        })
        .grads_from_all(&[0], |d| {
            Some(vec![Some(d.tensor(0)?.emit(aten::stack, args![d.tangents_or_zeros()?, d.int_or(1, 0)?]))])
        });
}

/// A diagonal of a tensor, which becomes the last dimension.
struct Diagonal {
    dims: [usize; 2],
    starts: [Size; 2],
    sizes: Vec<Size>,
}

impl Diagonal {
    /// Reads `offset`, `dim1` and `dim2` from argument `first` on.
    fn of(c: &Site, first: usize, sizes: &[Size]) -> Option<Self> {
        let dims = [c.dim(first + 1, sizes.len())?, wrap_dim(c.int_or(first + 2, 1)?, sizes.len())?];
        require(dims[0] != dims[1])?;
        let offset = c.size_or(first, 0)?;
        // The least integer cannot be negated, and the next one is as far outside.
        let offset = if offset == i64::MIN { offset + 1 } else { offset };
        let starts = [(-&offset).maximum(&Size::ZERO), offset.maximum(&Size::ZERO)];
        let length = (&sizes[dims[0]] - &starts[0]).minimum(&(&sizes[dims[1]] - &starts[1])).maximum(&Size::ZERO);
        Some(Self { dims, starts, sizes: [without(sizes, &dims), vec![length]].concat() })
    }

    fn locate(&self, index: &[Size]) -> Vec<Size> {
        let (along, mut others) = (&index[index.len() - 1], index.iter());
        let place = |dim: usize| match self.dims.iter().position(|&own| own == dim) {
            Some(side) => along + &self.starts[side],
            None => others.next().cloned().unwrap_or_default(),
        };
        (0..=index.len()).map(place).collect()
    }

    fn write<'a>(c: &Site<'a>, first: usize, base: Expr<'a>, source: Expr<'a>) -> Option<Expr<'a>> {
        let diagonal =
            Self::of(c, first, &base.sizes()).filter(|diagonal| may_match(&diagonal.sizes, &source.sizes()))?;
        Some(base.update_view(source.cast(base.dtype()), false, |index| diagonal.locate(index)))
    }
}

fn diagonals(t: &mut Table) {
    t.view(aten::diagonal, aten::diagonal_copy)
        .lower(|c| {
            let diagonal = Diagonal::of(c, 1, &c.tensor(0)?.sizes())?;
            Some(c.tensor(0)?.view(&diagonal.sizes, |index| diagonal.locate(index)))
        })
        .grad(0, |d, g| {
            let (offset, first, second) = (d.size_or(1, 0)?, d.int_or(2, 0)?, d.int_or(3, 1)?);
            Some(g.call(aten::diagonal_backward, args![d.tensor(0)?.sizes(), offset, first, second]))
        });
    scatter(t, aten::diagonal_scatter, aten::diagonal)
        .linear(Linearity::Additive)
        .lower(|c| Diagonal::write(c, 2, c.tensor(0)?, c.tensor(1)?));
    backward(t, aten::diagonal_backward, aten::diagonal).lower(|c| Diagonal::write(c, 2, blank(c)?, c.tensor(0)?));
    t.op(aten::diag_embed)
        .linear(Linearity::InFirst)
        .contiguous()
        .lower(|c| {
            let (x, mut sizes) = (c.tensor(0)?, c.tensor(0)?.sizes());
            let side = sizes.pop()? + c.int(1)?.checked_abs()?;
            let (a, b) = (wrap_dim(c.int(2)?, x.rank() + 1)?, wrap_dim(c.int(3)?, x.rank() + 1)?);
            require(a != b)?;
            sizes.insert(a.min(b), side.clone());
            sizes.insert(a.max(b), side);
            Diagonal::write(c, 1, x.filled(&sizes, 0), x)
        })
        .grad(0, |d, g| Some(g.call(aten::diagonal, d.rest(1))));
}

/// The elements that `as_strided` takes from a storage, as a type, and the offset of the first.
fn layout<T: Copy + Typed>(args: &Args<T>, first: usize) -> Option<(TensorType, Size)> {
    let ty = TensorType { sizes: args.sizes(first)?, strides: args.sizes(first + 1)?, ..args.tensor(0)?.ty() };
    require(args.tensor(0)?.rank() == 1 && ty.sizes.len() == ty.strides.len())?;
    Some((ty, args.size_or(first + 2, 0)?))
}

fn strided(t: &mut Table) {
    t.view(aten::as_strided, aten::as_strided_copy)
        .lower(|c| {
            let (ty, offset) = layout(c, 1)?;
            Some(c.tensor(0)?.view(&ty.sizes, |index| vec![Size::dot(index, &ty.strides) + offset]))
        })
        .grad(0, |d, g| {
            let (storage, (ty, _)) = (d.tensor(0)?, layout(d, 1)?);
            if ty.is_disjoint() {
                return Some(storage.zeros().call(aten::as_strided_scatter, [args![g], d.rest(1)].concat()));
            }
            let places = g
                .emit(aten::arange, args![storage.numel(), DType::I64, Arg::None, g.device()])
                .call(aten::as_strided, d.rest(1));
            Some(storage.zeros().call(aten::index_put, args![vec![places], g, true]))
        });
    // Eager passes the first argument the gradient of the overwritten part, and not that of the rest.
    scatter(t, aten::as_strided_scatter, aten::as_strided).differs_from_eager().lower(|c| {
        let (storage, (ty, offset)) = (c.tensor(0)?, layout(c, 2)?);
        let source = c.tensor(1).filter(|source| may_match(&source.sizes(), &ty.sizes))?.cast(storage.dtype());
        if offset == 0 && ty.is_dense() && ty.numel() == storage.numel() {
            return Some(source.permute(&ty.order()).reshape(&storage.sizes()));
        }
        Some(storage.update_view(source, false, |index| vec![Size::dot(index, &ty.strides) + offset]))
    });

    /// Where an element of a window is. The last index runs along the window.
    fn in_window(index: &[Size], dim: usize, step: &Size) -> Vec<Size> {
        let (along, index) = index.split_last().expect("windows add a dimension");
        if index.is_empty() { Vec::new() } else { replaced(index, dim, &index[dim] * step + along) }
    }
    t.view(aten::unfold, aten::unfold_copy)
        .lower(|c| {
            let x = c.tensor(0)?;
            let (dim, width, step, mut sizes) = (c.dim(1, x.rank())?, c.size(2)?, c.size(3)?, x.sizes());
            if let Some(size) = sizes.get_mut(dim) {
                *size = (&*size - &width).floor_div(&step) + 1;
            }
            sizes.push(width);
            Some(x.view(&sizes, |index| in_window(index, dim, &step)))
        })
        .grad(0, |d, g| Some(g.call(aten::unfold_backward, [args![d.tensor(0)?.sizes()], d.rest(1)].concat())));
    backward(t, aten::unfold_backward, aten::unfold).lower(|c| {
        let (g, base) = (c.tensor(0)?, blank(c)?);
        let (dim, step) = (c.dim(2, base.rank())?, c.size(4)?);
        require(g.rank() == base.rank() + 1)?;
        // Eager broadcasts the windows along the other dimensions, which `istft` relies on.
        let mut sizes = [base.sizes(), vec![g.size(base.rank())]].concat();
        sizes[dim] = g.size(dim);
        let g = may_broadcast(&g.sizes(), &sizes).then(|| g.expand(&sizes))?;
        if let (Some(taps), Some(stride)) = (g.size(base.rank()).as_const(), step.as_const())
            && (1..taps).contains(&stride)
            && (!c.on_cpu() && g.dtype().is_float() && base.rank() > 0 && g.numel() != 0)
        {
            let slide = Slide { taps, stride, padding: 0, dilation: 1 };
            let sum = overlap_add(g.widen(), [dim, base.rank()], &base.size(dim), slide);
            return Some(sum.reshape(&base.sizes()).cast(g.dtype()));
        }
        Some(base.update_view(g, true, |index| in_window(index, dim, &step)))
    });
}

fn reinterpretations(t: &mut Table) {
    t.view(aten::view::dtype, aten::view_copy::dtype)
        .aliasing(Aliasing::Detached)
        .typed(|a| {
            let (x, dtype) = (a.tensor(0)?, a.dtype(1)?);
            if x.dtype.bytes() == dtype.bytes() {
                return Some(x.with_dtype(dtype));
            }
            let last = (x.sizes.last()? * x.dtype.bytes() as i64).floor_div(&(dtype.bytes() as i64).into());
            Some(TensorType::contiguous(dtype, x.device, replaced(&x.sizes, x.rank() - 1, last)))
        })
        .lower(|c| {
            let (x, dtype) = (c.tensor(0)?, c.dtype(1)?);
            require(x.dtype().bytes() == dtype.bytes() && !x.dtype().is_complex() && !dtype.is_complex())?;
            if [x.dtype(), dtype].contains(&DType::Bool) {
                return (!x.dtype().is_foreign() && !dtype.is_foreign()).then(|| x.cast(dtype));
            }
            Some(x.bitcast(dtype))
        })
        .constant(&[0]);
    t.view(aten::_neg_view, aten::_neg_view_copy)
        .lower(|c| c.map(Numbers, [0], |[x]| Some(-x)))
        .lower_complex(|c| Some((-c.tensor(0)?.parts()).join()))
        .grad(0, |_, g| Some(g.apply_as(aten::neg, g.ty().densified())));
    t.view(aten::_conj, aten::_conj_copy)
        .linear(Linearity::InFirst)
        .grad(0, |_, g| Some(g.apply_as(aten::_conj_physical, g.ty().densified())));
    for (name, copying, inverse) in [
        (aten::view_as_real, aten::view_as_real_copy, aten::view_as_complex),
        (aten::view_as_complex, aten::view_as_complex_copy, aten::view_as_real),
    ] {
        t.view(name, copying).differs_from_eager().grad(0, move |d, g| {
            let ty = TensorType { strides: contiguous_strides(&d.tensor(0)?.sizes()), ..d.tensor(0)?.ty() };
            Some(g.call(aten::clone, vec![Arg::Named("contiguous_format".into())]).apply_as(inverse, ty))
        });
    }
    t.view(aten::_indices, aten::_indices_copy);
    t.view(aten::_values, aten::_values_copy);
    t.view(aten::indices, aten::indices_copy);
    t.view(aten::values, aten::values_copy);
    t.view(aten::crow_indices, aten::crow_indices_copy);
    t.view(aten::col_indices, aten::col_indices_copy);
    t.view(aten::ccol_indices, aten::ccol_indices_copy);
    t.view(aten::row_indices, aten::row_indices_copy);
}
