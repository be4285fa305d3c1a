//! Runs a kernel that was written for a product's whole result on one rectangle of it.

use firesteel_cpu::{CpuError, CpuKernel, Isa, Serial};
use firesteel_ir::DType;
use firesteel_ir::kernel::{Axis, Int, Kernel};
use smallvec::SmallVec;

use crate::Rectangle;

/// The sides of a typical rectangle.
const TYPICAL: [i64; 2] = [48, 192];

pub struct Epilogue {
    /// It has a pointer for each walk. After the whole kernel's parameters come the rectangle's corner and its two sides.
    kernel: CpuKernel,
    walks: Vec<Walk>,
}

/// One way in which the whole kernel moves through one of its buffers.
#[derive(PartialEq)]
struct Walk {
    buffer: usize,
    dtype: DType,
    /// Along the whole kernel's axes.
    strides: Vec<Int>,
}

/// An address, with its strides in bytes.
type Strided = (*mut u8, SmallVec<[isize; 4]>);

/// An epilogue with the addresses and parameters of one run.
pub struct BoundEpilogue<'e> {
    kernel: &'e CpuKernel,
    pointers: SmallVec<[Strided; 8]>,
    params: &'e [u64],
}

// SAFETY: threads use the buffers for different rectangles, whose stores do not meet.
unsafe impl Sync for BoundEpilogue<'_> {}

impl Epilogue {
    /// `whole` walks any axes of batches, then the rows, and the columns in its one space, where further axes may
    /// follow that are never cut. It neither reduces nor checks.
    pub fn compile(whole: &Kernel, isa: Isa) -> Result<Self, CpuError> {
        let (batches, by_column) = (whole.rows.len() - 1, Axis::Inner { space: 0, axis: 0 });
        let (axes, by_row) = ((0..=batches).map(Axis::Row).chain([by_column]), Axis::Row(batches));
        let (mut kernel, mut walks) = (whole.clone(), Vec::new());
        for address in kernel.addresses_mut() {
            let strides = axes.clone().map(|axis| address.stride(axis)).collect();
            let walk = Walk { buffer: address.buffer, dtype: whole.buffers[address.buffer], strides };
            address.buffer = walks.iter().position(|known| *known == walk).unwrap_or_else(|| {
                walks.push(walk);
                walks.len() - 1
            });
            address.strides.retain(|&(axis, _)| axis >= by_row);
            address.strides.iter_mut().filter(|(axis, _)| *axis == by_row).for_each(|(axis, _)| *axis = Axis::Row(0));
        }
        let param = |at: usize, hint: i64| Int::Param { index: whole.params.len() + at, hint };
        kernel.substitute_positions(|axis| match axis {
            Axis::Row(batch) if batch < batches => vec![(None, param(batch, 0))],
            Axis::Row(_) => vec![(None, param(batches, 0)), (Some(Axis::Row(0)), Int::Const(1))],
            _ if axis == by_column => vec![(None, param(batches + 1, 0)), (Some(axis), Int::Const(1))],
            Axis::Inner { .. } => vec![(Some(axis), Int::Const(1))],
        });
        let uncut: i64 = whole.spaces[0][1..].iter().map(|extent| extent.hint().max(1)).product();
        kernel.rows = vec![param(batches + 2, TYPICAL[0])];
        kernel.spaces[0][0] = param(batches + 3, (TYPICAL[1] / uncut).max(1));
        kernel.params.resize(whole.params.len() + batches + 4, DType::I64);
        kernel.buffers = walks.iter().map(|walk| walk.dtype).collect();
        Ok(Self { kernel: CpuKernel::compile(&kernel, isa)?, walks })
    }

    /// `buffers` and `params` are those of the whole kernel.
    pub fn bind<'e>(&'e self, buffers: &[*mut u8], params: &'e [u64]) -> BoundEpilogue<'e> {
        let locate = |walk: &Walk| {
            (
                buffers[walk.buffer],
                walk.strides.iter().map(|by| by.value(params) as isize * walk.dtype.bytes() as isize).collect(),
            )
        };
        BoundEpilogue { kernel: &self.kernel, pointers: self.walks.iter().map(locate).collect(), params }
    }
}

impl BoundEpilogue<'_> {
    /// # Safety
    /// As for [`CpuKernel::run`] of the whole kernel, except that only this part of the product need be final.
    pub unsafe fn run(&self, part: &Rectangle) {
        // SAFETY: the caller's promise.
        unsafe {
            self.run_at(&[part.batch, part.rows.start, part.columns.start], [part.rows.len(), part.columns.len()])
        }
    }

    /// # Safety
    /// As for [`Self::run`]. `corner` has a position for each axis.
    pub unsafe fn run_at(&self, corner: &[usize], sides: [usize; 2]) {
        let offset = |strides: &[isize]| strides.iter().zip(corner).map(|(stride, &at)| stride * at as isize).sum();
        let pointers: SmallVec<[*mut u8; 8]> =
            self.pointers.iter().map(|(first, strides)| first.wrapping_offset(offset(strides))).collect();
        let mut params = SmallVec::<[u64; 24]>::from_slice(self.params);
        params.extend(corner.iter().chain(&sides).map(|&number| number as u64));
        // SAFETY: the caller's promise, and these are the whole kernel's own addresses for the points of the rectangle.
        unsafe { self.kernel.run(&pointers, &params, &Serial) }.expect("an epilogue has no checks");
    }
}
