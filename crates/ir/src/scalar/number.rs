//! Arithmetic on numbers as Python does it: integers have no limit, and errors are Python's.

use std::cmp::Ordering;

use num_bigint::BigInt;
use num_integer::Integer;
use num_rational::BigRational;
use num_traits::{FromPrimitive, Signed, ToPrimitive, Zero};

use super::{ScalarError, ScalarKind, ScalarOp};
use crate::{Compare, DType, Element};

/// Integers of up to this many bits are floats too.
const EXACT_BITS: u64 = f64::MANTISSA_DIGITS as u64;
/// A longer power counts as an overflow, so that no hint can make the compiler run out of memory.
const MOST_BITS: u64 = 1 << 20;

/// The value of a [`super::Scalar`]. A bool is the integer 0 or 1.
#[derive(Clone, Debug, PartialEq)]
pub enum Number {
    Int(BigInt),
    Float(f64),
}

impl From<Element> for Number {
    fn from(element: Element) -> Self {
        if element.dtype.is_float() { Self::Float(element.to_f64()) } else { Self::Int(element.to_i64().into()) }
    }
}

impl From<bool> for Number {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl Number {
    pub(super) fn to_element(&self, kind: ScalarKind) -> Result<Element, ScalarError> {
        Ok(match kind {
            ScalarKind::Bool => Element::bool(self.is_true()),
            ScalarKind::Int => Element::int(DType::I64, self.to_int()?.to_i64().ok_or(ScalarError::Overflow)?),
            ScalarKind::Float => Element::float(DType::F64, self.to_float()?),
        })
    }

    /// `int(self)`.
    pub(crate) fn to_int(&self) -> Result<BigInt, ScalarError> {
        match *self {
            Self::Int(ref value) => Ok(value.clone()),
            Self::Float(value) if value.is_nan() => Err(ScalarError::Domain),
            Self::Float(value) => BigInt::from_f64(value).ok_or(ScalarError::Overflow),
        }
    }

    /// `float(self)`.
    fn to_float(&self) -> Result<f64, ScalarError> {
        match self {
            Self::Int(value) => finite(value.to_f64()),
            Self::Float(value) => Ok(*value),
        }
    }

    fn is_true(&self) -> bool {
        match self {
            Self::Int(value) => !value.is_zero(),
            Self::Float(value) => *value != 0.0,
        }
    }

    /// An integer is not rounded for a comparison with a float.
    fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => Some(a.cmp(b)),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(b),
            (Self::Float(_), Self::Int(_)) => other.compare(self).map(Ordering::reverse),
            (Self::Int(a), &Self::Float(b)) => match BigInt::from_f64(b) {
                Some(whole) => Some(a.cmp(&whole).then(0.0.partial_cmp(&b.fract())?)),
                None => 0.0.partial_cmp(&b),
            },
        }
    }
}

fn finite(value: Option<f64>) -> Result<f64, ScalarError> {
    value.filter(|value| value.is_finite()).ok_or(ScalarError::Overflow)
}

impl ScalarOp {
    pub(super) fn evaluate(self, operands: &[Number]) -> Result<Number, ScalarError> {
        let ([a, .., b] | [a @ b]) = operands else { return Err(ScalarError::Domain) };
        let whole = |round: fn(f64) -> f64| match *a {
            Number::Float(value) => Number::Float(round(value)).to_int().map(Number::Int),
            Number::Int(_) => Ok(a.clone()),
        };
        match (self, a, b) {
            (Self::Not, ..) => Ok((!a.is_true()).into()),
            (Self::Select, ..) => Ok(if a.is_true() { &operands[1] } else { b }.clone()),
            (Self::Compare(compare), ..) => {
                Ok(a.compare(b).map_or(compare == Compare::Ne, |order| compare.holds(order, Ordering::Equal)).into())
            }
            (Self::Trunc, ..) => whole(f64::trunc),
            (Self::Floor, ..) => whole(f64::floor),
            (Self::Ceil, ..) => whole(f64::ceil),
            (Self::Round, ..) => whole(f64::round_ties_even),
            (Self::TrueDiv | Self::FloorDiv | Self::Mod, ..) if !b.is_true() => Err(ScalarError::ZeroDivision),
            (Self::TrueDiv, Number::Int(a), Number::Int(b)) if a.bits().max(b.bits()) > EXACT_BITS && !a.is_zero() => {
                finite(BigRational::new(a.clone(), b.clone()).to_f64()).map(Number::Float)
            }
            (Self::TrueDiv | Self::Float | Self::Single | Self::Math(_), ..)
            | (_, Number::Float(_), _)
            | (_, _, Number::Float(_)) => self.on_floats(a.to_float()?, b.to_float()?).map(Number::Float),
            (_, Number::Int(a), Number::Int(b)) => self.on_ints(a, b).map(Number::Int),
        }
    }

    fn on_ints(self, a: &BigInt, b: &BigInt) -> Result<BigInt, ScalarError> {
        Ok(match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::FloorDiv => a.div_floor(b),
            Self::Mod => a.mod_floor(b),
            Self::Pow => {
                let exponent = b.to_u32().filter(|&exponent| a.bits() * u64::from(exponent) <= MOST_BITS);
                a.pow(exponent.ok_or(ScalarError::Overflow)?)
            }
            Self::Min => a.min(b).clone(),
            Self::Max => a.max(b).clone(),
            Self::Neg => -a,
            Self::Abs => a.abs(),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            _ => return Err(ScalarError::Domain),
        })
    }

    fn on_floats(self, a: f64, b: f64) -> Result<f64, ScalarError> {
        let checked = |result: f64| match result {
            _ if result.is_nan() && !a.is_nan() && !b.is_nan() => Err(ScalarError::Domain),
            _ if result.is_finite() || !a.is_finite() || !b.is_finite() => Ok(result),
            _ if a == 0.0 => Err(ScalarError::Domain),
            _ => Err(ScalarError::Overflow),
        };
        let wraps = || a % b != 0.0 && (a % b < 0.0) != (b < 0.0);
        match self {
            Self::Add => Ok(a + b),
            Self::Sub => Ok(a - b),
            Self::Mul => Ok(a * b),
            Self::TrueDiv => Ok(a / b),
            Self::FloorDiv => {
                let quotient = (a - a % b) / b - f64::from(wraps());
                Ok((quotient.floor() + f64::from(quotient - quotient.floor() > 0.5)).copysign(a / b))
            }
            Self::Mod => Ok((if wraps() { a % b + b } else { a % b }).copysign(b)),
            Self::Pow if a == 0.0 && b < 0.0 && b.is_finite() => Err(ScalarError::ZeroDivision),
            Self::Pow => checked(a.powf(b)),
            Self::Min => Ok(if b < a { b } else { a }),
            Self::Max => Ok(if b > a { b } else { a }),
            Self::Neg => Ok(-a),
            Self::Abs => Ok(a.abs()),
            Self::Single if a.is_finite() && a.abs() > f32::MAX.into() => Err(ScalarError::NotSingle),
            Self::Float | Self::Single => Ok(a),
            Self::Math(function) => checked(function.on_float(a)),
            _ => Err(ScalarError::Domain),
        }
    }
}
