//! Grouped products, as a mixture of experts has them: one product for each run of a *ragged* dimension.

use std::ops::Range;

use crate::program::Window;
use crate::{DType, TensorType};

/// As JAX's `ragged_dot`. The operands are two factors, and the `I32` position at which each group ends. A tensor that
/// lacks the ragged dimension has a matrix for each group. What no group reaches of the result is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grouped {
    /// Tokens times each one's expert.
    Rows,
    Columns,
    /// The gradient of each expert's weight.
    Depth,
}

impl Grouped {
    pub const ALL: [Self; 3] = [Self::Rows, Self::Columns, Self::Depth];

    /// Those of the left factor, the right factor and the result.
    pub fn ranks(self) -> [usize; 3] {
        match self {
            Self::Rows => [2, 3, 2],
            Self::Columns => [3, 2, 2],
            Self::Depth => [2, 2, 3],
        }
    }

    /// The factors and the result as batches with a matrix for each group, of which a ragged one repeats the same.
    pub fn as_matrices(tensors: &[Window]) -> Option<[Window; 3]> {
        let [left, right, ends, result] = tensors else { return None };
        let batch = |it: &Window| match it.sizes.len() {
            2 => it.broadcast(&[&ends.sizes[..], &it.sizes].concat()),
            _ => Some(it.clone()),
        };
        Some([batch(left)?, batch(right)?, batch(result)?])
    }

    /// Each group's part of a dimension of this length. Ends that are out of range or of order count as in a slice.
    pub fn runs(ends: impl IntoIterator<Item = i64>, length: usize) -> impl Iterator<Item = Range<usize>> {
        let place = move |end: i64| (if end < 0 { end + length as i64 } else { end }).clamp(0, length as i64) as usize;
        ends.into_iter().map(place).scan(0, |start, end| {
            let start = std::mem::replace(start, end);
            Some(start..end.max(start))
        })
    }

    pub(super) fn accepts(self, tensors: &[&TensorType]) -> bool {
        let [left, right, ends, result] = tensors else { return false };
        let matrices = [left, right, result];
        if matrices.map(|ty| ty.rank()) != self.ranks() || (ends.dtype, ends.rank()) != (DType::I32, 1) {
            return false;
        }
        let side = |ty: &TensorType, from_end: usize| ty.sizes[ty.rank() - from_end].clone();
        let fits =
            |ty: &TensorType| ty.dtype == left.dtype && (ty.rank() == 2 || ty.sizes[0].may_equal(&ends.sizes[0]));
        left.dtype.is_float()
            && matrices.iter().all(|ty| fits(ty))
            && side(left, 1).may_equal(&side(right, 2))
            && side(left, 2).may_equal(&side(result, 2))
            && side(right, 1).may_equal(&side(result, 1))
    }
}
