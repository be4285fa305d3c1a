//! Copies operands into the order in which a tile reads them.

use super::vectors::{Transposable, Vector};
use crate::Matrix;

/// Copies each of `rows` by `columns` elements to its `place`, padding rows with zeros to a whole vector. Within a
/// vector's width, places must form a matrix whose rows are contiguous and `stride` apart.
///
/// # Safety
/// Those elements and places are valid, and the processor has `V`.
#[inline(always)]
pub unsafe fn pack<V: Vector>(
    from: &Matrix<V::Element>,
    rows: usize,
    columns: usize,
    stride: usize,
    place: impl Fn(usize, usize) -> *mut V::Element,
) {
    let (side, whole) = (V::Element::SIDE, columns / V::LANES * V::LANES);
    // SAFETY: the caller's promise.
    unsafe {
        if from.column_stride == 1 {
            for row in 0..rows {
                let source = from.at(row, 0);
                for column in (0..whole).step_by(V::LANES) {
                    V::load(source.add(column)).store(place(row, column));
                }
                if whole < columns {
                    V::load_first(source.add(whole), columns - whole).store(place(row, whole));
                }
            }
            return;
        }
        for row in 0..if whole < columns { rows } else { 0 } {
            V::zero().store(place(row, whole));
        }
        let (deep, wide) = if from.row_stride == 1 { (rows / side * side, columns / side * side) } else { (0, 0) };
        for column in (0..wide).step_by(side) {
            for row in (0..deep).step_by(side) {
                V::Element::transpose(from.at(0, column).add(row), from.column_stride, place(row, column), stride);
            }
        }
        for column in if deep == rows { wide } else { 0 }..columns {
            for row in if column < wide { deep } else { 0 }..rows {
                *place(row, column) = from.at(row, column).read_unaligned();
            }
        }
    }
}
