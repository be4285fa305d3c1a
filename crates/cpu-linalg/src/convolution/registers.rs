//! The inner loops on x86-64: a [`Sweep`] in register tiles, and copies that may transpose.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

use firesteel_cpu::Isa;
use half::bf16;

use super::Convolver;
use super::panels::LINE;
use super::sweep::{Panel, Results, Row, Sweep};
use crate::tiling::TILE_ROWS;
use crate::x86::pairs::{Pairs, pair, round};
use crate::x86::prefetch::prefetch;
use crate::x86::vectors::{Transposable, Vector};
use crate::x86::{EmulatedPairs8, F32x8, F32x16, Pairs16, enabled};
use crate::{HalfMultiplier, Matrix, Multiplier};

/// Memory delivers about one line in the time of this many terms.
const TERMS_OF_A_FETCH: usize = 4;

pub(super) fn of_floats(products: Multiplier<f32>, isa: Isa) -> Convolver<f32> {
    fn of<V: Sums>(products: Multiplier<f32>) -> Convolver<f32> {
        // SAFETY: the caller's promise.
        let sweep = |work: &Sweep| unsafe {
            enabled!(V, if work.is_lanewise { sweep::<V, true>(work) } else { sweep::<V, false>(work) });
        };
        Convolver { sweep, copy, pair: None, round: None, products, lanes: V::LANES, width: V::TILE_WIDTH }
    }
    if isa == Isa::Avx512 { of::<F32x16>(products) } else { of::<F32x8>(products) }
}

pub(super) fn of_pairs(products: HalfMultiplier, isa: Isa) -> Convolver<bf16> {
    fn of<V: Pairs>(products: HalfMultiplier) -> Convolver<bf16> {
        Convolver {
            // SAFETY: the caller's promise, here and in the next two.
            sweep: |work| unsafe { enabled!(V, sweep::<V, false>(work)) },
            // SAFETY: as above.
            pair: Some(|from, to, [count, rows, columns]| unsafe {
                enabled!(
                    V,
                    for at in 0..count {
                        pair::<V>(&from.from(at, 0, 0), [rows, columns], &to.from(at, 0, 0));
                    }
                );
            }),
            // SAFETY: as above.
            round: Some(|sums, to, [count, rows, columns]| unsafe {
                enabled!(
                    V,
                    for at in 0..count {
                        round::<V>(&sums.from(at, 0, 0), [rows, columns], None, [1.0; 2], &to.from(at, 0, 0));
                    }
                );
            }),
            copy,
            products,
            lanes: V::LANES,
            width: V::TILE_WIDTH,
        }
    }
    if HalfMultiplier::new(isa).is_some() { of::<Pairs16>(products) } else { of::<EmulatedPairs8>(products) }
}

/// A vector of a tile's results.
trait Sums: Vector<Element = f32> {
    /// Stores the first `lanes` at this offset of the sweep's results.
    #[inline(always)]
    unsafe fn put(self, results: Results, offset: isize, lanes: usize) {
        // SAFETY: as for `sweep`.
        unsafe { store_some(self, results.sums.offset(offset), lanes) }
    }

    #[inline(always)]
    fn place(results: Results, offset: isize) -> *const f32 {
        results.sums.wrapping_offset(offset)
    }
}

impl Sums for F32x8 {}
impl Sums for F32x16 {}

impl<V: Pairs> Sums for V {
    #[inline(always)]
    unsafe fn put(self, results: Results, offset: isize, lanes: usize) {
        // SAFETY: as for `sweep`.
        unsafe {
            match results.rounded {
                Some(rounded) => self.narrow(rounded.offset(offset), lanes),
                None => store_some(self, results.sums.offset(offset), lanes),
            }
        }
    }

    #[inline(always)]
    fn place(results: Results, offset: isize) -> *const f32 {
        results.rounded.map_or(results.sums.wrapping_offset(offset), |rounded| rounded.wrapping_offset(offset).cast())
    }
}

/// # Safety
/// As for [`Sweep::run`], on a processor that has `V`.
#[inline(always)]
unsafe fn sweep<V: Sums, const LANEWISE: bool>(work: &Sweep) {
    let mut rest = &work.rows[..];
    while !rest.is_empty() {
        // A tile of few rows waits on its own sums, so the last ones share out what remains.
        let height =
            if rest.len() > 3 * TILE_ROWS { TILE_ROWS } else { rest.len().div_ceil(rest.len().div_ceil(TILE_ROWS)) };
        let rows;
        (rows, rest) = rest.split_at(height);
        let later = &rest[rest.len().min(TILE_ROWS)..rest.len().min(2 * TILE_ROWS)];
        // SAFETY: the caller's promise.
        unsafe {
            match height {
                1 => band::<V, LANEWISE, 1>(work, rows, later),
                2 => band::<V, LANEWISE, 2>(work, rows, later),
                3 => band::<V, LANEWISE, 3>(work, rows, later),
                4 => band::<V, LANEWISE, 4>(work, rows, later),
                5 => band::<V, LANEWISE, 5>(work, rows, later),
                _ => band::<V, LANEWISE, 6>(work, rows, later),
            }
        }
    }
}

#[inline(always)]
unsafe fn band<V: Sums, const LANEWISE: bool, const ROWS: usize>(work: &Sweep, rows: &[Row], later: &[Row]) {
    let rows: &[Row; ROWS] = rows.try_into().expect("a band has as many rows as its tiles");
    let mut instalments = work.fresh.chunks(work.fresh.len().div_ceil(work.panels.len()).max(1));
    for panel in &work.panels {
        for &offset in instalments.next().unwrap_or_default() {
            later.iter().for_each(|row| prefetch(row.source.wrapping_offset(offset)));
        }
        for line in 0..V::TILE_WIDTH / LINE {
            later
                .iter()
                .for_each(|row| prefetch(V::place(work.results, row.target + (panel.target + line * LINE) as isize)));
        }
        // SAFETY: as for `sweep`.
        unsafe {
            match panel.width.div_ceil(V::LANES) {
                1 => tile::<V, LANEWISE, ROWS, 1>(work, rows, panel),
                2 => tile::<V, LANEWISE, ROWS, 2>(work, rows, panel),
                _ if const { V::TILE_WIDTH == 2 * V::LANES } => unreachable!("a panel is too wide"),
                3 => tile::<V, LANEWISE, ROWS, 3>(work, rows, panel),
                _ => tile::<V, LANEWISE, ROWS, 4>(work, rows, panel),
            }
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
unsafe fn tile<V: Sums, const LANEWISE: bool, const ROWS: usize, const VECTORS: usize>(
    work: &Sweep,
    rows: &[Row; ROWS],
    panel: &Panel,
) {
    let lanes = |vector: usize| if vector + 1 < VECTORS { V::LANES } else { panel.width - vector * V::LANES };
    let factors = if LANEWISE && VECTORS == 1 { panel.width } else { V::LANES };
    // SAFETY: as for `sweep`. Lanes past the panel's width are masked, except in a right factor that has room for them.
    unsafe {
        let mut sums = [[V::zero(); VECTORS]; ROWS];
        // Only a small tile needs unrolling. Beside a second loop, the compiler would spill the sums of a large one.
        let is_packed = const { !LANEWISE && ROWS > 3 && VECTORS == 2 && V::TILE_WIDTH == 2 * V::LANES };
        let ([left_step, right_step], packed) = (work.steps, V::TILE_WIDTH as isize);
        for run in &work.runs {
            if !LANEWISE {
                fetch_upcoming(work, run.terms / TERMS_OF_A_FETCH + 1);
            }
            let (mut left, mut right) = (panel.source as isize + run.offsets[0], panel.right.offset(run.offsets[1]));
            let mut terms = run.terms;
            while is_packed && work.steps == [1, packed] && terms >= 4 {
                for term in 0..4 {
                    accumulate::<V, LANEWISE, ROWS, VECTORS>(
                        &mut sums,
                        rows,
                        left + term,
                        right.offset(term * packed),
                        factors,
                    );
                }
                (left, right, terms) = (left + 4, right.offset(4 * packed), terms - 4);
            }
            for _ in 0..terms {
                accumulate::<V, LANEWISE, ROWS, VECTORS>(&mut sums, rows, left, right, factors);
                (left, right) = (left + left_step, right.wrapping_offset(right_step));
            }
        }
        let (results, accumulates) = (work.results, work.accumulates);
        for row in 0..ROWS {
            let target = rows[row].target + panel.target as isize;
            let start = if accumulates { results.sums.offset(target).cast_const() } else { panel.bias };
            for vector in 0..VECTORS {
                let mut sum = sums[row][vector];
                if !start.is_null() {
                    sum = sum.add(V::load_first(start.add(vector * V::LANES), lanes(vector)));
                }
                sum.put(results, target + (vector * V::LANES) as isize, lanes(vector));
            }
        }
    }
}

/// Adds one term to every sum. Each vector of factors has `lanes`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "counted loops are the ones that surely unroll into registers")]
unsafe fn accumulate<V: Vector<Element = f32>, const LANEWISE: bool, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    rows: &[Row; ROWS],
    left: isize,
    right: *const f32,
    lanes: usize,
) {
    // SAFETY: as for `tile`.
    unsafe {
        let mut across = [V::zero(); VECTORS];
        for vector in 0..VECTORS {
            across[vector] = V::load_first(right.add(vector * V::LANES), lanes);
        }
        for row in 0..ROWS {
            let at = rows[row].source.wrapping_offset(left);
            for vector in 0..VECTORS {
                let factor = if LANEWISE { V::load_first(at.add(vector * V::LANES), lanes) } else { V::splat(at) };
                sums[row][vector] = factor.mul_add(across[vector], sums[row][vector]);
            }
        }
    }
}

#[inline(always)]
fn fetch_upcoming(work: &Sweep, lines: usize) {
    let first = work.fetched.get();
    if first < work.upcoming.len() {
        work.fetched.set(first + lines);
        // SAFETY: a prefetch never faults.
        work.upcoming[first..].iter().take(lines).for_each(|line| unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) });
    }
}

/// Like [`Vector::store_first`], which is slow on AMD's AVX2.
#[inline(always)]
unsafe fn store_some<V: Vector<Element = f32>>(vector: V, to: *mut f32, lanes: usize) {
    // SAFETY: `to` has room for `lanes`, which the pieces add up to.
    unsafe {
        if lanes == V::LANES || V::LANES != 8 {
            return vector.store_first(to, lanes);
        }
        let mut elements = [0.0; 8];
        vector.store(elements.as_mut_ptr());
        for piece in [4, 2, 1] {
            let start = lanes & !(2 * piece - 1);
            if lanes & piece != 0 {
                to.add(start).copy_from_nonoverlapping(elements.as_ptr().add(start), piece);
            }
        }
    }
}

/// # Safety
/// Both matrices have these rows and columns, they do not overlap, and the processor has AVX2.
#[target_feature(enable = "avx2")]
unsafe fn copy(from: &Matrix<f32>, to: &Matrix<f32>, [rows, columns]: [usize; 2]) {
    const SIDE: usize = f32::SIDE;
    // The last piece reaches back over the one before, so that every piece is whole.
    let pieces = |length: usize| (0..length.div_ceil(SIDE)).map(move |piece| (piece * SIDE).min(length - SIDE));
    // SAFETY: the caller's promise.
    unsafe {
        if to.column_stride != 1 && to.row_stride == 1 {
            copy(&from.transposed(), &to.transposed(), [columns, rows]);
        } else if to.column_stride == 1 && from.column_stride == 1 && columns >= SIDE {
            for row in 0..rows {
                let (from, to) = (from.at(row, 0), to.at(row, 0));
                pieces(columns).for_each(|column| F32x8::load(from.add(column)).store(to.add(column)));
            }
        } else if to.column_stride == 1 && from.row_stride == 1 && rows.min(columns) >= SIDE {
            for column in pieces(columns) {
                for row in pieces(rows) {
                    f32::transpose(
                        from.at(row, column),
                        from.column_stride,
                        to.at(row, column),
                        to.row_stride as usize,
                    );
                }
            }
        } else {
            for row in 0..rows {
                (0..columns).for_each(|column| *to.at(row, column) = *from.at(row, column));
            }
        }
    }
}
