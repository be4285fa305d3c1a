//! Runs the stages as every front end does: each is timed, logged and, in a debug build, verified.
//!
//! A front end calls [`functionalize`], prepares the graph for autograd as it sees fit, and takes each graph that is to
//! run through [`lower`] and [`schedule`].

use std::time::Instant;

use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;
use firesteel_ir::{BrokenIr, CompileError, prim};
use firesteel_rewrite::Hidden;
use firesteel_target::Target;
use firesteel_text::Stage;

pub fn stage<T>(name: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    tracing::info!("{name} took {:.1?}", start.elapsed());
    result
}

pub fn log(name: &str, stage: &impl Stage) {
    tracing::debug!("{name}:\n{}", firesteel_text::print(stage));
}

/// Checks a graph, in a debug build.
pub fn verify(graph: &Graph) -> Result<(), BrokenIr> {
    if cfg!(debug_assertions) { firesteel_ops::verify(graph) } else { Ok(()) }
}

pub fn functionalize(trace: &Trace) -> Result<(Graph, Boundary), CompileError> {
    log("trace", trace);
    let pure = stage("functionalize", || firesteel_functionalize::functionalize(trace))?;
    log("pure graph", &pure);
    verify(&pure.0)?;
    Ok(pure)
}

/// Chooses layouts, and lowers the result. `name` is for the log.
pub fn lower(name: &str, graph: &Graph, hidden: Hidden, target: &Target) -> Result<prim::Graph, CompileError> {
    let suited = firesteel_rewrite::assign_layouts(graph, hidden, target);
    let graph = suited.as_ref().unwrap_or(graph);
    log(name, graph);
    verify(graph)?;
    let primitives = stage("lower", || firesteel_rewrite::lower(graph, target))?;
    log("primitives", &primitives);
    if cfg!(debug_assertions) {
        primitives.verify()?;
    }
    Ok(primitives)
}

/// The program may overwrite the inputs at the positions `donated`.
pub fn schedule(primitives: &prim::Graph, donated: &[usize]) -> Result<Program, CompileError> {
    let program = stage("schedule", || firesteel_schedule::schedule_donating(primitives, donated))?;
    log("program", &program);
    Ok(program)
}
