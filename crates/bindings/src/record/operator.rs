//! An overload of PyTorch's as the recorder describes it, with the means to call it.

use std::sync::{Arc, Mutex, OnceLock};

use firesteel_driver::lock;
use firesteel_ir::OpId;
use firesteel_libtorch::dtype_code;
use firesteel_record::probe::{self, Layout, Order, StandIn};
use firesteel_record::{self as record, Correction, Parameter, Returned, Schema, Tags, Value};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;

use super::values::{symbolic_from_py, value_to_py, values_from_py};
use crate::convert::{
    Object, Raise, catch_panic, compat, device_to_py, dtype_to_py, dtypes, each, host_object_from_py,
};

#[pyclass(frozen, module = "firesteel._core")]
pub struct Operator {
    pub described: Arc<record::Operator>,
    #[pyo3(get)]
    op: Py<PyAny>,
    /// The C++ kernel that defines it by other operators, if eager has no other.
    #[pyo3(get)]
    composite: Option<Py<PyAny>>,
    conventions: Vec<Convention>,
    twin: OnceLock<Option<Arc<record::Operator>>>,
}

/// How Python passes one parameter.
struct Convention {
    keyword: Option<Py<PyString>>,
    default: Py<PyAny>,
    /// That of a list for which one integer may stand.
    length: Option<usize>,
}

/// The one description of an `OpOverload`.
#[pyfunction]
pub fn describe<'py>(op: &Object<'py>) -> PyResult<Bound<'py, Operator>> {
    // By the address of the overload, which its description keeps alive.
    static KNOWN: Mutex<Option<FxHashMap<usize, Py<Operator>>>> = Mutex::new(None);
    let (py, address) = (op.py(), op.as_ptr().addr());
    if let Some(known) = lock(&KNOWN).get_or_insert_default().get(&address) {
        return Ok(known.bind(py).clone());
    }
    let new = Py::new(py, Operator::new(op)?)?;
    Ok(lock(&KNOWN).get_or_insert_default().entry(address).or_insert_with(|| new.clone_ref(py)).bind(py).clone())
}

/// That of an overload such as `aten.add.Tensor`.
#[pyfunction]
pub fn describe_named<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, Operator>> {
    describe(&name.split('.').try_fold(py.import("torch")?.getattr("ops")?, |owner, part| owner.getattr(part))?)
}

fn read_schema(op: &Object<'_>) -> PyResult<Schema> {
    let schema = compat!(op.py(), "schema").call1((op,))?;
    let aliasing = |item: &Object<'_>| match item.getattr("alias_info")? {
        alias if alias.is_none() => PyResult::Ok(Returned::Fresh),
        alias => Ok(if alias.getattr("is_write")?.is_truthy()? { Returned::Written } else { Returned::View }),
    };
    let parameters = each(schema.getattr("arguments")?.try_iter()?, |parameter| {
        let parameter = parameter?;
        Ok(Parameter {
            name: parameter.getattr("name")?.extract()?,
            ty: parameter.getattr("type")?.to_string(),
            is_written: aliasing(&parameter)? == Returned::Written,
            is_out: parameter.getattr("is_out")?.extract()?,
        })
    })?;
    Ok(Schema { parameters, results: each(schema.getattr("returns")?.try_iter()?, |result| aliasing(&result?))? })
}

impl Convention {
    fn of(parameter: &Object<'_>) -> PyResult<Self> {
        let (py, mut default) = (parameter.py(), parameter.getattr("default_value")?);
        // Schemas give their defaults as numbers.
        if let Some(code) = default.cast_exact::<PyInt>().ok().and_then(|code| code.extract::<u8>().ok()) {
            let constant = |name: &str| py.import("torch")?.getattr(name);
            let kind = parameter.getattr("real_type")?.to_string();
            default = match (kind.trim_start_matches("Optional[").trim_end_matches(']'), code) {
                ("MemoryFormat", 0) => constant("contiguous_format")?,
                ("MemoryFormat", 1) => constant("preserve_format")?,
                ("Layout", 0) => constant("strided")?,
                ("ScalarType", _) if let Some((dtype, _)) = dtypes(py)?.iter().find(|it| dtype_code(it.1) == code) => {
                    dtype.bind(py).clone()
                }
                _ => default,
            };
        }
        let keyword = parameter.getattr("kwarg_only")?.is_truthy()?.then(|| parameter.getattr("name")).transpose()?;
        let length = parameter.getattr("N")?.extract::<Option<usize>>()?.filter(|&length| length > 0);
        Ok(Self {
            keyword: keyword.map(|name| name.cast_into().map(Bound::unbind)).transpose()?,
            default: default.unbind(),
            length,
        })
    }
}

impl Operator {
    fn new(op: &Object<'_>) -> PyResult<Self> {
        let py = op.py();
        let (all_tags, own_tags) = (py.import("torch")?.getattr("Tag")?, op.getattr("tags")?);
        let has_tag = |name: &str| own_tags.contains(all_tags.getattr(name)?);
        let composite: Option<Py<PyAny>> = compat!(py, "composite_kernel").call1((op,))?.extract()?;
        let tags = Tags {
            is_pointwise: has_tag("pointwise")?,
            is_random: has_tag("nondeterministic_seeded")?,
            changes_metadata: has_tag("inplace_view")?,
            depends_on_data: has_tag("dynamic_output_shape")? || has_tag("data_dependent_output")?,
            has_autograd: compat!(py, "has_autograd").call1((op,))?.is_truthy()?,
            is_composite: composite.is_some(),
        };
        let described =
            record::Operator::new(OpId::named(&op.to_string()), read_schema(op)?, tags, host_object_from_py(op));
        let parameters = compat!(py, "schema").call1((op,))?.getattr("arguments")?;
        let conventions = each(parameters.try_iter()?, |parameter| Convention::of(&parameter?))?;
        Ok(Self {
            described: Arc::new(described),
            op: op.clone().unbind(),
            composite,
            conventions,
            twin: OnceLock::new(),
        })
    }

    /// For each parameter, its name if it is keyword-only.
    pub fn keywords(&self, py: Python<'_>) -> Vec<Option<Py<PyString>>> {
        self.conventions.iter().map(|it| it.keyword.as_ref().map(|name| name.clone_ref(py))).collect()
    }

    pub fn twin(&self, py: Python<'_>) -> PyResult<Option<Arc<record::Operator>>> {
        if self.twin.get().is_none() {
            let fits = |schema: &Schema| self.described.has_twin_in(schema);
            let twin =
                self.described.twin_family().map(|family| find_overload(py, &family, fits)).transpose()?.flatten();
            _ = self.twin.set(twin.map(|twin| twin.get().described.clone()));
        }
        Ok(self.twin.get().cloned().flatten())
    }
}

/// The first overload of one of ATen's operators whose schema `fits`.
fn find_overload<'py>(
    py: Python<'py>,
    family: &str,
    fits: impl Fn(&Schema) -> bool,
) -> PyResult<Option<Bound<'py, Operator>>> {
    let Some(packet) = compat!(py, "aten").getattr_opt(family)? else { return Ok(None) };
    for name in packet.call_method0("overloads")?.extract::<Vec<String>>()? {
        let overload = packet.getattr(name)?;
        if fits(&read_schema(&overload)?) {
            return describe(&overload).map(Some);
        }
    }
    Ok(None)
}

/// [`record::Operator`] says what these mean.
#[pymethods]
impl Operator {
    #[getter]
    fn name(&self) -> &str {
        self.described.id.name()
    }

    #[getter]
    fn names(&self) -> Vec<&str> {
        self.described.schema.parameters.iter().map(|parameter| parameter.name.as_str()).collect()
    }

    #[getter]
    fn written(&self) -> &[usize] {
        &self.described.written
    }

    #[getter]
    pub fn fresh_results(&self) -> Vec<bool> {
        self.described.schema.results.iter().map(|&result| result != Returned::Written).collect()
    }

    #[getter]
    fn is_aten(&self) -> bool {
        self.described.is_aten()
    }

    #[getter]
    fn is_custom(&self) -> bool {
        self.described.is_custom()
    }

    #[getter]
    fn is_attention(&self) -> bool {
        self.described.is_attention()
    }

    #[getter]
    fn is_view(&self) -> bool {
        self.described.is_view()
    }

    #[getter]
    fn keeps_offset(&self) -> bool {
        self.described.keeps_offset()
    }

    /// The overload with the same parameters that returns the new contents after any other results.
    fn functional_form<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, Self>>> {
        let fits = |schema: &Schema| schema.is_pure_with(self.described.schema.parameters.iter());
        for family in self.described.functional_families() {
            if let Some(form) =
                find_overload(py, &family, fits)?.filter(|form| form.get().described.id != self.described.id)
            {
                return Ok(Some(form));
            }
        }
        Ok(None)
    }

    /// Also what a batch norm writes without saying so.
    fn written_in(&self, values: Vec<Object<'_>>) -> Vec<usize> {
        self.described.written_in(|at| values[at].is_truthy().unwrap_or(true))
    }

    fn draws(&self, values: &Object<'_>) -> PyResult<bool> {
        Ok(self.described.tags.is_random && self.described.draws(&values_from_py(values)?))
    }

    /// One value for each parameter, in the schema's order.
    pub fn bind<'py>(&self, mut values: Vec<Object<'py>>, keywords: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        let py = keywords.py();
        values.extend(self.conventions.iter().skip(values.len()).map(|it| it.default.bind(py).clone()));
        for name in keywords.try_iter()? {
            let name = name?;
            let unknown = || pyo3::exceptions::PyTypeError::new_err(format!("{} takes no {name}", self.name()));
            values[self.described.position(name.extract()?).ok_or_else(unknown)?] = keywords.get_item(&name)?;
        }
        for (value, convention) in values.iter_mut().zip(&self.conventions) {
            if let Some(length) = convention.length
                && (value.is_instance_of::<PyInt>() || symbolic_from_py(value)?.is_some())
            {
                *value = PyList::new(py, vec![&*value; length])?.into_any();
            }
        }
        Ok(values)
    }

    /// Calls the operator on what `bind` gave, or on the first of those. `function` may take its place.
    #[pyo3(signature = (values, function=None))]
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        values: Vec<Object<'py>>,
        function: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (mut positional, keywords) = (Vec::new(), PyDict::new(py));
        for (value, convention) in values.into_iter().zip(&self.conventions) {
            match &convention.keyword {
                Some(name) => keywords.set_item(name, value)?,
                None => positional.push(value),
            }
        }
        function.unwrap_or(self.op.bind(py)).call(PyTuple::new(py, positional)?, Some(&keywords))
    }

    /// As [`Correction::real_dtypes`]. Empty if its fake kernel is right.
    fn real_dtypes<'py>(&self, values: &Object<'py>, results: &Object<'py>) -> PyResult<Vec<Option<Object<'py>>>> {
        let Some(correction) = Correction::of(&self.described) else { return Ok(Vec::new()) };
        let (py, values, results) = (values.py(), values_from_py(values)?, values_from_py(results)?);
        let real = || correction.real_dtypes(&values, &results).map_err(|it| record::Error::Host(it).raise());
        each(catch_panic(real)?, |dtype| dtype.map(|dtype| dtype_to_py(py, dtype)).transpose())
    }

    /// As [`probe::real_orders`]. `kernel` takes the operator and tuples of values, among which `stand_in` makes each
    /// tensor from a dtype, a device, sizes, strides, a span and its elements.
    fn real_orders<'py>(
        this: &Bound<'py, Self>,
        values: &Object<'py>,
        results: &Object<'py>,
        kernel: &Object<'py>,
        stand_in: &Object<'py>,
    ) -> PyResult<Vec<Option<Order>>> {
        let operator = &this.get().described;
        if !probe::applies_to(operator) {
            return Ok(Vec::new());
        }
        let mut run = |values: &[Value<StandIn>]| {
            let layouts = kernel.call1((this, hashable(&Value::List(values.to_vec()), stand_in)?))?;
            let layouts: Option<Vec<Option<_>>> = layouts.extract()?;
            let layout = |(sizes, strides)| Layout { sizes, strides };
            Ok(layouts.map(|layouts| layouts.into_iter().map(|it| it.map(layout)).collect()))
        };
        let (values, results) = (values_from_py(values)?, values_from_py(results)?);
        catch_panic(|| {
            probe::real_orders(operator, &values, &results, &mut run).map_err(|it| record::Error::Host(it).raise())
        })
    }
}

fn hashable<'py>(value: &Value<StandIn>, stand_in: &Object<'py>) -> PyResult<Object<'py>> {
    let py = stand_in.py();
    if let Value::List(items) = value {
        return Ok(PyTuple::new(py, each(items, |item| hashable(item, stand_in))?)?.into_any());
    }
    value_to_py(py, value, &mut |StandIn { dtype, device, layout, holds_ones }| {
        let (sizes, strides) = (PyTuple::new(py, &layout.sizes)?, PyTuple::new(py, &layout.strides)?);
        stand_in.call1((
            dtype_to_py(py, *dtype)?,
            device_to_py(py, *device)?,
            sizes,
            strides,
            layout.span(),
            holds_ones,
        ))
    })
}
