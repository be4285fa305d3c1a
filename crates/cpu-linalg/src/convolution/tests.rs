//! Random convolutions against the definition. Small whole numbers make every sum exact.

use std::sync::Mutex;

use fastrand::Rng;
use firesteel_cpu::Isa;

use super::*;
use crate::Rectangle;

/// Claims to have many threads, so that work is cut as it would be for them.
struct Pretended(usize);

impl ThreadPool for Pretended {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).for_each(task);
    }
}

/// The output and the two gradients, from the input, weight, tangent and bias. Weights are contiguous.
fn by_definition(it: &Convolution, [input, weight, tangent, bias]: &[Vec<f32>; 4]) -> [Vec<f32>; 3] {
    let ([down, across], taps) = (it.slides, it.taps());
    let [mut output, mut by_input, mut by_weight] = [tangent, input, weight].map(|like| vec![0.0; like.len()]);
    for (at, &tangent) in tangent.iter().enumerate() {
        let (position, filter) = (at / bias.len(), at % bias.len());
        output[at] = bias[filter];
        for tap in 0..taps {
            let under = |slide: Slide, output: usize, tap: usize| {
                (output * slide.stride).checked_add_signed(slide.shift(tap)).filter(|&at| at < slide.input)
            };
            let row = under(down, position / across.output % down.output, tap / across.taps);
            let pixel = row.zip(under(across, position % across.output, tap % across.taps));
            let image = position / across.output / down.output;
            let pixel = pixel.map(|(row, column)| (image * down.input + row) * across.input + column);
            for channel in 0..if pixel.is_some() || it.multiplies_padding { it.channels } else { 0 } {
                let x = pixel.map(|pixel| (pixel * it.groups + filter / it.filters) * it.channels + channel);
                let (w, value) = ((filter * it.channels + channel) * taps + tap, x.map_or(0.0, |x| input[x]));
                output[at] += value * weight[w];
                by_weight[w] += value * tangent;
                x.into_iter().for_each(|x| by_input[x] += tangent * weight[w]);
            }
        }
    }
    [output, by_input, by_weight]
}

fn check(it: &Convolution, rng: &mut Rng) {
    let ([down, across], taps) = (it.slides, it.taps());
    let (channels, filters) = (it.groups * it.channels, it.groups * it.filters);
    let pixels = [down.input * across.input, down.output * across.output].map(|plane| plane * it.images);
    let lengths = [pixels[0] * channels, filters * it.channels * taps, pixels[1] * filters, filters];
    let mut operands = lengths.map(|length| Vec::from_iter((0..length).map(|_| f32::from(rng.i8(-3..4)))));
    let spoiled = &mut operands[rng.usize(..4)];
    *rng.choice(spoiled).expect("no tensor is empty") = f32::INFINITY;
    let want = by_definition(it, &operands);
    check_in::<f32>(it, operands.clone(), &want, |number| number, rng);
    if !it.is_depthwise() {
        check_in(it, operands, &want, bf16::from_f32, rng);
    }
}

fn check_in<T: Channel>(
    it: &Convolution,
    operands: [Vec<f32>; 4],
    want: &[Vec<f32>; 3],
    round: fn(f32) -> T,
    rng: &mut Rng,
) {
    let ([down, across], taps) = (it.slides, it.taps());
    let (channels, filters, bias) = (it.groups * it.channels, it.groups * it.filters, operands[3].clone());

    let by_taps = rng.bool();
    let strides = if by_taps { [it.channels * taps, 1, it.channels] } else { [it.channels * taps, taps, 1] };
    let place = |at: usize| {
        Iterator::zip([at / taps / it.channels, at / taps % it.channels, at % taps].into_iter(), strides)
            .map(|(index, stride)| index * stride)
            .sum::<usize>()
    };
    let [mut input, plain, mut tangent, _] = operands.map(|operand| Vec::from_iter(operand.into_iter().map(round)));
    let mut weight = plain.clone();
    plain.iter().enumerate().for_each(|(at, &value)| weight[place(at)] = value);
    let inputs = |elements: &mut Vec<T>| Images::packed(elements.as_mut_ptr(), [down.input, across.input], channels);
    let outputs = |elements: &mut Vec<T>| Images::packed(elements.as_mut_ptr(), [down.output, across.output], filters);
    let weights =
        |elements: &mut Vec<T>| Filters { first: elements.as_mut_ptr(), strides: strides.map(|by| by as isize) };
    let (x, w, g) = (inputs(&mut input), weights(&mut weight), outputs(&mut tangent));
    let pool = &Pretended([1, 2, 64][rng.usize(..3)]);
    for convolver in Isa::available().into_iter().filter_map(T::convolver) {
        let [mut output, mut by_input, mut by_weight] = want.clone().map(|like| vec![round(0.5); like.len()]);
        let finished = Mutex::new(vec![0; output.len()]);
        let finish = |part: &Rectangle| {
            let counts = &mut finished.lock().unwrap();
            part.rows.clone().for_each(|row| part.columns.clone().for_each(|at| counts[row * filters + at] += 1));
        };
        // SAFETY: each tensor has a vector of its own, of its size.
        unsafe {
            convolver.output(it, (x, w, Some(&bias)), outputs(&mut output), pool, &finish);
            convolver.input_gradient(it, (g, w, None), inputs(&mut by_input), pool);
            convolver.weight_gradient(it, (x, g), weights(&mut by_weight), pool);
        }
        assert!(finished.into_inner().unwrap().iter().all(|&count| count == 1), "{it:?}");
        let got = [output, by_input, (0..by_weight.len()).map(|at| by_weight[place(at)]).collect()];
        for (result, (got, want)) in got.iter().zip(want).enumerate() {
            let same = |(a, &b): (&T, &f32)| a.widened() == round(b).widened() || a.widened().is_nan() && b.is_nan();
            assert!(
                got.iter().zip(want).all(same),
                "{} result {result} of {it:?}, {by_taps}, {} threads",
                T::STORED,
                pool.0
            );
        }
    }
}

fn fitted(slide: Slide) -> Option<Slide> {
    Some(Slide { output: slide.fitting()?, ..slide })
}

#[test]
fn any_stride_padding_dilation_and_grouping_is_exact() {
    let mut rng = Rng::with_seed(0);
    for _ in 0..1_500 {
        let slides = [(); 2].map(|()| {
            let (stride, dilation) = ([1, 1, 2, 3][rng.usize(..4)], rng.usize(1..4));
            fitted(Slide {
                input: rng.usize(1..9),
                output: 0,
                taps: rng.usize(1..5),
                stride,
                padding: rng.usize(0..4),
                dilation,
            })
        });
        let [groups, channels, filters] = match rng.usize(..4) {
            0 => [rng.usize(1..90), 1, 1],
            1 => [rng.usize(2..4), rng.usize(1..10), rng.usize(1..10)],
            2 => [1, rng.usize(1..70), rng.usize(1..4)],
            _ => [1, rng.usize(1..12), rng.usize(1..70)],
        };
        if let [Some(down), Some(across)] = slides {
            let (images, multiplies_padding) = (rng.usize(1..3), rng.u8(..4) == 0);
            check(
                &Convolution { images, groups, channels, filters, slides: [down, across], multiplies_padding },
                &mut rng,
            );
        }
    }
}

#[test]
fn several_layers_strips_and_chunks_are_exact() {
    let mut rng = Rng::with_seed(1);
    for ([images, groups, channels, filters], sides, taps, stride) in [
        ([3, 1, 150, 140], [4, 3], [3, 3], 1),
        ([2, 2, 50, 9], [33, 29], [3, 3], 2),
        ([1, 1, 400, 390], [2, 5], [1, 1], 1),
        ([9, 1, 100, 5], [10, 11], [1, 1], 1),
        ([3, 1, 130, 131], [3, 2], [1, 1], 1),
        ([3, 1, 131, 130], [1, 1], [1, 1], 1),
        ([2, 1, 3, 20], [61, 58], [7, 7], 2),
        ([1, 1, 52, 4], [1, 1700], [1, 4], 2),
        ([3, 45, 1, 1], [30, 31], [5, 5], 1),
        ([3, 2, 261, 259], [2, 3], [3, 3], 2),
        ([1, 1, 3, 17], [33, 32], [16, 16], 16),
    ] {
        let slide = |side: usize| Slide {
            input: sides[side],
            output: 0,
            taps: taps[side],
            stride,
            padding: taps[side] / 2,
            dilation: 1,
        };
        let slides = [0, 1].map(|side| fitted(slide(side)).unwrap());
        for _ in 0..3 {
            check(&Convolution { images, groups, channels, filters, slides, multiplies_padding: false }, &mut rng);
        }
    }
}
