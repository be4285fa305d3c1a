//! A backward that PyTorch has to see into: under `create_graph`, autocast, anomaly mode or a transform, or with
//! unusual tangents.
//!
//! It first recalls the values that eager saves, which a [`Twin`] gives their history if they need one. It then applies
//! the formulas to them as an ordinary program, which is recorded and compiled like any other if it can be.

use firesteel_autograd::{Recalled, Request, Results};
use firesteel_driver::Cache;
use firesteel_ir::graph::Graph;
use firesteel_ir::{Bindings, Scalar};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::interpret::{Interpreter, Script};
use super::link;
use super::node::State;
use super::saved::channels_last;
use super::stand_in::StandIn;
use super::torch::{Tensor, Torch};
use super::twin::Twin;
use crate::convert::{Raise, scalar_to_py};
use crate::host::{Runner, ambient};

/// What one autograd node has compiled for such backwards.
#[derive(Default)]
pub struct Formulas {
    /// By the values that they give, and by the saved tensors that are channels-last.
    recalls: Cache<(Vec<bool>, Vec<usize>), Runner>,
    variants: Cache<(Request, Mode), Variant>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mode {
    /// On our kernels, unless a formula finds a size in its data.
    Compiled,
    /// Operator by operator.
    Interpreted,
    /// The same, with anomaly mode's check after each of eager's nodes.
    Checked,
}

struct Variant {
    function: Function,
    results: Results,
}

enum Function {
    Interpreted(Box<Script>),
    /// Takes the values of `numbers` before the tensors, so that one recording holds for all sizes.
    Compiled {
        function: Py<PyAny>,
        numbers: Vec<Scalar>,
    },
}

/// Gives the gradients of a node's inputs. If some saved tensors are of no use, `recalled` tells the values to recall.
pub fn run<'py>(
    state: &Bound<'py, State>,
    request: &Request,
    mode: Mode,
    saved: Vec<Tensor<'py>>,
    recalled: Option<&[bool]>,
    tangents: Vec<Tensor<'py>>,
) -> PyResult<Vec<Option<Tensor<'py>>>> {
    let (py, State { backwards, bindings, .. }) = (state.py(), state.get());
    let backward = &backwards.backward;
    let variant = backwards.formulas.variants.get(&(request.clone(), mode), || {
        let gradients =
            if mode == Mode::Checked { backward.checked_formulas(request) } else { backward.formulas(request) };
        let gradients = gradients.map_err(Raise::raise)?;
        PyResult::Ok(Variant {
            function: Function::new(py, gradients.graph, mode, bindings)?,
            results: gradients.results,
        })
    })?;
    let used = recalled.map_or_else(|| vec![true; backward.recalled().len()], <[bool]>::to_vec);
    let mut inputs = recall(state, saved, &used)?;
    inputs.extend(tangents.iter().cloned().chain(state.get().buffers(py)));
    let outputs = variant.function.call(py, inputs, bindings)?;
    state.get().deliver(&variant.results, &tangents, &outputs)
}

impl Function {
    fn new(py: Python<'_>, graph: Graph, mode: Mode, bindings: &Bindings) -> PyResult<Self> {
        let mut symbols = Vec::new();
        graph.nodes.values().for_each(|node| node.call.collect_symbols(&mut symbols));
        graph.values.values().for_each(|value| value.ty.collect_symbols(&mut symbols));
        // A recording would unroll a loop, and hold for one branch only.
        if mode != Mode::Compiled || graph.has_regions() || symbols.iter().any(|&symbol| bindings.get(symbol).is_err())
        {
            return Ok(Self::Interpreted(Box::new(Script::load(py, graph)?)));
        }
        let (script, numbers) = Script::taking_numbers(py, graph)?;
        let interpreter = Interpreter { script, bindings: bindings.clone() };
        Ok(Self::Compiled {
            function: Torch::get(py)?.node_module.call_method1(py, "compile_formulas", (interpreter,))?,
            numbers,
        })
    }

    fn call<'py>(&self, py: Python<'py>, inputs: Vec<Tensor<'py>>, bindings: &Bindings) -> PyResult<Vec<Tensor<'py>>> {
        match self {
            Self::Interpreted(script) => script.run(py, inputs, &mut bindings.clone()),
            Self::Compiled { function, numbers } => {
                let value = |number: &Scalar| scalar_to_py(py, number, bindings);
                let args = numbers.iter().map(value).chain(inputs.into_iter().map(Ok)).collect::<PyResult<Vec<_>>>()?;
                function.bind(py).call1(PyTuple::new(py, args)?)?.extract()
            }
        }
    }
}

/// The values that eager saves, with their histories if gradients are enabled. One that is not `used` has no contents.
fn recall<'py>(state: &Bound<'py, State>, saved: Vec<Tensor<'py>>, used: &[bool]) -> PyResult<Vec<Tensor<'py>>> {
    let (py, State { backwards, bindings, .. }) = (state.py(), state.get());
    let backward = &backwards.backward;
    let key = (used.to_vec(), channels_last(backward, &saved));
    let runner = backwards.formulas.recalls.get(&key, || {
        let driver = link::driver(py)?;
        link::link(py, &driver, driver.recall(backward, used, &key.1).map_err(Raise::raise)?, false)
    })?;
    let mut computed = runner.run(py, saved[..backward.reads()].to_vec(), &mut bindings.clone())?.into_iter();
    let mut values = Vec::new();
    for ((how, ty), is_used) in backward.recalled().iter().zip(backward.recalled_types()).zip(used) {
        match how {
            _ if !is_used => values.push(StandIn::new(py, ty.clone())?.make(py, bindings)?),
            Recalled::Saved(at) => values.push(saved[*at].clone()),
            Recalled::Constant | Recalled::Exposed => values.extend(computed.next()),
        }
    }

    let exposed = values.iter().zip(backward.recalled()).filter(|&(_, &how)| how == Recalled::Exposed);
    let exposed: Vec<_> = exposed.map(|(value, _)| value).collect();
    if let Some(relay) = saved.last().filter(|_| !exposed.is_empty())
        && ambient::is_grad_enabled()
    {
        Twin::attach(state, relay, exposed)?;
    }
    Ok(values)
}
