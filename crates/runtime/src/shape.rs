//! Offsets, sizes and strides as numbers: found when loading if they are constant, and on each run otherwise.

use std::borrow::Cow;

use firesteel_ir::{Atom, Bindings, DType, Element, ScalarError, Size, Symbol};
use smallvec::SmallVec;

use crate::Layout;

pub(crate) type Numbers = SmallVec<[i64; 6]>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Extents {
    pub offset: i64,
    pub sizes: Numbers,
    pub strides: Numbers,
    /// Elements from the first to the last, gaps included. `None` if a size is negative or the count overflows.
    pub span: Option<i64>,
}

pub(crate) enum Shape {
    Fixed(Extents),
    Symbolic { offset: Size, sizes: Vec<Size>, strides: Vec<Size> },
}

impl Shape {
    pub fn new(offset: &Size, sizes: &[Size], strides: &[Size]) -> Self {
        let symbolic = Self::Symbolic { offset: offset.clone(), sizes: sizes.to_vec(), strides: strides.to_vec() };
        symbolic.evaluate(&Bindings::default()).map(Cow::into_owned).map_or(symbolic, Self::Fixed)
    }

    #[inline]
    pub fn evaluate(&self, bindings: &Bindings) -> Result<Cow<'_, Extents>, ScalarError> {
        match self {
            Self::Fixed(extents) => Ok(Cow::Borrowed(extents)),
            Self::Symbolic { offset, sizes, strides } => Extents::of(offset, sizes, strides, bindings).map(Cow::Owned),
        }
    }

    /// Gives each size or stride that is a symbol without a value the value that it has in `real`.
    pub fn bind(&self, real: &Layout<'_>, bindings: &mut Bindings) {
        let Self::Symbolic { sizes, strides, .. } = self else { return };
        for (declared, &value) in sizes.iter().zip(real.sizes).chain(strides.iter().zip(real.strides)) {
            if let Some(symbol) = as_symbol(declared).filter(|&symbol| bindings.get(symbol).is_err()) {
                bindings.set(symbol, Element::int(DType::I64, value));
            }
        }
    }
}

fn as_symbol(size: &Size) -> Option<Symbol> {
    if let Some(Atom::Symbol(symbol)) = size.as_atom() { Some(*symbol) } else { None }
}

impl Extents {
    fn of(offset: &Size, sizes: &[Size], strides: &[Size], bindings: &Bindings) -> Result<Self, ScalarError> {
        let value = |size: &Size| size.as_const().map_or_else(|| size.evaluate(bindings), Ok);
        let mut extents = Self { offset: value(offset)?, sizes: Numbers::new(), strides: Numbers::new(), span: None };
        for size in sizes {
            extents.sizes.push(value(size)?);
        }
        for stride in strides {
            extents.strides.push(value(stride)?);
        }
        extents.span = span(&extents.sizes, &extents.strides);
        Ok(extents)
    }

    /// Whether `strides` put every element where these strides do.
    pub fn has_strides(&self, strides: &[i64]) -> bool {
        let same = |((&size, ours), theirs)| size == 1 || ours == theirs;
        self.span == Some(0) || self.sizes.iter().zip(&self.strides).zip(strides).all(same)
    }
}

pub(crate) fn span(sizes: &[i64], strides: &[i64]) -> Option<i64> {
    if sizes.iter().any(|&size| size < 0) {
        return None;
    }
    if sizes.contains(&0) {
        return Some(0);
    }
    let reach = |span: i64, (&size, &stride): (&i64, &i64)| {
        span.checked_add(stride.checked_mul(size - 1).filter(|&reach| reach >= 0)?)
    };
    sizes.iter().zip(strides).try_fold(1, reach)
}
