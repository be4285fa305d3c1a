//! Attention with a score function, and the passes of its backward.

use firesteel_cpu::{CpuError, Isa, ThreadPool};
use firesteel_cpu_linalg::{Real, TiledAttender, TiledTensor};
use firesteel_ir::program::{Program, View};
use firesteel_ir::structured::{Tiled, TiledTensors};
use firesteel_ir::{Bindings, Call, DType, Scalar};

use super::{Body, Operand, check_sizes};
use crate::RunError;

struct Attend<T> {
    attender: TiledAttender<T>,
    op: Tiled,
    params: Vec<Scalar>,
    /// Of its tensors.
    dtypes: Vec<DType>,
}

pub(super) fn link(
    op: &Tiled,
    call: &Call<View>,
    program: &Program,
    isa: Isa,
) -> Result<Option<Box<dyn Body>>, CpuError> {
    fn body<T: Real>(
        op: &Tiled,
        params: Vec<Scalar>,
        dtypes: Vec<DType>,
        isa: Isa,
    ) -> Result<Option<Box<dyn Body>>, CpuError> {
        let attend = |attender| Box::new(Attend { attender, op: op.clone(), params, dtypes }) as _;
        Ok(TiledAttender::<T>::new(op, isa)?.map(attend))
    }
    let views = call.operands().into_iter().chain(call.tensor_results());
    let dtypes: Vec<DType> = views.map(|view| program.buffers[view.buffer].dtype).collect();
    let params = Tiled::params(call).into_iter().cloned().collect();
    match dtypes.get(1) {
        Some(DType::F32) => body::<f32>(op, params, dtypes, isa),
        Some(DType::F64) => body::<f64>(op, params, dtypes, isa),
        _ => Ok(None),
    }
}

impl<T: Real> Body for Attend<T> {
    unsafe fn run(&self, operands: &[Operand], bindings: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let describe = |(Operand { address, extents, .. }, dtype): (&Operand, &DType)| TiledTensor {
            first: address.wrapping_offset(extents.offset as isize * dtype.bytes() as isize),
            sizes: std::array::from_fn(|dim| extents.sizes.get(dim).map_or(1, |&size| size as usize)),
            strides: std::array::from_fn(|dim| extents.strides.get(dim).map_or(1, |&stride| stride as isize)),
        };
        let (tensors, kernel) = (operands.iter().zip(&self.dtypes).map(describe), &self.op.kernel);
        let tensors = self.op.tensors(tensors).expect("they were linked");
        let word = |(param, &dtype): (&Scalar, _)| Ok(param.evaluate(bindings)?.cast(dtype).bits);
        let params = &self.params.iter().zip(&kernel.params).map(word).collect::<Result<Vec<_>, RunError>>()?;
        let sizes = Tiled::AXES.map(|axis| kernel.extent(axis).value(params) as usize);
        check_sizes("attention", operands, fits(&tensors, sizes))?;
        // SAFETY: the caller's promise, for the sizes that were just checked.
        unsafe { self.attender.run(&tensors, sizes, params, pool) };
        Ok(())
    }
}

fn fits(
    TiledTensors { live, factors, values, sums, totals, stored, .. }: &TiledTensors<TiledTensor>,
    sizes: [usize; 4],
) -> bool {
    let ([batches, heads, rows, columns], side) = (sizes, Tiled::SIDE as usize);
    let serves = |it: &TiledTensor, rest: [usize; 2]| {
        it.sizes[2..] == rest
            && it.sizes[..2].iter().zip(sizes).all(|(&own, whole)| own > 0 && whole.is_multiple_of(own))
    };
    let is_result = |it: &TiledTensor, features: usize| {
        it.sizes == [batches, heads, rows, features] && (features == 1 || it.strides[3] == 1)
    };
    serves(live, [rows.div_ceil(side), columns.div_ceil(side)])
        && factors
            .iter()
            .all(|[left, right]| serves(left, [rows, left.sizes[3]]) && serves(right, [columns, left.sizes[3]]))
        && values.iter().zip(sums).all(|(it, sum)| serves(it, [columns, it.sizes[3]]) && is_result(sum, it.sizes[3]))
        && totals.iter().all(|total| is_result(total, 1))
        && stored.iter().all(|stored| is_result(stored, columns))
}
