//! The call plan: what happens between the end of the forward and the return to the caller, as data.

pub mod delegate;
pub mod origin;
pub mod segment;

use std::fmt;

use cranelift_entity::{EntityRef, SecondaryMap};
use firesteel_ir::boundary::{Argument, ArgumentWrite, Boundary, Source, Visible};
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, OpId, SourceLoc, TensorType, aten};
use rustc_hash::FxHashMap;

use crate::partition::saving::Saved;
use crate::plan::segment::{Role, Roles, Segment, is_leaf};
use crate::slot::Slot;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CallPlan {
    /// Those that make tensors put them in the next free slots.
    pub actions: Vec<Action>,
    pub outputs: Vec<Arg<Slot>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Moves a version counter.
    Bump {
        tensor: Slot,
        by: u32,
    },
    /// Makes a tensor that has this type's sizes and no memory to speak of, for gradients to pass through.
    StandIn(TensorType),
    /// Makes a leaf of a tensor.
    RequireGrad(Slot),
    Attach(Attachment),
    /// Calls an ATen operator under autograd, and keeps the first `results` tensors that it makes.
    Replay {
        call: Call<Slot>,
        results: usize,
        grad_enabled: bool,
    },
    /// Gives an argument the storage and metadata of a tensor, whose place it then takes.
    Rebind {
        argument: Slot,
        to: Slot,
    },
}

/// Makes one autograd node the history of `outputs`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    /// A position in [`crate::Prepared::backwards`].
    pub backward: usize,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub saved: Vec<Slot>,
    /// Arguments that the backward writes to. The node holds them with no check of their versions.
    pub buffers: Vec<Slot>,
    /// Arguments whose versions must stay as the call leaves them, each with how far it has yet to move.
    pub watched: Vec<(Slot, u32)>,
    /// The relay of its [origin](crate::Origin), which takes the place of each input whose gradient it returns.
    pub relay: Option<Slot>,
}

pub fn plan(
    graph: &Graph,
    boundary: &Boundary,
    roles: &Roles,
    segments: &[Segment],
    saved: Vec<Saved>,
    forward_outputs: usize,
) -> CallPlan {
    let mut planner = Planner {
        graph,
        boundary,
        roles,
        actions: Vec::new(),
        slots: boundary.arguments.len() + forward_outputs,
        unwritten: boundary.writes.iter().filter(|write| write.history.is_some()).map(|w| (w.argument, w)).collect(),
        last_readers: FxHashMap::default(),
        attached: 0,
        stand_ins: FxHashMap::default(),
        visible: SecondaryMap::new(),
        counters: boundary.counters.iter().copied().collect(),
        spare_views: FxHashMap::default(),
    };
    for (at, segment) in segments.iter().enumerate() {
        planner.last_readers.extend(segment.inputs.iter().map(|&input| (input, at)));
    }
    for tensor in boundary.visible.values() {
        if let Source::View { call, result, grad_enabled } = &tensor.source {
            let spare = planner.spare_views.entry((call, *grad_enabled)).or_default();
            spare.resize(spare.len().max(result + 1), None);
        }
    }
    planner.settle_results();
    planner.make_early_views(segments);
    for (segment, saved) in segments.iter().zip(saved) {
        planner.attach(segment, saved);
    }
    boundary.writes.iter().for_each(|write| planner.write(write.argument));
    let outputs = boundary.outputs.iter().map(|output| output.map(&mut |&tensor| planner.visible(tensor))).collect();
    let rebound: Vec<_> = boundary.rebound.iter().map(|&(at, to)| (Slot::at(at), planner.visible(to))).collect();
    planner.actions.extend(rebound.into_iter().map(|(argument, to)| Action::Rebind { argument, to }));
    CallPlan { actions: planner.actions, outputs }
}

struct Planner<'a> {
    graph: &'a Graph,
    boundary: &'a Boundary,
    roles: &'a Roles,
    actions: Vec<Action>,
    slots: usize,
    /// The writes that autograd has yet to see, by argument. Each waits until something needs its result.
    unwritten: FxHashMap<usize, &'a ArgumentWrite>,
    /// For each input of a segment, the last such segment.
    last_readers: FxHashMap<Value, usize>,
    attached: usize,
    /// Tensors that carry the history of values which no tensor of the caller's has.
    stand_ins: FxHashMap<Value, Slot>,
    visible: SecondaryMap<Visible, Option<Slot>>,
    counters: FxHashMap<Visible, u32>,
    /// For each view operator and each of its results up to the last that is visible, a tensor that is not yet taken.
    spare_views: FxHashMap<(&'a Call<Visible>, bool), Vec<Option<Slot>>>,
}

impl<'a> Planner<'a> {
    fn output(&self, position: usize) -> Slot {
        Slot::at(self.boundary.arguments.len() + position)
    }

    /// Adds an action that makes `results` tensors, and gives the first.
    fn make(&mut self, action: Action, results: usize) -> Slot {
        self.actions.push(action);
        self.slots += results;
        Slot::at(self.slots - results)
    }

    fn bump(&mut self, tensor: Slot, by: u32) {
        self.actions.extend((by > 0).then_some(Action::Bump { tensor, by }));
    }

    /// Moves version counters before any node notes them, and makes the leaves.
    fn settle_results(&mut self) {
        for write in self.boundary.writes.iter().filter(|write| write.history.is_none()) {
            self.bump(Slot::at(write.argument), write.versions);
        }
        for tensor in self.boundary.visible.values() {
            if let Source::Result { output, version } = tensor.source {
                self.bump(self.output(output), version);
            }
        }
        for (output, &value) in self.graph.outputs.iter().enumerate() {
            self.actions.extend(is_leaf(self.graph, value).then_some(Action::RequireGrad(self.output(output))));
        }
    }

    /// The engine runs the latest node first, and a sum of gradients takes the layout of the first to arrive. So a view
    /// of an argument that one of our nodes reads afterwards is made before those are.
    fn make_early_views(&mut self, segments: &[Segment]) {
        let (graph, boundary) = (self.graph, self.boundary);
        if !boundary.writes.is_empty() {
            return;
        }
        let mut last_reader: SecondaryMap<Value, Option<NodeId>> = SecondaryMap::new();
        for &id in segments.iter().flat_map(|segment| &segment.nodes) {
            for &operand in graph.nodes[id].call.operands() {
                last_reader[operand] = last_reader[operand].max(Some(id));
            }
        }
        let mut inputs: SecondaryMap<Visible, Option<Value>> = SecondaryMap::new();
        for (id, tensor) in &boundary.visible {
            inputs[id] = match &tensor.source {
                &Source::Argument(at) if let Argument::Tensor { input, .. } = boundary.arguments[at] => Some(input),
                Source::View { call, .. } => call.operands().first().and_then(|&&base| inputs[base]),
                _ => None,
            };
            let made =
                tensor.value.filter(|&value| graph.values[value].requires_grad).and_then(|v| graph.values[v].node);
            if made.is_some() && inputs[id].is_some_and(|input| made < last_reader[input]) {
                self.visible(id);
            }
        }
    }

    fn attach(&mut self, segment: &Segment, Saved { slots: saved, buffers, watched }: Saved) {
        // First those that may cause a write, which moves the old history of an argument to a stand-in.
        segment.inputs.iter().for_each(|&input| _ = self.tensor_for(input));
        let inputs = segment.inputs.iter().map(|&input| self.tensor_for(input)).collect();
        let outputs = segment.outputs.iter().map(|&value| match self.roles[value] {
            Role::Output(output) | Role::Written { output, .. } => self.output(output),
            _ => self.stand_in(value),
        });
        let outputs = outputs.collect();
        let pending = |argument| self.unwritten.get(&argument).map_or(0, |write| write.versions.max(1));
        let watched = watched.into_iter().map(|argument| (Slot::at(argument), pending(argument))).collect();
        self.actions.push(Action::Attach(Attachment {
            backward: self.attached,
            inputs,
            outputs,
            saved,
            buffers,
            watched,
            relay: None,
        }));
        self.attached += 1;
    }

    fn stand_in(&mut self, value: Value) -> Slot {
        let slot = self.make(Action::StandIn(self.graph.ty(value).clone()), 1);
        self.stand_ins.insert(value, slot);
        slot
    }

    /// The tensor that has the history of `value`.
    fn tensor_for(&mut self, value: Value) -> Slot {
        if let Some(&slot) = self.stand_ins.get(&value) {
            return slot;
        }
        match self.roles[value] {
            Role::Argument(argument) => Slot::at(argument),
            Role::Output(output) => self.output(output),
            Role::Written { argument, .. } => {
                self.write(argument);
                Slot::at(argument)
            }
            Role::View(view) => self.visible(view),
            // No segment defines it, so it is a leaf.
            Role::Hidden => {
                let leaf = self.stand_in(value);
                self.actions.push(Action::RequireGrad(leaf));
                leaf
            }
        }
    }

    /// Copies an argument's new contents into it under autograd, unless that is done.
    fn write(&mut self, argument: usize) {
        let Some(&ArgumentWrite { history: Some(output), versions, .. }) = self.unwritten.remove(&argument) else {
            return;
        };
        let replay = |op: OpId, operands: &[Slot], results| {
            let call = Call::new(op, operands.iter().copied().map(Arg::Tensor).collect(), SourceLoc::default());
            Action::Replay { call, results, grad_enabled: true }
        };
        let target = Slot::at(argument);
        if let Argument::Tensor { input, .. } = self.boundary.arguments[argument]
            && self.last_readers.get(&input).is_some_and(|&reader| reader >= self.attached)
        {
            let old = self.make(replay(aten::clone, &[target], 1), 1);
            self.stand_ins.insert(input, old);
        }
        self.actions.push(replay(aten::copy_, &[target, self.output(output)], 0));
        self.bump(target, versions.saturating_sub(1));
    }

    /// The slot of a visible tensor, which is made now if it is a view that nothing needed before.
    fn visible(&mut self, tensor: Visible) -> Slot {
        let boundary = self.boundary;
        let mut pending = vec![tensor];
        while let Some(&next) = pending.last() {
            let slot = match &boundary.visible[next].source {
                _ if let Some(slot) = self.visible[next] => slot,
                &Source::Argument(argument) => {
                    self.write(argument);
                    Slot::at(argument)
                }
                &Source::Result { output, .. } => self.output(output),
                Source::View { call, grad_enabled, .. } if let Some(result) = self.transposed_back(call) => {
                    let alias = Call::new(aten::alias, vec![Arg::Tensor(self.output(result))], call.loc.clone());
                    let view = self.make(Action::Replay { call: alias, results: 1, grad_enabled: *grad_enabled }, 1);
                    self.bump(view, self.counters.get(&next).copied().unwrap_or(0));
                    view
                }
                Source::View { call, result, grad_enabled } => {
                    if let Some(&base) = call.operands().into_iter().find(|&&base| self.visible[base].is_none()) {
                        pending.push(base);
                        continue;
                    }
                    let view = self.replay(call, *result, *grad_enabled);
                    self.bump(view, self.counters.get(&next).copied().unwrap_or(0));
                    view
                }
            };
            self.visible[next] = Some(slot);
            pending.pop();
        }
        self.visible[tensor].expect("the loop ends with it")
    }

    /// The output that `view` gives again, if it undoes a transpose of it and autograd follows neither.
    ///
    /// Most gradients of weights that `torch.func` returns are such views.
    fn transposed_back(&self, view: &Call<Visible>) -> Option<usize> {
        let source = |call: &Call<Visible>| call.operands().first().map(|&&base| &self.boundary.visible[base].source);
        let Some(Source::View { call: first, grad_enabled: true, .. }) = source(view) else { return None };
        let Some(&Source::Result { output, .. }) = source(first) else { return None };
        let (dims, first_dims) = (&view.args[1..], &first.args[1..]);
        let are_inverse = matches!(view.op, aten::t | aten::transpose::int)
            && view.op == first.op
            && (dims == first_dims || dims.iter().eq(first_dims.iter().rev()));
        (are_inverse && !self.graph.values[self.graph.outputs[output]].requires_grad).then_some(output)
    }

    /// A result of a view operator. The pieces of one split come from one call, but no object is given out twice.
    fn replay(&mut self, view: &'a Call<Visible>, result: usize, grad_enabled: bool) -> Slot {
        let spare = self.spare_views.entry((view, grad_enabled)).or_default();
        if let Some(slot) = spare.get_mut(result).and_then(Option::take) {
            return slot;
        }
        let results = spare.len();
        let call = view.with_operands(|&base| self.visible[base].expect("bases come first"));
        let first = self.make(Action::Replay { call, results, grad_enabled }, results).index();
        let others = (0..results).map(|at| (at != result).then(|| Slot::at(first + at)));
        self.spare_views.insert((view, grad_enabled), others.collect());
        Slot::at(first + result)
    }
}

/// One action a line, for logs and tests.
impl fmt::Display for CallPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.actions.iter().try_for_each(|action| writeln!(f, "{action}"))?;
        let mut returned = Vec::new();
        self.outputs.iter().for_each(|output| _ = output.map(&mut |&slot| returned.push(slot)));
        writeln!(f, "return {returned:?}")
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bump { tensor, by } => write!(f, "bump {tensor} by {by}"),
            Self::StandIn(ty) => write!(f, "stand in for {ty}"),
            Self::RequireGrad(tensor) => write!(f, "require grad of {tensor}"),
            Self::Attach(Attachment { backward, inputs, outputs, saved, buffers, .. }) => {
                write!(f, "node {backward} from {inputs:?} to {outputs:?} saves {saved:?}")?;
                if buffers.is_empty() { Ok(()) } else { write!(f, " writes {buffers:?}") }
            }
            Self::Replay { call, grad_enabled, .. } => {
                write!(
                    f,
                    "replay {} on {:?}{}",
                    call.op,
                    call.operands(),
                    if *grad_enabled { "" } else { " without grad" }
                )
            }
            Self::Rebind { argument, to } => write!(f, "rebind {argument} to {to}"),
        }
    }
}
