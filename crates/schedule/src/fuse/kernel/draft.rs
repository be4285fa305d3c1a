//! A kernel whose axes, strides and parameters are still symbolic. Equal instructions are merged as they are added.

use cranelift_entity::PrimaryMap;
use firesteel_ir::kernel::{Reg, Write};
use firesteel_ir::prim::{Failure, Value};
use firesteel_ir::{Binary, DType, Element, ElementOp, Float8, Reduction, Scalar, Size, SourceLoc};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::axes::Wish;

#[derive(Default)]
pub struct Draft {
    pub insts: PrimaryMap<Reg, (Op, DType)>,
    pub effects: Vec<(Option<usize>, Action)>,
    pub wishes: Vec<Wish>,
    /// The float32 that each byte stands for, where it was computed as a float8 of this format.
    pub narrowed: FxHashMap<Reg, (Float8, Reg)>,
    known: FxHashMap<(Op, DType), Reg>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Op {
    Const(Element),
    Scalar(Scalar),
    /// An element of a value on the CPU, by its offset.
    HostElement(Value, Size),
    Position(usize),
    Apply(ElementOp, SmallVec<[Reg; 3]>),
    Load(Address, Option<Reg>),
    Reduce(Reduction, Reg, usize),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub value: Value,
    pub dtype: DType,
    pub offset: Size,
    /// One for each axis.
    pub strides: Vec<Size>,
    pub indirect: Option<Reg>,
}

pub enum Action {
    Store(Address, Reg, Write),
    Check { holds: Reg, witness: Reg, failure: (Failure, SourceLoc) },
}

impl Draft {
    pub fn add(&mut self, op: Op, dtype: DType) -> Reg {
        *self.known.entry((op, dtype)).or_insert_with_key(|inst| self.insts.push(inst.clone()))
    }

    pub fn constant(&mut self, element: Element) -> Reg {
        let element = Element { dtype: element.dtype.held_as(), ..element };
        self.add(Op::Const(element), element.dtype)
    }

    pub fn scalar(&mut self, scalar: Scalar) -> Reg {
        match scalar.as_const() {
            Some(element) => self.constant(element),
            None => {
                let dtype = scalar.kind().dtype();
                self.add(Op::Scalar(scalar), dtype)
            }
        }
    }

    pub fn as_const(&self, reg: Reg) -> Option<Element> {
        if let Op::Const(element) = self.insts[reg].0 { Some(element) } else { None }
    }

    pub fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.apply(ElementOp::Binary(op), &[a, b])
    }

    /// The operation of a primitive, whose first operand is a `from`, on registers that hold foreign types as bytes.
    pub fn map(&mut self, op: ElementOp, from: DType, operands: &[Reg]) -> Reg {
        match op {
            ElementOp::Cast(to) if let Some(format) = to.float8() => self.narrow(format, operands[0]),
            ElementOp::Cast(_) if let Some(format) = from.float8() => self.widen(format, operands[0]),
            ElementOp::Bitcast(to) => self.apply(ElementOp::Bitcast(to.held_as()), operands),
            _ => self.apply(op, operands),
        }
    }

    pub fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        if let Some(elements) = operands.iter().map(|&reg| self.as_const(reg)).collect::<Option<SmallVec<[_; 3]>>>()
            && let Some(result) = op.fold(&elements)
        {
            return self.constant(result);
        }
        if let Some(same) = self.simplified(op, operands) {
            return same;
        }
        let dtypes: SmallVec<[DType; 3]> = operands.iter().map(|&reg| self.insts[reg].1).collect();
        self.add(Op::Apply(op, operands.into()), op.result_type(&dtypes).expect("primitives are well typed"))
    }

    /// An existing register with exactly the same bits, NaN payloads aside.
    fn simplified(&self, op: ElementOp, operands: &[Reg]) -> Option<Reg> {
        let is = |reg: Reg, value: i64| self.as_const(reg).is_some_and(|c| c == Element::int(c.dtype, value));
        match (op, operands) {
            (ElementOp::Select, &[condition, a, b]) => match self.as_const(condition) {
                Some(condition) => Some(if condition.is_true() { a } else { b }),
                None => (a == b).then_some(a),
            },
            (ElementOp::Binary(Binary::Mul | Binary::Div), &[a, b]) if is(b, 1) => Some(a),
            (ElementOp::Binary(Binary::Mul), &[a, b]) if is(a, 1) => Some(b),
            (ElementOp::Binary(Binary::Add), &[a, b]) if is(b, 0) && self.insts[a].1.is_integer() => Some(a),
            (ElementOp::Bitcast(to), &[a]) if self.insts[a].1 == to => Some(a),
            (ElementOp::Cast(to), &[a]) => match &self.insts[a] {
                (_, from) if *from == to => Some(a),
                (Op::Apply(ElementOp::Cast(_), narrow), wide) if *wide == to.widened() => {
                    (self.insts[narrow[0]].1 == to).then_some(narrow[0])
                }
                _ => None,
            },
            _ => None,
        }
    }
}
