//! Random elements, and random instructions whose results are exact.

use firesteel_ir::Binary::{self, Add, And, Div, Gcd, Max, Min, Mul, Or, Rem, Shl, Shr, Sub, Xor};
use firesteel_ir::DType::{self, BF16, Bool, F16, F32, F64, I16, I32, I64};
use firesteel_ir::Unary::{Abs, Ceil, Floor, Neg, Not, Round, Sqrt, Trunc};
use firesteel_ir::kernel::{Op, Reg};
use firesteel_ir::{Compare, Element, ElementOp, Reduction};

use super::{Generator, Known, Scope, Target};

pub(super) const REDUCTIONS: [Reduction; 5] =
    [Reduction::Sum, Reduction::Sum, Reduction::Prod, Reduction::Min, Reduction::Max];

impl Generator {
    pub(super) fn element(&mut self, dtype: DType) -> Element {
        let extreme = self.chance(self.extreme);
        let element = match dtype {
            Bool => Element::bool(self.rng.bool()),
            _ if extreme && self.rng.bool() => Element::from_bits(dtype, self.rng.u64(..)),
            _ if extreme && dtype.is_float() => {
                let size =
                    self.one_of(&[0.0, 0.0, f64::INFINITY, f64::NAN, 1e-40, 1e-310, 65520.0, 3e38, 2f64.powi(31)]);
                Element::float(dtype, if self.rng.bool() { size } else { -size })
            }
            _ if extreme => {
                let largest = i64::MAX >> (64 - 8 * dtype.bytes());
                Element::int(dtype, self.one_of(&[0, -1, largest, !largest, 31, 32, 63, 64]))
            }
            _ if dtype.is_float() && self.chance(15) => Element::float(dtype, f64::from(self.rng.i32(-8..=8)) / 2.0),
            _ if dtype.is_float() => Element::float(dtype, self.rng.f64() * 8.0 - 4.0),
            _ => Element::int(dtype, self.rng.i64(-20..70)),
        };
        // Libraries disagree on signalling NaNs, as in `pow(NaN, 0)`.
        if element.to_f64().is_nan() { Element::float(dtype, f64::NAN) } else { element }
    }

    pub(super) fn apply(&mut self, op: ElementOp, operands: &[Reg]) -> Reg {
        let dtypes: Vec<_> = operands.iter().map(|&reg| self.kernel.dtype(reg)).collect();
        let dtype = op.result_type(&dtypes).unwrap_or_else(|| panic!("{op:?} does not take {dtypes:?}"));
        self.push(dtype, Op::Apply(op, operands.into()))
    }

    pub(super) fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.apply(ElementOp::Binary(op), &[a, b])
    }

    pub(super) fn number(&mut self, dtype: DType, value: i64) -> Reg {
        self.push(dtype, Op::Const(Element::int(dtype, value)))
    }

    pub(super) fn with_number(&mut self, op: Binary, a: Reg, b: i64) -> Reg {
        let b = self.number(self.kernel.dtype(a), b);
        self.binary(op, a, b)
    }

    /// `x` where `keep` holds, and `other` elsewhere.
    pub(super) fn or_number(&mut self, keep: Reg, x: Reg, other: i64) -> Reg {
        let other = self.number(self.kernel.dtype(x), other);
        self.apply(ElementOp::Select, &[keep, x, other])
    }

    pub(super) fn is_below(&mut self, x: Reg, limit: i64) -> Reg {
        let limit = self.number(self.kernel.dtype(x), limit);
        self.apply(ElementOp::Compare(Compare::Lt), &[x, limit])
    }

    /// The float `x` if it is smaller than `limit` in size, and otherwise 1.
    pub(super) fn bounded(&mut self, x: Reg, limit: i64) -> Reg {
        let size = self.cast(x, self.kernel.dtype(x).widened());
        let size = self.apply(ElementOp::Unary(Abs), &[size]);
        let small = self.is_below(size, limit);
        self.or_number(small, x, 1)
    }

    fn without_nan(&mut self, x: Reg) -> Reg {
        if !self.kernel.dtype(x).is_float() {
            return x;
        }
        let wide = self.cast(x, self.kernel.dtype(x).widened());
        let ordered = self.apply(ElementOp::Compare(Compare::Eq), &[wide, wide]);
        self.or_number(ordered, x, 77)
    }

    /// Clears the sign of a float zero, which a minimum or maximum leaves open.
    pub(super) fn without_negative_zero(&mut self, x: Reg) -> Reg {
        if self.kernel.dtype(x).is_float() { self.with_number(Add, x, 0) } else { x }
    }

    pub(super) fn cast(&mut self, mut x: Reg, to: DType) -> Reg {
        let from = self.kernel.dtype(x);
        if from == to {
            return x;
        }
        if self.target == Target::Gpu && from.is_float() && to.is_integer() {
            x = self.bounded(x, 100);
        }
        self.apply(ElementOp::Cast(to), &[x])
    }

    /// The value of the same width in another type, by its bits.
    fn bitcast(&mut self, x: Reg, to: DType) -> Reg {
        let x = self.without_nan(x);
        let result = self.apply(ElementOp::Bitcast(to), &[x]);
        self.without_nan(result)
    }

    /// An `I64` that tells apart any two values of `x`, other than NaNs.
    pub(super) fn bits(&mut self, x: Reg) -> Reg {
        let bits = match self.kernel.dtype(x) {
            F16 | BF16 => self.bitcast(x, I16),
            F32 => self.bitcast(x, I32),
            F64 => self.bitcast(x, I64),
            _ => x,
        };
        self.cast(bits, I64)
    }

    /// An exact value of type `dtype`: an earlier one if possible, and unused ones first.
    pub(super) fn value(&mut self, scope: Scope, dtype: DType) -> Reg {
        let mut visible: Vec<_> =
            (0..self.pool.len()).filter(|&i| self.pool[i].scope.is_none() || self.pool[i].scope == scope).collect();
        self.rng.shuffle(&mut visible);
        let (same_type, unused) = (self.chance(70), self.chance(60));
        let misfit = |known: &Known| (same_type && self.kernel.dtype(known.reg) != dtype, unused && known.used);
        match visible.into_iter().min_by_key(|&i| misfit(&self.pool[i])) {
            Some(index) if self.chance(75) => {
                self.pool[index].used = true;
                self.cast(self.pool[index].reg, dtype)
            }
            _ => {
                let source = if self.chance(60) { dtype } else { self.any_dtype() };
                let reg = self.leaf(scope, source);
                self.pool.push(Known { reg, scope, used: true });
                self.cast(reg, dtype)
            }
        }
    }

    fn leaf(&mut self, scope: Scope, dtype: DType) -> Reg {
        let (element, axes) = (self.element(dtype), self.axes(scope));
        match self.rng.u32(..20) {
            0..2 => self.push(dtype, Op::Const(element)),
            2 => {
                let index = self.param(element);
                self.push(dtype, Op::Param(index))
            }
            3..5 if !axes.is_empty() => {
                let axis = self.one_of(&axes);
                self.push(I64, Op::Position(axis))
            }
            _ => self.load(scope, dtype),
        }
    }

    /// A type that arithmetic is done in.
    pub(super) fn wide_dtype(&mut self) -> DType {
        match self.any_dtype().widened() {
            Bool => I64,
            wide => wide,
        }
    }

    pub(super) fn operation(&mut self, scope: Scope) -> Reg {
        let (any, wide) = (self.any_dtype(), self.wide_dtype());
        let compare = ElementOp::Compare(self.one_of(&[Compare::Eq, Compare::Ne, Compare::Lt, Compare::Le]));
        let (op, dtypes) = match (self.rng.u32(..20), wide.is_float()) {
            (0..2, _) => (compare, vec![wide; 2]),
            (2..4, _) => (ElementOp::Select, vec![Bool, any, any]),
            (4, _) => (ElementOp::Binary(self.one_of(&[And, Or, Xor])), vec![Bool; 2]),
            (5, _) => (ElementOp::Unary(Not), vec![Bool]),
            (6..9, _) => {
                let (x, to) = (self.value(scope, any), self.one_of(&DType::NATIVE));
                let reinterpret = to.bytes() == any.bytes() && to != any && to != Bool && any != Bool;
                return if reinterpret && self.chance(70) { self.bitcast(x, to) } else { self.cast(x, to) };
            }
            (9, true) => (ElementOp::Fma, vec![wide; 3]),
            (10..13, true) => (ElementOp::Unary(self.one_of(&[Neg, Abs, Sqrt, Floor, Ceil, Trunc, Round])), vec![wide]),
            (10, false) => (ElementOp::Unary(self.one_of(&[Neg, Abs, Not])), vec![wide]),
            (11..14, false) => (ElementOp::Binary(self.one_of(&[And, Or, Xor, Shl, Shr, Gcd])), vec![wide; 2]),
            _ => (ElementOp::Binary(self.one_of(&[Add, Add, Sub, Mul, Mul, Div, Rem, Min, Max])), vec![wide; 2]),
        };
        let mut operands: Vec<_> = dtypes.iter().map(|&dtype| self.value(scope, dtype)).collect();
        if operands.len() == 2 && self.chance(20) {
            let constant = self.element(dtypes[1]);
            let replaced = std::mem::replace(&mut operands[1], self.push(dtypes[1], Op::Const(constant)));
            self.pool.push(Known { reg: replaced, scope, used: false });
        }
        let result = self.apply(op, &operands);
        if matches!(op, ElementOp::Binary(Min | Max)) { self.without_negative_zero(result) } else { result }
    }

    /// A value such that folding `count` of them gives the same bits in any order.
    pub(super) fn term(&mut self, scope: Scope, op: Reduction, dtype: DType, count: i64) -> Reg {
        let x = self.value(scope, dtype);
        match op {
            Reduction::Min | Reduction::Max => self.without_negative_zero(x),
            Reduction::Sum if !dtype.is_float() => x,
            Reduction::Prod if !dtype.is_float() => self.with_number(Or, x, 1),
            Reduction::Prod => {
                let negative = self.is_below(x, 0);
                let factor = self.number(dtype, if count <= 15 { -3 } else { -1 });
                self.or_number(negative, factor, 1)
            }
            Reduction::Sum => {
                let small = self.bounded(x, 16);
                let whole = self.apply(ElementOp::Unary(Floor), &[small]);
                let whole = self.without_negative_zero(whole);
                if self.chance(70) {
                    return whole;
                }
                // Infinities and NaN have the same effect wherever they come in a sum.
                let zero = self.binary(Sub, x, x);
                let finite = self.is_below(zero, 1);
                self.apply(ElementOp::Select, &[finite, whole, x])
            }
        }
    }

    pub(super) fn reduction(&mut self) -> Reg {
        let (space, op, dtype) =
            (self.rng.usize(..self.kernel.spaces.len()), self.one_of(&REDUCTIONS), self.wide_dtype());
        let value = self.term(Some(space), op, dtype, self.points(&self.inner_axes(Some(space))));
        self.push(dtype, Op::Reduce { op, value, space })
    }
}
