//! Turns sums into a part of the result: adds the addend, and rounds once.

use firesteel_cpu::{CpuError, CpuKernel, Isa, KernelBuilder, Serial};
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Int, Kernel, Op, Write};
use firesteel_ir::{Binary, DType, ElementOp};

use crate::{Matrix, Product};

/// The rows and the columns of a typical part.
const TYPICAL: [i64; 2] = [16, 96];

/// Its buffers are the sums, the result and the addend. Its parameters are their row strides, and then the two sides.
pub(super) struct Output(CpuKernel);

impl Output {
    pub fn compile(dtype: DType, has_addend: bool, isa: Isa) -> Result<Self, CpuError> {
        let (wide, along) = (dtype.widened(), Axis::Inner { space: 0, axis: 0 });
        let side = |at: usize| Int::Param { index: 3 + at, hint: TYPICAL[at] };
        let address = |buffer| {
            let strides = vec![(Axis::Row(0), Int::Param { index: buffer, hint: TYPICAL[1] }), (along, Int::Const(1))];
            Address { buffer, offset: Int::Const(0), strides, indirect: None }
        };
        let (buffers, params) = (vec![wide, dtype, dtype], vec![DType::I64; 5]);
        let mut kernel =
            Kernel { rows: vec![side(0)], spaces: vec![vec![side(1)]], buffers, params, ..Kernel::default() };
        let mut sum = kernel.push(wide, Op::Load { address: address(0), mask: None });
        if has_addend {
            let addend = kernel.push(dtype, Op::Load { address: address(2), mask: None });
            let addend = kernel.apply(ElementOp::Cast(wide), &[addend]);
            sum = kernel.binary(Binary::Add, sum, addend);
        }
        let value = kernel.apply(ElementOp::Cast(dtype), &[sum]);
        let action = Action::Store { address: address(1), value, write: Write::Assign };
        kernel.effects.push(Effect { space: Some(0), action });
        CpuKernel::compile(&kernel, isa).map(Self)
    }

    /// # Safety
    /// The sums, the addend and the result have the product's sides, in contiguous rows, and the dtypes of the kernel.
    /// The addend may be the result, since each of its elements is loaded before it is stored.
    pub unsafe fn store<S, T: Copy>(&self, sums: &Matrix<S>, product: &Product<T>) {
        let (result, addend) = (product.result, product.addend.unwrap_or(product.result));
        let buffers = [sums.first.cast(), result.first.cast(), addend.first.cast()];
        let strides = [sums.row_stride, result.row_stride, addend.row_stride].map(|stride| stride as u64);
        let params = [strides[0], strides[1], strides[2], product.rows as u64, product.columns as u64];
        // SAFETY: the caller's promise.
        unsafe { self.0.run(&buffers, &params, &Serial) }.expect("it has no checks");
    }
}
