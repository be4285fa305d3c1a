//! Any convolution and its backward, as matrix products with the unfolded image (im2col).

use std::ops::AddAssign;

use firesteel_ir::DType;
use firesteel_ir::structured::Convolution;
use firesteel_runtime::RunError;
use firesteel_runtime::plain::Tensor;

use super::dense::{Dense, sizes_of};
use super::product::product;
use super::{Threads, misfit};
use crate::Element;

type Result<T = ()> = std::result::Result<T, RunError>;

/// The operands and results are well typed. Halves are summed in float32.
pub fn convolve(threads: &Threads, op: &Convolution, operands: &[&Tensor], results: &[Option<Tensor>]) -> Result {
    match operands[0].dtype() {
        DType::F64 => convolve_in::<f64>(threads, op, operands, results),
        _ => convolve_in::<f32>(threads, op, operands, results),
    }
}

fn convolve_in<T>(threads: &Threads, op: &Convolution, operands: &[&Tensor], results: &[Option<Tensor>]) -> Result
where
    T: Element + Default + AddAssign,
{
    let (input, weight, output, bias) = match (operands, results) {
        (&[input, weight, ref bias @ ..], [Some(output)]) => (input, weight, output, bias.first().copied()),
        (&[tangent, input, weight], [_, _, by_bias]) => (input, weight, tangent, by_bias.as_ref()),
        _ => return Err(misfit("a convolution", operands)),
    };
    let (wide, narrow) = if op.transposed { (output, input) } else { (input, output) };
    let is_like = |(gradient, of): (&Option<Tensor>, &Tensor)| gradient.iter().all(|it| it.sizes() == of.sizes());
    let agree = bias.is_none_or(|bias| bias.sizes() == &output.sizes()[1..2])
        && (!op.backward || results.iter().zip([input, weight]).all(is_like));
    let windows = if agree { Windows::new(threads, op, [wide, weight, narrow].map(sizes_of))? } else { None };
    let windows = windows.ok_or_else(|| misfit("a convolution", &[input, weight, output]))?;
    let pass = |to_output: bool, from: &Dense<T>| match to_output != op.transposed {
        true => windows.gather(from, &Dense::copy_of(weight)?),
        false => windows.scatter(from, &Dense::copy_of(weight)?),
    };
    let (channels, pixels) = (output.sizes()[1] as usize, sizes_of(output)[2..].iter().product());

    let [by_input, by_weight, _] = results else {
        let mut sums = pass(true, &Dense::copy_of(input)?)?;
        if let Some(bias) = bias.map(Dense::<T>::copy_of).transpose()? {
            for (plane, &bias) in sums.chunks_mut(pixels).zip(bias.iter().cycle()) {
                plane.iter_mut().for_each(|sum| *sum += bias);
            }
        }
        sums.copy_to(output);
        return Ok(());
    };
    if let Some(gradient) = by_input {
        pass(false, &Dense::copy_of(output)?)?.copy_to(gradient);
    }
    if let Some(gradient) = by_weight {
        windows.correlate::<T>(&Dense::copy_of(wide)?, &Dense::copy_of(narrow)?)?.copy_to(gradient);
    }
    if let Some(gradient) = bias {
        let mut sums = Dense::<f64>::zeros(&[channels])?;
        for (at, plane) in Dense::<f64>::copy_of(output)?.chunks(pixels).enumerate() {
            sums[at % channels] += plane.iter().sum::<f64>();
        }
        sums.copy_to(gradient);
    }
    Ok(())
}

/// The filter slides over the wide side, and each of its places is a pixel of the narrow one.
struct Windows<'a> {
    threads: &'a Threads,
    /// For each tap and each narrow pixel, the wide pixel under it, or -1 for padding.
    under: Dense<i64>,
    /// Each group of each image is a problem of its own.
    problems: usize,
    groups: usize,
    /// These four are of one problem.
    channels: usize,
    wide_pixels: usize,
    weights: [usize; 2],
    narrow: [usize; 2],
}

impl<'a> Windows<'a> {
    /// `None` unless the sizes fit each other.
    fn new(threads: &'a Threads, op: &Convolution, [wide, weight, narrow]: [Vec<usize>; 3]) -> Result<Option<Self>> {
        let (groups, sides) = (op.groups, op.stride.len());
        let fits = |side: usize| {
            let [size, places, taps] = [&wide, &narrow, &weight].map(|sizes| sizes[2 + side] as i128);
            let room = size + 2 * op.padding[side] as i128 - (taps - 1) * op.dilation[side] as i128 - 1;
            // The output padding of a transposed convolution may leave room for further places.
            let most = room.div_euclid(op.stride[side] as i128) + 1;
            most == places || (op.transposed && most > places)
        };
        let agree = (wide[0], Some(wide[1]), narrow[1]) == (narrow[0], weight[1].checked_mul(groups), weight[0])
            && weight[0].is_multiple_of(groups)
            && ![&wide[1..], &narrow[1..], &weight].iter().any(|sizes| sizes.contains(&0));
        if !(agree && (0..sides).all(fits)) {
            return Ok(None);
        }
        let [wide_pixels, taps, pixels] = [&wide, &weight, &narrow].map(|sizes| sizes[2..].iter().product::<usize>());
        let mut under = Dense::<i64>::zeros(&[taps, pixels])?;
        for (at, pixel) in under.iter_mut().enumerate() {
            let (mut tap, mut place, mut pitch) = (at / pixels, at % pixels, 1);
            for side in (0..sides).rev() {
                let [size, places, taps] = [&wide, &narrow, &weight].map(|sizes| sizes[2 + side]);
                let padded = place % places * op.stride[side] + tap % taps * op.dilation[side];
                let Some(position) = padded.checked_sub(op.padding[side]).filter(|&position| position < size) else {
                    *pixel = -1;
                    break;
                };
                *pixel += (position * pitch) as i64;
                (tap, place, pitch) = (tap / taps, place / places, pitch * size);
            }
        }
        let (channels, filters) = (weight[1], weight[0] / groups);
        let (weights, narrow) = ([filters, channels * taps], [filters, pixels]);
        Ok(Some(Self { threads, under, problems: wide[0] * groups, groups, channels, wide_pixels, weights, narrow }))
    }

    /// The sizes of one problem's unfolded image.
    fn unfolded(&self) -> [usize; 2] {
        [self.weights[1], self.narrow[1]]
    }

    /// For each element of that, its place among all wide pixels.
    fn places(&self, problem: usize) -> impl Iterator<Item = Option<usize>> {
        let planes = (0..self.channels).map(move |channel| (problem * self.channels + channel) * self.wide_pixels);
        planes.flat_map(|plane| self.under.iter().map(move |&pixel| usize::try_from(pixel).ok().map(|at| plane + at)))
    }

    fn unfold<T: Element + Default>(&self, wide: &[T], problem: usize, columns: &mut [T]) {
        for (element, place) in columns.iter_mut().zip(self.places(problem)) {
            *element = place.map_or(T::default(), |place| wide[place]);
        }
    }

    /// From the wide side to the narrow one.
    fn gather<T: Element + Default>(&self, wide: &[T], weights: &Dense<T>) -> Result<Dense<T>> {
        let narrow = Dense::zeros(&[self.problems, self.narrow[0], self.narrow[1]])?;
        let mut columns = Dense::zeros(&self.unfolded())?;
        for problem in 0..self.problems {
            self.unfold(wide, problem, &mut columns);
            let (left, right) =
                (weights.matrix(problem % self.groups, self.weights)?, columns.matrix(0, self.unfolded())?);
            product(self.threads, [&left, &right, &narrow.matrix(problem, self.narrow)?], false)?;
        }
        Ok(narrow)
    }

    /// From the narrow side to the wide one.
    fn scatter<T: Element + AddAssign>(&self, narrow: &Dense<T>, weights: &Dense<T>) -> Result<Dense<T>> {
        let mut wide = Dense::zeros(&[self.problems, self.channels, self.wide_pixels])?;
        let columns = Dense::<T>::zeros(&self.unfolded())?;
        for problem in 0..self.problems {
            let (left, right) =
                (weights.transposed(problem % self.groups, self.weights)?, narrow.matrix(problem, self.narrow)?);
            product(self.threads, [&left, &right, &columns.matrix(0, self.unfolded())?], false)?;
            let terms = self.places(problem).zip(columns.iter());
            terms.for_each(|(place, &term)| place.into_iter().for_each(|place| wide[place] += term));
        }
        Ok(wide)
    }

    /// The gradient of the weights.
    fn correlate<T: Element + Default>(&self, wide: &[T], narrow: &Dense<T>) -> Result<Dense<T>> {
        let sums = Dense::zeros(&[self.groups, self.weights[0], self.weights[1]])?;
        let mut columns = Dense::zeros(&self.unfolded())?;
        for problem in 0..self.problems {
            self.unfold(wide, problem, &mut columns);
            let (left, right) = (narrow.matrix(problem, self.narrow)?, columns.transposed(0, self.unfolded())?);
            product(self.threads, [&left, &right, &sums.matrix(problem % self.groups, self.weights)?], true)?;
        }
        Ok(sums)
    }
}
