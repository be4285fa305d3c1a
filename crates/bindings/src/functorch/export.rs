//! Writes a pure graph as the classes of `firesteel.functorch._graph`.

use cranelift_entity::EntityRef;
use firesteel_autograd::{Gradient, Gradients};
use firesteel_ir::graph::{Graph, Node, Value};
use firesteel_ir::{Arg, Atom, BrokenIr, Effect, Formula, Outcome, Scalar, ScalarOp, Size, Symbol, TensorType};
use pyo3::IntoPyObjectExt;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

use crate::convert::{Raise, device_to_py, dtype_to_py, element_to_py, host_object_to_py};

pub type Object<'py> = Bound<'py, PyAny>;

pub struct Exporter<'py>(Bound<'py, PyModule>);

impl<'py> Exporter<'py> {
    pub fn new(py: Python<'py>) -> PyResult<Self> {
        Ok(Self(py.import("firesteel.functorch._graph")?))
    }

    pub fn make(&self, class: &str, fields: impl PyCallArgs<'py>) -> PyResult<Object<'py>> {
        self.0.call_method1(class, fields)
    }

    pub fn graph(&self, graph: &Graph) -> PyResult<Object<'py>> {
        let numbers = |values: &[Value]| values.iter().map(|value| value.index()).collect::<Vec<_>>();
        let types = each(graph.values.values(), |value| self.ty(&value.ty))?;
        let nodes = each(graph.nodes.values(), |node| self.node(node))?;
        let overwrites: Vec<_> = graph.overwrites.iter().map(|&(input, value)| (input, value.index())).collect();
        self.make("Graph", (numbers(&graph.inputs), types, nodes, numbers(&graph.outputs), overwrites))
    }

    /// The first `needed` inputs of the graph are values that eager saves.
    pub fn formulas(&self, Gradients { graph, results }: &Gradients, needed: usize) -> PyResult<Object<'py>> {
        let gradient = |gradient: &Gradient| match *gradient {
            Gradient::Absent => None,
            Gradient::Tangent(at) => Some(graph.inputs[needed + at].index()),
            Gradient::Output(at) => Some(graph.outputs[at].index()),
        };
        let writes = results.writes.iter().map(|write| write.map(|at| graph.outputs[at].index()));
        let given: Vec<_> = results.gradients.iter().map(gradient).chain(writes).collect();
        self.make("Formulas", (self.graph(graph)?, given))
    }

    fn ty(&self, ty: &TensorType) -> PyResult<Object<'py>> {
        let py = self.0.py();
        let (sizes, strides) = (each(&ty.sizes, |size| self.size(size))?, each(&ty.strides, |size| self.size(size))?);
        let order = (!ty.opaque).then(|| ty.order());
        self.make("Type", (dtype_to_py(py, ty.dtype)?, device_to_py(py, ty.device)?, sizes, strides, order))
    }

    fn node(&self, Node { call, checkpointed, .. }: &Node) -> PyResult<Object<'py>> {
        let args = each(&call.args, |arg| self.arg(arg))?;
        let results = each(&call.results, |result| match result {
            Outcome::Tensor(value) => self.arg(&Arg::Tensor(*value)),
            Outcome::Symbol(symbol) => self.symbol(*symbol),
            Outcome::Absent => self.arg(&Arg::None),
        })?;
        let line = call.loc.0.as_deref().map(|line| (&line.file, line.line, &line.function, &line.code));
        let effects = (call.effect == Effect::Ordered, call.effect == Effect::Checked);
        self.make("Node", (call.op.name(), args, results, &call.writes, effects.0, effects.1, checkpointed, line))
    }

    pub fn arg(&self, arg: &Arg<Value>) -> PyResult<Object<'py>> {
        let py = self.0.py();
        match arg {
            Arg::None => Ok(py.None().into_bound(py)),
            Arg::Tensor(value) => self.make("Value", (value.index(),)),
            Arg::Scalar(scalar) => self.scalar(scalar),
            Arg::List(items) => each(items, |item| self.arg(item))?.into_bound_py_any(py),
            Arg::DType(dtype) => dtype_to_py(py, *dtype),
            Arg::Device(device) => device_to_py(py, *device),
            Arg::Str(text) => (&**text).into_bound_py_any(py),
            Arg::Named(name) => py.import("torch")?.getattr(&**name),
            Arg::Host(object) => host_object_to_py(py, object),
            Arg::Region(_) => Err(crate::convert::Unsupported::new_err("a region cannot be given to another compiler")),
        }
    }

    pub fn symbol(&self, symbol: Symbol) -> PyResult<Object<'py>> {
        self.make("Symbol", (symbol.id,))
    }

    fn scalar(&self, scalar: &Scalar) -> PyResult<Object<'py>> {
        match scalar {
            Scalar::Bool(flag) => flag.into_bound_py_any(self.0.py()),
            _ if let Some(number) = scalar.as_const() => element_to_py(self.0.py(), number),
            Scalar::Float(bits) => f64::from_bits(*bits).into_bound_py_any(self.0.py()),
            Scalar::Int(size) => self.size(size),
            Scalar::Symbol(symbol) => self.symbol(*symbol),
            Scalar::Formula(formula) => self.formula(formula),
        }
    }

    fn formula(&self, Formula { op, operands, .. }: &Formula) -> PyResult<Object<'py>> {
        let name = match op {
            ScalarOp::Math(function) => format!("{function:?}"),
            ScalarOp::Compare(comparison) => format!("{comparison:?}"),
            other => format!("{other:?}"),
        };
        self.apply(&name.to_lowercase(), each(operands, |operand| self.scalar(operand))?)
    }

    fn apply(&self, op: &str, operands: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        self.make("Formula", (op, pyo3::types::PyTuple::new(self.0.py(), operands)?))
    }

    pub fn size(&self, size: &Size) -> PyResult<Object<'py>> {
        if let Some(number) = size.as_const() {
            return number.into_bound_py_any(self.0.py());
        }
        let terms = each(size.terms(), |term| {
            let mut factors = each(&term.factors, |atom| self.atom(atom))?;
            if term.coefficient != 1 || factors.is_empty() {
                factors.push(self.size(&term.coefficient.into())?);
            }
            self.fold("mul", factors)
        })?;
        self.fold("add", terms)
    }

    fn fold(&self, op: &str, operands: Vec<Object<'py>>) -> PyResult<Object<'py>> {
        let folded = operands.into_iter().map(Ok).reduce(|left, right| self.apply(op, vec![left?, right?]));
        folded.unwrap_or_else(|| Err(BrokenIr("a size has no terms".into()).raise()))
    }

    fn atom(&self, atom: &Atom) -> PyResult<Object<'py>> {
        let (op, left, right) = match atom {
            Atom::Symbol(symbol) => return self.symbol(*symbol),
            Atom::Formula(formula) => return self.formula(formula),
            Atom::Index { .. } => return Err(BrokenIr("a graph has a loop variable".into()).raise()),
            Atom::FloorDiv(left, right) => ("floordiv", left, right),
            Atom::Mod(left, right) => ("mod", left, right),
            Atom::Min(left, right) => ("min", left, right),
            Atom::Max(left, right) => ("max", left, right),
        };
        self.apply(op, vec![self.size(left)?, self.size(right)?])
    }
}

pub fn each<T, U>(items: impl IntoIterator<Item = T>, convert: impl FnMut(T) -> PyResult<U>) -> PyResult<Vec<U>> {
    items.into_iter().map(convert).collect()
}
