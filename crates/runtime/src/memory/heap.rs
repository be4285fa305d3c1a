//! A range of addresses whose pages stay mapped between uses, up to a limit and for a time.
//!
//! Only what it holds is mapped, as a reservation would count against `ulimit -v`. The range lies far from where the
//! system puts anything else, and if a part is taken all the same, the request for it fails.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::Statistics;
use super::ranges::Ranges;

/// Memory goes back to the system in units of a huge page.
pub(super) const CHUNK: usize = 2 << 20;
/// Follows each block, so that tensors whose sizes are powers of two do not all begin in the same cache set.
const STAGGER: usize = 17 * super::ALIGNMENT;
const IDLE_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Heap {
    /// An exposed address, aligned to a chunk.
    base: usize,
    length: usize,
    ranges: Ranges,
    /// For each chunk that is mapped, when it was last in use.
    last_use: Vec<Option<Instant>>,
    statistics: Statistics,
    idle_limit: usize,
    last_sweep: Instant,
}

/// Maps fresh memory, at `hint` if that is free.
fn map(hint: usize, bytes: usize) -> Option<usize> {
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new anonymous mapping disturbs nothing.
    let start = unsafe { libc::mmap(ptr::without_provenance_mut(hint), bytes, access, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

/// # Safety
/// We mapped the memory, and nobody needs its contents.
unsafe fn unmap(start: usize, bytes: usize) -> bool {
    // SAFETY: the caller's promise.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(start), bytes) == 0 }
}

/// Whether the system would map this many more bytes.
pub(super) fn has_room(bytes: usize) -> bool {
    // SAFETY: nothing has used the mapping.
    map(0, bytes).is_some_and(|start| unsafe { unmap(start, bytes) })
}

/// Halfway to the stack, which is terabytes from the program, the C heap and other mappings, and past earlier heaps of ours.
fn unused_addresses(length: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let halfway = ((&raw const length).addr() / 2).next_multiple_of(CHUNK);
    _ = NEXT.compare_exchange(0, halfway, Ordering::Relaxed, Ordering::Relaxed);
    NEXT.fetch_add(length, Ordering::Relaxed)
}

impl Heap {
    pub fn new(length: usize, idle_limit: usize) -> Self {
        let length = length.next_multiple_of(CHUNK);
        Self {
            base: unused_addresses(length),
            length,
            ranges: Ranges::new(length),
            last_use: Vec::new(),
            statistics: Statistics::default(),
            idle_limit,
            last_sweep: Instant::now(),
        }
    }

    pub fn addresses(&self) -> Range<usize> {
        self.base..self.base + self.length
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    pub fn take(&mut self, bytes: usize, now: Instant) -> Option<NonNull<u8>> {
        let range = self.ranges.take(bytes.checked_add(STAGGER)?.checked_next_multiple_of(super::ALIGNMENT)?)?;
        let is_mapped = self.touch(&range, now) || {
            self.trim(|_| true);
            self.touch(&range, now)
        };
        if !is_mapped {
            self.ranges.give_back(range.start);
            self.trim(|_| true);
            return None;
        }
        self.statistics.in_use += range.len();
        if now.duration_since(self.last_sweep) > IDLE_LIFETIME {
            self.last_sweep = now;
            self.trim(|last_use| now.duration_since(last_use) > IDLE_LIFETIME);
        }
        NonNull::new(ptr::with_exposed_provenance_mut(self.base + range.start))
    }

    /// Whether the address is that of one of our blocks.
    pub fn give_back(&mut self, address: usize, now: Instant) -> bool {
        let Some((range, merged)) = self.ranges.give_back(address - self.base) else { return false };
        self.statistics.in_use -= range.len();
        self.touch(&range, now);
        if self.statistics.held - self.statistics.in_use > self.idle_limit {
            self.release(merged, |_| true);
        }
        true
    }

    /// Returns to the system the free chunks whose time of last use is `stale`.
    pub fn trim(&mut self, stale: impl Fn(Instant) -> bool) {
        self.ranges.free().collect::<Vec<_>>().into_iter().for_each(|free| self.release(free, &stale));
    }

    /// Maps the chunks of `range` that are not, and notes their use. False if the system refuses.
    fn touch(&mut self, range: &Range<usize>, now: Instant) -> bool {
        let chunks = range.start / CHUNK..range.end.div_ceil(CHUNK);
        self.last_use.resize(self.last_use.len().max(chunks.end), None);
        let mut start = self.base + chunks.start * CHUNK;
        for run in self.last_use[chunks].chunk_by_mut(|a, b| a.is_some() == b.is_some()) {
            let bytes = run.len() * CHUNK;
            if run[0].is_none() {
                match map(start, bytes) {
                    Some(mapped) if mapped == start => self.statistics.held += bytes,
                    elsewhere => {
                        // SAFETY: nothing has used the mapping.
                        elsewhere.into_iter().for_each(|mapped| _ = unsafe { unmap(mapped, bytes) });
                        return false;
                    }
                }
                #[cfg(target_os = "linux")]
                // SAFETY: the range is ours, and the advice changes no contents.
                unsafe {
                    libc::madvise(ptr::with_exposed_provenance_mut(start), bytes, libc::MADV_HUGEPAGE)
                };
            }
            run.fill(Some(now));
            start += bytes;
        }
        true
    }

    fn release(&mut self, free: Range<usize>, stale: impl Fn(Instant) -> bool) {
        let chunks = free.start.div_ceil(CHUNK)..(free.end / CHUNK).min(self.last_use.len());
        let goes = |last_use: &Option<Instant>| last_use.is_some_and(&stale);
        let mut start = self.base + chunks.start * CHUNK;
        for run in self.last_use.get_mut(chunks).unwrap_or_default().chunk_by_mut(|a, b| goes(a) == goes(b)) {
            let bytes = run.len() * CHUNK;
            // SAFETY: the chunks are mapped and free.
            if goes(&run[0]) && unsafe { unmap(start, bytes) } {
                self.statistics.held -= bytes;
                run.fill(None);
            }
            start += bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle(heap: &mut Heap, bytes: usize, now: Instant) -> usize {
        let address = heap.take(bytes, now).unwrap().addr().get();
        heap.give_back(address, now);
        address
    }

    #[test]
    fn changing_sizes_hold_no_more_than_the_largest() {
        let mut heap = Heap::new(64 * CHUNK, usize::MAX);
        (1..1000).for_each(|step| assert_eq!(cycle(&mut heap, step * 8_000, Instant::now()), heap.base));
        assert_eq!(heap.statistics(), Statistics { in_use: 0, held: 4 * CHUNK });
    }

    #[test]
    fn idle_memory_is_bounded() {
        let mut heap = Heap::new(64 * CHUNK, 8 * CHUNK);
        cycle(&mut heap, 20 * CHUNK, Instant::now());
        assert_eq!(heap.statistics().held, 0);
    }

    #[test]
    fn idle_memory_expires_and_live_memory_stays() {
        let (mut heap, start) = (Heap::new(64 * CHUNK, usize::MAX), Instant::now());
        let live = heap.take(1, start).unwrap();
        // SAFETY: we hold this byte.
        unsafe { live.write(7) };
        cycle(&mut heap, 20 * CHUNK, start);
        cycle(&mut heap, CHUNK, start + 2 * IDLE_LIFETIME);
        assert_eq!(heap.statistics().held, 2 * CHUNK);
        // SAFETY: we still hold it.
        assert_eq!(unsafe { live.read() }, 7);
    }

    #[test]
    fn addresses_that_another_has_mapped_are_left_alone() {
        let mut heap = Heap::new(64 * CHUNK, usize::MAX);
        let theirs = map(heap.base + 2 * CHUNK, CHUNK).unwrap();
        assert_eq!(heap.take(4 * CHUNK, Instant::now()), None);
        assert!(!heap.give_back(theirs, Instant::now()));
        assert_eq!(cycle(&mut heap, CHUNK, Instant::now()), heap.base);
    }

    #[test]
    fn a_request_beyond_the_range_fails() {
        let mut heap = Heap::new(CHUNK, 0);
        assert_eq!([2 * CHUNK, usize::MAX].map(|bytes| heap.take(bytes, Instant::now())), [None, None]);
    }
}
