//! Checks one call, by lowering it on its own, and finds the types of its results.
//!
//! The operators' rules were written for calls that PyTorch has accepted, and take two symbolic sizes to be equal
//! wherever they have to be. Nothing stands before them here. So a call is also refused unless its primitives are well
//! typed and every index in them is within its tensor. That is decided only for constant sizes, which is why a graph
//! with symbols is checked again at the sizes of each run.

use firesteel_ir::graph::Graph;
use firesteel_ir::prim::{self, Coord, Prim};
use firesteel_ir::{Arg, Device, Effect, OpId, Scalar, Size, SourceLoc, TensorType, aten, builtin};
use firesteel_ops::Cost;

use crate::error::{Error, Result};
use crate::names::{PRODUCTS, is_known};

/// ATen's own limit.
const MOST_DIMENSIONS: usize = 64;
/// Far beyond any memory, and small enough that arithmetic on addresses does not overflow.
const MOST_ELEMENTS: i64 = 1 << 46;
const MOST_PIECES: i64 = 1 << 16;

pub struct Checked {
    pub results: Vec<Option<TensorType>>,
    pub effect: Effect,
    pub is_view: bool,
    primitives: prim::Graph,
}

pub fn check_type(ty: &TensorType, loc: &SourceLoc) -> Result<()> {
    let constants = || ty.sizes.iter().filter_map(Size::as_const);
    let problem = if !ty.is_native() || ty.device != Device::Cpu {
        "only PyTorch has tensors such as"
    } else if constants().any(|size| size < 0) {
        "a size is negative in"
    } else if ty.rank() > MOST_DIMENSIONS {
        "there are too many dimensions in"
    } else if constants().fold(1, |count: i64, size| count.saturating_mul(size.max(1))) > MOST_ELEMENTS
        || ty.strides.iter().filter_map(Size::as_const).any(|stride| !(0..=MOST_ELEMENTS).contains(&stride))
    {
        "no memory could hold"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("{problem} {ty}"), loc))
}

pub fn check_call(op: OpId, args: &[Arg<TensorType>], loc: &SourceLoc) -> Result<Checked> {
    if !is_known(op) && op != builtin::graft {
        return Err(Error::needs_pytorch(op, loc));
    }
    let refusal = || {
        let args: Vec<_> = args.iter().map(describe).collect();
        Error::invalid(format!("{op} does not take ({}), or takes them only in PyTorch", args.join(", ")), loc)
    };
    if has_too_many_pieces(op, args) {
        return Err(Error::invalid(format!("{op} would give more than {MOST_PIECES} tensors"), loc));
    }
    if args.iter().any(would_overflow) {
        return Err(Error::invalid(format!("no memory could hold the sizes given to {op}"), loc));
    }
    let mut graph = Graph::default();
    let operands = args.iter().map(|arg| arg.map(&mut |ty| graph.add_input(ty.clone(), false))).collect();
    let results = firesteel_ops::emit(&mut graph, op, operands, loc.clone()).map_err(|_| refusal())?;
    graph.outputs = results.iter().flatten().copied().collect();
    graph.outputs.iter().try_for_each(|&result| check_type(graph.ty(result), loc))?;
    let node = graph.nodes.keys().next_back().ok_or_else(refusal)?;
    let effect = firesteel_ops::effect(&graph.nodes[node].call, |&value| graph.ty(value).clone());
    graph.nodes[node].call.effect = effect;

    let primitives = firesteel_ops::lower(&graph).map_err(Error::compiling)?;
    for node in primitives.nodes.values() {
        match node.prim.call() {
            _ if matches!(&node.prim, Prim::Structured(it) if crate::host::is_ours_everywhere(it)) => {}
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

fn has_too_many_pieces(op: OpId, args: &[Arg<TensorType>]) -> bool {
    let number = |at: usize| match args.get(at) {
        Some(Arg::Scalar(scalar)) => scalar.as_const().map(|number| number.to_i64()),
        _ => None,
    };
    let (length, dim) = match op {
        aten::unbind::int | aten::unbind_copy::int => (1, number(1)),
        aten::split::Tensor | aten::unsafe_split::Tensor | aten::split_copy::Tensor => {
            (number(1).unwrap_or(1).max(1), number(2))
        }
        _ => return false,
    };
    let Some(Arg::Tensor(ty)) = args.first() else { return false };
    let size = ty.sizes.get(dim.unwrap_or(0).rem_euclid(ty.rank().max(1) as i64) as usize).and_then(Size::as_const);
    size.is_some_and(|size| size / length > MOST_PIECES)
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
