//! Grouped products, whose groups are read from memory.

use std::borrow::Cow;

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::{HalfMultiplier, Product, Real, for_each_group};
use firesteel_ir::program::Window;
use firesteel_ir::structured::Grouped;
use firesteel_ir::{Bindings, DType};

use super::{Body, Operand, check_sizes, product};
use crate::RunError;

/// `multiply` has the contract of [`firesteel_cpu_linalg::Multiplier::run`].
struct GroupedProduct<M, T> {
    ragged: Grouped,
    multiplier: M,
    multiply: unsafe fn(&M, &Product<T>, &dyn ThreadPool),
}

pub(super) fn link(ragged: Grouped, windows: &mut [Window], dtype: DType, isa: Isa) -> Option<Box<dyn Body>> {
    [windows[0], windows[1], windows[3]] = Grouped::as_matrices(windows)?;
    match dtype {
        DType::F32 => {
            let multiply = firesteel_cpu_linalg::Multiplier::run;
            Some(Box::new(GroupedProduct { ragged, multiplier: f32::multiplier(isa)?, multiply }))
        }
        DType::BF16 => {
            let multiplier = HalfMultiplier::new(isa).or_else(|| HalfMultiplier::emulated(isa))?;
            // SAFETY: the contract of the field.
            let multiply =
                |it: &HalfMultiplier, product: &_, pool: &dyn ThreadPool| unsafe { it.run(product, pool, &|_| ()) };
            Some(Box::new(GroupedProduct { ragged, multiplier, multiply }))
        }
        _ => None,
    }
}

impl<M: Send + Sync, T: Copy> Body for GroupedProduct<M, T> {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let [left, right, ends, result] = operands else { unreachable!("a grouped product has four tensors") };
        let matrices = [left, right, result].map(|it| Operand { extents: Cow::Borrowed(&it.extents), ..*it });
        let whole = product::product(&matrices)?;
        check_sizes("a grouped product", operands, ends.extents.sizes[0] == whole.batch as i64)?;
        // SAFETY: the caller's promise, for as many elements as there are.
        let end = |at: i64| i64::from(unsafe { *ends.first::<i32>().offset((at * ends.extents.strides[0]) as isize) });
        // SAFETY: the caller's promise. Each group is a part of the whole, and those that run at once are disjoint.
        let multiply =
            |group: &Product<T>, pool: &dyn ThreadPool| unsafe { (self.multiply)(&self.multiplier, group, pool) };
        for_each_group(self.ragged, &whole, (0..ends.extents.sizes[0]).map(end), pool, &multiply);
        Ok(())
    }
}
