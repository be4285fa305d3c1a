//! A reservation of address space whose pages stay mapped between uses, up to a limit and for a time.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use super::Statistics;
use super::ranges::Ranges;

/// Memory goes back to the system in units of a huge page.
const CHUNK: usize = 2 << 20;
/// Follows each block, so that tensors whose sizes are powers of two do not all begin in the same cache set.
const STAGGER: usize = 17 * super::ALIGNMENT;
const IDLE_LIFETIME: Duration = Duration::from_secs(10);

pub(super) struct Arena {
    /// An exposed address, aligned to a chunk.
    base: usize,
    length: usize,
    ranges: Ranges,
    /// For each chunk that may be in memory, when it was last in use.
    last_use: Vec<Option<Instant>>,
    statistics: Statistics,
    idle_limit: usize,
    last_sweep: Instant,
}

impl Arena {
    /// Reserves `length` bytes, which cost nothing until they are touched. They are never unmapped.
    pub fn reserve(length: usize, idle_limit: usize) -> Option<Self> {
        let length = length.next_multiple_of(CHUNK);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping disturbs nothing.
        let map =
            unsafe { libc::mmap(ptr::null_mut(), length + CHUNK, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        if map == libc::MAP_FAILED {
            return None;
        }
        #[cfg(target_os = "linux")]
        // SAFETY: the range is ours, and the advice changes no contents.
        unsafe {
            libc::madvise(map, length + CHUNK, libc::MADV_HUGEPAGE)
        };
        Some(Self {
            base: map.expose_provenance().next_multiple_of(CHUNK),
            length,
            ranges: Ranges::new(length),
            last_use: Vec::new(),
            statistics: Statistics::default(),
            idle_limit,
            last_sweep: Instant::now(),
        })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.base..self.base + self.length
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    pub fn take(&mut self, bytes: usize, now: Instant) -> Option<NonNull<u8>> {
        let range = self.ranges.take(bytes.checked_add(STAGGER)?.checked_next_multiple_of(super::ALIGNMENT)?)?;
        self.statistics.in_use += range.len();
        self.touch(&range, now);
        if now.duration_since(self.last_sweep) > IDLE_LIFETIME {
            self.last_sweep = now;
            self.trim(|last_use| now.duration_since(last_use) > IDLE_LIFETIME);
        }
        NonNull::new(ptr::with_exposed_provenance_mut(self.base + range.start))
    }

    pub fn give_back(&mut self, address: usize, now: Instant) {
        let Some((range, merged)) = self.ranges.give_back(address - self.base) else { return };
        self.statistics.in_use -= range.len();
        self.touch(&range, now);
        if self.statistics.held - self.statistics.in_use > self.idle_limit {
            self.unmap(merged, |_| true);
        }
    }

    /// Returns to the system the free chunks whose time of last use is `stale`.
    pub fn trim(&mut self, stale: impl Fn(Instant) -> bool) {
        self.ranges.free().collect::<Vec<_>>().into_iter().for_each(|free| self.unmap(free, &stale));
    }

    fn touch(&mut self, range: &Range<usize>, now: Instant) {
        let chunks = range.start / CHUNK..range.end.div_ceil(CHUNK);
        self.last_use.resize(self.last_use.len().max(chunks.end), None);
        for last_use in &mut self.last_use[chunks] {
            self.statistics.held += if last_use.replace(now).is_none() { CHUNK } else { 0 };
        }
    }

    fn unmap(&mut self, free: Range<usize>, stale: impl Fn(Instant) -> bool) {
        for chunk in free.start.div_ceil(CHUNK)..(free.end / CHUNK).min(self.last_use.len()) {
            if self.last_use[chunk].take_if(|last_use| stale(*last_use)).is_some() {
                self.statistics.held -= CHUNK;
                let start = ptr::with_exposed_provenance_mut(self.base + chunk * CHUNK);
                // SAFETY: the chunk lies in our mapping and is free, so nobody needs its contents.
                unsafe { libc::madvise(start, CHUNK, libc::MADV_DONTNEED) };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle(arena: &mut Arena, bytes: usize, now: Instant) -> usize {
        let address = arena.take(bytes, now).unwrap().addr().get();
        arena.give_back(address, now);
        address
    }

    #[test]
    fn changing_sizes_hold_no_more_than_the_largest() {
        let mut arena = Arena::reserve(64 * CHUNK, usize::MAX).unwrap();
        (1..1000).for_each(|step| assert_eq!(cycle(&mut arena, step * 8_000, Instant::now()), arena.base));
        assert_eq!(arena.statistics(), Statistics { in_use: 0, held: 4 * CHUNK });
    }

    #[test]
    fn idle_memory_is_bounded() {
        let mut arena = Arena::reserve(64 * CHUNK, 8 * CHUNK).unwrap();
        cycle(&mut arena, 20 * CHUNK, Instant::now());
        assert_eq!(arena.statistics().held, 0);
    }

    #[test]
    fn idle_memory_expires_and_live_memory_stays() {
        let (mut arena, start) = (Arena::reserve(64 * CHUNK, usize::MAX).unwrap(), Instant::now());
        let live = arena.take(1, start).unwrap();
        // SAFETY: we hold this byte.
        unsafe { live.write(7) };
        cycle(&mut arena, 20 * CHUNK, start);
        cycle(&mut arena, CHUNK, start + 2 * IDLE_LIFETIME);
        assert_eq!(arena.statistics().held, 2 * CHUNK);
        // SAFETY: we still hold it.
        assert_eq!(unsafe { live.read() }, 7);
    }

    #[test]
    fn a_request_beyond_the_reservation_fails() {
        let mut arena = Arena::reserve(CHUNK, 0).unwrap();
        assert_eq!([2 * CHUNK, usize::MAX].map(|bytes| arena.take(bytes, Instant::now())), [None, None]);
    }
}
