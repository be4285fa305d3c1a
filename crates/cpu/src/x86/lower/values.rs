//! Computes a kernel's instructions for all the vectors of a round, one operation at a time, which interleaves them.

use firesteel_ir::DType::{self, I32, I64};
use firesteel_ir::kernel::{Axis, Op, Reg};
use firesteel_ir::{Binary, Element, ElementOp};
use smallvec::SmallVec;

use super::{Lowering, Wide};
use crate::math::{self, Emit};
use crate::x86::lir::Mem;
use crate::x86::select::{Lanes, Memory, Selector};

impl Lowering<'_> {
    pub(super) fn value(&self, reg: Reg) -> Wide {
        self.values[reg].expect("a walk computes a value before it uses it")
    }

    pub(super) fn lanes(&self, value: Wide, vector: usize) -> Lanes {
        self.arena[value.first + if value.is_uniform { 0 } else { vector }]
    }

    pub(super) fn uniform(&mut self, lanes: Lanes) -> Wide {
        self.arena.push(lanes.uniform());
        Wide { first: self.arena.len() - 1, is_uniform: true }
    }

    pub(super) fn each_vector(&mut self, is_uniform: bool, mut make: impl FnMut(&mut Self, usize) -> Lanes) -> Wide {
        if is_uniform {
            let lanes = make(self, 0);
            return self.uniform(lanes);
        }
        let first = self.arena.len();
        for vector in 0..self.count() {
            let lanes = make(self, vector);
            self.arena.push(lanes);
        }
        Wide { first, is_uniform }
    }

    fn map(&mut self, operands: &[Wide], mut make: impl FnMut(&mut Selector, &[Lanes]) -> Lanes) -> Wide {
        self.each_vector(operands.iter().all(|operand| operand.is_uniform), |this, vector| {
            let lanes = this.all_lanes(operands, vector);
            make(&mut this.s, &lanes)
        })
    }

    fn all_lanes(&self, operands: &[Wide], vector: usize) -> SmallVec<[Lanes; 3]> {
        operands.iter().map(|&operand| self.lanes(operand, vector)).collect()
    }

    fn cast(&mut self, value: Wide, to: DType) -> Wide {
        self.apply(ElementOp::Cast(to), &[value])
    }

    pub(super) fn compute(&mut self, reg: Reg) -> Wide {
        let inst = &self.kernel.insts[reg];
        match &inst.op {
            Op::Const(element) => self.constant(*element),
            Op::Param(index) => {
                let first = Mem::at(self.arguments.params).plus(8 * *index as i32);
                let lanes = self.s.load(&Memory::single(inst.dtype, first));
                self.uniform(lanes)
            }
            Op::Position(axis) => self.position_value(*axis, self.plan.small[reg]),
            Op::Apply(op, regs) => self.operation(reg, *op, regs),
            Op::Load { address, mask } => self.load(address, mask.map(|mask| self.value(mask)), self.plan.pairs[reg]),
            Op::Reduce { .. } => self.value(reg),
        }
    }

    fn position_value(&mut self, axis: Axis, is_small: bool) -> Wide {
        let word = self.position(axis);
        if !self.is_along(axis) {
            let lanes = if is_small { self.s.broadcast_small(word) } else { self.s.broadcast(I64, word) };
            return self.uniform(lanes);
        }
        let dtype = if is_small { I32 } else { I64 };
        self.each_vector(false, |this, vector| {
            let (first, ramp) =
                (this.s.broadcast(dtype, word), this.s.ramp(dtype, (vector * this.target.lanes()) as i64, 1));
            let position = this.s.binary(Binary::Add, first, ramp);
            this.s.cast(position, I64)
        })
    }

    /// Applies `op`, in 32 bits where its `I64` operands allow.
    fn operation(&mut self, reg: Reg, op: ElementOp, regs: &[Reg]) -> Wide {
        let mut operands: SmallVec<[Wide; 3]> = regs.iter().map(|&reg| self.value(reg)).collect();
        let small = &self.plan.small;
        if small[reg] && !matches!(op, ElementOp::Cast(_)) {
            for (operand, _) in operands.iter_mut().zip(regs).filter(|(_, reg)| small[**reg]) {
                *operand = self.cast(*operand, I32);
            }
        } else if small[reg] {
            operands[0] = self.cast(operands[0], I32);
        } else if let (ElementOp::Compare(_), &[a, b]) = (op, regs) {
            // Clamping the side that does not change along the vector is done once.
            for (narrow, other) in [(a, 1), (b, 0)] {
                if small[narrow] && !small[regs[other]] && operands[other].is_uniform && !self.value(narrow).is_uniform
                {
                    let [least, greatest] =
                        [i32::MIN, i32::MAX].map(|end| self.constant(Element::int(I64, end.into())));
                    let raised = self.apply(ElementOp::Binary(Binary::Max), &[operands[other], least]);
                    let clamped = self.apply(ElementOp::Binary(Binary::Min), &[raised, greatest]);
                    let clamped = self.cast(clamped, I32);
                    operands[other] = self.cast(clamped, I64);
                }
            }
        }
        let result = self.apply(op, &operands);
        if small[reg] { self.cast(result, I64) } else { result }
    }
}

impl Emit for Lowering<'_> {
    type V = Wide;

    fn constant(&mut self, value: Element) -> Wide {
        let lanes = self.s.constant(value);
        self.uniform(lanes)
    }

    fn apply(&mut self, op: ElementOp, operands: &[Wide]) -> Wide {
        let first = self.all_lanes(operands, 0);
        if let Some(first) = self.s.try_apply(op, &first) {
            let mut first = Some(first);
            return self.map(operands, |s, lanes| {
                first.take().or_else(|| s.try_apply(op, lanes)).expect("all vectors are alike")
            });
        }
        math::expand(self, op, operands).unwrap_or_else(|| {
            let everywhere = self.constant(Element::bool(true));
            self.patch(operands[0], everywhere, op, operands)
        })
    }

    fn dtype(&self, value: Wide) -> DType {
        self.lanes(value, 0).dtype
    }

    fn patch(&mut self, fast: Wide, needs_exact: Wide, op: ElementOp, operands: &[Wide]) -> Wide {
        let is_uniform = operands.iter().chain([&fast, &needs_exact]).all(|value| value.is_uniform);
        self.each_vector(is_uniform, |this, vector| {
            let mask = this.lanes(needs_exact, vector);
            let mask = if is_uniform { mask } else { this.within(mask, vector) };
            this.s.patch(this.lanes(fast, vector), mask, op, &this.all_lanes(operands, vector))
        })
    }

    fn lesser(&mut self, a: Wide, b: Wide) -> Wide {
        self.map(&[a, b], |s, lanes| s.raw_extreme(Binary::Min, lanes[0], lanes[1]))
    }

    fn greater(&mut self, a: Wide, b: Wide) -> Wide {
        self.map(&[a, b], |s, lanes| s.raw_extreme(Binary::Max, lanes[0], lanes[1]))
    }

    fn shift_right_unsigned(&mut self, value: Wide, count: u32) -> Wide {
        self.map(&[value], |s, lanes| s.shift_right_unsigned(lanes[0], count as u8))
    }

    fn scale(&mut self, value: Wide, power: Wide) -> Option<Wide> {
        self.target.is_512().then(|| self.map(&[value, power], |s, lanes| s.scale(lanes[0], lanes[1])))
    }
}
