//! Which code runs a convolution or its backward, and in whose layout.
//!
//! A library picks its kernel by the strides of its operands, and some of those kernels are wrong. On bfloat16
//! channels-last images, oneDNN's weight gradient may be garbage or overrun its memory if the convolution is dilated,
//! strided, or padded by more than the image's height, and its forward may crash if the padding is wider than the
//! filter. So on the CPU a library always gets eager's layout. On a GPU, send no more by
//! [`Route::LibraryChannelsLast`] than `python -m tools.sweep convolutions` has proved.

use firesteel_ir::{Call, DType, Device, OpId, Outcome, Size, TensorType, aten};
use firesteel_ops::rules::{Args, Convolved};
use firesteel_target::Target;

pub(crate) const CONVOLUTIONS: [OpId; 2] = [aten::convolution, aten::convolution_backward];
/// Our CPU kernels spread a group's channels or its filters over a vector's lanes, and with fewer most lanes idle.
const FEWEST_LANES: i64 = 4;
/// cuDNN's tensor-core kernels read this many channels at once, and pad any other number in a pass of their own.
const CHANNELS_AT_ONCE: i64 = 8;
/// An image with so few channels is worth unfolding, if the result has this many pixels.
const FEW_CHANNELS: i64 = 4;
const MANY_PIXELS: i64 = 1 << 16;
/// Below this many multiplications, setting up the library's convolution takes longer than dot products save.
const LEAST_LIBRARY_WORK: i64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// Our kernels, on channels-last images. The scheduler must select them, or a library would get it.
    Native,
    /// The library, with images and weight channels-last.
    LibraryChannelsLast,
    /// Matrix products, which give channels-last images.
    Products { weight_at: usize },
    /// The library, on a channels-last copy whose `depth` channels hold the pixels under a row of the filter.
    UnfoldedRows { weight_at: usize, depth: i64 },
    /// The library, with eager's strides.
    Library,
}

/// A call of `convolution` or `convolution_backward`.
pub(crate) struct Convolution<'a> {
    /// The position of the weight among the operands. Those before it are images.
    pub weight_at: usize,
    input: &'a TensorType,
    weight: &'a TensorType,
    output: &'a TensorType,
    groups: i64,
    /// Whether it is undilated, not transposed, and padded by at most half its filter.
    is_regular: bool,
    /// Whether its windows cover each pixel once.
    tiles_the_image: bool,
    has_bias: bool,
    /// Whether its strides, paddings and dilations are known when compiling.
    is_constant: bool,
    /// Whether it gives the weight's gradient of a volume whose depth has both a stride and a padding over 1. oneDNN's
    /// float32 kernel may return garbage for that, where its half-precision one is right.
    is_unsafe_to_widen: bool,
    has_one_dtype: bool,
    gives_input_gradient: bool,
    gives_bias_gradient: bool,
}

impl<'a> Convolution<'a> {
    pub fn of<T>(
        call: &Call<T>,
        results: &'a [Outcome<TensorType>],
        type_of: impl Fn(&T) -> &'a TensorType,
    ) -> Option<Self> {
        let input_at = CONVOLUTIONS.iter().position(|&op| op == call.op)?;
        let args = Args(call.args.iter().map(|arg| arg.map(&mut |operand| type_of(operand))).collect());
        let [strides, paddings, dilations, transposed, _, groups] = std::array::from_fn(|at| input_at + 3 + at);
        let groups = args.int(groups).filter(|&groups| groups > 0)?;
        let are_at_most_one = |at| args.ints(at).is_some_and(|steps| steps.iter().all(|&step| step <= 1));
        let (input, weight) = (args.tensor(input_at)?, args.tensor(input_at + 1).filter(|weight| weight.rank() >= 3)?);
        let mut sides = args.sizes(paddings)?.into_iter().cycle().zip(&weight.sizes[2..]);
        let pads_little = sides.all(|(padding, taps)| (padding * 2).surely_le(taps));
        let steps = args.sizes(strides)?.into_iter().cycle().zip(&weight.sizes[2..]).zip(&input.sizes[2..]);
        let tiles = |((step, taps), side): ((Size, &Size), &Size)| {
            side == taps || (step == *taps && side.exact_div(taps).is_some())
        };
        let tiles_the_image = args.sizes(paddings)?.iter().all(|padding| *padding == 0) && steps.into_iter().all(tiles);
        let result = results.iter().find_map(Outcome::tensor)?;
        let gives = |at: usize| matches!(results.get(at), Some(Outcome::Tensor(_)));
        let is_long_in_depth = |at| args.ints(at).is_none_or(|steps| steps.first().is_some_and(|&step| step > 1));
        Some(Self {
            weight_at: input_at + 1,
            input,
            weight,
            output: if input_at == 0 { result } else { args.tensor(0)? },
            groups,
            is_regular: are_at_most_one(dilations) && pads_little && !args.flag(transposed)?,
            tiles_the_image,
            has_bias: input_at == 0 && args.given(2),
            is_constant: [strides, paddings, dilations].into_iter().all(|at| args.ints(at).is_some()),
            is_unsafe_to_widen: input.rank() == 5 && gives(1) && [strides, paddings].into_iter().all(is_long_in_depth),
            has_one_dtype: call.operands().into_iter().all(|operand| type_of(operand).dtype == result.dtype),
            gives_input_gradient: input_at == 1 && gives(0),
            gives_bias_gradient: gives(2),
        })
    }

    pub fn route(&self, target: &Target) -> Route {
        if self.input.device != Device::Cpu {
            return self.route_on_gpu();
        }
        let has_our_dtype = self.input.dtype == DType::F32 || self.is_in_pairs(target) || self.is_widened(target);
        if self.fits_our_kernels() && has_our_dtype && target.cpu.has_linalg_kernels() {
            Route::Native
        } else {
            Route::Library
        }
    }

    fn route_on_gpu(&self) -> Route {
        let is_half = matches!(self.input.dtype, DType::BF16 | DType::F16);
        if !(is_half && self.is_regular && self.is_dense_batch() && self.input.rank() == 4) {
            return Route::Library;
        }
        let is_aligned = self.input.sizes[1].hint() % CHANNELS_AT_ONCE == 0;
        if self.groups == 1 {
            let has_one_window = self.output.sizes[2..].iter().all(|side| *side == 1);
            let is_product = self.tiles_the_image && !self.has_bias && !self.gives_bias_gradient;
            let weight_at = self.weight_at;
            return match self.unfolded_depth() {
                _ if is_product && (has_one_window || !is_aligned) => Route::Products { weight_at },
                Some(depth) => Route::UnfoldedRows { weight_at, depth },
                None => Route::LibraryChannelsLast,
            };
        }
        // cuDNN is as often slower as quicker with other groups channels-last.
        let is_quicker = self.is_depthwise() && self.weight.sizes[0] == self.groups && is_aligned;
        let rounds_alike = !self.has_bias || self.rounds_before_bias();
        if is_quicker && rounds_alike { Route::LibraryChannelsLast } else { Route::Library }
    }

    /// The channels of its input with the rows unfolded, if that pays: the copy must be no larger than the output.
    fn unfolded_depth(&self) -> Option<i64> {
        let (channels, taps) = (self.weight.sizes[1].as_const()?, self.weight.sizes[3].as_const()?);
        let depth = ((channels * taps) as u64).next_multiple_of(2 * CHANNELS_AT_ONCE as u64) as i64;
        let [_, filters, rows, _] = std::array::from_fn(|dim| self.output.sizes[dim].hint());
        let pays = channels <= FEW_CHANNELS
            && taps > 1
            && self.output.numel().hint() >= MANY_PIXELS * filters
            && depth * self.input.sizes[2].hint() <= filters * (rows + taps);
        (pays && self.is_constant && !self.gives_input_gradient && !self.gives_bias_gradient).then_some(depth)
    }

    /// Whether eager on a GPU adds the bias to a result that it has rounded. It does after cuDNN, which runs all but
    /// the depthwise convolutions of images that are not channels-last.
    pub fn rounds_before_bias(&self) -> bool {
        let is_channels_last = Convolved::Input.asks_for_channels_last(self.input)
            || Convolved::Weight.asks_for_channels_last(self.weight);
        !self.is_depthwise() || is_channels_last
    }

    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.weight.sizes[1] == 1
    }

    /// Whether our kernels run it on bfloat16 dot products, which need two channels or two filters in a group.
    fn is_in_pairs(&self, target: &Target) -> bool {
        let is_lanewise = self.weight.sizes[1] == 1 && self.weight.sizes[0].may_equal(&self.groups.into());
        self.input.dtype == DType::BF16 && target.cpu.has_bfloat16_kernels() && self.fits_our_kernels() && !is_lanewise
    }

    /// Whether it is in half precision, and computed in float32.
    pub fn is_widened(&self, target: &Target) -> bool {
        let sides = self.output.sizes.iter().chain(&self.weight.sizes[1..]);
        let is_small = sides.map(Size::hint).fold(1, i64::saturating_mul) < LEAST_LIBRARY_WORK;
        // The library cannot be trusted with images channels-last, and any other layout costs two transpositions.
        let library_gains_little = self.is_depthwise() || is_small || self.input.rank() == 4;
        let is_cpu_half = self.input.device == Device::Cpu && matches!(self.input.dtype, DType::BF16 | DType::F16);
        let is_quicker = target.cpu.is_slow(self.input.dtype) || (!target.cpu.library_is_tuned && library_gains_little);
        is_cpu_half && is_quicker && !self.is_in_pairs(target) && !self.is_unsafe_to_widen
    }

    fn is_dense_batch(&self) -> bool {
        let is_alike = |ty: &TensorType| {
            ty.is_native() && (ty.device, ty.rank()) == (self.input.device, self.input.rank()) && ty.bytes_hint() > 0
        };
        self.has_one_dtype && [self.input, self.weight, self.output].into_iter().all(is_alike)
    }

    /// But for its dtype and its strides.
    fn fits_our_kernels(&self) -> bool {
        let widest = (self.weight.sizes[0].hint() / self.groups).max(self.weight.sizes[1].hint());
        let lanes = if widest == 1 { self.groups } else { widest };
        let is_cpu_image = self.input.device == Device::Cpu && self.input.rank() <= 4 && self.is_dense_batch();
        is_cpu_image && lanes >= FEWEST_LANES && self.is_constant && !self.gives_bias_gradient
    }
}
