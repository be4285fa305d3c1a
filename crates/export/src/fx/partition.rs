//! Cuts a joint graph into a forward and a backward, with PyTorch's calling convention. [`Outline`] chooses the cut.

use firesteel_autograd::Budget;
use firesteel_autograd::outline::{self, Hint, Kind, Outline, Policy};

use super::{Call, Callee, Gives, Graph, Node, Overload, Role};

pub struct Cut<'a> {
    graph: &'a Graph,
    outline: Outline,
    /// What the backward gives, and the effects that it has.
    roots: Vec<usize>,
    saved: Vec<usize>,
}

/// Nodes of the joint graph.
pub struct Half {
    pub inputs: Vec<usize>,
    /// In the order in which it runs.
    pub body: Vec<usize>,
}

impl<'a> Cut<'a> {
    /// The first `count` results are the forward's. `bytes` is `None` for a node that cannot be saved.
    ///
    /// It saves what eager does, or else a minimum cut within `fraction` of the usual memory.
    pub fn new(graph: &'a Graph, count: usize, bytes: &[Option<u64>], fraction: Option<f64>) -> Self {
        let describe = |(at, node): (usize, &Node)| {
            let policy = match node.marks.must_save {
                Some(true) if bytes[at].is_some() => Policy::Save,
                Some(false) => Policy::Recompute,
                _ => Policy::Free,
            };
            let operands = node.operands.clone();
            outline::Node { kind: kind(graph, at), operands, bytes: bytes[at], is_forward: false, policy }
        };
        let [outputs, mut roots] = [&graph.results[..count], &graph.results[count..]]
            .map(|results| results.iter().flatten().copied().collect::<Vec<_>>());
        let nodes = graph.nodes.iter().enumerate().map(describe).collect();
        let mut outline = Outline { nodes, outputs, demands: Vec::new() };
        outline.place(&graph.nodes.iter().map(hint).collect::<Vec<_>>());
        roots.extend(graph.matching(Node::must_run).filter(|&at| !outline.nodes[at].is_forward));
        outline.demands = graph.matching(|node| node.marks.is_recalled).chain(roots.iter().copied()).collect();
        let min_cut = |fraction| outline.min_cut(Budget { bytes: None, fraction });
        let saved = fraction.map_or_else(|| outline.as_eager(), min_cut);
        Self { graph, outline, roots, saved }
    }

    /// The numbers that the forward has.
    pub fn early_numbers(&self) -> Vec<usize> {
        self.graph.matching(|node| node.gives == Gives::Number).filter(|&at| self.is_early(at)).collect()
    }

    /// What is saved, and the tangents.
    pub fn crossing(&self) -> Vec<usize> {
        self.saved.iter().copied().chain(self.graph.matching(Node::is_tangent)).collect()
    }

    /// The forward, the values that it gives after its own results, and the backward. The numbers `sizes` are saved too.
    pub fn halves(&self, sizes: Vec<usize>) -> (Half, Vec<usize>, Half) {
        let Self { graph, outline, .. } = self;
        let (mut numbers, mut tensors) = (sizes, Vec::new());
        for &at in &self.saved {
            if graph.nodes[at].gives != Gives::Number {
                tensors.push(at);
            } else if !numbers.contains(&at) {
                numbers.push(at);
            }
        }
        let (saved, is_primal) = ([&tensors[..], &numbers].concat(), |node: &Node| matches!(node.role, Role::Primal));
        let effects = graph.matching(Node::must_run).filter(|&at| self.is_early(at));
        let roots = outline.outputs.iter().chain(&saved).copied().chain(effects);
        let body = graph.ancestors(roots, |at| is_primal(&graph.nodes[at])).computed;
        let forward = Half { inputs: graph.matching(is_primal).collect(), body };
        let inputs: Vec<_> = numbers.into_iter().chain(tensors).chain(graph.matching(Node::is_tangent)).collect();
        (forward, saved, Half { body: outline.backward(&inputs, &self.roots), inputs })
    }

    fn is_early(&self, at: usize) -> bool {
        self.outline.nodes[at].is_forward
    }
}

fn hint(node: &Node) -> Hint {
    let is_early = node.is_input() || node.gives == Gives::Number;
    Hint { is_forward: if is_early { Some(true) } else { node.marks.is_forward }, is_item: node.is_item() }
}

pub(super) fn kind(graph: &Graph, at: usize) -> Kind {
    let node = &graph.nodes[at];
    match &node.role {
        Role::Primal if node.marks.is_foreign => Kind::ForeignPrimal,
        Role::Primal => Kind::Primal,
        Role::Tangent => Kind::Tangent,
        Role::Constant => Kind::Constant,
        _ if node.has_effect() => Kind::Ordered,
        _ if node.gives == Gives::Number => Kind::Number,
        _ if node.is_item() || graph.is_view(at) => Kind::View,
        Role::Call(Call { family: Some(family), callee, .. }) if matches!(&*family.namespace, "aten" | "prims") => {
            match callee {
                _ if family.is_pointwise => Kind::Pointwise,
                Callee::Overload(Overload { is_reduction: true, .. }) => Kind::Reduction,
                _ => Kind::of_family(&family.name),
            }
        }
        Role::Call(_) => Kind::Library,
    }
}
