//! The ends of a call through libtorch's dispatcher that lie in Python. Torch's own code serves both, so that they are
//! eager's: it boxes a sample of each argument when a program is loaded, and it raises C++'s warnings and exceptions.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use firesteel_ir::Call;
use firesteel_libtorch::dispatcher::{self, BoxedCall, Exception, Samples, Signature, Value, catch};
use firesteel_libtorch::{Incompatible, TensorRef, function};
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, ffi};

use super::Operator;
use super::probes::helpers;
use crate::convert::Raise;

/// A `c10::TypePtr` that owns nothing.
type TypePtr = [*const c_void; 2];
/// Room for a `torch::PyWarningHandler`, which takes six words.
type WarningHandler = MaybeUninit<[usize; 16]>;

struct Converter {
    /// The last argument is an `optional<int32_t>`: the length to which a single number is repeated for a list.
    to_value: unsafe extern "C-unwind" fn(*mut Value, *mut ffi::PyObject, &TypePtr, u64),
    allow_numbers: unsafe extern "C" fn(*mut bool, bool),
    restore_numbers: unsafe extern "C" fn(*mut bool),
    collect_warnings: unsafe extern "C" fn(*mut WarningHandler),
    /// Takes the GIL if there are any, and throws if a filter makes one an error.
    issue_warnings: unsafe extern "C-unwind" fn(*mut WarningHandler),
    translate: unsafe extern "C-unwind" fn(&Exception),
    /// The sample of every operand.
    tensor: Py<PyAny>,
}

static CONVERTER: OnceLock<Converter> = OnceLock::new();

/// Its type, the length of a list that one number may stand for, and its default.
type Parameter<'py> = (Bound<'py, PyAny>, Option<u32>, Bound<'py, PyAny>);

/// With a torch or a processor that the dispatcher's route does not know, every call goes through Python.
pub(super) fn load(tensor: &Bound<'_, PyAny>) {
    if dispatcher::IS_PORTED {
        match Converter::find(tensor) {
            Ok(converter) => drop(CONVERTER.set(converter)),
            Err(error) => tracing::warn!(%error, "library calls go through Python"),
        }
    }
}

pub(super) fn prepare<T>(py: Python<'_>, operator: &Operator, call: &Call<T>) -> PyResult<Option<BoxedCall>> {
    let Some(converter) = CONVERTER.get().filter(|_| call.op.is_aten() || call.op.is_collective()) else {
        return Ok(None);
    };
    let (name, overload, parameters): (String, String, Vec<Parameter<'_>>) =
        helpers(py)?.call_method1("parameters", (call.op.name(),))?.extract()?;
    let given = operator.samples(converter.tensor.bind(py))?;
    let mut samples = Vec::new();
    for (position, (ty, length, default)) in parameters.iter().enumerate() {
        // The binding refuses the same argument, and with eager's words.
        let Ok(sample) = catch(|| converter.convert(given.get(position).unwrap_or(default), ty, *length)) else {
            drop(PyErr::take(py));
            break;
        };
        samples.push(sample);
    }
    let is_whole = samples.len() == parameters.len();
    let signature = Signature { name: &name, overload: &overload, samples, returns_operand: &operator.returns_operand };
    let boxed = if is_whole { BoxedCall::new(call, signature) } else { None };
    if boxed.is_none() {
        tracing::debug!(operator = call.op.name(), "a library call goes through Python");
    }
    Ok(boxed)
}

/// Runs `work` and then passes its C++ warnings to Python. Only a warning needs the GIL.
pub(super) fn with_warnings<T>(work: impl FnOnce() -> T) -> Result<T, Exception> {
    let (converter, mut handler) = (converter(), WarningHandler::uninit());
    // SAFETY: the handler stays in place until its destructor has run.
    unsafe { (converter.collect_warnings)(&mut handler) };
    let result = catch(work);
    // SAFETY: as above.
    let issued = catch(|| unsafe { (converter.issue_warnings)(&mut handler) });
    result.and_then(|value| issued.map(|()| value))
}

/// The exception that eager raises for it.
pub(super) fn translate(py: Python<'_>, exception: &Exception) -> PyErr {
    // SAFETY: we hold the GIL. An exception of an unknown class is thrown again, and leaves Python's error unset.
    drop(catch(|| unsafe { (converter().translate)(exception) }));
    PyErr::fetch(py)
}

fn converter() -> &'static Converter {
    CONVERTER.get().expect("no call is boxed without it")
}

impl Converter {
    fn find(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        // SAFETY: these are the signatures that torch's headers give the symbols.
        let find = || unsafe {
            let any_type: unsafe extern "C" fn() -> *const c_void = function(c"_ZN3c107AnyType3getEv")?;
            let converter = Self {
                to_value: function(
                    c"_ZN5torch3jit8toIValueEN8pybind116handleERKN3c104Type24SingletonOrSharedTypePtrIS4_EESt8optionalIiE",
                )?,
                allow_numbers: function(c"_ZN5torch3jit29ToIValueAllowNumbersAsTensorsC1Eb")?,
                restore_numbers: function(c"_ZN5torch3jit29ToIValueAllowNumbersAsTensorsD1Ev")?,
                collect_warnings: function(c"_ZN5torch16PyWarningHandlerC1Ev")?,
                issue_warnings: function(c"_ZN5torch16PyWarningHandlerD1Ev")?,
                translate: function(c"_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE")?,
                tensor: tensor.clone().unbind(),
            };
            Ok((converter, any_type()))
        };
        let (converter, any_type) = find().map_err(Incompatible::raise)?;
        let torch = py.import("torch")?;
        let any = torch.getattr("AnyType")?.call_method0("get")?;
        if type_in(&any) != any_type {
            return Err(Incompatible("its type objects have an unknown layout".into()).raise());
        }
        let boxed = |object: Bound<'_, PyAny>| converter.convert(&object, &any, None);
        let (int, float) = (Samples::INT.into_bound_py_any(py)?, Samples::FLOAT.into_bound_py_any(py)?);
        let complex = pyo3::types::PyComplex::from_doubles(py, 0.0, 1.0).into_any();
        let samples = Samples {
            none: boxed(py.None().into_bound(py)),
            numbers: [int, float, true.into_bound_py_any(py)?].map(boxed),
            device: boxed(tensor.getattr("device")?),
            tensor: (boxed(tensor.clone()), TensorRef::of(tensor).expect("the probe is a tensor")),
            list: boxed([Samples::INT; 2].into_bound_py_any(py)?),
            objects: ["text".into_bound_py_any(py)?, complex, torch.getattr("default_generator")?].map(boxed).into(),
        };
        dispatcher::load(samples).map_err(Raise::raise)?;
        Ok(converter)
    }

    /// Throws if `object` is not of the type. A number for a tensor becomes a wrapped number, as in C++.
    fn convert(&self, object: &Bound<'_, PyAny>, ty: &Bound<'_, PyAny>, length: Option<u32>) -> Value {
        struct Restore<'c>(&'c Converter, bool);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                // SAFETY: `allow_numbers` has stored the setting that it replaced.
                unsafe { (self.0.restore_numbers)(&mut self.1) }
            }
        }
        let (mut restore, mut value) = (Restore(self, false), MaybeUninit::uninit());
        let length = length.map_or(0, |length| u64::from(length) | 1 << 32);
        // SAFETY: we hold the GIL, `ty` keeps its type alive, and the function stores its result or throws.
        unsafe {
            (self.allow_numbers)(&mut restore.1, true);
            (self.to_value)(value.as_mut_ptr(), object.as_ptr(), &[type_in(ty), std::ptr::null()], length);
            value.assume_init()
        }
    }
}

/// The `c10::Type` in a `torch.Type`.
fn type_in(object: &Bound<'_, PyAny>) -> *const c_void {
    // SAFETY: an object of pybind11 has the address of its C++ value right after its header.
    unsafe { object.as_ptr().add(1).cast::<*const c_void>().read() }
}
