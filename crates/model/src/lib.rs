//! Exported models: a pure graph, its signature and its weights, in one file that any later release can open.
//!
//! [`Model::from_trace`] makes one, and [`save`] and [`ModelFile`] keep it. The file holds no code: a [`Runner`] compiles
//! the graph for the machine that has loaded it. Nothing in a file is believed, and [`verify`] says what is proved before
//! a kernel runs. This crate runs nothing itself, and knows neither Python nor libtorch.
//!
//! `docs/reference/model-file.md` specifies the format.

mod attention;
pub mod container;
mod device;
mod error;
mod file;
mod from_trace;
pub mod limits;
mod runner;
mod shapes;
mod signature;
mod stages;
pub mod substitute;
pub mod verify;

pub use error::{Error, Result, place};
pub use file::{ModelFile, VERSION, save};
use firesteel_ir::graph::Graph;
use firesteel_ir::{Device, TensorType};
pub use from_trace::{DimRange, Recorded};
pub use runner::{Library, Linker, Runner, schedule_without_library};
pub use signature::{Argument, Constant, Key, Signature, Tree};

use crate::container::Entry;
use crate::shapes::Shapes;

/// A program whose graph, signature and weights are known to fit each other.
#[derive(Debug)]
pub struct Model {
    signature: Signature,
    /// Takes the weights and then the tensors of the arguments, all contiguous and on the CPU.
    graph: Graph,
    /// In the order of their names.
    weights: Vec<Entry>,
    input_names: Vec<String>,
    output_names: Vec<String>,
    shapes: Shapes,
}

impl Model {
    fn new(signature: Signature, graph: Graph, weights: Vec<Entry>) -> Result<Self> {
        let (input_names, output_names) = signature.names()?;
        if (graph.inputs.len(), graph.outputs.len()) != (weights.len() + input_names.len(), output_names.len()) {
            return Err(Error::invalid("the graph does not fit the signature and the weights"));
        }
        for (weight, &input) in weights.iter().zip(&graph.inputs) {
            let sizes = weight.sizes.iter().map(|&size| size.into()).collect();
            let stored = TensorType::contiguous(weight.dtype, Device::Cpu, sizes);
            if stored != *graph.ty(input) {
                return Err(Error::invalid(format!("{} is {stored}, and is used as {}", weight.name, graph.ty(input))));
            }
        }
        let is_stored = |name: &String| weights.binary_search_by(|weight| weight.name.cmp(name)).is_ok();
        if let Some((alias, _)) = signature.tied.iter().find(|(alias, name)| is_stored(alias) || !is_stored(name)) {
            return Err(Error::invalid(format!("{alias} is tied to no other weight")));
        }
        let shapes = Shapes::of(&graph, weights.len(), &input_names)?;
        verify::graph(&graph, &shapes.symbols())?;
        Ok(Self { signature, graph, weights, input_names, output_names, shapes })
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Parameters, buffers, constants and an optimizer's state. They are the first inputs of a program.
    pub fn weights(&self) -> &[Entry] {
        &self.weights
    }

    /// The position of a weight, by its own name or by one that is tied to it.
    pub fn weight_position(&self, name: &str) -> Option<usize> {
        let name = self.signature.tied.get(name).map_or(name, String::as_str);
        self.weights.binary_search_by(|weight| weight.name.as_str().cmp(name)).ok()
    }

    /// The tensors of the arguments, which a program takes after the weights.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorType)> {
        let types = self.graph.inputs[self.weights.len()..].iter().map(|&input| self.graph.ty(input));
        self.input_names.iter().map(String::as_str).zip(types)
    }

    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorType)> {
        let types = self.graph.outputs.iter().map(|&output| self.graph.ty(output));
        self.output_names.iter().map(String::as_str).zip(types)
    }

    /// What a run changes, as positions among the weights and then the inputs. It only reads the others.
    pub fn written(&self) -> impl Iterator<Item = usize> {
        self.graph.overwrites.iter().map(|&(position, _)| position)
    }

    /// What the sizes of the inputs must satisfy, in words.
    pub fn conditions(&self) -> impl Iterator<Item = &str> {
        self.shapes.conditions()
    }

    /// In the text form.
    pub fn graph_text(&self) -> String {
        firesteel_text::print(&self.graph)
    }
}
