//! Moves a graph from the CPU, which is where every file has it, to a GPU.

use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Arg, Call, CompileError, Control, Device, Flow, Loop, Region, SourceLoc, TensorType, Trips, aten};
use firesteel_rewrite::Copier;

use crate::attention;

pub(crate) fn moved(graph: &Graph, device: Device) -> Result<Graph, CompileError> {
    attention::unfused(&retyped(graph, device)?, true)
}

fn retyped(graph: &Graph, device: Device) -> Result<Graph, CompileError> {
    let mut graph = graph.clone().map_regions(|body| retyped(body, device))?;
    graph.values.values_mut().for_each(|info| info.ty.device = device);
    for arg in graph.nodes.values_mut().flat_map(|node| &mut node.call.args) {
        if let Arg::Device(own) = arg {
            *own = device;
        }
    }
    if graph.has_regions() { with_predicates_on_host(&graph) } else { Ok(graph) }
}

/// The host decides which branch runs, and whether a loop goes on.
fn with_predicates_on_host(graph: &Graph) -> Result<Graph, CompileError> {
    let (mut copier, mut new) = Copier::with_inputs(graph);
    for (id, node) in &graph.nodes {
        let Some(mut control) = Control::of(&node.call.with_operands(|&operand| copier.copy_of(operand))) else {
            copier.node(&mut new, id);
            continue;
        };
        let loc = &node.call.loc;
        let is_while = matches!(control.flow, Flow::Loop(_, Loop { trips: Trips::While, .. }));
        match &mut control.flow {
            Flow::If { predicate, .. } => *predicate = on_host(&mut new, *predicate, loc),
            Flow::Loop(region, _) if is_while => {
                let mut body = region.get::<Graph>()?.clone();
                body.values[body.inputs[0]].ty.device = Device::Cpu;
                let proceeds = body.outputs[0];
                body.outputs[0] = on_host(&mut body, proceeds, loc);
                (*region, control.operands[0]) = (Region::new(body), on_host(&mut new, control.operands[0], loc));
            }
            Flow::Invoke(_) | Flow::Loop(..) => {}
        }
        let copy = copier.node(&mut new, id);
        new.nodes[copy].call.args = control.into_call(loc.clone()).args;
        if let Some(&proceeds) = new.nodes[copy].call.tensor_results().next().filter(|_| is_while) {
            new.values[proceeds].ty.device = Device::Cpu;
        }
    }
    copier.finish(&mut new);
    Ok(new)
}

fn on_host(graph: &mut Graph, value: Value, loc: &SourceLoc) -> Value {
    let ty = TensorType { device: Device::Cpu, ..graph.ty(value).clone() };
    let args = vec![Arg::Tensor(value), Arg::None, Arg::None, Arg::Device(Device::Cpu)];
    graph.push_one(Call::new(aten::_to_copy, args, loc.clone()), ty)
}
