//! A profile that a session fills, and reports as dictionaries.

use std::mem::take;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use firesteel_autograd::Decision;
use firesteel_debug::report::{self, EagerMemory, Error, Host, Loaded, Report};
use firesteel_driver::lock;
use firesteel_ir::BrokenIr;
use firesteel_target::Target;
use pyo3::prelude::*;
use pythonize::{depythonize, pythonize};

use crate::convert::{Raise, catch_panic};
use crate::watch::{Decisions, Run, Stage};

/// A [`report::Profile`], which says what each method does.
#[pyclass(frozen, module = "firesteel._core")]
#[derive(Default)]
pub struct Profile(Mutex<report::Profile>);

impl Profile {
    /// No Python may run while it is held.
    fn lock(&self) -> MutexGuard<'_, report::Profile> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Profile {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// `facts` are the fields of the graph's report that Dynamo knows.
    fn add_graph(this: Py<Self>, facts: &Bound<'_, PyAny>) -> PyResult<GraphProfile> {
        let graph = depythonize(facts)?;
        let number = this.get().lock().add_graph(graph);
        let (next, since, is_in_backward) = (Mutex::default(), Mutex::new(Instant::now()), false.into());
        Ok(GraphProfile { profile: this, number, next, since, is_in_backward })
    }

    fn graph_count(&self) -> usize {
        self.lock().graph_count()
    }

    fn dynamo_took(&self, seconds: f64) {
        self.lock().took(None, "dynamo", seconds);
    }

    fn compared(&self, comparison: &Bound<'_, PyAny>) -> PyResult<()> {
        let comparison = depythonize(comparison)?;
        self.lock().compared(None, comparison);
        Ok(())
    }

    fn set_paused(&self, is_paused: bool) {
        self.lock().set_paused(is_paused);
    }

    fn begin_iteration(&self) {
        self.lock().begin_iteration();
    }

    fn has_backward(&self) -> bool {
        self.lock().has_backward()
    }

    fn report<'py>(&self, facts: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, known, profile) = (facts.py(), depythonize(facts)?, self.lock().clone());
        let report = catch_panic(|| profile.report(known, &Process(py)).map_err(raise))?;
        Ok(pythonize(py, &report)?)
    }
}

/// One graph's part of a [`Profile`]. It is the [observer](crate::watch) of that graph's compiles and runs.
#[pyclass(frozen, module = "firesteel._core")]
pub struct GraphProfile {
    profile: Py<Profile>,
    number: usize,
    next: Mutex<Stages>,
    /// When a recording may have begun.
    since: Mutex<Instant>,
    /// Whether what is compiled as a forward now is the backward of a graph on wrapper subclasses.
    is_in_backward: AtomicBool,
}

/// What has led to a program that is not loaded yet.
#[derive(Default)]
struct Stages {
    role: Option<String>,
    layouts: Option<Py<Stage>>,
    program: Option<Py<Stage>>,
    decisions: Vec<Decision>,
}

impl GraphProfile {
    fn whole(&self) -> MutexGuard<'_, report::Profile> {
        self.profile.get().lock()
    }
}

#[pymethods]
impl GraphProfile {
    fn made<'py>(&self, name: &str, stage: Bound<'py, Stage>) -> Bound<'py, Stage> {
        let mut next = lock(&self.next);
        match name {
            "trace" => self.took("record", lock(&self.since).elapsed().as_secs_f64()),
            "forward" | "backward" | "recall" => next.role = Some(name.to_owned()),
            "layouts" => next.layouts = Some(stage.clone().unbind()),
            "program" => next.program = Some(stage.clone().unbind()),
            _ => {}
        }
        stage
    }

    fn took(&self, stage: &str, seconds: f64) {
        self.whole().took(Some(self.number), stage, seconds);
    }

    fn decided(&self, decisions: &Decisions) {
        lock(&self.next).decisions.clone_from(&decisions.0);
    }

    fn loaded(&self) -> PyResult<usize> {
        let Stages { role, layouts: Some(layouts), program: Some(program), decisions } = take(&mut *lock(&self.next))
        else {
            return Err(BrokenIr("a program is loaded that was not seen to be compiled".into()).raise());
        };
        let (graph, program) = (layouts.get().graph()?.clone(), program.get().program()?.clone());
        let role = if self.is_in_backward.load(Ordering::Relaxed) { Some("backward".to_owned()) } else { role };
        let loaded = Loaded { role: role.unwrap_or_else(|| "forward".to_owned()), graph, program, decisions };
        Ok(self.whole().add_program(self.number, loaded))
    }

    fn is_listening(&self, program: usize) -> bool {
        self.whole().wants_run(program)
    }

    fn stand_in(&self, _program: usize) {}

    fn ran(&self, program: usize, run: &Run) {
        self.whole().ran(program, run.0.clone());
        *lock(&self.since) = Instant::now();
    }

    fn calling(&self, may_begin_iteration: bool) {
        self.whole().calling(self.number, may_begin_iteration);
        *lock(&self.since) = Instant::now();
    }

    fn set_in_backward(&self, is_in_backward: bool) {
        self.is_in_backward.store(is_in_backward, Ordering::Relaxed);
        *lock(&self.since) = Instant::now();
    }

    fn called(&self, seconds: f64) {
        self.whole().called(self.number, seconds);
    }

    fn fell_back(&self, why: String) {
        self.whole().fell_back(self.number, why);
    }

    fn compared(&self, comparison: &Bound<'_, PyAny>) -> PyResult<()> {
        let comparison = depythonize(comparison)?;
        self.whole().compared(Some(self.number), comparison);
        *lock(&self.since) = Instant::now();
        Ok(())
    }

    fn measured_eager(&self, forward: Vec<i64>, backward: Vec<i64>, gradients: i64) {
        self.whole().measured_eager(self.number, EagerMemory { forward, backward, gradients });
        *lock(&self.since) = Instant::now();
    }
}

#[pyfunction]
pub fn summary(report: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(depythonize::<Report>(report)?.to_string())
}

#[pyfunction]
pub fn page(report: &Bound<'_, PyAny>) -> PyResult<String> {
    catch_panic(|| depythonize::<Report>(report)?.page().map_err(raise))
}

/// For tests: the text form of a program's kernel, the name of its target, and its code for that, if any.
#[pyfunction]
pub fn kernel_code(py: Python<'_>, program: &Stage, index: usize) -> PyResult<(String, String, Option<String>)> {
    let code = catch_panic(|| report::kernel_code(program.program()?, index, &Process(py)).map_err(raise))?;
    Ok((code.loops, code.target, code.code))
}

fn raise(error: Error) -> PyErr {
    error.downcast::<PyErr>().map_or_else(|other| BrokenIr(other.to_string()).raise(), |own| *own)
}

const LIMITS: &str = "firesteel._debug.explain.limits";

struct Process<'py>(Python<'py>);

impl Host for Process<'_> {
    fn target(&self) -> Result<Target, Error> {
        Ok(crate::host::target()?)
    }

    fn multiprocessors(&self, gpu: u8) -> Result<NonZeroU32, Error> {
        let properties = self.0.import("torch.cuda")?.call_method1("get_device_properties", (gpu,))?;
        Ok(properties.getattr("multi_processor_count")?.extract()?)
    }

    fn copy_rate(&self, device: &str, bytes: i64, threads: usize) -> Result<f64, Error> {
        Ok(self.0.import(LIMITS)?.call_method1("copy_rate", (device, bytes, threads))?.extract()?)
    }

    fn matmul_rate(&self, device: &str, dtype: &str, threads: usize) -> Result<f64, Error> {
        Ok(self.0.import(LIMITS)?.call_method1("matmul_rate", (device, dtype, threads))?.extract()?)
    }

    fn source(&self, file: &str) -> Result<Vec<String>, Error> {
        Ok(self.0.import("linecache")?.call_method1("getlines", (file,))?.extract()?)
    }
}
