//! Rewrites a graph of primitives so that:
//! - nothing is dead, and nothing computes with a tensor that is known to be empty;
//! - a concatenation of many pieces is a chain of updates;
//! - each value that must fill a whole buffer (an output, the base of an update, an operand that a library
//!   overwrites) is a `Copy` made for that one use, which fusion drops if the original can serve;
//! - each overwrite is a `Copy` of a `Copy`, and the outer ones end the graph. The outer writes to the input; the
//!   inner is where the value waits if it cannot be computed while the inputs are being overwritten.

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::prim::{Coord, Graph, Node, Prim, Value};
use firesteel_ir::{Arg, Call, Effect, Outcome, Size, TensorType};

/// Past these, choosing among a concatenation's pieces at each element costs more than writing them one by one.
const MOST_EQUAL_PIECES: usize = 8;
const MOST_UNEQUAL_PIECES: usize = 3;

pub fn prepare(source: &Graph) -> Graph {
    let live = live_values(source);
    let mut rewriter = Rewriter { graph: Graph::default(), renamed: SecondaryMap::new() };
    for (value, node) in source.nodes.iter().filter(|(value, _)| live.contains(*value)) {
        rewriter.renamed[value] = Some(rewriter.rewrite(node));
    }
    rewriter.finish(source)
}

pub fn is_empty(ty: &TensorType) -> bool {
    ty.sizes.iter().any(|size| *size == 0)
}

fn live_values(graph: &Graph) -> EntitySet<Value> {
    let mut live = EntitySet::new();
    live.extend(graph.inputs.iter().chain(&graph.outputs).copied());
    live.extend(graph.overwrites.iter().map(|&(_, value)| value));
    for (value, node) in graph.nodes.iter().rev() {
        let acts = match &node.prim {
            Prim::Check { .. } => true,
            Prim::Call(call) => call.effect != Effect::Pure,
            _ => false,
        };
        if acts || live.contains(value) {
            live.insert(value);
            live.extend(node.prim.operands());
            if let Prim::Call(call) = &node.prim {
                live.extend(call.tensor_results().copied());
            }
        }
    }
    live
}

struct Rewriter {
    graph: Graph,
    renamed: SecondaryMap<Value, Option<Value>>,
}

impl Rewriter {
    fn new_name(&self, value: Value) -> Value {
        self.renamed[value].expect("operands come before their users")
    }

    fn push(&mut self, prim: Prim, ty: TensorType, like: &Node) -> Value {
        self.graph.nodes.push(Node { prim, ty, op: like.op.clone(), loc: like.loc.clone() })
    }

    fn copy(&mut self, value: Value, ty: TensorType) -> Value {
        let like = &self.graph.nodes[value];
        self.graph.nodes.push(Node { prim: Prim::Copy(value), ty, op: like.op.clone(), loc: like.loc.clone() })
    }

    fn dense_copy(&mut self, value: Value) -> Value {
        self.copy(value, self.graph.ty(value).densified())
    }

    fn rewrite(&mut self, node: &Node) -> Value {
        let prim = match node.prim.map_operands(|operand| self.new_name(operand)) {
            Prim::Call(call) => Prim::Call(Box::new(self.copy_written_operands(*call))),
            prim @ (Prim::Input | Prim::Result(_)) => prim,
            _ if is_empty(&node.ty) => Prim::Undefined,
            Prim::Read { source, .. } if is_empty(self.graph.ty(source)) => Prim::Undefined,
            Prim::Reduce { op, source, .. } if is_empty(self.graph.ty(source)) => {
                Prim::Const(op.identity(node.ty.dtype))
            }
            Prim::Update { base, source, .. } if is_empty(self.graph.ty(source)) => Prim::Copy(base),
            Prim::Update { base, source, at, add } => {
                Prim::Update { base: self.copy(base, node.ty.clone()), source, at, add }
            }
            Prim::Concat { dim, pieces } if self.has_many(dim, &pieces) => return self.piecewise(node, dim, &pieces),
            prim => prim,
        };
        self.push(prim, node.ty.clone(), node)
    }

    fn copy_written_operands(&mut self, call: Call<Value>) -> Call<Value> {
        let mut position = 0;
        let mut copied = call.with_operands(|&operand| {
            position += 1;
            let written = call.writes.contains(&(position - 1)) && self.graph.ty(operand).is_native();
            if written { self.dense_copy(operand) } else { operand }
        });
        copied.results = call.results;
        copied
    }

    fn has_many(&self, dim: usize, pieces: &[Value]) -> bool {
        let length = |piece: Value| &self.graph.ty(piece).sizes[dim];
        let equal = pieces.iter().all(|&piece| length(piece) == length(pieces[0]));
        pieces.len() > if equal { MOST_EQUAL_PIECES } else { MOST_UNEQUAL_PIECES }
    }

    fn piecewise(&mut self, node: &Node, dim: usize, pieces: &[Value]) -> Value {
        let ty = node.ty.densified();
        let (mut whole, mut start) = (self.push(Prim::Undefined, ty.clone(), node), Size::ZERO);
        for &source in pieces {
            let mut at = Size::indices(&self.graph.ty(source).sizes);
            at[dim] = &at[dim] + &start;
            start = start + &self.graph.ty(source).sizes[dim];
            let (base, at) = (self.dense_copy(whole), at.into_iter().map(Coord::Index).collect());
            whole = self.push(Prim::Update { base, source, at, add: false }, ty.clone(), node);
        }
        whole
    }

    fn finish(mut self, source: &Graph) -> Graph {
        // Results come after their call, so they have their new names only now.
        for value in self.graph.nodes.keys() {
            let Prim::Call(call) = &self.graph.nodes[value].prim else { continue };
            let results: Vec<_> = call.results.iter().map(|r| r.map(|&result| self.new_name(result))).collect();
            let operands = call.operands();
            let written = call.writes.iter().map(|&at| self.graph.ty(*operands[at]).clone()).collect::<Vec<_>>();
            let copies = results[results.len() - written.len()..].iter().filter_map(Outcome::tensor);
            copies.zip(written).for_each(|(&result, ty)| self.graph.nodes[result].ty = ty);
            if let Prim::Call(call) = &mut self.graph.nodes[value].prim {
                call.results = results;
            }
        }
        self.graph.inputs = source.inputs.iter().map(|&input| self.new_name(input)).collect();
        let mut returned = EntitySet::new();
        for &output in &source.outputs {
            let value = self.new_name(output);
            let output =
                if self.graph.ty(value).is_native() { self.dense_copy(value) } else { self.own(value, &mut returned) };
            self.graph.outputs.push(output);
        }
        let waiting = source.overwrites.iter().map(|&(input, value)| {
            let (value, ty) = (self.new_name(value), self.graph.ty(self.graph.inputs[input]));
            (
                input,
                if ty.is_native() { self.copy(value, ty.densified()) } else { self.own(value, &mut EntitySet::new()) },
            )
        });
        for (input, value) in waiting.collect::<Vec<_>>() {
            let ty = self.graph.ty(self.graph.inputs[input]).clone();
            let commit = if ty.is_native() { self.copy(value, ty) } else { value };
            self.graph.overwrites.push((input, commit));
        }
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
        let call = Call::new("aten.clone.default", vec![Arg::Tensor(value)], like.loc);
        self.graph.nodes[node].prim = Prim::Call(Box::new(Call { results: vec![Outcome::Tensor(result)], ..call }));
        result
    }
}
