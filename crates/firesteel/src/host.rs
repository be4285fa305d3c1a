//! What the runtime needs around it: threads, and the matrix products that none of its own routines takes.
//!
//! Those routines decline on processors where PyTorch's library is quicker, and on those that they have no code for.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use firesteel_cpu::ThreadPool;
use firesteel_ir::structured::{Operation, Structured};
use firesteel_ir::{Arg, Bindings, Call, DType, Scalar, SourceLoc, aten};
use firesteel_runtime::plain::{Library, Tensor};
use firesteel_runtime::{Resolved, RunError};

use crate::error::{Error, Result, place};
use crate::names::PRODUCTS;

const MOST_THREADS: usize = 1 << 10;
/// Fewer multiplications than this are not worth waking a thread for.
const SMALLEST_SHARE: usize = 1 << 18;

/// The threads that work beside the caller's.
#[derive(Clone)]
pub struct Threads(Option<Arc<rayon_core::ThreadPool>>);

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        if count > MOST_THREADS {
            return Err(Error::Resources(format!("{count} threads were asked for, and the most is {MOST_THREADS}")));
        }
        let builder = rayon_core::ThreadPoolBuilder::new().thread_name(|at| format!("firesteel-{at}"));
        let pool = (count > 1).then(|| builder.num_threads(count - 1).build()).transpose();
        Ok(Self(pool.map_err(|error| Error::Resources(format!("cannot start threads: {error}")))?.map(Arc::new)))
    }

    pub fn shared() -> Result<Self> {
        static SHARED: OnceLock<Result<Threads>> = OnceLock::new();
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        SHARED.get_or_init(|| Self::new(cores())).clone()
    }
}

impl ThreadPool for Threads {
    fn threads(&self) -> usize {
        self.0.as_ref().map_or(1, |pool| pool.current_num_threads() + 1)
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let Some(pool) = self.0.as_ref().filter(|_| tasks > 1) else { return (0..tasks).for_each(task) };
        let next = AtomicUsize::new(0);
        let claims = || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&at| at < tasks);
        pool.in_place_scope(|scope| {
            (1..tasks.min(ThreadPool::threads(self))).for_each(|_| scope.spawn(|_| claims().for_each(task)));
            claims().for_each(task);
        });
    }
}

/// Whether every processor has a routine for it.
pub fn is_ours_everywhere<T>(structured: &Structured<T>) -> bool {
    matches!(structured.op, Operation::Scan(_) | Operation::Sort(_))
}

/// A library call that runs here.
pub enum Operator {
    /// `beta * addend + alpha * left @ right`.
    Product { alpha: Scalar, beta: Scalar },
    /// That a write does not overlap what it reads, where the sizes decide it.
    Assertion { holds: Scalar, message: String, loc: SourceLoc },
}

impl Operator {
    pub fn of<T>(call: &Call<T>) -> Option<Resolved<Self>> {
        let factor =
            |at: usize| if let Some(Arg::Scalar(factor)) = call.args.get(at) { factor.clone() } else { 1.into() };
        match (call.op, &call.args[..]) {
            (op, _) if PRODUCTS.contains(&op) => {
                Some(Resolved::Fills(Self::Product { alpha: factor(4), beta: factor(3) }))
            }
            // Its last operand is its result.
            (aten::addmm::out, _) => Some(Resolved::Returns(Self::Product { alpha: factor(4), beta: factor(3) })),
            (aten::_assert_scalar, [Arg::Scalar(holds), Arg::Str(message)]) => {
                let (holds, message, loc) = (holds.clone(), message.to_string(), call.loc.clone());
                Some(Resolved::Returns(Self::Assertion { holds, message, loc }))
            }
            _ => None,
        }
    }
}

impl Library for Threads {
    type Operator = Operator;

    fn apply(&self, operator: &Operator, operands: &[&Tensor], bindings: &Bindings) -> Result<Vec<Tensor>, RunError> {
        let factors = match operator {
            Operator::Product { alpha, beta } => {
                [alpha.evaluate(bindings)?.to_f64(), beta.evaluate(bindings)?.to_f64()]
            }
            Operator::Assertion { holds, .. } if holds.evaluate(bindings)?.is_true() => return Ok(Vec::new()),
            Operator::Assertion { message, loc, .. } => return Err(RunError::Mismatch(message.clone() + &place(loc))),
        };
        match operands.last().map(|result| (result, result.dtype())) {
            Some((_, DType::F32)) => multiply(self, matrixmultiply::sgemm, factors.map(|x| x as f32), operands)?,
            Some((_, DType::F64)) => multiply(self, matrixmultiply::dgemm, factors, operands)?,
            // Halves are summed in float32 and rounded once, as in PyTorch.
            Some((result, _)) => {
                let wide = operands.iter().map(|narrow| narrow.converted(DType::F32)).collect::<Result<Vec<_>, _>>()?;
                self.apply(operator, &wide.iter().collect::<Vec<_>>(), bindings)?;
                wide.last().into_iter().for_each(|sums| result.fill(sums.elements()));
            }
            None => {}
        }
        Ok(Vec::new())
    }

    fn pool(&self) -> &dyn ThreadPool {
        self
    }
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

fn multiply<T: Copy + Default + PartialEq + Sync>(
    threads: &Threads,
    gemm: Gemm<T>,
    [alpha, beta]: [T; 2],
    operands: &[&Tensor],
) -> Result<(), RunError> {
    let sizes = || operands.iter().map(|operand| operand.sizes()).collect::<Vec<_>>();
    let mismatch = || RunError::Mismatch(format!("the sizes {:?} do not fit a matrix product", sizes()));
    let matrices: Vec<Matrices<T>> = operands.iter().map(|operand| Matrices::of(operand)).collect();
    let [addend @ .., left, right, result] = &matrices[..] else { return Err(mismatch()) };
    let ([batch, rows, columns], depth) = (result.sizes, left.sizes[2]);
    let broadcasts = |addend: &Matrices<T>| (0..3).all(|dim| [1, result.sizes[dim]].contains(&addend.sizes[dim]));
    let are_alike =
        operands.iter().all(|operand| operand.dtype().bytes() == size_of::<T>() && operand.sizes().len() <= 3);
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
