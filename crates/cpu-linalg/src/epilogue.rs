//! Runs a kernel that was written for a product's whole result on one rectangle of it.

use firesteel_cpu::{CpuError, CpuKernel, Isa, Serial};
use firesteel_ir::DType;
use firesteel_ir::kernel::{Axis, Int, Kernel};
use firesteel_ir::program::Routine;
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
    /// Along [`Routine::AXES`].
    strides: [Int; 3],
}

/// An epilogue with the addresses and parameters of one run.
pub struct BoundEpilogue<'e> {
    kernel: &'e CpuKernel,
    /// Each with its strides in bytes.
    pointers: SmallVec<[(*mut u8, [isize; 3]); 8]>,
    params: &'e [u64],
}

// SAFETY: threads use the buffers for different rectangles, whose stores do not meet.
unsafe impl Sync for BoundEpilogue<'_> {}

impl Epilogue {
    /// `whole` walks [`Routine::AXES`], and neither reduces nor checks.
    pub fn compile(whole: &Kernel, isa: Isa) -> Result<Self, CpuError> {
        let [by_batch, by_row, by_column] = Routine::AXES;
        let (mut kernel, mut walks) = (whole.clone(), Vec::new());
        for address in kernel.addresses_mut() {
            let strides = Routine::AXES.map(|axis| address.stride(axis));
            let walk = Walk { buffer: address.buffer, dtype: whole.buffers[address.buffer], strides };
            address.buffer = walks.iter().position(|known| *known == walk).unwrap_or_else(|| {
                walks.push(walk);
                walks.len() - 1
            });
            address.strides.retain(|&(axis, _)| axis != by_batch);
            address.strides.iter_mut().filter(|(axis, _)| *axis == by_row).for_each(|(axis, _)| *axis = Axis::Row(0));
        }
        let param = |at: usize, hint: i64| Int::Param { index: whole.params.len() + at, hint };
        kernel.substitute_positions(|axis| match axis {
            _ if axis == by_batch => vec![(None, param(0, 0))],
            _ if axis == by_row => vec![(None, param(1, 0)), (Some(Axis::Row(0)), Int::Const(1))],
            _ => vec![(None, param(2, 0)), (Some(by_column), Int::Const(1))],
        });
        (kernel.rows, kernel.spaces) = (vec![param(3, TYPICAL[0])], vec![vec![param(4, TYPICAL[1])]]);
        kernel.params.extend([DType::I64; 5]);
        kernel.buffers = walks.iter().map(|walk| walk.dtype).collect();
        Ok(Self { kernel: CpuKernel::compile(&kernel, isa)?, walks })
    }

    /// `buffers` and `params` are those of the whole kernel.
    pub fn bind<'e>(&'e self, buffers: &[*mut u8], params: &'e [u64]) -> BoundEpilogue<'e> {
        let locate = |walk: &Walk| {
            (buffers[walk.buffer], walk.strides.map(|by| by.value(params) as isize * walk.dtype.bytes() as isize))
        };
        BoundEpilogue { kernel: &self.kernel, pointers: self.walks.iter().map(locate).collect(), params }
    }
}

impl BoundEpilogue<'_> {
    /// # Safety
    /// As for [`CpuKernel::run`] of the whole kernel, except that only this part of the product need be final.
    pub unsafe fn run(&self, part: &Rectangle) {
        let corner = [part.batch, part.rows.start, part.columns.start];
        let offset = |strides: &[isize; 3]| strides.iter().zip(corner).map(|(stride, at)| stride * at as isize).sum();
        let pointers: SmallVec<[*mut u8; 8]> =
            self.pointers.iter().map(|(first, strides)| first.wrapping_offset(offset(strides))).collect();
        let mut params = SmallVec::<[u64; 24]>::from_slice(self.params);
        params.extend(corner.into_iter().chain([part.rows.len(), part.columns.len()]).map(|number| number as u64));
        // SAFETY: the caller's promise, and these are the whole kernel's own addresses for the points of the rectangle.
        unsafe { self.kernel.run(&pointers, &params, &Serial) }.expect("an epilogue has no checks");
    }
}
