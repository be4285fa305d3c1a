//! Convolution of channels-last images of one or two dimensions, and its backward.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::convolution::{Channel, Convolution, Convolver, Filters, Images, Slide};
use firesteel_cpu_linalg::{Finish, bf16};
use firesteel_ir::program::View;
use firesteel_ir::{Bindings, DType, Outcome, structured};

use super::{Body, Multiply, Operand, check_sizes};
use crate::RunError;

/// Eager unfolds a lone float32 image of up to this many elements, unless the filter is grouped or over this size both ways.
/// That multiplies the padding, which its other kernels skip.
const UNFOLDED_ELEMENTS: usize = 20480;
const UNFOLDED_TAPS: usize = 3;

struct Convolve<T: Channel> {
    convolver: Convolver<T>,
    /// Stride, padding and dilation, each down and across.
    steps: [[usize; 2]; 3],
    groups: usize,
    /// Whether input and output have changed places.
    is_transposed: bool,
    /// For a backward, whether it gives the gradient of the input and that of the weight.
    wanted: Option<[bool; 2]>,
}

/// A convolution that takes an epilogue, as a product with a row for each pixel does.
struct Forward<T: Channel>(Convolve<T>);

pub(super) fn link(
    op: &structured::Convolution,
    results: &[Outcome<View>],
    dtype: DType,
    isa: Isa,
) -> Option<Box<dyn Body>> {
    match dtype {
        DType::F32 => body::<f32>(op, results, isa),
        DType::BF16 => body::<bf16>(op, results, isa),
        _ => None,
    }
}

fn body<T: Channel>(op: &structured::Convolution, results: &[Outcome<View>], isa: Isa) -> Option<Box<dyn Body>> {
    // A signal is an image of one row, for which the setting is `idle`.
    let pair = |steps: &[usize], idle: usize| match *steps {
        [across] => Some([idle, across]),
        [down, across] => Some([down, across]),
        _ => None,
    };
    let convolve = Convolve {
        convolver: T::convolver(isa)?,
        steps: [pair(&op.stride, 1)?, pair(&op.padding, 0)?, pair(&op.dilation, 1)?],
        groups: op.groups,
        is_transposed: op.transposed,
        wanted: op.backward.then(|| [0, 1].map(|at| results[at].tensor().is_some())),
    };
    Some(if op.backward || op.transposed { Box::new(convolve) } else { Box::new(Forward(convolve)) })
}

impl<T: Channel> Convolve<T> {
    /// `None` unless the sizes fit each other.
    fn plan(&self, input: &Operand, weight: &Operand, output: &Operand) -> Option<Convolution> {
        let ([filters, channels, taps @ ..], given) = (sizes_of(weight), sizes_of(input));
        let [wide, narrow] = if self.is_transposed { [output, input] } else { [input, output] }.map(sizes_of);
        let slides = [0, 1].map(|side| {
            let [stride, padding, dilation] = self.steps.map(|pair| pair[side]);
            Slide { input: wide[2 + side], output: narrow[2 + side], taps: taps[side], stride, padding, dilation }
        });
        // The output padding of a transposed convolution may leave room for further positions.
        let fits = |slide: &Slide| {
            slide.fitting().is_some_and(|most| most == slide.output || self.is_transposed && most > slide.output)
        };
        let agree = wide[0] == narrow[0] && wide[1] == channels * self.groups && narrow[1] == filters;
        let is_unfolded = T::IS_WIDE
            && self.groups == 1
            && given[0] == 1
            && given.iter().product::<usize>() <= UNFOLDED_ELEMENTS
            && taps[0].min(taps[1]) <= UNFOLDED_TAPS;
        (agree && filters.is_multiple_of(self.groups) && slides.iter().all(fits)).then_some(Convolution {
            images: wide[0],
            groups: self.groups,
            channels,
            filters: filters / self.groups,
            slides,
            multiplies_padding: is_unfolded,
        })
    }

    /// # Safety
    /// As for [`Multiply::multiply`].
    unsafe fn run_then(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError> {
        let (output, input, weight, rest) = match (self.wanted, operands) {
            (None, [input, weight, bias @ .., output]) => (output, input, weight, bias),
            (Some(_), [tangent, input, weight, gradients @ ..]) => (tangent, input, weight, gradients),
            _ => unreachable!("they were linked"),
        };
        let mut others = rest.iter();
        let [by_input, by_weight] =
            self.wanted.unwrap_or_default().map(|wanted| if wanted { others.next() } else { None });
        let bias = others.next();
        let has_sizes =
            |tensor: Option<&Operand>, sizes: &[i64]| tensor.is_none_or(|it| it.extents.sizes[..] == *sizes);
        let agree = has_sizes(by_input, &input.extents.sizes)
            && has_sizes(by_weight, &weight.extents.sizes)
            && has_sizes(bias, &output.extents.sizes[1..2]);
        // A size that depends on data may turn out to be 0. Eager takes that for the batch alone.
        let is_filled = [input, weight, output].iter().all(|tensor| !tensor.extents.sizes[1..].contains(&0));
        let Some(plan) = self.plan(input, weight, output).filter(|_| agree && is_filled && weight.extents.sizes[0] > 0)
        else {
            return check_sizes("a convolution", operands, false);
        };
        // SAFETY: the caller's promise; the sizes fit the plan, the scheduler saw to the layouts, and results have no gaps.
        unsafe {
            if plan.images == 0 {
                by_weight
                    .into_iter()
                    .for_each(|it| it.first::<T>().write_bytes(0, it.extents.span.unwrap_or(0) as usize));
                return Ok(());
            }
            let widened = |bias: &Operand| {
                let elements = std::slice::from_raw_parts(bias.first::<T>(), bias.extents.sizes[0] as usize);
                Vec::from_iter(elements.iter().map(|element| element.widened()))
            };
            let pass = |forwards: bool, source, bias: Option<&Operand>, target| {
                let bias = bias.map(widened);
                let operands = (images(source), filters(weight), bias.as_deref());
                match forwards != self.is_transposed {
                    true => self.convolver.output(&plan, operands, images(target), pool, finish),
                    false => self.convolver.input_gradient(&plan, operands, images(target), pool),
                }
            };
            if self.wanted.is_none() {
                pass(true, input, bias, output);
            }
            if let Some(gradient) = by_weight {
                let (wide, narrow) = if self.is_transposed { (output, input) } else { (input, output) };
                self.convolver.weight_gradient(&plan, (images(wide), images(narrow)), filters(gradient), pool);
            }
            if let Some(gradient) = by_input {
                pass(false, output, None, gradient);
            }
        }
        Ok(())
    }
}

impl<T: Channel> Body for Convolve<T> {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        // SAFETY: the caller's promise.
        unsafe { self.run_then(operands, pool, &|_| ()) }
    }
}

impl<T: Channel> Multiply for Forward<T> {
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError> {
        // SAFETY: the caller's promise.
        unsafe { self.0.run_then(operands, pool, finish) }
    }
}

/// The sizes or strides of a tensor as those of an image, where a signal gets `row` as its third.
fn as_image(numbers: &[i64], row: i64) -> [i64; 4] {
    [numbers[0], numbers[1], if numbers.len() == 4 { numbers[2] } else { row }, numbers[numbers.len() - 1]]
}

fn sizes_of(operand: &Operand) -> [usize; 4] {
    as_image(&operand.extents.sizes, 1).map(|size| size as usize)
}

fn strides_of(operand: &Operand) -> [isize; 4] {
    as_image(&operand.extents.strides, 0).map(|stride| stride as isize)
}

fn images<T>(operand: &Operand) -> Images<T> {
    let [image, _, row, pixel] = strides_of(operand);
    Images { first: operand.first(), strides: [image, row, pixel] }
}

fn filters<T>(operand: &Operand) -> Filters<T> {
    let [filter, channel, row, tap] = strides_of(operand);
    Filters { first: operand.first(), strides: [filter, channel, if sizes_of(operand)[3] == 1 { row } else { tap }] }
}
