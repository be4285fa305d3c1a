//! Products of bfloat16 matrices with the processor's dot-product instruction, `vdpbf16ps`, or an emulation of it.
//!
//! That takes two neighbouring terms in each 32-bit lane. So the operands are seen, or packed, as matrices of such
//! pairs with half the depth, and the float32 routines multiply those. Each sum is rounded once, at the end. The
//! instruction takes a subnormal for 0, and the emulation does not.

use firesteel_cpu::{Isa, ThreadPool};
use half::bf16;

use crate::product::Method;
use crate::tiling::{FEWEST_ROWS, Rectangle, TILE_ROWS, for_each_rectangle};
use crate::{Finish, Matrix, Product, gram};

/// Eager keeps subnormals in products of up to this many multiplications, and leaves larger ones to the instruction.
const MOST_EXACT_WORK: usize = 16 * 16 * 16;

/// What the sums and the addend are multiplied by before they are added and rounded: BLAS's `alpha` and `beta`.
pub(crate) type Scales = [f32; 2];
type Part<S> = unsafe fn(&Product<bf16, S>, Scales, Option<Method>, &Rectangle, &Finish);

#[derive(Clone, Copy)]
pub struct HalfMultiplier {
    pub(crate) rounded: Part<bf16>,
    pub(crate) unrounded: Part<f32>,
    /// The columns of one register tile.
    pub(crate) width: usize,
    pub(crate) scales: Scales,
}

impl HalfMultiplier {
    /// `None` unless the processor has the instruction.
    pub fn new(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa == Isa::Avx512 && isa.is_available() && is_x86_feature_detected!("avx512bf16") {
            return Some(crate::x86::half_multiplier::<crate::x86::Pairs16>());
        }
        let _ = isa;
        None
    }

    /// At well under the speed of float32, which does not matter for a product that memory bounds.
    pub fn emulated(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa != Isa::Portable && Isa::Avx2.is_available() {
            return Some(crate::x86::half_multiplier::<crate::x86::EmulatedPairs8>());
        }
        let _ = isa;
        None
    }

    /// The same, for results of `alpha · left @ right + beta · addend`. A `beta` of 0 keeps the addend's NaNs out.
    pub fn scaled(self, alpha: f32, beta: f32) -> Self {
        Self { scales: [alpha, beta], ..self }
    }

    /// # Safety
    /// As for [`crate::Multiplier::run_then`].
    pub unsafe fn run(&self, product: &Product<bf16>, pool: &dyn ThreadPool, finish: &Finish) {
        let addend = product.addend.filter(|_| self.scales[1] != 0.0);
        let product = &Product { addend, ..*product }.with_contiguous_rows();
        let work =
            [product.batch, product.rows, product.depth, product.columns].into_iter().fold(1, usize::saturating_mul);
        let by = Self::emulated(Isa::Avx2)
            .filter(|_| work <= MOST_EXACT_WORK)
            .map_or(*self, |exact| Self { scales: self.scales, ..exact });
        // SAFETY: the caller's promise, for the same elements.
        unsafe {
            if product.is_gram() {
                gram::run(product, pool, finish, &|block| self.run(block, pool, &|_| ()));
            } else if product.columns < product.rows.min(TILE_ROWS) {
                // A matrix times a few vectors is a few rows times a matrix.
                by.run_by(by.rounded, &product.transposed(), pool, &|part| finish(&part.transposed()));
            } else {
                by.run_by(by.rounded, product, pool, finish);
            }
        }
    }

    /// Leaves the sums in float32, and unscaled.
    ///
    /// # Safety
    /// As for [`crate::Multiplier::run`].
    pub unsafe fn run_unrounded(&self, product: &Product<bf16, f32>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { self.run_by(self.unrounded, &product.with_contiguous_rows(), pool, &|_| ()) }
    }

    unsafe fn run_by<S>(&self, run: Part<S>, product: &Product<bf16, S>, pool: &dyn ThreadPool, finish: &Finish) {
        let &Product { rows, columns, depth, right, .. } = product;
        let in_place = right.transposed().as_pairs(depth).and(Method::in_place([rows, depth / 2, columns]));
        let smallest = in_place.map_or([FEWEST_ROWS, self.width], |method| method.smallest_part(self.width));
        // SAFETY: the caller's promise, and the rectangles are disjoint parts of the result.
        for_each_rectangle(product, smallest, pool, &|part| unsafe {
            run(product, self.scales, in_place, part, finish)
        });
    }
}

impl Matrix<bf16> {
    /// The first matrix with each two of `columns` as one, if they lie so. The pairs may be misaligned.
    pub(crate) fn as_pairs(&self, columns: usize) -> Option<Matrix<f32>> {
        let is_paired = self.column_stride == 1 && columns.is_multiple_of(2) && self.row_stride % 2 == 0;
        is_paired.then_some(Matrix { batch_stride: 0, row_stride: self.row_stride / 2, ..self.cast() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stride_of_a_batch_does_not_keep_a_matrix_from_being_read_in_place() {
        let matrix = Matrix { batch_stride: 1, ..Matrix::<bf16>::by_rows(std::ptr::null_mut(), 8) };
        assert_eq!(matrix.as_pairs(6).map(|pairs| pairs.row_stride), Some(4));
        assert!(matrix.as_pairs(5).is_none() && matrix.transposed().as_pairs(6).is_none());
    }
}
