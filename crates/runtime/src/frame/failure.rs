//! What a run that fails still owes the caller, who may catch the error and carry on with the inputs.

use firesteel_ir::program::Buffer;
use firesteel_ir::{Stamp, WriteThrough};
use rustc_hash::FxHashMap;

use super::Frame;
use crate::Host;
use crate::executable::{Action, Place};
use crate::shape::Shape;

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
        let due = self.executable.stamps.iter().take_while(|&&(at, ..)| at <= done.len());
        let stamps: FxHashMap<Buffer, Stamp> = written.chain(due.map(|&(_, input, stamp)| (input, stamp))).collect();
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
            Self::Routine(routine) => routine.epilogue.as_ref().map_or(&[], |(call, _)| &call.written),
            Self::Call(call) | Self::Start(_, call) => &call.written,
            Self::Batch(_) | Self::Wait(_) => &[],
            Self::Allocate(_) | Self::Reuse { .. } | Self::Item { .. } | Self::Release(_) => &[],
        }
    }
}
