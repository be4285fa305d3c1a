//! Brings operands near: into the cache, or into the order in which a tile reads them.

use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};

use super::vectors::{Transposable, Vector};
use crate::Matrix;

const LINE: usize = 64;

#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// Fetches a block of a matrix into the second-level cache, in equal instalments.
pub struct Prefetcher {
    run: *const u8,
    run_stride: isize,
    run_bytes: usize,
    runs_left: usize,
    offset: usize,
    instalment: usize,
}

impl Prefetcher {
    /// Past this many lines at once, fetching would stall the work that is meant to hide it.
    const LARGEST_INSTALMENT: usize = 16;

    #[inline(always)]
    pub fn new<T>(matrix: &Matrix<T>, rows: usize, columns: usize, instalments: usize) -> Self {
        let (runs, length, stride) = match (matrix.row_stride, matrix.column_stride) {
            (stride, 1) => (rows, columns, stride),
            (1, stride) => (columns, rows, stride),
            _ => (0, 0, 0),
        };
        let (run_bytes, run_stride) = (length * size_of::<T>(), stride * size_of::<T>() as isize);
        let instalment = (runs * run_bytes.div_ceil(LINE)).div_ceil(instalments.max(1)).min(Self::LARGEST_INSTALMENT);
        Self { run: matrix.first.cast(), run_stride, run_bytes, runs_left: runs, offset: 0, instalment }
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        for _ in 0..self.instalment {
            if self.runs_left == 0 {
                return;
            }
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(self.run.wrapping_add(self.offset).cast()) };
            self.offset += LINE;
            if self.offset >= self.run_bytes {
                (self.run, self.offset) = (self.run.wrapping_offset(self.run_stride), 0);
                self.runs_left -= 1;
            }
        }
    }
}

/// Packs `depth` by `width` elements as panels of [`Vector::TILE_WIDTH`] columns, one after another.
///
/// # Safety
/// Those elements are valid, `packed` has room for whole panels, and the processor has `V`.
#[inline(always)]
pub unsafe fn pack_columns<V: Vector>(from: &Matrix<V::Element>, depth: usize, width: usize, packed: *mut V::Element) {
    let place = |row: usize, column: usize| {
        packed
            .wrapping_add(column / V::TILE_WIDTH * V::TILE_WIDTH * depth + row * V::TILE_WIDTH + column % V::TILE_WIDTH)
    };
    // SAFETY: the caller's promise.
    unsafe {
        if from.column_stride == 1 {
            // A few rows at a time, so that reads run along rows and writes fill whole lines of a panel.
            for top in (0..depth).step_by(8) {
                for column in (0..width).step_by(V::LANES) {
                    let lanes = V::LANES.min(width - column);
                    for row in top..depth.min(top + 8) {
                        V::load_first(from.at(row, 0).add(column), lanes).store(place(row, column));
                    }
                }
            }
            return;
        }
        if !width.is_multiple_of(V::LANES) {
            for row in 0..depth {
                V::zero().store(place(row, width / V::LANES * V::LANES));
            }
        }
        let side = V::Element::SIDE;
        let (deep, wide) = if from.row_stride == 1 { (depth / side * side, width / side * side) } else { (0, 0) };
        for column in (0..wide).step_by(side) {
            for row in (0..deep).step_by(side) {
                V::Element::transpose(from.at(row, column), from.column_stride, place(row, column), V::TILE_WIDTH);
            }
        }
        for column in 0..width {
            for row in if column < wide { deep } else { 0 }..depth {
                *place(row, column) = *from.at(row, column);
            }
        }
    }
}

/// Packs `height` by `depth` elements by columns that are `stride` apart, and returns them as a matrix.
///
/// # Safety
/// Those elements are valid, `packed` has room, `stride` is a multiple of the lanes, and the processor has `V`.
#[inline(always)]
pub unsafe fn pack_rows<V: Vector>(
    from: &Matrix<V::Element>,
    height: usize,
    depth: usize,
    stride: usize,
    packed: *mut V::Element,
) -> Matrix<V::Element> {
    let to = Matrix { first: packed, batch_stride: 0, row_stride: 1, column_stride: stride as isize };
    for column in 0..depth {
        if from.row_stride == 1 {
            for row in (0..height).step_by(V::LANES) {
                prefetch(from.at(row, column + 12));
                // SAFETY: the caller's promise.
                unsafe { V::load_first(from.at(row, column), V::LANES.min(height - row)).store(to.at(row, column)) };
            }
        } else {
            // SAFETY: the caller's promise.
            (0..height).for_each(|row| unsafe { *to.at(row, column) = *from.at(row, column) });
        }
    }
    to
}
