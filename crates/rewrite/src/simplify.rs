//! Common subexpressions, identities and dead code. No rewrite here changes a bit of any value.
//!
//! Merging forgets how gradients flow, so it comes after everything that needs to know.

use cranelift_entity::EntitySet;
use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, DType, Effect, Outcome, SourceLoc, TensorType, aten, builtin};
use rustc_hash::FxHashMap;

use crate::copier::{Copier, emit};

pub fn simplify(graph: &Graph) -> Graph {
    prune(&merge(graph).0)
}

/// The graph with equal calls made once and identities skipped, and what became of each value.
pub fn merge(graph: &Graph) -> (Graph, Copier<'_>) {
    let (mut copier, mut merged) = Copier::with_inputs(graph);
    let mut seen: FxHashMap<(Call<Value>, Vec<Outcome<TensorType>>), NodeId> = FxHashMap::default();
    for (id, node) in &graph.nodes {
        if let Some(originals) = equal_operands(&node.call) {
            let results = node.call.tensor_results().zip(originals);
            let pairs: Vec<_> = results.map(|(&result, original)| (result, copier.copy_of(original))).collect();
            let is_marker = node.call.op.is_builtin();
            // A copy of a complex tensor also resolves its lazy conjugation.
            let is_same = |a: &TensorType, b: &TensorType| a == b && a.is_native();
            if is_marker || pairs.iter().all(|&(result, original)| is_same(graph.ty(result), merged.ty(original))) {
                for (result, original) in pairs {
                    copier.bind(result, with_type(&mut merged, original, graph.ty(result), &node.call.loc));
                }
                continue;
            }
        }
        let call = Call { loc: SourceLoc::default(), ..node.call.with_operands(|&operand| copier.copy_of(operand)) };
        let key = (call, graph.result_types(id));
        if let Some(&earlier) = seen.get(&key) {
            let results = node.call.tensor_results().zip(merged.nodes[earlier].call.tensor_results());
            results.for_each(|(&result, &equal)| copier.bind(result, equal));
            continue;
        }
        if let Some(result) = open_log_softmax(&mut merged, &key.0, &node.call.loc).filter(|_| !node.checkpointed) {
            node.call
                .tensor_results()
                .for_each(|&old| copier.bind(old, with_type(&mut merged, result, graph.ty(old), &node.call.loc)));
            continue;
        }
        // Reading a tensor only for its type would make the backward save it, or save what is cheap to make.
        let template = template(graph, id).map(|template| push_zeros(&mut merged, graph.ty(template), &node.call.loc));
        let copy = copier.node(&mut merged, id);
        if let Some(zeros) = template {
            merged.nodes[copy].call.args[0] = Arg::Tensor(zeros);
        }
        merged.nodes[copy].derivative = None;
        merged.nodes[copy].stale.clear();
        merged.nodes[copy].altered.clear();
        if node.call.effect != Effect::Ordered {
            seen.insert(key, copy);
        }
    }
    copier.finish(&mut merged);
    (merged, copier)
}

/// A log-softmax of widened logits, step by step. The partitioner can then save the narrow logits and two numbers a
/// row, which are half the size of the result.
fn open_log_softmax(graph: &mut Graph, call: &Call<Value>, loc: &SourceLoc) -> Option<Value> {
    let (aten::_log_softmax, [Arg::Tensor(x), dim, _]) = (call.op, &call.args[..]) else { return None };
    if graph.ty(*x).dtype != DType::F32 || graph.ty(*x).numel() == 0 || !is_widened(graph, *x) {
        return None;
    }
    let mut apply = |op, x, rest: &[Arg<Value>]| emit(graph, op, [&[Arg::Tensor(x)], rest].concat(), loc).ok();
    let along_row = [Arg::List(vec![dim.clone()]), Arg::Scalar(true.into())];
    let peak = apply(aten::amax, *x, &along_row)?;
    let shifted = apply(aten::sub::Tensor, *x, &[Arg::Tensor(peak)])?;
    let exponentials = apply(aten::exp, shifted, &[])?;
    let sum = apply(aten::sum::dim_IntList, exponentials, &along_row)?;
    let logarithm = apply(aten::log, sum, &[])?;
    apply(aten::sub::Tensor, shifted, &[Arg::Tensor(logarithm)])
}

/// Whether `value` follows from half precision by a cast and a few views or elementwise steps, such as a soft cap.
fn is_widened(graph: &Graph, value: Value) -> bool {
    const MOST_STEPS: usize = 12;
    let source = |&value: &Value| {
        let node = graph.values[value].node?;
        let call = &graph.nodes[node].call;
        let is_step = firesteel_ops::facts(call.op).shares_memory() || firesteel_ops::is_elementwise(graph, node);
        let is_as_large = |operand: &Value| graph.ty(*operand).numel().hint() >= graph.ty(value).numel().hint();
        call.operands().into_iter().copied().find(is_as_large).filter(|_| is_step)
    };
    let is_half = |value| matches!(graph.ty(value).dtype, DType::BF16 | DType::F16);
    std::iter::successors(Some(value), source).take(MOST_STEPS).any(is_half)
}

/// For each result, an operand that it equals if the two have the same type.
fn equal_operands(call: &Call<Value>) -> Option<Vec<Value>> {
    let is_one = |arg: &Arg<Value>| matches!(arg, Arg::Scalar(n) if n.as_const().is_some_and(|n| n.to_f64() == 1.0));
    let first = || Some(vec![**call.operands().first()?]);
    match call.op {
        builtin::custom => Some(call.operands().into_iter().copied().collect()),
        builtin::graft | aten::alias | aten::detach | aten::clone | aten::view | aten::_unsafe_view | aten::expand => {
            first()
        }
        aten::mul::Tensor | aten::mul::Scalar | aten::div::Tensor | aten::div::Scalar => match call.args.as_slice() {
            [Arg::Tensor(operand), factor] if is_one(factor) => Some(vec![*operand]),
            _ => None,
        },
        _ => None,
    }
}

/// The first argument of a node that our kernels run without reading that argument's elements.
fn template(graph: &Graph, node: NodeId) -> Option<Value> {
    let call = &graph.nodes[node].call;

    let &Arg::Tensor(template) = call.args.first()? else { return None };
    let ignores_it = firesteel_ops::facts(call.op).takes_template;
    (ignores_it && graph.ty(template).is_addressable() && firesteel_ops::is_native(graph, node)).then_some(template)
}

pub fn push_zeros(graph: &mut Graph, ty: &TensorType, loc: &SourceLoc) -> Value {
    let args = vec![Arg::sizes(&ty.sizes), Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device)];
    let ty = TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone());
    graph.push_one(Call::new(aten::zeros, args, loc.clone()), ty)
}

/// `value` under the strides of `ty`.
pub fn with_type(graph: &mut Graph, value: Value, ty: &TensorType, loc: &SourceLoc) -> Value {
    let own = graph.ty(value);
    if own.opaque || ty.opaque || own.has_strides(&ty.strides) {
        return value;
    }
    push_copy(graph, value, ty.clone(), loc.clone())
}

pub fn push_copy(graph: &mut Graph, value: Value, ty: TensorType, loc: SourceLoc) -> Value {
    graph.push_one(Call::new(aten::clone, vec![Arg::Tensor(value), Arg::None], loc), ty)
}

/// The graph without the nodes that neither have an effect nor lead to a result.
pub fn prune(graph: &Graph) -> Graph {
    let results = graph.outputs.iter().copied().chain(graph.overwrites.iter().map(|&(_, value)| value));
    let live = live_nodes(graph, results, |node| graph.nodes[node].call.effect != Effect::Pure);
    let (mut copier, mut pruned) = Copier::with_inputs(graph);
    for id in graph.nodes.keys().filter(|&id| live.contains(id)) {
        copier.node(&mut pruned, id);
    }
    copier.finish(&mut pruned);
    pruned
}

/// The nodes that `must_run`, those that define `results`, and the ancestors of both.
pub fn live_nodes(
    graph: &Graph,
    results: impl IntoIterator<Item = Value>,
    must_run: impl Fn(NodeId) -> bool,
) -> EntitySet<NodeId> {
    let mut live = EntitySet::new();
    live.extend(results.into_iter().filter_map(|value| graph.values[value].node));
    for (id, node) in graph.nodes.iter().rev() {
        if live.contains(id) || must_run(id) {
            live.insert(id);
            live.extend(node.call.operands().into_iter().filter_map(|&operand| graph.values[operand].node));
        }
    }
    live
}
