//! The innermost loop: a few rows by a few vectors of the result, held in registers over the whole depth.

use super::BAND_STRIDE;
use super::pack::prefetch;
use super::vectors::Vector;
use crate::Matrix;

pub struct Tile<T> {
    /// Rows that are [`BAND_STRIDE`] apart.
    pub left: *const T,
    /// `depth` rows of [`Vector::TILE_WIDTH`] elements, padded with zeros to a whole vector.
    pub right: *const T,
    pub depth: usize,
    /// What the product is added to.
    pub start: Option<Matrix<T>>,
    pub result: Matrix<T>,
    pub rows: usize,
    pub columns: usize,
}

impl<T: Copy> Tile<T> {
    /// Is inlined into [`Vector::tile`], which enables the instructions.
    ///
    /// # Safety
    /// The elements that the tile describes are valid, and the processor has `V`.
    #[inline(always)]
    pub unsafe fn run<V: Vector<Element = T>>(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.rows {
                1 => self.with_rows::<V, 1>(),
                2 => self.with_rows::<V, 2>(),
                3 => self.with_rows::<V, 3>(),
                4 => self.with_rows::<V, 4>(),
                5 => self.with_rows::<V, 5>(),
                _ => self.with_rows::<V, 6>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn with_rows<V: Vector<Element = T>, const ROWS: usize>(&self) {
        // SAFETY: as for `run`.
        unsafe {
            match self.columns.div_ceil(V::LANES) {
                1 => self.with_shape::<V, ROWS, 1>(),
                2 => self.with_shape::<V, ROWS, 2>(),
                _ if const { V::TILE_WIDTH == 2 * V::LANES } => unreachable!("a tile is too wide"),
                3 => self.with_shape::<V, ROWS, 3>(),
                _ => self.with_shape::<V, ROWS, 4>(),
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
    unsafe fn with_shape<V: Vector<Element = T>, const ROWS: usize, const VECTORS: usize>(&self) {
        for row in 0..ROWS {
            for column in (0..VECTORS * V::LANES).step_by(64 / size_of::<T>()) {
                prefetch(self.result.at(row, 0).wrapping_add(column));
            }
        }
        // SAFETY: as for `run`. Only the last vector of a row may be partial, and then its other lanes are masked.
        unsafe {
            let mut sums = [[V::zero(); VECTORS]; ROWS];
            let (mut left, mut right) = (self.left, self.right);
            for _ in 0..self.depth / 4 {
                for _ in 0..4 {
                    accumulate(&mut sums, &mut left, &mut right);
                }
            }
            for _ in 0..self.depth % 4 {
                accumulate(&mut sums, &mut left, &mut right);
            }
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let (column, mut sum) = (vector * V::LANES, sums[row][vector]);
                    let lanes = if vector + 1 < VECTORS { V::LANES } else { self.columns - column };
                    if let Some(start) = &self.start {
                        sum = sum.add(V::load_first(start.at(row, 0).add(column), lanes));
                    }
                    sum.store_first(self.result.at(row, 0).add(column), lanes);
                }
            }
        }
    }
}

/// Adds one term to every sum, and moves on to the next.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
unsafe fn accumulate<V: Vector, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    left: &mut *const V::Element,
    right: &mut *const V::Element,
) {
    // SAFETY: as for `Tile::run`.
    unsafe {
        let mut across = [V::zero(); VECTORS];
        for vector in 0..VECTORS {
            across[vector] = V::load(right.add(vector * V::LANES));
        }
        for row in 0..ROWS {
            let factor = V::splat(left.add(row * BAND_STRIDE));
            for vector in 0..VECTORS {
                sums[row][vector] = factor.mul_add(across[vector], sums[row][vector]);
            }
        }
    }
    *left = left.wrapping_add(1);
    *right = right.wrapping_add(V::TILE_WIDTH);
}
