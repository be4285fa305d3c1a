//! What operators take besides tensors: sizes, numbers, lists and names.

use std::fmt;
use std::ops::{Add, Mul, Sub};

use firesteel_ir::{self as ir, ScalarKind, Symbol};

use crate::{DType, Value};

/// The length of a dimension: a number, a symbol, or a polynomial in symbols.
///
/// ```
/// # use firesteel::Size;
/// let rows = Size::symbol(0);
/// assert_eq!((&rows * 2 + 1).to_string(), "2*s0 + 1");
/// assert_eq!((&rows + 3 - &rows).as_constant(), Some(3));
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Size(pub(crate) ir::Size);

/// Sizes of 0 and 1 change what operators mean, so they get code of their own and a symbol is at least 2. Its hint only
/// has to be large enough for threads, and unlike that of any other.
pub(crate) fn symbol(number: u8) -> Symbol {
    Symbol { id: number.into(), kind: ScalarKind::Int, least: Some(2), hint: 509 + 2 * i64::from(number) }
}

impl Size {
    /// The size that is written `s0`, `s1` and so on. Each run takes its value from the first input that has it, alone,
    /// as a dimension.
    pub fn symbol(number: u8) -> Self {
        Self(symbol(number).into())
    }

    /// Its value, if that depends on no symbol.
    pub fn as_constant(&self) -> Option<i64> {
        self.0.as_const()
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Self {
        size.clone()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident),*) => {$(
        impl<T: Into<Size>> $trait<T> for &Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                Size((&self.0).$method(other.into().0))
            }
        }

        impl<T: Into<Size>> $trait<T> for Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                (&self).$method(other)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul);

/// One argument of an operator. [`args!`](crate::args) makes them from [`Value`]s, numbers, booleans, [`Size`]s,
/// [`DType`]s, strings, and arrays, slices and options of those.
#[derive(Clone, Debug)]
pub struct Arg(pub(crate) ir::Arg<Value>);

impl Arg {
    /// Python's `None`, which gives an optional argument its default.
    pub const NONE: Self = Self(ir::Arg::None);
}

macro_rules! conversions {
    ($($value:ident: $type:ty => $arg:expr),* $(,)?) => {$(
        impl From<$type> for Arg {
            fn from($value: $type) -> Self {
                Self($arg)
            }
        }
    )*};
}
conversions! {
    value: Value => ir::Arg::Tensor(value),
    flag: bool => ir::Arg::Scalar(flag.into()),
    number: f64 => ir::Arg::Scalar(number.into()),
    number: f32 => ir::Arg::Scalar(f64::from(number).into()),
    size: Size => ir::Arg::Scalar(size.0.into()),
    size: &Size => ir::Arg::Scalar(size.0.clone().into()),
    dtype: DType => ir::Arg::DType(dtype.inner()),
    text: &str => ir::Arg::Str(text.into()),
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl From<$type> for Size {
            fn from(number: $type) -> Self {
                Self(i64::try_from(number as i128).unwrap_or(i64::MAX).into())
            }
        }

        impl From<$type> for Arg {
            fn from(number: $type) -> Self {
                Size::from(number).into()
            }
        }
    )*};
}
integers!(i32, i64, usize);

impl<T: Into<Arg>> From<Option<T>> for Arg {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::NONE, Into::into)
    }
}

impl<T: Into<Arg>> From<Vec<T>> for Arg {
    fn from(items: Vec<T>) -> Self {
        Self(ir::Arg::List(items.into_iter().map(|item| item.into().0).collect()))
    }
}

impl<T: Into<Arg>, const N: usize> From<[T; N]> for Arg {
    fn from(items: [T; N]) -> Self {
        Vec::from(items).into()
    }
}

impl<T: Into<Arg> + Clone> From<&[T]> for Arg {
    fn from(items: &[T]) -> Self {
        items.to_vec().into()
    }
}

/// A `&[Arg]` from values of different types. It may itself be an argument, as a list.
#[macro_export]
macro_rules! args {
    ($($arg:expr),* $(,)?) => {
        &[$($crate::Arg::from($arg)),*] as &[$crate::Arg]
    };
}

/// A `&[Size]` from numbers and [`Size`]s. It may also be an argument, as a list.
#[macro_export]
macro_rules! sizes {
    ($($size:expr),* $(,)?) => {
        &[$($crate::Size::from($size)),*] as &[$crate::Size]
    };
}
