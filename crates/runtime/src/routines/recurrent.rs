//! `firesteel.recurrent` and its backward: one direction of one LSTM, GRU or plain recurrent layer.
//!
//! Both begin with the layer's eight operands, of which some may be absent. The backward goes on with the reserve and
//! three tangents. A result that is absent or unwanted is a tensor with one dimension and no elements.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::recurrent::{Cell, Layer, LayerGradients, LayerResults, Recurrence, Tangents};
use firesteel_cpu_linalg::{Matrix, Real};
use firesteel_ir::program::{View, Window};
use firesteel_ir::{Arg, Call, DType, cpu_linalg};
use firesteel_target::Target;

use super::{Body, Operand, check_sizes, has_contiguous_rows, workspace};
use crate::RunError;

const OPERANDS: usize = 8;
/// The position of the cell's name, in the forward and in the backward.
const OPTIONS: [usize; 2] = [OPERANDS, OPERANDS + 4];

struct Recur<T> {
    recurrence: Recurrence<T>,
    cell: Cell,
    reverse: bool,
    backward: bool,
    /// For each tensor argument and then each result, its place among the routine's operands, if it has one.
    places: Vec<Option<usize>>,
}

pub(super) fn recognize(
    call: &Call<View>,
    windows: &mut [Window],
    dtype: DType,
    target: &Target,
) -> Option<Box<dyn Body>> {
    let isa = target.cpu.isa;
    let backward = call.op == cpu_linalg::recurrent_backward;
    let (tensors, options) = call.args.split_at_checked(OPTIONS[usize::from(backward)])?;
    let [Arg::Str(name), Arg::Scalar(reverse), ..] = options else { return None };
    let cell = match &**name {
        "lstm" => Cell::Lstm,
        "gru" => Cell::Gru,
        "rnn_tanh" => Cell::Tanh,
        "rnn_relu" => Cell::Relu,
        _ => return None,
    };
    let (reverse, mut positions) = (reverse.as_const()?.is_true(), 0..windows.len());
    let mut places: Vec<_> =
        tensors.iter().map(|arg| if let Arg::Tensor(_) = arg { positions.next() } else { None }).collect();
    (positions.len() == if backward { OPERANDS } else { 4 }).then_some(())?;
    places.extend(positions.map(|at| Some(at).filter(|&at| windows[at].sizes != [0])));

    // The input's gradient is the first result of the backward, and the output is that of the forward.
    let (results, reserve) = (&places[tensors.len()..], places[if backward { OPERANDS } else { places.len() - 1 }]);
    let written = results.iter().chain([&reserve]).flatten().all(|&at| has_contiguous_rows(&windows[at]));
    let even = [places[0], results[0], reserve].into_iter().flatten().all(|at| join_steps(&mut windows[at]));
    (written && even).then_some(())?;
    fn body<T: Real>(
        cell: Cell,
        [reverse, backward]: [bool; 2],
        places: Vec<Option<usize>>,
        isa: Isa,
    ) -> Option<Box<dyn Body>> {
        Some(Box::new(Recur {
            recurrence: Recurrence::<T>::new(cell, backward, isa).ok()??,
            cell,
            reverse,
            backward,
            places,
        }))
    }
    match dtype {
        DType::F32 => body::<f32>(cell, [reverse, backward], places, isa),
        DType::F64 => body::<f64>(cell, [reverse, backward], places, isa),
        _ => None,
    }
}

/// Whether the rows of all steps of a sequence are evenly spaced. If so, its row stride is then that distance.
fn join_steps(window: &mut Window) -> bool {
    let ([steps, batch, _], [by_step, by_row, _]) = (&window.sizes[..], &mut window.strides[..]) else { return false };
    if *batch == 1 {
        *by_row = by_step.clone();
    }
    *steps == 1 || *by_step == batch * &*by_row
}

impl<T: Real> Body for Recur<T> {
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError> {
        let tensor = |at: usize| self.places[at].map(|place| &operands[place]);
        let size =
            |at: usize, dim: usize| tensor(at).and_then(|it| it.extents.sizes.get(dim)).map_or(0, |&n| n as usize);
        let (steps, batch, features, width) = (size(0, 0), size(0, 1), size(0, 2), size(1, 1));
        let (sums, units, is_projected) = (size(4, 0), size(4, 0) / self.cell.gates(), tensor(7).is_some());

        let (input, output) = ([steps, batch, features], [steps, batch, width]);
        let (hidden, memory) = ([batch, width], [batch, units]);
        let reserve = [steps, batch, self.cell.reserve_width(units, width, is_projected)];
        let own: [&[usize]; OPERANDS] =
            [&input, &hidden, &memory, &[sums, features], &[sums, width], &[sums], &[sums], &[width, units]];
        let rest: [&[usize]; 4] =
            if self.backward { [&reserve, &output, &hidden, &memory] } else { [&output, &hidden, &memory, &reserve] };
        let fits = |(place, sizes): (&Option<usize>, &&[usize])| {
            place.is_none_or(|at| operands[at].extents.sizes.iter().map(|&n| n as usize).eq(sizes.iter().copied()))
        };
        let is_lstm = self.cell == Cell::Lstm;
        let required: &[usize] = if self.backward { &[0, 1, 3, 4, 8] } else { &[0, 1, 3, 4, 8, 9, 11] };
        let agree = self.places.iter().zip(own.iter().chain(&rest).chain(&own)).all(fits)
            && required.iter().all(|&at| tensor(at).is_some())
            && (tensor(2).is_some() == is_lstm && (self.backward || tensor(10).is_some() == is_lstm))
            && (!self.backward || (0..OPERANDS).all(|at| tensor(at).is_some() || tensor(12 + at).is_none()))
            && (steps > 0 && sums == units * self.cell.gates() && if is_projected { is_lstm } else { width == units });
        check_sizes("a recurrent layer", operands, agree)?;

        let matrix = |at: usize| tensor(at).map(Operand::matrix::<T>);
        let given = |at: usize| -> Matrix<T> { matrix(at).expect("it was checked") };
        let layer = Layer {
            steps,
            batch,
            features,
            units,
            width,
            reverse: self.reverse,
            input: given(0),
            hidden: given(1),
            memory: matrix(2),
            input_weight: given(3),
            hidden_weight: given(4),
            input_bias: matrix(5),
            hidden_bias: matrix(6),
            projection: matrix(7),
            reserve: given(if self.backward { 8 } else { 11 }),
        };
        if self.backward {
            let tangents = Tangents { output: matrix(9), hidden: matrix(10), memory: matrix(11) };
            let [input, hidden, memory, input_weight, hidden_weight, input_bias, hidden_bias, projection] =
                std::array::from_fn(|at| matrix(12 + at));
            let gradients = LayerGradients {
                input,
                hidden,
                memory,
                input_weight,
                hidden_weight,
                input_bias,
                hidden_bias,
                projection,
            };
            let block = workspace::<T>(self.recurrence.backward_workspace(&layer))?;
            // SAFETY: the caller's promise, for the sizes that were just checked.
            unsafe { self.recurrence.backward(&layer, &tangents, &gradients, block.address().cast(), pool) };
        } else {
            let results = LayerResults { output: given(8), hidden: given(9), memory: matrix(10).unwrap_or(given(9)) };
            let block = workspace::<T>(self.recurrence.forward_workspace(&layer))?;
            // SAFETY: likewise.
            unsafe { self.recurrence.forward(&layer, &results, block.address().cast(), pool) };
        }
        Ok(())
    }
}
