//! Chooses the axis that vectors run along.

use firesteel_ir::kernel::{Action, Address, Analysis, Axis, Int, Kernel, Op, Variation, Write};

/// The most vectors that a loop handles in one round.
pub(crate) const MAX_UNROLL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// The last axis of each space. A value of the row is the same in all lanes.
    Inner,
    /// The last row axis, so each lane is a row of its own.
    Rows,
    /// None: one point at a time, for scatters whose neighbouring points may collide.
    Scalar,
}

impl Direction {
    pub fn choose(kernel: &Kernel, analysis: &Analysis, lanes: usize) -> Self {
        let costed = |direction: Self| (direction, Estimate { kernel, analysis, lanes, direction }.cycles());
        let candidates = [Self::Inner, Self::Rows].into_iter().filter(|d| d.keeps_scatters_in_order(kernel, analysis));
        candidates.map(costed).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Self::Scalar, |(direction, _)| direction)
    }

    /// The axis of the vectors in a walk over `space`, or at the level of the row.
    pub fn axis(self, kernel: &Kernel, space: Option<usize>) -> Option<Axis> {
        match self {
            Self::Inner => {
                space.and_then(|space| Some(Axis::Inner { space, axis: kernel.spaces[space].len().checked_sub(1)? }))
            }
            Self::Rows => kernel.rows.len().checked_sub(1).map(Axis::Row),
            Self::Scalar => None,
        }
    }

    fn keeps_scatters_in_order(self, kernel: &Kernel, analysis: &Analysis) -> bool {
        kernel.effects.iter().all(|effect| {
            let Action::Store { address, write: Write::Scatter { .. }, .. } = &effect.action else { return true };
            let Some(axis) = self.axis(kernel, effect.space) else { return true };
            let is_innermost = self == Self::Inner || effect.space.is_none_or(|space| kernel.spaces[space].is_empty());
            let is_alone = kernel.stores().filter(|(other, _)| other.buffer == address.buffer).count() == 1;
            let is_affine = address.indirect.is_none_or(|reg| !analysis.variation[reg].includes(axis));
            is_innermost && is_alone && is_affine && matches!(address.stride(axis), Int::Const(stride) if stride != 0)
        })
    }
}

/// A rough count of the cycles that a kernel takes at its hinted sizes.
struct Estimate<'a> {
    kernel: &'a Kernel,
    analysis: &'a Analysis,
    lanes: usize,
    direction: Direction,
}

impl Estimate<'_> {
    const INSTRUCTION: f64 = 0.4;
    const FOLDING_LANES: f64 = 8.0;
    const ENTERING_LOOP: f64 = 3.0;
    /// A store under a mask is this slow on AMD's AVX2.
    const PARTIAL_STORE: f64 = 8.0;

    fn cycles(&self) -> f64 {
        let insts = self.kernel.insts.iter().map(|(reg, inst)| {
            let variation = self.analysis.variation[reg];
            match &inst.op {
                Op::Apply(op, _) => self.rounds(variation) * Self::INSTRUCTION * f64::from(op.cost()),
                Op::Load { address, .. } => self.rounds(variation) * self.access(address, variation.space, 0.7),
                Op::Reduce { space, .. } => {
                    let folding = if self.direction == Direction::Inner { Self::FOLDING_LANES } else { 0.0 };
                    self.rounds(self.everywhere(Some(*space)))
                        + self.rounds(variation) * (folding + Self::ENTERING_LOOP)
                }
                Op::Const(_) | Op::Param(_) | Op::Position(_) => 0.0,
            }
        });
        let effects = self.kernel.effects.iter().map(|effect| {
            let rounds = self.rounds(self.everywhere(effect.space));
            match &effect.action {
                Action::Store { write: Write::Columns(_), .. } if self.direction == Direction::Rows => {
                    rounds * Self::FOLDING_LANES
                }
                Action::Store { write: Write::Columns(_), .. } if narrow_columns(self.kernel, self.lanes).is_some() => {
                    rounds
                }
                Action::Store { write: Write::Total(_), .. } | Action::Check { .. } => rounds,
                Action::Store { address, .. } => {
                    let extent = self.direction.axis(self.kernel, effect.space).map_or(0, |axis| self.extent(axis));
                    let tails = if extent.is_multiple_of(self.lanes) {
                        0.0
                    } else {
                        rounds / extent.div_ceil(self.lanes) as f64
                    };
                    rounds * self.access(address, effect.space, 1.5) + tails * Self::PARTIAL_STORE
                }
            }
        });
        insts.chain(effects).sum()
    }

    fn extent(&self, axis: Axis) -> usize {
        self.kernel.extent(axis).hint().max(1) as usize
    }

    fn everywhere(&self, space: Option<usize>) -> Variation {
        Variation { rows: u64::MAX, space, inner: u64::MAX }
    }

    /// How often a value is computed: in every round of the innermost loop that it varies with.
    fn rounds(&self, variation: Variation) -> f64 {
        let inner = variation
            .space
            .into_iter()
            .flat_map(|space| (0..self.kernel.spaces[space].len()).map(move |axis| Axis::Inner { space, axis }));
        let vectors = self.direction.axis(self.kernel, variation.space);
        let (mut rounds, mut needed) = (1.0, 1.0);
        for axis in (0..self.kernel.rows.len()).map(Axis::Row).chain(inner) {
            rounds *= self.extent(axis).div_ceil(if Some(axis) == vectors { self.lanes } else { 1 }) as f64;
            needed = if variation.includes(axis) { rounds } else { needed };
        }
        needed
    }

    fn access(&self, address: &Address, space: Option<usize>, per_lane: f64) -> f64 {
        let Some(axis) = self.direction.axis(self.kernel, space) else { return 1.0 };
        let is_affine = address.indirect.is_none_or(|reg| !self.analysis.variation[reg].includes(axis));
        match address.stride(axis) {
            Int::Const(-1..=1) if is_affine => 1.0,
            Int::Const(2) if is_affine => 2.0,
            _ => per_lane * self.lanes as f64,
        }
    }
}

/// The number of columns, if the kernel folds some and they are few enough for one round of vectors.
pub(super) fn narrow_columns(kernel: &Kernel, lanes: usize) -> Option<usize> {
    let folds = !kernel.reduces_rows() && kernel.stores().any(|(_, write)| matches!(write, Write::Columns(_)));
    let &[Int::Const(columns @ 1..)] = &kernel.spaces.first().filter(|_| folds)?[..] else { return None };
    Some(columns as usize).filter(|&columns| columns <= MAX_UNROLL * lanes)
}
