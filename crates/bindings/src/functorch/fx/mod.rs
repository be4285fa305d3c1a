//! The analyses of [`firesteel_export::fx`] for Python. Each takes graphs of `torch.fx`, and answers with their nodes.

mod flat;
mod read;
mod repeats;

use std::collections::BTreeMap;

use firesteel_export::fx::partition::{Cut, Half};
use firesteel_export::fx::shares::{self, Fetch, Group, Part, Partitioned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;

use self::read::Read;
use crate::convert::{Object, catch_panic, each};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<flat::FlatGraph>()?;
    module.add_class::<Share>()?;
    module.add_class::<Subgraph>()?;
    module.add_function(wrap_pyfunction!(dead_nodes, module)?)?;
    module.add_function(wrap_pyfunction!(repeats::find_repeats, module)?)?;
    module.add_function(wrap_pyfunction!(partition, module)?)?;
    module.add_function(wrap_pyfunction!(find_shares, module)?)
}

type Nodes = Py<PyList>;
type Lists = (Nodes, Nodes);

#[pyfunction]
fn dead_nodes(graph: &Object<'_>) -> PyResult<Nodes> {
    let read = Read::new(graph)?;
    read.list(&catch_panic(|| Ok(read.graph.dead()))?)
}

/// The inputs and the body of the forward, what it saves, and the inputs and the body of the backward.
///
/// `bytes` gives a node's size. `size_sources` chooses, from some numbers, those that the backward's inputs depend on.
#[pyfunction]
fn partition<'py>(
    graph: &Object<'py>,
    count: i64,
    fraction: Option<f64>,
    bytes: &Object<'py>,
    size_sources: &Object<'py>,
) -> PyResult<(Lists, Nodes, Lists)> {
    let read = Read::new(graph)?;
    let results = read.graph.results.len();
    let Some(count) = usize::try_from(count).ok().filter(|&count| count <= results) else {
        let message = format!("firesteel: num_fwd_outputs is {count}, and the joint graph has {results} outputs");
        return Err(PyValueError::new_err(message));
    };
    let bytes = each(&read.objects, |node| bytes.call1((node,))?.extract())?;
    catch_panic(|| {
        let cut = Cut::new(&read.graph, count, &bytes, fraction);
        let sizes = size_sources.call1((read.list(&cut.early_numbers())?, read.list(&cut.crossing())?))?;
        let (forward, saved, backward) = cut.halves(read.positions(&sizes)?);
        let half = |Half { inputs, body }| PyResult::Ok((read.list(&inputs)?, read.list(&body)?));
        Ok((half(forward)?, read.list(&saved)?, half(backward)?))
    })
}

/// A [`shares::Subgraph`].
#[pyclass(frozen, get_all, module = "firesteel._core")]
pub struct Subgraph {
    inputs: Nodes,
    fetches: Py<PyList>,
    body: Nodes,
}

/// A [`shares::Share`].
#[pyclass(frozen, get_all, module = "firesteel._core")]
pub struct Share {
    slots: Vec<usize>,
    backward: Py<Subgraph>,
    tangents: Nodes,
    has_effects: bool,
    recall: Option<Py<Subgraph>>,
    groups: Py<PyList>,
}

/// As [`shares::shares`], for the joint graph, the forward and the backward. A part is the fields of a [`Part`].
#[pyfunction]
fn find_shares<'py>(
    graphs: [Object<'py>; 3],
    count: usize,
    holders: BTreeMap<usize, Object<'py>>,
    first_slot: usize,
    parts: Vec<(Vec<usize>, Vec<Option<usize>>, Object<'py>)>,
) -> PyResult<(Vec<Share>, Vec<usize>)> {
    let py = graphs[0].py();
    let (joint, forward, backward) = (Read::new(&graphs[0])?, Read::new(&graphs[1])?, Read::new(&graphs[2])?);
    let holders = each(holders, |(slot, node)| Ok(forward.position(&node)?.map(|at| (slot, at))))?;
    let halves = Partitioned {
        joint: &joint.graph,
        forward: &forward.graph,
        backward: &backward.graph,
        count,
        holders: holders.into_iter().flatten().collect(),
        first_slot,
    };
    let parts = each(parts, |(borrowed, gradients, needed)| {
        Ok(Part { borrowed, gradients: gradients.into_iter().flatten().collect(), needed: joint.positions(&needed)? })
    })?;
    let refusal = |fault| PyValueError::new_err(format!("firesteel: {fault}"));
    let (found, kept) = catch_panic(|| shares::shares(&halves, &parts).map_err(refusal))?;

    let subgraph = |of: &Read, shares::Subgraph { inputs, fetches, body }| {
        let fetches =
            each(fetches, |Fetch { tensor, views, is_number }| Ok((tensor, forward.list(&views)?, is_number)))?;
        let fetches = PyList::new(py, fetches)?.unbind();
        Py::new(py, Subgraph { inputs: of.list(&inputs)?, fetches, body: of.list(&body)? })
    };
    let recall = |recall: Option<shares::Subgraph>| recall.map(|recall| subgraph(&joint, recall)).transpose();
    let found = each(found, |share| {
        let groups = each(share.groups, |Group { recall: own, reads, gives }| Ok((recall(own)?, reads, gives)))?;
        Ok(Share {
            slots: share.slots,
            backward: subgraph(&backward, share.backward)?,
            tangents: backward.list(&share.tangents)?,
            has_effects: share.has_effects,
            recall: recall(share.recall)?,
            groups: PyList::new(py, groups)?.unbind(),
        })
    })?;
    Ok((found, kept))
}
