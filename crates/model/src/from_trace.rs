//! Makes a model of a recording. Gradients are taken here, so what is stored is only ever run forwards.

use std::path::Path;
use std::sync::Arc;

use firesteel_driver::Driver;
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::trace::{Statement, Trace};
use firesteel_ir::{
    Arg, Call, Commit, Compare, Device, Effect, Scalar, ScalarOp, Size, SourceLine, SourceLoc, TensorType, aten,
    builtin,
};
use firesteel_rewrite::{Copier, simplify};
use firesteel_target::Target;

use crate::container::Entry;
use crate::{Error, Model, Result, Signature, file};

pub struct Recorded {
    /// Its tensor arguments are the weights and then the inputs. Its outputs are the results, which are numbers or
    /// tensors of their own, and then the conditions on sizes that the recording has relied on.
    pub trace: Trace,
    /// How many of the weights are the recorder's literals, which the positions in `firesteel.gradients` do not count.
    pub literals: usize,
    pub weight_names: Vec<String>,
    pub signature: Signature,
    pub ranges: Vec<DimRange>,
}

/// The lengths that one dimension of an input may have.
pub struct DimRange {
    pub input: usize,
    pub dim: usize,
    pub least: i64,
    pub most: Option<i64>,
}

impl Model {
    /// It is read back from its text, so it is just what a later load gives.
    pub fn from_trace(recorded: Recorded) -> Result<Self> {
        let Recorded { mut trace, literals, weight_names, signature, ranges } = recorded;
        if !trace.rebound.is_empty() {
            return Err(Error::Unsupported("a model that changes the shape of an input cannot be exported".into()));
        }
        count_literals_in_gradients(&mut trace, literals);
        let mut conditions = range_conditions(&trace, weight_names.len(), &signature.names()?.0, &ranges)?;
        let relied_on = trace.outputs.split_off(signature.results.leaves()).into_iter();
        let relied_on = relied_on.filter_map(|it| if let Arg::Scalar(holds) = it { Some(holds) } else { None });
        for holds in relied_on.chain(trace.assumed.clone()).filter(|holds| *holds != Scalar::Bool(true)) {
            let message = format!("the model was exported only for sizes where {holds}");
            conditions.push((holds, message));
        }
        let results = trace.outputs.clone();
        trace.outputs.retain(|output| matches!(output, Arg::Tensor(_)));

        let driver = Driver::new(Target::PORTABLE);
        let (graph, boundary) = driver.functionalize(&trace)?;
        let graph = driver.values_graph(graph, &boundary, trace.outputs.len())?;
        let mut order: Vec<usize> = (0..graph.inputs.len()).collect();
        order[..weight_names.len()].sort_by_key(|&at| &weight_names[at]);
        let mut graph = rearranged(&graph, &order, conditions);
        return_numbers(&mut graph, &results);
        let graph = stripped(&graph)?;

        let weight = |(&at, &input): (&usize, &Value)| {
            let TensorType { dtype, sizes, .. } = graph.ty(input);
            Entry { name: weight_names[at].clone(), dtype: *dtype, sizes: sizes.iter().map(Size::hint).collect() }
        };
        let weights = order.iter().zip(&graph.inputs).take(weight_names.len()).map(weight).collect();
        file::parse(&signature.to_json(), &firesteel_text::print(&graph), weights)
    }
}

fn count_literals_in_gradients(trace: &mut Trace, literals: usize) {
    for statement in &mut trace.statements {
        if let Statement::Compute { call: Call { op: builtin::gradients, args, .. }, .. } = statement
            && let [_, Arg::List(positions)] = &mut args[..]
        {
            for position in positions {
                if let Arg::Scalar(Scalar::Int(at)) = position {
                    *at = &*at + literals as i64;
                }
            }
        }
    }
}

fn range_conditions(
    trace: &Trace,
    weights: usize,
    names: &[String],
    ranges: &[DimRange],
) -> Result<Vec<(Scalar, String)>> {
    let inputs = &Arg::tensors(&trace.arguments)[weights..];
    let at_most = |low: Scalar, high: Scalar| Scalar::apply(ScalarOp::Compare(Compare::Le), &[low, high]);
    let mut conditions: Vec<(Scalar, String)> = Vec::new();
    for &DimRange { input, dim, least, most } in ranges {
        let (size, name) = (&trace.tensors[*inputs[input]].ty.sizes[dim], &names[input]);
        if size.as_const().is_some() {
            let message = format!("dimension {dim} of {name} cannot be dynamic: an operator fixes it at {size}");
            return Err(Error::Unsupported(message));
        }
        let lower = at_most(least.into(), size.clone().into());
        let (holds, range) = match most {
            Some(most) => {
                let upper = at_most(size.clone().into(), most.into());
                (Scalar::apply(ScalarOp::And, &[lower, upper]), format!("from {least} to {most}"))
            }
            None if least > 0 => (lower, format!("at least {least}")),
            None => continue,
        };
        if conditions.iter().all(|(known, _)| *known != holds) {
            conditions.push((holds, format!("dimension {dim} of {name} must be {range}")));
        }
    }
    Ok(conditions)
}

/// The graph with contiguous inputs in that `order`, and with the conditions as its first nodes.
///
/// Its commits are left out, so a run that fails has written nothing.
fn rearranged(graph: &Graph, order: &[usize], conditions: Vec<(Scalar, String)>) -> Graph {
    let (mut copier, mut new, mut positions) = (Copier::new(graph), Graph::default(), vec![0; order.len()]);
    for (position, &at) in order.iter().enumerate() {
        let TensorType { dtype, device, sizes, .. } = graph.ty(graph.inputs[at]).clone();
        copier.input(&mut new, graph.inputs[at], TensorType::contiguous(dtype, device, sizes));
        positions[at] = position;
    }
    for (holds, message) in conditions {
        let args = vec![Arg::Scalar(holds), Arg::Str(message.into())];
        new.push(
            Call { effect: Effect::Ordered, ..Call::new(aten::_assert_scalar, args, SourceLoc(None)) },
            Vec::new(),
        );
    }
    for (id, _) in graph.nodes.iter().filter(|(_, node)| Commit::of(&node.call).is_none()) {
        copier.node(&mut new, id);
    }
    copier.finish(&mut new);
    new.overwrites.iter_mut().for_each(|(at, _)| *at = positions[*at]);
    new
}

/// Puts a tensor for each number of `results` among the outputs, which are its tensors.
fn return_numbers<T>(graph: &mut Graph, results: &[Arg<T>]) {
    for (at, result) in results.iter().enumerate() {
        let Arg::Scalar(number) = result else { continue };
        let (dtype, device) = (number.kind().dtype(), Device::Cpu);
        let args =
            vec![Arg::sizes(&[]), Arg::Scalar(number.clone()), Arg::DType(dtype), Arg::None, Arg::Device(device)];
        let ty = TensorType::contiguous(dtype, device, Vec::new());
        let output = graph.push_one(Call::new(aten::full, args, SourceLoc(None)), ty);
        graph.outputs.insert(at, output);
    }
}

/// Without dead code, what only autograd reads, and the folders of the machine that it was exported on.
fn stripped(graph: &Graph) -> Result<Graph> {
    let mut graph = simplify(graph).map_regions(stripped)?;
    graph.values.values_mut().for_each(|info| info.requires_grad = false);
    for node in graph.nodes.values_mut() {
        (node.checkpointed, node.call.through) = (false, Vec::new());
        node.call.loc.0 = node.call.loc.0.as_ref().map(|at| {
            let file = Path::new(&at.file).file_name().unwrap_or_default().to_string_lossy().into();
            Arc::new(SourceLine { file, line: at.line, function: String::new(), code: String::new() })
        });
    }
    Ok(graph)
}
