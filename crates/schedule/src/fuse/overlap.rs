//! Orders tasks so that computation stands between the start of a collective and the first use of its result.
//!
//! Tasks keep their turns, but for two kinds that run early: the next collective with whatever makes its operands, and
//! work that can fill the time when the task whose turn it is would wait. What runs early holds its results for longer,
//! so each kind has an allowance in bytes. No collective passes another, so every rank issues them in the program's order.

use std::collections::BTreeSet;
use std::ops::Range;

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::Effect;
use firesteel_ir::program::Buffer;

use crate::{Origin, Schedule, Task, Work};

/// How many tasks a task may pass, which keeps this pass linear.
const REACH: usize = 64;
/// How many tasks a collective may take along.
const MOST_FEEDERS: usize = 8;
/// No allowance is smaller.
const FREE_BYTES: i64 = 1 << 20;

/// The results of collectives that no task has read yet.
#[derive(Default)]
pub struct InFlight(EntitySet<Buffer>);

impl InFlight {
    pub fn holds_up(&self, task: &Task) -> bool {
        task.needs().into_iter().any(|buffer| self.0.contains(buffer))
    }

    pub fn run(&mut self, task: &Task) {
        task.needs().into_iter().for_each(|buffer| _ = self.0.remove(buffer));
        self.0.extend(results(task).filter(|_| is_collective(task)));
    }
}

pub fn overlap(schedule: &mut Schedule) {
    if !schedule.tasks.iter().any(is_collective) {
        return;
    }
    let order = Scheduler::new(schedule).run();
    let mut tasks: Vec<_> = schedule.tasks.drain(..).map(Some).collect();
    schedule.tasks = order.into_iter().map(|at| tasks[at].take().expect("a task has one place")).collect();
}

struct Scheduler<'a> {
    schedule: &'a Schedule,
    makers: SecondaryMap<Buffer, Option<usize>>,
    /// How often the tasks that have no place yet need each buffer.
    uses_left: SecondaryMap<Buffer, usize>,
    in_flight: InFlight,
    is_placed: Vec<bool>,
    order: Vec<usize>,
}

impl<'a> Scheduler<'a> {
    fn new(schedule: &'a Schedule) -> Self {
        let (mut makers, mut uses_left) = (SecondaryMap::new(), SecondaryMap::new());
        for (at, task) in schedule.tasks.iter().enumerate() {
            results(task).for_each(|buffer| makers[buffer] = Some(at));
            task.needs().into_iter().for_each(|buffer| uses_left[buffer] += 1);
        }
        let is_placed = vec![false; schedule.tasks.len()];
        Self { schedule, makers, uses_left, in_flight: InFlight::default(), is_placed, order: Vec::new() }
    }

    fn run(mut self) -> Vec<usize> {
        let tasks = &self.schedule.tasks;
        for turn in 0..tasks.len() {
            let reach = turn..turn + tasks[turn..].iter().take(REACH).take_while(|task| !is_barrier(task)).count();
            self.prefetch(&reach);
            if self.is_placed[turn] {
                continue;
            }
            if self.in_flight.holds_up(&tasks[turn]) {
                self.fill(&reach);
            }
            self.place(turn);
        }
        self.order
    }

    fn place(&mut self, at: usize) {
        let task = &self.schedule.tasks[at];
        task.needs().into_iter().for_each(|buffer| self.uses_left[buffer] -= 1);
        self.in_flight.run(task);
        self.is_placed[at] = true;
        self.order.push(at);
    }

    /// Starts the next collectives. Half as much again as the largest is room for one layer's weight and its small
    /// companions, so a sharded model gathers one layer ahead.
    fn prefetch(&mut self, reach: &Range<usize>) {
        let collectives: Vec<_> = reach.clone().filter(|&at| is_collective(&self.schedule.tasks[at])).collect();
        let largest = collectives.iter().map(|&at| self.growth(at)).max().unwrap_or(0);
        let mut allowance = largest.saturating_add(largest / 2).max(FREE_BYTES);
        for collective in collectives {
            allowance = allowance.saturating_sub(self.growth(collective));
            if self.is_placed[collective] {
                continue;
            }
            match self.with_feeders(collective) {
                Some(tasks) if allowance >= 0 && self.has_room(reach) => {
                    tasks.into_iter().for_each(|at| self.place(at))
                }
                _ => return,
            }
        }
    }

    /// By how much a collective's results are larger than the temporaries that it takes. A reduction's are not.
    fn growth(&self, at: usize) -> i64 {
        let temporaries = self.schedule.tasks[at].needs().into_iter().filter(|&buffer| self.makers[buffer].is_some());
        let taken = temporaries.map(|buffer| self.schedule.buffers[buffer].bytes_hint());
        taken.fold(self.bytes(at, |_| true), i64::saturating_sub).max(0)
    }

    /// A collective and the tasks that it still needs, if they are few and all may run now.
    fn with_feeders(&self, collective: usize) -> Option<BTreeSet<usize>> {
        let (mut found, mut pending) = (BTreeSet::new(), vec![collective]);
        while let Some(at) = pending.pop() {
            if found.len() > MOST_FEEDERS || !self.may_run_early(at) {
                return None;
            }
            if found.insert(at) {
                pending.extend(self.missing(at));
            }
        }
        Some(found)
    }

    /// Runs the work that needs nothing in flight.
    fn fill(&mut self, reach: &Range<usize>) {
        for at in reach.clone() {
            let is_work = !self.is_placed[at] && !is_collective(&self.schedule.tasks[at]);
            if is_work && self.may_run_early(at) && self.missing(at).next().is_none() && self.has_room(reach) {
                self.place(at);
                self.prefetch(reach);
            }
        }
    }

    /// Whether the work that has run early holds less than two of the largest results around, as a chain of it does.
    fn has_room(&self, reach: &Range<usize>) -> bool {
        let work = || reach.clone().filter(|&at| !is_collective(&self.schedule.tasks[at]));
        let largest = work().map(|at| self.bytes(at, |_| true)).max().unwrap_or(0);
        let held = work().filter(|&at| self.is_placed[at]).map(|at| self.bytes(at, |it| self.uses_left[it] > 0));
        held.fold(0, i64::saturating_add) < largest.saturating_mul(2).max(FREE_BYTES)
    }

    /// A task that writes in place has to stay behind the readers of what it overwrites.
    fn may_run_early(&self, at: usize) -> bool {
        let task = &self.schedule.tasks[at];
        task.defines.iter().all(|(_, origin)| matches!(origin, Origin::Fresh | Origin::Library))
            && !self.in_flight.holds_up(task)
    }

    /// The makers of a task's operands that have no place yet.
    fn missing(&self, at: usize) -> impl Iterator<Item = usize> {
        let makers = self.schedule.tasks[at].needs().into_iter().filter_map(|buffer| self.makers[buffer]);
        makers.filter(|&maker| !self.is_placed[maker])
    }

    fn bytes(&self, at: usize, counts: impl Fn(Buffer) -> bool) -> i64 {
        let counted = results(&self.schedule.tasks[at]).filter(|&buffer| counts(buffer));
        counted.map(|buffer| self.schedule.buffers[buffer].bytes_hint()).fold(0, i64::saturating_add)
    }
}

fn results(task: &Task) -> impl Iterator<Item = Buffer> {
    task.defines.iter().map(|&(buffer, _)| buffer)
}

fn is_collective(task: &Task) -> bool {
    task.work.call().is_some_and(|call| call.effect == Effect::Async)
}

/// Later tasks may rely on its check, on a symbol that it binds, or on not having run if it fails.
fn is_barrier(task: &Task) -> bool {
    matches!(task.work, Work::Commit(_)) || (task.may_fail() && !is_collective(task))
}

#[cfg(test)]
mod tests {
    use cranelift_entity::EntityRef;
    use firesteel_ir::program::View;
    use firesteel_ir::{Arg, Call, DType, Device, Outcome, SourceLoc, TensorType, aten};

    use super::*;

    /// Reorders calls on buffers of 4 MiB that are named by letters, of which capitals are inputs: `Ab=c` is pure, `A~b`
    /// is a collective, and `A!b` may raise.
    fn overlapped(calls: &str) -> String {
        let mut schedule = Schedule::default();
        let ty = TensorType::contiguous(DType::F32, Device::Cpu, vec![(1 << 20).into()]);
        (0..128).for_each(|_| _ = schedule.buffers.push(ty.clone()));
        let view = |name: u8| View { buffer: Buffer::new(name.into()), window: None };
        let calls: Vec<_> = calls.split(' ').collect();
        for call in &calls {
            let &[ref operands @ .., kind, result] = call.as_bytes() else { panic!("{call}") };
            let effect = match kind {
                b'~' => Effect::Async,
                b'!' => Effect::Checked,
                _ => Effect::Pure,
            };
            let args = operands.iter().map(|&name| Arg::Tensor(view(name))).collect();
            let results = [Outcome::Tensor(view(result))].into_iter().collect();
            let call = Call { effect, results, ..Call::new(aten::mm, args, SourceLoc::default()) };
            schedule.tasks.push(Task { work: Work::Call(call), defines: vec![(view(result).buffer, Origin::Library)] });
        }
        Scheduler::new(&schedule).run().into_iter().map(|at| calls[at]).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_collective_starts_as_soon_as_its_operand_can_be_made() {
        assert_eq!(overlapped("A=a a=b B=c c~d bd=e"), "B=c c~d A=a a=b bd=e");
    }

    #[test]
    fn independent_work_goes_before_the_first_use() {
        assert_eq!(overlapped("A~a a=b B=c c=d d=e be=f"), "A~a B=c c=d d=e a=b be=f");
    }

    #[test]
    fn sharded_layers_are_gathered_one_ahead() {
        assert_eq!(overlapped("A~a Xa=w B~b wb=x C~c xc=y D~d yd=z"), "A~a B~b Xa=w C~c wb=x D~d xc=y yd=z");
    }

    #[test]
    fn each_gradient_is_reduced_at_once_while_the_uses_of_the_results_wait() {
        let expected = "A=a a~b A=c c~d A=e e~f b=x d=y f=z";
        assert_eq!(overlapped("A=a a~b b=x A=c c~d d=y A=e e~f f=z"), expected);
    }

    #[test]
    fn early_work_holds_few_results() {
        assert_eq!(overlapped("A~a a=b B=c bc=d C=e de=f D=g fg=h"), "A~a B=c C=e a=b bc=d de=f D=g fg=h");
    }

    #[test]
    fn nothing_passes_a_collective_of_its_kind_or_a_check() {
        assert_eq!(overlapped("A=a a!b b=c B~d cd=e"), "A=a a!b B~d b=c cd=e");
        assert_eq!(overlapped("A~a a~b B~c"), "A~a a~b B~c");
    }
}
