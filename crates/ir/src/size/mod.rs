//! Integers that are known only at run time: sizes, strides, offsets and indices.
//!
//! A [`Size`] is a polynomial in canonical form, so equal polynomials compare equal. The converse fails: PyTorch may
//! know by a guard that two different polynomials are equal, so a mismatch is never proof of an error.
//! A size carries all that is known about it (hints and bounds), and needs no table to be understood.

mod bounds;
mod division;

use std::fmt;
use std::ops::{Add, Mul, Neg, Sub};
use std::sync::Arc;

use num_bigint::BigInt;
use num_integer::Integer;
use num_traits::{CheckedAdd, CheckedDiv, CheckedMul, ToPrimitive};
use smallvec::SmallVec;

use crate::scalar::{Bindings, Formula, ScalarError, Symbol};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(Repr);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Repr {
    Const(i64),
    /// Sorted by factors, none of which repeats; no coefficient is 0, and some term has factors.
    Poly(Arc<[Term]>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term {
    /// Sorted; a power repeats its atom.
    pub factors: SmallVec<[Atom; 1]>,
    pub coefficient: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Atom {
    Symbol(Symbol),
    /// A loop variable in `0..extent`. Only index maps contain these.
    Index {
        id: usize,
        extent: Size,
    },
    /// These two round down, as Python does. A zero divisor gives 0.
    FloorDiv(Size, Size),
    Mod(Size, Size),
    Min(Size, Size),
    Max(Size, Size),
    /// An integer that comes from arithmetic on floats or bools, such as `int(n * 0.7)`.
    Formula(Arc<Formula>),
}

impl Size {
    pub const ZERO: Size = Size(Repr::Const(0));
    pub const ONE: Size = Size(Repr::Const(1));

    /// The loop variable `id`, or 0 if that is the only value it takes.
    pub fn index(id: usize, extent: &Size) -> Size {
        if *extent == 1 { Size::ZERO } else { Atom::Index { id, extent: extent.clone() }.into() }
    }

    /// One loop variable for each of `extents`, numbered from 0.
    pub fn indices(extents: &[Size]) -> Vec<Size> {
        extents.iter().enumerate().map(|(id, extent)| Size::index(id, extent)).collect()
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Size>) -> Size {
        sizes.into_iter().fold(Size::ONE, |product, size| product * size)
    }

    /// `Σ index · stride`.
    pub fn dot(indices: &[Size], strides: &[Size]) -> Size {
        indices.iter().zip(strides).fold(Size::ZERO, |sum, (index, stride)| sum + index * stride)
    }

    pub fn as_const(&self) -> Option<i64> {
        match self.0 {
            Repr::Const(value) => Some(value),
            Repr::Poly(_) => None,
        }
    }

    /// False only if the two are known to differ: PyTorch may hold a guard that makes two polynomials equal.
    pub fn may_equal(&self, other: &Size) -> bool {
        self.as_const().zip(other.as_const()).is_none_or(|(a, b)| a == b)
    }

    pub fn as_atom(&self) -> Option<&Atom> {
        match &self.0 {
            Repr::Poly(terms) if terms.len() == 1 && terms[0].coefficient == 1 && terms[0].factors.len() == 1 => {
                Some(&terms[0].factors[0])
            }
            _ => None,
        }
    }

    pub fn terms(&self) -> impl Iterator<Item = Term> + '_ {
        let (constant, terms): (_, &[Term]) = match &self.0 {
            Repr::Const(value) => (*value, &[]),
            Repr::Poly(terms) => (0, terms),
        };
        let constant = (constant != 0).then(|| Term { factors: SmallVec::new(), coefficient: constant });
        constant.into_iter().chain(terms.iter().cloned())
    }

    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Size {
        let mut terms: Vec<Term> = terms.into_iter().collect();
        terms.sort_by(|a, b| a.factors.cmp(&b.factors));
        terms.dedup_by(|next, kept| {
            let alike = next.factors == kept.factors;
            if alike {
                kept.coefficient = kept.coefficient.wrapping_add(next.coefficient);
            }
            alike
        });
        terms.retain(|term| term.coefficient != 0);
        match &terms[..] {
            [] => Size::ZERO,
            [only] if only.factors.is_empty() => only.coefficient.into(),
            _ => Size(Repr::Poly(terms.into())),
        }
    }

    /// The atoms at the top level of the polynomial, with repeats.
    pub fn atoms(&self) -> impl Iterator<Item = &Atom> {
        let terms: &[Term] = if let Repr::Poly(terms) = &self.0 { terms } else { &[] };
        terms.iter().flat_map(|term| &term.factors)
    }

    /// Calls `visit` on every atom, nested ones first. An index's extent counts as nested in it.
    pub fn visit(&self, visit: &mut impl FnMut(&Atom)) {
        for atom in self.atoms() {
            match atom {
                Atom::FloorDiv(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => {
                    a.visit(visit);
                    b.visit(visit);
                }
                Atom::Index { extent, .. } => extent.visit(visit),
                Atom::Symbol(_) | Atom::Formula(_) => {}
            }
            visit(atom);
        }
    }

    pub fn collect_symbols(&self, symbols: &mut Vec<Symbol>) {
        self.visit(&mut |atom| match atom {
            Atom::Symbol(symbol) => symbols.push(*symbol),
            Atom::Formula(formula) => formula.operands.iter().for_each(|operand| operand.collect_symbols(symbols)),
            _ => {}
        });
    }

    pub fn has_index(&self) -> bool {
        self.atoms().any(Atom::has_index)
    }

    /// Rebuilds the polynomial with `replace(atom)` for each top-level atom.
    pub fn map_atoms(&self, mut replace: impl FnMut(&Atom) -> Size) -> Size {
        let Repr::Poly(terms) = &self.0 else { return self.clone() };
        if let Some(atom) = self.as_atom() {
            return replace(atom);
        }
        let mut expanded = Vec::new();
        for term in terms.iter() {
            let product = term.factors.iter().fold(Size::from(term.coefficient), |p, atom| p * replace(atom));
            expanded.extend(product.terms());
        }
        Size::from_terms(expanded)
    }

    /// Replaces each loop variable `id` by `values[id]`, all at once.
    pub fn substitute(&self, values: &[Size]) -> Size {
        self.map_atoms(|atom| match atom {
            Atom::Index { id, .. } => values[*id].clone(),
            _ if !atom.has_index() => atom.clone().into(),
            Atom::FloorDiv(a, b) => a.substitute(values).floor_div(&b.substitute(values)),
            Atom::Mod(a, b) => a.substitute(values).floor_mod(&b.substitute(values)),
            Atom::Min(a, b) => a.substitute(values).minimum(&b.substitute(values)),
            Atom::Max(a, b) => a.substitute(values).maximum(&b.substitute(values)),
            Atom::Symbol(_) | Atom::Formula(_) => atom.clone().into(),
        })
    }

    /// As `offset + Σ strides[id] · index(id)` over `rank` loop variables, if it has that form.
    pub fn as_affine(&self, rank: usize) -> Option<(Size, Vec<Size>)> {
        let (offset, strides, rest) = self.affine_part(rank);
        (rest == 0).then_some((offset, strides))
    }

    /// As `offset + Σ strides[id] · index(id) + rest` over the first `rank` loop variables.
    pub fn affine_part(&self, rank: usize) -> (Size, Vec<Size>, Size) {
        let (mut offset, mut strides, mut rest) = (Vec::new(), vec![Vec::new(); rank], Vec::new());
        for mut term in self.terms() {
            let varying: SmallVec<[usize; 2]> =
                (0..term.factors.len()).filter(|&at| term.factors[at].has_index()).collect();
            match varying[..] {
                [] => offset.push(term),
                [at] => match term.factors[at] {
                    Atom::Index { id, .. } if id < rank => {
                        term.factors.remove(at);
                        strides[id].push(term);
                    }
                    _ => rest.push(term),
                },
                _ => rest.push(term),
            }
        }
        (Size::from_terms(offset), strides.into_iter().map(Size::from_terms).collect(), Size::from_terms(rest))
    }

    pub fn evaluate(&self, bindings: &Bindings) -> Result<i64, ScalarError> {
        self.evaluate_at(bindings, &[])
    }

    /// The value where each loop variable `id` is `indices[id]`.
    pub fn evaluate_at(&self, bindings: &Bindings, indices: &[i64]) -> Result<i64, ScalarError> {
        let quickly = self.fold(&|atom| match atom {
            Atom::Formula(formula) => Ok(formula.evaluate(bindings)?.to_i64()),
            _ => atom.variable(bindings, indices),
        });
        match quickly {
            // It may have been a value on the way that did not fit.
            Err(ScalarError::Overflow) => self.exactly_at(bindings, indices)?.to_i64().ok_or(ScalarError::Overflow),
            value => value,
        }
    }

    pub fn evaluate_exactly(&self, bindings: &Bindings) -> Result<BigInt, ScalarError> {
        // Most fit in a word, and that way allocates nothing for each term.
        self.evaluate(bindings).map(BigInt::from).or_else(|_| self.exactly_at(bindings, &[]))
    }

    fn exactly_at(&self, bindings: &Bindings, indices: &[i64]) -> Result<BigInt, ScalarError> {
        self.fold(&|atom| match atom {
            Atom::Formula(formula) => formula.evaluate_exactly(bindings)?.to_int(),
            _ => atom.variable(bindings, indices).map(BigInt::from),
        })
    }

    /// A typical value: the one at recording, or a guess. It may guide a choice but never decides a result.
    pub fn hint(&self) -> i64 {
        let leaf = |atom: &Atom| match atom {
            Atom::Symbol(symbol) => Ok(symbol.hint),
            Atom::Formula(formula) => Ok(formula.hint().to_i64()),
            _ => Ok(0),
        };
        self.fold(&leaf).unwrap_or(1)
    }

    /// The length of its longest coefficient, those in divisions included.
    pub(crate) fn coefficient_bits(&self) -> u32 {
        let own = self.terms().map(|term| u64::BITS - term.coefficient.unsigned_abs().leading_zeros());
        let nested = self.atoms().filter_map(|atom| match atom {
            Atom::FloorDiv(a, b) | Atom::Mod(a, b) => Some(a.coefficient_bits().max(b.coefficient_bits())),
            _ => None,
        });
        own.chain(nested).max().unwrap_or(0)
    }

    /// Computes in the integers `N`. `leaf` gives the atoms that are not made of other sizes.
    fn fold<N>(&self, leaf: &impl Fn(&Atom) -> Result<N, ScalarError>) -> Result<N, ScalarError>
    where
        N: Integer + From<i64> + CheckedAdd + CheckedMul + CheckedDiv,
    {
        let terms = match &self.0 {
            Repr::Const(value) => return Ok((*value).into()),
            Repr::Poly(terms) => terms,
        };
        let divide = |a: &Size, b: &Size, part: fn(&N, &N) -> N| {
            let (a, b) = (a.fold(leaf)?, b.fold(leaf)?);
            if b.is_zero() { Ok(b) } else { a.checked_div(&b).map(|_| part(&a, &b)).ok_or(ScalarError::Overflow) }
        };
        let mut sum = N::zero();
        for term in terms.iter() {
            let mut product = N::from(term.coefficient);
            for atom in &term.factors {
                let factor = match atom {
                    Atom::FloorDiv(a, b) => divide(a, b, N::div_floor)?,
                    Atom::Mod(a, b) => divide(a, b, N::mod_floor)?,
                    Atom::Min(a, b) => a.fold(leaf)?.min(b.fold(leaf)?),
                    Atom::Max(a, b) => a.fold(leaf)?.max(b.fold(leaf)?),
                    _ => leaf(atom)?,
                };
                product = product.checked_mul(&factor).ok_or(ScalarError::Overflow)?;
            }
            sum = sum.checked_add(&product).ok_or(ScalarError::Overflow)?;
        }
        Ok(sum)
    }
}

fn floor_div(a: i64, b: i64) -> i64 {
    if b == 0 { 0 } else { a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && (a < 0) != (b < 0)) }
}

fn floor_mod(a: i64, b: i64) -> i64 {
    if b == 0 { 0 } else { a.wrapping_sub(floor_div(a, b).wrapping_mul(b)) }
}

impl Atom {
    fn variable(&self, bindings: &Bindings, indices: &[i64]) -> Result<i64, ScalarError> {
        match self {
            Self::Symbol(symbol) => Ok(bindings.get(*symbol)?.to_i64()),
            Self::Index { id, .. } => indices.get(*id).copied().ok_or(ScalarError::Unbound),
            _ => unreachable!("`fold` computes compound atoms"),
        }
    }

    pub fn has_index(&self) -> bool {
        match self {
            Self::Index { .. } => true,
            Self::FloorDiv(a, b) | Self::Mod(a, b) | Self::Min(a, b) | Self::Max(a, b) => {
                a.has_index() || b.has_index()
            }
            Self::Symbol(_) | Self::Formula(_) => false,
        }
    }
}

impl Default for Size {
    fn default() -> Self {
        Size::ZERO
    }
}

impl From<i64> for Size {
    fn from(value: i64) -> Size {
        Size(Repr::Const(value))
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Size {
        size.clone()
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Size {
        Size(Repr::Poly(Arc::new([Term { factors: SmallVec::from_buf([atom]), coefficient: 1 }])))
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Size {
        Atom::Symbol(symbol).into()
    }
}

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.0 == Repr::Const(*other)
    }
}

fn add(a: &Size, b: &Size) -> Size {
    match (&a.0, &b.0) {
        (Repr::Const(a), Repr::Const(b)) => a.wrapping_add(*b).into(),
        (Repr::Const(0), _) => b.clone(),
        (_, Repr::Const(0)) => a.clone(),
        _ => Size::from_terms(a.terms().chain(b.terms())),
    }
}

fn mul(a: &Size, b: &Size) -> Size {
    match (&a.0, &b.0) {
        (Repr::Const(a), Repr::Const(b)) => a.wrapping_mul(*b).into(),
        (Repr::Const(1), _) => b.clone(),
        (_, Repr::Const(1)) => a.clone(),
        _ => Size::from_terms(a.terms().flat_map(|left| {
            b.terms().map(move |mut term| {
                term.factors.extend(left.factors.iter().cloned());
                term.factors.sort();
                term.coefficient = term.coefficient.wrapping_mul(left.coefficient);
                term
            })
        })),
    }
}

fn sub(a: &Size, b: &Size) -> Size {
    add(a, &-b)
}

macro_rules! operator {
    ($Trait:ident, $method:ident) => {
        impl<T: Into<Size>> $Trait<T> for Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                $method(&self, &other.into())
            }
        }
        impl<T: Into<Size>> $Trait<T> for &Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                $method(self, &other.into())
            }
        }
    };
}
operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);

impl Neg for &Size {
    type Output = Size;
    fn neg(self) -> Size {
        self * -1
    }
}

impl Neg for Size {
    type Output = Size;
    fn neg(self) -> Size {
        self * -1
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = match &self.0 {
            Repr::Const(value) => return write!(f, "{value}"),
            Repr::Poly(terms) => terms,
        };
        for (position, Term { factors, coefficient }) in terms.iter().rev().enumerate() {
            f.write_str(match (position, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let magnitude = coefficient.unsigned_abs();
            let number = (magnitude != 1 || factors.is_empty()).then(|| magnitude.to_string());
            let parts: Vec<_> = number.into_iter().chain(factors.iter().map(Atom::to_string)).collect();
            f.write_str(&parts.join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Atom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Symbol(symbol) => write!(f, "{symbol}"),
            Self::Index { id, .. } => write!(f, "i{id}"),
            Self::FloorDiv(a, b) => write!(f, "div({a}, {b})"),
            Self::Mod(a, b) => write!(f, "mod({a}, {b})"),
            Self::Min(a, b) => write!(f, "min({a}, {b})"),
            Self::Max(a, b) => write!(f, "max({a}, {b})"),
            Self::Formula(formula) => write!(f, "{formula}"),
        }
    }
}
