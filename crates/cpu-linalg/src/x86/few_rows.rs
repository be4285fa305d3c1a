//! A few dozen rows times a column-major matrix, as in a linear layer on a short sequence.
//!
//! Packing that matrix would take almost as long as multiplying by it. So the factors change roles: the rows are packed
//! to lie along the lanes, and the matrix is read once, in place, a broadcast at a time. A tile fetches the next one's
//! columns as it goes, a line every few multiplications, which hides the time that memory takes.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::scratch::Scratch;

use super::BLOCK_DEPTH;
use super::prefetch::prefetch;
use super::vectors::Vector;
use crate::Matrix;
use crate::tiling::share;

/// The columns whose sums are completed together: whole tiles and whole vectors, at any width.
const STRIP: usize = 96;
/// The packed rows of a layer stay in the second-level cache while a strip's tiles pass them.
const LAYER_BYTES: usize = 384 << 10;

/// Gives `deliver` the sums of each strip of columns, row-major.
///
/// # Safety
/// Both factors have these sides, none of which is 0, `right` has a row stride of 1, and the processor has `V`.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(
    [left, right]: [&Matrix<V::Element>; 2],
    [rows, depth, columns]: [usize; 3],
    mut deliver: impl FnMut(&Matrix<V::Element>, Range<usize>),
) {
    thread_local!(static KEPT: Cell<Scratch> = Cell::default());
    let pitch = rows.next_multiple_of(V::LANES);
    let (tile_columns, most_vectors) = if V::TILE_WIDTH > 2 * V::LANES { (8, 3) } else { (6, 2) };
    let panel_count = pitch.div_ceil(most_vectors * V::LANES);
    let panels = || (0..panel_count).map(|index| share(pitch, V::LANES, index, panel_count));
    let layers = (depth * pitch * size_of::<V::Element>()).div_ceil(LAYER_BYTES).min(depth.div_ceil(BLOCK_DEPTH));
    let layer = |index| share(depth, line::<V>(), index, layers);

    // SAFETY: the caller's promise, and the scratch holds the panels and a strip's sums in both orders.
    Scratch::lend(&KEPT, (depth + 2 * STRIP) * pitch, |packed: *mut V::Element| unsafe {
        let sums = Matrix::by_rows(packed.add(depth * pitch), pitch);
        let turned = Matrix::by_rows(sums.at(STRIP, 0), STRIP);
        for lanes in panels() {
            let (from, height) = (left.from(0, lanes.start, 0).transposed(), lanes.end.min(rows) - lanes.start);
            V::pack_rows(&from, depth, height, packed.add(lanes.start * depth), lanes.len());
        }
        for start in (0..columns).step_by(STRIP) {
            let end = columns.min(start + STRIP);
            for index in 0..layers {
                let terms = layer(index);
                let after_layer =
                    if index + 1 < layers { right.at(terms.end, start) } else { right.at(0, start + STRIP) };
                for first in (start..end).step_by(tile_columns) {
                    let after = first + tile_columns;
                    let next = if after < end { right.at(terms.start, after) } else { after_layer };
                    for lanes in panels() {
                        let tile = Tile {
                            right: right.from(0, terms.start, first),
                            columns: tile_columns.min(end - first),
                            next,
                            panel: packed.add(lanes.start * depth + terms.start * lanes.len()),
                            depth: terms.len(),
                            sums: sums.from(0, first - start, lanes.start),
                            continues: index > 0,
                        };
                        match (tile_columns, lanes.len() / V::LANES) {
                            (8, 1) => tile.run::<V, 8, 1>(),
                            (8, 2) => tile.run::<V, 8, 2>(),
                            (8, _) => tile.run::<V, 8, 3>(),
                            (_, 1) => tile.run::<V, 6, 1>(),
                            (_, _) => tile.run::<V, 6, 2>(),
                        }
                    }
                }
            }
            V::pack_rows(&sums.transposed(), rows, end - start, turned.first, STRIP);
            deliver(&turned, start..end);
        }
    });
}

/// The terms in a cache line.
const fn line<V: Vector>() -> usize {
    64 / size_of::<V::Element>()
}

/// A few columns of the right matrix times one panel of rows.
struct Tile<T> {
    right: Matrix<T>,
    /// A tile with room for more repeats the last of them.
    columns: usize,
    /// Where the tile after this one begins in the right matrix.
    next: *mut T,
    panel: *mut T,
    depth: usize,
    /// It has a row for each column of the tile.
    sums: Matrix<T>,
    continues: bool,
}

#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
impl<T> Tile<T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Element = T>, const COLUMNS: usize, const VECTORS: usize>(&self) {
        // Sums restart as often as those of other products, so they are as accurate.
        for start in (0..self.depth).step_by(BLOCK_DEPTH) {
            let terms = start..self.depth.min(start + BLOCK_DEPTH);
            // SAFETY: as for `multiply`.
            unsafe { enabled!(V, self.add_terms::<V, COLUMNS, VECTORS>(terms)) };
        }
    }

    #[inline(always)]
    unsafe fn add_terms<V: Vector<Element = T>, const COLUMNS: usize, const VECTORS: usize>(
        &self,
        terms: Range<usize>,
    ) {
        let columns: [_; COLUMNS] = std::array::from_fn(|column| self.right.at(0, column.min(self.columns - 1)));
        let (stride, step) = (self.right.column_stride, line::<V>() / 8);
        // SAFETY: as for `multiply`.
        unsafe {
            // One vector of rows makes too few sums to keep the multipliers busy, so alternate terms have their own.
            let alternates = const { VECTORS == 1 && COLUMNS == 8 };
            let (mut sums, mut others) = ([[V::zero(); VECTORS]; COLUMNS], [[V::zero(); VECTORS]; COLUMNS]);
            let whole = terms.start + terms.len() / line::<V>() * line::<V>();
            for first in (terms.start..whole).step_by(line::<V>()) {
                let mut ahead = self.next.wrapping_add(first);
                // Fetching the lines of all columns at once would fill the queue of misses.
                for turn in 0..std::hint::black_box(8) {
                    if turn < COLUMNS {
                        prefetch(ahead);
                    }
                    ahead = ahead.wrapping_offset(stride);
                    for at in 0..step {
                        let sums = if alternates && at == 1 { &mut others } else { &mut sums };
                        self.add_term(sums, &columns, first + turn * step + at);
                    }
                }
            }
            for term in whole..terms.end {
                self.add_term(&mut sums, &columns, term);
            }
            for column in 0..COLUMNS {
                for vector in 0..VECTORS {
                    let (sum, to) = (sums[column][vector], self.sums.at(column, 0).add(vector * V::LANES));
                    let sum = if alternates { sum.add(others[column][vector]) } else { sum };
                    if self.continues || terms.start > 0 { sum.add(V::load(to)) } else { sum }.store(to);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn add_term<V: Vector<Element = T>, const COLUMNS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[V; VECTORS]; COLUMNS],
        columns: &[*mut T; COLUMNS],
        term: usize,
    ) {
        // SAFETY: as for `multiply`.
        unsafe {
            let mut rows = [V::zero(); VECTORS];
            for vector in 0..VECTORS {
                rows[vector] = V::load(self.panel.add((term * VECTORS + vector) * V::LANES));
            }
            for column in 0..COLUMNS {
                let factor = V::splat(columns[column].add(term));
                for vector in 0..VECTORS {
                    sums[column][vector] = factor.mul_add(rows[vector], sums[column][vector]);
                }
            }
        }
    }
}
