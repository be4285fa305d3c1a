//! The points that are worked on at once, and the scratch memory that holds a value for each.

use std::ops::Range;

use firesteel_ir::{DType, Element};

use crate::task::Span;

/// Enough to hide the cost of dispatch, and few enough that the live values stay in the first-level cache.
pub(super) const LANES: usize = 256;
pub(super) const SLOT_BYTES: usize = 8 * LANES;

/// Runs `$body` with `$word` as the unsigned integer of the same width as `$dtype`.
macro_rules! with_word {
    ($dtype:expr, $word:ident => $body:expr) => {
        match $dtype.bytes() {
            1 => with_word!(@as u8, $word => $body),
            2 => with_word!(@as u16, $word => $body),
            4 => with_word!(@as u32, $word => $body),
            _ => with_word!(@as u64, $word => $body),
        }
    };
    (@as $type:ty, $word:ident => $body:expr) => {{
        type $word = $type;
        $body
    }};
}
pub(super) use with_word;

/// The lanes of a block that are neighbours along the walk's last axis.
pub(super) struct Run {
    pub lanes: Range<usize>,
    /// Which row of the group it is in, and where it starts among the row's points.
    pub row: usize,
    pub point: usize,
}

/// Walks some axes of a box in row-major order, a block at a time.
pub(super) struct Block<'a> {
    spans: &'a [Span],
    /// Indices into `spans`, outermost first.
    axes: Vec<usize>,
    /// The axis that runs go along. Without one, each run is one point.
    pub along: Option<usize>,
    pub points_in_row: usize,
    next: Vec<i64>,
    pub lanes: usize,
    pub runs: Vec<Run>,
    /// For each run, where it starts along every axis of the box.
    starts: Vec<i64>,
}

impl<'a> Block<'a> {
    /// Walks the first `rows` axes and, if given, the axes of a space.
    pub fn new(spans: &'a [Span], rows: usize, space: Option<Range<usize>>) -> Self {
        let inner = space.clone().unwrap_or_default();
        Self {
            spans,
            axes: (0..rows).chain(inner.clone()).collect(),
            along: space.unwrap_or(0..rows).last(),
            points_in_row: spans[inner].iter().map(|span| span.len()).product(),
            next: spans.iter().map(|span| span.start).collect(),
            lanes: 0,
            runs: Vec::new(),
            starts: Vec::new(),
        }
    }

    /// Moves on to the next `lanes` points, the first of which is `done` points into its group of rows.
    pub fn advance(&mut self, done: usize, lanes: usize) {
        self.runs.clear();
        self.starts.clear();
        self.lanes = 0;
        let (mut row, mut point) = (done / self.points_in_row, done % self.points_in_row);
        while self.lanes < lanes {
            let left = self.along.map_or(1, |axis| (self.spans[axis].end - self.next[axis]) as usize);
            let len = left.min(lanes - self.lanes);
            self.runs.push(Run { lanes: self.lanes..self.lanes + len, row, point });
            self.starts.extend(&self.next);
            self.lanes += len;
            (row, point) = if point + len < self.points_in_row { (row, point + len) } else { (row + 1, 0) };
            let mut step = len as i64;
            for &axis in self.axes.iter().rev() {
                self.next[axis] += step;
                if self.next[axis] < self.spans[axis].end {
                    break;
                }
                (self.next[axis], step) = (self.spans[axis].start, 1);
            }
        }
    }

    /// Each run, with its position along every axis.
    pub fn placed_runs(&self) -> impl Iterator<Item = (&Run, &[i64])> {
        let rank = self.spans.len();
        self.runs.iter().enumerate().map(move |(index, run)| (run, &self.starts[index * rank..][..rank]))
    }
}

/// Scratch memory, in slots of [`SLOT_BYTES`]. A slot holds its lanes densely, whatever their width.
pub(super) struct Slots<'a>(pub &'a mut [u8]);

impl Slots<'_> {
    pub fn get(&self, slot: usize) -> &[u8] {
        &self.0[slot * SLOT_BYTES..][..SLOT_BYTES]
    }

    /// One slot to write, and a way to read any other.
    pub fn split<'s>(&'s mut self, slot: usize) -> (&'s mut [u8], impl Fn(usize) -> &'s [u8]) {
        let (below, rest) = self.0.split_at_mut(slot * SLOT_BYTES);
        let (own, above) = rest.split_at_mut(SLOT_BYTES);
        let (below, above) = (&*below, &*above);
        (own, move |other| {
            let rest =
                if other < slot { &below[other * SLOT_BYTES..] } else { &above[(other - slot - 1) * SLOT_BYTES..] };
            &rest[..SLOT_BYTES]
        })
    }
}

pub(super) fn bytes_of(lanes: &Range<usize>, dtype: DType) -> Range<usize> {
    lanes.start * dtype.bytes()..lanes.end * dtype.bytes()
}

#[allow(clippy::useless_conversion)]
pub(super) fn lane(slot: &[u8], dtype: DType, lane: usize) -> Element {
    Element { dtype, bits: with_word!(dtype, Word => bytemuck::cast_slice::<u8, Word>(slot)[lane].into()) }
}

#[allow(clippy::unnecessary_cast)]
pub(super) fn fill(slot: &mut [u8], lanes: Range<usize>, value: Element) {
    with_word!(value.dtype, Word => bytemuck::cast_slice_mut::<u8, Word>(slot)[lanes].fill(value.bits as Word));
}
