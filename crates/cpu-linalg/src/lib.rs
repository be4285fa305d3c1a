//! Matrix products, attention, convolution, recurrent layers, scans and sorts for the CPU, written once for every vector width.
//!
//! Each element of a product is summed in one order, whatever the threads do, and the same number of threads gives
//! the same bits of anything else. This crate knows no graph and no tensor library. Any routine may be refused
//! [`firesteel_cpu::scratch`] memory.

mod abridged;
mod attention;
pub mod convolution;
mod deep;
mod epilogue;
mod factor;
mod formula;
mod gram;
mod grouped;
mod halves;
mod pace;
mod product;
pub mod recurrent;
mod scan;
mod sort;
#[cfg(target_arch = "x86_64")]
mod staged;
mod tiling;
mod vectorized;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Mul};

pub use abridged::Abridged;
pub use attention::{Attender, Attention, Form, Gradients, Heads, TiledAttender, TiledTensor};
pub use epilogue::{BoundEpilogue, Epilogue};
pub use factor::Factor;
use firesteel_cpu::Isa;
use firesteel_ir::DType;
pub use grouped::for_each_group;
pub use half::bf16;
pub use halves::HalfMultiplier;
pub use product::{Finish, Multiplier};
pub use scan::Scan;
pub use sort::Sorting;
#[cfg(target_arch = "x86_64")]
pub use staged::{Arguments, Prologue, StagedMultiplier};
pub use tiling::Rectangle;

/// A batch of matrices in memory. Strides count elements, and may be 0.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<T> {
    pub first: *mut T,
    pub batch_stride: isize,
    pub row_stride: isize,
    pub column_stride: isize,
}

/// `result = left @ right + addend`, for each of `batch` triples. The sums may be of a wider type than the factors.
#[derive(Clone, Copy, Debug)]
pub struct Product<T, S = T> {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Matrix<T>,
    pub right: Matrix<T>,
    /// This and the result have a column stride of 1.
    pub addend: Option<Matrix<S>>,
    pub result: Matrix<S>,
}

// SAFETY: it only describes memory. Whoever computes with it promises that the memory is theirs for that long.
unsafe impl<T> Sync for Matrix<T> {}

pub trait Real: Copy + Default + PartialEq + Add<Output = Self> + Mul<Output = Self> + Send + Sync + 'static {
    const DTYPE: DType;
    const ONE: Self;
    const NEG_INFINITY: Self;

    fn is_finite(self) -> bool;

    /// `None` where we have no vector code.
    fn multiplier(isa: Isa) -> Option<Multiplier<Self>>;
}

macro_rules! real {
    ($type:ty, $dtype:ident, $narrow:ident, $wide:ident) => {
        impl Real for $type {
            const DTYPE: DType = DType::$dtype;
            const ONE: Self = 1.0;
            const NEG_INFINITY: Self = <$type>::NEG_INFINITY;

            fn is_finite(self) -> bool {
                self.is_finite()
            }

            fn multiplier(isa: Isa) -> Option<Multiplier<Self>> {
                match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 if isa.is_available() => Some(x86::multiplier::<x86::$narrow>()),
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 if isa.is_available() => Some(x86::multiplier::<x86::$wide>()),
                    _ => None,
                }
            }
        }
    };
}
real!(f32, F32, F32x8, F32x16);
real!(f64, F64, F64x4, F64x8);

impl<T> Matrix<T> {
    /// Contiguous rows that are `pitch` apart.
    fn by_rows(first: *mut T, pitch: usize) -> Self {
        Self { first, batch_stride: 0, row_stride: pitch as isize, column_stride: 1 }
    }

    /// The matrix at `batch`, starting from its element (`row`, `column`).
    fn from(&self, batch: usize, row: usize, column: usize) -> Self {
        let offset =
            batch as isize * self.batch_stride + row as isize * self.row_stride + column as isize * self.column_stride;
        Self { first: self.first.wrapping_offset(offset), ..*self }
    }

    fn transposed(&self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..*self }
    }

    /// The same address and strides, for elements of another type.
    fn cast<U>(&self) -> Matrix<U> {
        let &Self { first, batch_stride, row_stride, column_stride } = self;
        Matrix { first: first.cast(), batch_stride, row_stride, column_stride }
    }

    fn at(&self, row: usize, column: usize) -> *mut T {
        self.from(0, row, column).first
    }
}

/// All need valid elements that are apart, and contiguous rows in `self`.
impl<T: Real> Matrix<T> {
    /// Copies `rows` by `columns` elements, or clears them if there is nothing to copy.
    unsafe fn fill(&self, [rows, columns]: [usize; 2], from: Option<Self>) {
        for row in 0..rows {
            let to = self.at(row, 0);
            // SAFETY: the caller's promise. All bits clear are a zero.
            unsafe {
                match from {
                    None => to.write_bytes(0, columns),
                    Some(from) if from.column_stride == 1 => to.copy_from_nonoverlapping(from.at(row, 0), columns),
                    Some(from) => (0..columns).for_each(|column| *to.add(column) = *from.at(row, column)),
                }
            }
        }
    }

    /// Multiplies each row by its element of a column.
    unsafe fn scale(&self, [rows, columns]: [usize; 2], by: &Self) {
        for row in 0..rows {
            // SAFETY: the caller's promise.
            let (elements, by) = unsafe { (std::slice::from_raw_parts_mut(self.at(row, 0), columns), *by.at(row, 0)) };
            elements.iter_mut().for_each(|element| *element = *element * by);
        }
    }

    unsafe fn add(&self, [rows, columns]: [usize; 2], from: &Self) {
        for row in 0..rows {
            let to = self.at(row, 0);
            // SAFETY: the caller's promise.
            unsafe {
                if from.column_stride == 1 {
                    let from = from.at(row, 0);
                    (0..columns).for_each(|column| *to.add(column) = *to.add(column) + *from.add(column));
                } else {
                    (0..columns).for_each(|column| *to.add(column) = *to.add(column) + *from.at(row, column));
                }
            }
        }
    }
}
