//! Rewrites a graph of primitives so that:
//! - nothing is dead, and nothing computes with a tensor that is known to be empty;
//! - a concatenation that is written [piece by piece](super::concat) is a chain of updates;
//! - each value that must fill a whole buffer (an output, the base of an update, an operand that a library
//!   overwrites) is a `Copy` made for that one use, which fusion drops if the original can serve;
//! - each overwrite is a `Copy` of a `Copy`, and the outer ones end the graph. The outer writes to the input; the
//!   inner is where the value waits if it cannot be computed while the inputs are being overwritten;
//! - each commit stands right before a step that may fail, and its contents are such a pair of copies too;
//! - what is in an input's memory before or after a commit is read only through its [`backup`].

use std::collections::BTreeMap;

use cranelift_entity::{EntityRef, EntitySet, SecondaryMap};
use firesteel_ir::prim::{Coord, Graph, Node, Prim, Value};
use firesteel_ir::{Arg, Call, Combine, Commit, Device, Effect, Outcome, Size, TensorType, aten};
use rustc_hash::FxHashMap;

use super::concat;

pub fn prepare(source: &Graph) -> Graph {
    let commits = commits_by_failure(source);
    let last_uses = last_uses(source, &commits);
    let mut backed_up = EntitySet::new();
    let written = commits.values().flatten().filter(|commit| commit.contents.is_some());
    backed_up
        .extend(written.map(|commit| source.inputs[commit.input]).filter(|&input| source.ty(input).is_addressable()));
    let (graph, renamed, committed) = Default::default();
    let mut rewriter = Rewriter { source, last_uses: &last_uses, graph, renamed, committed };
    for &input in &source.inputs {
        let new = rewriter.rewrite(&source.nodes[input]);
        rewriter.graph.inputs.push(new);
        let read = if backed_up.contains(input) { rewriter.copy(new, source.ty(input).clone()) } else { new };
        rewriter.renamed[input] = Some(read);
    }
    let piecewise = concat::piecewise(source);
    for (value, node) in source.nodes.iter().filter(|&(value, _)| last_uses[value].is_some()) {
        if let Some(commits) = commits.get(&value) {
            rewriter.commit(commits, value);
        }
        match &node.prim {
            Prim::Input | Prim::Result(_) => {}
            prim if let Some(call) = prim.call() => rewriter.call(call, node),
            Prim::Concat { dim, pieces } if let Some(ty) = piecewise.get(&value).filter(|ty| !is_empty(ty)) => {
                rewriter.renamed[value] = Some(rewriter.piecewise(node, ty, *dim, pieces));
            }
            _ => rewriter.renamed[value] = Some(rewriter.rewrite(node)),
        }
    }
    rewriter.finish()
}

/// The `Copy` that follows a value in an input's memory. It costs nothing, unless the value is needed after a commit
/// has overwritten it.
pub fn backup(resident: Value) -> Value {
    Value::new(resident.index() + 1)
}

pub fn is_empty(ty: &TensorType) -> bool {
    ty.sizes.iter().any(|size| *size == 0)
}

/// Moves each commit to the next node whose failure the caller can catch, and drops those that none would show. Equal
/// checks have been merged since the commits were placed, and one that fails on a GPU ends the device's context.
fn commits_by_failure(graph: &Graph) -> FxHashMap<Value, Vec<Commit<Value>>> {
    let (mut commits, mut latest, mut due) = (graph.commits.iter().peekable(), BTreeMap::new(), FxHashMap::default());
    for (value, node) in &graph.nodes {
        while let Some(&(_, commit)) = commits.next_if(|(before, _)| *before <= value) {
            let earlier = latest.get(&commit.input).and_then(|earlier: &Commit<Value>| earlier.contents);
            latest.insert(commit.input, Commit { contents: commit.contents.or(earlier), ..commit });
        }
        let may_raise = match &node.prim {
            Prim::Check { .. } => node.ty.device == Device::Cpu && !is_empty(&node.ty),
            prim => acts(prim),
        };
        if may_raise && !latest.is_empty() {
            due.insert(value, std::mem::take(&mut latest).into_values().collect());
        }
    }
    due
}

fn acts(prim: &Prim) -> bool {
    matches!(prim, Prim::Check { .. }) || prim.call().is_some_and(|call| call.effect != Effect::Pure)
}

/// For each live value, the last node that needs it: itself if it runs anyway, and one past the end for a result.
fn last_uses(graph: &Graph, commits: &FxHashMap<Value, Vec<Commit<Value>>>) -> SecondaryMap<Value, Option<Value>> {
    let mut last_uses: SecondaryMap<Value, Option<Value>> = SecondaryMap::new();
    for &result in graph.outputs.iter().chain(graph.overwrites.iter().map(|(_, value)| value)) {
        last_uses[result] = Some(graph.nodes.next_key());
    }
    for (value, node) in graph.nodes.iter().rev() {
        if !acts(&node.prim) && last_uses[value].is_none() {
            continue;
        }
        let mut needed = node.prim.operands();
        if let Some(call) = node.prim.call() {
            needed.extend(call.tensor_results().copied());
        }
        needed.extend(commits.get(&value).into_iter().flatten().filter_map(|commit| commit.contents));
        needed.into_iter().chain([value]).for_each(|needed| _ = last_uses[needed].get_or_insert(value));
    }
    last_uses
}

struct Rewriter<'a> {
    source: &'a Graph,
    last_uses: &'a SecondaryMap<Value, Option<Value>>,
    graph: Graph,
    renamed: SecondaryMap<Value, Option<Value>>,
    /// By position, the value of `source` that each input was last given.
    committed: FxHashMap<usize, Value>,
}

impl Rewriter<'_> {
    fn new_name(&self, value: Value) -> Value {
        self.renamed[value].expect("operands come before their users")
    }

    fn push(&mut self, prim: Prim, ty: TensorType, like: &Node) -> Value {
        self.graph.nodes.push(Node { prim, ty, op: like.op, loc: like.loc.clone() })
    }

    fn copy(&mut self, value: Value, ty: TensorType) -> Value {
        let like = &self.graph.nodes[value];
        self.graph.nodes.push(Node { prim: Prim::Copy(value), ty, op: like.op, loc: like.loc.clone() })
    }

    fn dense_copy(&mut self, value: Value) -> Value {
        self.copy(value, self.graph.ty(value).densified())
    }

    fn rewrite(&mut self, node: &Node) -> Value {
        let prim = match node.prim.map_operands(|operand| self.new_name(operand)) {
            Prim::Input => Prim::Input,
            _ if is_empty(&node.ty) => Prim::Undefined,
            Prim::Read { source, .. } if is_empty(self.graph.ty(source)) => Prim::Undefined,
            Prim::Reduce { op, source, .. } if is_empty(self.graph.ty(source)) => {
                Prim::Const(op.identity(node.ty.dtype))
            }
            Prim::Update { base, source, .. } if is_empty(self.graph.ty(source)) => Prim::Copy(base),
            Prim::Update { base, source, at, combine } => {
                // Equal constants are one node, and filling memory is quicker than copying that.
                let base = match self.graph.is_uniform(base) {
                    true => self.push(self.graph.nodes[base].prim.clone(), node.ty.clone(), node),
                    false => base,
                };
                Prim::Update { base: self.copy(base, node.ty.clone()), source, at, combine }
            }
            prim => prim,
        };
        self.push(prim, node.ty.clone(), node)
    }

    /// Appends a call and its results.
    fn call(&mut self, call: &Call<Value>, node: &Node) {
        let mut position = 0;
        let mut copied = call.with_operands(|&operand| {
            position += 1;
            let operand = self.new_name(operand);
            let written = call.writes.contains(&(position - 1)) && self.graph.ty(operand).is_addressable();
            if written { self.dense_copy(operand) } else { operand }
        });
        let operands: Vec<Value> = copied.operands().into_iter().copied().collect();
        let (source, value) = (self.source, self.push(Prim::Undefined, node.ty.clone(), node));
        let own = call.results.len() - call.writes.len();
        for (at, result) in call.results.iter().enumerate() {
            copied.results.push(result.map(|&result| {
                let written = at.checked_sub(own).map(|write| self.graph.ty(operands[call.writes[write]]));
                let ty = written.unwrap_or(source.ty(result)).clone();
                let new = self.push(Prim::Result(value), ty, &source.nodes[result]);
                *self.renamed[result].insert(new)
            }));
        }
        self.graph.nodes[value].prim = node.prim.with_call(copied);
    }

    /// Writes the pieces of a concatenation to memory of type `ty`.
    fn piecewise(&mut self, node: &Node, ty: &TensorType, dim: usize, pieces: &[Value]) -> Value {
        let (mut whole, mut start) = (self.push(Prim::Undefined, ty.clone(), node), Size::ZERO);
        for &piece in pieces {
            let sizes = &self.source.ty(piece).sizes;
            // An update shares a kernel with a reduction only if it has the same dimensions.
            let (source, mut at) = match concat::follows_row_reduction(self.source, piece) {
                true => concat::rearranged(self.source, piece),
                false => (piece, Size::indices(sizes)),
            };
            at[dim] = &at[dim] + &start;
            start = start + &sizes[dim];
            let (base, source) = (self.dense_copy(whole), self.new_name(source));
            let at = at.into_iter().map(Coord::Index).collect();
            whole = self.push(Prim::Update { base, source, at, combine: Combine::Replace }, ty.clone(), node);
        }
        if *ty == node.ty.densified() { whole } else { self.copy(whole, node.ty.clone()) }
    }

    /// Appends the commits that come before the node `before` of the source.
    fn commit(&mut self, commits: &[Commit<Value>], before: Value) {
        let source = self.source;
        let writes: Vec<_> = commits.iter().filter_map(|commit| Some((commit.input, commit.contents?))).collect();
        // Only the library can copy such a tensor, and fusion drops none of its calls.
        for input in writes.iter().map(|&(input, _)| source.inputs[input]) {
            if !source.ty(input).is_addressable() && self.last_uses[input] >= Some(before) {
                self.renamed[input] = Some(self.own(self.new_name(input), &mut EntitySet::new()));
            }
        }
        let written: FxHashMap<_, _> = self.write(&writes, true).into_iter().collect();
        let next = self.graph.nodes.next_key();
        let renamed = commits.iter().map(|&commit| Commit { contents: written.get(&commit.input).copied(), ..commit });
        self.graph.commits.extend(renamed.map(|commit| (next, commit)));
    }

    /// Appends the copies that give inputs new contents, unless they have those, and returns the outer ones.
    fn write(&mut self, writes: &[(usize, Value)], is_commit: bool) -> Vec<(usize, Value)> {
        let source = self.source;
        let mut waiting = Vec::new();
        for &(input, value) in writes {
            if self.committed.insert(input, value) == Some(value) {
                continue;
            }
            let (new, ty) = (self.new_name(value), source.ty(source.inputs[input]));
            let inner =
                if ty.is_addressable() { self.copy(new, ty.densified()) } else { self.own(new, &mut EntitySet::new()) };
            waiting.push((input, value, inner));
        }
        let mut written = Vec::new();
        for (input, value, inner) in waiting {
            let ty = source.ty(source.inputs[input]);
            if !ty.is_addressable() {
                written.push((input, inner));
                continue;
            }
            let outer = self.copy(inner, ty.clone());
            written.push((input, outer));
            // Computing the value again would need the old contents.
            if is_commit && !source.nodes[value].prim.operands().is_empty() && source.ty(value).sizes == ty.sizes {
                self.renamed[value] = Some(self.copy(outer, source.ty(value).clone()));
            }
        }
        written
    }

    fn finish(mut self) -> Graph {
        let source = self.source;
        let mut returned = EntitySet::new();
        for &output in &source.outputs {
            let value = self.new_name(output);
            let output = if self.graph.ty(value).is_addressable() {
                self.dense_copy(value)
            } else {
                self.own(value, &mut returned)
            };
            self.graph.outputs.push(output);
        }
        self.graph.overwrites = self.write(&source.overwrites, false);
        self.graph
    }

    /// A tensor that only the library can copy, in memory that is neither the caller's nor `taken`.
    fn own(&mut self, value: Value, taken: &mut EntitySet<Value>) -> Value {
        let like = self.graph.nodes[value].clone();
        if like.prim != Prim::Input && taken.insert(value) {
            return value;
        }
        let node = self.push(Prim::Undefined, like.ty.clone(), &like);
        let result = self.push(Prim::Result(node), like.ty.densified(), &like);
        let call = Call::new(aten::clone, vec![Arg::Tensor(value)], like.loc);
        self.graph.nodes[node].prim = Prim::Call(Box::new(Call { results: vec![Outcome::Tensor(result)], ..call }));
        result
    }
}
