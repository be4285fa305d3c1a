//! The formulas that work on a band's rows of scores.
//!
//! Their matrices are the scores and the slopes, the same two as factors, the normalizer, the mask, and the columns of
//! [`Links`]. Their words are the scale, as a float64, and how far the band's first query is past the first key.

use firesteel_ir::{Compare, DType, Reduction, Unary};

use super::Form;
use crate::formula::{COLUMN, Formula, ROW, Term};
use crate::{Factor, Matrix, Real};

const SCORES: usize = 0;
const SLOPES: usize = 1;
/// Added to either of those, it gives the matrix that takes the result, unless that can be written in place.
const ROUNDED: usize = 2;
const NORMALIZER: usize = 4;
const MASK: usize = 5;
/// Forward: the largest score so far, the sum of exponentials below it, and what to scale the earlier tiles' sums by.
const PEAK: usize = 6;
const SUM: usize = 7;
const DECAY: usize = 8;
/// Backward: the weighted mean of the slopes over all keys.
const MEAN: usize = 6;

/// Three numbers for each row of a band, which link one tile of keys to the others.
pub struct Links<T, const ROWS: usize>([[T; ROWS]; 3]);

impl<T: Real, const ROWS: usize> Links<T, ROWS> {
    pub fn new() -> Self {
        Self([T::NEG_INFINITY, T::default(), T::default()].map(|start| [start; ROWS]))
    }

    pub fn columns(&mut self) -> [Matrix<T>; 3] {
        self.0.each_mut().map(|column| Matrix::by_rows(column.as_mut_ptr(), 1))
    }
}

/// Turns scores into weights. With `is_tile`, the rows hold only some of the keys.
///
/// A forward leaves the division by their sum to [`quotient`], as eager does: the largest weight is then exactly 1.
pub fn formula<T: Factor>(form: Form, is_tile: bool) -> Formula {
    let dtype = T::Sum::DTYPE;
    let f = Formula::new(dtype, DECAY + 1).storing(T::STORED, &[SCORES + ROUNDED, SLOPES + ROUNDED, MASK]);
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
    let result = |matrix: usize| if T::IS_WIDE { matrix } else { matrix + ROUNDED };
    if form.backward {
        let (weight, slope) = backward(&f, score, scale, is_tile);
        f.store(result(SCORES), weight);
        f.store(result(SLOPES), slope);
    } else {
        f.store(result(SCORES), forward(&f, score, is_tile));
    }
    f
}

fn forward<'f>(f: &'f Formula, score: Term<'f>, is_tile: bool) -> Term<'f> {
    let mut highest = score.reduce(Reduction::Max);
    if is_tile {
        highest = highest.max(f.load_column(PEAK));
    }
    let peak = highest.replacing(f64::NEG_INFINITY, 0.0);
    let power = (score - peak).unary(Unary::Exp);
    let mut sum = power.reduce(Reduction::Sum);
    if is_tile {
        let decay = (f.load_column(PEAK) - peak).unary(Unary::Exp);
        sum = f.load_column(SUM) * decay + sum;
        f.store_column(PEAK, highest);
        f.store_column(DECAY, decay);
    }
    f.store_column(SUM, sum);
    f.store_column(NORMALIZER, peak + sum.replacing(0.0, 1.0).unary(Unary::Log));
    power
}

/// The weight, and the gradient of the unscaled score.
fn backward<'f>(f: &'f Formula, score: Term<'f>, scale: Term<'f>, is_tile: bool) -> (Term<'f>, Term<'f>) {
    let (weight, slope) = ((score - f.load_column(NORMALIZER)).unary(Unary::Exp), f.load(SLOPES));
    let mean = if is_tile {
        f.load_column(MEAN)
    } else {
        // Under a huge finite mask the normalizer rounds to the peak, and the weights no longer sum to one.
        (weight * slope).reduce(Reduction::Sum) / weight.reduce(Reduction::Sum).replacing(0.0, 1.0)
    };
    (weight, weight * scale * (slope - mean))
}

/// Divides sums by a column, in which 0 counts as 1. The third matrix takes the result, unless it can stay in place.
pub fn quotient<T: Factor>() -> Formula {
    let [sums, divisor, result] = [0, 1, if T::IS_WIDE { 0 } else { 2 }];
    let f = Formula::new(T::Sum::DTYPE, 3).storing(T::STORED, &[2]);
    f.store(result, f.load(sums) * (f.constant(1.0) / f.load_column(divisor).replacing(0.0, 1.0)));
    f
}
