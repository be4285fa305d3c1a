//! Runs the early stages on PyTorch's own operators, and hands any stage's results over as a program would.

use cranelift_entity::SecondaryMap;
use firesteel_debug::report::type_of;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Program, View};
use firesteel_ir::trace::{Statement, Tensor, Trace};
use firesteel_ir::{Arg, Atom, Bindings, DType, Element, Outcome, Size, TensorType};
use pyo3::exceptions::PyNotImplementedError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::call::interpret::{Script, apply};
use crate::convert::{Raise, device_to_py, dtype_to_py, element_from_py, element_to_py};
use crate::host::{Operator, TensorRef};

pub type Object<'py> = Bound<'py, PyAny>;

/// The values that an interpreter computed, in any layout and on any device.
pub struct Results<'py> {
    pub outputs: Vec<Object<'py>>,
    /// New contents, by position among the inputs.
    pub overwrites: Vec<(usize, Object<'py>)>,
}

pub fn cannot_interpret(what: impl std::fmt::Display) -> PyErr {
    PyNotImplementedError::new_err(format!("cannot interpret {what}"))
}

impl<'py> Results<'py> {
    /// Overwrites the inputs, and gives the outputs with the types and layouts of `program`.
    pub fn deliver(
        self,
        py: Python<'py>,
        program: &Program,
        inputs: &[Object<'py>],
        bindings: &Bindings,
    ) -> PyResult<Vec<Object<'py>>> {
        let mut values = self.outputs.into_iter();
        let place = |view: &View| match (values.next(), type_of(program, view)) {
            (Some(value), ty) if ty.opaque => Ok(value),
            (Some(value), ty) => empty(py, &ty, bindings)?.call_method1("copy_", (value,)),
            (None, ty) => empty(py, &ty, bindings)?.call_method0("zero_"),
        };
        let outputs = program.outputs.iter().map(place).collect::<PyResult<_>>()?;
        let copy = |(at, contents): (usize, Object<'py>)| Ok((at, contents.call_method0("clone")?));
        for (at, contents) in self.overwrites.into_iter().map(copy).collect::<PyResult<Vec<_>>>()? {
            // Through `data`, as a program moves no version counter.
            inputs[at].getattr("data")?.call_method1("copy_", (contents,))?;
        }
        Ok(outputs)
    }
}

pub fn empty<'py>(py: Python<'py>, ty: &TensorType, bindings: &Bindings) -> PyResult<Object<'py>> {
    let numbers = |sizes: &[Size]| firesteel_interpreter::evaluate_sizes(sizes, bindings).map_err(Raise::raise);
    let options = [("dtype", dtype_to_py(py, ty.dtype)?), ("device", device_to_py(py, ty.device)?)].into_py_dict(py)?;
    py.import("torch")?.call_method("empty_strided", (numbers(&ty.sizes)?, numbers(&ty.strides)?), Some(&options))
}

/// Gives values to the symbols that only the sizes and strides of the inputs have.
pub fn bind_inputs(program: &Program, inputs: &[Object<'_>], bindings: &mut Bindings) {
    program.inputs.iter().zip(inputs).for_each(|(&buffer, input)| bind(&program.buffers[buffer], input, bindings));
}

fn bind(ty: &TensorType, tensor: &Object<'_>, bindings: &mut Bindings) {
    let Some(real) = TensorRef::of(tensor).filter(|real| real.is_ordinary()) else { return };
    for (size, &number) in ty.sizes.iter().zip(real.sizes()).chain(ty.strides.iter().zip(real.strides())) {
        if let Some(&Atom::Symbol(symbol)) = size.as_atom()
            && bindings.get(symbol).is_err()
        {
            bindings.set(symbol, Element::int(DType::I64, number));
        }
    }
}

pub fn run_graph<'py>(
    py: Python<'py>,
    graph: &Graph,
    inputs: &[Object<'py>],
    bindings: &mut Bindings,
) -> PyResult<Results<'py>> {
    let mut whole = graph.clone();
    whole.outputs.extend(graph.overwrites.iter().map(|&(_, contents)| contents));
    let mut outputs = Script::load(py, whole)?.run_binding(&PyTuple::new(py, inputs)?, bindings)?;
    let contents = outputs.split_off(graph.outputs.len());
    Ok(Results { outputs, overwrites: graph.overwrites.iter().map(|&(at, _)| at).zip(contents).collect() })
}

/// Does what a trace with fixed sizes says, views and writes included. Autograd must be off.
pub fn run_trace<'py>(py: Python<'py>, trace: &Trace, args: Vec<Object<'py>>) -> PyResult<Vec<Object<'py>>> {
    if args.len() != trace.arguments.len() || !trace.rebound.is_empty() {
        return Err(cannot_interpret("a trace that adds arguments or changes their shapes"));
    }
    let (mut tensors, mut bindings) = (SecondaryMap::<Tensor, Option<Object<'py>>>::new(), Bindings::default());
    for (argument, given) in trace.arguments.iter().zip(args) {
        match argument {
            &Arg::Tensor(tensor) => tensors[tensor] = Some(given),
            Arg::Scalar(scalar) if scalar.as_const().is_none() => return Err(cannot_interpret("symbolic arguments")),
            _ => {}
        }
    }
    for statement in &trace.statements {
        let operands: Vec<_> = statement.operands().into_iter().filter_map(|at| tensors[at].clone()).collect();
        let (call, results) = match statement {
            Statement::Write { .. } => {
                operands[0].call_method1("copy_", (operands[1].call_method0("clone")?,))?;
                continue;
            }
            Statement::Compute { call, .. } if call.op.is_builtin() && !call.has_regions() => (call, operands),
            Statement::Compute { call, .. } => {
                (call, apply(py, call, &Operator::load(py, call)?, operands, &bindings)?)
            }
            Statement::View { call, .. } => {
                let operator = Operator::load(py, call)?;
                (call, operator.flatten(operator.call(py, &operands, &bindings)?)?.into_vec())
            }
        };
        for (outcome, result) in call.results.iter().zip(results) {
            match *outcome {
                Outcome::Tensor(tensor) => {
                    bind(&trace.tensors[tensor].ty, &result, &mut bindings);
                    tensors[tensor] = Some(result);
                }
                Outcome::Symbol(symbol) => bindings.set(symbol, element_from_py(&result, symbol.kind.dtype())?),
                Outcome::Absent => {}
            }
        }
    }
    let output = |output: &Arg<Tensor>| match output {
        &Arg::Tensor(tensor) if let Some(tensor) = &tensors[tensor] => Ok(tensor.clone()),
        Arg::Scalar(scalar) => element_to_py(py, scalar.evaluate(&bindings).map_err(Raise::raise)?),
        _ => Ok(py.None().into_bound(py)),
    };
    trace.outputs.iter().map(output).collect()
}
