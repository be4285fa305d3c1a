//! `firesteel_debug` for Python: the comparer, the shrinker, blame, pictures and reports.

mod compare;
mod outcome;
mod parts;
mod reach;
mod report;

use std::time::Duration;

use firesteel_debug::draw;
use firesteel_debug::shrink::graph::{self, Part};
use firesteel_debug::verify::{self, Finding, Level, Rounding, Script};
use pyo3::prelude::*;
use pythonize::{depythonize, pythonize};

use crate::convert::catch_panic;
use crate::record::operator::Operator;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<compare::Gap>()?;
    module.add_class::<outcome::Difference>()?;
    module.add_class::<report::GraphProfile>()?;
    module.add_class::<report::Profile>()?;
    module.add_function(wrap_pyfunction!(outcome::first_difference, module)?)?;
    module.add_function(wrap_pyfunction!(parts::parts_of, module)?)?;
    module.add_function(wrap_pyfunction!(parts::without_wrappers, module)?)?;
    module.add_function(wrap_pyfunction!(parts::aliases_among, module)?)?;
    module.add_function(wrap_pyfunction!(reach::within_reach, module)?)?;
    module.add_function(wrap_pyfunction!(report::summary, module)?)?;
    module.add_function(wrap_pyfunction!(report::page, module)?)?;
    module.add_function(wrap_pyfunction!(report::kernel_code, module)?)?;
    module.add_function(wrap_pyfunction!(minimize, module)?)?;
    module.add_function(wrap_pyfunction!(shrink_graph, module)?)?;
    module.add_function(wrap_pyfunction!(blame, module)?)?;
    module.add_function(wrap_pyfunction!(rounding_of, module)?)?;
    module.add_function(wrap_pyfunction!(finding_text, module)?)?;
    module.add_function(wrap_pyfunction!(script_text, module)?)?;
    module.add_function(wrap_pyfunction!(draw_dot, module)?)?;
    module.add_function(wrap_pyfunction!(draw_svg, module)?)
}

/// A part of `items` that still `suffices`, by delta debugging.
#[pyfunction]
fn minimize<'py>(items: Vec<Bound<'py, PyAny>>, suffices: &Bound<'py, PyAny>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    firesteel_debug::shrink::minimize(items, usize::MAX, |some| suffices.call1((some,))?.is_truthy())
}

/// `fails` takes the positions of a part's nodes and of its results.
#[pyfunction]
fn shrink_graph(
    nodes: &Bound<'_, PyAny>,
    fails: &Bound<'_, PyAny>,
    longest: Option<usize>,
    seconds: f64,
) -> PyResult<()> {
    let (nodes, patience): (Vec<_>, _) =
        (depythonize(nodes)?, Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    let fails = |part: &Part| fails.call1((&part.nodes, &part.results))?.is_truthy();
    catch_panic(|| graph::shrink(&nodes, longest.unwrap_or(usize::MAX), patience, fails))
}

/// The names of the suspected stages, and a clause on them. `differs` takes `forward`, `backward` and `must_run`.
#[pyfunction]
fn blame(differs: &Bound<'_, PyAny>, raises: bool) -> PyResult<(String, String)> {
    let differs = |level: Level, must_run: bool| differs.call1((level.forward, level.backward, must_run))?.extract();
    let suspects = verify::blame::<PyErr>(raises, differs)?;
    Ok((suspects.names(), suspects.description()))
}

/// The name of its [`Rounding`].
#[pyfunction]
fn rounding_of<'py>(operator: &Bound<'py, Operator>, is_in_backward: bool) -> PyResult<Bound<'py, PyAny>> {
    let described = &operator.get().described;
    Ok(pythonize(operator.py(), &Rounding::of(described.id.name(), described.tags.is_pointwise, is_in_backward))?)
}

#[pyfunction]
fn finding_text(finding: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(depythonize::<Finding>(finding)?.to_string())
}

#[pyfunction]
fn script_text(script: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(depythonize::<Script>(script)?.text())
}

/// The fields of a [`draw::Node`].
type Node = (String, Vec<String>, String, Vec<usize>);

fn nodes_of(nodes: Vec<Node>) -> Vec<draw::Node> {
    nodes.into_iter().map(|(name, label, colour, operands)| draw::Node { name, label, colour, operands }).collect()
}

#[pyfunction]
fn draw_dot(nodes: Vec<Node>, title: &str, shape: &str) -> PyResult<String> {
    catch_panic(|| Ok(draw::dot(&nodes_of(nodes), title, shape)))
}

#[pyfunction]
fn draw_svg(nodes: Vec<Node>, title: &str) -> PyResult<String> {
    catch_panic(|| Ok(draw::svg(&nodes_of(nodes), title)))
}
