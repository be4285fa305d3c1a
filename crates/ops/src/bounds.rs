//! What the bit operations that unpack narrow integers show about their values, so that a lookup by them needs no check.

use std::ops::RangeInclusive;

use firesteel_ir::prim::{Graph, Prim, Value};
use firesteel_ir::{Binary, DType, ElementOp};

use crate::expr::Expr;

/// How many nodes deep to look, which keeps lowering linear.
const DEPTH: usize = 16;
/// A concatenation of more pieces is not looked into.
const MOST_PIECES: usize = 8;

impl Expr<'_> {
    /// The greatest that any of its integers can be, if none can be negative.
    pub(crate) fn upper_bound(self) -> Option<i64> {
        upper_bound(self.builder.borrow().graph(), self.value, DEPTH, true)
    }
}

fn upper_bound(graph: &Graph, value: Value, depth: usize, may_branch: bool) -> Option<i64> {
    let (node, depth) = (&graph.nodes[value], depth.checked_sub(1)?);
    let bound = |operand: Value| upper_bound(graph, operand, depth, may_branch);
    let constant = |operand: Value, range: RangeInclusive<i64>| match graph.nodes[operand].prim {
        Prim::Const(element) => Some(element.to_i64()).filter(|number| range.contains(number)),
        _ => None,
    };
    let found = match &node.prim {
        _ if !node.ty.dtype.is_integer() => return None,
        Prim::Copy(source) | Prim::Read { source, .. } => bound(*source),
        Prim::Concat { pieces, .. } if may_branch && pieces.len() <= MOST_PIECES => {
            pieces.iter().try_fold(0, |most, &piece| Some(upper_bound(graph, piece, DEPTH, false)?.max(most)))
        }
        Prim::Map(op, operands) => match (*op, &operands[..]) {
            (ElementOp::Cast(_), &[x]) => bound(x),
            (ElementOp::Binary(Binary::And), &[_, mask]) => constant(mask, 0..=i64::MAX),
            (ElementOp::Binary(Binary::Shr), &[x, count]) => {
                bound(x).zip(constant(count, 0..=31)).map(|(x, by)| x >> by)
            }
            _ => None,
        },
        _ => None,
    };
    // A narrower type would have wrapped a larger number.
    let largest =
        if node.ty.dtype == DType::U8 { u8::MAX.into() } else { i64::MAX >> (64 - 8 * node.ty.dtype.bytes()) };
    found.filter(|&found| found <= largest).or((node.ty.dtype == DType::U8).then_some(largest))
}
