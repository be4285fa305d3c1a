//! Loads and runs files that are changed at random and then given a right checksum. Each must run or be refused.
//!
//! `FIRESTEEL_FUZZ=FIRST..END` chooses the seeds, and `FIRESTEEL_FUZZ_FILES` a folder of further models to start from. A
//! read that strays only a little shows under Valgrind, with `FIRESTEEL_ISA=avx2`.

use std::ops::Range;

use fastrand::Rng;
use firesteel::{DType, Error, Input, Model};

use crate::forge::{Forged, load};
use crate::{Result, kept};

/// Any that passes is either small, or too large to allocate.
const NUMBERS: [i64; 16] = [0, 1, 2, 3, 4, 5, 7, 8, 9, 24, -1, -2, 1 << 45, 1 << 62, i64::MAX, i64::MIN];
const SIZES: [&str; 9] =
    ["s0", "s1", "s0*s1", "s0 - 2", "s1 + 1", "div(s0, 2)", "mod(s1, 3)", "max(s0, s1)", "4611686018427387904*s0 + 4"];
const DTYPES: [&str; 7] = ["f32", "f64", "bf16", "i64", "i32", "u8", "bool"];

/// What the kept files lack: views by strides, scatters, windows, sizes from data, and regions.
const GRAPHS: [&str; 3] = [
    "v2: f32[s0, 3] = aten.as_strided.default v1, [s0, 3], [0, 1], 0
v3: f32[s0, 7] = aten.cat.default [v0, v2], 1; v4: f32[s0, 9] = aten.reflection_pad1d.default v3, [1, 1]
v5: f32[s0, 4, 3] = aten.unfold.default v4, 1, 3, 2; v6: f32[s0, 4, 3] = aten.roll.default v5, [1], [0]
v7: i64[s0, 4] = aten._to_copy.default v0, i64; v8: f32[s0, 9] = aten.scatter_add.default v4, 1, v7, v0
v9: f32[s0, 9] = aten.slice_scatter.default v8, v0, 1, 1, 9, 2; v10: f32[s0, 9] = aten.cumsum.default v9, 1, None
v11: f32[s0, 2, 1], v12: i64[s0, 2, 1] = aten.max_pool2d_with_indices.default v6, [2, 3], [2, 1], [0, 0], [1, 1], false
v13: f32[s0, 2], v14: i64[s0, 2] = aten.topk.default v10, 2, 1, true, true
return v11, v13, v14",
    "v2: i64[] = aten.sum.default v1, i64; s2 = aten._local_scalar_dense.default v2 !ordered
v3: f32[min(s1, s2)] = aten.as_strided.default v1, [min(s1, s2)], [1], 0; v4: f32[4, s0]{1, 4} = aten.t.default v0
v5: f32[s0, s0] = aten.mm.default v0, v4; v6: f32[s0] = aten.diagonal.default v5, 0, 0, 1
v7: f32[s0, 4] = aten.flip.default v0, [0]
overwrite v0, v7
return v3, v6",
    "v2: f32[4] = aten.zeros.default [4], f32, None, cpu
region0 = graph {
    v0: f32[4] = input; v1: f32[4] = input; v2: f32[4] = aten.add.Tensor v0, v1, 1; v3: f32[4] = aten.neg.default v2
    return v2, v3
}
v3: f32[4], v4: f32[s0, 4] = firesteel.scan [v2, v0], 0, region0, 1, 1, s0, false; v5: bool[] = aten.any.default v1
region1 = graph {
    v0: f32[s0, 4] = input; v1: f32[s0, 4] = aten.exp.default v0; return v1
}
region2 = graph {
    v0: f32[s0, 4] = input; v1: f32[s0, 4] = aten.tril.default v0, 0; return v1
}
v6: f32[s0, 4] = firesteel.if [v4], 0, v5, region1, region2
return v3, v6",
];

pub fn originals() -> Vec<Forged> {
    let start =
        "symbol s0: int !least(2) !hint(3); symbol s1: int !least(2) !hint(4); symbol s2: int !least(0) !hint(2)";
    let written =
        GRAPHS.map(|rest| Forged::of(&format!("{start}\nv0: f32[s0, 4] = input; v1: f32[s1] = input\n{rest}")));
    let further = std::env::var_os("FIRESTEEL_FUZZ_FILES").into_iter().flat_map(|it| std::fs::read_dir(it).unwrap());
    let mut paths: Vec<_> = further.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.extend(["classifier.firesteel", "step.firesteel"].map(kept));
    paths.iter().map(|path| Forged::read(path)).chain(written).collect()
}

fn words(text: &str) -> Vec<Range<usize>> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '!');
    let words = text.split(|c| !is_in_word(c)).filter(|word| !word.is_empty());
    words
        .map(|word| (word.as_ptr().addr() - text.as_ptr().addr(), word.len()))
        .map(|(at, length)| at..at + length)
        .collect()
}

/// Another word that may stand where this one does.
fn substitute(word: &str, text: &str, all: &[Range<usize>], rng: &mut Rng) -> String {
    let is_size = word.trim_start_matches('s').parse::<u64>().is_ok();
    let is_alike = |other: &&str| other.get(..1) == word.get(..1) && other.contains('.') == word.contains('.');
    match word {
        "true" => "false".into(),
        "false" => "true".into(),
        _ if word.starts_with('!') => String::new(),
        _ if is_size && rng.u8(..3) == 0 => SIZES[rng.usize(..SIZES.len())].into(),
        _ if is_size => NUMBERS[rng.usize(..NUMBERS.len())].to_string(),
        _ if DTYPES.contains(&word) => DTYPES[rng.usize(..DTYPES.len())].into(),
        _ => rng.choice(all.iter().map(|at| &text[at.clone()]).filter(is_alike).collect::<Vec<_>>()).unwrap().into(),
    }
}

/// Changes one word: there, in all of its line, or from there on, which keeps more of the text consistent.
fn mutate(text: &mut String, rng: &mut Rng) {
    let all = words(text);
    let chosen = all[rng.usize(..all.len())].clone();
    let (old, new) = (text[chosen.clone()].to_owned(), substitute(&text[chosen.clone()], text, &all, rng));
    let line = text[..chosen.start].rfind(['\n', ';']).unwrap_or(0)
        ..text[chosen.end..].find(['\n', ';']).map_or(text.len(), |at| chosen.end + at);
    let reach = [chosen.clone(), chosen.clone(), line, chosen.start..text.len()][rng.usize(..4)].clone();
    for at in all.into_iter().rev().filter(|at| reach.contains(&at.start)) {
        if text[at.clone()] == old {
            text.replace_range(at, &new);
        }
    }
}

/// On inputs of the right types, whose symbols are at most `most`, and are that if there is no `rng`.
fn run(model: &mut Model, most: usize, mut rng: Option<&mut Rng>) -> Result {
    let (ports, mut lengths) = (model.inputs(), std::collections::HashMap::new());
    let mut length = |size: &firesteel::Size| match size.as_constant() {
        Some(constant) => constant.min(1 << 8) as usize,
        None => *lengths.entry(size.clone()).or_insert_with(|| rng.as_mut().map_or(most, |rng| rng.usize(..=most))),
    };
    let mut data = Vec::new();
    for port in &ports {
        let sizes: Vec<usize> = port.sizes.iter().map(&mut length).collect();
        let integers: Vec<i64> = (0..sizes.iter().product::<usize>().min(1 << 20) as i64).map(|at| at % 3).collect();
        data.push((sizes, integers.iter().map(|&number| number as f32).collect::<Vec<_>>(), integers));
    }
    let inputs = ports.iter().zip(&mut data).map(|(port, (sizes, floats, integers))| match port.dtype {
        DType::I64 => (&*port.name, Input::mutable(integers, sizes)),
        _ => (&*port.name, Input::mutable(floats, sizes)),
    });
    model.step(inputs).map(drop)
}

#[test]
fn a_changed_file_runs_or_is_refused() {
    let seeds = std::env::var("FIRESTEEL_FUZZ").unwrap_or("0..600".into());
    let (first, end) = seeds.split_once("..").map(|(a, b)| (a.parse().unwrap(), b.parse::<u64>().unwrap())).unwrap();
    let (originals, mut ran) = (originals(), 0);
    originals.iter().for_each(|original| run(&mut load(&original.bytes()).unwrap(), 4, None).unwrap());
    for seed in first..end {
        let mut rng = Rng::with_seed(seed);
        let mut forged = originals[rng.usize(..originals.len())].clone();
        for _ in 0..rng.usize(1..=2) {
            match rng.u8(..16) {
                0 => mutate(forged.text("signature"), &mut rng),
                1 => {
                    let mut header = forged.header.to_string();
                    mutate(&mut header, &mut rng);
                    let changed = serde_json::from_str(&header).ok();
                    let has_texts = |it: &serde_json::Value| {
                        ["graph", "signature"].iter().all(|key| it["__metadata__"][key].is_string())
                    };
                    forged.header = changed.filter(has_texts).unwrap_or(forged.header);
                }
                _ => mutate(forged.text("graph"), &mut rng),
            }
        }
        // It shows if the process dies.
        println!("seed {seed}");
        let outcomes = match load(&forged.bytes()) {
            Ok(mut model) => (0..3).map(|_| run(&mut model, 9, Some(&mut rng))).collect(),
            Err(error) => vec![Err(error)],
        };
        let fault = outcomes.iter().find(|outcome| matches!(outcome, Err(Error::Internal(_))));
        assert!(fault.is_none(), "seed {seed}: {fault:?}\n{}", forged.text("graph"));
        ran += u64::from(outcomes.iter().any(Result::is_ok));
    }
    assert!(ran >= (end - first) / 10, "only {ran} files ran, so the changes are too crude");
}
