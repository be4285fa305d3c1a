//! Fine-tunes a model that was exported from PyTorch, and saves it again, with no Python and no libtorch.
//!
//! ```text
//! python examples/export_training.py FOLDER
//! cargo run --release -p firesteel --example fine_tune -- FOLDER
//! ```
//!
//! `step.firesteel` is a whole training step: the forward pass, the gradients and AdamW's update. `classifier.firesteel`
//! is the same model for inference. It learns here which of three kinds of token a sequence has most of.

use std::path::{Path, PathBuf};

use firesteel::{Error, Input, Model};

const VOCABULARY: i64 = 12;
const CLASSES: usize = 3;
const STEPS: usize = 200;

fn main() -> Result<(), Error> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or_else(|| ".".into()));
    fine_tune(&folder, &folder)?;
    for name in ["classifier.firesteel", "tuned.firesteel"] {
        println!("{name}: {:.1}% right", 100.0 * accuracy(&Model::load(folder.join(name))?)?);
    }
    Ok(())
}

/// The tokens and the labels of a batch.
fn sequences([count, length]: [usize; 2], rng: &mut fastrand::Rng) -> (Vec<i64>, Vec<i64>) {
    let tokens: Vec<i64> = (0..count * length).map(|_| rng.i64(0..VOCABULARY)).collect();
    let commonest = |sequence: &[i64]| {
        let count = |&class: &i64| sequence.iter().filter(|&token| token % CLASSES as i64 == class).count();
        (0..CLASSES as i64).max_by_key(count).unwrap_or(0)
    };
    let labels = tokens.chunks(length).map(commonest).collect();
    (tokens, labels)
}

fn fine_tune(from: &Path, to: &Path) -> Result<(), Error> {
    let (mut step, mut rng) = (Model::load(from.join("step.firesteel"))?, fastrand::Rng::with_seed(0));
    for at in 0..STEPS {
        step.weight_mut::<f32>("optimizer.0.lr")?[0] = 0.02 * (1.0 - at as f32 / STEPS as f32);
        let sizes = [32, rng.usize(4..10)];
        let (tokens, labels) = sequences(sizes, &mut rng);
        let inputs = [("tokens", Input::new(&tokens, &sizes)), ("labels", Input::new(&labels, &sizes[..1]))];
        let outputs = step.step(inputs)?;
        if at % 40 == 0 {
            println!("step {at:3}: loss {:.4}", outputs["loss"].as_slice::<f32>()?[0]);
        }
    }
    // With the optimizer's state, so that training can go on from here.
    step.save(to.join("checkpoint.firesteel"))?;
    let mut classifier = Model::load(from.join("classifier.firesteel"))?;
    classifier.copy_weights_from(&step)?;
    classifier.save(to.join("tuned.firesteel"))
}

fn accuracy(classifier: &Model) -> Result<f32, Error> {
    let sizes = [256, 7];
    let (tokens, labels) = sequences(sizes, &mut fastrand::Rng::with_seed(1));
    let outputs = classifier.run([("tokens", Input::new(&tokens, &sizes))])?;
    let is_right = |&(logits, &label): &(&[f32], &i64)| logits.iter().all(|&logit| logit <= logits[label as usize]);
    let right = outputs["logits"].as_slice::<f32>()?.chunks(CLASSES).zip(&labels).filter(is_right);
    Ok(right.count() as f32 / labels.len() as f32)
}

#[test]
fn the_saved_model_has_learned() -> Result<(), Box<dyn std::error::Error>> {
    let (exported, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version_1"), tempfile::tempdir()?);
    fine_tune(&exported, folder.path())?;
    assert!(accuracy(&Model::load(exported.join("classifier.firesteel"))?)? < 0.6);
    assert!(accuracy(&Model::load(folder.path().join("tuned.firesteel"))?)? > 0.9);
    Ok(())
}
