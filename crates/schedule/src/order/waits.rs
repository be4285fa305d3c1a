//! Sinks each wait to the first step that needs it, so that the steps between overlap with what was started.
//!
//! The release of a buffer that is still in flight sinks with the wait. Starts stay where they are, so every rank issues
//! its collectives in the program's order.

use firesteel_ir::program::{Program, Step};

use super::Entry;
use super::hazards::Hazards;

/// Once this much memory is kept only because it is in flight, the oldest work is waited for, but never the newest.
const HELD_BYTES: i64 = 64 << 20;
/// So little is held without a thought.
const FREE_BYTES: i64 = 1 << 20;
/// Keeps this pass and the verifier linear.
const MOST_IN_FLIGHT: usize = 32;

struct Sinker {
    hazards: Hazards,
    order: Vec<Entry>,
    /// The waits that are put off, oldest first.
    waits: Vec<usize>,
    /// The releases that are put off, each with its bytes.
    releases: Vec<(usize, i64)>,
    /// The position of the last routine or library call. Whatever was started before it has had some time.
    last_work: usize,
}

pub(super) fn sink(program: &Program) -> Vec<Entry> {
    let (order, waits, releases, last_work) = Default::default();
    let mut sinker = Sinker { hazards: Hazards::of(program), order, waits, releases, last_work };
    for (at, step) in program.steps.iter().enumerate() {
        match step {
            Step::Start { .. } => sinker.make_room(),
            Step::Routine(_) | Step::Call(_) => sinker.last_work = at,
            _ => {}
        }
        match *step {
            Step::Wait(_) => sinker.waits.push(at),
            Step::Release(buffer) if sinker.blocker(at).is_some() => {
                sinker.releases.push((at, program.buffers[buffer].bytes_hint()))
            }
            _ => {
                while let Some(wait) = sinker.blocker(at) {
                    sinker.wait(wait);
                }
                sinker.order.push(Entry::Old(at));
            }
        }
        while sinker.holds_too_much() {
            sinker.wait(0);
        }
    }
    while !sinker.waits.is_empty() {
        sinker.wait(0);
    }
    sinker.order
}

impl Sinker {
    /// The position in `waits` of one that must come before `step`.
    fn blocker(&self, step: usize) -> Option<usize> {
        self.waits.iter().position(|wait| self.hazards.predecessors(step).contains(wait))
    }

    fn held(&self) -> i64 {
        self.releases.iter().fold(0, |held, &(_, bytes)| held.saturating_add(bytes))
    }

    fn holds_too_much(&self) -> bool {
        self.waits.len() > if self.held() > HELD_BYTES { 1 } else { MOST_IN_FLIGHT }
    }

    /// Before a start, lets go of all but about one operand, so that a sharded model's whole gradients do not pile up.
    fn make_room(&mut self) {
        let largest = self.releases.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0);
        let allowance = largest.saturating_add(largest / 2).max(FREE_BYTES);
        while self.held() > allowance && self.waits[0] < self.last_work {
            self.wait(0);
        }
    }

    fn wait(&mut self, position: usize) {
        self.order.push(Entry::Old(self.waits.remove(position)));
        for (release, bytes) in std::mem::take(&mut self.releases) {
            match self.blocker(release) {
                Some(_) => self.releases.push((release, bytes)),
                None => self.order.push(Entry::Old(release)),
            }
        }
    }
}
