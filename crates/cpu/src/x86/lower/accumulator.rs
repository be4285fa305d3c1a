//! Reductions in registers.
//!
//! A float sum adds a few rounds into a running part, and then carries that into its whole with Kahan's
//! compensation. The error is thus that of a short sum, however many elements there are.

use firesteel_ir::{Binary, Compare, DType, Reduction};
use smallvec::SmallVec;

use super::{Lowering, Wide};
use crate::x86::lir::V;
use crate::x86::select::Lanes;

/// As many as the lowest level of eager's cascade adds.
const ROUNDS_PER_CARRY: usize = 16;

pub(super) struct Accumulator {
    /// The caller's number for it.
    pub owner: usize,
    pub op: Reduction,
    dtype: DType,
    /// Whether all lanes of all vectors go into one result. Otherwise each lane has its own.
    folds_lanes: bool,
    /// How many vectors it is fed at a time, unless as many as there are where it starts.
    pub vectors: Option<usize>,
    /// Variables: one if it folds lanes, or else one for each vector.
    parts: SmallVec<[Lanes; 4]>,
    /// Like `parts`, if it carries.
    wholes: SmallVec<[Lanes; 4]>,
}

impl Accumulator {
    pub fn new(owner: usize, op: Reduction, dtype: DType, folds_lanes: bool) -> Self {
        Self { owner, op, dtype, folds_lanes, vectors: None, parts: SmallVec::new(), wholes: SmallVec::new() }
    }
}

/// Accumulators that are fed in the same loop.
pub(super) struct Accumulators {
    pub members: Vec<Accumulator>,
    /// The rounds left until they carry.
    countdown: Option<V>,
}

impl Lowering<'_> {
    /// `rounds` is how often they will be fed, if that is known.
    pub(super) fn start(&mut self, mut members: Vec<Accumulator>, rounds: Option<usize>) -> Accumulators {
        for member in &mut members {
            let identity = self.s.constant(member.op.identity(member.dtype));
            let carries =
                member.op == Reduction::Sum && member.dtype.is_float() && rounds.is_none_or(|n| n > ROUNDS_PER_CARRY);
            for _ in 0..member.vectors.unwrap_or(self.count()) {
                member.parts.push(self.variable(identity));
                member.wholes.extend(carries.then(|| self.variable(identity)));
            }
        }
        let period = self.s.b.word(ROUNDS_PER_CARRY as i64);
        let countdown = members.iter().any(|member| !member.wholes.is_empty()).then(|| self.s.b.variable(period));
        Accumulators { members, countdown }
    }

    fn variable(&mut self, initial: Lanes) -> Lanes {
        let low = self.s.b.variable(initial.parts[0]);
        Lanes::two(initial.dtype, [low, if initial.is_wide() { self.s.b.variable(initial.parts[1]) } else { low }])
    }

    fn assign(&mut self, variable: Lanes, value: Lanes) {
        (0..=usize::from(variable.is_wide())).for_each(|part| self.s.b.assign(variable.parts[part], value.parts[part]));
    }

    /// Combines the vectors of the round lane by lane, leaving out what is past the end.
    pub(super) fn fold_vectors(&mut self, op: Reduction, value: Wide) -> Lanes {
        let identity = self.s.constant(op.identity(self.lanes(value, 0).dtype));
        let mut terms: SmallVec<[Lanes; 4]> = (0..self.count()).map(|vector| self.lanes(value, vector)).collect();
        let last = terms.len() - 1;
        terms[last] = self.tail(last).map_or(terms[last], |tail| self.s.select(tail, terms[last], identity));
        while terms.len() > 1 {
            let (a, b) = (terms.remove(0), terms.remove(0));
            terms.push(self.s.binary(op.combiner(), a, b));
        }
        terms[0]
    }

    pub(super) fn feed(&mut self, accumulator: &Accumulator, value: Wide) {
        for (vector, &part) in accumulator.parts.iter().enumerate() {
            let term = if accumulator.folds_lanes {
                self.fold_vectors(accumulator.op, value)
            } else {
                self.lanes(value, vector)
            };
            // With the accumulator second, a minimum's test for NaN stays out of the loop's critical path.
            let combined = self.s.binary(accumulator.op.combiner(), term, part);
            self.assign(part, combined);
        }
    }

    pub(super) fn end_round(&mut self, accumulators: &Accumulators) {
        let Some(countdown) = accumulators.countdown else { return };
        let (one, period) = (self.s.b.word(1), self.s.b.word(ROUNDS_PER_CARRY as i64));
        self.s.b.advance(countdown, -1);
        self.s.b.open();
        let skip = self.s.b.skip_unless_less(countdown, one);
        self.s.b.assign(countdown, period);
        for member in &accumulators.members {
            member.parts.iter().zip(&member.wholes).for_each(|(&part, &whole)| self.carry(part, whole));
        }
        self.s.b.land(skip);
        self.s.b.close();
    }

    fn carry(&mut self, part: Lanes, whole: Lanes) {
        let s = &mut self.s;
        let sum = s.binary(Binary::Add, whole, part);
        let absorbed = s.binary(Binary::Sub, sum, whole);
        let error = s.binary(Binary::Sub, part, absorbed);
        // An infinite sum has no error to speak of, and must not become NaN.
        let (size, infinity, zero) = (s.abs(error), s.float(part.dtype, f64::INFINITY), s.float(part.dtype, 0.0));
        let is_finite = s.compare(Compare::Lt, size, infinity);
        let error = s.select(is_finite, error, zero);
        self.assign(part, error);
        self.assign(whole, sum);
    }

    pub(super) fn finish(&mut self, accumulator: &Accumulator) -> Wide {
        self.each_vector(self.vectors.is_none(), |this, vector| {
            let part = accumulator.parts[vector];
            let value = match accumulator.wholes.get(vector) {
                Some(&whole) => this.s.binary(Binary::Add, whole, part),
                None => this.s.snapshot(part),
            };
            if accumulator.folds_lanes { this.s.fold_lanes(accumulator.op, value) } else { value }
        })
    }
}
