//! The vector code of products, for AVX2 and AVX-512.

/// Runs some code with the instructions of a [`Vector`] enabled. What it calls on vectors must be `#[inline(always)]`.
macro_rules! enabled {
    ($vector:ty, $work:expr) => {
        <$vector>::enabled(
            #[inline(always)]
            || $work,
        )
    };
}
pub(crate) use enabled;

mod blocks;
mod dots;
mod few_rows;
mod halves;
mod pack;
pub(crate) mod pairs;
pub(crate) mod prefetch;
pub(crate) mod tile;
pub(crate) mod vectors;
pub(crate) mod widths;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use firesteel_cpu::scratch::Scratch;
use once_cell::race::OnceNonZeroUsize;

use half::bf16;

pub use widths::{EmulatedPairs8, F32x8, F32x16, F64x4, F64x8, Pairs16};

use self::pairs::Pairs;
use self::vectors::Vector;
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

pub const fn half_multiplier<V: Pairs>() -> HalfMultiplier {
    HalfMultiplier {
        rounded: halves::multiply::<V, bf16>,
        unrounded: halves::multiply::<V, f32>,
        width: V::TILE_WIDTH,
        scales: [1.0; 2],
    }
}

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
        // SAFETY: likewise.
        Method::FewRows => unsafe {
            let &Product { rows, columns, depth, ref left, ref right, .. } = product;
            few_rows::multiply::<V>([left, right], [rows, depth, columns], |sums, strip| {
                let done = Rectangle { batch: 0, rows: 0..rows, columns: strip };
                enabled!(V, store::<V, _>(sums, &product.part(&done)));
                finish.into_iter().for_each(|finish| finish(&part.within(0..rows, done.columns.clone())));
            });
        },
        Method::Dots => {
            // SAFETY: likewise.
            unsafe { V::dots(product) };
            finish.into_iter().for_each(|finish| finish(part));
        }
    }
}

/// Gives `product` its result: `sums` and the addend.
#[inline(always)]
unsafe fn store<V: Vector, T>(sums: &Matrix<V::Element>, product: &Product<T, V::Element>) {
    for row in 0..product.rows {
        for column in (0..product.columns).step_by(V::LANES) {
            let lanes = V::LANES.min(product.columns - column);
            // SAFETY: the caller's promise that all three have these elements, in contiguous rows.
            unsafe {
                let mut sum = V::load_first(sums.at(row, column), lanes);
                if let Some(addend) = &product.addend {
                    sum = sum.add(V::load_first(addend.at(row, column), lanes));
                }
                sum.store_first(product.result.at(row, column), lanes);
            }
        }
    }
}
