//! Proves that a program from a file keeps to its own memory. A file may claim any type and call any operator.
//!
//! The operators' rules and the passes are safe code, which may refuse or panic and do no harm. They take two symbolic
//! sizes to be equal wherever they have to be, so what they make is checked at the real sizes before it runs:
//!
//! | Check | When | Proves |
//! |---|---|---|
//! | [`graph`] | On load | Limits, and that it has nothing that only a recording may have |
//! | [`library_calls`] | For each compile | PyTorch is asked only for operators that check their own arguments |
//! | [`primitives`] | For each set of sizes | Sizes agree exactly, and every index map stays within its tensor |
//! | [`program`] | For each set of sizes | Again, after scheduling: windows and affine addresses stay within their buffers |
//!
//! Indices that come from data are clamped by the kernels, and routines check their sizes on each run. So does the
//! runtime for inputs, for results of the library, and for the operands of regions.

mod calls;
mod intervals;
mod primitives;
mod program;

pub use calls::library_calls;
use firesteel_ir::graph::{Graph, Node};
use firesteel_ir::{Arg, Bindings, BrokenIr, DType, Device, Effect, Outcome, ScalarError, Size, Symbol};
use firesteel_ir::{TensorType, contiguous_strides, ensure};
pub use primitives::primitives;
pub use program::{only_calls, program};
use rustc_hash::FxHashSet;

use crate::container::stored_dtype;
use crate::limits::{MOST_ELEMENTS, call_problem, is_too_large, type_problem};
use crate::place;

/// A program looks these up in the module `torch`.
const NAMES: [&str; 5] = ["strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"];

/// `given` are the symbols that the sizes of the inputs bind.
pub(crate) fn graph(graph: &Graph, given: &[Symbol]) -> Result<(), BrokenIr> {
    for ty in graph.inputs.iter().map(|&input| graph.ty(input)) {
        ensure!(ty.strides == contiguous_strides(&ty.sizes), "an input of {ty} is not contiguous");
    }
    body(graph, &mut given.iter().copied().collect())
}

/// `bound` are the symbols that have values so far. It gains those of the graph.
fn body(graph: &Graph, bound: &mut FxHashSet<Symbol>) -> Result<(), BrokenIr> {
    for ty in graph.values.values().map(|info| &info.ty) {
        ensure!(is_known(ty.dtype) && ty.device == Device::Cpu && !ty.opaque, "no model has a tensor of {ty}");
        type_problem(ty).map_or(Ok(()), |problem| Err(BrokenIr(problem)))?;
    }
    let mut written = FxHashSet::default();
    ensure!(graph.overwrites.iter().all(|&(input, _)| written.insert(input)), "an input is overwritten twice");
    let mut regions = FxHashSet::default();
    for node in graph.nodes.values() {
        for region in node.call.regions().filter(|&region| regions.insert(region)) {
            body(region.get()?, bound)?;
        }
        call(graph, node, bound).map_err(|BrokenIr(problem)| BrokenIr(problem + &place(&node.call.loc)))?;
    }
    Ok(())
}

fn call(graph: &Graph, Node { call, derivative, .. }: &Node, bound: &mut FxHashSet<Symbol>) -> Result<(), BrokenIr> {
    let op = call.op;
    let is_plain = derivative.is_none() && call.through.is_empty() && call.effect != Effect::Async;
    ensure!(is_plain && (call.has_regions() || !op.is_builtin()), "no model has such a call of {op}");
    let mut are_plain = true;
    for arg in &call.args {
        arg.for_each_leaf(&mut |leaf| {
            are_plain &= match leaf {
                Arg::None | Arg::Tensor(_) | Arg::Scalar(_) | Arg::Complex(_) | Arg::Str(_) => true,
                Arg::DType(dtype) => is_known(*dtype),
                Arg::Device(device) => *device == Device::Cpu,
                Arg::Named(name) => NAMES.contains(&&**name),
                Arg::Region(_) => std::ptr::eq(leaf, arg),
                Arg::List(_) | Arg::Host(_) => false,
            }
        });
    }
    ensure!(are_plain, "{op} is given an object that no file can hold");
    // What is proved for a symbol's value holds only as long as it keeps that.
    let rebinds = |result: &Outcome<_>| matches!(*result, Outcome::Symbol(symbol) if !bound.insert(symbol));
    ensure!(!call.results.iter().any(rebinds), "{op} gives a symbol a second value");
    let mut in_types = Vec::new();
    call.tensor_results().for_each(|&result| graph.ty(result).collect_symbols(&mut in_types));
    bound.extend(in_types);
    let first = if let Some(&Arg::Tensor(first)) = call.args.first() { Some(graph.ty(first)) } else { None };
    call_problem(op, &call.args, first).map_or(Ok(()), |problem| Err(BrokenIr(problem)))
}

fn is_known(dtype: DType) -> bool {
    stored_dtype(dtype).is_some() || dtype == DType::COMPLEX128
}

fn evaluate(size: &Size, bindings: &Bindings) -> Result<i64, BrokenIr> {
    size.evaluate(bindings).map_err(|error| match error {
        ScalarError::Unbound => BrokenIr(format!("the size {size} depends on data")),
        other => BrokenIr(format!("the size {size} cannot be computed: {other}")),
    })
}

/// A type or a window, as numbers that are within the limits.
#[derive(Clone, Default)]
struct Layout {
    sizes: Vec<i64>,
    /// Elements from the first to the last, gaps included.
    span: i64,
}

impl Layout {
    fn new(sizes: &[Size], strides: &[Size], bindings: &Bindings) -> Result<Self, BrokenIr> {
        let sizes = sizes.iter().map(|size| evaluate(size, bindings)).collect::<Result<Vec<_>, _>>()?;
        ensure!(sizes.iter().all(|&size| size >= 0) && !is_too_large(&sizes), "no tensor has the sizes {sizes:?}");
        ensure!(sizes.len() == strides.len(), "a tensor has too few or too many strides");
        if sizes.contains(&0) {
            return Ok(Self { sizes, span: 0 });
        }
        let mut span = 1i64;
        for (&size, stride) in sizes.iter().zip(strides) {
            let reach = evaluate(stride, bindings)?.saturating_mul(size - 1);
            span = span.saturating_add(reach);
            ensure!(reach >= 0 && span <= MOST_ELEMENTS, "no tensor of the sizes {sizes:?} has the stride {stride}");
        }
        Ok(Self { sizes, span })
    }

    fn of(ty: &TensorType, bindings: &Bindings) -> Result<Self, BrokenIr> {
        Self::new(&ty.sizes, &ty.strides, bindings)
    }
}
