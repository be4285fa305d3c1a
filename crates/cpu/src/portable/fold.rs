//! Reductions, a run of lanes at a time.

use std::ops::{Add, Mul};

use bytemuck::{Pod, cast_slice};
use firesteel_ir::{DType, Element, Reduction};

/// A reduction under way. A float sum keeps what rounding lost, so its error does not grow with the number of runs.
#[derive(Clone, Copy)]
pub(super) struct Fold {
    op: Reduction,
    partial: Element,
    lost: f64,
}

impl Fold {
    pub fn new(op: Reduction, dtype: DType) -> Self {
        Self { op, partial: op.identity(dtype), lost: 0.0 }
    }

    pub fn extend(&mut self, lanes: &[u8]) {
        macro_rules! fold_as {
            ($type:ty, $add:path, $mul:path) => {{
                // Only NaN is unordered with itself.
                let is_nan = |a: $type| a.partial_cmp(&a).is_none();
                match self.op {
                    Reduction::Sum => tree(lanes, $add),
                    Reduction::Prod => tree(lanes, $mul),
                    Reduction::Min => tree(lanes, |a: $type, b| if a < b || is_nan(a) { a } else { b }),
                    Reduction::Max => tree(lanes, |a: $type, b| if a > b || is_nan(a) { a } else { b }),
                }
            }};
        }
        let dtype = self.partial.dtype;
        let run = match dtype {
            DType::F32 => Element::float(dtype, fold_as!(f32, Add::add, Mul::mul).into()),
            DType::F64 => Element::float(dtype, fold_as!(f64, Add::add, Mul::mul)),
            DType::I32 => Element::int(dtype, fold_as!(i32, i32::wrapping_add, i32::wrapping_mul).into()),
            _ => Element::int(dtype, fold_as!(i64, i64::wrapping_add, i64::wrapping_mul)),
        };
        let (a, b) = (self.partial.to_f64(), run.to_f64());
        self.partial = self.op.combiner().apply(self.partial, run);
        let sum = self.partial.to_f64();
        if self.op == Reduction::Sum && dtype.is_float() && sum.is_finite() {
            let (small, large) = if a.abs() < b.abs() { (a, b) } else { (b, a) };
            self.lost += large - sum + small;
        }
    }

    pub fn result(self) -> Element {
        if self.lost == 0.0 {
            self.partial
        } else {
            Element::float(self.partial.dtype, self.partial.to_f64() + self.lost)
        }
    }
}

/// Folds at least one lane, through independent partial results that fit vector registers.
fn tree<T: Pod>(lanes: &[u8], combine: impl Fn(T, T) -> T) -> T {
    let (chunks, rest) = cast_slice::<u8, T>(lanes).as_chunks::<16>();
    let columns = chunks.iter().copied().reduce(|a, b| std::array::from_fn(|i| combine(a[i], b[i])));
    let halved = columns.map(|mut columns| {
        for width in [8, 4, 2, 1] {
            (0..width).for_each(|i| columns[i] = combine(columns[i], columns[i + width]));
        }
        columns[0]
    });
    rest.iter().copied().chain(halved).reduce(&combine).expect("a run has a lane")
}
