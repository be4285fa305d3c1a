//! One direction of one recurrent layer, over a whole sequence.
//!
//! Whatever does not wait for the previous step is one large product: the input's share of the gates before the
//! steps, and the gradients of the input and the weights after them. A step is then one product, by weights that were
//! packed once, and one kernel for the cell.
//!
//! The forward leaves a *reserve* for the backward. Its row for a step of a sequence holds the hidden state before the
//! step, the gates, an LSTM's memory before the step or the hidden state's share in a GRU's candidate, and the output
//! before its projection if there is one.

mod backward;
mod cells;
mod forward;

use std::ops::Range;

pub use backward::{LayerGradients, Tangents};
pub use cells::Cell;
use firesteel_cpu::{CpuError, Isa, Serial, ThreadPool};
pub use forward::LayerResults;
use smallvec::SmallVec;

use crate::formula::Compiled;
use crate::tiling::{TILE_ROWS, for_each_claimed, share, threads_for};
use crate::{Matrix, Multiplier, Product, Real};

/// Weights up to this size stay near every core, so that threads can each take whole sequences and never meet.
const NEAR_WEIGHT_BYTES: usize = 1 << 20;
/// Packing repays itself after this many steps, if a step has enough sequences to fill half a tile.
const FEWEST_PACKED_STEPS: usize = 4;
/// With fewer sequences it takes this many, as dot products are then nearly as quick.
const FEWEST_THIN_PACKED_STEPS: usize = 32;

/// A sequence has a matrix for each step, and in it a row for each member of the batch. In those that the layer
/// writes, and in its input, the rows of all steps are evenly spaced. Whatever it writes has contiguous rows.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a, T> {
    pub steps: usize,
    pub batch: usize,
    /// If the batch is a packed sequence: the row at which each step begins, and then the count of rows. A sequence is
    /// then one matrix, and a step has rows for only the first members of the batch.
    pub starts: Option<&'a [usize]>,
    /// The width of the input.
    pub features: usize,
    /// The width of a gate.
    pub units: usize,
    /// The width of the hidden state, which differs from `units` under a projection.
    pub width: usize,
    pub reverse: bool,
    pub input: Matrix<T>,
    pub hidden: Matrix<T>,
    pub memory: Option<Matrix<T>>,
    /// The weights have a row for each unit of each gate, and the biases are one row.
    pub input_weight: Matrix<T>,
    pub hidden_weight: Matrix<T>,
    pub input_bias: Option<Matrix<T>>,
    pub hidden_bias: Option<Matrix<T>>,
    pub projection: Option<Matrix<T>>,
    pub reserve: Matrix<T>,
}

/// The forward or the backward of layers with one kind of cell.
pub struct Recurrence<T> {
    cell: Cell,
    multiplier: Multiplier<T>,
    formula: Compiled,
}

/// Deals out one piece of memory as matrices. With a null `first`, it only counts.
struct Workspace<T> {
    first: *mut T,
    used: usize,
}

/// The right matrix of a product that every step makes.
struct Weight<T> {
    matrix: Matrix<T>,
    depth: usize,
    columns: usize,
    is_packed: bool,
}

impl Cell {
    /// The columns of the reserve.
    pub fn reserve_width(self, units: usize, width: usize, is_projected: bool) -> usize {
        width + (self.gates() + usize::from(self.gates() > 1) + usize::from(is_projected)) * units
    }
}

impl<T> Layer<'_, T> {
    /// Those of all steps.
    fn rows(&self) -> usize {
        self.starts.map_or(self.steps * self.batch, |starts| starts[self.steps])
    }

    /// How many of these members of the batch have `step`.
    fn active(&self, step: usize, members: &Range<usize>) -> usize {
        let present = self.starts.map_or(self.batch, |starts| starts[step + 1] - starts[step]);
        present.min(members.end).saturating_sub(members.start)
    }

    /// The rows of a sequence at `step`, from that of `member` on.
    fn at(&self, sequence: Matrix<T>, step: usize, member: usize) -> Matrix<T> {
        self.starts.map_or(sequence.from(step, member, 0), |starts| sequence.from(0, starts[step] + member, 0))
    }

    /// Part `index` of `parts` of the batch, which have about as many rows each.
    fn members(&self, index: usize, parts: usize) -> Range<usize> {
        if self.starts.is_none() {
            return share(self.batch, 1, index, parts);
        }
        let rows_before = |member: usize| (0..self.steps).map(|step| self.active(step, &(0..member))).sum::<usize>();
        let boundary = |index| (0..self.batch).find(|&member| rows_before(member) * parts >= self.rows() * index);
        boundary(index).unwrap_or(self.batch)..boundary(index + 1).filter(|_| index + 1 < parts).unwrap_or(self.batch)
    }

    /// The step that runs after `done` others.
    fn step(&self, done: usize) -> usize {
        if self.reverse { self.steps - 1 - done } else { done }
    }

    /// The reserve from the columns on that follow the hidden state and `slot` widths of a gate.
    fn reserved(&self, slot: usize) -> Matrix<T> {
        self.reserve.from(0, 0, self.width + slot * self.units)
    }
}

impl<T> Workspace<T> {
    fn elements(&mut self, count: usize) -> *mut T {
        let start = self.used;
        self.used += count.next_multiple_of(64 / size_of::<T>());
        self.first.wrapping_add(start)
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Matrix<T> {
        Matrix::by_rows(self.elements(rows * columns), columns)
    }

    fn sequence(&mut self, layer: &Layer<T>, columns: usize) -> Matrix<T> {
        Matrix { batch_stride: (layer.batch * columns) as isize, ..self.matrix(layer.rows(), columns) }
    }
}

impl<T: Real> Recurrence<T> {
    /// `None` where we have no vector code.
    pub fn new(cell: Cell, backward: bool, isa: Isa) -> Result<Option<Self>, CpuError> {
        let Some(multiplier) = T::multiplier(isa) else { return Ok(None) };
        let formula = if backward { cell.backward(T::DTYPE) } else { cell.forward(T::DTYPE) };
        Ok(Some(Self { cell, multiplier, formula: formula.compile(isa)? }))
    }

    /// Room for a weight of `depth` by `columns`, if it is worth packing.
    fn room(&self, layer: &Layer<T>, depth: usize, columns: usize, workspace: &mut Workspace<T>) -> Option<*mut T> {
        let fewest = if 2 * layer.batch >= TILE_ROWS { FEWEST_PACKED_STEPS } else { FEWEST_THIN_PACKED_STEPS };
        let repays = layer.steps >= fewest;
        repays.then(|| workspace.elements(self.multiplier.packed_length([1, depth, columns])))
    }

    unsafe fn weight(
        &self,
        matrix: Matrix<T>,
        [depth, columns]: [usize; 2],
        room: Option<*mut T>,
        pool: &dyn ThreadPool,
    ) -> Weight<T> {
        // SAFETY: the caller's promise that the matrix and the room are valid.
        let packed = room.map(|room| unsafe { self.multiplier.pack(&matrix, [1, depth, columns], room, pool) });
        Weight { matrix: packed.unwrap_or(matrix), depth, columns, is_packed: packed.is_some() }
    }

    /// `result = left @ weight + addend`, for `rows` rows.
    unsafe fn apply(
        &self,
        weight: &Weight<T>,
        rows: usize,
        [left, result]: [Matrix<T>; 2],
        addend: Option<Matrix<T>>,
        pool: &dyn ThreadPool,
    ) {
        let &Weight { matrix: right, depth, columns, is_packed } = weight;
        let product = Product { batch: 1, rows, columns, depth, left, right, addend, result };
        // SAFETY: the caller's promise.
        unsafe {
            if is_packed { self.multiplier.run_packed(&product, pool) } else { self.multiplier.run(&product, pool) }
        }
    }

    /// Runs the cell on its `named` matrices, and on the gates of each of `groups`.
    unsafe fn run_cell(&self, sides: [usize; 2], named: [Matrix<T>; 4], groups: &[Matrix<T>], pool: &dyn ThreadPool) {
        let mut matrices = SmallVec::<[Matrix<T>; 16]>::from_slice(&named);
        for group in groups {
            matrices.extend((0..self.cell.gates()).map(|gate| group.from(0, 0, gate * sides[1])));
        }
        // SAFETY: the caller's promise.
        unsafe { self.formula.run(sides, &matrices, &[], pool) }
    }

    /// Lets `walk` take some sequences through all steps. Threads share either the sequences, or each step.
    fn for_sequences(
        &self,
        layer: &Layer<T>,
        pool: &dyn ThreadPool,
        walk: &(dyn Fn(Range<usize>, &dyn ThreadPool) + Sync),
    ) {
        let weights = self.cell.gates() * layer.units * layer.width;
        let threads = threads_for([layer.rows(), weights, 1, 1], pool).min(layer.batch);
        let sharing_a_step = threads_for([layer.batch.max(TILE_ROWS), weights, 1, 1], pool);
        let is_near = weights * size_of::<T>() <= NEAR_WEIGHT_BYTES;
        // Threads that share so short a step lose more by meeting after it than they gain.
        if threads <= 1 && weights * size_of::<T>() <= NEAR_WEIGHT_BYTES / 2 {
            return walk(0..layer.batch, &Serial);
        }
        if threads <= 1 || !is_near || threads < sharing_a_step {
            return walk(0..layer.batch, pool);
        }
        for_each_claimed(threads, threads, pool, &|claims| {
            claims.for_each(|index| walk(layer.members(index, threads), &Serial));
        });
    }
}
