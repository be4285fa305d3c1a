//! Library calls that go on beside the program, from their start to the wait for their stream.

use firesteel_ir::program::Stream;

use super::Frame;
use crate::executable::LibraryCall;
use crate::{Host, Returned, Returns};

pub(super) struct Started<'r, H: Host> {
    stream: Stream,
    call: &'r LibraryCall<H::Operator>,
    /// They are admitted only once they are complete, since that may copy them.
    returns: Returns<H::Tensor>,
}

impl<'r, H: Host> Frame<'r, H> {
    pub(super) fn start(&mut self, stream: Stream, call: &'r LibraryCall<H::Operator>) -> Result<(), H::Error> {
        let returns = self.call(call)?;
        self.started.push(Started { stream, call, returns });
        Ok(())
    }

    pub(super) fn wait(&mut self, stream: Stream) -> Result<(), H::Error> {
        while let Some(at) = self.started.iter().position(|started| started.stream == stream) {
            let started = self.started.remove(at);
            self.complete(&started)?;
            self.admit_results(started.call, started.returns)?;
        }
        Ok(())
    }

    /// For a run that has failed: the caller must not find its tensors still in use.
    pub(super) fn drain_streams(&self) {
        self.started.iter().for_each(|started| _ = self.complete(started));
    }

    fn complete(&self, Started { call, returns, .. }: &Started<'r, H>) -> Result<(), H::Error> {
        for returned in returns {
            if let Returned::Tensor { tensor, .. } = returned {
                self.host.wait(tensor)?;
            }
        }
        call.written.iter().try_for_each(|&buffer| self.host.wait(self.tensor(buffer)?))
    }
}
