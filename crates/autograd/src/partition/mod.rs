//! Chooses which values the forward saves, and which the backward computes again from them.
//!
//! This module says what may run twice and what everything costs, in bytes of memory traffic, with arithmetic converted
//! to the bytes that could move in the same time. `choice` finds the quickest cut, and `search` one within a budget.

pub mod aligned;
pub mod budget;
pub mod choice;
pub mod decision;
pub mod dequantized;
pub mod dropout;
pub mod flow;
pub mod logits;
pub mod outline;
pub mod residuals;
pub mod saving;
pub mod search;
pub mod waypoints;
pub mod widened;
pub mod work;

use std::collections::VecDeque;

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Bindings, Device, Effect};
use firesteel_ops::{Cost, Placement, Workload, facts};
use firesteel_target::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::partition::aligned::aligned_views;
use crate::partition::budget::{bytes, elements};
use crate::partition::choice::{Choice, Item, Price, Problem, Step};
use crate::partition::decision::Reason;
use crate::partition::dequantized::dequantized_factors;
use crate::partition::dropout::masked_values;
use crate::partition::widened::widened_heads;
use crate::partition::work::library_time;

/// No longer chain is worth computing again, and the bound keeps each network small.
const LONGEST_CHAIN: u32 = 64;
/// How much dearer it is to save from inside a checkpointed region.
const CHECKPOINT_PENALTY: u64 = 1 << 12;
/// The price of each saved byte of a dropout's result. It is just above that of writing the result again and reading it:
/// where the operand and the mask are saved anyway, as for attention's weights, that takes little time and halves the memory.
const MASKED_PRICE: u64 = 3;
/// For each byte of a widened or dequantized copy: more than it takes to save the narrow tensor and to write the copy again.
const WIDENED_PRICE: u64 = 4;

/// What one backward asks of the forward.
#[derive(Default)]
pub struct Demand {
    /// The values that its formulas read.
    pub needed: Vec<Value>,
    /// Those of them that it hands to a library, and so has to write out if it computes them.
    pub in_memory: FxHashSet<Value>,
    /// Tensors of the caller's that it holds in any case.
    pub borrowed: FxHashSet<Value>,
    /// Those that a formula tests for equality. A sum that is computed again may differ in its last bit.
    pub compared: FxHashSet<Value>,
}

type Costs = PrimaryMap<NodeId, Cost>;

/// What is known of the forward graph, for all its backwards.
pub struct Partitioner {
    target: Target,
    sizes: Bindings,
    /// Whether memory is short, so that any chain may run twice, library calls included.
    is_pressed: bool,
    costs: Costs,
    /// Values that the forward writes to memory that it can give away.
    written: EntitySet<Value>,
    /// Values that several kernels read. A backward that computed one might have to write it out as well. Where memory has
    /// a price, only those count of which that is sure: the links of a chain, such as a residual stream.
    streams: EntitySet<Value>,
    /// Values that are not to be saved: those of checkpointed regions, and those that are never whole.
    checkpointed: EntitySet<Value>,
    /// Those of them that come of a matrix product on a GPU. Its kernel, and so the order of its sums, depends on what
    /// consumes it, which is not the same in a backward.
    inexact: EntitySet<Value>,
    chunked: EntitySet<Value>,
    /// The results of dropouts.
    masked: EntitySet<Value>,
    widened: EntitySet<Value>,
    /// Values that a product computes for itself, in either pass.
    dequantized: EntitySet<Value>,
    /// Views that must not be saved in the place of their operands.
    aligned: FxHashMap<Value, Value>,
}

impl Partitioner {
    /// Symbols that have no value in `sizes` count at their hints.
    pub fn new(forward: &Graph, sizes: &Bindings, target: &Target) -> Self {
        let costs: Costs = forward.nodes.keys().map(|node| firesteel_ops::cost(forward, node)).collect();
        let long_lived = read_by_several_kernels(forward, &costs);
        let mut written = read_by_libraries(forward, |node| Some(costs[node]));
        let (mut checkpointed, mut inexact) = (EntitySet::new(), EntitySet::new());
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
                let is_on_gpu = results().any(|result| forward.ty(result).device != Device::Cpu);
                let inherits = node.call.operands().into_iter().any(|&operand| inexact.contains(operand));
                if inherits || (is_on_gpu && facts(node.call.op).workload == Workload::Matmul) {
                    inexact.extend(results());
                }
            }
        }
        forward.inputs.iter().chain(&forward.outputs).for_each(|&callers| _ = written.remove(callers));
        let mut streams = chained(forward, &costs, &long_lived);
        streams.extend(long_lived.iter().filter(|&value| target.costs(forward.ty(value).device).memory_price == 0));
        let (target, sizes, chunked, masked) = (*target, sizes.clone(), EntitySet::new(), masked_values(forward));
        let widened = widened_heads(forward, |node| costs[node]);
        let dequantized = dequantized_factors(forward, |node| costs[node]);
        let (aligned, is_pressed) = (aligned_views(forward, |node| costs[node]), false);
        Self {
            target,
            sizes,
            is_pressed,
            costs,
            written,
            streams,
            checkpointed,
            inexact,
            chunked,
            masked,
            widened,
            dequantized,
            aligned,
        }
    }

    /// Keeps these values from being saved, so that the forward can compute them in chunks.
    pub fn with_chunked(mut self, values: &[Value]) -> Self {
        self.chunked.extend(values.iter().copied());
        self.checkpointed.extend(values.iter().copied());
        self
    }

    fn is_chunked(&self, forward: &Graph, id: NodeId) -> bool {
        forward.nodes[id].call.tensor_results().any(|&result| self.chunked.contains(result))
    }

    /// The values to save, sorted. All that is needed follows from them by nodes that may run twice.
    pub fn cut(&mut self, forward: &Graph, demand: &Demand) -> Vec<Value> {
        let (problem, values) = self.problem(forward, demand);
        let saved = saved_values(&problem, &problem.cheapest(|price| price.time), &values);
        // Another backward gets these for the price of reading them.
        self.written.extend(saved.iter().copied().filter(|value| !demand.borrowed.contains(value)));
        saved
    }

    /// As [`Self::cut`], with at most `limit(least)` bytes besides what is borrowed, where `least` is what it takes.
    pub fn cut_within(&mut self, forward: &Graph, demand: &Demand, limit: impl FnOnce(u64) -> u64) -> Vec<Value> {
        self.is_pressed = true;
        let (problem, values) = self.problem(forward, demand);
        let smallest = search::smallest(&problem);
        let limit = limit(smallest.price.bytes).max(smallest.price.bytes);
        saved_values(&problem, &search::within(&problem, smallest, limit), &values)
    }

    /// The choice in numbers, and the value that each item stands for.
    fn problem(&self, forward: &Graph, demand: &Demand) -> (Problem, Vec<Value>) {
        let candidates = self.candidates(forward, demand);
        let (mut items, mut values, mut positions) = (Vec::new(), Vec::new(), FxHashMap::default());
        let needed: FxHashSet<_> = demand.needed.iter().collect();
        let mut item = |&value: &Value| {
            *positions.entry(value).or_insert_with(|| {
                let step = forward.values[value].node.and_then(|node| candidates.binary_search(&node).ok());
                let price = self.price_of_saving(forward, demand, value);
                items.push(Item { price, step, needed: needed.contains(&value) });
                values.push(value);
                values.len() - 1
            })
        };
        demand.needed.iter().for_each(|value| _ = item(value));
        let (mut in_memory, mut steps) = (demand.in_memory.clone(), Vec::new());
        for &id in candidates.iter().rev() {
            let call = &forward.nodes[id].call;
            let is_written = |result: &Value| {
                (in_memory.contains(result) || self.streams.contains(*result)) && !self.dequantized.contains(*result)
            };
            let written: Vec<_> = call.tensor_results().copied().filter(is_written).collect();
            if self.costs[id] == Cost::View && !written.is_empty() {
                in_memory.extend(call.operands().into_iter().take(1));
            }
            steps.push(Step {
                time: self.cost_of_repeating(forward, id, &written),
                operands: call.operands().into_iter().map(&mut item).collect(),
                results: call.tensor_results().map(&mut item).collect(),
            });
        }
        steps.reverse();
        (Problem { items, steps }, values)
    }

    /// The ancestors of what is needed that the backward might run, sorted.
    fn candidates(&self, forward: &Graph, demand: &Demand) -> Vec<NodeId> {
        let mut found = FxHashSet::default();
        let mut queue: VecDeque<_> = demand.needed.iter().map(|&value| (value, 0)).collect();
        while let Some((value, depth)) = queue.pop_front() {
            let Some(id) = forward.values[value].node else { continue };
            let in_region = self.checkpointed.contains(value);
            let is_near = self.is_pressed || in_region || depth < LONGEST_CHAIN;
            if is_near && !found.contains(&id) && self.obstacle(forward, demand, id).is_none() {
                found.insert(id);
                let depth = if in_region { 0 } else { depth + 1 };
                queue.extend(forward.nodes[id].call.operands().into_iter().map(|&operand| (operand, depth)));
            }
        }
        let mut found: Vec<_> = found.into_iter().collect();
        found.sort();
        found
    }

    /// Why a node must not run twice.
    fn obstacle(&self, forward: &Graph, demand: &Demand, id: NodeId) -> Option<Reason> {
        let node = &forward.nodes[id];
        let ends_region = || node.call.operands().into_iter().any(|&operand| self.checkpointed.contains(operand));
        let is_inexact = || node.call.tensor_results().any(|&result| self.inexact.contains(result));
        match self.costs[id] {
            _ if node.call.effect == Effect::Ordered => Some(Reason::RunsOnce),
            _ if self.is_chunked(forward, id) => None,
            _ if self.is_pressed => self.must_be_exact(forward, demand, id).then_some(Reason::MustBeExact),
            _ if is_inexact() && self.must_be_exact(forward, demand, id) => Some(Reason::MustBeExact),
            Cost::View => None,
            Cost::Reduction { .. } if !demand.compared.is_empty() => Some(Reason::MustBeExact),
            _ if node.checkpointed => None,
            Cost::Fusible { .. } | Cost::Reduction { .. } => ends_region().then_some(Reason::EndsCheckpoint),
            Cost::Library => Some(Reason::Expensive),
        }
    }

    /// Whether the node gives what is compared, or picks positions by the values of floats, as `argmax` and `topk` do.
    fn must_be_exact(&self, forward: &Graph, demand: &Demand, id: NodeId) -> bool {
        let (call, dtype) = (&forward.nodes[id].call, |value: &Value| forward.ty(*value).dtype);
        let picks = matches!(self.costs[id], Cost::Reduction { .. } | Cost::Library)
            && call.tensor_results().any(|result| dtype(result).is_integer())
            && call.operands().into_iter().any(|operand| dtype(operand).is_float())
            // Pooling picks between neighbors that are then all but equal, and attention's integers are its seed.
            && !matches!(facts(call.op).workload, Workload::Pooling | Workload::Attention | Workload::Opaque);
        picks || call.tensor_results().any(|result| demand.compared.contains(result))
    }

    pub fn reason_to_save(&self, forward: &Graph, demand: &Demand, value: Value) -> Reason {
        match forward.values[value].node {
            _ if demand.borrowed.contains(&value) => Reason::Borrowed,
            None => Reason::ArgumentCopy,
            Some(id) if forward.nodes[id].call.operands().into_iter().any(|&it| self.chunked.contains(it)) => {
                Reason::CheaperToSave
            }
            Some(id) => self.obstacle(forward, demand, id).unwrap_or(match self.costs[id] {
                Cost::Library => Reason::Expensive,
                _ => Reason::CheaperToSave,
            }),
        }
    }

    pub fn reason_to_repeat(&self, forward: &Graph, id: NodeId) -> Reason {
        match self.costs[id] {
            Cost::View => Reason::View,
            _ if forward.nodes[id].checkpointed => Reason::Checkpointed,
            _ if self.is_chunked(forward, id) => Reason::Chunked,
            _ => Reason::CheaperToRecompute,
        }
    }

    fn price_of_saving(&self, forward: &Graph, demand: &Demand, value: Value) -> Price {
        let bytes = bytes(forward.ty(value), &self.sizes);
        let is_view = forward.values[value].node.is_some_and(|node| self.costs[node] == Cost::View);
        if demand.borrowed.contains(&value) {
            // It is read like any other, but takes no memory.
            return Price { time: bytes / 2 + 1, bytes: 0 };
        }
        if let Some(&operand) = self.aligned.get(&value) {
            let Price { time, bytes } = self.price_of_saving(forward, demand, operand);
            return Price { time: time + 1, bytes: bytes + 1 };
        }
        let model = self.target.costs(forward.ty(value).device);
        let overhead = model.tensor_overhead + bytes * model.memory_price;
        let time = if self.checkpointed.contains(value) {
            (bytes + 1) * CHECKPOINT_PENALTY
        } else if self.masked.contains(value) {
            MASKED_PRICE * bytes + overhead
        } else if self.widened.contains(value) || self.dequantized.contains(value) {
            WIDENED_PRICE * bytes + overhead
        } else if self.written.contains(value) {
            bytes + overhead
        } else {
            2 * bytes + overhead + u64::from(is_view)
        };
        Price { time, bytes }
    }

    /// The cost of running a node in the backward, where the results `written` have to reach memory.
    fn cost_of_repeating(&self, forward: &Graph, id: NodeId, written: &[Value]) -> u64 {
        let (node, sizes) = (&forward.nodes[id], &self.sizes);
        let device = node.call.tensor_results().next().map_or(Device::Cpu, |&result| forward.ty(result).device);
        let model = self.target.costs(device);
        let largest = |values: Vec<&Value>| values.into_iter().map(|&value| elements(forward.ty(value), sizes)).max();
        let (elements, instructions) = match self.costs[id] {
            _ if node.checkpointed || self.is_chunked(forward, id) => return 0,
            Cost::Fusible { instructions } => (largest(node.call.tensor_results().collect()), instructions),
            // Its operand is walked once more, if only in the cache.
            Cost::Reduction { instructions } => (largest(node.call.operands()), instructions + 8),
            Cost::View => return 0,
            Cost::Library => return library_time(forward, id, sizes, model),
        };
        let traffic: u64 =
            written.iter().map(|&value| 2 * bytes(forward.ty(value), sizes) + model.tensor_overhead).sum();
        traffic + elements.unwrap_or(0) * u64::from(instructions) / model.instructions_per_byte
    }
}

fn saved_values(problem: &Problem, choice: &Choice, values: &[Value]) -> Vec<Value> {
    let mut saved: Vec<_> = problem.saved(choice).map(|item| values[item]).collect();
    saved.sort();
    saved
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
        let spans_levels = |&operand: &Value| *first_read[operand].get_or_insert(level) != level;
        found.extend(operands.into_iter().filter(spans_levels).filter(|&it| !is_expanding_gather(graph, costs, it)));
        node.call.tensor_results().for_each(|&result| levels[result] = level + u32::from(costs[id] == Cost::Library));
    }
    found
}

/// Those of `values` from which kernels compute another of them that is as large, or the reverse.
fn chained(graph: &Graph, costs: &Costs, values: &EntitySet<Value>) -> EntitySet<Value> {
    // For each value, the nearest of `values` that it follows from.
    let (mut sources, mut found) = (SecondaryMap::<Value, Option<Value>>::new(), EntitySet::new());
    for (_, node) in graph.nodes.iter().filter(|&(id, _)| costs[id] != Cost::Library) {
        for &result in node.call.tensor_results() {
            let nearest = |&operand: &Value| if values.contains(operand) { Some(operand) } else { sources[operand] };
            let is_as_large = |&source: &Value| graph.ty(source).numel() == graph.ty(result).numel();
            let source = node.call.operands().into_iter().filter_map(nearest).filter(is_as_large).max();
            found.extend(source.filter(|_| values.contains(result)).into_iter().flat_map(|source| [source, result]));
            sources[result] = source;
        }
    }
    found
}

/// Whether `value` is gathered from a much smaller tensor. Each kernel that reads it then gathers for itself.
fn is_expanding_gather(graph: &Graph, costs: &Costs, value: Value) -> bool {
    let Some(node) = graph.values[value].node else { return false };
    let (call, count) = (&graph.nodes[node].call, |value: Value| graph.ty(value).numel().hint());
    facts(call.op).placement == Placement::Gather
        && matches!(costs[node], Cost::Fusible { .. })
        && call.operands().into_iter().all(|&operand| count(operand) <= count(value) / 4)
}
