//! `mm`, `bmm` and `mv`, and their forms with an addend, with no scaling.

use firesteel_cpu::ThreadPool;
use firesteel_cpu_linalg::{Abridged, Finish, HalfMultiplier, Multiplier, Product, Real};
use firesteel_ir::program::{View, Window};
use firesteel_ir::{Arg, Call, DType, Size, aten};
use firesteel_target::Target;

use super::{Body, Operand, broadcast, check_sizes, has_contiguous_rows, workspace};
use crate::RunError;

/// Up to this many multiplications, calling the library costs more than its tuning can win back.
const SMALL_WORK: i64 = 1 << 18;

/// A body whose last tensor is the result of a product, or of a convolution.
pub(crate) trait Multiply: Send + Sync {
    /// # Safety
    /// As for [`Body::run`]. `finish` may use the part of the result that it is given.
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError>;
}

pub(super) fn recognize(
    call: &Call<View>,
    windows: &mut [Window],
    dtype: DType,
    target: &Target,
) -> Option<Box<dyn Body>> {
    let isa = target.cpu.isa;
    let rank = if matches!(call.op, aten::bmm | aten::baddbmm) { 3 } else { 2 };
    let is_one = |arg: &Arg<View>| matches!(arg, Arg::Scalar(s) if s.as_const().is_some_and(|c| c.to_f64() == 1.0));
    call.args.iter().skip(windows.len() - 1).all(is_one).then_some(())?;
    let [addend @ .., left, right, result] = windows else { return None };
    if matches!(call.op, aten::mv | aten::addmv) {
        for vector in addend.iter_mut().chain([&mut *right, &mut *result]) {
            vector.sizes.push(Size::ONE);
            vector.strides.push(Size::ONE);
        }
    }
    ([&left, &right, &result].iter().all(|window| window.sizes.len() == rank) && has_contiguous_rows(result))
        .then_some(())?;
    if let [addend] = addend {
        broadcast(addend, &result.sizes).filter(|()| has_contiguous_rows(addend))?;
    }
    let sides = [&left.sizes[rank - 2], &left.sizes[rank - 1], &right.sizes[rank - 1]].map(Size::hint);
    // On such a processor, the lowering has widened all products but the thin ones.
    if dtype == DType::BF16 && target.cpu.is_slow(dtype) {
        let is_read_in_place = right.strides[rank - 2] == 1 && (left.strides[rank - 1] == 1 || sides[0] < sides[2]);
        return Some(Box::new(HalfMultiplier::emulated(isa).filter(|_| is_read_in_place)?));
    }
    (sides.into_iter().fold(1, i64::saturating_mul) <= SMALL_WORK || !target.cpu.library_is_tuned).then_some(())?;
    match dtype {
        DType::F32 => Some(Box::new(f32::multiplier(isa)?)),
        DType::F64 => Some(Box::new(f64::multiplier(isa)?)),
        DType::BF16 => Some(Box::new(HalfMultiplier::new(isa)?)),
        _ => None,
    }
}

fn product<T>(operands: &[Operand]) -> Result<Product<T>, RunError> {
    let [addend @ .., left, right, result] = operands else { unreachable!("a product has three matrices") };
    let sizes = |operand: &Operand| match operand.extents.sizes[..] {
        [batch, rows, columns] => [batch, rows, columns].map(|size| size as usize),
        _ => [1, operand.extents.sizes[0] as usize, operand.extents.sizes[1] as usize],
    };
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
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError> {
        // SAFETY: the caller's promise.
        unsafe { self.multiply(operands, pool, &|_| ()) }
    }

    fn as_product(&self) -> Option<&dyn Multiply> {
        Some(self)
    }
}
