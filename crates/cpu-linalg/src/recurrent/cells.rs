//! What each kind of cell computes from its gates' sums in one step, and the gradient of that.
//!
//! A formula's matrices each have a row for a sequence and a column for a unit. The first are those named below, and
//! one for each gate follows in each of three groups.

use firesteel_ir::{Compare, DType, Unary};

use crate::formula::{Formula, Term};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

/// The hidden state before the step.
const PREVIOUS: usize = 0;
/// An LSTM's memory before the step, or the hidden state's share in a GRU's candidate.
const KEPT: usize = 1;
/// The step's result, before any projection, or its gradient.
const OUTPUT: usize = 2;
/// An LSTM's memory after the step, or its gradient, which is updated in place. For a GRU's backward, the gradient of
/// the previous hidden state, as far as that does not pass through the gates.
const CARRIED: usize = 3;
const NAMED: usize = 4;

/// The input's share of each gate, which the forward replaces with the gate's value.
const GATES: usize = 0;
/// The hidden state's share, or its gradient.
const FROM_HIDDEN: usize = 1;
/// The gradient of the input's share.
const FROM_INPUT: usize = 2;

impl Cell {
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::Tanh | Self::Relu => 1,
        }
    }

    fn matrix(self, group: usize, gate: usize) -> usize {
        NAMED + group * self.gates() + gate
    }

    fn store_all(self, f: &Formula, group: usize, values: &[Term]) {
        values.iter().enumerate().for_each(|(gate, &value)| f.store(self.matrix(group, gate), value));
    }

    pub(super) fn forward(self, dtype: DType) -> Formula {
        let f = Formula::new(dtype, self.matrix(FROM_INPUT, 0));
        let share = |group, gate| f.load(self.matrix(group, gate));
        let sum = |gate| share(GATES, gate) + share(FROM_HIDDEN, gate);
        let output = match self {
            Self::Lstm => {
                let [enter, forget, leave] = [0, 1, 3].map(|gate| sum(gate).unary(Unary::Sigmoid));
                let candidate = sum(2).unary(Unary::Tanh);
                let memory = forget * f.load(KEPT) + enter * candidate;
                self.store_all(&f, GATES, &[enter, forget, candidate, leave]);
                f.store(CARRIED, memory);
                leave * memory.unary(Unary::Tanh)
            }
            Self::Gru => {
                let [reset, update] = [0, 1].map(|gate| sum(gate).unary(Unary::Sigmoid));
                let recalled = share(FROM_HIDDEN, 2);
                let candidate = (share(GATES, 2) + recalled * reset).unary(Unary::Tanh);
                self.store_all(&f, GATES, &[reset, update, candidate]);
                f.store(KEPT, recalled);
                (f.load(PREVIOUS) - candidate) * update + candidate
            }
            Self::Tanh | Self::Relu => {
                let sum = sum(0);
                let output = if self == Self::Tanh { sum.unary(Unary::Tanh) } else { where_positive(&f, sum, sum) };
                self.store_all(&f, GATES, &[output]);
                output
            }
        };
        f.store(OUTPUT, output);
        f
    }

    /// Only a GRU's two shares have different gradients. The others store just that of the input's.
    pub(super) fn backward(self, dtype: DType) -> Formula {
        let f = Formula::new(dtype, self.matrix(FROM_INPUT, self.gates()));
        let (gate, slope) = (|gate| f.load(self.matrix(GATES, gate)), f.load(OUTPUT));
        match self {
            Self::Lstm => {
                let ([enter, forget, candidate, leave], memory) = ([0, 1, 2, 3].map(gate), f.load(KEPT));
                let shown = (forget * memory + enter * candidate).unary(Unary::Tanh);
                let carried = f.load(CARRIED) + through_tanh(slope * leave, shown);
                let slopes = [
                    through_sigmoid(carried * candidate, enter),
                    through_sigmoid(carried * memory, forget),
                    through_tanh(carried * enter, candidate),
                    through_sigmoid(slope * shown, leave),
                ];
                self.store_all(&f, FROM_INPUT, &slopes);
                f.store(CARRIED, carried * forget);
            }
            Self::Gru => {
                let [reset, update, candidate] = [0, 1, 2].map(gate);
                let of_candidate = through_tanh(slope * update.complement(), candidate);
                let of_reset = through_sigmoid(of_candidate * f.load(KEPT), reset);
                let of_update = through_sigmoid(slope * (f.load(PREVIOUS) - candidate), update);
                self.store_all(&f, FROM_INPUT, &[of_reset, of_update, of_candidate]);
                self.store_all(&f, FROM_HIDDEN, &[of_reset, of_update, of_candidate * reset]);
                f.store(CARRIED, slope * update);
            }
            Self::Tanh => self.store_all(&f, FROM_INPUT, &[through_tanh(slope, gate(0))]),
            Self::Relu => self.store_all(&f, FROM_INPUT, &[where_positive(&f, gate(0), slope)]),
        }
        f
    }
}

fn through_sigmoid<'f>(slope: Term<'f>, result: Term<'f>) -> Term<'f> {
    slope * result.complement() * result
}

fn through_tanh<'f>(slope: Term<'f>, result: Term<'f>) -> Term<'f> {
    slope * (result * result).complement()
}

/// `value`, or 0 where `sign` is 0 or less. A NaN passes.
fn where_positive<'f>(f: &'f Formula, sign: Term<'f>, value: Term<'f>) -> Term<'f> {
    sign.compare(Compare::Le, f.constant(0.0)).select(f.constant(0.0), value)
}
