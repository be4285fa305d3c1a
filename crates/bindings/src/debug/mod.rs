//! `firesteel_debug` for Python: the comparer, the shrinker, blame, pictures and reports.

mod compare;
mod report;

use firesteel_debug::blame::Level;
use firesteel_debug::draw;
use pyo3::prelude::*;

use crate::convert::catch_panic;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<compare::Gap>()?;
    module.add_class::<report::Profile>()?;
    module.add_function(wrap_pyfunction!(report::summary, module)?)?;
    module.add_function(wrap_pyfunction!(report::page, module)?)?;
    module.add_function(wrap_pyfunction!(report::kernel_code, module)?)?;
    module.add_function(wrap_pyfunction!(minimize, module)?)?;
    module.add_function(wrap_pyfunction!(blame, module)?)?;
    module.add_function(wrap_pyfunction!(draw_dot, module)?)?;
    module.add_function(wrap_pyfunction!(draw_svg, module)?)
}

/// A part of `items` that still `suffices`, by delta debugging. At most `longest` are dropped at once.
#[pyfunction]
#[pyo3(signature = (items, suffices, longest=None))]
fn minimize<'py>(
    items: Vec<Bound<'py, PyAny>>,
    suffices: &Bound<'py, PyAny>,
    longest: Option<usize>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    firesteel_debug::shrink::minimize(items, longest.unwrap_or(usize::MAX), |some| suffices.call1((some,))?.is_truthy())
}

/// The names of the suspected stages, and a clause on them. `differs` takes `forward`, `backward` and `must_run`.
#[pyfunction]
fn blame(differs: &Bound<'_, PyAny>, raises: bool) -> PyResult<(String, String)> {
    let differs = |level: Level, must_run: bool| differs.call1((level.forward, level.backward, must_run))?.extract();
    let suspects = firesteel_debug::blame::blame::<PyErr>(raises, differs)?;
    Ok((suspects.names(), suspects.description()))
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
