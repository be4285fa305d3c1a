//! Complex arithmetic, on a real and an imaginary part.

use std::ops::{Add, Div, Mul, Neg};

use firesteel_ir::prim::Part;
use firesteel_ir::{Binary, DType, Device, Unary};

use crate::args::Typed;
use crate::expr::Expr;

/// Two real expressions of one dtype, which broadcast. Each operation rounds as that of `c10::complex` does.
#[derive(Clone, Copy)]
pub struct Complex<'a> {
    pub re: Expr<'a>,
    pub im: Expr<'a>,
}

impl<'a> Expr<'a> {
    /// Of a complex tensor, or of a real one, whose imaginary part is zero.
    pub fn parts(self) -> Complex<'a> {
        if !self.dtype().is_complex() {
            return Complex { re: self, im: self.number(0) };
        }
        let [re, im] = Part::BOTH.map(|part| self.build(|builder| builder.part(self.value, part)));
        Complex { re, im }
    }
}

impl<'a> Complex<'a> {
    /// The complex tensor.
    pub fn join(self) -> Expr<'a> {
        self.re.build(|builder| builder.complex(self.re.value, self.im.value))
    }

    /// The same function of both parts.
    pub fn map(self, function: impl Fn(Expr<'a>) -> Expr<'a>) -> Self {
        Self { re: function(self.re), im: function(self.im) }
    }

    pub fn conj(self) -> Self {
        Self { im: -self.im, ..self }
    }

    /// `other` where `condition` holds, and this elsewhere.
    pub fn unless(self, condition: Expr<'a>, other: Self) -> Self {
        Self { re: condition.select(other.re, self.re), im: condition.select(other.im, self.im) }
    }

    /// The product with one rounding less in each part, as a compiler contracts it in scalar code.
    pub fn contracted_mul(self, Self { re: c, im: d }: Self) -> Self {
        Self { re: self.re.mul_add(c, -(self.im * d)), im: self.re.mul_add(d, self.im * c) }
    }

    pub fn reciprocal(self) -> Self {
        self.re.number(1).parts() / self
    }

    pub fn abs(self) -> Expr<'a> {
        // The CPU's is correctly rounded, which for float32 a double's is too.
        let dtype = self.re.dtype();
        let wide = if self.re.device() == Device::Cpu { DType::F64 } else { dtype };
        self.re.cast(wide).binary(Binary::Hypot, self.im.cast(wide)).cast(dtype)
    }

    pub fn angle(self) -> Expr<'a> {
        self.im.binary(Binary::Atan2, self.re)
    }

    /// The point of the unit circle at `angle`.
    pub fn unit(angle: Expr<'a>) -> Self {
        Self { re: angle.unary(Unary::Cos), im: angle.unary(Unary::Sin) }
    }

    /// With the special values of C's `cexp`.
    pub fn exp(self) -> Self {
        let Self { re: x, im: y } = self;
        // A part may be finite where the modulus is not, so a large one is applied in two steps.
        let step: f64 = if x.dtype() == DType::F32 { 88.0 } else { 709.0 };
        let is_large = x.gt(step);
        let (first, rest) = (is_large.select(step.exp(), x.number(1)), is_large.select(x - step, x).exp());
        let power = Self::unit(y).map(|part| part * first * rest);
        let is_limit = x.is_infinite() & !y.abs().lt(f64::INFINITY);
        let limit = Self { re: x.max(0), im: x.lt(0).select(x.number(0).copysign(y), f64::NAN) };
        Self { im: y.eq(0).select(y, power.im), ..power }.unless(is_limit, limit)
    }
}

impl Add for Complex<'_> {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { re: self.re + other.re, im: self.im + other.im }
    }
}

impl Neg for Complex<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.map(Neg::neg)
    }
}

impl Mul for Complex<'_> {
    type Output = Self;
    fn mul(self, Self { re: c, im: d }: Self) -> Self {
        Self { re: self.re * c - self.im * d, im: self.re * d + self.im * c }
    }
}

/// Smith's method, which divides through by the larger part of the divisor so that no square can overflow.
impl Div for Complex<'_> {
    type Output = Self;
    fn div(self, divisor: Self) -> Self {
        let is_flat = divisor.re.abs().ge(divisor.im.abs());
        let (large, small) = (is_flat.select(divisor.re, divisor.im), is_flat.select(divisor.im, divisor.re));
        let (ratio, Self { re: a, im: b }) = (small / large, self);
        let scale = 1.0 / small.mul_add(ratio, large);
        let flat = Self { re: b.mul_add(ratio, a), im: (-a).mul_add(ratio, b) };
        let steep = Self { re: a.mul_add(ratio, b), im: b.mul_add(ratio, -a) };
        let quotient = steep.unless(is_flat, flat).map(|part| part * scale);
        quotient.unless(is_flat & large.eq(0), self.map(|part| part * f64::INFINITY))
    }
}
