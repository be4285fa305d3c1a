//! Holds the types that a text claims to the operators' rules, which the parser does not know.

use std::sync::Arc;

use firesteel_ir::graph::Graph;
use firesteel_ir::trace::{Statement, Trace};
use firesteel_ir::{BrokenIr, SourceLine, SourceLoc};
use firesteel_text::{Any, ParseError, error_in_statement};

pub fn parse(text: &str) -> Result<Any, ParseError> {
    let stage = Any::parse(text)?;
    let mistyped = match &stage {
        Any::Trace(trace) => in_trace(trace),
        Any::Graph(graph) | Any::Bounded(graph, _) => {
            in_graph(graph).map(|(node, problem)| (node.map(|node| graph.inputs.len() + node), problem))
        }
        Any::Primitives(_) | Any::Kernel(_) | Any::Program(_) => None,
    };
    match mistyped {
        Some((position, problem)) => Err(error_in_statement(text, position.unwrap_or(usize::MAX), problem)),
        None => Ok(stage),
    }
}

/// The position of the node at fault, if the verifier names its result, and the problem.
fn in_graph(graph: &Graph) -> Option<(Option<usize>, String)> {
    let BrokenIr(problem) = firesteel_ops::verify(graph).err()?;
    // A derivative numbers its values anew.
    let bodies = graph.nodes.values().map(|node| node.derivative.as_ref().map(|derivative| &derivative.body));
    if let Some((node, inner)) = bodies.enumerate().find_map(|(at, body)| Some((at, in_graph(body?)?.1))) {
        return Some((Some(node), format!("in its derivative, {inner}")));
    }
    let (name, rest) = problem.split_once(' ').unwrap_or_default();
    let value = graph.values.iter().find(|(value, _)| value.to_string() == name);
    // The text may have another name for it.
    Some(match value.and_then(|(_, info)| info.node) {
        Some(node) => (Some(node.as_u32() as usize), format!("the result {rest}")),
        None => (None, problem),
    })
}

/// Checks its pure graph. Each statement's position goes along in the place of its line.
fn in_trace(trace: &Trace) -> Option<(Option<usize>, String)> {
    let mut numbered = trace.clone();
    for (statement, line) in numbered.statements.iter_mut().zip(trace.arguments.len() as u32..) {
        let (file, function, code) = Default::default();
        let (Statement::Compute { call, .. } | Statement::View { call, .. }) = statement else { continue };
        call.loc = SourceLoc(Some(Arc::new(SourceLine { file, line, function, code })));
    }
    // What the pass refuses is no fault of the text.
    let (graph, _) = firesteel_functionalize::functionalize(&numbered).ok()?;
    let (node, problem) = in_graph(&graph)?;
    let loc = node.and_then(|node| graph.nodes.values().nth(node)?.call.loc.0.as_ref());
    Some((loc.filter(|at| at.file.is_empty()).map(|at| at.line as usize), problem))
}
