//! Convolutions of volumes as convolutions of images, which our CPU kernels run.
//!
//! Each slice of the result is an image of the batch, and the slices under the filter lie side by side as its channels.
//! That copies the input once for each tap in depth. It pays where eager would copy it once for every tap of the
//! filter, as it does for a single volume of moderate size. Elsewhere it runs oneDNN, which is near the peak.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, DType, Device, OpId, Size, SourceLoc, TensorType, aten};
use firesteel_ops::rules::{Args, Slots, require};
use firesteel_target::Target;

use crate::copier::Copier;
use crate::simplify::{push_copy, simplify};

/// Eager gives one volume to oneDNN only if it has more rows than this, over all channels, or a filter wider than 3.
const FEWEST_ROWS_FOR_ONEDNN: i64 = 20480;
/// Our kernels need as many filters, or channels after unfolding.
const FEWEST_LANES: i64 = 4;

/// `None` if nothing changes.
pub fn flatten_volumes(graph: &Graph, target: &Target) -> Option<Graph> {
    let plan = |id| Volume::of(graph, id).filter(|volume| target.cpu.has_linalg_kernels() && volume.repays());
    graph.nodes.keys().find_map(plan)?;
    let (mut copier, mut flat) = Copier::with_inputs(graph);
    for (id, node) in &graph.nodes {
        let Some(volume) = plan(id) else {
            copier.node(&mut flat, id);
            continue;
        };
        let args = Args(node.call.with_operands(|&operand| copier.copy_of(operand)).args);
        let mut writer = Writer { graph: &mut flat, loc: &node.call.loc, volume };
        let values = if node.call.op == aten::convolution { writer.forward(&args) } else { writer.backward(&args) }?;
        for (old, new) in node.call.results.iter().zip(values) {
            if let Some(&old) = old.tensor() {
                copier.bind(old, push_copy(&mut flat, new?, graph.ty(old).clone(), node.call.loc.clone()));
            }
        }
    }
    copier.finish(&mut flat);
    Some(simplify(&flat))
}

/// An ungrouped float32 convolution of three dimensions on the CPU.
struct Volume<'g> {
    input: &'g TensorType,
    weight: &'g TensorType,
    output: &'g TensorType,
    taps: i64,
    /// The stride, the padding and the dilation, for each of the three dimensions.
    steps: [Vec<i64>; 3],
}

impl<'g> Volume<'g> {
    fn of(graph: &'g Graph, node: NodeId) -> Option<Self> {
        let call = &graph.nodes[node].call;
        let at = crate::convolution::CONVOLUTIONS.iter().position(|&op| op == call.op)?;
        let args = Args(call.args.iter().map(|arg| arg.map(&mut |&operand| graph.ty(operand))).collect());
        let (input, weight) = (args.tensor(at)?, args.tensor(at + 1)?);
        let output = if at == 0 { graph.ty(*call.tensor_results().next()?) } else { args.tensor(0)? };
        let suits = |ty: &&TensorType| {
            (ty.dtype, ty.device, ty.opaque) == (DType::F32, Device::Cpu, false) && ty.bytes_hint() > 0
        };
        require(input.rank() == 5 && Arg::tensors(&args.0).into_iter().all(suits) && suits(&output))?;
        require(!args.flag(at + 6)? && args.int(at + 8)? == 1)?;
        let steps =
            |at: usize| Some(args.ints(at)?.into_iter().cycle().take(3).collect::<Vec<_>>()).filter(|it| it.len() == 3);
        let steps = [steps(at + 3)?, steps(at + 4)?, steps(at + 5)?];
        Some(Self { input, weight, output, taps: weight.sizes[2].as_const()?, steps })
    }

    fn repays(&self) -> bool {
        let [volumes, channels, depth, height] = std::array::from_fn(|dim| self.input.sizes[dim].hint());
        let is_narrow = self.weight.sizes[3..].iter().any(|taps| taps.hint() <= 3);
        let eager_unfolds = volumes == 1 && is_narrow && channels * depth * height <= FEWEST_ROWS_FOR_ONEDNN;
        let fills_lanes = self.weight.sizes[0].hint().max(channels * self.taps) >= FEWEST_LANES;
        fills_lanes && eager_unfolds
    }
}

struct Writer<'a> {
    graph: &'a mut Graph,
    loc: &'a SourceLoc,
    volume: Volume<'a>,
}

/// Each slice of a volume becomes an image.
fn image_sizes(volumes: &[Size]) -> Vec<Size> {
    [&[&volumes[0] * &volumes[2], volumes[1].clone()], &volumes[3..]].concat()
}

fn int(number: impl Into<Size>) -> Arg<Value> {
    Arg::Scalar(number.into().into())
}

fn ints(numbers: &[i64]) -> Arg<Value> {
    Arg::List(numbers.iter().map(|&number| int(number)).collect())
}

impl Writer<'_> {
    fn forward(&mut self, args: &Args<Value>) -> Option<Slots<Value>> {
        let operands = [self.unfolded(args.tensor(0)?)?, self.filters(args.tensor(1)?)?].map(Arg::Tensor);
        let call =
            Call::new(aten::convolution, [&operands[..], &[args.arg(2)], &self.settings()].concat(), self.loc.clone());
        let images = self
            .graph
            .push_one(call, TensorType::contiguous(DType::F32, Device::Cpu, image_sizes(&self.volume.output.sizes)));
        Some(vec![Some(self.as_volumes(images)?)])
    }

    fn backward(&mut self, args: &Args<Value>) -> Option<Slots<Value>> {
        let operands =
            [self.as_images(args.tensor(0)?)?, self.unfolded(args.tensor(1)?)?, self.filters(args.tensor(2)?)?];
        let all = [&operands.map(Arg::Tensor)[..], &[args.arg(3)], &self.settings(), &[args.arg(10)]].concat();
        let mut gradients = self.emit_all(aten::convolution_backward, all)?;
        if let Some(images) = gradients[0] {
            gradients[0] = Some(self.overlap_add(images)?);
        }
        if let Some(filters) = gradients[1] {
            let sizes = [0, 2, 1, 3, 4].map(|dim| self.volume.weight.sizes[dim].clone());
            gradients[1] = Some(self.split(filters, &sizes)?);
        }
        Some(gradients)
    }

    /// The arguments of a convolution of images, from its stride to its groups.
    fn settings(&self) -> Vec<Arg<Value>> {
        let steps = self.volume.steps.iter().map(|steps| ints(&steps[1..]));
        steps.chain([Arg::Scalar(false.into()), ints(&[0, 0]), int(1)]).collect()
    }

    fn filters(&mut self, weight: Value) -> Option<Value> {
        let [filters, channels, taps, plane @ ..] = &self.volume.weight.sizes[..] else { return None };
        self.merged(weight, &[&[filters.clone(), channels * taps], plane].concat())
    }

    fn unfolded(&mut self, input: Value) -> Option<Value> {
        let padding = self.volume.steps[1][0];
        let padded = self.emit(aten::constant_pad_nd, input, &[ints(&[0, 0, 0, 0, padding, padding]), int(0)])?;
        let slices = (0..self.volume.taps)
            .map(|tap| self.emit(aten::slice::Tensor, padded, &self.slices_under(tap)).map(Arg::Tensor));
        let slices = Arg::List(slices.collect::<Option<_>>()?);
        let joined = self.emit_all(aten::cat, vec![slices, int(1)])?[0]?;
        self.as_images(joined)
    }

    /// The gradient of [`Self::unfolded`].
    fn overlap_add(&mut self, images: Value) -> Option<Value> {
        let (volumes, padding) = (self.as_volumes(images)?, self.volume.steps[1][0]);
        let mut padded = self.volume.input.sizes.clone();
        padded[2] = &padded[2] + 2 * padding;
        let mut sum = None;
        for tap in 0..self.volume.taps {
            let own =
                self.emit(aten::slice::Tensor, volumes, &[int(1), int(&padded[1] * tap), int(&padded[1] * (tap + 1))])?;
            let placed =
                self.emit(aten::slice_backward, own, &[&[Arg::sizes(&padded)], &self.slices_under(tap)[..]].concat())?;
            sum = sum.map_or(Some(placed), |sum| self.emit(aten::add::Tensor, sum, &[Arg::Tensor(placed)]));
        }
        self.emit(aten::slice::Tensor, sum?, &[int(2), int(padding), int(&padded[2] - padding)])
    }

    /// The dimension, start, end and step of the padded input's slices that one tap meets.
    fn slices_under(&self, tap: i64) -> [Arg<Value>; 4] {
        let (stride, start) = (self.volume.steps[0][0], tap * self.volume.steps[2][0]);
        [int(2), int(start), int((&self.volume.output.sizes[2] - 1) * stride + (start + 1)), int(stride)]
    }

    fn as_images(&mut self, volumes: Value) -> Option<Value> {
        self.merged(volumes, &image_sizes(&self.graph.ty(volumes).sizes))
    }

    fn as_volumes(&mut self, images: Value) -> Option<Value> {
        let output = &self.volume.output.sizes;
        let sizes = [&[output[0].clone(), output[2].clone()], &self.graph.ty(images).sizes[1..]].concat();
        self.split(images, &sizes)
    }

    /// With the depth before the channels, and then reshaped.
    fn merged(&mut self, value: Value, sizes: &[Size]) -> Option<Value> {
        let swapped = self.emit(aten::transpose::int, value, &[int(1), int(2)])?;
        self.emit(aten::view, swapped, &[Arg::sizes(sizes)])
    }

    /// The inverse of [`Self::merged`].
    fn split(&mut self, value: Value, sizes: &[Size]) -> Option<Value> {
        let reshaped = self.emit(aten::view, value, &[Arg::sizes(sizes)])?;
        self.emit(aten::transpose::int, reshaped, &[int(1), int(2)])
    }

    fn emit(&mut self, op: OpId, first: Value, rest: &[Arg<Value>]) -> Option<Value> {
        self.emit_all(op, [&[Arg::Tensor(first)], rest].concat())?[0]
    }

    fn emit_all(&mut self, op: OpId, args: Vec<Arg<Value>>) -> Option<Slots<Value>> {
        firesteel_ops::emit(self.graph, op, args, self.loc.clone()).ok()
    }
}
