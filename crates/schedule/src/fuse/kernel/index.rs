//! Index maps as addresses, conditions and instructions.

use firesteel_ir::kernel::Reg;
use firesteel_ir::prim::Part;
use firesteel_ir::{Atom, Binary, Compare, DType, Element, ElementOp, Size, TensorType, prim};

use super::axes::{Axes, MOST_COPIES, Wish};
use super::draft::{Address, Draft, Op};

pub struct Indexer<'a> {
    pub draft: Draft,
    pub axes: &'a Axes,
    /// The registers of the loop variables that follow those of the axes: indices read from data.
    data: Vec<Reg>,
}

impl<'a> Indexer<'a> {
    pub fn new(axes: &'a Axes) -> Self {
        Self { draft: Draft::default(), axes, data: Vec::new() }
    }

    /// An index from data as a loop variable, clamped to `extent`.
    pub fn clamped(&mut self, index: Reg, extent: &Size) -> Size {
        let (first, last) = (self.compute(&Size::ZERO), self.compute(&(extent - 1)));
        let below = self.draft.binary(Binary::Min, index, last);
        let within = self.draft.binary(Binary::Max, below, first);
        let known = self.data.iter().position(|&reg| reg == within).unwrap_or_else(|| {
            self.data.push(within);
            self.data.len() - 1
        });
        Size::index(self.axes.all.len() + known, extent)
    }

    pub fn address(&mut self, value: prim::Value, ty: &TensorType, index: &[Size]) -> Address {
        let (offset, strides, rest) = Size::dot(index, &ty.strides).rejoin_digits().affine_part(self.axes.all.len());
        let indirect = (rest != 0).then(|| self.compute(&rest));
        Address { value, dtype: ty.dtype.held_as(), offset, strides, indirect }
    }

    /// The address of an element, or of one part of a complex one.
    pub fn address_of_part(
        &mut self,
        value: prim::Value,
        ty: &TensorType,
        index: &[Size],
        part: Option<Part>,
    ) -> Address {
        let Some(part) = part else { return self.address(value, ty, index) };
        let strides = ty.strides.iter().map(|stride| stride * 2).collect();
        let real = self.address(value, &TensorType { strides, ..ty.clone() }, index);
        Address { offset: &real.offset + part as i64, ..real }
    }

    /// Whether `index < end`. If that changes along an axis, wishes it unrolled so that it does not.
    pub fn is_below(&mut self, index: &Size, end: &Size) -> Reg {
        if index.surely_lt(end) || end.surely_le(index) {
            return self.draft.constant(Element::bool(index.surely_lt(end)));
        }
        if let Some((offset, strides)) = index.as_affine(self.axes.all.len())
            && let Some(axis) = strides.iter().position(|stride| *stride != 0)
            && let Some(boundary) = (end - offset).exact_div(&strides[axis])
        {
            let mut pieces =
                (2..=MOST_COPIES as i64).filter_map(|count| self.axes.all[axis].length.exact_div(&count.into()));
            let length =
                pieces.find(|length| boundary.exact_div(length).is_some_and(|count| count.as_const().is_some()));
            self.draft.wishes.extend(length.map(|length| Wish { axis, length, unroll_outer: true }));
        }
        let operands = [self.compute(index), self.compute(end)];
        self.draft.apply(ElementOp::Compare(Compare::Lt), &operands)
    }

    pub fn compute(&mut self, size: &Size) -> Reg {
        let (varying, fixed): (Vec<_>, Vec<_>) =
            size.terms().partition(|term| term.factors.iter().any(Atom::has_index));
        let mut sum = self.draft.scalar(Size::from_terms(fixed).into());
        for mut term in varying {
            let atoms: Vec<Atom> = term.factors.iter().filter(|atom| atom.has_index()).cloned().collect();
            term.factors.retain(|atom| !atom.has_index());
            let mut product = self.draft.scalar(Size::from_terms([term]).into());
            for atom in &atoms {
                let factor = self.atom(atom);
                product = self.draft.binary(Binary::Mul, factor, product);
            }
            sum = self.draft.binary(Binary::Add, product, sum);
        }
        sum
    }

    fn atom(&mut self, atom: &Atom) -> Reg {
        match atom {
            Atom::Index { id, .. } => match id.checked_sub(self.axes.all.len()) {
                Some(data) => self.data[data],
                None => self.draft.add(Op::Position(*id), DType::I64),
            },
            Atom::FloorDiv(a, b) => self.floor_div(a, b),
            Atom::Mod(a, b) => {
                let (quotient, a, b) = (self.floor_div(a, b), self.compute(a), self.compute(b));
                let multiple = self.draft.binary(Binary::Mul, quotient, b);
                self.draft.binary(Binary::Sub, a, multiple)
            }
            Atom::Min(a, b) | Atom::Max(a, b) => {
                let (a, b) = (self.compute(a), self.compute(b));
                self.draft.binary(if matches!(atom, Atom::Min(..)) { Binary::Min } else { Binary::Max }, a, b)
            }
            Atom::Symbol(_) | Atom::Formula(_) => self.compute(&atom.clone().into()),
        }
    }

    fn floor_div(&mut self, dividend: &Size, divisor: &Size) -> Reg {
        let (_, strides, _) = dividend.affine_part(self.axes.all.len());
        for (axis, stride) in strides.iter().enumerate().filter(|(_, stride)| **stride != 0) {
            let length = divisor.exact_div(&if stride.hint() < 0 { -stride } else { stride.clone() });
            let length = length.filter(|length| *length != 1 && !length.has_index() && length.hint() > 0);
            self.draft.wishes.extend(length.map(|length| Wish { axis, length, unroll_outer: false }));
        }
        let (a, b) = (self.compute(dividend), self.compute(divisor));
        if let Some(power) = divisor.as_const().filter(|&divisor| divisor > 0 && divisor.count_ones() == 1) {
            let bits = self.compute(&i64::from(power.trailing_zeros()).into());
            return self.draft.binary(Binary::Shr, a, bits);
        }
        let truncated = self.draft.binary(Binary::Div, a, b);
        if dividend.surely_nonnegative() && divisor.surely_nonnegative() {
            return truncated;
        }
        let zero = self.compute(&Size::ZERO);
        let remainder = self.draft.binary(Binary::Rem, a, b);
        let signs = self.draft.binary(Binary::Xor, remainder, b);
        let inexact = self.draft.apply(ElementOp::Compare(Compare::Ne), &[remainder, zero]);
        let opposed = self.draft.apply(ElementOp::Compare(Compare::Lt), &[signs, zero]);
        let too_high = self.draft.binary(Binary::And, inexact, opposed);
        let correction = self.draft.apply(ElementOp::Cast(DType::I64), &[too_high]);
        self.draft.binary(Binary::Sub, truncated, correction)
    }
}
