//! The formula that works on a band's rows of scores, in place.
//!
//! Its matrices are the scores, the normalizer, the mask and the slopes. Its words are the scale, as a float64, and the
//! number of the band's first query.

use firesteel_ir::{Compare, DType, Reduction, Unary};

use super::Form;
use crate::formula::{COLUMN, Formula, ROW, Term};

const SCORES: usize = 0;
const NORMALIZER: usize = 1;
const MASK: usize = 2;
const SLOPES: usize = 3;

pub fn formula(dtype: DType, form: Form) -> Formula {
    let f = Formula::new(dtype, 4);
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
    if form.backward {
        backward(&f, score, scale);
    } else {
        forward(&f, score);
    }
    f
}

fn forward(f: &Formula, score: Term) {
    let peak = score.reduce(Reduction::Max).replacing(f64::NEG_INFINITY, 0.0);
    let power = (score - peak).unary(Unary::Exp);
    let sum = power.reduce(Reduction::Sum).replacing(0.0, 1.0);
    f.store(SCORES, power * (f.constant(1.0) / sum));
    f.store_column(NORMALIZER, peak + sum.unary(Unary::Log));
}

fn backward(f: &Formula, score: Term, scale: Term) {
    let (weight, slope) = ((score - f.load_column(NORMALIZER)).unary(Unary::Exp), f.load(SLOPES));
    // Under a huge finite mask the normalizer rounds to the peak, and the weights no longer sum to one.
    let mean = (weight * slope).reduce(Reduction::Sum) / weight.reduce(Reduction::Sum).replacing(0.0, 1.0);
    f.store(SCORES, weight);
    f.store(SLOPES, weight * scale * (slope - mean));
}
