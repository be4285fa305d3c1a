//! Reads a block of Dynamo's graph for [`firesteel_driver::split`], and gives its answers in FX nodes.

use firesteel_driver::split::{Block, Example, History, Node, Role};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use rustc_hash::FxHashMap;

use crate::convert::{InternalError, Object, catch_panic, compat, each};
use crate::host::TensorRef;

/// Where one block has to be cut, and where it may be.
#[pyclass(frozen, module = "firesteel._core")]
pub struct Cuts {
    block: Block,
    nodes: Vec<Py<PyAny>>,
    /// By the address of each node.
    positions: FxHashMap<usize, usize>,
}

/// The fields of a [`firesteel_driver::split::Step`].
type Step<'py> = (bool, Vec<Object<'py>>, Vec<Object<'py>>, Vec<Object<'py>>, Vec<Object<'py>>);

#[pymethods]
impl Cuts {
    /// `describe` gives a node's role, whether it is real, and its stream.
    #[new]
    fn new<'py>(
        inputs: Vec<Object<'py>>,
        body: Vec<Object<'py>>,
        outputs: Vec<Object<'py>>,
        describe: &Object<'py>,
    ) -> PyResult<Self> {
        let (py, all) = (describe.py(), || inputs.iter().chain(&body));
        let positions: FxHashMap<_, _> = all().enumerate().map(|(at, node)| (node.as_ptr().addr(), at)).collect();
        let mut nodes = Vec::new();
        for (at, source) in all().enumerate() {
            let mut node = Node::default();
            if at >= inputs.len() {
                let role: Option<String>;
                (role, node.is_real, node.stream) = describe.call1((source,))?.extract()?;
                node.role = role_named(role.as_deref());
                let operands = source.getattr(intern!(py, "all_input_nodes"))?;
                node.operands = each(operands.try_iter()?, |operand| position(&positions, &operand?))?;
            }
            let notes = source.getattr(intern!(py, "meta"))?;
            add_examples(&notes.call_method1(intern!(py, "get"), (intern!(py, "example_value"),))?, &mut node.results)?;
            nodes.push(node);
        }
        let block = Block { nodes, inputs: inputs.len(), outputs: each(&outputs, |it| position(&positions, it))? };
        Ok(Self { block, nodes: all().map(|node| node.clone().unbind()).collect(), positions })
    }

    fn are_needed(&self) -> bool {
        self.block.needs_split()
    }

    fn outermost<'py>(&self, py: Python<'py>) -> Vec<Object<'py>> {
        self.nodes_at(py, self.block.outermost())
    }

    fn plan<'py>(&self, py: Python<'py>, cuts: Vec<Object<'py>>, end: Option<Object<'py>>) -> PyResult<Vec<Step<'py>>> {
        let cuts = each(&cuts, |node| position(&self.positions, node))?;
        let end = end.map(|node| position(&self.positions, &node)).transpose()?;
        let steps = catch_panic(|| Ok(self.block.plan(cuts.into_iter().collect(), end)))?.into_iter();
        let nodes = |positions| self.nodes_at(py, positions);
        Ok(steps
            .map(|it| (it.is_compiled, nodes(it.nodes), nodes(it.inputs), nodes(it.outputs), nodes(it.dead)))
            .collect())
    }
}

impl Cuts {
    fn nodes_at<'py>(&self, py: Python<'py>, positions: impl IntoIterator<Item = usize>) -> Vec<Object<'py>> {
        positions.into_iter().map(|at| self.nodes[at].bind(py).clone()).collect()
    }
}

fn position(positions: &FxHashMap<usize, usize>, node: &Object<'_>) -> PyResult<usize> {
    let outside = || InternalError::new_err(format!("the node {node} is not in its block"));
    positions.get(&node.as_ptr().addr()).copied().ok_or_else(outside)
}

fn role_named(name: Option<&str>) -> Role {
    match name {
        Some("lookup") => Role::Lookup,
        Some("pick") => Role::Pick,
        Some("ambient") => Role::Setting,
        Some("function") => Role::Function,
        Some("data") => Role::Data,
        Some("rebind") => Role::Rebind,
        Some("pass") => Role::Pass,
        Some("leaf") => Role::MakeLeaf,
        Some("enter transform") => Role::EnterTransform,
        Some("exit transform") => Role::ExitTransform,
        _ => Role::Operator,
    }
}

fn add_examples(value: &Object<'_>, examples: &mut Vec<Example>) -> PyResult<()> {
    let py = value.py();
    if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
        return value.try_iter()?.try_for_each(|item| add_examples(&item?, examples));
    }
    let Some(tensor) = TensorRef::of(value) else { return Ok(()) };
    let history = || {
        let is_view = compat!(py, "is_view").call1((value,))?.is_truthy()?;
        // Autograd refuses to tell for a view that a write to its base has spoiled, which is no leaf.
        let is_leaf = value.getattr(intern!(py, "is_leaf")).and_then(|it| it.is_truthy()).unwrap_or(false);
        PyResult::Ok(History { is_leaf, is_view })
    };
    let is_transformed = compat!(py, "is_transformed").call1((value,))?.is_truthy()?;
    examples.push(Example {
        id: value.as_ptr().addr(),
        storage: Some(tensor.storage_id()).filter(|&storage| storage != 0 && !is_transformed),
        is_written: tensor.version() > 0,
        history: tensor.requires_grad().then(history).transpose()?,
    });
    Ok(())
}
