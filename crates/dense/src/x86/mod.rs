//! One rectangle of a product.
//!
//! A block of the right matrix is packed to stay in the second-level cache. A few rows of the left matrix at a time
//! then cross it, straight from where they lie, while the block after it is being fetched.

mod pack;
mod tile;
mod vectors;

use std::cell::RefCell;

pub use vectors::{F32x8, F32x16, F64x4, F64x8};

use self::pack::{Prefetcher, pack_columns, pack_rows};
use self::tile::Tile;
use self::vectors::Vector;
use crate::tiling::{Rectangle, TILE_ROWS, share};
use crate::{Matrix, Multiplier, Product};

const BLOCK_DEPTH: usize = 256;
const BLOCK_BYTES: usize = 192 << 10;
/// How many rows of a left matrix that lies by columns are packed together, so that whole cache lines are used.
const PACKED_ROWS: usize = 8 * TILE_ROWS;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> = RefCell::new(vec![Line([0; 64]); (BLOCK_BYTES + PACKED_ROWS * BLOCK_DEPTH * 8) / 64]);
}

pub fn multiplier<V: Vector>() -> Multiplier<V::Element> {
    Multiplier { rectangle: with_scratch::<V>, width: V::TILE_WIDTH }
}

/// # Safety
/// As for [`Multiplier::run`], on a processor that has `V`.
unsafe fn with_scratch<V: Vector>(product: &Product<V::Element>, part: &Rectangle) {
    // SAFETY: the caller's promise.
    SCRATCH.with_borrow_mut(|scratch| unsafe { V::rectangle(product, part, scratch.as_mut_ptr().cast()) });
}

/// Is inlined into [`Vector::rectangle`], which enables the instructions.
///
/// # Safety
/// As for [`with_scratch`], and `scratch` is the thread's.
#[inline(always)]
unsafe fn rectangle<V: Vector>(product: &Product<V::Element>, part: &Rectangle, scratch: *mut V::Element) {
    let (rows, columns, depth) = (part.rows.len(), part.columns.len(), product.depth);
    let (left, right) =
        (product.left.from(part.batch, part.rows.start, 0), product.right.from(part.batch, 0, part.columns.start));
    let corner = |matrix: &Matrix<V::Element>| matrix.from(part.batch, part.rows.start, part.columns.start);
    let (result, addend) = (corner(&product.result), product.addend.as_ref().map(corner));
    let element_bytes = size_of::<V::Element>();
    let layers = depth.div_ceil(BLOCK_DEPTH).max(1);
    let widest = BLOCK_BYTES / element_bytes / depth.div_ceil(layers).max(1) / V::TILE_WIDTH;
    let strips = columns.div_ceil(V::TILE_WIDTH).div_ceil(widest);
    let block =
        |index: usize| (share(depth, 1, index % layers, layers), share(columns, V::TILE_WIDTH, index / layers, strips));
    for index in 0..strips * layers {
        let ((terms, strip), (next_terms, next_strip)) = (block(index), block(index + 1));
        let tiles = rows.div_ceil(TILE_ROWS) * strip.len().div_ceil(V::TILE_WIDTH);
        let next = right.from(0, next_terms.start, next_strip.start);
        let mut prefetcher = Prefetcher::new(&next, next_terms.len(), next_strip.len(), tiles);
        let start = if terms.start == 0 { addend } else { Some(result) };
        let block = Block { packed: scratch, depth: terms.len(), width: strip.len() };
        // SAFETY: the block lies within the right matrix, and `widest` makes it fit its part of the scratch.
        unsafe { pack_columns::<V>(&right.from(0, terms.start, strip.start), block.depth, block.width, scratch) };
        for top in (0..rows).step_by(PACKED_ROWS) {
            let (height, source) = (PACKED_ROWS.min(rows - top), left.from(0, top, terms.start));
            // SAFETY: these rows lie within the left matrix and the result, and the rest of the scratch holds them.
            unsafe {
                let spare = scratch.add(BLOCK_BYTES / element_bytes);
                let source = if source.column_stride == 1 {
                    source
                } else {
                    pack_rows::<V>(&source, height, block.depth, PACKED_ROWS, spare)
                };
                let start = start.map(|matrix| matrix.from(0, top, strip.start));
                block.cross::<V>(&source, height, start, &result.from(0, top, strip.start), &mut prefetcher);
            }
        }
    }
}

/// A packed part of the right matrix.
struct Block<T> {
    packed: *const T,
    depth: usize,
    width: usize,
}

impl<T: Copy> Block<T> {
    /// `result = left @ self + start`, for `height` rows.
    ///
    /// # Safety
    /// All of those elements are valid, and the processor has `V`.
    #[inline(always)]
    unsafe fn cross<V: Vector<Element = T>>(
        &self,
        left: &Matrix<T>,
        height: usize,
        start: Option<Matrix<T>>,
        result: &Matrix<T>,
        prefetcher: &mut Prefetcher,
    ) {
        let across = self.width.div_ceil(V::TILE_WIDTH);
        for row in (0..height).step_by(TILE_ROWS) {
            let below = if left.column_stride == 1 { TILE_ROWS } else { 0 };
            let mut next_rows = Prefetcher::new(&left.from(0, row + TILE_ROWS, 0), below, self.depth, across);
            for column in (0..self.width).step_by(V::TILE_WIDTH) {
                prefetcher.advance();
                next_rows.advance();
                let tile = Tile {
                    left: left.from(0, row, 0),
                    right: self.packed.wrapping_add(column * self.depth),
                    depth: self.depth,
                    start: start.map(|matrix| matrix.from(0, row, column)),
                    result: result.from(0, row, column),
                    rows: TILE_ROWS.min(height - row),
                    columns: V::TILE_WIDTH.min(self.width - column),
                };
                // SAFETY: the caller's promise.
                unsafe { V::tile(&tile) };
            }
        }
    }
}
