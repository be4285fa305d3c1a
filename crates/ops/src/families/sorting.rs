//! Sorting, and picking the greatest or the least elements. Both are structured primitives.

use firesteel_ir::structured::{Operation, Sort, SortKind};

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    for (op, dim_at) in [(aten::sort, 1), (aten::sort::stable, 2)] {
        t.op(op).capturable().structure(move |a| {
            let (dim, descending) = (last_by_default(a, dim_at)?, a.flag(dim_at + 1)?);
            let kind = if op == aten::sort::stable && a.flag(1)? { SortKind::Stable } else { SortKind::Unstable };
            Some(Operation::Sort(Sort { kind, dim, descending }))
        });
    }
    t.op(aten::topk).capturable().structure(|a| {
        require(a.tensor(0)?.dtype != DType::Bool)?;
        let holds = |at: usize| if a.given(at) { a.flag(at) } else { Some(true) };
        let kind = if holds(4)? { SortKind::Top } else { SortKind::UnsortedTop };
        Some(Operation::Sort(Sort { kind, dim: last_by_default(a, 2)?, descending: holds(3)? }))
    });
}

fn last_by_default(args: &Args<&TensorType>, at: usize) -> Option<usize> {
    wrap_dim(args.int_or(at, -1)?, args.tensor(0)?.rank())
}
