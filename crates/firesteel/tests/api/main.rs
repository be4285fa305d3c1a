//! The crate as its users see it.

mod layers;
mod programs;
mod random;
mod refusals;

use firesteel::{Compiled, DType, Error, Graph, Input, Size, Value};

type Result<T = ()> = std::result::Result<T, Error>;

/// Sizes, and elements in row-major order.
type Array = (Vec<usize>, Vec<f64>);

fn random(sizes: &[usize], rng: &mut fastrand::Rng) -> Array {
    (sizes.to_vec(), (0..sizes.iter().product()).map(|_: usize| 2.0 * rng.f64() - 1.0).collect())
}

fn input(graph: &mut Graph, sizes: &[usize]) -> Result<Value> {
    graph.input(DType::F64, &sizes.iter().map(|&size| Size::from(size)).collect::<Vec<_>>())
}

/// The outputs, followed by the inputs as the run leaves them.
fn run(compiled: &Compiled, inputs: &[Array]) -> Result<Vec<Array>> {
    let mut inputs = inputs.to_vec();
    let outputs = compiled.run(inputs.iter_mut().map(|(sizes, elements)| Input::mutable(elements, sizes)))?;
    let outputs = outputs.into_iter().map(|output| Ok((output.sizes().to_vec(), output.into_vec()?)));
    outputs.chain(inputs.into_iter().map(Ok)).collect()
}

#[track_caller]
fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    let is_close = |(got, want): (&f64, &f64)| (got - want).abs() <= tolerance * (1.0 + want.abs());
    assert!(got.len() == want.len() && got.iter().zip(want).all(is_close), "{got:?} is not {want:?}");
}

/// Compares the gradients by all inputs with central differences.
#[track_caller]
fn check_gradients(graph: &mut Graph, loss: Value, inputs: &[Array]) -> Result {
    let gradients = graph.gradients(loss, &graph.inputs())?;
    graph.set_outputs(&[&[loss], &gradients[..]].concat())?;
    let compiled = graph.compile()?;
    let got = run(&compiled, inputs)?;
    for at in 0..inputs.len() {
        let moved = |element: usize, step: f64| {
            let mut inputs = inputs.to_vec();
            inputs[at].1[element] += step;
            run(&compiled, &inputs).unwrap()[0].1[0]
        };
        let want: Vec<_> = (0..inputs[at].1.len()).map(|at| (moved(at, 1e-6) - moved(at, -1e-6)) / 2e-6).collect();
        assert_close(&got[1 + at].1, &want, 1e-5);
    }
    Ok(())
}
