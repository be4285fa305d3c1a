//! The two layouts of an image, and which of them eager takes a tensor to have.

use super::creation::channels_last_strides;
use super::prelude::*;

/// Whether eager takes an image's strides to suggest channels-last: they grow in that order, with or without gaps.
pub fn is_channels_last(ty: &TensorType) -> bool {
    let reach = |least: i64, dim: usize| {
        let (size, stride) = (ty.sizes[dim].hint(), ty.strides[dim].hint());
        // With one element to an image, the strides say nothing.
        let is_ambiguous = dim == 0 && least == ty.strides[1].hint();
        (size > 0 && stride >= least && !is_ambiguous).then(|| stride.saturating_mul(size))
    };
    (4..=5).contains(&ty.rank()) && [1].into_iter().chain((2..ty.rank()).rev()).chain([0]).try_fold(1, reach).is_some()
}

/// A fresh image with the sizes of `ty`.
pub fn image(ty: &TensorType, channels_last: bool) -> TensorType {
    let fresh = TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone());
    if channels_last { TensorType { strides: channels_last_strides(&ty.sizes), ..fresh } } else { fresh }
}
