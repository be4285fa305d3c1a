//! Decides where a kernel's iteration space is cut, and for how many threads.

use std::ops::Range;

use firesteel_ir::kernel::{Address, Analysis, Axis, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Binary, ElementOp};

use super::fold::Fold;
use super::grid::{Grid, Spans};
use crate::ThreadPool;
use crate::task::{Granule, Span, extents, slot};

/// What a load or a store counts as, in the units of [`ElementOp::cost`].
const ACCESS_COST: usize = 3;
/// An address with this many terms is not looked into.
const MOST_TERMS: usize = 16;

/// The sizes that decide a cut.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    /// The least work, in cost times points, that repays waking a thread.
    pub work_per_task: usize,
    /// How many rows are added one after another into a float column.
    pub rows_per_carry: usize,
    /// This many columns' partial results stay in the first-level cache.
    pub columns_per_cell: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { work_per_task: 1 << 17, rows_per_carry: 32, columns_per_cell: 4096 }
    }
}

pub(super) struct Shape {
    extents: Vec<Int>,
    rows: usize,
    reduces_rows: bool,
    /// The slots of each space, and the cost of a point in it.
    spaces: Vec<(Range<usize>, usize)>,
    row_cost: usize,
    /// The slots that may be cut, each with its granule, in the order in which cells are numbered.
    cuttable: Vec<(usize, usize)>,
    is_serial: bool,
    pub has_columns: bool,
    rounds_columns: bool,
}

impl Shape {
    pub fn of(kernel: &Kernel, folds: &[Fold], granules: &[Granule]) -> Self {
        let (rows, reduces_rows) = (kernel.rows.len(), kernel.reduces_rows());
        let has_columns = folds.iter().any(Fold::has_columns);
        let inner = if reduces_rows { 0 } else { kernel.spaces[0].len() };
        let mut axes: Vec<_> =
            (0..rows).map(Axis::Row).chain((0..inner).map(|axis| Axis::Inner { space: 0, axis })).collect();
        if has_columns {
            // Cells with the same columns must be consecutive.
            axes.rotate_left(rows);
        }
        let scatters = || kernel.stores().filter(|(_, write)| matches!(write, Write::Scatter { .. }));
        let rounds_columns = folds.iter().any(|fold| fold.has_columns() && fold.rounds());
        // Such columns need their rows cut. Scatters stay in order if one thread takes whole rows in turn.
        let is_serial = rounds_columns && scatters().next().is_some();
        let is_safe = |axis| scatters().count() <= 1 && scatters().all(|(address, _)| separates(kernel, address, axis));
        let cuttable = axes
            .into_iter()
            .filter(|&axis| if is_serial { matches!(axis, Axis::Row(_)) } else { is_safe(axis) })
            .map(|axis| slot(kernel, axis))
            .map(|slot| {
                (slot, granules.iter().find(|granule| granule.slot == slot).map_or(1, |granule| granule.length))
            })
            .collect();
        let (row_cost, spaces) = costs(kernel);
        let extents = extents(kernel).collect();
        Self { extents, rows, reduces_rows, spaces, row_cost, cuttable, is_serial, has_columns, rounds_columns }
    }

    pub fn is_row(&self, slot: usize) -> bool {
        slot < self.rows
    }

    #[inline]
    pub fn whole(&self, params: &[u64], spans: &mut Spans) {
        for extent in &self.extents {
            spans.push(Span { start: 0, end: extent.value(params).max(0) });
        }
    }

    /// Cuts `grid`, and returns how many tasks should share its cells: none if there is nothing to run.
    #[inline]
    pub fn cut(&self, whole: &[Span], limits: &Limits, pool: &dyn ThreadPool, grid: &mut Grid) -> usize {
        let points = |spans: &[Span]| spans.iter().fold(1usize, |all, span| all.saturating_mul(span.len()));
        let rows = points(&whole[..self.rows]);
        if rows == 0 || (!self.reduces_rows && points(whole) == 0) {
            return 0;
        }
        let spaces = self.spaces.iter().map(|(slots, cost)| points(&whole[slots.clone()]).saturating_mul(*cost));
        let work = spaces.fold(self.row_cost, usize::saturating_add).saturating_mul(rows);
        if work < 2 * limits.work_per_task && !(self.rounds_columns && rows > limits.rows_per_carry) {
            return 1;
        }
        for &(slot, granule) in &self.cuttable {
            grid.allow(slot, whole[slot].len(), granule);
        }
        if self.has_columns {
            grid.limit(|slot| !self.is_row(slot), limits.columns_per_cell);
        }
        if self.rounds_columns {
            grid.limit(|slot| self.is_row(slot), limits.rows_per_carry);
        }
        let tasks = if self.is_serial { 1 } else { (work / limits.work_per_task).min(pool.threads()).max(1) };
        if tasks > 1 {
            // Cutting rows leaves lines of memory whole, so columns are cut only if rows do not suffice.
            grid.spread(tasks, |slot| self.is_row(slot));
            grid.spread(tasks, |slot| !self.is_row(slot));
        }
        tasks.min(grid.cells())
    }
}

fn costs(kernel: &Kernel) -> (usize, Vec<(Range<usize>, usize)>) {
    let analysis = Analysis::of(kernel);
    let first = |space| slot(kernel, Axis::Inner { space, axis: 0 });
    let mut spaces: Vec<_> =
        kernel.spaces.iter().enumerate().map(|(s, axes)| (first(s)..first(s) + axes.len(), 0)).collect();
    let mut row_cost = 1;
    let mut charge = |space: Option<usize>, cost| *space.map_or(&mut row_cost, |space| &mut spaces[space].1) += cost;
    for (reg, inst) in &kernel.insts {
        match inst.op {
            Op::Apply(op, _) => charge(analysis.variation[reg].space, op.cost() as usize),
            Op::Load { .. } => charge(analysis.variation[reg].space, ACCESS_COST),
            Op::Reduce { space, .. } => charge(Some(space), 1),
            Op::Const(_) | Op::Param(_) | Op::Position(_) => {}
        }
    }
    kernel.effects.iter().for_each(|effect| charge(effect.space, ACCESS_COST));
    (row_cost, spaces)
}

/// Whether points that differ along `axis` are sure to scatter to different addresses. That is so if each other term
/// of the address either moves in multiples of the axis's whole length, as when rows of a table are indexed, or stays
/// within one step of it, as when each row is indexed on its own.
fn separates(kernel: &Kernel, address: &Address, axis: Axis) -> bool {
    let (Int::Const(step @ 1..), Int::Const(length @ 1..)) = (address.stride(axis), kernel.extent(axis)) else {
        return false;
    };
    let direct = address.strides.iter().filter(|(other, _)| *other != axis).map(|&(other, stride)| {
        let Int::Const(stride) = stride else { return (1, None) };
        (stride, if let Int::Const(extent) = kernel.extent(other) { Some(extent - 1) } else { None })
    });
    let (mut pending, mut terms) = (Vec::from_iter(address.indirect), Vec::from_iter(direct));
    while let Some(reg) = pending.pop().filter(|_| terms.len() < MOST_TERMS) {
        match operands(kernel, reg, Binary::Add) {
            Some(both) => pending.extend(both),
            None => {
                let (index, factor) = with_constant(kernel, reg, Binary::Mul).unwrap_or((reg, 1));
                terms.push((factor, kernel.table_length(index).map(|length| length as i64 - 1)));
            }
        }
    }
    let mut within = terms.iter().filter(|(factor, _)| factor % step.saturating_mul(length) != 0);
    let span =
        within.try_fold(0i64, |span, (factor, last)| span.checked_add(factor.checked_abs()?.checked_mul((*last)?)?));
    terms.len() < MOST_TERMS && span.is_some_and(|span| span < step)
}

fn operands(kernel: &Kernel, reg: Reg, op: Binary) -> Option<[Reg; 2]> {
    let Op::Apply(applied, operands) = &kernel.insts[reg].op else { return None };
    (*applied == ElementOp::Binary(op)).then(|| [operands[0], operands[1]])
}

/// The operands of a commutative `op`, if one of them is a constant.
fn with_constant(kernel: &Kernel, reg: Reg, op: Binary) -> Option<(Reg, i64)> {
    let [a, b] = operands(kernel, reg, op)?;
    [(a, b), (b, a)].into_iter().find_map(|(other, constant)| match kernel.insts[constant].op {
        Op::Const(element) => Some((other, element.to_i64())),
        _ => None,
    })
}
