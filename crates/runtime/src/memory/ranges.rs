//! The bookkeeping of an address range: best fit, with free neighbours merged.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Ranges {
    /// Start to end.
    free: BTreeMap<usize, usize>,
    /// The same ranges, as (length, start).
    by_length: BTreeSet<(usize, usize)>,
    /// Start to end.
    taken: FxHashMap<usize, usize>,
}

impl Ranges {
    pub fn new(length: usize) -> Self {
        let mut ranges = Self::default();
        ranges.insert(0..length);
        ranges
    }

    pub fn take(&mut self, length: usize) -> Option<Range<usize>> {
        let &(available, start) = self.by_length.range((length, 0)..).next()?;
        self.remove(start..start + available);
        self.insert(start + length..start + available);
        self.taken.insert(start, start + length);
        Some(start..start + length)
    }

    /// Frees the range that begins at `start`. Gives that range, and the free one that it is now part of.
    pub fn give_back(&mut self, start: usize) -> Option<(Range<usize>, Range<usize>)> {
        let end = self.taken.remove(&start)?;
        let mut merged = start..end;
        if let Some((&before, _)) = self.free.range(..start).next_back().filter(|&(_, &touches)| touches == start) {
            self.remove(before..start);
            merged.start = before;
        }
        if let Some(&after) = self.free.get(&end) {
            self.remove(end..after);
            merged.end = after;
        }
        self.insert(merged.clone());
        Some((start..end, merged))
    }

    pub fn free(&self) -> impl Iterator<Item = Range<usize>> {
        self.free.iter().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.free.insert(range.start, range.end);
            self.by_length.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: Range<usize>) {
        self.free.remove(&range.start);
        self.by_length.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taken_ranges_never_overlap_and_all_merge_again() {
        let (mut rng, mut ranges, mut live) = (fastrand::Rng::with_seed(1), Ranges::new(10_000), Vec::new());
        for _ in 0..5_000 {
            if let Some(new) = ranges.take(rng.usize(1..400)) {
                assert!(live.iter().all(|old: &Range<usize>| old.end <= new.start || new.end <= old.start));
                live.push(new);
            }
            while !live.is_empty() && rng.u8(..100) < 48 {
                let old = live.swap_remove(rng.usize(..live.len()));
                assert_eq!(ranges.give_back(old.start).unwrap().0, old);
            }
        }
        live.iter().for_each(|old| assert!(ranges.give_back(old.start).is_some()));
        assert!(ranges.free().eq(std::iter::once(0..10_000)));
    }

    #[test]
    fn the_smallest_hole_that_fits_is_used() {
        let mut ranges = Ranges::new(1_000);
        let starts: Vec<_> = [50, 1, 20, 1].map(|length| ranges.take(length).unwrap().start).into();
        ranges.give_back(starts[0]);
        ranges.give_back(starts[2]);
        assert_eq!(ranges.take(15), Some(51..66));
    }
}
