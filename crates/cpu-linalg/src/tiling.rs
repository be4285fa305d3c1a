//! Cuts the result into rectangles, and shares those among threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use firesteel_cpu::ThreadPool;

use crate::Product;
use crate::pace::Paces;

/// The rows of a register tile.
pub const TILE_ROWS: usize = 6;
/// Below this many multiplications, waking another thread costs more than it saves.
const WORK_OF_A_THREAD: usize = 1 << 17;
/// With this many pieces each, one more or less hardly matters.
const PIECES_OF_A_THREAD: usize = 8;
/// Each rectangle packs its own part of the right matrix, which pays only if enough rows then use it.
pub const FEWEST_ROWS: usize = 8 * TILE_ROWS;

/// A part of one matrix of a batch.
#[derive(Clone, Debug)]
pub struct Rectangle {
    pub batch: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Rectangle {
    pub(crate) fn transposed(&self) -> Self {
        Self { batch: self.batch, rows: self.columns.clone(), columns: self.rows.clone() }
    }

    /// The part of it with these rows and columns, counted from its corner.
    pub(crate) fn within(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let moved = |range: Range<usize>, by: usize| range.start + by..range.end + by;
        Self { batch: self.batch, rows: moved(rows, self.rows.start), columns: moved(columns, self.columns.start) }
    }
}

/// A thread takes at least `fewest_rows`, and columns in multiples of `width`.
pub fn for_each_rectangle<T, S>(
    product: &Product<T, S>,
    [fewest_rows, width]: [usize; 2],
    pool: &dyn ThreadPool,
    run: &(dyn Fn(&Rectangle) + Sync),
) {
    let &Product { batch, rows, columns, depth, .. } = product;
    if batch == 0 || rows == 0 || columns == 0 {
        return;
    }
    // Fetching an element of a matrix takes as long as several multiplications by it.
    let threads = threads_for([batch, rows.max(TILE_ROWS), columns.max(TILE_ROWS), depth], pool);
    let whole = |batch| run(&Rectangle { batch, rows: 0..rows, columns: 0..columns });
    if threads == 1 {
        return (0..batch).for_each(whole);
    }
    // Whole matrices are the best pieces, once there are enough of them to even out.
    if batch.is_multiple_of(threads) || batch >= PIECES_OF_A_THREAD * threads {
        let runs = batch.min(PIECES_OF_A_THREAD * threads);
        return for_each_claimed(runs, threads, pool, &|claims| {
            claims.flat_map(|index| share(batch, 1, index, runs)).for_each(whole);
        });
    }
    let (down, across) = grid(rows.div_ceil(fewest_rows), columns.div_ceil(width), threads);
    let tasks = down * across;
    if tasks == 1 {
        return for_each_claimed(batch, threads, pool, &|claims| claims.for_each(whole));
    }
    // With fewer pieces than threads, the matrices of a batch go to further ones.
    let teams = (threads / tasks).min(batch);
    let paces = Paces::of(teams * tasks);
    paces.run(pool, &|task| {
        let (team, band) = (task / tasks, task / across * across);
        let rows = paces.share(rows, TILE_ROWS, band..band + across, team * tasks..(team + 1) * tasks);
        let columns = paces.share(columns, width, task..task + 1, band..band + across);
        let (matrices, area) = (share(batch, 1, team, teams), rows.len() * columns.len());
        for batch in matrices.clone().filter(|_| area > 0) {
            run(&Rectangle { batch, rows: rows.clone(), columns: columns.clone() });
        }
        area * matrices.len()
    });
}

/// How many threads are worth waking for as many multiplications as the product of `sides`.
pub fn threads_for(sides: [usize; 4], pool: &dyn ThreadPool) -> usize {
    let work = sides.into_iter().fold(1, usize::saturating_mul);
    if work < 2 * WORK_OF_A_THREAD { 1 } else { pool.threads().min(work / WORK_OF_A_THREAD) }
}

type Worker<'a> = dyn Fn(&mut dyn Iterator<Item = usize>) + Sync + 'a;

/// Runs `worker` on each of `threads`, with an iterator from which they all claim the numbers `0..count`.
pub fn for_each_claimed(count: usize, threads: usize, pool: &dyn ThreadPool, worker: &Worker) {
    if threads.min(count) <= 1 {
        return worker(&mut (0..count));
    }
    let next = AtomicUsize::new(0);
    let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < count);
    pool.run(threads.min(count), &|_| worker(&mut std::iter::from_fn(claim)));
}

/// The grid of at most `pieces` over `height` by `width` units whose largest piece costs least.
fn grid(height: usize, width: usize, pieces: usize) -> (usize, usize) {
    let grids = (1..=pieces.min(height)).map(|down| (down, (pieces / down).min(width)));
    // Packing a column costs about a quarter of a unit of rows, and fetching a row half a unit of columns.
    let cost = |&(down, across): &(usize, usize)| (4 * height.div_ceil(down) + 1) * (2 * width.div_ceil(across) + 1);
    grids.min_by_key(cost).unwrap_or((1, 1))
}

/// Part `index` of `parts` near-equal parts of `0..length`, which begin at multiples of `unit`.
pub fn share(length: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    let boundary = |index: usize| (length.div_ceil(unit) * index / parts * unit).min(length);
    boundary(index)..boundary(index + 1)
}
