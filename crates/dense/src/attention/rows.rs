//! The kernel that works on a band's rows of scores, in place. Its buffers are the scores, the normalizer, the mask
//! and the slopes.

use std::ops::Range;

use firesteel_ir::kernel::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, Reduction, Unary};

use super::Form;

const SCORES: usize = 0;
const NORMALIZER: usize = 1;
const MASK: usize = 2;
const SLOPES: usize = 3;
const KEY: Axis = Axis::Inner { space: 0, axis: 0 };

pub struct Params {
    pub rows: Range<usize>,
    pub keys: usize,
    /// Between the rows of the scores and slopes, of the normalizer, and of the mask.
    pub strides: [isize; 3],
    pub scale: f64,
}

impl Params {
    const ROWS: usize = 3;
    const KEYS: usize = 4;
    const FIRST_ROW: usize = 5;
    const SCALE: usize = 6;

    pub fn words(&self) -> [u64; 7] {
        let [scores, normalizer, mask] = self.strides.map(|stride| stride as u64);
        let [rows, keys, first] = [self.rows.len(), self.keys, self.rows.start].map(|count| count as u64);
        [scores, normalizer, mask, rows, keys, first, self.scale.to_bits()]
    }
}

pub fn kernel(dtype: DType, form: Form) -> Kernel {
    let mut k = Builder {
        dtype,
        kernel: Kernel {
            rows: vec![Int::Param { index: Params::ROWS, hint: 96 }],
            spaces: vec![vec![Int::Param { index: Params::KEYS, hint: 512 }]],
            buffers: vec![dtype; 4],
            params: [vec![DType::I64; Params::SCALE], vec![DType::F64]].concat(),
            ..Kernel::default()
        },
    };
    let scale = k.push(DType::F64, Op::Param(Params::SCALE));
    let scale = k.apply(ElementOp::Cast(dtype), &[scale]);
    let product = k.load(SCORES);
    let mut score = k.binary(Binary::Mul, product, scale);
    if form.masked {
        let mask = k.load(MASK);
        score = k.binary(Binary::Add, score, mask);
    }
    if form.causal {
        let [row, key, first] = [Op::Position(Axis::Row(0)), Op::Position(KEY), Op::Param(Params::FIRST_ROW)]
            .map(|op| k.push(DType::I64, op));
        let query = k.binary(Binary::Add, row, first);
        // Narrow positions compare a whole vector at a time, and no row of scores is that long.
        let positions = [key, query].map(|position| k.apply(ElementOp::Cast(DType::I32), &[position]));
        let (seen, unseen) = (k.apply(ElementOp::Compare(Compare::Le), &positions), k.constant(f64::NEG_INFINITY));
        score = k.apply(ElementOp::Select, &[seen, score, unseen]);
    }
    if form.backward {
        k.backward(score, scale)
    } else {
        k.forward(score)
    }
    k.kernel
}

struct Builder {
    dtype: DType,
    kernel: Kernel,
}

impl Builder {
    fn forward(&mut self, score: Reg) {
        let peak = self.reduce(Reduction::Max, score);
        let peak = self.replaced(peak, f64::NEG_INFINITY, 0.0);
        let power = self.exp_of_difference(score, peak);
        let sum = self.reduce(Reduction::Sum, power);
        let (sum, one) = (self.replaced(sum, 0.0, 1.0), self.constant(1.0));
        let share = self.binary(Binary::Div, one, sum);
        let weight = self.binary(Binary::Mul, power, share);
        self.store(SCORES, weight);
        let logarithm = self.apply(ElementOp::Unary(Unary::Log), &[sum]);
        let normalizer = self.binary(Binary::Add, peak, logarithm);
        self.store(NORMALIZER, normalizer);
    }

    fn backward(&mut self, score: Reg, scale: Reg) {
        let (normalizer, slope) = (self.load(NORMALIZER), self.load(SLOPES));
        let weight = self.exp_of_difference(score, normalizer);
        let weighted = self.binary(Binary::Mul, weight, slope);
        // Under a huge finite mask the normalizer rounds to the peak, and the weights no longer sum to one.
        let [weighted, total] = [weighted, weight].map(|terms| self.reduce(Reduction::Sum, terms));
        let total = self.replaced(total, 0.0, 1.0);
        let mean = self.binary(Binary::Div, weighted, total);
        let centred = self.binary(Binary::Sub, slope, mean);
        let scaled = self.binary(Binary::Mul, weight, scale);
        let gradient = self.binary(Binary::Mul, scaled, centred);
        self.store(SCORES, weight);
        self.store(SLOPES, gradient);
    }

    fn exp_of_difference(&mut self, a: Reg, b: Reg) -> Reg {
        let difference = self.binary(Binary::Sub, a, b);
        self.apply(ElementOp::Unary(Unary::Exp), &[difference])
    }

    fn replaced(&mut self, value: Reg, old: f64, new: f64) -> Reg {
        let (old, new) = (self.constant(old), self.constant(new));
        let found = self.apply(ElementOp::Compare(Compare::Eq), &[value, old]);
        self.apply(ElementOp::Select, &[found, new, value])
    }

    fn push(&mut self, dtype: DType, op: Op) -> Reg {
        self.kernel.insts.push(Inst { dtype, op })
    }

    fn constant(&mut self, value: f64) -> Reg {
        self.push(self.dtype, Op::Const(Element::float(self.dtype, value)))
    }

    fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        let dtypes: Vec<DType> = operands.iter().map(|&reg| self.kernel.dtype(reg)).collect();
        self.push(op.result_type(&dtypes).expect("the formulas above are well typed"), Op::Apply(op, operands.into()))
    }

    fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.apply(ElementOp::Binary(op), &[a, b])
    }

    fn reduce(&mut self, op: Reduction, value: Reg) -> Reg {
        self.push(self.dtype, Op::Reduce { op, value, space: 0 })
    }

    fn load(&mut self, buffer: usize) -> Reg {
        self.push(self.dtype, Op::Load { address: address(buffer), mask: None })
    }

    fn store(&mut self, buffer: usize, value: Reg) {
        let action = Action::Store { address: address(buffer), value, write: Write::Assign };
        self.kernel.effects.push(Effect { space: (buffer != NORMALIZER).then_some(0), action });
    }
}

fn address(buffer: usize) -> Address {
    let by_row = (Axis::Row(0), Int::Param { index: if buffer == SLOPES { SCORES } else { buffer }, hint: 528 });
    let strides = if buffer == NORMALIZER { vec![by_row] } else { vec![by_row, (KEY, Int::Const(1))] };
    Address { buffer, offset: Int::Const(0), strides, indirect: None }
}
