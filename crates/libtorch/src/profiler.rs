//! Shows our steps to `torch.profiler`, as ranges named `firesteel::NAME`. A library call shows by itself.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use crate::symbols::{Status, function};

type Start = unsafe extern "C" fn(*const c_char, *mut c_void, *const c_void, u64, *mut *mut c_void) -> Status;
type End = unsafe extern "C" fn(*mut c_void) -> Status;
type IsEnabled = unsafe extern "C" fn() -> bool;

struct Functions {
    has_callbacks: IsEnabled,
    start: Start,
    end: End,
}

/// `None` for a torch that lacks them, where our steps then go unnamed.
fn functions() -> Option<&'static Functions> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    // SAFETY: these are the signatures that libtorch's headers give the symbols.
    let find = || unsafe {
        Some(Functions {
            has_callbacks: function(c"_ZN2at12hasCallbacksEv").ok()?,
            start: function(c"aoti_record_function_start").ok()?,
            end: function(c"aoti_record_function_end").ok()?,
        })
    };
    FUNCTIONS.get_or_init(find).as_ref()
}

/// Whether anything listens to the operators of this thread.
pub fn is_on() -> bool {
    // SAFETY: it only reads a setting.
    functions().is_some_and(|functions| unsafe { (functions.has_callbacks)() })
}

/// Ends when it is dropped.
pub struct Range {
    record: *mut c_void,
    end: End,
    _name: CString,
}

impl Range {
    pub fn begin(name: &str) -> Option<Self> {
        let functions = functions().filter(|_| is_on())?;
        let (name, mut record) = (CString::new(format!("firesteel::{name}")).ok()?, null_mut());
        // SAFETY: the name outlives the record, and there are neither keywords nor inputs.
        let status = unsafe { (functions.start)(name.as_ptr(), null_mut(), null(), 0, &mut record) };
        (status == 0).then(|| Self { record, end: functions.end, _name: name })
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the record came from `start`, on this thread, and is ended once.
        unsafe { (self.end)(self.record) };
    }
}
