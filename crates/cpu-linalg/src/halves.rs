//! Products of bfloat16 matrices with the processor's dot-product instruction, `vdpbf16ps`, or an emulation of it.
//!
//! That takes two neighbouring terms in each 32-bit lane. So the operands are seen, or packed, as matrices of such
//! pairs with half the depth, and the float32 routines multiply those. Each sum is rounded once, at the end.

use firesteel_cpu::{Isa, ThreadPool};
use half::bf16;

use crate::tiling::{Rectangle, TILE_ROWS, for_each_rectangle};
use crate::{Finish, Product};

#[derive(Clone, Copy)]
pub struct HalfMultiplier {
    pub(crate) rectangle: unsafe fn(&Product<bf16>, &Rectangle, &Finish),
    /// The columns of one register tile.
    pub(crate) width: usize,
}

impl HalfMultiplier {
    /// `None` unless the processor has the instruction.
    pub fn new(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa == Isa::Avx512 && isa.is_available() && is_x86_feature_detected!("avx512bf16") {
            return Some(crate::x86::PAIRS);
        }
        let _ = isa;
        None
    }

    /// At well under the speed of float32, which does not matter for a product that memory bounds.
    pub fn emulated(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa != Isa::Portable && Isa::Avx2.is_available() {
            return Some(crate::x86::EMULATED_PAIRS);
        }
        let _ = isa;
        None
    }

    /// # Safety
    /// As for [`crate::Multiplier::run_then`].
    pub unsafe fn run(&self, product: &Product<bf16>, pool: &dyn ThreadPool, finish: &Finish) {
        let run = |product: &Product<bf16>, finish: &Finish| {
            // SAFETY: the caller's promise, and the rectangles are disjoint parts of the result.
            for_each_rectangle(product, self.width, pool, &|part| unsafe { (self.rectangle)(product, part, finish) });
        };
        // A matrix times a few vectors is a few rows times a matrix.
        if product.columns < product.rows.min(TILE_ROWS) {
            run(&product.transposed(), &|part| finish(&part.transposed()));
        } else {
            run(product, finish);
        }
    }
}
