//! Moves the steps of a plan, once they have their memory and before the plan is checked:
//!
//! 1. [`gather`] brings short GPU launches at the edges of a program together.
//! 2. [`waits`] sinks each wait to the first step that needs it.
//! 3. [`batches`] finds the GPU launches that may be issued as one.
//!
//! Each asks [`hazards`] what may pass what. Steps that may raise never pass each other.

mod batches;
mod gather;
mod hazards;
mod waits;

use firesteel_ir::Device;
use firesteel_ir::program::Step;

use crate::{Plan, Purpose};

pub fn order(plan: &mut Plan) {
    let uses_a_gpu = plan.program.steps.iter().any(is_gpu_launch);
    if uses_a_gpu {
        rearrange(plan, gather::gather(&plan.program));
    }
    if plan.program.steps.iter().any(|step| matches!(step, Step::Wait(_))) {
        rearrange(plan, waits::sink(&plan.program));
    }
    if uses_a_gpu {
        rearrange(plan, batches::form(&plan.program));
    }
}

/// An entry in the new order of a program's steps.
#[derive(Debug)]
enum Entry {
    /// The step that was at this position.
    Old(usize),
    New(Step),
}

fn rearrange(plan: &mut Plan, order: Vec<Entry>) {
    let Plan { program, purposes } = plan;
    let mut old: Vec<_> = program.steps.drain(..).zip(purposes.drain(..)).map(Some).collect();
    let mut stamps = program.stamps.iter_mut().peekable();
    for entry in order {
        let (step, purpose) = match entry {
            Entry::New(step) => (step, Purpose::Order),
            Entry::Old(at) => {
                let (step, purpose) = old[at].take().expect("a step has one place");
                // A stamp stays with the next step that may raise.
                while let Some(stamp) = stamps.next_if(|stamp| stamp.0 <= at && step.may_raise()) {
                    stamp.0 = program.steps.len();
                }
                (step, purpose)
            }
        };
        program.steps.push(step);
        purposes.push(purpose);
    }
    stamps.for_each(|stamp| stamp.0 = program.steps.len());
}

fn is_gpu_launch(step: &Step) -> bool {
    matches!(step, Step::Launch(launch) if launch.device != Device::Cpu)
}

#[cfg(test)]
mod tests;
