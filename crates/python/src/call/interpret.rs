//! Runs a pure graph operator by operator through ATen, where autograd, transforms and the recorder can see it.

use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Arg, Atom, Bindings, BrokenIr, Call, DType, Element, Outcome, Symbol};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::node::Tensor;
use crate::convert::{Raise, catch_panic, dtype_from_py, dtype_to_py, element_from_py};
use crate::host::Operator;

/// A graph with its operators looked up.
pub struct Script {
    graph: Graph,
    /// One for each node, but `None` where its results are just its first operands.
    operators: Vec<Option<Operator>>,
    symbols: Vec<Symbol>,
}

impl Script {
    pub fn load(py: Python<'_>, graph: Graph) -> PyResult<Self> {
        let load = |call: &Call<Value>| match &*call.op {
            "firesteel.graft" | "firesteel.custom" => Ok(None),
            // In a pure graph these hold for any strides.
            "aten.view.default" | "aten._unsafe_view.default" => {
                let sizes = call.tensor_results().map(|&result| Arg::sizes(&graph.ty(result).sizes));
                let args = call.args.iter().take(1).cloned().chain(sizes).collect();
                Operator::load(py, &Call::new("aten.reshape.default", args, call.loc.clone())).map(Some)
            }
            op => match stand_in(op, call.operands().first().map(|&&base| graph.ty(base).dtype)) {
                Some(op) => Operator::load(py, &Call { op: op.into(), ..call.clone() }).map(Some),
                None => Operator::load(py, call).map(Some),
            },
        };
        let operators = graph.nodes.values().map(|node| load(&node.call)).collect::<PyResult<_>>()?;
        let mut symbols = Vec::new();
        graph.nodes.values().for_each(|node| node.call.collect_symbols(&mut symbols));
        graph.values.values().for_each(|value| value.ty.collect_symbols(&mut symbols));
        symbols.sort();
        symbols.dedup();
        Ok(Self { graph, operators, symbols })
    }

    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    pub fn run<'py>(&self, inputs: &Bound<'py, PyTuple>, mut bindings: Bindings) -> PyResult<Vec<Tensor<'py>>> {
        self.run_binding(inputs, &mut bindings)
    }

    /// Adds the sizes and numbers that depend on data to `bindings`.
    pub fn run_binding<'py>(
        &self,
        inputs: &Bound<'py, PyTuple>,
        bindings: &mut Bindings,
    ) -> PyResult<Vec<Tensor<'py>>> {
        let mut tensors: SecondaryMap<Value, Option<Tensor<'py>>> = SecondaryMap::new();
        self.graph.inputs.iter().zip(inputs).for_each(|(&value, tensor)| tensors[value] = Some(tensor));
        let get = |tensors: &SecondaryMap<Value, Option<Tensor<'py>>>, value: Value| {
            tensors[value].clone().ok_or_else(|| BrokenIr(format!("{value} has no tensor")).raise())
        };
        for (node, operator) in self.graph.nodes.values().zip(&self.operators) {
            let operands = node.call.operands().into_iter().map(|&operand| get(&tensors, operand));
            let mut results = operands.collect::<PyResult<Vec<_>>>()?;
            if let Some(operator) = operator {
                results = apply(inputs.py(), &node.call, operator, results, bindings)?;
            }
            for (outcome, result) in node.call.results.iter().zip(results) {
                match *outcome {
                    Outcome::Tensor(value) => tensors[value] = Some(self.admit(value, result, bindings)?),
                    Outcome::Symbol(symbol) => bindings.set(symbol, element_from_py(&result, symbol.kind.dtype())?),
                    Outcome::Absent => {}
                }
            }
        }
        self.graph.outputs.iter().map(|&output| get(&tensors, output)).collect()
    }

    /// Binds the sizes that depend on data, and undoes autocast's choice of dtype, as the engine does between nodes.
    fn admit<'py>(&self, value: Value, tensor: Tensor<'py>, bindings: &mut Bindings) -> PyResult<Tensor<'py>> {
        let ty = self.graph.ty(value);
        for (dim, size) in ty.sizes.iter().enumerate() {
            if let Some(&Atom::Symbol(symbol)) = size.as_atom()
                && bindings.get(symbol).is_err()
            {
                bindings.set(symbol, Element::int(DType::I64, tensor.call_method1("size", (dim,))?.extract()?));
            }
        }
        if dtype_from_py(&tensor.getattr("dtype")?)? == ty.dtype {
            return Ok(tensor);
        }
        tensor.call_method1("to", (dtype_to_py(tensor.py(), ty.dtype)?,))
    }
}

/// The name of a function in `firesteel._run.stand_ins`, where ATen would differentiate or batch `op` wrongly, or not at all.
fn stand_in(op: &str, dtype: Option<DType>) -> Option<String> {
    let (name, overload) = op.strip_prefix("aten.")?.split_once('.')?;
    let is_needed = match name {
        "as_strided" | "as_strided_scatter" | "copy" => overload == "default",
        "_assert_async" | "_linalg_check_errors" => true,
        "select_scatter" | "slice_scatter" | "diagonal_scatter" => dtype?.is_foreign(),
        _ => false,
    };
    is_needed.then(|| format!("firesteel.stand_in.{name}.{overload}"))
}

/// Makes one call, and keeps it pure and independent of strides.
pub fn apply<'py, T>(
    py: Python<'py>,
    call: &Call<T>,
    operator: &Operator,
    mut operands: Vec<Tensor<'py>>,
    bindings: &Bindings,
) -> PyResult<Vec<Tensor<'py>>> {
    if matches!(&*call.op, "aten.as_strided.default" | "aten.as_strided_scatter.default" | "aten.view.dtype") {
        let packed = operands[0].call_method0("contiguous")?;
        // One that was contiguous already may still start at an offset.
        operands[0] = if packed.is(&operands[0]) { packed.call_method0("clone")? } else { packed };
    }
    for &written in &call.writes {
        operands[written] = operands[written].call_method0("clone")?;
    }
    let results = operator.flatten(operator.call(py, &operands, bindings)?)?;
    Ok(results.into_iter().chain(call.writes.iter().map(|&at| operands[at].clone())).collect())
}

/// A script as a Python function, from tensors to a list of tensors.
#[pyclass(frozen)]
pub struct Interpreter {
    pub script: Arc<Script>,
    pub bindings: Bindings,
}

#[pymethods]
impl Interpreter {
    #[pyo3(signature = (*inputs))]
    fn __call__<'py>(&self, inputs: &Bound<'py, PyTuple>) -> PyResult<Vec<Tensor<'py>>> {
        catch_panic(|| self.script.run(inputs, self.bindings.clone()))
    }
}
