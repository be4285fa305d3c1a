//! Decides which instructions each pass runs, and which slot of scratch memory holds each result.

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::kernel::{Analysis, Kernel, Op, Pass, Reg};

use super::arithmetic::{BlockFn, block_fn};
use super::expand::Expanded;

/// How often a value changes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Level {
    /// A constant or a parameter. Its slot is filled once, and serves every block.
    #[default]
    Task,
    /// It has a slot with a lane for each row of the group. A pass that needs it spreads it into another.
    Row,
    Point,
}

pub(super) struct Plan {
    pub kernel: Kernel,
    pub needed_where: SecondaryMap<Reg, Option<Reg>>,
    pub levels: SecondaryMap<Reg, Level>,
    pub block_fns: SecondaryMap<Reg, Option<BlockFn>>,
    /// The slots of the values above [`Level::Point`].
    pub row_slots: SecondaryMap<Reg, usize>,
    pub walks: Vec<Walk>,
    pub slot_count: usize,
}

pub(super) struct Walk {
    pub pass: Pass,
    /// The values at [`Level::Row`] that it needs, in order, other than reductions.
    pub row_insts: Vec<Reg>,
    /// What each block computes or spreads, in order.
    pub insts: Vec<Reg>,
    pub slots: SecondaryMap<Reg, usize>,
}

impl Plan {
    pub fn new(source: &Kernel) -> Self {
        let Expanded { kernel, needed_where, .. } = Expanded::new(source);
        let analysis = Analysis::of(&kernel);
        let (mut levels, mut row_slots) = (SecondaryMap::new(), SecondaryMap::new());
        let mut block_fns = SecondaryMap::new();
        let mut slot_count = 0;
        for (reg, inst) in &kernel.insts {
            levels[reg] = match inst.op {
                Op::Const(_) | Op::Param(_) => Level::Task,
                _ if analysis.variation[reg].space.is_none() => Level::Row,
                _ => Level::Point,
            };
            if levels[reg] != Level::Point {
                row_slots[reg] = slot_count;
                slot_count += 1;
            }
            if let Op::Apply(op, operands) = &inst.op {
                block_fns[reg] = block_fn(*op, kernel.dtype(operands[operands.len() - 1]));
            }
        }
        let mut plan = Self { kernel, needed_where, levels, block_fns, row_slots, walks: Vec::new(), slot_count };
        plan.walks = analysis.passes.into_iter().map(|pass| plan.walk(pass, slot_count)).collect();
        plan
    }

    /// `roots` and the values behind them, in order. It goes on through an instruction if `through` says so.
    fn cone(&self, mut roots: Vec<Reg>, through: impl Fn(Reg) -> bool) -> Vec<Reg> {
        let mut cone = EntitySet::new();
        while let Some(reg) = roots.pop() {
            if self.levels[reg] != Level::Task && cone.insert(reg) && through(reg) {
                roots.extend(self.kernel.insts[reg].op.operands());
            }
        }
        cone.iter().collect()
    }

    fn walk(&mut self, pass: Pass, first_free: usize) -> Walk {
        let folded = pass.reductions.iter().flat_map(|&reg| self.kernel.insts[reg].op.operands());
        let acted_on = pass.effects.iter().flat_map(|&effect| self.kernel.effects[effect].action.operands());
        let roots: Vec<_> = folded.chain(acted_on).collect();
        let computed = |reg: Reg| !matches!(self.kernel.insts[reg].op, Op::Reduce { .. });
        let mut row_insts = self.cone(roots.clone(), computed);
        row_insts.retain(|&reg| self.levels[reg] == Level::Row && computed(reg));

        let at_point = |reg: Reg| self.levels[reg] == Level::Point;
        let insts = if pass.space.is_some() { self.cone(roots.clone(), at_point) } else { Vec::new() };
        let operands = |reg: Reg| self.kernel.insts[reg].op.operands().into_iter().filter(move |_| at_point(reg));
        let mut uses = SecondaryMap::<Reg, usize>::new();
        for reg in insts.iter().flat_map(|&reg| operands(reg)).chain(roots) {
            uses[reg] += 1;
        }
        let (mut slots, mut free, mut next) = (self.row_slots.clone(), Vec::new(), first_free);
        for &reg in &insts {
            slots[reg] = free.pop().unwrap_or_else(|| {
                next += 1;
                next - 1
            });
            for operand in operands(reg).filter(|&operand| self.levels[operand] != Level::Task) {
                uses[operand] -= 1;
                if uses[operand] == 0 {
                    free.push(slots[operand]);
                }
            }
        }
        self.slot_count = self.slot_count.max(next);
        Walk { pass, row_insts, insts, slots }
    }
}
