//! Rewrites a kernel with its transcendentals spelled out, by the same formulas that generated code uses.

use std::collections::HashMap;

use cranelift_entity::SecondaryMap;
use firesteel_ir::kernel::{Action, Inst, Kernel, Op, Reg};
use firesteel_ir::{DType, Element, ElementOp};

use crate::math::{Emit, expand};

#[derive(Default)]
pub(super) struct Expanded {
    pub kernel: Kernel,
    /// Instructions whose result matters only in the lanes where another holds.
    pub needed_where: SecondaryMap<Reg, Option<Reg>>,
    constants: HashMap<Element, Reg>,
}

impl Expanded {
    pub fn new(source: &Kernel) -> Self {
        let mut expanded = Self { kernel: source.clone(), ..Self::default() };
        expanded.kernel.insts.clear();
        let mut renamed = Vec::<Reg>::new();
        let rename = |renamed: &[Reg], reg: &mut Reg| *reg = renamed[reg.as_u32() as usize];
        for mut inst in source.insts.values().cloned() {
            match &mut inst.op {
                Op::Const(_) | Op::Param(_) | Op::Position(_) => {}
                Op::Apply(_, operands) => operands.iter_mut().for_each(|reg| rename(&renamed, reg)),
                Op::Load { address, mask } => address.indirect.iter_mut().chain(mask).for_each(|r| rename(&renamed, r)),
                Op::Reduce { value, .. } => rename(&renamed, value),
            }
            let replacement = match &inst.op {
                Op::Const(value) => Some(expanded.constant(*value)),
                Op::Apply(op, operands) => expand(&mut expanded, *op, operands),
                _ => None,
            };
            renamed.push(replacement.unwrap_or_else(|| expanded.kernel.insts.push(inst)));
        }
        for effect in &mut expanded.kernel.effects {
            match &mut effect.action {
                Action::Store { address, value, .. } => {
                    address.indirect.iter_mut().chain([value]).for_each(|reg| rename(&renamed, reg));
                }
                Action::Check { holds, witness, .. } => [holds, witness].into_iter().for_each(|r| rename(&renamed, r)),
            }
        }
        expanded
    }
}

impl Emit for Expanded {
    type V = Reg;

    fn constant(&mut self, value: Element) -> Reg {
        let inst = Inst { dtype: value.dtype, op: Op::Const(value) };
        *self.constants.entry(value).or_insert_with(|| self.kernel.insts.push(inst))
    }

    fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        let dtypes: Vec<_> = operands.iter().map(|&reg| self.dtype(reg)).collect();
        let dtype = op.result_type(&dtypes).expect("expansions are well typed");
        self.kernel.insts.push(Inst { dtype, op: Op::Apply(op, operands.into()) })
    }

    fn dtype(&self, value: Reg) -> DType {
        self.kernel.dtype(value)
    }

    fn patch(&mut self, fast: Reg, needs_exact: Reg, op: ElementOp, operands: &[Reg]) -> Reg {
        let exact = self.apply(op, operands);
        self.needed_where[exact] = Some(needs_exact);
        self.apply(ElementOp::Select, &[needs_exact, exact, fast])
    }
}
