//! What a pass needs to move a kernel onto other axes or other buffers.

use cranelift_entity::PrimaryMap;

use super::{Action, Address, Axis, Inst, Int, Kernel, Op, Reg};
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
        let mut renamed: PrimaryMap<Reg, Reg> = PrimaryMap::new();
        for (_, mut inst) in std::mem::take(&mut self.insts) {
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
        for effect in &mut self.effects {
            let used: Vec<&mut Reg> = match &mut effect.action {
                Action::Store { address, value, .. } => address.indirect.iter_mut().chain([value]).collect(),
                Action::Check { holds, witness, .. } => vec![holds, witness],
            };
            used.into_iter().for_each(|reg| *reg = renamed[*reg]);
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
