//! What CUDA kernels need from torch: its current stream, its deterministic flag, and its cuBLAS workspaces.

use std::ffi::c_void;
use std::sync::OnceLock;

use firesteel_runtime::RunError;

use crate::symbols::{Status, function};

/// Looked up at the first launch, since a torch without CUDA lacks some of them.
struct Functions {
    current_stream: unsafe extern "C" fn(i32, *mut usize) -> Status,
    context: unsafe extern "C" fn() -> *const c_void,
    deterministic: unsafe extern "C" fn(*const c_void) -> bool,
}

fn functions() -> Result<&'static Functions, RunError> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    // SAFETY: these are the signatures that libtorch's headers give the symbols.
    let find = || unsafe {
        Some(Functions {
            current_stream: function(c"aoti_torch_get_current_cuda_stream").ok()?,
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

pub fn is_in_green_context(ordinal: u8) -> Result<bool, RunError> {
    let stream = firesteel_cuda::Stream(current_stream(ordinal)?);
    // SAFETY: torch's current stream is alive.
    Ok(unsafe { firesteel_cuda::is_in_green_context(stream) })
}

pub(crate) fn deterministic() -> Result<bool, RunError> {
    let functions = functions()?;
    // SAFETY: the context is a static, and this only reads a flag of it.
    Ok(unsafe { (functions.deterministic)((functions.context)()) })
}

/// Frees the workspaces that cuBLAS has on `stream`, in the versions of torch that also do so when a graph that was
/// captured there is destroyed. The others keep them for ever, so any graph may use them.
pub fn release_cublas_workspaces(stream: usize) {
    let name = c"_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st";
    // SAFETY: this is the signature that libtorch's header gives the symbol, and the stream is only a key to it.
    unsafe { function::<unsafe extern "C" fn(usize)>(name).into_iter().for_each(|release| release(stream)) }
}
