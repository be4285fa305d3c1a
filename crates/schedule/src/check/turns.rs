//! Proves what the names in memory cannot: that each task runs once, and that whatever a caller may observe of a failure
//! happens in the schedule's order.

use std::slice;

use firesteel_ir::program::{Buffer, Param, Program};
use firesteel_ir::{BrokenIr, Commit, Stamp, ensure};

use crate::{Schedule, Task, Work};

/// Inputs, each with the contents that are committed to it.
type Commits = Vec<(Buffer, Buffer)>;

pub struct Turns<'a> {
    schedule: &'a Schedule,
    stamps: slice::Iter<'a, (usize, Buffer, Stamp)>,
    has_run: Vec<bool>,
    /// For each task, the one that follows the last earlier task that may raise.
    epochs: Vec<usize>,
    /// The first task and the first step after the last one that may raise and has run.
    task: usize,
    step: usize,
}

impl<'a> Turns<'a> {
    pub fn new(schedule: &'a Schedule, program: &'a Program) -> Self {
        let (mut epochs, mut epoch) = (Vec::new(), 0);
        for (index, task) in schedule.tasks.iter().enumerate() {
            epochs.push(epoch);
            if task.may_raise() {
                epoch = index + 1;
            }
        }
        Self { schedule, stamps: program.stamps.iter(), has_run: vec![false; epochs.len()], epochs, task: 0, step: 0 }
    }

    /// The step at position `at` does the task `index`. Gives the commits that are due before it.
    pub fn run(&mut self, index: usize, at: usize) -> Result<Commits, BrokenIr> {
        let task = &self.schedule.tasks[index];
        ensure!(!std::mem::replace(&mut self.has_run[index], true), "task {index} runs twice");
        ensure!(self.epochs[index] == self.task || may_run_anywhere(task), "task {index} runs out of turn");
        if task.may_raise() { self.advance(index, at) } else { Ok(Commits::new()) }
    }

    /// Gives the commits that are still due after `steps` steps, which are all.
    pub fn finish(mut self, steps: usize) -> Result<Commits, BrokenIr> {
        for (task, has_run) in self.schedule.tasks.iter().zip(&self.has_run) {
            ensure!(*has_run || matches!(task.work, Work::Commit(_) | Work::Nothing), "a task never runs");
        }
        let commits = self.advance(self.schedule.tasks.len(), steps)?;
        ensure!(self.stamps.next().is_none(), "a stamp has no commit");
        Ok(commits)
    }

    fn advance(&mut self, task: usize, step: usize) -> Result<Commits, BrokenIr> {
        let mut commits = Commits::new();
        for index in self.task..task {
            let Work::Commit(Commit { input, contents, stamp }) = self.schedule.tasks[index].work else { continue };
            let input = self.schedule.inputs[input];
            let is_it = |&(at, buffer, given)| (self.step..=step).contains(&at) && (buffer, given) == (input, stamp);
            ensure!(self.stamps.next().is_some_and(is_it), "the stamp of task {index} is missing or misplaced");
            commits.extend(contents.map(|contents| (input, contents)));
        }
        (self.task, self.step) = (task + 1, step + 1);
        Ok(commits)
    }
}

/// Whether it cannot fail, and needs no symbol that a call may bind.
fn may_run_anywhere(task: &Task) -> bool {
    let Work::Launch(_, launch) = &task.work else { return false };
    launch.failures.is_empty() && launch.params.iter().all(Param::is_constant)
}
