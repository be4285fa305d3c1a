//! Lowers a pure graph to primitives: each node by its rule, or else as a structured primitive or a library call.

use std::cell::RefCell;

use firesteel_ir::graph::{self, Graph, NodeId};
use firesteel_ir::prim::{self, Builder, Prim, Value};
use firesteel_ir::{
    Arg, BrokenIr, Call, Commit, CompileError, Control, Device, Effect, OpId, Outcome, RegionMap, SourceLoc,
    TensorType, c10d,
};
use firesteel_target::Target;

use crate::args::{Args, Slots, Typed, may_match, require};
use crate::control::{copy_by_library, lower_control};
use crate::entry::{Bytes, Kind, Lowering, Operator};
use crate::expr::Expr;
use crate::facts::Placement;
use crate::site::{Known, Site};
use crate::structure::describe_calls;
use crate::table::{copying_form, find};

/// A node that no rule of the table has lowered.
pub struct Declined<'a> {
    pub node: NodeId,
    /// Its call, on primitives.
    pub call: &'a Call<Value>,
    pub results: &'a [Outcome<TensorType>],
    /// The primitive of each earlier value of the graph.
    pub lowered: &'a dyn Fn(graph::Value) -> Option<Value>,
}

/// By the table alone, which is right on any target.
pub fn lower(graph: &Graph) -> Result<prim::Graph, CompileError> {
    lower_with(graph, &Target::PORTABLE, &lower, |_, _| None)
}

/// What the table declines goes to `rewrite`, and what that declines becomes a library call. The bodies of
/// regions go to `lower_body`.
///
/// Every result has the strides of its node's type. Data is checked only for calls that are not [`Effect::Pure`].
pub fn lower_with(
    graph: &Graph,
    target: &Target,
    lower_body: &dyn Fn(&Graph) -> Result<prim::Graph, CompileError>,
    rewrite: impl Fn(&mut Builder, &Declined) -> Option<Slots<Value>>,
) -> Result<prim::Graph, CompileError> {
    let mut builder = Builder::default();
    let mut lowered: Vec<Option<Value>> = vec![None; graph.values.len()];
    for &input in &graph.inputs {
        lowered[input.as_u32() as usize] = Some(builder.input(graph.ty(input).clone()));
    }
    let get = |lowered: &[Option<Value>], value: graph::Value| {
        let found = lowered.get(value.as_u32() as usize).copied().flatten();
        found.ok_or_else(|| BrokenIr(format!("{value} is used before it is defined")))
    };
    let (mut commits, mut regions) = (Vec::new(), RegionMap::default());
    for (id, node) in &graph.nodes {
        for &operand in node.call.operands() {
            get(&lowered, operand)?;
        }
        let call = node.call.with_operands(|&operand| get(&lowered, operand).expect("checked above"));
        if let Some(commit) = Commit::of(&call) {
            commits.push((builder.graph().nodes.next_key(), commit));
            continue;
        }
        builder.begin(call.op, call.loc.clone());
        let results = &graph.result_types(id);
        let known = Known {
            results: Some(results),
            writes: !call.writes.is_empty(),
            checked: call.effect != Effect::Pure,
            orders_zeros: target.gpu.clamps_order_zeros,
            is_deterministic: target.gpu.is_deterministic,
            has_fast_float64: target.gpu.has_fast_float64(),
            float8_saturates: target.float8_saturates,
        };
        let declined = Declined { node: id, call: &call, results, lowered: &|value| get(&lowered, value).ok() };
        let values = match Control::of(&call) {
            Some(control) => Some(lower_control(&mut builder, &call, control, results, &mut regions, lower_body)?),
            None => builder.attempt(|builder| lower_natively(builder, call.op, &call.args, known).ok_or(())).ok(),
        };
        let values = values.or_else(|| rewrite(&mut builder, &declined));
        let values = values.or_else(|| elided_wait(&mut builder, &call, results));
        let values = values.unwrap_or_else(|| library_call(&mut builder, call, results));
        for (result, value) in node.call.results.iter().zip(values) {
            if let Outcome::Tensor(result) = result {
                lowered[result.as_u32() as usize] = value;
            }
        }
    }
    let outputs = graph.outputs.iter().map(|&output| get(&lowered, output)).collect::<Result<_, _>>()?;
    let overwrites = graph.overwrites.iter().map(|&(input, value)| Ok((input, get(&lowered, value)?)));
    let mut primitives =
        prim::Graph { commits, ..builder.finish(outputs, overwrites.collect::<Result<_, BrokenIr>>()?) };
    describe_calls(&mut primitives);
    Ok(primitives)
}

fn is_wait(op: OpId) -> bool {
    matches!(op, c10d::wait_tensor | c10d::wait_tensors)
}

/// A program waits for its own collectives where it first needs them, so the user's wait only passes its operands on.
/// One for a collective that was started elsewhere stays a library call.
fn elided_wait(builder: &mut Builder, call: &Call<Value>, results: &[Outcome<TensorType>]) -> Option<Slots<Value>> {
    require(is_wait(call.op))?;
    let nodes = &builder.graph().nodes;
    let is_started_here = |&&operand: &&Value| match nodes[operand].prim {
        Prim::Result(node) => matches!(&nodes[node].prim, Prim::Call(call) if call.effect == Effect::Async),
        _ => false,
    };
    let operands = call.operands();
    require(operands.len() == results.len() && operands.iter().all(is_started_here))?;
    let passed = operands.into_iter().zip(results);
    passed.map(|(&operand, result)| conform(builder, operand, result.tensor()?).map(Some)).collect()
}

fn library_call(builder: &mut Builder, mut call: Call<Value>, results: &[Outcome<TensorType>]) -> Slots<Value> {
    if call.op.is_collective() && !is_wait(call.op) {
        call.effect = Effect::Async;
    }
    // On the CPU the conversion is ours, so that it fuses and a routine sees one dtype.
    if find(call.op).is_some_and(|operator| operator.converts_operand)
        && let ([Arg::Tensor(operand), ..], [Outcome::Tensor(ty)]) = (&mut call.args[..], results)
        && [builder.ty(*operand), ty].iter().all(|ty| ty.is_native() && ty.device == Device::Cpu)
    {
        *operand = builder.cast(*operand, ty.dtype);
    }
    let copying = copying_form(call.op);
    call.op = copying.unwrap_or(call.op);
    let loc = call.loc.clone();
    let values = builder.call(call, results).into_iter().map(|result| result.tensor().copied());
    values.map(|value| if copying.is_some() { in_view_order(builder, value?, &loc) } else { value }).collect()
}

/// The `_copy` form of a view is contiguous. The caller would get it so, and library calls would pass that on to their
/// results, so it is given back the view's order in memory.
fn in_view_order(builder: &mut Builder, copy: Value, loc: &SourceLoc) -> Option<Value> {
    let ty = builder.ty(copy).densified();
    if ty.opaque || ty.is_contiguous() {
        return Some(copy);
    }
    Some(copy_by_library(builder, copy, &ty, loc))
}

/// Runs the rule of `op`. It also declines if its results disagree with the recorded ones.
pub(crate) fn lower_natively(
    builder: &mut Builder,
    op: OpId,
    args: &[Arg<Value>],
    known: Known,
) -> Option<Slots<Value>> {
    let operator = find(op)?;
    let values = match operator.kind {
        Kind::ForEach(op) => return lower_each(builder, op, args, known),
        Kind::Identity => Args(args.to_vec()).tensors(0)?.into_iter().map(Some).collect(),
        Kind::Plain | Kind::View | Kind::Library => {
            let rule = rule_for(operator, builder, args, known)?;
            let device = common_device(builder, args, takes_bytes(operator, builder, args))?;
            let shared = RefCell::new(std::mem::take(builder));
            let values = rule(&site(&shared, args, device, known));
            let values = values.map(|values| values.into_iter().map(|expr| Some(expr?.value)).collect::<Slots<_>>());
            *builder = shared.into_inner();
            values?
        }
    };
    let Some(results) = known.results else { return Some(values) };
    require(values.len() == results.len())?;
    let conform = |(value, result): (Option<Value>, &Outcome<TensorType>)| match result {
        Outcome::Tensor(ty) => conform(builder, value?, ty).map(Some),
        Outcome::Symbol(_) => None,
        Outcome::Absent => Some(None),
    };
    values.into_iter().zip(results).map(conform).collect()
}

/// Whether the lowering can be given these arguments if some are of foreign types that kernels hold as bytes.
fn takes_bytes(operator: &Operator, builder: &Builder, args: &[Arg<Value>]) -> bool {
    match operator.bytes {
        Bytes::Declined => false,
        Bytes::Converted => true,
        Bytes::Moved => {
            let dtypes: Vec<_> = Arg::tensors(args).into_iter().map(|&operand| builder.ty(operand).dtype).collect();
            let gathers = operator.facts.placement == Placement::Gather;
            dtypes.iter().all(|&dtype| dtype == dtypes[0] || (gathers && dtype.is_integer()))
        }
    }
}

fn rule_for<'o>(operator: &'o Operator, builder: &Builder, args: &[Arg<Value>], known: Known) -> Option<&'o Lowering> {
    let (mut has_tensor, mut has_number) = (false, false);
    for arg in args {
        arg.for_each_leaf(&mut |leaf| match leaf {
            Arg::Tensor(value) => has_tensor |= builder.ty(*value).dtype.is_complex(),
            Arg::DType(dtype) => has_tensor |= dtype.is_complex(),
            Arg::Complex(_) => has_number = true,
            _ => {}
        });
    }
    if !has_tensor && !has_number {
        return operator.lowering.as_deref();
    }
    // Eager warns or raises where an imaginary part would be lost.
    let stays_complex = known.results.into_iter().flatten().filter_map(Outcome::tensor).all(|ty| ty.dtype.is_complex());
    let moves = operator.moves_complex && stays_complex && !has_number;
    operator.complex_lowering.as_deref().or(operator.lowering.as_deref().filter(|_| moves))
}

/// The one device of a call that our kernels can run. CPU tensors with no dimensions go with any.
fn common_device(builder: &Builder, args: &[Arg<Value>], takes_bytes: bool) -> Option<Device> {
    let (mut device, mut native) = (None, true);
    for arg in args {
        arg.for_each_leaf(&mut |leaf| match leaf {
            Arg::Tensor(value) => {
                let ty = builder.ty(*value);
                let travels = ty.device == Device::Cpu && ty.rank() == 0;
                let is_readable =
                    ty.is_native() || ty.is_addressable() && (ty.dtype.is_complex() || takes_bytes && !travels);
                native &= is_readable && (travels || *device.get_or_insert(ty.device) == ty.device);
            }
            Arg::DType(dtype) => {
                native &= !if takes_bytes || dtype.is_complex() { dtype.held_as() } else { *dtype }.is_foreign()
            }
            Arg::Host(_) => native = false,
            _ => {}
        });
    }
    native.then_some(device.unwrap_or(Device::Cpu))
}

fn site<'a>(builder: &'a RefCell<Builder>, args: &[Arg<Value>], device: Device, known: Known<'a>) -> Site<'a> {
    let mut hosted = Vec::new();
    let mut bring = |&value: &Value| {
        let expr = Expr { builder, value };
        if expr.device() == device {
            return expr;
        }
        let brought = expr.build(|builder| builder.host_scalar(value, device));
        hosted.push(brought.value);
        brought
    };
    let args = Args(args.iter().map(|arg| arg.map(&mut bring)).collect());
    Site { args, builder, device, hosted, known }
}

/// `value` with exactly the recorded type. Where sizes are spelled differently, PyTorch's guards make them equal.
fn conform(builder: &mut Builder, value: Value, recorded: &TensorType) -> Option<Value> {
    let ty = builder.ty(value);
    require((ty.dtype, ty.device, ty.opaque) == (recorded.dtype, recorded.device, recorded.opaque))?;
    require(may_match(&ty.sizes, &recorded.sizes))?;
    if !ty.is_addressable() {
        return Some(value);
    }
    let value = builder.expand(value, &recorded.sizes);
    Some(builder.with_strides(value, &recorded.strides))
}

fn lower_each(builder: &mut Builder, op: OpId, args: &[Arg<Value>], known: Known) -> Option<Slots<Value>> {
    let length = |arg: &Arg<Value>| if let Arg::List(items) = arg { Some(items.len()) } else { None };
    let count = args.iter().find_map(length)?;
    require(args.iter().filter_map(length).chain(known.results.map(<[_]>::len)).all(|length| length == count))?;
    // A norm's dtype comes two places earlier than in the operator for one tensor.
    let args = match args {
        [tensors, order, dtype @ Arg::DType(_)] => &[tensors, order, &Arg::None, &Arg::None, dtype].map(Arg::clone),
        _ => args,
    };
    let lower_one = |at: usize| {
        let item = |arg: &Arg<Value>| if let Arg::List(items) = arg { items[at].clone() } else { arg.clone() };
        let known = Known { results: known.results.map(|results| &results[at..=at]), ..known };
        lower_natively(builder, op, &args.iter().map(item).collect::<Vec<_>>(), known)?.pop()
    };
    (0..count).map(lower_one).collect()
}
