//! The library calls of a program, and the route that each takes.

use cranelift_entity::PrimaryMap;
use firesteel_ir::program::{Buffer, View};
use firesteel_ir::{Arg, Call, DType, Device, Scalar, Size, TensorType, aten, builtin};
use firesteel_runtime::Resolved;

use crate::dispatcher::BoxedCall;
use crate::philox::Reservation;
use crate::symbols::libtorch;
use crate::{Embedder, Generator, Tensor};

/// `O` is an [`Embedder::Operator`].
pub struct Library<O>(pub(crate) Route<O>);

/// Where a route that has a binding declines, the call goes through that after all.
pub(crate) enum Route<O> {
    Dispatcher(BoxedCall, O),
    Product(Product, O),
    Bernoulli { generator: Generator, probability: Scalar, binding: O },
    Reservation(Reservation),
    Binding(O),
}

/// An operator that libtorch's C interface can run into a tensor of ours.
#[derive(Clone, Copy)]
pub(crate) enum Product {
    Mm,
    Bmm,
    Addmm,
}

impl<O> Library<O> {
    pub fn resolve<E: Embedder<Operator = O>>(
        embedder: &E,
        call: &Call<View>,
        types: &PrimaryMap<Buffer, TensorType>,
    ) -> Result<Resolved<Self>, E::Error> {
        let route = Route::choose(embedder, call, types)?;
        Ok(match (&route, call.op) {
            (Route::Product(..), _) => Resolved::Fills(Self(route)),
            (_, aten::_local_scalar_dense | aten::item) => Resolved::Item(Self(route)),
            _ => Resolved::Returns(Self(route)),
        })
    }
}

impl<O> Route<O> {
    fn choose<E: Embedder<Operator = O>>(
        embedder: &E,
        call: &Call<View>,
        types: &PrimaryMap<Buffer, TensorType>,
    ) -> Result<Self, E::Error> {
        if call.op == builtin::reserve_draws {
            return Ok(Self::Reservation(Reservation::load(embedder, call)?));
        }
        let binding = embedder.resolve(call)?;
        if call.operands().into_iter().chain(call.tensor_results()).all(|view| types[view.buffer].is_native()) {
            if let Some(product) = Product::of(call, types) {
                return Ok(Self::Product(product, binding));
            }
            if call.op == aten::bernoulli_::float
                && let [Arg::Tensor(view), Arg::Scalar(probability), generator @ ..] = &call.args[..]
                && matches!(generator, [] | [Arg::None])
                && types[view.buffer].device == Device::Cpu
                && let Some(generator) = embedder.cpu_generator()?
            {
                return Ok(Self::Bernoulli { generator, probability: probability.clone(), binding });
            }
        }
        Ok(match embedder.boxed(&binding, call)? {
            Some(boxed) => Self::Dispatcher(boxed, binding),
            None => Self::Binding(binding),
        })
    }
}

impl Product {
    fn of(call: &Call<View>, types: &PrimaryMap<Buffer, TensorType>) -> Option<Self> {
        let is_one = |arg: &Arg<View>| match arg {
            Arg::Scalar(scalar) => scalar.as_const().is_some_and(|value| value.cast(DType::F64).to_f64() == 1.0),
            _ => false,
        };
        let (product, operands) = match call.op {
            aten::mm => (Self::Mm, 2),
            aten::bmm => (Self::Bmm, 2),
            aten::addmm => (Self::Addmm, 3),
            _ => return None,
        };
        let unscaled = call.args.iter().skip(operands).all(is_one);
        let is_plain = unscaled && call.operands().len() == operands && call.tensor_results().count() == 1;
        (is_plain && is_accepted(call, types)).then_some(product)
    }

    /// Whether it succeeded. It needs no GIL.
    pub fn run(self, operands: &[&Tensor], result: &Tensor) -> bool {
        let (functions, out) = (&libtorch().functions, result.handle());
        // SAFETY: all handles are alive.
        let status = unsafe {
            match (self, operands) {
                (Self::Mm, [a, b]) => (functions.mm_out)(out, a.handle(), b.handle()),
                (Self::Bmm, [a, b]) => (functions.bmm_out)(out, a.handle(), b.handle()),
                (Self::Addmm, [bias, a, b]) => {
                    (functions.addmm_out)(out, bias.handle(), a.handle(), b.handle(), 1.0, 1.0)
                }
                _ => return false,
            }
        };
        status == 0
    }
}

/// Whether a product passes the checks that fake tensors leave out. Older versions of the C interface print a backtrace
/// for a call that they refuse.
fn is_accepted(call: &Call<View>, types: &PrimaryMap<Buffer, TensorType>) -> bool {
    let operands = call.operands();
    let Some(result) = call.tensor_results().next().map(|view| &types[view.buffer]) else { return false };
    let has_kernel = result.dtype.is_float() || (result.dtype.is_integer() && result.device == Device::Cpu);
    let matches = |view: &&View| (types[view.buffer].dtype, types[view.buffer].device) == (result.dtype, result.device);
    // A bias may not make the result larger than the product.
    let sizes = |view: &View| view.window_in(&types[view.buffer]).sizes;
    let [.., left, right] = operands[..] else { return false };
    let (mut product, columns) = (sizes(left), sizes(right).pop());
    product.pop();
    product.extend(columns);
    let hints = |sizes: &[Size]| sizes.iter().map(Size::hint).collect::<Vec<_>>();
    has_kernel && operands.iter().all(matches) && hints(&product) == hints(&result.sizes)
}
