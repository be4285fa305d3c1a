//! The library's CPU products of packed weights and of float8, as a dequantization and a float32 product.
//!
//! That is the arithmetic which they do themselves. The dequantization then becomes our product's prologue, and the
//! scaling and the rounding fuse with what follows.

use std::cell::RefCell;

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Arg, Binary, Call, DType, Device, Outcome, Size, SourceLoc, TensorType, aten, contiguous_strides};
use firesteel_ops::rules::{Args, Expr, Typed, require};
use firesteel_target::Target;

/// With fewer rows of bfloat16 the library's kernel for 4-bit weights is quicker. For other dtypes it has no vector code.
const FEWEST_INT4_ROWS: i64 = 16;

/// The result of `call`, if it is such a product.
pub(crate) fn quantized_product(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
    target: &Target,
) -> Option<Value> {
    let lower = match call.op {
        aten::_weight_int8pack_mm => int8_weights,
        aten::_weight_int4pack_mm_for_cpu => int4_weights,
        aten::_scaled_mm => scaled_float8,
        _ => return None,
    };
    let ty = results.first()?.tensor().filter(|ty| ty.rank() == 2 && ty.dtype.widened() == DType::F32)?;
    let is_ours =
        |ty: &TensorType| ty.device == Device::Cpu && ty.is_addressable() && Size::ZERO.surely_lt(&ty.numel());
    require(call.operands().into_iter().map(|&operand| builder.ty(operand)).chain([ty]).all(is_ours))?;
    require(target.cpu.has_linalg_kernels() && !target.cpu.library_is_tuned)?;

    let shared = RefCell::new(std::mem::take(builder));
    let args = Args(call.args.iter().map(|arg| arg.map(&mut |&value| Expr { builder: &shared, value })).collect());
    let product = lower(&Site { args, ty, loc: &call.loc, target });
    let product = product.map(|product| product.cast(ty.dtype).with_strides(&ty.strides).value);
    *builder = shared.take();
    product
}

/// Each lowering declines what the library would refuse, before it builds anything.
struct Site<'a> {
    args: Args<Expr<'a>>,
    /// That of the result.
    ty: &'a TensorType,
    loc: &'a SourceLoc,
    target: &'a Target,
}

impl<'a> Site<'a> {
    fn contiguous(&self, at: usize, dtype: DType, sizes: &[Size]) -> Option<Expr<'a>> {
        self.args.tensor(at).filter(|x| x.inspect(|ty| ty.dtype == dtype && ty.sizes == sizes && ty.is_contiguous()))
    }

    /// The left factor of a product of packed weights, with the depth and the columns.
    fn input(&self) -> Option<(Expr<'a>, Size, Size)> {
        let depth = self.args.tensor(0)?.sizes().pop()?;
        let x = self.contiguous(0, self.ty.dtype, &[self.ty.sizes[0].clone(), depth.clone()])?;
        Some((x, depth, self.ty.sizes[1].clone()))
    }

    fn multiply(&self, left: Expr<'a>, right: Expr<'a>) -> Expr<'a> {
        let factors = [left, right].map(|factor| Arg::Tensor(factor.cast(DType::F32).value));
        let sums = Outcome::Tensor(TensorType::contiguous(DType::F32, Device::Cpu, self.ty.sizes.clone()));
        left.build(|builder| {
            let results = builder.call(Call::new(aten::mm, factors.into(), self.loc.clone()), &[sums]);
            *results[0].tensor().expect("a product has a result")
        })
    }
}

fn int8_weights<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let (x, depth, columns) = c.input()?;
    let weights = c.contiguous(1, DType::I8, &[columns.clone(), depth])?;
    let scales = c.contiguous(2, x.dtype(), &[columns])?;
    Some(c.multiply(x, weights.permute(&[1, 0])) * scales.widen())
}

/// The weights of each block of columns lie by rows. A byte holds a column of its first half, and one of its second.
fn int4_weights<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let (x, depth, columns) = c.input()?;
    let (block, group) = (Size::from(i64::from(c.target.cpu.int4_block?)), Size::from(c.args.int(2)?));
    require(x.dtype() != DType::BF16 || x.size(0).hint() >= FEWEST_INT4_ROWS)?;
    require([32, 64, 128, 256].iter().any(|&allowed| group == allowed))?;
    let (blocks, groups, two) = (columns.exact_div(&block)?, depth.exact_div(&group)?, Size::from(2));
    let packed = c.contiguous(1, DType::U8, &[columns.clone(), depth.exact_div(&two)?])?;
    let affine = c.contiguous(3, x.dtype(), &[groups.clone(), columns.clone(), two.clone()])?;

    let bytes = packed.reshape(&[blocks, depth.clone(), block.exact_div(&two)?]).permute(&[1, 0, 2]).widen();
    let codes =
        Expr::concat(2, &[bytes & 15, bytes.binary(Binary::Shr, 4)]).reshape(&[groups.clone(), group, columns.clone()]);
    let [scales, zeros] = [0, 1].map(|which: i64| {
        let sizes = [groups.clone(), Size::ONE, columns.clone()];
        affine.view(&sizes, |at| vec![at[0].clone(), at[2].clone(), which.into()]).widen()
    });
    let sizes = [depth, columns];
    let weights = (codes - 8).cast(DType::F32).mul_add(scales, zeros).reshape(&sizes);
    Some(c.multiply(x, weights.with_strides(&contiguous_strides(&sizes))))
}

/// With one scale for each factor.
fn scaled_float8<'a>(c: &Site<'a>) -> Option<Expr<'a>> {
    let factor = |at: usize| c.args.tensor(at).filter(|x| x.rank() == 2 && x.dtype().float8().is_some());
    let scale = |at: usize| c.args.tensor(at).filter(|x| x.dtype() == DType::F32 && x.numel() == 1);
    let ([left, right], scales) = ([factor(0)?, factor(1)?], [scale(2)?, scale(3)?]);
    require(left.size(1) == right.size(0) && !c.args.given(5))?;
    let bias = if c.args.given(4) { Some(c.contiguous(4, c.args.tensor(4)?.dtype(), &[right.size(1)])?) } else { None };
    require(bias.is_none_or(|bias| bias.dtype().widened() == DType::F32))?;
    let scaled = |x: Expr<'a>, scale: Expr<'a>| x.cast(DType::F32) * scale.reshape(&[]);
    let product = c.multiply(scaled(left, scales[0]), scaled(right, scales[1]));
    Some(bias.map_or(product, |bias| product + bias.widen()))
}
