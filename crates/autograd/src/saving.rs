//! Decides what each autograd node saves, and extends the forward to give it.
//!
//! The caller may overwrite any tensor that eager does not save, and must get eager's error for overwriting one that
//! it does. So a node *borrows* exactly those arguments and results whose memory eager saves for it. Whatever else it
//! saves is a further output of the forward, in memory that nobody else can reach.

use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{CompileError, DType, Effect};
use firesteel_ops::Cost;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::backward::{Backward, Recalled, Region};
use crate::differentiate::{Joint, differentiate};
use crate::layout::Layout;
use crate::partition::{Demand, Partitioner, read_by_libraries};
use crate::plan::Slot;
use crate::rebuild::Copier;
use crate::recorded::backward_writes;
use crate::segment::{Role, Roles, Segment};
use crate::simplify::{merge, prune};

/// The tensors that a node saves.
pub struct Saved {
    pub slots: Vec<Slot>,
    /// The arguments that its backward writes to.
    pub buffers: Vec<Slot>,
    /// The written arguments whose new contents eager saves, by position.
    pub watched: Vec<usize>,
    /// Whether gradients of a higher order can come back to the node.
    pub exposes: bool,
}

pub struct Saver<'a> {
    graph: &'a Graph,
    roles: &'a Roles,
    arguments: usize,
    /// Values of the arguments that the call changes, in their contents or otherwise.
    changed: FxHashSet<Value>,
    /// The position of the argument that is left holding each of these values.
    final_contents: FxHashMap<Value, usize>,
    /// `graph` after merging, and what became of each value.
    forward: Graph,
    merged: Copier<'a>,
    partitioner: Option<Partitioner>,
    /// The position among the outputs of each value of `forward` that some node saves.
    further_outputs: FxHashMap<Value, usize>,
}

impl<'a> Saver<'a> {
    pub fn new(graph: &'a Graph, boundary: &Boundary, roles: &'a Roles) -> Self {
        let written = boundary.writes.iter().map(|write| write.argument);
        let positions: FxHashSet<_> = written.chain(boundary.rebound.iter().map(|&(argument, _)| argument)).collect();
        let listed = |&input: &Value| matches!(roles[input], Role::Argument(at) if positions.contains(&at));
        let overwritten = graph.overwrites.iter().map(|&(at, _)| graph.inputs[at]);
        let changed = graph.inputs.iter().copied().filter(listed).chain(overwritten).collect();
        let tracked = boundary.writes.iter().filter_map(|write| Some((graph.outputs[write.history?], write.argument)));
        let untracked = graph.overwrites.iter().filter_map(|&(input, value)| match roles[graph.inputs[input]] {
            Role::Argument(at) => Some((value, at)),
            _ => None,
        });
        let is_its_own = |&(value, _): &(Value, usize)| matches!(roles[value], Role::Hidden | Role::Written { .. });
        let final_contents = tracked.chain(untracked).filter(is_its_own).collect();
        let (forward, merged) = merge(graph);
        let (arguments, further_outputs) = (boundary.arguments.len(), FxHashMap::default());
        Self { graph, roles, arguments, changed, final_contents, forward, merged, partitioner: None, further_outputs }
    }

    pub fn into_forward(self) -> Graph {
        prune(&self.forward)
    }

    pub fn backward_of(&mut self, segment: &Segment) -> Result<(Backward, Saved), CompileError> {
        let (region, originals) = self.region_of(segment);
        let joint = widest_joint(&region)?;
        let needed: Vec<Value> = joint.needed.iter().map(|value| originals[value]).collect();

        let buffers = joint.buffers.iter().map(|buffer| self.buffer(segment, originals[&buffer.original]));
        let buffers = buffers.collect::<Result<_, _>>()?;
        let borrowed = self.borrowed(segment, &needed);
        let merged = |value: &Value| self.merged.copy_of(*value);
        let lenders: FxHashMap<Value, Slot> = borrowed.iter().map(|(value, slot)| (merged(value), *slot)).collect();
        let cost = |node| joint.backward.binary_search(&node).is_ok().then(|| firesteel_ops::cost(&joint.graph, node));
        let in_memory = read_by_libraries(&joint.graph, cost);
        let in_memory = joint.needed.iter().zip(&needed).filter(|&(&value, _)| in_memory.contains(value));
        let demand = Demand {
            needed: needed.iter().map(merged).collect(),
            in_memory: in_memory.map(|(_, value)| merged(value)).collect(),
            borrowed: lenders.keys().copied().collect(),
            compares: joint.backward.iter().any(|&node| &*joint.graph.nodes[node].call.op == "aten.eq.Tensor"),
        };
        let partitioner = self.partitioner.get_or_insert_with(|| Partitioner::new(&self.forward));
        let read = partitioner.cut(&self.forward, &demand);
        let recall = self.recall(&read, &demand);

        let mut slots = Vec::new();
        for &value in &read {
            slots.push(lenders.get(&value).copied().unwrap_or_else(|| self.further_output(value)));
        }
        let mut positions: FxHashMap<Slot, usize> = slots.iter().copied().zip(0..).collect();
        for &(_, slot) in &borrowed {
            positions.entry(slot).or_insert_with(|| {
                slots.push(slot);
                slots.len() - 1
            });
        }
        let recalled = needed.iter().map(|&value| match self.holder(value) {
            Some(slot) => Recalled::Saved(positions[&slot]),
            None if self.graph.values[value].requires_grad => Recalled::Exposed,
            None => Recalled::Constant,
        });
        let recalled: Vec<_> = recalled.collect();
        let saved =
            Saved { slots, buffers, watched: self.watched(&needed), exposes: recalled.contains(&Recalled::Exposed) };
        let feels_autocast = joint.backward.iter().any(|&node| is_single_precision_product(&joint.graph, node));
        let private = (0..read.len()).filter(|&at| !lenders.contains_key(&read[at])).collect();
        Ok((Backward { region, needed: joint.needed, recall, recalled, feels_autocast, private }, saved))
    }

    /// The segment as a graph of its own, and the value of ours for each of its values.
    fn region_of(&self, segment: &Segment) -> (Region, FxHashMap<Value, Value>) {
        let (mut copier, mut graph) = (Copier::new(self.graph), Graph::default());
        let mut import = |copier: &mut Copier, value| copier.input(&mut graph, value, self.graph.ty(value).clone());
        let inputs = segment.inputs.iter().map(|&value| import(&mut copier, value)).collect();
        for &node in &segment.nodes {
            for &operand in self.graph.nodes[node].call.operands() {
                if copier.get(operand).is_none() {
                    copier.input(&mut graph, operand, self.graph.ty(operand).clone());
                }
            }
            copier.node(&mut graph, node);
        }
        graph.outputs = segment.outputs.iter().map(|&value| copier.copy_of(value)).collect();
        (Region { graph, inputs }, copier.into_originals())
    }

    /// The caller's tensor that is `value`, if it still is when the call ends.
    fn holder(&self, value: Value) -> Option<Slot> {
        match self.roles[value] {
            Role::Argument(at) if !self.changed.contains(&value) => Some(Slot::at(at)),
            Role::Output(at) => Some(Slot::at(self.arguments + at)),
            _ => None,
        }
    }

    /// The argument that a backward function writes to, which the program may itself have written before.
    fn buffer(&self, segment: &Segment, value: Value) -> Result<Slot, CompileError> {
        if let (Role::Argument(at), _) | (_, Some(&at)) = (self.roles[value], self.final_contents.get(&value)) {
            return Ok(Slot::at(at));
        }
        let mut nodes = segment.nodes.iter().map(|&node| &self.graph.nodes[node]);
        let writer = nodes.find(|node| backward_writes(node).any(|(target, _)| target == value));
        let message = "firesteel cannot compile a backward function that writes to a result of the forward".into();
        Err(CompileError::Unsupported { message, loc: writer.map(|node| node.call.loc.clone()).unwrap_or_default() })
    }

    /// The caller's tensors whose memory eager holds on to: for the formulas, or to run a checkpointed region again.
    fn borrowed(&self, segment: &Segment, needed: &[Value]) -> Vec<(Value, Slot)> {
        let regions = segment.nodes.iter().map(|&node| &self.graph.nodes[node]).filter(|node| node.checkpointed);
        let held = needed.iter().chain(regions.flat_map(|node| node.call.operands()));
        self.sources(held.copied(), |alias| Some((alias, self.holder(alias)?)))
    }

    /// The written arguments that eager saves as they are in the end. We save copies, and have only to notice writes.
    fn watched(&self, needed: &[Value]) -> Vec<usize> {
        if self.final_contents.is_empty() {
            return Vec::new();
        }
        self.sources(needed.iter().copied(), |alias| self.final_contents.get(&alias).copied())
    }

    /// What `source` says of the first value it knows along each chain of views, which is followed only once.
    fn sources<T>(&self, values: impl Iterator<Item = Value>, source: impl Fn(Value) -> Option<T>) -> Vec<T> {
        let mut seen = FxHashSet::default();
        let aliases = |value| std::iter::successors(Some(value), |&value| self.viewed(value));
        values.filter_map(|value| aliases(value).take_while(|&alias| seen.insert(alias)).find_map(&source)).collect()
    }

    /// The value whose memory `value` shares in eager.
    fn viewed(&self, value: Value) -> Option<Value> {
        let node = self.graph.values[value].node?;
        let call = &self.graph.nodes[node].call;
        let at = match &*call.op {
            "firesteel.custom" => call.tensor_results().position(|&result| result == value)?,
            op if op.contains("_copy.") => return None,
            _ => (firesteel_ops::cost(self.graph, node) == Cost::View).then_some(0)?,
        };
        call.operands().get(at).map(|&&base| base)
    }

    fn further_output(&mut self, value: Value) -> Slot {
        let outputs = &mut self.forward.outputs;
        let at = *self.further_outputs.entry(value).or_insert_with(|| {
            outputs.push(value);
            outputs.len() - 1
        });
        Slot::at(self.arguments + at)
    }

    /// The part of the forward that leads from the values `read` to those that are needed.
    fn recall(&self, read: &[Value], demand: &Demand) -> Graph {
        let (mut copier, mut recall) = (Copier::new(&self.forward), Graph::default());
        for &value in read {
            let ty = self.forward.ty(value);
            let is_argument = self.forward.values[value].node.is_none() && demand.borrowed.contains(&value);
            copier.input(&mut recall, value, if is_argument { ty.clone() } else { ty.densified() });
        }
        recall.outputs = demand.needed.iter().map(|&value| copier.demand(&mut recall, value)).collect();
        // The forward has made their checks.
        recall.nodes.values_mut().for_each(|node| node.call.effect = Effect::Pure);
        recall
    }
}

/// The backward that needs the most. At a higher order, a needed value may get a gradient that it lacks at the first.
fn widest_joint(region: &Region) -> Result<Joint, CompileError> {
    let seed = |&value: &Value| {
        let ty = region.graph.ty(value);
        (value, Layout::contiguous(ty.rank()).apply(ty))
    };
    let mut seeds: Vec<_> = region.graph.outputs.iter().map(seed).collect();
    loop {
        let joint = differentiate(&region.graph, &seeds, &region.inputs)?;
        if joint.unreached.is_empty() {
            return Ok(joint);
        }
        seeds.extend(joint.unreached.iter().map(seed));
    }
}

fn is_single_precision_product(graph: &Graph, node: NodeId) -> bool {
    let call = &graph.nodes[node].call;
    matches!(&*call.op, "aten.mm.default" | "aten.bmm.default" | "aten.addmm.default" | "aten.baddbmm.default")
        && call.tensor_results().any(|&result| graph.ty(result).dtype == DType::F32)
}
