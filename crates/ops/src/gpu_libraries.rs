//! Rewrites a finished graph so that NVIDIA's libraries get half-precision operands as their fast kernels need them.
//!
//! - cuBLAS needs rows that are a multiple of 16 bytes, so a large product with others is padded with zeros.
//! - cuDNN convolves channels-last images and transposes all others, so images stay channels-last from one
//!   convolution to the next. Whatever could tell the difference, such as the caller or a random draw, gets eager's layout.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, DType, Device, Outcome, Size, SourceLoc, TensorType, dense_strides};
use rustc_hash::FxHashMap;

use crate::{Cost, cost};

const ALIGNMENT: i64 = 8;
/// A product with a shorter side, or fewer multiplications, gains less than the copies cost.
const PADDED_SIDE: i64 = 128;
const PADDED_WORK: i64 = 1 << 28;
const CONVOLUTIONS: [&str; 2] = ["aten.convolution.default", "aten.convolution_backward.default"];
/// Their results follow the layout of their operands, and are the same in either.
const POOLS: [&str; 2] = ["aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"];

/// The tensors at the edge of a graph that nobody but its own forward and backward sees.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hidden<'a> {
    /// How many of the last outputs may have any layout.
    pub outputs: usize,
    /// The positions of inputs that arrive channels-last, whatever their types say.
    pub channels_last: &'a [usize],
}

struct Rewriter<'a> {
    old: &'a Graph,
    new: Graph,
    values: FxHashMap<Value, Value>,
    /// Copies that were made already, by their source and type.
    copies: FxHashMap<(Value, TensorType), Value>,
}

/// `None` if the graph needs no change.
pub fn suit_gpu_libraries(graph: &Graph, hidden: Hidden) -> Option<Graph> {
    let changes = |node| convolves(graph, node) || padded_sides(graph, node).is_some();
    if hidden.channels_last.is_empty() && !graph.nodes.keys().any(changes) {
        return None;
    }
    let mut rewriter = Rewriter { old: graph, new: Graph::default(), values: <_>::default(), copies: <_>::default() };
    for (position, &input) in graph.inputs.iter().enumerate() {
        let ty = graph.ty(input);
        let ty = if hidden.channels_last.contains(&position) { channels_last(ty) } else { ty.clone() };
        rewriter.values.insert(input, rewriter.new.add_input(ty, false));
    }
    let convolutions = graph.nodes.keys().filter(|&node| convolves(graph, node));
    let convolved: rustc_hash::FxHashSet<Value> =
        convolutions.flat_map(|node| graph.nodes[node].call.operands()).copied().collect();
    for node in graph.nodes.keys() {
        match padded_sides(graph, node) {
            Some(sides) => rewriter.padded_product(node, sides),
            None => rewriter.node(node, graph.nodes[node].call.tensor_results().any(|it| convolved.contains(it))),
        }
    }
    let (seen, loc) = (graph.outputs.len() - hidden.outputs, SourceLoc::default());
    for (position, &output) in graph.outputs.iter().enumerate() {
        let output = if position < seen { rewriter.as_in_eager(output, &loc) } else { rewriter.values[&output] };
        rewriter.new.outputs.push(output);
    }
    rewriter.new.overwrites =
        graph.overwrites.iter().map(|&(at, value)| (at, rewriter.as_in_eager(value, &loc))).collect();
    Some(rewriter.new)
}

/// Whether a tensor of type `ty` that has these real strides is a hidden output that was made channels-last.
pub fn became_channels_last(ty: &TensorType, strides: &[i64]) -> bool {
    is_gpu(ty) && is_image(ty) && strides.get(1) == Some(&1) && !ty.has_strides(&channels_last(ty).strides)
}

fn is_gpu(ty: &TensorType) -> bool {
    matches!(ty.device, Device::Cuda(_))
}

fn is_gpu_half(ty: &TensorType) -> bool {
    is_gpu(ty) && matches!(ty.dtype, DType::F16 | DType::BF16) && !ty.opaque
}

fn is_image(ty: &TensorType) -> bool {
    ty.rank() == 4 && ty.is_native() && ty.is_dense()
}

/// An image as channels-last, and anything else as it is.
fn channels_last(ty: &TensorType) -> TensorType {
    if is_image(ty) {
        TensorType { strides: dense_strides(&ty.sizes, &[0, 2, 3, 1]), ..ty.clone() }
    } else {
        ty.clone()
    }
}

/// Grouped convolutions are left alone: many are faster with channels first.
fn convolves(graph: &Graph, node: NodeId) -> bool {
    let call = &graph.nodes[node].call;
    let Some(kind) = CONVOLUTIONS.iter().position(|&op| op == &*call.op) else { return false };
    let ungrouped = matches!(call.args.get(8 + kind), Some(Arg::Scalar(groups)) if groups.as_const().is_some_and(|it| it.to_i64() == 1));
    ungrouped && call.operands().iter().take(2).all(|&&it| graph.ty(it).rank() == 4 && is_gpu_half(graph.ty(it)))
}

/// The sides `[m, k, n]` that a product should be padded to, if it should.
fn padded_sides(graph: &Graph, node: NodeId) -> Option<[i64; 3]> {
    let call = &graph.nodes[node].call;
    let (a, b) = match (&*call.op, &call.operands()[..]) {
        ("aten.mm.default", &[&a, &b]) => (graph.ty(a), graph.ty(b)),
        ("aten.addmm.default", &[&bias, &a, &b]) if graph.ty(bias).sizes[..] == graph.ty(b).sizes[1..] => {
            (graph.ty(a), graph.ty(b))
        }
        _ => return None,
    };
    let sides = [a.sizes[0].as_const()?, a.sizes[1].as_const()?, b.sizes[1].as_const()?];
    let large =
        sides.iter().all(|&side| side >= PADDED_SIDE) && sides.into_iter().fold(1, i64::saturating_mul) >= PADDED_WORK;
    // Only a side that is the length of some matrix's rows in memory matters.
    let by_columns = |ty: &TensorType| ty.order() == [1, 0];
    let matters = [by_columns(a), !by_columns(a) || by_columns(b), true];
    let padded = std::array::from_fn(|at| sides[at] + if matters[at] { (-sides[at]).rem_euclid(ALIGNMENT) } else { 0 });
    (is_gpu_half(a) && large && padded != sides).then_some(padded)
}

impl Rewriter<'_> {
    fn copy(&mut self, op: &str, value: Value, mut args: Vec<Arg<Value>>, ty: TensorType, loc: &SourceLoc) -> Value {
        if *self.new.ty(value) == ty {
            return value;
        }
        args.insert(0, Arg::Tensor(value));
        let copy = self.copies.entry((value, ty.clone()));
        *copy.or_insert_with(|| self.new.push_one(Call::new(op, args, loc.clone()), ty))
    }

    fn laid_out(&mut self, old: Value, ty: TensorType, loc: &SourceLoc) -> Value {
        self.copy("aten.clone.default", self.values[&old], Vec::new(), ty, loc)
    }

    fn as_in_eager(&mut self, old: Value, loc: &SourceLoc) -> Value {
        self.laid_out(old, self.old.ty(old).clone(), loc)
    }

    fn node(&mut self, id: NodeId, feeds_convolution: bool) {
        let (old, call) = (self.old, &self.old.nodes[id].call);
        let moved = call.operands().iter().any(|&&operand| self.new.ty(self.values[&operand]) != old.ty(operand));
        let own = (moved || feeds_convolution).then(|| cost(old, id)).filter(|&cost| cost != Cost::Library);
        let library_follows = convolves(old, id) || (moved && POOLS.contains(&&*call.op));
        let renamed = call.with_operands(|&operand| match own {
            Some(_) => self.values[&operand],
            None if library_follows => self.laid_out(operand, channels_last(old.ty(operand)), &call.loc),
            None => self.as_in_eager(operand, &call.loc),
        });
        let follows = library_follows || own.is_some_and(|cost| cost != Cost::View);
        let result = |ty: &Outcome<TensorType>| ty.map(|ty| if follows { channels_last(ty) } else { ty.clone() });
        let node = self.new.push(renamed, old.result_types(id).iter().map(result).collect());
        self.values.extend(call.tensor_results().copied().zip(self.new.nodes[node].call.tensor_results().copied()));
    }

    /// `old` with zeros after its elements, up to `sizes`.
    fn padded(&mut self, old: Value, sizes: &[i64], loc: &SourceLoc) -> Value {
        let from = self.old.ty(old);
        let wanted: Vec<Size> = sizes.iter().map(|&size| size.into()).collect();
        if wanted == from.sizes {
            return self.values[&old];
        }
        let ty = TensorType { strides: dense_strides(&wanted, &from.order()), sizes: wanted, ..from.clone() };
        // The two products of a backward then share one padded gradient.
        let producer = self.old.values[old].node.map(|node| &self.old.nodes[node].call);
        if let (Some(call), &[rows, columns]) = (producer.filter(|call| &*call.op == "aten.t.default"), sizes) {
            let source = self.padded(*call.operands()[0], &[columns, rows], loc);
            return self.new.push_one(Call::new(call.op.clone(), vec![Arg::Tensor(source)], loc.clone()), ty);
        }
        let amounts = ty.sizes.iter().zip(&from.sizes).rev().flat_map(|(to, from)| [Size::ZERO, to - from]);
        let args = vec![Arg::sizes(&amounts.collect::<Vec<_>>())];
        self.copy("aten.constant_pad_nd.default", self.values[&old], args, ty, loc)
    }

    fn padded_product(&mut self, id: NodeId, [m, k, n]: [i64; 3]) {
        let (old, call) = (self.old, &self.old.nodes[id].call);
        let shapes = [vec![n], vec![m, k], vec![k, n]];
        let mut shapes = shapes[3 - call.operands().len()..].iter();
        let padded =
            call.with_operands(|&operand| self.padded(operand, shapes.next().expect("three at most"), &call.loc));
        let result = *call.tensor_results().next().expect("a product has a result");
        let ty = old.ty(result);
        let product = self.new.push_one(padded, TensorType::contiguous(ty.dtype, ty.device, vec![m.into(), n.into()]));
        let excess = [Size::ZERO, &ty.sizes[1] - &Size::from(n), Size::ZERO, &ty.sizes[0] - &Size::from(m)];
        let cut = self.copy("aten.constant_pad_nd.default", product, vec![Arg::sizes(&excess)], ty.clone(), &call.loc);
        self.values.insert(result, cut);
    }
}
