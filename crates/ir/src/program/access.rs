//! What each step does to the buffers that it names. Every analysis of a program starts from this.

use smallvec::{SmallVec, smallvec};

use super::{Buffer, Factor, Launch, Param, Program, Step, View};
use crate::{Call, Device, Effect};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Define,
    Read,
    /// It may read too.
    Write,
    /// It ends the buffer's life.
    Free,
}

pub type Accesses = SmallVec<[(Buffer, Access); 8]>;

impl Program {
    /// A buffer may come more than once. Those of a [`Step::Start`] last until its wait, which lists none itself.
    pub fn accesses(&self, step: &Step) -> Accesses {
        match step {
            &Step::Allocate(buffer) => smallvec![(buffer, Access::Define)],
            &Step::Reuse { from, to } => smallvec![(from, Access::Free), (to, Access::Define)],
            &Step::Release(buffer) => smallvec![(buffer, Access::Free)],
            Step::Launch(launch) => self.launch_accesses(launch),
            Step::Routine(routine) => {
                let call = &routine.structured.call;
                let mut accesses: Accesses = call.operands().iter().map(|view| (view.buffer, Access::Read)).collect();
                if let Some(launch) = &routine.prologue {
                    accesses.extend(self.launch_accesses(launch));
                    let factor = Factor::computed_by(&self.kernels[launch.kernel], launch);
                    accesses.retain(|(buffer, _)| Some(*buffer) != factor);
                }
                accesses.extend(call.tensor_results().map(|view| (view.buffer, Access::Write)));
                accesses.extend(routine.epilogue.iter().flat_map(|launch| self.launch_accesses(launch)));
                accesses
            }
            Step::Call(call) | Step::Start { call, .. } => call_accesses(call),
            Step::Batch(_) | Step::Wait(_) => Accesses::new(),
        }
    }

    fn launch_accesses(&self, launch: &Launch) -> Accesses {
        let mut accesses: Accesses = launch.buffers.iter().map(|&buffer| (buffer, Access::Read)).collect();
        for (store, _) in self.kernels[launch.kernel].stores() {
            accesses[store.buffer].1 = Access::Write;
        }
        for param in &launch.params {
            if let Param::Element { buffer, .. } = *param {
                accesses.push((buffer, Access::Read));
            }
        }
        accesses
    }
}

fn call_accesses(call: &Call<View>) -> Accesses {
    let mut accesses: Accesses = call.operands().iter().map(|view| (view.buffer, Access::Read)).collect();
    for &operand in &call.writes {
        accesses[operand].1 = Access::Write;
    }
    accesses.extend(call.tensor_results().map(|view| (view.buffer, Access::Define)));
    accesses
}

impl Step {
    /// Whether it may fail in a way that the caller can catch. A check that fails on a GPU ends the device's context.
    pub fn may_raise(&self) -> bool {
        match self {
            Self::Launch(launch) => launch.device == Device::Cpu && !launch.failures.is_empty(),
            Self::Routine(routine) => routine.structured.call.effect != Effect::Pure,
            Self::Call(call) | Self::Start { call, .. } => call.effect != Effect::Pure,
            Self::Allocate(_) | Self::Reuse { .. } | Self::Release(_) | Self::Batch(_) | Self::Wait(_) => false,
        }
    }

    /// Whether it can do without a tensor of the host's for each of its buffers.
    pub fn needs_only_addresses(&self) -> bool {
        matches!(self, Self::Allocate(_) | Self::Reuse { .. } | Self::Release(_) | Self::Launch(_) | Self::Routine(_))
    }
}
