//! Follows eager's version counters, to find what the program overwrites after eager may have saved it.

use cranelift_entity::SecondaryMap;
use firesteel_ir::Call;
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::trace::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::aliases::Aliases;

/// How many writes are looked over, to find that none of them touched a tensor.
const MOST_BYPASSED: usize = 64;

pub struct Versions<'a> {
    aliases: &'a Aliases<'a>,
    /// By counter.
    counts: SecondaryMap<Tensor, u32>,
    /// By root: the targets of the writes to its storage, whichever counter they moved.
    writes: SecondaryMap<Tensor, Vec<Tensor>>,
    uses: Vec<Use>,
    /// The targets of in-place operators. Eager clones one if its gradient needs the old value.
    cloned: FxHashSet<(NodeId, Tensor)>,
    /// The results of in-place operators, each with the state that it left its target in.
    stored: FxHashMap<Tensor, State>,
}

/// An operand or a result, as eager may have saved it.
struct Use {
    node: NodeId,
    value: Value,
    state: State,
}

#[derive(Clone, Copy)]
struct State {
    tensor: Tensor,
    version: u32,
    writes: usize,
}

impl<'a> Versions<'a> {
    pub fn new(aliases: &'a Aliases<'a>) -> Self {
        let (counts, writes, uses, cloned, stored) = Default::default();
        Self { aliases, counts, writes, uses, cloned, stored }
    }

    pub fn of(&self, tensor: Tensor) -> u32 {
        self.counts[self.aliases[tensor].counter]
    }

    pub fn bump(&mut self, tensor: Tensor) {
        self.counts[self.aliases[tensor].counter] += 1;
        self.note_silent_write(tensor);
    }

    pub fn note_silent_write(&mut self, tensor: Tensor) {
        self.writes[self.aliases[tensor].root].push(tensor);
    }

    /// Notes the operands and results of `call`, which became `node`. A checkpointed call saves none of them.
    pub fn note_call(&mut self, call: &Call<Tensor>, node: NodeId, graph: &Graph) {
        let pure = &graph.nodes[node].call;
        if graph.nodes[node].checkpointed || !pure.tensor_results().any(|&value| graph.values[value].requires_grad) {
            return;
        }
        let operands = call.operands().into_iter().zip(pure.operands());
        for (&tensor, &value) in operands.chain(call.tensor_results().zip(pure.tensor_results())) {
            self.uses.push(Use { node, value, state: self.state(tensor) });
        }
    }

    /// Notes that eager ran `node` in place, so that its `result` is `target` as it is now.
    pub fn note_in_place(&mut self, node: NodeId, result: Tensor, target: Tensor) {
        self.cloned.insert((node, target));
        self.stored.insert(result, self.state(target));
    }

    /// Fills in each node's `stale` and `altered`.
    pub fn mark_overwritten(&mut self, graph: &mut Graph) {
        let mut marked = FxHashSet::default();
        for &Use { node, value, state } in &self.uses {
            // Only the first use is the target: `x.mul_(x)` also saves `x` as it is.
            if self.cloned.remove(&(node, state.tensor)) {
                continue;
            }
            let then = self.stored.get(&state.tensor).unwrap_or(&state);
            let list = match &mut graph.nodes[node] {
                node if self.of(then.tensor) != then.version => &mut node.stale,
                node if self.may_change_unnoticed(then) => &mut node.altered,
                _ => continue,
            };
            list.extend(marked.insert((node, value)).then_some(value));
        }
    }

    /// Whether the program or its caller may write to the tensor after `then`, through another counter.
    fn may_change_unnoticed(&self, then: &State) -> bool {
        let since = &self.writes[self.aliases[then.tensor].root][then.writes..];
        let is_apart = |&target: &Tensor| self.aliases.are_apart(then.tensor, target);
        since.len() > MOST_BYPASSED || !since.iter().all(is_apart) || self.aliases.is_unguarded(then.tensor)
    }

    fn state(&self, tensor: Tensor) -> State {
        State { tensor, version: self.of(tensor), writes: self.writes[self.aliases[tensor].root].len() }
    }
}
