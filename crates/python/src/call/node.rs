//! Autograd nodes: attaching one to computed tensors, and running its backward.
//!
//! Tensors are saved through `save_for_backward`, so hooks, checkpointing, version checks and `retain_graph` work as
//! they do for any node. A backward is compiled when it first runs, for the tangents that arrived.

use std::sync::{Arc, OnceLock};

use cranelift_entity::EntityRef;
use firesteel_autograd::{Attachment, Backward, Gradient, Gradients, Layout, Request, Results, Slot, Want};
use firesteel_ir::Bindings;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::cache::Cache;
use super::formulas::{self, Formulas};
use super::saved::{self, Expanded, Watch};
use super::stages::{self, stage};
use super::torch::Torch;
use super::twin::{self, Returned, Twin};
use crate::convert::{Raise, catch_panic};
use crate::host::{Runner, TensorRef, ambient};

pub type Tensor<'py> = Bound<'py, PyAny>;

/// What has been compiled for one autograd node of a program, shared by all its calls.
pub struct Backwards {
    pub backward: Backward,
    /// What each input wants in a whole backward pass. The first call settles it.
    wants: OnceLock<Vec<Want>>,
    expanded: Expanded,
    /// Also by the saved tensors that it may overwrite.
    programs: Cache<(Request, Vec<usize>), Program>,
    replay: bool,
    pub formulas: Formulas,
    observer: crate::watch::Observer,
}

struct Program {
    runner: Runner,
    results: Results,
}

impl Backwards {
    pub fn new(backward: Backward, replay: bool) -> Self {
        Self {
            expanded: Expanded::of(&backward),
            backward,
            wants: OnceLock::new(),
            programs: Cache::default(),
            replay,
            formulas: Formulas::default(),
            observer: crate::watch::Observer::current(),
        }
    }
}

/// What one node keeps of its call, besides the saved tensors.
#[pyclass(frozen)]
pub struct State {
    pub backwards: Arc<Backwards>,
    pub bindings: Bindings,
    buffers: Vec<Py<PyAny>>,
    watches: Vec<Watch>,
    saves: bool,
    /// Whether the last output, which is also the last saved tensor, is a relay for [`Twin`]s.
    has_relay: bool,
    pub returned: Returned,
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
    let relay = attachment.exposes.then(|| twin::relay(py)).transpose()?;
    let with_relay = |list: &[Slot]| PyTuple::new(py, list.iter().map(tensor).chain(&relay).collect::<Vec<_>>());
    let watches = attachment.watched.iter().map(|(argument, pending)| Watch::new(tensor(argument), *pending));
    let state = State {
        backwards: backwards.clone(),
        bindings: bindings.clone(),
        buffers: attachment.buffers.iter().map(|slot| tensor(slot).clone().unbind()).collect(),
        watches: watches.collect::<PyResult<_>>()?,
        saves: attachment.exposes || !attachment.saved.is_empty(),
        has_relay: attachment.exposes,
        returned: Returned::default(),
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
            Ok(twin) => twin.get().backward(tangents)?,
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
    tangents.extend(state.get().returned.take(py)?);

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
    let mut saved = if *saves { saved::take(ctx)? } else { Vec::new() };
    backwards.expanded.restore(&mut saved)?;
    state.get().watches.iter().try_for_each(|watch| watch.check(py))?;

    let is_autocast = backwards.backward.feels_autocast() && torch.is_any_autocast_enabled(py)?;
    let runs_formulas = !is_ordinary || is_autocast || ambient::is_grad_enabled();
    if runs_formulas || backwards.backward.has_effects {
        drop_unused_wants(ctx, &mut request)?;
    }
    if runs_formulas {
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
        // A replayed CUDA graph reads its saved tensors where the forward's replay will write them again.
        let key = (request.clone(), if self.replay { Vec::new() } else { saved::disposable(&self.backward, saved) });
        self.programs.get(&key, || {
            let _observed = self.observer.resume(py);
            crate::watch::derived(&self.backward, request)?;
            let Gradients { graph, results } =
                stage("differentiate", || self.backward.gradients(request)).map_err(Raise::raise)?;
            // The forward may have saved images in the layout that its convolutions prefer.
            let moved = |at: &usize| {
                let real = TensorRef::of(&saved[*at]).and_then(TensorRef::layout);
                real.is_some_and(|real| firesteel_ops::became_channels_last(graph.ty(graph.inputs[*at]), real.strides))
            };
            let channels_last: Vec<usize> = (0..self.backward.reads()).filter(moved).collect();
            let hidden = firesteel_ops::Hidden { outputs: 0, channels_last: &channels_last };
            Ok(Program { runner: stages::load(py, "backward", &graph, hidden, &key.1, self.replay)?, results })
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
}
