//! The library calls that our own dense kernels run in place of the library.
//!
//! The choice depends on types and on the target alone, never on a timing, so results repeat from run to run. A
//! large product also looks at its operands, for zeros to skip.

mod attention;
mod convolution;
mod epilogue;
mod product;
mod recurrent;

use std::borrow::Cow;

use epilogue::Epilogue;
pub(crate) use epilogue::fuse_epilogues;
use firesteel_cpu::ThreadPool;
use firesteel_cpu_linalg::Matrix;
use firesteel_ir::program::{Buffer, Program, View, Window};
use firesteel_ir::{Call, DType, Device, Size, aten, cpu_linalg};
use firesteel_target::Target;
use product::Multiply;

use crate::RunError;
use crate::memory::Block;
use crate::shape::{Extents, Shape};

pub(crate) struct Routine {
    pub name: &'static str,
    /// The call's operands and then its results, with broadcasts spelled out as strides of 0.
    pub tensors: Vec<(Buffer, Shape)>,
    pub results: Vec<Buffer>,
    pub body: Box<dyn Body>,
    /// With one, the result has its memory before the routine runs.
    pub epilogue: Option<Epilogue>,
}

/// One of [`Routine::tensors`] during a run.
pub(crate) struct Operand<'a> {
    pub address: *mut u8,
    pub extents: Cow<'a, Extents>,
}

pub(crate) trait Body: Send + Sync {
    /// # Safety
    /// Each operand's extents are within its memory, and that of the results is fresh.
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError>;

    fn as_product(&self) -> Option<&dyn Multiply> {
        None
    }
}

impl Routine {
    pub fn of(call: &Call<View>, program: &Program, target: &Target) -> Option<Self> {
        type Recognize = fn(&Call<View>, &mut [Window], DType, &Target) -> Option<Box<dyn Body>>;
        let (name, recognize): (_, Recognize) = match call.op {
            aten::mm | aten::bmm | aten::addmm | aten::baddbmm | aten::mv | aten::addmv => {
                ("matrix_product", product::recognize)
            }
            aten::_scaled_dot_product_flash_attention_for_cpu => ("attention", attention::recognize),
            aten::_scaled_dot_product_flash_attention_for_cpu_backward => ("attention_backward", attention::recognize),
            aten::convolution => ("convolution", convolution::recognize),
            aten::convolution_backward => ("convolution_backward", convolution::recognize),
            cpu_linalg::recurrent => ("recurrent", recurrent::recognize),
            cpu_linalg::recurrent_backward => ("recurrent_backward", recurrent::recognize),
            _ => return None,
        };
        let views: Vec<&View> = call.operands().into_iter().chain(call.tensor_results()).collect();
        let types = || views.iter().map(|view| &program.buffers[view.buffer]);
        let dtype = types().next()?.dtype;
        let results: Vec<Buffer> = call.tensor_results().map(|view| view.buffer).collect();
        let plain = types().all(|ty| (ty.dtype, ty.device, ty.opaque) == (dtype, Device::Cpu, false));
        (plain && results.iter().all(|&result| program.buffers[result].is_dense())).then_some(())?;
        let mut windows: Vec<Window> = views.iter().zip(types()).map(|(view, ty)| view.window_in(ty)).collect();
        let body = recognize(call, &mut windows, dtype, target)?;
        let shapes = windows.iter().map(|window| Shape::new(&window.offset, &window.sizes, &window.strides));
        Some(Self {
            name,
            tensors: views.iter().map(|view| view.buffer).zip(shapes).collect(),
            results,
            body,
            epilogue: None,
        })
    }
}

impl Operand<'_> {
    /// With its last two dimensions as rows and columns, and the first as the batch if there are more. A vector is a row.
    fn matrix<T>(&self) -> Matrix<T> {
        let (strides, first) = (&self.extents.strides, self.address.cast::<T>());
        let rank = strides.len();
        Matrix {
            first: first.wrapping_offset(self.extents.offset as isize),
            batch_stride: if rank > 2 { strides[0] as isize } else { 0 },
            row_stride: if rank > 1 { strides[rank - 2] as isize } else { 0 },
            column_stride: strides[rank - 1] as isize,
        }
    }
}

/// Memory for one run of a routine.
fn workspace<T>(elements: usize) -> Result<Block, RunError> {
    elements.checked_mul(size_of::<T>()).and_then(Block::new).ok_or_else(|| RunError::Allocation(vec![elements as i64]))
}

/// Stretches a window to `sizes`, if it provably broadcasts to them.
fn broadcast(window: &mut Window, sizes: &[Size]) -> Option<()> {
    let missing = sizes.len().checked_sub(window.sizes.len())?;
    window.sizes.iter().zip(&sizes[missing..]).all(|(own, whole)| *own == 1 || own == whole).then_some(())?;
    let own =
        window.sizes.iter().zip(&window.strides).map(|(size, by)| if *size == 1 { Size::ZERO } else { by.clone() });
    window.strides = std::iter::repeat_n(Size::ZERO, missing).chain(own).collect();
    window.sizes = sizes.to_vec();
    Some(())
}

fn has_contiguous_rows(window: &Window) -> bool {
    window.sizes.last().zip(window.strides.last()).is_some_and(|(size, stride)| *size == 1 || *stride == 1)
}

/// Sizes that PyTorch's guards should have made agree are checked all the same, as memory depends on them.
fn check_sizes(what: &str, operands: &[Operand], agree: bool) -> Result<(), RunError> {
    let sizes = || operands.iter().map(|operand| &operand.extents.sizes).collect::<Vec<_>>();
    if agree { Ok(()) } else { Err(RunError::Mismatch(format!("the sizes {:?} do not fit {what}", sizes()))) }
}
