//! Dtypes, devices, numbers and errors, between their Python and their Rust forms.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use firesteel_ir::{
    Arg, Bindings, BrokenIr, CompileError, DType, Device, Element, ErrorKind, HostObject, Scalar, ScalarError,
};
use firesteel_libtorch::native_dtype;
use firesteel_runtime::RunError;
use pyo3::exceptions::{
    PyIndexError, PyNotImplementedError, PyOverflowError, PyRuntimeError, PyTypeError, PyValueError,
    PyZeroDivisionError,
};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::{IntoPyObjectExt, create_exception, ffi, intern};

create_exception!(
    firesteel,
    Unsupported,
    PyRuntimeError,
    "Eager can run this program, and firesteel cannot compile it."
);
create_exception!(firesteel, InternalError, PyRuntimeError, "A bug in firesteel.");

pub type Object<'py> = Bound<'py, PyAny>;

/// A name in `firesteel._compat`, which is looked up once.
macro_rules! compat {
    ($py:expr, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, "firesteel._compat", $name)?
    }};
}
pub(crate) use compat;

pub fn each<T, U>(items: impl IntoIterator<Item = T>, convert: impl FnMut(T) -> PyResult<U>) -> PyResult<Vec<U>> {
    items.into_iter().map(convert).collect()
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("Unsupported", module.py().get_type::<Unsupported>())?;
    module.add("InternalError", module.py().get_type::<InternalError>())
}

/// Every `torch.dtype`, with what we call it.
pub(crate) fn dtypes(py: Python<'_>) -> PyResult<&[(Py<PyAny>, DType)]> {
    static DTYPES: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let list = || {
        let torch = py.import("torch")?;
        let class = torch.getattr("dtype")?;
        let mut dtypes = Vec::new();
        for object in torch.dict().values().iter().filter(|object| object.get_type().is(&class)) {
            // SAFETY: a `THPDtype` is an object header followed by its one-byte `ScalarType`.
            let code = unsafe { *object.as_ptr().cast::<u8>().add(size_of::<ffi::PyObject>()) };
            let dtype = match native_dtype(code) {
                Some(native) => native,
                None => DType::Foreign { code, bytes: object.getattr("itemsize")?.extract()? },
            };
            dtypes.push((object.unbind(), dtype));
        }
        PyResult::Ok(dtypes)
    };
    Ok(DTYPES.get_or_try_init(py, list)?)
}

pub fn dtype_from_py(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    let found = dtypes(object.py())?.iter().find(|(known, _)| object.is(known));
    found.map(|&(_, dtype)| dtype).ok_or_else(|| PyTypeError::new_err(format!("expected a torch.dtype, got {object}")))
}

pub fn dtype_to_py(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyAny>> {
    let found = dtypes(py)?.iter().find(|(_, known)| *known == dtype);
    let missing = || BrokenIr(format!("torch has no dtype {dtype}")).raise();
    found.map(|(object, _)| object.bind(py).clone()).ok_or_else(missing)
}

/// `None` for a `torch.device` that we do not compile for. A CUDA device without an index is the current one.
pub fn device_from_py(device: &Bound<'_, PyAny>) -> PyResult<Option<Device>> {
    let py = device.py();
    Ok(match device.getattr(intern!(py, "type"))?.extract::<&str>()? {
        "cpu" => Some(Device::Cpu),
        "cuda" => Some(Device::Cuda(match device.getattr(intern!(py, "index"))?.extract()? {
            Some(index) => index,
            None => py.import("torch.cuda")?.call_method0("current_device")?.extract()?,
        })),
        _ => None,
    })
}

pub fn device_to_py(py: Python<'_>, device: Device) -> PyResult<Bound<'_, PyAny>> {
    py.import("torch")?.call_method1("device", (device.to_string(),))
}

/// A `bool`, an `int` or a `float`.
pub fn element_to_py(py: Python<'_>, element: Element) -> PyResult<Bound<'_, PyAny>> {
    match element.dtype {
        DType::Bool => element.is_true().into_bound_py_any(py),
        dtype if dtype.is_float() => element.to_f64().into_bound_py_any(py),
        _ => element.to_i64().into_bound_py_any(py),
    }
}

/// The value of `scalar`. An integer may be of any length.
pub fn scalar_to_py<'py>(py: Python<'py>, scalar: &Scalar, bindings: &Bindings) -> PyResult<Bound<'py, PyAny>> {
    match (scalar.evaluate(bindings), scalar) {
        (Err(ScalarError::Overflow), Scalar::Int(long)) => {
            long.evaluate_exactly(bindings).map_err(Raise::raise)?.into_bound_py_any(py)
        }
        (value, _) => element_to_py(py, value.map_err(Raise::raise)?),
    }
}

/// A Python number as a `Bool`, an `I64` or an `F64`, whichever `dtype` asks for.
pub fn element_from_py(number: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Element> {
    Ok(match dtype {
        DType::Bool => Element::bool(number.is_truthy()?),
        dtype if dtype.is_float() => Element::float(DType::F64, number.extract()?),
        _ => Element::int(DType::I64, number.extract()?),
    })
}

pub fn host_object_from_py(object: &Bound<'_, PyAny>) -> HostObject {
    HostObject(Arc::new(object.clone().unbind()))
}

pub fn host_object_to_py<'py>(py: Python<'py>, object: &HostObject) -> PyResult<Bound<'py, PyAny>> {
    let held = object.0.downcast_ref::<Py<PyAny>>();
    held.map(|held| held.bind(py).clone()).ok_or_else(|| BrokenIr("a host object is not from Python".into()).raise())
}

/// An argument that holds no tensor and no real number.
pub fn constant_to_py<'py, T>(py: Python<'py>, arg: &Arg<T>) -> PyResult<Object<'py>> {
    match arg {
        Arg::None => Ok(py.None().into_bound(py)),
        Arg::Complex([re, im]) => Ok(pyo3::types::PyComplex::from_doubles(py, re.to_f64(), im.to_f64()).into_any()),
        Arg::DType(dtype) => dtype_to_py(py, *dtype),
        Arg::Device(device) => device_to_py(py, *device),
        Arg::Str(text) => (&**text).into_bound_py_any(py),
        Arg::Named(name) => py.import("torch")?.getattr(&**name),
        Arg::Host(object) => host_object_to_py(py, object),
        Arg::Region(_) => Err(PyNotImplementedError::new_err("PyTorch cannot run a region")),
        Arg::Tensor(_) | Arg::Scalar(_) | Arg::List(_) => Err(BrokenIr("an argument is no constant".into()).raise()),
    }
}

/// The exception that eager raises for errors of this kind.
pub fn exception(kind: ErrorKind, message: String) -> PyErr {
    match kind {
        ErrorKind::Runtime => PyRuntimeError::new_err(message),
        ErrorKind::Index => PyIndexError::new_err(message),
        ErrorKind::Value => PyValueError::new_err(message),
        ErrorKind::ZeroDivision => PyZeroDivisionError::new_err(message),
        ErrorKind::Overflow => PyOverflowError::new_err(message),
    }
}

/// An error of ours that has a Python exception: `result.map_err(Raise::raise)?`.
pub trait Raise {
    fn raise(self) -> PyErr;
}

impl Raise for BrokenIr {
    fn raise(self) -> PyErr {
        InternalError::new_err(self.to_string())
    }
}

impl Raise for ScalarError {
    fn raise(self) -> PyErr {
        exception(self.kind(), self.to_string())
    }
}

impl Raise for CompileError {
    fn raise(self) -> PyErr {
        match self {
            Self::Refused { kind, .. } => exception(kind, self.to_string()),
            Self::Unsupported { .. } => Unsupported::new_err(self.to_string()),
            Self::Broken(broken) => broken.raise(),
        }
    }
}

impl Raise for RunError {
    fn raise(self) -> PyErr {
        match self {
            Self::Broken(broken) => broken.raise(),
            other => exception(other.kind(), other.to_string()),
        }
    }
}

/// Runs `work` and turns a panic into an [`InternalError`]. PyO3's own exception for one escapes `except Exception`.
pub fn catch_panic<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(BrokenIr(message.unwrap_or("a panic").to_owned()).raise())
    })
}
