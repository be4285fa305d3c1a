//! One rectangle of a product, by register tiles.
//!
//! A block of the right matrix stays in the second-level cache. Bands of the left matrix cross it in turn, tile by
//! tile, while the next band and the next block are being fetched.

use std::ops::Range;

use super::pack::pack;
use super::prefetch::Prefetcher;
use super::tile::{THIN_ROWS, cover, instalments};
use super::vectors::Vector;
use super::{BAND_ROWS, BAND_STRIDE, BLOCK_DEPTH, band_scratch, block_bytes, scratch};
use crate::product::{Finish, Right, SMALL_BLOCK};
use crate::tiling::{Rectangle, share};
use crate::{Matrix, Product};

/// As many rows of a matrix as the processor fetches side by side on its own.
const STREAMED_DEPTH: usize = 8;
/// How many rows a panel is given before the next has its turn.
const ROWS_OF_A_TURN: usize = 8;

/// A right matrix cut into strips of columns, and each strip into layers of terms, so that a block fits the scratch.
pub struct Blocks {
    sides: [usize; 2],
    tile_width: usize,
    layers: usize,
    strips: usize,
}

impl Blocks {
    #[inline(always)]
    pub fn new<V: Vector>(sides @ [depth, columns]: [usize; 2], [deepest, widest]: [usize; 2]) -> Self {
        let layers = depth.div_ceil(deepest).max(1);
        let fitting = block_bytes() / size_of::<V::Element>() / depth.div_ceil(layers).max(1);
        let strips = columns.div_ceil(V::TILE_WIDTH).div_ceil(fitting.min(widest) / V::TILE_WIDTH);
        Self { sides, tile_width: V::TILE_WIDTH, layers, strips }
    }

    pub fn count(&self) -> usize {
        self.layers * self.strips
    }

    /// The terms and the columns of a block. The one after the last has no columns.
    #[inline(always)]
    pub fn span(&self, index: usize) -> (Range<usize>, Range<usize>) {
        let &Self { sides: [depth, columns], tile_width, layers, strips } = self;
        (share(depth, 1, index % layers, layers), share(columns, tile_width, index / layers, strips))
    }
}

/// Computes `product`, which is `part` of a larger one.
///
/// # Safety
/// As for [`crate::Multiplier::run`], on a processor that has `V`.
pub unsafe fn multiply<V: Vector>(
    product: &Product<V::Element>,
    packs_left: bool,
    source: Right,
    part: &Rectangle,
    finish: Option<&Finish>,
) {
    let &Product { rows, columns, depth, left, right, addend, result, .. } = product;
    let room = block_bytes() / size_of::<V::Element>();
    let (largest @ [deepest, _], fetches) = match source {
        Right::Near => ([BLOCK_DEPTH, usize::MAX], false),
        // With so little to compute, our prefetches would only get in the way of the processor's own.
        Right::Streamed if rows <= THIN_ROWS => ([STREAMED_DEPTH, usize::MAX], false),
        Right::Packed if rows <= THIN_ROWS => ([BLOCK_DEPTH, usize::MAX], false),
        Right::Streamed | Right::Trickled => (SMALL_BLOCK, true),
        Right::Copied | Right::Packed => ([BLOCK_DEPTH, usize::MAX], true),
    };
    if !packs_left && depth <= deepest && depth * columns.next_multiple_of(V::TILE_WIDTH) <= room && rows <= BAND_ROWS {
        // SAFETY: the caller's promise, and the block fits the scratch.
        unsafe {
            let right = block::<V>(source, right, depth, columns);
            cover::<V, false>(&Product { right, ..*product }, &mut [Prefetcher::IDLE; 2]);
        }
        return finish.into_iter().for_each(|finish| finish(part));
    }

    let (band, blocks) = (band_scratch(), Blocks::new::<V>([depth, columns], largest));
    for index in 0..blocks.count() {
        let ((terms, strip), (next_terms, next_strip)) = (blocks.span(index), blocks.span(index + 1));
        let turns = |rows: usize| instalments::<V>([rows, terms.len(), strip.len()]);
        let mut ahead = [Prefetcher::IDLE; 2];
        let next = right.from(0, next_terms.start, next_strip.start);
        if source == Right::Packed && fetches {
            let panels = Matrix { row_stride: next.column_stride * V::TILE_WIDTH as isize, column_stride: 1, ..next };
            let count = next_strip.len().div_ceil(V::TILE_WIDTH);
            ahead[0] = Prefetcher::new(&panels, count, next_terms.len() * V::TILE_WIDTH, turns(rows));
        } else if fetches {
            ahead[0] = Prefetcher::new(&next, next_terms.len(), next_strip.len(), turns(rows));
        }
        let start = if terms.start == 0 { addend } else { Some(result) };
        // SAFETY: the block lies within the right matrix, and fits the scratch.
        let block = unsafe { block::<V>(source, right.from(0, terms.start, strip.start), terms.len(), strip.len()) };
        for top in (0..rows).step_by(BAND_ROWS) {
            let height = BAND_ROWS.min(rows - top);
            if fetches && source != Right::Streamed {
                let (top, terms) = if top + height < rows { (top + height, &terms) } else { (0, &next_terms) };
                let next = left.from(0, top, terms.start);
                ahead[1] = Prefetcher::new(&next, BAND_ROWS.min(rows - top), terms.len(), turns(height));
            }
            let place = |matrix: &Matrix<V::Element>| matrix.from(0, top, strip.start);
            let patch = Product {
                batch: 1,
                rows: height,
                columns: strip.len(),
                depth: terms.len(),
                left: left.from(0, top, terms.start),
                right: block,
                addend: start.as_ref().map(place),
                result: place(&result),
            };
            // SAFETY: the patch lies within the operands and what was packed, and the rest of the scratch holds a band.
            unsafe {
                if packs_left {
                    V::pack_rows(&patch.left, height, terms.len(), band.first, BAND_STRIDE);
                    cover::<V, true>(&Product { left: band, ..patch }, &mut ahead);
                } else {
                    cover::<V, false>(&patch, &mut ahead);
                }
            }
            if let Some(finish) = finish.filter(|_| terms.end == depth) {
                finish(&part.within(top..top + height, strip.clone()));
            }
        }
    }
}

/// A block of the right matrix, ready for tiles.
#[inline(always)]
unsafe fn block<V: Vector>(source: Right, from: Matrix<V::Element>, depth: usize, width: usize) -> Matrix<V::Element> {
    if !matches!(source, Right::Copied | Right::Trickled) {
        return from;
    }
    let first = scratch();
    // SAFETY: the caller's promise that the block is valid and fits.
    unsafe { V::pack_panels(&from, depth, width, first) };
    Matrix { first, batch_stride: 0, row_stride: V::TILE_WIDTH as isize, column_stride: depth as isize }
}

/// Packs a block as panels of [`Vector::TILE_WIDTH`] columns, one after another.
#[inline(always)]
pub unsafe fn pack_panels<V: Vector>(from: &Matrix<V::Element>, depth: usize, width: usize, to: *mut V::Element) {
    let place =
        |row, column| to.wrapping_add((column / V::TILE_WIDTH * depth + row) * V::TILE_WIDTH + column % V::TILE_WIDTH);
    // Panels may all begin in one cache set, where a row for each in turn would evict the others.
    let whole = if from.column_stride == 1 { width / V::TILE_WIDTH * V::TILE_WIDTH } else { 0 };
    for top in (0..depth).step_by(ROWS_OF_A_TURN) {
        for first in (0..whole).step_by(V::TILE_WIDTH) {
            let (source, target) = (from.at(top, 0).wrapping_add(first), place(top, first));
            for row in 0..ROWS_OF_A_TURN.min(depth - top) {
                let (source, target) =
                    (source.wrapping_offset(row as isize * from.row_stride), target.wrapping_add(row * V::TILE_WIDTH));
                for column in (0..V::TILE_WIDTH).step_by(V::LANES) {
                    // SAFETY: the caller's promise, as for `pack`.
                    unsafe { V::load(source.add(column)).store(target.add(column)) };
                }
            }
        }
    }
    // SAFETY: the caller's promise, as for `pack`.
    unsafe {
        pack::<V>(&from.from(0, 0, whole), depth, width - whole, V::TILE_WIDTH, |row, column| {
            place(row, whole + column)
        })
    }
}
