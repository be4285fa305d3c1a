//! Decides where a front end's graph is cut into compiled pieces, with calls on real tensors between them.
//!
//! The front end says what each [`Node`] is, and which tensors it gave when the graph was captured. That is enough for
//! most cuts. A compile that fails names one more, and the graph is then planned again.

use std::collections::BTreeSet;
use std::ops::Range;

/// Consecutive nodes of a graph, after those that stand for its inputs. A node goes by its position.
pub struct Block {
    pub nodes: Vec<Node>,
    pub inputs: usize,
    pub outputs: Vec<usize>,
}

#[derive(Default)]
pub struct Node {
    pub role: Role,
    /// Whether no recording can hold it, whatever its operands are.
    pub is_real: bool,
    /// That of the `with` block around it.
    pub stream: Option<usize>,
    /// Each once.
    pub operands: Vec<usize>,
    pub results: Vec<Example>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Operator,
    /// Gives a body, a constant or a stream, at any time.
    Lookup,
    /// Takes one of the results of a call.
    Pick,
    /// Changes grad mode, autocast or the like.
    Setting,
    /// An `autograd.Function` that marks nothing dirty.
    Function,
    /// Reads `.data`.
    Data,
    /// Gives its first operand other memory.
    Rebind,
    /// `autograd.grad`.
    Pass,
    /// `requires_grad_`.
    MakeLeaf,
    EnterTransform,
    ExitTransform,
}

/// A tensor as it was at the end of the capture.
#[derive(Clone, Copy)]
pub struct Example {
    pub id: usize,
    pub storage: Option<usize>,
    pub is_written: bool,
    /// `None` unless it requires grad.
    pub history: Option<History>,
}

#[derive(Clone, Copy)]
pub struct History {
    pub is_leaf: bool,
    pub is_view: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Step {
    /// Otherwise it is one node, which runs on real tensors.
    pub is_compiled: bool,
    pub nodes: Vec<usize>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The inputs that no later step reads, and that are not returned.
    pub dead: Vec<usize>,
}

impl Block {
    pub fn needs_split(&self) -> bool {
        let returned = self.storages(&self.outputs);
        self.switches_streams() || self.outermost().any(|at| self.is_real(at, &returned))
    }

    /// The nodes that are outside every `torch.func` transform. The graph can be cut only at those.
    pub fn outermost(&self) -> impl Iterator<Item = usize> {
        let mut depth = 0;
        self.body().filter(move |&at| {
            depth += i32::from(self.nodes[at].role == Role::EnterTransform);
            let is_outermost = depth == 0;
            depth -= i32::from(self.nodes[at].role == Role::ExitTransform);
            is_outermost
        })
    }

    /// The nodes of `cuts` run on real tensors too, and a piece ends after `end`.
    pub fn plan(&self, mut cuts: BTreeSet<usize>, end: Option<usize>) -> Vec<Step> {
        cuts.extend(self.saving_uncounted_writes());
        cuts.extend(self.reading_moved_views());
        cuts.extend(self.passes_and_leaves());
        let (returned, outermost) = (self.storages(&self.outputs), self.outermost().collect::<BTreeSet<_>>());
        let (mut steps, mut piece) = (Vec::new(), Vec::new());
        for at in self.body() {
            let node = &self.nodes[at];
            if node.role == Role::Lookup || (node.role == Role::Pick && piece.is_empty()) {
                steps.push(Step::new(false, vec![at]));
                continue;
            }
            // A setting may be changed in one piece and restored in another.
            let is_real = cuts.contains(&at) || node.role == Role::Setting || self.is_real(at, &returned);
            let is_apart = piece.last().is_some_and(|&last| Some(last) == end)
                || piece.first().is_some_and(|&first: &usize| self.nodes[first].stream != node.stream);
            let may_cut = outermost.contains(&at);
            if may_cut && (is_real || is_apart) && !piece.is_empty() {
                steps.push(Step::new(true, std::mem::take(&mut piece)));
            }
            if may_cut && is_real { steps.push(Step::new(false, vec![at])) } else { piece.push(at) }
        }
        steps.extend((!piece.is_empty()).then(|| Step::new(true, piece)));
        self.connect(&mut steps);
        steps
    }

    /// Works out what passes between the steps.
    fn connect(&self, steps: &mut [Step]) {
        let mut is_read_later = vec![false; self.nodes.len()];
        self.outputs.iter().for_each(|&output| is_read_later[output] = true);
        // The program may hold a tensor until a stream is done with it, which its last use does not show.
        let frees = !self.switches_streams();
        for step in steps.iter_mut().rev() {
            let mut known: BTreeSet<_> = step.nodes.iter().copied().collect();
            let operands = step.nodes.iter().flat_map(|&at| &self.nodes[at].operands);
            step.inputs = operands.copied().filter(|&operand| known.insert(operand)).collect();
            step.outputs = step.nodes.iter().copied().filter(|&at| is_read_later[at] || !step.is_compiled).collect();
            step.dead = step.inputs.iter().copied().filter(|&input| frees && !is_read_later[input]).collect();
            step.inputs.iter().for_each(|&input| is_read_later[input] = true);
        }
    }

    /// Only eager can pair one tensor's memory with another history. A function's result that shares memory with an
    /// operand or another result has such a pair, which shows if it is returned or written.
    fn is_real(&self, at: usize, returned: &BTreeSet<usize>) -> bool {
        let node = &self.nodes[at];
        if node.is_real || node.role != Role::Function {
            return node.is_real;
        }
        let (mut taken, mut seen) = (self.storages(&node.operands), BTreeSet::new());
        node.results.iter().filter(|result| seen.insert(result.id)).any(|result| {
            result
                .storage
                .is_some_and(|storage| !taken.insert(storage) && (result.is_written || returned.contains(&storage)))
        })
    }

    /// The nodes that may save what is written through `.data`. A piece would not see such a write in a later one.
    fn saving_uncounted_writes(&self) -> impl Iterator<Item = usize> {
        let aliases = self.with_role(Role::Data).flat_map(|at| &self.nodes[at].results);
        let written: BTreeSet<_> = aliases.filter(|alias| alias.is_written).filter_map(|alias| alias.storage).collect();
        self.body().filter(move |&at| {
            let node = &self.nodes[at];
            let mut tensors = node.results.iter().chain(self.examples(&node.operands));
            node.results.iter().any(|result| result.history.is_some())
                && tensors.any(|tensor| tensor.storage.is_some_and(|storage| written.contains(&storage)))
        })
    }

    /// The nodes that read a view after its `set_`. Autograd still derives its history from its old base.
    fn reading_moved_views(&self) -> impl Iterator<Item = usize> {
        let mut moved = BTreeSet::new();
        self.body().filter(move |&at| {
            let Node { role, operands, .. } = &self.nodes[at];
            let reads_one = self.examples(operands).any(|operand| moved.contains(&operand.id));
            if let (Role::Rebind, Some(&target)) = (role, operands.first()) {
                let views = self.nodes[target].results.iter().filter(|it| it.history.is_some_and(|it| it.is_view));
                moved.extend(views.map(|view| view.id));
            }
            reads_one
        })
    }

    /// Calls of `autograd.grad`, and what makes leaves. A piece neither sees a history nor returns a leaf.
    fn passes_and_leaves(&self) -> impl Iterator<Item = usize> {
        let has_passes = self.with_role(Role::Pass).next().is_some();
        let given: BTreeSet<_> = self.nodes[..self.inputs].iter().flat_map(|it| &it.results).map(|it| it.id).collect();
        self.body().filter(move |&at| {
            let is_new_leaf = |it: &Example| it.history.is_some_and(|it| it.is_leaf) && !given.contains(&it.id);
            let Node { role, results, .. } = &self.nodes[at];
            matches!(role, Role::Pass | Role::MakeLeaf) || (has_passes && results.iter().any(is_new_leaf))
        })
    }

    fn switches_streams(&self) -> bool {
        self.body().any(|at| self.nodes[at].stream.is_some())
    }

    fn body(&self) -> Range<usize> {
        self.inputs..self.nodes.len()
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = usize> {
        self.body().filter(move |&at| self.nodes[at].role == role)
    }

    fn examples(&self, nodes: &[usize]) -> impl Iterator<Item = &Example> {
        nodes.iter().flat_map(|&at| &self.nodes[at].results)
    }

    fn storages(&self, nodes: &[usize]) -> BTreeSet<usize> {
        self.examples(nodes).filter_map(|example| example.storage).collect()
    }
}

impl Step {
    fn new(is_compiled: bool, nodes: Vec<usize>) -> Self {
        Self { is_compiled, nodes, inputs: Vec::new(), outputs: Vec::new(), dead: Vec::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One input, and then each node reads the one before it. The last is returned.
    fn chain(body: impl IntoIterator<Item = Node>) -> Block {
        let body = body.into_iter().enumerate().map(|(at, node)| Node { operands: vec![at], ..node });
        let nodes: Vec<_> = [Node::default()].into_iter().chain(body).collect();
        Block { inputs: 1, outputs: vec![nodes.len() - 1], nodes }
    }

    fn of(role: Role, is_real: bool) -> Node {
        Node { role, is_real, ..Node::default() }
    }

    #[test]
    fn a_real_node_ends_a_piece_and_only_what_is_read_passes_on() {
        let block = chain([false, false, true, false].map(|is_real| of(Role::Operator, is_real)));
        let step = |is_compiled, nodes: &[usize], input: usize| {
            let (inputs, outputs) = (vec![input], nodes[nodes.len() - 1..].to_vec());
            Step { is_compiled, nodes: nodes.to_vec(), dead: inputs.clone(), inputs, outputs }
        };
        assert!(block.needs_split());
        assert_eq!(
            block.plan(BTreeSet::new(), None),
            [step(true, &[1, 2], 0), step(false, &[3], 2), step(true, &[4], 3)]
        );
    }

    #[test]
    fn nothing_is_cut_inside_a_transform() {
        let block = chain([of(Role::EnterTransform, false), of(Role::Operator, true), of(Role::ExitTransform, false)]);
        assert!(!block.needs_split());
        assert_eq!(block.plan([2].into(), None).len(), 1);
    }

    #[test]
    fn a_change_of_stream_ends_a_piece_and_nothing_is_freed_early() {
        let block = chain([None, Some(1), Some(1), None].map(|stream| Node { stream, ..Node::default() }));
        let steps = block.plan(BTreeSet::new(), None);
        assert_eq!(steps.iter().map(|step| &step.nodes[..]).collect::<Vec<_>>(), [&[1][..], &[2, 3], &[4]]);
        assert!(steps.iter().all(|step| step.is_compiled && step.dead.is_empty()));
    }
}
