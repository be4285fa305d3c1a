//! The matrix products that our own kernels run in place of the library.
//!
//! The choice depends on types and on the processor alone, never on a timing, so results repeat from run to run.

use firesteel_cpu::{Isa, ThreadPool};
use firesteel_dense::{Matrix, Multiplier, Product, Real, library_is_tuned};
use firesteel_ir::program::{Buffer, Program, View};
use firesteel_ir::{Arg, Bindings, Call, DType, Device, Size};

use crate::RunError;
use crate::shape::{Extents, Shape};

/// Up to this many multiplications, calling the library costs more than its tuning can win back.
const SMALL_WORK: i64 = 1 << 18;
/// A product with a shorter side only streams a matrix from memory, which the library does without packing it.
const SHORTEST_SIDE: i64 = 4;

/// `mm`, `bmm`, `addmm` or `baddbmm`, with no scaling.
pub(crate) struct OwnProduct {
    /// The addend if there is one, then the two factors, then the result.
    pub matrices: Vec<(Buffer, Shape)>,
    multiplier: Typed,
}

enum Typed {
    F32(Multiplier<f32>),
    F64(Multiplier<f64>),
}

impl OwnProduct {
    pub fn of(call: &Call<View>, program: &Program, isa: Isa) -> Option<Self> {
        let (rank, operands) = match &*call.op {
            "aten.mm.default" => (2, 2),
            "aten.bmm.default" => (3, 2),
            "aten.addmm.default" => (2, 3),
            "aten.baddbmm.default" => (3, 3),
            _ => return None,
        };
        let is_one = |arg: &Arg<View>| matches!(arg, Arg::Scalar(s) if s.as_const().is_some_and(|c| c.to_f64() == 1.0));
        let views: Vec<&View> = call.operands().into_iter().chain(call.tensor_results()).collect();
        let dtype = program.buffers[views.last()?.buffer].dtype;
        let is_plain = |view: &&View| {
            let ty = &program.buffers[view.buffer];
            (ty.dtype, ty.device, ty.opaque) == (dtype, Device::Cpu, false)
        };
        (views.len() == operands + 1 && views.iter().all(is_plain) && call.args.iter().skip(operands).all(is_one))
            .then_some(())?;

        let geometry = |view: &View| match (&view.window, &program.buffers[view.buffer]) {
            (Some(window), _) => (window.offset.clone(), window.sizes.clone(), window.strides.clone()),
            (None, ty) => (Size::ZERO, ty.sizes.clone(), ty.strides.clone()),
        };
        let mut layouts: Vec<_> = views.iter().map(|view| geometry(view)).collect();
        let [addend @ .., left, right, result] = &mut layouts[..] else { return None };
        ([&left, &right, &result].iter().all(|(_, sizes, _)| sizes.len() == rank)
            && program.buffers[views[operands].buffer].is_contiguous())
        .then_some(())?;
        if let [(_, sizes, strides)] = addend {
            let missing = rank.checked_sub(sizes.len())?;
            let own =
                sizes.iter().zip(&*strides).map(|(size, stride)| if *size == 1 { Size::ZERO } else { stride.clone() });
            *strides = std::iter::repeat_n(Size::ZERO, missing).chain(own).collect();
            let fits = sizes.iter().zip(&result.1[missing..]).all(|(own, whole)| *own == 1 || own == whole);
            (fits && (strides[rank - 1] == 1 || result.1[rank - 1] == 1)).then_some(())?;
            sizes.clone_from(&result.1);
        }
        let sides = [&left.1[rank - 2], &left.1[rank - 1], &right.1[rank - 1]].map(Size::hint);
        let small = sides.into_iter().fold(1, i64::saturating_mul) <= SMALL_WORK;
        (small || (!library_is_tuned() && sides[0].min(sides[2]) >= SHORTEST_SIDE)).then_some(())?;
        let multiplier = match dtype {
            DType::F32 => Typed::F32(f32::multiplier(isa)?),
            DType::F64 => Typed::F64(f64::multiplier(isa)?),
            _ => return None,
        };
        let shapes = layouts.iter().map(|(offset, sizes, strides)| Shape::new(offset, sizes, strides));
        Some(Self { matrices: views.iter().map(|view| view.buffer).zip(shapes).collect(), multiplier })
    }

    pub fn result(&self) -> Buffer {
        self.matrices[self.matrices.len() - 1].0
    }

    /// `announce` hears how many multiplications are about to be done.
    ///
    /// # Safety
    /// `addresses` are those of the buffers of `matrices`, which have their declared types. The result's is fresh.
    pub unsafe fn run(
        &self,
        addresses: &[*mut u8],
        bindings: &Bindings,
        pool: &dyn ThreadPool,
        announce: impl FnOnce(i64),
    ) -> Result<(), RunError> {
        let evaluate = |at: usize| self.matrices[at].1.evaluate(bindings).map(|extents| (addresses[at], extents));
        let first = self.matrices.len() - 3;
        let (left, right, result) = (evaluate(first)?, evaluate(first + 1)?, evaluate(first + 2)?);
        let addend = (first == 1).then(|| evaluate(0)).transpose()?;
        let ([batch, rows, depth], columns) = (padded(&left.1.sizes, 1), padded(&right.1.sizes, 1)[2]);
        if padded(&right.1.sizes, 1) != [batch, depth, columns] || padded(&result.1.sizes, 1) != [batch, rows, columns]
        {
            let message = format!("matrices of sizes {:?} and {:?} cannot be multiplied", left.1.sizes, right.1.sizes);
            return Err(RunError::Mismatch(message));
        }
        announce([batch, rows, columns, depth].into_iter().fold(1, i64::saturating_mul));
        let [batch, rows, columns, depth] = [batch, rows, columns, depth].map(|size| size as usize);
        macro_rules! run {
            ($multiplier:ident) => {{
                let [left, right, result] = [left, right, result].map(|(address, extents)| matrix(address, &extents));
                let addend = addend.map(|(address, extents)| matrix(address, &extents));
                // SAFETY: the caller's promise, and a checked program keeps its windows within their buffers.
                unsafe { $multiplier.run(&Product { batch, rows, columns, depth, left, right, addend, result }, pool) }
            }};
        }
        match &self.multiplier {
            Typed::F32(multiplier) => run!(multiplier),
            Typed::F64(multiplier) => run!(multiplier),
        }
        Ok(())
    }
}

/// Two or three numbers as three, with `first` for a missing batch.
fn padded(numbers: &[i64], first: i64) -> [i64; 3] {
    let last = numbers.len() - 1;
    [if last == 2 { numbers[0] } else { first }, numbers[last - 1], numbers[last]]
}

fn matrix<T>(address: *mut u8, extents: &Extents) -> Matrix<T> {
    let [batch_stride, row_stride, column_stride] = padded(&extents.strides, 0).map(|stride| stride as isize);
    Matrix {
        first: address.cast::<T>().wrapping_offset(extents.offset as isize),
        batch_stride,
        row_stride,
        column_stride,
    }
}
