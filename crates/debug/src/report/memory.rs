//! The memory of one training step, compiled and eager: the bytes that its graphs have allocated and not freed.
//!
//! Parameters, inputs, and whatever code outside the graphs allocates are left out on both sides.

use rustc_hash::FxHashMap;

use super::describe::Plan;
use super::{Curve, Run};

/// What one graph held in eager, after each operator.
#[derive(Clone)]
pub struct EagerMemory {
    pub forward: Vec<i64>,
    pub backward: Vec<i64>,
    /// The bytes that outlast its backward.
    pub gradients: i64,
}

impl Curve {
    fn with_peak(self) -> Self {
        let peak = self.forward.iter().chain(&self.backward).copied().fold(0, i64::max);
        Self { peak, ..self }
    }
}

/// The forwards of the `calls` one after another, and then their backwards in reverse. Each has its graph's number.
pub fn eager_curve(calls: &[(usize, &EagerMemory)], has_backward: bool) -> Curve {
    let (mut curve, mut bases, mut base) = (Curve::default(), Vec::new(), 0);
    for (_, call) in calls {
        bases.push(base);
        curve.forward.extend(call.forward.iter().map(|held| base + held));
        if !call.backward.is_empty() {
            base += call.forward.last().unwrap_or(&0);
        }
    }
    if has_backward {
        // The gradients of a graph that is called again are added to those of its other calls.
        let mut gradients = FxHashMap::default();
        for (&(graph, call), base) in calls.iter().zip(bases).rev() {
            let below = base + gradients.values().sum::<i64>();
            curve.backward.extend(call.backward.iter().map(|held| below + held));
            gradients.insert(graph, call.gradients);
        }
    }
    curve.with_peak()
}

/// The number of a run, and the position of one of its outputs.
type Output = (usize, usize);

/// From each run, whether it is a forward, and its plan. A result lasts until the last run that reads it lets it go.
pub fn compiled_curve(runs: &[(&Run, bool, Plan)]) -> Curve {
    let mut latest = FxHashMap::<usize, Output>::default();
    let mut last_readers = FxHashMap::<Output, usize>::default();
    let mut reads: Vec<Vec<Option<Output>>> = Vec::new();
    for (number, (run, ..)) in runs.iter().enumerate() {
        reads.push(run.inputs.iter().map(|storage| latest.get(storage).copied()).collect());
        last_readers.extend(reads[number].iter().flatten().map(|&output| (output, number)));
        latest.extend(run.outputs.iter().enumerate().map(|(at, &storage)| (storage, (number, at))));
    }

    let (mut curve, mut total) = (Curve::default(), 0);
    let mut live = FxHashMap::<Output, i64>::default();
    for (number, (_, is_forward, plan)) in runs.iter().enumerate() {
        let mut release = |input: usize| match reads[number][input] {
            Some(output) if last_readers[&output] == number => live.remove(&output).unwrap_or(0),
            _ => 0,
        };
        let side = if *is_forward && curve.backward.is_empty() { &mut curve.forward } else { &mut curve.backward };
        for step in &plan.steps {
            side.push(total + step.held);
            total -= step.drops.iter().map(|&input| release(input)).sum::<i64>();
        }
        total -= (0..reads[number].len()).map(release).sum::<i64>();
        live.extend(plan.outputs.iter().enumerate().map(|(at, &bytes)| ((number, at), bytes)));
        total += plan.outputs.iter().sum::<i64>();
    }
    curve.with_peak()
}
