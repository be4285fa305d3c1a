//! How a tangent lies in memory. A backward is compiled for the layouts that arrive, so that it need not copy them.

use std::cmp::Reverse;

use firesteel_ir::{Size, TensorType, dense_strides};
use smallvec::SmallVec;

/// The dimensions that are not broadcast, from outermost to innermost. It holds for any sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout(SmallVec<[u8; 8]>);

impl Layout {
    pub fn contiguous(rank: usize) -> Self {
        Self((0..rank as u8).collect())
    }

    /// The layout of a tensor, or the nearest one if it has gaps.
    pub fn of(sizes: &[i64], strides: &[i64]) -> Self {
        let mut layout = Self::contiguous(sizes.len());
        if sizes.contains(&0) || layout.fits(sizes, strides) {
            return layout;
        }
        // A dimension of size 1 has no say, and stays where it is.
        let places = || (0..sizes.len()).filter(|&dim| sizes[dim] != 1 && strides[dim] != 0);
        let mut sorted: SmallVec<[usize; 8]> = places().collect();
        sorted.sort_by_key(|&dim| Reverse(strides[dim]));
        places().zip(sorted).for_each(|(place, dim)| layout.0[place] = dim as u8);
        let stored = |dim: &u8| sizes[usize::from(*dim)] == 1 || strides[usize::from(*dim)] != 0;
        let broadcast = Self(layout.0.iter().copied().filter(stored).collect());
        // A tensor with gaps gets copied, and nothing can be copied into a broadcast layout.
        if broadcast.fits(sizes, strides) { broadcast } else { layout }
    }

    fn fits(&self, sizes: &[i64], strides: &[i64]) -> bool {
        let mut dims = self.0.iter().rev().map(|&dim| usize::from(dim));
        dims.try_fold(1, |next, dim| (sizes[dim] == 1 || strides[dim] == next).then(|| next * sizes[dim])).is_some()
    }

    pub(crate) fn apply(&self, ty: &TensorType) -> TensorType {
        if ty.opaque {
            return ty.clone();
        }
        let order: Vec<usize> = self.0.iter().map(|&dim| dim.into()).collect();
        let dense = dense_strides(&ty.sizes, &order).into_iter().enumerate();
        let strides = dense.map(|(dim, stride)| if order.contains(&dim) { stride } else { Size::ZERO }).collect();
        TensorType { strides, ..ty.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layouts_follow_order_and_broadcast_but_not_gaps() {
        let dims = |sizes: &[i64], strides: &[i64]| Layout::of(sizes, strides).0.to_vec();
        assert_eq!(dims(&[2, 1, 3], &[3, 77, 1]), [0, 1, 2]);
        assert_eq!(dims(&[2, 1, 3], &[1, 1, 2]), [2, 1, 0]);
        assert_eq!(dims(&[2, 3], &[0, 0]), [0u8; 0]);
        assert_eq!(dims(&[2, 3], &[1, 0]), [0]);
        assert_eq!(dims(&[2, 3], &[0, 2]), [0, 1]);
        assert_eq!(dims(&[2, 3], &[1, 8]), [1, 0]);
        assert_eq!(dims(&[0, 3], &[0, 0]), [0, 1]);
    }
}
