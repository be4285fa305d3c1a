//! Checks the order, dtypes, devices and ranks of a graph of primitives, and its sizes where they are constant.

use super::{Coord, Graph, Node, Prim, Value};
use crate::{BrokenIr, Commit, DType, Device, Size, ensure};

impl Graph {
    pub fn verify(&self) -> Result<(), BrokenIr> {
        for (value, node) in &self.nodes {
            ensure!(node.prim.operands().iter().all(|&operand| operand < value), "{value} uses a later node");
            ensure!(self.is_well_typed(node), "{value}, of {}, is mistyped: {} = {:?}", node.op, node.ty, node.prim);
        }
        let calls =
            self.nodes.values().filter_map(|it| if let Prim::Call(call) = &it.prim { Some(&**call) } else { None });
        crate::verify_regions(calls, Self::verify)?;
        let results = self.outputs.iter().chain(self.overwrites.iter().map(|(_, value)| value));
        ensure!(results.chain(&self.inputs).all(|&value| self.nodes.is_valid(value)), "an output is not defined");
        ensure!(self.overwrites.iter().all(|(input, _)| *input < self.inputs.len()), "an overwrite has no input");
        ensure!(self.commits.is_sorted_by_key(|&(before, _)| before), "the commits are out of order");
        let mut writes = self.overwrites.clone();
        for &(before, Commit { input, contents, .. }) in &self.commits {
            let is_defined = contents.is_none_or(|contents| contents < before && self.nodes.is_valid(contents));
            ensure!(is_defined && input < self.inputs.len(), "the commit before {before} is not defined");
            writes.extend(contents.map(|contents| (input, contents)));
        }
        for (input, value) in writes {
            let (old, new) = (self.ty(self.inputs[input]), self.ty(value));
            ensure!((old.dtype, old.rank()) == (new.dtype, new.rank()), "{value} is a {new}, and overwrites a {old}");
        }
        Ok(())
    }

    fn is_well_typed(&self, Node { prim, ty, .. }: &Node) -> bool {
        let like = |value: Value| self.ty(value).dtype == ty.dtype;
        let on_device =
            || prim.operands().iter().all(|&v| self.ty(v).device == ty.device && self.ty(v).is_addressable());
        match prim {
            Prim::Input | Prim::Undefined | Prim::Call(_) => true,
            Prim::Structured(structured) => structured.is_well_typed(|&tensor| self.ty(tensor).clone()),
            Prim::Result(call) => self.nodes[*call].prim.call().is_some(),
            Prim::HostScalar(source) => like(*source) && ty.rank() == 0 && self.ty(*source).device == Device::Cpu,
            _ if !ty.is_addressable() || !on_device() => false,
            Prim::Complex(parts) => parts
                .iter()
                .all(|&part| ty.dtype.part() == Some(self.ty(part).dtype) && self.broadcasts(part, &ty.sizes)),
            Prim::Part(_, source) => {
                self.ty(*source).dtype.part() == Some(ty.dtype) && self.ty(*source).sizes == ty.sizes
            }
            Prim::Const(_) | Prim::Reduce { .. } if ty.dtype.is_complex() => false,
            Prim::Const(element) => element.dtype == ty.dtype,
            Prim::Scalar(scalar) => scalar.kind().dtype() == ty.dtype && ty.rank() == 0,
            Prim::Position(_) => ty.dtype == DType::I64,
            Prim::Map(op, operands) => {
                let dtypes: Vec<_> = operands.iter().map(|&operand| self.ty(operand).dtype).collect();
                op.result_type(&dtypes) == Some(ty.dtype) && operands.iter().all(|&v| self.broadcasts(v, &ty.sizes))
            }
            Prim::Copy(source) => like(*source) && self.ty(*source).sizes == ty.sizes,
            Prim::Read { source, at } => like(*source) && self.addresses(at, *source, &ty.sizes),
            Prim::Reduce { source, dims, .. } => {
                let arithmetic = ty.dtype == ty.dtype.widened() && ty.dtype != DType::Bool;
                like(*source) && arithmetic && dims.iter().all(|&dim| ty.sizes.get(dim) == Some(&Size::ONE))
            }
            Prim::Concat { dim, pieces } => pieces.iter().all(|&piece| {
                let sizes = &self.ty(piece).sizes;
                like(piece)
                    && sizes.len() == ty.rank()
                    && (0..ty.rank()).all(|d| d == *dim || sizes[d].may_equal(&ty.sizes[d]))
            }),
            Prim::Update { base, source, at, .. } => {
                like(*base) && like(*source) && self.addresses(at, *base, &self.ty(*source).sizes)
            }
            Prim::Check { holds, witness, .. } => {
                let dtypes = (self.ty(*holds).dtype, self.ty(*witness).dtype);
                dtypes == (DType::Bool, DType::I64) && self.broadcasts(*witness, &ty.sizes)
            }
        }
    }

    fn addresses(&self, at: &[Coord], target: Value, sizes: &[Size]) -> bool {
        let fits = |coord: &Coord| match coord {
            Coord::Index(_) => true,
            Coord::Data(index) => self.ty(*index).dtype == DType::I64 && self.broadcasts(*index, sizes),
        };
        at.len() == self.ty(target).rank() && at.iter().all(fits)
    }

    fn broadcasts(&self, value: Value, sizes: &[Size]) -> bool {
        let own = &self.ty(value).sizes;
        own.len() <= sizes.len() && own.iter().rev().zip(sizes.iter().rev()).all(|(a, b)| *a == 1 || a.may_equal(b))
    }
}
