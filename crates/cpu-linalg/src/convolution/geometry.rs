//! Which taps of a filter meet the image at which positions, and how positions are dealt out.

use std::ops::Range;

use crate::tiling::share;

/// One spatial dimension of a convolution. Output `o` meets input `o * stride + tap * dilation - padding`.
#[derive(Clone, Copy, Debug)]
pub struct Slide {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

/// Positions of a result along one dimension, at all of which the same taps are over the source.
///
/// At each of `steps`, the result at `first + step * leap` reads the source at `step * pace + shift` for each tap.
pub(super) struct Zone {
    pub steps: Range<usize>,
    pub first: usize,
    pub leap: usize,
    pub pace: usize,
    /// Each tap's number and shift. Both are evenly spaced.
    pub taps: Vec<(usize, isize)>,
}

/// Taps along one dimension that are over the input at the same outputs.
pub(super) struct Bundle {
    pub taps: Range<usize>,
    pub outputs: Range<usize>,
}

impl Slide {
    /// The positions at which the filter fits within the padded input, if there are any.
    pub fn fitting(&self) -> Option<usize> {
        let reach = self.taps.checked_sub(1)? * self.dilation + 1;
        Some((self.input + 2 * self.padding).checked_sub(reach)?.checked_div(self.stride)? + 1)
    }

    pub(super) fn shift(&self, tap: usize) -> isize {
        (tap * self.dilation) as isize - self.padding as isize
    }

    /// The zones of the output, whose source is the input.
    pub(super) fn output_zones(&self) -> Vec<Zone> {
        let taps = (0..self.taps).map(|tap| (tap, self.shift(tap))).collect();
        Zone { steps: 0..self.output, first: 0, leap: 1, pace: self.stride, taps }.split(self.input)
    }

    /// The zones of the input, whose source is the output. Inputs that are a stride apart meet the same taps.
    pub(super) fn input_zones(&self) -> Vec<Zone> {
        let stride = self.stride as isize;
        let phase = |first: usize| {
            let distances = (0..self.taps).map(|tap| (tap, first as isize - self.shift(tap)));
            let taps = distances.filter(|(_, by)| by % stride == 0).map(|(tap, by)| (tap, by / stride)).collect();
            let steps = 0..(self.input - first).div_ceil(self.stride);
            Zone { steps, first, leap: self.stride, pace: 1, taps }.split(self.output)
        };
        (0..self.stride.min(self.input)).flat_map(phase).collect()
    }

    pub(super) fn bundles(&self) -> Vec<Bundle> {
        let mut bundles = Vec::<Bundle>::new();
        for tap in 0..self.taps {
            let outputs = inside(self.output, self.stride, self.shift(tap), self.input);
            match bundles.last_mut() {
                Some(last) if last.outputs == outputs => last.taps.end += 1,
                _ => bundles.push(Bundle { taps: tap..tap + 1, outputs }),
            }
        }
        bundles
    }

    /// The inputs from the first to the last that some of `outputs` meet.
    pub(super) fn under(&self, outputs: &Range<usize>) -> Range<usize> {
        let clip = |output: usize, shift: isize| (output * self.stride).saturating_add_signed(shift).min(self.input);
        clip(outputs.start, self.shift(0))..clip(outputs.end - 1, self.shift(self.taps - 1) + 1)
    }
}

/// Those of `count` steps at which `step * pace + shift` is within a source of `length`.
fn inside(count: usize, pace: usize, shift: isize, length: usize) -> Range<usize> {
    let reaching = |place: usize| place.saturating_add_signed(-shift).div_ceil(pace).min(count);
    reaching(0)..reaching(length)
}

impl Zone {
    /// Cuts a zone that still has all its taps wherever one enters or leaves a source of `length`.
    fn split(self, length: usize) -> Vec<Zone> {
        let ranges = self.taps.iter().map(|&(_, shift)| inside(self.steps.end, self.pace, shift, length));
        let ranges: Vec<Range<usize>> = ranges.collect();
        let mut cuts: Vec<usize> = ranges.iter().chain([&self.steps]).flat_map(|it| [it.start, it.end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let part = |cut: &[usize]| {
            let taps = self.taps.iter().zip(&ranges).filter(|(_, range)| range.contains(&cut[0]));
            Zone { steps: cut[0]..cut[1], taps: taps.map(|(&tap, _)| tap).collect(), ..self }
        };
        cuts.windows(2).map(part).collect()
    }
}

pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// Some images, rows and columns.
pub(super) type Chunk = [Range<usize>; 3];

/// A batch of positions cut into chunks whose pixels stay in the cache.
pub(super) struct Chunks {
    sides: [usize; 3],
    cuts: [usize; 3],
}

impl Chunks {
    /// Each has at least about `positions`, and not much over twice as many.
    pub fn new(sides @ [images, height, width]: [usize; 3], positions: usize) -> Self {
        let cuts = [(images * height * width, images), (height * width, height), (width, width)];
        Self { sides, cuts: cuts.map(|(within, side)| (within / positions).clamp(1, side)) }
    }

    pub fn count(&self) -> usize {
        self.cuts.iter().product()
    }

    /// No chunk is longer than this along any side.
    pub fn largest(&self) -> [usize; 3] {
        [0, 1, 2].map(|side| self.sides[side].div_ceil(self.cuts[side]))
    }

    /// The numbers of a chunk's positions. They are consecutive, as a side is cut only once those before it are cut up.
    pub fn positions(&self, chunk @ [images, rows, columns]: &Chunk) -> Range<usize> {
        let first = (images.start * self.sides[1] + rows.start) * self.sides[2] + columns.start;
        first..first + chunk.iter().map(Range::len).product::<usize>()
    }

    /// Those of slice `index` of `slices`.
    pub fn slice(&self, index: usize, slices: usize) -> impl Iterator<Item = Chunk> {
        share(self.count(), 1, index, slices).map(|chunk| {
            let [_, down, across] = self.cuts;
            let at = [chunk / (down * across), chunk / across % down, chunk % across];
            [0, 1, 2].map(|side| share(self.sides[side], 1, at[side], self.cuts[side]))
        })
    }

    /// Into how many strips to cut `panels`, and into how many slices the chunks, so that no strip has over `widest`
    /// and, with `others` of each kind, there are enough pieces to even out among `threads`.
    pub fn deal(&self, panels: usize, widest: usize, others: usize, threads: usize) -> (usize, usize) {
        const PIECES_OF_A_THREAD: usize = 4;
        let wanted = if threads > 1 { (PIECES_OF_A_THREAD * threads).div_ceil(others) } else { 1 };
        let strips = panels.div_ceil(widest.max(1));
        let slices = wanted.div_ceil(strips).min(self.count());
        (strips.max(wanted.div_ceil(slices)).min(panels), slices)
    }
}
