//! What the runtime executes: kernels, routines and library calls over buffers, in order.
//!
//! A buffer is defined once, by the caller, an `Allocate`, a `Reuse` or a `Call`, and is dead after its `Release`
//! or `Reuse`. Of the caller's tensors, only those that the graph overwrites or the caller donated are ever written.
//!
//! Steps run on the caller's stream, but for a `Start`. Their order is final: a loader links a program and moves
//! nothing, so what is printed is what runs. [`Program::verify`] lists what it may rely on.

mod access;
mod arena;
mod prologue;
mod verify;

use std::fmt;

pub use access::{Access, Accesses};
pub use arena::Arena;
use cranelift_entity::{PrimaryMap, entity_impl};
pub use prologue::Factor;

use crate::error::Failure;
use crate::kernel::{Axis, Kernel};
use crate::structured::Structured;
use crate::{Call, Device, Scalar, Size, SourceLoc, Stamp, TensorType};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Buffer(u32);
entity_impl!(Buffer, "b");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    pub inputs: Vec<Buffer>,
    /// Kernels rely on these strides. An input or a library's result that has others is first copied into them.
    pub buffers: PrimaryMap<Buffer, TensorType>,
    /// No two are equal.
    pub kernels: Vec<Kernel>,
    pub steps: Vec<Step>,
    pub arena: Arena,
    /// Each covers a buffer of its own exactly once, and must reach the caller as an ordinary tensor, not a view.
    pub outputs: Vec<View>,
    /// What is left of the graph's commits once steps do their writing: the stamp that an input gets if the step at this
    /// position, or a later one, fails. They are in order, and an input's latest counts. Such an input is never released.
    pub stamps: Vec<(usize, Buffer, Stamp)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Allocate(Buffer),
    /// `to` takes over the memory of `from`, contents and all. They have one dtype and span the same elements.
    Reuse {
        from: Buffer,
        to: Buffer,
    },
    Launch(Launch),
    Routine(Box<Routine>),
    /// Defines the buffers of its results, which are whole views. It changes the operands in [`Call::writes`] in
    /// place, and at this stage has no results for them.
    Call(Call<View>),
    /// A call that goes on beside the later steps. Until the wait for its stream, those may only read what it reads, and
    /// must leave its results alone.
    Start {
        stream: Stream,
        call: Call<View>,
    },
    /// Later steps come after all that was started on the stream.
    Wait(Stream),
    Batch(Batch),
    /// Drops our reference. Inputs are released too, so that backward frees saved tensors as it passes them.
    Release(Buffer),
}

/// A line of work beside the caller's stream. Streams finish in any order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub u32);

/// The next launches on a GPU are issued together, at the last of them, so that they may share launches of the driver's.
/// Each reads its parameters where it stands. Between them nothing is released, and nothing may raise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    pub launches: usize,
    /// None depends on another, so they may run in any order or at once. No step stands between them.
    pub unordered: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    pub kernel: usize,
    pub device: Device,
    /// For profiles, such as `add_gelu_native_layer_norm`.
    pub name: String,
    /// The kernel gets the address of each one's first element.
    pub buffers: Vec<Buffer>,
    pub params: Vec<Param>,
    /// By the code of a fault.
    pub failures: Vec<(Failure, SourceLoc)>,
}

/// A structured primitive that our own code runs. It writes its results to views of buffers that exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Routine {
    pub structured: Structured<View>,
    /// It computes one factor of a product, and acts as if it were launched before, but may run on each part of the factor
    /// as that is needed. So that factor's buffer is never defined, and has no memory. [`Factor`] gives the kernel's form.
    pub prologue: Option<Launch>,
    /// It acts as if it were launched afterwards, but may run on each part of the result as that is finished. So it walks
    /// [`Self::AXES`], loads only its own point of the result, and stores to no operand.
    pub epilogue: Option<Launch>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Param {
    Scalar(Scalar),
    /// An element of a CPU buffer, read at launch, for a kernel on another device.
    Element {
        buffer: Buffer,
        offset: Size,
    },
}

/// A tensor in a buffer's memory, of the buffer's dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub buffer: Buffer,
    /// `None` for the buffer's own tensor.
    pub window: Option<Window>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// From the buffer's first element.
    pub offset: Size,
    pub sizes: Vec<Size>,
    /// Never negative.
    pub strides: Vec<Size>,
}

impl fmt::Display for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream{}", self.0)
    }
}

impl Param {
    pub fn is_constant(&self) -> bool {
        matches!(self, Self::Scalar(scalar) if scalar.as_const().is_some())
    }
}

impl Step {
    /// Its launch, or its routine's prologue and epilogue.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        let prologue = if let Self::Routine(routine) = self { routine.prologue.as_ref() } else { None };
        prologue.into_iter().chain(self.launch())
    }

    /// Its launch, or its routine's epilogue.
    pub fn launch(&self) -> Option<&Launch> {
        match self {
            Self::Launch(launch) => Some(launch),
            Self::Routine(routine) => routine.epilogue.as_ref(),
            _ => None,
        }
    }
}

impl Routine {
    /// The batch, the rows and the columns of the result. That of a convolution has a row for each pixel.
    pub const AXES: [Axis; 3] = [Axis::Row(0), Axis::Row(1), Axis::Inner { space: 0, axis: 0 }];
}

impl View {
    /// The type of the tensor that it shows. `ty` is the buffer's type.
    pub fn type_in(&self, ty: &TensorType) -> TensorType {
        let Window { sizes, strides, .. } = self.window_in(ty);
        TensorType { sizes, strides, ..*ty }
    }

    /// Its window, which is the whole of its buffer unless it has one. `ty` is the buffer's type.
    pub fn window_in(&self, ty: &TensorType) -> Window {
        let whole = || Window { offset: Size::ZERO, sizes: ty.sizes.clone(), strides: ty.strides.clone() };
        self.window.clone().unwrap_or_else(whole)
    }
}
