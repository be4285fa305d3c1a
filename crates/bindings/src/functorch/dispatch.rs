//! Finds the trace that holds for a call, without a Python frame.
//!
//! An [`Entry`] checks the nesting of the arguments, the Python values in them, and the places that its trace has read.
//! Its compiled function checks the tensors, and returns `NotImplemented` if they are not what it was made for.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyInt, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use super::export::{Object, each};
use super::pattern::{Leaves, Pattern, Place, Template, dict_matches};
use crate::convert::catch_panic;
use crate::host::ambient;

/// One trace of a function, with all that it assumes.
#[pyclass(frozen, module = "firesteel._core")]
pub struct Entry {
    /// Grad mode and inference mode.
    modes: (bool, bool),
    positional: Pattern,
    keywords: Vec<(Py<PyAny>, Pattern)>,
    watched: Vec<(Place, Pattern)>,
    function: Py<PyAny>,
    result: Template,
}

fn modes() -> (bool, bool) {
    (ambient::is_grad_enabled(), ambient::is_inference_mode_enabled())
}

impl Entry {
    /// The result of the call, or `None`, with nothing done, if this trace does not hold for it.
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Object<'py>>> {
        let (py, mut leaves) = (args.py(), Leaves::new());
        if self.modes != modes()
            || !self.positional.matches(args, &mut leaves)?
            || !dict_matches(&self.keywords, kwargs, &mut leaves)?
        {
            return Ok(None);
        }
        for (place, pattern) in &self.watched {
            if !place.get(py).map_or(Ok(false), |value| pattern.matches(&value, &mut leaves))? {
                return Ok(None);
            }
        }
        if repeats_a_tensor(&leaves) {
            return Ok(None);
        }
        let is_unchanged = leaves.len() == args.len() && leaves.iter().zip(args).all(|(leaf, arg)| leaf.is(&arg));
        let flat = if is_unchanged { args.clone() } else { PyTuple::new(py, leaves)? };
        let outputs = self.function.bind(py).call1(flat)?;
        outputs.cast::<PyTuple>().ok().map(|outputs| self.result.fill(outputs)).transpose()
    }
}

/// Two leaves were two objects in the trace, and the program may have asked.
fn repeats_a_tensor(leaves: &Leaves<'_>) -> bool {
    let tensors = leaves.iter().filter(|leaf| !leaf.is_exact_instance_of::<PyInt>());
    let mut addresses: SmallVec<[_; 16]> = tensors.map(Bound::as_ptr).collect();
    addresses.sort_unstable();
    addresses.windows(2).any(|pair| pair[0] == pair[1])
}

#[pymethods]
impl Entry {
    /// It holds in the present grad mode and inference mode. `function` takes the leaves of all patterns, in order.
    #[new]
    fn new(
        positional: &Object<'_>,
        keywords: Vec<(Py<PyAny>, Object<'_>)>,
        watched: Vec<(Object<'_>, Object<'_>)>,
        function: Py<PyAny>,
        result: &Object<'_>,
    ) -> PyResult<Self> {
        Ok(Self {
            modes: modes(),
            positional: Pattern::read(positional)?,
            keywords: each(keywords, |(name, pattern)| Ok((name, Pattern::read(&pattern)?)))?,
            watched: each(&watched, |(place, pattern)| Ok((Place::read(place)?, Pattern::read(pattern)?)))?,
            function,
            result: Template::read(result)?,
        })
    }

    /// The result in a list, which is empty if this trace does not hold for the call.
    fn attempt<'py>(&self, args: &Bound<'py, PyTuple>, kwargs: &Bound<'py, PyDict>) -> PyResult<Vec<Object<'py>>> {
        catch_panic(|| Ok(self.run(args, Some(kwargs))?.into_iter().collect()))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.positional.traverse(&visit)?;
        self.keywords.iter().try_for_each(|(name, pattern)| visit.call(name).and(pattern.traverse(&visit)))?;
        self.watched.iter().try_for_each(|(place, pattern)| place.traverse(&visit).and(pattern.traverse(&visit)))?;
        self.result.traverse(&visit)?;
        visit.call(&self.function)
    }
}

/// A callable that tries its entries, the last used first. If none holds, it calls its own `_miss(args, kwargs)`.
#[pyclass(frozen, subclass, module = "firesteel._core")]
pub struct Dispatcher {
    #[pyo3(get, name = "_entries")]
    entries: Py<PyList>,
}

#[pymethods]
impl Dispatcher {
    #[new]
    #[pyo3(signature = (*args, **_kwargs))]
    fn new(args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        Self { entries: PyList::empty(args.py()).unbind() }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let py = this.py();
        let entries = this.get().entries.bind(py);
        catch_panic(|| {
            for (at, entry) in entries.iter().enumerate() {
                let Some(result) = entry.cast_exact::<Entry>()?.get().run(args, kwargs)? else { continue };
                // Another thread may have changed the list during the call.
                if at > 0 && entries.get_item(at).is_ok_and(|found| found.is(&entry)) {
                    entries.del_item(at)?;
                    entries.insert(0, entry)?;
                }
                return Ok(result);
            }
            this.call_method1(intern!(py, "_miss"), (args, kwargs.cloned().unwrap_or_else(|| PyDict::new(py))))
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.entries)
    }
}
