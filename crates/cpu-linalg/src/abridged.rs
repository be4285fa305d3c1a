//! A large product without its rows or terms that are all zeros.
//!
//! A token that the loss ignores has a gradient of zeros: padding, a prompt, what a masked language model did not mask,
//! or all but the token that a classifier reads. In the gradient of a layer's input it is a row, and in that of the
//! weight a term. Zero times an infinity is still NaN: one row of zeros is multiplied on behalf of all, and a term is
//! left out only if its other factors are finite.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::reserved;

use crate::tiling::{Rectangle, for_each_claimed, threads_for};
use crate::{Finish, Matrix, Multiplier, Product, Real};

/// In a product of fewer multiplications, even a glance for zeros would show in its time.
const LEAST_WORK: usize = 1 << 22;
/// Examining and copying an element takes about as long as this many multiplications.
const COPY_COST: usize = 48;
/// A glance reads the first few elements of this many rows or terms.
const SAMPLES: usize = 64;
const GLANCE: usize = 4;
/// This many rows or terms are copied and multiplied at a time, which bounds the workspace.
const CHUNK: usize = 1024;
/// A thread claims lines with about this many elements at a time. They stay in its cache for an epilogue.
const BAND_ELEMENTS: usize = 1 << 14;

pub struct Abridged<T> {
    product: Product<T>,
    side: Side,
    /// The rows or terms that must be multiplied, in order.
    kept: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Rows,
    Terms,
}

/// The contiguous rows of a matrix.
#[derive(Clone, Copy)]
struct Lines<T> {
    matrix: Matrix<T>,
    length: usize,
}

impl<T: Real> Abridged<T> {
    /// `None` unless enough is zero to repay copying the rest. The answer depends on the operands alone.
    ///
    /// # Safety
    /// The elements of the left and right matrices are valid, and nothing writes to them.
    pub unsafe fn of(product: &Product<T>, pool: &dyn ThreadPool) -> Option<Self> {
        let &Product { batch, rows, columns, depth, left, right, .. } = product;
        (batch == 1 && rows.saturating_mul(columns).saturating_mul(depth) >= LEAST_WORK).then_some(())?;
        let (side, count, other) = match (left.row_stride, left.column_stride, right.column_stride) {
            (_, 1, _) => (Side::Rows, rows, depth),
            (1, _, 1) => (Side::Terms, depth, rows),
            _ => return None,
        };
        let repays = |left_out: usize, of: usize| left_out * other * columns >= COPY_COST * of * (other + columns);
        repays(1, 1).then_some(())?;

        let lines = Self::lines(product, side);
        // SAFETY: the caller's promise.
        let (is_zero, is_finite) = unsafe {
            (
                |lines: &Lines<T>, at, length| lines.all(at, length, |element| element == T::default()),
                |lines: &Lines<T>, at| lines.all(at, lines.length, T::is_finite),
            )
        };
        let factors = if side == Side::Rows { &lines[..1] } else { &lines[..] };
        let seems_zero = |&at: &usize| factors.iter().any(|lines| is_zero(lines, at, GLANCE));
        // Twice the sample's share, so that its luck does not hide a saving.
        repays(2 * scattered(count).take(SAMPLES).filter(seems_zero).count(), SAMPLES).then_some(())?;

        let is_idle = |at: usize| match (side, &lines) {
            (Side::Rows, [left, _]) => is_zero(left, at, left.length),
            (Side::Terms, [left, right]) => [(left, right), (right, left)]
                .iter()
                .any(|(zero, by)| is_zero(zero, at, zero.length) && is_finite(by, at)),
        };
        let (mut idle, mut kept) = (reserved(count), reserved(count));
        idle.resize_with(count, AtomicBool::default);
        for_each_band(0..count, other + columns, pool, &|band| {
            band.for_each(|at| idle[at].store(is_idle(at), Ordering::Relaxed));
        });
        kept.extend((0..count).filter(|&at| !idle[at].load(Ordering::Relaxed)));
        repays(count - kept.len(), count).then_some(Self { product: *product, side, kept })
    }

    /// The two matrices that have a line for each row, or for each term.
    fn lines(product: &Product<T>, side: Side) -> [Lines<T>; 2] {
        let &Product { rows, columns, depth, left, right, result, .. } = product;
        let pairs = match side {
            Side::Rows => [(left, depth), (result, columns)],
            Side::Terms => [(left.transposed(), rows), (right, columns)],
        };
        pairs.map(|(matrix, length)| Lines { matrix, length })
    }

    /// The lines that the workspace has of each matrix: a chunk, and the row of zeros.
    fn height(&self) -> usize {
        self.kept.len().min(CHUNK) + 1
    }

    /// How many elements of workspace [`Self::run`] needs.
    pub fn workspace(&self) -> usize {
        self.height() * Self::lines(&self.product, self.side).iter().map(Lines::pitch).sum::<usize>()
    }

    /// # Safety
    /// As for [`Multiplier::run_then`], with the operands unchanged since [`Self::of`]. The workspace is ours alone.
    pub unsafe fn run(&self, multiplier: &Multiplier<T>, workspace: *mut T, pool: &dyn ThreadPool, finish: &Finish) {
        let (whole, [first, second]) = (self.product, Self::lines(&self.product, self.side));
        let copies = [first.copy_at(workspace), second.copy_at(workspace.wrapping_add(self.height() * first.pitch()))];
        for start in (0..self.kept.len().max(1)).step_by(CHUNK) {
            let chunk = &self.kept[start..self.kept.len().min(start + CHUNK)];
            let next = self.kept.get(start + CHUNK);
            // SAFETY: the caller's promise, and the workspace has a line of each copy for each of the chunk, and one more.
            unsafe {
                first.gather(chunk, &copies[0], pool);
                if self.side == Side::Rows {
                    let [left, result] = copies;
                    left.from(0, chunk.len(), 0).fill([1, whole.depth], None);
                    multiplier.run(&Product { rows: chunk.len() + 1, left, addend: None, result, ..whole }, pool);
                    let rows = if start == 0 { 0 } else { chunk[0] }..next.map_or(whole.rows, |&row| row);
                    self.scatter(rows, chunk, &result, pool, finish);
                } else {
                    second.gather(chunk, &copies[1], pool);
                    let addend = if start == 0 { whole.addend } else { Some(whole.result) };
                    let (left, right) = (copies[0].transposed(), copies[1]);
                    let product = Product { depth: chunk.len(), left, right, addend, ..whole };
                    multiplier.run_then(&product, pool, if next.is_none() { finish } else { &|_| () });
                }
            }
        }
    }

    /// Completes `rows` of the result. `computed` has those of `chunk`, and then what a row of zeros gives.
    unsafe fn scatter(
        &self,
        rows: Range<usize>,
        chunk: &[usize],
        computed: &Matrix<T>,
        pool: &dyn ThreadPool,
        finish: &Finish,
    ) {
        let Product { columns, addend, result, .. } = &self.product;
        for_each_band(rows, *columns, pool, &|rows| {
            for row in rows.clone() {
                let from = computed.from(0, chunk.binary_search(&row).unwrap_or(chunk.len()), 0);
                // SAFETY: the caller's promise, and each band has its own rows.
                unsafe {
                    match addend {
                        None => result.from(0, row, 0).fill([1, *columns], Some(from)),
                        Some(addend) => {
                            let (to, from, start) = (result.at(row, 0), from.first, addend.at(row, 0));
                            (0..*columns).for_each(|column| *to.add(column) = *from.add(column) + *start.add(column));
                        }
                    }
                }
            }
            finish(&Rectangle { batch: 0, rows, columns: 0..*columns });
        });
    }
}

impl<T: Real> Lines<T> {
    /// Whether the first `length` elements of a line pass `test`. Whole runs are tested at once, in vectors.
    unsafe fn all(&self, at: usize, length: usize, test: impl Fn(T) -> bool) -> bool {
        // SAFETY: the caller's promise that the line is valid.
        let line = unsafe { std::slice::from_raw_parts(self.matrix.at(at, 0), length.min(self.length)) };
        line.chunks(128).all(|run| run.iter().fold(true, |all, &element| all & test(element)))
    }

    /// The distance between the lines of a copy: an odd number of cache lines, which spreads them over all cache sets.
    fn pitch(&self) -> usize {
        let line = 64 / size_of::<T>();
        (self.length.div_ceil(line) | 1) * line
    }

    fn copy_at(&self, first: *mut T) -> Matrix<T> {
        Matrix::by_rows(first, self.pitch())
    }

    unsafe fn gather(&self, chosen: &[usize], to: &Matrix<T>, pool: &dyn ThreadPool) {
        for_each_band(0..chosen.len(), self.length, pool, &|band| {
            for at in band {
                // SAFETY: the caller's promise that these lines are valid, and each band has its own of the copy.
                unsafe { to.from(0, at, 0).fill([1, self.length], Some(self.matrix.from(0, chosen[at], 0))) };
            }
        });
    }
}

/// Numbers below `count`, a golden section apart, so that they keep step with no length of sequence.
fn scattered(count: usize) -> impl Iterator<Item = usize> {
    (1..).map(move |at: u64| ((u128::from(at.wrapping_mul(0x9e37_79b9_7f4a_7c15)) * count as u128) >> 64) as usize)
}

/// Shares `lines` of `length` elements among threads.
fn for_each_band(lines: Range<usize>, length: usize, pool: &dyn ThreadPool, run: &(dyn Fn(Range<usize>) + Sync)) {
    let height = BAND_ELEMENTS.div_ceil(length);
    let threads = threads_for([lines.len(), length, COPY_COST / 8, 1], pool);
    for_each_claimed(lines.len().div_ceil(height), threads, pool, &|claims| {
        claims.map(|band| lines.start + band * height).for_each(|top| run(top..lines.end.min(top + height)));
    });
}
