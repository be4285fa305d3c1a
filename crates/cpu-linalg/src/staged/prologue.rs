//! Runs a kernel that was written for the whole of a factor on one block of it, and stores that elsewhere.

use std::ops::Range;

use firesteel_cpu::{CpuError, Isa};
use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Axis, Int, Kernel};
use firesteel_ir::program::Factor;
use once_cell::race::OnceBox;
use smallvec::SmallVec;

use crate::{Epilogue, Matrix};

/// The buffers and the parameters of a prologue's launch. The address of the factor is not used.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a> {
    pub buffers: &'a [*mut u8],
    pub params: &'a [u64],
}

// SAFETY: a prologue only reads those buffers.
unsafe impl Sync for Arguments<'_> {}

pub struct Prologue {
    /// It has the form that [`Factor`] describes.
    pub(super) kernel: Kernel,
    pub(super) is_left: bool,
    /// Whether a line holds the weights of one output. Otherwise it holds one term of each.
    pub(super) lies_along_depth: bool,
    /// After the launch's parameters it takes the stride of the block's lines.
    by_blocks: OnceBox<Epilogue>,
}

pub(super) struct BoundPrologue<'a> {
    pub whole: &'a Prologue,
    /// The elements of a piece of a line.
    pub piece: usize,
    by_blocks: &'a Epilogue,
    arguments: Arguments<'a>,
    /// The load that moves through the most memory.
    source: Option<&'a Address>,
}

impl Prologue {
    pub fn new(kernel: &Kernel, factor: &Factor, is_left: bool) -> Self {
        let lies_along_depth = factor.is_column_major != is_left;
        // Stores that interleave are quick only in pairs.
        Self {
            kernel: kernel.unrolled(2).unwrap_or_else(|| kernel.clone()),
            is_left,
            lies_along_depth,
            by_blocks: OnceBox::new(),
        }
    }

    /// The stores differ only in their offsets.
    pub(super) fn store(&self) -> &Address {
        self.kernel.stores().next().expect("a prologue stores its factor").0
    }

    fn last_row_axis(&self) -> Axis {
        Axis::Row(self.kernel.rows.len() - 1)
    }

    pub(super) fn bind<'a>(&'a self, arguments: Arguments<'a>, isa: Isa) -> Result<BoundPrologue<'a>, CpuError> {
        let by_blocks = self.by_blocks.get_or_try_init(|| Epilogue::compile(&self.restrided(), isa).map(Box::new))?;
        let line_bytes = |load: &&Address| {
            load.stride(self.last_row_axis()).hint() * self.kernel.buffers[load.buffer].bytes() as i64
        };
        let source = self.kernel.loads().filter(|load| load.indirect.is_none()).max_by_key(line_bytes);
        let piece = self.store().stride(Factor::PIECES).value(arguments.params).max(1) as usize;
        Ok(BoundPrologue { whole: self, piece, by_blocks, arguments, source })
    }

    /// The kernel whose stores move along only the last of its row axes, by a further parameter.
    fn restrided(&self) -> Kernel {
        let (mut kernel, by_line) = (self.kernel.clone(), self.last_row_axis());
        let pitch = Int::Param { index: kernel.params.len(), hint: self.store().stride(by_line).hint() };
        kernel.params.push(DType::I64);
        for effect in &mut kernel.effects {
            if let Action::Store { address, .. } = &mut effect.action {
                address.strides.retain(|(axis, _)| *axis > by_line);
                address.strides.insert(0, (by_line, pitch));
            }
        }
        kernel
    }
}

impl BoundPrologue<'_> {
    /// Computes some `elements` of some `lines` as the rows of `block`.
    ///
    /// # Safety
    /// The arguments are the launch's, the elements are whole pieces, and the block has room for them.
    pub unsafe fn run<T>(&self, lines: Range<usize>, elements: Range<usize>, block: &Matrix<T>) {
        let mut buffers = SmallVec::<[*mut u8; 8]>::from_slice(self.arguments.buffers);
        let mut params = SmallVec::<[u64; 16]>::from_slice(self.arguments.params);
        params.push(block.row_stride as u64);
        let mut line = lines.start;
        while line < lines.end {
            let corner = self.corner(line, elements.start);
            let (position, extent) = (corner[corner.len() - 2], self.value(self.whole.kernel.rows[corner.len() - 2]));
            let count = (extent as usize - position).min(lines.end - line);
            // The kernel adds its own position to this address.
            let origin =
                block.at(line - lines.start, 0).wrapping_sub(position * block.row_stride as usize + elements.start);
            buffers[self.whole.store().buffer] = origin.cast();
            // SAFETY: the caller's promise.
            unsafe { self.by_blocks.bind(&buffers, &params).run_at(&corner, [count, elements.len() / self.piece]) };
            line += count;
        }
    }

    /// Roughly the bytes that such a run reads: their first, and how many there are in each line.
    pub fn source(&self, line: usize, elements: &Range<usize>) -> Option<(Matrix<u8>, usize)> {
        let (load, kernel) = (self.source?, &self.whole.kernel);
        let width = kernel.buffers[load.buffer].bytes() as isize;
        let stride = |axis| self.value(load.stride(axis)) * width;
        let axes = (0..kernel.rows.len()).map(Axis::Row).chain([Factor::PIECES]);
        let offset: isize =
            axes.zip(self.corner(line, elements.start)).map(|(axis, at)| stride(axis) * at as isize).sum();
        let first = self.arguments.buffers[load.buffer].wrapping_offset(offset + self.value(load.offset) * width);
        let line_bytes = usize::try_from(stride(self.whole.last_row_axis())).ok()?;
        let length = self.piece * self.value(kernel.extent(Factor::PIECES)) as usize;
        Some((Matrix::by_rows(first, line_bytes), (line_bytes * elements.len()).checked_div(length)?))
    }

    /// The positions along the row axes and along the pieces.
    fn corner(&self, mut line: usize, element: usize) -> SmallVec<[usize; 4]> {
        let mut corner = SmallVec::from_elem(element / self.piece, self.whole.kernel.rows.len() + 1);
        for (axis, &extent) in self.whole.kernel.rows.iter().enumerate().rev() {
            let extent = self.value(extent).max(1) as usize;
            (corner[axis], line) = (line % extent, line / extent);
        }
        corner
    }

    fn value(&self, int: Int) -> isize {
        int.value(self.arguments.params) as isize
    }
}
