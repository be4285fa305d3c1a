//! A finished trace as a Python object.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use firesteel_ir::trace::{Statement, Trace};
use firesteel_ir::{BrokenIr, CompileError, SourceLine, SourceLoc};
use firesteel_rewrite::Pattern;
use firesteel_text::Context;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::convert::{Object, Raise, catch_panic, each, host_object_from_py, host_object_to_py};

/// The fields of a [`SourceLine`].
type Line = (String, u32, String, String);
/// A trace's text, and its [`Context`].
type Pickled<'py> = (String, Vec<Object<'py>>, Vec<Line>);

/// A trace on its way from the recorder to the compiler.
#[pyclass(frozen, name = "Trace", module = "firesteel._core")]
pub struct RecordedTrace {
    trace: Mutex<Option<Trace>>,
    culprit: OnceLock<usize>,
}

impl RecordedTrace {
    pub fn of(trace: Trace) -> Self {
        Self { trace: Mutex::new(Some(trace)), culprit: OnceLock::new() }
    }

    /// Moves the trace out. Each is compiled once.
    pub fn take(&self) -> PyResult<Trace> {
        self.lock().take().ok_or_else(already_taken)
    }

    /// Notes the statement of `trace`, which was taken from here, that has caused `error`.
    pub fn blame(&self, trace: &Trace, error: &CompileError) {
        let (CompileError::Refused { loc, .. } | CompileError::Unsupported { loc, .. }) = error else { return };
        let SourceLoc(Some(line)) = loc else { return };
        // Each statement is read with a line of its own, which all that is made from it shares.
        let is_its = |statement: &Statement| statement.loc().0.as_ref().is_some_and(|own| Arc::ptr_eq(own, line));
        if let Some(position) = trace.statements.iter().position(is_its) {
            _ = self.culprit.set(position);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Trace>> {
        self.trace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl RecordedTrace {
    #[new]
    fn unpickle(text: &str, hosts: Vec<Object<'_>>, lines: Vec<Line>) -> PyResult<Self> {
        let line = |(file, line, function, code)| Arc::new(SourceLine { file, line, function, code });
        let hosts = hosts.iter().map(host_object_from_py).collect();
        let context = Context { hosts, lines: lines.into_iter().map(line).collect() };
        let parse = || firesteel_text::parse_with_context(text, &context);
        catch_panic(|| parse().map(Self::of).map_err(|error| BrokenIr(error.to_string()).raise()))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyType>, Pickled<'py>)> {
        let printed =
            catch_panic(|| self.lock().as_ref().map(firesteel_text::print_with_context).ok_or_else(already_taken));
        let (text, Context { hosts, lines }) = printed?;
        let lines = lines.iter().map(|it| (it.file.clone(), it.line, it.function.clone(), it.code.clone())).collect();
        Ok((py.get_type::<Self>(), (text, each(&hosts, |it| host_object_to_py(py, it))?, lines)))
    }

    /// The position of the statement at which its compile has failed, if one is to blame.
    #[getter]
    fn culprit(&self) -> Option<usize> {
        self.culprit.get().copied()
    }

    /// Whether its one output, as an attention mask, is provably `"causal"` or `"vacuous"`.
    fn mask_pattern(&self) -> PyResult<Option<&'static str>> {
        let trace = self.take()?;
        catch_panic(|| match firesteel_driver::mask_pattern(&trace) {
            Some(Pattern::Causal) => Ok(Some("causal")),
            Some(Pattern::Vacuous) => Ok(Some("vacuous")),
            Some(Pattern::WithinCausal) | None => Ok(None),
        })
    }
}

fn already_taken() -> PyErr {
    BrokenIr("a trace was used after it was compiled".into()).raise()
}
