//! Arguments and results between Python and the recorder, and its questions about fake tensors and symbolic numbers.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use firesteel_ir::{Arg, BrokenIr, DType, Element, Scalar, ScalarKind};
use firesteel_record::{
    Category, Fake, FakeTensor, History, HostResult, Number, Symbolic, SymbolicNumber, Type, Value,
};
use num_bigint::BigInt;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::convert::{
    Object, Raise, Unsupported, compat, constant_to_py, device_from_py, dtype_from_py, each, element_to_py,
    host_object_from_py,
};
use crate::host::TensorRef;

pub fn value_from_py(object: &Object<'_>) -> PyResult<Value<Fake>> {
    if TensorRef::of(object).is_some() {
        return Ok(Value::Tensor(fake_from_py(object)));
    } else if object.is_none() {
        return Ok(Value::NONE);
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        return values_from_py(object).map(Value::List);
    } else if let Some(number) = number_from_py(object)? {
        return Ok(Value::Number(number));
    }
    Ok(Value::Other(match object.get_type().name()?.extract()? {
        "dtype" => Arg::DType(dtype_from_py(object)?),
        "device" if let Some(device) = device_from_py(object)? => Arg::Device(device),
        "layout" | "memory_format" => Arg::Named(object.str()?.extract::<&str>()?.trim_start_matches("torch.").into()),
        "UntypedStorage" => return Err(Unsupported::new_err("operators on storages are not compiled")),
        _ if let Ok(number) = object.cast_exact::<PyComplex>() => {
            Arg::Complex([number.real(), number.imag()].map(|part| Element::float(DType::F64, part)))
        }
        _ if object.is_instance_of::<PyString>() => Arg::Str(object.extract::<&str>()?.into()),
        _ => Arg::Host(host_object_from_py(object)),
    }))
}

pub fn values_from_py(objects: &Object<'_>) -> PyResult<Vec<Value<Fake>>> {
    objects.try_iter()?.map(|object| value_from_py(&object?)).collect()
}

/// `tensor` gives the object for each tensor.
pub fn value_to_py<'py, T>(
    py: Python<'py>,
    value: &Value<T>,
    tensor: &mut impl FnMut(&T) -> PyResult<Object<'py>>,
) -> PyResult<Object<'py>> {
    match value {
        Value::Tensor(own) => tensor(own),
        Value::Number(number) => number_to_py(py, number),
        Value::List(items) => Ok(PyList::new(py, each(items, |item| value_to_py(py, item, tensor))?)?.into_any()),
        Value::Body(_) => Err(BrokenIr("a region has no Python object".into()).raise()),
        Value::Other(constant) => constant_to_py(py, constant),
    }
}

/// A `bool`, a `float`, an `int` that fits in 64 bits, or a symbolic one of those.
pub fn number_from_py(object: &Object<'_>) -> PyResult<Option<Number>> {
    let constant: Scalar = if let Ok(flag) = object.cast::<PyBool>() {
        flag.is_true().into()
    } else if object.is_instance_of::<PyInt>() {
        return Ok(object.extract::<i64>().ok().map(Number::from));
    } else if let Ok(float) = object.cast::<PyFloat>() {
        float.value().into()
    } else {
        return Ok(symbolic_from_py(object)?.map(Number::Symbolic));
    };
    Ok(Some(Number::Constant(constant)))
}

pub fn symbolic_from_py(object: &Object<'_>) -> PyResult<Option<Symbolic>> {
    let kind = match object.get_type().name()?.extract()? {
        "SymInt" => ScalarKind::Int,
        "SymFloat" => ScalarKind::Float,
        "SymBool" => ScalarKind::Bool,
        _ => return Ok(None),
    };
    Ok(Some(Arc::new(SymNumber(Held(object.clone().unbind()), kind))))
}

pub fn number_to_py<'py>(py: Python<'py>, number: &Number) -> PyResult<Object<'py>> {
    match number {
        Number::Constant(scalar) if let Some(element) = scalar.as_const() => element_to_py(py, element),
        Number::Symbolic(symbolic) => Ok(symbolic_to_py(py, symbolic)),
        _ => Err(BrokenIr("a formula has no Python object".into()).raise()),
    }
}

pub fn symbolic_to_py<'py>(py: Python<'py>, symbolic: &Symbolic) -> Object<'py> {
    let SymNumber(held, _) = (&**symbolic as &dyn Any).downcast_ref().expect("all symbolic numbers are made here");
    held.0.bind(py).clone()
}

pub fn fake_from_py(tensor: &Object<'_>) -> Fake {
    Rc::new(Held(tensor.clone().unbind()))
}

pub fn fake_to_py<'py>(py: Python<'py>, fake: &Fake) -> Object<'py> {
    let Held(tensor) = (&**fake as &dyn Any).downcast_ref().expect("all fakes are made here");
    tensor.bind(py).clone()
}

struct Held(Py<PyAny>);

impl Held {
    fn ask<T>(&self, question: impl FnOnce(Python<'_>, &Object<'_>) -> PyResult<T>) -> HostResult<T> {
        Ok(Python::attach(|py| question(py, self.0.bind(py)))?)
    }
}

fn marks<'py>(tensor: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
    Ok(tensor.getattr(intern!(tensor.py(), "__dict__"))?.cast_into()?)
}

fn is_strided(tensor: &Object<'_>) -> PyResult<bool> {
    static STRIDED: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    Ok(tensor.getattr(intern!(tensor.py(), "layout"))?.is(STRIDED.import(tensor.py(), "torch", "strided")?))
}

fn size_from_py(size: &Object<'_>) -> PyResult<Number> {
    number_from_py(size)?.ok_or_else(|| BrokenIr(format!("the size {size} is no number")).raise())
}

fn type_of(py: Python<'_>, tensor: &Object<'_>) -> PyResult<Type> {
    if tensor.getattr(intern!(py, "is_nested"))?.is_truthy()?
        || tensor.getattr(intern!(py, "is_quantized"))?.is_truthy()?
    {
        return Err(Unsupported::new_err("nested and quantized tensors are not compiled"));
    }
    let (torch_dtype, device) = (tensor.getattr(intern!(py, "dtype"))?, tensor.getattr(intern!(py, "device"))?);
    let unknown = || Unsupported::new_err(format!("firesteel has no kernels for the device {device}"));
    let (dtype, device) = (dtype_from_py(&torch_dtype)?, device_from_py(&device)?.ok_or_else(unknown)?);
    let is = |kind: &str| PyResult::Ok(dtype.is_foreign() && torch_dtype.getattr(kind)?.is_truthy()?);
    let category = match dtype {
        DType::Bool => Category::Bool,
        _ if dtype.is_float() || is("is_floating_point")? => Category::Float,
        _ if is("is_complex")? => Category::Complex,
        _ => Category::Integer,
    };
    let numbers = |tuple: Object<'_>| each(tuple.cast_into::<PyTuple>()?, |size| size_from_py(&size));
    let sizes = numbers(tensor.getattr(intern!(py, "shape"))?)?;
    if !is_strided(tensor)? {
        return Ok(Type { dtype, category, device, sizes, strides: Vec::new(), offset: 0.into(), opaque: true });
    }
    let strides = numbers(tensor.call_method0(intern!(py, "stride"))?)?;
    let offset = size_from_py(&tensor.call_method0(intern!(py, "storage_offset"))?)?;
    Ok(Type { dtype, category, device, sizes, strides, offset, opaque: false })
}

impl FakeTensor for Held {
    fn identity(&self) -> usize {
        self.0.as_ptr().addr()
    }

    fn mark(&self, key: &str) -> HostResult<Option<usize>> {
        self.ask(|_, tensor| marks(tensor)?.get_item(key)?.map(|mark| mark.extract()).transpose())
    }

    fn set_mark(&self, key: &str, mark: usize) -> HostResult<()> {
        self.ask(|_, tensor| marks(tensor)?.set_item(key, mark))
    }

    fn ty(&self) -> HostResult<Type> {
        self.ask(type_of)
    }

    fn device_kind(&self) -> HostResult<String> {
        self.ask(|_, tensor| tensor.getattr("device")?.getattr("type")?.extract())
    }

    fn storage(&self) -> HostResult<Option<usize>> {
        self.ask(|py, it| is_strided(it)?.then(|| compat!(py, "storage_id").call1((it,))?.extract()).transpose())
    }

    fn offset(&self) -> HostResult<Option<Number>> {
        self.ask(|py, it| {
            is_strided(it)?.then(|| size_from_py(&it.call_method0(intern!(py, "storage_offset"))?)).transpose()
        })
    }

    fn has_more_elements_than(&self, count: i64) -> HostResult<bool> {
        self.ask(|_, tensor| tensor.call_method0("numel")?.gt(count))
    }

    fn is_contiguous(&self) -> HostResult<bool> {
        self.ask(|_, tensor| tensor.call_method0("is_contiguous")?.is_truthy())
    }

    fn empty_like(&self) -> HostResult<Fake> {
        self.ask(|py, tensor| Ok(fake_from_py(&py.import("torch")?.call_method1("empty_like", (tensor,))?)))
    }

    fn requires_grad(&self) -> bool {
        Python::attach(|py| TensorRef::of(self.0.bind(py)).is_some_and(TensorRef::requires_grad))
    }

    fn history(&self) -> HostResult<History> {
        Ok(match self.ask(|py, tensor| compat!(py, "comes_from_function").call1((tensor,))?.extract())? {
            None => History::None,
            Some(false) => History::Operator,
            Some(true) => History::Function,
        })
    }

    fn has_hooks(&self) -> HostResult<bool> {
        self.ask(|py, tensor| compat!(py, "hooks_of").call1((tensor,))?.is_truthy())
    }

    fn version(&self) -> usize {
        Python::attach(|py| TensorRef::of(self.0.bind(py)).map_or(0, |tensor| tensor.version() as usize))
    }

    fn is_view(&self) -> HostResult<bool> {
        self.ask(|py, tensor| Ok(!compat!(py, "base_of").call1((tensor,))?.is_none()))
    }

    fn has_own_history(&self) -> HostResult<bool> {
        self.ask(|py, tensor| compat!(py, "has_own_history").call1((tensor,))?.is_truthy())
    }

    fn is_spoiled_view(&self) -> HostResult<bool> {
        self.ask(|py, tensor| compat!(py, "is_spoiled_view").call1((tensor,))?.is_truthy())
    }

    fn node_name(&self) -> HostResult<String> {
        self.ask(|_, tensor| tensor.getattr("grad_fn")?.call_method0("name")?.extract())
    }
}

struct SymNumber(Held, ScalarKind);

impl SymbolicNumber for SymNumber {
    fn kind(&self) -> ScalarKind {
        self.1
    }

    fn identity(&self) -> HostResult<usize> {
        self.0.ask(|py, number| compat!(py, "identity").call1((number,))?.extract())
    }

    fn hint(&self) -> HostResult<Option<Scalar>> {
        self.0.ask(|py, number| {
            let hint = compat!(py, "hint").call1((number,))?;
            Ok(Some(match self.1 {
                _ if hint.is_none() => return Ok(None),
                ScalarKind::Bool => hint.is_truthy()?.into(),
                ScalarKind::Int => Scalar::from(&hint.extract::<BigInt>()?),
                ScalarKind::Float => hint.extract::<f64>()?.into(),
            }))
        })
    }

    fn gives_its_hint(&self) -> HostResult<bool> {
        self.0.ask(|py, number| compat!(py, "gives_its_hint").call1((number,))?.is_truthy())
    }

    fn equals(&self, other: &Number) -> HostResult<bool> {
        self.0.ask(|py, number| number.eq(number_to_py(py, other)?))
    }

    fn specialize(&self) -> HostResult<i64> {
        self.0.ask(|_, number| number.extract())
    }
}
