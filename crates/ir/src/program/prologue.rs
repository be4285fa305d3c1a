//! The form of a prologue, which lets a product on any device compute a block of its factor at a time.

use super::{Buffer, Launch, Window};
use crate::Size;
use crate::kernel::{Axis, Int, Kernel, Write};

/// A batch of matrices that fills a buffer, as *lines* that follow each other in memory: its rows, or else its columns.
///
/// The row axes of a prologue count the lines, in order, and its one space covers a line. Each step along the first axis
/// of that space covers the next piece of the line, so a block is a range of lines by a range of pieces. The kernel
/// neither reduces nor checks, and all its stores assign to the factor, which it does not load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Factor {
    /// Of all the matrices together.
    pub lines: Size,
    /// The elements of a line.
    pub length: Size,
    pub is_column_major: bool,
}

impl Factor {
    /// The axis that steps through the pieces of a line.
    pub const PIECES: Axis = Axis::Inner { space: 0, axis: 0 };

    /// `None` unless the window, of batches, rows and columns, fills a buffer of so many `elements`.
    pub fn of(matrices: &Window, elements: &Size) -> Option<Self> {
        let is_column_major = !matrices.is_contiguous();
        let in_order = matrices.pick(&if is_column_major { [0, 2, 1] } else { [0, 1, 2] }.map(Some));
        let (lines, length) = (&in_order.sizes[0] * &in_order.sizes[1], in_order.sizes[2].clone());
        (in_order.is_contiguous() && &lines * &length == *elements).then_some(Self { lines, length, is_column_major })
    }

    /// The buffer that a launch computes, if its kernel has the axes and the effects of a prologue.
    pub fn computed_by(kernel: &Kernel, launch: &Launch) -> Option<Buffer> {
        let (first, _) = kernel.stores().next()?;
        let in_step = kernel.stores().filter(|&(store, write)| {
            write == Write::Assign
                && (store.buffer, &store.strides, store.indirect) == (first.buffer, &first.strides, None)
        });
        let has_form = in_step.count() == kernel.effects.len()
            && !kernel.reduces_rows()
            && kernel.loads().all(|load| load.buffer != first.buffer)
            && first.stride(Self::PIECES) != Int::Const(0);
        has_form.then(|| launch.buffers[first.buffer])
    }
}
