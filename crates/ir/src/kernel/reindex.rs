//! What a pass needs to move a kernel onto other axes or other buffers.

use cranelift_entity::PrimaryMap;

use super::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Reg};
use crate::{Binary, DType, Element, ElementOp};

/// The term `factor · position`, or with no axis just `factor`.
pub type PositionTerm = (Option<Axis>, Int);

impl Kernel {
    /// Those of the loads, and then those of the stores.
    pub fn addresses_mut(&mut self) -> impl Iterator<Item = &mut Address> {
        let loads = self.insts.values_mut().filter_map(|inst| match &mut inst.op {
            Op::Load { address, .. } => Some(address),
            _ => None,
        });
        loads.chain(self.effects.iter_mut().filter_map(|effect| match &mut effect.action {
            Action::Store { address, .. } => Some(address),
            Action::Check { .. } => None,
        }))
    }

    /// Replaces each [`Op::Position`] with the sum of the terms that `terms` gives for its axis.
    pub fn substitute_positions(&mut self, terms: impl Fn(Axis) -> Vec<PositionTerm>) {
        let (insts, effects) = (std::mem::take(&mut self.insts), std::mem::take(&mut self.effects));
        self.append(insts, effects, terms);
    }

    /// The kernel with its code written out for each position along the last axis of its one space, if that has a constant
    /// extent of at most `most`, constant strides, and another axis before it.
    pub fn unrolled(&self, most: i64) -> Option<Self> {
        let [outer @ .., Int::Const(extent)] = &self.spaces[0][..] else { return None };
        if outer.is_empty() || !(1..=most).contains(extent) || self.reduces_rows() {
            return None;
        }
        let last = Axis::Inner { space: 0, axis: outer.len() };
        let (insts, effects) = Default::default();
        let mut unrolled = Self { spaces: vec![outer.to_vec()], insts, effects, ..self.clone() };
        for position in 0..*extent {
            let mut copy = self.clone();
            for address in copy.addresses_mut().filter(|address| address.stride(last) != Int::Const(0)) {
                let (Int::Const(offset), Some((_, Int::Const(stride)))) = (address.offset, address.strides.pop())
                else {
                    return None;
                };
                address.offset = Int::Const(offset + position * stride);
            }
            let term = |axis| if axis == last { (None, Int::Const(position)) } else { (Some(axis), Int::Const(1)) };
            unrolled.append(copy.insts, copy.effects, |axis| vec![term(axis)]);
        }
        Some(unrolled)
    }

    /// Appends the code of another kernel, with the positions that `terms` gives.
    fn append(
        &mut self,
        insts: PrimaryMap<Reg, Inst>,
        effects: Vec<Effect>,
        terms: impl Fn(Axis) -> Vec<PositionTerm>,
    ) {
        let mut renamed: PrimaryMap<Reg, Reg> = PrimaryMap::new();
        for (_, mut inst) in insts {
            let used: Vec<&mut Reg> = match &mut inst.op {
                &mut Op::Position(axis) => {
                    renamed.push(self.push_sum(terms(axis)));
                    continue;
                }
                Op::Const(_) | Op::Param(_) => Vec::new(),
                Op::Apply(_, operands) => operands.iter_mut().collect(),
                Op::Load { address, mask } => address.indirect.iter_mut().chain(mask).collect(),
                Op::Reduce { value, .. } => vec![value],
            };
            used.into_iter().for_each(|reg| *reg = renamed[*reg]);
            renamed.push(self.insts.push(inst));
        }
        for mut effect in effects {
            let used: Vec<&mut Reg> = match &mut effect.action {
                Action::Store { address, value, .. } => address.indirect.iter_mut().chain([value]).collect(),
                Action::Check { holds, witness, .. } => vec![holds, witness],
            };
            used.into_iter().for_each(|reg| *reg = renamed[*reg]);
            self.effects.push(effect);
        }
    }

    fn push_sum(&mut self, terms: Vec<PositionTerm>) -> Reg {
        let mut push = |op| self.insts.push(Inst { dtype: DType::I64, op });
        let apply = |op, a, b| Op::Apply(ElementOp::Binary(op), [a, b].into_iter().collect());
        let number = |int| match int {
            Int::Const(value) => Op::Const(Element::int(DType::I64, value)),
            Int::Param { index, .. } => Op::Param(index),
        };
        let mut sum = None;
        for term in terms {
            let term = match term {
                (None, offset) => push(number(offset)),
                (Some(axis), Int::Const(1)) => push(Op::Position(axis)),
                (Some(axis), factor) => {
                    let (position, factor) = (push(Op::Position(axis)), push(number(factor)));
                    push(apply(Binary::Mul, position, factor))
                }
            };
            sum = Some(sum.map_or(term, |sum| push(apply(Binary::Add, sum, term))));
        }
        sum.unwrap_or_else(|| push(number(Int::Const(0))))
    }
}
