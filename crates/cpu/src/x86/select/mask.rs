//! Masks: making them by comparison, combining them, and choosing by them.

use firesteel_ir::DType::{Bool, I32, I64};
use firesteel_ir::{Binary, Compare, Element};
use iced_x86::Code;
use iced_x86::Mnemonic::*;

use super::{Lanes, Made, Selector};
use crate::x86::lir::{Class, Inst, Mem, Op, V};

impl Selector {
    /// A mask that holds in the first `count` lanes.
    pub fn constant_mask(&mut self, count: usize) -> Lanes {
        let v = match self.target.mask_class() {
            Class::Mask => self.b.constant(Class::Mask, [(1 << count) - 1; 8]),
            _ => self.table(|lane| -i32::from(lane < count)),
        };
        let known = (count == 0 || count == self.target.lanes()).then_some((count != 0).into());
        Lanes { known, ..Lanes::one(Bool, v) }
    }

    pub fn compare(&mut self, op: Compare, a: Lanes, b: Lanes) -> Lanes {
        let fold = |(a, b)| firesteel_ir::ElementOp::Compare(op).fold(&[a, b]);
        if let Some(result) = a.element().zip(b.element()).and_then(fold) {
            return self.constant(result);
        }
        if a.dtype == I64
            && let Some((a, b)) = self.narrow(a).zip(self.narrow(b))
        {
            return self.compare(op, a, b);
        }
        let (masks, inverted) = if a.dtype.is_float() {
            let predicate = match op {
                Compare::Eq => 0x00,
                Compare::Ne => 0x04,
                Compare::Lt => 0x11,
                Compare::Le => 0x12,
            };
            let mnemonic = if a.is_wide() { Vcmppd } else { Vcmpps };
            let compare =
                |this: &mut Self, part: usize| this.op_imm(mnemonic, &[a.parts[part], b.parts[part]], predicate);
            (self.each_part(a.dtype, compare), false)
        } else {
            match op {
                Compare::Eq | Compare::Ne => (self.zip([Vpcmpeqd, Vpcmpeqq], a, b), op == Compare::Ne),
                Compare::Lt => (self.zip([Vpcmpgtd, Vpcmpgtq], b, a), false),
                Compare::Le => (self.zip([Vpcmpgtd, Vpcmpgtq], a, b), true),
            }
        };
        let mask = if a.is_wide() { self.join_masks(masks.parts) } else { masks.retyped(Bool) };
        if inverted { self.not(mask) } else { mask }
    }

    fn join_masks(&mut self, [low, high]: [V; 2]) -> Lanes {
        let joined = if self.target.is_512() {
            self.b.pure(Inst::plain(Code::VEX_Kunpckbw_kr_kr_kr, &[high, low]))
        } else {
            self.low_words([low, high])
        };
        self.note(Made::Joined, joined, [low, high]);
        Lanes::one(Bool, joined)
    }

    /// The masks for the two parts of a 64-bit type.
    pub(super) fn mask_halves(&mut self, mask: Lanes) -> [V; 2] {
        self.origin(Made::Joined, mask.v()).unwrap_or_else(|| match self.target.is_512() {
            true => [mask.v(), self.b.pure(Inst::plain(Code::VEX_Kshiftrw_kr_kr_imm8, &[mask.v()]).imm(8))],
            false => self.spread(Vpmovsxdq, mask.v()),
        })
    }

    /// A general register with a bit for each lane.
    pub(super) fn bits(&mut self, mask: Lanes) -> V {
        if let Some(holds) = mask.known {
            return self.b.word((holds as i64) * ((1 << self.target.lanes()) - 1));
        }
        self.b.pure(Inst::plain(self.target.pick(Code::VEX_Vmovmskps_r32_ymm, Code::VEX_Kmovw_r32_kr), &[mask.v()]))
    }

    /// [`Self::bits`] for each part of a 64-bit type.
    pub(super) fn half_bits(&mut self, mask: Lanes) -> [V; 2] {
        let code = self.target.pick(Code::VEX_Vmovmskpd_r32_ymm, Code::VEX_Kmovb_r32_kr);
        self.mask_halves(mask).map(|half| self.b.pure(Inst::plain(code, &[half])))
    }

    pub fn not(&mut self, mask: Lanes) -> Lanes {
        if let Some(holds) = mask.known {
            return self.constant(Element::bool(holds == 0));
        }
        if let Some(original) = self.origin(Made::Inverted, mask.v()) {
            return Lanes::two(Bool, original);
        }
        let all = self.constant(Element::bool(true));
        let inverted = self.logic(Binary::Xor, mask, all);
        self.note(Made::Inverted, inverted.v(), mask.parts);
        inverted
    }

    pub(super) fn logic(&mut self, op: Binary, a: Lanes, b: Lanes) -> Lanes {
        let (vector, mask) = match op {
            Binary::And => (Vandps, Code::VEX_Kandw_kr_kr_kr),
            Binary::Or => (Vorps, Code::VEX_Korw_kr_kr_kr),
            _ => (Vxorps, Code::VEX_Kxorw_kr_kr_kr),
        };
        let code = if self.target.is_512() { mask } else { self.target.code(vector, false) };
        Lanes::one(Bool, self.b.pure(Inst::plain(code, &[a.v(), b.v()])))
    }

    /// Where both hold. A mask that is absent holds everywhere.
    pub fn both(&mut self, a: Option<Lanes>, b: Option<Lanes>) -> Option<Lanes> {
        a.zip(b).map(|(a, b)| self.logic(Binary::And, a, b)).or(a).or(b)
    }

    pub fn select(&mut self, mask: Lanes, a: Lanes, b: Lanes) -> Lanes {
        if let Some(holds) = mask.known {
            return if holds != 0 { a } else { b };
        }
        if let Some(original) = self.origin(Made::Inverted, mask.v()) {
            return self.select(Lanes::two(Bool, original), b, a);
        }
        if a.dtype == Bool {
            let differences = self.logic(Binary::Xor, a, b);
            let chosen = self.logic(Binary::And, differences, mask);
            return self.logic(Binary::Xor, chosen, b);
        }
        let masks = if a.is_wide() { self.mask_halves(mask) } else { mask.parts };
        self.each_part(a.dtype, |this, part| {
            let (mask, x, y) = (masks[part], a.parts[part], b.parts[part]);
            if this.target.is_512() {
                let blend = this.target.code(if a.is_wide() { Vblendmpd } else { Vblendmps }, false);
                this.b.pure(Inst::plain(blend, &[y, x]).under(mask))
            } else if b.known == Some(0) {
                this.op(Vandps, &[mask, x])
            } else if a.known == Some(0) {
                this.op(Vandnps, &[mask, y])
            } else {
                this.op(Vblendvps, &[y, x, mask])
            }
        })
    }

    /// A mask of the lanes below `count`, a general register that fits in 32 bits.
    pub fn first_lanes(&mut self, count: V) -> Lanes {
        let (lanes, count) = (self.ramp(I32, 0, 1), self.broadcast(I32, count));
        self.compare(Compare::Lt, lanes, count)
    }

    /// Fills the `Failure` at `record` if `fails` holds in any lane.
    pub fn check(&mut self, fails: Lanes, witness: Lanes, code: u32, record: V) {
        let sources = [self.bits(fails), witness.parts[0], witness.parts[1]];
        self.b.effect(Inst::new(Op::Check(code), &sources).at(Mem::at(record)));
    }
}
