//! Conversions between types, and between a type's form in registers and its form in memory.

use firesteel_ir::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8};
use firesteel_ir::{Binary, Compare, Element, ElementOp};
use iced_x86::Mnemonic::{self, *};

use super::bounds::Known;
use super::{Lanes, Made, Selector};
use crate::x86::lir::V;

impl Selector {
    pub fn cast(&mut self, x: Lanes, to: DType) -> Lanes {
        if let Some(element) = x.element().and_then(|element| ElementOp::Cast(to).fold(&[element])) {
            return self.constant(element);
        }
        let via = |this: &mut Self, dtype| {
            let between = this.cast(x, dtype);
            this.cast(between, to)
        };
        let (is_512, known) = (self.target.is_512(), self.known(x));
        match (x.dtype, to) {
            (from, _) if from == to => x,
            (Bool, _) => {
                let (one, zero) = (self.int(to, 1), self.int(to, 0));
                self.select(x, one, zero)
            }
            (U8 | I8 | I16 | BF16, _) => {
                let widened = self.learn(x.retyped(x.dtype.widened()), known);
                self.cast(widened, to)
            }
            (F16, _) => {
                let packed = self.pack(x);
                let single = self.op(Vcvtph2ps, &[packed]);
                self.cast(Lanes::one(F32, single), to)
            }
            (_, Bool) => {
                let zero = self.int(x.dtype, 0);
                self.compare(Compare::Ne, x, zero)
            }
            (I64, _) if let Some(narrow) = self.narrow(x) => self.cast(narrow, to),
            (F32, BF16) if known.is_some_and(Known::is_bf16) => x.retyped(to),
            (F32, BF16) => self.round_to_bf16(x, known.is_none()),
            (F32, F16) => {
                let packed = self.op_imm(Vcvtps2ph, &[x.v()], 0);
                self.unpack(F16, packed)
            }
            (_, F16 | BF16) => via(self, F32),
            (I32, U8 | I8)
                if let Some(Known::Whole(least, most)) = Known::of(to)
                    && known.is_some_and(|it| it.is_within(least, most)) =>
            {
                x.retyped(to)
            }
            (I32, U8 | I8 | I16) => self.wrap(x, to),
            (F32 | F64, U8) => via(self, I64),
            (_, U8 | I8 | I16) => via(self, I32),
            (I32, F32) => {
                let converted = Lanes::one(to, self.op(Vcvtdq2ps, &[x.v()]));
                self.learn(converted, known.or(Some(Known::ShortNan)))
            }
            (F32, I32) => Lanes::one(to, self.op(Vcvttps2dq, &[x.v()])),
            (F32, I64) => via(self, F64),
            (F32, F64) => Lanes::two(to, self.spread(Vcvtps2pd, x.v())),
            (I32, F64) => Lanes::two(to, self.spread(Vcvtdq2pd, x.v())),
            (I32, I64) => {
                let parts = self.spread(Vpmovsxdq, x.v());
                self.note(Made::Widened, parts[0], x.parts);
                Lanes::two(to, parts)
            }
            (F64, F32) => Lanes::one(to, self.gather_halves(Vcvtpd2ps, x.parts)),
            (F64, I32) => Lanes::one(to, self.gather_halves(Vcvttpd2dq, x.parts)),
            (I64, I32) => Lanes::one(to, self.low_words(x.parts)),
            (I64, F32) if is_512 => Lanes::one(to, self.gather_halves(Vcvtqq2ps, x.parts)),
            (I64, F32) => {
                // Going through a double would round a large integer twice.
                let double = self.cast(x, F64);
                let large = self.is_large(double);
                let exact = self.patch(double, large, ElementOp::Cast(F32), &[x]);
                self.cast(exact, F32)
            }
            (I64, F64) if is_512 => self.map([Vcvtqq2pd; 2], x).retyped(to),
            (I64, F64) => self.i64_to_double(x),
            (F64, I64) if is_512 => self.small_double_to_i64(x),
            (F64, I64) => {
                let (fast, large) = (self.small_double_to_i64(x), self.is_large(x));
                self.patch(fast, large, ElementOp::Cast(I64), &[x])
            }
            (from, _) => unreachable!("no conversion from {from} to {to}"),
        }
    }

    pub(super) fn bitcast(&mut self, x: Lanes, to: DType) -> Lanes {
        let raw = if x.dtype == BF16 { self.op_imm(Vpsrld, &[x.v()], 16) } else { x.v() };
        match to {
            BF16 => Lanes::one(to, self.op_imm(Vpslld, &[raw], 16)),
            U8 | I8 | I16 | F16 => self.wrap(Lanes::one(I32, raw), to),
            _ => x.retyped(to),
        }
    }

    /// The `I32` that an `I64` is known to equal.
    pub(super) fn narrow(&mut self, x: Lanes) -> Option<Lanes> {
        match x.known {
            Some(bits) => i32::try_from(bits as i64).ok().map(|value| self.int(I32, value.into())),
            None => self.origin(Made::Widened, x.v()).map(|parts| Lanes::two(I32, parts)),
        }
    }

    /// Keeps the low bits of an `I32`, extended as `to` needs.
    fn wrap(&mut self, x: Lanes, to: DType) -> Lanes {
        let unused = 32 - 8 * to.bytes() as u8;
        if matches!(to, U8 | F16) {
            return self.with_bits(Binary::And, x, (u32::MAX >> unused).into()).retyped(to);
        }
        let raised = self.op_imm(Vpslld, &[x.v()], unused);
        Lanes::one(to, self.op_imm(Vpsrad, &[raised], unused))
    }

    fn round_to_bf16(&mut self, x: Lanes, may_lose_nans: bool) -> Lanes {
        let bits = x.retyped(I32);
        let high = Lanes::one(I32, self.op_imm(Vpsrld, &[x.v()], 16));
        let odd = self.with_bits(Binary::And, high, 1);
        let biased = self.with_bits(Binary::Add, bits, 0x7fff);
        let rounded = self.binary(Binary::Add, biased, odd);
        let kept = self.with_bits(Binary::And, rounded, 0xffff_0000).retyped(BF16);
        if !may_lose_nans {
            return kept;
        }
        let (is_nan, nan) = (self.compare(Compare::Ne, x, x), self.constant(Element::from_bits(BF16, 0x7fc0)));
        self.select(is_nan, nan, kept)
    }

    /// Puts each half of the integer in the mantissa of a double, so that only their sum rounds.
    fn i64_to_double(&mut self, x: Lanes) -> Lanes {
        let (low_bias, high_bias) = (2f64.powi(52), 2f64.powi(84) + 2f64.powi(63));
        let low = self.with_bits(Binary::And, x, u32::MAX.into());
        let low = self.with_bits(Binary::Or, low, low_bias.to_bits());
        let high = self.each_part(I64, |this, part| this.op_imm(Vpsrlq, &[x.parts[part]], 32));
        let high = self.with_bits(Binary::Xor, high, high_bias.to_bits());
        let high = self.with_bits(Binary::Sub, high.retyped(F64), (high_bias + low_bias).to_bits());
        self.binary(Binary::Add, high, low.retyped(F64))
    }

    /// Truncates a double that is not [`Self::is_large`].
    pub(super) fn small_double_to_i64(&mut self, x: Lanes) -> Lanes {
        if self.target.is_512() {
            return self.map([Vcvttpd2qq; 2], x).retyped(I64);
        }
        let bias = (1.5 * 2f64.powi(52)).to_bits();
        let whole = self.trunc(x);
        let biased = self.with_bits(Binary::Add, whole, bias);
        self.with_bits(Binary::Sub, biased.retyped(I64), bias)
    }

    /// Where a double is NaN, or at least 2⁵¹ in size.
    pub(super) fn is_large(&mut self, x: Lanes) -> Lanes {
        let (size, limit) = (self.abs(x), self.float(F64, 2f64.powi(51)));
        let small = self.compare(Compare::Lt, size, limit);
        self.not(small)
    }

    /// Applies an instruction that doubles the width of lanes to each half of `v`.
    pub(super) fn spread(&mut self, mnemonic: Mnemonic, v: V) -> [V; 2] {
        [v, self.upper_half(v)].map(|half| self.op(mnemonic, &[half]))
    }

    /// The reverse of [`Self::spread`].
    fn gather_halves(&mut self, mnemonic: Mnemonic, parts: [V; 2]) -> V {
        let halves = parts.map(|part| self.op(mnemonic, &[part]));
        self.join_halves(halves)
    }

    /// The low 32 bits of each 64-bit lane.
    pub(super) fn low_words(&mut self, parts: [V; 2]) -> V {
        if self.target.is_512() {
            return self.gather_halves(Vpmovqd, parts);
        }
        let interleaved = self.op_imm(Vshufps, &parts, 0x88);
        self.op_imm(Vpermpd, &[interleaved], 0xd8)
    }

    /// A value of up to 32 bits from a register that starts with its elements as memory holds them.
    pub(super) fn unpack(&mut self, dtype: DType, packed: V) -> Lanes {
        let extend = match dtype {
            Bool | U8 => Vpmovzxbd,
            I8 => Vpmovsxbd,
            I16 => Vpmovsxwd,
            F16 | BF16 => Vpmovzxwd,
            _ => return Lanes::one(dtype, packed),
        };
        let extended = self.op(extend, &[packed]);
        self.note(Made::Unpacked(dtype.bytes() as u8), extended, [packed; 2]);
        match dtype {
            Bool => self.cast(Lanes::one(I32, extended), Bool),
            BF16 => Lanes::one(dtype, self.op_imm(Vpslld, &[extended], 16)),
            _ => Lanes::one(dtype, extended),
        }
    }

    /// The reverse of [`Self::unpack`].
    pub(super) fn pack(&mut self, x: Lanes) -> V {
        let bytes = x.dtype.bytes();
        let raw = match x.dtype {
            Bool => self.cast(x, I32).v(),
            BF16 => self.op_imm(Vpsrld, &[x.v()], 16),
            _ if bytes >= 4 => return x.v(),
            _ => x.v(),
        };
        if let Some([packed, _]) = self.origin(Made::Unpacked(bytes as u8), raw) {
            return packed;
        }
        if self.target.is_512() {
            return self.op(if bytes == 1 { Vpmovdb } else { Vpmovdw }, &[raw]);
        }
        // Bytes move only within a half of the register, so the halves are brought together afterwards.
        let within = self.table(|lane| if bytes == 1 { 0x0c08_0400 } else { [0x0504_0100, 0x0d0c_0908][lane % 2] });
        let between = self.table(|lane| if bytes == 1 { [0, 4][lane % 2] } else { [0, 1, 4, 5][lane % 4] });
        let halves = self.op(Vpshufb, &[raw, within]);
        self.op(Vpermd, &[between, halves])
    }
}
