//! Autograd nodes: attaching one to computed tensors, and running its backward.
//!
//! The caller's tensors are saved through `save_for_backward`, and so are all under hooks. So checkpointing, version
//! checks and `retain_graph` work as they do for any node, and [more finely](super::saved) where eager's do.

pub mod lent;

use std::sync::{Arc, Mutex};

use cranelift_entity::EntityRef;
use firesteel_autograd::{Attachment, Layout, Request, Slot, Want};
use firesteel_ir::Bindings;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use super::backwards::Backwards;
use super::formulas::Mode;
use super::relay::{self, Twin};
use super::saved::{Store, Watch};
use super::state::{Returned, State};
use super::torch::{Tensor, Torch};
use super::{hooks, pass};
use crate::convert::{catch_panic, compat};
use crate::host::ambient::engine;
use crate::host::{Held, TensorRef, ambient, to_objects};

/// Makes one node the history of the attachment's outputs.
pub fn attach<'py>(
    py: Python<'py>,
    attachment: &Attachment,
    backwards: &Arc<Backwards>,
    slots: &[Tensor<'py>],
    mut saved: Vec<Held<'py>>,
    bindings: &Bindings,
) -> PyResult<()> {
    let torch = Torch::get(py)?;
    let tensor = |slot: &Slot| &slots[slot.index()];
    let inputs = attachment.inputs.iter().map(tensor);
    let want = |input| if torch.is_parameter(input) { Want::GradientLikeInput } else { Want::Gradient };
    backwards.wants.get_or_init(|| inputs.clone().map(want).collect());
    let relay = backwards.exposes.then(|| relay::new(py)).transpose()?;
    let origin = attachment.relay.as_ref().map(|relay| State::of(&tensor(relay).getattr(intern!(py, "grad_fn"))?));
    let outputs: Vec<_> = attachment.outputs.iter().map(tensor).chain(&relay).collect();
    saved.extend(relay.clone().map(Held::Object));
    let watches =
        attachment.watched.iter().map(|(argument, pending)| Watch::new(*argument, tensor(argument), *pending));
    let hooks = torch.saving_hooks(py)?;
    let given = hooks.as_ref().map(|hooks| hooks::select(backwards, hooks, &mut saved)).transpose()?.flatten();
    let (store, saved) = Store::new(py, saved, hooks.is_some(), watches.collect::<PyResult<_>>()?)?;
    let state = State {
        backwards: backwards.clone(),
        bindings: bindings.clone(),
        buffers: attachment.buffers.iter().map(|slot| tensor(slot).clone().unbind()).collect(),
        store,
        wanted: Mutex::default(),
        origin: origin.transpose()?.map(Bound::unbind),
        returned: Returned::default(),
        lent: PyOnceLock::new(),
    };
    let parts = (state, PyTuple::new(py, outputs)?, PyTuple::new(py, saved)?);
    let parts = parts.into_pyobject(py)?.into_any();
    let own = inputs.enumerate().filter(|&(at, _)| backwards.backward.returned_as(at).is_none());
    let edges = attachment.relay.iter().map(tensor).chain(own.map(|(_, input)| input));
    let args = PyTuple::new(py, std::iter::once(&parts).chain(edges).collect::<Vec<_>>())?;
    match given {
        None => torch.attach.call1(py, args).map(drop),
        Some(given) => torch.node_module.call_method1(py, "attach_with_hooks", (hooks, given, args)).map(drop),
    }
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

/// `saved_tensors` of a node, with those that autograd does not hold for it.
#[pyfunction]
pub fn node_saved_tensors<'py>(ctx: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTuple>> {
    let Ok(state) = State::of(ctx) else { return Ok(PyTuple::empty(ctx.py())) };
    state.get().store.expect_objects();
    let saved = state.get().store.tensors(ctx)?;
    PyTuple::new(ctx.py(), saved.iter().map(|tensor| tensor.object(ctx.py())).collect::<PyResult<Vec<_>>>()?)
}

/// `Function.backward`.
#[pyfunction]
#[pyo3(signature = (ctx, *tangents))]
pub fn node_backward<'py>(ctx: &Bound<'py, PyAny>, tangents: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
    let py = ctx.py();
    catch_panic(|| {
        let state = ctx.getattr(intern!(py, "state"))?;
        let gradients = match state.cast::<Twin>() {
            Ok(twin) => twin_backward(ctx, twin.get(), tangents).map(|()| vec![None])?,
            Err(_) => {
                let state = state.cast::<State>()?.get();
                return_to_origin(ctx, state, backward(ctx, state, tangents)?)?
            }
        };
        // The first argument of `forward` is not a tensor.
        PyTuple::new(py, std::iter::once(None).chain(gradients).collect::<Vec<_>>())
    })
}

fn backward<'py>(
    ctx: &Bound<'py, PyAny>,
    state: &State,
    arrived: &Bound<'py, PyTuple>,
) -> PyResult<Vec<Option<Tensor<'py>>>> {
    let (py, State { backwards, bindings, store, .. }) = (ctx.py(), state);
    let (torch, backward) = (Torch::get(py)?, &backwards.backward);
    let present = |tangent: Tensor<'py>| (!tangent.is_none()).then_some(tangent);
    let mut tangents: Vec<_> = arrived.iter().take(backward.outputs()).map(present).collect();
    tangents.extend(state.returned.take(py, backward.operands().len())?);

    let counts_flops = ambient::has_dispatch_modes() && compat!(py, "counts_flops").call0()?.is_truthy()?;
    let mut is_ordinary = !counts_flops && !torch.is_transformed(py, tangents.iter().flatten())?;
    let layouts = tangents.iter().zip(backward.tangent_types()).map(|(tangent, ty)| {
        let tangent = tangent.as_ref()?;
        is_ordinary &= torch.can_run_on(tangent, ty);
        let real = TensorRef::of(tangent).filter(|real| real.is_ordinary());
        Some(real.map_or_else(|| Layout::contiguous(ty.rank()), |real| Layout::of(real.sizes(), real.strides())))
    });
    let whole =
        Request { tangents: layouts.collect(), wants: backwards.whole_wants().to_vec(), had_hooks: store.had_hooks };
    let exact = || pass::request(ctx, state, &whole);
    let tangents: Vec<_> = tangents.into_iter().flatten().collect();

    let (mut saved, is_intact) = take_saved(ctx, state, &whole)?;

    let checks_for_nan = torch.checks_for_nan(py)?;
    let is_custom = backward.calls_custom_operator;
    let is_autocast = (backward.feels_autocast() || is_custom) && torch.is_any_autocast_enabled(py)?;
    let must_bypass_delegate = !is_intact && backward.is_delegated();
    let creates_graph = ambient::is_grad_enabled();
    if !is_ordinary || checks_for_nan || is_autocast || must_bypass_delegate || creates_graph {
        let mode = match (checks_for_nan, is_ordinary && !(is_autocast && is_custom)) {
            (true, _) => Mode::Checked,
            (false, true) => Mode::Compiled { creates_graph },
            (false, false) => Mode::Interpreted,
        };
        store.expect_objects();
        let variant = backwards.formulas.variant(py, backward, exact()?, mode, bindings)?;
        // A partial pass may have freed it.
        let relay = saved.last().filter(|last| creates_graph && backwards.exposes && !last.is_none());
        let relay = relay.map(|relay| relay.object(py)).transpose()?;
        let mut args = backwards.formulas.arguments(py, backward, &variant, relay, saved, bindings)?;
        args.extend(tangents.iter().cloned().chain(state.buffers(py)));
        return state.deliver(&variant.results, &tangents, &variant.call(py, args, bindings)?);
    }
    // The program for all gradients serves any pass, unless it would read, write or raise where this one does not.
    let shared = (is_intact && !backward.has_effects).then(|| backwards.program(py, &whole, &saved).ok()).flatten();
    let program = shared.map_or_else(|| backwards.program(py, &exact()?, &saved), Ok)?;
    saved.truncate(backward.reads());
    saved.extend(tangents.iter().cloned().chain(state.buffers(py)).map(Held::Object));
    let inputs = saved.into_iter().map(Held::into_bare).collect::<PyResult<_>>()?;
    let outputs = to_objects(py, program.runner.run_bare(py, inputs, &mut bindings.clone())?)?;
    state.deliver(&program.results, &tangents, &outputs)
}

/// Leaves with the node's origin the gradients that belong there, and gives those of its edges.
fn return_to_origin<'py>(
    ctx: &Bound<'py, PyAny>,
    state: &State,
    gradients: Vec<Option<Tensor<'py>>>,
) -> PyResult<Vec<Option<Tensor<'py>>>> {
    let Some(origin) = &state.origin else { return Ok(gradients) };
    let (wants, mut returned, mut sent) = (pass::wants(ctx, state)?, Vec::new(), vec![None]);
    for (input, (gradient, &want)) in gradients.into_iter().zip(wants.iter()).enumerate() {
        match state.backwards.backward.returned_as(input) {
            Some(_) if want == Want::Nothing => {}
            Some(operand) => returned.extend(gradient.map(|gradient| (operand, gradient.unbind()))),
            None => sent.push(gradient),
        }
    }
    origin.get().returned.leave(ctx.py(), returned)?;
    Ok(sent)
}

/// Leaves the tangents with the twin's origin. The relay gets no gradient, and the engine runs the origin all the same.
fn twin_backward(ctx: &Bound<'_, PyAny>, twin: &Twin, tangents: &Bound<'_, PyTuple>) -> PyResult<()> {
    let origin = pass::origin_of_twin(ctx)?;
    let is_wanted = pass::operands_wanted(&origin)?;
    let arrived = twin.operands.iter().copied().zip(tangents.iter().map(Bound::unbind));
    let returned = arrived.filter(|(operand, tangent)| !tangent.is_none(ctx.py()) && is_wanted(*operand)).collect();
    State::of(&origin)?.get().returned.leave(ctx.py(), returned)
}

/// Checks and frees what eager does in this pass. Says whether all tensors are intact, and not only those it uses.
fn take_saved<'py>(ctx: &Bound<'py, PyAny>, state: &State, whole: &Request) -> PyResult<(Vec<Held<'py>>, bool)> {
    let (py, State { backwards, store, .. }) = (ctx.py(), state);
    let (backward, frees) = (&backwards.backward, !engine::keeps_graph());
    let opened = store.open(ctx, backward)?;
    let scope = || backwards.scope(&pass::request(ctx, state, whole)?);
    let limited = (!opened.is_intact).then(scope).transpose()?;
    if let Some(scope) = &limited {
        store.check(py, &opened, &scope.runs, &scope.uses)?;
    }
    let lacks_tangents = whole.tangents[..backward.outputs()].contains(&None);
    if frees && (limited.is_some() || lacks_tangents || pass::lacks_wants(ctx, state)?) {
        let scope = scope()?;
        if limited.is_some() || scope.runs.contains(&false) {
            store.keep_rest(ctx, backward, &opened, &scope.runs)?;
        }
    }
    let mut saved = store.take(ctx, opened, backward, &state.bindings)?;
    backwards.expanded.restore(&mut saved)?;
    Ok((saved, limited.is_none()))
}
