//! One rectangle of a product.
//!
//! A block of the right matrix is packed to stay in the second-level cache. Bands of the left matrix are packed in
//! turn and cross it, tile by tile, while the next band and the next block are being fetched.

mod pack;
mod tile;
mod vectors;

use std::cell::RefCell;

pub use vectors::{F32x8, F32x16, F64x4, F64x8};

use self::pack::{Prefetcher, pack};
use self::tile::Tile;
use self::vectors::Vector;
use crate::tiling::{Rectangle, TILE_ROWS, share};
use crate::{Matrix, Multiplier, Product};

const BLOCK_DEPTH: usize = 256;
const BLOCK_BYTES: usize = 192 << 10;
/// Enough that a left matrix which lies by columns is read in whole cache lines.
const BAND_ROWS: usize = 8 * TILE_ROWS;
/// Not a power of two, so that the rows of a band fall into different cache sets.
const BAND_STRIDE: usize = BLOCK_DEPTH + 16;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> =
        RefCell::new(vec![Line([0; 64]); (BLOCK_BYTES + BAND_ROWS * BAND_STRIDE * size_of::<f64>()) / 64]);
}

pub fn multiplier<V: Vector>() -> Multiplier<V::Element> {
    Multiplier { rectangle: rectangle::<V>, width: V::TILE_WIDTH }
}

/// # Safety
/// As for [`Multiplier::run`], on a processor that has `V`.
unsafe fn rectangle<V: Vector>(product: &Product<V::Element>, part: &Rectangle) {
    let scratch: *mut V::Element = SCRATCH.with_borrow_mut(|scratch| scratch.as_mut_ptr().cast());
    let (block, band) = (scratch, scratch.wrapping_byte_add(BLOCK_BYTES));
    let (rows, columns, depth) = (part.rows.len(), part.columns.len(), product.depth);
    let (left, right) =
        (product.left.from(part.batch, part.rows.start, 0), product.right.from(part.batch, 0, part.columns.start));
    let corner = |matrix: &Matrix<V::Element>| matrix.from(part.batch, part.rows.start, part.columns.start);
    let (result, addend) = (corner(&product.result), product.addend.as_ref().map(corner));

    let layers = depth.div_ceil(BLOCK_DEPTH).max(1);
    let widest = BLOCK_BYTES / size_of::<V::Element>() / depth.div_ceil(layers).max(1) / V::TILE_WIDTH;
    let strips = columns.div_ceil(V::TILE_WIDTH).div_ceil(widest);
    let span =
        |index: usize| (share(depth, 1, index % layers, layers), share(columns, V::TILE_WIDTH, index / layers, strips));
    for index in 0..strips * layers {
        let ((terms, strip), (next_terms, next_strip)) = (span(index), span(index + 1));
        let tiles = |rows: usize| rows.div_ceil(TILE_ROWS) * strip.len().div_ceil(V::TILE_WIDTH);
        let next = right.from(0, next_terms.start, next_strip.start);
        let mut next_block = Prefetcher::new(&next, next_terms.len(), next_strip.len(), tiles(rows));
        let start = if terms.start == 0 { addend } else { Some(result) };
        // SAFETY: the block lies within the right matrix, and `widest` makes it fit its part of the scratch.
        unsafe { V::pack_block(&right.from(0, terms.start, strip.start), terms.len(), strip.len(), block) };
        for top in (0..rows).step_by(BAND_ROWS) {
            let height = BAND_ROWS.min(rows - top);
            let (next_top, next_terms) = if top + height < rows { (top + height, &terms) } else { (0, &next_terms) };
            let next = left.from(0, next_top, next_terms.start);
            let mut next_band = Prefetcher::new(&next, BAND_ROWS.min(rows - next_top), next_terms.len(), tiles(height));
            // SAFETY: the band lies within the left matrix, and the rest of the scratch holds it.
            unsafe { V::pack_band(&left.from(0, top, terms.start), height, terms.len(), band) };
            for row in (0..height).step_by(TILE_ROWS) {
                for column in (0..strip.len()).step_by(V::TILE_WIDTH) {
                    next_block.advance();
                    next_band.advance();
                    let place = |matrix: &Matrix<V::Element>| matrix.from(0, top + row, strip.start + column);
                    let tile = Tile {
                        left: band.wrapping_add(row * BAND_STRIDE),
                        right: block.wrapping_add(column * terms.len()),
                        depth: terms.len(),
                        start: start.as_ref().map(place),
                        result: place(&result),
                        rows: TILE_ROWS.min(height - row),
                        columns: V::TILE_WIDTH.min(strip.len() - column),
                    };
                    // SAFETY: the tile lies within what was packed, the addend and the result.
                    unsafe { V::tile(&tile) };
                }
            }
        }
    }
}

/// Packs a block as panels of [`Vector::TILE_WIDTH`] columns, one after another.
#[inline(always)]
unsafe fn pack_block<V: Vector>(from: &Matrix<V::Element>, depth: usize, width: usize, to: *mut V::Element) {
    let place =
        |row, column| to.wrapping_add((column / V::TILE_WIDTH * depth + row) * V::TILE_WIDTH + column % V::TILE_WIDTH);
    // SAFETY: the caller's promise, as for `pack`.
    unsafe { pack::<V>(from, depth, width, V::TILE_WIDTH, place) }
}

#[inline(always)]
unsafe fn pack_band<V: Vector>(from: &Matrix<V::Element>, height: usize, depth: usize, to: *mut V::Element) {
    // SAFETY: the caller's promise, as for `pack`.
    unsafe { pack::<V>(from, height, depth, BAND_STRIDE, |row, column| to.wrapping_add(row * BAND_STRIDE + column)) }
}
