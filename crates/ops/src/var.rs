//! A value of the pure graph, with operators that append ATen calls, so that a derivative reads as a formula.
//!
//! Operators cannot return errors. So the first failure is kept in the [`Emitter`], the formula goes on with a
//! placeholder, and the caller discards what it built.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Sub};

use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Arg, Call, CompileError, DType, Device, OpId, Scalar, Size, SourceLoc, TensorType, aten};

use crate::args::{Slots, Typed};

/// Appends a call and gives its results. It asks the table for their types, so the table's own rules are handed it.
type Emit = fn(&mut Graph, OpId, Vec<Arg<Value>>, SourceLoc) -> Result<Slots<Value>, CompileError>;

pub(crate) struct Emitter {
    emit: Emit,
    graph: RefCell<Graph>,
    loc: SourceLoc,
    failure: RefCell<Option<CompileError>>,
}

impl Emitter {
    /// Lets `formula` append to `graph`, and gives its first failure if it had one.
    pub fn run<T>(
        graph: &mut Graph,
        emit: Emit,
        loc: &SourceLoc,
        formula: impl FnOnce(&Self) -> T,
    ) -> Result<T, CompileError> {
        let emitter =
            Self { emit, graph: RefCell::new(std::mem::take(graph)), loc: loc.clone(), failure: RefCell::default() };
        let result = formula(&emitter);
        *graph = emitter.graph.into_inner();
        emitter.failure.into_inner().map_or(Ok(result), Err)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Var<'a> {
    pub emitter: &'a Emitter,
    pub value: Value,
}

pub(crate) type Arguments<'a> = Vec<Arg<Var<'a>>>;

impl Typed for Var<'_> {
    fn inspect<R>(self, read: impl FnOnce(&TensorType) -> R) -> R {
        read(self.emitter.graph.borrow().ty(self.value))
    }
}

pub(crate) trait IntoArg<'a> {
    fn into_arg(self) -> Arg<Var<'a>>;
}

/// A list of arguments, each of any type that can be one.
macro_rules! args {
    ($($arg:expr),* $(,)?) => {
        vec![$($crate::var::IntoArg::into_arg($arg)),*]
    };
}
pub(crate) use args;

/// Several overloads of one operator of ATen's: `overloads!(add: Tensor, Scalar)`.
macro_rules! overloads {
    ($name:ident: $($overload:ident),*) => {
        [$(firesteel_ir::aten::$name::$overload),*]
    };
}
pub(crate) use overloads;

macro_rules! into_arg {
    ($($Type:ty => $convert:expr),* $(,)?) => {
        $(impl<'a> IntoArg<'a> for $Type {
            fn into_arg(self) -> Arg<Var<'a>> {
                $convert(self)
            }
        })*
    };
}
into_arg! {
    Arg<Var<'a>> => std::convert::identity,
    Var<'a> => Arg::Tensor,
    Scalar => Arg::Scalar,
    DType => Arg::DType,
    Device => Arg::Device,
    bool => |flag: bool| Arg::Scalar(flag.into()),
    i32 => |number: i32| Arg::Scalar(i64::from(number).into()),
    i64 => |number: i64| Arg::Scalar(number.into()),
    usize => |dim: usize| Arg::Scalar((dim as i64).into()),
    f64 => |number: f64| Arg::Scalar(number.into()),
    Size => |size: Size| Arg::Scalar(size.into()),
    &str => |text: &str| Arg::Str(text.into()),
}

impl<'a, T: IntoArg<'a>> IntoArg<'a> for Vec<T> {
    fn into_arg(self) -> Arg<Var<'a>> {
        Arg::List(self.into_iter().map(T::into_arg).collect())
    }
}

impl<'a, T: IntoArg<'a>> IntoArg<'a> for Option<T> {
    fn into_arg(self) -> Arg<Var<'a>> {
        self.map_or(Arg::None, T::into_arg)
    }
}

fn values(args: &[Arg<Var>]) -> Vec<Arg<Value>> {
    args.iter().map(|arg| arg.map(&mut |var| var.value)).collect()
}

impl<'a> Var<'a> {
    /// Calls `op`. This value is not among the arguments: it only names the graph.
    pub fn emit_all(self, op: OpId, args: Arguments<'a>) -> Slots<Self> {
        let Emitter { emit, graph, loc, failure } = self.emitter;
        match emit(&mut graph.borrow_mut(), op, values(&args), loc.clone()) {
            Ok(results) => results.into_iter().map(|result| Some(Self { value: result?, ..self })).collect(),
            Err(error) => {
                failure.borrow_mut().get_or_insert(error);
                Vec::new()
            }
        }
    }

    pub fn emit(self, op: OpId, args: Arguments<'a>) -> Self {
        self.emit_all(op, args).first().copied().flatten().unwrap_or(self)
    }

    /// Corrects the type of a library's result that nothing has used yet.
    pub fn declare(self, ty: TensorType) {
        self.emitter.graph.borrow_mut().values[self.value].ty = ty;
    }

    /// Calls `op` with this value first, and `args` after it.
    pub fn call_all(self, op: OpId, args: Arguments<'a>) -> Slots<Self> {
        self.emit_all(op, [args![self], args].concat())
    }

    pub fn call(self, op: OpId, args: Arguments<'a>) -> Self {
        self.emit(op, [args![self], args].concat())
    }

    pub fn apply(self, op: OpId) -> Self {
        self.call(op, Vec::new())
    }

    /// As [`Self::apply`], for an operator whose result type only the caller knows.
    pub fn apply_as(self, op: OpId, ty: TensorType) -> Self {
        self.call_as(op, Vec::new(), ty)
    }

    pub fn call_as(self, op: OpId, args: Arguments<'a>, ty: TensorType) -> Self {
        let call = Call::new(op, values(&[args![self], args].concat()), self.emitter.loc.clone());
        Self { value: self.emitter.graph.borrow_mut().push_one(call, ty), ..self }
    }

    /// Calls the one of two overloads that suits `other`.
    fn with(self, [by_tensor, by_scalar]: [OpId; 2], other: impl IntoArg<'a>) -> Self {
        let other = other.into_arg();
        self.call(if matches!(other, Arg::Tensor(_)) { by_tensor } else { by_scalar }, vec![other])
    }

    pub fn pow(self, exponent: impl IntoArg<'a>) -> Self {
        self.call(aten::pow::Tensor_Scalar, args![exponent])
    }

    /// `number - self`.
    pub fn subtracted_from(self, number: impl IntoArg<'a>) -> Self {
        self.with(overloads!(rsub: Tensor, Scalar), number)
    }

    /// `yes` where this holds, and `no` elsewhere.
    pub fn select(self, yes: Self, no: Self) -> Self {
        self.call(aten::r#where::self_, args![yes, no])
    }

    /// This where `mask` holds, and 0 elsewhere.
    pub fn only_where(self, mask: Self) -> Self {
        mask.select(self, self.new_zeros(Vec::new()))
    }

    /// 0 where `mask` holds, and this elsewhere.
    pub fn except_where(self, mask: Self) -> Self {
        mask.select(self.new_zeros(Vec::new()), self)
    }

    /// Zeros of this value's dtype and device, which do not depend on the value.
    pub fn new_zeros(self, sizes: Vec<Size>) -> Self {
        self.emit(aten::zeros, args![sizes, self.dtype(), Arg::None, self.device()])
    }

    pub fn zeros(self) -> Self {
        self.new_zeros(self.sizes())
    }

    pub fn to(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.call(aten::_to_copy, args![dtype]) }
    }

    pub fn reshape(self, sizes: Vec<Size>) -> Self {
        if self.sizes() == sizes { self } else { self.call(aten::view, args![sizes]) }
    }

    pub fn expand(self, sizes: Vec<Size>) -> Self {
        if self.sizes() == sizes { self } else { self.call(aten::expand, args![sizes]) }
    }

    pub fn t(self) -> Self {
        self.apply(aten::t)
    }

    /// Keeps `dims`, with size 1.
    pub fn sum(self, dims: &[usize]) -> Self {
        if dims.is_empty() { self } else { self.call(aten::sum::dim_IntList, args![dims.to_vec(), true]) }
    }

    /// This gradient for an operand of type `ty`: summed over what broadcast, and converted.
    pub fn conformed(self, ty: &TensorType) -> Self {
        let extra = self.rank().saturating_sub(ty.rank());
        let own = |dim: usize| &ty.sizes[dim + ty.rank() - self.rank()];
        let dims: Vec<usize> =
            (0..self.rank()).filter(|&dim| dim < extra || *own(dim) == 1 && self.size(dim) != 1).collect();
        let summed = self.sum(&dims);
        let sized = summed.reshape(summed.sizes().split_off(extra)).expand(ty.sizes.clone());
        if sized.device() == ty.device {
            sized.to(ty.dtype)
        } else {
            sized.call(aten::_to_copy, args![ty.dtype, Arg::None, ty.device])
        }
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident => $op:ident),*) => {
        $(impl<'a, T: IntoArg<'a>> $Trait<T> for Var<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.with(overloads!($op: Tensor, Scalar), other)
            }
        })*
    };
}
operators!(Add add => add, Sub sub => sub, Mul mul => mul, Div div => div);
operators!(BitAnd bitand => bitwise_and, BitOr bitor => bitwise_or);

macro_rules! comparisons {
    ($($op:ident),*) => {
        impl<'a> Var<'a> {
            $(pub fn $op(self, other: impl IntoArg<'a>) -> Self {
                self.with(overloads!($op: Tensor, Scalar), other)
            })*
        }
    };
}
comparisons!(eq, lt, le, gt, ge);

impl Neg for Var<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(aten::neg)
    }
}
