//! Takes values that hold wrapper subclasses apart into plain tensors and numbers, and puts them together again.
//!
//! A wrapper is a tensor subclass with `__tensor_flatten__`. Its sizes and strides are among the numbers, so that the
//! specializer can make symbols of them, and all else about it is in its [`Form`].
//!
//! Both directions append each tensor that they meet to a list of `known` ones, inner tensors first. A tensor that is
//! already there is only named, so it stays one object: jagged tensors are compatible if they have the same offsets.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyTuple};
use rustc_hash::FxHashMap;

use crate::convert::{Object, compat, each};
use crate::host::TensorRef;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Forms>()?;
    module.add_function(wrap_pyfunction!(flatten, module)?)?;
    module.add_function(wrap_pyfunction!(is_wrapper, module)?)
}

/// All that there is to a value but its plain tensors and its numbers.
enum Form {
    Number,
    Constant(Py<PyAny>),
    /// The tensor at this position among the known ones.
    Known(usize),
    /// The ragged size of the jagged tensor at this position, which is no integer and is new for each batch.
    Ragged {
        at: usize,
        dim: usize,
    },
    Plain {
        requires_grad: bool,
    },
    Wrapper(Wrapper),
    /// A list or a tuple of this class.
    Sequence(Py<PyAny>, Vec<Form>),
}

struct Wrapper {
    class: Py<PyAny>,
    context: Py<PyAny>,
    requires_grad: bool,
    /// `None` for a jagged tensor, whose sizes follow from its offsets and are no integers.
    rank: Option<usize>,
    names: Vec<Py<PyAny>>,
    fields: Vec<Form>,
}

#[pyclass(frozen, module = "firesteel._core")]
pub struct Forms(Vec<Form>);

/// Whether it is a tensor of a subclass that says which tensors it is made of.
#[pyfunction]
pub fn is_wrapper(value: &Object<'_>) -> PyResult<bool> {
    let Some(tensor) = TensorRef::of(value) else { return Ok(false) };
    // An ordinary tensor has no `__torch_dispatch__`, and a lazy sign would be lost.
    let may_be = !(tensor.is_ordinary() || tensor.is_conj() || tensor.is_neg());
    Ok(may_be && value.get_type().hasattr(intern!(value.py(), "__tensor_unflatten__"))?)
}

/// The forms of `values`, their numbers, and those of their plain tensors that are not `known`.
#[pyfunction]
fn flatten<'py>(
    values: &Object<'py>,
    known: &Bound<'py, PyList>,
) -> PyResult<(Forms, Vec<Object<'py>>, Vec<Object<'py>>)> {
    let positions = known.iter().enumerate().map(|(at, tensor)| (tensor.as_ptr().addr(), at)).collect();
    let mut walk = Walk { known, positions, numbers: Vec::new(), plain: Vec::new() };
    let values = values.try_iter()?.collect::<PyResult<Vec<_>>>()?;
    let mut forms = each(&values, |value| walk.visit(value))?;
    // A ragged size may come before its tensor.
    for (form, value) in forms.iter_mut().zip(&values) {
        if matches!(form, Form::Constant(_))
            && is_ragged(value)?
            && let Some((at, dim)) = compat!(value.py(), "ragged_place").call1((value, known))?.extract()?
        {
            *form = Form::Ragged { at, dim };
        }
    }
    Ok((Forms(forms), walk.numbers, walk.plain))
}

struct Walk<'a, 'py> {
    known: &'a Bound<'py, PyList>,
    /// In `known`, by address.
    positions: FxHashMap<usize, usize>,
    numbers: Vec<Object<'py>>,
    plain: Vec<Object<'py>>,
}

impl<'py> Walk<'_, 'py> {
    fn visit(&mut self, value: &Object<'py>) -> PyResult<Form> {
        if let Some(tensor) = TensorRef::of(value) {
            return self.tensor(value, tensor.requires_grad());
        }
        if is_number(value)? {
            self.numbers.push(value.clone());
            return Ok(Form::Number);
        }
        if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            let items = value.try_iter()?.map(|item| self.visit(&item?)).collect::<PyResult<_>>()?;
            return Ok(Form::Sequence(value.get_type().into_any().unbind(), items));
        }
        Ok(Form::Constant(value.clone().unbind()))
    }

    fn tensor(&mut self, tensor: &Object<'py>, requires_grad: bool) -> PyResult<Form> {
        if let Some(&at) = self.positions.get(&tensor.as_ptr().addr()) {
            return Ok(Form::Known(at));
        }
        let form = if is_wrapper(tensor)? {
            Form::Wrapper(self.wrapper(tensor, requires_grad)?)
        } else {
            self.plain.push(tensor.clone());
            Form::Plain { requires_grad }
        };
        self.positions.insert(tensor.as_ptr().addr(), self.known.len());
        self.known.append(tensor)?;
        Ok(form)
    }

    fn wrapper(&mut self, tensor: &Object<'py>, requires_grad: bool) -> PyResult<Wrapper> {
        let py = tensor.py();
        let (names, context): (Object<'py>, Py<PyAny>) =
            tensor.call_method0(intern!(py, "__tensor_flatten__"))?.extract()?;
        let names = names.try_iter()?.collect::<PyResult<Vec<_>>>()?;
        let fields = names.iter().map(|name| self.visit(&tensor.getattr(name.str()?)?)).collect::<PyResult<_>>()?;
        let layout = compat!(py, "outer_layout").call1((tensor,))?;
        let layout: Option<Vec<Object<'py>>> = layout.extract()?;
        let rank = layout.as_ref().map(|numbers| numbers.len() / 2);
        self.numbers.extend(layout.into_iter().flatten());
        let (class, names) = (tensor.get_type().into_any().unbind(), names.into_iter().map(Bound::unbind).collect());
        Ok(Wrapper { class, context, requires_grad, rank, names, fields })
    }
}

fn is_number(value: &Object<'_>) -> PyResult<bool> {
    if value.is_exact_instance_of::<PyInt>() || value.is_exact_instance_of::<PyFloat>() {
        return Ok(true);
    }
    Ok(is_symbolic(value)? && !is_ragged(value)?)
}

fn is_symbolic(value: &Object<'_>) -> PyResult<bool> {
    static SYMBOLIC: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    value.is_instance(SYMBOLIC.import(value.py(), "firesteel._values", "SYMBOLIC")?)
}

fn is_ragged(value: &Object<'_>) -> PyResult<bool> {
    Ok(is_symbolic(value)? && compat!(value.py(), "is_ragged").call1((value,))?.is_truthy()?)
}

#[pymethods]
impl Forms {
    /// Values of these forms. With `requires_grad`, each new tensor requires grad if its original did.
    #[pyo3(signature = (numbers, plain, known, requires_grad=false))]
    fn build<'py>(
        &self,
        numbers: Vec<Object<'py>>,
        plain: Vec<Object<'py>>,
        known: &Bound<'py, PyList>,
        requires_grad: bool,
    ) -> PyResult<Vec<Object<'py>>> {
        let mut builder = Builder { numbers: numbers.into_iter(), plain: plain.into_iter(), known, requires_grad };
        let mut values = builder.all(&self.0)?;
        for (value, form) in values.iter_mut().zip(&self.0) {
            if let Form::Ragged { at, dim } = *form {
                *value = known.get_item(at)?.getattr(intern!(known.py(), "shape"))?.get_item(dim)?;
            }
        }
        Ok(values)
    }

    fn __eq__(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        all_equal(py, &self.0, &other.0)
    }

    fn __hash__(&self) -> usize {
        self.0.len()
    }
}

struct Builder<'a, 'py> {
    numbers: std::vec::IntoIter<Object<'py>>,
    plain: std::vec::IntoIter<Object<'py>>,
    known: &'a Bound<'py, PyList>,
    requires_grad: bool,
}

impl<'py> Builder<'_, 'py> {
    fn all(&mut self, forms: &[Form]) -> PyResult<Vec<Object<'py>>> {
        forms.iter().map(|form| self.build(form)).collect()
    }

    fn build(&mut self, form: &Form) -> PyResult<Object<'py>> {
        let (py, too_few) = (self.known.py(), || PyValueError::new_err("too few parts for these forms"));
        let (tensor, requires_grad) = match form {
            Form::Number => return self.numbers.next().ok_or_else(too_few),
            Form::Constant(value) => return Ok(value.bind(py).clone()),
            Form::Known(at) => return self.known.get_item(*at),
            // It is filled in once its tensor is there.
            Form::Ragged { .. } => return Ok(py.None().into_bound(py)),
            Form::Sequence(class, items) => {
                let (class, items) = (class.bind(py), self.all(items)?);
                return class.getattr_opt(intern!(py, "_make"))?.as_ref().unwrap_or(class).call1((items,));
            }
            Form::Plain { requires_grad } => (self.plain.next().ok_or_else(too_few)?, *requires_grad),
            Form::Wrapper(wrapper) => (self.wrapper(wrapper)?, wrapper.requires_grad),
        };
        if self.requires_grad && requires_grad {
            tensor.setattr(intern!(py, "requires_grad"), true)?;
        }
        self.known.append(&tensor)?;
        Ok(tensor)
    }

    fn wrapper(&mut self, Wrapper { class, context, rank, names, fields, .. }: &Wrapper) -> PyResult<Object<'py>> {
        let (py, named) = (self.known.py(), PyDict::new(self.known.py()));
        for (name, field) in names.iter().zip(self.all(fields)?) {
            named.set_item(name, field)?;
        }
        let mut numbers = || rank.map(|rank| PyTuple::new(py, self.numbers.by_ref().take(rank))).transpose();
        let (sizes, strides) = (numbers()?, numbers()?);
        compat!(py, "unflatten").call1((class, named, context, sizes, strides))
    }
}

fn all_equal(py: Python<'_>, ours: &[Form], theirs: &[Form]) -> PyResult<bool> {
    let mut pairs = ours.iter().zip(theirs);
    pairs.try_fold(ours.len() == theirs.len(), |equal, (ours, theirs)| Ok(equal && ours.equals(py, theirs)?))
}

impl Form {
    fn equals(&self, py: Python<'_>, other: &Self) -> PyResult<bool> {
        // What cannot be compared, as tensors within a context, counts as changed.
        let same = |a: &Py<PyAny>, b: &Py<PyAny>| a.is(b) || a.bind(py).eq(b).unwrap_or(false);
        Ok(match (self, other) {
            (Self::Number, Self::Number) => true,
            (Self::Constant(a), Self::Constant(b)) => a.bind(py).get_type().is(b.bind(py).get_type()) && same(a, b),
            (Self::Known(a), Self::Known(b)) => a == b,
            (Self::Ragged { at: a, dim: i }, Self::Ragged { at: b, dim: j }) => (a, i) == (b, j),
            (Self::Plain { requires_grad: a }, Self::Plain { requires_grad: b }) => a == b,
            (Self::Sequence(a, ours), Self::Sequence(b, theirs)) => a.is(b) && all_equal(py, ours, theirs)?,
            (Self::Wrapper(a), Self::Wrapper(b)) => {
                a.class.is(&b.class)
                    && (a.requires_grad, a.rank) == (b.requires_grad, b.rank)
                    && all_equal(py, &a.fields, &b.fields)?
                    && a.names.iter().zip(&b.names).all(|(a, b)| same(a, b))
                    && same(&a.context, &b.context)
            }
            _ => false,
        })
    }
}
