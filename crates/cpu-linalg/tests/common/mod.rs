//! Compares a layer with its definition in `f64`, and its gradients with differences of that.

use fastrand::Rng;
use firesteel_cpu_linalg::{Matrix, Real};

pub trait Float: Real + From<f32> + Into<f64> {
    const TOLERANCE: f64;
}

impl Float for f32 {
    const TOLERANCE: f64 = 2e-5;
}

impl Float for f64 {
    const TOLERANCE: f64 = 1e-12;
}

/// Numbers within `±size` that every [`Float`] holds exactly.
pub fn numbers(rng: &mut Rng, count: usize, size: f32) -> Vec<f64> {
    (0..count).map(|_| ((2.0 * rng.f32() - 1.0) * size).into()).collect()
}

pub fn matrices<T>(elements: &mut [T], rows: usize, columns: usize) -> Matrix<T> {
    let (batch_stride, row_stride) = ((rows * columns) as isize, columns as isize);
    Matrix { first: elements.as_mut_ptr(), batch_stride, row_stride, column_stride: 1 }
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

pub fn assert_close<T: Float>(got: &[T], want: &[f64], case: &str) {
    assert_eq!(got.len(), want.len());
    for (at, (got, want)) in got.iter().map(|&got| got.into()).zip(want).enumerate() {
        assert!((got - want).abs() <= T::TOLERANCE * (1.0 + want.abs()), "{case}: {got} for {want} at {at}");
    }
}

/// Each gradient must give the slope of `loss` along a random direction of its operand.
pub fn assert_gradients<T: Float, const N: usize>(
    gradients: &[Vec<T>; N],
    operands: &[Vec<f64>; N],
    loss: impl Fn(&[Vec<f64>; N]) -> f64,
    rng: &mut Rng,
    case: &str,
) {
    const STEP: f64 = 1e-6;
    const ERROR_OF_A_DIFFERENCE: f64 = 1e-7;
    for (which, gradient) in gradients.iter().enumerate().filter(|(_, gradient)| !gradient.is_empty()) {
        let direction = numbers(rng, gradient.len(), 1.0);
        let [ahead, behind] = [STEP, -STEP].map(|step| {
            let mut moved = operands.clone();
            moved[which].iter_mut().zip(&direction).for_each(|(element, way)| *element += step * way);
            loss(&moved)
        });
        let gradient: Vec<f64> = gradient.iter().map(|&element| element.into()).collect();
        let (got, want) = (dot(&gradient, &direction), (ahead - behind) / (2.0 * STEP));
        let allowed = T::TOLERANCE.max(ERROR_OF_A_DIFFERENCE) * (1.0 + dot(&gradient, &gradient).sqrt());
        assert!((got - want).abs() <= allowed, "{case}: slope {got} for {want} in operand {which}");
    }
}
