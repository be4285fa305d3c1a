//! A compiler for tensor programs, with automatic differentiation. It needs no Python, no libtorch and no C compiler.
//!
//! Build a [`Graph`] from PyTorch's ATen operators, views and in-place writes included, or [parse](Graph::parse) one.
//! Take [gradients](Graph::gradients). [Compile](Graph::compile) it to machine code, and [run](Compiled::run) that on
//! slices, at any value of its [symbolic sizes](Size::symbol).
//!
//! ```
//! use firesteel::{DType, Graph, Input, Size, args, sizes};
//!
//! let mut graph = Graph::new();
//! let x = graph.input(DType::F32, sizes![Size::symbol(0), 2])?;
//! let y = graph.call("mul", args![x, x])?;
//! let column = graph.call("select", args![y, 1, 0])?; // A view of `y`,
//! graph.call("mul_", args![column, 10])?; // so this changes `y`.
//! let loss = graph.call("sum", args![y])?;
//! let gradient = graph.gradients(loss, &[x])?[0];
//! graph.set_outputs(&[loss, gradient])?;
//!
//! let outputs = graph.compile()?.run([Input::new(&[1f32, 2., 3., 4.], &[2, 2])])?;
//! assert_eq!(outputs[0].as_slice::<f32>()?, [120.]);
//! assert_eq!(outputs[1].as_slice::<f32>()?, [20., 4., 60., 8.]);
//! # Ok::<(), firesteel::Error>(())
//! ```
//!
//! Or [load](Model::load) a model that `firesteel.export` has saved in Python, and [run](Model::run) or
//! [train](Model::step) it.
//!
//! Whatever is wrong with a graph, a text, a file or an input comes back as an [`Error`].

#![warn(missing_docs, missing_debug_implementations)]

mod arg;
mod check;
mod compiled;
mod composites;
mod defaults;
mod error;
mod files;
mod graph;
mod host;
mod layers;
mod model;
mod names;
mod record;
mod replay;
mod tensor;

pub use arg::{Arg, Size};
pub use compiled::Compiled;
pub use error::Error;
pub use files::{read_tensors, write_tensors};
pub use graph::{Graph, Value};
pub use model::{Model, Port};
pub use tensor::{DType, Element, Input, Tensor};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/guide/rust.md")]
struct Manual;
