//! How long a library call takes, roughly, in the bytes of memory that could move meanwhile.

use firesteel_ir::Bindings;
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ops::{Workload, facts, multiplications};
use firesteel_target::CostModel;

use crate::partition::budget::{bytes, elements, number};

/// For an operator that we know nothing of: sorts, transforms and solvers are all far slower than a copy.
const UNKNOWN_PASSES: u64 = 16;
/// For each element that a pooling, a scatter or the like gives.
const STREAMING_INSTRUCTIONS: u64 = 8;

pub fn library_time(graph: &Graph, node: NodeId, sizes: &Bindings, model: CostModel) -> u64 {
    let call = &graph.nodes[node].call;
    let touched = call.operands().into_iter().chain(call.tensor_results());
    let traffic = touched.fold(model.tensor_overhead, |sum, &value| sum.saturating_add(bytes(graph.ty(value), sizes)));
    let arithmetic = instructions(graph, node, sizes).map(|count| count / model.instructions_per_byte);
    traffic.saturating_add(arithmetic.unwrap_or(traffic.saturating_mul(UNKNOWN_PASSES))).min(1 << 52)
}

fn instructions(graph: &Graph, node: NodeId, sizes: &Bindings) -> Option<u64> {
    let call = &graph.nodes[node].call;
    let sizes_of = |&value: &Value| graph.ty(value).sizes.iter().map(|size| number(size, sizes) as i64).collect();
    let count = || u64::try_from(multiplications(call, sizes_of)?).ok();
    match facts(call.op).workload {
        Workload::Pooling | Workload::Streaming => {
            let result = graph.ty(*call.tensor_results().next()?);
            Some(elements(result, sizes).saturating_mul(STREAMING_INSTRUCTIONS))
        }
        // Its softmax takes as long as each of its two products.
        Workload::Attention => Some(count()? / 2 * 3),
        _ => count(),
    }
}
