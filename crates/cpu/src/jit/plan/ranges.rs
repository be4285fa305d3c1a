//! Finds the `I64` values that fit in 32 bits, as most index arithmetic does. They need half the instructions.

use cranelift_entity::SecondaryMap;
use firesteel_ir::kernel::{Int, Kernel, Op, Reg};
use firesteel_ir::{Binary, DType, ElementOp, Unary};

/// The least and greatest value, of one that fits.
type Bounds = (i64, i64);

/// Values that fit lie strictly between the ends of `i32`, so that a clamped number compares with them as it should.
pub(super) fn small_values(kernel: &Kernel) -> SecondaryMap<Reg, bool> {
    let mut bounds = SecondaryMap::<Reg, Option<Bounds>>::new();
    let mut small = SecondaryMap::new();
    for (reg, inst) in kernel.insts.iter().filter(|(_, inst)| inst.dtype == DType::I64) {
        let found = match &inst.op {
            Op::Const(element) => Some((element.to_i64(), element.to_i64())),
            Op::Position(axis) => match kernel.extent(*axis) {
                Int::Const(extent) => Some((0, extent.max(1) - 1)),
                Int::Param { .. } => None,
            },
            Op::Apply(op, operands) => of_operation(*op, kernel.dtype(operands[0]), |index| bounds[operands[index]]),
            _ => None,
        };
        bounds[reg] = found.filter(|&(least, greatest)| least > i32::MIN.into() && greatest < i32::MAX.into());
        small[reg] = bounds[reg].is_some();
    }
    small
}

fn of_operation(op: ElementOp, first: DType, operand: impl Fn(usize) -> Option<Bounds>) -> Option<Bounds> {
    let size = |(least, greatest): Bounds| greatest.max(-least);
    let either = |a: Bounds, b: Bounds| (a.0.min(b.0), a.1.max(b.1));
    Some(match op {
        ElementOp::Cast(_) if first == DType::Bool => (0, 1),
        ElementOp::Cast(_) if first.is_integer() && first.bytes() < 4 => (i16::MIN.into(), i16::MAX.into()),
        ElementOp::Select => either(operand(1)?, operand(2)?),
        ElementOp::Unary(Unary::Neg) => operand(0).map(|(least, greatest)| (-greatest, -least))?,
        ElementOp::Unary(Unary::Abs) => (0, size(operand(0)?)),
        ElementOp::Binary(op) => {
            let (a, b) = (operand(0)?, operand(1)?);
            let is_natural = a.0 >= 0 && b.0 >= 0;
            match op {
                Binary::Add => (a.0 + b.0, a.1 + b.1),
                Binary::Sub => (a.0 - b.1, a.1 - b.0),
                Binary::Mul => {
                    [a.0 * b.0, a.0 * b.1, a.1 * b.0, a.1 * b.1].into_iter().map(|x| (x, x)).reduce(either)?
                }
                Binary::Min => (a.0.min(b.0), a.1.min(b.1)),
                Binary::Max => (a.0.max(b.0), a.1.max(b.1)),
                Binary::Div if is_natural => (0, a.1 / b.0.max(1)),
                Binary::Div => (-size(a), size(a)),
                Binary::Rem if is_natural => (0, a.1.min(b.1)),
                Binary::Rem => (-size(b), size(b)),
                Binary::And if is_natural => (0, a.1.min(b.1)),
                _ => return None,
            }
        }
        _ => return None,
    })
}
