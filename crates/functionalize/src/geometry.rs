//! Facts about where a tensor's elements lie in its storage.
//!
//! PyTorch guards on whether a tensor is dense or overlaps itself, so the sizes at recording decide those two. It
//! cannot guard a size that comes from data or from a float, so a hint of 0 or 1 is never relied on to allow a write.

use firesteel_ir::trace::TensorInfo;
use firesteel_ir::{Size, TensorType};

/// Up to this many elements, overlap that the strides alone cannot rule out is settled by listing the addresses.
const MOST_LISTED: i64 = 1 << 16;

/// The stride and size of each dimension with several elements, innermost first. `None` if there are no elements.
fn steps(ty: &TensorType) -> Option<Vec<(i64, i64)>> {
    let mut steps: Vec<_> =
        ty.strides.iter().zip(&ty.sizes).map(|(stride, size)| (stride.hint(), size.hint())).collect();
    steps.retain(|&(_, size)| size != 1);
    steps.sort_unstable();
    steps.iter().all(|&(_, size)| size > 0).then_some(steps)
}

/// Whether [`steps`] leaves out a dimension only because of its hint.
fn may_have_more_steps(ty: &TensorType) -> bool {
    ty.sizes.iter().any(|size| size.as_const().is_none() && size.hint() <= 1)
}

/// ATen's `is_non_overlapping_and_dense`.
pub fn is_dense(ty: &TensorType) -> bool {
    if may_have_more_steps(ty) {
        return !ty.opaque && ty.is_dense();
    }
    let follows = |next: i64, &(stride, size): &(i64, i64)| (stride == next).then(|| next.saturating_mul(size));
    !ty.opaque && steps(ty).is_none_or(|steps| steps.iter().try_fold(1, follows).is_some())
}

/// Whether a dimension repeats one element: the only overlap within a tensor that eager detects.
pub fn is_expanded(ty: &TensorType) -> bool {
    !ty.opaque && steps(ty).is_some_and(|steps| steps.iter().any(|&(stride, _)| stride == 0))
}

pub fn may_overlap_itself(ty: &TensorType) -> bool {
    let repeats = |(size, stride): (&Size, &Size)| size.as_const().is_none() && *stride == 0;
    if !ty.opaque && ty.numel() != 0 && ty.sizes.iter().zip(&ty.strides).any(repeats) {
        return true;
    }
    let Some(steps) = steps(ty).filter(|_| !ty.opaque) else { return false };
    let clears = |reach: i64, &(stride, size): &(i64, i64)| {
        (stride > reach).then(|| reach.saturating_add(stride.saturating_mul(size - 1)))
    };
    if steps.iter().try_fold(0, clears).is_some() {
        return false;
    }
    if is_expanded(ty) || steps.iter().fold(1, |count: i64, &(_, size)| count.saturating_mul(size)) > MOST_LISTED {
        return true;
    }
    let mut addresses = steps.iter().fold(vec![0i64], |addresses, &(stride, size)| {
        addresses
            .iter()
            .flat_map(|start| (0..size).map(move |at| start.wrapping_add(at.wrapping_mul(stride))))
            .collect()
    });
    addresses.sort_unstable();
    addresses.windows(2).any(|pair| pair[0] == pair[1])
}

/// How many of its elements lie at each address that it has, if that is the same for all.
pub fn copies(ty: &TensorType) -> Option<Size> {
    let (mut distinct, mut copies) = (ty.clone(), Size::ONE);
    for (size, _) in distinct.sizes.iter_mut().zip(&ty.strides).filter(|(_, stride)| **stride == 0) {
        copies = copies * std::mem::replace(size, Size::ONE);
    }
    (!may_overlap_itself(&distinct)).then_some(copies)
}

/// The elements from its first to its last, gaps included.
pub fn span(ty: &TensorType) -> Size {
    if ty.opaque || ty.is_dense() {
        return ty.numel();
    }
    let last: Vec<Size> = ty.sizes.iter().map(|size| size - 1).collect();
    (Size::dot(&last, &ty.strides) + 1).maximum(&Size::ZERO)
}

/// The bytes of its storage that the tensor spans, as (first, one past the last).
pub fn byte_range(TensorInfo { ty, offset, .. }: &TensorInfo) -> (Size, Size) {
    let width = ty.dtype.bytes() as i64;
    (offset * width, (offset + span(ty)) * width)
}

/// Whether the two have no byte in common, at any sizes, given that they share a storage.
///
/// It looks for a period, such as the length of a row, within which the two always lie side by side.
pub fn are_disjoint(a: &TensorInfo, b: &TensorInfo) -> bool {
    let ((start, end), (other_start, other_end)) = (byte_range(a), byte_range(b));
    if end.surely_le(&other_start) || other_end.surely_le(&start) || a.ty.numel() == 0 || b.ty.numel() == 0 {
        return true;
    }
    let distance = other_start - start;
    byte_steps(&a.ty).chain(byte_steps(&b.ty)).filter(|(period, _)| period.hint() > 0).any(|(period, _)| {
        let reach = |ty: &TensorType| {
            let within = byte_steps(ty).filter(|(stride, _)| stride.exact_div(&period).is_none());
            within.fold(Size::from(ty.dtype.bytes() as i64), |reach, (stride, size)| reach + stride * (size - 1))
        };
        let phase = &distance - &period * distance.hint().div_euclid(period.hint());
        reach(&a.ty).surely_le(&phase) && (phase + reach(&b.ty)).surely_le(&period)
    })
}

/// The stride in bytes and the size of each dimension that moves through memory.
fn byte_steps(ty: &TensorType) -> impl Iterator<Item = (Size, &Size)> {
    let moves = |(stride, size): &(&Size, &Size)| **size != 1 && **stride != 0;
    ty.strides.iter().zip(&ty.sizes).filter(moves).map(|(stride, size)| (stride * ty.dtype.bytes() as i64, size))
}

/// Whether an elementwise operator finds each element of `read` just where it writes that of `target`.
pub fn line_up(target: &TensorInfo, read: &TensorInfo) -> bool {
    let dims = |ty: &TensorType| -> Vec<_> {
        let dims = ty.sizes.iter().cloned().zip(ty.strides.iter().cloned()).rev().enumerate();
        dims.filter(|(_, (size, _))| *size != 1).collect()
    };
    let same_width = target.ty.dtype.bytes() == read.ty.dtype.bytes();
    same_width && target.offset == read.offset && dims(&target.ty) == dims(&read.ty)
}

/// Whether the two name the same elements in the same order, given that they share a storage.
pub fn coincide(a: &TensorInfo, b: &TensorInfo) -> bool {
    !a.ty.opaque && a.ty == b.ty && a.offset == b.offset
}
