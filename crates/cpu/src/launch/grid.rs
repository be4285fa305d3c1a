//! A box cut into equal cells, which are numbered so that a thread can take a run of them.

use smallvec::SmallVec;

use crate::task::Span;

pub(super) type Spans = SmallVec<[Span; 8]>;

#[derive(Clone, Copy)]
struct Cut {
    slot: usize,
    extent: usize,
    /// The length of every piece but the last.
    step: usize,
    /// `step` is a multiple of this, unless the axis is whole.
    granule: usize,
}

impl Cut {
    fn pieces(self) -> usize {
        if self.step >= self.extent { 1 } else { self.extent.div_ceil(self.step) }
    }

    fn shorten(&mut self, step: usize) {
        self.step = self.step.min(step.max(1).next_multiple_of(self.granule));
    }
}

#[derive(Default)]
pub(super) struct Grid {
    /// The axes that may be cut. Cell numbers are row-major in this order.
    cuts: SmallVec<[Cut; 8]>,
}

impl Grid {
    /// Allows cuts along an axis, at multiples of `granule`.
    pub fn allow(&mut self, slot: usize, extent: usize, granule: usize) {
        self.cuts.push(Cut { slot, extent, step: extent, granule });
    }

    /// Cuts until a cell has about `points` points along the chosen axes. The innermost stay longest.
    pub fn limit(&mut self, chosen: impl Fn(usize) -> bool, mut points: usize) {
        for cut in self.cuts.iter_mut().rev().filter(|cut| chosen(cut.slot)) {
            if points < cut.extent {
                cut.shorten(cut.extent.div_ceil(cut.extent.div_ceil(points.max(1))));
            }
            points /= cut.step.max(1);
        }
    }

    /// Cuts the chosen axes, outermost first, until the cells can be dealt evenly to `tasks`.
    pub fn spread(&mut self, tasks: usize, chosen: impl Fn(usize) -> bool) {
        // With this many cells each, one cell more or less hardly matters.
        const CELLS_PER_TASK: usize = 16;
        for index in 0..self.cuts.len() {
            let cells = self.cells();
            let even = cells.is_multiple_of(tasks) && self.cuts.iter().all(|cut| cut.extent.is_multiple_of(cut.step));
            if even || cells >= tasks * CELLS_PER_TASK {
                return;
            }
            let cut = &mut self.cuts[index];
            if !chosen(cut.slot) {
                continue;
            }
            if cells == 1 && (cut.extent.is_multiple_of(tasks * cut.granule)) {
                cut.shorten(cut.extent / tasks);
            } else {
                cut.shorten(cut.extent / (tasks * CELLS_PER_TASK).div_ceil(cells / cut.pieces()));
            }
        }
    }

    pub fn cells(&self) -> usize {
        self.cells_along(|_| true)
    }

    pub fn cells_along(&self, chosen: impl Fn(usize) -> bool) -> usize {
        self.cuts.iter().filter(|cut| chosen(cut.slot)).map(|cut| cut.pieces()).product()
    }

    /// Narrows `spans`, which were whole or another cell's, to those of `cell`.
    pub fn place(&self, mut cell: usize, spans: &mut [Span]) {
        for cut in self.cuts.iter().rev().filter(|cut| cut.step < cut.extent) {
            let start = cell % cut.pieces() * cut.step;
            cell /= cut.pieces();
            spans[cut.slot] = Span { start: start as i64, end: (start + cut.step).min(cut.extent) as i64 };
        }
    }

    /// Moves `spans` from one cell to the next.
    pub fn advance(&self, spans: &mut [Span]) {
        for cut in self.cuts.iter().rev() {
            let Span { end, .. } = spans[cut.slot];
            let start = if end < cut.extent as i64 { end } else { 0 };
            spans[cut.slot] = Span { start, end: (start + cut.step as i64).min(cut.extent as i64) };
            if start > 0 {
                return;
            }
        }
    }
}
