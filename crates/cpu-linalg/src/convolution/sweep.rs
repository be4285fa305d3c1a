//! The one form of work that the inner loop does. For each row and each panel:
//!
//! `target[0..width] = start + Σ left · right[0..width]`, over every term of every run.

use std::cell::Cell;

use half::bf16;

use super::panels::LINE;
use super::{Channel, Convolver};

/// Lines are fetched between runs, so those are kept short.
const LONGEST_RUN: usize = 64;

/// Where a row's left factors are measured from, and the offset of its results.
#[derive(Clone, Copy)]
pub(super) struct Row {
    pub source: *const f32,
    pub target: isize,
}

/// As many results of each row as a register tile is wide, or fewer.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    /// Added to those of a row.
    pub source: usize,
    pub target: usize,
    pub width: usize,
    /// Unless the sweep is lanewise, whole vectors may be read here.
    pub right: *const f32,
    /// Null, or what the results start from.
    pub bias: *const f32,
}

/// Terms whose factors are evenly spaced. It holds the offsets of the first one's, left and right.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub offsets: [isize; 2],
    pub terms: usize,
}

/// What the offsets of results count from.
#[derive(Clone, Copy, Default)]
pub(super) struct Results {
    pub sums: *mut f32,
    /// If it is there, results go to it, and the sums are only read.
    pub rounded: Option<*mut bf16>,
}

#[derive(Default)]
pub(super) struct Sweep {
    pub results: Results,
    pub rows: Vec<Row>,
    pub panels: Vec<Panel>,
    pub runs: Vec<Run>,
    /// Offsets from a row's source at which the cache probably lacks a line.
    pub fresh: Vec<isize>,
    /// Lines that later sweeps will need, and how many of them have been fetched.
    pub upcoming: Vec<*const f32>,
    pub fetched: Cell<usize>,
    /// From one term of a run to the next, left and right.
    pub steps: [isize; 2],
    /// Whether the results start from what the sums hold.
    pub accumulates: bool,
    /// Whether each lane has a left factor of its own, as it has a right one. Then only a panel of less than one vector
    /// may end within a vector.
    pub is_lanewise: bool,
}

impl Sweep {
    /// Forgets all but the panels and the upcoming lines.
    pub fn restart(&mut self, steps: [isize; 2]) {
        self.rows.clear();
        self.runs.clear();
        self.fresh.clear();
        self.steps = steps;
    }

    /// Lengthens the last run instead if it can.
    pub fn add_run(&mut self, offsets: [isize; 2], terms: usize) {
        let steps = self.steps;
        let after = |offsets: [isize; 2], terms: usize| [0, 1].map(|side| offsets[side] + terms as isize * steps[side]);
        match self.runs.last_mut() {
            Some(last) if last.terms + terms <= LONGEST_RUN && after(last.offsets, last.terms) == offsets => {
                last.terms += terms
            }
            _ => self.runs.extend(
                (0..terms)
                    .step_by(LONGEST_RUN)
                    .map(|done| Run { offsets: after(offsets, done), terms: LONGEST_RUN.min(terms - done) }),
            ),
        }
    }

    /// Forgets the upcoming lines.
    pub fn expect_nothing(&mut self) {
        self.upcoming.clear();
        self.fetched.set(0);
    }

    /// Asks for `length` elements from `first` to be fetched while sweeps run.
    pub fn expect<T>(&mut self, first: *const T, length: usize) {
        let lines = (length * size_of::<T>()).div_ceil(LINE * size_of::<f32>());
        self.upcoming.extend((0..lines).map(|line| first.cast::<f32>().wrapping_add(line * LINE)));
    }

    /// # Safety
    /// Every factor and every result that it describes is valid, and nothing else touches the results.
    pub unsafe fn run<T: Channel>(&self, convolver: &Convolver<T>) {
        // SAFETY: the caller's promise, and a convolver exists only for this processor.
        unsafe { (convolver.sweep)(self) }
    }
}
