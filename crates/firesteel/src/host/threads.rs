//! The threads that kernels and routines run on.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use firesteel_cpu::ThreadPool;

use crate::error::{Error, Result};

const MOST_THREADS: usize = 1 << 10;

/// The threads that work beside the caller's.
#[derive(Clone)]
pub struct Threads(Option<Arc<rayon_core::ThreadPool>>);

impl Threads {
    pub fn new(count: usize) -> Result<Self> {
        if count > MOST_THREADS {
            return Err(Error::Resources(format!("{count} threads were asked for, and the most is {MOST_THREADS}")));
        }
        let builder = rayon_core::ThreadPoolBuilder::new().thread_name(|at| format!("firesteel-{at}"));
        let pool = (count > 1).then(|| builder.num_threads(count - 1).build()).transpose();
        Ok(Self(pool.map_err(|error| Error::Resources(format!("cannot start threads: {error}")))?.map(Arc::new)))
    }

    pub fn shared() -> Result<Self> {
        static SHARED: OnceLock<Result<Threads>> = OnceLock::new();
        let cores = || std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        SHARED.get_or_init(|| Self::new(cores())).clone()
    }
}

impl ThreadPool for Threads {
    fn threads(&self) -> usize {
        self.0.as_ref().map_or(1, |pool| pool.current_num_threads() + 1)
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let Some(pool) = self.0.as_ref().filter(|_| tasks > 1) else { return (0..tasks).for_each(task) };
        let next = AtomicUsize::new(0);
        let claims = || std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&at| at < tasks);
        pool.in_place_scope(|scope| {
            (1..tasks.min(ThreadPool::threads(self))).for_each(|_| scope.spawn(|_| claims().for_each(task)));
            claims().for_each(task);
        });
    }
}
