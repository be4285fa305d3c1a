//! One direction of one LSTM, GRU or plain recurrent layer, and its backward.

use firesteel_cpu::{CpuError, Isa, ThreadPool};
use firesteel_cpu_linalg::recurrent::{Cell, Layer, LayerGradients, LayerResults, Recurrence, Tangents};
use firesteel_cpu_linalg::{Matrix, Real};
use firesteel_ir::Bindings;
use firesteel_ir::DType;
use firesteel_ir::program::Window;
use firesteel_ir::structured::{self, Recurrent};

use super::{Body, Operand, check_sizes, workspace};
use crate::RunError;

/// Those of the forward, with which the backward's begin.
const OPERANDS: usize = 8;

struct Recur<T> {
    recurrence: Recurrence<T>,
    cell: Cell,
    reverse: bool,
    backward: bool,
    /// For each tensor argument and then each result, its place among the routine's operands, if it has one.
    places: Vec<Option<usize>>,
    batch_sizes: Option<usize>,
}

pub(super) fn link(
    op: &Recurrent,
    windows: &mut [Window],
    dtype: DType,
    isa: Isa,
) -> Result<Option<Box<dyn Body>>, CpuError> {
    fn body<T: Real>(op: &Recurrent, places: Vec<Option<usize>>, isa: Isa) -> Result<Option<Box<dyn Body>>, CpuError> {
        let &Recurrent { reverse, backward, .. } = op;
        let cell = match op.cell {
            structured::Cell::Lstm => Cell::Lstm,
            structured::Cell::Gru => Cell::Gru,
            structured::Cell::Tanh => Cell::Tanh,
            structured::Cell::Relu => Cell::Relu,
        };
        let recurrence = Recurrence::<T>::new(cell, backward, isa)?;
        let batch_sizes = op.batch_sizes();
        Ok(recurrence
            .map(|recurrence| Box::new(Recur { recurrence, cell, reverse, backward, places, batch_sizes }) as _))
    }
    // The rows of all steps of a sequence are one matrix, even if each step has one.
    for window in windows.iter_mut().filter(|window| window.sizes.len() == 3 && window.sizes[1] == 1) {
        window.strides[1] = window.strides[0].clone();
    }
    match dtype {
        DType::F32 => body::<f32>(op, op.places(windows), isa),
        DType::F64 => body::<f64>(op, op.places(windows), isa),
        _ => Ok(None),
    }
}

/// The row at which each step of a packed sequence begins, and then the count of its rows.
///
/// # Safety
/// `batch_sizes` is a valid vector of 64-bit integers.
unsafe fn starts(batch_sizes: &Operand, batch: usize, rows: usize) -> Result<Vec<usize>, RunError> {
    let (first, stride) = (batch_sizes.first::<i64>(), batch_sizes.extents.strides[0]);
    // SAFETY: the caller's promise.
    let sizes =
        Vec::from_iter((0..batch_sizes.extents.sizes[0]).map(|at| unsafe { *first.offset((at * stride) as isize) }));
    let falls_from_the_batch = sizes.first() == Some(&(batch as i64)) && sizes.is_sorted_by(|a, b| a >= b && *b >= 0);
    if !falls_from_the_batch || sizes.iter().sum::<i64>() != rows as i64 {
        let wanted = format!("begin at {batch}, never rise, and add up to its {rows} rows");
        return Err(RunError::Mismatch(format!("the batch_sizes of a packed sequence must {wanted}")));
    }
    let mut starts = vec![0];
    sizes.iter().for_each(|&size| starts.push(starts[starts.len() - 1] + size as usize));
    Ok(starts)
}

impl<T: Real> Body for Recur<T> {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let tensor = |at: usize| self.places[at].map(|place| &operands[place]);
        let size =
            |at: usize, dim: usize| tensor(at).and_then(|it| it.extents.sizes.get(dim)).map_or(0, |&n| n as usize);
        let (batch, features, width) = (size(1, 0), size(0, 2), size(1, 1));
        // SAFETY: the caller's promise.
        let starts = self.batch_sizes.map(|at| unsafe { starts(&operands[at], batch, size(0, 0)) }).transpose()?;
        let steps = starts.as_ref().map_or(size(0, 0), |starts| starts.len() - 1);
        let sequence = |columns| [size(0, 0), if starts.is_some() { 1 } else { batch }, columns];
        let (sums, units, is_projected) = (size(4, 0), size(4, 0) / self.cell.gates(), tensor(7).is_some());

        let (input, output) = (sequence(features), sequence(width));
        let (hidden, memory) = ([batch, width], [batch, units]);
        let reserve = sequence(self.cell.reserve_width(units, width, is_projected));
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
            starts: starts.as_deref(),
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
