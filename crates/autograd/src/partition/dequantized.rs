//! Finds the factors of CPU products that are computed from quantized weights.
//!
//! Such a factor is its product's prologue and never reaches memory, unless it is saved. So a backward is better off with
//! the quantized weights, and a prologue of its own.

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{DType, Device};
use firesteel_ops::{Cost, Workload, facts};

/// Those factors, with each value on the way from their weights.
pub fn dequantized_factors(graph: &Graph, cost: impl Fn(NodeId) -> Cost) -> EntitySet<Value> {
    let bytes = |value: Value| graph.ty(value).bytes_hint();
    // The largest input of each value that a kernel can compute from inputs alone.
    let mut sources = SecondaryMap::<Value, Option<Value>>::new();
    graph.inputs.iter().for_each(|&input| sources[input] = Some(input));
    for (id, node) in graph.nodes.iter().filter(|&(id, _)| matches!(cost(id), Cost::View | Cost::Fusible { .. })) {
        let source = |&operand: &Value| match sources[operand] {
            // Such as a table of shifts.
            None if cost(id) != Cost::View && bytes(operand) <= 256 => Some(operand),
            known => known,
        };
        let all: Option<Vec<Value>> = node.call.operands().into_iter().map(source).collect();
        let largest = all.and_then(|all| all.into_iter().max_by_key(|&source| bytes(source)));
        node.call.tensor_results().for_each(|&result| sources[result] = largest);
    }
    let is_packed = |source: Value| {
        let ty = graph.ty(source);
        ty.device == Device::Cpu && matches!(ty.dtype.held_as(), DType::I8 | DType::U8 | DType::I32)
    };
    let is_unpacked = |value: &Value| sources[*value].is_some_and(|source| source != *value && is_packed(source));
    let grows = |value: &Value| sources[*value].is_some_and(|source| bytes(source) <= bytes(*value) / 2);
    let mut found = EntitySet::new();
    for (_, node) in graph.nodes.iter().rev() {
        let operands = node.call.operands().into_iter().copied().filter(is_unpacked);
        if facts(node.call.op).workload == Workload::Matmul {
            found.extend(operands.filter(grows));
        } else if node.call.tensor_results().any(|&result| found.contains(result)) {
            found.extend(operands);
        }
    }
    found
}
