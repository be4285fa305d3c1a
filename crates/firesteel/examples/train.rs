//! Trains a small network to tell three spirals apart, and saves its weights with `safetensors`.
//!
//! ```text
//! cargo run --release -p firesteel --example train -- spirals.safetensors
//! ```
//!
//! The forward pass, the gradients and the update are one compiled graph, which changes the weights in their own `Vec`s.
//! The file loads into `nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 3))`.

use std::path::Path;

use firesteel::{Arg, DType, Graph, Input, Size, Value, args, sizes};
use safetensors::tensor::TensorView;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const HIDDEN: usize = 64;
const CLASSES: usize = 3;
const PARAMETERS: [(&str, &[usize]); 4] =
    [("0.weight", &[HIDDEN, 2]), ("0.bias", &[HIDDEN]), ("2.weight", &[CLASSES, HIDDEN]), ("2.bias", &[CLASSES])];

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).unwrap_or_else(|| "spirals.safetensors".into());
    let mut rng = fastrand::Rng::with_seed(0);
    let parameters = train(&mut rng)?;
    println!("accuracy on new points: {:.1}%", 100.0 * accuracy(&parameters, &mut rng)?);
    save(&parameters, path.as_ref())?;
    println!("saved {}", path.display());
    Ok(())
}

fn spirals(count: usize, rng: &mut fastrand::Rng) -> (Vec<f32>, Vec<i64>) {
    let labels: Vec<i64> = (0..count).map(|_| rng.i64(0..CLASSES as i64)).collect();
    let point = |&label: &i64| {
        let radius = 0.2 + 1.8 * rng.f32();
        let angle = 2.0 * radius + label as f32 * std::f32::consts::TAU / CLASSES as f32 + 0.5 * rng.f32();
        [radius * angle.cos(), radius * angle.sin()]
    };
    (labels.iter().flat_map(point).collect(), labels)
}

fn parameter_inputs(graph: &mut Graph) -> Result<Vec<Value>> {
    let sizes = PARAMETERS.map(|(_, sizes)| sizes.iter().map(|&size| Size::from(size)).collect::<Vec<_>>());
    Ok(sizes.iter().map(|sizes| graph.input(DType::F32, sizes)).collect::<std::result::Result<_, _>>()?)
}

/// A graph that takes any number of points and then the parameters, with those and the logits.
fn network() -> Result<(Graph, Vec<Value>, Value)> {
    let mut graph = Graph::new();
    let points = graph.input(DType::F32, sizes![Size::symbol(0), 2])?;
    let parameters = parameter_inputs(&mut graph)?;
    let linear = |graph: &mut Graph, x: Value, layer: usize| {
        let transposed = graph.call("t", args![parameters[2 * layer]])?;
        graph.call("addmm", args![parameters[2 * layer + 1], x, transposed])
    };
    let hidden = linear(&mut graph, points, 0)?;
    graph.call("tanh_", args![hidden])?;
    let logits = linear(&mut graph, hidden, 1)?;
    Ok((graph, parameters, logits))
}

fn train(rng: &mut fastrand::Rng) -> Result<Vec<Vec<f32>>> {
    const MEAN: i64 = 1;
    let (mut graph, parameters, logits) = network()?;
    let velocities = parameter_inputs(&mut graph)?;
    let labels = graph.input(DType::I64, sizes![Size::symbol(0)])?;
    let scores = graph.call("log_softmax", args![logits, 1, false])?;
    let loss = graph.call("nll_loss_forward", args![scores, labels, Arg::NONE, MEAN, -100])?;
    let gradients = graph.gradients(loss, &parameters)?;
    for ((&parameter, &velocity), &gradient) in parameters.iter().zip(&velocities).zip(&gradients) {
        graph.call("mul_", args![velocity, 0.9])?;
        graph.call("add_", args![velocity, gradient])?;
        graph.call("sub_", args![parameter, velocity, 0.05])?;
    }
    graph.set_outputs(&[loss])?;
    let step = graph.compile()?;

    let zeros = PARAMETERS.map(|(_, sizes)| vec![0f32; sizes.iter().product()]);
    let (mut parameters, mut velocities) = (zeros.clone(), zeros);
    parameters.iter_mut().flatten().for_each(|weight| *weight = rng.f32() - 0.5);
    for at in 0..=1000 {
        // The same code serves every size of batch.
        let count = 64 + 32 * (at % 3);
        let (points, labels) = spirals(count, rng);
        let state = parameters.iter_mut().chain(&mut velocities).zip(PARAMETERS.iter().cycle());
        let mut inputs = vec![Input::new(&points, &[count, 2])];
        inputs.extend(state.map(|(elements, (_, sizes))| Input::mutable(elements, sizes)));
        inputs.push(Input::new(&labels, &[count]));
        let loss = step.run(inputs)?[0].as_slice::<f32>()?[0];
        if at % 200 == 0 {
            println!("step {at:4}: loss {loss:.4}");
        }
    }
    Ok(parameters.into())
}

fn accuracy(parameters: &[Vec<f32>], rng: &mut fastrand::Rng) -> Result<f32> {
    let (mut graph, _, logits) = network()?;
    let guesses = graph.call("argmax", args![logits, 1])?;
    graph.set_outputs(&[guesses])?;
    let (points, labels) = spirals(1000, rng);
    let parameters = parameters.iter().zip(PARAMETERS).map(|(elements, (_, sizes))| Input::new(elements, sizes));
    let outputs = graph.compile()?.run([Input::new(&points, &[labels.len(), 2])].into_iter().chain(parameters))?;
    let right = outputs[0].as_slice::<i64>()?.iter().zip(&labels).filter(|(guess, label)| guess == label);
    Ok(right.count() as f32 / labels.len() as f32)
}

fn save(parameters: &[Vec<f32>], path: &Path) -> Result<()> {
    let bytes: Vec<Vec<u8>> =
        parameters.iter().map(|elements| elements.iter().flat_map(|x| x.to_le_bytes()).collect()).collect();
    let mut tensors = Vec::new();
    for ((name, sizes), bytes) in PARAMETERS.into_iter().zip(&bytes) {
        tensors.push((name, TensorView::new(safetensors::Dtype::F32, sizes.to_vec(), bytes)?));
    }
    Ok(safetensors::serialize_to_file(tensors, None, path)?)
}

#[test]
fn the_saved_network_has_learned() -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(0);
    let path = std::env::temp_dir().join(format!("firesteel-spirals-{}.safetensors", std::process::id()));
    save(&train(&mut rng)?, &path)?;
    let bytes = std::fs::read(&path)?;
    std::fs::remove_file(path)?;
    let file = safetensors::SafeTensors::deserialize(&bytes)?;
    let read = |name| file.tensor(name).unwrap().data().as_chunks().0.iter().map(|&x| f32::from_le_bytes(x)).collect();
    assert!(accuracy(&PARAMETERS.map(|(name, _)| read(name)), &mut rng)? > 0.95);
    Ok(())
}
