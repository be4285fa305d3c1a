//! What CUDA kernels need from torch: its current stream, its deterministic flag, and tensors on given memory.

use std::ffi::c_void;
use std::sync::OnceLock;

use firesteel_ir::DType;
use firesteel_runtime::RunError;

use crate::symbols::{Handle, Status, function};
use crate::tensor::{CUDA, Tensor, dtype_code};

/// Looked up at the first launch, since a torch without CUDA lacks some of them.
struct Functions {
    current_stream: unsafe extern "C" fn(i32, *mut usize) -> Status,
    enter_stream: unsafe extern "C" fn(usize, i32, *mut usize) -> Status,
    leave_stream: unsafe extern "C" fn(usize) -> Status,
    from_blob: unsafe extern "C" fn(u64, i64, *const i64, *const i64, i64, i32, i32, i32, *mut Handle) -> Status,
    context: unsafe extern "C" fn() -> *const c_void,
    deterministic: unsafe extern "C" fn(*const c_void) -> bool,
}

fn functions() -> Result<&'static Functions, RunError> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    // SAFETY: these are the signatures that libtorch's headers give the symbols.
    let find = || unsafe {
        Some(Functions {
            current_stream: function(c"aoti_torch_get_current_cuda_stream").ok()?,
            enter_stream: function(c"aoti_torch_create_cuda_stream_guard").ok()?,
            leave_stream: function(c"aoti_torch_delete_cuda_stream_guard").ok()?,
            from_blob: function(c"aoti_torch_create_tensor_from_blob").ok()?,
            context: function(c"_ZN2at13globalContextEv").ok()?,
            deterministic: function(c"_ZNK2at7Context23deterministicAlgorithmsEv").ok()?,
        })
    };
    FUNCTIONS.get_or_init(find).as_ref().ok_or_else(|| RunError::Mismatch("this torch was built without CUDA".into()))
}

pub(crate) fn current_stream(ordinal: u8) -> Result<usize, RunError> {
    let (current_stream, mut stream) = (functions()?.current_stream, 0);
    // SAFETY: the function only writes its result.
    match unsafe { current_stream(ordinal.into(), &mut stream) } {
        0 => Ok(stream),
        _ => Err(RunError::Mismatch(format!("torch has no current stream on cuda:{ordinal}"))),
    }
}

/// While it lives, a stream and its GPU are torch's current ones.
pub(crate) struct StreamGuard(usize, &'static Functions);

impl StreamGuard {
    pub fn enter(ordinal: u8, stream: usize) -> Option<Self> {
        let (functions, mut guard) = (functions().ok()?, 0);
        // SAFETY: the function only notes the stream, and writes its result.
        (unsafe { (functions.enter_stream)(stream, ordinal.into(), &mut guard) } == 0).then(|| Self(guard, functions))
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // SAFETY: the guard is ours.
        unsafe { (self.1.leave_stream)(self.0) };
    }
}

pub(crate) fn deterministic() -> Result<bool, RunError> {
    let functions = functions()?;
    // SAFETY: the context is a static, and this only reads a flag of it.
    Ok(unsafe { (functions.deterministic)((functions.context)()) })
}

/// A tensor of no dimension or one, which does not own its memory.
///
/// # Safety
/// The memory is on this GPU, and outlives all work that is queued on the tensor.
pub(crate) unsafe fn tensor_at(address: u64, dtype: DType, ordinal: u8, sizes: &[i64]) -> Option<Tensor> {
    let (from_blob, rank, code) = (functions().ok()?.from_blob, sizes.len().min(1) as i64, dtype_code(dtype).into());
    // SAFETY: the caller's promise, and the function gives a new handle.
    unsafe { Tensor::create(|new| from_blob(address, rank, sizes.as_ptr(), &1, 0, code, CUDA, ordinal.into(), new)) }
}
