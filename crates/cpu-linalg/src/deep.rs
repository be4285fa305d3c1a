//! A small result over a long depth, as the gradient of a narrow layer's weight is.
//!
//! Cutting such a result among threads has each of them read both operands whole. So the depth is cut instead, into slabs
//! that are summed in the end. A thread then reads the rows that it has most likely just written. The slabs follow from
//! the shape alone, so the number of threads changes no bit.

use std::cell::Cell;

use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::Scratch;

use crate::product::NEAR_BYTES;
use crate::tiling::{Rectangle, share, threads_for};
use crate::{Finish, Matrix, Product, Real};

/// With more rows or columns, there is enough of the result to share.
const LONGEST_SIDE: usize = 128;
const SLAB_DEPTH: usize = 256;
const SLABS: std::ops::RangeInclusive<usize> = 4..=32;
/// A shallower step would spend too long on loading and storing its sums.
const SHALLOWEST_STEP: usize = 64;

thread_local!(static PARTIAL_SUMS: Cell<Scratch> = Cell::default());

impl<T> Product<T> {
    /// Whether it is such a product, and each term of both factors lies in a line.
    pub(crate) fn is_deep(&self) -> bool {
        self.batch == 1
            && self.depth >= SLABS.start() * SLAB_DEPTH
            && [self.rows, self.columns].iter().all(|side| (1..=LONGEST_SIDE).contains(side))
            && (self.left.row_stride == 1 || self.rows == 1)
            && self.right.column_stride == 1
    }
}

/// Has `multiply` compute shallow products, each on the thread that calls it.
///
/// # Safety
/// As for [`crate::Multiplier::run_then`], and [`Product::is_deep`] holds.
pub unsafe fn run<T: Real>(
    product: &Product<T>,
    pool: &dyn ThreadPool,
    finish: &Finish,
    multiply: &(dyn Fn(&Product<T>) + Sync),
) {
    let &Product { rows, columns, depth, left, right, .. } = product;
    let slabs = (depth / SLAB_DEPTH).min(*SLABS.end());
    let threads = threads_for([1, rows, columns, depth], pool).min(slabs);
    // Steps whose factors stay in the first-level cache need no packing.
    let pitch = left.column_stride.unsigned_abs().max(right.row_stride.unsigned_abs()).max(1);
    let near = NEAR_BYTES / size_of::<T>() / pitch;
    let longest_step = if near >= SHALLOWEST_STEP { near.min(SLAB_DEPTH) } else { SLAB_DEPTH };
    // Whole cache lines, so that no two threads write to one.
    let room = (rows * columns).next_multiple_of(16);
    Scratch::lend(&PARTIAL_SUMS, slabs * room, |first: *mut T| {
        let sums = Matrix { batch_stride: room as isize, ..Matrix::by_rows(first, columns) };
        pool.run(threads, &|thread| {
            for slab in share(slabs, 1, thread, threads) {
                let (terms, result) = (share(depth, 1, slab, slabs), sums.from(slab, 0, 0));
                let (steps, mut addend) = (terms.len().div_ceil(longest_step), product.addend.filter(|_| slab == 0));
                for step in (0..steps).map(|step| share(terms.len(), 1, step, steps)) {
                    let at = terms.start + step.start;
                    let (left, right) = (left.from(0, 0, at), right.from(0, at, 0));
                    multiply(&Product { depth: step.len(), left, right, addend, result, ..*product });
                    addend = Some(result);
                }
            }
        });
        // SAFETY: the caller's promise, and each slab has written its sums.
        unsafe {
            (1..slabs).for_each(|slab| sums.add([1, rows * columns], &sums.from(slab, 0, 0)));
            product.result.fill([rows, columns], Some(sums));
        }
    });
    finish(&Rectangle { batch: 0, rows: 0..rows, columns: 0..columns });
}
