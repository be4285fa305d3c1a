//! Arithmetic on floats and integers, and folding a vector's lanes.

use firesteel_ir::DType::{Bool, F64, I32, I64};
use firesteel_ir::{Binary, Compare, Element, ElementOp, Reduction, Unary};
use iced_x86::Mnemonic::*;

use super::{Lanes, Made, Selector};
use crate::x86::lir::{Inst, Op};

impl Selector {
    pub(super) fn try_unary(&mut self, op: Unary, x: Lanes) -> Option<Lanes> {
        Some(match op {
            Unary::Not if x.dtype == Bool => self.not(x),
            Unary::Not => self.with_bits(Binary::Xor, x, u64::MAX),
            Unary::Neg => self.neg(x),
            Unary::Abs => self.abs(x),
            Unary::Sqrt => self.map([Vsqrtps, Vsqrtpd], x),
            Unary::Round => self.round(x, 0),
            Unary::Floor => self.round(x, 1),
            Unary::Ceil => self.round(x, 2),
            Unary::Trunc => self.trunc(x),
            _ => return None,
        })
    }

    pub(super) fn try_binary(&mut self, op: Binary, a: Lanes, b: Lanes) -> Option<Lanes> {
        let lacks = matches!(op, Binary::Pow | Binary::Atan2 | Binary::Hypot | Binary::Gcd)
            || (op == Binary::Rem && a.dtype.is_float());
        (!lacks).then(|| self.bounded_binary(op, a, b))
    }

    /// Any operation but those on floats that need a math function.
    pub fn binary(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        let (float, emulated) = (a.dtype.is_float(), a.dtype == I64 && !self.target.is_512());
        let mnemonics = match op {
            _ if a.dtype == Bool => return self.logic(op, a, b),
            Binary::Add if float => [Vaddps, Vaddpd],
            Binary::Sub if float => [Vsubps, Vsubpd],
            Binary::Mul if float => [Vmulps, Vmulpd],
            Binary::Div if float => [Vdivps, Vdivpd],
            Binary::Min | Binary::Max if float => return self.float_extreme(op, a, b),
            Binary::Add => [Vpaddd, Vpaddq],
            Binary::Sub => [Vpsubd, Vpsubq],
            Binary::Mul => return self.multiply(a, b),
            Binary::Div | Binary::Rem => return self.divide(op, a, b),
            Binary::Min | Binary::Max if emulated => {
                let less = self.compare(Compare::Lt, a, b);
                return if op == Binary::Min { self.select(less, a, b) } else { self.select(less, b, a) };
            }
            Binary::Min => [Vpminsd, Vpminsq],
            Binary::Max => [Vpmaxsd, Vpmaxsq],
            Binary::And => [Vandps; 2],
            Binary::Or => [Vorps; 2],
            Binary::Xor => [Vxorps; 2],
            Binary::Shl if let Some(count @ 0..64) = b.known => {
                let mnemonic = if a.is_wide() { Vpsllq } else { Vpslld };
                return self.each_part(a.dtype, |this, part| this.op_imm(mnemonic, &[a.parts[part]], count as u8));
            }
            Binary::Shl => [Vpsllvd, Vpsllvq],
            Binary::Shr if emulated => {
                let sign = self.sign_bits(a);
                let positive = self.zip([Vxorps; 2], a, sign);
                let shifted = self.zip([Vpsrlvq; 2], positive, b);
                return self.zip([Vxorps; 2], shifted, sign);
            }
            Binary::Shr => [Vpsravd, Vpsravq],
            Binary::Pow | Binary::Atan2 | Binary::Hypot | Binary::Gcd => unreachable!("{op:?} is a math function"),
        };
        self.zip(mnemonics, a, b)
    }

    /// `op` with a constant that is given by its bits.
    pub(super) fn with_bits(&mut self, op: Binary, x: Lanes, bits: u64) -> Lanes {
        let constant = self.constant(Element::from_bits(x.dtype, bits));
        self.binary(op, x, constant)
    }

    pub fn shift_right_unsigned(&mut self, x: Lanes, count: u8) -> Lanes {
        self.each_part(x.dtype, |this, part| {
            this.op_imm(if x.is_wide() { Vpsrlq } else { Vpsrld }, &[x.parts[part]], count)
        })
    }

    /// `x · 2^power`, on AVX-512 only.
    pub fn scale(&mut self, x: Lanes, power: Lanes) -> Lanes {
        self.zip([Vscalefps, Vscalefpd], x, power)
    }

    fn sign_bits(&mut self, x: Lanes) -> Lanes {
        let zero = self.int(x.dtype, 0);
        self.zip([Vpcmpgtd, Vpcmpgtq], zero, x)
    }

    fn neg(&mut self, x: Lanes) -> Lanes {
        if !x.dtype.is_float() {
            let zero = self.int(x.dtype, 0);
            return self.binary(Binary::Sub, zero, x);
        }
        let negated = self.with_bits(Binary::Xor, x, 1 << (8 * x.dtype.bytes() - 1));
        (0..2).for_each(|part| self.note(Made::Negated, negated.parts[part], [x.parts[part]; 2]));
        negated
    }

    pub fn abs(&mut self, x: Lanes) -> Lanes {
        if x.dtype.is_float() {
            self.with_bits(Binary::And, x, (1 << (8 * x.dtype.bytes() - 1)) - 1)
        } else if x.dtype == I32 || self.target.is_512() {
            self.map([Vpabsd, Vpabsq], x)
        } else {
            let sign = self.sign_bits(x);
            let flipped = self.binary(Binary::Xor, x, sign);
            self.binary(Binary::Sub, flipped, sign)
        }
    }

    fn round(&mut self, x: Lanes, mode: u8) -> Lanes {
        const QUIETLY: u8 = 8;
        let mnemonic = self.target.pick([Vroundps, Vroundpd], [Vrndscaleps, Vrndscalepd])[usize::from(x.is_wide())];
        self.each_part(x.dtype, |this, part| this.op_imm(mnemonic, &[x.parts[part]], mode | QUIETLY))
    }

    pub(super) fn trunc(&mut self, x: Lanes) -> Lanes {
        self.round(x, 3)
    }

    pub(super) fn fma(&mut self, a: Lanes, b: Lanes, c: Lanes) -> Lanes {
        #[rustfmt::skip]
        const FORMS: [[[iced_x86::Mnemonic; 3]; 2]; 4] = [
            [[Vfmadd132ps, Vfmadd213ps, Vfmadd231ps], [Vfmadd132pd, Vfmadd213pd, Vfmadd231pd]],
            [[Vfmsub132ps, Vfmsub213ps, Vfmsub231ps], [Vfmsub132pd, Vfmsub213pd, Vfmsub231pd]],
            [[Vfnmadd132ps, Vfnmadd213ps, Vfnmadd231ps], [Vfnmadd132pd, Vfnmadd213pd, Vfnmadd231pd]],
            [[Vfnmsub132ps, Vfnmsub213ps, Vfnmsub231ps], [Vfnmsub132pd, Vfnmsub213pd, Vfnmsub231pd]],
        ];
        self.each_part(a.dtype, |this, part| {
            let [(x, minus_x), (y, minus_y), (z, minus_z)] = [a, b, c].map(|operand| {
                let v = operand.parts[part];
                this.origin(Made::Negated, v).map_or((v, false), |[positive, _]| (positive, true))
            });
            let forms = FORMS[2 * usize::from(minus_x != minus_y) + usize::from(minus_z)][usize::from(a.is_wide())];
            this.b.pure(Inst::new(Op::Fma(forms.map(|form| this.target.code(form, false))), &[x, y, z]))
        })
    }

    /// The processor's minimum or maximum, which gives `b` unless `a` is strictly beyond it.
    pub fn raw_extreme(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        self.zip(if op == Binary::Min { [Vminps, Vminpd] } else { [Vmaxps, Vmaxpd] }, a, b)
    }

    fn float_extreme(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        let is_number = |x: Lanes| x.element().is_some_and(|element| !element.to_f64().is_nan());
        let (a, b) = if is_number(b) { (b, a) } else { (a, b) };
        let extreme = self.raw_extreme(op, a, b);
        if is_number(a) {
            return extreme;
        }
        let is_nan = self.compare(Compare::Ne, a, a);
        if self.target.is_512() {
            return self.select(is_nan, a, extreme);
        }
        // A lane of all ones is a NaN, and an `or` is cheaper than a blend.
        let ones = if a.is_wide() { self.mask_halves(is_nan) } else { is_nan.parts };
        self.zip([Vorps; 2], extreme, Lanes::two(a.dtype, ones))
    }

    fn multiply(&mut self, a: Lanes, b: Lanes) -> Lanes {
        let (a, b) = if a.known.is_some() { (b, a) } else { (a, b) };
        if let Some(factor) = b.known.filter(|factor| factor.is_power_of_two()) {
            return self.with_bits(Binary::Shl, a, factor.trailing_zeros().into());
        }
        if a.dtype == I64 && self.narrow(a).is_some() && self.narrow(b).is_some() {
            return self.zip([Vpmuldq; 2], a, b);
        }
        if a.dtype == I32 || self.target.is_512() {
            return self.zip([Vpmulld, Vpmullq], a, b);
        }
        self.each_part(I64, |this, part| {
            let mut cross = |x: Lanes, y: Lanes| {
                let high = this.op_imm(Vpsrlq, &[x.parts[part]], 32);
                this.op(Vpmuludq, &[high, y.parts[part]])
            };
            let mut high = cross(a, b);
            if b.known.is_none_or(|factor| factor >> 32 != 0) {
                let other = cross(b, a);
                high = this.op(Vpaddq, &[high, other]);
            }
            let terms = [this.op_imm(Vpsllq, &[high], 32), this.op(Vpmuludq, &[a.parts[part], b.parts[part]])];
            this.op(Vpaddq, &terms)
        })
    }

    /// Integers of under 52 bits divide exactly as doubles: no quotient rounds up to the next whole number.
    fn divide(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        let (zero, one) = (self.int(a.dtype, 0), self.int(a.dtype, 1));
        let is_zero = self.compare(Compare::Eq, b, zero);
        let (dividend, divisor) = (self.select(is_zero, zero, a), self.select(is_zero, one, b));
        let (x, y) = (self.cast(dividend, F64), self.cast(divisor, F64));
        let ratio = self.binary(Binary::Div, x, y);
        let result = if op == Binary::Div {
            ratio
        } else {
            let quotient = self.trunc(ratio);
            let minus = self.neg(quotient);
            self.fma(minus, y, x)
        };
        if a.dtype == I32 {
            return self.cast(result, I32);
        }
        let sizes = [self.abs(x), self.abs(y)];
        let larger = self.raw_extreme(Binary::Max, sizes[0], sizes[1]);
        let (fast, large) = (self.small_double_to_i64(result), self.is_large(larger));
        self.patch(fast, large, ElementOp::Binary(op), &[a, b])
    }

    /// Combines all lanes, and leaves the result in each.
    pub fn fold_lanes(&mut self, op: Reduction, mut x: Lanes) -> Lanes {
        let with =
            |this: &mut Self, x: Lanes, other| this.binary(op.combiner(), x.uniform(), Lanes::one(x.dtype, other));
        if x.is_wide() {
            x = with(self, x, x.parts[1]);
        }
        for &pattern in self.target.pick(&[1][..], &[0x4e, 0xb1]) {
            let swapped = self.op_imm(self.target.pick(Vperm2f128, Vshuff64x2), &[x.v(), x.v()], pattern);
            x = with(self, x, swapped);
        }
        for &pattern in &[0x4e, 0xb1][..if x.is_wide() { 1 } else { 2 }] {
            let swapped = self.op_imm(Vpermilps, &[x.v()], pattern);
            x = with(self, x, swapped);
        }
        // Lanes may have chosen different zeros.
        let ambiguous = x.dtype.is_float() && matches!(op, Reduction::Min | Reduction::Max);
        if ambiguous { self.map([Vpbroadcastd, Vpbroadcastq], x.uniform()) } else { x.uniform() }
    }
}
