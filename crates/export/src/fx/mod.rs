//! A graph of `torch.fx` that a user's partitioner or compiler holds, and the analyses that such code needs of it.
//!
//! Its nodes may call anything, so all that is known of one is what the front end reads off it. [`Call`] says what
//! follows from that. [`sharing`] tells which repeats may be merged, [`partition`] cuts a joint graph in two, and
//! [`shares`] finds each autograd node's part of the two halves, whoever has cut them. [`flat`] chooses what a
//! function on wrapper subclasses saves. Nodes are in definition order, and known by their positions.

mod call;
pub mod flat;
pub mod partition;
pub mod shares;
pub mod sharing;

pub use call::{Call, Callee, Family, Overload};

#[derive(Clone, Default)]
pub struct Graph {
    /// Without the output node.
    pub nodes: Vec<Node>,
    /// `None` for a constant.
    pub results: Vec<Option<usize>>,
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    pub role: Role,
    /// Each once.
    pub operands: Vec<usize>,
    pub gives: Gives,
    pub marks: Marks,
}

#[derive(Clone, Default)]
pub enum Role {
    #[default]
    Primal,
    Tangent,
    /// An attribute of the graph's module.
    Constant,
    Call(Call),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Gives {
    Number,
    /// A tuple or a list.
    Several,
    /// A tensor, or whatever is not known.
    #[default]
    Other,
}

/// What tracing has noted on a node.
#[derive(Clone, Copy, Default)]
pub struct Marks {
    /// Whether eager runs it in the forward.
    pub is_forward: Option<bool>,
    /// It runs although nothing uses it, because it has an effect or may raise.
    pub is_kept: bool,
    /// Eager saves it. A backward that is differentiated again, or that lacks a tangent, starts from these.
    pub is_recalled: bool,
    /// A primal that eager does not save. The caller may overwrite it, so saving it makes a copy.
    pub is_foreign: bool,
    /// The autograd node whose backward it belongs to.
    pub owner: Option<usize>,
    /// What a checkpoint says of it.
    pub must_save: Option<bool>,
}

impl Node {
    fn call(&self) -> Option<&Call> {
        if let Role::Call(call) = &self.role { Some(call) } else { None }
    }

    fn is_input(&self) -> bool {
        matches!(self.role, Role::Primal | Role::Tangent)
    }

    fn is_tangent(&self) -> bool {
        matches!(self.role, Role::Tangent)
    }

    fn is_item(&self) -> bool {
        matches!(self.call(), Some(Call { callee: Callee::Item(_), .. }))
    }

    /// The operands whose memory it may write to.
    pub fn writes(&self) -> Vec<usize> {
        self.call().filter(|_| self.gives != Gives::Number).map_or(Vec::new(), |call| call.writes(&self.operands))
    }

    /// Whether it must run exactly once, in its turn.
    fn has_effect(&self) -> bool {
        let has_effect = |call: &Call| call.acts(self.marks.is_kept) || !self.writes().is_empty();
        !self.is_item() && self.call().is_some_and(has_effect)
    }

    fn must_run(&self) -> bool {
        self.marks.is_kept || self.has_effect()
    }
}

/// The nodes that must run to compute some values, and the given ones that they use. Both are in order.
#[derive(Default)]
struct Ancestors {
    computed: Vec<usize>,
    used: Vec<usize>,
}

impl Graph {
    /// The nodes that nothing needs, each before its operands.
    pub fn dead(&self) -> Vec<usize> {
        let roots = self.matching(|node| node.must_run() || node.marks.is_recalled);
        let live = self.ancestors(self.results.iter().flatten().copied().chain(roots), |_| false).computed;
        self.matching(|node| !node.is_input()).rev().filter(|at| live.binary_search(at).is_err()).collect()
    }

    fn matching(&self, is_wanted: impl Fn(&Node) -> bool) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.nodes.len()).filter(move |&at| is_wanted(&self.nodes[at]))
    }

    /// Whether the node is known to show the memory of its first operand.
    fn is_view(&self, at: usize) -> bool {
        let mut call = self.nodes[at].call();
        if let Some(&Call { callee: Callee::Item(Some(several)), .. }) = call {
            call = self.nodes[several].call();
        }
        matches!(call, Some(Call { callee: Callee::Overload(Overload { is_view: true, .. }), .. }))
    }

    /// It takes time only for the nodes that it finds.
    fn ancestors(&self, roots: impl IntoIterator<Item = usize>, is_given: impl Fn(usize) -> bool) -> Ancestors {
        let (mut pending, mut found) = (std::collections::BTreeSet::from_iter(roots), Ancestors::default());
        while let Some(at) = pending.pop_last() {
            if is_given(at) {
                found.used.push(at);
            } else {
                found.computed.push(at);
                pending.extend(&self.nodes[at].operands);
            }
        }
        found.computed.reverse();
        found.used.reverse();
        found
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn input(name: &str) -> Node {
        let role = if name.starts_with("tangent") { Role::Tangent } else { Role::Primal };
        Node { name: name.into(), role, ..Node::default() }
    }

    /// A call of a method of `Tensor`, whose node has its name.
    pub fn method(name: &str, operands: &[usize]) -> Node {
        let callee = Callee::Function { first: operands[..1].to_vec(), out: Vec::new(), is_in_place: false };
        let call = Call { name: name.into(), callee, family: None, is_impure: false };
        Node { name: name.into(), role: Role::Call(call), operands: operands.to_vec(), ..Node::default() }
    }

    pub fn view(name: &str, base: usize) -> Node {
        let callee = Callee::Overload(Overload { is_view: true, has_results: true, ..Overload::default() });
        let call = Call { name: name.into(), callee, family: None, is_impure: false };
        Node { role: Role::Call(call), ..method(name, &[base]) }
    }

    #[test]
    fn a_write_keeps_its_operands_alive() {
        let calls = [method("sin", &[0]), method("add_", &[0, 1]), method("cos", &[0]), method("exp", &[3])];
        let graph = Graph { nodes: [[input("x")].as_slice(), &calls].concat(), results: vec![Some(0), None] };
        assert_eq!(graph.dead(), [4, 3]);
    }
}
