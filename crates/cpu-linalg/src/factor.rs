//! The element types that attention and convolution multiply, each with the type that its sums are carried in.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_ir::DType;
use half::bf16;

use crate::{HalfMultiplier, Matrix, Multiplier, Product, Real};

pub trait Factor: Copy + Default + Send + Sync + 'static {
    type Sum: Real;
    type Products: Copy + Send + Sync;
    const STORED: DType;
    /// How many terms one lane of a vector multiplies at a time.
    const TERMS: usize = size_of::<Self::Sum>() / size_of::<Self>();
    /// Whether it is its own sum, so that results need no rounding.
    const IS_WIDE: bool = Self::TERMS == 1;

    /// `None` where we have no vector code.
    fn products(isa: Isa) -> Option<Self::Products>;

    fn widened(self) -> Self::Sum;

    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn multiply(products: &Self::Products, product: &Product<Self>, pool: &dyn ThreadPool);

    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn accumulate(products: &Self::Products, product: &Product<Self, Self::Sum>, pool: &dyn ThreadPool);
}

impl<T: Real> Factor for T {
    type Sum = T;
    type Products = Multiplier<T>;
    const STORED: DType = T::DTYPE;

    fn products(isa: Isa) -> Option<Multiplier<T>> {
        T::multiplier(isa)
    }

    fn widened(self) -> T {
        self
    }

    unsafe fn multiply(products: &Multiplier<T>, product: &Product<T>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { products.run(product, pool) }
    }

    unsafe fn accumulate(products: &Multiplier<T>, product: &Product<T>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { products.run(product, pool) }
    }
}

impl Factor for bf16 {
    type Sum = f32;
    type Products = HalfMultiplier;
    const STORED: DType = DType::BF16;

    fn products(isa: Isa) -> Option<HalfMultiplier> {
        HalfMultiplier::new(isa).or_else(|| HalfMultiplier::emulated(isa))
    }

    fn widened(self) -> f32 {
        self.to_f32()
    }

    unsafe fn multiply(products: &HalfMultiplier, product: &Product<bf16>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { products.run(product, pool, &|_| ()) }
    }

    unsafe fn accumulate(products: &HalfMultiplier, product: &Product<bf16, f32>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { products.run_unrounded(product, pool) }
    }
}

impl<T: Factor> Matrix<T> {
    /// The matrix itself, if sums can be carried in it.
    pub(crate) fn as_sums(&self) -> Option<Matrix<T::Sum>> {
        T::IS_WIDE.then(|| self.cast())
    }
}
