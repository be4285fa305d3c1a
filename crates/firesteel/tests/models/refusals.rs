//! Files and inputs that must be refused, with which words.

use firesteel::{Error, Input, Model};
use serde_json::json;

use crate::forge::{Forged, load};
use crate::{Result, kept};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(!matches!(error, Error::Internal(_)) && error.to_string().contains(words), "{error:?}");
}

#[test]
fn every_cut_and_every_changed_byte_is_noticed() {
    let whole = std::fs::read(kept("classifier.firesteel")).unwrap();
    for at in (0..whole.len()).filter(|at| *at < 100 || at % 13 == 0) {
        assert_refused(load(&whole[..at]), "cut short");
        let mut damaged = whole.clone();
        damaged[at] ^= 1 << (at % 8);
        assert!(matches!(load(&damaged), Err(Error::BadFile(_))), "byte {at}");
    }
    assert_refused(load(&[&whole[..], &[0]].concat()), "damaged");
}

#[test]
fn a_file_of_another_kind_or_version_says_so() {
    let mut newer = Forged::read(&kept("classifier.firesteel"));
    load(&newer.bytes()).unwrap();
    (*newer.text("firesteel"), newer.header["head.bias"]["dtype"]) = ("2".into(), "F2".into());
    assert_refused(load(&newer.bytes()), "newer format version 2");
    assert_refused(Model::load(kept("eager.safetensors")), "is not a firesteel model");
    assert_refused(load(b"PK\x03\x04 a zip file of pickles"), "not a safetensors file");
    assert_refused(Model::load(kept("")), "not a regular file");
    assert!(matches!(Model::load(kept("missing")), Err(Error::Io(_))));
}

#[test]
fn a_file_past_a_limit_is_refused_at_once() {
    assert_refused(load(&[&(1u64 << 40).to_le_bytes()[..], b"{}"].concat()), "the most is 100000000");
    let with = |graph: &str| load(&Forged::of(graph).bytes());
    assert_refused(with(&format!("v0: f32[{}] = input; return v0", ["1"; 65].join(", "))), "too many dimensions");
    assert_refused(with("v0: f32[16777216, 16777216] = input; return v0"), "no memory could hold");
    assert_refused(with("v0: f32[65537] = input; v1: f32[] = aten.unbind.int v0, 0; return v1"), "more than 65536");
    let mut empty = Forged::of("v0: f32[] = input; return v0");
    empty.header["w"] = json!({"dtype": "F32", "shape": [0, 1u64 << 62], "data_offsets": [0, 0]});
    assert_refused(load(&empty.bytes()), "multiply to more than");
}

#[test]
fn weights_must_be_what_the_graph_takes() {
    let mut forged = Forged::read(&kept("classifier.firesteel"));
    forged.header["head.weight"]["shape"] = json!([8, 3]);
    assert_refused(load(&forged.bytes()), "head.weight is f32[8, 3], and is used as f32[3, 8]");
    let mut forged = Forged::of("v0: bool[] = input; return v0");
    (forged.header["w"], forged.data) = (json!({"dtype": "BOOL", "shape": [], "data_offsets": [0, 1]}), vec![2]);
    assert_refused(load(&forged.bytes()), "neither 0 nor 1");
}

/// Runs a graph of `x: f32[s0]` and `y: f32[s1]`, which it says are 4 long, on these lengths.
fn run_at(lengths: [usize; 2], statements: &str) -> Result<Vec<f32>> {
    let symbols = "symbol s0: int !least(2) !hint(4); symbol s1: int !least(2) !hint(4); symbol s2: int";
    let graph = format!("{symbols}; v0: f32[s0] = input; v1: f32[s1] = input\n{statements}");
    let numbers: Vec<f32> = (1..=16).map(|number| number as f32).collect();
    let [x, y] = lengths.map(|length| Input::new(&numbers[..length], &[length]));
    let mut outputs = load(&Forged::of(&graph).bytes())?.run([("x", x), ("y", y)])?;
    outputs.pop_first().map_or(Ok(Vec::new()), |(_, output)| output.into_vec())
}

#[test]
fn what_holds_only_at_some_sizes_is_refused_at_the_others() {
    for (statement, right, wrong, words) in [
        ("v2: f32[s0] = aten.add.Tensor v0, v1, 1", [5, 5], [9, 2], "do not broadcast"),
        ("v2: f32[s1] = aten.neg.default v0", [5, 5], [2, 9], "an index leaves"),
        ("v2: f32[] = aten.select.int v0, 0, 3", [4, 2], [3, 2], "an index leaves"),
        ("v2: f32[s1] = aten.view.default v0, [s1]", [3, 3], [3, 9], "an index leaves"),
        ("v2: f32[s1] = aten.as_strided.default v0, [s1], [1], 0", [9, 3], [3, 9], "an index leaves"),
        ("v2: f32[s0 - 3] = aten.zeros.default [s0 - 3], f32", [3, 2], [2, 2], "no tensor has the sizes"),
        ("v2: f32[s0]{s1 - 3} = aten.neg.default v0", [4, 4], [4, 2], "has the stride"),
    ] {
        let statements = format!("{statement}; return v2");
        run_at(right, &statements).unwrap();
        assert_refused(run_at(wrong, &statements), words);
    }
}

#[test]
fn sizes_from_data_are_verified_once_they_are_known() {
    let narrow = |sum: &str| {
        let number =
            format!("v2: i64[] = aten.sum.default {sum}, i64; s2 = aten._local_scalar_dense.default v2 !ordered");
        format!("{number}; v3: f32[s2] = aten.as_strided.default v0, [s2], [1], 0; return v3")
    };
    assert_eq!(run_at([5, 2], &narrow("v1")).unwrap(), [1.0, 2.0, 3.0]);
    assert_refused(run_at([5, 3], &narrow("v1")), "an index leaves");
    let rebinds = "v2: i64[] = aten.sum.default v1, i64; s0 = aten._local_scalar_dense.default v2 !ordered; return v0";
    assert_refused(run_at([4, 4], rebinds), "gives a symbol a second value");
    assert_refused(run_at([4, 4], "v2: f32[s2] = aten.neg.default v0; return v2"), "a size has no source");
}

#[test]
fn no_file_sees_memory_that_it_has_not_written() {
    assert_eq!(run_at([16, 2], "v2: f32[s0] = aten.empty_like.default v0; return v2").unwrap(), [0.0; 16]);
    let indices = "v2: i64[s1] = aten._to_copy.default v1, i64; v3: f32[s1] = aten.index_select.default v0, 0, v2";
    // Without `!checked` an index is clamped.
    assert_eq!(run_at([3, 4], &format!("{indices}; return v3")).unwrap(), [2.0, 3.0, 3.0, 3.0]);
    assert_refused(run_at([3, 4], &format!("{indices} !checked; return v3")), "out of range");
}

#[test]
fn only_what_a_model_has_may_be_called() {
    for (statement, words) in [
        ("v2: f32[4] = aten.from_file.default \"weights\", false, 4", "aten.from_file.default needs PyTorch"),
        ("v2: f32[4] = firesteel.call host0, v0", "no model has such a call"),
        ("v2: f32[4] = aten.clone.default v0, torch.load", "an object that no file can hold"),
        ("v2: f32[4]@cuda:0 = aten.neg.default v0", "no model has a tensor"),
    ] {
        assert_refused(run_at([4, 4], &format!("{statement}; return v2")), words);
    }
}

#[test]
fn inputs_must_be_what_the_model_takes() -> Result {
    let (model, tokens) = (Model::load(kept("classifier.firesteel"))?, [0i64; 65]);
    let run = |input: Input| model.run([("tokens", input)]);
    assert_refused(run(Input::new(&[0i32; 2], &[1, 2])), "tokens is i32[1, 2], and the model takes i64[s0, s1]");
    assert_refused(run(Input::new(&tokens, &[65])), "tokens is i64[65]");
    assert_refused(run(Input::new(&tokens, &[1, 65])), "dimension 1 of tokens must be from 1 to 64");
    assert_refused(run(Input::new(&tokens[..0], &[0, 3])), "dimension 0 of tokens must be from 1 to 256");
    assert_refused(run(Input::new(&tokens, &[2, 64])), "tokens has 65 elements");
    assert_refused(run(Input::new(&[12i64], &[1, 1])), "out of range");
    assert_refused(model.run([]), "tokens is missing");
    assert_refused(
        model.run([("ids", Input::new(&tokens, &[5, 13]))]),
        "there is no input ids: the model takes (tokens)",
    );
    assert_refused(model.weight::<f64>("head.bias"), "is of f32");
    Ok(())
}
