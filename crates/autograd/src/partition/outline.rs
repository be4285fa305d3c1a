//! Partitions a joint graph that is not ours, of which only an outline is known.
//!
//! Its nodes are in definition order, and each has one result. The operators may be any, and any compiler may run them,
//! so costs go by a few kinds and by bytes. Nothing that draws or has an effect ever runs twice.

use crate::Budget;
use crate::partition::flow::{INFINITE, Network, SINK, SOURCE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Primal,
    /// A primal that the backward may not hold, so that saving it means copying it.
    ForeignPrimal,
    Tangent,
    /// Either half can have it for nothing.
    Constant,
    /// Arithmetic on sizes.
    Number,
    /// A view, or an item of a tuple.
    View,
    Pointwise,
    Reduction,
    /// Reads its operands from memory, and writes its results there.
    Library,
    /// Runs once, in the half that the program gave it to, whether or not it is used.
    Ordered,
}

/// Operators without the tag `pointwise` that a fusing compiler treats as such.
const MOVES: &str = "_to_copy clone copy convert_element_type constant_pad_nd flip repeat tril triu \
    full zeros ones arange iota scalar_tensor fill masked_fill lift_fresh_copy \
    full_like zeros_like ones_like new_full new_zeros new_ones empty empty_like \
    select_scatter slice_scatter index gather gelu gelu_backward threshold_backward";
/// Older versions have no tag for these.
const REDUCTIONS: &str = "sum mean amax amin var std var_mean _softmax _log_softmax";

impl Kind {
    /// That of a family of ATen's or of `prims`, such as `sum`, whose tags say nothing.
    pub fn of_family(name: &str) -> Self {
        let is_among = |names: &str| names.split(' ').any(|listed| listed == name);
        match name {
            _ if is_among(MOVES) => Self::Pointwise,
            _ if is_among(REDUCTIONS) => Self::Reduction,
            _ => Self::Library,
        }
    }
}

/// What a graph says of where eager runs a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hint {
    pub is_forward: Option<bool>,
    /// Whether it picks one result of its operand, and so runs where that does.
    pub is_item: bool,
}

/// What a checkpoint says of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    #[default]
    Free,
    Save,
    Recompute,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub kind: Kind,
    pub operands: Vec<usize>,
    /// `None` for a result that cannot be saved, such as a tuple.
    pub bytes: Option<u64>,
    /// Whether eager runs it in the forward.
    pub is_forward: bool,
    pub policy: Policy,
}

pub struct Outline {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
    /// What the backward gives, and whatever else it must be able to compute.
    pub demands: Vec<usize>,
}

/// How much dearer it is to save from inside a checkpointed region.
const CHECKPOINT_PENALTY: u64 = 1 << 12;
/// Costs are in this many parts of a byte of memory traffic. A pointwise operator takes one for each of its bytes.
const PARTS: u64 = 16;

impl Outline {
    /// Settles which nodes are of the forward. Without hints, they end with the last that an output needs.
    pub fn place(&mut self, hints: &[Hint]) {
        let needed = self.ancestors(&self.outputs, &[]);
        let (last, mut late) = (needed.iter().rposition(|&is_needed| is_needed), Vec::new());
        for (at, hint) in hints.iter().enumerate() {
            let Node { kind, operands, .. } = &self.nodes[at];
            late.push(*kind == Kind::Tangent || operands.iter().any(|&operand| late[operand]));
            let follows = hint.is_item && operands.first().is_some_and(|&tuple| self.nodes[tuple].is_forward);
            self.nodes[at].is_forward =
                !late[at] && (needed[at] || follows || hint.is_forward.unwrap_or(Some(at) <= last));
        }
    }

    /// What the backward runs to get `roots` from its `inputs`: its own nodes in their order, each after whatever has
    /// to be computed again for it.
    pub fn backward(&self, inputs: &[usize], roots: &[usize]) -> Vec<usize> {
        let (mut is_due, mut order) = (self.ancestors(roots, inputs), Vec::new());
        let mut turns: Vec<_> = (0..self.nodes.len()).collect();
        turns.sort_by_key(|&at| self.nodes[at].is_forward);
        for turn in turns {
            let (start, mut pending) = (order.len(), vec![turn]);
            while let Some(at) = pending.pop() {
                if std::mem::take(&mut is_due[at]) {
                    order.push(at);
                    pending.extend(&self.nodes[at].operands);
                }
            }
            order[start..].sort_unstable();
        }
        order
    }

    /// For each node, whether it must run to compute `roots` from those that are `given`.
    fn ancestors(&self, roots: &[usize], given: &[usize]) -> Vec<bool> {
        let (mut runs, mut is_given) = (vec![false; self.nodes.len()], vec![false; self.nodes.len()]);
        roots.iter().for_each(|&root| runs[root] = true);
        given.iter().for_each(|&at| is_given[at] = true);
        for (at, node) in self.nodes.iter().enumerate().rev() {
            runs[at] &= !is_given[at];
            node.operands.iter().for_each(|&operand| runs[operand] |= runs[at]);
        }
        runs
    }

    /// What to save if every operator stays where eager runs it.
    pub fn as_eager(&self) -> Vec<usize> {
        let late = self.late();
        self.frontier(|at| {
            let node = &self.nodes[at];
            let repeats = node.policy == Policy::Recompute && self.may_repeat(at);
            node.is_forward && !late[at] && node.bytes.is_some() && node.kind != Kind::Constant && !repeats
        })
    }

    /// What to save by a minimum cut. It is as little as can be if the budget cannot be met.
    pub fn min_cut(&self, budget: Budget) -> Vec<usize> {
        let usual = self.cut(None);
        if budget.allows(self.footprint(&usual)) {
            return usual;
        }
        let mut best = self.cut(Some(0));
        let limit = budget.limit(self.footprint(&best), self.footprint(&usual));
        // The dearer it is to run a library call again, the more is saved.
        let (mut low, mut high) = (0, 64 * PARTS);
        while low < high {
            let price = (low + high).div_ceil(2);
            let saved = self.cut(Some(price));
            if self.footprint(&saved) <= limit { (low, best) = (price, saved) } else { high = price - 1 }
        }
        self.fill(best, &usual, limit)
    }

    /// Equal layers all tip over at one price. What that leaves of `limit` goes to an even spread of the `usual` values.
    fn fill(&self, saved: Vec<usize>, usual: &[usize], limit: u64) -> Vec<usize> {
        let mut is_saved = vec![false; self.nodes.len()];
        saved.iter().for_each(|&at| is_saved[at] = true);
        let others: Vec<_> = usual.iter().copied().filter(|&at| !is_saved[at]).collect();
        let share = limit.saturating_sub(self.footprint(&saved)) as f64 / self.footprint(&others).max(1) as f64;
        let mut credit = 0.0;
        for at in others {
            let bytes = self.footprint(&[at]) as f64;
            credit += share * bytes;
            is_saved[at] = credit >= bytes;
            credit -= if is_saved[at] { bytes } else { 0.0 };
        }
        self.frontier(|at| is_saved[at])
    }

    fn footprint(&self, saved: &[usize]) -> u64 {
        let made = saved.iter().map(|&at| &self.nodes[at]).filter(|node| node.kind != Kind::Primal);
        made.filter_map(|node| node.bytes).sum()
    }

    /// The nodes that can only run in the backward.
    fn late(&self) -> Vec<bool> {
        let mut late = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            let is_bound = node.kind == Kind::Tangent || (node.kind == Kind::Ordered && !node.is_forward);
            late.push(is_bound || node.operands.iter().any(|&operand| late[operand]));
        }
        late
    }

    /// The demands, and the effects of the backward.
    fn roots(&self) -> impl Iterator<Item = usize> {
        let has_effect = |&at: &usize| self.nodes[at].kind == Kind::Ordered && !self.nodes[at].is_forward;
        self.demands.iter().copied().chain((0..self.nodes.len()).filter(has_effect))
    }

    /// The first nodes that are `saved` on each way back from the roots, in order.
    fn frontier(&self, saved: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut reached = vec![false; self.nodes.len()];
        self.roots().for_each(|root| reached[root] = true);
        let mut found = Vec::new();
        for (at, node) in self.nodes.iter().enumerate().rev() {
            if reached[at] && saved(at) {
                found.push(at);
            } else if reached[at] {
                node.operands.iter().for_each(|&operand| reached[operand] = true);
            }
        }
        found.reverse();
        found
    }

    fn may_repeat(&self, at: usize) -> bool {
        let node = &self.nodes[at];
        let is_item_of_a_draw = || {
            let tuple = node.operands.first().map(|&operand| &self.nodes[operand]);
            tuple.is_some_and(|tuple| tuple.bytes.is_none() && tuple.kind == Kind::Ordered)
        };
        !matches!(node.kind, Kind::Primal | Kind::ForeignPrimal | Kind::Ordered)
            && node.policy != Policy::Save
            && !is_item_of_a_draw()
    }

    /// With a `price`, a library call may run again, for so many parts for each byte that it reads.
    fn cut(&self, price: Option<u64>) -> Vec<usize> {
        let (late, count) = (self.late(), self.nodes.len());
        let (mut written, mut read_late) = (vec![false; count], vec![false; count]);
        self.outputs.iter().for_each(|&output| written[output] = true);
        for (at, node) in self.nodes.iter().enumerate().rev() {
            let reads_memory = matches!(node.kind, Kind::Library | Kind::Ordered);
            for &operand in &node.operands {
                written[operand] |= (reads_memory && node.is_forward) || (node.kind == Kind::View && written[at]);
                read_late[operand] |= (reads_memory && late[at]) || (node.kind == Kind::View && read_late[at]);
            }
        }

        let mut network = Network::new();
        let edges: Vec<_> = (0..count).map(|_| (network.add_vertex(), network.add_vertex())).collect();
        for (at, node) in self.nodes.iter().enumerate() {
            let (made, available) = edges[at];
            for &operand in &node.operands {
                network.add_edge(edges[operand].1, made, INFINITE);
            }
            if late[at] {
                network.add_edge(made, SINK, INFINITE);
                continue;
            }
            network.add_edge(made, available, self.cost_of_saving(at, written[at], price.is_some()));
            network.add_edge(SOURCE, made, self.cost_of_repeating(at, read_late[at], price));
        }
        self.roots().filter(|&root| !late[root]).for_each(|root| network.add_edge(edges[root].1, SINK, INFINITE));
        let in_backward = network.sink_side();
        self.frontier(|at| !late[at] && !in_backward[edges[at].0])
    }

    fn cost_of_saving(&self, at: usize, is_written: bool, is_budgeted: bool) -> u64 {
        let node = &self.nodes[at];
        let Some(bytes) = node.bytes.map(|bytes| bytes.min(1 << 36) * PARTS) else { return INFINITE };
        let tuple = node.operands.first().map(|&operand| &self.nodes[operand]).filter(|tuple| tuple.bytes.is_none());
        let kind = tuple.filter(|_| node.kind == Kind::View).map_or(node.kind, |tuple| tuple.kind);
        let cost = match kind {
            Kind::Number | Kind::Constant => return 1,
            // It is read like any other, but takes no memory.
            Kind::Primal if is_budgeted => return 1,
            Kind::Primal => bytes / 2,
            Kind::Library | Kind::Ordered => bytes,
            // What it shows is saved in its place, unless the view is much smaller.
            Kind::View => 2 * bytes + 1,
            _ if is_written => bytes,
            _ => 2 * bytes,
        };
        (cost + 2) * if node.policy == Policy::Recompute { CHECKPOINT_PENALTY } else { 1 }
    }

    fn cost_of_repeating(&self, at: usize, must_write: bool, price: Option<u64>) -> u64 {
        let node = &self.nodes[at];
        let bytes = |node: &Node| node.bytes.unwrap_or(0).min(1 << 36);
        let read = node.operands.iter().map(|&operand| bytes(&self.nodes[operand])).max().unwrap_or(0);
        // The statistics of a normalization are worth saving.
        let shrinks = node.kind == Kind::Reduction && bytes(node) * 4 <= read;
        match (node.kind, price) {
            _ if !self.may_repeat(at) => INFINITE,
            _ if node.policy == Policy::Recompute || !node.is_forward => 0,
            (Kind::Constant | Kind::Number | Kind::View, _) | (_, Some(0)) => 0,
            (Kind::Library, Some(price)) => price * read.max(bytes(node)),
            (Kind::Library, None) => INFINITE,
            (_, None) if shrinks => INFINITE,
            (_, None) if must_write => 2 * PARTS * bytes(node),
            _ => read.max(bytes(node)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A chain of `kinds` from a primal, and a backward that reads the operand of each link.
    fn chain(kinds: &[Kind]) -> Outline {
        let node =
            |kind, operands, is_forward| Node { kind, operands, bytes: Some(1024), is_forward, policy: Policy::Free };
        let mut nodes = vec![node(Kind::Primal, vec![], true)];
        nodes.extend(kinds.iter().enumerate().map(|(at, &kind)| node(kind, vec![at], true)));
        nodes.push(node(Kind::Tangent, vec![], false));
        for read in (0..kinds.len()).rev() {
            nodes.push(node(Kind::Pointwise, vec![nodes.len() - 1, read], false));
        }
        Outline { outputs: vec![kinds.len()], demands: vec![nodes.len() - 1], nodes }
    }

    fn share(fraction: f64) -> Budget {
        Budget { bytes: None, fraction }
    }

    #[test]
    fn cheap_operators_run_again_and_library_calls_do_not() {
        let outline = chain(&[Kind::Pointwise, Kind::Library, Kind::Pointwise, Kind::Pointwise]);
        assert_eq!(outline.as_eager(), [0, 1, 2, 3]);
        assert_eq!(outline.min_cut(share(1.0)), [0, 2]);
    }

    #[test]
    fn a_value_is_computed_again_just_before_its_use() {
        let mut outline = chain(&[Kind::Pointwise, Kind::Library, Kind::Pointwise, Kind::Pointwise]);
        outline.place(&[Hint::default(); 10]);
        assert_eq!(outline.nodes.iter().position(|node| !node.is_forward), Some(5));
        assert_eq!(outline.backward(&[0, 2, 5], &[9]), [3, 6, 7, 1, 8, 9]);
    }

    #[test]
    fn no_budget_repeats_a_draw() {
        let outline = chain(&[Kind::Library, Kind::Ordered, Kind::Library, Kind::Library, Kind::Pointwise]);
        assert_eq!(outline.min_cut(share(1.0)), [0, 1, 2, 3, 4]);
        assert_eq!(outline.min_cut(share(0.0)), [0, 2]);
    }

    #[test]
    fn half_a_budget_saves_every_other_layer() {
        assert_eq!(chain(&[Kind::Library; 7]).min_cut(share(0.5)), [0, 2, 4, 6]);
    }
}
