//! Attention and its gradients against the definition, on every path that the machine has.

mod common;
mod threads;

use common::*;
use fastrand::Rng;
use firesteel_cpu::Isa;
use firesteel_cpu_linalg::{Attender, Attention, Form, Gradients, Heads};
use threads::Threads;

/// Queries, keys and features: whole tiles of each vector width, their tails, and several bands.
const SIDES: [[usize; 3]; 7] =
    [[1, 1, 1], [1, 131, 40], [7, 64, 64], [13, 50, 81], [40, 17, 5], [100, 97, 16], [9, 270, 33]];

fn by_definition<T>(it: &Attention<T>, causal: bool, mask: &[f64], [query, key, value]: &[Vec<f64>; 3]) -> Vec<f64> {
    let &Attention { queries, keys, features, .. } = it;
    let mut output = vec![0.0; query.len()];
    for (row, (query, output)) in query.chunks(features).zip(output.chunks_mut(features)).enumerate() {
        let first = row / queries / (it.heads / it.key_heads) * keys * features;
        let seen = if causal { keys.min(row % queries + 1) } else { keys };
        let power = |(at, key)| (dot(query, key) * it.scale + mask.get(row * keys + at).unwrap_or(&0.0)).exp();
        let powers: Vec<f64> = key[first..].chunks(features).take(seen).enumerate().map(power).collect();
        let sum = powers.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        for (weight, value) in powers.iter().map(|power| power / sum).zip(value[first..].chunks(features)) {
            output.iter_mut().zip(value).for_each(|(output, value)| *output += weight * value);
        }
    }
    output
}

fn check<T: Float>(isa: Isa, [queries, keys, features]: [usize; 3], form: [bool; 3], rng: &mut Rng) {
    let [causal, masked, tiled] = form;
    let attenders = [false, true].map(|backward| Attender::<T>::new(Form { causal, masked, backward }, isa).unwrap());
    let [Some(forward), Some(backward)] = attenders else { return assert_eq!(isa, Isa::Portable) };
    let tile = if tiled { rng.usize(1..50) } else { keys };
    let [forward, backward] = [forward, backward].map(|attender| attender.with_tiles_of(tile));
    let [batch, heads, key_heads] = [[2, 1, 1], [1, 2, 2], [1, 3, 1], [1, 4, 2]][rng.usize(..4)];
    let (rows, key_rows, pool) = (batch * heads * queries, batch * key_heads * keys, Threads(rng.usize(1..5)));
    let operands = [rows, key_rows, key_rows].map(|rows| numbers(rng, rows * features, 1.0));
    let tangent = numbers(rng, rows * features, 1.0);
    let mut mask = numbers(rng, if masked { rows * keys } else { 0 }, 2.0);
    // The first query sees no key at all, and the second none in its first tile.
    for (_, hidden) in mask.iter_mut().enumerate().filter(|&(at, _)| at < keys + keys / 2 || rng.u8(..4) == 0) {
        *hidden = f64::NEG_INFINITY;
    }

    let laid = |elements: &mut [T], heads: usize, rows: usize, columns: usize| Heads {
        matrices: matrices(elements, heads * rows, columns),
        head_stride: (rows * columns) as isize,
    };
    let own = |elements: &mut [T], columns| laid(elements, heads, queries, columns);
    let shared = |elements: &mut [T]| laid(elements, key_heads, keys, features);
    let [mut query, mut key, mut value] = operands.each_ref().map(|operand| narrowed(operand));
    let [mut added, mut by_output] = [narrowed(&mask), narrowed(&tangent)];
    let [mut output, mut normalizer] = [rows * features, rows].map(unwritten);
    let mut slopes = operands.each_ref().map(|operand| unwritten(operand.len()));
    let attention = Attention {
        batch,
        heads,
        key_heads,
        queries,
        keys,
        features,
        scale: 0.375,
        query: own(&mut query, features),
        key: shared(&mut key),
        value: shared(&mut value),
        mask: masked.then(|| own(&mut added, keys)),
        output: own(&mut output, features),
        normalizer: own(&mut normalizer, 1),
    };
    let [by_query, by_key, by_value] = &mut slopes;
    let gradients = Gradients {
        output: own(&mut by_output, features),
        query: own(by_query, features),
        key: shared(by_key),
        value: shared(by_value),
    };
    // SAFETY: each tensor has a vector of its own, of its size.
    unsafe {
        forward.forward(&attention, &pool);
        backward.backward(&attention, &gradients, &pool);
    }

    let case = format!("{} on {isa}, {:?}, {form:?}, tiles of {tile}", T::DTYPE, [queries, keys, features]);
    let define = |operands: &[Vec<f64>; 3]| by_definition(&attention, causal, &mask, operands);
    assert_close(&output, &define(&operands), &case);
    assert_gradients(&slopes, &operands, |operands| dot(&define(operands), &tangent), rng, &case);
}

#[test]
fn attention_and_its_gradients_follow_the_definition() {
    for isa in Isa::available() {
        let rng = &mut Rng::with_seed(0);
        for sides in SIDES {
            for form in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
                check::<f32>(isa, sides, form, rng);
                check::<f64>(isa, sides, form, rng);
            }
        }
    }
}
