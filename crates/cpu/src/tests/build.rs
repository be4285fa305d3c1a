//! A short way to write kernels by hand.

use firesteel_ir::kernel::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Binary, DType, Element, ElementOp, Reduction, Unary};

/// A kernel with one space. Strides are given for the row axes and then for the inner ones.
pub(super) struct Build(pub Kernel);

impl Build {
    pub fn new(rows: &[i64], inner: &[i64]) -> Self {
        let extents = |sizes: &[i64]| sizes.iter().copied().map(Int::Const).collect();
        Self(Kernel { rows: extents(rows), spaces: vec![extents(inner)], ..Kernel::default() })
    }

    pub fn address(&mut self, dtype: DType, strides: &[i64]) -> Address {
        let inner = (0..).map(|axis| Axis::Inner { space: 0, axis });
        let axes = (0..self.0.rows.len()).map(Axis::Row).chain(inner).zip(strides);
        let strides = axes.filter(|(_, stride)| **stride != 0).map(|(axis, &stride)| (axis, Int::Const(stride)));
        self.0.buffers.push(dtype);
        Address { buffer: self.0.buffers.len() - 1, offset: Int::Const(0), strides: strides.collect(), indirect: None }
    }

    pub fn push(&mut self, dtype: DType, op: Op) -> Reg {
        self.0.insts.push(Inst { dtype, op })
    }

    pub fn load(&mut self, dtype: DType, strides: &[i64]) -> Reg {
        let address = self.address(dtype, strides);
        self.push(dtype, Op::Load { address, mask: None })
    }

    pub fn constant(&mut self, dtype: DType, value: f64) -> Reg {
        self.push(dtype, Op::Const(Element::float(dtype, value)))
    }

    pub fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        let types: Vec<_> = operands.iter().map(|&reg| self.0.dtype(reg)).collect();
        self.push(op.result_type(&types).unwrap(), Op::Apply(op, operands.into()))
    }

    pub fn unary(&mut self, op: Unary, x: Reg) -> Reg {
        self.apply(ElementOp::Unary(op), &[x])
    }

    pub fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.apply(ElementOp::Binary(op), &[a, b])
    }

    pub fn reduce(&mut self, op: Reduction, value: Reg) -> Reg {
        self.push(self.0.dtype(value), Op::Reduce { op, value, space: 0 })
    }

    /// Stores at every point, or once a row if there are no strides for the inner axes.
    pub fn store(&mut self, value: Reg, strides: &[i64], write: Write) {
        let space = (strides.len() > self.0.rows.len() || !self.0.reduces_rows()).then_some(0);
        let address = self.address(self.0.dtype(value), strides);
        self.0.effects.push(Effect { space, action: Action::Store { address, value, write } });
    }
}
