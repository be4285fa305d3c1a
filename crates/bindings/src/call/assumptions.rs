//! What a compile takes for granted about its arguments. Dynamo guards only some of it, so every call checks it all.

use std::collections::BTreeSet;

use firesteel_ir::boundary::{self, Boundary};
use firesteel_ir::graph::Graph;
use firesteel_ir::trace::{Statement, Trace};
use firesteel_ir::{Arg, Atom, Bindings, DType, Element, Scalar, ScalarError, Size, Symbol, TensorType};
use pyo3::prelude::*;
use smallvec::SmallVec;

use super::torch::Torch;
use crate::convert::{dtype_code, element_from_py};
use crate::host::{TensorRef, ambient};

pub struct Assumptions {
    arguments: usize,
    tensors: Vec<TensorArgument>,
    scalars: Vec<(usize, Scalar)>,
    conditions: Vec<Scalar>,
    /// The integers that operators are given. Where Python's does not fit in 64 bits, or raises, eager must decide.
    integers: Vec<Size>,
    /// Whether some tensor is written, and taken to overlap no other.
    check_overlap: bool,
    /// Whether tensors of one storage count as overlapping: they may share a version, which a backward checks.
    whole_storages: bool,
}

struct TensorArgument {
    position: usize,
    ty: TensorType,
    dtype_code: u8,
    offset: Option<Size>,
    requires_grad: bool,
    written: bool,
    /// Whether a size, a stride or the offset is a symbol.
    binds: bool,
}

/// The bytes from a tensor's first to its last.
struct Extent {
    start: usize,
    end: usize,
    written: bool,
}

impl Assumptions {
    pub fn new(trace: &Trace, graph: &Graph, boundary: &Boundary, check_overlap: bool) -> Self {
        let mut written = vec![false; boundary.arguments.len()];
        boundary.writes.iter().for_each(|write| written[write.argument] = true);
        let (mut tensors, mut scalars) = (Vec::new(), Vec::new());
        for (position, (argument, recorded)) in boundary.arguments.iter().zip(&trace.arguments).enumerate() {
            match (argument, recorded) {
                (boundary::Argument::Tensor { offset, .. }, &Arg::Tensor(tensor)) => {
                    let ty = trace.tensors[tensor].ty.clone();
                    tensors.push(TensorArgument {
                        position,
                        dtype_code: dtype_code(ty.dtype),
                        offset: offset.clone(),
                        requires_grad: trace.tensors[tensor].requires_grad,
                        written: written[position],
                        binds: ty.sizes.iter().chain(&ty.strides).chain(offset).any(|size| as_symbol(size).is_some()),
                        ty,
                    });
                }
                (boundary::Argument::Scalar(scalar), _) => scalars.push((position, scalar.clone())),
                _ => {}
            }
        }
        graph.overwrites.iter().for_each(|&(input, _)| tensors[input].written = true);
        let check_overlap = check_overlap && tensors.iter().any(|tensor| tensor.written);
        let whole_storages = graph.outputs.iter().any(|&output| graph.values[output].requires_grad);
        let (conditions, integers) = (trace.assumed.clone(), computed_integers(trace));
        let arguments = boundary.arguments.len();
        Self { arguments, tensors, scalars, conditions, integers, check_overlap, whole_storages }
    }

    /// The positions of the graph's inputs among the arguments.
    pub fn tensor_positions(&self) -> impl Iterator<Item = usize> {
        self.tensors.iter().map(|tensor| tensor.position)
    }

    /// The values of the symbols, or `None` if the compile does not hold for these arguments.
    pub fn check<'py>(&self, py: Python<'py>, args: &[Bound<'py, PyAny>]) -> PyResult<Option<Bindings>> {
        let torch = Torch::get(py)?;
        let tensors = || self.tensor_positions().map(|at| &args[at]);
        let has_its_kind = |tensor: &TensorArgument| torch.can_run_on(&args[tensor.position], &tensor.ty);
        if args.len() != self.arguments
            || !self.tensors.iter().all(has_its_kind)
            || torch.is_transformed(py, tensors())?
        {
            return Ok(None);
        }
        let Some(bindings) = self.bind(args) else { return Ok(None) };
        let mut extents: SmallVec<[Extent; 8]> = SmallVec::new();
        for expected in self.tensors.iter().filter(|tensor| !tensor.ty.opaque) {
            let Some(real) = TensorRef::of(&args[expected.position]).filter(|real| expected.fits(real, &bindings))
            else {
                return Ok(None);
            };
            if expected.written && real.is_inference() && !ambient::is_inference_mode_enabled() {
                return Ok(None);
            }
            if self.check_overlap {
                extents.extend(expected.extent(&real, self.whole_storages));
            }
        }
        Ok((!writes_overlap(&mut extents)).then_some(bindings))
    }

    /// Gives each symbol the first value that an argument has for it, and checks the scalars.
    fn bind(&self, args: &[Bound<'_, PyAny>]) -> Option<Bindings> {
        let mut bindings = Bindings::default();
        let mut bind = |symbol: Option<Symbol>, value: Element| match symbol {
            Some(symbol) if bindings.get(symbol).is_err() => {
                bindings.set(symbol, value);
                symbol.least.is_none_or(|least| least <= value.to_i64()).then_some(())
            }
            _ => Some(()),
        };
        let given =
            |(position, scalar): &(usize, Scalar)| element_from_py(&args[*position], scalar.kind().dtype()).ok();
        for argument in &self.scalars {
            let symbol = match &argument.1 {
                Scalar::Symbol(symbol) => Some(*symbol),
                Scalar::Int(size) => as_symbol(size),
                _ => None,
            };
            bind(symbol, given(argument)?)?;
        }
        for TensorArgument { position, ty, offset, .. } in self.tensors.iter().filter(|tensor| tensor.binds) {
            let Some(real) = TensorRef::of(&args[*position]) else { continue };
            let numbers = ty.sizes.iter().zip(real.sizes()).chain(ty.strides.iter().zip(real.strides()));
            for (size, &number) in numbers.chain(offset.iter().zip(&[real.storage_offset()])) {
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
    fn fits(&self, real: &TensorRef<'_>, bindings: &Bindings) -> bool {
        let is = |size: &Size, number: i64| size.as_const().or_else(|| size.evaluate(bindings).ok()) == Some(number);
        let (sizes, strides) = (real.sizes(), real.strides());
        let dims = || 0..sizes.len();
        real.dtype_code() == self.dtype_code
            && real.device() == Some(self.ty.device)
            && real.requires_grad() == self.requires_grad
            && !real.is_conj()
            && !real.is_neg()
            && sizes.len() == self.ty.rank()
            && dims().all(|dim| is(&self.ty.sizes[dim], sizes[dim]))
            && (sizes.contains(&0) || dims().all(|dim| sizes[dim] == 1 || is(&self.ty.strides[dim], strides[dim])))
            && self.offset.as_ref().is_none_or(|offset| is(offset, real.storage_offset()))
    }

    fn extent(&self, real: &TensorRef<'_>, whole_storage: bool) -> Option<Extent> {
        if whole_storage {
            let start = real.data_ptr().wrapping_sub(real.storage_offset() as usize * self.ty.dtype.bytes());
            let end = start.wrapping_add(real.storage_bytes());
            return (start != end).then_some(Extent { start, end, written: self.written });
        }
        let last: i64 = real.sizes().iter().zip(real.strides()).map(|(size, stride)| (size - 1) * stride).sum();
        let start = real.data_ptr();
        let end = start.wrapping_add((last + 1).max(0) as usize * self.ty.dtype.bytes());
        (!real.sizes().contains(&0)).then_some(Extent { start, end, written: self.written })
    }
}

/// Whether a written extent overlaps any other.
fn writes_overlap(extents: &mut [Extent]) -> bool {
    extents.sort_unstable_by_key(|extent| extent.start);
    let (mut any_end, mut written_end) = (0, 0);
    extents.iter().any(|&Extent { start, end, written }| {
        let overlaps = start < if written { any_end } else { written_end };
        any_end = any_end.max(end);
        written_end = if written { written_end.max(end) } else { written_end };
        overlaps
    })
}
