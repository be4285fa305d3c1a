//! What a program did, as recorded: ATen operators with views and in-place writes intact.
//!
//! Made by the recorder; read by functionalization. A [`Tensor`] is one Python tensor with fixed sizes and strides:
//! after `t_()` or `set_()` the same object is a new `Tensor`. An in-place or `out=` operator that has a functional
//! twin is recorded as a `Compute` of the twin followed by a `Write`.

use cranelift_entity::{EntitySet, PrimaryMap, entity_impl};
use rustc_hash::FxHashSet;

use crate::graph::{Derivative, DerivativeInput};
use crate::{Arg, BrokenIr, Call, Scalar, Size, SourceLoc, TensorType, ensure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tensor(u32);
entity_impl!(Tensor, "t");

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// One for each argument of a call: a tensor, a scalar (which binds its symbol, if it is one), or `None` for
    /// what is not read. Symbols that stand alone among a tensor's sizes, strides and offset are bound by it.
    pub arguments: Vec<Arg<Tensor>>,
    /// Conditions on the arguments' symbols. The trace stands for a call only if they are true.
    pub assumed: Vec<Scalar>,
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
    /// Members that are autograd views, each with its `_base`, so that they share one history. The base is a member
    /// too: an extra argument, unless the program takes it anyway. Needed only where gradients are at stake.
    pub bases: Vec<(Tensor, Tensor)>,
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
        /// `source` is among them for `copy_` alone. Otherwise eager computed `source` in the target's own memory.
        reads: Vec<Tensor>,
        loc: SourceLoc,
    },
}

impl Statement {
    /// The tensors whose elements it reads or writes.
    pub fn operands(&self) -> Vec<Tensor> {
        match self {
            Self::Compute { call, .. } | Self::View { call, .. } => call.operands().into_iter().copied().collect(),
            Self::Write { target, source, .. } => vec![*target, *source],
        }
    }

    pub fn call(&self) -> Option<&Call<Tensor>> {
        match self {
            Self::Compute { call, .. } | Self::View { call, .. } => Some(call),
            Self::Write { .. } => None,
        }
    }

    pub fn loc(&self) -> &SourceLoc {
        match self {
            Self::Compute { call, .. } | Self::View { call, .. } => &call.loc,
            Self::Write { loc, .. } => loc,
        }
    }
}

impl Trace {
    /// The tensors among the outputs, followed by those that arguments are rebound to.
    pub fn escaping(&self) -> Vec<Tensor> {
        let mut tensors = Vec::new();
        self.outputs.iter().for_each(|output| _ = output.map(&mut |&tensor| tensors.push(tensor)));
        tensors.extend(self.rebound.iter().map(|&(_, tensor)| tensor));
        tensors
    }

    /// Checks that each tensor is defined once, before its uses, and that shared storages and derivatives fit.
    pub fn verify(&self) -> Result<(), BrokenIr> {
        for (tensor, TensorInfo { ty, .. }) in &self.tensors {
            ensure!(ty.opaque || ty.sizes.len() == ty.strides.len(), "{tensor} has too few or too many strides");
        }
        let mut defined = EntitySet::new();
        for argument in &self.arguments {
            ensure!(!matches!(argument, Arg::List(_)), "an argument is a list");
            if let &Arg::Tensor(tensor) = argument {
                ensure!(self.tensors.is_valid(tensor), "{tensor} has no type");
                defined.insert(tensor);
            }
        }
        self.verify_shared(&defined)?;
        for statement in &self.statements {
            let reads = if let Statement::Write { reads, .. } = statement { &reads[..] } else { &[] };
            for &operand in statement.operands().iter().chain(reads) {
                ensure!(defined.contains(operand), "{operand} is used before it is defined");
            }
            let call = match statement {
                Statement::Compute { call, derivative, .. } => {
                    derivative.iter().try_for_each(|derivative| derivative.verify(call))?;
                    call
                }
                Statement::View { call, .. } => {
                    ensure!(matches!(call.args.first(), Some(Arg::Tensor(_))), "{} is a view of no tensor", call.op);
                    call
                }
                Statement::Write { .. } => continue,
            };
            for &result in call.tensor_results() {
                ensure!(self.tensors.is_valid(result) && defined.insert(result), "{result} is defined twice");
            }
        }
        crate::verify_regions(self.statements.iter().filter_map(Statement::call), Self::verify)?;
        ensure!(self.escaping().into_iter().all(|tensor| defined.contains(tensor)), "an output is not defined");
        let is_tensor = |position: usize| matches!(self.arguments.get(position), Some(Arg::Tensor(_)));
        ensure!(self.rebound.iter().all(|&(position, _)| is_tensor(position)), "what is rebound is no tensor argument");
        Ok(())
    }

    fn verify_shared(&self, arguments: &EntitySet<Tensor>) -> Result<(), BrokenIr> {
        let mut placed = EntitySet::new();
        for SharedStorage { whole, members, bases } in &self.shared {
            for &tensor in members.iter().chain([whole]) {
                ensure!(arguments.contains(tensor), "{tensor} shares a storage, and is not an argument");
                ensure!(placed.insert(tensor), "{tensor} is in two shared storages");
            }
            ensure!(self.tensors[*whole].ty.rank() == 1, "{whole} stands for a storage, and is not flat");
            let members: FxHashSet<_> = members.iter().collect();
            let views: FxHashSet<_> = bases.iter().map(|(view, _)| view).collect();
            for (view, base) in bases {
                let fits = members.contains(view) && members.contains(base) && !views.contains(base);
                ensure!(fits, "{base} cannot be the base of {view}");
            }
        }
        Ok(())
    }
}

impl Derivative<Trace> {
    fn verify(&self, call: &Call<Tensor>) -> Result<(), BrokenIr> {
        let Self { body, inputs, gradients } = self;
        let tensors =
            |args: &[Arg<Tensor>], count| args.len() == count && args.iter().all(|a| matches!(a, Arg::Tensor(_)));
        let operands = call.operands().len();
        let exists = |input: &DerivativeInput| match *input {
            DerivativeInput::Operand(at) => at < operands,
            DerivativeInput::Result(at) | DerivativeInput::Tangent(at) => at < call.results.len(),
        };
        let fits = tensors(&body.arguments, inputs.len()) && tensors(&body.outputs, gradients.len());
        let named = inputs.iter().all(exists) && gradients.iter().all(|&at| at < operands);
        ensure!(fits && named, "{} does not fit its derivative", call.op);
        body.verify()
    }
}
