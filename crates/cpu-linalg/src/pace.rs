//! How quick each thread has lately been, so that a product gives the quicker ones more to do.
//!
//! Cores differ: by design, or for seconds on end because another program shares one. With equal parts, all would wait
//! for the slowest. Many small parts would even that out too, but each would pack its operands again. No element's sum
//! depends on the part that it falls in, so a pace never changes a result.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use firesteel_cpu::ThreadPool;
use smallvec::SmallVec;

/// The pace of an average thread.
const EVEN: u32 = 1 << 10;
/// A smaller difference is noise, or not worth the uneven blocks that following it would make.
const LEAST_DIFFERENCE: u32 = EVEN / 20;
/// One measurement moves a pace by this fraction of the way.
const INERTIA: f64 = 4.0;
/// The time of a shorter task says more about waking its thread than about the core.
const SHORTEST_SECONDS: f64 = 1e-4;

/// By task. A pool gives the same task to the same thread each time, or else these stay near even.
static PACES: [AtomicU32; 256] = [const { AtomicU32::new(EVEN) }; 256];

pub struct Paces(SmallVec<[u32; 16]>);

impl Paces {
    pub fn of(tasks: usize) -> Self {
        let recent = |task| PACES.get(task).map_or(EVEN, |pace: &AtomicU32| pace.load(Ordering::Relaxed));
        Self(
            (0..tasks)
                .map(recent)
                .map(|pace| if pace.abs_diff(EVEN) < LEAST_DIFFERENCE { EVEN } else { pace })
                .collect(),
        )
    }

    /// What the tasks in `own` get of `0..length`, which those in `all` share. Parts begin at multiples of `unit`.
    pub fn share(&self, length: usize, unit: usize, own: Range<usize>, all: Range<usize>) -> Range<usize> {
        let before = |task: usize| self.0[all.start..task].iter().map(|&pace| pace as usize).sum::<usize>();
        let whole = before(all.end);
        let boundary = |task| ((length.div_ceil(unit) * before(task) + whole / 2) / whole * unit).min(length);
        boundary(own.start)..boundary(own.end)
    }

    /// Runs each task, which says how much work it has done, and learns from when they end.
    pub fn run(&self, pool: &dyn ThreadPool, task: &(dyn Fn(usize) -> usize + Sync)) {
        let (start, rates) = (Instant::now(), SmallVec::<[_; 16]>::from_iter(self.0.iter().map(|_| AtomicU32::new(0))));
        pool.run(rates.len(), &|index| {
            let (work, seconds) = (task(index), start.elapsed().as_secs_f64());
            if seconds >= SHORTEST_SECONDS {
                rates[index].store(((work as f64 / seconds) as f32).to_bits(), Ordering::Relaxed);
            }
        });
        let rates = || rates.iter().map(|rate| f64::from(f32::from_bits(rate.load(Ordering::Relaxed))));
        if rates().all(|rate| rate > 0.0) {
            let mean = rates().sum::<f64>() / self.0.len() as f64;
            PACES.iter().zip(rates()).for_each(|(pace, rate)| follow(pace, rate / mean));
        }
    }
}

/// The bounds keep one interruption from starving a thread.
fn follow(pace: &AtomicU32, relative: f64) {
    let (old, seen) = (f64::from(pace.load(Ordering::Relaxed)), relative.clamp(0.5, 1.5) * f64::from(EVEN));
    pace.store((old + (seen - old) / INERTIA).round() as u32, Ordering::Relaxed);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_follow_the_paces_and_cover_the_length_once() {
        let paces = Paces([EVEN, EVEN / 2, EVEN * 3 / 2, EVEN].into_iter().collect());
        let shares = |length, all: Range<usize>| -> Vec<_> {
            all.clone().map(|task| paces.share(length, 16, task..task + 1, all.clone())).collect()
        };
        assert_eq!(shares(1020, 0..4), [0..256, 256..384, 384..768, 768..1020]);
        assert_eq!(shares(64, 1..3), [0..16, 16..64]);
        assert_eq!(shares(5, 0..2), [0..5, 5..5]);
    }

    #[test]
    fn a_pace_settles_at_what_is_seen_within_bounds() {
        for (seen, settled) in [(0.75, EVEN * 3 / 4), (0.01, EVEN / 2), (9.0, EVEN * 3 / 2)] {
            let pace = AtomicU32::new(EVEN);
            (0..50).for_each(|_| follow(&pace, seen));
            assert!(pace.into_inner().abs_diff(settled) <= 2);
        }
    }
}
