//! `mm`, `bmm`, `addmm` and `baddbmm`, with no scaling.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_dense::{Multiplier, Product, Real, library_is_tuned};
use firesteel_ir::program::{View, Window};
use firesteel_ir::{Arg, Call, DType, Size};

use super::{Body, Operand, broadcast, check_sizes, has_contiguous_rows};
use crate::RunError;

/// Up to this many multiplications, calling the library costs more than its tuning can win back.
const SMALL_WORK: i64 = 1 << 18;
/// A product with a shorter side only streams a matrix from memory, which the library does without packing it.
const SHORTEST_SIDE: i64 = 4;

pub(super) fn recognize(call: &Call<View>, windows: &mut [Window], dtype: DType, isa: Isa) -> Option<Box<dyn Body>> {
    let rank = if call.op.contains("bmm") { 3 } else { 2 };
    let is_one = |arg: &Arg<View>| matches!(arg, Arg::Scalar(s) if s.as_const().is_some_and(|c| c.to_f64() == 1.0));
    call.args.iter().skip(windows.len() - 1).all(is_one).then_some(())?;
    let [addend @ .., left, right, result] = windows else { return None };
    ([&left, &right, &result].iter().all(|window| window.sizes.len() == rank) && has_contiguous_rows(result))
        .then_some(())?;
    if let [addend] = addend {
        broadcast(addend, &result.sizes).filter(|()| has_contiguous_rows(addend))?;
    }
    let sides = [&left.sizes[rank - 2], &left.sizes[rank - 1], &right.sizes[rank - 1]].map(Size::hint);
    let small = sides.into_iter().fold(1, i64::saturating_mul) <= SMALL_WORK;
    (small || (!library_is_tuned() && sides[0].min(sides[2]) >= SHORTEST_SIDE)).then_some(())?;
    match dtype {
        DType::F32 => Some(Box::new(f32::multiplier(isa)?)),
        DType::F64 => Some(Box::new(f64::multiplier(isa)?)),
        _ => None,
    }
}

impl<T: Real> Body for Multiplier<T> {
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError> {
        let [addend @ .., left, right, result] = operands else { unreachable!("a product has three matrices") };
        let sizes = |operand: &Operand| match operand.extents.sizes[..] {
            [batch, rows, columns] => [batch, rows, columns].map(|size| size as usize),
            _ => [1, operand.extents.sizes[0] as usize, operand.extents.sizes[1] as usize],
        };
        let ([batch, rows, depth], columns) = (sizes(left), sizes(right)[2]);
        check_sizes(
            "a matrix product",
            operands,
            (sizes(right), sizes(result)) == ([batch, depth, columns], [batch, rows, columns]),
        )?;
        let (left, right, result) = (left.matrix(), right.matrix(), result.matrix());
        let addend = addend.first().map(Operand::matrix);
        // SAFETY: the caller's promise, for the sizes that were just checked.
        unsafe { Multiplier::run(self, &Product { batch, rows, columns, depth, left, right, addend, result }, pool) };
        Ok(())
    }
}
