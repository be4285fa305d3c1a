//! The functions of the libtorch that Python has loaded, found by name so that one build serves every torch version.
//!
//! Most belong to its stable C interface, which reports a failure by status. The rest are exported C++ functions
//! that do not throw.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use firesteel_ir::DType;
use pyo3::exceptions::PyImportError;
use pyo3::ffi::{PyObject, PyTypeObject};
use pyo3::prelude::*;

use super::tensor::Internals;
use crate::convert::{dtype_code, dtypes};

/// Points to an `at::Tensor`, which is itself a pointer to a `TensorImpl`.
pub type Handle = *mut *mut u8;
/// 0 for success.
pub type Status = i32;
pub type ParallelTask = unsafe extern "C" fn(begin: i64, end: i64, context: *mut c_void);

macro_rules! functions {
    ($($field:ident = $symbol:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Functions {
            $(pub $field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            fn find() -> PyResult<Self> {
                Ok(Self {
                    // SAFETY: this is the signature that libtorch's headers give the symbol.
                    $($field: unsafe {
                        std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                            symbol($symbol)?,
                        )
                    },)*
                })
            }
        }
    };
}

functions! {
    new_handle = c"aoti_torch_new_tensor_handle": fn(Handle, *mut Handle) -> Status;
    new_undefined = c"aoti_torch_new_uninitialized_tensor": fn(*mut Handle) -> Status;
    delete_handle = c"aoti_torch_delete_tensor_object": fn(Handle) -> Status;
    wrap = c"_Z16THPVariable_WrapRKN2at10TensorBaseE": fn(Handle) -> *mut PyObject;

    dim = c"aoti_torch_get_dim": fn(Handle, *mut i64) -> Status;
    sizes = c"aoti_torch_get_sizes": fn(Handle, *mut *const i64) -> Status;
    strides = c"aoti_torch_get_strides": fn(Handle, *mut *const i64) -> Status;
    storage_offset = c"aoti_torch_get_storage_offset": fn(Handle, *mut i64) -> Status;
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

    cpu_allocator = c"_ZN3c1015GetCPUAllocatorEv": fn() -> *mut c_void;
    default_cpu_allocator = c"_ZN3c1022GetDefaultCPUAllocatorEv": fn() -> *mut c_void;
    set_cpu_allocator = c"_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh": fn(*mut c_void, u8);
    profiling_memory = c"_ZN3c1022memoryProfilingEnabledEv": fn() -> bool;
}

/// Bits of a `c10::DispatchKeySet`, which move from version to version.
#[derive(FromPyObject)]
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

pub struct Libtorch {
    pub functions: Functions,
    pub keys: Keys,
    pub internals: Internals,
    /// By `c10::ScalarType`.
    pub dtypes: Box<[DType; 256]>,
    tensor_class: Py<PyAny>,
}

static LIBTORCH: OnceLock<Libtorch> = OnceLock::new();

/// The module's import has loaded it, so no code of ours runs without it.
pub fn libtorch() -> &'static Libtorch {
    LIBTORCH.get().expect("libtorch is loaded when the module is imported")
}

impl Libtorch {
    pub fn load(py: Python<'_>) -> PyResult<()> {
        let helpers = py.import("firesteel._run.host")?;
        let probe = helpers.call_method0("probe")?.extract()?;
        let mut by_code = Box::new(std::array::from_fn(|code| DType::Foreign { code: code as u8, bytes: 1 }));
        dtypes(py)?.iter().for_each(|&(_, dtype)| by_code[usize::from(dtype_code(dtype))] = dtype);
        let loaded = Self {
            functions: Functions::find()?,
            keys: helpers.call_method0("dispatch_keys")?.extract()?,
            internals: Internals::locate(&probe)?,
            dtypes: by_code,
            tensor_class: py.import("firesteel._compat")?.getattr("TensorBase")?.unbind(),
        };
        LIBTORCH.get_or_init(|| loaded);
        Internals::check(&probe)?;
        super::threads::watch_forks(py)
    }

    pub fn tensor_class(&self) -> *mut PyTypeObject {
        self.tensor_class.as_ptr().cast()
    }
}

/// Looks in torch's Python library and in all that it depends on.
pub fn symbol(name: &CStr) -> PyResult<*mut c_void> {
    // SAFETY: with `RTLD_NOLOAD` nothing is loaded or run, and both names are C strings.
    let address = unsafe {
        let library = libc::dlopen(c"libtorch_python.so".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if library.is_null() { library } else { libc::dlsym(library, name.as_ptr()) }
    };
    if address.is_null() { Err(incompatible(&format!("it has no symbol {name:?}"))) } else { Ok(address) }
}

pub fn incompatible(reason: &str) -> PyErr {
    PyImportError::new_err(format!("firesteel needs torch 2.11 to 2.16 on Linux, and cannot use this torch: {reason}"))
}
