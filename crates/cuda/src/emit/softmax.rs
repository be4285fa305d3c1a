//! Takes the maximum of a long row and the sum of its shifted exponentials in one walk.
//!
//! A thread shifts by its own maximum so far, and rescales its sum whenever that grows, and once more at the end.

use firesteel_ir::kernel::{Kernel, Op, Pass, Reg};
use firesteel_ir::{Binary, Element, ElementOp, Reduction, Unary};

use super::expr;
use super::phase::{Printer, put};

/// `peak = max(x)` and `sum = Σ exp(x - peak)`.
#[derive(Clone, Copy)]
pub(super) struct Softmax {
    x: Reg,
    peak: Reg,
    pub sum: Reg,
}

impl Softmax {
    /// Finds it if `first` takes the peak, and all that `second` does is the sum.
    pub fn find(kernel: &Kernel, first: &Pass, second: &Pass) -> Option<Self> {
        let op = |reg: Reg| &kernel.insts[reg].op;
        let (&[sum], []) = (&second.reductions[..], &second.effects[..]) else { return None };
        let &Op::Reduce { op: Reduction::Sum, value, space } = op(sum) else { return None };
        let Op::Apply(ElementOp::Unary(Unary::Exp), shifted) = op(value) else { return None };
        let Op::Apply(ElementOp::Binary(Binary::Sub), operands) = op(shifted[0]) else { return None };
        let (x, peak) = (operands[0], operands[1]);
        let is_peak = *op(peak) == Op::Reduce { op: Reduction::Max, value: x, space };
        (is_peak && first.reductions.contains(&peak)).then_some(Self { x, peak, sum })
    }
}

impl Printer<'_> {
    /// Keeps each peak as it is now, under a name that begins with `prefix`.
    fn remember_peaks(&mut self, prefix: &str, peak: Reg) {
        for name in self.sums(peak) {
            put!(self, "const auto {prefix}_{name} = {name};");
        }
    }

    pub fn accumulate_softmax(&mut self, reductions: &[Reg], Softmax { x, peak, sum }: Softmax, space: usize) {
        self.remember_peaks("old", peak);
        self.accumulate(reductions, space);
        let dtype = self.kernel.dtype(x);
        let (exp, lowest) = (expr::math("exp", dtype), expr::literal(Element::float(dtype, f64::NEG_INFINITY)));
        for (row, (peak, sum)) in (0..).zip(self.sums(peak).iter().zip(self.sums(sum))) {
            // While all terms so far are minus infinity, they add nothing, and must not make a NaN.
            put!(self, "const auto shift{row} = {peak} == {lowest} ? 0 : {peak};");
            let term = |at| format!("{exp}({} - shift{row})", self.value(x, at));
            let step = self.fold_step(Reduction::Sum, dtype, space, row, term);
            put!(self, "{sum} = {sum} * {exp}(old_{peak} - shift{row}) + {step};");
        }
    }

    pub fn close_softmax(&mut self, reductions: &[Reg], Softmax { x, peak, sum }: Softmax) {
        self.remember_peaks("own", peak);
        self.close_reductions(reductions);
        for (peak, sum) in self.sums(peak).iter().zip(self.sums(sum)) {
            put!(self, "{sum} *= {}(own_{peak} - {peak});", expr::math("exp", self.kernel.dtype(x)));
        }
        self.close_reductions(&[sum]);
    }
}
