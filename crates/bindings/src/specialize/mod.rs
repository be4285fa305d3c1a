//! The specializer as a Python class: it finds the recording that holds for a call, without a Python frame.
//!
//! If none does, it calls its own `_miss(args, kwargs)`. That either deals with the call itself, or hands `_specialize`
//! a `firesteel._compile.arguments.FrontEnd`, which is asked for the recordings that the driver's [`Ladder`] names.

mod arguments;
mod entry;
mod pattern;
mod results;
mod state;

use std::sync::Mutex;

use firesteel_driver::specialize::{How, Ladder, Policy};
use firesteel_driver::{Miss, lock};
use pyo3::exceptions::{PyException, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use self::arguments::{Arguments, TakenApart, take_apart};
use self::entry::{Entry, Refusal};
pub use self::state::fixed_parts;
use crate::call::arguments::Real;
use crate::call::torch::Torch;
use crate::convert::catch_panic;

type Object<'py> = Bound<'py, PyAny>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("NotPlain", module.py().get_type::<state::NotPlain>())?;
    module.add_class::<state::State>()?;
    module.add_class::<state::Snapshot>()?;
    module.add_class::<Arguments>()?;
    module.add_class::<results::Results>()?;
    module.add_class::<Specializer>()
}

/// Each list has the last used first. They are Python's, which another thread may change during a call.
#[pyclass(frozen, subclass, module = "firesteel._core")]
pub struct Specializer {
    fixed: Py<PyList>,
    /// Tried second, so that a call keeps the code that was made for its own sizes.
    symbolic: Py<PyList>,
    refusals: Py<PyList>,
    ladder: Mutex<Ladder>,
}

/// A call that no entry holds for.
struct Call<'a, 'py> {
    front_end: &'a Object<'py>,
    args: &'a Bound<'py, PyTuple>,
    kwargs: &'a Bound<'py, PyDict>,
}

impl<'py> Call<'_, 'py> {
    fn take_apart(&self, how: &How) -> PyResult<TakenApart<'py>> {
        take_apart(self.args, self.kwargs, how, &self.front_end.getattr("describe_constant")?)
    }
}

/// How the attempts for one call have ended.
enum Outcome<T> {
    Served(T),
    /// With the obstacle that the front end gave, or the exception that it raised.
    Failed(Py<PyAny>),
    /// The policy leaves such a call to the function itself.
    NotWorthCompiling,
}

#[pymethods]
impl Specializer {
    #[new]
    #[pyo3(signature = (*args, **_kwargs))]
    fn new(args: &Bound<'_, PyTuple>, _kwargs: Option<&Bound<'_, PyDict>>) -> Self {
        let list = || PyList::empty(args.py()).unbind();
        let ladder = Mutex::new(Ladder::new(Policy::Never, Ladder::MOST_MODULES));
        Self { fixed: list(), symbolic: list(), refusals: list(), ladder }
    }

    /// Says which sizes become symbols. Under "always", the first `fixed` values keep theirs.
    #[pyo3(signature = (policy, fixed=0, limit=None))]
    fn _use_symbols(&self, policy: &str, fixed: usize, limit: Option<usize>) -> PyResult<()> {
        let policy = match policy {
            "never" => Policy::Never,
            "always" => Policy::Always { fixed },
            "on change" => Policy::OnChange,
            "on change only" => Policy::OnChangeOnly,
            _ => return Err(PyValueError::new_err(format!("{policy:?} is no policy"))),
        };
        *lock(&self.ladder) = Ladder::new(policy, limit.unwrap_or(Ladder::MOST_MODULES));
        Ok(())
    }

    #[getter]
    fn _entries<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        self.fixed.bind(py).iter().chain(self.symbolic.bind(py)).collect()
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        catch_panic(|| this.get().dispatch(args, kwargs)?.or_else(|_| miss(this, args, kwargs)))
    }

    /// Makes a call that no entry has taken, and compiles for it if it can.
    fn _specialize<'py>(
        this: &Bound<'py, Self>,
        front_end: &Object<'py>,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        let (py, own, call, kwargs) = (this.py(), this.get(), Call { front_end, args, kwargs }, Some(kwargs));
        catch_panic(|| {
            for refusal in own.refusals.bind(py) {
                if let Some(function) = refusal.cast_exact::<Refusal>()?.get().function_for(args, kwargs)? {
                    return function.call(args, kwargs);
                }
            }
            let why = match own.dispatch(args, kwargs)? {
                Ok(result) => return Ok(result),
                Err(why) => why,
            };
            let cause = match own.climb(&call, why, |entry| entry.run(args, kwargs))? {
                Outcome::Served(result) => return Ok(result),
                Outcome::NotWorthCompiling => return front_end.getattr("function")?.call(args, kwargs),
                Outcome::Failed(cause) => cause,
            };
            let instead = front_end.call_method1("give_up", (cause, args))?;
            if instead.is_none() {
                return miss(this, args, kwargs);
            }
            let TakenApart { positional, keywords, .. } = call.take_apart(&How::default())?;
            let entry = Py::new(py, Entry::new(positional, keywords, &instead)?)?;
            let function = entry.get().function(py);
            if let Some(refusal) = Refusal::new(entry, args, kwargs)? {
                own.keep(own.refusals.bind(py), Bound::new(py, refusal)?.as_any())?;
            }
            function.call(args, kwargs)
        })
    }

    /// Compiles for a call, and runs nothing. Gives the exception, if no recording compiles.
    fn _prepare<'py>(&self, front_end: &Object<'py>, args: &Bound<'py, PyTuple>) -> PyResult<Option<Object<'py>>> {
        let py = args.py();
        let call = Call { front_end, args, kwargs: &PyDict::new(py) };
        Ok(match catch_panic(|| self.climb(&call, Miss::Other, |_| Ok(Ok(()))))? {
            Outcome::Failed(cause) => Some(cause.into_bound(py)),
            Outcome::Served(()) | Outcome::NotWorthCompiling => None,
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        [&self.fixed, &self.symbolic, &self.refusals].into_iter().try_for_each(|list| visit.call(list))
    }
}

fn miss<'py>(
    this: &Bound<'py, Specializer>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
) -> PyResult<Object<'py>> {
    let py = this.py();
    this.call_method1(intern!(py, "_miss"), (args, kwargs.cloned().unwrap_or_else(|| PyDict::new(py))))
}

impl Specializer {
    /// Runs the first entry that holds.
    fn dispatch<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Result<Object<'py>, Miss>> {
        let mut why = Miss::Other;
        for entries in [&self.fixed, &self.symbolic].map(|list| list.bind(args.py())) {
            for (at, entry) in entries.iter().enumerate() {
                match entry.cast_exact::<Entry>()?.get().run(args, kwargs)? {
                    Ok(result) => {
                        if at > 0 && entries.get_item(at).is_ok_and(|found| found.is(&entry)) {
                            entries.del_item(at)?;
                            entries.insert(0, entry)?;
                        }
                        return Ok(Ok(result));
                    }
                    Err(Miss::Overlap) => why = Miss::Overlap,
                    Err(Miss::Other) => {}
                }
            }
        }
        Ok(Err(why))
    }

    /// Records `call` in one way after another, until an entry compiles and `run` takes it.
    fn climb<T>(
        &self,
        call: &Call<'_, '_>,
        mut why: Miss,
        run: impl Fn(&Entry) -> PyResult<Result<T, Miss>>,
    ) -> PyResult<Outcome<T>> {
        let py = call.args.py();
        let mut climb = {
            let args = call.take_apart(&How::default())?.values;
            let real = Real { torch: Torch::get(py)?, args: &args };
            let values: Vec<_> = (0..args.len()).map(|at| real.value(at)).collect();
            lock(&self.ladder).climb(&values)
        };
        let obstacle_class = py.import("firesteel._record.obstacles")?.getattr("Obstacle")?;
        let mut outcome = Outcome::NotWorthCompiling;
        loop {
            if std::mem::replace(&mut why, Miss::Other) == Miss::Overlap {
                climb.skip_to_exact();
            }
            let Some(how) = lock(&self.ladder).next(&mut climb) else { return Ok(outcome) };
            let TakenApart { arguments, positional, keywords, .. } = call.take_apart(&how)?;
            let recorded = match call.front_end.call_method1("record", (arguments, call.args)) {
                Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
                Err(error) => Err(error.into_value(py).into_any()),
                Ok(obstacle) if obstacle.is_instance(&obstacle_class)? => Err(obstacle.unbind()),
                Ok(recorded) => Ok(recorded),
            };
            lock(&self.ladder).report(&mut climb, &how, recorded.is_ok());
            let cause = match recorded {
                Err(cause) if call.front_end.call_method1("is_hopeless", (&cause,))?.is_truthy()? => {
                    return Ok(Outcome::Failed(cause));
                }
                Err(cause) => cause,
                Ok(recorded) => {
                    let entry = Bound::new(py, Entry::new(positional, keywords, &recorded)?)?;
                    let entries = if how.is_symbolic { &self.symbolic } else { &self.fixed }.bind(py);
                    self.keep(entries, &entry)?;
                    match run(entry.get())? {
                        Ok(result) => return Ok(Outcome::Served(result)),
                        Err(Miss::Overlap) if !how.is_exact => why = Miss::Overlap,
                        // Another thread may have pushed it out already.
                        Err(_) => _ = entries.call_method1("remove", (entry,)),
                    }
                    // What is left is eager's to refuse, such as a write to an inference tensor.
                    PyRuntimeError::new_err("no compiled variant accepts these arguments").into_value(py).into_any()
                }
            };
            if how.is_exact {
                outcome = Outcome::Failed(cause);
            }
        }
    }

    fn keep(&self, list: &Bound<'_, PyList>, item: &Object<'_>) -> PyResult<()> {
        let most = lock(&self.ladder).most_modules();
        list.insert(0, item)?;
        list.del_slice(most, list.len().max(most))
    }
}
