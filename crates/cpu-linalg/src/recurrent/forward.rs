//! The steps of a layer, first to last.

use firesteel_cpu::ThreadPool;

use super::{Layer, Recurrence, Workspace};
use crate::{Matrix, Product, Real};

#[derive(Clone, Copy, Debug)]
pub struct LayerResults<T> {
    pub output: Matrix<T>,
    /// The state after the last step. Only an LSTM writes the memory.
    pub hidden: Matrix<T>,
    pub memory: Matrix<T>,
}

struct Scratch<T> {
    /// A row for each bias.
    biases: Matrix<T>,
    /// The hidden state's share of the gates in one step.
    shares: Matrix<T>,
    hidden_weight: Option<*mut T>,
    projection: Option<*mut T>,
}

impl<T: Real> Recurrence<T> {
    fn forward_scratch(&self, layer: &Layer<T>, workspace: &mut Workspace<T>) -> Scratch<T> {
        let sums = self.cell.gates() * layer.units;
        Scratch {
            biases: workspace.sequence(1, 2, sums),
            shares: workspace.sequence(1, layer.batch, sums),
            hidden_weight: self.room(layer, layer.width, sums, workspace),
            projection: layer.projection.and_then(|_| self.room(layer, layer.units, layer.width, workspace)),
        }
    }

    /// How many elements of workspace [`Self::forward`] needs.
    pub fn forward_workspace(&self, layer: &Layer<T>) -> usize {
        let mut counter = Workspace { first: std::ptr::null_mut(), used: 0 };
        self.forward_scratch(layer, &mut counter);
        counter.used
    }

    /// # Safety
    /// This is a forward, and the layer has at least one step, and a memory if its cell is an LSTM. Every element is
    /// valid, and those of the results, the reserve and the workspace are ours alone and distinct.
    pub unsafe fn forward(
        &self,
        layer: &Layer<T>,
        results: &LayerResults<T>,
        workspace: *mut T,
        pool: &dyn ThreadPool,
    ) {
        let &Layer { steps, batch, units, width, .. } = layer;
        let (gates, sums) = (self.cell.gates(), self.cell.gates() * units);
        let scratch = self.forward_scratch(layer, &mut Workspace { first: workspace, used: 0 });
        let [input_bias, hidden_bias] = [(0, layer.input_bias), (1, layer.hidden_bias)].map(|(row, bias)| {
            let copy = Matrix { row_stride: 0, ..scratch.biases.from(0, row, 0) };
            // SAFETY: the caller's promise.
            bias.map(|_| copy).inspect(|copy| unsafe { copy.fill([1, sums], bias) })
        });
        let from_input = Product {
            batch: 1,
            rows: steps * batch,
            columns: sums,
            depth: layer.features,
            left: layer.input,
            right: layer.input_weight.transposed(),
            addend: input_bias,
            result: layer.reserved(0),
        };
        // SAFETY: the caller's promise.
        let (hidden_weight, projection) = unsafe {
            self.multiplier.run(&from_input, pool);
            (
                self.weight(layer.hidden_weight.transposed(), [width, sums], scratch.hidden_weight, pool),
                layer.projection.map(|it| self.weight(it.transposed(), [units, width], scratch.projection, pool)),
            )
        };
        let shares = scratch.shares;
        // SAFETY: the caller's promise, and each sequence has its own rows of everything that is written.
        self.for_sequences(layer, pool, &|sequences, pool| unsafe {
            let rows = sequences.len();
            let at = |matrix: Matrix<T>, step: usize| matrix.from(step, sequences.start, 0);
            at(layer.reserve, layer.step(0)).fill([rows, width], Some(at(layer.hidden, 0)));
            if let Some(memory) = layer.memory {
                at(layer.reserved(gates), layer.step(0)).fill([rows, units], Some(at(memory, 0)));
            }
            for done in 0..steps {
                let step = layer.step(done);
                let [next_hidden, next_memory] = if done + 1 < steps {
                    [layer.reserve, layer.reserved(gates)].map(|part| at(part, layer.step(done + 1)))
                } else {
                    [results.hidden, results.memory].map(|last| at(last, 0))
                };
                let (previous, output) = (at(layer.reserve, step), at(results.output, step));
                let unprojected = if projection.is_some() { at(layer.reserved(gates + 1), step) } else { output };
                self.apply(&hidden_weight, rows, [previous, at(shares, 0)], hidden_bias, pool);
                let named = [previous, at(layer.reserved(gates), step), unprojected, next_memory];
                self.run_cell([rows, units], named, &[at(layer.reserved(0), step), at(shares, 0)], pool);
                if let Some(projection) = &projection {
                    self.apply(projection, rows, [unprojected, output], None, pool);
                }
                next_hidden.fill([rows, width], Some(output));
            }
        });
    }
}
