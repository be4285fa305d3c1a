//! What kind of thing a Python object is, and what it holds.

use std::collections::BTreeSet;

use pyo3::create_exception;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyModule, PyType};

use super::bytecode::Reach;
use crate::convert::{Object, Unsupported, compat, each};
use crate::host::TensorRef;

create_exception!(firesteel, NotPlain, Unsupported, "The function reads or changes what a direct trace cannot follow.");

pub enum Kind<'py> {
    /// Nothing that it leads to needs a guard. A tensor's is the compiled function's to make.
    Inert,
    Function,
    /// It is made of these, and cannot be given others.
    Fixed(Vec<Object<'py>>),
    /// A list, a dict, a set or a deque.
    Container,
    Class,
    /// It acts through code that cannot be read.
    Native,
    Instance,
}

/// How far a module's functions and classes are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    None,
    /// Only what they close over is.
    Whole,
    /// It defines torch's layers, which read their own attributes and may call a subclass's methods.
    Layers,
}

/// The module `firesteel.functorch._pure`.
pub struct Rules<'py>(Bound<'py, PyModule>);

impl<'py> Rules<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        py.import("firesteel.functorch._pure").map(Self)
    }

    pub fn get(&self, name: &str) -> PyResult<Object<'py>> {
        self.0.getattr(name)
    }

    pub fn holds(&self, predicate: &str, value: &Object<'py>) -> PyResult<bool> {
        self.0.call_method1(predicate, (value,))?.is_truthy()
    }

    /// Whether it is an instance of the class or the classes with this name.
    pub fn is(&self, classes: &str, value: &Object<'py>) -> PyResult<bool> {
        value.is_instance(&self.get(classes)?)
    }

    pub fn reach(&self, function: &Object<'py>) -> PyResult<Reach> {
        Ok(Reach::of(&self.0.call_method1("disassemble", (function.getattr("__code__")?,))?.extract()?))
    }

    pub fn trust(&self, module: &Object<'py>) -> PyResult<Trust> {
        let name = module.to_string();
        Ok(match name.rsplit_once('.') {
            Some(("torch.nn.modules", file)) if !matches!(file, "module" | "lazy") => Trust::Layers,
            _ if name.starts_with("firesteel.functorch.") || self.get("MODULES")?.contains(&name)? => Trust::Whole,
            _ => Trust::None,
        })
    }

    pub fn kind(&self, value: &Object<'py>) -> PyResult<Kind<'py>> {
        let (py, class) = (value.py(), value.get_type());
        if is_tensor(value) || self.holds("is_pure", value)? {
            return Ok(Kind::Inert);
        } else if class.is(py.import("types")?.getattr("FunctionType")?) {
            return Ok(Kind::Function);
        } else if let Some(parts) = fixed_parts(value)? {
            return Ok(Kind::Fixed(parts));
        } else if let Some(function) = compat!(py, "function_applied_by").call1((value,))?.extract()? {
            return Ok(Kind::Fixed(vec![function]));
        }
        Ok(if self.get("CONTAINERS")?.contains(&class)? {
            Kind::Container
        } else if value.is_instance_of::<PyType>() && value.getattr("__module__")?.ne("builtins")? {
            Kind::Class
        } else if self.is("NATIVE", value)? {
            Kind::Native
        } else if class.hasattr("firesteel_traces")? && !is_layer(value)? {
            Kind::Fixed(vec![value.getattr("firesteel_traces")?])
        } else {
            Kind::Instance
        })
    }
}

/// Where a variable lives.
#[derive(Clone)]
pub enum Scope<'py> {
    Globals(Bound<'py, PyDict>),
    Cell(Object<'py>),
}

impl<'py> Scope<'py> {
    pub fn of_module(module: &Object<'py>) -> PyResult<Self> {
        Ok(Self::Globals(vars(module)?.cast_into()?))
    }

    /// The cells of a function's closure, by the names of their variables.
    pub fn cells(function: &Object<'py>) -> PyResult<Vec<(String, Self)>> {
        let names: Vec<String> = function.getattr("__code__")?.getattr("co_freevars")?.extract()?;
        let cells: Option<Vec<Object<'py>>> = function.getattr("__closure__")?.extract()?;
        Ok(names.into_iter().zip(cells.unwrap_or_default().into_iter().map(Self::Cell)).collect())
    }

    /// `None` if the variable does not exist.
    pub fn get(&self, name: &str) -> PyResult<Option<Object<'py>>> {
        match self {
            Self::Globals(globals) => globals.get_item(name),
            Self::Cell(cell) => Ok(cell.getattr("cell_contents").ok()),
        }
    }

    pub fn holder(&self) -> &Object<'py> {
        match self {
            Self::Globals(globals) => globals.as_any(),
            Self::Cell(cell) => cell,
        }
    }
}

/// What a method, a partial call or a tuple is made of. `None` for an object whose parts can be changed.
pub fn fixed_parts<'py>(value: &Object<'py>) -> PyResult<Option<Vec<Object<'py>>>> {
    let (py, class) = (value.py(), value.get_type());
    let is = |module: &str, name: &str| PyResult::Ok(class.is(py.import(module)?.getattr(name)?));
    let fields: &[&str] = if is("builtins", "tuple")? || is("builtins", "frozenset")? {
        return items(value).map(Some);
    } else if is("types", "MethodType")? {
        &["__func__", "__self__"]
    } else if is("builtins", "staticmethod")? || is("builtins", "classmethod")? {
        &["__func__"]
    } else if is("builtins", "property")?
        || value.is_instance(&py.import("types")?.getattr("DynamicClassAttribute")?)?
    {
        &["fget", "fset", "fdel"]
    } else if is("functools", "partial")? {
        &["func", "args", "keywords"]
    } else {
        return Ok(None);
    };
    each(fields, |field| value.getattr(field)).map(Some)
}

pub fn address(object: &Object<'_>) -> usize {
    object.as_ptr().addr()
}

pub fn is_tensor(value: &Object<'_>) -> bool {
    TensorRef::of(value).is_some()
}

/// Whether it is an `nn.Module`.
pub fn is_layer(value: &Object<'_>) -> PyResult<bool> {
    value.is_instance(&value.py().import("torch.nn")?.getattr("Module")?)
}

pub fn items<'py>(iterable: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
    iterable.try_iter()?.collect()
}

/// The strings among the items.
pub fn names_in(iterable: &Object<'_>) -> PyResult<BTreeSet<String>> {
    Ok(items(iterable)?.iter().filter_map(|name| name.extract().ok()).collect())
}

pub fn vars<'py>(owner: &Object<'py>) -> PyResult<Object<'py>> {
    owner.getattr("__dict__")
}

pub fn own_names(owner: &Object<'_>) -> PyResult<BTreeSet<String>> {
    names_in(&vars(owner)?)
}
