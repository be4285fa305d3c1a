//! Checks one call, by lowering it on its own, and finds the types of its results.
//!
//! The operators' rules were written for calls that PyTorch has accepted, and take two symbolic sizes to be equal
//! wherever they have to be. Nothing stands before them here. So a call is also refused unless its primitives are well
//! typed and every index in them is within its tensor. That is decided only for constant sizes, which is why a graph
//! with symbols is checked again at the sizes of each run.

use firesteel_ir::graph::Graph;
use firesteel_ir::prim::{self, Coord, Prim};
use firesteel_ir::structured::Operation;
use firesteel_ir::{Arg, Call, Device, Effect, OpId, Outcome, Scalar, Size, SourceLoc, TensorType, builtin};
use firesteel_model::limits::{call_problem, type_problem};
use firesteel_ops::Cost;

use crate::error::{Error, Result};
use crate::layers::{self, LAYERS};
use crate::names::{PRODUCTS, is_known};

pub struct Checked {
    pub results: Vec<Option<TensorType>>,
    pub effect: Effect,
    pub is_view: bool,
    primitives: prim::Graph,
}

pub fn check_type(ty: &TensorType, loc: &SourceLoc) -> Result<()> {
    if !ty.is_native() || ty.device != Device::Cpu {
        return Err(Error::invalid(format!("only PyTorch has tensors such as {ty}"), loc));
    }
    type_problem(ty).map_or(Ok(()), |problem| Err(Error::invalid(problem, loc)))
}

pub fn check_call(op: OpId, args: &[Arg<TensorType>], loc: &SourceLoc) -> Result<Checked> {
    if !is_known(op) && op != builtin::graft {
        return Err(Error::needs_pytorch(op, loc));
    }
    let refusal = || {
        let args: Vec<_> = args.iter().map(describe).collect();
        Error::invalid(format!("{op} does not take ({}), or takes them only in PyTorch", args.join(", ")), loc)
    };
    let first = if let Some(Arg::Tensor(first)) = args.first() { Some(first) } else { None };
    if let Some(problem) = call_problem(op, args, first) {
        return Err(Error::invalid(problem, loc));
    }
    if args.iter().any(would_overflow) {
        return Err(Error::invalid(format!("no memory could hold the sizes given to {op}"), loc));
    }
    let mut graph = Graph::default();
    let operands = args.iter().map(|arg| arg.map(&mut |ty| graph.add_input(ty.clone(), false))).collect();
    let results = if LAYERS.contains(&op) {
        let types = layers::result_types(&Call::new(op, args.to_vec(), loc.clone())).ok_or_else(refusal)?;
        let node = graph.push(Call::new(op, operands, loc.clone()), types.into_iter().map(Outcome::Tensor).collect());
        graph.nodes[node].call.tensor_results().copied().map(Some).collect()
    } else {
        firesteel_ops::emit(&mut graph, op, operands, loc.clone()).map_err(|_| refusal())?
    };
    graph.outputs = results.iter().flatten().copied().collect();
    graph.outputs.iter().try_for_each(|&result| check_type(graph.ty(result), loc))?;
    let node = graph.nodes.keys().next_back().ok_or_else(refusal)?;
    let effect = firesteel_ops::effect(&graph.nodes[node].call, |&value| graph.ty(value).clone());
    graph.nodes[node].call.effect = effect;

    let primitives = firesteel_ops::lower(&graph).map_err(Error::compiling)?;
    for node in primitives.nodes.values() {
        match node.prim.call() {
            _ if matches!(&node.prim, Prim::Structured(it) if runs_everywhere(&it.op)) => {}
            Some(call) if !PRODUCTS.contains(&call.op) => return Err(Error::needs_pytorch(call.op, loc)),
            Some(call) if call.args.iter().skip(3).any(|arg| !matches!(arg, Arg::Scalar(_) | Arg::None)) => {
                return Err(refusal());
            }
            _ => check_type(&node.ty, loc)?,
        }
    }
    if primitives.verify().is_err() || !primitives.nodes.values().all(|node| stays_inside(&primitives, node)) {
        return Err(refusal());
    }
    if primitives.outputs.iter().any(|&output| primitives.nodes[output].prim == Prim::Undefined) {
        return Err(Error::invalid(format!("{op} gives memory that was never written: use zeros"), loc));
    }
    let is_view =
        firesteel_ops::cost(&graph, node) == Cost::View && op.is_aten() && firesteel_ops::facts(op).shares_memory();
    let results = results.iter().map(|result| result.map(|value| graph.ty(value).clone())).collect();
    Ok(Checked { results, effect, is_view, primitives })
}

/// Whether a routine or our portable code takes it on any processor. Products are asked about by their calls.
fn runs_everywhere(op: &Operation) -> bool {
    use Operation::*;
    matches!(op, Attention(_) | Convolution(_) | Recurrent(_) | Scan(_) | Sort(_))
}

impl Checked {
    /// For a view: how far each result starts into `base`, and its strides. `None` if no strides describe one.
    pub fn geometries(&self, base: &TensorType) -> Option<Vec<(Size, Vec<Size>)>> {
        let geometry = |(&output, ty): (&prim::Value, &TensorType)| {
            if is_empty(&ty.sizes) {
                return Some((Size::ZERO, ty.strides.clone()));
            }
            let (mut value, mut index) = (output, Size::indices(&ty.sizes));
            loop {
                (value, index) = match &self.primitives.nodes[value].prim {
                    Prim::Input => break,
                    Prim::Copy(source) => (*source, index),
                    Prim::Read { source, at } => {
                        (*source, Coord::all_indices(at)?.iter().map(|at| at.substitute(&index)).collect())
                    }
                    _ => return None,
                };
            }
            let (offset, mut strides) = Size::dot(&index, &base.strides).rejoin_digits().as_affine(ty.rank())?;
            (0..ty.rank()).filter(|&dim| ty.sizes[dim] == 1).for_each(|dim| strides[dim] = ty.strides[dim].clone());
            strides.iter().all(|stride| stride.hint() >= 0).then_some((offset, strides))
        };
        self.primitives.outputs.iter().zip(self.results.iter().flatten()).map(geometry).collect()
    }
}

fn is_empty(sizes: &[Size]) -> bool {
    sizes.iter().any(|size| *size == 0)
}

/// False if the node may read or write outside a tensor. What depends on a symbol passes.
fn stays_inside(graph: &prim::Graph, node: &prim::Node) -> bool {
    let (walked, indexed, at) = match &node.prim {
        Prim::Read { source, at } => (&node.ty, graph.ty(*source), at),
        Prim::Update { base, source, at, .. } => (graph.ty(*source), graph.ty(*base), at),
        _ => return true,
    };
    let mut symbols = Vec::new();
    [walked, indexed].iter().flat_map(|ty| &ty.sizes).for_each(|size| size.collect_symbols(&mut symbols));
    let is_inside = |(coord, size): (&Coord, &Size)| match coord {
        Coord::Data(_) => *size != 0,
        Coord::Index(index) => {
            let mut symbols = symbols.clone();
            index.collect_symbols(&mut symbols);
            !symbols.is_empty() || (index.surely_nonnegative() && index.surely_lt(size))
        }
    };
    is_empty(&walked.sizes) || at.iter().zip(&indexed.sizes).all(is_inside)
}

/// Whether it is a list of numbers from which no strides can be computed.
fn would_overflow(arg: &Arg<TensorType>) -> bool {
    let Arg::List(items) = arg else { return false };
    let numbers =
        items.iter().filter_map(|item| if let Arg::Scalar(Scalar::Int(n)) = item { n.as_const() } else { None });
    numbers.fold(1, |product: u64, number| product.saturating_mul(number.unsigned_abs().max(1))) >> 62 != 0
}

fn describe(arg: &Arg<TensorType>) -> String {
    match arg {
        Arg::Tensor(ty) => TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone()).to_string(),
        Arg::List(items) => format!("[{}]", items.iter().map(describe).collect::<Vec<_>>().join(", ")),
        Arg::Scalar(scalar) => scalar.to_string(),
        Arg::Complex([re, im]) => format!("({}{:+}j)", re.to_f64(), im.to_f64()),
        Arg::DType(dtype) => dtype.to_string(),
        Arg::Device(device) => device.to_string(),
        Arg::Str(text) | Arg::Named(text) => format!("{text:?}"),
        Arg::None => "None".into(),
        Arg::Host(_) | Arg::Region(_) => "an object".into(),
    }
}
