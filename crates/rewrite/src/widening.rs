//! Half-precision products that are quicker in float32: all of them, on a processor that has no instructions for them.
//!
//! Eager sums them in float32 and rounds once, but in code that may be many times slower than its float32 code. Widening
//! the operands gives the same arithmetic at float32 speed, and the conversions fuse with their neighbours.

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Call, DType, Device, OpId, Outcome, TensorType, aten};
use firesteel_ops::rules::{Convolved, Slots};
use firesteel_target::Target;

use crate::convolution::Convolution;

const PRODUCTS: [OpId; 4] = [aten::mm, aten::bmm, aten::addmm, aten::baddbmm];
const ATTENTION: [OpId; 2] =
    [aten::_scaled_dot_product_flash_attention_for_cpu, aten::_scaled_dot_product_flash_attention_for_cpu_backward];
/// A thinner product only streams its matrix from memory, and is better off with half the bytes.
const THINNEST_PRODUCT: i64 = 4;
/// So is a bfloat16 matrix that lies by columns, for up to this many rows: our kernels read it as it is.
const MOST_STREAMED_ROWS: i64 = 12;

/// The call's results by way of float32, if it is a CPU product, attention or convolution that is quicker so.
pub(crate) fn widened(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
    target: &Target,
) -> Option<Slots<Value>> {
    let is_attention = ATTENTION.contains(&call.op);
    let first = results.iter().find_map(Outcome::tensor).filter(|ty| matches!(ty.dtype, DType::BF16 | DType::F16))?;
    let convolution = Convolution::of(call, results, |&operand| builder.ty(operand));
    let weight_at = convolution.as_ref().map(|convolution| convolution.weight_at);
    // The normalizer, which a backward takes, has three dimensions.
    let is_wide_mask = |ty: &TensorType| ty.dtype == DType::F32 && ty.rank() != 3;
    let has_wide_mask = || call.operands().into_iter().any(|&operand| is_wide_mask(builder.ty(operand)));
    let is_quicker = match convolution {
        Some(convolution) => convolution.is_widened(target),
        None if is_attention && target.cpu.has_bfloat16_kernels() && first.dtype == DType::BF16 => has_wide_mask(),
        None => target.cpu.is_slow(first.dtype) || (!target.cpu.library_is_tuned && is_attention),
    };
    is_quicker.then_some(())?;
    let is_thick = first.sizes.iter().rev().take(2).all(|side| side.hint() >= THINNEST_PRODUCT);
    let operands = call.operands();
    let mut types =
        operands.iter().map(|&&operand| builder.ty(operand)).chain(results.iter().filter_map(Outcome::tensor));
    // Attention keeps its normalizer, and may take its mask, in float32.
    let is_alike = |dtype| dtype == first.dtype || (is_attention && dtype == DType::F32);
    let is_plain = types.all(|ty| is_alike(ty.dtype) && ty.device == Device::Cpu && !ty.opaque);
    let is_streamed = || {
        let (right, side) = (builder.ty(*operands[operands.len() - 1]), first.rank() - 2);
        first.dtype == DType::BF16 && first.sizes[side].hint() <= MOST_STREAMED_ROWS && right.strides[side] == 1
    };
    let is_product = is_attention || (PRODUCTS.contains(&call.op) && !is_streamed());
    (is_plain && (weight_at.is_some() || (is_product && is_thick))).then_some(())?;

    let mut layouts: Vec<_> = operands.iter().map(|&&operand| builder.ty(operand).densified()).collect();
    for (at, role) in weight_at.into_iter().flat_map(|at| [(at - 1, Convolved::Input), (at, Convolved::Weight)]) {
        let ty = builder.ty(*operands[at]);
        layouts[at] = role.densified(ty);
        // Where only its gaps say that an operand is channels-last, a copy would give the library another layout.
        (role.asks_for_channels_last(&layouts[at]) == role.asks_for_channels_last(ty)).then_some(())?;
    }
    let mut layouts = layouts.iter();
    let wide = call.with_operands(|&operand| {
        let wide = builder.cast(operand, DType::F32);
        builder.with_strides(wide, &layouts.next().expect("one for each operand").strides)
    });
    let types: Vec<_> = results.iter().map(|result| result.map(|ty| ty.with_dtype(DType::F32))).collect();
    let sums = builder.call(wide, &types);
    let round = |(sum, result): (&Outcome<Value>, &Outcome<TensorType>)| {
        let rounded = builder.cast(*sum.tensor()?, result.tensor()?.dtype);
        Some(builder.with_strides(rounded, &result.tensor()?.strides))
    };
    Some(sums.iter().zip(results).map(round).collect())
}
