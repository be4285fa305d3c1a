//! The piece of a launch that one thread runs at a time: the contract between the launcher and the two code paths.
//!
//! The launcher cuts the iteration space into boxes and owns threads, scratch memory and the final result of
//! [`Write::Columns`] and [`Write::Total`]. A [`Body`] runs one box, and knows nothing of the others.

use firesteel_ir::kernel::{Action, Axis, Fault, Int, Kernel, Write};

/// The positions `start..end` along one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Span {
    pub start: i64,
    pub end: i64,
}

impl Span {
    pub fn len(self) -> usize {
        (self.end - self.start) as usize
    }
}

/// An axis that a body walks in vectors is cut only at multiples of `length`, a power of two.
#[derive(Clone, Copy)]
pub(crate) struct Granule {
    pub slot: usize,
    pub length: usize,
}

pub(crate) struct Task<'a> {
    pub buffers: &'a [*mut u8],
    pub params: &'a [u64],
    /// The box: a span for each axis, at [`slot`]. Row spans are never empty. Inner spans are whole, and so may be
    /// empty, if the kernel reduces rows; otherwise they are any part of the space, and never empty.
    pub spans: &'a [Span],
    /// An array for each effect that [`folds`], in the order of the effects, of the stored value's (widened) type.
    /// The body combines its values *into* what is there, and never touches the effect's own buffer.
    /// - `Total`, or `Columns` with no space: one element. A float sum over the box must be as accurate as pairwise.
    /// - `Columns`: dense and row-major over the box's spans of the space, so element 0 belongs to their starts.
    ///   Adding row after row is accurate enough, as such a box has few rows unless [`Body::carries_columns`].
    pub partials: &'a [*mut u8],
    /// [`Body::scratch_bytes`] of memory, aligned to 64, with arbitrary (but initialized) contents.
    pub scratch: *mut u8,
}

/// A kernel in a form that can run.
pub(crate) trait Body: Send + Sync {
    /// How much scratch memory suffices for every box within `whole`, the spans of the entire launch.
    fn scratch_bytes(&self, whole: &[Span]) -> usize;

    /// Whether its float sums over columns are accurate however many rows a box has.
    fn carries_columns(&self) -> bool {
        false
    }

    /// Does the kernel's effects at all points of the box. Scatters act in row-major order.
    ///
    /// # Safety
    /// The task is as its fields describe, and its buffers hold every address that the kernel touches in the box.
    unsafe fn run(&self, task: &Task<'_>) -> Result<(), Fault>;
}

/// The index of `axis` in [`Task::spans`]: row axes first, then those of each space in turn.
pub(crate) fn slot(kernel: &Kernel, axis: Axis) -> usize {
    match axis {
        Axis::Row(axis) => axis,
        Axis::Inner { space, axis } => {
            kernel.rows.len() + kernel.spaces[..space].iter().map(Vec::len).sum::<usize>() + axis
        }
    }
}

/// The extents of all axes, in [`slot`] order.
pub(crate) fn extents(kernel: &Kernel) -> impl Iterator<Item = Int> {
    kernel.rows.iter().chain(kernel.spaces.iter().flatten()).copied()
}

/// Whether the action goes through [`Task::partials`].
pub(crate) fn folds(action: &Action) -> bool {
    matches!(action, Action::Store { write: Write::Columns(_) | Write::Total(_), .. })
}
