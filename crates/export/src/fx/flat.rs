//! A function on wrapper subclasses, traced down to the plain tensors inside them, and what it saves for its backward.
//!
//! Unlike a joint graph it writes in place, and its backward is not known yet. So the cut is one from which all that
//! eager saves can be computed again, which holds for any tangents.

use std::collections::{BTreeMap, BTreeSet};

use firesteel_autograd::Budget;
use firesteel_autograd::outline::{self, Kind, Outline, Policy};

use super::partition::{Half, kind};
use super::{Gives, Graph};

/// Equal for tensors that share memory.
pub type Storage = u64;

/// What the front end knows of a node's result.
#[derive(Clone, Default)]
pub struct Memory {
    pub storages: Vec<Storage>,
    /// Those of its whole storage. `None` if it cannot be saved, as a tuple cannot.
    pub bytes: Option<u64>,
    /// Whether a copy would have its strides and its offset.
    pub may_copy: bool,
}

pub struct FlatGraph {
    pub graph: Graph,
    memory: Vec<Memory>,
    last_writers: BTreeMap<Storage, usize>,
}

/// What eager saves for one autograd node.
pub struct Needs {
    pub wanted: Vec<usize>,
    /// The storages that the caller may therefore not overwrite.
    pub kept: BTreeSet<Storage>,
}

pub struct Saving {
    /// For each autograd node, what it saves, numbers first, and how it gets the wanted values from that.
    pub recipes: Vec<Half>,
    /// The arguments of which a copy is saved, because the caller may overwrite them.
    pub copied: Vec<usize>,
    /// A node for each storage that counts against the budget.
    pub counted: Vec<usize>,
}

impl FlatGraph {
    pub fn new(graph: Graph, memory: Vec<Memory>) -> Self {
        let mut last_writers = BTreeMap::new();
        for (at, node) in graph.nodes.iter().enumerate() {
            let written = node.writes().into_iter().flat_map(|operand| &memory[operand].storages);
            last_writers.extend(written.map(|&storage| (storage, at)));
        }
        Self { graph, memory, last_writers }
    }

    pub fn last_writer(&self, storage: Storage) -> Option<usize> {
        self.last_writers.get(&storage).copied()
    }

    /// The nodes to run, in order. One that is marked as recomputed waits for its first use, so that a backward does
    /// not hold all such values at once.
    pub fn body(&self) -> Vec<usize> {
        let Graph { nodes, results } = &self.graph;
        let may_wait = |at: usize| nodes[at].marks.must_save == Some(false) && self.reads_final_values(at);
        let mut has_run: Vec<_> = nodes.iter().map(|node| node.is_input()).collect();
        let mut body = Vec::new();
        for root in (0..nodes.len()).filter(|&at| !may_wait(at)).chain(results.iter().flatten().copied()) {
            let due = self.graph.ancestors([root], |at| has_run[at]).computed;
            due.iter().for_each(|&at| has_run[at] = true);
            body.extend(due);
        }
        body
    }

    /// A minimum cut within the budget, or else the smallest. The caller gets the first `count` results.
    pub fn saving(&self, count: usize, needs: &[Needs], budget: Budget) -> Saving {
        let Graph { nodes, results } = &self.graph;
        let outputs: Vec<_> = results[..count].iter().flatten().copied().collect();
        let arguments = self.storages(self.graph.matching(|node| node.is_input()));
        let visible = &arguments | &self.storages(outputs.iter().copied());
        let kept: BTreeSet<_> = needs.iter().flat_map(|it| &it.kept).filter(|it| visible.contains(it)).collect();
        let wanted: BTreeSet<_> = needs.iter().flat_map(|it| it.wanted.iter().copied()).collect();
        let is_in = |at: usize, test: &dyn Fn(&Storage) -> bool| self.memory[at].storages.iter().any(test);
        let is_exposed = |at| is_in(at, &|it| visible.contains(it) && !kept.contains(it));
        // Such results are held whatever the cut, since their versions have to be checked.
        let is_held = |at| is_in(at, &|it| kept.contains(it) && !arguments.contains(it));
        let is_copied = |at: usize| nodes[at].is_input() && is_exposed(at) && self.memory[at].may_copy;

        let describe = |at: usize| {
            let is_final = !is_in(at, &|&it| self.last_writer(it) > Some(at));
            let may_save = wanted.contains(&at) || (is_final && (!is_exposed(at) || is_copied(at)));
            let kind = match kind(&self.graph, at) {
                _ if is_copied(at) => Kind::ForeignPrimal,
                kind @ (Kind::Primal | Kind::Number) => kind,
                kind if is_final && self.reads_final_values(at) => kind,
                _ => Kind::Ordered,
            };
            let bytes = self.memory[at].bytes.filter(|_| may_save).map(|bytes| if is_held(at) { 0 } else { bytes });
            outline::Node { kind, operands: nodes[at].operands.clone(), bytes, is_forward: true, policy: Policy::Free }
        };
        let held = self.one_for_each_storage(outputs.iter().copied().filter(|&at| is_held(at)));
        let held_bytes = held.iter().filter_map(|&at| self.memory[at].bytes).sum();
        let demands = wanted.iter().copied().collect();
        let outline = Outline { nodes: (0..nodes.len()).map(describe).collect(), outputs, demands };
        let left = Budget { bytes: budget.bytes.map(|bytes| bytes.saturating_sub(held_bytes)), ..budget };
        let cut: BTreeSet<_> = outline.min_cut(left).into_iter().collect();

        let recipe = |Needs { wanted, kept: own }: &Needs| {
            let mut found = self.graph.ancestors(wanted.iter().copied(), |at| cut.contains(&at));
            // Only a budget is worth forbidding a write that eager allows.
            let is_borrowed = |&at: &usize| is_in(at, &|it| kept.contains(it) && !own.contains(it));
            if budget == Budget::default() && found.used.iter().any(is_borrowed) {
                found = self.graph.ancestors(wanted.iter().copied(), |_| true);
            }
            found.used.sort_by_key(|&at| nodes[at].gives != Gives::Number);
            Half { inputs: found.used, body: found.computed }
        };
        let recipes: Vec<_> = needs.iter().map(recipe).collect();
        let saved: BTreeSet<_> = recipes.iter().flat_map(|recipe| recipe.inputs.iter().copied()).collect();
        let made = saved.iter().copied().filter(|&at| is_copied(at) || !is_in(at, &|it| arguments.contains(it)));
        let counted = self.one_for_each_storage(made.chain(held));
        Saving { recipes, copied: saved.into_iter().filter(|&at| is_copied(at)).collect(), counted }
    }

    /// Whether neither this node nor a later one writes to what it reads, so that it may run at any later time.
    fn reads_final_values(&self, at: usize) -> bool {
        let read = self.storages(self.graph.nodes[at].operands.iter().copied());
        read.into_iter().all(|storage| self.last_writer(storage) < Some(at))
    }

    fn storages(&self, nodes: impl Iterator<Item = usize>) -> BTreeSet<Storage> {
        nodes.flat_map(|at| self.memory[at].storages.iter().copied()).collect()
    }

    fn one_for_each_storage(&self, nodes: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut seen = BTreeSet::new();
        nodes.filter(|&at| self.memory[at].storages.first().is_some_and(|&it| seen.insert(it))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::Node;
    use super::super::tests::{input, method};
    use super::*;

    /// Each node has 1 KiB of its own, but for one that writes to its first operand.
    fn flat(nodes: Vec<Node>) -> FlatGraph {
        let storage = |(at, node): (usize, &Node)| node.writes().first().copied().unwrap_or(at) as Storage;
        let memory = |storage| Memory { storages: vec![storage], bytes: Some(1024), may_copy: true };
        let memory = nodes.iter().enumerate().map(storage).map(memory).collect();
        FlatGraph::new(Graph { results: vec![Some(nodes.len() - 1)], nodes }, memory)
    }

    fn least(graph: &FlatGraph, wanted: &[usize]) -> Saving {
        let needs = Needs { wanted: wanted.into(), kept: graph.storages(wanted.iter().copied()) };
        graph.saving(1, &[needs], Budget { bytes: Some(0), fraction: 1.0 })
    }

    #[test]
    fn an_argument_that_eager_does_not_save_is_copied() {
        let graph = flat(vec![input("x"), method("f", &[0]), method("g", &[0]), method("h", &[1, 2])]);
        let saving = least(&graph, &[1, 2]);
        assert_eq!(
            (&saving.recipes[0].body[..], &saving.copied[..], &saving.counted[..]),
            (&[1, 2][..], &[0][..], &[0][..])
        );
        assert_eq!(least(&graph, &[0, 1, 2]).counted, [0; 0]);
    }

    #[test]
    fn nothing_is_recomputed_from_a_value_that_is_overwritten_later() {
        let calls = [method("f", &[0]), method("g", &[1]), method("add_", &[1, 0]), method("h", &[2, 3])];
        let graph = flat([[input("x")].as_slice(), &calls].concat());
        assert_eq!(least(&graph, &[0, 2, 3]).recipes[0].inputs, [0, 2, 3]);
    }

    #[test]
    fn a_recomputed_value_waits_for_its_first_use() {
        let mut nodes = vec![input("x"), method("f", &[0]), method("g", &[0]), method("h", &[2]), method("i", &[1, 3])];
        nodes[1..3].iter_mut().for_each(|node| node.marks.must_save = Some(false));
        assert_eq!(flat(nodes).body(), [2, 3, 1, 4]);
    }
}
