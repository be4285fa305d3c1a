//! Builds the loops of a kernel, by its [`Plan`], in the low-level IR.
//!
//! The function runs one [`crate::task::Task`] in which no span is empty. Each walk states every value that it
//! needs; the builder moves those that change less often out of the loops.

mod access;
mod accumulator;
mod values;

use accumulator::{Accumulator, Accumulators};
use cranelift_entity::SecondaryMap;
use firesteel_ir::kernel::{Action, Axis, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Combine, DType, Reduction};

use super::lir::{Function, Mem, V};
use super::select::{Lanes, Selector};
use super::target::Target;
use crate::jit::plan::{Direction, Plan, Step, Walk};
use crate::task::{folds, slot};

/// The function's arguments, in the order of the JIT's `Entry`.
struct Arguments {
    buffers: V,
    params: V,
    spans: V,
    partials: V,
    scratch: V,
    failure: V,
}

/// The vectors that the code at hand works on, which lie end to end along an axis.
#[derive(Clone, Copy)]
struct Vectors {
    axis: Axis,
    count: usize,
    /// The lanes of the last vector that are within the axis, unless all are.
    tail: Option<Lanes>,
    /// Whether this is the unrolled loop, and not what comes before or after it.
    is_main: bool,
}

/// A value in each vector of the round.
#[derive(Clone, Copy)]
struct Wide {
    first: usize,
    /// It is the same in all lanes of all vectors, and so is held once.
    is_uniform: bool,
}

struct Lowering<'a> {
    kernel: &'a Kernel,
    plan: &'a Plan,
    target: Target,
    s: Selector,
    arguments: Arguments,
    /// The counter of each open loop, by slot.
    positions: Vec<Option<V>>,
    vectors: Option<Vectors>,
    values: SecondaryMap<Reg, Option<Wide>>,
    /// What the [`Wide`] values point into.
    arena: Vec<Lanes>,
    /// For each effect that folds, its index in the task's partials.
    partial_of: Vec<usize>,
}

pub(super) fn lower(kernel: &Kernel, plan: &Plan, target: Target) -> Function {
    let mut s = Selector::new(target);
    let [buffers, params, spans, partials, scratch, failure] = std::array::from_fn(|index| s.b.argument(index as u8));
    let count_folds = |count: &mut usize, action| Some(std::mem::replace(count, *count + usize::from(folds(action))));
    let mut lowering = Lowering {
        kernel,
        plan,
        target,
        s,
        arguments: Arguments { buffers, params, spans, partials, scratch, failure },
        positions: vec![None; crate::task::extents(kernel).count()],
        vectors: None,
        values: SecondaryMap::new(),
        arena: Vec::new(),
        partial_of: kernel.effects.iter().map(|effect| &effect.action).scan(0, count_folds).collect(),
    };
    lowering.function();
    lowering.s.b.finish()
}

impl Lowering<'_> {
    fn function(&mut self) {
        let (kernel, plan) = (self.kernel, self.plan);
        let totals: Vec<_> = plan.walks.iter().map(|walk| self.start_totals(walk)).collect();
        let rows: Vec<_> = (0..kernel.rows.len()).map(Axis::Row).collect();
        let along = plan.direction.axis(kernel, None).zip(plan.walks.first());
        self.nest(&rows, along, &mut |this| {
            totals.iter().enumerate().for_each(|(index, totals)| this.walk(index, totals));
        });
        for total in totals.iter().flat_map(|totals| &totals.members) {
            let partial = self.s.b.load_word(self.arguments.partials, self.partial_of[total.owner]);
            if let Some(columns) = plan.held_columns.filter(|_| total.vectors.is_some()) {
                let axis = Axis::Inner { space: 0, axis: 0 };
                self.positions[slot(kernel, axis)] = Some(self.span(axis).0);
                self.vectors = Some(self.last_vectors(axis, columns));
                let value = self.finish(total);
                self.combine_into_columns(total.op, partial, 0, value);
                self.vectors = None;
            } else {
                let value = self.finish(total);
                self.combine_into_element(total.op, Mem::at(partial), self.lanes(value, 0));
            }
        }
        if plan.walks.iter().any(|walk| !walk.streams.is_empty()) {
            self.s.fence();
        }
    }

    /// The reduction of an effect that folds in registers: into one element, or into a few columns.
    fn total_of(&self, effect: usize) -> Option<(Reduction, Reg)> {
        let effect = &self.kernel.effects[effect];
        let has_columns = effect.space.is_some_and(|space| !self.kernel.spaces[space].is_empty());
        match effect.action {
            Action::Store { write: Write::Total(op), value, .. } => Some((op, value)),
            Action::Store { write: Write::Columns(op), value, .. }
                if !has_columns || self.plan.held_columns.is_some() =>
            {
                Some((op, value))
            }
            _ => None,
        }
    }

    fn start_totals(&mut self, walk: &Walk) -> Accumulators {
        let folds_lanes = self.plan.direction.axis(self.kernel, walk.space).is_some();
        let mut members = Vec::new();
        for &step in &walk.steps {
            if let Step::Effect(effect) = step
                && let Some((op, value)) = self.total_of(effect)
            {
                let is_total =
                    matches!(self.kernel.effects[effect].action, Action::Store { write: Write::Total(_), .. });
                let columns = self.plan.held_columns.filter(|_| !is_total);
                let mut member =
                    Accumulator::new(effect, op, self.kernel.dtype(value), folds_lanes && columns.is_none());
                member.vectors = columns.map(|columns| columns.div_ceil(self.target.lanes()));
                members.push(member);
            }
        }
        self.start(members, None)
    }

    fn walk(&mut self, index: usize, totals: &Accumulators) {
        let (kernel, plan) = (self.kernel, self.plan);
        let walk = &plan.walks[index];
        let axes: Vec<_> = walk
            .space
            .into_iter()
            .flat_map(|space| (0..kernel.spaces[space].len()).map(move |axis| Axis::Inner { space, axis }))
            .collect();
        let vectors = plan.direction.axis(kernel, walk.space).filter(|_| plan.direction == Direction::Inner);
        let accumulator = |(at, &reg): (usize, &Reg)| match kernel.insts[reg].op {
            Op::Reduce { op, .. } => Accumulator::new(at, op, kernel.dtype(reg), vectors.is_some()),
            _ => unreachable!("{reg} is no reduction"),
        };
        let rounds = axes.iter().try_fold(1usize, |rounds, &axis| {
            let Int::Const(extent) = kernel.extent(axis) else { return None };
            let step = if Some(axis) == vectors { walk.unroll * self.target.lanes() } else { 1 };
            rounds.checked_mul((extent as usize).div_ceil(step))
        });
        let reductions = self.start(walk.reductions.iter().enumerate().map(accumulator).collect(), rounds);
        let cursor = walk.uses_scratch.then(|| self.s.b.variable(self.arguments.scratch));

        self.nest(&axes, vectors.map(|axis| (axis, walk)), &mut |this| {
            walk.prefetches.iter().for_each(|prefetch| this.prefetch(prefetch));
            for &step in &walk.steps {
                this.step(step, index, cursor, &reductions, totals);
            }
            if let Some(cursor) = cursor {
                this.s.b.advance(cursor, (this.count() * plan.kept.record_bytes) as i32);
            }
            this.end_round(&reductions);
            this.end_round(totals);
        });
        for (&reg, accumulator) in walk.reductions.iter().zip(&reductions.members) {
            self.values[reg] = Some(self.finish(accumulator));
        }
    }

    fn step(&mut self, step: Step, walk: usize, cursor: Option<V>, reductions: &Accumulators, totals: &Accumulators) {
        let place = |reg: Reg| {
            self.plan.kept.places[reg].zip(cursor).map(|((by, at), cursor)| (by, Mem::at(cursor).plus(at as i32)))
        };
        match step {
            Step::Compute(reg) => {
                let place = place(reg).filter(|&(by, _)| by == walk);
                let value = self.compute(reg);
                self.values[reg] = Some(value);
                place.into_iter().for_each(|(_, at)| self.keep(at, value));
            }
            Step::Recall(reg) => {
                let (_, at) = place(reg).expect("a recalled value was kept");
                self.values[reg] = Some(self.recall(at, self.kernel.dtype(reg)));
            }
            Step::Reduce(at) => {
                let value = self.kernel.insts[self.plan.walks[walk].reductions[at]].op.operands()[0];
                self.feed(&reductions.members[at], self.value(value));
            }
            Step::Effect(effect) if let Some(pair) = self.plan.walks[walk].pair_of(effect) => {
                if effect == pair.later {
                    let values = pair.values.map(|value| self.value(value));
                    self.store_interleaved(&pair.address, values);
                }
            }
            Step::Effect(effect) => {
                match totals.members.iter().find(|total| total.owner == effect).zip(self.total_of(effect)) {
                    Some((total, (_, value))) => self.feed(total, self.value(value)),
                    None => self.effect(effect, self.plan.walks[walk].streams.contains(&effect)),
                }
            }
        }
    }

    fn effect(&mut self, index: usize, streams: bool) {
        let effect = &self.kernel.effects[index];
        match &effect.action {
            Action::Store { value, write: Write::Columns(op), .. } => {
                let partial = self.s.b.load_word(self.arguments.partials, self.partial_of[index]);
                self.combine_into_columns(
                    *op,
                    partial,
                    effect.space.expect("columns belong to a space"),
                    self.value(*value),
                );
            }
            Action::Store { address, value, write } => {
                let adds = matches!(write, Write::Scatter(Combine::Add | Combine::SegmentSum));
                self.store(address, self.value(*value), adds, streams)
            }
            &Action::Check { holds, witness, code } => {
                let (holds, witness) = (self.value(holds), self.value(witness));
                for vector in 0..self.count() {
                    let fails = self.s.not(self.lanes(holds, vector));
                    let fails = self.within(fails, vector);
                    self.s.check(fails, self.lanes(witness, vector), code, self.arguments.failure);
                }
            }
        }
    }

    /// Loops over `axes`. If `along` is present, its axis is the last of them, and goes in vectors as its walk says.
    fn nest(&mut self, axes: &[Axis], along: Option<(Axis, &Walk)>, body: &mut dyn FnMut(&mut Self)) {
        let Some((&axis, inner)) = axes.split_first() else { return body(self) };
        let (start, end) = self.span(axis);
        let position = self.s.b.counter(start);
        self.positions[slot(self.kernel, axis)] = Some(position);
        match along.filter(|_| inner.is_empty()) {
            Some((_, walk)) => self.vector_loops(axis, walk, body),
            None => self.repeat(position, end, 1, false, &mut |this| this.nest(inner, along, body)),
        }
    }

    /// A loop over several whole vectors at a time, and then what remains.
    fn vector_loops(&mut self, axis: Axis, walk: &Walk, body: &mut dyn FnMut(&mut Self)) {
        let (position, (start, end), is_cut) = (self.position(axis), self.span(axis), self.is_cut(axis));
        let (lanes, step) = (self.target.lanes(), walk.unroll * self.target.lanes());
        let main = Vectors { axis, count: walk.unroll, tail: None, is_main: true };
        // A task's span ends at a multiple of the step or at the extent, so a constant extent tells what remains.
        let mut extent = if let Int::Const(extent) = self.kernel.extent(axis) { Some(extent as usize) } else { None };
        if let Some(address) = &walk.aligns_to {
            self.vectors = Some(main);
            let aligned = self.first_aligned(address, start, end);
            self.masked_loop(axis, aligned, body);
            self.s.b.assign(position, aligned);
            extent = None;
        }
        if extent == Some(step) {
            // One round is never cut, and with no branch the loop outside keeps its registers.
            self.s.b.open();
            self.vectors = Some(main);
            body(self);
            self.s.b.close();
        } else if extent.is_none_or(|extent| extent >= step) {
            let limit = self.s.b.address(Mem::at(end).plus(1 - step as i32));
            self.vectors = Some(main);
            self.repeat(position, limit, step, extent.is_none_or(|extent| is_cut && extent % step != 0), body);
        }
        match extent.map(|extent| extent % step) {
            Some(0) => {}
            Some(rest) => {
                self.s.b.open();
                // An axis shorter than a step is never cut, and with no branch the loop outside keeps its registers.
                let skip = (is_cut && extent != Some(rest)).then(|| self.s.b.skip_unless_less(position, end));
                self.vectors = Some(self.last_vectors(axis, rest));
                body(self);
                skip.into_iter().for_each(|label| self.s.b.land(label));
                self.s.b.close();
            }
            None => {
                // Masks cost little on AVX-512, but AVX2 does better to keep them for the last vector.
                if walk.unroll > 1 && !self.target.is_512() {
                    let limit = self.s.b.address(Mem::at(end).plus(1 - lanes as i32));
                    self.vectors = Some(Vectors { count: 1, is_main: false, ..main });
                    self.repeat(position, limit, lanes, true, body);
                }
                self.masked_loop(axis, end, body);
            }
        }
        self.vectors = None;
    }

    /// One round over the last `points` of an axis.
    fn last_vectors(&mut self, axis: Axis, points: usize) -> Vectors {
        let lanes = self.target.lanes();
        let tail = (!points.is_multiple_of(lanes)).then(|| self.s.constant_mask(points % lanes));
        Vectors { axis, count: points.div_ceil(lanes), tail, is_main: false }
    }

    /// Goes up to `end`, which is near, one masked vector at a time.
    fn masked_loop(&mut self, axis: Axis, end: V, body: &mut dyn FnMut(&mut Self)) {
        let position = self.position(axis);
        self.repeat(position, end, self.target.lanes(), true, &mut |this| {
            let rest = this.s.b.sub(end, position);
            this.vectors = Some(Vectors { axis, count: 1, tail: Some(this.s.first_lanes(rest)), is_main: false });
            body(this);
        });
    }

    fn repeat(&mut self, position: V, limit: V, step: usize, may_skip: bool, body: &mut dyn FnMut(&mut Self)) {
        self.s.b.open();
        let skip = may_skip.then(|| self.s.b.skip_unless_less(position, limit));
        let top = self.s.b.start_loop();
        body(self);
        self.s.b.advance(position, step as i32);
        self.s.b.repeat_while_less(top, position, limit);
        skip.into_iter().for_each(|label| self.s.b.land(label));
        self.s.b.close();
    }

    /// Whether a task may cover only part of the axis.
    fn is_cut(&self, axis: Axis) -> bool {
        matches!(axis, Axis::Row(_)) || self.plan.walks.iter().all(|walk| walk.reductions.is_empty())
    }

    fn span(&mut self, axis: Axis) -> (V, V) {
        let first = 2 * slot(self.kernel, axis);
        (self.s.b.load_word(self.arguments.spans, first), self.s.b.load_word(self.arguments.spans, first + 1))
    }

    fn position(&self, axis: Axis) -> V {
        self.positions[slot(self.kernel, axis)].expect("a value is used only inside the loops that it varies with")
    }

    fn word(&mut self, int: Int) -> V {
        match int {
            Int::Const(value) => self.s.b.word(value),
            Int::Param { index, .. } => self.s.b.load_word(self.arguments.params, index),
        }
    }

    fn is_along(&self, axis: Axis) -> bool {
        self.vectors.is_some_and(|vectors| vectors.axis == axis)
    }

    fn count(&self) -> usize {
        self.vectors.map_or(1, |vectors| vectors.count)
    }

    fn tail(&self, vector: usize) -> Option<Lanes> {
        self.vectors.filter(|vectors| vector + 1 == vectors.count)?.tail
    }

    /// `mask`, without the lanes past the end of the axis.
    fn within(&mut self, mask: Lanes, vector: usize) -> Lanes {
        debug_assert_eq!(mask.dtype, DType::Bool);
        self.s.both(Some(mask), self.tail(vector)).unwrap_or(mask)
    }
}
