//! Runs the stages as every front end does: each is timed, logged and, in a debug build, verified.
//!
//! A front end calls [`functionalize`], prepares the graph for autograd as it sees fit, and takes each graph that is to
//! run through [`lower`] and [`schedule`].

use std::time::Instant;

use firesteel_cpu::Isa;
use firesteel_cpu_linalg::convolution::Convolver;
use firesteel_cpu_linalg::{library_is_tuned, slow_dtypes};
use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;
use firesteel_ir::{BrokenIr, CompileError, prim};
use firesteel_ops::{Hidden, Machine};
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

/// This machine, with the instruction set that it prefers.
pub fn machine(fuses_dropout: bool) -> Machine<'static> {
    machine_with(Isa::preferred(), fuses_dropout)
}

pub fn machine_with(isa: Isa, fuses_dropout: bool) -> Machine<'static> {
    let convolves = Convolver::new(isa).is_some();
    Machine { slow: slow_dtypes(), outruns_library: !library_is_tuned(), convolves, fuses_dropout, orders_zeros: false }
}

/// As [`lower_for`], for [`machine`].
pub fn lower(name: &str, graph: &Graph, hidden: Hidden, fuses_dropout: bool) -> Result<prim::Graph, CompileError> {
    lower_for(name, graph, hidden, machine(fuses_dropout))
}

/// Chooses layouts, and lowers the result. `name` is for the log.
pub fn lower_for(name: &str, graph: &Graph, hidden: Hidden, machine: Machine) -> Result<prim::Graph, CompileError> {
    let suited = firesteel_ops::assign_layouts(graph, hidden, machine);
    let graph = suited.as_ref().unwrap_or(graph);
    log(name, graph);
    verify(graph)?;
    let primitives = stage("lower", || firesteel_ops::lower_for(graph, machine))?;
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
