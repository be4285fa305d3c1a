//! The process's pool of CPU memory.
//!
//! The C allocator returns large blocks to the system as they are freed, so every step of a training loop faults its
//! pages in again, which takes longer than the kernels that fill them. The pool keeps them. It is one range of
//! addresses in which free blocks merge and split, so it holds about the peak of what was in use at once, whatever
//! the sizes were. What lies idle is limited to an eighth of what the process may use. Later allocations give it
//! up once it has been idle for some seconds, or when they need its room, and a forked child does so at once.

mod heap;
mod limits;
mod ranges;

use std::alloc::Layout;
use std::cell::Cell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use heap::{CHUNK, Heap};

const ALIGNMENT: usize = 64;
/// The C allocator does well below this size.
pub const SMALLEST_POOLED: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// Bytes that were taken and not given back.
    pub in_use: usize,
    /// Bytes kept from the system, in use or idle.
    pub held: usize,
}

struct Pool {
    addresses: Range<usize>,
    heap: Mutex<Heap>,
}

static POOL: OnceLock<Pool> = OnceLock::new();

impl Pool {
    fn new() -> Self {
        let machine = limits::machine();
        let allowed = limits::container().into_iter().chain(limits::address_space()).fold(machine, usize::min);
        let heap = Heap::new(machine, allowed / 8);
        // SAFETY: the handlers are plain functions that live as long as the process.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        Self { addresses: heap.addresses(), heap: Mutex::new(heap) }
    }

    fn lock(&self) -> MutexGuard<'_, Heap> {
        self.heap.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

thread_local! {
    /// Held across a fork, so that the child does not inherit a lock whose owner it lacks.
    static FORK_GUARD: Cell<Option<MutexGuard<'static, Heap>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    FORK_GUARD.set(POOL.get().map(Pool::lock));
}

extern "C" fn in_parent() {
    FORK_GUARD.take();
}

/// Each idle page that the child kept would be copied when the parent next uses it.
extern "C" fn in_child() {
    FORK_GUARD.take().into_iter().for_each(|mut heap| heap.trim(|_| true));
}

/// Sets the pool up, which its first use does otherwise. No other thread may fork meanwhile.
pub fn prepare() {
    POOL.get_or_init(Pool::new);
}

/// Memory aligned to 64 bytes. `None` if the request is too small or too large for the pool.
pub fn take(bytes: usize) -> Option<NonNull<u8>> {
    if bytes < SMALLEST_POOLED {
        return None;
    }
    POOL.get_or_init(Pool::new).lock().take(bytes, Instant::now())
}

/// Gives up the idle memory if a limit on the address space would otherwise deny `bytes` to another allocator.
pub fn make_room(bytes: usize) {
    if bytes >= CHUNK / 2 && limits::address_space().is_some() && !heap::has_room(bytes.saturating_add(CHUNK)) {
        empty_cache();
    }
}

/// Frees memory if it came from [`take`], and says whether it did.
///
/// # Safety
/// Nothing uses that memory afterwards.
pub unsafe fn give_back(address: *mut u8) -> bool {
    let pool = POOL.get().filter(|pool| pool.addresses.contains(&address.addr()));
    pool.is_some_and(|pool| pool.lock().give_back(address.addr(), Instant::now()))
}

/// Returns all idle memory to the system.
pub fn empty_cache() {
    POOL.get().into_iter().for_each(|pool| pool.lock().trim(|_| true));
}

pub fn statistics() -> Statistics {
    POOL.get().map(|pool| pool.lock().statistics()).unwrap_or_default()
}

/// Owned bytes with unspecified contents, from the pool if it has them.
pub(crate) struct Block {
    address: NonNull<u8>,
    bytes: usize,
}

impl Block {
    /// Enough for any element, and cheaper to get from the C allocator than a cache line is.
    const ALIGNMENT: usize = 16;

    pub fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), Self::ALIGNMENT).ok()?;
        // SAFETY: the layout is not empty.
        let address = take(bytes).or_else(|| NonNull::new(unsafe { std::alloc::alloc(layout) }))?;
        Some(Self { address, bytes: layout.size() })
    }

    pub fn address(&self) -> *mut u8 {
        self.address.as_ptr()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block owns its memory, which came from the pool or else from the allocator with this layout.
        unsafe {
            if !give_back(self.address()) {
                std::alloc::dealloc(self.address(), Layout::from_size_align_unchecked(self.bytes, Self::ALIGNMENT));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    #[test]
    fn a_child_can_allocate_though_another_thread_was_allocating_at_the_fork() {
        let allocates = || Block::new(SMALLEST_POOLED).is_some();
        // SAFETY: the child only allocates and exits. The alarm ends it if it finds the pool locked.
        let status_of_child = || unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(20);
                libc::_exit(i32::from(!allocates()));
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert!(allocates());
        let done = AtomicBool::new(false);
        let failure = std::thread::scope(|scope| {
            scope.spawn(|| std::iter::repeat_with(allocates).any(|_| done.load(Ordering::Relaxed)));
            let failure = (0..20).map(|_| status_of_child()).find(|&status| status != 0);
            done.store(true, Ordering::Relaxed);
            failure
        });
        assert_eq!(failure, None);
    }
}
