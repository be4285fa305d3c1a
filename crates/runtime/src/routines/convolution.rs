//! Two-dimensional convolution of contiguous `f32` images, and its backward, on processors without AVX-512.
//!
//! There the library's kernels want a layout of their own, and copy every operand and result on every call.

use std::slice;

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_dense::convolution::{Convolution, Gradients, Slide};
use firesteel_dense::{Multiplier, Real};
use firesteel_ir::program::{View, Window};
use firesteel_ir::{Arg, Call, DType, Size, contiguous_strides};

use super::{Body, Operand, check_sizes};
use crate::RunError;
use crate::memory::Block;

/// Each unfolded element is used once for each filter. With fewer, unfolding costs too much beside the product.
const FEWEST_FILTERS: i64 = 128;
/// With fewer positions in the output, the product's tiles are mostly empty.
const FEWEST_POSITIONS: i64 = 16;

struct Convolve {
    multiplier: Multiplier<f32>,
    /// Stride, padding and dilation, each down and across.
    steps: [[usize; 2]; 3],
    /// For a backward, whether it gives the gradient of the input, the weight and the bias.
    wanted: Option<[bool; 3]>,
}

pub(super) fn recognize(call: &Call<View>, windows: &mut [Window], dtype: DType, isa: Isa) -> Option<Box<dyn Body>> {
    (dtype == DType::F32 && !Isa::Avx512.is_available()).then_some(())?;
    let backward = call.op.contains("backward");
    let [stride, padding, dilation, transposed, _, groups, ..] = call.args.get(3 + usize::from(backward)..)? else {
        return None;
    };
    (number(transposed)? == 0 && number(groups)? == 1).then_some(())?;
    let steps = [pair(stride)?, pair(padding)?, pair(dilation)?];
    let wanted = match &call.results[..] {
        [input, weight, bias] if backward => Some([input, weight, bias].map(|result| result.tensor().is_some())),
        [_] if !backward => None,
        _ => return None,
    };
    let (output, weight) = if backward { (&windows[0], windows.get(2)?) } else { (windows.last()?, windows.get(1)?) };
    let [images, filters, height, width] = &output.sizes[..] else { return None };
    let pays = filters.hint() >= FEWEST_FILTERS && (images * height * width).hint() >= FEWEST_POSITIONS;
    (pays && weight.sizes.len() == 4 && windows.iter().all(is_filled_and_contiguous)).then_some(())?;
    Some(Box::new(Convolve { multiplier: f32::multiplier(isa)?, steps, wanted }))
}

fn number(arg: &Arg<View>) -> Option<usize> {
    if let Arg::Scalar(scalar) = arg { scalar.as_const()?.to_i64().try_into().ok() } else { None }
}

fn pair(arg: &Arg<View>) -> Option<[usize; 2]> {
    let Arg::List(items) = arg else { return None };
    (items.len() <= 2).then_some([number(items.first()?)?, number(items.last()?)?])
}

fn is_filled_and_contiguous(window: &Window) -> bool {
    let mut dims = window.sizes.iter().zip(&window.strides).zip(contiguous_strides(&window.sizes));
    dims.all(|((size, stride), contiguous)| Size::ZERO.surely_lt(size) && (*size == 1 || *stride == contiguous))
}

impl Convolve {
    fn plan(&self, input: &Operand, weight: &Operand) -> Option<Convolution> {
        let [input, weight] = [input, weight].map(sizes_of);
        let (&[images, channels, ..], &[filters, depth, ..]) = (&input[..], &weight[..]) else { return None };
        let slide = |dim: usize| {
            let [stride, padding, dilation] = self.steps.map(|pair| pair[dim]);
            Slide { input: input[2 + dim], taps: weight[2 + dim], stride, padding, dilation }
        };
        (input.len() == 4 && depth == channels).then_some(())?;
        Convolution::new(self.multiplier, [images, channels, filters], [slide(0), slide(1)])
    }
}

impl Body for Convolve {
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError> {
        let (output, input, weight, rest) = match (self.wanted, operands) {
            (None, [input, weight, bias @ .., output]) => (output, input, weight, bias),
            (Some(_), [tangent, input, weight, gradients @ ..]) => (tangent, input, weight, gradients),
            _ => unreachable!("they were recognized"),
        };
        let Some(plan) = self.plan(input, weight).filter(|plan| plan.output_sizes()[..] == sizes_of(output)) else {
            return check_sizes("a convolution", operands, false);
        };
        let likes = [sizes_of(input), sizes_of(weight), vec![plan.output_sizes()[1]]];
        let present = self.wanted.unwrap_or([false, false, !rest.is_empty()]);
        let expected = likes.into_iter().zip(present).filter_map(|(sizes, present)| present.then_some(sizes));
        check_sizes("a convolution", operands, rest.iter().map(sizes_of).eq(expected))?;

        let length = plan.scratch_elements();
        let block = Block::new(length * size_of::<f32>()).ok_or_else(|| RunError::Allocation(vec![length as i64]))?;
        // SAFETY: the caller's promise for contiguous operands, and the block is ours.
        unsafe {
            let read = |operand: &Operand| &*elements(operand);
            let scratch = slice::from_raw_parts_mut(block.address().cast(), length);
            if self.wanted.is_none() {
                plan.forward([input, weight].map(read), rest.first().map(read), &mut *elements(output), scratch, pool);
            } else {
                let operands = [output, input, weight].map(read);
                let mut results = rest.iter().map(|result| &mut *elements(result));
                let [input, weight, bias] = present.map(|present| if present { results.next() } else { None });
                plan.backward(operands, Gradients { input, weight, bias }, scratch, pool);
            }
        }
        Ok(())
    }
}

fn sizes_of(operand: &Operand) -> Vec<usize> {
    operand.extents.sizes.iter().map(|&size| size as usize).collect()
}

fn elements(operand: &Operand) -> *mut [f32] {
    let first = operand.address.cast::<f32>().wrapping_offset(operand.extents.offset as isize);
    std::ptr::slice_from_raw_parts_mut(first, operand.extents.span.unwrap_or(0) as usize)
}
