//! Chooses which values the forward saves, and which the backward computes again from them.
//!
//! The choice is a minimum cut. Costs are bytes of memory traffic, with arithmetic converted to the bytes that could
//! move in the same time. A value is an edge that costs what saving it does; a node that ends up on the backward's
//! side pays for an edge from the source, which is infinite if the node must not run twice.

use std::collections::VecDeque;

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Effect, TensorType};
use firesteel_ops::Cost;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::flow::{INFINITE, Network, SINK, SOURCE, Vertex};

/// Instructions on one element that take as long as moving one byte, on vector CPUs and on GPUs alike.
const INSTRUCTIONS_PER_BYTE: u64 = 8;
/// What it costs to make a tensor of any size and hand it to autograd.
const TENSOR_OVERHEAD: u64 = 1 << 10;
/// No longer chain is worth computing again, and the bound keeps each network small.
const LONGEST_CHAIN: u32 = 64;
/// How much dearer it is to save from inside a checkpointed region.
const CHECKPOINT_PENALTY: u64 = 1 << 12;

/// What one backward asks of the forward.
pub struct Demand {
    /// The values that its formulas read.
    pub needed: Vec<Value>,
    /// Those of them that it hands to a library, and so has to write out if it computes them.
    pub in_memory: FxHashSet<Value>,
    /// Tensors of the caller's that it holds in any case.
    pub borrowed: FxHashSet<Value>,
    /// Whether a formula tests values for equality. A sum that is computed again may differ in its last bit.
    pub compares: bool,
}

type Costs = PrimaryMap<NodeId, Cost>;

/// What is known of the forward graph, for all its backwards.
pub struct Partitioner {
    costs: Costs,
    /// Values that the forward writes to memory that it can give away.
    written: EntitySet<Value>,
    /// Values that several kernels read. A backward that computed one would have to write it out as well.
    long_lived: EntitySet<Value>,
    checkpointed: EntitySet<Value>,
}

impl Partitioner {
    pub fn new(forward: &Graph) -> Self {
        let costs: Costs = forward.nodes.keys().map(|node| firesteel_ops::cost(forward, node)).collect();
        let long_lived = read_by_several_kernels(forward, &costs);
        let mut written = read_by_libraries(forward, |node| Some(costs[node]));
        let mut checkpointed = EntitySet::new();
        for (id, node) in &forward.nodes {
            let results = || node.call.tensor_results().copied();
            match costs[id] {
                Cost::Library => written.extend(results()),
                Cost::View => results().for_each(|view| _ = written.remove(view)),
                _ => written.extend(results().filter(|&result| long_lived.contains(result))),
            }
            let viewed = node.call.operands().first().filter(|_| costs[id] == Cost::View).map(|&&base| base);
            if viewed.map_or(node.checkpointed, |base| checkpointed.contains(base)) {
                checkpointed.extend(results());
            }
        }
        forward.inputs.iter().chain(&forward.outputs).for_each(|&callers| _ = written.remove(callers));
        Self { costs, written, long_lived, checkpointed }
    }

    /// The values to save, sorted. All that is needed follows from them by nodes that may run twice.
    pub fn cut(&mut self, forward: &Graph, demand: &Demand) -> Vec<Value> {
        let candidates = self.candidates(forward, demand);
        let mut network = Network::new();
        let mut edges: FxHashMap<Value, (Vertex, Vertex)> = FxHashMap::default();
        let mut edge_of = |network: &mut Network, value: Value| {
            *edges.entry(value).or_insert_with(|| {
                let (made, available) = (network.add_vertex(), network.add_vertex());
                network.add_edge(made, available, self.cost_of_saving(forward, demand, value));
                if forward.values[value].node.is_none_or(|node| candidates.binary_search(&node).is_err()) {
                    network.add_edge(SOURCE, made, INFINITE);
                }
                (made, available)
            })
        };
        for &value in &demand.needed {
            let (_, available) = edge_of(&mut network, value);
            network.add_edge(available, SINK, INFINITE);
        }
        let mut in_memory = demand.in_memory.clone();
        for &id in candidates.iter().rev() {
            let (call, vertex) = (&forward.nodes[id].call, network.add_vertex());
            let is_written = |result: &Value| in_memory.contains(result) || self.long_lived.contains(*result);
            let written: Vec<_> = call.tensor_results().copied().filter(is_written).collect();
            if self.costs[id] == Cost::View && !written.is_empty() {
                in_memory.extend(call.operands().into_iter().take(1));
            }
            network.add_edge(SOURCE, vertex, self.cost_of_repeating(forward, id, &written));
            for &operand in call.operands() {
                let (_, available) = edge_of(&mut network, operand);
                network.add_edge(available, vertex, INFINITE);
            }
            for &result in call.tensor_results() {
                let (made, _) = edge_of(&mut network, result);
                network.add_edge(vertex, made, INFINITE);
            }
        }

        let in_backward = network.sink_side();
        let cut = edges.iter().filter(|&(_, &(made, available))| !in_backward[made] && in_backward[available]);
        let mut saved: Vec<_> = cut.map(|(&value, _)| value).collect();
        saved.sort();
        // Another backward gets these for the price of reading them.
        self.written.extend(saved.iter().copied().filter(|value| !demand.borrowed.contains(value)));
        saved
    }

    /// The ancestors of what is needed that the backward might run, sorted.
    fn candidates(&self, forward: &Graph, demand: &Demand) -> Vec<NodeId> {
        let mut found = FxHashSet::default();
        let mut queue: VecDeque<_> = demand.needed.iter().map(|&value| (value, 0)).collect();
        while let Some((value, depth)) = queue.pop_front() {
            let Some(id) = forward.values[value].node else { continue };
            let in_region = self.checkpointed.contains(value);
            if (in_region || depth < LONGEST_CHAIN) && self.may_repeat(forward, demand, id) && found.insert(id) {
                let depth = if in_region { 0 } else { depth + 1 };
                queue.extend(forward.nodes[id].call.operands().into_iter().map(|&operand| (operand, depth)));
            }
        }
        let mut found: Vec<_> = found.into_iter().collect();
        found.sort();
        found
    }

    fn may_repeat(&self, forward: &Graph, demand: &Demand, id: NodeId) -> bool {
        let node = &forward.nodes[id];
        let ends_region = || node.call.operands().into_iter().any(|&operand| self.checkpointed.contains(operand));
        match self.costs[id] {
            _ if node.call.effect == Effect::Ordered => false,
            Cost::View => true,
            Cost::Reduction { .. } if demand.compares => false,
            _ if node.checkpointed => true,
            Cost::Fusible { .. } | Cost::Reduction { .. } => !ends_region(),
            Cost::Library => false,
        }
    }

    fn cost_of_saving(&self, forward: &Graph, demand: &Demand, value: Value) -> u64 {
        let bytes = bytes(forward.ty(value));
        let is_view = forward.values[value].node.is_some_and(|node| self.costs[node] == Cost::View);
        if demand.borrowed.contains(&value) {
            // It is read like any other, but takes no memory.
            bytes / 2 + 1
        } else if self.checkpointed.contains(value) {
            (bytes + 1) * CHECKPOINT_PENALTY
        } else if self.written.contains(value) {
            bytes + TENSOR_OVERHEAD
        } else {
            2 * bytes + TENSOR_OVERHEAD + u64::from(is_view)
        }
    }

    /// The cost of running a node in the backward, where the results `written` have to reach memory.
    fn cost_of_repeating(&self, forward: &Graph, id: NodeId, written: &[Value]) -> u64 {
        let node = &forward.nodes[id];
        let largest = |values: Vec<&Value>| values.into_iter().map(|&value| elements(forward.ty(value))).max();
        let (elements, instructions) = match self.costs[id] {
            _ if node.checkpointed => return 0,
            Cost::Fusible { instructions } => (largest(node.call.tensor_results().collect()), instructions),
            // Its operand is walked once more, if only in the cache.
            Cost::Reduction { instructions } => (largest(node.call.operands()), instructions + 8),
            Cost::View | Cost::Library => return 0,
        };
        let traffic: u64 = written.iter().map(|&value| 2 * bytes(forward.ty(value)) + TENSOR_OVERHEAD).sum();
        traffic + elements.unwrap_or(0) * u64::from(instructions) / INSTRUCTIONS_PER_BYTE
    }
}

fn elements(ty: &TensorType) -> u64 {
    bytes(ty) / ty.dtype.bytes() as u64
}

/// Bounded, so that no cost overflows.
fn bytes(ty: &TensorType) -> u64 {
    ty.bytes_hint().clamp(0, 1 << 44) as u64
}

/// The values that a library call reads, directly or through views. A node without a cost does not run.
pub fn read_by_libraries(graph: &Graph, cost: impl Fn(NodeId) -> Option<Cost>) -> EntitySet<Value> {
    let mut read = EntitySet::new();
    for (id, node) in graph.nodes.iter().rev() {
        let operands = node.call.operands().into_iter().copied();
        match cost(id) {
            Some(Cost::Library) => read.extend(operands),
            Some(Cost::View) if node.call.tensor_results().any(|&view| read.contains(view)) => {
                read.extend(operands.take(1));
            }
            _ => {}
        }
    }
    read
}

/// The values, like those of a residual stream, that are read both before and after some library call.
fn read_by_several_kernels(graph: &Graph, costs: &Costs) -> EntitySet<Value> {
    // A value's level is the greatest number of library calls on a path to it. No kernel spans two levels.
    let mut levels: SecondaryMap<Value, u32> = SecondaryMap::new();
    let mut bases: SecondaryMap<Value, Option<Value>> = SecondaryMap::new();
    let mut first_read: SecondaryMap<Value, Option<u32>> = SecondaryMap::new();
    let mut found = EntitySet::new();
    for (id, node) in &graph.nodes {
        let operands: Vec<Value> = node.call.operands().into_iter().map(|&read| bases[read].unwrap_or(read)).collect();
        if costs[id] == Cost::View {
            node.call.tensor_results().for_each(|&view| bases[view] = operands.first().copied());
            continue;
        }
        let level = operands.iter().map(|&operand| levels[operand]).max().unwrap_or(0);
        found.extend(operands.into_iter().filter(|&operand| *first_read[operand].get_or_insert(level) != level));
        node.call.tensor_results().for_each(|&result| levels[result] = level + u32::from(costs[id] == Cost::Library));
    }
    found
}
