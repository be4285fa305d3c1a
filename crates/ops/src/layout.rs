//! Rewrites a finished graph so that its convolutions and products get their operands as their fast kernels need them.
//!
//! Our convolutions and cuDNN's want channels-last images, so images stay channels-last from one convolution to the
//! next, and from a forward to its backward. Whatever could tell the difference, such as the caller, a library or a
//! random draw, gets eager's layout. Only types change: a copy that is added here fuses with its neighbours.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, DType, Device, SourceLoc, TensorType, dense_strides};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::gpu_libraries::{cudnn_prefers_channels_last, padded_sides};
use crate::{Cost, cost};

const CONVOLUTIONS: [&str; 2] = ["aten.convolution.default", "aten.convolution_backward.default"];
/// Their results follow the layout of their operands, whoever computes them.
const POOLS: [&str; 4] = [
    "aten.max_pool2d_with_indices.default",
    "aten.max_pool2d_with_indices_backward.default",
    "aten.adaptive_max_pool2d.default",
    "aten.adaptive_max_pool2d_backward.default",
];
/// It refuses some layouts of an operand whose elements it does not read.
const MINDS_LAYOUT: &str = "aten.nll_loss2d_backward.default";
/// Views that leave every dimension in its place.
const CUTS: [&str; 5] = [
    "aten.slice.Tensor",
    "aten.split.Tensor",
    "aten.split_with_sizes.default",
    "aten.alias.default",
    "aten.detach.default",
];
/// Our CPU kernels spread a group's channels or its filters over a vector's lanes, and with fewer most lanes idle.
const FEWEST_LANES: i64 = 4;

/// The tensors at the edge of a graph that nobody but its own forward and backward sees.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hidden<'a> {
    /// How many of the last outputs may have any layout.
    pub outputs: usize,
    /// The positions of inputs that arrive channels-last, whatever their types say.
    pub channels_last: &'a [usize],
}

pub(crate) struct Rewriter<'a> {
    pub old: &'a Graph,
    pub new: Graph,
    pub values: FxHashMap<Value, Value>,
    /// Copies that were made already, by their source and type.
    copies: FxHashMap<(Value, TensorType), Value>,
    /// Old values that are parts of images whose layout has changed.
    cuts: FxHashSet<Value>,
    /// Old values that a convolution reads as images.
    convolved: FxHashSet<Value>,
}

/// `None` if the graph needs no change.
pub fn choose_layouts(graph: &Graph, hidden: Hidden) -> Option<Graph> {
    let changes = |node| convolves(graph, node) || padded_sides(graph, node).is_some();
    if hidden.channels_last.is_empty() && !graph.nodes.keys().any(changes) {
        return None;
    }
    let convolutions = graph.nodes.keys().filter(|&node| convolves(graph, node));
    let convolved = convolutions.flat_map(|node| convolved_images(graph, node)).collect();
    let (new, values, copies, cuts) = Default::default();
    let mut rewriter = Rewriter { old: graph, new, values, copies, cuts, convolved };
    for (position, &input) in graph.inputs.iter().enumerate() {
        let ty = graph.ty(input);
        let ty = if hidden.channels_last.contains(&position) { channels_last(ty) } else { ty.clone() };
        rewriter.values.insert(input, rewriter.new.add_input(ty, false));
    }
    for node in graph.nodes.keys() {
        match padded_sides(graph, node) {
            Some(sides) => rewriter.padded_product(node, sides),
            None if convolves(graph, node) => rewriter.convolution(node),
            None => rewriter.node(node),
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
    is_image(ty) && strides.get(1) == Some(&1) && !ty.has_strides(&channels_last(ty).strides)
}

fn is_image(ty: &TensorType) -> bool {
    (ty.rank() == 4 || ty.rank() == 3 && ty.device == Device::Cpu) && ty.is_native() && ty.is_dense()
}

/// An image as channels-last, and anything else as it is.
fn channels_last(ty: &TensorType) -> TensorType {
    if !is_image(ty) {
        return ty.clone();
    }
    let order: Vec<usize> = [0].into_iter().chain(2..ty.rank()).chain([1]).collect();
    TensorType { strides: dense_strides(&ty.sizes, &order), ..ty.clone() }
}

/// Whether the node is a convolution, or the backward of one, that is best done channels-last.
fn convolves(graph: &Graph, node: NodeId) -> bool {
    let call = &graph.nodes[node].call;
    let Some(kind) = CONVOLUTIONS.iter().position(|&op| op == &*call.op) else { return false };
    let Some(Arg::Scalar(groups)) = call.args.get(8 + kind) else { return false };
    let (Some(groups), Some(&[&input, &weight])) = (groups.as_const(), call.operands().get(kind..kind + 2)) else {
        return false;
    };
    let (operands, groups) = ([graph.ty(input), graph.ty(weight)], groups.to_i64());
    suits_our_kernels(operands, groups) || cudnn_prefers_channels_last(operands, groups)
}

/// Half precision is widened for our kernels, or goes to library kernels that prefer the same layout.
fn suits_our_kernels([input, weight]: [&TensorType; 2], groups: i64) -> bool {
    let is_plain = |ty: &TensorType| {
        ty.device == Device::Cpu && is_image(&ty.densified()) && ty.dtype.widened() == DType::F32 && ty.bytes_hint() > 0
    };
    is_plain(input) && is_plain(weight) && {
        let widest = (weight.sizes[0].hint() / groups.max(1)).max(weight.sizes[1].hint());
        FEWEST_LANES <= if widest == 1 { groups } else { widest }
    }
}

/// The operands that should be channels-last. Our kernels pack a weight from any layout, and cuDNN's do not.
fn convolved_images(graph: &Graph, node: NodeId) -> Vec<Value> {
    let call = &graph.nodes[node].call;
    let images = 1 + usize::from(&*call.op == CONVOLUTIONS[1]);
    let weight = usize::from(graph.ty(*call.operands()[0]).device != Device::Cpu);
    call.operands().into_iter().take(images + weight).copied().collect()
}

impl Rewriter<'_> {
    pub fn copy(
        &mut self,
        op: &str,
        value: Value,
        mut args: Vec<Arg<Value>>,
        ty: TensorType,
        loc: &SourceLoc,
    ) -> Value {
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

    fn as_channels_last(&mut self, old: Value, loc: &SourceLoc) -> Value {
        self.laid_out(old, channels_last(&self.old.ty(old).densified()), loc)
    }

    fn has_moved(&self, old: Value) -> bool {
        self.cuts.contains(&old) || self.new.ty(self.values[&old]) != self.old.ty(old)
    }

    /// Adds `call` in place of the old node. Its result at a position is channels-last if `follows` says so.
    fn push(&mut self, id: NodeId, call: Call<Value>, follows: impl Fn(usize, &TensorType) -> bool) {
        let old = self.old.result_types(id).into_iter().enumerate();
        let types =
            old.map(|(at, result)| result.map(|ty| if follows(at, ty) { channels_last(ty) } else { ty.clone() }));
        let node = self.new.push(call, types.collect());
        let results = self.old.nodes[id].call.tensor_results().copied();
        self.values.extend(results.zip(self.new.nodes[node].call.tensor_results().copied()));
    }

    fn convolution(&mut self, id: NodeId) {
        let (call, mut images) = (&self.old.nodes[id].call, 0..convolved_images(self.old, id).len());
        let renamed = call.with_operands(|&operand| match images.next() {
            Some(_) => self.as_channels_last(operand, &call.loc),
            None => self.as_in_eager(operand, &call.loc),
        });
        self.push(id, renamed, |at, ty| at == 0 || ty.device != Device::Cpu);
    }

    fn node(&mut self, id: NodeId) {
        let (old, call) = (self.old, &self.old.nodes[id].call);
        let moved = call.operands().into_iter().filter(|&&operand| self.has_moved(operand));
        let convolved = call.tensor_results().filter(|result| self.convolved.contains(result));
        // Only results of an image's own rank are images too.
        let rank = moved.chain(convolved).map(|&image| old.ty(image).rank()).max();
        let pools = rank == Some(4) && POOLS.contains(&&*call.op);
        let own = rank.map(|_| cost(old, id)).filter(|&cost| cost != Cost::Library);
        if CUTS.contains(&&*call.op) && call.operands().first().is_some_and(|&&source| self.has_moved(source)) {
            self.cuts.extend(call.tensor_results());
        }
        let renamed = call.with_operands(|&operand| match own {
            _ if pools => self.as_channels_last(operand, &call.loc),
            Some(_) if &*call.op != MINDS_LAYOUT => self.values[&operand],
            _ => self.as_in_eager(operand, &call.loc),
        });
        let follows = pools || own.is_some_and(|cost| cost != Cost::View);
        self.push(id, renamed, |_, ty| follows && Some(ty.rank()) == rank);
    }
}
