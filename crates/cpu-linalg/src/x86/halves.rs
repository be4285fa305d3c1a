//! One rectangle of a bfloat16 product. Neighbouring terms are paired as they are packed, the float32 tiles multiply
//! the pairs, and each patch of sums is rounded while it is in the cache.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::scratch::Scratch;
use half::bf16;

use super::blocks::Blocks;
use super::pairs::{Pairs, pair, round};
use super::prefetch::Prefetcher;
use super::tile::{cover, instalments};
use super::{BAND_ROWS, BLOCK_DEPTH, few_rows, scratch, store};
use crate::halves::Scales;
use crate::product::{Method, SMALL_BLOCK};
use crate::tiling::Rectangle;
use crate::{Finish, Matrix, Product};

/// The pairs of a block. Rounding hides the error of so long a sum, and most products then have one layer.
const DEEPEST: usize = 3 * BLOCK_DEPTH;
/// Sums wait in float32 from one layer of terms to the next. These two bound how many do.
const MOST_ROWS: usize = 32 * BAND_ROWS;
const MOST_COLUMNS: usize = 768;
/// The float32 elements in a cache line.
const LINE: usize = 16;

/// What the result of a product is stored as.
pub trait Sum: Copy {
    /// The matrix itself, if tiles can add to it.
    fn unrounded(matrix: &Matrix<Self>) -> Option<Matrix<f32>>;

    /// Gives `product` its result: `sums` and the addend. Its contract is that of [`round`].
    unsafe fn deliver<V: Pairs>(sums: &Matrix<f32>, product: &Product<bf16, Self>, scales: Scales);
}

impl Sum for bf16 {
    fn unrounded(_: &Matrix<Self>) -> Option<Matrix<f32>> {
        None
    }

    unsafe fn deliver<V: Pairs>(sums: &Matrix<f32>, product: &Product<bf16>, scales: Scales) {
        // SAFETY: the caller's promise.
        unsafe {
            enabled!(V, round::<V>(sums, [product.rows, product.columns], product.addend, scales, &product.result))
        }
    }
}

impl Sum for f32 {
    fn unrounded(matrix: &Matrix<Self>) -> Option<Matrix<f32>> {
        Some(*matrix)
    }

    unsafe fn deliver<V: Pairs>(sums: &Matrix<f32>, product: &Product<bf16, f32>, _: Scales) {
        // SAFETY: the caller's promise.
        unsafe { enabled!(V, store::<V, _>(sums, product)) }
    }
}

/// Lends parts of this thread's memory, of at least these many elements.
fn with_rooms<const N: usize>(lengths: [usize; N], work: impl FnOnce([*mut f32; N])) {
    thread_local!(static KEPT: Cell<Scratch> = Cell::default());
    let lengths = lengths.map(|length| length.next_multiple_of(LINE));
    Scratch::lend(&KEPT, lengths.iter().sum(), |first: *mut f32| {
        work(std::array::from_fn(|at| first.wrapping_add(lengths[..at].iter().sum())));
    });
}

/// Computes `part` of a product, by tiles unless a method reads its right matrix `in_place`.
///
/// # Safety
/// As for [`crate::Multiplier::run`], on a processor that has `V`. Rounded rows need not be contiguous.
pub unsafe fn multiply<V: Pairs, S: Sum>(
    whole: &Product<bf16, S>,
    scales: Scales,
    in_place: Option<Method>,
    part: &Rectangle,
    finish: &Finish,
) {
    if let Some(method) = in_place {
        // SAFETY: the caller's promise.
        return unsafe { by_columns::<V, S>(&whole.part(part), scales, method, part, finish) };
    }
    let largest = if whole.waits_for_rows() { SMALL_BLOCK } else { [DEEPEST, MOST_COLUMNS] };
    for top in (0..part.rows.len()).step_by(MOST_ROWS) {
        let part = part.within(top..part.rows.len().min(top + MOST_ROWS), 0..part.columns.len());
        // SAFETY: the caller's promise.
        unsafe { by_tiles::<V, S>(&whole.part(&part), scales, largest, &part, finish) };
    }
}

unsafe fn by_columns<V: Pairs, S: Sum>(
    product: &Product<bf16, S>,
    scales: Scales,
    method: Method,
    part: &Rectangle,
    finish: &Finish,
) {
    let &Product { rows, columns, depth, left, right, .. } = product;
    let (pairs, right) = (depth / 2, right.transposed().as_pairs(depth).expect("it is read in place").transposed());
    let deliver = |sums: &Matrix<f32>, strip: Range<usize>| {
        // SAFETY: as for `multiply`.
        unsafe {
            S::deliver::<V>(sums, &product.part(&Rectangle { batch: 0, rows: 0..rows, columns: strip.clone() }), scales)
        };
        finish(&part.within(0..rows, strip));
    };
    let sums = if method == Method::Dots { rows * columns } else { 0 };
    // SAFETY: as for `multiply`, and the rooms hold the left matrix and the sums.
    with_rooms([rows * pairs, sums], |[room, sums]| unsafe {
        let left = as_left::<V>(&left, [rows, depth], room);
        if method == Method::FewRows {
            return few_rows::multiply::<V>([&left, &right], [rows, pairs, columns], deliver);
        }
        let result = Matrix::by_rows(sums, columns);
        V::dots(&Product { batch: 1, rows, columns, depth: pairs, left, right, addend: None, result });
        deliver(&result, 0..columns);
    });
}

/// The pairs of a left matrix: where they lie if they can be read there, or else copied to `room` in their own order.
unsafe fn as_left<V: Pairs>(from: &Matrix<bf16>, [rows, depth]: [usize; 2], room: *mut f32) -> Matrix<f32> {
    from.as_pairs(depth).unwrap_or_else(|| {
        let is_column_major = from.row_stride == 1 && from.column_stride != 1;
        let to = match is_column_major {
            true => Matrix::by_rows(room, rows).transposed(),
            false => Matrix::by_rows(room, depth.div_ceil(2)),
        };
        // SAFETY: the caller's promise that the matrix and the room have these elements.
        unsafe { enabled!(V, pair::<V>(from, [rows, depth], &to)) };
        to
    })
}

unsafe fn by_tiles<V: Pairs, S: Sum>(
    product: &Product<bf16, S>,
    scales: Scales,
    largest @ [deepest, _]: [usize; 2],
    part: &Rectangle,
    finish: &Finish,
) {
    let &Product { rows, columns, depth, left, right, addend, result, .. } = product;
    let blocks = Blocks::new::<V>([depth.div_ceil(2), columns], largest);
    let (is_layered, pitch) = (depth > 2 * deepest, columns.min(MOST_COLUMNS).next_multiple_of(2 * LINE) + LINE);
    let waiting = if S::unrounded(&result).is_some() { 0 } else { pitch * if is_layered { rows } else { BAND_ROWS } };
    let terms_of = |pairs: &Range<usize>| 2 * pairs.start..depth.min(2 * pairs.end);
    with_rooms([deepest * V::TILE_WIDTH.max(BAND_ROWS), waiting], |[stage, sums]| {
        for index in 0..blocks.count() {
            let ((pairs, strip), (next_pairs, next_strip)) = (blocks.span(index), blocks.span(index + 1));
            let (terms, next_terms) = (terms_of(&pairs), terms_of(&next_pairs));
            let turns = |rows: usize| instalments::<V>([rows, pairs.len(), strip.len()]);
            let next = right.from(0, next_terms.start, next_strip.start);
            let mut ahead = [Prefetcher::new(&next, next_terms.len(), next_strip.len(), turns(rows)), Prefetcher::IDLE];
            let (block, sides) = (right.from(0, terms.start, strip.start), [terms.len(), strip.len()]);
            // SAFETY: the block lies within the right matrix, and fits the scratch.
            let block = unsafe { panels::<V>(&block, sides, stage) };
            for top in (0..rows).step_by(BAND_ROWS) {
                let height = BAND_ROWS.min(rows - top);
                let (below, later) = if top + height < rows { (top + height, &terms) } else { (0, &next_terms) };
                let next = left.from(0, below, later.start);
                ahead[1] = Prefetcher::new(&next, BAND_ROWS.min(rows - below), later.len(), turns(height));
                let own = |matrix: &Matrix<S>| S::unrounded(&matrix.from(0, top, strip.start));
                let waiting = Matrix::by_rows(sums, pitch).from(0, if is_layered { top } else { 0 }, 0);
                let sums = own(&result).unwrap_or(waiting);
                // SAFETY: the patch lies within the operands, what was packed and the room for sums.
                unsafe {
                    let left = as_left::<V>(&left.from(0, top, terms.start), [height, terms.len()], stage);
                    let patch = Product {
                        batch: 1,
                        rows: height,
                        columns: strip.len(),
                        depth: pairs.len(),
                        left,
                        right: block,
                        addend: if terms.start > 0 { Some(sums) } else { addend.as_ref().and_then(own) },
                        result: sums,
                    };
                    cover::<V, false>(&patch, &mut ahead);
                    if terms.end == depth {
                        let done = Rectangle { batch: 0, rows: top..top + height, columns: strip.clone() };
                        if own(&result).is_none() {
                            S::deliver::<V>(&sums, &product.part(&done), scales);
                        }
                        finish(&part.within(done.rows, done.columns));
                    }
                }
            }
        }
    });
}

/// Packs a block of the right matrix as panels of pairs. `stage` has room for one panel.
unsafe fn panels<V: Pairs>(from: &Matrix<bf16>, [depth, width]: [usize; 2], stage: *mut f32) -> Matrix<f32> {
    /// So many terms of each panel in turn, so that the rows are read along their length.
    const TERMS_OF_A_TURN: usize = 16;
    let pairs = depth.div_ceil(2);
    let block = Matrix { column_stride: pairs as isize, ..Matrix::by_rows(scratch::<f32>(), V::TILE_WIDTH) };
    let strips = || (0..width).step_by(V::TILE_WIDTH).map(|first| (first, V::TILE_WIDTH.min(width - first)));
    // SAFETY: the caller's promise that the block is valid and fits.
    unsafe {
        if from.column_stride == 1 {
            // Idle lanes must not hold numbers that are slow to multiply.
            strips().filter(|&(_, lanes)| lanes % V::LANES != 0).for_each(|(first, _)| {
                block.at(0, first).write_bytes(0, pairs * V::TILE_WIDTH);
            });
            enabled!(V, {
                for top in (0..depth).step_by(TERMS_OF_A_TURN) {
                    for (first, lanes) in strips() {
                        let to = Matrix::by_rows(block.at(top / 2, first), V::TILE_WIDTH).transposed();
                        let sides = [lanes, TERMS_OF_A_TURN.min(depth - top)];
                        pair::<V>(&from.from(0, top, first).transposed(), sides, &to);
                    }
                }
            });
        } else {
            for (first, lanes) in strips() {
                let lines = as_left::<V>(&from.from(0, 0, first).transposed(), [lanes, depth], stage);
                V::pack_panels(&lines.transposed(), pairs, lanes, block.at(0, first));
            }
        }
    }
    block
}
