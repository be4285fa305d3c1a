//! The decisions made before any code: the direction of vectors, and each pass's steps and unrolling.

mod direction;
mod pairs;
mod prefetch;
mod ranges;
mod streaming;

use cranelift_entity::SecondaryMap;
use direction::narrow_columns;
pub(crate) use direction::{Direction, MAX_UNROLL};
use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Analysis, Axis, Kernel, Op, Pass, Reg, Write};

pub(crate) use pairs::StorePair;
pub(crate) use prefetch::{Ahead, Prefetch};

pub(crate) use streaming::Thresholds;

/// The bytes in a cache line.
pub(crate) const LINE: usize = 64;

/// A value that costs this much to compute again is kept for later passes instead.
const WORTH_KEEPING: u32 = 10;
/// Scratch memory beyond this would not stay in any cache.
const MAX_KEPT_BYTES: i64 = 4 << 20;
/// A longer loop body gains little from unrolling, and overflows the processor's cache of decoded instructions.
const MAX_UNROLLED_COST: usize = 1600;

/// All that a plan depends on of an instruction set.
#[derive(Clone, Copy)]
pub(crate) struct VectorUnit {
    /// A register has this many lanes of 32 bits. A type of 64 bits takes two registers.
    pub lanes: usize,
    pub registers: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Compute(Reg),
    /// Reads a value that an earlier pass kept.
    Recall(Reg),
    /// Feeds one of the pass's reductions, by index.
    Reduce(usize),
    Effect(usize),
}

pub(crate) struct Walk {
    pub space: Option<usize>,
    pub reductions: Vec<Reg>,
    pub steps: Vec<Step>,
    pub unroll: usize,
    /// Roughly, the instructions for one vector.
    cost: usize,
    pub uses_scratch: bool,
    pub prefetches: Vec<Prefetch>,
    /// The effects whose stores bypass the caches.
    pub streams: Vec<usize>,
    /// A streaming store whose alignment is known only at run time. The unrolled loop starts where it is aligned.
    pub aligns_to: Option<Address>,
    pairs: Vec<StorePair>,
}

impl Walk {
    pub fn pair_of(&self, effect: usize) -> Option<&StorePair> {
        self.pairs.iter().find(|pair| effect == pair.earlier || effect == pair.later)
    }
}

/// Scratch memory is a record for each vector of one space, in the order of the walk.
#[derive(Default)]
pub(crate) struct Kept {
    pub space: Option<usize>,
    /// The walk that keeps a value, and its offset in the record.
    pub places: SecondaryMap<Reg, Option<(usize, usize)>>,
    pub record_bytes: usize,
}

pub(crate) struct Plan {
    pub direction: Direction,
    pub walks: Vec<Walk>,
    pub kept: Kept,
    /// The `I64` values that fit in 32 bits.
    pub small: SecondaryMap<Reg, bool>,
    /// For a load whose neighbour in memory is loaded too, whether it is the second of the two.
    pub pairs: SecondaryMap<Reg, Option<bool>>,
    /// The buffers that must start on a cache line.
    pub aligned: Vec<usize>,
    /// How many columns there are, if their folds stay in registers. Then one round covers a row.
    pub held_columns: Option<usize>,
}

impl Plan {
    pub fn of(kernel: &Kernel, unit: VectorUnit, streaming: Option<Thresholds>) -> Self {
        let analysis = Analysis::of(kernel);
        let direction = Direction::choose(kernel, &analysis, unit.lanes);
        let mut planner = Planner {
            kernel,
            analysis: &analysis,
            unit,
            direction,
            kept: Kept::default(),
            computed_in: SecondaryMap::new(),
        };
        let mut walks: Vec<_> =
            analysis.passes.iter().enumerate().map(|(index, pass)| planner.walk(index, pass)).collect();
        if direction == Direction::Rows {
            // One loop holds all the walks.
            let unroll = walks.iter().map(|walk| walk.unroll).min().unwrap_or(1);
            walks.iter_mut().for_each(|walk| walk.unroll = unroll);
        }
        let held_columns = narrow_columns(kernel, unit.lanes).filter(|_| direction == Direction::Inner);
        if held_columns.is_some() {
            walks.iter_mut().for_each(|walk| walk.unroll = MAX_UNROLL);
        }
        let streaming = streaming.filter(|_| held_columns.is_none());
        let keeps =
            |step: &Step| matches!(*step, Step::Compute(reg) | Step::Recall(reg) if planner.kept.places[reg].is_some());
        walks.iter_mut().for_each(|walk| walk.uses_scratch = walk.steps.iter().any(keeps));
        let aligned =
            streaming.map(|least| streaming::add_streams(kernel, direction, &mut walks, least)).unwrap_or_default();
        prefetch::add_prefetches(kernel, direction, &mut walks);
        let (small, pairs) = (ranges::small_values(kernel), crate::neighbours::paired_loads(kernel));
        Self { direction, walks, kept: planner.kept, small, pairs, aligned, held_columns }
    }
}

struct Planner<'a> {
    kernel: &'a Kernel,
    analysis: &'a Analysis,
    unit: VectorUnit,
    direction: Direction,
    kept: Kept,
    /// The first walk that computes each value.
    computed_in: SecondaryMap<Reg, Option<usize>>,
}

impl Planner<'_> {
    fn walk(&mut self, index: usize, pass: &Pass) -> Walk {
        let kernel = self.kernel;
        let reductions =
            pass.reductions.iter().enumerate().map(|(at, &reg)| (Step::Reduce(at), kernel.insts[reg].op.operands()));
        let effects = pass.effects.iter().map(|&at| (Step::Effect(at), kernel.effects[at].action.operands()));
        let mut roots: Vec<(Step, Vec<Reg>)> =
            reductions.chain(effects).map(|(step, regs)| (step, regs.into_vec())).collect();
        let mut needs = self.needs(index, pass.space, roots.iter().flat_map(|(_, regs)| regs));

        // A store waits for the loads of its buffer.
        let mut loads = vec![Vec::new(); kernel.buffers.len()];
        for (reg, inst) in &kernel.insts {
            if let (Op::Load { address, .. }, Some(Step::Compute(_))) = (&inst.op, needs[reg]) {
                loads[address.buffer].push(reg);
            }
        }
        for (step, regs) in &mut roots {
            if let Step::Effect(at) = *step
                && let Action::Store { address, .. } = &kernel.effects[at].action
            {
                regs.extend(&loads[address.buffer]);
            }
        }
        if kernel.stores().all(|(_, write)| !matches!(write, Write::Scatter { .. })) {
            roots.sort_by_key(|(_, regs)| regs.iter().max().copied());
        }

        // Each value is made just before its first use, which keeps few alive at once.
        let mut steps = Vec::new();
        for (root, regs) in roots {
            let mut pending: Vec<_> = regs.into_iter().rev().map(|reg| (reg, false)).collect();
            while let Some((reg, is_ready)) = pending.pop() {
                match needs[reg] {
                    Some(Step::Compute(_)) if !is_ready => {
                        let mut operands = kernel.insts[reg].op.operands();
                        operands.sort_by_key(|&operand| {
                            (!kernel.insts[operand].op.operands().is_empty(), std::cmp::Reverse(operand))
                        });
                        pending.push((reg, true));
                        pending.extend(operands.into_iter().map(|operand| (operand, false)));
                    }
                    _ => steps.extend(needs[reg].take()),
                }
            }
            steps.push(root);
        }
        let (unroll, cost) =
            self.direction.axis(kernel, pass.space).map_or((1, 0), |axis| self.unroll_and_cost(&steps, pass, axis));
        Walk {
            pairs: self.direction.axis(kernel, pass.space).map_or(Vec::new(), |axis| pairs::find(kernel, &steps, axis)),
            space: pass.space,
            reductions: pass.reductions.clone(),
            steps,
            unroll,
            cost,
            uses_scratch: false,
            prefetches: Vec::new(),
            streams: Vec::new(),
            aligns_to: None,
        }
    }

    /// How the walk gets each value that `roots` need. A finished reduction is simply there.
    fn needs<'r>(
        &mut self,
        walk: usize,
        space: Option<usize>,
        roots: impl Iterator<Item = &'r Reg>,
    ) -> SecondaryMap<Reg, Option<Step>> {
        let costs = self.costs_of_repeating(space);
        let mut needs = SecondaryMap::with_capacity(self.kernel.insts.len());
        roots.for_each(|&reg| needs[reg] = Some(Step::Compute(reg)));
        for (reg, inst) in self.kernel.insts.iter().rev() {
            if needs[reg].is_none() || matches!(inst.op, Op::Reduce { .. }) {
                needs[reg] = None;
            } else if self.kept.places[reg].is_some() || costs[reg] >= WORTH_KEEPING && self.keep(reg, space) {
                needs[reg] = Some(Step::Recall(reg));
            } else {
                self.computed_in[reg].get_or_insert(walk);
                inst.op.operands().into_iter().for_each(|operand| needs[operand] = Some(Step::Compute(operand)));
            }
        }
        needs
    }

    /// What it takes to compute again each value that an earlier walk had in its innermost loop.
    fn costs_of_repeating(&self, space: Option<usize>) -> SecondaryMap<Reg, u32> {
        let mut costs = SecondaryMap::<Reg, u32>::new();
        let Some((innermost, vectors)) =
            Direction::Inner.axis(self.kernel, space).zip(self.direction.axis(self.kernel, space))
        else {
            return costs;
        };
        for (reg, inst) in self.kernel.insts.iter().filter(|&(reg, _)| self.computed_in[reg].is_some()) {
            let variation = self.analysis.variation[reg];
            if self.kept.places[reg].is_none() && variation.includes(innermost) && variation.includes(vectors) {
                costs[reg] =
                    inst.op.operands().iter().fold(self.cost(reg, vectors), |sum, &r| sum.saturating_add(costs[r]));
            }
        }
        costs
    }

    fn cost(&self, reg: Reg, vectors: Axis) -> u32 {
        match &self.kernel.insts[reg].op {
            Op::Apply(op, _) => op.cost(),
            Op::Load { address, .. } => {
                let is_indirect = address.indirect.is_some_and(|reg| self.analysis.variation[reg].includes(vectors));
                if is_indirect || address.stride(vectors).hint().unsigned_abs() > 2 { WORTH_KEEPING } else { 1 }
            }
            _ => 1,
        }
    }

    fn keep(&mut self, reg: Reg, space: Option<usize>) -> bool {
        let (Some(walk), Some(axes)) = (self.computed_in[reg], space.map(|space| &self.kernel.spaces[space])) else {
            return false;
        };
        let record = self.kept.record_bytes + registers(self.kernel.dtype(reg)) * 4 * self.unit.lanes;
        let points = axes.iter().fold(1i64, |points, extent| points.saturating_mul(extent.hint()));
        let per_point = if self.direction == Direction::Rows { record * MAX_UNROLL } else { record / self.unit.lanes };
        let fits = points.saturating_mul(per_point as i64) <= MAX_KEPT_BYTES;
        if !fits || self.kernel.dtype(reg) == DType::Bool || self.kept.space.is_some_and(|kept| Some(kept) != space) {
            return false;
        }
        self.kept.places[reg] = Some((walk, self.kept.record_bytes));
        (self.kept.space, self.kept.record_bytes) = (space, record);
        true
    }

    /// Independent vectors hide each other's latency, for as long as their values mostly fit in registers.
    fn unroll_and_cost(&self, steps: &[Step], pass: &Pass, vectors: Axis) -> (usize, usize) {
        /// What a math function holds besides its operand.
        const TEMPORARIES: usize = 2;
        let width =
            |reg: Reg| registers(self.kernel.dtype(reg)) * usize::from(self.analysis.variation[reg].includes(vectors));
        let mut is_live = SecondaryMap::<Reg, bool>::new();
        let (mut live, mut most, mut cost) = (0, 1, 1);
        for &step in steps.iter().rev() {
            let (made, operands) = match step {
                Step::Compute(reg) => (Some(reg), self.kernel.insts[reg].op.operands()),
                Step::Recall(reg) => (Some(reg), Default::default()),
                Step::Reduce(at) => (None, self.kernel.insts[pass.reductions[at]].op.operands()),
                Step::Effect(at) => (None, self.kernel.effects[at].action.operands()),
            };
            let step_cost = made.map_or(1, |reg| self.cost(reg, vectors) as usize * width(reg));
            cost += step_cost;
            most = most.max(
                live + made.filter(|_| step_cost > WORTH_KEEPING as usize).map_or(0, |reg| TEMPORARIES * width(reg)),
            );
            live -= made.filter(|&reg| is_live[reg]).map_or(0, width);
            live += operands
                .into_iter()
                .filter(|&reg| !std::mem::replace(&mut is_live[reg], true))
                .map(width)
                .sum::<usize>();
        }
        let vectors = self.kernel.extent(vectors).hint().max(0) as usize / self.unit.lanes;
        let limit = (self.unit.registers * 2 / most).max(2).min(MAX_UNROLLED_COST / cost).min(vectors);
        (1 << limit.clamp(1, MAX_UNROLL).ilog2(), cost)
    }
}

fn registers(dtype: DType) -> usize {
    dtype.bytes().div_ceil(4)
}
