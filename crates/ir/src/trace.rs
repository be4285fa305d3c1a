//! What a program did, as recorded: ATen operators with views and in-place writes intact.
//!
//! Made by the recorder; read by functionalization. A [`Tensor`] is one Python tensor with fixed sizes and strides:
//! after `t_()` or `set_()` the same object is a new `Tensor`. An in-place or `out=` operator that has a functional
//! twin is recorded as a `Compute` of the twin followed by a `Write`.

use cranelift_entity::{PrimaryMap, entity_impl};

use crate::graph::Derivative;
use crate::{Arg, Call, Size, SourceLoc, TensorType};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tensor(u32);
entity_impl!(Tensor, "t");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// One for each argument of a call: a tensor, a scalar (which binds its symbol, if it is one), or `None` for
    /// what is not read. Symbols that stand alone among a tensor's sizes, strides and offset are bound by it.
    pub arguments: Vec<Arg<Tensor>>,
    /// Arguments whose memory matters beyond their own elements. Each other argument counts as a storage of its own.
    pub shared: Vec<SharedStorage>,
    pub tensors: PrimaryMap<Tensor, TensorInfo>,
    pub statements: Vec<Statement>,
    pub outputs: Vec<Arg<Tensor>>,
    /// Arguments whose metadata or storage the program changed, as (position in `arguments`, what it is now).
    pub rebound: Vec<(usize, Tensor)>,
}

/// Arguments that overlap while one is written, or one whose storage is reached through `as_strided`.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedStorage {
    /// An extra argument that the front end passes: the whole storage as one dimension, with no gradient.
    pub whole: Tensor,
    pub members: Vec<Tensor>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TensorInfo {
    pub ty: TensorType,
    /// From the start of the storage, in elements.
    pub offset: Size,
    /// When it was made. A `Write` may change that later.
    pub requires_grad: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// Results in fresh memory. Those for [`Call::writes`] are fresh too, and a `Write` of each follows.
    Compute { call: Call<Tensor>, derivative: Option<Box<Derivative<Trace>>>, checkpointed: bool },
    /// Results that share the memory of the first operand. `aten.detach` is a true stop of gradients here.
    View { call: Call<Tensor>, grad_enabled: bool },
    /// `target.copy_(source)`, with its broadcast and conversion.
    Write {
        target: Tensor,
        source: Tensor,
        /// Whether autograd saw it. If not, the target's value changes and its gradient keeps the old path.
        tracked: bool,
        /// Whether the version counter moved; it does not for a write through `.data`.
        counted: bool,
        /// Whether eager refuses a target whose elements overlap each other; `fill_` does not.
        exclusive: bool,
        /// Tensors that the in-place operator read, which eager refuses if they partly overlap the target.
        reads: Vec<Tensor>,
        loc: SourceLoc,
    },
}
