//! A few rows times a matrix that lies by columns, as in a linear layer's inference. The matrix is read once, in place.

use super::prefetch::prefetch;
use super::vectors::Vector;
use super::{LEAST_BLOCK_BYTES, scratch};
use crate::tiling::share;
use crate::{Matrix, Product};

/// With four columns, the sums of this many rows fill the registers.
const ROWS_AT_ONCE: usize = 3;
const COLUMNS_AT_ONCE: usize = 4;
/// The columns of a layer this deep stay near while the rows pass them.
const LAYER_BYTES: usize = 8 << 10;

/// Is inlined into [`Vector::dots`], which enables the instructions.
///
/// # Safety
/// As for [`crate::Multiplier::run`], on a processor that has `V`. The right matrix has a row stride of 1. The rows of the result need not be contiguous.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(product: &Product<V::Element>) {
    // Each row of a layer is whole cache lines, and all of them fit the scratch.
    let deepest = LAYER_BYTES.min(LEAST_BLOCK_BYTES / product.rows / 64 * 64) / size_of::<V::Element>();
    let layers = product.depth.div_ceil(deepest).max(1);
    for index in 0..layers {
        let terms = share(product.depth, V::LANES, index, layers);
        let mut layer = Product {
            depth: terms.len(),
            left: product.left.from(0, 0, terms.start),
            right: product.right.from(0, terms.start, 0),
            addend: if index == 0 { product.addend } else { Some(product.result) },
            ..*product
        };
        // SAFETY: the caller's promise, and the scratch holds the layer's rows.
        unsafe {
            if layer.left.column_stride != 1 {
                let (first, stride) = (scratch(), layer.depth.next_multiple_of(V::LANES));
                V::pack_rows(&layer.left, layer.rows, layer.depth, first, stride);
                layer.left = Matrix::by_rows(first, stride);
            }
            let whole = layer.columns / COLUMNS_AT_ONCE * COLUMNS_AT_ONCE;
            for column in (0..whole).step_by(COLUMNS_AT_ONCE) {
                columns::<V, COLUMNS_AT_ONCE>(&layer, column);
            }
            for column in whole..layer.columns {
                columns::<V, 1>(&layer, column);
            }
        }
    }
}

#[inline(always)]
unsafe fn columns<V: Vector, const COLUMNS: usize>(layer: &Product<V::Element>, column: usize) {
    for row in (0..layer.rows).step_by(ROWS_AT_ONCE) {
        // SAFETY: as for `multiply`.
        unsafe {
            match layer.rows - row {
                1 => dots::<V, 1, COLUMNS>(layer, row, column),
                2 => dots::<V, 2, COLUMNS>(layer, row, column),
                _ => dots::<V, ROWS_AT_ONCE, COLUMNS>(layer, row, column),
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
unsafe fn dots<V: Vector, const ROWS: usize, const COLUMNS: usize>(
    layer: &Product<V::Element>,
    top: usize,
    first: usize,
) {
    let lefts: [_; ROWS] = std::array::from_fn(|row| layer.left.at(top + row, 0));
    let rights: [_; COLUMNS] = std::array::from_fn(|column| layer.right.at(0, first + column));
    let (line, ahead) = (64 / size_of::<V::Element>(), 2 * COLUMNS as isize * layer.right.column_stride);
    // Each group of rows that passes these columns fetches its share of later ones, so that memory is never idle.
    let passes = layer.rows.div_ceil(ROWS_AT_ONCE);
    let (mut next, pace) = (ahead + (top / ROWS_AT_ONCE * layer.depth / passes) as isize, line.div_ceil(passes));
    // SAFETY: as for `multiply`. Lanes past the depth are masked.
    unsafe {
        let mut sums = [[V::zero(); COLUMNS]; ROWS];
        let lines = layer.depth / line * line;
        for term in (0..lines).step_by(line) {
            rights.iter().for_each(|right| prefetch(right.wrapping_offset(next)));
            next += pace as isize;
            for vector in 0..line / V::LANES {
                accumulate(&mut sums, &lefts, &rights, term + vector * V::LANES, V::LANES);
            }
        }
        for term in (lines..layer.depth).step_by(V::LANES) {
            accumulate(&mut sums, &lefts, &rights, term, V::LANES.min(layer.depth - term));
        }
        for row in 0..ROWS {
            for column in 0..COLUMNS {
                let (sum, row, column) = (sums[row][column].total(), top + row, first + column);
                *layer.result.at(row, column) = layer.addend.map_or(sum, |addend| sum + *addend.at(row, column));
            }
        }
    }
}

#[inline(always)]
unsafe fn accumulate<V: Vector, const ROWS: usize, const COLUMNS: usize>(
    sums: &mut [[V; COLUMNS]; ROWS],
    lefts: &[*mut V::Element; ROWS],
    rights: &[*mut V::Element; COLUMNS],
    term: usize,
    lanes: usize,
) {
    // SAFETY: as for `multiply`.
    unsafe {
        let mut factors = [V::zero(); ROWS];
        for row in 0..ROWS {
            factors[row] = V::load_first(lefts[row].add(term), lanes);
        }
        for column in 0..COLUMNS {
            let right = V::load_first(rights[column].add(term), lanes);
            for row in 0..ROWS {
                sums[row][column] = factors[row].mul_add(right, sums[row][column]);
            }
        }
    }
}
