//! What a compile takes for granted about its arguments. A front end guards only some of it, so every call checks all.

use std::collections::BTreeSet;
use std::ops::Range;

use firesteel_ir::boundary::{self, Boundary};
use firesteel_ir::graph::Graph;
use firesteel_ir::trace::{Statement, Trace};
use firesteel_ir::{Arg, Atom, Bindings, DType, Device, Element, Scalar, ScalarError, Size, Symbol, TensorType};
use smallvec::SmallVec;

/// The arguments of one call, as a host holds them.
pub trait Arguments {
    fn count(&self) -> usize;
    /// `None` unless it is a number that `dtype` can hold.
    fn number(&self, at: usize, dtype: DType) -> Option<Element>;
    /// `None` unless it is an array on a device that we compile for, in no wrapper that changes what operators do.
    fn tensor(&self, at: usize) -> Option<Tensor<'_>>;
    /// Whether it is a tensor in no such wrapper, though perhaps no array.
    fn is_plain(&self, at: usize) -> bool;
}

/// All that there is to a real tensor, but its contents and its history.
#[derive(Clone, Debug)]
pub struct Tensor<'a> {
    pub dtype: DType,
    pub device: Device,
    pub sizes: &'a [i64],
    pub strides: &'a [i64],
    pub offset: i64,
    /// The addresses of its whole storage.
    pub storage: Range<usize>,
    pub requires_grad: bool,
    /// Whether it is conjugated or negated without its memory showing so.
    pub has_lazy_sign: bool,
    /// False for an inference tensor outside inference mode.
    pub is_writable: bool,
}

/// Why a compile does not hold for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// Only because a written argument shares memory with another.
    Overlap,
    Other,
}

pub struct Guards {
    arguments: usize,
    tensors: Vec<TensorArgument>,
    scalars: Vec<(usize, Scalar)>,
    conditions: Vec<Scalar>,
    /// The integers that operators are given. Where Python's does not fit in 64 bits, or raises, eager must decide.
    integers: Vec<Size>,
    /// The integer symbols that the arguments give values to.
    symbols: Vec<Symbol>,
    /// Whether some tensor is written, and taken to overlap no other.
    check_overlap: bool,
    /// Whether tensors of one storage count as overlapping: they may share a version, which a backward checks.
    whole_storages: bool,
}

struct TensorArgument {
    position: usize,
    ty: TensorType,
    offset: Option<Size>,
    requires_grad: bool,
    written: bool,
    /// Whether a size, a stride or the offset is a symbol.
    binds: bool,
}

struct Extent {
    addresses: Range<usize>,
    written: bool,
}

impl Guards {
    pub(crate) fn new(trace: &Trace, graph: &Graph, boundary: &Boundary, are_separate: bool) -> Self {
        let mut written = vec![false; boundary.arguments.len()];
        boundary.writes.iter().for_each(|write| written[write.argument] = true);
        let (mut tensors, mut scalars, mut symbols) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (position, (argument, recorded)) in boundary.arguments.iter().zip(&trace.arguments).enumerate() {
            match (argument, recorded) {
                (boundary::Argument::Tensor { offset, .. }, &Arg::Tensor(tensor)) => {
                    let ty = trace.tensors[tensor].ty.clone();
                    let own: Vec<_> = ty.sizes.iter().chain(&ty.strides).chain(offset).filter_map(as_symbol).collect();
                    tensors.push(TensorArgument {
                        position,
                        ty,
                        offset: offset.clone(),
                        requires_grad: trace.tensors[tensor].requires_grad,
                        written: written[position],
                        binds: !own.is_empty(),
                    });
                    symbols.extend(own);
                }
                (boundary::Argument::Scalar(scalar), _) => {
                    if let Scalar::Int(size) = scalar {
                        symbols.extend(as_symbol(size));
                    }
                    scalars.push((position, scalar.clone()));
                }
                _ => {}
            }
        }
        graph.overwrites.iter().for_each(|&(input, _)| tensors[input].written = true);
        Self {
            arguments: boundary.arguments.len(),
            check_overlap: are_separate && tensors.iter().any(|tensor| tensor.written),
            whole_storages: graph.outputs.iter().any(|&output| graph.values[output].requires_grad),
            tensors,
            scalars,
            conditions: trace.assumed.clone(),
            integers: computed_integers(trace),
            symbols: symbols.into_iter().collect(),
        }
    }

    /// The positions of the forward's inputs among the arguments.
    pub fn tensor_positions(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().map(|tensor| tensor.position)
    }

    /// The positions of the arguments that a call changes.
    pub fn written_positions(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().filter(|tensor| tensor.written).map(|tensor| tensor.position)
    }

    /// The sizes and integers in which the calls that pass these guards can differ.
    pub fn varying_integers(&self, bindings: &Bindings) -> SmallVec<[i64; 4]> {
        self.symbols.iter().map(|&symbol| bindings.get(symbol).map_or(0, Element::to_i64)).collect()
    }

    /// The values of the symbols, if the compile holds for these arguments.
    pub fn check(&self, args: &impl Arguments) -> Result<Bindings, Miss> {
        if args.count() != self.arguments {
            return Err(Miss::Other);
        }
        let bindings = self.bind(args).ok_or(Miss::Other)?;
        let mut extents: SmallVec<[Extent; 8]> = SmallVec::new();
        for expected in &self.tensors {
            if expected.ty.opaque && args.is_plain(expected.position) {
                continue;
            }
            let real = args.tensor(expected.position).filter(|real| expected.fits(real, &bindings));
            let real = real.ok_or(Miss::Other)?;
            if self.check_overlap {
                let addresses = match self.whole_storages {
                    // No address tells two empty storages apart, so they count as one.
                    true if real.storage.is_empty() => 0..1,
                    true => real.storage,
                    false => real.span(),
                };
                extents.push(Extent { addresses, written: expected.written });
            }
        }
        if writes_overlap(&mut extents) { Err(Miss::Overlap) } else { Ok(bindings) }
    }

    /// Gives each symbol the first value that an argument has for it, and checks the scalars.
    fn bind(&self, args: &impl Arguments) -> Option<Bindings> {
        let mut bindings = Bindings::default();
        let mut bind = |symbol: Option<Symbol>, value: Element| match symbol {
            Some(symbol) if bindings.get(symbol).is_err() => {
                bindings.set(symbol, value);
                symbol.least.is_none_or(|least| least <= value.to_i64()).then_some(())
            }
            _ => Some(()),
        };
        let given = |(position, scalar): &(usize, Scalar)| args.number(*position, scalar.kind().dtype());
        for argument in &self.scalars {
            let symbol = match &argument.1 {
                Scalar::Symbol(symbol) => Some(*symbol),
                Scalar::Int(size) => as_symbol(size),
                _ => None,
            };
            bind(symbol, given(argument)?)?;
        }
        for TensorArgument { position, ty, offset, .. } in self.tensors.iter().filter(|tensor| tensor.binds) {
            let Some(real) = args.tensor(*position) else { continue };
            let numbers = ty.sizes.iter().zip(real.sizes).chain(ty.strides.iter().zip(real.strides));
            for (size, &number) in numbers.chain(offset.iter().zip(&[real.offset])) {
                bind(as_symbol(size), Element::int(DType::I64, number))?;
            }
        }
        let agrees = |argument: &(usize, Scalar)| argument.1.evaluate(&bindings).ok() == given(argument);
        let holds = |condition: &Scalar| condition.evaluate(&bindings).is_ok_and(Element::is_true);
        // One that depends on data has no value yet.
        let fits = |integer: &Size| matches!(integer.evaluate(&bindings), Ok(_) | Err(ScalarError::Unbound));
        let is_sound = self.conditions.iter().all(holds) && self.integers.iter().all(fits);
        (is_sound && self.scalars.iter().all(agrees)).then_some(bindings)
    }
}

/// The distinct integers that are given to operators as numbers of their own, other than constants and symbols.
fn computed_integers(trace: &Trace) -> Vec<Size> {
    let mut integers = BTreeSet::new();
    for statement in &trace.statements {
        let (Statement::Compute { call, .. } | Statement::View { call, .. }) = statement else { continue };
        for arg in &call.args {
            if let Arg::Scalar(Scalar::Int(integer)) = arg
                && integer.as_const().is_none()
                && as_symbol(integer).is_none()
            {
                integers.insert(integer);
            }
        }
    }
    integers.into_iter().cloned().collect()
}

fn as_symbol(size: &Size) -> Option<Symbol> {
    if let Some(Atom::Symbol(symbol)) = size.as_atom() { Some(*symbol) } else { None }
}

impl TensorArgument {
    fn fits(&self, real: &Tensor<'_>, bindings: &Bindings) -> bool {
        let is = |size: &Size, number: i64| size.as_const().or_else(|| size.evaluate(bindings).ok()) == Some(number);
        let Tensor { sizes, strides, .. } = *real;
        let dims = || 0..sizes.len();
        real.dtype == self.ty.dtype
            && real.device == self.ty.device
            && real.requires_grad == self.requires_grad
            && !real.has_lazy_sign
            && (real.is_writable || !self.written)
            && sizes.len() == self.ty.rank()
            && dims().all(|dim| is(&self.ty.sizes[dim], sizes[dim]))
            && (sizes.contains(&0) || dims().all(|dim| sizes[dim] == 1 || is(&self.ty.strides[dim], strides[dim])))
            && self.offset.as_ref().is_none_or(|offset| is(offset, real.offset))
    }
}

impl Tensor<'_> {
    /// The addresses from its first element to its last.
    fn span(&self) -> Range<usize> {
        if self.sizes.contains(&0) {
            return 0..0;
        }
        let last: i64 = self.sizes.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride).sum();
        let start = self.storage.start.wrapping_add(self.offset as usize * self.dtype.bytes());
        start..start.wrapping_add((last + 1).max(0) as usize * self.dtype.bytes())
    }
}

/// Whether a written extent overlaps any other.
fn writes_overlap(extents: &mut [Extent]) -> bool {
    extents.sort_unstable_by_key(|extent| extent.addresses.start);
    let (mut any_end, mut written_end) = (0, 0);
    for Extent { addresses, written } in extents.iter().filter(|extent| !extent.addresses.is_empty()) {
        if addresses.start < if *written { any_end } else { written_end } {
            return true;
        }
        any_end = any_end.max(addresses.end);
        if *written {
            written_end = written_end.max(addresses.end);
        }
    }
    false
}
