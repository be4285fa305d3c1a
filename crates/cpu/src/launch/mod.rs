//! Cuts a launch into [`Task`]s, deals them to threads, and joins their partial results.
//!
//! The iteration space becomes a [`Grid`] of cells, and each thread takes one run of consecutive cells. The cut
//! depends only on the extents and the number of threads, and partial results are joined in cell order.

mod fold;
mod grid;
mod shape;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;

use firesteel_ir::kernel::{Fault, Kernel};
use fold::Fold;
use grid::{Grid, Spans};
pub(crate) use shape::Limits;
use shape::Shape;
use smallvec::SmallVec;

use crate::ThreadPool;
use crate::scratch::{Scratch, reserved};
use crate::task::{Body, Granule, Span, Task};

pub(crate) struct Launcher {
    pub limits: Limits,
    shape: Shape,
    folds: Vec<Fold>,
    buffers: usize,
    params: usize,
}

const LINE: usize = 64;

thread_local! {
    static MEMORY: Cell<Scratch> = Cell::default();
}

/// One thread's share of a fold that other threads also contribute to.
struct Leftover {
    fold: usize,
    /// The first cell of those that share its columns.
    first: usize,
    values: Vec<u64>,
}

struct Launch<'a> {
    folds: &'a [Fold],
    body: &'a dyn Body,
    buffers: &'a [*mut u8],
    params: &'a [u64],
    whole: &'a [Span],
    grid: &'a Grid,
    cells: usize,
    /// This many consecutive cells have the same columns.
    stack: usize,
}

// SAFETY: threads use the buffers for different cells, whose stores do not meet.
unsafe impl Sync for Launch<'_> {}

impl Launcher {
    pub fn new(kernel: &Kernel, granules: &[Granule]) -> Self {
        let folds: Vec<_> = kernel.effects.iter().filter_map(|effect| Fold::of(kernel, effect)).collect();
        let shape = Shape::of(kernel, &folds, granules);
        Self { limits: Limits::default(), shape, folds, buffers: kernel.buffers.len(), params: kernel.params.len() }
    }

    /// # Safety
    /// As for [`crate::CpuKernel::run`]; `body` was made from the same kernel.
    pub unsafe fn run(
        &self,
        body: &dyn Body,
        buffers: &[*mut u8],
        params: &[u64],
        pool: &dyn ThreadPool,
    ) -> Result<(), Fault> {
        assert!(buffers.len() >= self.buffers && params.len() >= self.params, "a launch lacks arguments");
        let mut whole = Spans::new();
        self.shape.whole(params, &mut whole);
        let mut grid = Grid::default();
        let tasks = self.shape.cut(&whole, &self.limits, pool, &mut grid);
        if tasks == 1 && self.folds.is_empty() {
            // Most small kernels come here, and would take less time than the dealing of cells does.
            // SAFETY: the caller's promise, and the task has the scratch memory that the body asks for.
            return Scratch::lend(
                &MEMORY,
                body.scratch_bytes(&whole).next_multiple_of(LINE),
                |scratch: *mut u8| unsafe {
                    body.run(&Task { buffers, params, spans: &whole, partials: &[], scratch })
                },
            );
        }
        let cells = grid.cells();
        let stack = if self.shape.has_columns { grid.cells_along(|slot| self.shape.is_row(slot)) } else { cells };
        let launch = Launch { folds: &self.folds, body, buffers, params, whole: &whole, grid: &grid, cells, stack };
        // SAFETY: the caller's promise.
        unsafe {
            match tasks {
                0 => launch.store_identities(),
                1 => launch.run_cells(0..cells, &mut Vec::new())?,
                _ => launch.run_on(pool, tasks)?,
            }
        }
        Ok(())
    }
}

/// Every method needs the promise that [`Launcher::run`] is given.
impl Launch<'_> {
    /// Finishes a launch that has no points.
    unsafe fn store_identities(&self) {
        for fold in self.folds {
            // SAFETY: the array has the size that the fold asks for.
            Scratch::lend(&MEMORY, fold.bytes(self.whole), |array: *mut u8| unsafe {
                fold.reset(array, fold.elements(self.whole));
                fold.finish(array, self.whole, self.buffers, self.params);
            });
        }
    }

    unsafe fn run_on(&self, pool: &dyn ThreadPool, tasks: usize) -> Result<(), Fault> {
        let cells = self.cells;
        let reports = Mutex::new(Vec::new());
        pool.run(tasks, &|task| {
            let mut leftovers = Vec::new();
            // SAFETY: the runs of cells are disjoint.
            let result = unsafe { self.run_cells(task * cells / tasks..(task + 1) * cells / tasks, &mut leftovers) };
            if result.is_err() || !leftovers.is_empty() {
                reports.lock().expect("no thread panics while reporting").push((task, result, leftovers));
            }
        });
        let mut reports = reports.into_inner().expect("no thread panics while reporting");
        reports.sort_by_key(|(task, ..)| *task);
        let mut leftovers = Vec::new();
        for (_, result, more) in reports {
            result?;
            leftovers.extend(more);
        }
        leftovers.sort_by_key(|leftover| (leftover.fold, leftover.first));
        let mut spans = Spans::from_slice(self.whole);
        for shares in leftovers.chunk_by_mut(|a, b| (a.fold, a.first) == (b.fold, b.first)) {
            let fold = &self.folds[shares[0].fold];
            self.grid.place(shares[0].first, &mut spans);
            let arrays: Vec<*mut u8> = shares.iter_mut().map(|share| share.values.as_mut_ptr().cast()).collect();
            // SAFETY: each share was copied from an array for these spans.
            unsafe {
                for distance in (0..).map(|level| 1 << level).take_while(|&distance| distance < arrays.len()) {
                    for left in (0..arrays.len() - distance).step_by(2 * distance) {
                        fold.carry(arrays[left], arrays[left + distance], fold.elements(&spans));
                    }
                }
                fold.finish(arrays[0], &spans, self.buffers, self.params);
            }
        }
        Ok(())
    }

    unsafe fn run_cells(&self, cells: Range<usize>, leftovers: &mut Vec<Leftover>) -> Result<(), Fault> {
        let mut spans = Spans::from_slice(self.whole);
        // No cell is larger than the first. Each fold gets a partial for the body, and after it a running sum.
        self.grid.place(0, &mut spans);
        let room = |fold: &Fold| fold.bytes(&spans).next_multiple_of(LINE);
        let mut bytes = self.body.scratch_bytes(self.whole).next_multiple_of(LINE);
        let mut reserve = |room: usize| {
            bytes += 2 * room;
            [bytes - 2 * room, bytes - room]
        };
        let offsets: SmallVec<[[usize; 2]; 8]> = self.folds.iter().map(|fold| reserve(room(fold))).collect();
        Scratch::lend(&MEMORY, bytes, |scratch: *mut u8| {
            let partials: SmallVec<[_; 8]> =
                offsets.iter().map(|[partial, _]| scratch.wrapping_add(*partial)).collect();
            let carries = |fold: &Fold| fold.rounds() && cells.len() > 1;
            let arrays = || {
                self.folds.iter().zip(&offsets).map(|(fold, offsets)| {
                    (fold, scratch.wrapping_add(offsets[0]), scratch.wrapping_add(offsets[usize::from(carries(fold))]))
                })
            };
            let mut first = cells.start;
            while first < cells.end {
                let stack = first - first % self.stack..first - first % self.stack + self.stack;
                let end = stack.end.min(cells.end);
                self.grid.place(first, &mut spans);
                // SAFETY: the arrays have room for the largest cell, and each task is as the body expects.
                unsafe {
                    for (fold, partial, result) in
                        arrays().filter(|(fold, ..)| fold.has_columns() || first == cells.start)
                    {
                        fold.reset(partial, fold.elements(&spans));
                        fold.reset(result, if carries(fold) { fold.elements(&spans) } else { 0 });
                    }
                    for cell in first..end {
                        if cell > first {
                            self.grid.advance(&mut spans);
                        }
                        let (buffers, params) = (self.buffers, self.params);
                        self.body.run(&Task { buffers, params, spans: &spans, partials: &partials, scratch })?;
                        for (fold, partial, result) in arrays().filter(|(fold, ..)| carries(fold)) {
                            fold.carry(result, partial, fold.elements(&spans));
                        }
                    }
                    for (index, (fold, _, result)) in arrays().enumerate() {
                        let sharers = if fold.has_columns() { stack.clone() } else { 0..self.cells };
                        if end < sharers.end.min(cells.end) {
                            continue;
                        }
                        if cells.start <= sharers.start && sharers.end <= cells.end {
                            fold.finish(result, &spans, self.buffers, self.params);
                        } else {
                            let share = std::slice::from_raw_parts(result.cast(), fold.bytes(&spans).div_ceil(8));
                            let mut values = reserved(share.len());
                            values.extend_from_slice(share);
                            leftovers.push(Leftover { fold: index, first: sharers.start, values });
                        }
                    }
                }
                first = end;
            }
            Ok(())
        })
    }
}
