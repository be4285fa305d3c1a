//! The steps of a layer, first to last.

use firesteel_cpu::ThreadPool;

use super::{Layer, Recurrence, Workspace};
use crate::{Matrix, Product, Real};

#[derive(Clone, Copy, Debug)]
pub struct LayerResults<T> {
    pub output: Matrix<T>,
    /// The state, which each step brings up to date. Only an LSTM writes the memory.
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
            biases: workspace.matrix(2, sums),
            shares: workspace.matrix(layer.batch, sums),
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
        let &Layer { steps, units, width, .. } = layer;
        let (gates, sums) = (self.cell.gates(), self.cell.gates() * units);
        let scratch = self.forward_scratch(layer, &mut Workspace { first: workspace, used: 0 });
        let [input_bias, hidden_bias] = [(0, layer.input_bias), (1, layer.hidden_bias)].map(|(row, bias)| {
            let copy = Matrix { row_stride: 0, ..scratch.biases.from(0, row, 0) };
            // SAFETY: the caller's promise.
            bias.map(|_| copy).inspect(|copy| unsafe { copy.fill([1, sums], bias) })
        });
        let from_input = Product {
            batch: 1,
            rows: layer.rows(),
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
        self.for_sequences(layer, pool, &|members, pool| unsafe {
            let own = |matrix: Matrix<T>| matrix.from(0, members.start, 0);
            let (hidden, memory, shares) = (own(results.hidden), own(results.memory), own(shares));
            hidden.fill([members.len(), width], Some(own(layer.hidden)));
            if let Some(first) = layer.memory {
                memory.fill([members.len(), units], Some(own(first)));
            }
            for step in (0..steps).map(|done| layer.step(done)) {
                let (rows, at) = (layer.active(step, &members), |sequence| layer.at(sequence, step, members.start));
                if rows == 0 {
                    continue;
                }
                let (previous, kept, output) = (at(layer.reserve), at(layer.reserved(gates)), at(results.output));
                previous.fill([rows, width], Some(hidden));
                if layer.memory.is_some() {
                    kept.fill([rows, units], Some(memory));
                }
                let unprojected = if projection.is_some() { at(layer.reserved(gates + 1)) } else { output };
                self.apply(&hidden_weight, rows, [hidden, shares], hidden_bias, pool);
                self.run_cell(
                    [rows, units],
                    [previous, kept, unprojected, memory],
                    &[at(layer.reserved(0)), shares],
                    pool,
                );
                if let Some(projection) = &projection {
                    self.apply(projection, rows, [unprojected, output], None, pool);
                }
                hidden.fill([rows, width], Some(output));
            }
        });
    }
}
