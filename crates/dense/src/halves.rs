//! Products of bfloat16 matrices with the processor's dot-product instruction, `vdpbf16ps`, or an emulation of it.
//!
//! That takes two neighbouring terms in each 32-bit lane. So the operands are seen, or copied, as matrices of such
//! pairs with half the depth, and the float32 routines multiply those. Each sum is rounded once, at the end.

use firesteel_cpu::{Isa, Serial, ThreadPool};
use half::bf16;

use crate::tiling::{Rectangle, for_each_claimed, share, threads_for};
use crate::{Finish, Matrix, Multiplier, Product};

/// Copying an element takes as long as this many multiplications.
const COST_OF_A_COPY: usize = 16;

#[derive(Clone, Copy)]
pub struct HalfMultiplier {
    /// Its operands' elements are the bits of pairs, and its results are numbers.
    pairs: Multiplier<f32>,
}

impl HalfMultiplier {
    /// `None` unless the processor has the instruction, and trial products with it have come out exact.
    pub fn new(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa == Isa::Avx512 && isa.is_available() && is_x86_feature_detected!("avx512bf16") {
            static TRIED: std::sync::LazyLock<Option<HalfMultiplier>> = std::sync::LazyLock::new(|| {
                let pairs = crate::x86::multiplier::<crate::x86::Pairs16>();
                Some(HalfMultiplier { pairs }).filter(HalfMultiplier::passes_trial)
            });
            return *TRIED;
        }
        let _ = isa;
        None
    }

    /// At well under the speed of float32, which does not matter for a product that memory bounds.
    pub fn emulated(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if isa != Isa::Portable && Isa::Avx2.is_available() {
            return Some(Self { pairs: crate::x86::multiplier::<crate::x86::EmulatedPairs8>() });
        }
        let _ = isa;
        None
    }

    /// How many elements of workspace [`Self::run`] needs.
    pub fn workspace(product: &Product<bf16>) -> usize {
        let &Product { batch, rows, columns, depth, .. } = product;
        batch * (rows * columns + (rows + columns) * depth.div_ceil(2))
    }

    /// # Safety
    /// As for [`Multiplier::run_then`], and the workspace is ours alone.
    pub unsafe fn run(&self, product: &Product<bf16>, workspace: *mut f32, pool: &dyn ThreadPool, finish: &Finish) {
        let &Product { batch, rows, columns, depth, addend, result, .. } = product;
        let sums = dense(workspace, rows, columns);
        let left_room = workspace.wrapping_add(batch * rows * columns);
        let right_room = left_room.wrapping_add(batch * rows * depth.div_ceil(2));
        let round = |part: &Rectangle| {
            for row in part.rows.clone() {
                let (first, count) = (part.columns.start, part.columns.len());
                let line = |matrix: &Matrix<bf16>| matrix.from(part.batch, row, first).first;
                let (from, to) = (sums.from(part.batch, row, first).first, line(&result));
                // SAFETY: the caller's promise, and this part of the sums is final and ours.
                unsafe {
                    if let Some(addend) = addend.as_ref().map(line) {
                        (0..count).for_each(|at| *from.add(at) += (*addend.add(at)).to_f32());
                    }
                    (0..count).for_each(|at| *to.add(at) = bf16::from_f32(*from.add(at)));
                }
            }
            finish(part);
        };
        // SAFETY: the caller's promise, and the three parts of the workspace are apart.
        unsafe {
            let left = paired(&product.left, [batch, rows, depth], left_room, pool);
            let right = paired(&product.right.transposed(), [batch, columns, depth], right_room, pool).transposed();
            let depth = depth.div_ceil(2);
            self.pairs.run_then(
                &Product { batch, rows, columns, depth, left, right, addend: None, result: sums },
                pool,
                &round,
            );
        }
    }

    /// Whether it agrees with float32 on small whole numbers, whose sums are exact, by every method and layout.
    fn passes_trial(&self) -> bool {
        let shapes = [[1, 70, 9], [5, 601, 131], [14, 6, 40], [55, 531, 270], [70, 96, 1]];
        shapes.into_iter().all(|shape| (0..4).all(|layout| self.is_exact(shape, [layout % 2 == 1, layout / 2 == 1])))
    }

    fn is_exact(&self, [rows, depth, columns]: [usize; 3], turned: [bool; 2]) -> bool {
        let numbers = |count: usize, period: usize| -> Vec<bf16> {
            (0..count).map(|at| bf16::from_f32((at * at % period % 7) as f32 - 3.0)).collect()
        };
        let mut memory = [(rows * depth, 101), (depth * columns, 103), (columns, 107), (rows * columns, 1)]
            .map(|(count, period)| numbers(count, period));
        let [left, right, bias, result] = memory.each_mut().map(|memory| memory.as_mut_ptr());
        let laid = |first, rows, columns, turned| {
            if turned { dense(first, columns, rows).transposed() } else { dense(first, rows, columns) }
        };
        let (left, right) = (laid(left, rows, depth, turned[0]), laid(right, depth, columns, turned[1]));
        let (bias, result) = (Matrix { row_stride: 0, ..dense(bias, 1, columns) }, dense(result, rows, columns));
        let product = Product { batch: 1, rows, columns, depth, left, right, addend: Some(bias), result };
        let mut workspace = vec![0.0; Self::workspace(&product)];
        // SAFETY: each matrix lies in memory of its own that holds it, and lives on in this function.
        unsafe {
            self.run(&product, workspace.as_mut_ptr(), &Serial, &|_| ());
            (0..rows * columns).map(|at| (at / columns, at % columns)).all(|(row, column)| {
                let terms = (0..depth).map(|at| (*left.at(row, at)).to_f32() * (*right.at(at, column)).to_f32());
                *result.at(row, column) == bf16::from_f32(terms.sum::<f32>() + (*bias.at(row, column)).to_f32())
            })
        }
    }
}

fn dense<T>(first: *mut T, rows: usize, columns: usize) -> Matrix<T> {
    Matrix { first, batch_stride: (rows * columns) as isize, row_stride: columns as isize, column_stride: 1 }
}

/// The matrices with each two columns as one, and a zero after an odd last one. They are copied to `room` if need be.
unsafe fn paired(from: &Matrix<bf16>, sides: [usize; 3], room: *mut f32, pool: &dyn ThreadPool) -> Matrix<f32> {
    let ([batch, rows, depth], pairs) = (sides, sides[2].div_ceil(2));
    let evens = [depth as isize, from.row_stride, from.batch_stride];
    if from.column_stride == 1 && evens.iter().all(|even| even % 2 == 0) && from.first.cast::<f32>().is_aligned() {
        let (batch_stride, row_stride) = (from.batch_stride / 2, from.row_stride / 2);
        return Matrix { first: from.first.cast(), batch_stride, row_stride, column_stride: 1 };
    }
    // The copy lies as its source does, so that both are walked in order.
    let by_columns = from.row_stride == 1;
    let to = if by_columns { dense(room, pairs, rows).transposed() } else { dense(room, rows, pairs) };
    let (lines, threads) =
        (if by_columns { pairs } else { rows }, threads_for([batch, rows, depth, COST_OF_A_COPY], pool));
    for_each_claimed(threads, threads, pool, &|claims| {
        for index in claims.flat_map(|part| share(batch * lines, 1, part, threads)) {
            let (from, to, line) = (from.from(index / lines, 0, 0), to.from(index / lines, 0, 0), index % lines);
            // SAFETY: the caller's promise that the elements and the room are valid, and each line has one thread.
            let copy = |row: usize, pair: usize| unsafe {
                let bits = |term| if term < depth { u32::from((*from.at(row, term)).to_bits()) } else { 0 };
                *to.at(row, pair) = f32::from_bits(bits(2 * pair) | bits(2 * pair + 1) << 16);
            };
            if by_columns {
                (0..rows).for_each(|row| copy(row, line));
            } else {
                (0..pairs).for_each(|pair| copy(line, pair));
            }
        }
    });
    to
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;
    use crate::Real;

    #[test]
    fn the_trial_passes_the_instruction_and_its_emulation_and_nothing_else() {
        let Some(plain) = f32::multiplier(Isa::Avx2) else { return };
        assert!(HalfMultiplier::emulated(Isa::Avx2).unwrap().passes_trial());
        assert!(!HalfMultiplier { pairs: plain }.passes_trial());
        let has_instruction = Isa::Avx512.is_available() && is_x86_feature_detected!("avx512bf16");
        assert_eq!(HalfMultiplier::new(Isa::Avx512).is_some(), has_instruction);
    }
}
