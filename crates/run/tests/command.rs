//! The command as a shell sees it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use firesteel::{Model, read_tensors, write_tensors};

fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../firesteel/tests/version_1").join(name)
}

/// A folder with the kept models, and a file of inputs for each.
fn folder() -> tempfile::TempDir {
    let (folder, mut eager) = (tempfile::tempdir().unwrap(), read_tensors(kept("eager.safetensors")).unwrap());
    let mut inputs = BTreeMap::new();
    for (model, input) in [("classifier", "tokens"), ("step", "labels")] {
        std::fs::copy(kept(&format!("{model}.firesteel")), folder.path().join(model)).unwrap();
        inputs.insert(input.into(), eager.remove(&format!("wide.{input}")).unwrap());
        write_tensors(folder.path().join(format!("{model}.in")), &inputs).unwrap();
    }
    folder
}

/// The exit status, and what it has printed to each stream.
fn run(folder: &Path, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_firesteel-run"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, error)
}

#[test]
fn it_writes_the_outputs_by_name() {
    let folder = folder();
    assert_eq!(run(folder.path(), "classifier classifier.in -o out"), (0, String::new(), String::new()));
    let (got, eager) =
        (read_tensors(folder.path().join("out")).unwrap(), read_tensors(kept("eager.safetensors")).unwrap());
    let (got, want) = (got["logits"].as_slice::<f32>().unwrap(), eager["wide.logits"].as_slice::<f32>().unwrap());
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5));
    assert!(run(folder.path(), "classifier").1.starts_with("input tokens: i64[s0, s1]\noutput logits: f32[s0, 3]\n"));
}

#[test]
fn it_trains_on_each_file_and_saves_over_the_model() {
    let folder = folder();
    assert_eq!(run(folder.path(), "step step.in step.in --save step").1, "logits: f32[20, 3]\nloss: f32[]\n");
    assert_eq!(
        Model::load(folder.path().join("step")).unwrap().weight::<f32>("optimizer.head.bias.step").unwrap(),
        [2.0]
    );
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 4);
}

#[test]
fn a_failure_is_one_line_and_writes_nothing() {
    let folder = folder();
    std::fs::write(folder.path().join("cut"), &std::fs::read(kept("step.firesteel")).unwrap()[..5000]).unwrap();
    for (arguments, status, words) in [
        ("cut step.in -o out", 1, "cut: the file is cut short"),
        ("step cut -o out", 1, "cut: the file is cut short"),
        ("no\nsuch step.in -o out", 1, "no\\nsuch: No such file"),
        ("step.in step -o out", 1, "is not a firesteel model"),
        ("step classifier.in -o out", 1, "classifier.in: labels is missing"),
        ("classifier step.in -o out", 1, "there is no input labels"),
        ("step step.in -o nowhere/out", 1, "nowhere/out: No such file"),
        ("step step.in -o step", 2, "would replace the model"),
        ("step --threads many", 2, "firesteel-run --help"),
    ] {
        let (found, out, error) = run(folder.path(), arguments);
        assert!(
            (found, &*out, error.lines().count()) == (status, "", 1) && error.contains(words),
            "{arguments}: {error}"
        );
    }
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 5);
}
