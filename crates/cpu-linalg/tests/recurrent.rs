//! Recurrent layers and their gradients against the definition, on every path that the machine has.

mod common;
mod threads;

use common::*;
use fastrand::Rng;
use firesteel_cpu::Isa;
use firesteel_cpu_linalg::Matrix;
use firesteel_cpu_linalg::recurrent::{Cell, Layer, LayerGradients, LayerResults, Recurrence, Tangents};
use threads::Threads;

/// Steps, batch, features and units: whole tiles of each vector width and their tails, with weights packed and not.
const SIDES: [[usize; 4]; 7] =
    [[1, 1, 1, 1], [3, 1, 40, 33], [4, 3, 5, 16], [2, 13, 17, 7], [4, 7, 3, 70], [5, 3, 66, 50], [33, 1, 3, 20]];

/// The input, the hidden state, the memory, two weights, two biases and the projection. Those that are absent are empty.
type Operands = [Vec<f64>; 8];

fn linear(weight: &[f64], bias: &[f64], input: &[f64]) -> Vec<f64> {
    weight.chunks(input.len()).enumerate().map(|(at, row)| dot(row, input) + bias.get(at).unwrap_or(&0.0)).collect()
}

/// The output, and the last hidden state and memory.
fn by_definition<T>(cell: Cell, layer: &Layer<T>, operands: &Operands) -> [Vec<f64>; 3] {
    let &Layer { steps, batch, features, units, width, .. } = layer;
    let [input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection] = operands;
    let (mut output, mut hidden, mut memory) = (vec![0.0; steps * batch * width], hidden.clone(), memory.clone());
    for step in (0..steps).map(|done| if layer.reverse { steps - 1 - done } else { done }) {
        for (sequence, state) in hidden.chunks_mut(width).enumerate() {
            let from_input =
                linear(input_weight, input_bias, &input[(step * batch + sequence) * features..][..features]);
            let from_hidden = linear(hidden_weight, hidden_bias, state);
            let next = Vec::from_iter((0..units).map(|unit| {
                let sum = |gate: usize| from_input[gate * units + unit] + from_hidden[gate * units + unit];
                let open = |gate| 1.0 / (1.0 + (-sum(gate)).exp());
                match cell {
                    Cell::Lstm => {
                        let memory = &mut memory[sequence * units + unit];
                        *memory = open(1) * *memory + open(0) * sum(2).tanh();
                        open(3) * memory.tanh()
                    }
                    Cell::Gru => {
                        let candidate = (from_input[2 * units + unit] + open(0) * from_hidden[2 * units + unit]).tanh();
                        (1.0 - open(1)) * candidate + open(1) * state[unit]
                    }
                    Cell::Tanh => sum(0).tanh(),
                    Cell::Relu => sum(0).max(0.0),
                }
            }));
            state.copy_from_slice(&if projection.is_empty() { next } else { linear(projection, &[], &next) });
        }
        output[step * hidden.len()..][..hidden.len()].copy_from_slice(&hidden);
    }
    [output, hidden, memory]
}

fn check<T: Float>(isa: Isa, sides: [usize; 4], cell: Cell, is_projected: bool, rng: &mut Rng) {
    let recurrences = [false, true].map(|backward| Recurrence::<T>::new(cell, backward, isa).unwrap());
    let [Some(forward), Some(backward)] = recurrences else { return assert_eq!(isa, Isa::Portable) };
    let ([steps, batch, features, units], pool) = (sides, Threads(rng.usize(1..5)));
    let (sums, width) = (cell.gates() * units, if is_projected { units.div_ceil(2) } else { units });
    let (memories, biases) = (if cell == Cell::Lstm { batch } else { 0 }, usize::from(rng.u8(..4) > 0));
    let operand_shapes = [
        [steps, batch, features],
        [1, batch, width],
        [1, memories, units],
        [1, sums, features],
        [1, sums, width],
        [biases, 1, sums],
        [biases, 1, sums],
        [usize::from(is_projected), width, units],
    ];
    let result_shapes = [[steps, batch, width], [1, batch, width], [1, memories, units]];
    let operands = operand_shapes.map(|shape| numbers(rng, shape.iter().product(), 0.25));
    let tangents = result_shapes.map(|shape| numbers(rng, shape.iter().product(), 1.0));

    let mut given = operands.each_ref().map(|operand| narrowed::<T>(operand));
    let mut slopes = operands.each_ref().map(|operand| unwritten::<T>(operand.len()));
    let mut results = tangents.each_ref().map(|tangent| unwritten::<T>(tangent.len()));
    let mut by_results = tangents.each_ref().map(|tangent| narrowed::<T>(tangent));
    let reserve_width = cell.reserve_width(units, width, is_projected);
    let mut reserve = unwritten(steps * batch * reserve_width);
    let [input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection] =
        laid(&mut given, operand_shapes);
    let layer = Layer {
        steps,
        batch,
        starts: None,
        features,
        units,
        width,
        reverse: rng.bool(),
        input: input.unwrap(),
        hidden: hidden.unwrap(),
        memory,
        input_weight: input_weight.unwrap(),
        hidden_weight: hidden_weight.unwrap(),
        input_bias,
        hidden_bias,
        projection,
        reserve: matrices(&mut reserve, batch, reserve_width),
    };
    let [input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection] =
        laid(&mut slopes, operand_shapes);
    let gradients =
        LayerGradients { input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection };
    let [output, hidden, memory] = laid(&mut results, result_shapes);
    let last = LayerResults { output: output.unwrap(), hidden: hidden.unwrap(), memory: memory.or(hidden).unwrap() };
    let [output, hidden, memory] = laid(&mut by_results, result_shapes);
    let [mut first, mut second] =
        [forward.forward_workspace(&layer), backward.backward_workspace(&layer)].map(unwritten);
    // SAFETY: each tensor and each workspace has a vector of its own, of its size. Only an LSTM writes a memory.
    unsafe {
        forward.forward(&layer, &last, first.as_mut_ptr(), &pool);
        backward.backward(&layer, &Tangents { output, hidden, memory }, &gradients, second.as_mut_ptr(), &pool);
    }

    let case = format!("{} {cell:?} on {isa}, {sides:?}, width {width}", T::DTYPE);
    let define = |operands: &Operands| by_definition(cell, &layer, operands);
    results.iter().zip(define(&operands)).for_each(|(got, want)| assert_close(got, &want, &case));
    let loss = |operands: &Operands| define(operands).iter().zip(&tangents).map(|(it, by)| dot(it, by)).sum();
    assert_gradients(&slopes, &operands, loss, rng, &case);
}

fn laid<T, const N: usize>(tensors: &mut [Vec<T>; N], shapes: [[usize; 3]; N]) -> [Option<Matrix<T>>; N] {
    std::array::from_fn(|at| {
        (!tensors[at].is_empty()).then(|| matrices(&mut tensors[at], shapes[at][1], shapes[at][2]))
    })
}

fn narrowed<T: Float>(numbers: &[f64]) -> Vec<T> {
    numbers.iter().map(|&number| (number as f32).into()).collect()
}

fn unwritten<T: Float>(count: usize) -> Vec<T> {
    vec![f32::NAN.into(); count]
}

#[test]
fn every_cell_and_its_gradients_follow_the_definition() {
    let kinds = [Cell::Lstm, Cell::Gru, Cell::Tanh, Cell::Relu].map(|cell| (cell, false));
    for isa in Isa::available() {
        let rng = &mut Rng::with_seed(0);
        for sides in SIDES {
            for (cell, is_projected) in kinds.into_iter().chain([(Cell::Lstm, true)]) {
                check::<f32>(isa, sides, cell, is_projected, rng);
                check::<f64>(isa, sides, cell, is_projected, rng);
            }
        }
    }
}
