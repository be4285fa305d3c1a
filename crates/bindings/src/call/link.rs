//! Sets the driver up for this process, links the programs that it gives, and counts them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use firesteel_driver::{Driver, Error, lock};
use firesteel_ir::OpId;
use firesteel_ir::program::{Program, Step};
use firesteel_ir::structured::{Operation, Structured};
use pyo3::prelude::*;

use crate::convert::{InternalError, Raise};
use crate::host::{self, Replay, Runner};
use crate::watch::Observer;

/// The driver for this machine and this torch, which shows its work to this thread's observer.
pub fn driver(py: Python<'_>) -> PyResult<Driver<'_>> {
    Ok(Driver {
        observer: Observer::current().for_driver(py),
        dropout_probe: Some(Box::new(move |graph| host::fuses_dropout(py, graph).map_err(front_end))),
        attention_probe: Some(Box::new(move |graph| host::tiles_attention(py, graph).map_err(front_end))),
        ..Driver::new(host::target()?)
    })
}

/// Carries an exception through the driver.
pub fn front_end(error: PyErr) -> Error {
    Error::FrontEnd(Box::new(error))
}

impl Raise for Error {
    fn raise(self) -> PyErr {
        match self {
            Self::Compile(error) => error.raise(),
            Self::FrontEnd(error) => {
                error.downcast().map_or_else(|it| InternalError::new_err(it.to_string()), |it| *it)
            }
        }
    }
}

/// With `replay`, a program that suits it runs as a CUDA graph.
pub fn link(py: Python<'_>, driver: &Driver<'_>, program: Program, replay: Replay) -> PyResult<Runner> {
    lock(&CENSUS).count(&program);
    driver.timed("emit", || Runner::load(py, program, replay))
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
        self.count_steps(program);
    }

    fn count_steps(&mut self, program: &Program) {
        program.bodies().for_each(|body| self.count_steps(body));
        for step in &program.steps {
            self.launches += usize::from(step.launch().is_some());
            let call = match step {
                Step::Routine(routine) => match &routine.structured {
                    // A scan or a sort is ours on any CPU. Whether another routine is depends on the processor.
                    Structured { op: Operation::Scan(_) | Operation::Sort(_) | Operation::Tiled(_), .. } => continue,
                    Structured { call, .. } => call,
                },
                Step::Call(call) | Step::Start { call, .. } if !call.has_regions() => call,
                _ => continue,
            };
            *self.library_calls.entry(call.op).or_default() += 1;
        }
    }
}

/// For tests: the programs compiled since the last call, their kernel launches, and their library calls by operator.
#[pyfunction]
pub fn _census() -> (usize, usize, BTreeMap<String, usize>) {
    let empty = Census { programs: 0, launches: 0, library_calls: BTreeMap::new() };
    let census = std::mem::replace(&mut *lock(&CENSUS), empty);
    let calls = census.library_calls.into_iter().map(|(op, count)| (op.to_string(), count));
    (census.programs, census.launches, calls.collect())
}
