//! Running sums, products and extremes.

use firesteel_cpu::ThreadPool;
use firesteel_ir::Bindings;
use firesteel_ir::DType;
use firesteel_ir::structured::Scan;

use super::{Body, Operand, check_sizes};
use crate::RunError;

struct Scanner {
    scan: Scan,
    dtype: DType,
}

pub(super) fn link(scan: Scan, dtype: DType) -> Box<dyn Body> {
    Box::new(Scanner { scan, dtype })
}

impl Body for Scanner {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let [source, values, positions @ ..] = operands else { unreachable!("a scan has a source and a result") };
        check_sizes("a scan", operands, operands.iter().all(|it| it.extents.sizes == source.extents.sizes))?;
        let scan = firesteel_cpu_linalg::Scan {
            fold: self.scan.fold,
            dtype: self.dtype,
            dim: self.scan.dim,
            sizes: &source.extents.sizes,
            source: source.first_of(self.dtype),
            source_strides: &source.extents.strides,
            values: values.first_of(self.dtype),
            positions: positions.first().map_or(std::ptr::null_mut(), Operand::first),
            result_strides: &values.extents.strides,
        };
        // SAFETY: the caller's promise, for the sizes that were just checked. The results are dense and laid out alike.
        unsafe { scan.run(pool) };
        Ok(())
    }
}
