//! What is known of a vector's numbers, so that unpacking and scaling narrow integers need not round, wrap or clamp in vain.

use firesteel_ir::DType::{BF16, F32, I8, I32, U8};
use firesteel_ir::{Binary, DType};

use super::{Lanes, Selector};

/// Every whole number up to this size is a bfloat16, and up to the next a float32.
const EXACT_IN_BF16: i64 = 1 << 8;
const EXACT_IN_F32: i64 = 1 << 24;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Known {
    /// Whole numbers from the first to the second.
    Whole(i64, i64),
    /// Floats of which any NaN has zeros in its lower half, and so stays one when it is rounded by its bits.
    ShortNan,
}

impl Known {
    pub fn is_within(self, least: i64, most: i64) -> bool {
        matches!(self, Self::Whole(low, high) if least <= low && high <= most)
    }

    pub fn is_bf16(self) -> bool {
        self.is_within(-EXACT_IN_BF16, EXACT_IN_BF16)
    }

    /// That of every value of a type.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            U8 => Some(Self::Whole(u8::MIN.into(), u8::MAX.into())),
            I8 => Some(Self::Whole(i8::MIN.into(), i8::MAX.into())),
            BF16 => Some(Self::ShortNan),
            _ => None,
        }
    }

    /// That of the result of `op`, on integers or on floats.
    fn after(op: Binary, a: Option<Self>, b: Self, is_float: bool) -> Option<Self> {
        use Known::{ShortNan, Whole};
        let found = match (op, a, b) {
            (Binary::Add, Some(Whole(a, b)), Whole(c, d)) => Whole(a + c, b + d),
            (Binary::Sub, Some(Whole(a, b)), Whole(c, d)) => Whole(a - d, b - c),
            (Binary::And, _, Whole(0.., most)) => Whole(0, most),
            (Binary::Shr, Some(Whole(a, b)), Whole(by @ 0..32, same)) if by == same => Whole(a >> by, b >> by),
            // Arithmetic passes on a NaN of its operands, or makes the default one.
            (Binary::Add | Binary::Sub | Binary::Mul | Binary::Div, Some(_), _) if is_float => return Some(ShortNan),
            _ => return None,
        };
        found.is_within(-EXACT_IN_F32, EXACT_IN_F32).then_some(found)
    }
}

impl Selector {
    pub(super) fn known(&self, x: Lanes) -> Option<Known> {
        if !matches!(x.dtype, U8 | I8 | I32 | BF16 | F32) {
            return None;
        }
        let Some(number) = x.element().map(|element| element.to_f64()) else {
            return self.knowledge.get(&(x.v(), x.dtype.is_float())).copied().or(Known::of(x.dtype));
        };
        let whole = Known::Whole(number as i64, number as i64);
        match number.fract() == 0.0 && whole.is_within(-EXACT_IN_F32, EXACT_IN_F32) {
            true => Some(whole),
            false => (x.dtype.is_float() && !number.is_nan()).then_some(Known::ShortNan),
        }
    }

    pub(super) fn learn(&mut self, x: Lanes, known: Option<Known>) -> Lanes {
        self.knowledge.extend(known.map(|known| ((x.v(), x.dtype.is_float()), known)));
        x
    }

    /// As [`Self::binary`], for an operation of the kernel's own.
    pub(super) fn bounded_binary(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        let (first, second) = (self.known(a), self.known(b));
        match (op, first, second) {
            (Binary::Min, Some(Known::Whole(_, most)), Some(Known::Whole(limit, _)))
                if a.dtype == I32 && most <= limit =>
            {
                a
            }
            (Binary::Max, Some(Known::Whole(least, _)), Some(Known::Whole(_, limit)))
                if a.dtype == I32 && least >= limit =>
            {
                a
            }
            _ => {
                let result = self.binary(op, a, b);
                self.learn(result, second.and_then(|second| Known::after(op, first, second, a.dtype.is_float())))
            }
        }
    }
}
