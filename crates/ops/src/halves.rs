//! Half-precision products on a processor that has no instructions for them.
//!
//! Eager sums them in float32 and rounds once, but in code that is many times slower than its float32 code. Widening
//! the operands gives the same arithmetic at float32 speed, and the conversions fuse with their neighbours.

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Call, DType, Device, Outcome, TensorType};

use crate::table::Slots;

const PRODUCTS: [&str; 4] = ["aten.mm.default", "aten.bmm.default", "aten.addmm.default", "aten.baddbmm.default"];
const CONVOLUTIONS: [&str; 2] = ["aten.convolution.default", "aten.convolution_backward.default"];
/// A thinner product only streams its matrix from memory, and is better off with half the bytes.
const THINNEST_PRODUCT: i64 = 4;

/// The call's results by way of float32, if it is a CPU product or convolution all in one of `dtypes`.
pub(crate) fn widened(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
    dtypes: &[DType],
) -> Option<Slots<Value>> {
    let first = results.iter().find_map(Outcome::tensor).filter(|ty| dtypes.contains(&ty.dtype))?;
    let is_thick = first.sizes.iter().rev().take(2).all(|side| side.hint() >= THINNEST_PRODUCT);
    let operands = call.operands();
    let mut types =
        operands.iter().map(|&&operand| builder.ty(operand)).chain(results.iter().filter_map(Outcome::tensor));
    let is_plain = types.all(|ty| (ty.dtype, ty.device, ty.opaque) == (first.dtype, Device::Cpu, false));
    (is_plain && (CONVOLUTIONS.contains(&&*call.op) || (PRODUCTS.contains(&&*call.op) && is_thick))).then_some(())?;

    let wide = call.with_operands(|&operand| {
        let strides = builder.ty(operand).densified().strides;
        let wide = builder.cast(operand, DType::F32);
        builder.with_strides(wide, &strides)
    });
    let types: Vec<_> = results.iter().map(|result| result.map(|ty| ty.with_dtype(DType::F32))).collect();
    let sums = builder.call(wide, &types);
    let round = |(sum, result): (&Outcome<Value>, &Outcome<TensorType>)| {
        let rounded = builder.cast(*sum.tensor()?, first.dtype);
        Some(builder.with_strides(rounded, &result.tensor()?.strides))
    };
    Some(sums.iter().zip(results).map(round).collect())
}
