//! C++'s `try` and `catch (...)`, for a build that has no C++ compiler.
//!
//! Rust lets a C++ exception pass through its frames, and cannot stop one. In the Itanium ABI a frame catches whatever
//! its *personality routine* claims, so one frame here is written in assembly, to name a routine of our own.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::dispatcher;

/// A `std::exception_ptr`.
#[repr(transparent)]
pub struct Exception(*mut c_void);

impl Drop for Exception {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { (dispatcher().functions.drop_exception)(self) }
    }
}

/// Runs `work`, which may call functions that are declared `"C-unwind"`. Panics and the end of a thread pass through.
pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Exception> {
    extern "C-unwind" fn run(task: &mut &mut dyn FnMut()) -> *mut c_void {
        task();
        null_mut()
    }
    let (mut work, mut result) = (Some(work), None);
    let mut task: &mut dyn FnMut() = &mut || result = work.take().map(|work| work());
    let thrown = frame::call(&mut task, run);
    result.ok_or_else(|| {
        let (functions, mut exception) = (&dispatcher().functions, null_mut());
        // SAFETY: `work` did not return, so this is an exception in flight, and these are the steps of a `catch` block.
        unsafe {
            (functions.begin_catch)(thrown);
            (functions.current_exception)(&mut exception);
            (functions.end_catch)();
        }
        Exception(exception)
    })
}

type Run = extern "C-unwind" fn(&mut &mut dyn FnMut()) -> *mut c_void;

#[cfg(target_arch = "x86_64")]
mod frame {
    use std::ffi::{c_int, c_void};

    /// `_Unwind_Action`.
    const SEARCH_PHASE: c_int = 1;
    const HANDLER_FRAME: c_int = 4;
    /// `_Unwind_Reason_Code`.
    const HANDLER_FOUND: c_int = 6;
    const INSTALL_CONTEXT: c_int = 7;
    const CONTINUE_UNWIND: c_int = 8;
    /// The class of libstdc++'s exceptions. Its last byte tells a rethrown one.
    const GNU_CXX: u64 = u64::from_be_bytes(*b"GNUCC++\0");
    /// DWARF's number for `rax`.
    const RESULT_REGISTER: c_int = 0;

    unsafe extern "C" {
        fn _Unwind_SetGR(context: *mut c_void, register: c_int, value: *mut c_void);
    }

    /// Gives `run(task)`, or the exception that it throws.
    #[unsafe(naked)]
    pub extern "C-unwind" fn call(task: &mut &mut dyn FnMut(), run: super::Run) -> *mut c_void {
        std::arch::naked_asm!(
            ".cfi_startproc",
            // The routine's address is given as 32 bits, relative to here.
            ".cfi_personality 0x1b, {personality}",
            "sub rsp, 8",
            ".cfi_adjust_cfa_offset 8",
            "call rsi",
            "add rsp, 8",
            ".cfi_adjust_cfa_offset -8",
            "ret",
            ".cfi_endproc",
            personality = sym personality,
        )
    }

    /// Resumes [`call`] as if `run` had returned the exception.
    unsafe extern "C" fn personality(
        _version: c_int,
        actions: c_int,
        class: u64,
        exception: *mut c_void,
        context: *mut c_void,
    ) -> c_int {
        if actions & SEARCH_PHASE != 0 && class >> 8 == GNU_CXX >> 8 {
            return HANDLER_FOUND;
        }
        if actions & HANDLER_FRAME == 0 {
            return CONTINUE_UNWIND;
        }
        // SAFETY: the unwinder passed this context, and lets a handler's frame receive a value in this register.
        unsafe { _Unwind_SetGR(context, RESULT_REGISTER, exception) };
        INSTALL_CONTEXT
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod frame {
    pub fn call(_: &mut &mut dyn FnMut(), _: super::Run) -> *mut std::ffi::c_void {
        unreachable!("the dispatcher is not loaded on this processor")
    }
}
