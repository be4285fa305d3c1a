//! The vector code of products, for AVX2 and AVX-512.

mod blocks;
mod dots;
pub(crate) mod pack;
mod tile;
pub(crate) mod vectors;

use std::cell::RefCell;

pub use vectors::{EmulatedPairs8, F32x8, F32x16, F64x4, F64x8, Pairs16};

use self::vectors::Vector;
use crate::product::{Finish, Method};
use crate::tiling::{Rectangle, TILE_ROWS};
use crate::{Multiplier, Product};

const BLOCK_DEPTH: usize = 256;
const BLOCK_BYTES: usize = 192 << 10;
/// Enough that a left matrix which lies by columns is read in whole cache lines.
const BAND_ROWS: usize = 8 * TILE_ROWS;
/// Not a power of two, so that the rows of a band fall into different cache sets.
const BAND_STRIDE: usize = BLOCK_DEPTH + 16;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

thread_local! {
    static SCRATCH: RefCell<Vec<Line>> =
        RefCell::new(vec![Line([0; 64]); (BLOCK_BYTES + BAND_ROWS * BAND_STRIDE * size_of::<f64>()) / 64]);
}

/// This thread's room for a block, and after that for a band.
fn scratch<T>() -> *mut T {
    SCRATCH.with_borrow_mut(|scratch| scratch.as_mut_ptr().cast())
}

pub fn multiplier<V: Vector>() -> Multiplier<V::Element> {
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
