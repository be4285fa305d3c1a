//! What a model asks of its inputs: their types, the symbols that their sizes give, and the conditions on those.

use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Arg, Atom, Bindings, Call, DType, Element, Scalar, Size, Symbol, TensorType, aten};
use rustc_hash::FxHashSet;

use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Shapes {
    inputs: Vec<(String, TensorType)>,
    sources: Vec<Source>,
    conditions: Vec<(Scalar, String)>,
}

/// The first dimension of an input that is `factor * symbol + addend`.
#[derive(Debug)]
struct Source {
    symbol: Symbol,
    input: usize,
    dim: usize,
    factor: i64,
    addend: i64,
}

impl Shapes {
    pub fn of(graph: &Graph, weights: usize, names: &[String]) -> Result<Self> {
        let types = graph.inputs[weights..].iter().map(|&input| graph.ty(input).clone());
        let inputs: Vec<_> = names.iter().cloned().zip(types).collect();
        let (mut sources, mut given, mut used) = (Vec::new(), FxHashSet::default(), Vec::new());
        for (input, (_, ty)) in inputs.iter().enumerate() {
            ty.collect_symbols(&mut used);
            for (dim, size) in ty.sizes.iter().enumerate() {
                if let Some((factor, symbol, addend)) = as_linear(size).filter(|it| given.insert(it.1)) {
                    sources.push(Source { symbol, input, dim, factor, addend });
                }
            }
        }
        if let Some(free) = used.iter().find(|symbol| !given.contains(symbol)) {
            return Err(Error::invalid(format!("no dimension of an input gives the value of {free}")));
        }
        let mut shapes = Self { inputs, sources, conditions: Vec::new() };
        let conditions = graph.nodes.values().filter_map(|node| shapes.as_condition(&node.call));
        shapes.conditions = conditions.map(|(holds, message)| (holds.clone(), message.into())).collect();
        Ok(shapes)
    }

    /// What a call asserts, and its message, if the sizes of the inputs decide it.
    pub fn as_condition<'c>(&self, call: &'c Call<Value>) -> Option<(&'c Scalar, &'c str)> {
        let (aten::_assert_scalar, [Arg::Scalar(holds), Arg::Str(message)]) = (call.op, &call.args[..]) else {
            return None;
        };
        let mut symbols = Vec::new();
        holds.collect_symbols(&mut symbols);
        let is_given = |symbol: &Symbol| self.sources.iter().any(|source| source.symbol == *symbol);
        (call.results.is_empty() && symbols.iter().all(is_given)).then_some((holds, message))
    }

    pub fn symbols(&self) -> Vec<Symbol> {
        self.sources.iter().map(|source| source.symbol).collect()
    }

    pub fn conditions(&self) -> impl Iterator<Item = &str> {
        self.conditions.iter().map(|(_, message)| message.as_str())
    }

    /// The values of the symbols, if inputs of these types are what the model takes.
    pub fn bind(&self, inputs: &[(DType, &[i64])]) -> Result<Bindings> {
        assert_eq!(inputs.len(), self.inputs.len());
        let mut bindings = Bindings::default();
        for &Source { symbol, input, dim, factor, addend } in &self.sources {
            let size = inputs[input].1.get(dim).copied().unwrap_or(0);
            bindings.set(symbol, Element::int(DType::I64, size.saturating_sub(addend).div_euclid(factor)));
        }
        for ((name, ty), &(dtype, sizes)) in self.inputs.iter().zip(inputs) {
            let wanted = ty.sizes.iter().map(|size| size.evaluate(&bindings).ok());
            if dtype != ty.dtype || !wanted.eq(sizes.iter().copied().map(Some)) {
                let mut symbols = Vec::new();
                ty.collect_symbols(&mut symbols);
                symbols.retain(|_| dtype == ty.dtype && sizes.len() == ty.rank());
                let origins = self.origins(&symbols, inputs);
                return Err(Error::Mismatch(format!("{name} is {dtype}{sizes:?}, and the model takes {ty}{origins}")));
            }
        }
        for (holds, message) in &self.conditions {
            if !holds.evaluate(&bindings).is_ok_and(Element::is_true) {
                let mut symbols = Vec::new();
                holds.collect_symbols(&mut symbols);
                return Err(Error::Mismatch(format!("{message}{}", self.origins(&symbols, inputs))));
            }
        }
        Ok(bindings)
    }

    /// The end of a message, which says where these symbols get their values.
    fn origins(&self, symbols: &[Symbol], inputs: &[(DType, &[i64])]) -> String {
        let describe = |source: &Source| {
            let ((name, ty), (_, sizes)) = (&self.inputs[source.input], inputs[source.input]);
            Some(format!(
                "{} is {} in dimension {} of {name}",
                ty.sizes[source.dim],
                sizes.get(source.dim)?,
                source.dim
            ))
        };
        let origins = self.sources.iter().filter(|source| symbols.contains(&source.symbol)).filter_map(describe);
        let origins = origins.collect::<Vec<_>>().join(", and ");
        if origins.is_empty() { origins } else { format!(" ({origins})") }
    }
}

/// As `(factor, symbol, addend)`, with a positive factor.
fn as_linear(size: &Size) -> Option<(i64, Symbol, i64)> {
    let (constant, varying): (Vec<_>, Vec<_>) = size.terms().partition(|term| term.factors.is_empty());
    let [term] = &varying[..] else { return None };
    let [Atom::Symbol(symbol)] = term.factors[..] else { return None };
    (term.coefficient > 0).then(|| (term.coefficient, symbol, constant.first().map_or(0, |term| term.coefficient)))
}
