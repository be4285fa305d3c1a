//! Drives the later stages, from a pure graph to a loaded program, and counts what they make.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use firesteel_ir::OpId;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Program, Step};
use firesteel_rewrite::Hidden;
use pyo3::prelude::*;

use crate::convert::Raise;
use crate::host::Runner;
use crate::watch;

pub fn stage<T>(name: &str, work: impl FnOnce() -> T) -> T {
    watch::timed(name, || firesteel_driver::stage(name, work))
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
    let replaced = watch::show(name, graph)?;
    let graph = replaced.as_ref().unwrap_or(graph);
    watch::laid_out(graph, hidden)?;
    let target = crate::host::target()?.with_fused_dropout(crate::host::fuses_dropout(py, graph)?);
    let primitives = watch::timed("lower", || firesteel_driver::lower(name, graph, hidden, &target));
    let primitives = watch::pass("primitives", primitives.map_err(Raise::raise)?)?;
    let program = watch::timed("schedule", || firesteel_driver::schedule(&primitives, donated));
    let program = watch::pass("program", program.map_err(Raise::raise)?)?;
    CENSUS.lock().unwrap_or_else(PoisonError::into_inner).count(&program);
    stage("emit", || Runner::load(py, program, replay))
}

/// What this process has compiled.
struct Census {
    programs: usize,
    launches: usize,
    library_calls: BTreeMap<OpId, usize>,
}

static CENSUS: Mutex<Census> = Mutex::new(Census { programs: 0, launches: 0, library_calls: BTreeMap::new() });

impl Census {
    fn count(&mut self, program: &Program) {
        self.programs += 1;
        for step in &program.steps {
            match step {
                Step::Launch(_) => self.launches += 1,
                Step::Call(call) | Step::Start { call, .. } => *self.library_calls.entry(call.op).or_default() += 1,
                Step::Allocate(_) | Step::Reuse { .. } | Step::Release(_) | Step::Batch(_) | Step::Wait(_) => {}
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
