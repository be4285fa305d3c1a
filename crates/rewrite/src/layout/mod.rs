//! Rewrites a finished graph so that its convolutions and products get their operands as their fast kernels need them.
//!
//! Our convolutions want channels-last images, and so does cuDNN on one [`Route`], so images stay channels-last
//! from one convolution to the next, and from a forward to its backward. Whatever could tell the difference, such as the
//! caller, any other library call or a random draw, gets eager's layout. Only types change: a copy that is added here
//! fuses with its neighbours.

use firesteel_target::Target;
mod padding;
mod patches;
mod stems;
mod views;

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, Device, OpId, Outcome, SourceLoc, TensorType, aten, dense_strides};
use firesteel_ops::{Cost, cost, lowers_natively};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) use self::padding::aligned_length;
use self::padding::padded_sides;
use crate::convolution::{CONVOLUTIONS, Convolution, Route};

/// Our kernels for these are quickest on channels-last images, even where they scatter.
const POOLS: [OpId; 4] = [
    aten::max_pool2d_with_indices,
    aten::max_pool2d_with_indices_backward,
    aten::adaptive_max_pool2d,
    aten::adaptive_max_pool2d_backward,
];
/// Views that leave every dimension in its place.
const CUTS: [OpId; 5] = [aten::slice::Tensor, aten::split::Tensor, aten::split_with_sizes, aten::alias, aten::detach];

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
    /// Old values that are parts of images whose layout has changed.
    cuts: FxHashSet<Value>,
    /// Old values that a convolution wants channels-last.
    convolved: FxHashSet<Value>,
    /// Old views with gaps or overlap, which no copy could give eager's strides, as views of a copy that has them.
    eager_views: FxHashMap<Value, Value>,
}

/// `None` if the graph needs no change.
pub fn assign_layouts(graph: &Graph, hidden: Hidden, target: &Target) -> Option<Graph> {
    let convolutions = graph.nodes.keys().filter_map(|node| Some((node, Moved::of(graph, node, target)?)));
    let convolutions: FxHashMap<NodeId, Moved> = convolutions.collect();
    let pads = |node| padded_sides(graph, node).is_some();
    if hidden.channels_last.is_empty() && convolutions.is_empty() && !graph.nodes.keys().any(pads) {
        return None;
    }
    let convolved =
        convolutions.iter().flat_map(|(&node, moved)| graph.nodes[node].call.operands().into_iter().take(moved.images));
    let convolved = convolved.copied().collect();
    let (new, values, copies, cuts, eager_views) = Default::default();
    let mut rewriter = Rewriter { old: graph, new, values, copies, cuts, convolved, eager_views };
    for (position, &input) in graph.inputs.iter().enumerate() {
        let ty = graph.ty(input);
        let ty = if hidden.channels_last.contains(&position) { channels_last(ty) } else { ty.clone() };
        rewriter.values.insert(input, rewriter.new.add_input(ty, false));
    }
    for node in graph.nodes.keys() {
        match (padded_sides(graph, node), convolutions.get(&node)) {
            (Some(sides), _) => rewriter.padded_product(node, sides),
            (_, Some(&Moved { route: Route::Products { weight_at }, .. })) => {
                rewriter.convolution_by_products(node, weight_at);
            }
            (_, Some(&Moved { route: Route::UnfoldedRows { weight_at, depth }, .. })) => {
                rewriter.convolution_of_unfolded_rows(node, weight_at, depth);
            }
            (_, Some(&moved)) => rewriter.convolution(node, moved),
            _ => rewriter.node(node),
        }
    }
    let (seen, loc) = (graph.outputs.len() - hidden.outputs, SourceLoc::default());
    for (position, &output) in graph.outputs.iter().enumerate() {
        // The backward would not notice a change in the strides of dimensions of size 1, but a library does.
        let moved = rewriter.values[&output];
        let stays = position >= seen && !rewriter.new.ty(moved).has_strides(&graph.ty(output).strides);
        let output = if stays { moved } else { rewriter.as_in_eager(output, &loc) };
        rewriter.new.outputs.push(output);
    }
    rewriter.new.overwrites =
        graph.overwrites.iter().map(|&(at, value)| (at, rewriter.as_in_eager(value, &loc))).collect();
    Some(rewriter.new)
}

/// Whether a hidden output of type `ty` may be made channels-last. If it was, its second stride is 1.
pub fn may_become_channels_last(ty: &TensorType) -> bool {
    is_image(ty) && !ty.has_strides(&channels_last(ty).strides)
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

/// A weight or a bias as our kernels read it: in any order, but without gaps and with its taps row by row.
fn packable(ty: &TensorType) -> TensorType {
    let has_even_taps = match (&ty.sizes[..], &ty.strides[..]) {
        ([_, _, height, width], [_, _, row, tap]) => *height == 1 || *width == 1 || *row == width * tap,
        _ => true,
    };
    if has_even_taps && ty.is_dense() {
        return ty.clone();
    }
    TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone())
}

/// A convolution that does not run in eager's layout.
#[derive(Clone, Copy)]
struct Moved {
    route: Route,
    /// How many of its first operands are channels-last. For a library, those include the weight.
    images: usize,
}

impl Moved {
    fn of(graph: &Graph, node: NodeId, target: &Target) -> Option<Self> {
        let call = &graph.nodes[node].call;
        let results = CONVOLUTIONS.contains(&call.op).then(|| graph.result_types(node))?;
        let convolution = Convolution::of(call, &results, |&value| graph.ty(value))?;
        match convolution.route(target) {
            route @ Route::Native => Some(Self { route, images: convolution.weight_at }),
            route @ Route::LibraryChannelsLast => Some(Self { route, images: convolution.weight_at + 1 }),
            // A gradient is a matrix as it lies only if it is channels-last. The input is copied in any case.
            route @ Route::Products { weight_at } => Some(Self { route, images: weight_at - 1 }),
            route @ Route::UnfoldedRows { weight_at, .. } => Some(Self { route, images: weight_at }),
            Route::Library => None,
        }
    }
}

impl Rewriter<'_> {
    fn copy(&mut self, op: OpId, value: Value, mut args: Vec<Arg<Value>>, ty: TensorType, loc: &SourceLoc) -> Value {
        if *self.new.ty(value) == ty {
            return value;
        }
        args.insert(0, Arg::Tensor(value));
        let copy = self.copies.entry((value, ty.clone()));
        *copy.or_insert_with(|| self.new.push_one(Call::new(op, args, loc.clone()), ty))
    }

    fn laid_out(&mut self, old: Value, ty: TensorType, loc: &SourceLoc) -> Value {
        self.copy(aten::clone, self.values[&old], Vec::new(), ty, loc)
    }

    fn as_in_eager(&mut self, old: Value, loc: &SourceLoc) -> Value {
        let view = self.eager_views.get(&old).copied();
        view.unwrap_or_else(|| self.laid_out(old, self.old.ty(old).clone(), loc))
    }

    fn as_channels_last(&mut self, old: Value, loc: &SourceLoc) -> Value {
        self.laid_out(old, channels_last(&self.old.ty(old).densified()), loc)
    }

    fn has_moved(&self, old: Value) -> bool {
        self.cuts.contains(&old) || self.new.ty(self.values[&old]) != self.old.ty(old)
    }

    /// The types of the old node's results, as `change` makes them from their positions and types.
    fn result_types(&self, id: NodeId, change: impl Fn(usize, &TensorType) -> TensorType) -> Vec<Outcome<TensorType>> {
        let old = self.old.result_types(id).into_iter().enumerate();
        old.map(|(at, result)| result.map(|ty| change(at, ty))).collect()
    }

    /// Adds `call`, and pairs the old node's results with its own.
    fn push(&mut self, id: NodeId, call: Call<Value>, types: Vec<Outcome<TensorType>>) -> Vec<(Value, Value)> {
        let node = self.new.push(call, types);
        let results = self.old.nodes[id].call.tensor_results().copied();
        results.zip(self.new.nodes[node].call.tensor_results().copied()).collect()
    }

    fn push_as_in_eager(&mut self, id: NodeId) -> Vec<(Value, Value)> {
        let call = &self.old.nodes[id].call;
        let renamed = call.with_operands(|&operand| self.as_in_eager(operand, &call.loc));
        self.push(id, renamed, self.old.result_types(id))
    }

    fn convolution(&mut self, id: NodeId, Moved { route, images }: Moved) {
        let (call, mut images) = (&self.old.nodes[id].call, 0..images);
        let renamed = call.with_operands(|&operand| match images.next() {
            Some(_) => self.as_channels_last(operand, &call.loc),
            None => self.laid_out(operand, packable(self.old.ty(operand)), &call.loc),
        });
        let follows = |at: usize| at == 0 || route == Route::LibraryChannelsLast;
        let types =
            self.result_types(id, |at, ty| if follows(at) { channels_last(&ty.densified()) } else { packable(ty) });
        let results = self.push(id, renamed, types);
        self.values.extend(results);
    }

    fn node(&mut self, id: NodeId) {
        let results = self.push_following(id).unwrap_or_else(|| self.push_as_in_eager(id));
        self.values.extend(results);
    }

    /// Adds a node next to a channels-last image in that layout, if our own kernels run it so.
    fn push_following(&mut self, id: NodeId) -> Option<Vec<(Value, Value)>> {
        let (old, call) = (self.old, &self.old.nodes[id].call);
        let moved = call.operands().into_iter().filter(|&&operand| self.has_moved(operand));
        let convolved = call.tensor_results().filter(|result| self.convolved.contains(result));
        // Only results of an image's own rank are images too.
        let rank = moved.chain(convolved).map(|&image| old.ty(image).rank()).max()?;
        let (cost, pools) = (cost(old, id), rank == 4 && POOLS.contains(&call.op));
        if cost == Cost::Library && !pools {
            return None;
        }
        let renamed =
            call.with_operands(
                |&operand| {
                    if pools { self.as_channels_last(operand, &call.loc) } else { self.values[&operand] }
                },
            );
        let follows = |ty: &TensorType| cost != Cost::View && ty.rank() == rank;
        let types = self.result_types(id, |_, ty| if follows(ty) { channels_last(ty) } else { ty.clone() });
        if !lowers_natively(&self.new, &renamed, &types) {
            return None;
        }
        if CUTS.contains(&call.op) && call.operands().first().is_some_and(|&&source| self.has_moved(source)) {
            self.cuts.extend(call.tensor_results());
        }
        if cost == Cost::View && call.tensor_results().any(|&view| !old.ty(view).is_dense()) {
            let views = self.push_as_in_eager(id);
            self.eager_views.extend(views);
        }
        Some(self.push(id, renamed, types))
    }
}
