//! The floats of one byte. They are foreign, since eager has no arithmetic for them, but kernels move and convert them.

use crate::DType;

/// A sign, an exponent and a mantissa.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Float8 {
    pub mantissa_bits: i32,
    pub bias: i32,
    /// The bits of the largest finite number. Any above them are not finite.
    pub largest: u8,
    /// Whether the bits after those of the largest number are an infinity.
    pub has_infinity: bool,
    /// If not, the bits that it would have are the only NaN.
    pub has_negative_zero: bool,
}

/// By the numbers that `c10::ScalarType` gives them.
impl DType {
    pub const F8E5M2: Self = Self::Foreign { code: 23, bytes: 1 };
    pub const F8E4M3FN: Self = Self::Foreign { code: 24, bytes: 1 };
    pub const F8E5M2FNUZ: Self = Self::Foreign { code: 25, bytes: 1 };
    pub const F8E4M3FNUZ: Self = Self::Foreign { code: 26, bytes: 1 };
    /// A power of two, which scales a block of narrower numbers.
    pub const F8E8M0FNU: Self = Self::Foreign { code: 44, bytes: 1 };
    /// Two floats of four bits.
    pub const F4E2M1FNX2: Self = Self::Foreign { code: 45, bytes: 1 };

    /// The type that a kernel loads and stores it as. A complex number is two of those.
    pub fn held_as(self) -> Self {
        if self.float8().is_some() || matches!(self, Self::F8E8M0FNU | Self::F4E2M1FNX2) {
            Self::U8
        } else {
            self.real()
        }
    }

    /// Its format, if it is one that [`crate::ElementOp::Cast`] takes to and from `F32`.
    pub fn float8(self) -> Option<Float8> {
        let (mantissa_bits, bias, largest) = match self {
            Self::F8E5M2 => (2, 15, 0x7b),
            Self::F8E4M3FN => (3, 7, 0x7e),
            Self::F8E5M2FNUZ => (2, 16, 0x7f),
            Self::F8E4M3FNUZ => (3, 8, 0x7f),
            _ => return None,
        };
        let (has_infinity, has_negative_zero) = (self == Self::F8E5M2, largest < 0x7f);
        Some(Float8 { mantissa_bits, bias, largest, has_infinity, has_negative_zero })
    }
}

impl Float8 {
    pub const SIGN: u8 = 0x80;

    /// The NaN that a conversion gives, before it takes the sign.
    pub fn nan(self) -> u8 {
        if self.has_negative_zero { !Self::SIGN } else { Self::SIGN }
    }

    /// What bits without a sign would stand for if all were finite.
    pub fn magnitude(self, bits: u8) -> f64 {
        let (exponent, unit) = (i32::from(bits) >> self.mantissa_bits, 1 << self.mantissa_bits);
        let mantissa = i32::from(bits) % unit + if exponent > 0 { unit } else { 0 };
        f64::from(mantissa) * 2f64.powi(exponent.max(1) - self.bias - self.mantissa_bits)
    }

    pub fn decode(self, bits: u8) -> f64 {
        let magnitude = match bits & !Self::SIGN {
            _ if bits == self.nan() => f64::NAN,
            finite if finite <= self.largest => self.magnitude(finite),
            next if self.has_infinity && next == self.largest + 1 => f64::INFINITY,
            _ => f64::NAN,
        };
        if bits & Self::SIGN == 0 { magnitude } else { -magnitude }
    }

    /// The nearest number, and of two the even one. Past the largest comes the infinity, or else NaN.
    pub fn encode(self, value: f64) -> u8 {
        let is_near_enough = |&bits: &u8| {
            let middle = self.magnitude(bits).midpoint(self.magnitude(bits + 1));
            value.abs() < middle || (value.abs() == middle && bits % 2 == 0)
        };
        let beyond = if self.has_infinity && !value.is_nan() { self.largest + 1 } else { self.nan() };
        let bits = (0..=self.largest).find(is_near_enough).unwrap_or(beyond);
        if value.is_sign_negative() && (bits != 0 || self.has_negative_zero) { bits | Self::SIGN } else { bits }
    }
}
