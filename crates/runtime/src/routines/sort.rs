//! Sorting, and picking the greatest or the least elements.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_cpu_linalg::Sorting;
use firesteel_ir::structured::Sort;
use firesteel_ir::{Bindings, DType};

use super::{Body, Operand, check_sizes};
use crate::RunError;

struct Sorter {
    sort: Sort,
    dtype: DType,
    isa: Isa,
}

pub(super) fn link(sort: Sort, dtype: DType, isa: Isa) -> Option<Box<dyn Body>> {
    isa.is_available().then(|| Box::new(Sorter { sort, dtype, isa }) as _)
}

impl Body for Sorter {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let [source, values, positions] = operands else { unreachable!("a sort has a source and two results") };
        let (&Self { sort, dtype, isa }, sizes, kept) = (self, &source.extents.sizes, &values.extents.sizes);
        let fits = |dim: usize| if dim == sort.dim { kept[dim] <= sizes[dim] } else { kept[dim] == sizes[dim] };
        check_sizes("a sort", operands, (0..sizes.len()).all(fits) && positions.extents.sizes == *kept)?;
        let sorting = Sorting {
            sort,
            dtype,
            isa,
            sizes,
            kept: kept[sort.dim] as usize,
            source: source.first_of(dtype),
            values: values.first_of(dtype),
            positions: positions.first(),
            strides: [source, values, positions].map(|it| &it.extents.strides[..]),
        };
        // SAFETY: the caller's promise, for the sizes that were just checked. The results are dense.
        unsafe { sorting.run(pool) };
        Ok(())
    }
}
