//! Links each routine of a program to our CPU kernels for its structured primitive.
//!
//! The scheduler has chosen them, and has seen to the dtypes and strides that they need.

mod attention;
mod convolution;
mod grouped;
mod product;
mod recurrent;
mod scan;
mod sort;
#[cfg(target_arch = "x86_64")]
mod staged;
mod tiled;

use std::borrow::Cow;

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::{Epilogue, Finish, Matrix};
use firesteel_ir::program::{self, Buffer, Factor, Program};
use firesteel_ir::structured::Operation;
use firesteel_ir::{Bindings, BrokenIr, CompileError, DType};

use crate::RunError;
use crate::kernels::{KernelCall, compile_error};
use crate::memory::Block;
use crate::shape::{Extents, Shape};

pub(crate) struct Routine {
    pub name: &'static str,
    /// The operands and then the results, with broadcasts spelled out as strides of 0.
    pub tensors: Vec<(Buffer, Shape)>,
    pub results: Vec<Buffer>,
    pub body: Box<dyn Body>,
    /// With the factor that it computes, which has no memory.
    pub prologue: Option<(KernelCall, Buffer)>,
    pub epilogue: Option<(KernelCall, Epilogue)>,
}

/// One of [`Routine::tensors`] during a run.
pub(crate) struct Operand<'a> {
    pub address: *mut u8,
    pub extents: Cow<'a, Extents>,
    /// The addresses and the parameters of the prologue that computes it, if it has no memory.
    pub prologue: Option<(&'a [*mut u8], &'a [u64])>,
}

pub(crate) trait Body: Send + Sync {
    /// # Safety
    /// Each operand's extents are within its memory, and nothing else uses that of the results.
    unsafe fn run(&self, operands: &[Operand], bindings: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError>;

    fn as_product(&self) -> Option<&dyn Multiply> {
        None
    }
}

/// A body whose last tensor is the result of a product, or of a convolution.
pub(crate) trait Multiply: Send + Sync {
    /// # Safety
    /// As for [`Body::run`]. `finish` may use the part of the result that it is given.
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError>;
}

impl Routine {
    pub fn link(routine: &program::Routine, program: &Program, isa: Isa) -> Result<Self, CompileError> {
        let structured = &routine.structured;
        let buffers: Vec<Buffer> = structured.tensors().iter().map(|view| view.buffer).collect();
        let (dtype, mut windows) = (program.buffers[buffers[0]].dtype, structured.windows(&program.buffers));
        let body = match &structured.op {
            #[cfg(target_arch = "x86_64")]
            Operation::Product(it) if routine.prologue.is_some() || dtype.is_integer() => {
                staged::link(it, routine, program, &mut windows, isa)
            }
            Operation::Product(it) => Ok(product::link(it, &mut windows, dtype, isa)),
            Operation::Grouped(it) => Ok(grouped::link(*it, &mut windows, dtype, isa)),
            Operation::Attention(it) => attention::link(*it, &mut windows, dtype, isa),
            Operation::Convolution(it) => Ok(convolution::link(it, &structured.call.results, dtype, isa)),
            Operation::Recurrent(it) => recurrent::link(it, &mut windows, dtype, isa),
            Operation::Tiled(it) => tiled::link(it, &structured.call, program, isa),
            Operation::Scan(it) => Ok(Some(scan::link(*it, dtype))),
            Operation::Sort(it) => Ok(sort::link(*it, dtype, isa)),
        };
        let missing = || BrokenIr(format!("{isa} has no routine for {dtype} {:?}", structured.op));
        let body = body.map_err(compile_error)?.ok_or_else(missing)?;
        let prologue = routine.prologue.as_ref().and_then(|launch| {
            let kernel = &program.kernels[launch.kernel];
            Some((KernelCall::new(launch, kernel, None), Factor::computed_by(kernel, launch)?))
        });
        let mut epilogue = None;
        if let Some(launch) = &routine.epilogue {
            let kernel = &program.kernels[launch.kernel];
            epilogue =
                Some((KernelCall::new(launch, kernel, None), Epilogue::compile(kernel, isa).map_err(compile_error)?));
        }
        let shapes = windows.iter().map(|window| Shape::new(&window.offset, &window.sizes, &window.strides));
        Ok(Self {
            name: name(routine),
            tensors: buffers.into_iter().zip(shapes).collect(),
            results: structured.call.tensor_results().map(|view| view.buffer).collect(),
            body,
            prologue,
            epilogue,
        })
    }
}

/// For profiles.
fn name(routine: &program::Routine) -> &'static str {
    match (&routine.structured.op, routine.epilogue.is_some()) {
        (Operation::Product(_), false) if routine.prologue.is_some() => "matrix_product_with_prologue",
        (Operation::Product(_), true) if routine.prologue.is_some() => "matrix_product_with_prologue_and_epilogue",
        (Operation::Product(_), false) => "matrix_product",
        (Operation::Product(_), true) => "matrix_product_with_epilogue",
        (Operation::Grouped(_), _) => "grouped_product",
        (Operation::Attention(it), _) if it.backward => "attention_backward",
        (Operation::Attention(_), _) => "attention",
        (Operation::Convolution(it), _) if it.backward => "convolution_backward",
        (Operation::Convolution(_), false) => "convolution",
        (Operation::Convolution(_), true) => "convolution_with_epilogue",
        (Operation::Recurrent(it), _) if it.backward => "recurrent_backward",
        (Operation::Recurrent(_), _) => "recurrent",
        (Operation::Tiled(it), _) if it.softmax => "tiled_attention",
        (Operation::Tiled(_), _) => "tiled_attention_backward",
        (Operation::Scan(_), _) => "cumulative",
        (Operation::Sort(_), _) => "sort",
    }
}

impl Operand<'_> {
    fn first<T>(&self) -> *mut T {
        self.address.cast::<T>().wrapping_offset(self.extents.offset as isize)
    }

    fn first_of(&self, dtype: DType) -> *mut u8 {
        self.address.wrapping_offset(self.extents.offset as isize * dtype.bytes() as isize)
    }

    /// With its last two dimensions as rows and columns, and the first as the batch if there are more. A vector is a row.
    fn matrix<T>(&self) -> Matrix<T> {
        let strides = &self.extents.strides;
        let rank = strides.len();
        Matrix {
            first: self.first(),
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

/// Sizes that PyTorch's guards should have made agree are checked all the same, as memory depends on them.
fn check_sizes(what: &str, operands: &[Operand], agree: bool) -> Result<(), RunError> {
    let sizes = || operands.iter().map(|operand| &operand.extents.sizes).collect::<Vec<_>>();
    if agree { Ok(()) } else { Err(RunError::Mismatch(format!("the sizes {:?} do not fit {what}", sizes()))) }
}
