//! The files in `tests/version_1` are users' data: every release must open them, so they are never written again.
//!
//! They are what `examples/export_training.py` saved. `eager.safetensors` has inputs, and what PyTorch made of them.

use firesteel::{Error, Input, Model, Tensor, read_tensors};

use crate::{Result, kept, step};

#[track_caller]
fn assert_close(got: &[f32], want: &Tensor) {
    let want = want.as_slice::<f32>().unwrap();
    let is_close = |(got, want): (&f32, &f32)| (got - want).abs() <= 1e-5 * (1.0 + want.abs());
    assert!(got.len() == want.len() && got.iter().zip(want).all(is_close), "{got:?} is not {want:?}");
}

#[test]
fn the_classifier_gives_what_eager_gave() -> Result {
    let (mut model, eager) = (Model::load(kept("classifier.firesteel"))?, read_tensors(kept("eager.safetensors"))?);
    for batch in ["wide.", "single."] {
        assert_close(step(&mut model, &eager, batch)?["logits"].as_slice()?, &eager[&format!("{batch}logits")]);
    }
    Ok(())
}

#[test]
fn the_training_step_goes_on_from_a_saved_file_as_eager_did() -> Result {
    let (folder, eager) = (tempfile::tempdir().unwrap(), read_tensors(kept("eager.safetensors"))?);
    let mut path = kept("step.firesteel");
    for batch in ["wide.", "single."] {
        let mut model = Model::load(&path)?.with_seed(7);
        assert_close(step(&mut model, &eager, batch)?["loss"].as_slice()?, &eager[&format!("{batch}loss")]);
        path = folder.path().join("checkpoint.firesteel");
        model.save(&path)?;
    }
    let trained = Model::load(path)?;
    for name in ["convolution.weight", "embedding.weight", "head.weight", "recurrence.weight_hh_l0"] {
        assert_close(trained.weight(name)?, &eager[&format!("trained.{name}")]);
    }
    Ok(())
}

#[test]
fn a_step_that_fails_changes_no_weight() -> Result {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), Model::load(kept("step.firesteel"))?);
    let [before, after] = ["before", "after"].map(|name| folder.path().join(name));
    model.save(&before)?;
    let inputs =
        |label: &'static [i64]| [("tokens", Input::new(&[1i64, 2], &[1, 2])), ("labels", Input::new(label, &[1]))];
    assert!(matches!(model.step(inputs(&[3])), Err(Error::Data(_))));
    assert!(matches!(model.run(inputs(&[2])), Err(Error::Mismatch(message)) if message.contains("Model::step")));
    model.save(&after)?;
    assert!(std::fs::read(before).unwrap() == std::fs::read(after).unwrap());
    Ok(())
}
