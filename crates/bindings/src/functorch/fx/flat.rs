//! [`firesteel_export::fx::flat`] for Python.

use std::collections::BTreeSet;

use firesteel_autograd::Budget;
use firesteel_export::fx::flat::{self, Memory, Needs, Saving, Storage};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::read::Read;
use crate::convert::{Object, catch_panic, each};

type SavingFields = (Vec<(Nodes, Nodes)>, Nodes, Nodes);

type Nodes = Vec<Py<PyAny>>;

#[pyclass(frozen, module = "firesteel._core")]
pub struct FlatGraph {
    flat: flat::FlatGraph,
    nodes: Nodes,
}

#[pymethods]
impl FlatGraph {
    /// `describe` gives the fields of a node's [`Memory`].
    #[new]
    fn new(graph: &Object<'_>, describe: &Object<'_>) -> PyResult<Self> {
        let Read { graph, objects, .. } = Read::new(graph)?;
        let memory = each(&objects, |node| {
            let (storages, bytes, may_copy) = describe.call1((node,))?.extract()?;
            Ok(Memory { storages, bytes, may_copy })
        })?;
        Ok(Self { flat: flat::FlatGraph::new(graph, memory), nodes: objects.into_iter().map(Bound::unbind).collect() })
    }

    fn last_writer(&self, py: Python<'_>, storage: Storage) -> Option<Py<PyAny>> {
        self.flat.last_writer(storage).map(|at| self.nodes[at].clone_ref(py))
    }

    fn body(&self, py: Python<'_>) -> Nodes {
        self.list(py, &self.flat.body())
    }

    /// The fields of a [`Saving`]. A need is a range among the results, and the storages that are kept.
    fn saving(
        &self,
        py: Python<'_>,
        count: usize,
        needs: Vec<(usize, usize, BTreeSet<Storage>)>,
        budget: (Option<u64>, f64),
    ) -> PyResult<SavingFields> {
        catch_panic(|| {
            let wanted = |start, stop| self.flat.graph.results[start..stop].iter().flatten().copied().collect();
            let needs = needs.into_iter().map(|(start, stop, kept)| Needs { wanted: wanted(start, stop), kept });
            let budget = Budget { bytes: budget.0, fraction: budget.1 };
            let Saving { recipes, copied, counted } = self.flat.saving(count, &needs.collect::<Vec<_>>(), budget);
            let recipes = recipes.iter().map(|it| (self.list(py, &it.inputs), self.list(py, &it.body))).collect();
            Ok((recipes, self.list(py, &copied), self.list(py, &counted)))
        })
    }

    #[staticmethod]
    fn check_budget(limit: Option<u64>, saved: u64) -> PyResult<()> {
        Budget { bytes: limit, ..Budget::default() }.check(saved).map_err(PyRuntimeError::new_err)
    }
}

impl FlatGraph {
    fn list(&self, py: Python<'_>, positions: &[usize]) -> Nodes {
        positions.iter().map(|&at| self.nodes[at].clone_ref(py)).collect()
    }
}
