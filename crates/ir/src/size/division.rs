//! Division, with the rewrites that let a reshape and its inverse cancel.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::{Atom, Size, Term, floor_div, floor_mod};

type Factors = SmallVec<[Atom; 1]>;

impl Size {
    /// The polynomial `q` with `q * divisor == self`, if there is one.
    pub fn exact_div(&self, divisor: &Size) -> Option<Size> {
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return (b != 0 && a.wrapping_rem(b) == 0).then(|| a.wrapping_div(b).into());
        }
        let lead = divisor.leading_term()?;
        let (mut quotient, mut rest) = (Size::ZERO, self.clone());
        while let Some(term) = rest.leading_term() {
            let part = Size::from_terms([term.exact_div(&lead)?]);
            rest = rest - &part * divisor;
            quotient = quotient + part;
        }
        Some(quotient)
    }

    pub fn floor_div(&self, divisor: &Size) -> Size {
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return floor_div(a, b).into();
        }
        if !self.may_rewrite_division(divisor) {
            return Atom::FloorDiv(self.clone(), divisor.clone()).into();
        }
        let (quotient, rest) = self.split_multiples(divisor);
        if rest.surely_within(divisor) {
            return quotient;
        }
        if let Some((high, _, unit)) = rest.split_digits(divisor) {
            return quotient + high.floor_div(&divisor.exact_div(&unit).expect("a digit's unit divides the divisor"));
        }
        match rest.as_atom() {
            Some(Atom::FloorDiv(a, b)) if a.may_rewrite_division(b) => quotient + a.floor_div(&(b * divisor)),
            Some(Atom::Mod(a, b)) if let Some(count) = b.exact_div(divisor).filter(Size::surely_nonnegative) => {
                quotient + a.floor_div(divisor).floor_mod(&count)
            }
            _ => quotient + Atom::FloorDiv(rest, divisor.clone()),
        }
    }

    pub fn floor_mod(&self, divisor: &Size) -> Size {
        if let (Some(a), Some(b)) = (self.as_const(), divisor.as_const()) {
            return floor_mod(a, b).into();
        }
        if !self.may_rewrite_division(divisor) {
            return Atom::Mod(self.clone(), divisor.clone()).into();
        }
        let (_, rest) = self.split_multiples(divisor);
        if rest.surely_within(divisor) {
            return rest;
        }
        if let Some((high, low, unit)) = rest.split_digits(divisor) {
            return high.floor_mod(&divisor.exact_div(&unit).expect("a digit's unit divides the divisor")) * unit + low;
        }
        match rest.as_atom() {
            Some(Atom::Mod(a, b)) if a.may_rewrite_division(b) && b.exact_div(divisor).is_some() => {
                a.floor_mod(divisor)
            }
            _ => Atom::Mod(rest, divisor.clone()).into(),
        }
    }

    pub fn ceil_div(&self, divisor: &Size) -> Size {
        (self + divisor - 1).floor_div(divisor)
    }

    /// The indices into a tensor of `extents` of the element that is `self`-th in row-major order.
    pub fn unflatten(&self, extents: &[Size]) -> Vec<Size> {
        let mut indices = vec![Size::ZERO; extents.len()];
        let outermost = extents.iter().position(|extent| *extent != 1);
        let mut stride = Size::ONE;
        for (dim, extent) in extents.iter().enumerate().rev().filter(|(_, extent)| **extent != 1) {
            let count = self.floor_div(&stride);
            indices[dim] = if Some(dim) == outermost { count } else { count.floor_mod(extent) };
            stride = stride * extent;
        }
        indices
    }

    /// Joins digits again, as in `div(x, d) * d + mod(x, d)`, wherever that leaves fewer divisions.
    pub fn rejoin_digits(&self) -> Size {
        let divisions = |size: &Size| size.atoms().filter(|a| matches!(a, Atom::FloorDiv(..) | Atom::Mod(..))).count();
        let mut best = self.clone();
        loop {
            let shorter = best.atoms().find_map(|candidate| {
                let Atom::Mod(a, b) = candidate else { return None };
                let spelled = candidate.has_index().then(|| a - a.floor_div(b) * b)?;
                let whole =
                    best.map_atoms(|atom| if atom == candidate { spelled.clone() } else { atom.clone().into() });
                (divisions(&whole) < divisions(&best)).then_some(whole)
            });
            match shorter {
                Some(shorter) => best = shorter,
                None => return best,
            }
        }
    }

    /// The rewrites need a positive divisor. In an index map it is an extent, and no point is visited when that is 0.
    fn may_rewrite_division(&self, divisor: &Size) -> bool {
        let least = Size::from(i64::from(!self.has_index()));
        !divisor.has_index() && *divisor != 0 && least.surely_le(divisor)
    }

    fn surely_within(&self, extent: &Size) -> bool {
        self.surely_nonnegative() && self.surely_lt(extent)
    }

    /// As `quotient * divisor + rest`, moving what plainly divides.
    fn split_multiples(&self, divisor: &Size) -> (Size, Size) {
        let mut quotient = Size::ZERO;
        for (factors, weight) in self.by_varying_factors() {
            let whole = match (weight.exact_div(divisor), divisor.as_const()) {
                (Some(whole), _) => whole,
                (None, Some(divisor)) if factors.is_empty() => Size::from_terms(weight.terms().filter_map(|term| {
                    let coefficient = term.coefficient.div_euclid(divisor);
                    (term.factors.is_empty() || term.coefficient % divisor == 0).then_some(Term { coefficient, ..term })
                })),
                (None, _) => continue,
            };
            quotient = quotient + Size::from_terms([Term { factors, coefficient: 1 }]) * whole;
        }
        let rest = self - &quotient * divisor;
        (quotient, rest)
    }

    /// As `(high, low, unit)` with `self == high * unit + low` and `low` in `0..unit`, for a `unit` dividing `divisor`.
    fn split_digits(&self, divisor: &Size) -> Option<(Size, Size, Size)> {
        let weights = self.by_varying_factors().into_iter().filter(|(factors, _)| !factors.is_empty());
        let units = weights.map(|(_, weight)| if weight.hint() < 0 { -weight } else { weight });
        units.filter(|unit| *unit != 1 && unit.surely_nonnegative() && divisor.exact_div(unit).is_some()).find_map(
            |unit| {
                let (high, low) = self.split_multiples(&unit);
                low.surely_within(&unit).then_some((high, low, unit))
            },
        )
    }

    /// The terms, grouped by those of their factors that contain loop variables.
    pub(super) fn by_varying_factors(&self) -> Vec<(Factors, Size)> {
        let mut groups = BTreeMap::<Factors, Vec<Term>>::new();
        for Term { factors, coefficient } in self.terms() {
            let (varying, factors) = factors.into_iter().partition(Atom::has_index);
            groups.entry(varying).or_default().push(Term { factors, coefficient });
        }
        groups.into_iter().map(|(varying, terms)| (varying, Size::from_terms(terms))).collect()
    }

    /// The largest term by degree and then by factors, an order that multiplication keeps.
    fn leading_term(&self) -> Option<Term> {
        self.terms().max_by(|a, b| (a.factors.len(), &a.factors).cmp(&(b.factors.len(), &b.factors)))
    }
}

impl Term {
    fn exact_div(&self, divisor: &Term) -> Option<Term> {
        let mut factors = self.factors.clone();
        for atom in &divisor.factors {
            factors.remove(factors.iter().position(|factor| factor == atom)?);
        }
        let coefficient = self.coefficient.wrapping_div(divisor.coefficient);
        (self.coefficient.wrapping_rem(divisor.coefficient) == 0).then_some(Term { factors, coefficient })
    }
}
