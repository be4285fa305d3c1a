//! A matrix times its own transpose. The result is symmetric, so little more than half of it is computed.

use std::ops::Range;

use firesteel_cpu::ThreadPool;

use crate::tiling::{Rectangle, for_each_claimed, threads_for};
use crate::{Finish, Product};

/// A smaller block on the diagonal is computed whole, as its parts would be too small to multiply at full speed.
const SMALLEST_SIDE: usize = 256;
/// Mirroring an element takes about as long as this many multiplications.
const MIRROR_COST: usize = 64;
/// Blocks begin at multiples of this, and are mirrored in squares of it.
const UNIT: usize = 32;

impl<T: Copy> Product<T> {
    /// Whether its factors are the same elements, and it is large enough to gain by that.
    pub(crate) fn is_gram(&self) -> bool {
        let (left, right) = (self.left, self.right.transposed());
        let is_same = (left.first, left.row_stride, left.column_stride)
            == (right.first, right.row_stride, right.column_stride)
            && (self.batch == 1 || left.batch_stride == right.batch_stride);
        is_same
            && self.addend.is_none()
            && self.rows == self.columns
            && self.rows >= SMALLEST_SIDE
            && self.depth >= 4 * MIRROR_COST
    }
}

/// Has `multiply` compute the blocks on and below the diagonal, and mirrors them.
///
/// # Safety
/// As for [`crate::Multiplier::run_then`], and [`Product::is_gram`] holds.
pub unsafe fn run<T: Copy>(
    product: &Product<T>,
    pool: &dyn ThreadPool,
    finish: &Finish,
    multiply: &dyn Fn(&Product<T>),
) {
    let &Product { batch, rows: side, .. } = product;
    for_each_block(0..side, &|rows, columns| {
        multiply(&Product { batch, ..product.part(&Rectangle { batch: 0, rows, columns }) })
    });

    let (bands, threads) = (side.div_ceil(UNIT), threads_for([batch, side, side, MIRROR_COST / 2], pool));
    let for_each_band = |work: &Finish| {
        for_each_claimed(batch * bands, threads, pool, &|claims| {
            for (batch, top) in claims.map(|index| (index / bands, index % bands * UNIT)) {
                work(&Rectangle { batch, rows: top..side.min(top + UNIT), columns: 0..side });
            }
        });
    };
    for_each_band(&|band| {
        let result = product.result.from(band.batch, 0, 0);
        for first in (band.rows.start..side).step_by(UNIT) {
            for row in band.rows.clone() {
                for column in first.max(row + 1)..side.min(first + UNIT) {
                    // SAFETY: the caller's promise. Each band writes its own rows above the diagonal, and reads below it.
                    unsafe { *result.at(row, column) = *result.at(column, row) };
                }
            }
        }
    });
    // An epilogue may overwrite the result, so it waits until all has been mirrored.
    for_each_band(finish);
}

/// Covers the lower triangle of a square with few, large blocks.
fn for_each_block(side: Range<usize>, work: &dyn Fn(Range<usize>, Range<usize>)) {
    if side.len() < SMALLEST_SIDE {
        return work(side.clone(), side);
    }
    let middle = side.start + (side.len() / 2).next_multiple_of(UNIT);
    for_each_block(side.start..middle, work);
    work(middle..side.end, side.start..middle);
    for_each_block(middle..side.end, work);
}
