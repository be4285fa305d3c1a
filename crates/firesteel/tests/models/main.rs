//! Model files: those of version 1, those that must be refused, and those that a fuzzer makes.

mod forge;
mod fuzz;
mod gpu;
mod refusals;
mod version_1;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use firesteel::{Error, Input, Model, Tensor};

type Result<T = ()> = std::result::Result<T, Error>;
type Tensors = BTreeMap<String, Tensor>;

fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version_1").join(name)
}

/// A step with each input from `tensors`, where its name has that prefix.
fn step(model: &mut Model, tensors: &Tensors, prefix: &str) -> Result<Tensors> {
    let ports = model.inputs();
    let input = |name: &str| tensors.get(&format!("{prefix}{name}")).map(Tensor::as_input);
    let inputs: Vec<(&str, Input)> = ports.iter().filter_map(|port| Some((&*port.name, input(&port.name)?))).collect();
    model.step(inputs)
}
