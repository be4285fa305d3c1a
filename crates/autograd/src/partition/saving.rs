//! Decides what each autograd node saves, and extends the forward to give it.
//!
//! The caller may overwrite any tensor that eager does not save, and must get eager's error for overwriting one that
//! it does. So a node *borrows* exactly those arguments and results whose memory eager saves for it. Whatever else it
//! saves is a further output of the forward, in memory that nobody else can reach.
//!
//! A value that is computed again from a borrowed tensor may be wanted by a pass that, in eager, does not mind a write
//! to that tensor. A small tensor is therefore not lent to such a value. For a large one the write raises.
//!
//! A budget is for the whole graph, so one cut then serves all nodes, and each may also borrow what another does.

use cranelift_entity::EntityRef;
use firesteel_ir::boundary::{Argument, Boundary};
use firesteel_ir::graph::{Graph, Node, NodeId, Value};
use firesteel_ir::{Bindings, Call, CompileError, DType, Effect, aten, builtin};
use firesteel_rewrite::{
    Copier, TiledAttention, find_heads, join_forward_products, merge, prune, separate_steps, tile_attention,
};
use firesteel_target::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::differentiate::backward::{Backward, Recalled, Region};
use crate::differentiate::eager::{EagerNode, EagerNodes, Kind, saves_a_number};
use crate::differentiate::early::Early;
use crate::differentiate::layout::Layout;
use crate::differentiate::partial::unguarded_reads;
use crate::differentiate::recorded::backward_writes;
use crate::differentiate::{Formula, Joint, differentiate};
use crate::partition::budget::{Budget, Footprint, bytes};
use crate::partition::decision::{Decision, Reason};
use crate::partition::dropout::{join_masks, separate_masks};
use crate::partition::logits::Logits;
use crate::partition::waypoints::waypoints;
use crate::partition::{Demand, Partitioner, read_by_libraries};
use crate::plan::segment::{Role, Roles, Segment};
use crate::slot::Slot;

/// Saving a tensor of this size once more takes about as long as attaching the node.
const SMALL_BYTES: u64 = 1 << 16;

/// The tensors that a node saves.
pub struct Saved {
    pub slots: Vec<Slot>,
    /// The arguments that its backward writes to.
    pub buffers: Vec<Slot>,
    /// The written arguments whose new contents eager saves, by position.
    pub watched: Vec<usize>,
}

/// A node's backward, before the cut is chosen.
struct Draft {
    region: Region,
    /// The value of ours for each of the region's.
    originals: FxHashMap<Value, Value>,
    joint: Joint,
    /// The values of ours that eager saves.
    needed: Vec<Value>,
    eager: EagerNodes,
    buffers: Vec<Slot>,
    watched: Vec<usize>,
    borrowed: Vec<(Value, Slot)>,
    /// The caller's tensors that it may read, by their values in the merged graph.
    lenders: FxHashMap<Value, Slot>,
    /// Its needed values are those that eager saves, followed by the gradients of `early`.
    demand: Demand,
    early: Vec<Early>,
    /// The values of the merged graph that it saves in order to read them, sorted, and the nodes that it repeats.
    read: Vec<Value>,
    repeated: Vec<(NodeId, Reason)>,
}

pub struct Saver<'a> {
    graph: &'a Graph,
    roles: &'a Roles,
    target: &'a Target,
    arguments: usize,
    /// Values of the arguments that the call changes, in their contents or otherwise.
    changed: FxHashSet<Value>,
    /// The position of the argument that is left holding each of these values, as a whole or in a view of it.
    final_contents: FxHashMap<Value, usize>,
    /// `graph` after merging, and what became of each value.
    forward: Graph,
    merged: Copier<'a>,
    has_separate_masks: bool,
    /// The values of `forward` that attention has only in tiles.
    tiled: Vec<Value>,
    /// The position among the outputs of each value of `forward` that some node saves.
    further_outputs: FxHashMap<Value, usize>,
}

impl<'a> Saver<'a> {
    pub fn new(graph: &'a Graph, boundary: &Boundary, roles: &'a Roles, target: &'a Target) -> Self {
        let written = boundary.writes.iter().map(|write| write.argument);
        let positions: FxHashSet<_> = written.chain(boundary.rebound.iter().map(|&(argument, _)| argument)).collect();
        let listed = |&input: &Value| matches!(roles[input], Role::Argument(at) if positions.contains(&at));
        let overwritten = graph.overwrites.iter().map(|&(at, _)| graph.inputs[at]);
        let changed = graph.inputs.iter().copied().filter(listed).chain(overwritten).collect();
        let final_contents = final_contents(graph, boundary, roles);
        let (forward, merged) = merge(graph);
        let (arguments, further_outputs) = (boundary.arguments.len(), FxHashMap::default());
        Self {
            graph,
            roles,
            target,
            arguments,
            changed,
            final_contents,
            forward,
            merged,
            has_separate_masks: false,
            tiled: Vec::new(),
            further_outputs,
        }
    }

    /// Lets the cheap last step of a costly operator be computed again.
    pub fn separate_steps(&mut self) {
        let (separated, copies) = separate_steps(&self.forward, self.target);
        self.merged.follow(|merged| copies.copy_of(merged));
        self.forward = separated;
    }

    /// Lets the result of a dropout be computed again.
    pub fn separate_masks(&mut self) {
        let Some((separated, copies)) = separate_masks(&self.forward) else { return };
        self.merged.follow(|merged| copies.copy_of(merged));
        (self.forward, self.has_separate_masks) = (separated, true);
    }

    /// Lets the scores and weights of attention that is spelled out be computed again, tile by tile. It comes last.
    pub fn tile_attention(&mut self) -> Result<(), CompileError> {
        if let Some(TiledAttention { graph, copies, unwritten }) = tile_attention(&self.forward, self.target)? {
            self.merged.follow(|merged| copies.copy_of(merged));
            (self.forward, self.tiled) = (graph, unwritten);
        }
        Ok(())
    }

    /// Joins the products that share an operand. What they save is then saved as one, which would coarsen a budget's cut.
    pub fn join_products(&mut self) {
        if let Some((joined, places)) = join_forward_products(&self.forward, self.target) {
            self.merged.follow(|merged| places[merged].expect("no value is dropped"));
            self.forward = joined;
        }
    }

    pub fn into_forward(self) -> Graph {
        prune(&if self.has_separate_masks { join_masks(&self.forward) } else { self.forward })
    }

    /// The backward of each segment and what it saves: within `budget` at these `sizes`, or else as little as can be.
    pub fn backwards(
        &mut self,
        segments: &[Segment],
        budget: Budget,
        sizes: &Bindings,
    ) -> Result<(Vec<(Backward, Saved)>, Footprint), CompileError> {
        let mut drafts = segments.iter().map(|segment| self.draft(segment)).collect::<Result<Vec<_>, _>>()?;
        if drafts.is_empty() {
            return Ok(Default::default());
        }
        let chunked = [self.spare_logits(&mut drafts)?, self.tiled.clone()].concat();
        let mut partitioner = Partitioner::new(&self.forward, sizes, self.target).with_chunked(&chunked);
        for draft in &mut drafts {
            self.cut(draft, &mut partitioner, sizes);
        }
        let usual = self.footprint(&drafts).bytes(sizes);
        if !budget.allows(usual) {
            partitioner = Partitioner::new(&self.forward, sizes, self.target).with_chunked(&chunked);
            let cheap: FxHashMap<_, _> = drafts.iter().flat_map(|draft| draft.repeated.iter().copied()).collect();
            for draft in &mut drafts {
                draft.read.clear();
                draft.early.clear();
                draft.demand.needed.truncate(draft.needed.len());
                draft.lenders = self.lenders(&draft.borrowed);
            }
            let (fixed, demand) = (self.footprint(&drafts).bytes(sizes), self.pool(&mut drafts));
            let limit = |least| budget.limit(least + fixed, usual) - fixed;
            let saved = partitioner.cut_within(&self.forward, &demand, limit);
            let reason = |node| match partitioner.reason_to_repeat(&self.forward, node) {
                Reason::CheaperToRecompute if !cheap.contains_key(&node) => Reason::OverBudget,
                reason => reason,
            };
            drafts.iter_mut().for_each(|draft| draft.follow(&self.forward, &saved, reason));
        }
        let footprint = Footprint { is_reduced: !budget.allows(usual), ..self.footprint(&drafts) };
        let mut nodes: Vec<_> = drafts.into_iter().map(|draft| self.finish(draft, &partitioner)).collect();
        for (backward, _) in nodes.iter_mut().filter(|_| footprint.is_reduced) {
            backward.waypoints = waypoints(&backward.recall, usual, sizes, self.target);
        }
        Ok((nodes, footprint))
    }

    /// Finds the logits that no node need save, and gives all that is as large as they are.
    fn spare_logits(&mut self, drafts: &mut [Draft]) -> Result<Vec<Value>, CompileError> {
        let mut chunked = Vec::new();
        for head in &find_heads(&self.forward, self.target) {
            let is_large = |&value: &Value| head.is_large(self.merged.copy_of(value));
            let mut holders = drafts.iter_mut().filter(|draft| draft.originals.values().any(is_large));
            let (Some(draft), None) = (holders.next(), holders.next()) else { continue };
            let in_forward = |value| self.merged.copy_of(draft.originals[&value]);
            let logits = Logits { head, region: &draft.region.graph, in_forward: &in_forward, target: self.target };
            if !logits.are_private(&draft.joint) || !logits.can_be_recomputed(&draft.joint) {
                continue;
            }
            chunked.extend(head.large_values());
            if let Some((early, gradients)) = logits.add_early_gradients(&mut self.forward)? {
                draft.early.push(early);
                draft.demand.needed.extend(gradients);
            }
        }
        Ok(chunked)
    }

    /// Chooses the quickest cut that reads no small tensor of the caller's where eager would not check it.
    fn cut(&self, draft: &mut Draft, partitioner: &mut Partitioner, sizes: &Bindings) {
        loop {
            let saved = partitioner.cut(&self.forward, &draft.demand);
            draft.follow(&self.forward, &saved, |node| partitioner.reason_to_repeat(&self.forward, node));
            let repeated = draft.repeated.iter().map(|&(node, _)| &self.forward.nodes[node].call);
            let is_small = |value: &&Value| bytes(self.forward.ty(**value), sizes) <= SMALL_BYTES;
            let lent =
                draft.read.iter().filter(is_small).filter_map(|value| Some((*value, *draft.lenders.get(value)?)));
            let unguarded = unguarded_reads(&draft.region, &draft.eager, &draft.demand.needed, repeated, lent);
            if unguarded.is_empty() {
                return;
            }
            for value in &unguarded {
                draft.lenders.remove(value);
                draft.demand.borrowed.remove(value);
            }
        }
    }

    /// As [`Self::backwards`], where each node saves the very values that eager does.
    pub fn backwards_as_eager(&mut self, segments: &[Segment]) -> Result<Vec<(Backward, Saved)>, CompileError> {
        let partitioner = Partitioner::new(&self.forward, &Bindings::default(), self.target);
        let backward = |segment| {
            let mut draft = self.draft(segment)?;
            draft.read = draft.demand.needed.clone();
            draft.read.sort();
            draft.read.dedup();
            Ok(self.finish(draft, &partitioner))
        };
        segments.iter().map(backward).collect()
    }

    fn draft(&self, segment: &Segment) -> Result<Draft, CompileError> {
        let (region, originals) = self.region_of(segment);
        let joint = widest_joint(&region)?;
        let needed: Vec<Value> = joint.needed.iter().map(|value| originals[value]).collect();

        let buffers = joint.buffers.iter().map(|buffer| self.buffer(segment, originals[&buffer.original]));
        let buffers = buffers.collect::<Result<_, _>>()?;
        let held = joint.formulas.iter().flat_map(|formula| &formula.held);
        let checked: Vec<Value> = joint.needed.iter().chain(held).map(|value| originals[value]).collect();
        let borrowed = self.borrowed(segment.nodes.iter().map(|&node| &self.graph.nodes[node]), &checked);
        let merged = |value: &Value| self.merged.copy_of(*value);
        let (lenders, eager) = (self.lenders(&borrowed), self.eager_nodes(segment, &joint, &originals));
        let cost = |node| joint.backward.binary_search(&node).is_ok().then(|| firesteel_ops::cost(&joint.graph, node));
        let in_memory = read_by_libraries(&joint.graph, cost);
        let in_memory = joint.needed.iter().zip(&needed).filter(|&(&value, _)| in_memory.contains(value));
        let compared = joint.compared();
        let compared = joint.needed.iter().zip(&needed).filter(|(value, _)| compared.contains(value));
        let demand = Demand {
            needed: needed.iter().map(merged).collect(),
            in_memory: in_memory.map(|(_, value)| merged(value)).collect(),
            borrowed: lenders.keys().copied().collect(),
            compared: compared.map(|(_, value)| merged(value)).collect(),
        };
        let (watched, early, read, repeated) = (self.watched(&checked), Vec::new(), Vec::new(), Vec::new());
        Ok(Draft {
            region,
            originals,
            joint,
            needed,
            eager,
            buffers,
            watched,
            borrowed,
            lenders,
            demand,
            early,
            read,
            repeated,
        })
    }

    fn lenders(&self, borrowed: &[(Value, Slot)]) -> FxHashMap<Value, Slot> {
        borrowed.iter().map(|&(value, slot)| (self.merged.copy_of(value), slot)).collect()
    }

    fn eager_nodes(&self, segment: &Segment, joint: &Joint, originals: &FxHashMap<Value, Value>) -> EagerNodes {
        let mut eager = EagerNodes::default();
        for Formula { node, reads, held, .. } in &joint.formulas {
            let operator = &self.graph.nodes[segment.nodes[node.index()]];
            let saved: Vec<Value> = reads.iter().chain(held).map(|value| originals[value]).collect();
            if operator.checkpointed {
                // Hooks get only the region's inputs, and which tensors those are no longer shows.
                let operands = operator.call.operands().into_iter().map(|&operand| &self.graph.values[operand]);
                let activations = operands.filter(|operand| operand.requires_grad && operand.ty.rank() > 0);
                eager.kinds.extend(activations.map(|operand| Kind::of(&operand.ty.densified())));
            } else {
                eager.kinds.extend(saved.iter().map(|&value| Kind::of(self.graph.ty(value))));
            }
            let saves = !saved.is_empty() || saves_a_number(&operator.call);
            if saves || operator.checkpointed {
                eager.nodes.push(EagerNode {
                    node: *node,
                    saves,
                    needs: reads.iter().filter_map(|value| joint.needed.binary_search(value).ok()).collect(),
                    borrows: self.borrowed([operator], &saved).into_iter().map(|(_, slot)| slot).collect(),
                    watches: self.watched(&saved).into_iter().map(Slot::at).collect(),
                });
            }
        }
        eager.is_hidden = segment.outputs.iter().map(|&output| self.roles[output] == Role::Hidden).collect();
        eager
    }

    /// What all nodes ask together. Each is lent the arguments that any borrows, and the results that earlier ones do.
    fn pool(&self, drafts: &mut [Draft]) -> Demand {
        let mut first_readers: FxHashMap<Value, usize> = FxHashMap::default();
        for (at, draft) in drafts.iter().enumerate() {
            let mut pending = draft.demand.needed.clone();
            while let Some(value) = pending.pop() {
                first_readers.entry(value).or_insert_with(|| {
                    let node = self.forward.values[value].node;
                    pending.extend(node.into_iter().flat_map(|node| self.forward.nodes[node].call.operands()));
                    at
                });
            }
        }
        let (mut all, mut lenders) = (Demand::default(), FxHashMap::default());
        for (at, draft) in drafts.iter().enumerate() {
            // A node that held the result of a later one would keep itself alive.
            let is_in_time = |value: &Value| first_readers.get(value).is_some_and(|&first| first >= at);
            let lent = draft.lenders.iter().filter(|(value, slot)| !self.is_result(**slot) || is_in_time(value));
            lent.for_each(|(&value, &slot)| _ = lenders.entry(value).or_insert(slot));
            all.needed.extend(&draft.demand.needed);
            all.in_memory.extend(&draft.demand.in_memory);
            all.compared.extend(&draft.demand.compared);
        }
        all.borrowed = lenders.keys().copied().collect();
        for draft in drafts {
            lenders.iter().for_each(|(&value, &slot)| _ = draft.lenders.entry(value).or_insert(slot));
            draft.demand.borrowed.extend(&all.borrowed);
        }
        all
    }

    fn is_result(&self, slot: Slot) -> bool {
        slot >= Slot::at(self.arguments)
    }

    fn footprint(&self, drafts: &[Draft]) -> Footprint {
        let (mut results, mut values, mut types) = (FxHashSet::default(), FxHashSet::default(), Vec::new());
        for draft in drafts {
            let lent = draft.borrowed.iter().filter(|&&(_, slot)| self.is_result(slot) && results.insert(slot));
            types.extend(lent.map(|&(value, _)| self.graph.ty(value).clone()));
            let own = draft.read.iter().filter(|value| !draft.lenders.contains_key(value) && values.insert(**value));
            types.extend(own.map(|&value| self.forward.ty(value).clone()));
        }
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort();
        Footprint { types, values, is_reduced: false }
    }

    fn finish(&mut self, draft: Draft, partitioner: &Partitioner) -> (Backward, Saved) {
        let Draft {
            region,
            originals,
            joint,
            needed,
            eager,
            buffers,
            watched,
            borrowed,
            lenders,
            demand,
            early,
            read,
            repeated,
        } = draft;
        let recall = self.recall(&read, &demand);
        let mut slots = Vec::new();
        for &value in &read {
            slots.push(lenders.get(&value).copied().unwrap_or_else(|| self.further_output(value)));
        }
        let forward = &self.forward;
        let saved = read.iter().zip(&slots);
        let saved =
            saved.map(|(&value, &slot)| (value, Some(slot), partitioner.reason_to_save(forward, &demand, value)));
        let repeated = repeated.iter().flat_map(|&(node, reason)| {
            forward.nodes[node].call.tensor_results().map(move |&result| (result, None, reason))
        });
        let mut decisions: Vec<_> =
            saved.chain(repeated).map(|(v, slot, why)| decision(forward, v, slot, why)).collect();

        let mut positions: FxHashMap<Slot, usize> = slots.iter().copied().zip(0..).collect();
        for &(value, slot) in &borrowed {
            positions.entry(slot).or_insert_with(|| {
                decisions.push(decision(self.graph, value, Some(slot), Reason::Borrowed));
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
        let saved = Saved { slots, buffers, watched };
        let feels_autocast = joint.backward.iter().any(|&node| is_single_precision_product(&joint.graph, node));
        let private: Vec<_> = (0..read.len()).filter(|&at| !lenders.contains_key(&read[at])).collect();
        let viewed = |&value: &Value| {
            let call = &self.forward.nodes[self.forward.values[value].node?].call;
            firesteel_ops::facts(call.op).shares_memory().then(|| *call.operands()[0])
        };
        let early_gradients = demand.needed[needed.len()..].iter();
        let early_gradients: Vec<_> = early_gradients.flat_map(|&it| std::iter::successors(Some(it), viewed)).collect();
        let saved_by_eager: FxHashSet<Value> = self.lenders(&borrowed).into_keys().chain(demand.needed).collect();
        let is_unsaved_argument =
            |value: &Value| self.forward.values[*value].node.is_none() && !saved_by_eager.contains(value);
        let copies = private
            .iter()
            .copied()
            .filter(|&at| is_unsaved_argument(&read[at]) || early_gradients.contains(&read[at]))
            .collect();
        let is_ordered = |&node: &NodeId| joint.graph.nodes[node].call.effect == Effect::Ordered;
        let backward = Backward {
            has_effects: !joint.buffers.is_empty() || joint.backward.iter().any(is_ordered),
            needed: joint.needed,
            waypoints: Vec::new(),
            substitute: None,
            holders: region.inputs.iter().map(|input| self.holder(originals[input])).collect(),
            returns: Vec::new(),
            operands: Default::default(),
            region,
            recall,
            early,
            recalled,
            eager: EagerNodes { positions, ..eager },
            feels_autocast,
            calls_custom_operator: joint.backward.iter().any(|&node| is_custom(&joint.graph.nodes[node].call)),
            private,
            copies,
            decisions,
        };
        (backward, saved)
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
    fn borrowed(&self, operators: impl IntoIterator<Item = &'a Node>, needed: &[Value]) -> Vec<(Value, Slot)> {
        let regions = operators.into_iter().filter(|node| node.checkpointed);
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
        let at = match call.op {
            builtin::custom => call.tensor_results().position(|&result| result == value)?,
            op => firesteel_ops::facts(op).shares_memory().then_some(0)?,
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

impl Draft {
    /// Walks from what is needed back to the values of `saved`, which is sorted, and notes what lies on the way.
    fn follow(&mut self, forward: &Graph, saved: &[Value], reason: impl Fn(NodeId) -> Reason) {
        let (mut pending, mut seen, mut nodes) =
            (self.demand.needed.clone(), FxHashSet::default(), FxHashSet::default());
        self.read.clear();
        while let Some(value) = pending.pop() {
            match forward.values[value].node.filter(|_| saved.binary_search(&value).is_err()) {
                Some(node) if nodes.insert(node) => pending.extend(forward.nodes[node].call.operands()),
                None if seen.insert(value) => self.read.push(value),
                _ => {}
            }
        }
        self.read.sort();
        self.repeated = nodes.into_iter().map(|node| (node, reason(node))).collect();
        self.repeated.sort_by_key(|&(node, _)| node);
    }
}

fn decision(graph: &Graph, value: Value, slot: Option<Slot>, mut reason: Reason) -> Decision {
    let mut call = graph.values[value].node.map(|node| &graph.nodes[node].call);
    if let Some((body, node)) = call.and_then(|call| maker_in_body(call, value)) {
        call = Some(&body.nodes[node].call);
        // The body's own cut has chosen it.
        if reason == Reason::Expensive && firesteel_ops::cost(body, node) != firesteel_ops::Cost::Library {
            reason = Reason::CheaperToSave;
        }
    }
    let (op, loc) = (call.map(|call| call.op), call.map(|call| call.loc.clone()).unwrap_or_default());
    Decision { op, ty: graph.ty(value).clone(), loc, slot, reason }
}

/// If `call` invokes a body, such as a repeated layer: that body, and the node in it that computes `result`.
fn maker_in_body(call: &Call<Value>, result: Value) -> Option<(&Graph, NodeId)> {
    let body: &Graph = call.regions().next().filter(|_| call.op == builtin::invoke)?.get().ok()?;
    let mut node = body.values[body.outputs[call.tensor_results().position(|&it| it == result)?]].node?;
    while firesteel_ops::cost(body, node) == firesteel_ops::Cost::View {
        node = body.values[**body.nodes[node].call.operands().first()?].node?;
    }
    Some((body, node))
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
    matches!(call.op, aten::mm | aten::bmm | aten::addmm | aten::baddbmm)
        && call.tensor_results().any(|&result| graph.ty(result).dtype == DType::F32)
}

/// See [`Saver::final_contents`].
fn final_contents(graph: &Graph, boundary: &Boundary, roles: &Roles) -> FxHashMap<Value, usize> {
    let tracked = boundary.writes.iter().filter_map(|write| Some((graph.outputs[write.history?], write.argument)));
    let untracked = graph.overwrites.iter().filter_map(|&(input, value)| match roles[graph.inputs[input]] {
        Role::Argument(at) => Some((value, at)),
        _ => None,
    });
    let is_its_own = |&(value, _): &(Value, usize)| matches!(roles[value], Role::Hidden | Role::Written { .. });
    let with_parts = |(value, at)| parts_of(graph, value).into_iter().map(move |part| (part, at));
    let mut contents: FxHashMap<_, _> = tracked.chain(untracked).flat_map(with_parts).filter(is_its_own).collect();
    // A write may move the version and leave the contents, as `x.copy_(x)` does.
    let replaced: FxHashSet<_> = graph.overwrites.iter().map(|&(at, _)| graph.inputs[at]).collect();
    for write in boundary.writes.iter().filter(|write| write.history.is_none()) {
        if let Argument::Tensor { input, .. } = boundary.arguments[write.argument]
            && !replaced.contains(&input)
        {
            contents.insert(input, write.argument);
        }
    }
    contents
}

/// `contents`, and what in-place operators on views have left in it.
fn parts_of(graph: &Graph, contents: Value) -> FxHashSet<Value> {
    let (mut parts, mut pending) = (FxHashSet::default(), vec![contents]);
    while let Some(value) = pending.pop() {
        let call = graph.values[value].node.filter(|_| parts.insert(value)).map(|node| &graph.nodes[node].call);
        let scatters = [aten::select_scatter, aten::slice_scatter, aten::diagonal_scatter, aten::as_strided_scatter];
        if let Some(call) = call.filter(|it| scatters.contains(&it.op) || firesteel_ops::facts(it.op).shares_memory()) {
            pending.extend(call.operands());
        }
    }
    parts.insert(contents);
    parts
}

fn is_custom(call: &Call<Value>) -> bool {
    call.effect == Effect::Ordered && !(call.op.is_aten() || call.op.is_builtin() || call.op.is_collective())
}
