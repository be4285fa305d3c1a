//! Finds the GPU launches that may share one launch, such as the updates of an optimizer step.
//!
//! A *stretch* is a run of steps that calls no library and allocates next to nothing, so holding its launches back
//! until its end costs no memory. They then run in *waves* of launches that do not depend on each other.
//! If there are too few of those, they run in turn, which still lets tiny ones share a launch.

use cranelift_entity::SecondaryMap;
use firesteel_ir::program::{Buffer, Launch, Program, Step};
use firesteel_ir::{Device, TensorType};
use rustc_hash::FxHashMap;

/// The most elements of a buffer that a stretch may allocate.
const SMALL: i64 = 4096;
/// A stretch runs in waves only if they have this many launches on average.
const WORTHWHILE: usize = 3;
/// The launches of a program that may run in turn. Each series is compiled for itself, while equal kernels are not.
const MOST_IN_TURN: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Wave {
    /// `None` if its stretch runs in turn.
    pub number: Option<u32>,
    /// Whether this launch ends its stretch.
    pub last: bool,
}

/// The memory that a launch touches, and whether it writes there.
type Uses = Vec<(Buffer, bool)>;

#[derive(Default)]
struct Stretch {
    device: Option<Device>,
    /// Whether a size may change, and with it the code of any series that has the launch.
    varies: bool,
    /// Each launch's step, its earliest wave, and what it uses.
    launches: Vec<(usize, u32, Uses)>,
    /// For a piece of memory: the first wave that may read it, and the first that may write it.
    free_from: FxHashMap<Buffer, (u32, u32)>,
}

/// The wave of each step that is to be held back.
pub(super) fn assign(program: &Program) -> Vec<Option<Wave>> {
    let mut waves = vec![None; program.steps.len()];
    // The buffer that first had the memory of each one that reuses another's.
    let mut ancestors = SecondaryMap::<Buffer, Option<Buffer>>::new();
    let mut stretch = Stretch::default();
    for (index, step) in program.steps.iter().enumerate() {
        match step {
            Step::Reuse { from, to } => ancestors[*to] = ancestors[*from].or(Some(*from)),
            Step::Release(_) | Step::Launch(Launch { device: Device::Cpu, .. }) => {}
            Step::Allocate(buffer) if is_small(&program.buffers[*buffer]) => {}
            Step::Allocate(_) | Step::Call(_) => stretch.close(&mut waves),
            Step::Launch(launch) => {
                if stretch.device != Some(launch.device) {
                    stretch.close(&mut waves);
                    stretch.device = Some(launch.device);
                }
                let mut uses: Vec<_> = launch.buffers.iter().map(|&it| (ancestors[it].unwrap_or(it), false)).collect();
                program.kernels[launch.kernel].stores().for_each(|(store, _)| uses[store.buffer].1 = true);
                stretch.add(index, uses);
                stretch.varies |= launch.buffers.iter().any(|&it| program.buffers[it].numel().as_const().is_none());
            }
        }
    }
    stretch.close(&mut waves);
    let mut in_turn = waves.iter_mut().filter(|wave| wave.is_some_and(|wave| wave.number.is_none()));
    if let Some(Some(cut)) = in_turn.nth(MOST_IN_TURN - 1) {
        cut.last = true;
    }
    in_turn.for_each(|wave| *wave = None);
    waves
}

fn is_small(ty: &TensorType) -> bool {
    let elements = ty.sizes.iter().try_fold(1i64, |elements, size| elements.checked_mul(size.as_const()?));
    elements.is_some_and(|elements| elements <= SMALL)
}

impl Stretch {
    fn add(&mut self, step: usize, uses: Uses) {
        let earliest = |&(memory, writes): &(Buffer, bool)| {
            self.free_from.get(&memory).map_or(0, |&(read, write)| if writes { write } else { read })
        };
        let wave = uses.iter().map(earliest).max().unwrap_or(0);
        for &(memory, writes) in &uses {
            let (read, write) = self.free_from.entry(memory).or_default();
            *write = (*write).max(wave + 1);
            if writes {
                *read = wave + 1;
            }
        }
        self.launches.push((step, wave, uses));
    }

    /// The step and the wave of each launch. Those that nothing waits for meet in the last wave, as do an optimizer's
    /// updates whose step sizes come from different waves.
    fn placed(&self) -> Vec<(usize, u32)> {
        let last = self.launches.iter().map(|(_, wave, _)| *wave).max().unwrap_or(0);
        let place = |(step, wave, uses): &(usize, u32, Uses)| {
            let is_awaited = |&(memory, writes): &(Buffer, bool)| {
                let (read, write) = self.free_from[&memory];
                (if writes { write } else { read }) > wave + 1
            };
            (*step, if uses.iter().any(is_awaited) { *wave } else { last })
        };
        self.launches.iter().map(place).collect()
    }

    fn close(&mut self, waves: &mut [Option<Wave>]) {
        let (launches, Self { varies, .. }) = (self.placed(), std::mem::take(self));
        let count = launches.iter().map(|&(_, wave)| wave as usize + 1).max().unwrap_or(0);
        let in_waves = launches.len() >= WORTHWHILE * count;
        let is_held = in_waves || (launches.len() > 1 && !varies);
        for (at, &(step, number)) in launches.iter().enumerate().filter(|_| is_held) {
            waves[step] = Some(Wave { number: in_waves.then_some(number), last: at + 1 == launches.len() });
        }
    }
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;

    use super::*;

    /// Each launch is (what it reads, what it writes).
    fn waves_of(launches: &[(usize, usize)]) -> Vec<u32> {
        let mut stretch = Stretch::default();
        for (step, &(read, written)) in launches.iter().enumerate() {
            stretch.add(step, vec![(Buffer::new(read), false), (Buffer::new(written), true)]);
        }
        stretch.placed().iter().map(|&(_, wave)| wave).collect()
    }

    #[test]
    fn a_launch_waits_for_every_kind_of_conflict_and_goes_last_if_none_waits_for_it() {
        assert_eq!(waves_of(&[(0, 1), (0, 2), (1, 3), (2, 4)]), [0, 0, 1, 1]);
        assert_eq!(waves_of(&[(0, 1), (2, 0)]), [0, 1]);
        assert_eq!(waves_of(&[(0, 1), (2, 1), (1, 3), (0, 4), (5, 1)]), [0, 1, 2, 3, 3]);
    }

    #[test]
    fn waves_keep_the_order_of_any_two_launches_that_conflict() {
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..1000 {
            let launches: Vec<_> = (0..10).map(|_| (rng.usize(..10), rng.usize(..10))).collect();
            let waves = waves_of(&launches);
            for (later, &(read, written)) in launches.iter().enumerate() {
                for (earlier, other) in launches[..later].iter().enumerate() {
                    let conflicts = other.1 == read || other.1 == written || other.0 == written;
                    assert!(!conflicts || waves[earlier] < waves[later], "{launches:?} got {waves:?}");
                }
            }
        }
    }
}
