//! A backward that PyTorch has to see into: under `create_graph`, autocast or a transform, or with unusual tangents.
//!
//! It first recalls the values that eager saves, which a [`Twin`] gives their history if they need one. It then applies
//! the formulas to them as an ordinary program, which is recorded and compiled like any other if it can be.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use firesteel_autograd::{Recalled, Request, Results};
use firesteel_ir::{Bindings, Element};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::cache::Cache;
use super::interpret::{Interpreter, Script};
use super::node::{State, Tensor};
use super::stages;
use super::torch::Torch;
use super::twin::Twin;
use crate::convert::Raise;
use crate::host::{Runner, ambient};

/// What one autograd node has compiled for such backwards.
#[derive(Default)]
pub struct Formulas {
    recall: Cache<(), Runner>,
    variants: Cache<Request, Variant>,
}

struct Variant {
    script: Arc<Script>,
    results: Results,
    /// By the values of the script's symbols, which become constants when it is recorded.
    compiled: Cache<Vec<Element>, Py<PyAny>>,
    /// How often those values were new.
    novelties: AtomicUsize,
}

/// Gives the gradients of a node's inputs. With `compile`, the formulas run on our kernels.
pub fn run<'py>(
    state: &Bound<'py, State>,
    request: &Request,
    saved: Vec<Tensor<'py>>,
    tangents: Vec<Tensor<'py>>,
    compile: bool,
) -> PyResult<Vec<Option<Tensor<'py>>>> {
    let (py, State { backwards, bindings, .. }) = (state.py(), state.get());
    let variant = backwards.formulas.variants.get(request, || {
        let gradients = backwards.backward.formulas(request).map_err(Raise::raise)?;
        let script = Arc::new(Script::load(py, gradients.graph)?);
        PyResult::Ok(Variant {
            script,
            results: gradients.results,
            compiled: Cache::default(),
            novelties: AtomicUsize::new(0),
        })
    })?;
    let args =
        PyTuple::new(py, [recall(state, &saved)?, tangents.clone(), state.get().buffers(py).collect()].concat())?;
    let outputs = match compile.then(|| variant.compiled(py, bindings)).transpose()?.flatten() {
        Some(compiled) => compiled.bind(py).call1(args)?.extract()?,
        None => variant.script.run(&args, bindings.clone())?,
    };
    state.get().deliver(&variant.results, &tangents, &outputs)
}

impl Variant {
    /// After this many sets of sizes, a new one is compiled only if it comes again.
    const COMPILED_AT_SIGHT: usize = 8;

    /// A function that compiles the script when it is first called, or `None` if that is not worth its time yet.
    fn compiled(&self, py: Python<'_>, bindings: &Bindings) -> PyResult<Option<Arc<Py<PyAny>>>> {
        // A size that the backward itself finds in its data cannot become a constant.
        let Ok(numbers) = self.script.symbols().iter().map(|&symbol| bindings.get(symbol)).collect() else {
            return Ok(None);
        };
        let mut is_worthwhile = true;
        let compiled = self.compiled.get(&numbers, || {
            is_worthwhile = self.novelties.fetch_add(1, Ordering::Relaxed) < Self::COMPILED_AT_SIGHT;
            let interpreter = Interpreter { script: self.script.clone(), bindings: bindings.clone() };
            Torch::get(py)?.node_module.call_method1(py, "compile_formulas", (interpreter,))
        })?;
        Ok(is_worthwhile.then_some(compiled))
    }
}

/// The values that eager saves, with their histories if gradients are enabled.
fn recall<'py>(state: &Bound<'py, State>, saved: &[Tensor<'py>]) -> PyResult<Vec<Tensor<'py>>> {
    let (py, State { backwards, bindings, .. }) = (state.py(), state.get());
    let backward = &backwards.backward;
    let runner = backwards
        .formulas
        .recall
        .get(&(), || stages::load(py, "recall", &backward.recall(), <_>::default(), &[], false))?;
    let mut computed = runner.run(py, saved[..backward.reads()].to_vec(), &mut bindings.clone())?.into_iter();
    let fetch = |how: &Recalled| if let Recalled::Saved(at) = how { Some(saved[*at].clone()) } else { computed.next() };
    let values: Vec<_> = backward.recalled().iter().filter_map(fetch).collect();

    let exposed = values.iter().zip(backward.recalled()).filter(|&(_, &how)| how == Recalled::Exposed);
    let exposed: Vec<_> = exposed.map(|(value, _)| value).collect();
    if let Some(relay) = saved.last().filter(|_| !exposed.is_empty())
        && ambient::is_grad_enabled()
    {
        Twin::attach(state, relay, exposed)?;
    }
    Ok(values)
}
