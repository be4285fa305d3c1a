//! Products whose large factor, the *weights*, cannot be multiplied as it is stored: a prologue computes it, or it has
//! bytes. It is made ready a block at a time, in the cache. The other factor holds the *inputs*, a row for each.
//!
//! | Inputs | Method |
//! |---|---|
//! | One, or up to 4 if the weights lie along the depth | [`fused`]: one generated kernel computes the weights and multiplies them in registers |
//! | More | [`blocks`]: dot products or register tiles on each block, in the format of [`terms`] |

mod blocks;
mod fused;
mod output;
mod prologue;
mod terms;

use firesteel_cpu::{CpuError, Isa, ThreadPool};
use firesteel_ir::DType;
use once_cell::race::OnceBox;
pub use prologue::{Arguments, Prologue};

use self::fused::Fused;
use self::output::Output;
use self::terms::Terms;
use crate::{Finish, Matrix, Product, Rectangle};

/// The addresses of a product whose element types are known only to its multiplier. Strides count those elements.
pub type Untyped = Product<u8>;

pub struct StagedMultiplier {
    prologue: Option<Prologue>,
    multiply: Multiply,
    /// By the number of inputs, less one. Each is compiled when it is first needed.
    fused: [OnceBox<Fused>; fused::MOST_INPUTS],
    output: Output,
    /// Those of the inputs, and of the sums.
    dtypes: [DType; 2],
    isa: Isa,
}

type Multiply = unsafe fn(&StagedMultiplier, &Untyped, Arguments, &dyn ThreadPool, &Finish) -> Result<(), CpuError>;

/// One run, as the inputs times the weights, whichever of them was the left factor.
struct Job<'a, T: Terms> {
    batch: usize,
    /// The rows and the columns of the result.
    inputs: usize,
    outputs: usize,
    depth: usize,
    /// A row for each input, which is contiguous.
    left: Matrix<T::Input>,
    /// A row for each output. Its address means nothing if it is computed.
    weights: Matrix<T::Weight>,
    /// The product as it was given.
    given: Product<T::Output>,
    is_transposed: bool,
    output: &'a Output,
    finish: &'a Finish<'a>,
}

impl StagedMultiplier {
    /// `None` if we have no code for these dtypes of the left factor and the result. With no prologue, the weights are the
    /// right factor.
    pub fn new(
        dtypes: [DType; 2],
        has_addend: bool,
        prologue: Option<Prologue>,
        isa: Isa,
    ) -> Result<Option<Self>, CpuError> {
        let [left, result] = dtypes;
        let Some(multiply) = terms::choose(left, isa) else { return Ok(None) };
        let output = Output::compile(result, has_addend, isa)?;
        Ok(Some(Self { prologue, multiply, fused: Default::default(), output, dtypes: [left, result.widened()], isa }))
    }

    /// # Safety
    /// As for [`crate::Multiplier::run_then`], with the dtypes that it was made for. The inputs are contiguous along the
    /// depth. Stored weights are so along one side. Computed ones have the strides of their [`Prologue`], and no memory.
    pub unsafe fn run(
        &self,
        product: &Untyped,
        arguments: Arguments,
        pool: &dyn ThreadPool,
        finish: &Finish,
    ) -> Result<(), CpuError> {
        if product.batch * product.rows * product.columns == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the function was chosen for this processor.
        unsafe { (self.multiply)(self, product, arguments, pool, finish) }
    }

    unsafe fn multiply<T: Terms>(
        &self,
        product: &Untyped,
        arguments: Arguments,
        pool: &dyn ThreadPool,
        finish: &Finish,
    ) -> Result<(), CpuError> {
        let &Product { batch, rows, columns, depth, addend, result, .. } = product;
        let (addend, result) = (addend.as_ref().map(Matrix::cast), result.cast());
        let given = Product { batch, rows, columns, depth, left: result, right: result, addend, result };
        let is_transposed = self.prologue.as_ref().is_some_and(|prologue| prologue.is_left);
        let Product { rows: inputs, columns: outputs, left, right, .. } =
            if is_transposed { product.transposed() } else { *product };
        let (left, weights, output) = (left.cast(), right.transposed().cast(), &self.output);
        let job = Job::<T> { batch, inputs, outputs, depth, left, weights, given, is_transposed, output, finish };
        // SAFETY: the caller's promise.
        unsafe {
            match (&self.prologue, self.fused.get(inputs - 1)) {
                (Some(prologue), Some(fused))
                    if batch == 1 && depth > 0 && (prologue.lies_along_depth || inputs == 1) =>
                {
                    let compile = || Fused::compile(prologue, inputs, self.dtypes, self.isa).map(Box::new);
                    fused.get_or_try_init(compile)?.run(&job, arguments, pool);
                }
                (Some(prologue), _) => blocks::multiply(&job, Some(&prologue.bind(arguments, self.isa)?), pool),
                (None, _) => blocks::multiply(&job, None, pool),
            }
        }
        Ok(())
    }
}

impl<T: Terms> Job<'_, T> {
    /// Completes the part of the result that has these inputs and outputs, from sums that are laid out as it was given.
    ///
    /// # Safety
    /// The sums are valid, and their rows are contiguous.
    unsafe fn deliver(&self, sums: &Matrix<terms::Word<T>>, part: &Rectangle) {
        let part = if self.is_transposed { part.transposed() } else { part.clone() };
        // SAFETY: the caller's promise, and the parts are disjoint.
        unsafe { self.output.store(sums, &self.given.part(&part)) };
        (self.finish)(&part);
    }
}
