//! Nearest, linear and cubic resampling of signals, images and volumes, one axis after another.
//!
//! Along an axis, each result is a weighted sum of a few *taps*. Their places are computed in eager's own float
//! arithmetic, since its rounding decides which element is nearest. The backward gathers from the window of results
//! that an element can reach, so it needs no scatter and gives the same bits on every run.

use firesteel_ir::dense_strides;
use firesteel_ir::prim::Coord;

use super::images::{image, is_channels_last};
use super::prelude::*;
use crate::expr::coords;

/// The backward unrolls its window, and leaves a wider one to the library.
const WIDEST_WINDOW: i64 = 40;
/// Up to this length, rounding moves a window by less than `SLACK`.
const LONGEST_AXIS: i64 = 1 << 16;
const SLACK: f64 = 1.0 / 32.0;

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest,
    /// Nearest to the centres of the elements.
    Centred,
    Linear,
    Cubic,
}

pub(super) fn define(t: &mut Table) {
    resampler(t, aten::upsample_nearest1d, aten::upsample_nearest1d_backward, Filter::Nearest, 1);
    resampler(t, aten::upsample_nearest2d, aten::upsample_nearest2d_backward, Filter::Nearest, 2);
    resampler(t, aten::upsample_nearest3d, aten::upsample_nearest3d_backward, Filter::Nearest, 3);
    resampler(t, aten::_upsample_nearest_exact1d, aten::_upsample_nearest_exact1d_backward, Filter::Centred, 1);
    resampler(t, aten::_upsample_nearest_exact2d, aten::_upsample_nearest_exact2d_backward, Filter::Centred, 2);
    resampler(t, aten::_upsample_nearest_exact3d, aten::_upsample_nearest_exact3d_backward, Filter::Centred, 3);
    resampler(t, aten::upsample_linear1d, aten::upsample_linear1d_backward, Filter::Linear, 1);
    resampler(t, aten::upsample_bilinear2d, aten::upsample_bilinear2d_backward, Filter::Linear, 2);
    resampler(t, aten::upsample_trilinear3d, aten::upsample_trilinear3d_backward, Filter::Linear, 3);
    resampler(t, aten::upsample_bicubic2d, aten::upsample_bicubic2d_backward, Filter::Cubic, 2);
}

fn resampler(t: &mut Table, forward: OpId, backward: OpId, filter: Filter, rank: usize) {
    t.op(backward)
        .workload(Workload::Streaming)
        .capturable()
        .typed(|a| {
            let g = a.tensor(0).filter(|g| g.dtype.is_float() && g.is_native())?;
            let sizes = a.sizes(2).filter(|sizes| sizes.len() == g.rank())?;
            Some(image(&TensorType::contiguous(g.dtype, g.device, sizes), is_channels_last(g)))
        })
        .lower(move |c| {
            let (g, sizes) = (c.float(0)?, c.sizes(2)?);
            let axes = Axis::all(c, filter, &sizes, 3).filter(|axes| axes.len() == rank)?;
            require(may_match(&g.sizes(), &[&sizes[..2], &c.sizes(1)?].concat()))?;
            Some(axes.iter().try_fold(g.widen(), |g, axis| axis.backward(g))?.cast(g.dtype()))
        })
        .grad(0, move |d, g| Some(g.call(forward, [args![d.arg(1)], d.rest(3)].concat())));
    t.op(forward)
        .workload(Workload::Streaming)
        .capturable()
        .lower(move |c| {
            let x = c.float(0)?;
            let axes = Axis::all(c, filter, &x.sizes(), 2).filter(|axes| axes.len() == rank)?;
            let wide = if filter.blends() { x.widen() } else { x };
            // What is stored between two axes is row-major, so the dimensions go in the order of memory.
            let order = if c.on_cpu() && !filter.blends() { x.ty().order() } else { x.all_dims() };
            let mut places = x.all_dims();
            places.sort_by_key(|&place| order[place]);
            let resample = |x, axis: Axis| Axis { dim: places[axis.dim], ..axis }.forward(x);
            Some(axes.into_iter().rev().fold(wide.permute(&order), resample).permute(&places).cast(x.dtype()))
        })
        .grad(0, move |d, g| Some(g.call(backward, [args![d.arg(1), d.tensor(0)?.sizes()], d.rest(2)].concat())));
}

impl Filter {
    fn blends(self) -> bool {
        matches!(self, Self::Linear | Self::Cubic)
    }

    /// The first and the last tap, counted from the element at or before a result's place.
    fn reach(self) -> (i64, i64) {
        match self {
            Self::Nearest | Self::Centred => (0, 0),
            Self::Linear => (0, 1),
            Self::Cubic => (-1, 2),
        }
    }
}

struct Axis {
    filter: Filter,
    dim: usize,
    from: Size,
    to: Size,
    aligns_corners: bool,
    /// The user's factor, which takes the place of `to / from`.
    scale: Option<f64>,
    /// How many times each element is repeated, if that is all that happens.
    repeats: Option<i64>,
}

impl Axis {
    /// For an operand of `sizes`. The new sizes are argument 1, and the options start at `first`.
    fn all(c: &Site, filter: Filter, sizes: &[Size], first: usize) -> Option<Vec<Self>> {
        let (targets, aligns_corners) = (c.sizes(1)?, filter.blends() && c.flag(first)?);
        require(sizes.len() == targets.len() + 2 && Size::product(sizes) != 0)?;
        require(targets.iter().all(|size| !size.surely_le(&Size::ZERO)))?;
        // Some of eager's kernels then copy, which keeps an infinity from its neighbours.
        require(filter != Filter::Cubic || c.on_cpu() || sizes[2..] != targets)?;
        let axis = |(at, to): (usize, Size)| {
            let place = first + usize::from(filter.blends()) + at;
            let scale = if c.given(place) { Some(c.number(place)?) } else { None };
            let scale = scale.filter(|&scale| scale > 0.0 && !aligns_corners);
            let (dim, from) = (at + 2, sizes[at + 2].clone());
            Self { filter, dim, from, to, aligns_corners, scale, repeats: None }.settled()
        };
        targets.into_iter().enumerate().map(axis).collect()
    }

    /// Declines where eager's kernels, which differ by layout, dtype and device, would pick different elements.
    fn settled(mut self) -> Option<Self> {
        let lengths = self.from.as_const().zip(self.to.as_const());
        if self.filter.blends() {
            // Some ignore a factor that leaves the length as it is.
            let may_keep_length = lengths.is_none_or(|(from, to)| from == to);
            return (!may_keep_length || self.scale.is_none_or(|scale| scale <= 1.0 || scale >= 2.0)).then_some(self);
        }
        let times = self.to.exact_div(&self.from).and_then(|times| times.as_const());
        let Some((from, to)) = lengths else {
            let exact = |&times: &i64| times.count_ones() == 1 && self.scale.is_none_or(|scale| scale == times as f64);
            self.repeats = Some(times.filter(exact)?);
            return Some(self);
        };
        require(to <= LONGEST_AXIS)?;
        self.repeats = times;
        let double = self.scale.map_or(from as f64 / to as f64, |scale| 1.0 / scale);
        let single = self.scale.map_or(from as f32 / to as f32, |_| double as f32);
        for at in 0..to {
            let places = if self.filter == Filter::Nearest {
                let shortcut = if to == from || to == 2 * from { (at * from / to) as f32 } else { at as f32 * single };
                [at as f32 * single, (at as f64 * double) as f32, shortcut]
            } else {
                let centre = at as f32 + 0.5;
                let in_double = f64::from(centre).mul_add(double, -0.5) + 0.5;
                [centre * single, in_double as f32, centre.mul_add(single, -0.5) + 0.5]
            };
            let [picked, others @ ..] = places.map(|place| (place as i64).min(from - 1));
            require(others == [picked; 2])?;
            self.repeats = self.repeats.filter(|times| picked == at / times);
        }
        Some(self)
    }

    /// The places that the results at positions `at` read, each with its weight in the dtype of `like`.
    fn taps<'a>(&self, at: Expr<'a>, like: Expr<'a>) -> Vec<(Expr<'a>, Expr<'a>)> {
        let float = if self.filter.blends() { like } else { like.number(0).cast(DType::F32) };
        let ratio = match self.scale {
            Some(scale) => float.number(1.0 / scale),
            None if self.aligns_corners => float.number(&self.from - 1) / (&self.to - 1).maximum(&Size::ONE),
            None => float.number(self.from.clone()) / self.to.clone(),
        };
        let (at, last) = (at.cast(float.dtype()), &self.from - 1);
        let place = match self.filter {
            _ if self.aligns_corners => at * ratio,
            Filter::Nearest => at * ratio,
            Filter::Centred => (at + 0.5) * ratio,
            Filter::Linear => (at + 0.5).mul_add(ratio, -0.5).max(0),
            Filter::Cubic => (at + 0.5).mul_add(ratio, -0.5),
        };
        let base = place.floor().min(last.clone());
        let t = (place - base).min(1);
        let weights = match self.filter {
            Filter::Nearest | Filter::Centred => vec![like.number(1)],
            Filter::Linear => vec![1.0 - t, t],
            Filter::Cubic => {
                // Keys' kernel with a = -3/4, at distances up to 1 and up to 2.
                let inner = |d: Expr<'a>| (d.mul_add(1.25, -2.25) * d).mul_add(d, 1);
                let outer = |d: Expr<'a>| d.polynomial(&[3.0, -6.0, 3.75, -0.75]);
                vec![outer(t + 1), inner(t), inner(1.0 - t), outer(1.0 - t + 1)]
            }
        };
        // An axis that keeps its length has both linear taps on the element itself.
        let spread = i64::from(self.filter != Filter::Linear || self.from != self.to);
        let tap = |offset: i64| (base.cast(DType::I64) + offset * spread).max(0).min(last.clone());
        (self.filter.reach().0..).map(tap).zip(weights).collect()
    }

    /// `x` at the places `at` along this axis.
    fn read<'a>(&self, x: Expr<'a>, at: Expr<'a>) -> Expr<'a> {
        let (sizes, at) = (replaced(&x.sizes(), self.dim, at.size(0)), self.along(at, x));
        let read = x.gather(&sizes, |index| replaced(&coords(index), self.dim, Coord::Data(at.value)));
        read.with_strides(&dense_strides(&sizes, &x.ty().order()))
    }

    fn along<'a>(&self, vector: Expr<'a>, x: Expr<'a>) -> Expr<'a> {
        vector.with_trailing(x.rank() - 1 - self.dim)
    }

    fn forward<'a>(&self, x: Expr<'a>) -> Expr<'a> {
        if let Some(times) = self.repeats {
            let copies = x.unsqueeze(self.dim + 1);
            let copies = copies.expand(&replaced(&copies.sizes(), self.dim + 1, times));
            return copies.reshape(&replaced(&x.sizes(), self.dim, &self.to));
        }
        let taps = self.taps(x.positions(std::slice::from_ref(&self.to), |index| index[0].clone()), x);
        let (first, weight) = (self.read(x, taps[0].0), taps[0].1);
        let sum = if self.filter.blends() { first * self.along(weight, x) } else { first };
        taps[1..].iter().fold(sum, |sum, &(at, weight)| self.read(x, at).mul_add(self.along(weight, x), sum))
    }

    fn backward<'a>(&self, g: Expr<'a>) -> Option<Expr<'a>> {
        if let Some(times) = self.repeats.filter(|&times| times <= WIDEST_WINDOW) {
            let copies = (0..times).map(|copy| g.slice(self.dim, &copy.into(), &self.from, &times.into()));
            return Some(copies.fold(g.number(0), |sum, copy| sum + copy));
        }
        // CUDA's backward rounds by a formula of its own, and may credit an element that the forward did not read.
        require(self.filter.blends() || g.device() == firesteel_ir::Device::Cpu)?;
        let (width, window) = self.window(g)?;
        let inside = window.ge(0) & window.lt(self.to.clone());
        let own = window.positions_along(1);
        let (mut reaches, mut weights) = (inside.number(false), g.number(0));
        for (at, weight) in self.taps(window, g) {
            (reaches, weights) = (reaches | (inside & at.eq(own)), weights + at.eq(own).select(weight, 0));
        }
        let term = |step: i64| {
            let row = |table: Expr<'a>| {
                table.view(std::slice::from_ref(&self.from), |index| vec![step.into(), index[0].clone()])
            };
            self.along(row(reaches), g).select(self.read(g, row(window)) * self.along(row(weights), g), 0)
        };
        Some((0..width).fold(g.number(0), |sum, step| sum + term(step)))
    }

    /// A number of steps, and for each step and element the position of a result. An element's positions include all
    /// the results that read it.
    fn window<'a>(&self, g: Expr<'a>) -> Option<(i64, Expr<'a>)> {
        let (from, to) = (self.from.as_const()?, self.to.as_const().filter(|&to| to <= LONGEST_AXIS)?);
        let (ends, (first, last)) = (i64::from(self.aligns_corners), self.filter.reach());
        let stretch = self.scale.unwrap_or((to - ends) as f64 / (from - ends) as f64);
        // With more results than its factor accounts for, the last element is read from afar.
        require(self.scale.is_none_or(|scale| to as f64 <= from as f64 * scale + SLACK))?;
        let width = (((last - first + 1) as f64 * stretch + 2.0 * SLACK) as i64).saturating_add(1).min(to);
        require(width <= WIDEST_WINDOW)?;
        let sizes = [width.into(), self.from.clone()];
        let steps = g.positions(&sizes, |index| index[0].clone());
        if width == to || to == 1 {
            return Some((width, steps));
        }
        let centre = if self.aligns_corners || self.filter == Filter::Nearest { 0.0 } else { 0.5 };
        let lowest = steps.positions_along(1).cast(DType::F64) - last + if self.filter.blends() { centre } else { 0.0 };
        Some((width, lowest.mul_add(stretch, -centre - SLACK).unary(Unary::Ceil).cast(DType::I64) + steps))
    }
}
