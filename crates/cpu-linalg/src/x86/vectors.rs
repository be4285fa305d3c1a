//! The few vector instructions that a product needs. [`super::widths`] has them for each width and element type.

use std::ops::Add;

use super::prefetch::Prefetcher;
use crate::{Matrix, Product};

/// Every method needs a processor that has the vector, and valid memory for the lanes that it touches.
pub trait Vector: Copy {
    type Element: Transposable + Add<Output = Self::Element>;
    const LANES: usize;
    /// As many columns as leave a tile's sums and one row of the right matrix in registers.
    const TILE_WIDTH: usize;

    unsafe fn zero() -> Self;
    unsafe fn splat(from: *const Self::Element) -> Self;
    unsafe fn load(from: *const Self::Element) -> Self;
    unsafe fn store(self, to: *mut Self::Element);
    /// The first `lanes` elements, and zeros after them.
    unsafe fn load_first(from: *const Self::Element, lanes: usize) -> Self;
    unsafe fn store_first(self, to: *mut Self::Element, lanes: usize);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The sum of the lanes.
    unsafe fn total(self) -> Self::Element;

    // The generic routines, compiled with this vector's instructions enabled.

    /// Use it through [`super::enabled`].
    unsafe fn enabled(work: impl FnOnce());
    unsafe fn pack_panels(from: &Matrix<Self::Element>, depth: usize, width: usize, to: *mut Self::Element);
    /// Packs rows that are `stride` apart.
    unsafe fn pack_rows(from: &Matrix<Self::Element>, rows: usize, depth: usize, to: *mut Self::Element, stride: usize);
    unsafe fn tile<const PACKED: bool, const ROWS: usize, const VECTORS: usize>(
        patch: &Product<Self::Element>,
        top: usize,
        first: usize,
        ahead: &mut [Prefetcher; 2],
    );
    unsafe fn dots(product: &Product<Self::Element>);
    unsafe fn spin(rounds: usize) -> usize;
}

pub trait Transposable: Copy {
    const SIDE: usize;
    /// Transposes a square of `SIDE` rows, with AVX.
    unsafe fn transpose(from: *const Self, from_stride: isize, to: *mut Self, to_stride: usize);
}
