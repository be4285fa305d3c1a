//! Tells whether a layer's Python state is like that of the layer which Dynamo has traced.
//!
//! A `Likeness` describes a tree of objects: constants by value, tensors by type and layout, containers and plain
//! instances by their contents, and all else by identity. It decides at capture which layers share a trace, and then
//! guards them on every call. It keeps no layer alive.

use std::collections::HashSet;

use firesteel_ir::{DType, Device};
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyDict, PyFloat, PyFrozenSet, PyFunction, PyInt, PyList, PySet, PyString, PyTuple,
    PyWeakrefMethods, PyWeakrefReference,
};
use pyo3::{ffi, intern};

use crate::host::TensorRef;

type Object<'py> = Bound<'py, PyAny>;

/// Deeper state is compared by identity.
const MAX_DEPTH: usize = 64;
/// Dynamo leaves notes with this prefix on the tensors that it has seen.
const DYNAMO_NOTE: &str = "_dynamo_";

enum Identity {
    Weak(Py<PyWeakrefReference>),
    /// An object that refers to no other.
    Strong(Py<PyAny>),
    /// One that could be told from others only by keeping it, and all that it holds.
    Lost,
}

impl Identity {
    fn of(object: &Object<'_>) -> Self {
        match PyWeakrefReference::new(object) {
            Ok(reference) => Self::Weak(reference.unbind()),
            // SAFETY: it is a live object, and we hold the GIL.
            Err(_) if unsafe { ffi::PyObject_GC_IsTracked(object.as_ptr()) } == 0 => Self::Strong(keep(object)),
            Err(_) => Self::Lost,
        }
    }

    fn is(&self, object: &Object<'_>) -> bool {
        match self {
            Self::Weak(reference) => reference.bind(object.py()).upgrade().is_some_and(|own| own.is(object)),
            Self::Strong(own) => own.is(object),
            Self::Lost => false,
        }
    }
}

struct TensorType {
    dtype: DType,
    device: Option<Device>,
    sizes: Vec<i64>,
    strides: Vec<i64>,
    requires_grad: bool,
}

impl TensorType {
    fn plain<'a>(object: &'a Object<'_>) -> Option<TensorRef<'a>> {
        TensorRef::of(object).filter(|it| it.is_ordinary() && !it.is_conj() && !it.is_neg())
    }

    fn of(object: &Object<'_>) -> Option<Self> {
        Self::plain(object).map(|it| Self {
            dtype: it.dtype(),
            device: it.device(),
            sizes: it.sizes().to_vec(),
            strides: it.strides().to_vec(),
            requires_grad: it.requires_grad(),
        })
    }

    fn fits(&self, object: &Object<'_>) -> bool {
        Self::plain(object).is_some_and(|it| {
            (it.dtype(), it.device(), it.requires_grad()) == (self.dtype, self.device, self.requires_grad)
                && (it.sizes(), it.strides()) == (&self.sizes[..], &self.strides[..])
        })
    }
}

type Entries = Vec<(Py<PyAny>, State)>;

enum State {
    /// An attribute that the trace has not read.
    Unread,
    Equal(Py<PyAny>),
    Same(Identity),
    /// An object of this class, which is one of the layer's parts.
    Part(Identity, Contents),
}

enum Contents {
    Tensor(TensorType, Entries),
    Attributes(Entries),
    Items(Entries),
    Sequence(Vec<State>),
    Set(Py<PyAny>),
    /// A function without a closure or defaults, by its code and the address of its globals.
    Function(Identity, usize),
    /// A `functools.partial`, by its function, its arguments and its keywords.
    Partial(Box<State>),
}

fn keep(object: &Object<'_>) -> Py<PyAny> {
    object.clone().unbind()
}

fn is_constant(value: &Object<'_>) -> bool {
    value.is_none()
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBool>()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBytes>()
}

fn is_equal(value: &Object<'_>, own: &Py<PyAny>) -> bool {
    let own = own.bind(value.py());
    if value.is(own) {
        return true;
    }
    match (value.cast_exact::<PyFloat>(), own.cast_exact::<PyFloat>()) {
        (Ok(a), Ok(b)) => a.value().to_bits() == b.value().to_bits(),
        _ => value.get_type().is(own.get_type()) && value.eq(own).unwrap_or(false),
    }
}

/// An instance's dict, without asking its class's `__getattribute__`.
fn attributes<'py>(object: &Object<'py>) -> PyResult<Bound<'py, PyDict>> {
    // SAFETY: it is a live object, and the function gives a new reference, or null with an exception set.
    let dict = unsafe {
        Bound::from_owned_ptr_or_err(object.py(), ffi::PyObject_GenericGetDict(object.as_ptr(), std::ptr::null_mut()))
    }?;
    Ok(dict.cast_into()?)
}

fn tensor_attributes<'py>(tensor: &Object<'py>) -> PyResult<impl Iterator<Item = (Object<'py>, Object<'py>)>> {
    let is_note = |key: &Object<'_>| {
        key.cast::<PyString>().is_ok_and(|key| key.to_str().is_ok_and(|it| it.starts_with(DYNAMO_NOTE)))
    };
    Ok(attributes(tensor)?.into_iter().filter(move |(key, _)| !is_note(key)))
}

/// In order, which an `OrderedDict` keeps apart from its table.
fn items<'py>(dict: &Bound<'py, PyDict>) -> PyResult<Vec<(Object<'py>, Object<'py>)>> {
    if dict.is_empty() || dict.is_exact_instance_of::<PyDict>() {
        return Ok(dict.iter().collect());
    }
    dict.call_method0(intern!(dict.py(), "items"))?.try_iter()?.map(|item| item?.extract()).collect()
}

/// The code and the address of the globals, if those are all there is to `function`.
fn bare_function<'py>(function: &Object<'py>) -> PyResult<Option<(Object<'py>, usize)>> {
    let py = function.py();
    for name in [intern!(py, "__closure__"), intern!(py, "__defaults__"), intern!(py, "__kwdefaults__")] {
        if !function.getattr(name)?.is_none() {
            return Ok(None);
        }
    }
    let globals = function.getattr(intern!(py, "__globals__"))?.as_ptr().addr();
    let code = function.getattr(intern!(py, "__code__"))?;
    Ok(attributes(function)?.is_empty().then_some((code, globals)))
}

fn partial_fields<'py>(partial: &Object<'py>) -> PyResult<Object<'py>> {
    let py = partial.py();
    let [function, args, keywords] = [intern!(py, "func"), intern!(py, "args"), intern!(py, "keywords")];
    let fields = [partial.getattr(function)?, partial.getattr(args)?, partial.getattr(keywords)?];
    Ok(PyTuple::new(py, fields)?.into_any())
}

struct Describer<'py> {
    names: HashSet<String>,
    shared: HashSet<usize>,
    /// Names the kind of a class's instances: "tensor", "instance", "dict", "sequence", "partial", "value" or none.
    kind_of: Object<'py>,
    enclosing: Vec<usize>,
}

impl<'py> Describer<'py> {
    /// `is_shared` holds within a container that the trace may have reached by another way than through the layer.
    fn state(&mut self, value: &Object<'py>, is_shared: bool) -> PyResult<State> {
        if is_constant(value) {
            return Ok(State::Equal(keep(value)));
        }
        let (address, class) = (value.as_ptr().addr(), value.get_type());
        let kind: String = self.kind_of.call1((&class,))?.extract()?;
        if kind == "value" {
            return Ok(State::Equal(keep(value)));
        }
        if self.enclosing.len() == MAX_DEPTH || self.enclosing.contains(&address) {
            return Ok(State::Same(Identity::of(value)));
        }
        self.enclosing.push(address);
        let contents = self.contents(value, &kind, is_shared || self.shared.contains(&address))?;
        self.enclosing.pop();
        Ok(match contents {
            Some(contents) => State::Part(Identity::of(&class), contents),
            None => State::Same(Identity::of(value)),
        })
    }

    fn contents(&mut self, value: &Object<'py>, kind: &str, is_shared: bool) -> PyResult<Option<Contents>> {
        Ok(match kind {
            "sequence" => {
                let states = value.try_iter()?.map(|item| self.state(&item?, is_shared));
                Some(Contents::Sequence(states.collect::<PyResult<_>>()?))
            }
            "dict" if value.cast::<PyDict>()?.keys().iter().all(|key| is_constant(&key)) => {
                let entry = |(key, item)| Ok((keep(&key), self.state(&item, is_shared)?));
                Some(Contents::Items(items(value.cast()?)?.into_iter().map(entry).collect::<PyResult<_>>()?))
            }
            _ if value.is_exact_instance_of::<PySet>() || value.is_exact_instance_of::<PyFrozenSet>() => {
                let members = value.try_iter()?.collect::<PyResult<Vec<_>>>()?;
                let copy = value.call_method0(intern!(value.py(), "copy"))?;
                members.iter().all(is_constant).then(|| Contents::Set(copy.unbind()))
            }
            _ if is_shared => None,
            "partial" => Some(Contents::Partial(Box::new(self.state(&partial_fields(value)?, false)?))),
            "instance" => Some(Contents::Attributes(self.read_among(attributes(value)?.into_iter())?)),
            "tensor" => match TensorType::of(value) {
                Some(ty) => Some(Contents::Tensor(ty, self.read_among(tensor_attributes(value)?)?)),
                None => None,
            },
            _ if value.is_exact_instance_of::<PyFunction>() => {
                bare_function(value)?.map(|(code, globals)| Contents::Function(Identity::of(&code), globals))
            }
            _ => None,
        })
    }

    fn read_among(&mut self, attributes: impl Iterator<Item = (Object<'py>, Object<'py>)>) -> PyResult<Entries> {
        let entry = |(name, value): (Object<'py>, Object<'py>)| {
            let is_read = name.extract::<&str>().map_or(true, |name| self.names.contains(name));
            Ok((name.unbind(), if is_read { self.state(&value, false)? } else { State::Unread }))
        };
        attributes.map(entry).collect()
    }
}

impl State {
    /// `found` is shown each part, in an order that is the same for all layers that fit.
    fn fits<'py>(&self, value: &Object<'py>, found: &mut dyn FnMut(&Object<'py>)) -> PyResult<bool> {
        match self {
            Self::Unread => Ok(true),
            Self::Equal(own) => Ok(is_equal(value, own)),
            Self::Same(own) => Ok(own.is(value)),
            Self::Part(class, contents) => {
                found(value);
                Ok(class.is(&value.get_type()) && contents.fit(value, found)?)
            }
        }
    }
}

impl Contents {
    fn fit<'py>(&self, value: &Object<'py>, found: &mut dyn FnMut(&Object<'py>)) -> PyResult<bool> {
        match self {
            Self::Tensor(ty, entries) => Ok(ty.fits(value) && entries_fit(entries, tensor_attributes(value)?, found)?),
            Self::Attributes(entries) => entries_fit(entries, attributes(value)?.into_iter(), found),
            Self::Items(entries) => entries_fit(entries, items(value.cast()?)?.into_iter(), found),
            Self::Sequence(states) => {
                if value.len()? != states.len() {
                    return Ok(false);
                }
                for (state, item) in states.iter().zip(value.try_iter()?) {
                    if !state.fits(&item?, found)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::Partial(fields) => fields.fits(&partial_fields(value)?, found),
            Self::Set(own) => value.eq(own),
            Self::Function(code, globals) => {
                Ok(bare_function(value)?.is_some_and(|other| code.is(&other.0) && other.1 == *globals))
            }
        }
    }
}

fn entries_fit<'py>(
    entries: &Entries,
    mut given: impl Iterator<Item = (Object<'py>, Object<'py>)>,
    found: &mut dyn FnMut(&Object<'py>),
) -> PyResult<bool> {
    for (own_key, state) in entries {
        let Some((key, value)) = given.next() else { return Ok(false) };
        if !(is_equal(&key, own_key) && state.fits(&value, found)?) {
            return Ok(false);
        }
    }
    Ok(given.next().is_none())
}

#[pyclass(frozen, module = "firesteel._core")]
struct Likeness(State);

#[pymethods]
impl Likeness {
    /// Of attributes, only those with the given `names` count. The objects with the ids in `shared` go by identity.
    #[new]
    fn new<'py>(
        layer: &Object<'py>,
        names: HashSet<String>,
        shared: HashSet<usize>,
        kind_of: Object<'py>,
    ) -> PyResult<Self> {
        Describer { names, shared, kind_of, enclosing: Vec::new() }.state(layer, false).map(Self)
    }

    /// The objects that `layer` has of its own, if it is like the first.
    fn parts<'py>(&self, layer: &Object<'py>) -> PyResult<Option<Bound<'py, PyList>>> {
        let mut parts = Vec::new();
        let fits = self.0.fits(layer, &mut |part| parts.push(part.clone()))?;
        fits.then(|| PyList::new(layer.py(), parts)).transpose()
    }

    #[pyo3(signature = (*layers))]
    fn holds_for(&self, layers: &Bound<'_, PyTuple>) -> PyResult<bool> {
        for layer in layers {
            if !self.0.fits(&layer, &mut |_| ())? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Likeness>()
}
