//! Sorting and selection that leave equal keys where eager's do.
//!
//! Eager calls `sort`, `nth_element` and `partial_sort` of GCC's C++ library, which are not stable. The token that is
//! sampled, or the expert that it goes to, can hang on that. So these algorithms make the same moves, though they find them
//! without the branches that take most of eager's time. Only keys are compared.

use smallvec::{SmallVec, smallvec};

use super::{Word, at_least};

/// A longer range is partitioned, when selecting and when sorting.
const LONGEST_SELECTED: usize = 3;
const LONGEST_SORTED: usize = 16;

/// The positions at which a partition's two scans would stop.
pub(super) type Stops = [Vec<usize>; 2];

/// Puts at `nth` the word that belongs there, with none greater before it and none less after.
#[inline(always)]
pub(super) fn select<W: Word>(mut words: &mut [W], mut nth: usize, stops: &mut Stops) {
    let mut depth = 2 * words.len().ilog2();
    while words.len() > LONGEST_SELECTED {
        if depth == 0 {
            let (heap, rest) = words.split_at_mut(nth + 1);
            make_heap(heap);
            rest.iter_mut().for_each(|word| offer(heap, word));
            return words.swap(0, nth);
        }
        depth -= 1;
        let cut = partition(words, stops);
        (words, nth) = if cut <= nth { (&mut words[cut..], nth - cut) } else { (&mut words[..cut], nth) };
    }
    sort_few(words);
}

#[inline(always)]
pub(super) fn sort<W: Word>(words: &mut [W], stops: &mut Stops) {
    let depth = 2 * words.len().max(1).ilog2();
    let mut pending: SmallVec<[_; 32]> = smallvec![(words, depth)];
    while let Some((words, depth)) = pending.pop() {
        if words.len() <= LONGEST_SORTED {
            sort_few(words);
        } else if depth == 0 {
            make_heap(words);
            sort_heap(words);
        } else {
            let cut = partition(words, stops);
            let (low, high) = words.split_at_mut(cut);
            pending.push((high, depth - 1));
            pending.push((low, depth - 1));
        }
    }
}

/// A stable sort, which counts the words that come before each.
#[inline(always)]
fn sort_few<W: Word>(words: &mut [W]) {
    let (mut before, mut ranked) = ([W::LAST; LONGEST_SORTED], [W::LAST; LONGEST_SORTED]);
    for (at, &word) in words.iter().enumerate() {
        (before[at], ranked[at]) = (word, W::new(word.key(), at));
    }
    let mut ranks = [0u64; LONGEST_SORTED];
    for &other in &ranked[..words.len()] {
        ranks.iter_mut().zip(&ranked).for_each(|(rank, &own)| *rank = rank.wrapping_add(u64::from(other < own)));
    }
    for (&rank, &word) in ranks.iter().zip(&before[..words.len()]) {
        words[rank as usize] = word;
    }
}

/// Hoare's partition, around the median of the second, the middle and the last word. Gives where the upper side starts.
#[inline(always)]
fn partition<W: Word>(words: &mut [W], stops: &mut Stops) -> usize {
    let [a, b, c] = [1, words.len() / 2, words.len() - 1];
    let is_less = |x: usize, y: usize| words[x].key() < words[y].key();
    let (low, high) = if is_less(a, b) { (a, b) } else { (b, a) };
    let above_low = if is_less(low, c) { c } else { low };
    let median = if is_less(high, c) { high } else { above_low };
    words.swap(0, median);

    let [lefts, rights] = stops.each_mut().map(|stops| at_least(stops, words.len()));
    let (pivot, mut left_count, mut right_count) = (words[0].key(), 0, 0);
    for (at, word) in words.iter().enumerate().skip(1) {
        (lefts[left_count], rights[right_count]) = (at, at);
        left_count += usize::from(word.key() >= pivot);
        right_count += usize::from(word.key() <= pivot);
    }
    // The scan from the left also stops at the last word that it has sent to the right.
    let (mut rights, mut last_sent) = (rights[..right_count].iter().rev(), words.len());
    for &left in &lefts[..left_count] {
        let Some(&right) = rights.next().filter(|&&right| left < right) else { return left.min(last_sent) };
        words.swap(left, right);
        last_sent = right;
    }
    last_sent
}

/// With the greatest word on top.
pub(super) fn make_heap<W: Word>(heap: &mut [W]) {
    (0..heap.len() / 2).rev().for_each(|parent| sift(heap, parent, heap[parent]));
}

/// Exchanges the top of the heap for `word`, if that is less.
#[inline(always)]
pub(super) fn offer<W: Word>(heap: &mut [W], word: &mut W) {
    if word.key() < heap[0].key() {
        replace_top(heap, word);
    }
}

pub(super) fn sort_heap<W: Word>(words: &mut [W]) {
    for last in (1..words.len()).rev() {
        let (heap, rest) = words.split_at_mut(last);
        replace_top(heap, &mut rest[0]);
    }
}

/// Exchanges the top of the heap for `word`.
fn replace_top<W: Word>(heap: &mut [W], word: &mut W) {
    sift(heap, 0, std::mem::replace(word, heap[0]));
}

/// Floyd's way: the hole sinks to a leaf along the greater children, and `word` rises from there.
fn sift<W: Word>(heap: &mut [W], top: usize, word: W) {
    let mut hole = top;
    while 2 * hole + 1 < heap.len() {
        let (left, right) = (2 * hole + 1, (2 * hole + 2).min(heap.len() - 1));
        let child = if heap[right].key() < heap[left].key() { left } else { right };
        (heap[hole], hole) = (heap[child], child);
    }
    while hole > top && heap[(hole - 1) / 2].key() < word.key() {
        (heap[hole], hole) = (heap[(hole - 1) / 2], (hole - 1) / 2);
    }
    heap[hole] = word;
}
