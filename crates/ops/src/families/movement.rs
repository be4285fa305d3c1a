//! Operators that copy elements to new places: joining, padding, flipping, repeating and masking triangles.

use super::images::{image, is_channels_last};
use super::prelude::*;
use crate::site::promote;

pub(super) fn define(t: &mut Table) {
    joins(t);
    rearrangements(t);
    constant_padding(t);
    border_padding(t);
}

/// `cat` passes over a tensor of sizes `[0]`, whatever the rank of the others.
fn is_skipped(piece: impl Typed) -> bool {
    piece.rank() == 1 && piece.size(0) == 0
}

fn join<'a>(dim: usize, dtype: DType, pieces: impl Iterator<Item = Expr<'a>>) -> Option<Expr<'a>> {
    let pieces: Vec<Expr> = pieces.map(|piece| piece.cast(dtype)).collect();
    let first = pieces.first()?;
    let fits = |piece: &Expr| {
        piece.rank() == first.rank() && may_match(&without(&piece.sizes(), &[dim]), &without(&first.sizes(), &[dim]))
    };
    (dim < first.rank() && pieces.iter().all(fits)).then(|| Expr::concat(dim, &pieces))
}

fn joins(t: &mut Table) {
    t.op(aten::cat)
        .placement(Placement::Gather)
        .any_dtype()
        .lower(|c| {
            let pieces = c.tensors(0)?;
            let dtype = pieces.iter().map(|piece| piece.dtype()).reduce(promote)?;
            let Some(first) = pieces.iter().find(|piece| !is_skipped(**piece)) else {
                return Some(pieces[0].cast(dtype));
            };
            join(c.dim(1, first.rank())?, dtype, pieces.iter().copied().filter(|piece| !is_skipped(*piece)))
        })
        .grads(&[0], |d, g| {
            let (dim, mut start) = (d.dim(1, g.rank())?, Size::ZERO);
            let gradient = |piece: Var<'_>| {
                if is_skipped(piece) {
                    return Some(g.new_zeros(piece.sizes()));
                }
                let end = &start + piece.size(dim);
                Some(g.call(aten::slice::Tensor, args![dim, std::mem::replace(&mut start, end.clone()), end]))
            };
            Some(d.tensors(0)?.into_iter().map(gradient).collect())
        });
    t.op(aten::stack)
        .any_dtype()
        .contiguous()
        .lower(|c| {
            let pieces = c.tensors(0).filter(|_| c.hosted.is_empty())?;
            let dtype = pieces.iter().map(|piece| piece.dtype()).reduce(promote)?;
            let dim = c.dim(1, pieces[0].rank() + 1)?;
            require(pieces.iter().all(|piece| piece.rank() == pieces[0].rank()))?;
            join(dim, dtype, pieces.iter().map(|piece| piece.unsqueeze(dim)))
        })
        .grads(&[0], |d, g| {
            let dim = d.dim(1, g.rank())?;
            Some((0..d.list(0)?.len()).map(|at| Some(g.call(aten::select::int, args![dim, at]))).collect())
        });
    t.op(aten::block_diag)
        .contiguous()
        .lower(|c| {
            let blocks = c.tensors(0).filter(|_| c.hosted.is_empty())?;
            let (dtype, places) =
                (blocks.iter().map(|block| block.dtype()).reduce(promote)?, diagonal_blocks(&blocks)?);
            let width = &places.last()?[1].1;
            let band = |(block, [(top, bottom), (left, right)]): (&Expr<'_>, &Block)| {
                let block = c.build(|_| block.value).cast(dtype).reshape(&[bottom - top, right - left]);
                block.padded(1, left, &(width - right), block.number(0))
            };
            Some(Expr::concat(0, &blocks.iter().zip(&places).map(band).collect::<Vec<_>>()))
        })
        .grads(&[0], |d, g| {
            let (blocks, mut gradients) = (d.tensors(0)?, Vec::new());
            for (block, [(top, bottom), (left, right)]) in blocks.iter().zip(diagonal_blocks(&blocks)?) {
                let band = g.call(aten::slice::Tensor, args![0, top, bottom]);
                gradients.push(Some(band.call(aten::slice::Tensor, args![1, left, right]).reshape(block.sizes())));
            }
            Some(gradients)
        });
}

/// Where a block's rows start and end, and then its columns.
type Block = [(Size, Size); 2];

/// A vector counts as one row.
fn diagonal_blocks(blocks: &[impl Typed]) -> Option<Vec<Block>> {
    let (mut corner, mut places) = ([Size::ZERO, Size::ZERO], Vec::new());
    for block in blocks {
        let sizes = [vec![Size::ONE; 2usize.checked_sub(block.rank())?], block.sizes()].concat();
        let end = [0, 1].map(|dim| &corner[dim] + &sizes[dim]);
        places.push([0, 1].map(|dim| (corner[dim].clone(), end[dim].clone())));
        corner = end;
    }
    Some(places)
}

fn rearrangements(t: &mut Table) {
    t.op(aten::flip)
        .lower(|c| Some(flipped(c.tensor(0)?, &c.dims(1, c.tensor(0)?.rank())?)))
        .grad(0, |d, g| Some(g.call(aten::flip, d.rest(1))));
    t.op(aten::rot90)
        .lower(|c| {
            let x = c.tensor(0)?;
            let [a, b] = c.dims(2, x.rank())?[..] else { return None };
            let swapped = replaced(&replaced(&x.all_dims(), a, b), b, a);
            Some((0..c.int(1)?.rem_euclid(4)).fold(x, |x, _| flipped(x, &[b]).permute(&swapped)))
        })
        .grad(0, |d, g| Some(g.call(aten::rot90, args![-d.int(1)?.rem_euclid(4), d.arg(2)])));
    t.op(aten::channel_shuffle)
        .lower(|c| {
            let (x, groups) =
                (c.tensor(0).filter(|x| x.rank() > 2)?, c.size(1).filter(|groups| !groups.surely_le(&Size::ZERO))?);
            let (sizes, each) = (x.sizes(), x.size(1).floor_div(&groups));
            require((&each * &groups).may_equal(&sizes[1]))?;
            let split = [&[sizes[0].clone(), each.clone(), groups], &sizes[2..]].concat();
            let place = |index: &[Size]| [&[index[0].clone(), &index[2] * each + &index[1]], &index[3..]].concat();
            Some(x.view(&split, place).reshape(&sizes))
        })
        .grad(0, |d, g| Some(g.call(aten::channel_shuffle, args![g.size(1).floor_div(&d.size(1)?)])));
    t.op(aten::roll).suggested_format().lower(roll).grad(0, |d, g| {
        let back: Vec<Size> = d.sizes(1)?.into_iter().map(|shift| -shift).collect();
        Some(g.call(aten::roll, [args![back], d.rest(2)].concat()))
    });
    t.op(aten::repeat)
        .contiguous()
        .lower(|c| {
            let (tiled, untiled, sizes) = tiling(c.tensor(0)?.sizes(), &c.sizes(1)?)?;
            Some(c.tensor(0)?.reshape(&untiled).expand(&tiled).reshape(&sizes))
        })
        .grad(0, |d, g| {
            let (tiled, ..) = tiling(d.tensor(0)?.sizes(), &d.sizes(1)?)?;
            let copies: Vec<usize> = (0..tiled.len()).step_by(2).filter(|&dim| tiled[dim] != 1).collect();
            Some(g.reshape(tiled).sum(&copies).reshape(d.tensor(0)?.sizes()))
        });
    for (name, inverse) in [(aten::pixel_shuffle, aten::pixel_unshuffle), (aten::pixel_unshuffle, aten::pixel_shuffle)]
    {
        t.op(name)
            .lower(move |c| shuffle_pixels(c, name == aten::pixel_shuffle))
            .grad(0, move |d, g| Some(g.call(inverse, d.rest(1))));
    }
    for (name, lower) in [(aten::tril, true), (aten::triu, false)] {
        t.op(name)
            .linear(Linearity::InFirst)
            .contiguous()
            .lower(move |c| {
                let x = c.tensor(0)?;
                let plane = x.sizes().split_off(x.rank().checked_sub(2)?);
                let (offset, edge) = (x.positions(&plane, |index| &index[1] - &index[0]), c.size_or(1, 0)?);
                Some((if lower { offset.le(edge) } else { offset.ge(edge) }).select(x, 0))
            })
            .grad(0, move |d, g| Some(g.call(name, d.rest(1))));
    }
}

fn flipped<'a>(x: Expr<'a>, dims: &[usize]) -> Expr<'a> {
    let sizes = x.sizes();
    let place = |(dim, at): (usize, &Size)| if dims.contains(&dim) { &sizes[dim] - 1 - at } else { at.clone() };
    x.view(&sizes, |index| index.iter().enumerate().map(place).collect())
}

/// Of nested concatenations, the one along this dimension should be the last, which can be written piece by piece.
fn is_innermost(x: Expr, dim: usize) -> bool {
    x.inspect(|ty| ty.strides[dim] == 1)
}

fn roll<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let (x, shifts) = (c.tensor(0)?, c.sizes(1)?);
    let dims = if c.given(2) { c.ints(2)? } else { Vec::new() };
    let (mut rolled, dims) = if dims.is_empty() { (x.reshape(&[x.numel()]), vec![0]) } else { (x, dims) };
    require(shifts.len() == dims.len() && rolled.rank() > 0)?;
    // Eager refuses a shift below -2⁶², where PyTorch keeps its symbolic integers.
    require(shifts.iter().all(|shift| shift.as_const().is_none_or(|shift| shift >= -(1 << 62))))?;
    let dims: Vec<usize> = dims.into_iter().map(|dim| wrap_dim(dim, rolled.rank())).collect::<Option<_>>()?;
    let mut rolls: Vec<_> = shifts.iter().zip(dims).collect();
    rolls.sort_by_key(|&(_, dim)| is_innermost(rolled, dim));
    for (shift, dim) in rolls {
        let moved = shift.floor_mod(&rolled.size(dim));
        let kept = rolled.size(dim) - &moved;
        rolled = Expr::concat(dim, &[rolled.narrow(dim, &kept, &moved), rolled.narrow(dim, &Size::ZERO, &kept)]);
    }
    Some(rolled.reshape(&x.sizes()))
}

/// Trades channels for height and width, or the reverse if not `up`.
fn shuffle_pixels<'a>(c: &Site<'a>, up: bool) -> Option<Expr<'a>> {
    let (x, factor) = (c.tensor(0)?, Size::from(c.int(1).filter(|&factor| factor > 0)?));
    let (batch, square) = (x.rank().checked_sub(3)?, &factor * &factor);
    let [channels, height, width] = [0, 1, 2].map(|dim| x.size(batch + dim));
    let (split, order, joined) = if up {
        let (fewer, order) = (channels.floor_div(&square), [0, 3, 1, 4, 2]);
        (
            [fewer.clone(), factor.clone(), factor.clone(), height.clone(), width.clone()],
            order,
            [fewer, height * &factor, width * &factor],
        )
    } else {
        let ([rows, columns], order) = ([height, width].map(|side| side.floor_div(&factor)), [0, 2, 4, 1, 3]);
        (
            [channels.clone(), rows.clone(), factor.clone(), columns.clone(), factor],
            order,
            [channels * square, rows, columns],
        )
    };
    let batched = |sizes: &[Size]| [&x.sizes()[..batch], sizes].concat();
    require(Size::product(&batched(&split)).may_equal(&x.numel()))?;
    let dims: Vec<usize> = (0..batch).chain(order.map(|dim| batch + dim)).collect();
    Some(x.reshape(&batched(&split)).permute(&dims).reshape(&batched(&joined)))
}

/// For `repeat`: the sizes with each count before its dimension, the same with counts of 1, and the result's sizes.
fn tiling(sizes: Vec<Size>, counts: &[Size]) -> Option<(Vec<Size>, Vec<Size>, Vec<Size>)> {
    let sizes = [vec![Size::ONE; counts.len().checked_sub(sizes.len())?], sizes].concat();
    let tiled = counts.iter().zip(&sizes).flat_map(|(count, size)| [count.clone(), size.clone()]).collect();
    let untiled = sizes.iter().flat_map(|size| [Size::ONE, size.clone()]).collect();
    Some((tiled, untiled, counts.iter().zip(&sizes).map(|(count, size)| count * size).collect()))
}

/// Each padded dimension with its widths before and after. Widths are given from the last dimension backwards.
fn widths(pad: &[Size], rank: usize) -> Option<Vec<(usize, Size, Size)>> {
    require(pad.len().is_multiple_of(2) && pad.len() / 2 <= rank)?;
    Some((0..rank).rev().zip(pad.chunks(2)).map(|(dim, pair)| (dim, pair[0].clone(), pair[1].clone())).collect())
}

fn constant_padding(t: &mut Table) {
    t.op(aten::constant_pad_nd)
        .lower(|c| {
            let mut x = c.tensor(0)?;
            let value = c.fitted(&c.scalar_or(2, 0)?, x.dtype())?;
            let mut widths = widths(&c.sizes(1)?, x.rank())?;
            widths.sort_by_key(|&(dim, ..)| c.on_cpu() && is_innermost(x, dim));
            for (dim, before, after) in widths {
                // A negative width cuts.
                let [cut_before, cut_after] = [&before, &after].map(|width| (-width).maximum(&Size::ZERO));
                let length = x.size(dim) - &cut_before - cut_after;
                require(!length.surely_lt(&Size::ZERO))?;
                let [before, after] = [before, after].map(|width| width.maximum(&Size::ZERO));
                x = x.narrow(dim, &cut_before, &length).padded(dim, &before, &after, value);
            }
            Some(x)
        })
        .grad(0, |d, g| {
            Some(
                g.call(
                    aten::constant_pad_nd,
                    args![d.sizes(1)?.into_iter().map(|width| -width).collect::<Vec<_>>(), 0],
                ),
            )
        });
}

/// Padding with the tensor's own elements.
struct Border {
    reflect: bool,
    widths: Vec<(usize, Size, Size)>,
    sizes: Vec<Size>,
}

impl Border {
    /// Reads the tensor at `at`, and the widths after it.
    fn of(c: &Site, at: usize, reflect: bool, dims: usize) -> Option<Self> {
        let x = c.tensor(at).filter(|x| (dims + 1..=dims + 2).contains(&x.rank()) && x.numel() != 0)?;
        require(x.dtype() != DType::Bool)?;
        let widths = widths(&c.sizes(at + 1)?, x.rank()).filter(|widths| widths.len() == dims)?;
        let valid = |dim: usize, width: &Size| width.surely_nonnegative() && !(reflect && x.size(dim).surely_le(width));
        require(widths.iter().all(|(dim, before, after)| valid(*dim, before) && valid(*dim, after)))?;
        Some(Self { reflect, widths, sizes: x.sizes() })
    }

    fn padded_sizes(&self) -> Vec<Size> {
        self.widths.iter().fold(self.sizes.clone(), |sizes, (dim, before, after)| {
            replaced(&sizes, *dim, &sizes[*dim] + before + after)
        })
    }

    /// Vectors run along the innermost dimension of a CPU tensor, where choosing among three pieces beats a gather.
    fn pad<'a>(&self, x: Expr<'a>, on_cpu: bool) -> Expr<'a> {
        let innermost = self.widths.iter().find(|(dim, ..)| on_cpu && is_innermost(x, *dim));
        let Some((dim, before, after)) = innermost else {
            return x.view(&self.padded_sizes(), |index| self.locate(index, None));
        };
        let length = &self.sizes[*dim];
        let x = x.view(&replaced(&self.padded_sizes(), *dim, length.clone()), |index| self.locate(index, Some(*dim)));
        let [lead, trail] = self.sources(*dim, [before, after]).map(|(start, count, width)| {
            flipped(x.narrow(*dim, &start, &count), &[*dim]).expand(&replaced(&x.sizes(), *dim, width))
        });
        Expr::concat(*dim, &[lead, x, trail])
    }

    /// The gradient of [`Self::pad`]: each margin is folded back onto the elements that it copied.
    fn fold<'a>(&self, g: Expr<'a>) -> Expr<'a> {
        self.widths.iter().fold(g, |g, (dim, before, after)| {
            let (dim, length) = (*dim, &self.sizes[*dim]);
            let margins = self.sources(dim, [before, after]).into_iter().zip([Size::ZERO, before + length]);
            margins.filter(|((.., width), _)| *width != 0).fold(g.narrow(dim, before, length), |sum, (source, at)| {
                let (start, count, width) = source;
                let margin = g.narrow(dim, &at, &width);
                let margin = if self.reflect { flipped(margin, &[dim]) } else { margin.sum(&[dim]) };
                sum + margin.padded(dim, &start, &(length - &start - count), g.number(0))
            })
        })
    }

    /// For each margin of a dimension: the first element that it copies, how many, and its own width.
    fn sources(&self, dim: usize, [before, after]: [&Size; 2]) -> [(Size, Size, Size); 2] {
        let last = &self.sizes[dim] - 1;
        match self.reflect {
            true => [(Size::ONE, before.clone(), before.clone()), (last - after, after.clone(), after.clone())],
            false => [(Size::ZERO, Size::ONE, before.clone()), (last, Size::ONE, after.clone())],
        }
    }

    fn locate(&self, index: &[Size], unpadded: Option<usize>) -> Vec<Size> {
        let mut index = index.to_vec();
        for (dim, before, _) in self.widths.iter().filter(|(dim, ..)| Some(*dim) != unpadded) {
            let (at, last) = (&index[*dim] - before, &self.sizes[*dim] - 1);
            index[*dim] = if self.reflect {
                at.maximum(&-&at).minimum(&(last * 2 - at))
            } else {
                at.maximum(&Size::ZERO).minimum(&last)
            };
        }
        index
    }
}

fn border_padding(t: &mut Table) {
    for (name, backward, reflect, dims) in [
        (aten::reflection_pad1d, aten::reflection_pad1d_backward, true, 1),
        (aten::reflection_pad2d, aten::reflection_pad2d_backward, true, 2),
        (aten::reflection_pad3d, aten::reflection_pad3d_backward, true, 3),
        (aten::replication_pad1d, aten::replication_pad1d_backward, false, 1),
        (aten::replication_pad2d, aten::replication_pad2d_backward, false, 2),
        (aten::replication_pad3d, aten::replication_pad3d_backward, false, 3),
    ] {
        t.op(backward).lower(move |c| {
            let (g, border) = (c.float(0)?, Border::of(c, 1, reflect, dims)?);
            require(may_match(&g.sizes(), &border.padded_sizes()))?;
            let like = c.tensor(1)?.inspect(|x| image(x, dims > 1 && x.rank() == dims + 2 && is_channels_last(x)));
            Some(border.fold(g.widen()).cast(g.dtype()).with_strides(&like.strides))
        });
        t.op(name)
            .lower(move |c| Some(Border::of(c, 0, reflect, dims)?.pad(c.tensor(0)?, c.on_cpu())))
            .grad(0, move |d, g| Some(g.call(backward, d.rest(0))));
    }
}
