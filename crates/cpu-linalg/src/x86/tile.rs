//! The innermost loop: a few rows by a few vectors of the result, held in registers over the whole depth.

use super::BAND_STRIDE;
use super::prefetch::{Prefetcher, prefetch};
use super::vectors::Vector;
use crate::Product;
use crate::tiling::TILE_ROWS;

/// So few rows make too few sums to keep the multipliers busy, unless their tiles are wider.
pub const THIN_ROWS: usize = TILE_ROWS / 2;
/// The prefetchers advance once in this many terms. A tile's whole share at once would fill the queue of misses.
const STRETCH: usize = 8;

/// How often the prefetchers advance in a patch of these rows, terms and columns.
#[inline(always)]
pub fn instalments<V: Vector>([rows, depth, columns]: [usize; 3]) -> usize {
    rows.div_ceil(TILE_ROWS) * depth.div_ceil(STRETCH) * columns.div_ceil(V::TILE_WIDTH)
}

/// Covers a patch with tiles, and lets the prefetchers advance meanwhile. Its right matrix need only locate the
/// columns at which tiles begin, and those of one tile are contiguous.
///
/// If `PACKED`, the left matrix has contiguous rows that are [`BAND_STRIDE`] apart, and the right one is in panels.
///
/// # Safety
/// The elements of the patch are valid, and the processor has `V`.
pub unsafe fn cover<V: Vector, const PACKED: bool>(patch: &Product<V::Element>, ahead: &mut [Prefetcher; 2]) {
    for top in (0..patch.rows).step_by(TILE_ROWS) {
        // SAFETY: the caller's promise.
        unsafe {
            match patch.rows - top {
                1 => cover_rows::<V, PACKED, 1>(patch, top, ahead),
                2 => cover_rows::<V, PACKED, 2>(patch, top, ahead),
                3 => cover_rows::<V, PACKED, 3>(patch, top, ahead),
                4 => cover_rows::<V, PACKED, 4>(patch, top, ahead),
                5 => cover_rows::<V, PACKED, 5>(patch, top, ahead),
                _ => cover_rows::<V, PACKED, TILE_ROWS>(patch, top, ahead),
            }
        }
    }
}

#[inline(always)]
unsafe fn cover_rows<V: Vector, const PACKED: bool, const ROWS: usize>(
    patch: &Product<V::Element>,
    top: usize,
    ahead: &mut [Prefetcher; 2],
) {
    let mut done = 0;
    if const { !PACKED && ROWS <= THIN_ROWS } && patch.right.column_stride == 1 {
        let width = if ROWS == 1 { 8 } else { 4 } * V::LANES;
        while done + width <= patch.columns {
            // SAFETY: as for `cover`.
            unsafe {
                if ROWS == 1 {
                    V::tile::<false, 1, 8>(patch, top, done, ahead);
                } else {
                    V::tile::<false, ROWS, 4>(patch, top, done, ahead);
                }
            }
            done += width;
        }
    }
    for first in (done..patch.columns).step_by(V::TILE_WIDTH) {
        // SAFETY: as for `cover`.
        unsafe {
            match (patch.columns - first).div_ceil(V::LANES) {
                1 => V::tile::<PACKED, ROWS, 1>(patch, top, first, ahead),
                _ if const { V::TILE_WIDTH == 2 * V::LANES } => V::tile::<PACKED, ROWS, 2>(patch, top, first, ahead),
                2 => V::tile::<PACKED, ROWS, 2>(patch, top, first, ahead),
                3 => V::tile::<PACKED, ROWS, 3>(patch, top, first, ahead),
                _ => V::tile::<PACKED, ROWS, 4>(patch, top, first, ahead),
            }
        }
    }
}

/// The tile whose corner is at row `top` and column `first`. Is inlined into [`Vector::tile`], which enables the
/// instructions.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
pub unsafe fn tile<V: Vector, const PACKED: bool, const ROWS: usize, const VECTORS: usize>(
    patch: &Product<V::Element>,
    top: usize,
    first: usize,
    ahead: &mut [Prefetcher; 2],
) {
    let &Product { depth, left, right, .. } = patch;
    let last_lanes = V::LANES.min(patch.columns - first - (VECTORS - 1) * V::LANES);
    let result = |row: usize| patch.result.at(top + row, 0).wrapping_add(first);
    let mut terms = Terms {
        left: left.at(top, 0),
        right: right.at(0, first),
        left_rows: if PACKED { BAND_STRIDE as isize } else { left.row_stride },
        left_step: if PACKED { 1 } else { left.column_stride },
        right_step: if PACKED { V::TILE_WIDTH as isize } else { right.row_stride },
    };
    for row in 0..ROWS {
        for column in (0..VECTORS * V::LANES).step_by(64 / size_of::<V::Element>()) {
            prefetch(result(row).wrapping_add(column));
        }
    }
    // SAFETY: as for `cover`. Only the last vector of a row may be partial. Panels are padded, and elsewhere its other
    // lanes are masked.
    unsafe {
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        if PACKED || last_lanes == V::LANES {
            // A large tile needs no unrolling, and beside a second loop the compiler may spill its sums.
            let unrolled = if const { ROWS * VECTORS > 2 * TILE_ROWS } {
                1
            } else if PACKED {
                4
            } else {
                2
            };
            let mut rounds = depth / unrolled;
            while rounds > 0 {
                ahead.iter_mut().for_each(Prefetcher::advance);
                let stretch = rounds.min(STRETCH / unrolled);
                for _ in 0..stretch {
                    for _ in 0..unrolled {
                        terms.add_next(&mut sums, V::LANES);
                    }
                }
                rounds -= stretch;
            }
            for _ in 0..depth % unrolled {
                terms.add_next(&mut sums, V::LANES);
            }
        } else {
            for _ in 0..depth {
                terms.add_next(&mut sums, last_lanes);
            }
        }
        let lanes = |vector: usize| if vector + 1 < VECTORS { V::LANES } else { last_lanes };
        if let Some(addend) = &patch.addend {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let start = V::load_first(addend.at(top + row, 0).add(first + vector * V::LANES), lanes(vector));
                    sums[row][vector] = sums[row][vector].add(start);
                }
            }
        }
        let (corner, stride) = (result(0), patch.result.row_stride);
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                sums[row][vector]
                    .store_first(corner.offset(row as isize * stride).add(vector * V::LANES), lanes(vector));
            }
        }
    }
}

/// The factors of the terms that a tile has yet to add.
struct Terms<T> {
    left: *const T,
    right: *const T,
    left_rows: isize,
    left_step: isize,
    right_step: isize,
}

impl<T> Terms<T> {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
    unsafe fn add_next<V: Vector<Element = T>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        sums: &mut [[V; VECTORS]; ROWS],
        last_lanes: usize,
    ) {
        // SAFETY: as for `cover`.
        unsafe {
            let mut across = [V::zero(); VECTORS];
            for vector in 0..VECTORS {
                let lanes = if vector + 1 < VECTORS { V::LANES } else { last_lanes };
                across[vector] = V::load_first(self.right.add(vector * V::LANES), lanes);
            }
            for row in 0..ROWS {
                let factor = V::splat(self.left.offset(row as isize * self.left_rows));
                for vector in 0..VECTORS {
                    sums[row][vector] = factor.mul_add(across[vector], sums[row][vector]);
                }
            }
        }
        self.left = self.left.wrapping_offset(self.left_step);
        self.right = self.right.wrapping_offset(self.right_step);
    }
}

/// As many independent multiplications as a tile has, with no memory involved. Returns the count of operations.
#[inline(always)]
pub unsafe fn spin<V: Vector>(rounds: usize) -> usize {
    // SAFETY: the caller's promise that the processor has `V`.
    unsafe {
        let (mut sums, factor) = std::hint::black_box(([V::zero(); 2 * TILE_ROWS], V::zero()));
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = factor.mul_add(factor, *sum);
            }
        }
        2 * V::LANES * std::hint::black_box(sums).len() * rounds
    }
}
