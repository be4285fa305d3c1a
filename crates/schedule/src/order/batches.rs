//! Finds the GPU launches that may be issued as one, such as the updates of an optimizer step.
//!
//! A *stretch* is a run of steps that calls no library and allocates next to nothing, so holding its launches back
//! until its end costs no memory. It is sorted into *waves* of launches that do not depend on each other, and each wave
//! is an unordered batch. If the waves are too small, the stretch is one batch in its own order, which still lets tiny
//! kernels share a launch.

use std::ops::Range;

use firesteel_ir::TensorType;
use firesteel_ir::program::{Batch, Program, Step};

use super::hazards::Hazards;
use super::{Entry, is_gpu_launch};

/// The most elements of a buffer that a stretch may allocate.
const SMALL: i64 = 4096;
/// A stretch runs in waves only if they have this many launches on average.
const WORTHWHILE: usize = 3;
/// The launches of a program that may be in ordered batches. Each is compiled for itself, while equal kernels are not.
const MOST_ORDERED: usize = 256;

pub(super) fn form(program: &Program) -> Vec<Entry> {
    let (hazards, steps) = (Hazards::of(program), &program.steps);
    let (mut order, mut next, mut ordered_left) = (Vec::new(), 0, MOST_ORDERED);
    for stretch in stretches(program) {
        let launches: Vec<usize> = stretch.clone().filter(|&at| is_gpu_launch(&steps[at])).collect();
        let waves = Waves::of(program, &hazards, stretch.clone());
        let ordered = launches.len().min(ordered_left);
        order.extend((next..stretch.start).map(Entry::Old));
        next = stretch.start;
        if launches.len() >= WORTHWHILE * waves.count() {
            waves.emit(&mut order);
            next = stretch.end;
        } else if ordered > 1 && launches.iter().all(|&at| has_fixed_sizes(program, &steps[at])) {
            next = launches[ordered - 1] + 1;
            ordered_left -= ordered;
            // The launches are issued at the last of them, and their memory must last until then.
            let (releases, others): (Vec<_>, Vec<_>) =
                (stretch.start..next).partition(|&at| matches!(steps[at], Step::Release(_)));
            order.push(Entry::New(Step::Batch(Batch { launches: ordered, unordered: false })));
            order.extend(others.into_iter().chain(releases).map(Entry::Old));
        }
    }
    order.extend((next..steps.len()).map(Entry::Old));
    order
}

/// Each runs from its first GPU launch to its last, and all its launches are on one device.
fn stretches(program: &Program) -> Vec<Range<usize>> {
    let (mut stretches, mut open) = (Vec::<Range<usize>>::new(), None);
    for (at, step) in program.steps.iter().enumerate() {
        match step {
            Step::Launch(launch) if is_gpu_launch(step) => match stretches.last_mut() {
                Some(stretch) if open == Some(launch.device) => stretch.end = at + 1,
                _ => {
                    stretches.push(at..at + 1);
                    open = Some(launch.device);
                }
            },
            Step::Allocate(buffer) if is_small(&program.buffers[*buffer]) => {}
            Step::Reuse { .. } | Step::Release(_) | Step::Launch(_) if !step.may_raise() => {}
            _ => open = None,
        }
    }
    stretches
}

fn is_small(ty: &TensorType) -> bool {
    let elements = ty.sizes.iter().try_fold(1i64, |elements, size| elements.checked_mul(size.as_const()?));
    elements.is_some_and(|elements| elements <= SMALL)
}

/// A size that changes may change the code of an ordered batch, which would then be compiled again.
fn has_fixed_sizes(program: &Program, step: &Step) -> bool {
    let Step::Launch(launch) = step else { return true };
    launch.buffers.iter().all(|&buffer| program.buffers[buffer].numel().as_const().is_some())
}

/// The steps of a stretch, which are numbered from its start.
struct Waves<'a> {
    hazards: &'a Hazards,
    start: usize,
    is_launch: Vec<bool>,
    /// The wave that each launch is in, and that each other step comes just before.
    numbers: Vec<usize>,
}

impl<'a> Waves<'a> {
    /// A launch goes as early as it can. But those that no other waits for meet in the last wave, as do an optimizer's
    /// updates whose step sizes come from different waves.
    fn of(program: &Program, hazards: &'a Hazards, stretch: Range<usize>) -> Self {
        let is_launch = program.steps[stretch.clone()].iter().map(is_gpu_launch).collect();
        let mut waves = Self { hazards, start: stretch.start, is_launch, numbers: vec![0; stretch.len()] };
        waves.delay_dependents();
        let (last, mut is_awaited) = (waves.count() - 1, vec![false; stretch.len()]);
        for step in (0..stretch.len()).rev() {
            if is_awaited[step] || waves.is_launch[step] {
                waves.predecessors(step).for_each(|earlier| is_awaited[earlier] = true);
            }
            if waves.is_launch[step] && !is_awaited[step] {
                waves.numbers[step] = last;
            }
        }
        waves.delay_dependents();
        waves
    }

    fn predecessors(&self, step: usize) -> impl Iterator<Item = usize> {
        self.hazards.predecessors(self.start + step).iter().filter_map(|earlier| earlier.checked_sub(self.start))
    }

    fn delay_dependents(&mut self) {
        for step in 0..self.numbers.len() {
            let after = |earlier: usize| self.numbers[earlier] + usize::from(self.is_launch[earlier]);
            self.numbers[step] = self.predecessors(step).map(after).fold(self.numbers[step], usize::max);
        }
    }

    fn count(&self) -> usize {
        let of_launches = self.numbers.iter().zip(&self.is_launch).filter(|(_, is_launch)| **is_launch);
        of_launches.map(|(number, _)| number + 1).max().unwrap_or(0)
    }

    fn emit(&self, order: &mut Vec<Entry>) {
        let place = |&step: &usize| (self.numbers[step], self.is_launch[step]);
        let mut steps: Vec<usize> = (0..self.numbers.len()).collect();
        steps.sort_by_key(place);
        for alike in steps.chunk_by(|a, b| place(a) == place(b)) {
            if self.is_launch[alike[0]] && alike.len() > 1 {
                order.push(Entry::New(Step::Batch(Batch { launches: alike.len(), unordered: true })));
            }
            order.extend(alike.iter().map(|step| Entry::Old(self.start + step)));
        }
    }
}
