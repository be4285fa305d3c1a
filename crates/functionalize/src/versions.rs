//! Follows eager's version counters, to find the operands and results that its backward would refuse as stale.

use cranelift_entity::SecondaryMap;
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::trace::Tensor;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::aliases::Aliases;

pub struct Versions<'a> {
    aliases: &'a Aliases<'a>,
    counts: SecondaryMap<Tensor, u32>,
    uses: Vec<Use>,
    /// The targets of in-place operators. Eager clones one if its gradient needs the old value.
    cloned: FxHashSet<(NodeId, Tensor)>,
    /// The results of in-place operators, each with its target and the version that it gave it.
    stored: FxHashMap<Tensor, (Tensor, u32)>,
}

/// An operand or a result, which eager may have saved at this version.
struct Use {
    node: NodeId,
    value: Value,
    tensor: Tensor,
    version: u32,
}

impl<'a> Versions<'a> {
    pub fn new(aliases: &'a Aliases<'a>) -> Self {
        let (counts, uses, cloned, stored) = Default::default();
        Self { aliases, counts, uses, cloned, stored }
    }

    pub fn of(&self, tensor: Tensor) -> u32 {
        self.counts[self.aliases[tensor].counter]
    }

    pub fn bump(&mut self, tensor: Tensor) {
        self.counts[self.aliases[tensor].counter] += 1;
    }

    pub fn note_use(&mut self, node: NodeId, tensor: Tensor, value: Value) {
        self.uses.push(Use { node, value, tensor, version: self.of(tensor) });
    }

    /// Notes that eager ran `node` in place, so that its `result` is `target` as it is now.
    pub fn note_in_place(&mut self, node: NodeId, result: Tensor, target: Tensor) {
        self.cloned.insert((node, target));
        self.stored.insert(result, (target, self.of(target)));
    }

    pub fn mark_stale(&self, graph: &mut Graph) {
        let mut marked = FxHashSet::default();
        for &Use { node, value, tensor, version } in &self.uses {
            let (holder, version) = self.stored.get(&tensor).copied().unwrap_or((tensor, version));
            if self.of(holder) != version && !self.cloned.contains(&(node, tensor)) && marked.insert((node, value)) {
                graph.nodes[node].stale.push(value);
            }
        }
    }
}
