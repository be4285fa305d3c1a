//! Kernels as generated code, for any instruction set.
//!
//! [`plan`] decides how a kernel is walked, a [`Backend`] turns that into a function, and a [`Machine`] runs it.

pub(crate) mod backend;
pub(crate) mod plan;

use std::any::Any;
use std::ops::Range;

use backend::{Backend, Entry, Failure};
use firesteel_ir::kernel::{Axis, Fault, Kernel};
use memmap2::{Mmap, MmapMut};
use once_cell::race::OnceBox;
use plan::{Direction, LINE, MAX_UNROLL, Plan, Thresholds};

use crate::CpuError;
use crate::portable::Portable;
use crate::task::{Body, Granule, Span, Task, slot};

/// A kernel that needs a larger stack frame runs on the portable path: a pool's threads may have small stacks.
const MAX_FRAME_BYTES: usize = 256 << 10;

/// A function in memory that is never writable and executable at once.
struct Routine {
    memory: Mmap,
    entry: usize,
    /// The buffers that must start on a cache line.
    aligned: Vec<usize>,
    /// The code points into this.
    _pinned: Box<dyn Any + Send + Sync>,
}

impl Routine {
    /// `None` if the frame is too large.
    fn compile(kernel: &Kernel, plan: &Plan, backend: impl Backend) -> Result<Option<Self>, CpuError> {
        let object = backend.generate(kernel, plan)?;
        if object.frame_bytes > MAX_FRAME_BYTES {
            return Ok(None);
        }
        let mut memory = MmapMut::map_anon(object.bytes.len())?;
        memory.copy_from_slice(&object.bytes);
        let (entry, aligned) = (object.entry, plan.aligned.clone());
        Ok(Some(Self { memory: memory.make_exec()?, entry, aligned, _pinned: object.pinned }))
    }
}

pub(crate) struct Machine {
    /// The first that a task's buffers suit is run. The last suits any. They use scratch memory alike.
    routines: Vec<Routine>,
    scratch: Scratch,
    granule: Option<Granule>,
    holds_columns: bool,
    kernel: Kernel,
    /// For the rare launch with an empty space, which spares the generated loops a test.
    fallback: OnceBox<Portable>,
}

/// Scratch memory is a record for each step along the axes in `slots`. The last of them steps by `step`.
struct Scratch {
    slots: Range<usize>,
    step: usize,
    record_bytes: usize,
}

impl Machine {
    pub fn compile(kernel: &Kernel, backend: impl Backend, streaming: Thresholds) -> Result<Self, CpuError> {
        let unit = backend.vector_unit();
        let plan = Plan::of(kernel, unit, Some(streaming));
        let mut routines = vec![Routine::compile(kernel, &plan, backend)?];
        if !plan.aligned.is_empty() {
            routines.push(Routine::compile(kernel, &Plan::of(kernel, unit, None), backend)?);
        }
        let routines = routines.into_iter().collect::<Option<_>>().unwrap_or_default();
        let slots = plan.kept.space.map_or(0..0, |space| {
            let first = slot(kernel, Axis::Inner { space, axis: 0 });
            first..first + kernel.spaces[space].len()
        });
        let scratch = match plan.direction {
            Direction::Rows => Scratch { slots, step: 1, record_bytes: plan.kept.record_bytes * MAX_UNROLL },
            _ => Scratch { slots, step: unit.lanes, record_bytes: plan.kept.record_bytes },
        };
        let vectors = plan.direction.axis(kernel, (!kernel.reduces_rows()).then_some(0));
        let granule = vectors.map(|axis| Granule { slot: slot(kernel, axis), length: MAX_UNROLL * unit.lanes });
        let holds_columns = plan.held_columns.is_some();
        Ok(Self { routines, scratch, granule, holds_columns, kernel: kernel.clone(), fallback: OnceBox::new() })
    }

    pub fn granule(&self) -> Option<Granule> {
        self.granule
    }

    /// What runs instead of the generated code, if anything must.
    fn fallback(&self, spans: &[Span]) -> Option<&Portable> {
        let is_needed = self.routines.is_empty() || spans.iter().any(|span| span.len() == 0);
        is_needed.then(|| self.fallback.get_or_init(|| Box::new(Portable::new(&self.kernel))))
    }
}

impl Body for Machine {
    fn carries_columns(&self) -> bool {
        self.holds_columns && !self.routines.is_empty()
    }

    fn scratch_bytes(&self, whole: &[Span]) -> usize {
        if let Some(fallback) = self.fallback(whole) {
            return fallback.scratch_bytes(whole);
        }
        whole[self.scratch.slots.clone()].split_last().map_or(0, |(last, outer)| {
            let lines: usize = outer.iter().map(|span| span.len()).product();
            lines * last.len().div_ceil(self.scratch.step) * self.scratch.record_bytes
        })
    }

    unsafe fn run(&self, task: &Task<'_>) -> Result<(), Fault> {
        let &Task { buffers, params, spans, partials, scratch } = task;
        if let Some(fallback) = self.fallback(spans) {
            // SAFETY: the caller's promise.
            return unsafe { fallback.run(task) };
        }
        let suits = |routine: &&Routine| routine.aligned.iter().all(|&buffer| buffers[buffer].addr() % LINE == 0);
        let routine = self.routines.iter().find(suits).expect("the last routine suits any buffers");
        let mut failure = Failure { code: -1, witness: 0 };
        // SAFETY: a function of this type was emitted there, for a processor such as this; and the caller's promise.
        unsafe {
            let entry = std::mem::transmute::<*const u8, Entry>(routine.memory[routine.entry..].as_ptr());
            entry(buffers.as_ptr(), params.as_ptr(), spans.as_ptr(), partials.as_ptr(), scratch, &mut failure);
        }
        u32::try_from(failure.code).map_or(Ok(()), |code| Err(Fault { code, witness: failure.witness }))
    }
}
