//! Conversions to and from float8, as arithmetic on float32 and on bytes, which every back end has.

use firesteel_ir::Binary::{Add, And, Max, Min, Mul, Or, Shl, Shr, Sub};
use firesteel_ir::DType::{F32, I32, U8};
use firesteel_ir::kernel::Reg;
use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, Float8, Unary};

use super::draft::Draft;

/// Those of float32.
const MANTISSA_BITS: i32 = 23;
const BIAS: i32 = 127;
const EXPONENT_MASK: i32 = 0xff << MANTISSA_BITS;

impl Draft {
    /// The byte that [`Float8::encode`] gives for a float32.
    pub fn narrow(&mut self, format: Float8, x: Reg) -> Reg {
        let magnitude = self.rounded_magnitude(format, x);
        let x_bits = self.bitcast(x, I32);
        let sign = self.with(And, x_bits, i32::MIN);
        let rounded = self.with_sign(magnitude, sign);
        // Adding plus zero changes only minus zero.
        let rounded = if format.has_negative_zero { rounded } else { self.with(Add, rounded, 0) };

        let bits = self.bitcast(magnitude, I32);
        let shifted = self.with(Shr, bits, MANTISSA_BITS - format.mantissa_bits);
        let normal = self.with(Sub, shifted, (BIAS - format.bias) << format.mantissa_bits);
        let normal = self.with(Min, normal, format.largest + 1);
        let steps = self.with(Mul, magnitude, format.magnitude(1).recip());
        let subnormal = self.cast(steps, I32);
        let is_subnormal = self.is_less(magnitude, format.magnitude(1 << format.mantissa_bits));
        let mut code = self.select(is_subnormal, subnormal, normal);
        if format.has_infinity {
            let is_nan = self.apply(ElementOp::Compare(Compare::Ne), &[x, x]);
            let nan = self.number(I32, format.nan());
            code = self.select(is_nan, nan, code);
        }
        let rounded_bits = self.bitcast(rounded, I32);
        let high_byte = self.with(Shr, rounded_bits, 24);
        let sign = self.with(And, high_byte, Float8::SIGN);
        let signed = self.binary(Or, code, sign);
        let byte = self.cast(signed, U8);
        self.narrowed.insert(byte, (format, rounded));
        byte
    }

    /// The float32 that [`Float8::decode`] gives for a byte. After [`Self::narrow`] that needs no byte.
    pub fn widen(&mut self, format: Float8, byte: Reg) -> Reg {
        if let Some(&(_, rounded)) = self.narrowed.get(&byte).filter(|(own, _)| *own == format) {
            return rounded;
        }
        let bits = self.cast(byte, I32);
        let code = self.with(And, bits, !Float8::SIGN);
        let shifted = self.with(Shl, code, MANTISSA_BITS - format.mantissa_bits);
        let normal = self.with(Add, shifted, (BIAS - format.bias) << MANTISSA_BITS);
        let normal = self.bitcast(normal, F32);
        let steps = self.cast(code, F32);
        let subnormal = self.with(Mul, steps, format.magnitude(1));
        let is_subnormal = self.is_less(code, 1 << format.mantissa_bits);
        let mut magnitude = self.select(is_subnormal, subnormal, normal);
        let nan = self.number(F32, f64::NAN);
        if format.has_negative_zero {
            if format.has_infinity {
                magnitude = self.unless_beyond(code, format.largest, magnitude, f64::INFINITY);
            }
            magnitude = self.unless_beyond(code, format.largest + u8::from(format.has_infinity), magnitude, f64::NAN);
        } else {
            let nan_bits = self.number(I32, format.nan());
            let is_nan = self.apply(ElementOp::Compare(Compare::Eq), &[bits, nan_bits]);
            magnitude = self.select(is_nan, nan, magnitude);
        }
        let high_byte = self.with(Shl, bits, 24);
        let sign = self.with(And, high_byte, i32::MIN);
        self.with_sign(magnitude, sign)
    }

    /// Adding a power of two whose last bit is the format's leaves the rounding, to nearest even, to the hardware.
    fn rounded_magnitude(&mut self, format: Float8, x: Reg) -> Reg {
        let (size, largest) = (self.apply(ElementOp::Unary(Unary::Abs), &[x]), format.magnitude(format.largest));
        let bits = self.bitcast(x, I32);
        let exponent = self.with(And, bits, EXPONENT_MASK);
        let exponent = self.with(Max, exponent, (BIAS + 1 - format.bias) << MANTISSA_BITS);
        // Any larger number overflows however it is rounded, and its power of two might not be finite.
        let exponent = self.with(Min, exponent, (BIAS + 1 + largest.log2() as i32) << MANTISSA_BITS);
        let power = self.with(Add, exponent, (MANTISSA_BITS - format.mantissa_bits) << MANTISSA_BITS);
        let power = self.bitcast(power, F32);
        let sum = self.binary(Add, size, power);
        let rounded = self.binary(Sub, sum, power);
        self.unless_beyond(rounded, largest, rounded, if format.has_infinity { f64::INFINITY } else { f64::NAN })
    }

    /// `value`, or `beyond` where `x` exceeds `limit`.
    fn unless_beyond(&mut self, x: Reg, limit: impl Into<f64>, value: Reg, beyond: f64) -> Reg {
        let (limit, beyond) = (self.number(self.insts[x].1, limit), self.number(F32, beyond));
        let is_beyond = self.apply(ElementOp::Compare(Compare::Lt), &[limit, x]);
        self.select(is_beyond, beyond, value)
    }

    fn with_sign(&mut self, magnitude: Reg, sign_bit: Reg) -> Reg {
        let bits = self.bitcast(magnitude, I32);
        let signed = self.binary(Or, bits, sign_bit);
        self.bitcast(signed, F32)
    }

    fn number(&mut self, dtype: DType, number: impl Into<f64>) -> Reg {
        let number: f64 = number.into();
        self.constant(if dtype == I32 { Element::int(dtype, number as i64) } else { Element::float(dtype, number) })
    }

    fn with(&mut self, op: Binary, x: Reg, number: impl Into<f64>) -> Reg {
        let number = self.number(self.insts[x].1, number);
        self.binary(op, x, number)
    }

    fn is_less(&mut self, x: Reg, number: impl Into<f64>) -> Reg {
        let number = self.number(self.insts[x].1, number);
        self.apply(ElementOp::Compare(Compare::Lt), &[x, number])
    }

    fn select(&mut self, condition: Reg, yes: Reg, no: Reg) -> Reg {
        self.apply(ElementOp::Select, &[condition, yes, no])
    }

    fn cast(&mut self, x: Reg, to: DType) -> Reg {
        self.apply(ElementOp::Cast(to), &[x])
    }

    fn bitcast(&mut self, x: Reg, to: DType) -> Reg {
        self.apply(ElementOp::Bitcast(to), &[x])
    }
}
