//! What a run that fails still owes the caller, who may catch the error and carry on with the inputs.

use firesteel_ir::program::{Buffer, Program, Step};
use firesteel_ir::{Stamp, WriteThrough};
use rustc_hash::FxHashMap;

use super::Frame;
use crate::Host;
use crate::executable::{Action, Place};
use crate::shape::Shape;

/// A program's stamps, each with the number of library calls and checking kernels before it. Unlike the position of a
/// step, that is the same among the actions.
pub(crate) struct Stamps(Vec<(usize, Buffer, Stamp)>);

impl Stamps {
    pub fn of(program: &Program) -> Self {
        let counts = |step: &&Step| match step {
            Step::Call(_) | Step::Start { .. } => true,
            Step::Launch(launch) => !launch.failures.is_empty(),
            Step::Allocate(_) | Step::Reuse { .. } | Step::Release(_) | Step::Batch(_) | Step::Wait(_) => false,
        };
        let (mut stamps, mut from, mut count) = (Vec::new(), 0, 0);
        for &(step, input, stamp) in &program.stamps {
            count += program.steps[from..step].iter().filter(counts).count();
            from = step;
            stamps.push((count, input, stamp));
        }
        Self(stamps)
    }

    fn after<O>(&self, done: &[Action<O>]) -> impl Iterator<Item = (Buffer, Stamp)> {
        let counts = |action: &&Action<O>| match action {
            Action::Call(_) | Action::Start(..) | Action::Routine(_) | Action::Item { .. } => true,
            Action::Launch(call) => !call.launch.failures.is_empty(),
            Action::Allocate(_) | Action::Reuse { .. } | Action::Release(_) | Action::Batch(_) | Action::Wait(_) => {
                false
            }
        };
        let passed = done.iter().filter(counts).count();
        self.0.iter().take_while(move |&&(count, ..)| count <= passed).map(|&(_, input, stamp)| (input, stamp))
    }
}

impl<H: Host> Frame<'_, H> {
    /// Ends a run that has failed after the actions `done`.
    #[cold]
    pub(super) fn abandon(&self, done: &[Action<H::Operator>], failed: &Action<H::Operator>) {
        // The first error is the one to report.
        self.drain_streams();
        if let Action::Call(call) | Action::Start(_, call) = failed {
            call.through.iter().for_each(|through| _ = self.write_through(&call.operands[through.operand], through));
        }
        _ = self.write_back();
        // An interrupt or a lack of memory may come after a write that no commit foresaw.
        let unforeseen = Stamp { versions: 1, tracked: false };
        let written = done.iter().flat_map(Action::written).map(|&buffer| (buffer, unforeseen));
        let stamps: FxHashMap<Buffer, Stamp> = written.chain(self.executable.stamps.after(done)).collect();
        let copied: FxHashMap<_, _> = self.write_backs.iter().map(|(input, theirs, _)| (input, theirs)).collect();
        for input in &self.executable.inputs {
            let theirs = copied.get(input).copied().or_else(|| self.tensor(*input).ok());
            if let (Some(theirs), Some(&stamp)) = (theirs, stamps.get(input)) {
                self.host.stamp(theirs, stamp);
            }
        }
    }

    fn write_through(&self, copy: &Place, WriteThrough { input, window, .. }: &WriteThrough) -> Result<(), H::Error> {
        let Some(&input) = self.executable.inputs.get(*input) else { return Ok(()) };
        let target = self.view(self.tensor(input)?, &Shape::new(&window.offset, &window.sizes, &window.strides))?;
        self.copy_elements(&target, self.window(copy)?.as_ref().map_or_else(|| self.tensor(copy.buffer), Ok)?)
    }
}

impl<O> Action<O> {
    fn written(&self) -> &[Buffer] {
        match self {
            Self::Launch(call) => &call.written,
            Self::Routine(routine) => routine.epilogue.as_ref().map_or(&[], |epilogue| &epilogue.call.written),
            Self::Call(call) | Self::Start(_, call) => &call.written,
            Self::Batch(_) | Self::Wait(_) => &[],
            Self::Allocate(_) | Self::Reuse { .. } | Self::Item { .. } | Self::Release(_) => &[],
        }
    }
}
