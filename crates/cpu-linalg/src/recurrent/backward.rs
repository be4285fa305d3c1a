//! The steps of a layer, last to first, and then the gradients that sum over all of them.

use firesteel_cpu::ThreadPool;

use super::{Cell, Layer, Recurrence, Workspace};
use crate::{Matrix, Product, Real};

/// The gradients of a layer's results, with any strides. `None` stands for zeros.
#[derive(Clone, Copy, Debug)]
pub struct Tangents<T> {
    pub output: Option<Matrix<T>>,
    pub hidden: Option<Matrix<T>>,
    pub memory: Option<Matrix<T>>,
}

/// Where the gradients of a layer's operands go, for those that are wanted.
#[derive(Clone, Copy, Debug)]
pub struct LayerGradients<T> {
    pub input: Option<Matrix<T>>,
    pub hidden: Option<Matrix<T>>,
    pub memory: Option<Matrix<T>>,
    pub input_weight: Option<Matrix<T>>,
    pub hidden_weight: Option<Matrix<T>>,
    pub input_bias: Option<Matrix<T>>,
    pub hidden_bias: Option<Matrix<T>>,
    pub projection: Option<Matrix<T>>,
}

/// The gradients of values within the layer.
struct Slopes<T> {
    /// For every step: the two shares of the gates, which are one matrix unless the cell is a GRU, and the output.
    from_input: Matrix<T>,
    from_hidden: Matrix<T>,
    output: Matrix<T>,
    /// For one step. The last two are carried to the step before.
    unprojected: Matrix<T>,
    memory: Matrix<T>,
    hidden: Matrix<T>,
}

impl<T: Real> Recurrence<T> {
    /// Also gives the room for the hidden weight and for the projection.
    fn backward_scratch(&self, layer: &Layer<T>, workspace: &mut Workspace<T>) -> (Slopes<T>, [Option<*mut T>; 2]) {
        let &Layer { batch, units, width, .. } = layer;
        let sums = self.cell.gates() * units;
        let from_input = workspace.sequence(layer, sums);
        let slopes = Slopes {
            from_input,
            from_hidden: if self.cell == Cell::Gru { workspace.sequence(layer, sums) } else { from_input },
            output: workspace.sequence(layer, width),
            unprojected: workspace.matrix(batch, units),
            memory: workspace.matrix(batch, units),
            hidden: workspace.matrix(batch, width),
        };
        let projection = layer.projection.and_then(|_| self.room(layer, width, units, workspace));
        (slopes, [self.room(layer, sums, width, workspace), projection])
    }

    /// How many elements of workspace [`Self::backward`] needs.
    pub fn backward_workspace(&self, layer: &Layer<T>) -> usize {
        let mut counter = Workspace { first: std::ptr::null_mut(), used: 0 };
        self.backward_scratch(layer, &mut counter);
        counter.used
    }

    /// # Safety
    /// As for [`Self::forward`], for a backward, with the gradients as the results. The reserve is the forward's, and
    /// is only read. No gradient is wanted for an operand that the layer lacks.
    pub unsafe fn backward(
        &self,
        layer: &Layer<T>,
        tangents: &Tangents<T>,
        gradients: &LayerGradients<T>,
        workspace: *mut T,
        pool: &dyn ThreadPool,
    ) {
        let &Layer { steps, units, width, .. } = layer;
        let (gates, sums) = (self.cell.gates(), self.cell.gates() * units);
        let (mut slopes, rooms) = self.backward_scratch(layer, &mut Workspace { first: workspace, used: 0 });
        slopes.memory = gradients.memory.unwrap_or(slopes.memory);
        slopes.hidden = gradients.hidden.unwrap_or(slopes.hidden);
        // SAFETY: the caller's promise.
        let (hidden_weight, projection) = unsafe {
            (
                self.weight(layer.hidden_weight, [sums, width], rooms[0], pool),
                layer.projection.map(|projection| self.weight(projection, [width, units], rooms[1], pool)),
            )
        };
        // SAFETY: the caller's promise, and each sequence has its own rows of everything that is written.
        self.for_sequences(layer, pool, &|members, pool| unsafe {
            let own = |matrix: Matrix<T>| matrix.from(0, members.start, 0);
            let (hidden, memory, unprojected) = (own(slopes.hidden), own(slopes.memory), own(slopes.unprojected));
            hidden.fill([members.len(), width], tangents.hidden.map(own));
            memory.fill([members.len(), units], tangents.memory.map(own));
            for done in (0..steps).rev() {
                let step = layer.step(done);
                let (rows, at) = (layer.active(step, &members), |sequence| layer.at(sequence, step, members.start));
                if rows == 0 {
                    continue;
                }
                let mut output = at(slopes.output);
                output.fill([rows, width], Some(hidden));
                if let Some(tangent) = tangents.output {
                    output.add([rows, width], &at(tangent));
                }
                if let Some(projection) = &projection {
                    self.apply(projection, rows, [output, unprojected], None, pool);
                    output = unprojected;
                }
                // Only a GRU's hidden state reaches the next one other than through the gates.
                let bypass = (self.cell == Cell::Gru).then_some(hidden);
                let named = [at(layer.reserve), at(layer.reserved(gates)), output, bypass.unwrap_or(memory)];
                let groups = [layer.reserved(0), slopes.from_hidden, slopes.from_input].map(at);
                self.run_cell([rows, units], named, &groups, pool);
                if done > 0 || gradients.hidden.is_some() {
                    self.apply(&hidden_weight, rows, [at(slopes.from_hidden), hidden], bypass, pool);
                }
            }
        });

        let mut one = T::ONE;
        let ones = Matrix { first: &raw mut one, batch_stride: 0, row_stride: 0, column_stride: 0 };
        let (all, features) = (layer.rows(), layer.features);
        let multiply = |result: Option<Matrix<T>>, [rows, depth, columns]: [usize; 3], left, right| {
            let Some(result) = result else { return };
            let product = Product { batch: 1, rows, columns, depth, left, right, addend: None, result };
            // SAFETY: the caller's promise.
            unsafe { self.multiplier.run(&product, pool) }
        };
        multiply(gradients.input, [all, sums, features], slopes.from_input, layer.input_weight);
        multiply(gradients.input_weight, [sums, all, features], slopes.from_input.transposed(), layer.input);
        multiply(gradients.hidden_weight, [sums, all, width], slopes.from_hidden.transposed(), layer.reserve);
        multiply(gradients.projection, [width, all, units], slopes.output.transposed(), layer.reserved(gates + 1));
        multiply(gradients.input_bias, [1, all, sums], ones, slopes.from_input);
        match gradients.hidden_bias.zip(gradients.input_bias) {
            // SAFETY: the caller's promise.
            Some((bias, same)) if self.cell != Cell::Gru => unsafe { bias.fill([1, sums], Some(same)) },
            _ => multiply(gradients.hidden_bias, [1, all, sums], ones, slopes.from_hidden),
        }
    }
}
