//! Makes each region give what its backward will read, as further results: its *residuals*. A loop stacks them.
//!
//! They are results like any other, so the graph around the region saves them or runs the region again, and a gradient of
//! a higher order reaches them as a further tangent. The [pullback](crate::differentiate::pullback) computes the rest from them.

use firesteel_ir::graph::{Graph, Value, ValueInfo};
use firesteel_ir::{Arg, Bindings, Call, CompileError, Control, Flow, Outcome, Region, SourceLoc, aten};
use firesteel_ops::Cost;
use firesteel_target::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::differentiate::Joint;
use crate::differentiate::pullback::differentiate_body;
use crate::differentiate::recompute::lacking;
use crate::partition::{Demand, Partitioner, read_by_libraries};

/// Adds results to the calls that hold regions and pass gradients on. Every value keeps its name.
pub fn add_residuals(graph: &mut Graph, target: &Target) -> Result<(), CompileError> {
    let mut invoked = FxHashMap::default();
    for id in graph.nodes.keys() {
        let call = &graph.nodes[id].call;
        let passes_gradients = || call.tensor_results().any(|&result| graph.values[result].requires_grad);
        let Some(Control { flow, operands, residuals: 0 }) = Control::of(call).filter(|_| passes_gradients()) else {
            continue;
        };
        let flow = extend(flow, &mut invoked, target).map_err(|error| error.at(&call.loc))?;
        let (own, rows) = (call.tensor_results().count(), flow.rows(call));
        let bodies = flow.regions().map(Region::get::<Graph>).collect::<Result<Vec<_>, _>>()?;
        let mut results = call.results.clone();
        for at in own..bodies[0].outputs.len() {
            let row = bodies[0].ty(bodies[0].outputs[at]);
            let ty = rows.clone().map_or_else(|| row.densified(), |rows| row.stacked(rows));
            let requires_grad = bodies.iter().any(|body| body.values[body.outputs[at]].requires_grad);
            results.insert(at, Outcome::Tensor(graph.values.push(ValueInfo { ty, node: Some(id), requires_grad })));
        }
        let (call, residuals) = (&mut graph.nodes[id].call, bodies[0].outputs.len() - own);
        *call =
            Call { results, effect: call.effect, ..Control { flow, operands, residuals }.into_call(call.loc.clone()) };
    }
    Ok(())
}

fn extend(
    flow: Flow<Value>,
    invoked: &mut FxHashMap<Region, Region>,
    target: &Target,
) -> Result<Flow<Value>, CompileError> {
    Ok(match flow {
        Flow::Invoke(body) => {
            if !invoked.contains_key(&body) {
                invoked.insert(body.clone(), Region::new(with_residuals(body.get()?, Lent::SavedByEager, target)?));
            }
            Flow::Invoke(invoked[&body].clone())
        }
        Flow::Loop(body, looping) => Flow::Loop(
            Region::new(with_residuals(body.get()?, Lent::InLoop { carried: looping.carried }, target)?),
            looping,
        ),
        Flow::If { predicate, then, otherwise } => {
            let own = then.body().output_count();
            let mut then = with_residuals(then.get()?, Lent::All, target)?;
            let mut otherwise = with_residuals(otherwise.get()?, Lent::All, target)?;
            let (first, second) = (then.outputs[own..].to_vec(), otherwise.outputs.split_off(own));
            first.iter().for_each(|&residual| give_blank(&mut otherwise, &then, residual));
            second.iter().for_each(|&residual| give_blank(&mut then, &otherwise, residual));
            otherwise.outputs.extend(second);
            Flow::If { predicate, then: Region::new(then), otherwise: Region::new(otherwise) }
        }
    })
}

/// Has `branch` give memory that nothing touches in the place of a residual of the `other`.
fn give_blank(branch: &mut Graph, other: &Graph, residual: Value) {
    let ty = other.ty(residual).densified();
    let args =
        vec![Arg::sizes(&ty.sizes), Arg::sizes(&ty.strides), Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device)];
    let blank = branch.push_one(Call::new(aten::empty_strided, args, SourceLoc::default()), ty);
    branch.outputs.push(blank);
}

/// The inputs of a body that its backward may read from the operands themselves.
#[derive(Clone, Copy)]
enum Lent {
    /// Eager's `cond` saves every operand.
    All,
    /// Those that the body's operators save. The program may overwrite any other.
    SavedByEager,
    /// Those, and the ones that get gradients, or a cast of a weight would be saved in every turn. None that is carried.
    InLoop { carried: usize },
}

fn with_residuals(body: &Graph, lent: Lent, target: &Target) -> Result<Graph, CompileError> {
    let mut body = body.clone();
    add_residuals(&mut body, target)?;
    let joint = widest_joint(&body)?;
    let saved: FxHashSet<Value> = joint.needed.iter().filter_map(|&value| viewed_input(&body, value)).collect();
    let is_lent = |&(at, input): &(usize, &Value)| match lent {
        Lent::All => true,
        Lent::SavedByEager => saved.contains(input),
        Lent::InLoop { carried } => at >= carried && (saved.contains(input) || body.values[*input].requires_grad),
    };
    let mut held: FxHashSet<Value> = body.inputs.iter().enumerate().filter(is_lent).map(|(_, &input)| input).collect();
    let cost = |node| joint.backward.binary_search(&node).is_ok().then(|| firesteel_ops::cost(&joint.graph, node));
    let in_memory = read_by_libraries(&joint.graph, cost);
    let demand = Demand {
        in_memory: joint.needed.iter().copied().filter(|&value| in_memory.contains(value)).collect(),
        compared: joint.compared(),
        borrowed: held.clone(),
        needed: joint.needed,
    };
    let cut = Partitioner::new(&body, &Bindings::default(), target).cut(&body, &demand);
    let mut residuals = lacking(&body, &demand.needed, |value| held.contains(&value), &cut)?;
    while !residuals.is_empty() {
        held.extend(&residuals);
        body.outputs.extend(residuals);
        // A gradient of a residual may take a path that no other takes.
        residuals = lacking(&body, &widest_joint(&body)?.needed, |value| held.contains(&value), &[])?;
    }
    Ok(body)
}

fn widest_joint(body: &Graph) -> Result<Joint, CompileError> {
    let flows = |value: &Value| body.values[*value].requires_grad;
    let seeds: Vec<_> = body.outputs.iter().copied().filter(flows).map(|it| (it, body.ty(it).densified())).collect();
    differentiate_body(body, &seeds, &body.inputs.iter().copied().filter(flows).collect::<Vec<_>>())
}

fn viewed_input(body: &Graph, mut value: Value) -> Option<Value> {
    while let Some(node) = body.values[value].node {
        value = **body.nodes[node].call.operands().first().filter(|_| firesteel_ops::cost(body, node) == Cost::View)?;
    }
    Some(value)
}
