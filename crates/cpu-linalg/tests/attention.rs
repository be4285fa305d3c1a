//! Attention and its gradients against the definition, on every path that the machine has.

mod common;
mod threads;

use common::*;
use fastrand::Rng;
use firesteel_cpu::Isa;
use firesteel_cpu_linalg::{Attender, Attention, Factor, Form, Gradients, Heads};
use half::bf16;
use threads::Threads;

/// Queries, keys and features: whole tiles of each vector width, their tails, and several bands.
const SIDES: [[usize; 3]; 7] =
    [[1, 1, 1], [1, 131, 40], [7, 64, 64], [13, 50, 81], [40, 17, 5], [100, 97, 16], [9, 270, 33]];

const SCALE: f64 = 0.375;

/// Its numbers are ones that bfloat16 holds exactly.
struct Case {
    name: String,
    /// The batch, the heads and the key heads.
    counts: [usize; 3],
    sides: [usize; 3],
    causal: bool,
    tile: usize,
    threads: usize,
    operands: [Vec<f64>; 3],
    mask: Vec<f64>,
    tangent: Vec<f64>,
}

fn by_definition(case: &Case, [query, key, value]: &[Vec<f64>; 3]) -> Vec<f64> {
    let &Case { counts: [_, heads, key_heads], sides: [queries, keys, features], causal, ref mask, .. } = case;
    let mut output = vec![0.0; query.len()];
    for (row, (query, output)) in query.chunks(features).zip(output.chunks_mut(features)).enumerate() {
        let first = row / queries / (heads / key_heads) * keys * features;
        let seen = if causal { keys.min(row % queries + 1) } else { keys };
        let power = |(at, key)| (dot(query, key) * SCALE + mask.get(row * keys + at).unwrap_or(&0.0)).exp();
        let powers: Vec<f64> = key[first..].chunks(features).take(seen).enumerate().map(power).collect();
        let sum = powers.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        for (weight, value) in powers.iter().map(|power| power / sum).zip(value[first..].chunks(features)) {
            output.iter_mut().zip(value).for_each(|(output, value)| *output += weight * value);
        }
    }
    output
}

fn draw(sides @ [queries, keys, features]: [usize; 3], form: [bool; 3], rng: &mut Rng) -> Case {
    let [causal, masked, tiled] = form;
    let tile = if tiled { rng.usize(1..50) } else { keys };
    let counts @ [batch, heads, key_heads] = [[2, 1, 1], [1, 2, 2], [1, 3, 1], [1, 4, 2]][rng.usize(..4)];
    let (rows, key_rows, threads) = (batch * heads * queries, batch * key_heads * keys, rng.usize(1..5));
    let mut halves =
        |count, size| Vec::from_iter(numbers(rng, count, size).into_iter().map(|x| bf16::from_f64(x).to_f64()));
    let operands = [rows, key_rows, key_rows].map(|rows| halves(rows * features, 1.0));
    let (tangent, mut mask) = (halves(rows * features, 1.0), halves(if masked { rows * keys } else { 0 }, 2.0));
    // The first query sees no key at all, and the second none in its first tile.
    for (_, hidden) in mask.iter_mut().enumerate().filter(|&(at, _)| at < keys + keys / 2 || rng.u8(..4) == 0) {
        *hidden = f64::NEG_INFINITY;
    }
    let name = format!("{counts:?} of {sides:?}, {form:?}, tiles of {tile}");
    Case { name, counts, sides, causal, tile, threads, operands, mask, tangent }
}

fn laid<T>(elements: &mut [T], heads: usize, rows: usize, columns: usize) -> Heads<T> {
    Heads { matrices: matrices(elements, heads * rows, columns), head_stride: (rows * columns) as isize }
}

/// The output and the three gradients.
fn run<T: Factor>(case: &Case, isa: Isa, store: fn(f64) -> T) -> (Vec<T>, [Vec<T>; 3]) {
    let &Case { counts: [batch, heads, key_heads], sides: [queries, keys, features], causal, .. } = case;
    let (masked, pool) = (!case.mask.is_empty(), Threads(case.threads));
    let [forward, backward] = [false, true].map(|backward| {
        Attender::<T>::new(Form { causal, masked, backward }, isa).unwrap().unwrap().with_tiles_of(case.tile)
    });
    let own = |elements: &mut [T], columns| laid(elements, heads, queries, columns);
    let shared = |elements: &mut [T]| laid(elements, key_heads, keys, features);
    let stored = |numbers: &Vec<f64>| Vec::from_iter(numbers.iter().copied().map(store));
    let [mut query, mut key, mut value] = case.operands.each_ref().map(stored);
    let [mut added, mut by_output] = [&case.mask, &case.tangent].map(stored);
    let mut slopes = case.operands.each_ref().map(|operand| vec![store(f64::NAN); operand.len()]);
    let (mut output, mut normalizer) = (slopes[0].clone(), vec![store(f64::NAN).widened(); batch * heads * queries]);
    let attention = Attention {
        batch,
        heads,
        key_heads,
        queries,
        keys,
        features,
        scale: SCALE,
        query: own(&mut query, features),
        key: shared(&mut key),
        value: shared(&mut value),
        mask: masked.then(|| own(&mut added, keys)),
        output: own(&mut output, features),
        normalizer: laid(&mut normalizer, heads, queries, 1),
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
    (output, slopes)
}

fn check<T: Float>(case: &Case, isa: Isa, rng: &mut Rng) {
    let (output, slopes) = run::<T>(case, isa, |number| (number as f32).into());
    let name = format!("{} on {isa}, {}", T::DTYPE, case.name);
    assert_close(&output, &by_definition(case, &case.operands), &name);
    assert_gradients(
        &slopes,
        &case.operands,
        |operands| dot(&by_definition(case, operands), &case.tangent),
        rng,
        &name,
    );
}

/// The weights and the results are each rounded once, so a result is within about one rounding of its largest element.
fn check_halves(case: &Case, isa: Isa) {
    let ((output, slopes), (exact, exact_slopes)) = (run(case, isa, bf16::from_f64), run(case, isa, |number| number));
    for (got, want) in [output].iter().chain(&slopes).zip([exact].iter().chain(&exact_slopes)) {
        let allowed = bf16::EPSILON.to_f64() * want.iter().fold(1e-3, |most, number| number.abs().max(most));
        let is_close = |(got, want): (&bf16, &f64)| (got.to_f64() - want).abs() <= allowed;
        assert!(got.iter().zip(want).all(is_close), "bfloat16 on {isa}, {}", case.name);
    }
}

#[test]
fn attention_and_its_gradients_follow_the_definition() {
    for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Portable) {
        let rng = &mut Rng::with_seed(0);
        for sides in SIDES {
            for form in (0..8).map(|bits| [1, 2, 4].map(|bit| bits & bit != 0)) {
                let case = draw(sides, form, rng);
                check::<f32>(&case, isa, rng);
                check::<f64>(&case, isa, rng);
                check_halves(&case, isa);
            }
        }
    }
}
