//! What a lowering is given: one call's arguments, with ATen's rules for promoting and converting them.

use std::cell::RefCell;
use std::ops::Deref;

use firesteel_ir::prim::{Builder, Failure, Value, broadcast_sizes};
use firesteel_ir::{Arg, DType, Device, Element, ErrorKind, Outcome, Scalar, ScalarKind, ScalarOp, Size, TensorType};

use crate::args::{Args, Typed, may_broadcast, require};
use crate::expr::{Expr, arithmetic_dtype};

pub(crate) struct Site<'a> {
    pub args: Args<Expr<'a>>,
    pub builder: &'a RefCell<Builder>,
    /// Where every tensor among `args` is.
    pub device: Device,
    /// Those of them that were CPU tensors with no dimensions, brought to another device.
    pub hosted: Vec<Value>,
    pub known: Known<'a>,
}

/// What is known about a call besides its arguments. The default knows nothing, and checks nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Known<'a> {
    /// The recorded types of its results.
    pub results: Option<&'a [Outcome<TensorType>]>,
    /// Whether it overwrites operands.
    pub writes: bool,
    /// Whether its data needs checking.
    pub checked: bool,
    /// As in [`firesteel_target::Gpu::clamps_order_zeros`].
    pub orders_zeros: bool,
    /// As in [`firesteel_target::Gpu::is_deterministic`].
    pub is_deterministic: bool,
    /// As in [`firesteel_target::Gpu::has_fast_float64`].
    pub has_fast_float64: bool,
    /// As in [`firesteel_target::Target::float8_saturates`].
    pub float8_saturates: bool,
}

/// The dtypes that a pointwise operator has kernels for.
#[derive(Clone, Copy)]
pub(crate) enum Domain {
    Any,
    /// Everything but bool.
    Numbers,
    Integers,
    /// Integers and bool.
    Bits,
    Floats,
    /// Everything, with integers and bool becoming the default float.
    ToFloat,
}

impl<'a> Deref for Site<'a> {
    type Target = Args<Expr<'a>>;
    fn deref(&self) -> &Self::Target {
        &self.args
    }
}

impl<'a> Site<'a> {
    pub fn build(&self, build: impl FnOnce(&mut Builder) -> Value) -> Expr<'a> {
        Expr { builder: self.builder, value: build(&mut self.builder.borrow_mut()) }
    }

    pub fn on_cpu(&self) -> bool {
        self.device == Device::Cpu
    }

    pub fn recorded(&self, result: usize) -> Option<&'a TensorType> {
        self.known.results?.get(result)?.tensor()
    }

    /// PyTorch's default dtype, which only the recorded result can show.
    pub fn default_float(&self) -> DType {
        self.recorded(0).map(|ty| ty.dtype.real()).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32)
    }

    /// The dtype that a Python number of this kind gives a tensor.
    pub fn dtype_of(&self, kind: ScalarKind) -> DType {
        if kind == ScalarKind::Float { self.default_float() } else { kind.dtype() }
    }

    /// A tensor argument of a float dtype.
    pub fn float(&self, at: usize) -> Option<Expr<'a>> {
        self.tensor(at).filter(|x| x.dtype().is_float())
    }

    /// A tensor argument that must have `dtype` already.
    pub fn tensor_of(&self, at: usize, dtype: DType) -> Option<Expr<'a>> {
        self.tensor(at).filter(|x| x.dtype() == dtype)
    }

    /// The common dtype of some arguments. Tensors with dimensions outrank those without, which outrank Python
    /// numbers; a lower rank counts only if it is of a higher kind. A complex dtype counts as that of its parts.
    pub fn promoted(&self, domain: Domain, args: &[usize]) -> Option<DType> {
        let mut ranks = [None; 3];
        for &at in args {
            let (rank, dtype) = match self.tensor(at) {
                Some(tensor) => (usize::from(tensor.rank() == 0), tensor.dtype().real()),
                None if matches!(self.arg(at), Arg::Complex(_)) => (2, self.default_float()),
                None => (2, self.dtype_of(self.scalar(at)?.kind())),
            };
            ranks[rank] = Some(ranks[rank].map_or(dtype, |other| promote(dtype, other)));
        }
        let dtype = ranks.into_iter().flatten().reduce(|high, low| if kind(low) > kind(high) { low } else { high })?;
        match domain {
            Domain::ToFloat if !dtype.is_float() => Some(self.default_float()),
            Domain::Any | Domain::ToFloat => Some(dtype),
            Domain::Numbers => (dtype != DType::Bool).then_some(dtype),
            Domain::Integers => dtype.is_integer().then_some(dtype),
            Domain::Bits => (!dtype.is_float()).then_some(dtype),
            Domain::Floats => dtype.is_float().then_some(dtype),
        }
    }

    /// The sizes that the tensors among some arguments broadcast to.
    pub fn broadcast(&self, args: &[usize]) -> Option<Vec<Size>> {
        let shapes: Vec<Vec<Size>> = args.iter().filter_map(|&at| self.tensor(at)).map(Typed::sizes).collect();
        let sizes = broadcast_sizes(shapes.iter().map(Vec::as_slice));
        shapes.iter().all(|shape| may_broadcast(shape, &sizes)).then_some(sizes)
    }

    /// A tensor or a number, converted to `dtype`. Integers wrap.
    pub fn converted(&self, at: usize, dtype: DType) -> Option<Expr<'a>> {
        match self.arg(at) {
            Arg::Tensor(tensor) => Some(tensor.cast(dtype)),
            Arg::Scalar(scalar) => Some(self.build(|builder| builder.scalar(&scalar, dtype, self.device))),
            _ => None,
        }
    }

    /// Whether an argument is one number on the host, which a CUDA kernel gets as a parameter.
    pub fn is_host_number(&self, at: usize) -> bool {
        self.tensor(at).is_none_or(|tensor| self.hosted.contains(&tensor.value))
    }

    /// An argument of arithmetic in `dtype`, widened, and not rounded to a half `dtype` first if `unrounded`.
    pub fn operand(&self, at: usize, dtype: DType, unrounded: bool) -> Option<Expr<'a>> {
        let dtype = if unrounded && dtype.is_float() { dtype.widened() } else { dtype };
        Some(self.converted(at, dtype)?.widen())
    }

    /// The common dtype of `args`, and each of them rounded to it and widened.
    pub fn promote<const N: usize>(&self, domain: Domain, args: [usize; N]) -> Option<(DType, [Expr<'a>; N])> {
        self.broadcast(&args)?;
        let dtype = self.promoted(domain, &args)?;
        let operands: Vec<_> = args.iter().map(|&at| self.operand(at, dtype, false)).collect::<Option<_>>()?;
        Some((dtype, operands.try_into().ok()?))
    }

    /// A pointwise operator: promotes `args`, computes in the widened dtype, and rounds once.
    pub fn map<const N: usize>(
        &self,
        domain: Domain,
        args: [usize; N],
        compute: impl FnOnce([Expr<'a>; N]) -> Option<Expr<'a>>,
    ) -> Option<Expr<'a>> {
        let (dtype, operands) = self.promote(domain, args)?;
        Some(compute(operands)?.cast(dtype).expand(&self.broadcast(&args)?))
    }

    /// A number as a `dtype`, where eager refuses one that does not fit.
    pub fn fitted(&self, scalar: &Scalar, dtype: DType) -> Option<Expr<'a>> {
        if let Some(part) = dtype.part() {
            return Some(self.fitted(scalar, part)?.cast(dtype));
        }
        let number = |dtype| self.build(|builder| builder.scalar(scalar, dtype, self.device));
        let narrow = match dtype {
            DType::Bool | DType::F64 => false,
            DType::F32 if scalar.kind() == ScalarKind::Float && scalar.as_const().is_none() => {
                // The host checks this one as it passes it on: a kernel for each step size would slow an optimizer.
                let checked = Scalar::apply(ScalarOp::Single, std::slice::from_ref(scalar));
                return Some(self.build(|builder| builder.scalar(&checked, dtype, self.device)));
            }
            DType::F32 => false,
            _ => dtype != scalar.kind().dtype(),
        };
        let (least, most) = limits(dtype);
        // A negative integer wraps into an unsigned type.
        let least = if dtype == DType::U8 && scalar.kind() == ScalarKind::Int { -most } else { least };
        // As a double, the greatest `I64` rounds up to one that does not fit.
        let most = if dtype == DType::I64 && scalar.kind() == ScalarKind::Float { most.next_down() } else { most };
        if let Some(value) = scalar.as_const().map(Element::to_f64) {
            require((least..=most).contains(&value) || dtype == DType::Bool || dtype.is_float() && !value.is_finite())?;
        } else if narrow && self.known.checked {
            self.ensure_fits(self.on_host(scalar, DType::F64), dtype, (least, most));
        }
        Some(number(dtype))
    }

    /// A number to check where eager does, on the host. A check that fails on a GPU would end the process's use of it.
    pub fn on_host(&self, scalar: &Scalar, dtype: DType) -> Expr<'a> {
        self.build(|builder| builder.scalar(scalar, dtype, Device::Cpu))
    }

    /// Fails the run if an `F64` lies beyond these limits of `dtype`. A float dtype also holds NaN and the infinities.
    pub fn ensure_fits(&self, value: Expr<'a>, dtype: DType, (least, most): (f64, f64)) {
        let fits = value.ge(least) & value.le(most);
        let fits = if dtype.is_float() { fits | !value.abs().lt(f64::INFINITY) } else { fits };
        self.ensure(fits, format!("value cannot be converted to type {dtype} without overflow"));
    }

    /// A size as an `I64` with no dimensions.
    pub fn length(&self, size: Size) -> Expr<'a> {
        self.build(|builder| builder.scalar(&size.into(), DType::I64, self.device))
    }

    /// A coefficient of arithmetic in `dtype`, such as `alpha`; 1 by default.
    pub fn coefficient(&self, at: usize, dtype: DType) -> Option<Expr<'a>> {
        self.as_coefficient(&self.scalar_or(at, 1)?, dtype)
    }

    pub fn as_coefficient(&self, scalar: &Scalar, dtype: DType) -> Option<Expr<'a>> {
        let exact = if dtype.is_float() { dtype.widened() } else { dtype };
        Some(self.fitted(scalar, exact)?.cast(arithmetic_dtype(dtype)))
    }

    /// Fails the run with a `RuntimeError` unless `holds` is true everywhere.
    pub fn ensure(&self, holds: Expr<'a>, message: impl Into<String>) {
        self.ensure_or(holds, ErrorKind::Runtime, message);
    }

    pub fn ensure_or(&self, holds: Expr<'a>, kind: ErrorKind, message: impl Into<String>) {
        let failure = Failure { kind, message: message.into(), bound: Size::ZERO };
        self.check(holds, holds.number(false).cast(DType::I64), failure);
    }

    pub fn check(&self, holds: Expr<'a>, witness: Expr<'a>, failure: Failure) {
        if self.known.checked {
            self.builder.borrow_mut().check(holds.value, witness.value, failure);
        }
    }
}

fn kind(dtype: DType) -> ScalarKind {
    match dtype {
        DType::Bool => ScalarKind::Bool,
        _ if dtype.is_float() => ScalarKind::Float,
        _ => ScalarKind::Int,
    }
}

/// The common dtype of two tensors of equal rank in promotion.
pub(crate) fn promote(a: DType, b: DType) -> DType {
    match (a.min(b), a.max(b)) {
        (DType::F64, DType::COMPLEX64) => DType::COMPLEX128,
        (DType::U8, DType::I8) => DType::I16,
        (DType::F16, DType::BF16) => DType::F32,
        (_, wider) => wider,
    }
}

/// The least and the greatest finite value.
pub(crate) fn limits(dtype: DType) -> (f64, f64) {
    let symmetric = |most: f64| (-most, most);
    match dtype {
        DType::Bool => (0.0, 1.0),
        DType::U8 => (0.0, 255.0),
        DType::F16 => symmetric(65504.0),
        DType::BF16 => symmetric(Element::from_bits(dtype, 0x7f7f).to_f64()),
        DType::F32 => symmetric(f32::MAX.into()),
        DType::F64 | DType::Foreign { .. } => symmetric(f64::MAX),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            let half_range = 2f64.powi(8 * dtype.bytes() as i32 - 1);
            (-half_range, half_range - 1.0)
        }
    }
}
