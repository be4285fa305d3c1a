//! Puts other sizes in the place of integer symbols.

use firesteel_ir::graph::Graph;
use firesteel_ir::{Arg, Atom, BrokenIr, Scalar, Size, Symbol};

pub struct Substitution<'a>(pub &'a dyn Fn(Symbol) -> Size);

impl Substitution<'_> {
    pub fn size(&self, size: &Size) -> Size {
        size.map_atoms(|atom| match atom {
            Atom::Symbol(symbol) => self.0(*symbol),
            Atom::FloorDiv(a, b) => self.size(a).floor_div(&self.size(b)),
            Atom::Mod(a, b) => self.size(a).floor_mod(&self.size(b)),
            Atom::Min(a, b) => self.size(a).minimum(&self.size(b)),
            Atom::Max(a, b) => self.size(a).maximum(&self.size(b)),
            Atom::Formula(formula) => match self.scalar(&Scalar::Formula(formula.clone())) {
                Scalar::Int(size) => size,
                _ => atom.clone().into(),
            },
            Atom::Index { .. } => atom.clone().into(),
        })
    }

    pub fn scalar(&self, scalar: &Scalar) -> Scalar {
        match scalar {
            Scalar::Int(size) => self.size(size).into(),
            Scalar::Formula(formula) => {
                Scalar::apply(formula.op, &formula.operands.iter().map(|x| self.scalar(x)).collect::<Vec<_>>())
            }
            other => other.clone(),
        }
    }

    pub(crate) fn graph(&self, mut graph: Graph) -> Result<Graph, BrokenIr> {
        for info in graph.values.values_mut() {
            info.ty.sizes.iter_mut().chain(&mut info.ty.strides).for_each(|size| *size = self.size(size));
        }
        graph.nodes.values_mut().flat_map(|node| &mut node.call.args).for_each(|arg| self.arg(arg));
        graph.map_regions(|body| self.graph(body.clone()))
    }

    fn arg<T>(&self, arg: &mut Arg<T>) {
        match arg {
            Arg::Scalar(scalar) => *scalar = self.scalar(scalar),
            Arg::List(items) => items.iter_mut().for_each(|item| self.arg(item)),
            _ => {}
        }
    }
}
