//! Moves lanes between slots and the task's buffers. All of the portable path's raw accesses are here.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use firesteel_ir::kernel::{Address, Kernel};
use firesteel_ir::{Binary, DType};

use super::block::{Block, fill, lane, with_word};
use crate::task::{Task, slot};

/// Its methods may be given only the kernel's own accesses, at points of the task's box.
pub(super) struct Memory<'a> {
    kernel: &'a Kernel,
    task: &'a Task<'a>,
}

impl<'a> Memory<'a> {
    /// # Safety
    /// As for [`crate::task::Body::run`].
    pub unsafe fn new(kernel: &'a Kernel, task: &'a Task<'a>) -> Self {
        Self { kernel, task }
    }

    /// Calls `visit` for each run of `block`, with its lanes, the affine index of the first, and the step between them.
    fn runs(&self, address: &Address, block: &Block, mut visit: impl FnMut(Range<usize>, isize, isize)) {
        let params = self.task.params;
        let strides = address.strides.iter().map(|&(axis, stride)| (slot(self.kernel, axis), stride.value(params)));
        let strides: smallvec::SmallVec<[_; 8]> = strides.collect();
        let step = strides.iter().find(|(axis, _)| Some(*axis) == block.along).map_or(0, |&(_, stride)| stride);
        for (run, position) in block.placed_runs() {
            let first: i64 = strides.iter().map(|&(axis, stride)| stride * position[axis]).sum();
            visit(run.lanes.clone(), (address.offset.value(params) + first) as isize, step as isize);
        }
    }

    /// Calls `visit` with each lane of `block` in order, and the index of its element.
    fn lanes(&self, address: &Address, block: &Block, indirect: Option<&[u8]>, mut visit: impl FnMut(usize, isize)) {
        let indirect = indirect.map(cast_slice::<u8, i64>);
        self.runs(address, block, |lanes, first, step| {
            for (i, lane) in lanes.enumerate() {
                visit(lane, (first + i as isize * step).wrapping_add(indirect.map_or(0, |at| at[lane] as isize)));
            }
        });
    }

    pub fn load(&self, address: &Address, block: &Block, indirect: Option<&[u8]>, mask: Option<&[u8]>, out: &mut [u8]) {
        with_word!(self.kernel.buffers[address.buffer], Word => {
            let (buffer, out) = (self.task.buffers[address.buffer].cast::<Word>(), cast_slice_mut::<u8, Word>(out));
            // SAFETY: a load is in bounds wherever its mask holds.
            let read = |index| unsafe { buffer.offset(index).read() };
            if indirect.is_some() || mask.is_some() {
                return self.lanes(address, block, indirect, |lane, index| {
                    out[lane] = if mask.is_none_or(|mask| mask[lane] != 0) { read(index) } else { 0 };
                });
            }
            self.runs(address, block, |lanes, first, step| match (&mut out[lanes], step) {
                (out, 0) => out.fill(read(first)),
                // SAFETY: as for `read`, and scratch memory is apart from the buffers.
                (out, 1) => unsafe { buffer.offset(first).copy_to_nonoverlapping(out.as_mut_ptr(), out.len()) },
                (out, _) => (0..).zip(out).for_each(|(i, out)| *out = read(first + i * step)),
            });
        });
    }

    pub fn store(&self, address: &Address, block: &Block, indirect: Option<&[u8]>, values: &[u8]) {
        with_word!(self.kernel.buffers[address.buffer], Word => {
            let (buffer, values) = (self.task.buffers[address.buffer].cast::<Word>(), cast_slice::<u8, Word>(values));
            // SAFETY: a store is in bounds, and no other task touches its elements.
            let write = |index, value| unsafe { buffer.offset(index).write(value) };
            if indirect.is_some() {
                return self.lanes(address, block, indirect, |lane, index| write(index, values[lane]));
            }
            self.runs(address, block, |lanes, first, step| match (&values[lanes], step) {
                // SAFETY: as for `write`, and scratch memory is apart from the buffers.
                (run, 1) => unsafe { buffer.offset(first).copy_from_nonoverlapping(run.as_ptr(), run.len()) },
                (run, _) => (0..).zip(run).for_each(|(i, &value)| write(first + i * step, value)),
            });
        });
    }

    pub fn scatter_add(&self, address: &Address, block: &Block, indirect: Option<&[u8]>, values: &[u8]) {
        let (dtype, buffer) = (self.kernel.buffers[address.buffer], self.task.buffers[address.buffer]);
        self.lanes(address, block, indirect, |at, index| {
            let width = dtype.bytes();
            // SAFETY: a store is in bounds, and no other task touches its elements.
            let target = unsafe { std::slice::from_raw_parts_mut(buffer.offset(index * width as isize), width) };
            if dtype == DType::F32 {
                cast_slice_mut::<u8, f32>(target)[0] += cast_slice::<u8, f32>(values)[at];
            } else {
                let [a, b] = [lane(target, dtype, 0), lane(values, dtype, at)].map(|term| term.cast(dtype.widened()));
                fill(target, 0..1, Binary::Add.apply(a, b).cast(dtype));
            }
        });
    }

    /// Some bytes of the partial result of the task's `index`th fold.
    pub fn partial(&mut self, index: usize, bytes: Range<usize>) -> &mut [u8] {
        // SAFETY: the array covers the box's points, and belongs to this task.
        unsafe { std::slice::from_raw_parts_mut(self.task.partials[index].add(bytes.start), bytes.len()) }
    }
}
