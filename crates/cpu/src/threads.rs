//! What a launch needs of a pool of threads.

/// The threads that a launch may use.
pub trait ThreadPool: Sync {
    fn threads(&self) -> usize;
    /// Calls `task` once with each of `0..tasks`, on any threads, and returns when all calls have. If one
    /// unwinds, so does this, with the same payload.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync));
}

/// Runs everything on the calling thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl ThreadPool for Serial {
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).for_each(task);
    }
}
