//! The functions of the libtorch that the process has loaded, found by name so that one build serves every torch version.
//!
//! Most belong to its stable C interface, which reports a failure by status. The rest are exported C++ functions
//! that do not throw.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use firesteel_ir::DType;

use crate::tensor::{Internals, Probe, dtype_code};

/// Points to an `at::Tensor`, which is itself a pointer to a `TensorImpl`.
pub type Handle = *mut *mut u8;
/// 0 for success.
pub type Status = i32;
pub type ParallelTask = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

/// Why this torch cannot be used.
#[derive(Debug)]
pub struct Incompatible(pub String);

/// Declares a table of functions, which `find` fills.
macro_rules! functions {
    ($visibility:vis struct $table:ident; $($field:ident = $symbol:literal: fn($($argument:tt)*) $(-> $result:ty)?;)*) => {
        $visibility struct $table {
            $($visibility $field: unsafe extern "C" fn($($argument)*) $(-> $result)?,)*
        }

        impl $table {
            fn find() -> Result<Self, Incompatible> {
                // SAFETY: these are the signatures that libtorch's headers give the symbols.
                Ok(unsafe { Self { $($field: $crate::symbols::function($symbol)?,)* } })
            }
        }
    };
}
pub(crate) use functions;

functions! {
    pub(crate) struct Functions;
    new_handle = c"aoti_torch_new_tensor_handle": fn(Handle, *mut Handle) -> Status;
    new_undefined = c"aoti_torch_new_uninitialized_tensor": fn(*mut Handle) -> Status;
    delete_handle = c"aoti_torch_delete_tensor_object": fn(Handle) -> Status;

    dtype = c"aoti_torch_get_dtype": fn(Handle, *mut i32) -> Status;
    device_type = c"aoti_torch_get_device_type": fn(Handle, *mut i32) -> Status;
    device_index = c"aoti_torch_get_device_index": fn(Handle, *mut i32) -> Status;
    const_data = c"torch_get_const_data_ptr": fn(Handle, *mut *mut u8) -> Status;
    mutable_data = c"torch_get_mutable_data_ptr": fn(Handle, *mut *mut u8) -> Status;
    requires_grad = c"_ZNK3c1010TensorImpl13requires_gradEv": fn(*mut u8) -> bool;

    empty_strided = c"aoti_torch_empty_strided": fn(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> Status;
    reinterpret = c"aoti_torch__reinterpret_tensor": fn(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> Status;
    copy = c"aoti_torch_copy_": fn(Handle, Handle, i32) -> Status;
    mm_out = c"aoti_torch_mm_out": fn(Handle, Handle, Handle) -> Status;
    bmm_out = c"aoti_torch_bmm_out": fn(Handle, Handle, Handle) -> Status;
    addmm_out = c"aoti_torch_addmm_out": fn(Handle, Handle, Handle, Handle, f32, f32) -> Status;

    thread_count = c"torch_get_num_threads": fn(*mut u32) -> Status;
    parallel_for = c"torch_parallel_for": fn(i64, i64, i64, ParallelTask, *mut c_void) -> Status;

    grad_enabled = c"_ZN3c108GradMode10is_enabledEv": fn() -> bool;
    set_grad_enabled = c"_ZN3c108GradMode11set_enabledEb": fn(bool);
    inference_enabled = c"_ZN3c1013InferenceMode10is_enabledEv": fn() -> bool;
    is_key_included = c"_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE": fn(u16) -> bool;
    exclude_keys = c"_ZN3c104impl23ExcludeDispatchKeyGuardC1ENS_14DispatchKeySetE": fn(*mut [u64; 2], u64);
    restore_keys = c"_ZN3c104impl23ExcludeDispatchKeyGuardD1Ev": fn(*mut [u64; 2]);
    function_modes = c"_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv": fn() -> i64;
    function_state = c"_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv": fn() -> u32;
    set_function_state =
        c"_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE": fn(u32);

    exec_infos = c"_ZN5torch8autograd32get_current_graph_task_exec_infoEv": fn() -> *const c_void;
    keeps_graph = c"_ZN5torch8autograd33get_current_graph_task_keep_graphEv": fn() -> bool;

    cpu_allocator = c"_ZN3c1015GetCPUAllocatorEv": fn() -> *mut c_void;
    default_cpu_allocator = c"_ZN3c1022GetDefaultCPUAllocatorEv": fn() -> *mut c_void;
    set_cpu_allocator = c"_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh": fn(*mut c_void, u8);
    dispatch_modes = c"_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv": fn() -> i64;
    profiling_memory = c"_ZN3c1022memoryProfilingEnabledEv": fn() -> bool;
}

/// Bits of a `c10::DispatchKeySet`, which move from version to version.
pub struct Keys {
    pub dense: u64,
    /// All that an ordinary CPU or CUDA tensor may have.
    pub ordinary: u64,
    pub conjugate: u64,
    pub negative: u64,
    pub zero: u64,
    pub autograd: u64,
    pub autocast: u64,
    /// Not bits but the keys themselves, one of which is on while a `torch.func` transform runs.
    pub transforms: [u16; 2],
}

pub(crate) struct Libtorch {
    pub functions: Functions,
    pub keys: Keys,
    pub internals: Internals,
    /// By `c10::ScalarType`.
    pub dtypes: Box<[DType; 256]>,
}

static LIBTORCH: OnceLock<Libtorch> = OnceLock::new();

pub(crate) fn libtorch() -> &'static Libtorch {
    LIBTORCH.get().expect("libtorch is loaded before it is used")
}

/// Nothing else in this crate may be used unless this has succeeded. `dtypes` are all that this torch has.
pub fn load(probe: &Probe<'_>, keys: Keys, dtypes: impl Iterator<Item = DType>) -> Result<(), Incompatible> {
    let mut by_code = Box::new(std::array::from_fn(|code| DType::Foreign { code: code as u8, bytes: 1 }));
    dtypes.for_each(|dtype| by_code[usize::from(dtype_code(dtype))] = dtype);
    let loaded =
        Libtorch { functions: Functions::find()?, keys, internals: Internals::locate(probe)?, dtypes: by_code };
    LIBTORCH.get_or_init(|| loaded);
    crate::threads::note_ancestry();
    Internals::check(probe)
}

/// Looks in the outermost of torch's libraries and in all that it depends on.
///
/// # Safety
/// `F` is the type of the function that is exported as `name`.
pub unsafe fn function<F>(name: &CStr) -> Result<F, Incompatible> {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded or run, and both names are C strings.
    let address = unsafe {
        let library = libc::dlopen(c"libtorch_python.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    if address.is_null() {
        return Err(Incompatible(format!("it has no symbol {name:?}")));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}
