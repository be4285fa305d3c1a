//! A CPU product with `alpha` or `beta`, as a plain one for our kernels with the scaling as its epilogue.

use std::cell::RefCell;

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Arg, Call, DType, Device, Outcome, TensorType, aten};
use firesteel_ops::rules::{Args, Expr, may_broadcast, plain_scales, require};

/// The result of `call`, if it is such a product.
pub(crate) fn scaled_product(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
) -> Option<Value> {
    let plain = match call.op {
        aten::addmm => aten::mm,
        aten::baddbmm => aten::bmm,
        _ => return None,
    };
    // Half precision would round the product before it is scaled, which eager does not.
    let ty = results.first()?.tensor().filter(|ty| ty.device == Device::Cpu && ty.is_native())?;
    require([DType::F32, DType::F64].contains(&ty.dtype))?;
    let args = Args(call.args.clone());
    let (bias, beta, alpha) = (args.tensor(0)?, args.number(3)?, args.number(4)?);
    let is_alike =
        |operand: &&Value| (builder.ty(**operand).dtype, builder.ty(**operand).is_native()) == (ty.dtype, true);
    require(call.operands().iter().all(is_alike) && may_broadcast(&builder.ty(bias).sizes, &ty.sizes))?;
    require((beta, alpha) != (1.0, 1.0) && plain_scales(beta, alpha).is_some())?;

    let factors = vec![Arg::Tensor(args.tensor(1)?), Arg::Tensor(args.tensor(2)?)];
    let unscaled = Call { op: plain, args: factors, ..call.clone() };
    let product = *builder.call(unscaled, results)[0].tensor()?;
    let shared = RefCell::new(std::mem::take(builder));
    let [product, bias] = [product, bias].map(|value| Expr { builder: &shared, value });
    // A `beta` of zero keeps the bias's NaNs out.
    let sum = if beta == 0.0 { product * alpha } else { product * alpha + bias * beta };
    let sum = sum.with_strides(&ty.strides).value;
    *builder = shared.take();
    Some(sum)
}
