//! Grouped products: cuts one into ordinary products, and shares those among threads.

use std::cmp::Reverse;
use std::ops::Range;

use firesteel_cpu::{Serial, ThreadPool};
use firesteel_ir::structured::Grouped;

use crate::Product;
use crate::tiling::{Rectangle, TILE_ROWS, for_each_claimed, threads_for};

/// A group that is at most this share of a thread's work is left to one thread, which then packs each factor once.
const GROUPS_OF_A_THREAD: usize = 3;

/// Calls `multiply` with each of the products that make up a grouped one, and with the threads that it may use. Two
/// calls that run at once have disjoint results. `whole` has a matrix for each group, and `ends` says where each ends.
pub fn for_each_group<T: Copy>(
    ragged: Grouped,
    whole: &Product<T>,
    ends: impl IntoIterator<Item = i64>,
    pool: &dyn ThreadPool,
    multiply: &(dyn Fn(&Product<T>, &dyn ThreadPool) + Sync),
) {
    let length = match ragged {
        Grouped::Rows => whole.rows,
        Grouped::Columns => whole.columns,
        Grouped::Depth => whole.depth,
    };
    let runs: Vec<Range<usize>> = Grouped::runs(ends, length).collect();
    let mut groups: Vec<_> = runs.iter().enumerate().map(|(at, run)| group(ragged, whole, at, run.clone())).collect();
    if ragged != Grouped::Depth {
        let are_in_order = runs.is_sorted_by(|earlier, later| earlier.end == later.start);
        let reached = runs.last().filter(|_| are_in_order).map_or(0, |run| run.end);
        // A product of no terms writes zeros.
        multiply(&Product { depth: 0, ..group(ragged, whole, 0, reached..length) }, pool);
        if !are_in_order {
            return groups.iter().for_each(|group| multiply(group, pool));
        }
    }
    // Fetching a weight takes as long as several multiplications by it, and writing a zero as long as one.
    let work = |it: &Product<T>| (it.rows.next_multiple_of(TILE_ROWS) * it.columns).saturating_mul(it.depth + 1);
    let total = groups.iter().map(work).fold(0, usize::saturating_add);
    let threads = threads_for([total, 1, 1, 1], pool);
    groups.sort_by_key(|group| Reverse(work(group)));
    let (large, small) =
        groups.split_at(groups.partition_point(|it| work(it) > total / (GROUPS_OF_A_THREAD * threads)));
    large.iter().for_each(|group| multiply(group, pool));
    for_each_claimed(small.len(), threads, pool, &|claims| claims.for_each(|at| multiply(&small[at], &Serial)));
}

fn group<T: Copy>(ragged: Grouped, whole: &Product<T>, batch: usize, run: Range<usize>) -> Product<T> {
    let all = Rectangle { batch, rows: 0..whole.rows, columns: 0..whole.columns };
    match ragged {
        Grouped::Rows => whole.part(&Rectangle { rows: run, ..all }),
        Grouped::Columns => whole.part(&Rectangle { columns: run, ..all }),
        Grouped::Depth => Product {
            depth: run.len(),
            left: whole.left.from(batch, 0, run.start),
            right: whole.right.from(batch, run.start, 0),
            ..whole.part(&all)
        },
    }
}
