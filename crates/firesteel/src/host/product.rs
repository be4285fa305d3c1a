//! Matrix products by the `matrixmultiply` crate.

use firesteel_cpu::ThreadPool;
use firesteel_ir::DType;
use firesteel_runtime::RunError;
use firesteel_runtime::plain::Tensor;

use super::{Threads, misfit};

/// Fewer multiplications than this are not worth waking a thread for.
const SMALLEST_SHARE: usize = 1 << 18;

/// `beta * addend + alpha * left @ right`. The operands are the addend if there is one, the factors and the result.
pub fn multiply(threads: &Threads, [alpha, beta]: [f64; 2], operands: &[&Tensor]) -> Result<(), RunError> {
    match operands.last().map(|result| (result, result.dtype())) {
        Some((_, DType::F32)) => by_gemm(threads, matrixmultiply::sgemm, [alpha as f32, beta as f32], operands),
        Some((_, DType::F64)) => by_gemm(threads, matrixmultiply::dgemm, [alpha, beta], operands),
        // Halves are summed in float32 and rounded once, as in PyTorch.
        Some((result, DType::F16 | DType::BF16)) => {
            let wide = operands.iter().map(|narrow| narrow.converted(DType::F32)).collect::<Result<Vec<_>, _>>()?;
            multiply(threads, [alpha, beta], &wide.iter().collect::<Vec<_>>())?;
            wide.last().into_iter().for_each(|sums| result.fill(sums.values()));
            Ok(())
        }
        _ => Err(misfit("a matrix product of floats", operands)),
    }
}

/// Sets `result` to `left @ right`, or adds that to it.
pub fn product(threads: &Threads, [left, right, result]: [&Tensor; 3], adds: bool) -> Result<(), RunError> {
    multiply(threads, [1.0; 2], &[result, left, right, result][usize::from(!adds)..])
}

type Gemm<T> =
    unsafe fn(usize, usize, usize, T, *const T, isize, isize, *const T, isize, isize, T, *mut T, isize, isize);

/// A tensor as a batch of matrices, to which it broadcasts.
#[derive(Clone, Copy)]
struct Matrices<T> {
    first: *mut T,
    sizes: [usize; 3],
    strides: [isize; 3],
}

// SAFETY: it only describes memory, of which each task writes its own rows.
unsafe impl<T> Sync for Matrices<T> {}

impl<T> Matrices<T> {
    fn of(tensor: &Tensor) -> Self {
        let mut matrices = Self { first: tensor.address().cast(), sizes: [1; 3], strides: [0; 3] };
        for (dim, (&size, &stride)) in (0..3).rev().zip(tensor.sizes().iter().zip(tensor.strides()).rev()) {
            (matrices.sizes[dim], matrices.strides[dim]) = (size as usize, if size == 1 { 0 } else { stride as isize });
        }
        matrices
    }

    fn at(&self, index: [usize; 3]) -> *mut T {
        self.first.wrapping_offset(index.iter().zip(self.strides).map(|(&at, stride)| at as isize * stride).sum())
    }
}

fn by_gemm<T: Copy + Default + PartialEq + Sync>(
    threads: &Threads,
    gemm: Gemm<T>,
    [alpha, beta]: [T; 2],
    operands: &[&Tensor],
) -> Result<(), RunError> {
    let mismatch = || misfit("a matrix product", operands);
    let matrices: Vec<Matrices<T>> = operands.iter().map(|operand| Matrices::of(operand)).collect();
    let [addend @ .., left, right, result] = &matrices[..] else { return Err(mismatch()) };
    let ([batch, rows, columns], depth) = (result.sizes, left.sizes[2]);
    let broadcasts = |addend: &Matrices<T>| (0..3).all(|dim| [1, result.sizes[dim]].contains(&addend.sizes[dim]));
    let are_alike =
        operands.iter().all(|operand| operand.dtype().bytes() == size_of::<T>() && operand.sizes().len() <= 3)
            && operands.last().is_some_and(|result| result.is_dense());
    if (left.sizes, right.sizes) != ([batch, rows, depth], [batch, depth, columns])
        || !are_alike
        || !addend.iter().all(broadcasts)
    {
        return Err(mismatch());
    }
    if result.sizes.contains(&0) {
        return Ok(());
    }
    // With a `beta` of 0, even a NaN in the addend is ignored.
    let (addend, beta) =
        addend.first().filter(|_| beta != T::default()).map_or((None, T::default()), |x| (Some(x), beta));
    let work = [rows, columns, depth].into_iter().fold(batch, usize::saturating_mul);
    let shares = (work / SMALLEST_SHARE).clamp(1, ThreadPool::threads(threads));
    let height = rows.div_ceil(shares.div_ceil(batch));
    let bands = rows.div_ceil(height);
    let band = |task: usize| {
        let (matrix, top) = (task / bands, task % bands * height);
        let (height, corner) = (height.min(rows - top), [matrix, top, 0]);
        let ([_, a_row, a_column], [_, b_row, b_column]) = (left.strides, right.strides);
        // A stride of 0 in the result is refused even along a dimension of 1.
        let [_, c_row, c_column] = result.strides.map(|stride| stride.max(1));
        // SAFETY: the sizes were checked above, and these rows of the fresh result are this task's alone.
        unsafe {
            for (addend, row) in addend.into_iter().flat_map(|addend| (top..top + height).map(move |row| (addend, row)))
            {
                (0..columns).for_each(|column| *result.at([matrix, row, column]) = *addend.at([matrix, row, column]));
            }
            let (a, b, c) = (left.at(corner), right.at([matrix, 0, 0]), result.at(corner));
            gemm(height, depth, columns, alpha, a, a_row, a_column, b, b_row, b_column, beta, c, c_row, c_column);
        }
    };
    if shares == 1 {
        (0..batch).for_each(band)
    } else {
        threads.run(batch * bands, &band)
    }
    Ok(())
}
