//! Makes a launch of a product on a GPU: that of its epilogue, with the factors as further buffers.

use firesteel_cuda::{Matmul, Matrix, Template};
use firesteel_ir::kernel::{Action, Address, Effect, Inst, Int, Op, Write};
use firesteel_ir::program::{Buffer, Program, Routine, Window};
use firesteel_ir::structured::{Operation, Product};
use firesteel_ir::{BrokenIr, DType, Size, contiguous_strides, ensure};

use super::builder::{Builder, RoutineLaunch};

/// The product itself reaches memory only if it `is_needed` after its epilogue.
pub(super) fn launch_of(routine: &Routine, program: &Program, is_needed: bool) -> Result<RoutineLaunch, BrokenIr> {
    let Routine { structured, prologue: None, epilogue } = routine else {
        return Err(BrokenIr("a GPU has no product with a prologue".into()));
    };
    let buffers: Vec<Buffer> = structured.tensors().iter().map(|view| view.buffer).collect();
    let matrices = match &structured.op {
        Operation::Product(product) => product.as_matrices(&structured.windows(&program.buffers)),
        _ => None,
    };
    let (Some([addend @ .., left, right, result]), [.., left_buffer, right_buffer, result_buffer]) =
        (matrices.as_deref(), &buffers[..])
    else {
        return Err(BrokenIr(format!("a GPU has no routine for {}", structured.call.op)));
    };
    let ty = &program.buffers[*result_buffer];
    let has_kernels = matches!(ty.dtype, DType::F32 | DType::BF16 | DType::F16);
    let fits = result.is_contiguous() && Product::sizes_agree(left, right, result);
    ensure!(has_kernels && fits, "a GPU has no routine for this product");

    let mut builder = match epilogue {
        Some(launch) => Builder { kernel: program.kernels[launch.kernel].clone(), launch: launch.clone() },
        None => {
            let mut builder = Builder::new("product", ty.device);
            let [batches, rows, columns] = [0, 1, 2].map(|dim| builder.int(&result.sizes[dim]));
            (builder.kernel.rows, builder.kernel.spaces) = (vec![batches, rows], vec![vec![columns]]);
            builder
        }
    };
    let own = builder.launch.buffers.iter().position(|buffer| buffer == result_buffer);
    let product = own.unwrap_or_else(|| builder.buffer(*result_buffer, ty.dtype));
    builder.take_product(product, result, is_needed || epilogue.is_none());
    let matmul = Matmul {
        depth: builder.int(&left.sizes[2]),
        left: builder.matrix(*left_buffer, ty.dtype, left),
        right: builder.matrix(*right_buffer, ty.dtype, &right.pick(&[Some(0), Some(2), Some(1)])),
        addend: addend.first().map(|addend| builder.matrix(buffers[0], ty.dtype, addend)),
        product,
    };
    Ok(builder.finish("matrix_product", Template::Matmul(matmul), &structured.call))
}

impl Builder {
    fn matrix(&mut self, buffer: Buffer, dtype: DType, Window { offset, sizes, strides }: &Window) -> Matrix {
        let strides = [0, 1, 2].map(|dim| self.int(if sizes[dim] == 1 { &Size::ZERO } else { &strides[dim] }));
        Matrix { buffer: self.buffer(buffer, dtype), offset: self.int(offset), strides }
    }

    /// Frees the loads of the product from their masks, and stores it if that is wanted and its memory is its own.
    fn take_product(&mut self, product: usize, result: &Window, stores: bool) {
        for inst in self.kernel.insts.values_mut() {
            if let Op::Load { address, mask } = &mut inst.op
                && address.buffer == product
            {
                *mask = None;
            }
        }
        if !stores || self.kernel.stores().any(|(store, _)| store.buffer == product) {
            return;
        }
        let loaded = self.kernel.loads().find(|load| load.buffer == product).cloned();
        let address = loaded.unwrap_or_else(|| {
            let dense = contiguous_strides(&result.sizes);
            let strides =
                Routine::AXES.into_iter().zip([self.int(&dense[0]), self.int(&dense[1]), Int::Const(1)]).collect();
            Address { buffer: product, offset: Int::Const(0), strides, indirect: None }
        });
        let op = Op::Load { address: address.clone(), mask: None };
        let value = self.kernel.insts.push(Inst { dtype: self.kernel.buffers[product], op });
        let action = Action::Store { address, value, write: Write::Assign };
        self.kernel.effects.push(Effect { space: Some(0), action });
    }
}
