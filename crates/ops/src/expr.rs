//! A node of the graph of primitives, with operators, so that a lowering reads as a formula.
//!
//! Arithmetic takes operands of one widened dtype and never promotes. A plain number takes the dtype of the other side.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Rem, Sub};

use firesteel_ir::prim::{Builder, Coord, Prim, Value};
use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, OpId, Reduction, Scalar, Size, TensorType, Unary};

use crate::args::{Typed, replaced, without};

#[derive(Clone, Copy)]
pub struct Expr<'a> {
    pub builder: &'a RefCell<Builder>,
    pub value: Value,
}

impl Typed for Expr<'_> {
    fn inspect<R>(self, read: impl FnOnce(&TensorType) -> R) -> R {
        read(self.builder.borrow().ty(self.value))
    }
}

/// An expression, or a number that can stand beside one.
pub trait Operand<'a> {
    fn beside(self, other: Expr<'a>) -> Expr<'a>;

    fn as_expr(&self) -> Option<Expr<'a>> {
        None
    }
}

impl<'a> Operand<'a> for Expr<'a> {
    fn beside(self, _: Expr<'a>) -> Expr<'a> {
        self
    }

    fn as_expr(&self) -> Option<Expr<'a>> {
        Some(*self)
    }
}

impl<'a, T: Into<Scalar>> Operand<'a> for T {
    fn beside(self, other: Expr<'a>) -> Expr<'a> {
        other.number(self)
    }
}

/// The dtype in which arithmetic on `dtype` is done. Bools count as 0 and 1, and casting back saturates.
pub(crate) fn arithmetic_dtype(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::I32 } else { dtype.widened() }
}

macro_rules! functions {
    ($($method:ident => $Op:ident),*) => {
        $(pub fn $method(self) -> Self {
            self.unary(Unary::$Op)
        })*
    };
}

/// Arithmetic.
impl<'a> Expr<'a> {
    pub fn build(self, build: impl FnOnce(&mut Builder) -> Value) -> Self {
        Self { value: build(&mut self.builder.borrow_mut()), ..self }
    }

    /// A number with this expression's dtype and device, and no dimensions.
    pub fn number(self, number: impl Into<Scalar>) -> Self {
        let (dtype, device) = (self.dtype(), self.device());
        self.build(|builder| builder.scalar(&number.into(), dtype, device))
    }

    /// What computes this, whatever strides it was given since.
    pub fn prim(self) -> Prim {
        match &self.builder.borrow().graph().nodes[self.value].prim {
            &Prim::Copy(value) => Self { value, ..self }.prim(),
            prim => prim.clone(),
        }
    }

    /// The ATen operator that made it.
    pub fn origin(self) -> OpId {
        self.builder.borrow().graph().nodes[self.value].op
    }

    pub fn as_const(self) -> Option<Element> {
        if let Prim::Const(element) = self.prim() { Some(element) } else { None }
    }

    pub fn is_uniform(self) -> bool {
        self.builder.borrow().graph().is_uniform(self.value)
    }

    /// Its operands, if it is the result of `op`.
    pub fn operands_of<const N: usize>(self, op: ElementOp) -> Option<[Self; N]> {
        let Prim::Map(own, operands) = self.prim() else { return None };
        let values: [Value; N] = operands[..].try_into().ok().filter(|_| own == op)?;
        Some(values.map(|value| Self { value, ..self }))
    }

    /// The bool tensor that this is a conversion of, if it is one.
    pub fn as_mask(mut self) -> Option<Self> {
        while self.dtype() != DType::Bool {
            [self] = self.operands_of(ElementOp::Cast(self.dtype()))?;
        }
        Some(self)
    }

    fn map(self, op: ElementOp, operands: &[Value]) -> Self {
        self.build(|builder| builder.map(op, operands))
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.build(|builder| builder.cast(self.value, dtype))
    }

    pub fn bitcast(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.map(ElementOp::Bitcast(dtype), &[self.value]) }
    }

    pub fn widen(self) -> Self {
        self.cast(arithmetic_dtype(self.dtype()))
    }

    /// Rounded to `dtype`, and ready for more arithmetic.
    pub fn through(self, dtype: DType) -> Self {
        self.cast(dtype).widen()
    }

    pub fn unary(self, op: Unary) -> Self {
        self.map(ElementOp::Unary(op), &[self.value])
    }

    functions!(abs => Abs, sqrt => Sqrt, rsqrt => Rsqrt, floor => Floor, trunc => Trunc, exp => Exp, log => Log);
    functions!(log1p => Log1p, tanh => Tanh, erf => Erf, sigmoid => Sigmoid);

    pub fn binary(self, op: Binary, other: impl Operand<'a>) -> Self {
        self.map(ElementOp::Binary(op), &[self.value, other.beside(self).value])
    }

    pub fn min(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Min, other)
    }

    pub fn max(self, other: impl Operand<'a>) -> Self {
        self.binary(Binary::Max, other)
    }

    pub fn square(self) -> Self {
        self * self
    }

    pub fn powi(self, exponent: u64) -> Self {
        match exponent {
            0 => self.number(1),
            1 => self,
            _ if exponent.is_multiple_of(2) => self.powi(exponent / 2).square(),
            _ => self.powi(exponent - 1) * self,
        }
    }

    /// By Horner's rule. The lowest term comes first.
    pub fn polynomial(self, coefficients: &[f64]) -> Self {
        let terms = coefficients.iter().rev().map(|&coefficient| self.number(coefficient));
        terms.reduce(|sum, term| sum.mul_add(self, term)).unwrap_or_else(|| self.number(0))
    }

    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Operand<'a>, addend: impl Operand<'a>) -> Self {
        if !self.dtype().is_float() {
            return self * factor + addend;
        }
        self.map(ElementOp::Fma, &[self.value, factor.beside(self).value, addend.beside(self).value])
    }

    fn compare(self, op: Compare, other: impl Operand<'a>) -> Self {
        self.map(ElementOp::Compare(op), &[self.value, other.beside(self).value])
    }

    pub fn eq(self, other: impl Operand<'a>) -> Self {
        self.compare(Compare::Eq, other)
    }

    pub fn ne(self, other: impl Operand<'a>) -> Self {
        self.compare(Compare::Ne, other)
    }

    pub fn lt(self, other: impl Operand<'a>) -> Self {
        self.compare(Compare::Lt, other)
    }

    pub fn le(self, other: impl Operand<'a>) -> Self {
        self.compare(Compare::Le, other)
    }

    pub fn gt(self, other: impl Operand<'a>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'a>) -> Self {
        other.beside(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn is_infinite(self) -> Self {
        self.abs().eq(f64::INFINITY)
    }

    /// `yes` where this holds and `no` elsewhere. Two plain numbers give a bool.
    pub fn select(self, yes: impl Operand<'a>, no: impl Operand<'a>) -> Self {
        let like = yes.as_expr().or(no.as_expr()).unwrap_or(self);
        self.map(ElementOp::Select, &[self.value, yes.beside(like).value, no.beside(like).value])
    }

    /// The bits of a widened float, as an integer.
    pub fn bits(self) -> Self {
        self.bitcast(if self.dtype() == DType::F64 { DType::I64 } else { DType::I32 })
    }

    pub fn copysign(self, sign: Self) -> Self {
        (self.abs().bits() | (sign.bits() & self.number(-0.0).bits())).bitcast(self.dtype())
    }

    /// -1, 0 or 1; and 0 for NaN.
    pub fn sign(self) -> Self {
        self.gt(0).select(1, self.lt(0).select(-1, self.number(0)))
    }
}

/// Movement and reduction. A closure that maps indices must not touch any expression: the builder is busy.
impl Expr<'_> {
    /// A tensor of `sizes` filled with `number`, with this one's dtype and device.
    pub fn filled(self, sizes: &[Size], number: impl Into<Scalar>) -> Self {
        self.number(number).expand(sizes)
    }

    /// An `I64` tensor on this one's device that holds `position(index)`.
    pub fn positions(self, sizes: &[Size], position: impl FnOnce(&[Size]) -> Size) -> Self {
        let device = self.device();
        self.build(|builder| builder.position(device, sizes, position))
    }

    /// The position along `dim`, with sizes that broadcast to this tensor's.
    pub fn positions_along(self, dim: usize) -> Self {
        self.positions(&self.kept_sizes(&without(&self.all_dims(), &[dim])), |index| index[dim].clone())
    }

    pub fn view(self, sizes: &[Size], at: impl FnOnce(&[Size]) -> Vec<Size>) -> Self {
        self.build(|builder| builder.view(self.value, sizes, at))
    }

    pub fn gather(self, sizes: &[Size], at: impl FnOnce(&[Size]) -> Vec<Coord>) -> Self {
        self.build(|builder| builder.gather(self.value, sizes, at))
    }

    pub fn update(self, source: Self, add: bool, at: impl FnOnce(&[Size]) -> Vec<Coord>) -> Self {
        if add && self.dtype() == DType::Bool {
            return self.widen().update(source.widen(), add, at).cast(DType::Bool);
        }
        self.build(|builder| builder.update(self.value, source.value, add, at))
    }

    /// As [`Self::update`], at places that depend on no data.
    pub fn update_view(self, source: Self, add: bool, at: impl FnOnce(&[Size]) -> Vec<Size>) -> Self {
        self.update(source, add, |index| coords(&at(index)))
    }

    pub fn expand(self, sizes: &[Size]) -> Self {
        self.build(|builder| builder.expand(self.value, sizes))
    }

    pub fn permute(self, dims: &[usize]) -> Self {
        self.build(|builder| builder.permute(self.value, dims))
    }

    pub fn reshape(self, sizes: &[Size]) -> Self {
        if self.sizes() == sizes { self } else { self.build(|builder| builder.reshape(self.value, sizes)) }
    }

    /// With `count` more dimensions of size 1 at the end.
    pub fn with_trailing(self, count: usize) -> Self {
        self.reshape(&[self.sizes(), vec![Size::ONE; count]].concat())
    }

    pub fn unsqueeze(self, dim: usize) -> Self {
        let mut sizes = self.sizes();
        sizes.insert(dim, Size::ONE);
        self.reshape(&sizes)
    }

    /// Without `dims`, which have size 1.
    pub fn squeeze(self, dims: &[usize]) -> Self {
        self.reshape(&without(&self.sizes(), dims))
    }

    pub fn slice(self, dim: usize, start: &Size, length: &Size, step: &Size) -> Self {
        self.build(|builder| builder.slice(self.value, dim, start, length, step))
    }

    pub fn narrow(self, dim: usize, start: &Size, length: &Size) -> Self {
        self.slice(dim, start, length, &Size::ONE)
    }

    pub fn concat(dim: usize, pieces: &[Self]) -> Self {
        let values: Vec<Value> = pieces.iter().map(|piece| piece.value).collect();
        pieces[0].build(|builder| builder.concat(dim, &values))
    }

    /// With `before` and `after` copies of `value` at the two ends of `dim`.
    pub fn padded(self, dim: usize, before: &Size, after: &Size, value: Self) -> Self {
        let border = |width: &Size| value.expand(&replaced(&self.sizes(), dim, width));
        Self::concat(dim, &[border(before), self, border(after)])
    }

    pub fn with_strides(self, strides: &[Size]) -> Self {
        self.build(|builder| builder.with_strides(self.value, strides))
    }

    /// Keeps `dims`, with size 1.
    pub fn reduce(self, op: Reduction, dims: &[usize]) -> Self {
        self.build(|builder| builder.reduce(op, self.value, dims))
    }

    pub fn sum(self, dims: &[usize]) -> Self {
        self.reduce(Reduction::Sum, dims)
    }

    pub fn mean(self, dims: &[usize]) -> Self {
        self.sum(dims) / self.count(dims)
    }
}

pub(crate) fn coords(index: &[Size]) -> Vec<Coord> {
    index.iter().cloned().map(Coord::Index).collect()
}

macro_rules! operators {
    ($($Trait:ident $method:ident => $Op:ident),*) => {
        $(impl<'a, T: Operand<'a>> $Trait<T> for Expr<'a> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$Op, other)
            }
        }

        impl<'a> $Trait<Expr<'a>> for f64 {
            type Output = Expr<'a>;
            fn $method(self, other: Expr<'a>) -> Expr<'a> {
                other.number(self).binary(Binary::$Op, other)
            }
        })*
    };
}
operators!(Add add => Add, Sub sub => Sub, Mul mul => Mul, Div div => Div, Rem rem => Rem);
operators!(BitAnd bitand => And, BitOr bitor => Or, BitXor bitxor => Xor);

impl Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl Not for Expr<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
