//! PyTorch's own intra-op pool. A second pool would fight it for the cores.
//!
//! A forked child inherits OpenMP's record of its threads and none of the threads, and hangs in its first parallel
//! region. Eager enters one only for large tensors, and we do for smaller ones too. So the parent ends its idle threads
//! before it forks, and both sides start new ones. Where that cannot be done, the child waits for eager's size.

use std::any::Any;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use firesteel_cpu::{Serial, ThreadPool};

use crate::symbols::{function, libtorch};

/// `at::internal::GRAIN_SIZE`: eager stays on one thread up to this many elements.
const GRAIN_SIZE: i64 = 1 << 15;
/// `omp_pause_soft`.
const PAUSE_SOFT: i32 = 1;
/// `PF_FORKNOEXEC`, among the flags in `/proc/self/stat`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;

/// Whether the main thread may have inherited a team that is gone. Every other thread starts its own.
static MAY_HANG: AtomicBool = AtomicBool::new(false);
/// Whether the thread that last forked had ended its team.
static PAUSED: AtomicBool = AtomicBool::new(false);

pub struct TorchThreads;

/// [`TorchThreads`] while they may hang. It cuts work alike, and so gives the same bits.
struct Wary {
    /// Whether eager would enter a parallel region too.
    is_large: bool,
}

pub(crate) fn note_ancestry() {
    MAY_HANG.store(was_forked().unwrap_or(false), Ordering::Relaxed);
}

fn was_forked() -> Option<bool> {
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    let flags: u64 = status.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    Some(flags & FORKED_WITHOUT_EXEC != 0)
}

fn may_hang() -> bool {
    // SAFETY: both only read.
    MAY_HANG.load(Ordering::Relaxed) && unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}

/// The embedder calls this before each fork, and [`in_child`] after it.
pub fn before_fork() {
    // SAFETY: this is the signature that OpenMP 5 gives it. It refuses a call from within a parallel region.
    let pause = || unsafe {
        function::<unsafe extern "C" fn(i32) -> i32>(c"omp_pause_resource_all")
            .is_ok_and(|pause| pause(PAUSE_SOFT) == 0)
    };
    // Ending a team waits for its threads too.
    let paused = !may_hang() && pause();
    PAUSED.store(paused, Ordering::Relaxed);
}

pub fn in_child() {
    MAY_HANG.store(!PAUSED.load(Ordering::Relaxed), Ordering::Relaxed);
}

/// The threads for work on a tensor of this many elements.
pub(crate) fn for_elements(elements: i64) -> &'static dyn ThreadPool {
    match (MAY_HANG.load(Ordering::Relaxed), elements > GRAIN_SIZE) {
        (false, _) => &TorchThreads,
        (true, false) => &Wary { is_large: false },
        (true, true) => &Wary { is_large: true },
    }
}

impl ThreadPool for Wary {
    fn threads(&self) -> usize {
        TorchThreads.threads()
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let is_at_risk = may_hang();
        if is_at_risk && !self.is_large {
            return Serial.run(tasks, task);
        }
        TorchThreads.run(tasks, task);
        if is_at_risk && tasks.min(self.threads()) > 1 {
            MAY_HANG.store(false, Ordering::Relaxed);
        }
    }
}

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
