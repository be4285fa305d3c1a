//! One direction of a recurrent layer and its backward, in doubles. [`Recurrent`] gives the order of the tensors.
//!
//! For each step and row, the reserve has the hidden state before it, then [`kept`] vectors, and then the output before
//! any projection. The routines keep the same, so either may run the backward of the other.

use firesteel_ir::structured::{Cell, Recurrent};
use firesteel_runtime::RunError;
use firesteel_runtime::plain::Tensor;

use super::dense::{Dense, sizes_of};
use super::product::product;
use super::{Threads, misfit};
use crate::layers::{gates, kept};

type Result<T = ()> = std::result::Result<T, RunError>;
type Doubles = Dense<f64>;

struct Layer<'a> {
    threads: &'a Threads,
    op: &'a Recurrent,
    steps: usize,
    batch: usize,
    features: usize,
    /// Of a cell, of all its gates, of the hidden state, and of the reserve.
    units: usize,
    sums: usize,
    width: usize,
    reserved: usize,
    is_projected: bool,
}

pub fn recur(threads: &Threads, op: &Recurrent, operands: &[&Tensor], results: &[Tensor]) -> Result {
    let (mut given, slots) = (operands.iter().copied(), Recurrent::arity(op.backward).0);
    let tensors = (0..slots).map(|at| if op.absent.contains(&at) { None } else { given.next() });
    let tensors: Vec<_> = tensors.chain(results.iter().map(|it| Some(it).filter(|it| it.sizes() != [0]))).collect();
    let size = |at: usize, dim: usize| tensors[at].and_then(|it| sizes_of(it).get(dim).copied()).unwrap_or(0);
    let (steps, batch, features, width, sums) = (size(0, 0), size(0, 1), size(0, 2), size(1, 1), size(4, 0));
    let (units, is_projected) = (sums / gates(op.cell), tensors[7].is_some());
    let reserved = width + units * (kept(op.cell) + usize::from(is_projected));
    let layer = Layer { threads, op, steps, batch, features, units, sums, width, reserved, is_projected };

    let (output, hidden, memory) = ([steps, batch, width], [batch, width], [batch, units]);
    let own: [&[usize]; 8] = [
        &[steps, batch, features],
        &hidden,
        &memory,
        &[sums, features],
        &[sums, width],
        &[sums],
        &[sums],
        &[width, units],
    ];
    let mut rest: [&[usize]; 4] = [&output, &hidden, &memory, &[steps, batch, reserved]];
    rest.rotate_right(op.backward.into());
    let sizes = [own.as_slice(), &rest, &own].concat();
    let agree = tensors.iter().zip(&sizes).all(|(tensor, &sizes)| tensor.is_none_or(|it| sizes_of(it) == sizes))
        && (units > 0 && width > 0 && sums == units * gates(op.cell))
        && if is_projected { op.cell == Cell::Lstm } else { width == units };
    if !agree {
        return Err(misfit("a recurrent layer", operands));
    }
    // What is absent counts as zeros.
    let array = |at: usize| tensors[at].map_or_else(|| Doubles::zeros(sizes[at]), Doubles::copy_of);
    let mut arrays = (0..slots).map(array).collect::<Result<Vec<_>>>()?;
    let computed = if op.backward { layer.backward(&mut arrays)? } else { layer.forward(&mut arrays)? };
    computed.iter().zip(results).for_each(|(array, result)| array.copy_to(result));
    Ok(())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Layer<'_> {
    /// The positions in the sequence, in the order in which the forward takes them.
    fn order(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.steps).map(|step| if self.op.reverse { self.steps - 1 - step } else { step })
    }

    fn multiply(&self, matrices: [Result<Tensor>; 3], adds: bool) -> Result {
        let [left, right, result] = matrices;
        product(self.threads, [&left?, &right?, &result?], adds)
    }

    fn forward(&self, operands: &mut [Doubles]) -> Result<Vec<Doubles>> {
        let &Self { steps, batch, features, units, sums, width, reserved, .. } = self;
        let [input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection] = operands else {
            unreachable!("a layer has eight operands")
        };
        let (mut output, mut reserve) =
            (Doubles::zeros(&[steps, batch, width])?, Doubles::zeros(&[steps, batch, reserved])?);
        let (from_input, from_hidden) = (Doubles::zeros(&[batch, sums])?, Doubles::zeros(&[batch, sums])?);
        let mut cells = Doubles::zeros(&[batch, units])?;
        for step in self.order() {
            let weight = input_weight.transposed(0, [sums, features]);
            self.multiply([input.matrix(step, [batch, features]), weight, from_input.matrix(0, [batch, sums])], false)?;
            let weight = hidden_weight.transposed(0, [sums, width]);
            self.multiply([hidden.matrix(0, [batch, width]), weight, from_hidden.matrix(0, [batch, sums])], false)?;
            for row in 0..batch {
                let (before, keeps) = reserve[(step * batch + row) * reserved..][..reserved].split_at_mut(width);
                before.copy_from_slice(&hidden[row * width..][..width]);
                for unit in 0..units {
                    let offered =
                        |gate: usize| from_input[row * sums + gate * units + unit] + input_bias[gate * units + unit];
                    let recalled =
                        |gate: usize| from_hidden[row * sums + gate * units + unit] + hidden_bias[gate * units + unit];
                    let total = |gate: usize| offered(gate) + recalled(gate);
                    let mut keep = |values: &[f64]| {
                        keeps[unit..].iter_mut().step_by(units).zip(values).for_each(|(to, &it)| *to = it)
                    };
                    cells[row * units + unit] = match self.op.cell {
                        Cell::Lstm => {
                            let ([enter, forget, leave], candidate) =
                                ([0, 1, 3].map(total).map(sigmoid), total(2).tanh());
                            let old = memory[row * units + unit];
                            memory[row * units + unit] = forget * old + enter * candidate;
                            let cell = leave * memory[row * units + unit].tanh();
                            keep(&[enter, forget, candidate, leave, old, cell]);
                            cell
                        }
                        Cell::Gru => {
                            let [reset, update] = [0, 1].map(total).map(sigmoid);
                            let candidate = (offered(2) + reset * recalled(2)).tanh();
                            keep(&[reset, update, candidate, recalled(2)]);
                            (before[unit] - candidate) * update + candidate
                        }
                        Cell::Tanh | Cell::Relu => {
                            let cell = if self.op.cell == Cell::Tanh {
                                total(0).tanh()
                            } else {
                                total(0).clamp(0.0, f64::INFINITY)
                            };
                            keep(&[cell]);
                            cell
                        }
                    };
                }
            }
            if self.is_projected {
                let weight = projection.transposed(0, [width, units]);
                self.multiply([cells.matrix(0, [batch, units]), weight, hidden.matrix(0, [batch, width])], false)?;
            } else {
                hidden.copy_from_slice(&cells);
            }
            output[step * batch * width..][..batch * width].copy_from_slice(hidden);
        }
        Ok(vec![output, take(hidden)?, take(memory)?, reserve])
    }

    fn backward(&self, operands: &mut [Doubles]) -> Result<Vec<Doubles>> {
        let &Self { steps, batch, features, units, sums, width, reserved, .. } = self;
        let [input, _, _, input_weight, hidden_weight, _, _, projection, reserve, by_output, by_hidden, by_memory] =
            operands
        else {
            unreachable!("a backward has twelve operands")
        };
        let zeros = Doubles::zeros;
        let (by_input, by_projection) = (zeros(&[steps, batch, features])?, zeros(&[width, units])?);
        let (by_weights, mut by_biases) =
            ([zeros(&[sums, features])?, zeros(&[sums, width])?], [zeros(&[sums])?, zeros(&[sums])?]);
        // By the sums that come from the input, and by those that come from the hidden state.
        let mut by_sums = [zeros(&[batch, sums])?, zeros(&[batch, sums])?];
        let mut by_cells = zeros(&[batch, units])?;
        for step in self.order().rev() {
            let kept_columns = |first: usize, count: usize| {
                reserve.matrix(step, [batch, reserved])?.window(
                    first as i64,
                    &[batch as i64, count as i64],
                    &[reserved as i64, 1],
                )
            };
            by_hidden.iter_mut().zip(&by_output[step * batch * width..]).for_each(|(sum, term)| *sum += term);
            if self.is_projected {
                let (cells, gradient) =
                    (kept_columns(reserved - units, units), by_projection.matrix(0, [width, units]));
                self.multiply([by_hidden.transposed(0, [batch, width]), cells, gradient], true)?;
                let weight = projection.matrix(0, [width, units]);
                self.multiply(
                    [by_hidden.matrix(0, [batch, width]), weight, by_cells.matrix(0, [batch, units])],
                    false,
                )?;
            } else {
                by_cells.copy_from_slice(by_hidden);
            }
            by_hidden.fill(0.0);
            for (row, unit) in (0..batch).flat_map(|row| (0..units).map(move |unit| (row, unit))) {
                let (at, keeps) = (row * units + unit, &reserve[(step * batch + row) * reserved..]);
                let (g, kept) = (by_cells[at], |index: usize| keeps[width + index * units + unit]);
                let by_gates = match self.op.cell {
                    Cell::Lstm => {
                        let [enter, forget, candidate, leave, old] = [0, 1, 2, 3, 4].map(kept);
                        let shown = (forget * old + enter * candidate).tanh();
                        let by_new = by_memory[at] + g * leave * (1.0 - shown * shown);
                        by_memory[at] = by_new * forget;
                        let [by_enter, by_forget] = [candidate * enter * (1.0 - enter), old * forget * (1.0 - forget)];
                        let by_candidate = enter * (1.0 - candidate * candidate);
                        [[
                            by_new * by_enter,
                            by_new * by_forget,
                            by_new * by_candidate,
                            g * shown * leave * (1.0 - leave),
                        ]; 2]
                    }
                    Cell::Gru => {
                        let [reset, update, candidate, recalled] = [0, 1, 2, 3].map(kept);
                        let by_candidate = g * (1.0 - update) * (1.0 - candidate * candidate);
                        let by_reset = by_candidate * recalled * reset * (1.0 - reset);
                        let by_update = g * (keeps[unit] - candidate) * update * (1.0 - update);
                        by_hidden[at] = g * update;
                        [by_candidate, by_candidate * reset].map(|by_third| [by_reset, by_update, by_third, 0.0])
                    }
                    Cell::Tanh => [[g * (1.0 - kept(0) * kept(0)); 4]; 2],
                    Cell::Relu => [[if kept(0) <= 0.0 { 0.0 } else { g }; 4]; 2],
                };
                for (side, gate) in [0, 1].into_iter().flat_map(|side| (0..sums / units).map(move |gate| (side, gate)))
                {
                    by_sums[side][row * sums + gate * units + unit] = by_gates[side][gate];
                    by_biases[side][gate * units + unit] += by_gates[side][gate];
                }
            }
            let sources = [input.matrix(step, [batch, features]), kept_columns(0, width)];
            let targets = [by_input.matrix(step, [batch, features]), by_hidden.matrix(0, [batch, width])];
            let weights = [(&*input_weight, [sums, features]), (&*hidden_weight, [sums, width])];
            for (side, (source, target)) in sources.into_iter().zip(targets).enumerate() {
                let (by_sums, (weight, sizes)) = (&by_sums[side], weights[side]);
                self.multiply([by_sums.transposed(0, [batch, sums]), source, by_weights[side].matrix(0, sizes)], true)?;
                self.multiply([by_sums.matrix(0, [batch, sums]), weight.matrix(0, sizes), target], true)?;
            }
        }
        let of_state = [by_input, take(by_hidden)?, take(by_memory)?];
        Ok(of_state.into_iter().chain(by_weights).chain(by_biases).chain([by_projection]).collect())
    }
}

fn take(array: &mut Doubles) -> Result<Doubles> {
    Ok(std::mem::replace(array, Doubles::zeros(&[0])?))
}
