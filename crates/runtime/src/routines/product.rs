//! Matrix products. A large one looks at its operands, for zeros to skip.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::{Abridged, Factor, Finish, HalfMultiplier, Multiplier, Product, Real, bf16};
use firesteel_ir::program::Window;
use firesteel_ir::{Bindings, DType, structured};

use super::{Body, Multiply, Operand, check_sizes, workspace};
use crate::RunError;

pub(super) fn link(
    product: &structured::Product,
    windows: &mut Vec<Window>,
    dtype: DType,
    isa: Isa,
) -> Option<Box<dyn Body>> {
    *windows = product.as_matrices(windows)?;
    match dtype {
        DType::BF16 if let Some(scales) = product.scales => {
            let [alpha, beta] = scales.map(|scale| scale.to_f64() as f32);
            Some(Box::new(bf16::products(isa)?.scaled(alpha, beta)))
        }
        _ if product.scales.is_some() => None,
        DType::F32 => Some(Box::new(f32::multiplier(isa)?)),
        DType::F64 => Some(Box::new(f64::multiplier(isa)?)),
        DType::BF16 => Some(Box::new(bf16::products(isa)?)),
        _ => None,
    }
}

pub(super) fn product<T>(operands: &[Operand]) -> Result<Product<T>, RunError> {
    let [addend @ .., left, right, result] = operands else { unreachable!("a product has three matrices") };
    let sizes = |operand: &Operand| [0, 1, 2].map(|dim| operand.extents.sizes[dim] as usize);
    let ([batch, rows, depth], columns) = (sizes(left), sizes(right)[2]);
    let agree = (sizes(right), sizes(result)) == ([batch, depth, columns], [batch, rows, columns]);
    check_sizes("a matrix product", operands, agree)?;
    let (left, right, result) = (left.matrix(), right.matrix(), result.matrix());
    Ok(Product { batch, rows, columns, depth, left, right, addend: addend.first().map(Operand::matrix), result })
}

impl<T: Real> Multiply for Multiplier<T> {
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError> {
        let product = product(operands)?;
        // SAFETY: the caller's promise, for the sizes that `product` checks.
        unsafe {
            match Abridged::of(&product, pool) {
                Some(abridged) => {
                    abridged.run(self, workspace::<T>(abridged.workspace())?.address().cast(), pool, finish)
                }
                None => self.run_then(&product, pool, finish),
            }
        }
        Ok(())
    }
}

impl Multiply for HalfMultiplier {
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError> {
        // SAFETY: the caller's promise, for the sizes that `product` checks.
        unsafe { self.run(&product(operands)?, pool, finish) };
        Ok(())
    }
}

impl<M: Multiply> Body for M {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        // SAFETY: the caller's promise.
        unsafe { self.multiply(operands, pool, &|_| ()) }
    }

    fn as_product(&self) -> Option<&dyn Multiply> {
        Some(self)
    }
}
