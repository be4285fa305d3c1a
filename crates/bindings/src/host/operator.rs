//! A call of an ATen or custom operator through Python, with all that is constant built once.

use firesteel_ir::{Arg, Bindings, BrokenIr, Call, Element, Scalar, builtin};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::convert::{Raise, Unsupported, constant_to_py, element_to_py, scalar_to_py};
use crate::record::operator::describe_named;

pub struct Operator {
    function: Py<PyAny>,
    positional: Vec<Argument>,
    keywords: Vec<(Py<PyString>, Argument)>,
    /// For each result in the schema, whether it is an operand that was written to.
    pub(super) returns_operand: Vec<bool>,
}

enum Argument {
    Constant(Py<PyAny>),
    /// The next of the operands.
    Operand,
    Number(Scalar),
    List(Vec<Argument>),
}

const OPERATORS: &str = "firesteel._run.operators";

/// How to call an operator.
struct Schema {
    function: Py<PyAny>,
    /// For each argument, its name if it is keyword-only.
    keywords: Vec<Option<Py<PyString>>>,
    returns_operand: Vec<bool>,
}

impl Schema {
    fn of<T>(py: Python<'_>, call: &Call<T>) -> PyResult<Self> {
        if call.op.is_builtin() {
            let function = match call.op {
                builtin::call => py.import(OPERATORS)?.getattr("call_function")?,
                builtin::check_gradient => py.import("firesteel._run.anomaly")?.getattr("check_gradient")?,
                other => return Err(BrokenIr(format!("{other} cannot be called")).raise()),
            };
            return Ok(Self {
                function: function.unbind(),
                keywords: call.args.iter().map(|_| None).collect(),
                returns_operand: vec![false],
            });
        }
        if call.op.is_collective() && matches!(call.op.short_name(), Some("isend" | "irecv" | "batch_p2p_ops")) {
            let why = "because waiting for it within its graph could deadlock";
            return Err(Unsupported::new_err(format!("{} is not compiled, {why}", call.op)));
        }
        let operator = describe_named(py, call.op.name())?;
        let numbers: Vec<bool> =
            call.args.iter().map(|arg| matches!(arg, Arg::Scalar(_) | Arg::Complex(_) | Arg::Host(_))).collect();
        Ok(Self {
            function: py.import(OPERATORS)?.call_method1("callee", (&operator, numbers))?.unbind(),
            keywords: operator.get().keywords(py),
            returns_operand: operator.get().fresh_results().into_iter().map(|is_fresh| !is_fresh).collect(),
        })
    }
}

impl Operator {
    pub fn load<T>(py: Python<'_>, call: &Call<T>) -> PyResult<Self> {
        let schema = Schema::of(py, call)?;
        if call.args.len() > schema.keywords.len() {
            return Err(BrokenIr(format!("{} is given too many arguments", call.op)).raise());
        }
        let (mut positional, mut keywords) = (Vec::new(), Vec::new());
        for (arg, keyword) in call.args.iter().zip(schema.keywords) {
            match keyword {
                Some(name) => keywords.push((name, Argument::load(py, arg)?)),
                None => positional.push(Argument::load(py, arg)?),
            }
        }
        Ok(Self { function: schema.function, positional, keywords, returns_operand: schema.returns_operand })
    }

    /// For a call that a program makes beneath autograd. A custom operator's body still runs as it does in eager.
    pub fn load_beneath_autograd<T>(py: Python<'_>, call: &Call<T>) -> PyResult<Self> {
        let plain = Self::load(py, call)?;
        if !firesteel_record::is_custom(call.op) {
            return Ok(plain);
        }
        let function =
            py.import(OPERATORS)?.call_method1("beneath_autograd", (&plain.function, call.grad_enabled))?.unbind();
        Ok(Self { function, ..plain })
    }

    /// Calls it under the thread's present autograd and autocast state. `operands` are as in [`Call::operands`].
    pub fn call<'py>(
        &self,
        py: Python<'py>,
        operands: &[Bound<'py, PyAny>],
        bindings: &Bindings,
    ) -> PyResult<Bound<'py, PyAny>> {
        let operands = &mut operands.iter();
        let mut positional = SmallVec::<[_; 12]>::new();
        for argument in &self.positional {
            positional.push(argument.build(py, operands, bindings)?);
        }
        let keywords = (!self.keywords.is_empty()).then(|| PyDict::new(py));
        for ((name, argument), keywords) in self.keywords.iter().zip(keywords.iter().cycle()) {
            keywords.set_item(name, argument.build(py, operands, bindings)?)?;
        }
        self.function.bind(py).call(PyTuple::new(py, positional)?, keywords.as_ref())
    }

    /// Arguments of the right types, in the schema's order, with `tensor` for each operand.
    pub(super) fn samples<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let arguments = self.positional.iter().chain(self.keywords.iter().map(|(_, argument)| argument));
        arguments.map(|argument| argument.sample(tensor)).collect()
    }

    /// The results in what [`Self::call`] returned, with lists flattened and without the operands that it wrote to.
    pub fn flatten<'py>(&self, returned: Bound<'py, PyAny>) -> PyResult<SmallVec<[Bound<'py, PyAny>; 4]>> {
        let declared: SmallVec<[_; 4]> = match self.returns_operand.len() {
            0 | 1 => SmallVec::from_iter([returned]),
            _ => returned.cast_into::<PyTuple>()?.iter().collect(),
        };
        let mut results = SmallVec::new();
        for (result, _) in declared.into_iter().zip(&self.returns_operand).filter(|(_, is_operand)| !**is_operand) {
            match result.cast::<PyList>() {
                Ok(list) => results.extend(list.iter()),
                Err(_) => results.push(result),
            }
        }
        Ok(results)
    }
}

impl Argument {
    fn load<T>(py: Python<'_>, arg: &Arg<T>) -> PyResult<Self> {
        let constant = match arg {
            Arg::Tensor(_) => return Ok(Self::Operand),
            Arg::Scalar(scalar) => match scalar.as_const() {
                Some(value) => element_to_py(py, value)?,
                None => return Ok(Self::Number(scalar.clone())),
            },
            Arg::List(items) => {
                let items = items.iter().map(|item| Self::load(py, item)).collect::<PyResult<Vec<_>>>()?;
                if !items.iter().all(|item| matches!(item, Self::Constant(_))) {
                    return Ok(Self::List(items));
                }
                Self::List(items).build(py, &mut [].iter(), &Bindings::default())?
            }
            constant => constant_to_py(py, constant)?,
        };
        Ok(Self::Constant(constant.unbind()))
    }

    fn sample<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = tensor.py();
        match self {
            Self::Constant(object) => Ok(object.bind(py).clone()),
            Self::Operand => Ok(tensor.clone()),
            Self::Number(scalar) => element_to_py(py, Element::bool(true).cast(scalar.kind().dtype())),
            Self::List(items) => {
                let items = items.iter().map(|item| item.sample(tensor));
                Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
        }
    }

    fn build<'py>(
        &self,
        py: Python<'py>,
        operands: &mut std::slice::Iter<'_, Bound<'py, PyAny>>,
        bindings: &Bindings,
    ) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Constant(object) => Ok(object.bind(py).clone()),
            Self::Operand => operands.next().cloned().ok_or_else(|| BrokenIr("a call lacks an operand".into()).raise()),
            Self::Number(scalar) => scalar_to_py(py, scalar, bindings),
            Self::List(items) => {
                let items = items.iter().map(|item| item.build(py, operands, bindings));
                Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
            }
        }
    }
}
