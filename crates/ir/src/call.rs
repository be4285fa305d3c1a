//! A call of an ATen operator. Every stage has these, and `T` is whatever names a tensor there.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{DType, Device, Element, OpId, Region, Scalar, Size, SourceLoc, Symbol, WriteThrough};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call<T> {
    pub op: OpId,
    /// In the schema's order, keyword-only ones included. The recorder fills in every default, and turns a single
    /// integer given for `int[N]` into a list. A call made by the compiler may leave out trailing defaults.
    pub args: Vec<Arg<T>>,
    /// The schema's results with lists flattened, followed by one for each of `writes`.
    pub results: Vec<Outcome<T>>,
    /// Positions in [`Self::operands`] of the tensors that the operator overwrites, for one with no functional twin
    /// (`bernoulli_`, a custom operator, the statistics of `native_batch_norm`). The call stays pure: it works on
    /// private copies, which become its last results. A schema result that is such an operand is left out.
    pub writes: Vec<usize>,
    pub through: Vec<WriteThrough>,
    pub effect: Effect,
    /// For a custom operator: whether its body runs with gradients enabled.
    pub grad_enabled: bool,
    pub loc: SourceLoc,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Arg<T> {
    None,
    Tensor(T),
    /// Also a Python number given where the schema wants a tensor.
    Scalar(Scalar),
    /// A Python complex number, as two `F64`.
    Complex([Element; 2]),
    List(Vec<Arg<T>>),
    DType(DType),
    Device(Device),
    Str(Arc<str>),
    /// A constant of the `torch` module, by name: `channels_last`, `preserve_format`, `strided`.
    Named(Arc<str>),
    Host(HostObject),
    /// Never in a list.
    Region(Region),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Outcome<T> {
    /// Its sizes and strides may contain symbols that nothing has bound yet (`nonzero`): the call binds them.
    Tensor(T),
    /// A number that depends on data (`item`): the call binds the symbol.
    Symbol(Symbol),
    /// `None`, or a number that was known when recording.
    Absent,
}

/// What a call does besides giving results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Effect {
    /// May be dropped, merged, moved or repeated. Its arguments need no checking.
    Pure,
    /// May raise, depending on data, so it runs even if unused. May be merged or moved; a repeat of it is `Pure`.
    Checked,
    /// Runs exactly once, in program order with others of its kind: draws, collectives, custom operators, and
    /// whatever binds a symbol.
    Ordered,
    /// `Ordered`, and it returns before its results are complete, as a collective does. Lowering marks these, and a
    /// program starts them and waits for them.
    Async,
}

/// A value that only the host understands, such as a generator. Equal only to itself.
#[derive(Clone)]
pub struct HostObject(pub Arc<dyn Any + Send + Sync>);

impl<T> Arg<T> {
    /// The tensors among `args`, with lists flattened.
    pub fn tensors(args: &[Self]) -> Vec<&T> {
        let mut tensors = Vec::new();
        for arg in args {
            arg.for_each_leaf(&mut |leaf| tensors.extend(if let Arg::Tensor(t) = leaf { Some(t) } else { None }));
        }
        tensors
    }

    pub fn sizes(sizes: &[Size]) -> Self {
        Self::List(sizes.iter().map(|size| Self::Scalar(size.clone().into())).collect())
    }

    /// Calls `visit` on everything that is not a list, in order.
    pub fn for_each_leaf<'a>(&'a self, visit: &mut impl FnMut(&'a Arg<T>)) {
        match self {
            Self::List(items) => items.iter().for_each(|item| item.for_each_leaf(visit)),
            leaf => visit(leaf),
        }
    }

    pub fn map<U>(&self, convert: &mut impl FnMut(&T) -> U) -> Arg<U> {
        match self {
            Self::None => Arg::None,
            Self::Tensor(tensor) => Arg::Tensor(convert(tensor)),
            Self::Scalar(scalar) => Arg::Scalar(scalar.clone()),
            Self::Complex(parts) => Arg::Complex(*parts),
            Self::List(items) => Arg::List(items.iter().map(|item| item.map(convert)).collect()),
            Self::DType(dtype) => Arg::DType(*dtype),
            Self::Device(device) => Arg::Device(*device),
            Self::Str(text) => Arg::Str(text.clone()),
            Self::Named(name) => Arg::Named(name.clone()),
            Self::Host(object) => Arg::Host(object.clone()),
            Self::Region(region) => Arg::Region(region.clone()),
        }
    }
}

impl<T> Outcome<T> {
    pub fn tensor(&self) -> Option<&T> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub fn map<U>(&self, convert: impl FnOnce(&T) -> U) -> Outcome<U> {
        match self {
            Self::Tensor(tensor) => Outcome::Tensor(convert(tensor)),
            Self::Symbol(symbol) => Outcome::Symbol(*symbol),
            Self::Absent => Outcome::Absent,
        }
    }
}

impl<T> Call<T> {
    /// A pure call that has no results yet.
    pub fn new(op: OpId, args: Vec<Arg<T>>, loc: SourceLoc) -> Self {
        let (results, writes, through) = Default::default();
        Self { op, args, results, writes, through, effect: Effect::Pure, grad_enabled: false, loc }
    }

    /// The tensors among the arguments, with lists flattened.
    pub fn operands(&self) -> Vec<&T> {
        Arg::tensors(&self.args)
    }

    pub fn tensor_results(&self) -> impl Iterator<Item = &T> {
        self.results.iter().filter_map(Outcome::tensor)
    }

    /// The same call on other tensors, with no results yet.
    pub fn with_operands<U>(&self, mut convert: impl FnMut(&T) -> U) -> Call<U> {
        let args = self.args.iter().map(|arg| arg.map(&mut convert)).collect();
        let plain = Call::new(self.op, args, self.loc.clone());
        let (writes, through) = (self.writes.clone(), self.through.clone());
        Call { writes, through, effect: self.effect, grad_enabled: self.grad_enabled, ..plain }
    }

    /// Adds the symbols that its scalar arguments use.
    pub fn collect_symbols(&self, symbols: &mut Vec<Symbol>) {
        for arg in &self.args {
            arg.for_each_leaf(&mut |leaf| {
                if let Arg::Scalar(scalar) = leaf {
                    scalar.collect_symbols(symbols);
                }
            });
        }
    }
}

impl PartialEq for HostObject {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for HostObject {}

impl Hash for HostObject {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}

impl fmt::Debug for HostObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<host object>")
    }
}
