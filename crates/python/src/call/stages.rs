//! Drives the later stages, from a pure graph to a loaded program, and logs each one's result and time.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{BrokenIr, CompileError};
use firesteel_ops::Hidden;
use firesteel_text::Stage;
use pyo3::prelude::*;

use crate::convert::Raise;
use crate::host::Runner;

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

/// The program may overwrite the inputs at the positions `donated`.
pub fn load(
    py: Python<'_>,
    name: &str,
    graph: &Graph,
    hidden: Hidden,
    donated: &[usize],
    replay: bool,
) -> PyResult<Runner> {
    let suited = firesteel_ops::suit_gpu_libraries(graph, hidden);
    let program = schedule(name, suited.as_ref().unwrap_or(graph), donated).map_err(Raise::raise)?;
    log("program", &program);
    CENSUS.lock().unwrap_or_else(PoisonError::into_inner).count(&program);
    stage("emit", || Runner::load(py, program, replay))
}

fn schedule(name: &str, graph: &Graph, donated: &[usize]) -> Result<Program, CompileError> {
    log(name, graph);
    verify(graph)?;
    let primitives = stage("lower", || firesteel_ops::lower_widening(graph, firesteel_dense::slow_dtypes()))?;
    log("primitives", &primitives);
    if cfg!(debug_assertions) {
        primitives.verify()?;
    }
    stage("schedule", || firesteel_schedule::schedule_donating(&primitives, donated))
}

/// What this process has compiled.
struct Census {
    programs: usize,
    launches: usize,
    library_calls: BTreeMap<Arc<str>, usize>,
}

static CENSUS: Mutex<Census> = Mutex::new(Census { programs: 0, launches: 0, library_calls: BTreeMap::new() });

impl Census {
    fn count(&mut self, program: &Program) {
        self.programs += 1;
        for step in &program.steps {
            match step {
                Step::Launch(_) => self.launches += 1,
                Step::Call(call) => *self.library_calls.entry(call.op.clone()).or_default() += 1,
                Step::Allocate(_) | Step::Reuse { .. } | Step::Release(_) => {}
            }
        }
    }
}

/// For tests: the programs compiled since the last call, their kernel launches, and their library calls by operator.
#[pyfunction]
pub fn _census() -> (usize, usize, BTreeMap<String, usize>) {
    let empty = Census { programs: 0, launches: 0, library_calls: BTreeMap::new() };
    let census = std::mem::replace(&mut *CENSUS.lock().unwrap_or_else(PoisonError::into_inner), empty);
    let calls = census.library_calls.into_iter().map(|(op, count)| (op.to_string(), count));
    (census.programs, census.launches, calls.collect())
}
