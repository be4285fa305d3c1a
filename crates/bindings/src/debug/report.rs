//! A profile that Python fills, and reports as dictionaries.

use std::num::NonZeroU32;
use std::sync::{Mutex, MutexGuard, PoisonError};

use firesteel_debug::report::{self, EagerMemory, Error, Host, Loaded, Report};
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

    fn add_graph(&self, facts: &Bound<'_, PyAny>) -> PyResult<usize> {
        let graph = depythonize(facts)?;
        Ok(self.lock().add_graph(graph))
    }

    fn add_program(
        &self,
        graph: usize,
        role: String,
        layouts: &Stage,
        program: &Stage,
        decisions: Option<&Decisions>,
    ) -> PyResult<usize> {
        let decisions = decisions.map_or_else(Vec::new, |decisions| decisions.0.clone());
        let loaded = Loaded { role, graph: layouts.graph()?.clone(), program: program.program()?.clone(), decisions };
        Ok(self.lock().add_program(graph, loaded))
    }

    fn graph_count(&self) -> usize {
        self.lock().graph_count()
    }

    fn took(&self, graph: Option<usize>, stage: &str, seconds: f64) {
        self.lock().took(graph, stage, seconds);
    }

    fn fell_back(&self, graph: usize, why: String) {
        self.lock().fell_back(graph, why);
    }

    fn measured_eager(&self, graph: usize, forward: Vec<i64>, backward: Vec<i64>, gradients: i64) {
        self.lock().measured_eager(graph, EagerMemory { forward, backward, gradients });
    }

    fn begin_iteration(&self) {
        self.lock().begin_iteration();
    }

    fn calling(&self, graph: usize, may_begin: bool) {
        self.lock().calling(graph, may_begin);
    }

    fn wants_run(&self, program: usize) -> bool {
        self.lock().wants_run(program)
    }

    fn ran(&self, program: usize, run: &Run) {
        self.lock().ran(program, run.0.clone());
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
