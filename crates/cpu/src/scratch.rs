//! Working memory whose size follows the user's data, and which the system may therefore refuse.
//!
//! It is asked for deep inside routines, on any thread, and none of them can do without it. So a refusal unwinds, as
//! `std::bad_alloc` does, through the [`ThreadPool`](crate::ThreadPool) to the caller's [`catch_out_of_memory`].

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread::LocalKey;

const LINE: usize = 64;
/// A thread keeps no more than this of what it has lent.
const KEPT_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot allocate {bytes} bytes of working memory")]
pub struct OutOfMemory {
    pub bytes: usize,
}

/// Runs `work`, unless it is refused scratch memory. Whatever it was writing is then incomplete.
pub fn catch_out_of_memory<T>(work: impl FnOnce() -> T) -> Result<T, OutOfMemory> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast::<OutOfMemory>() {
        Ok(refusal) => *refusal,
        Err(panic) => resume_unwind(panic),
    })
}

#[cold]
fn refuse<T>(elements: usize) -> ! {
    resume_unwind(Box::new(OutOfMemory { bytes: elements.saturating_mul(size_of::<T>()) }))
}

/// An empty vector with room for `elements`.
pub fn reserved<T>(elements: usize) -> Vec<T> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(elements).unwrap_or_else(|_| refuse::<T>(elements));
    vector
}

/// Memory that begins at a cache line, and starts out as zeros.
#[derive(Default)]
pub struct Scratch(Box<[u8]>);

impl Scratch {
    pub fn new<T>(elements: usize) -> Self {
        if elements == 0 {
            return Self::default();
        }
        // The C allocator leaves fresh pages untouched only for memory of its own alignment.
        let bytes = elements.saturating_mul(size_of::<T>()).saturating_add(LINE);
        Self(bytemuck::try_zeroed_slice_box(bytes).unwrap_or_else(|()| refuse::<T>(elements)))
    }

    pub fn first<T>(&mut self) -> *mut T {
        self.0.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE)).cast()
    }

    /// The first of at least `elements`. The contents are lost if it has to grow.
    #[inline]
    pub fn room<T>(&mut self, elements: usize) -> *mut T {
        if self.0.len().saturating_sub(LINE) / size_of::<T>() < elements {
            *self = Self::default();
            *self = Self::new::<T>(elements);
        }
        self.first()
    }

    /// Lends this thread's `kept` memory, with whatever it holds. A loan within a loan finds it taken, and makes its own.
    #[inline]
    pub fn lend<T, R>(kept: &'static LocalKey<Cell<Self>>, elements: usize, work: impl FnOnce(*mut T) -> R) -> R {
        if elements == 0 {
            return work(std::ptr::without_provenance_mut(LINE));
        }
        let mut scratch = kept.try_with(Cell::take).unwrap_or_default();
        let result = work(scratch.room(elements));
        if scratch.0.len() <= KEPT_BYTES + LINE {
            // A thread that is ending has nowhere to keep it.
            let _ = kept.try_with(|kept| kept.set(scratch));
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_reaches_the_caller() {
        let refused = Some(OutOfMemory { bytes: 1 << 62 });
        assert_eq!(catch_out_of_memory(|| Scratch::new::<f32>(1 << 60)).err(), refused);
        assert_eq!(catch_out_of_memory(|| reserved::<f32>(1 << 60)).err(), refused);
        assert!(catch_out_of_memory(|| Scratch::new::<f64>(usize::MAX)).is_err());
    }
}
