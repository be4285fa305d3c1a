//! Runs the steps of a program where a profiler, a report or the log wants to see each one.

use std::time::Instant;

use firesteel_ir::program::{Buffer, View};
use smallvec::SmallVec;

use super::Frame;
use crate::control::Transfer;
use crate::executable::{Action, Callee};
use crate::{Host, Performer, TensorShape, Watched};

impl<'r, H: Host> Frame<'r, H> {
    pub(super) fn step_watched(&mut self, action: &'r Action<H::Operator>) -> Result<(), H::Error> {
        let results: SmallVec<[Buffer; 4]>;
        let (performer, name, buffers): (_, &str, &[Buffer]) = match action {
            Action::Launch(call) if let Some((name, results)) = &call.routine => (Performer::Routine, name, results),
            Action::Launch(call) => (Performer::Kernel, &call.launch.name, &call.launch.buffers),
            Action::Routine(routine) => (Performer::Routine, routine.name, &routine.results),
            // The steps of its body show in its place.
            Action::Call(call) if let Callee::Regions(Transfer::Invoke(_)) = call.callee => return self.step(action),
            Action::Call(call) | Action::Start(_, call) => {
                results = call.results.iter().filter_map(|result| result.tensor().copied()).collect();
                let performer =
                    if let Callee::Library(_) = call.callee { Performer::Library } else { Performer::Routine };
                (performer, &call.name, &results)
            }
            _ => return self.step(action),
        };
        let structured = self.executable.structured.get(&self.next);
        let shapes: Option<Vec<_>> = match structured {
            Some(structured) => structured.call.operands().into_iter().map(|view| self.shape_of(view)).collect(),
            None if performer == Performer::Kernel => {
                buffers.iter().map(|&buffer| self.shape_of(&View { buffer, window: None })).collect()
            }
            None => None,
        };
        let (host, shapes, start) = (self.host, &shapes.unwrap_or_default(), Instant::now());
        host.watch(Watched { performer, name, buffers, shapes, structured }, &mut || self.step(action))?;
        let micros = start.elapsed().as_micros();
        match performer {
            Performer::Kernel | Performer::Routine => tracing::trace!(micros, kernel = %name),
            Performer::Library => tracing::trace!(micros, library = %name),
        }
        Ok(())
    }

    /// `None` if a size has no value, which the step itself will report.
    fn shape_of(&self, View { buffer, window }: &View) -> Option<TensorShape> {
        let declared = &self.executable.buffers[*buffer];
        let sizes = match window {
            Some(window) => window.sizes.iter().map(|size| size.evaluate(self.bindings).ok()).collect::<Option<_>>()?,
            None => declared.shape.evaluate(self.bindings).ok()?.sizes.clone(),
        };
        Some(TensorShape { dtype: declared.dtype, sizes })
    }
}
