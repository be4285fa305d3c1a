//! The formulas that work on a band's rows of scores, in place.
//!
//! Their matrices are the scores, the normalizer, the mask, the slopes, and three columns that link one tile of keys to
//! the others. Their words are the scale, as a float64, and how far the band's first query is past the first key.

use firesteel_ir::{Compare, DType, Reduction, Unary};

use super::Form;
use crate::formula::{COLUMN, Formula, ROW, Term};

const SCORES: usize = 0;
const NORMALIZER: usize = 1;
const MASK: usize = 2;
const SLOPES: usize = 3;
/// Forward: the largest score so far, the sum of exponentials below it, and the share of that sum from earlier tiles.
const PEAK: usize = 4;
const SUM: usize = 5;
const EARLIER_SHARE: usize = 6;
/// Backward: the weighted mean of the slopes over all keys.
const MEAN: usize = 4;

/// With `is_tile`, the rows hold only some of the keys.
pub fn formula(dtype: DType, form: Form, is_tile: bool) -> Formula {
    let f = Formula::new(dtype, 7);
    let (scale, first_query) = (f.parameter(DType::F64).cast(dtype), f.parameter(DType::I64));
    let mut score = f.load(SCORES) * scale;
    if form.masked {
        score = score + f.load(MASK);
    }
    if form.causal {
        // Narrow positions compare a whole vector at a time, and no row of scores is that long.
        let [key, query] = [f.position(COLUMN), f.position(ROW) + first_query].map(|at| at.cast(DType::I32));
        score = key.compare(Compare::Le, query).select(score, f.constant(f64::NEG_INFINITY));
    }
    match (form.backward, is_tile) {
        (false, false) => forward(&f, score),
        (false, true) => forward_online(&f, score),
        (true, _) => backward(&f, score, scale, is_tile),
    }
    f
}

fn forward(f: &Formula, score: Term) {
    let peak = score.reduce(Reduction::Max).replacing(f64::NEG_INFINITY, 0.0);
    let power = (score - peak).unary(Unary::Exp);
    normalize(f, power, peak, power.reduce(Reduction::Sum));
}

/// The softmax over the keys so far, as far as it falls in this tile.
fn forward_online(f: &Formula, score: Term) {
    let highest = score.reduce(Reduction::Max).max(f.load_column(PEAK));
    let peak = highest.replacing(f64::NEG_INFINITY, 0.0);
    let power = (score - peak).unary(Unary::Exp);
    let earlier = f.load_column(SUM) * (f.load_column(PEAK) - peak).unary(Unary::Exp);
    let sum = earlier + power.reduce(Reduction::Sum);
    normalize(f, power, peak, sum);
    f.store_column(PEAK, highest);
    f.store_column(SUM, sum);
    f.store_column(EARLIER_SHARE, earlier / sum.replacing(0.0, 1.0));
}

fn normalize(f: &Formula, power: Term, peak: Term, sum: Term) {
    let sum = sum.replacing(0.0, 1.0);
    f.store(SCORES, power * (f.constant(1.0) / sum));
    f.store_column(NORMALIZER, peak + sum.unary(Unary::Log));
}

fn backward(f: &Formula, score: Term, scale: Term, is_tile: bool) {
    let (weight, slope) = ((score - f.load_column(NORMALIZER)).unary(Unary::Exp), f.load(SLOPES));
    let mean = if is_tile {
        f.load_column(MEAN)
    } else {
        // Under a huge finite mask the normalizer rounds to the peak, and the weights no longer sum to one.
        (weight * slope).reduce(Reduction::Sum) / weight.reduce(Reduction::Sum).replacing(0.0, 1.0)
    };
    f.store(SCORES, weight);
    f.store(SLOPES, weight * scale * (slope - mean));
}
