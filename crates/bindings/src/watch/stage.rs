//! A stage's result as a Python object.

use firesteel_driver::Stage as Form;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::Program;
use firesteel_ir::{BrokenIr, prim};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::tap::Symbols;
use super::{reference, stand_in};
use crate::convert::{Raise, catch_panic};

#[pyclass(frozen, module = "firesteel._core")]
pub struct Stage(pub Form);

impl Stage {
    pub fn graph(&self) -> PyResult<&Graph> {
        match &self.0 {
            Form::Pure((graph, _)) | Form::Graph(graph) => Ok(graph),
            _ => Err(PyTypeError::new_err("expected a graph of operators")),
        }
    }

    pub fn primitives(&self) -> PyResult<&prim::Graph> {
        if let Form::Primitives(graph) = &self.0 { Ok(graph) } else { Err(PyTypeError::new_err("expected primitives")) }
    }

    pub fn program(&self) -> PyResult<&Program> {
        if let Form::Program(program) = &self.0 { Ok(program) } else { Err(PyTypeError::new_err("expected a program")) }
    }
}

#[pymethods]
impl Stage {
    fn text(&self) -> String {
        self.0.text()
    }

    /// Reads a stage of the same kind.
    fn with_text(&self, text: &str) -> PyResult<Self> {
        self.0.parse_alike(text).map(Self).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    /// The kernels that these primitives fuse into, as a program in which no result takes over another's memory.
    fn fused(&self) -> PyResult<Self> {
        catch_panic(|| {
            let mut schedule = firesteel_schedule::fuse(self.primitives()?, &crate::host::target()?);
            let outputs = schedule.outputs.len();
            let defined = schedule.tasks.iter().flat_map(|task| &task.defines);
            let replaced = |buffer| schedule.overwrites.iter().any(|&(_, contents)| contents == buffer);
            let kept = defined.map(|&(buffer, _)| buffer).filter(|&buffer| !replaced(buffer));
            let kept: Vec<_> = kept.map(|buffer| firesteel_ir::program::View { buffer, window: None }).collect();
            schedule.outputs.extend(kept);
            let mut program = firesteel_schedule::plan(&schedule).program;
            program.outputs.truncate(outputs);
            Ok(Self(Form::Program(program)))
        })
    }

    /// About how many elements the reference interpreters compute for these primitives.
    fn elements(&self) -> PyResult<i64> {
        let elements = self.primitives()?.nodes.values().map(|node| node.ty.numel().hint().max(0));
        Ok(elements.fold(0, i64::saturating_add))
    }

    /// Interprets a trace on the arguments of its call, and gives the call's outputs.
    fn call<'py>(&self, py: Python<'py>, args: Vec<Bound<'py, PyAny>>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let Form::Trace(trace) = &self.0 else { return Err(PyTypeError::new_err("expected a trace")) };
        catch_panic(|| stand_in::run_trace(py, trace, args))
    }

    /// Interprets this stage in place of `program`, which was made from it or from what followed it.
    ///
    /// Outputs that only the program has are zeros. `NotImplementedError` says that no interpreter can run it.
    fn stand_in<'py>(
        &self,
        py: Python<'py>,
        program: &Self,
        inputs: Vec<Bound<'py, PyAny>>,
        mut symbols: PyRefMut<'py, Symbols>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        catch_panic(|| {
            let (program, bindings) = (program.program()?, &mut symbols.0);
            stand_in::bind_inputs(program, &inputs, bindings);
            let results = match &self.0 {
                Form::Trace(_) => return Err(BrokenIr("a trace cannot stand in for a program".into()).raise()),
                Form::Pure((graph, _)) | Form::Graph(graph) => stand_in::run_graph(py, graph, &inputs, bindings)?,
                Form::Primitives(graph) => reference::run_primitives(py, graph, &inputs, bindings)?,
                Form::Program(own) => reference::run_program(py, own, &inputs, bindings)?,
            };
            results.deliver(py, program, &inputs, bindings)
        })
    }
}
