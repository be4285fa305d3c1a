//! How long a library call takes, roughly, in the bytes of memory that could move meanwhile.

use firesteel_ir::Bindings;
use firesteel_ir::graph::{Graph, NodeId};

use crate::budget::{bytes, elements, number};

/// Instructions on one element that take as long as moving one byte, on vector CPUs and on GPUs alike.
pub const INSTRUCTIONS_PER_BYTE: u64 = 8;
/// What it costs to make a tensor of any size and hand it to autograd.
pub const TENSOR_OVERHEAD: u64 = 1 << 10;
/// For an operator that we know nothing of: sorts, transforms and solvers are all far slower than a copy.
const UNKNOWN_PASSES: u64 = 16;

pub fn library_time(graph: &Graph, node: NodeId, sizes: &Bindings) -> u64 {
    let call = &graph.nodes[node].call;
    let touched = call.operands().into_iter().chain(call.tensor_results());
    let traffic = touched.fold(TENSOR_OVERHEAD, |sum, &value| sum.saturating_add(bytes(graph.ty(value), sizes)));
    let arithmetic = multiplications(graph, node, sizes).map(|count| count / INSTRUCTIONS_PER_BYTE);
    traffic.saturating_add(arithmetic.unwrap_or(traffic.saturating_mul(UNKNOWN_PASSES))).min(1 << 52)
}

fn multiplications(graph: &Graph, node: NodeId, sizes: &Bindings) -> Option<u64> {
    let call = &graph.nodes[node].call;
    let (operands, result) = (call.operands(), graph.ty(*call.tensor_results().next()?));
    let operand = |at: usize| operands.get(at).map(|&&value| graph.ty(value));
    let from_end = |at: usize, dim: usize| Some(number(operand(at)?.sizes.iter().nth_back(dim)?, sizes));
    let each = match call.op.split('.').nth(1)? {
        "mm" | "bmm" | "addmm" | "baddbmm" | "_int_mm" => from_end(operands.len().checked_sub(2)?, 0)?,
        "convolution" => elements(operand(1)?, sizes) / number(result.sizes.get(1)?, sizes).max(1),
        // Two products and a softmax, over all keys.
        name if name.starts_with("_scaled_dot_product") => 3 * from_end(1, 1)?,
        name if ["pool", "scatter", "index_", "cumsum", "upsample"].iter().any(|part| name.contains(part)) => 8,
        _ => return None,
    };
    Some(elements(result, sizes).saturating_mul(each))
}
