//! Carries out a call plan on the arguments and the forward's results.

use std::sync::Arc;

use cranelift_entity::EntityRef;
use firesteel_autograd::{Action, Attachment, CallPlan, Slot};
use firesteel_ir::{Arg, Bindings, BrokenIr};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use super::backwards::Backwards;
use super::node;
use super::stand_in::StandIn;
use crate::convert::{Raise, constant_to_py, scalar_to_py};
use crate::host::{Bare, Held, Replayed, TensorRef, ambient, to_objects};

/// A [`CallPlan`] with its Python objects looked up.
pub struct Plan {
    steps: Vec<Step>,
    outputs: Vec<Arg<Slot>>,
    /// From this slot on, the forward's results are only saved.
    first_private: Option<Slot>,
}

/// What a call holds while its plan is carried out.
struct Slots<'py> {
    /// With `None` in the place of each private result.
    objects: Vec<Bound<'py, PyAny>>,
    first_private: usize,
    private: Vec<Bare>,
}

enum Step {
    Bump { tensor: Slot, by: u32 },
    StandIn(StandIn),
    RequireGrad(Slot),
    Attach { attachment: Attachment, backwards: Arc<Backwards> },
    Replay { operator: Replayed, operands: Vec<Slot>, results: usize, grad_enabled: bool },
    Rebind { argument: Slot, to: Slot },
}

impl Plan {
    pub fn load(py: Python<'_>, plan: CallPlan, backwards: &[Arc<Backwards>]) -> PyResult<Self> {
        let private = |action: &Action| match action {
            Action::Attach(it) => backwards[it.backward].backward.private.iter().map(|&at| it.saved[at]).min(),
            _ => None,
        };
        let first_private = plan.actions.iter().filter_map(private).min();
        let load = |action| {
            Ok(match action {
                Action::Bump { tensor, by } => Step::Bump { tensor, by },
                Action::StandIn(ty) => Step::StandIn(StandIn::new(py, ty)?),
                Action::RequireGrad(tensor) => Step::RequireGrad(tensor),
                Action::Attach(attachment) => {
                    Step::Attach { backwards: backwards[attachment.backward].clone(), attachment }
                }
                Action::Replay { call, results, grad_enabled } => {
                    let operands = call.operands().into_iter().copied().collect();
                    Step::Replay { operator: Replayed::load(py, &call, results)?, operands, results, grad_enabled }
                }
                Action::Rebind { argument, to } => Step::Rebind { argument, to },
            })
        };
        let steps = plan.actions.into_iter().map(load).collect::<PyResult<_>>()?;
        Ok(Self { steps, outputs: plan.outputs, first_private })
    }

    /// Gives the call's outputs, from its arguments and the forward's results.
    pub fn finish<'py>(
        &self,
        py: Python<'py>,
        mut objects: Vec<Bound<'py, PyAny>>,
        mut results: Vec<Bare>,
        bindings: &Bindings,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let count = objects.len() + results.len();
        let first_private = self.first_private.map_or(count, Slot::index);
        objects.extend(to_objects(py, results.drain(..first_private - objects.len()))?);
        objects.resize(count, py.None().into_bound(py));
        let mut slots = Slots { objects, first_private, private: results };
        for step in &self.steps {
            step.perform(py, &mut slots, bindings)?;
        }
        let outputs = self.outputs.iter().map(|output| output_to_py(py, output, &slots.objects, bindings));
        PyTuple::new(py, outputs.collect::<PyResult<Vec<_>>>()?)
    }
}

fn output_to_py<'py>(
    py: Python<'py>,
    output: &Arg<Slot>,
    slots: &[Bound<'py, PyAny>],
    bindings: &Bindings,
) -> PyResult<Bound<'py, PyAny>> {
    match output {
        Arg::None => Ok(py.None().into_bound(py)),
        Arg::Tensor(slot) => Ok(slots[slot.index()].clone()),
        Arg::Scalar(scalar) => scalar_to_py(py, scalar, bindings),
        Arg::Complex(_) | Arg::Host(_) => constant_to_py(py, output),
        other => Err(BrokenIr(format!("cannot return {other:?}")).raise()),
    }
}

impl Step {
    fn perform<'py>(&self, py: Python<'py>, slots: &mut Slots<'py>, bindings: &Bindings) -> PyResult<()> {
        let Slots { objects: slots, first_private, private } = slots;
        match self {
            Self::Bump { tensor, by } => {
                if let Some(tensor) = TensorRef::of(&slots[tensor.index()]) {
                    tensor.bump_version(*by);
                }
            }
            Self::StandIn(stand_in) => slots.push(stand_in.make(py, bindings)?),
            Self::RequireGrad(tensor) => _ = slots[tensor.index()].call_method0(intern!(py, "requires_grad_"))?,
            Self::Attach { attachment, backwards } => {
                let held = |slot: &Slot| match slot.index().checked_sub(*first_private) {
                    Some(at) => Held::Bare(private[at].clone()),
                    None => Held::Object(slots[slot.index()].clone()),
                };
                let saved = attachment.saved.iter().map(held).collect();
                ambient::with_grad_mode(true, || node::attach(py, attachment, backwards, slots, saved, bindings))?;
            }
            Self::Replay { operator, operands, results, grad_enabled } => {
                let operands: SmallVec<[_; 2]> = operands.iter().map(|slot| slots[slot.index()].clone()).collect();
                let made = ambient::with_grad_mode(*grad_enabled, || operator.call(py, &operands, bindings))?;
                if made.len() < *results {
                    return Err(BrokenIr("a view operator gave fewer views than were recorded".into()).raise());
                }
                slots.extend(made.into_iter().take(*results));
            }
            Self::Rebind { argument, to } => {
                rebind(&slots[argument.index()], &slots[to.index()])?;
                slots[to.index()] = slots[argument.index()].clone();
            }
        }
        Ok(())
    }
}

fn rebind(argument: &Bound<'_, PyAny>, to: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = argument.py();
    let is_view_of_it = match (TensorRef::of(argument), TensorRef::of(to)) {
        (Some(argument), Some(to)) => argument.storage_id() == to.storage_id(),
        _ => false,
    };
    if !is_view_of_it || argument.getattr("grad_fn")?.is_none() {
        return argument.setattr("data", to);
    }
    // Its history has to learn of the new shape. The plan has already moved its version.
    py.import("firesteel._compat")?.call_method1("restride", (argument, to)).map(drop)
}
