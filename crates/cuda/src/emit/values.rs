//! Prints the instructions of a kernel for the points of one unit.

use firesteel_ir::DType;
use firesteel_ir::kernel::{Address, Int, Op, Reg};

use super::phase::{Point, Printer, put};
use super::{Word, expr};
use crate::schedule::Spread;

impl Printer<'_> {
    fn variable(&self, reg: Reg, unit: u32) -> String {
        if self.level(reg).is_some() { format!("{reg}u{unit}") } else { reg.to_string() }
    }

    /// The expression for `reg` at a point. A value of the row is the same for every unit.
    pub fn value(&self, reg: Reg, at: Point) -> String {
        let (variable, element) = (self.variable(reg, at.unit), at.element);
        match self.schedule.vectors.spread(reg) {
            Spread::Ramp if element > 0 => format!("({variable} + {element})"),
            Spread::Same | Spread::Ramp => variable,
            Spread::Packed => format!("({})", expr::unpack(self.kernel.dtype(reg), &variable, element)),
            Spread::Apart => format!("{variable}_{element}"),
        }
    }

    /// Defines `regs` one element after another, which keeps few of them alive at once.
    pub fn compute(&mut self, regs: &[Reg], level: Option<usize>, unit: u32) {
        for element in 0..self.schedule.width(level) {
            for &reg in regs {
                if element == 0 || self.schedule.vectors.spread(reg) == Spread::Apart {
                    self.define(reg, level, Point { unit, element });
                }
            }
        }
    }

    fn define(&mut self, reg: Reg, level: Option<usize>, at: Point) {
        let inst = &self.kernel.insts[reg];
        let (mut name, mut declared) = (self.value(reg, at), expr::register_type(inst.dtype).to_owned());
        let value = match &inst.op {
            Op::Const(element) => expr::literal(*element),
            Op::Param(index) => expr::from_bits(inst.dtype, &self.word(Word::Param(*index))),
            Op::Position(axis) => self.coordinate(*axis, at.unit),
            Op::Apply(op, operands) => {
                let dtype = operands.last().map_or(inst.dtype, |&last| self.kernel.dtype(last));
                expr::apply(*op, dtype, &operands.iter().map(|&operand| self.value(operand, at)).collect::<Vec<_>>())
            }
            Op::Load { address, mask } => {
                let pointer = self.pointer(address, level, at);
                let loaded = if self.schedule.vectors.spread(reg) == Spread::Packed {
                    (name, declared) =
                        (self.variable(reg, at.unit), expr::pack_type(inst.dtype, self.schedule.width(level)));
                    format!("load_pack((const {declared}*){pointer})")
                } else {
                    expr::from_memory(inst.dtype, &format!("*{pointer}"))
                };
                mask.map_or(loaded.clone(), |mask| format!("{} ? {loaded} : {declared}()", self.value(mask, at)))
            }
            Op::Reduce { .. } => unreachable!("a reduction is defined by its pass"),
        };
        put!(self, "const {declared} {name} = {value};");
    }

    pub fn pointer(&mut self, address: &Address, level: Option<usize>, at: Point) -> String {
        let mut terms = Vec::new();
        for &(axis, stride) in &address.strides {
            let mut position = self.coordinate(axis, at.unit);
            if at.element > 0 && self.vector_axis(level) == Some(axis) {
                position = format!("({position} + {})", at.element);
            }
            terms.push(match stride {
                Int::Const(1) => position,
                Int::Const(stride) if stride < 0 => format!("{position} * (idx){}", self.word(Word::Backwards(stride))),
                _ => format!("{position} * {}", self.int(stride)),
            });
        }
        if address.offset != Int::Const(0) || terms.is_empty() {
            terms.push(self.int(address.offset));
        }
        let indirect = address.indirect.map_or(String::new(), |reg| format!(" + {}", self.value(reg, at)));
        format!("({} + ({}){indirect})", self.word(Word::Buffer(address.buffer)), terms.join(" + "))
    }

    /// The members of a vector that holds `reg` for a whole unit.
    pub fn packed(&self, reg: Reg, unit: u32, width: u32) -> Vec<String> {
        let elements = |reg| (0..width).map(|element| self.value(reg, Point { unit, element })).collect::<Vec<_>>();
        let inst = &self.kernel.insts[reg];
        match &inst.op {
            // One instruction rounds and packs two floats.
            Op::Apply(firesteel_ir::ElementOp::Cast(DType::BF16), from) if self.kernel.dtype(from[0]) == DType::F32 => {
                elements(from[0]).chunks(2).map(|pair| format!("to_bf16_pair({}, {})", pair[0], pair[1])).collect()
            }
            _ => expr::pack(inst.dtype, &elements(reg)),
        }
    }
}
