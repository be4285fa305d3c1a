//! Maximum and average pooling over the last two dimensions, fixed and adaptive. One dimension arrives as two.
//!
//! A forward views each output's window as two more dimensions and folds those. A backward does the same with the
//! outputs whose windows cover each input, so it needs no scatter and fuses with what uses it.

use std::ops::Add;

use firesteel_ir::ElementOp;
use firesteel_ir::prim::Coord;

use super::library::{image, is_channels_last};
use super::prelude::*;
use crate::expr::coords;

/// A fold of up to this many terms is written out, which makes it pointwise.
const UNROLLED_TERMS: i64 = 9;

pub(super) fn define(t: &mut Table) {
    type Read = fn(&Site, Expr, usize) -> Option<Pool>;
    let like_input = |a: &Args<&TensorType>| a.tensor(1).map(|x| image(x, is_channels_last(x)));
    let maxima: [(&str, Read, usize); 2] =
        [("max_pool2d_with_indices", Pool::of_maximum, 7), ("adaptive_max_pool2d", Pool::adaptive, 2)];
    for (name, read, indices_at) in maxima {
        let backward = format!("{name}_backward");
        t.op(&backward).typed(like_input).lower(move |c| {
            let (g, x, pool) = backward_operands(c, read)?;
            let indices = c.tensor_of(indices_at, DType::I64).filter(|it| may_match(&it.sizes(), &g.sizes()))?;
            Some(pool.route(g.widen(), indices, x, c.on_cpu()).cast(x.dtype()))
        });
        t.op(name)
            .lower_all(move |c| {
                let x = images(c, 0)?;
                let (values, indices) = read(c, x, 1)?.maximum(x.widen());
                Some(vec![Some(values.cast(x.dtype())), Some(indices)])
            })
            .grad(0, move |d, g| {
                let x = d.tensor(0)?;
                // The narrow form is the cheaper one to save.
                let indices = d.result(1)?.to(index_dtype(x)).to(DType::I64);
                Some(g.call(&backward, (0..indices_at - 1).map(|at| d.arg(at)).chain(args![indices]).collect()))
            });
    }
    let averages: [(&str, Read); 2] = [("avg_pool2d", Pool::of_average), ("_adaptive_avg_pool2d", Pool::adaptive)];
    for (name, read) in averages {
        let backward = format!("{name}_backward");
        t.op(&backward).typed(like_input).lower(move |c| {
            let (g, x, pool) = backward_operands(c, read)?;
            Some(sum(pool.covers(pool.divided(g.widen()), 0, true)).cast(x.dtype()))
        });
        t.op(name)
            .lower(move |c| {
                let x = images(c, 0)?;
                let pool = read(c, x, 1)?;
                Some(pool.divided(sum(pool.windows(x.widen(), 0))).cast(x.dtype()))
            })
            .grad(0, move |d, g| {
                Some(g.call(&backward, if name == "avg_pool2d" { d.rest(0) } else { args![d.arg(0)] }))
            });
    }
}

fn images<'a>(c: &Site<'a>, at: usize) -> Option<Expr<'a>> {
    c.float(at).filter(|x| (3..=4).contains(&x.rank()) && x.numel() != 0)
}

/// The gradient, the input, and the pooling that leads from one to the other.
fn backward_operands<'a>(
    c: &Site<'a>,
    read: fn(&Site, Expr, usize) -> Option<Pool>,
) -> Option<(Expr<'a>, Expr<'a>, Pool)> {
    let x = images(c, 1)?;
    let g = c.tensor_of(0, x.dtype()).filter(|g| g.rank() == x.rank())?;
    let mut pool = read(c, x, 2)?;
    require(may_match(&g.sizes(), &pool.sizes(x, |side| &side.output)))?;
    pool.sides.iter_mut().zip(plane(g)).for_each(|(side, output)| side.output = output);
    Some((g, x, pool))
}

fn plane(x: impl Typed) -> [Size; 2] {
    [2, 1].map(|back| x.size(x.rank() - back))
}

/// A dtype that holds a few times any position within a plane of `x`.
fn index_dtype(x: impl Typed) -> DType {
    if Size::product(&plane(x)).as_const().is_some_and(|points| points < 1 << 28) { DType::I32 } else { DType::I64 }
}

/// Windows of one size, evenly spaced.
#[derive(Clone, Copy)]
struct Slide {
    taps: i64,
    stride: i64,
    padding: i64,
    dilation: i64,
}

impl Slide {
    fn reach(self) -> i64 {
        (self.taps - 1) * self.dilation + 1
    }

    /// How many windows may reach over one input.
    fn layers(self) -> i64 {
        (self.reach() + self.stride - 1) / self.stride
    }
}

/// One dimension of a pooling. Without a slide, its windows share out the input as evenly as they can.
struct Side {
    input: Size,
    output: Size,
    slide: Option<Slide>,
}

/// Where the window at `at` of `to` evenly shared ones starts and ends within `from` places. With the two changing
/// places, these are the windows that cover a place.
fn shared(at: &Size, from: &Size, to: &Size) -> (Size, Size) {
    ((at * from).floor_div(to), ((at + 1) * from).ceil_div(to))
}

/// One dimension of a view in which each of `count` places has `slots` neighbours.
struct Neighbours<'s> {
    count: Size,
    slots: Size,
    /// What the source is padded by, before and after.
    margins: [Size; 2],
    /// From a place and a slot, the position in the padded source; and a number that is negative if the slot counts.
    locate: Box<dyn Fn(&Size, &Size) -> (Size, Size) + 's>,
}

impl<'s> Neighbours<'s> {
    fn shared(from: &'s Size, to: &'s Size) -> Self {
        let locate = move |at: &Size, slot: &Size| {
            let (start, end) = shared(at, from, to);
            ((&start + slot).minimum(&(from - 1)), start + slot - end)
        };
        let longest = |(from, to): (i64, i64)| (0..to).map(|at| ((at + 1) * from + to - 1) / to - at * from / to).max();
        let known = from.as_const().zip(to.as_const()).filter(|&(_, to)| to <= 1 << 12).and_then(longest);
        let slots = known.map_or_else(|| from.ceil_div(to) + 1, Size::from);
        Self { count: to.clone(), slots, margins: [Size::ZERO; 2], locate: Box::new(locate) }
    }
}

impl Side {
    /// The position of a window's first tap, which may be in the padding.
    fn start(&self, at: &Size) -> Size {
        self.slide.map_or_else(|| shared(at, &self.input, &self.output).0, |slide| at * slide.stride - slide.padding)
    }

    fn dilation(&self) -> i64 {
        self.slide.map_or(1, |slide| slide.dilation)
    }

    /// The size of a window, for an average.
    fn count(&self, at: &Size, counts_padding: bool) -> Size {
        let Some(Slide { taps, padding, .. }) = self.slide else {
            let (start, end) = shared(at, &self.input, &self.output);
            return end - start;
        };
        let (start, margin) = (self.start(at), Size::from(if counts_padding { padding } else { 0 }));
        (&start + taps).minimum(&(&self.input + &margin)) - start.maximum(&-margin)
    }

    /// The inputs of each output.
    fn windows(&self) -> Neighbours<'_> {
        let Some(slide) = self.slide else { return Neighbours::shared(&self.input, &self.output) };
        let after = self.start(&(&self.output - 1)) + slide.reach() - &self.input;
        Neighbours {
            count: self.output.clone(),
            slots: slide.taps.into(),
            margins: [slide.padding.into(), after.maximum(&Size::ZERO)],
            locate: Box::new(move |at, tap| (at * slide.stride + tap * slide.dilation, -Size::ONE)),
        }
    }

    /// The outputs of each input, in order.
    fn covers(&self) -> Neighbours<'_> {
        let Some(slide) = self.slide else { return Neighbours::shared(&self.output, &self.input) };
        let (stride, earlier) = (Size::from(slide.stride), slide.layers() - 1);
        let after = (&self.input - 1 + slide.padding).floor_div(&stride) + 1 - &self.output;
        let locate = move |at: &Size, slot: &Size| {
            let (last, within) = ((at + slide.padding).floor_div(&stride), (at + slide.padding).floor_mod(&stride));
            (last + slot, within + (-slot + earlier) * slide.stride - slide.reach())
        };
        let margins = [earlier.into(), after.maximum(&Size::ZERO)];
        Neighbours { count: self.input.clone(), slots: slide.layers().into(), margins, locate: Box::new(locate) }
    }
}

/// What an average divides its sum by.
enum Divisor {
    Window {
        counts_padding: bool,
    },
    /// The window's height, and then its width.
    EachSide,
    Given(i64),
}

struct Pool {
    sides: [Side; 2],
    divisor: Divisor,
}

impl Pool {
    /// Reads the kernel's size at `first`, and the stride and the padding after it.
    fn sliding(c: &Site, x: Expr, first: usize, dilation: [i64; 2], rounds_up: bool) -> Option<[Side; 2]> {
        let taps = pair(c, first, None)?;
        let stride =
            if c.list(first + 1).is_some_and(<[_]>::is_empty) { taps } else { pair(c, first + 1, Some(taps))? };
        let padding = pair(c, first + 2, Some([0; 2]))?;
        let side = |at: usize| {
            let slide = Slide { taps: taps[at], stride: stride[at], padding: padding[at], dilation: dilation[at] };
            require(slide.taps.min(slide.stride).min(slide.dilation) > 0 && slide.padding <= slide.taps / 2)?;
            let (input, stride) = (plane(x)[at].clone(), Size::from(slide.stride));
            let room = &input + 2 * slide.padding - slide.reach();
            let output = match rounds_up {
                // The last window must start before the padding at the end.
                true => (room.ceil_div(&stride) + 1).minimum(&(&input + slide.padding).ceil_div(&stride)),
                false => room.floor_div(&stride) + 1,
            };
            (output.hint() > 0).then_some(Side { input, output, slide: Some(slide) })
        };
        Some([side(0)?, side(1)?])
    }

    fn of_maximum(c: &Site, x: Expr, first: usize) -> Option<Self> {
        let sides = Self::sliding(c, x, first, pair(c, first + 3, Some([1; 2]))?, c.flag(first + 4)?)?;
        Some(Self { sides, divisor: Divisor::Given(1) })
    }

    fn of_average(c: &Site, x: Expr, first: usize) -> Option<Self> {
        let divisor = match c.given(first + 5) {
            true => Divisor::Given(c.int(first + 5).filter(|&divisor| divisor != 0)?),
            false => Divisor::Window { counts_padding: !c.given(first + 4) || c.flag(first + 4)? },
        };
        Some(Self { sides: Self::sliding(c, x, first, [1; 2], c.flag(first + 3)?)?, divisor })
    }

    /// A forward has the output's size at 1, and a backward takes it from the gradient.
    fn adaptive(c: &Site, x: Expr, first: usize) -> Option<Self> {
        let outputs: [Size; 2] = if first == 1 { c.sizes(1)?.try_into().ok()? } else { plane(c.tensor(0)?) };
        require(outputs.iter().all(|output| Size::ZERO.surely_lt(output)))?;
        let sides = [0, 1].map(|at| {
            let (input, output) = (plane(x)[at].clone(), outputs[at].clone());
            let taps = input.exact_div(&output).and_then(|taps| taps.as_const());
            Side { input, output, slide: taps.map(|taps| Slide { taps, stride: taps, padding: 0, dilation: 1 }) }
        });
        Some(Self { sides, divisor: Divisor::EachSide })
    }

    /// Those of `like`, with another plane.
    fn sizes(&self, like: Expr, length: impl Fn(&Side) -> &Size) -> Vec<Size> {
        like.sizes()[..like.rank() - 2].iter().chain(self.sides.iter().map(length)).cloned().collect()
    }

    fn windows<'a>(&self, x: Expr<'a>, fill: impl Into<Scalar>) -> Expr<'a> {
        gathered(x, self.sides.each_ref().map(Side::windows), x.number(fill), true)
    }

    /// Unless `exact`, a slot may also hold an output whose window does not cover the input.
    fn covers<'a>(&self, y: Expr<'a>, fill: impl Into<Scalar>, exact: bool) -> Expr<'a> {
        gathered(y, self.sides.each_ref().map(Side::covers), y.number(fill), exact)
    }

    fn divided<'a>(&self, y: Expr<'a>) -> Expr<'a> {
        let count = |at: usize, counts_padding| {
            let side = &self.sides[at];
            let count = y.positions(&[side.output.clone()], |index| side.count(&index[0], counts_padding));
            count.cast(y.dtype()).with_trailing(1 - at)
        };
        match self.divisor {
            Divisor::Window { counts_padding } => y / (count(0, counts_padding) * count(1, counts_padding)),
            Divisor::EachSide => y / count(0, false) / count(1, false),
            Divisor::Given(divisor) => y / divisor,
        }
    }

    /// The greatest element of each window and its position in the plane: the last NaN, or else the first of equals.
    fn maximum<'a>(&self, x: Expr<'a>) -> (Expr<'a>, Expr<'a>) {
        let [down, across] = &self.sides;
        let is_near = self.sides.iter().all(|side| side.slide.is_none_or(|it| side.input.hint() >= it.reach() / 2));
        let dtype = if is_near { index_dtype(x) } else { DType::I64 };
        let windows = self.windows(x, f64::NEG_INFINITY);
        let greatest = fold(windows, Reduction::Max, |best, next| (next.gt(best) | next.is_nan()).select(next, best));

        let place = |sizes: &[Size], along: &dyn Fn(&Side, &Size) -> Size| {
            x.positions(sizes, |index| along(down, &index[0]) * &across.input + along(across, &index[1])).cast(dtype)
        };
        let (outputs, offsets) = (plane(greatest), place(&plane(windows), &|side, tap| tap * side.dilation()));
        let last = offsets.number(if dtype == DType::I32 { i32::MAX.into() } else { i64::MAX });
        // Ranks that put later NaNs before earlier ones, and those before the rest.
        let ranks = windows.is_nan().select(!offsets, windows.eq(greatest.with_trailing(2)).select(offsets, last));
        let rank = fold(ranks, Reduction::Min, Expr::min);
        let found = place(&outputs, &Side::start) + rank.max(!rank);
        // Padding may tie with minus infinity, and must not win.
        let first_inside =
            |side: &Side, at: &Size| side.start(at).maximum(&side.start(at).floor_mod(&side.dilation().into()));
        let indices = greatest.eq(f64::NEG_INFINITY).select(place(&outputs, &first_inside), found).cast(DType::I64);
        if unrolled(windows).is_some() {
            return (greatest, indices);
        }
        // A reduction may give either of two zeros, and the element itself has eager's sign.
        let element = flattened(x).gather(&indices.sizes(), |index| in_plane(index, indices));
        (greatest.eq(0).select(element, greatest), indices)
    }

    /// The gradient of `x`, to whose elements at `indices` each element of `g` goes.
    fn route<'a>(&self, g: Expr<'a>, indices: Expr<'a>, x: Expr<'a>, on_cpu: bool) -> Expr<'a> {
        let slots = self.sides.iter().try_fold(1, |slots, side| Some(slots * side.slide?.layers()));
        // A processor's vectors run along rows of such an image, where finding the windows takes a gather.
        let gathers = on_cpu && !x.inspect(is_channels_last) && self.sides[1].slide.is_some_and(|it| it.stride > 1);
        if slots.is_none_or(|slots| slots > UNROLLED_TERMS || slots > 1 && gathers) {
            let zeros = g.filled(&flattened(x).sizes(), 0);
            return zeros.update(g, true, |index| in_plane(index, indices)).reshape(&x.sizes());
        }
        let [indices] = indices
            .operands_of(ElementOp::Cast(DType::I64))
            .filter(|[it]| it.dtype() == index_dtype(x))
            .unwrap_or([indices]);
        let own = x.positions(&plane(x), |index| &index[0] * &self.sides[1].input + &index[1]).cast(indices.dtype());
        sum(self.covers(indices, -1, false).eq(own.with_trailing(2)).select(self.covers(g, 0, false), 0))
    }
}

/// One number for both sides, or one for each, and small enough that no product of them overflows.
fn pair(c: &Site, at: usize, default: Option<[i64; 2]>) -> Option<[i64; 2]> {
    let pair = match c.ints(at).as_deref() {
        _ if !c.given(at) => default?,
        Some(&[both]) => [both; 2],
        Some(&[down, across]) => [down, across],
        _ => return None,
    };
    pair.iter().all(|number| (0..1 << 24).contains(number)).then_some(pair)
}

fn flattened(x: Expr) -> Expr {
    x.reshape(&[&x.sizes()[..x.rank() - 2], &[Size::product(&plane(x))]].concat())
}

fn in_plane(index: &[Size], indices: Expr) -> Vec<Coord> {
    coords(&index[..index.len() - 2]).into_iter().chain([Coord::Data(indices.value)]).collect()
}

/// `x` with the neighbours of each place as two more dimensions. Padding holds `fill`, and so do the slots that do not
/// count, if `exact`.
fn gathered<'a>(x: Expr<'a>, sides: [Neighbours; 2], fill: Expr<'a>, exact: bool) -> Expr<'a> {
    let (batch, mut padded) = (x.rank() - 2, x);
    for (dim, side) in (batch..).zip(&sides) {
        let [before, after] =
            side.margins.each_ref().map(|width| fill.expand(&replaced(&padded.sizes(), dim, width.clone())));
        padded = Expr::concat(dim, &[before, padded, after]);
    }
    let own = [&sides[0].count, &sides[1].count, &sides[0].slots, &sides[1].slots].map(Size::clone);
    let locate = |at: usize, index: &[Size]| (sides[at].locate)(&index[at], &index[2 + at]);
    let mut neighbours = padded.view(&[&x.sizes()[..batch], &own].concat(), |index| {
        index[..batch].iter().cloned().chain([0, 1].map(|at| locate(at, &index[batch..]).0)).collect()
    });
    for at in (0..2).filter(|&at| exact && !locate(at, &Size::indices(&own)).1.surely_lt(&Size::ZERO)) {
        neighbours = x.positions(&own, |index| locate(at, index).1).lt(0).select(neighbours, fill);
    }
    neighbours
}

/// The sizes of the last two dimensions, if a fold over them is written out.
fn unrolled(terms: Expr) -> Option<[i64; 2]> {
    let [down, across] = plane(terms).map(|slots| slots.as_const());
    Some([down?, across?]).filter(|[down, across]| down * across <= UNROLLED_TERMS)
}

/// Folds the last two dimensions away: by `combine`, row after row, or else by `reduction`.
fn fold<'a>(terms: Expr<'a>, reduction: Reduction, combine: impl Fn(Expr<'a>, Expr<'a>) -> Expr<'a>) -> Expr<'a> {
    let kept = terms.rank() - 2;
    let Some([down, across]) = unrolled(terms) else {
        return terms.reduce(reduction, &[kept, kept + 1]).squeeze(&[kept, kept + 1]);
    };
    let term = |at: i64| {
        terms.view(&terms.sizes()[..kept], |index| [index, &[(at / across).into(), (at % across).into()]].concat())
    };
    (1..down * across).map(term).fold(term(0), combine)
}

/// Like eager's, it starts from zero, which makes a sum of negative zeros positive.
fn sum(terms: Expr) -> Expr {
    fold(terms, Reduction::Sum, Add::add) + 0
}
