//! Which values of a region's body its backward can compute again, and which it must be given.

use firesteel_ir::graph::{Graph, Node, NodeId, Value, ValueInfo};
use firesteel_ir::{Call, CompileError, Effect, Outcome, SourceLoc, Symbol, aten, builtin};
use rustc_hash::FxHashSet;

/// The nodes that bind symbols. A backward runs them again, as the symbols of a body end with it.
pub fn binders(body: &Graph) -> impl Iterator<Item = NodeId> {
    let binds = |node: &Node| node.call.results.iter().any(|result| matches!(result, Outcome::Symbol(_)));
    body.nodes.iter().filter(move |(_, node)| binds(node)).map(|(id, _)| id)
}

/// What must be saved, besides what `is_held`, for `needed` to be computed: values of the sorted `cut` where they serve.
pub fn lacking(
    body: &Graph,
    needed: &[Value],
    is_held: impl Fn(Value) -> bool,
    cut: &[Value],
) -> Result<Vec<Value>, CompileError> {
    let (mut pending, mut own_symbols) = (needed.to_vec(), Vec::<Symbol>::new());
    for call in binders(body).map(|id| &body.nodes[id].call) {
        if !may_run_twice(call) {
            return Err(unsupported("the gradient of a region in which one operator has an effect and gives a number"));
        }
        pending.extend(call.operands());
        own_symbols
            .extend(call.results.iter().filter_map(|it| if let Outcome::Symbol(it) = it { Some(it) } else { None }));
    }
    let has_one_type = |value: Value| {
        let mut symbols = Vec::new();
        body.ty(value).densified().collect_symbols(&mut symbols);
        !body.ty(value).opaque && !symbols.iter().any(|symbol| own_symbols.contains(symbol))
    };
    let (mut seen, mut saved) = (FxHashSet::default(), Vec::new());
    while let Some(value) = pending.pop() {
        if is_held(value) || !seen.insert(value) {
            continue;
        }
        let source = body.values[value].node.map(|id| &body.nodes[id].call);
        match source.filter(|call| may_run_twice(call) && keeps_history(body, call, value)) {
            Some(call) if cut.binary_search(&value).is_err() || !has_one_type(value) => pending.extend(call.operands()),
            _ if has_one_type(value) => saved.push(value),
            _ => return Err(unsupported("the gradient of a region that saves a tensor of changing size")),
        }
    }
    saved.sort();
    Ok(saved)
}

fn may_run_twice(call: &Call<Value>) -> bool {
    if call.effect != Effect::Ordered {
        return true;
    }
    if !call.has_regions() {
        return matches!(call.op, aten::_local_scalar_dense | aten::item | aten::_assert_scalar);
    }
    let body_may = |body: &Graph| body.nodes.values().all(|node| may_run_twice(&node.call));
    call.regions().all(|region| region.get().is_ok_and(body_may))
}

/// Whether running the call again, under `create_graph`, gives `result` the history that it had.
fn keeps_history(body: &Graph, call: &Call<Value>, result: Value) -> bool {
    let ValueInfo { ty, requires_grad, .. } = &body.values[result];
    let would_flow = (ty.dtype.is_float() || ty.dtype.is_foreign())
        && !firesteel_ops::facts(call.op).stops_gradient
        && call.operands().into_iter().any(|&operand| body.values[operand].requires_grad);
    would_flow == *requires_grad && !matches!(call.op, builtin::custom | builtin::graft)
}

pub fn unsupported(what: &str) -> CompileError {
    CompileError::Unsupported { message: format!("{what} is not compiled"), loc: SourceLoc::default() }
}
