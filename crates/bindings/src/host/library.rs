//! The library calls of a program. All can go through Python, and the most frequent have a shortcut.

use cranelift_entity::PrimaryMap;
use firesteel_ir::program::{Buffer, View};
use firesteel_ir::{Arg, Bindings, Call, DType, Device, Outcome, Scalar, Size, SourceLoc, TensorType, aten, builtin};
use firesteel_runtime::{Resolved, Returned, Returns};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::Operator;
use super::generator::Generator;
use super::libtorch::libtorch;
use super::philox::Reservation;
use super::tensor::{Tensor, TensorRef};
use crate::convert::element_from_py;

pub struct Library {
    /// `None` for a call of our own, which has only its shortcut.
    operator: Option<Operator>,
    results: Vec<Outcome<()>>,
    pub shortcut: Option<Shortcut>,
    loc: SourceLoc,
}

/// A way to run a call without Python. Where it declines or fails, the call goes through Python after all.
pub enum Shortcut {
    Product(Product),
    Bernoulli { generator: Generator, probability: Scalar },
    Reservation(Reservation),
}

/// An operator that libtorch's C interface can run into a tensor of ours.
#[derive(Clone, Copy)]
pub enum Product {
    Mm,
    Bmm,
    Addmm,
}

impl Library {
    pub fn resolve(
        py: Python<'_>,
        call: &Call<View>,
        types: &PrimaryMap<Buffer, TensorType>,
    ) -> PyResult<Resolved<Self>> {
        let native = |view: &View| types[view.buffer].is_native();
        let all_native = call.operands().into_iter().chain(call.tensor_results()).all(native);
        let library = Self {
            operator: (call.op != builtin::reserve_draws)
                .then(|| Operator::load_beneath_autograd(py, call))
                .transpose()?,
            results: call.results.iter().map(|result| result.map(|_| ())).collect(),
            shortcut: if all_native { Shortcut::of(py, call, types)? } else { None },
            loc: call.loc.clone(),
        };
        let fills = matches!(library.shortcut, Some(Shortcut::Product(_)));
        Ok(if fills { Resolved::Fills(library) } else { Resolved::Returns(library) })
    }

    pub fn call(&self, py: Python<'_>, operands: &[&Tensor], bindings: &Bindings) -> PyResult<Returns<Tensor>> {
        let operands = operands.iter().map(|operand| operand.to_py(py)).collect::<PyResult<SmallVec<[_; 8]>>>()?;
        let operator = self.operator.as_ref().expect("a call of our own never declines");
        let returned = operator.call(py, &operands, bindings).inspect_err(|error| self.annotate(py, error))?;
        let convert = |(position, object): (usize, Bound<'_, PyAny>)| {
            Ok(match (self.results.get(position), TensorRef::of(&object)) {
                (Some(Outcome::Tensor(())), Some(tensor)) => {
                    // SAFETY: the object is alive.
                    let shared = unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) } > 1 || tensor.has_other_owners();
                    Returned::Tensor { tensor: tensor.to_owned(), shared }
                }
                (Some(Outcome::Tensor(())), None) if object.is_none() => {
                    Returned::Tensor { tensor: Tensor::undefined(), shared: false }
                }
                (Some(Outcome::Symbol(symbol)), _) => Returned::Number(element_from_py(&object, symbol.kind.dtype())?),
                _ => Returned::Nothing,
            })
        };
        operator.flatten(returned)?.into_iter().enumerate().map(convert).collect()
    }

    /// Adds the user's line to an exception's traceback, where Python is new enough to have notes.
    fn annotate(&self, py: Python<'_>, error: &PyErr) {
        if self.loc.0.is_some() {
            error.value(py).call_method1("add_note", (format!("  {}", self.loc),)).ok();
        }
    }
}

impl Shortcut {
    fn of(py: Python<'_>, call: &Call<View>, types: &PrimaryMap<Buffer, TensorType>) -> PyResult<Option<Self>> {
        Ok(match (call.op, &call.args[..]) {
            (aten::bernoulli_::float, [Arg::Tensor(view), Arg::Scalar(probability), generator @ ..])
                if matches!(generator, [] | [Arg::None]) && types[view.buffer].device == Device::Cpu =>
            {
                Generator::default_cpu(py)?
                    .map(|generator| Self::Bernoulli { generator, probability: probability.clone() })
            }
            (builtin::reserve_draws, _) => Some(Self::Reservation(Reservation::load(py, call)?)),
            _ => Product::of(call, types).map(Self::Product),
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
