//! Autograd nodes: attaching one to computed tensors, and running its backward.
//!
//! Tensors are saved through `save_for_backward`, so hooks, checkpointing, version checks and `retain_graph` work as
//! they do for any node. A backward is compiled when it first runs, for the tangents that arrived.

use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cranelift_entity::EntityRef;
use firesteel_autograd::{Attachment, Backward, Gradient, Gradients, Layout, Request, Results, Slot, Want};
use firesteel_ir::Bindings;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::FxHashMap;

use super::formulas::{self, Formulas, Twin};
use super::stages::{self, stage};
use super::torch::Torch;
use crate::convert::{Raise, catch_panic};
use crate::host::{Runner, TensorRef};

pub type Tensor<'py> = Bound<'py, PyAny>;

/// What has been compiled for one autograd node of a program, shared by all its calls.
pub struct Backwards {
    pub backward: Backward,
    /// What each input wants in a whole backward pass. The first call settles it.
    wants: OnceLock<Vec<Want>>,
    programs: Cache<Request, Program>,
    replay: bool,
    pub formulas: Formulas,
}

struct Program {
    runner: Runner,
    results: Results,
}

impl Backwards {
    pub fn new(backward: Backward, replay: bool) -> Self {
        Self { backward, wants: OnceLock::new(), programs: Cache::default(), replay, formulas: Formulas::default() }
    }
}

/// Holds no lock while it makes a value, which runs Python. Two threads may then both make it, and one is kept.
pub struct Cache<K, V>(Mutex<FxHashMap<K, Arc<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> Cache<K, V> {
    /// Keeps memory flat when keys never repeat.
    const CAPACITY: usize = 64;

    pub fn get<E>(&self, key: &K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        if let Some(known) = lock(&self.0).get(key) {
            return Ok(known.clone());
        }
        let made = Arc::new(make()?);
        let mut entries = lock(&self.0);
        let evicted = (entries.len() >= Self::CAPACITY).then(|| std::mem::take(&mut *entries));
        let kept = entries.entry(key.clone()).or_insert_with(|| made.clone()).clone();
        // Dropping a value may run Python too.
        drop((entries, evicted));
        Ok(kept)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What one node keeps of its call, besides the saved tensors.
#[pyclass(frozen)]
pub struct State {
    pub backwards: Arc<Backwards>,
    pub bindings: Bindings,
    buffers: Vec<Py<PyAny>>,
    saves: bool,
    /// Whether the last output, which is also the last saved tensor, is a relay for [`Twin`]s.
    has_relay: bool,
    /// Gradients of the exposed values, each list with the backward pass that it belongs to.
    returned: Mutex<Vec<(i64, Py<PyTuple>)>>,
}

/// Makes one node the history of the attachment's outputs.
pub fn attach<'py>(
    py: Python<'py>,
    attachment: &Attachment,
    backwards: &Arc<Backwards>,
    slots: &[Tensor<'py>],
    bindings: &Bindings,
) -> PyResult<()> {
    let torch = Torch::get(py)?;
    let tensor = |slot: &Slot| &slots[slot.index()];
    let inputs = attachment.inputs.iter().map(tensor);
    let want = |input| if torch.is_parameter(input) { Want::GradientLikeInput } else { Want::Gradient };
    backwards.wants.get_or_init(|| inputs.clone().map(want).collect());
    let relay = attachment.exposes.then(|| formulas::relay(py)).transpose()?;
    let with_relay = |list: &[Slot]| PyTuple::new(py, list.iter().map(tensor).chain(&relay).collect::<Vec<_>>());
    let state = State {
        backwards: backwards.clone(),
        bindings: bindings.clone(),
        buffers: attachment.buffers.iter().map(|slot| tensor(slot).clone().unbind()).collect(),
        saves: attachment.exposes || !attachment.saved.is_empty(),
        has_relay: attachment.exposes,
        returned: Mutex::default(),
    };
    let parts = (state, with_relay(&attachment.outputs)?, with_relay(&attachment.saved)?).into_pyobject(py)?.into_any();
    let args: Vec<_> = std::iter::once(&parts).chain(inputs).collect();
    torch.attach.call1(py, PyTuple::new(py, args)?).map(drop)
}

/// `Function.forward`. The first argument holds the node's state, its outputs and what it saves.
#[pyfunction]
#[pyo3(signature = (ctx, parts, *_inputs))]
pub fn node_forward<'py>(
    ctx: &Bound<'py, PyAny>,
    parts: (Bound<'py, PyAny>, Bound<'py, PyTuple>, Bound<'py, PyTuple>),
    _inputs: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyTuple>> {
    let (py, (state, outputs, saved)) = (ctx.py(), parts);
    ctx.setattr(intern!(py, "state"), state)?;
    // What `set_materialize_grads` and `save_for_backward` do, without their Python frames.
    ctx.setattr(intern!(py, "materialize_grads"), false)?;
    ctx.setattr(intern!(py, "to_save"), saved)?;
    Ok(outputs)
}

/// `Function.backward`.
#[pyfunction]
#[pyo3(signature = (ctx, *tangents))]
pub fn node_backward<'py>(ctx: &Bound<'py, PyAny>, tangents: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
    let py = ctx.py();
    catch_panic(|| {
        let state = ctx.getattr(intern!(py, "state"))?;
        let gradients = match state.cast::<Twin>() {
            Ok(twin) => {
                let pass = Torch::get(py)?.current_pass(py)?;
                lock(&twin.get().original.get().returned).push((pass, tangents.clone().unbind()));
                vec![None]
            }
            Err(_) => backward(ctx, state.cast()?, tangents)?,
        };
        // The first argument of `forward` is not a tensor.
        PyTuple::new(py, std::iter::once(None).chain(gradients).collect::<Vec<_>>())
    })
}

fn backward<'py>(
    ctx: &Bound<'py, PyAny>,
    state: &Bound<'py, State>,
    arrived: &Bound<'py, PyTuple>,
) -> PyResult<Vec<Option<Tensor<'py>>>> {
    let (py, State { backwards, bindings, saves, has_relay, .. }) = (ctx.py(), state.get());
    let torch = Torch::get(py)?;
    let present = |tangent: Tensor<'py>| (!tangent.is_none()).then_some(tangent);
    let mut tangents: Vec<_> = arrived.iter().take(arrived.len() - usize::from(*has_relay)).map(present).collect();
    tangents.extend(state.get().take_returned(py)?);

    let mut is_ordinary = !torch.is_transformed(py, tangents.iter().flatten())?;
    let layouts = tangents.iter().zip(backwards.backward.tangent_types()).map(|(tangent, ty)| {
        let tangent = tangent.as_ref()?;
        is_ordinary &= torch.can_run_on(tangent, ty);
        let real = TensorRef::of(tangent).filter(|real| real.is_ordinary());
        Some(real.map_or_else(|| Layout::contiguous(ty.rank()), |real| Layout::of(real.sizes(), real.strides())))
    });
    let mut request =
        Request { tangents: layouts.collect(), wants: backwards.wants.get().cloned().unwrap_or_default() };
    let tangents: Vec<_> = tangents.into_iter().flatten().collect();
    // A node that saves nothing may run again although the graph was not retained.
    let mut saved = if *saves { take_saved(ctx)? } else { Vec::new() };

    let is_autocast = backwards.backward.feels_autocast() && torch.is_any_autocast_enabled(py)?;
    if !is_ordinary || is_autocast || torch.is_grad_enabled(py)? {
        drop_unused_wants(ctx, &mut request)?;
        return formulas::run(state, &request, saved, tangents, is_ordinary);
    }
    let program = backwards.program(py, &request, &saved).or_else(|_| {
        // For an overwritten saved tensor, eager raises only if this pass needs the branch that saved it.
        drop_unused_wants(ctx, &mut request)?;
        backwards.program(py, &request, &saved)
    })?;
    saved.truncate(backwards.backward.reads());
    saved.extend(tangents.iter().cloned().chain(state.get().buffers(py)));
    let outputs = program.runner.run(py, saved, &mut bindings.clone())?;
    state.get().deliver(&program.results, &tangents, &outputs)
}

/// Unless the graph is retained, these are the only references, and a program drops each when it is done with it.
fn take_saved<'py>(ctx: &Bound<'py, PyAny>) -> PyResult<Vec<Tensor<'py>>> {
    let saved = ctx.getattr(intern!(ctx.py(), "saved_tensors"))?.cast::<PyTuple>()?.iter().collect();
    ctx.call_method0(intern!(ctx.py(), "maybe_clear_saved_tensors"))?;
    Ok(saved)
}

/// Asks the engine which gradients the pass in progress has a use for, which is too slow to do every time.
fn drop_unused_wants(ctx: &Bound<'_, PyAny>, request: &mut Request) -> PyResult<()> {
    let will_run = Torch::get(ctx.py())?.node_module.bind(ctx.py()).getattr("will_run")?;
    for (edge, want) in ctx.getattr("next_functions")?.try_iter()?.zip(&mut request.wants) {
        if !will_run.call1((edge?.get_item(0)?,))?.is_truthy()? {
            *want = Want::Nothing;
        }
    }
    Ok(())
}

impl Backwards {
    fn program(&self, py: Python<'_>, request: &Request, saved: &[Tensor<'_>]) -> PyResult<Arc<Program>> {
        self.programs.get(request, || {
            let Gradients { graph, results } =
                stage("differentiate", || self.backward.gradients(request)).map_err(Raise::raise)?;
            // The forward may have saved images in the layout that its convolutions prefer.
            let moved = |at: &usize| {
                let real = TensorRef::of(&saved[*at]).and_then(TensorRef::layout);
                real.is_some_and(|real| firesteel_ops::became_channels_last(graph.ty(graph.inputs[*at]), real.strides))
            };
            let channels_last: Vec<usize> = (0..self.backward.reads()).filter(moved).collect();
            let hidden = firesteel_ops::Hidden { outputs: 0, channels_last: &channels_last };
            Ok(Program { runner: stages::load(py, "backward", &graph, hidden, self.replay)?, results })
        })
    }
}

impl State {
    pub fn buffers<'py>(&self, py: Python<'py>) -> impl Iterator<Item = Tensor<'py>> {
        self.buffers.iter().map(move |buffer| buffer.bind(py).clone())
    }

    /// Writes to the buffers, and gives the gradients.
    pub fn deliver<'py>(
        &self,
        results: &Results,
        tangents: &[Tensor<'py>],
        outputs: &[Tensor<'py>],
    ) -> PyResult<Vec<Option<Tensor<'py>>>> {
        for (buffer, contents) in self.buffers.iter().zip(&results.writes) {
            if let Some(contents) = contents.map(|at| &outputs[at]) {
                buffer.call_method1(contents.py(), "copy_", (contents,))?;
            }
        }
        let gradient = |source: &Gradient| match *source {
            Gradient::Absent => None,
            Gradient::Tangent(at) => Some(tangents[at].clone()),
            Gradient::Output(at) => Some(outputs[at].clone()),
        };
        Ok(results.gradients.iter().map(gradient).collect())
    }

    /// The sums of the gradients that twins have left for the pass in progress: none at all, or one for each value.
    fn take_returned<'py>(&self, py: Python<'py>) -> PyResult<Vec<Option<Tensor<'py>>>> {
        if lock(&self.returned).is_empty() {
            return Ok(Vec::new());
        }
        let pass = Torch::get(py)?.current_pass(py)?;
        let lists: Vec<_> = lock(&self.returned).extract_if(.., |(owner, _)| *owner == pass).collect();
        let mut sums: Vec<Option<Tensor<'py>>> = Vec::new();
        for (_, list) in lists {
            let list = list.into_bound(py);
            sums.resize(list.len(), None);
            for (sum, gradient) in sums.iter_mut().zip(list).filter(|(_, gradient)| !gradient.is_none()) {
                *sum = Some(sum.take().map_or_else(|| Ok(gradient.clone()), |sum| sum.add(&gradient))?);
            }
        }
        Ok(sums)
    }
}
