//! A pool for tests.

use firesteel_cpu::ThreadPool;

/// Pretends to have threads, and runs the tasks backwards.
pub struct Threads(pub usize);

impl ThreadPool for Threads {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).rev().for_each(task);
    }
}
