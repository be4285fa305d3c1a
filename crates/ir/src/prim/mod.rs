//! The graph of primitives: a pure graph after lowering, in the few terms that fusion understands.
//!
//! Each node is one tensor. An index map is a [`Size`] in which loop variable `d` stands for the position along
//! dimension `d`. Strides mirror eager's and say how a node is laid out if it reaches memory. Where operands
//! "broadcast", they do so as in ATen: aligned at the last dimension, and stretched where a size is the constant 1.
//!
//! A complex node is only moved: read, copied, concatenated or updated. Arithmetic is on its [`Part`]s.

mod builder;
mod verify;

pub use builder::Builder;
use cranelift_entity::{PrimaryMap, entity_impl};
use smallvec::SmallVec;

pub use crate::error::Failure;
use crate::structured::Structured;
use crate::{Call, Combine, Commit, Element, ElementOp, OpId, Reduction, Scalar, Size, SourceLoc, TensorType};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);
entity_impl!(Value, "p");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub inputs: Vec<Value>,
    /// Operands come before their users, and library calls are in program order.
    pub nodes: PrimaryMap<Value, Node>,
    /// Each gets memory of its own, with its type's strides if those are dense.
    pub outputs: Vec<Value>,
    /// What the caller's tensors hold in the end, as (position in `inputs`, value).
    pub overwrites: Vec<(usize, Value)>,
    /// What they hold if a check or a call fails. Each comes with the node that it precedes, and they are in order.
    pub commits: Vec<(Value, Commit<Value>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub prim: Prim,
    pub ty: TensorType,
    /// The ATen operator that it is part of, which names kernels.
    pub op: OpId,
    pub loc: SourceLoc,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prim {
    Input,
    /// The same element everywhere.
    Const(Element),
    /// Elements that nothing reads before it writes them.
    Undefined,
    /// A run-time `Bool`, `I64` or `F64`, with no dimensions.
    Scalar(Scalar),
    /// A CPU tensor with no dimensions, as a value on another device. It travels as a kernel parameter.
    HostScalar(Value),
    /// An index map as `I64` data.
    Position(Size),
    /// Operands broadcast.
    Map(ElementOp, SmallVec<[Value; 3]>),
    /// A complex tensor from its real and imaginary parts, which broadcast.
    Complex([Value; 2]),
    Part(Part, Value),
    /// The same elements under this node's strides.
    Copy(Value),
    /// A view or a gather: each element is `source[at]`, with one coordinate for each dimension of `source`.
    Read {
        source: Value,
        at: Vec<Coord>,
    },
    /// Folds the sorted `dims` of a source of widened type, and keeps them with size 1.
    Reduce {
        op: Reduction,
        source: Value,
        dims: Vec<usize>,
    },
    Concat {
        dim: usize,
        pieces: Vec<Value>,
    },
    /// `base`, except that each element of `source` is written or added at `at`, which has one coordinate for each
    /// dimension of `base`, in terms of the dimensions of `source`.
    Update {
        base: Value,
        source: Value,
        at: Vec<Coord>,
        combine: Combine,
    },
    /// Fails the run where `holds` is false. Its type gives the sizes checked, to which the `I64` `witness`
    /// broadcasts. It has no elements to use, and runs all the same.
    Check {
        holds: Value,
        witness: Value,
        failure: Box<Failure>,
    },
    /// A library call. Its type means nothing; its tensors are the `Result` nodes that follow it.
    Call(Box<Call<Value>>),
    /// A product, an attention, a convolution, a recurrent layer or a scan. It has results as a call does.
    Structured(Box<Structured<Value>>),
    Result(Value),
}

/// Of a complex number, in the order of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Real,
    Imag,
}

impl Part {
    pub const BOTH: [Part; 2] = [Part::Real, Part::Imag];
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Coord {
    /// Always within the dimension.
    Index(Size),
    /// An `I64` tensor, which broadcasts. It is clamped to the dimension, so that memory is safe whatever it holds:
    /// wrapping a negative index and refusing a bad one are the operator's job, by a `Check`.
    Data(Value),
}

impl Prim {
    /// A library call, or the one that has the tensors of a structured primitive.
    pub fn call(&self) -> Option<&Call<Value>> {
        match self {
            Self::Call(call) => Some(call),
            Self::Structured(structured) => Some(&structured.call),
            _ => None,
        }
    }

    /// A call of this primitive's kind, to take its place.
    pub fn with_call(&self, call: Call<Value>) -> Prim {
        match self {
            Self::Structured(structured) => Self::Structured(Box::new(Structured { op: structured.op.clone(), call })),
            _ => Self::Call(Box::new(call)),
        }
    }

    pub fn operands(&self) -> SmallVec<[Value; 3]> {
        let data = |coord: &Coord| if let Coord::Data(value) = coord { Some(*value) } else { None };
        match self {
            Self::Input | Self::Const(_) | Self::Undefined | Self::Scalar(_) | Self::Position(_) => SmallVec::new(),
            Self::HostScalar(source)
            | Self::Part(_, source)
            | Self::Copy(source)
            | Self::Reduce { source, .. }
            | Self::Result(source) => SmallVec::from_slice(&[*source]),
            Self::Map(_, operands) => operands.clone(),
            Self::Complex(parts) => SmallVec::from_slice(parts),
            Self::Read { source, at } => [*source].into_iter().chain(at.iter().filter_map(data)).collect(),
            Self::Concat { pieces, .. } => SmallVec::from_slice(pieces),
            Self::Update { base, source, at, .. } => {
                [*base, *source].into_iter().chain(at.iter().filter_map(data)).collect()
            }
            Self::Check { holds, witness, .. } => SmallVec::from_slice(&[*holds, *witness]),
            Self::Call(call) => call.operands().into_iter().copied().collect(),
            Self::Structured(structured) => structured.call.operands().into_iter().copied().collect(),
        }
    }

    /// The same primitive on other operands. A call keeps its results.
    pub fn map_operands(&self, rename: impl Fn(Value) -> Value) -> Prim {
        let mut prim = self.clone();
        let visit = |value: &mut Value| *value = rename(*value);
        let visit_data = |at: &mut [Coord]| {
            at.iter_mut().filter_map(|c| if let Coord::Data(value) = c { Some(value) } else { None }).for_each(visit);
        };
        let visit_call = |call: &mut Call<Value>| {
            call.args = call.args.iter().map(|arg| arg.map(&mut |&value| rename(value))).collect();
        };
        match &mut prim {
            Self::Input | Self::Const(_) | Self::Undefined | Self::Scalar(_) | Self::Position(_) => {}
            Self::HostScalar(source)
            | Self::Part(_, source)
            | Self::Copy(source)
            | Self::Reduce { source, .. }
            | Self::Result(source) => {
                visit(source);
            }
            Self::Map(_, operands) => operands.iter_mut().for_each(visit),
            Self::Complex(parts) => parts.iter_mut().for_each(visit),
            Self::Read { source, at } => {
                visit(source);
                visit_data(at);
            }
            Self::Concat { pieces, .. } => pieces.iter_mut().for_each(visit),
            Self::Update { base, source, at, .. } => {
                [base, source].into_iter().for_each(visit);
                visit_data(at);
            }
            Self::Check { holds, witness, .. } => [holds, witness].into_iter().for_each(visit),
            Self::Call(call) => visit_call(call),
            Self::Structured(structured) => visit_call(&mut structured.call),
        }
        prim
    }
}

impl Coord {
    /// The index maps of coordinates that depend on no data.
    pub fn all_indices(at: &[Coord]) -> Option<Vec<Size>> {
        at.iter().map(|coord| if let Coord::Index(index) = coord { Some(index.clone()) } else { None }).collect()
    }
}

impl Graph {
    pub fn ty(&self, value: Value) -> &TensorType {
        &self.nodes[value].ty
    }

    /// Whether its primitive is one constant everywhere, and so holds for a node of any sizes and strides.
    pub fn is_uniform(&self, value: Value) -> bool {
        match self.nodes[value].prim {
            Prim::Const(_) => true,
            Prim::Complex(parts) => parts.iter().all(|&part| self.is_uniform(part) && self.ty(part).rank() == 0),
            _ => false,
        }
    }
}

/// The sizes that `shapes` broadcast to.
pub fn broadcast_sizes<'a>(shapes: impl IntoIterator<Item = &'a [Size]>) -> Vec<Size> {
    let mut reversed: Vec<Size> = Vec::new();
    for shape in shapes {
        reversed.resize(reversed.len().max(shape.len()), Size::ONE);
        for (common, size) in reversed.iter_mut().zip(shape.iter().rev()) {
            if *common == 1 {
                *common = size.clone();
            }
        }
    }
    reversed.reverse();
    reversed
}

/// Where an operand of `sizes` is read when the tensor that it broadcasts to is read at `index`.
pub fn broadcast_index(sizes: &[Size], index: &[Size]) -> Vec<Size> {
    let index = &index[index.len() - sizes.len()..];
    sizes.iter().zip(index).map(|(size, at)| if *size == 1 { Size::ZERO } else { at.clone() }).collect()
}
