//! Random convolutions against the definition. Small whole numbers make every sum exact.

use fastrand::Rng;
use firesteel_cpu::{Isa, Serial};

use super::*;
use crate::Real;

fn check(convolution: &Convolution, rng: &mut Rng) {
    let &Convolution { images, channels, filters, slides, height, width, .. } = convolution;
    let (depth, positions) = (convolution.depth(), height * width);
    let lengths =
        [images * channels * convolution.input_plane(), filters * depth, filters, images * filters * positions];
    let [input, weight, bias, tangent] =
        lengths.map(|length| Vec::from_iter((0..length).map(|_| f32::from(rng.i8(-3..4)))));

    let mut want = lengths.map(|length| vec![0.0; length]);
    let [input_gradient, weight_gradient, bias_gradient, output] = &mut want;
    for (at, &tangent) in tangent.iter().enumerate() {
        let (image, filter) = (at / positions / filters, at / positions % filters);
        output[at] = bias[filter];
        bias_gradient[filter] += tangent;
        for term in 0..depth {
            let under = |slide: &Slide, position: usize, tap: usize| {
                (position * slide.stride + tap * slide.dilation)
                    .checked_sub(slide.padding)
                    .filter(|&at| at < slide.input)
            };
            let row = under(&slides[0], at / width % height, term / slides[1].taps % slides[0].taps);
            let (Some(row), Some(column)) = (row, under(&slides[1], at % width, term % slides[1].taps)) else {
                continue;
            };
            let channel = image * channels + term / (depth / channels);
            let (x, w) = ((channel * slides[0].input + row) * slides[1].input + column, filter * depth + term);
            output[at] += input[x] * weight[w];
            input_gradient[x] += tangent * weight[w];
            weight_gradient[w] += tangent * input[x];
        }
    }

    let mut got = lengths.map(|length| vec![f32::NAN; length]);
    let scratch = &mut vec![f32::NAN; convolution.scratch_elements()];
    let [input_gradient, weight_gradient, bias_gradient, output] = &mut got;
    convolution.forward([&input, &weight], Some(&bias), output, scratch, &Serial);
    let gradients = Gradients { input: Some(input_gradient), weight: Some(weight_gradient), bias: Some(bias_gradient) };
    convolution.backward([&tangent, &input, &weight], gradients, scratch, &Serial);
    assert!(got == want, "{images} images, {channels} channels, {filters} filters, {slides:?}");
}

fn multipliers() -> impl Iterator<Item = Multiplier<f32>> {
    Isa::available().into_iter().filter_map(f32::multiplier)
}

#[test]
fn any_stride_padding_and_dilation_is_exact() {
    for multiplier in multipliers() {
        let mut rng = Rng::with_seed(0);
        for _ in 0..2_000 {
            let slides = [(); 2].map(|()| Slide {
                input: rng.usize(1..10),
                taps: rng.usize(1..5),
                stride: [1, 1, 2, 3][rng.usize(..4)],
                padding: rng.usize(0..4),
                dilation: rng.usize(1..3),
            });
            let counts = [(); 3].map(|()| rng.usize(1..4));
            Convolution::new(multiplier, counts, slides).into_iter().for_each(|it| check(&it, &mut rng));
        }
    }
}

#[test]
fn chunks_of_several_images_and_of_part_of_one_are_exact() {
    for multiplier in multipliers() {
        for (images, input, stride, cuts) in [(7, 15, 1, (3, 1)), (2, 41, 1, (2, 3)), (1, 70, 2, (1, 2))] {
            let slide = Slide { input, taps: 3, stride, padding: 1, dilation: 1 };
            let convolution = Convolution::new(multiplier, [images, 120, 2], [slide; 2]).unwrap();
            assert_eq!(convolution.cuts(), cuts);
            check(&convolution, &mut Rng::with_seed(1));
        }
    }
}
