//! The nesting of a model's arguments and results, between Python's objects and a [`Tree`].

use firesteel_model::{Argument, Constant, Key, Tree};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple};

use crate::convert::{Object, Unsupported, each};
use crate::host::TensorRef;

const STRUCTURES: &str = "firesteel._export.structures";
/// The JSON of a deeper tree could not be read back.
const MOST_DEPTH: usize = 24;

/// A tree, on its way from the recording to the model.
#[pyclass(frozen, from_py_object, module = "firesteel._core")]
#[derive(Clone)]
pub struct Structure(pub Tree);

/// The structure of `value`, and its tensors and symbolic numbers in order.
#[pyfunction]
pub fn structure_of<'py>(value: &Object<'py>) -> PyResult<(Structure, Vec<Object<'py>>)> {
    let mut leaves = Vec::new();
    Ok((Structure(describe(value, 0, &mut leaves)?), leaves))
}

fn describe<'py>(value: &Object<'py>, depth: usize, leaves: &mut Vec<Object<'py>>) -> PyResult<Tree> {
    let (class, is_tensor) = (value.get_type().name()?.to_string(), TensorRef::of(value).is_some());
    if is_tensor || matches!(&*class, "SymInt" | "SymFloat" | "SymBool") {
        leaves.push(value.clone());
        return Ok(if is_tensor { Tree::Tensor } else { Tree::Number });
    } else if let Some(constant) = constant_of(value) {
        return Ok(Tree::Constant(constant));
    } else if depth == MOST_DEPTH {
        return Err(Unsupported::new_err(format!("a value is nested more than {MOST_DEPTH} deep")));
    }
    let refusal = || Unsupported::new_err(format!("an exported model can neither take nor give a {class}"));
    let (kind, items) = items_of(value)?.ok_or_else(refusal)?;
    let items = each(items, |(key, item)| Ok((key, describe(&item, depth + 1, leaves)?)))?.into_iter();
    let field = |(key, item): (Key, Tree)| (key.to_string(), item);
    Ok(match kind {
        Kind::Tuple => Tree::Tuple(items.map(|(_, item)| item).collect()),
        Kind::List => Tree::List(items.map(|(_, item)| item).collect()),
        Kind::Dict => Tree::Dict(items.collect()),
        Kind::NamedTuple => Tree::NamedTuple { class, fields: items.map(field).collect() },
        Kind::Record => Tree::Record { class, fields: items.map(field).collect() },
    })
}

fn constant_of(value: &Object<'_>) -> Option<Constant> {
    Some(match value {
        _ if value.is_none() => Constant::None,
        _ if value.is_instance_of::<PyBool>() => Constant::Bool(value.extract().ok()?),
        _ if value.is_instance_of::<PyInt>() => Constant::Int(value.extract().ok()?),
        _ if value.is_instance_of::<PyFloat>() => Constant::float(value.extract().ok()?),
        _ if value.is_instance_of::<PyString>() => Constant::Str(value.extract().ok()?),
        _ => return None,
    })
}

enum Kind {
    Tuple,
    List,
    Dict,
    NamedTuple,
    Record,
}

type Items<'py> = Vec<(Key, Object<'py>)>;

/// `None` unless it is a container.
fn items_of<'py>(value: &Object<'py>) -> PyResult<Option<(Kind, Items<'py>)>> {
    let keyed = |pairs: Object<'py>| {
        let key = |key: Object<'py>| key.extract().map(Key::Int).or_else(|_| key.extract().map(Key::Str));
        each(pairs.extract::<Vec<(Object<'py>, Object<'py>)>>()?, |(name, item)| Ok((key(name)?, item)))
    };
    let numbered = || Ok::<_, PyErr>((0..).map(Key::Int).zip(value.extract::<Vec<Object<'py>>>()?).collect());
    let is_plain = value.is_exact_instance_of::<PyTuple>() || value.is_exact_instance_of::<PyList>();
    let fields = match is_plain || value.is_exact_instance_of::<PyDict>() {
        true => None,
        false => Some(value.py().import(STRUCTURES)?.call_method1("fields_of", (value,))?).filter(|it| !it.is_none()),
    };
    Ok(Some(match fields {
        Some(fields) if value.is_instance_of::<PyTuple>() => (Kind::NamedTuple, keyed(fields)?),
        Some(fields) => (Kind::Record, keyed(fields)?),
        None if value.is_instance_of::<PyTuple>() => (Kind::Tuple, numbered()?),
        None if value.is_instance_of::<PyList>() => (Kind::List, numbered()?),
        None if let Ok(mapping) = value.cast::<PyMapping>() => (Kind::Dict, keyed(mapping.items()?.into_any())?),
        None => return Ok(None),
    }))
}

/// The tensors of a call, in the order of the model's inputs.
pub fn bind<'py>(
    arguments: &[Argument],
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Vec<Object<'py>>> {
    let refuse = |problem: String| {
        let spell = |it: &Argument| if it.positional { it.name.clone() } else { format!("{}=", it.name) };
        let names: Vec<_> = arguments.iter().map(spell).collect();
        Err(PyTypeError::new_err(format!("{problem}: the model takes ({})", names.join(", "))))
    };
    if args.len() > arguments.iter().take_while(|argument| argument.positional).count() {
        return refuse(format!("{} positional arguments are too many", args.len()));
    }
    let mut given: Vec<Option<Object<'py>>> = args.iter().map(Some).collect();
    given.resize(arguments.len(), None);
    for (name, value) in kwargs.into_iter().flatten() {
        let name: &str = name.extract()?;
        match arguments.iter().position(|argument| argument.name == name) {
            Some(at) if given[at].replace(value).is_none() => {}
            Some(_) => return refuse(format!("{name} is given twice")),
            None => return refuse(format!("there is no argument {name}")),
        }
    }
    let mut tensors = Vec::new();
    for (Argument { name, value: tree, .. }, value) in arguments.iter().zip(given) {
        match value {
            Some(value) => gather(tree, &value, name, &mut tensors)?,
            None if tree.leaves() == 0 => {}
            None => return refuse(format!("{name} is missing")),
        }
    }
    Ok(tensors)
}

fn gather<'py>(tree: &Tree, value: &Object<'py>, name: &str, tensors: &mut Vec<Object<'py>>) -> PyResult<()> {
    match tree {
        Tree::Tensor | Tree::Number => tensors.push(value.clone()),
        Tree::Constant(fixed) if constant_of(value).as_ref() == Some(fixed) => {}
        Tree::Constant(fixed) => {
            let (given, fixed) = (value.repr()?, constant_to_py(value.py(), fixed)?.repr()?);
            return Err(PyValueError::new_err(format!("{name} is {given}, and the model was exported for {fixed}")));
        }
        _ => {
            let (wanted, given) = (tree.children(), items_of(value)?.map(|(_, items)| items));
            let misfit = || {
                let keys: Vec<_> = wanted.iter().map(|(key, _)| key.to_string()).collect();
                PyTypeError::new_err(format!("{name} must have just the items ({}), as at export", keys.join(", ")))
            };
            let given = given.filter(|given| given.len() == wanted.len()).ok_or_else(misfit)?;
            for (at, (key, child)) in wanted.iter().enumerate() {
                let (_, item) = given[at..].iter().chain(&given).find(|item| item.0 == *key).ok_or_else(misfit)?;
                gather(child, item, &format!("{name}.{key}"), tensors)?;
            }
        }
    }
    Ok(())
}

/// The results of a call, with the next of `outputs` for each leaf.
pub fn build<'py>(
    py: Python<'py>,
    tree: &Tree,
    outputs: &mut dyn Iterator<Item = Object<'py>>,
) -> PyResult<Object<'py>> {
    let mut next = || outputs.next().expect("the model has an output for each leaf");
    let maker = match tree {
        Tree::Tensor => return Ok(next()),
        Tree::Number => return next().call_method0("item"),
        Tree::Constant(constant) => return constant_to_py(py, constant),
        Tree::Tuple(items) => {
            return PyTuple::new(py, each(items, |it| build(py, it, outputs))?)?.into_bound_py_any(py);
        }
        Tree::List(items) => return each(items, |it| build(py, it, outputs))?.into_bound_py_any(py),
        Tree::Dict(_) => None,
        Tree::NamedTuple { class, .. } => Some(("named_tuple", class)),
        Tree::Record { class, .. } => Some(("Record", class)),
    };
    let items = PyDict::new(py);
    for (key, child) in tree.children() {
        match key {
            Key::Int(key) => items.set_item(key, build(py, child, outputs)?)?,
            Key::Str(key) => items.set_item(key, build(py, child, outputs)?)?,
        }
    }
    match maker {
        Some((maker, class)) => py.import(STRUCTURES)?.call_method1(maker, (class, items)),
        None => Ok(items.into_any()),
    }
}

fn constant_to_py<'py>(py: Python<'py>, constant: &Constant) -> PyResult<Object<'py>> {
    match constant {
        Constant::None => Ok(py.None().into_bound(py)),
        Constant::Bool(value) => value.into_bound_py_any(py),
        Constant::Int(value) => value.into_bound_py_any(py),
        Constant::Float(digits) => py.get_type::<PyFloat>().call1((digits,)),
        Constant::Str(text) => text.into_bound_py_any(py),
    }
}
