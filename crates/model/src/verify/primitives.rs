//! Checks a graph of primitives at the sizes of a run, where its own verifier lets symbolic sizes pass.

use firesteel_ir::prim::{Coord, Graph, Node, Prim, Value};
use firesteel_ir::structured::{Attention, AttentionTensors, Convolution, Operation, Structured};
use firesteel_ir::{Bindings, BrokenIr, Call, DType, ElementOp, Region, Size, TensorType, contiguous_strides, ensure};

use super::Layout;
use super::intervals::{is_defined, stays_below};
use crate::place;

/// Of a convolution's strides, paddings, dilations and groups.
const LONGEST_STEP: usize = 1 << 24;

/// The graph has passed [`Graph::verify`], so its dtypes and ranks are right.
pub fn primitives(graph: &Graph, bindings: &Bindings) -> Result<(), BrokenIr> {
    let blame = |node: &Node, BrokenIr(problem)| BrokenIr(format!("{}: {problem}{}", name(node), place(&node.loc)));
    let layout = |node: &Node| Layout::of(&node.ty, bindings).map(|it| it.sizes).map_err(|it| blame(node, it));
    let checker = Checker { graph, bindings, sizes: graph.nodes.values().map(layout).collect::<Result<_, _>>()? };
    for (value, node) in &graph.nodes {
        checker.node(value, node).map_err(|problem| blame(node, problem))?;
    }
    for &(input, value) in &graph.overwrites {
        checker.same(graph.inputs[input], value)?;
    }
    let calls = graph.nodes.values().filter_map(|node| node.prim.call());
    Region::distinct(calls).try_for_each(|region| primitives(region.get()?, bindings))
}

fn name(node: &Node) -> &str {
    if node.prim == Prim::Input { "an input" } else { node.op.name() }
}

struct Checker<'a> {
    graph: &'a Graph,
    bindings: &'a Bindings,
    /// Of each node.
    sizes: Vec<Vec<i64>>,
}

impl Checker<'_> {
    fn sizes(&self, value: Value) -> &[i64] {
        &self.sizes[value.as_u32() as usize]
    }

    fn node(&self, value: Value, node: &Node) -> Result<(), BrokenIr> {
        let sizes = self.sizes(value);
        match &node.prim {
            Prim::Input | Prim::Const(_) | Prim::Undefined | Prim::Scalar(_) | Prim::Result(_) => Ok(()),
            Prim::HostScalar(source) | Prim::Part(_, source) | Prim::Copy(source) => self.same(*source, value),
            Prim::Position(map) => {
                ensure!(sizes.contains(&0) || is_defined(map, sizes, self.bindings), "{map} cannot be computed");
                Ok(())
            }
            Prim::Map(ElementOp::Bitcast(DType::Bool), _) => Err(BrokenIr("it would make a bool of any byte".into())),
            Prim::Complex(parts) => parts.iter().try_for_each(|&part| self.broadcasts(part, value)),
            Prim::Map(_, operands) => operands.iter().try_for_each(|&operand| self.broadcasts(operand, value)),
            Prim::Check { holds, witness, .. } => {
                [holds, witness].iter().try_for_each(|&&it| self.broadcasts(it, value))
            }
            Prim::Read { source, at } => self.addresses(at, *source, value),
            Prim::Update { base, source, at, .. } => self.same(*base, value).and(self.addresses(at, *base, *source)),
            Prim::Reduce { source, dims, .. } => self.agree_but_for(dims, *source, value),
            Prim::Concat { dim, pieces } => {
                pieces.iter().try_for_each(|&piece| self.agree_but_for(&[*dim], piece, value))?;
                let length: i64 = pieces.iter().map(|&piece| self.sizes(piece)[*dim]).sum();
                ensure!(length == sizes[*dim], "pieces of {length} in all do not fill {sizes:?}");
                Ok(())
            }
            Prim::Call(call) => self.writes(call),
            Prim::Structured(structured) => self.structured(structured),
        }
    }

    fn same(&self, a: Value, b: Value) -> Result<(), BrokenIr> {
        self.agree_but_for(&[], a, b)
    }

    fn agree_but_for(&self, dims: &[usize], a: Value, b: Value) -> Result<(), BrokenIr> {
        let (a, b) = (self.sizes(a), self.sizes(b));
        let agree = a.len() == b.len() && (0..a.len()).all(|dim| dims.contains(&dim) || a[dim] == b[dim]);
        ensure!(agree, "the sizes {a:?} and {b:?} differ");
        Ok(())
    }

    /// Kernels stretch only a size that is the constant 1.
    fn broadcasts(&self, from: Value, to: Value) -> Result<(), BrokenIr> {
        let (written, from, to) = (&self.graph.ty(from).sizes, self.sizes(from), self.sizes(to));
        let mut dims = written.iter().zip(from).rev().zip(to.iter().rev());
        let fit = from.len() <= to.len() && dims.all(|((written, own), whole)| *written == 1 || own == whole);
        ensure!(fit, "the sizes {from:?} do not broadcast to {to:?}");
        Ok(())
    }

    /// That `at` is within `target` for each element of `walked`.
    fn addresses(&self, at: &[Coord], target: Value, walked: Value) -> Result<(), BrokenIr> {
        let (ends, sizes) = (self.sizes(target), self.sizes(walked));
        for (coord, &end) in at.iter().zip(ends) {
            let is_inside = match coord {
                Coord::Index(map) => sizes.contains(&0) || stays_below(map, end, sizes, self.bindings),
                Coord::Data(indices) => self.broadcasts(*indices, walked).map(|()| sizes.contains(&0) || end > 0)?,
            };
            ensure!(is_inside, "an index leaves a tensor of the sizes {ends:?}");
        }
        Ok(())
    }

    /// A call's last results are the operands that it writes to, and get their memory.
    fn writes(&self, call: &Call<Value>) -> Result<(), BrokenIr> {
        let (operands, own) = (call.operands(), call.results.len().checked_sub(call.writes.len()));
        let results = own.map_or(&[][..], |own| &call.results[own..]);
        ensure!(results.len() == call.writes.len(), "it writes more operands than it has results");
        for (&at, result) in call.writes.iter().zip(results) {
            let (Some(&&operand), Some(&result)) = (operands.get(at), result.tensor()) else {
                return Err(BrokenIr("it writes an operand that it does not give".into()));
            };
            ensure!(self.graph.ty(operand).dtype == self.graph.ty(result).dtype, "it changes an operand's dtype");
            self.same(operand, result)?;
        }
        Ok(())
    }

    fn structured(&self, Structured { op, call }: &Structured<Value>) -> Result<(), BrokenIr> {
        let exact = |&value: &Value| {
            let sizes: Vec<Size> = self.sizes(value).iter().map(|&size| size.into()).collect();
            TensorType { strides: contiguous_strides(&sizes), sizes, ..*self.graph.ty(value) }
        };
        let operands: Vec<TensorType> = call.operands().into_iter().map(exact).collect();
        let results: Vec<_> = call.results.iter().map(|result| result.map(exact)).collect();
        let tensors = || call.operands().into_iter().chain(call.tensor_results()).map(|&value| self.sizes(value));
        let fit = op.accepts(&operands, &results)
            && match op {
                Operation::Attention(attention) => fits_attention(attention, tensors()),
                Operation::Convolution(Convolution { stride, padding, dilation, groups, .. }) => {
                    stride.iter().chain(padding).chain(dilation).chain([groups]).all(|&step| step <= LONGEST_STEP)
                }
                _ => true,
            };
        ensure!(fit, "it does not take the sizes {:?}", tensors().collect::<Vec<_>>());
        Ok(())
    }
}

/// PyTorch's kernel leaves these checks to its public operator.
fn fits_attention<'a>(attention: &Attention, tensors: impl Iterator<Item = &'a [i64]>) -> bool {
    let Some(AttentionTensors { query, key, value, output, gradients, .. }) = attention.tensors(tensors) else {
        return false;
    };
    let (of_queries, of_keys) = gradients.split_at(gradients.len() / 2);
    !query.contains(&0)
        && !key.contains(&0)
        && (query[0], query[1] % key[1], query[3]) == (key[0], 0, key[3])
        && of_queries.iter().chain([&output]).all(|&sizes| sizes == query)
        && of_keys.iter().chain([&value]).all(|&sizes| sizes == key)
}
