//! The vector code of products, for AVX2 and AVX-512.

mod blocks;
mod dots;
mod halves;
mod pack;
pub(crate) mod prefetch;
pub(crate) mod tile;
pub(crate) mod vectors;
pub(crate) mod widths;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use firesteel_cpu::scratch::Scratch;
use once_cell::race::OnceNonZeroUsize;

use half::bf16;

pub use widths::{F32x8, F32x16, F64x4, F64x8};

use self::vectors::Vector;
use self::widths::{EmulatedPairs8, Pairs16};
use crate::product::{Finish, Method};
use crate::tiling::{Rectangle, TILE_ROWS};
use crate::{HalfMultiplier, Matrix, Multiplier, Product};

const BLOCK_DEPTH: usize = 256;
const LEAST_BLOCK_BYTES: usize = 192 << 10;
/// Enough that a left matrix which lies by columns is read in whole cache lines.
const BAND_ROWS: usize = 8 * TILE_ROWS;
/// Not a power of two, so that the rows of a band fall into different cache sets.
const BAND_STRIDE: usize = BLOCK_DEPTH + 16;

/// Three eighths of the second-level cache. It sets how many columns a block has, which changes no sum.
fn block_bytes() -> usize {
    static BYTES: OnceNonZeroUsize = OnceNonZeroUsize::new();
    let measure = || {
        let cache = (std::arch::x86_64::__cpuid(0x8000_0006).ecx as usize >> 16) << 10;
        NonZeroUsize::new((cache / 8 * 3).clamp(LEAST_BLOCK_BYTES, 4 * LEAST_BLOCK_BYTES)).expect("it has a floor")
    };
    BYTES.get_or_init(measure).get()
}

thread_local! {
    static SCRATCH: RefCell<Scratch> =
        RefCell::new(Scratch::new::<u8>(block_bytes() + BAND_ROWS * BAND_STRIDE * size_of::<f64>()));
}

/// This thread's room for a block.
fn scratch<T>() -> *mut T {
    SCRATCH.with_borrow_mut(Scratch::first)
}

fn band_scratch<T>() -> Matrix<T> {
    Matrix::by_rows(scratch::<T>().wrapping_byte_add(block_bytes()), BAND_STRIDE)
}

macro_rules! half_multiplier {
    ($name:ident, $vector:ty, $features:literal) => {
        pub const $name: HalfMultiplier = {
            #[target_feature(enable = $features)]
            unsafe fn rectangle(product: &Product<bf16>, part: &Rectangle, finish: &Finish) {
                // SAFETY: the caller's promise.
                unsafe { halves::multiply::<$vector>(product, part, finish) }
            }
            HalfMultiplier { rectangle, width: <$vector>::TILE_WIDTH }
        };
    };
}
half_multiplier!(PAIRS, Pairs16, "avx512f,avx512bw,avx512vl");
half_multiplier!(EMULATED_PAIRS, EmulatedPairs8, "avx2,fma");

pub const fn multiplier<V: Vector>() -> Multiplier<V::Element> {
    Multiplier { rectangle: rectangle::<V>, pack_panels: V::pack_panels, spin: V::spin, width: V::TILE_WIDTH }
}

/// # Safety
/// As for [`Multiplier::run`], on a processor that has `V`, and `method` suits the product.
unsafe fn rectangle<V: Vector>(
    product: &Product<V::Element>,
    method: Method,
    part: &Rectangle,
    finish: Option<&Finish>,
) {
    let product = &product.part(part);
    match method {
        // SAFETY: the caller's promise.
        Method::Tiles { packs_left, right } => unsafe {
            blocks::multiply::<V>(product, packs_left, right, part, finish);
        },
        Method::Dots => {
            // SAFETY: likewise.
            unsafe { V::dots(product) };
            finish.into_iter().for_each(|finish| finish(part));
        }
    }
}
