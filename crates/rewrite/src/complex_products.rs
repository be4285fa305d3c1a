//! Complex matrix products, in real arithmetic.
//!
//! An outer product or a product with a vector is a multiplication and a sum, which fuse. Any other is one real product
//! in which the smaller factor is the block matrix `[[re, -im], [im, re]]` or its transpose, and the larger has its two
//! parts side by side. The kernels that lay the factors out also do the conjugations and permutations before them.

use std::cell::RefCell;

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Arg, Call, Device, Outcome, Size, TensorType, aten, dense_strides};
use firesteel_ops::rules::{Complex, Expr, Typed, replaced, require};
use firesteel_target::Target;

use crate::generated_products::Factors;

/// The result of `call`, if it is a complex product that is quicker so than in the library.
pub(crate) fn complex_product(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
    target: &Target,
) -> Option<Value> {
    let ty = results.first()?.tensor().filter(|ty| ty.dtype.is_complex() && ty.is_addressable())?;
    let factors = Factors::of(builder, call, ty)?;
    let has_vector = ty.rank() == 1 || ty.sizes.iter().rev().take(2).any(|side| *side == 1);
    let is_ours = ty.device == Device::Cpu && target.cpu.has_linalg_kernels() && !target.cpu.library_is_tuned;
    require(factors.depth == 1 || is_ours)?;

    let shared = RefCell::new(std::mem::take(builder));
    let parts = |value| Expr { builder: &shared, value }.parts();
    let (left, right) = (parts(factors.left), parts(factors.right));
    let product = if factors.depth == 1 || has_vector {
        let terms = left.map(|part| factors.spread_left(part)) * right.map(|part| factors.spread_right(part));
        terms.map(|part| part.sum(&[ty.rank()]).squeeze(&[ty.rank()]) + 0)
    } else {
        by_blocks(left, right, call)
    };
    let sum = factors.addend.map_or(product, |addend| product + parts(addend));
    let value = sum.join().with_strides(&ty.strides).value;
    *builder = shared.take();
    Some(value)
}

fn by_blocks<'a>(left: Complex<'a>, right: Complex<'a>, call: &Call<Value>) -> Complex<'a> {
    let (rows, columns) = (left.re.rank() - 2, left.re.rank() - 1);
    let beside = |a, b| Expr::concat(columns, &[a, b]);
    let above = |a, b| Expr::concat(rows, &[a, b]);
    let (a, b, halved) = if left.re.numel().hint() <= right.re.numel().hint() {
        (above(beside(left.re, -left.im), beside(left.im, left.re)), above(right.re, right.im), rows)
    } else {
        (beside(left.re, left.im), above(beside(right.re, right.im), beside(-right.im, right.re)), columns)
    };
    let args = [(a, left.re), (b, right.re)].map(|(factor, like)| Arg::Tensor(oriented(factor, like).value));
    let op = if rows == 0 { aten::mm } else { aten::bmm };
    let ty = TensorType::contiguous(a.dtype(), a.device(), replaced(&a.sizes(), columns, b.size(columns)));
    let product = a.build(|builder| builder.shared_call(Call::new(op, args.into(), call.loc.clone()), &[ty])[0]);
    let length = if halved == rows { left.re.size(rows) } else { right.re.size(columns) };
    Complex { re: product.narrow(halved, &Size::ZERO, &length), im: product.narrow(halved, &length, &length) }
}

/// A batch of dense matrices, which are column-major if those of `like` are.
fn oriented<'a>(matrices: Expr<'a>, like: Expr<'a>) -> Expr<'a> {
    let (mut order, rank) = (matrices.all_dims(), matrices.rank());
    if like.ty().order().last() == Some(&(rank - 2)) {
        order.swap(rank - 2, rank - 1);
    }
    matrices.with_strides(&dense_strides(&matrices.sizes(), &order))
}
