//! The table of operators, by id.

use std::sync::LazyLock;

use firesteel_ir::OpId;

use crate::entry::{Kind, Operator, Table};
use crate::facts::Facts;
use crate::families;

static TABLE: LazyLock<Table> = LazyLock::new(families::all);

pub(crate) fn find(op: OpId) -> Option<&'static Operator> {
    TABLE.by_id.get(&op).map(|&at| &TABLE.operators[at])
}

pub fn facts(op: OpId) -> Facts {
    let Some(operator) = find(op) else { return Facts::default() };
    let exception = operator.exceptions.iter().find(|(other, _)| *other == op);
    exception.map_or(operator.facts, |&(_, aliasing)| Facts { aliasing, ..operator.facts })
}

/// The operator by which the library returns the results of `op` in fresh memory, if that is another.
pub(crate) fn copying_form(op: OpId) -> Option<OpId> {
    find(op)?.copying.filter(|&copying| copying != op)
}

/// Whether `op` computes by a lowering of ours, for some arguments. Views and their `_copy` forms do not compute.
pub fn has_kernel(op: OpId) -> bool {
    find(op).is_some_and(|operator| match operator.kind {
        Kind::Plain => operator.lowering.is_some(),
        Kind::ForEach(_) => true,
        Kind::View | Kind::Identity | Kind::Library => false,
    })
}

/// Every overload of ATen's that a rule may lower, views included, in no order.
pub fn lowered_operators() -> impl Iterator<Item = OpId> {
    let lowers = |op: &Operator| op.lowering.is_some() || matches!(op.kind, Kind::Identity | Kind::ForEach(_));
    let entries = TABLE.by_id.iter().filter(move |&(op, &at)| op.is_aten() && lowers(&TABLE.operators[at]));
    entries.map(|(&op, _)| op)
}
