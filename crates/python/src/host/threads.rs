//! PyTorch's own intra-op pool. A second pool would fight it for the cores.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, PoisonError};

use firesteel_cpu::ThreadPool;

use super::libtorch::libtorch;

pub struct TorchThreads;

struct Region<'t> {
    task: &'t (dyn Fn(usize) + Sync),
    /// A panic must not unwind through OpenMP, so it waits here for the calling thread.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl ThreadPool for TorchThreads {
    fn threads(&self) -> usize {
        let mut count = 1;
        // SAFETY: it only writes its result.
        unsafe { (libtorch().functions.thread_count)(&mut count) };
        count.max(1) as usize
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let region = Region { task, panic: Mutex::new(None) };
        let context = (&raw const region).cast_mut().cast();
        // SAFETY: the call returns after the last task, so `region` outlives them all.
        let status = unsafe { (libtorch().functions.parallel_for)(0, tasks as i64, 1, run_tasks, context) };
        if let Some(panic) = region.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(panic);
        }
        assert_eq!(status, 0, "torch could not start a parallel region");
    }
}

unsafe extern "C" fn run_tasks(begin: i64, end: i64, context: *mut c_void) {
    // SAFETY: `TorchThreads::run` passed a live `Region`.
    let region = unsafe { &*context.cast::<Region<'_>>() };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (begin as usize..end as usize).for_each(region.task))) {
        *region.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
    }
}
