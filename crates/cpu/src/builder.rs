//! A short way to write kernels by hand.

use firesteel_ir::kernel::{Inst, Kernel, Op, Reg};
use firesteel_ir::{Binary, DType, Element, ElementOp, Reduction, Unary};

/// Appends instructions to a kernel that has one space. Each method panics on operands of the wrong types.
pub trait KernelBuilder {
    fn push(&mut self, dtype: DType, op: Op) -> Reg;
    fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg;
    fn reduce(&mut self, op: Reduction, value: Reg) -> Reg;

    fn constant(&mut self, dtype: DType, value: f64) -> Reg {
        self.push(dtype, Op::Const(Element::float(dtype, value)))
    }

    fn unary(&mut self, op: Unary, x: Reg) -> Reg {
        self.apply(ElementOp::Unary(op), &[x])
    }

    fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.apply(ElementOp::Binary(op), &[a, b])
    }
}

impl KernelBuilder for Kernel {
    fn push(&mut self, dtype: DType, op: Op) -> Reg {
        self.insts.push(Inst { dtype, op })
    }

    fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        let dtypes: Vec<DType> = operands.iter().map(|&reg| self.dtype(reg)).collect();
        self.push(op.result_type(&dtypes).expect("the operands suit the operation"), Op::Apply(op, operands.into()))
    }

    fn reduce(&mut self, op: Reduction, value: Reg) -> Reg {
        self.push(self.dtype(value), Op::Reduce { op, value, space: 0 })
    }
}
