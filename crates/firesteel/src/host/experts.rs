//! What a mixture of experts needs beyond kernels: a count of each one's tokens, and a product for each.

use firesteel_ir::structured::Grouped;
use firesteel_runtime::RunError;
use firesteel_runtime::plain::Tensor;

use super::dense::Dense;
use super::product::product;
use super::{Threads, misfit};

/// `histc`: counts the elements in equal bins from `low` to `high`, or if those are equal, from the least to the greatest.
pub fn histogram([mut low, mut high]: [f64; 2], source: &Tensor, counts: &Tensor) -> Result<(), RunError> {
    let values = || source.values().map(|value| value.to_f64());
    if low == high && values().next().is_some() {
        let extreme = |pick: fn(f64, f64) -> f64| {
            values().reduce(|a, b| if a.is_nan() || b.is_nan() { a + b } else { pick(a, b) })
        };
        (low, high) = extreme(f64::min).zip(extreme(f64::max)).unwrap_or_default();
    }
    if low == high {
        (low, high) = (low - 1.0, high + 1.0);
    }
    let (&[bins @ 1..=i64::MAX], true) = (counts.sizes(), low < high && (high - low).is_finite()) else {
        return Err(misfit(&format!("a histogram from {low} to {high}"), &[source, counts]));
    };
    // As in eager, each step rounds to the dtype of the elements, which decides the bin of one that is near an edge.
    let rounded = |number: f64| firesteel_ir::Element::float(source.dtype(), number).to_f64();
    let (low, high, mut sums) = (rounded(low), rounded(high), Dense::<i64>::zeros(&[bins as usize])?);
    for value in values().filter(|value| (low..=high).contains(value)) {
        let bin = rounded(rounded(rounded(value - low) * bins as f64) / rounded(high - low));
        sums[(bin as usize).min(bins as usize - 1)] += 1;
    }
    sums.copy_to(counts);
    Ok(())
}

/// The tensors are well typed, and the result begins as zeros.
pub fn multiply_groups(threads: &Threads, ragged: Grouped, tensors: &[&Tensor]) -> Result<(), RunError> {
    let &[left, right, ends, result] = tensors else { return Err(misfit("a grouped product", tensors)) };
    // The dimension that the groups cut, of each tensor that has no matrix for each group.
    let (cuts, length) = match ragged {
        Grouped::Rows => ([0, 0, 0], left.sizes()[0]),
        Grouped::Columns => ([0, 1, 1], right.sizes()[1]),
        Grouped::Depth => ([1, 0, 0], left.sizes()[1]),
    };
    for (group, run) in (0..).zip(Grouped::runs(ends.values().map(|end| end.to_i64()), length as usize)) {
        let part = |(tensor, cut): (&Tensor, usize)| {
            let (mut sizes, strides) = (tensor.sizes().to_vec(), tensor.strides());
            if sizes.len() == 3 {
                return tensor.window(group * strides[0], &sizes[1..], &strides[1..]);
            }
            sizes[cut] = run.len() as i64;
            tensor.window(run.start as i64 * strides[cut], &sizes, strides)
        };
        if !run.is_empty() {
            let [left, right, result] = [(left, cuts[0]), (right, cuts[1]), (result, cuts[2])].map(part);
            product(threads, [&left?, &right?, &result?], false)?;
        }
    }
    Ok(())
}
