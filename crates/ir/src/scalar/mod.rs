//! Python numbers: typed, and perhaps known only at run time. `n - 1` and `n - 1.0` are different scalars.

mod number;

use std::fmt;
use std::sync::Arc;

use num_bigint::BigInt;
use smallvec::SmallVec;

pub use self::number::Number;
use crate::{Atom, Compare, DType, Element, ErrorKind, Size, Unary};

/// In the order of promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ScalarKind {
    Bool,
    Int,
    Float,
}

/// A number that an argument or a node (`item`, `nonzero`) gives at run time. Ids are dense within one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol {
    pub id: u32,
    pub kind: ScalarKind,
    /// For an integer, a bound that holds on every call.
    pub least: Option<i64>,
    /// The value at recording, or a guess if it depends on data.
    pub hint: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scalar {
    Bool(bool),
    Int(Size),
    /// The bits of a double.
    Float(u64),
    /// A float or a bool; integer symbols and formulas are inside `Int`.
    Symbol(Symbol),
    Formula(Arc<Formula>),
}

/// Arithmetic as Python does it, in the order that the program wrote it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Formula {
    pub op: ScalarOp,
    pub operands: Vec<Scalar>,
    pub kind: ScalarKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ScalarOp {
    Add,
    Sub,
    Mul,
    TrueDiv,
    FloorDiv,
    Mod,
    /// An integer only if both operands are, and then the exponent must not be negative.
    Pow,
    Min,
    Max,
    Neg,
    Abs,
    /// `float(x)`.
    Float,
    /// The same, and an error if it is finite but beyond the range of float32, as when ATen takes a coefficient.
    Single,
    /// These four give integers.
    Trunc,
    Floor,
    Ceil,
    Round,
    /// A function of the `math` module.
    Math(Unary),
    Compare(Compare),
    /// Bitwise for integers.
    And,
    Or,
    Xor,
    Not,
    /// `b if a else c`.
    Select,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScalarError {
    #[error("internal error in firesteel: a symbol was read before it had a value")]
    Unbound,
    #[error("division by zero")]
    ZeroDivision,
    #[error("math domain error")]
    Domain,
    #[error("number out of range")]
    Overflow,
    #[error("value cannot be converted to type float without overflow")]
    NotSingle,
}

/// The values of symbols during one call. A backward runs with those that its forward left.
#[derive(Clone, Debug, Default, Hash)]
pub struct Bindings(SmallVec<[Option<u64>; 4]>);

impl ScalarKind {
    pub fn dtype(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::Int => DType::I64,
            Self::Float => DType::F64,
        }
    }
}

impl ScalarError {
    pub fn kind(self) -> ErrorKind {
        match self {
            Self::Unbound | Self::NotSingle => ErrorKind::Runtime,
            Self::ZeroDivision => ErrorKind::ZeroDivision,
            Self::Domain => ErrorKind::Value,
            Self::Overflow => ErrorKind::Overflow,
        }
    }
}

impl Bindings {
    pub fn set(&mut self, symbol: Symbol, value: Element) {
        let id = symbol.id as usize;
        if self.0.len() <= id {
            self.0.resize(id + 1, None);
        }
        self.0[id] = Some(value.cast(symbol.kind.dtype()).bits);
    }

    pub fn get(&self, symbol: Symbol) -> Result<Element, ScalarError> {
        let bits = self.0.get(symbol.id as usize).copied().flatten().ok_or(ScalarError::Unbound)?;
        Ok(Element { dtype: symbol.kind.dtype(), bits })
    }
}

impl Scalar {
    /// `op` applied to `operands`: folded if they are constant, and a polynomial where it can be one.
    pub fn apply(op: ScalarOp, operands: &[Scalar]) -> Scalar {
        if let Some(polynomial) = op.on_sizes(operands) {
            return Self::Int(polynomial);
        }
        let formula = Formula { op, operands: operands.to_vec(), kind: op.result_kind(operands) };
        match (formula.evaluate(&Bindings::default()), formula.kind) {
            (Ok(value), _) => value.into(),
            (Err(_), ScalarKind::Int) => Self::Int(Atom::Formula(Arc::new(formula)).into()),
            (Err(_), _) => Self::Formula(Arc::new(formula)),
        }
    }

    pub fn kind(&self) -> ScalarKind {
        match self {
            Self::Bool(_) => ScalarKind::Bool,
            Self::Int(_) => ScalarKind::Int,
            Self::Float(_) => ScalarKind::Float,
            Self::Symbol(symbol) => symbol.kind,
            Self::Formula(formula) => formula.kind,
        }
    }

    /// The value as a `Bool`, an `I64` or an `F64`, if it is known when compiling.
    pub fn as_const(&self) -> Option<Element> {
        match self {
            Self::Bool(value) => Some(Element::bool(*value)),
            Self::Int(size) => size.as_const().map(|value| Element::int(DType::I64, value)),
            Self::Float(bits) => Some(Element::from_bits(DType::F64, *bits)),
            Self::Symbol(_) | Self::Formula(_) => None,
        }
    }

    /// The value, if it is no integer beyond 64 bits. Intermediate values may be.
    pub fn evaluate(&self, bindings: &Bindings) -> Result<Element, ScalarError> {
        match self {
            Self::Int(size) => Ok(Element::int(DType::I64, size.evaluate(bindings)?)),
            Self::Symbol(symbol) => bindings.get(*symbol),
            Self::Formula(formula) => formula.evaluate(bindings),
            Self::Bool(_) | Self::Float(_) => self.as_const().ok_or(ScalarError::Unbound),
        }
    }

    pub fn evaluate_exactly(&self, bindings: &Bindings) -> Result<Number, ScalarError> {
        match self {
            Self::Int(size) => size.evaluate_exactly(bindings).map(Number::Int),
            _ => self.evaluate(bindings).map(Number::from),
        }
    }

    pub fn collect_symbols(&self, symbols: &mut Vec<Symbol>) {
        match self {
            Self::Int(size) => size.collect_symbols(symbols),
            Self::Symbol(symbol) => symbols.push(*symbol),
            Self::Formula(formula) => formula.operands.iter().for_each(|operand| operand.collect_symbols(symbols)),
            Self::Bool(_) | Self::Float(_) => {}
        }
    }
}

impl Formula {
    pub fn evaluate(&self, bindings: &Bindings) -> Result<Element, ScalarError> {
        self.evaluate_exactly(bindings)?.to_element(self.kind)
    }

    pub(crate) fn evaluate_exactly(&self, bindings: &Bindings) -> Result<Number, ScalarError> {
        let operands = self.operands.iter().map(|operand| operand.evaluate_exactly(bindings));
        self.op.evaluate(&operands.collect::<Result<SmallVec<[_; 3]>, _>>()?)
    }

    pub(crate) fn hint(&self) -> Element {
        let (mut symbols, mut hints) = (Vec::new(), Bindings::default());
        self.operands.iter().for_each(|operand| operand.collect_symbols(&mut symbols));
        symbols.into_iter().for_each(|symbol| hints.set(symbol, Element::int(DType::I64, symbol.hint)));
        self.evaluate(&hints).unwrap_or(Element::int(DType::I64, 1))
    }
}

impl ScalarOp {
    pub fn result_kind(self, operands: &[Scalar]) -> ScalarKind {
        let widest = |operands: &[Scalar]| operands.iter().map(Scalar::kind).max().unwrap_or(ScalarKind::Bool);
        match self {
            Self::TrueDiv | Self::Float | Self::Single | Self::Math(_) => ScalarKind::Float,
            Self::Trunc | Self::Floor | Self::Ceil | Self::Round => ScalarKind::Int,
            Self::Compare(_) | Self::Not => ScalarKind::Bool,
            Self::And | Self::Or | Self::Xor | Self::Min | Self::Max => widest(operands),
            Self::Select => widest(operands.get(1..).unwrap_or(&[])),
            _ => widest(operands).max(ScalarKind::Int),
        }
    }

    /// The result as a polynomial, if it is one whose coefficients cannot have overflowed.
    fn on_sizes(self, operands: &[Scalar]) -> Option<Size> {
        const ROOM: u32 = 60;
        let (Scalar::Int(a), Scalar::Int(b)) = (operands.first()?, operands.last()?) else { return None };
        let (a_bits, b_bits) = (a.coefficient_bits(), b.coefficient_bits());
        let (can_add, can_multiply) = (a_bits.max(b_bits) <= ROOM, a_bits + b_bits <= ROOM);
        Some(match (self, operands.len()) {
            (Self::Add, 2) if can_add => a + b,
            (Self::Sub, 2) if can_add => a - b,
            (Self::Neg, 1) if can_add => -a,
            (Self::Mul, 2) if can_multiply => a * b,
            (Self::Pow, 2) => {
                let exponent = b.as_const().filter(|&exponent| (1..=16).contains(&exponent))? as usize;
                let fits = (a_bits + a.terms().count() as u32) * exponent as u32 <= ROOM;
                fits.then(|| Size::product(std::iter::repeat_n(a, exponent)))?
            }
            (Self::Min, 2) if can_add => a.minimum(b),
            (Self::Max, 2) if can_add => a.maximum(b),
            (Self::FloorDiv, 2) if can_multiply && Size::ZERO.surely_lt(b) => a.floor_div(b),
            (Self::FloorDiv, 2) if can_multiply && b.surely_lt(&Size::ZERO) => (-a).floor_div(&-b),
            (Self::Mod, 2) if can_multiply && Size::ZERO.surely_lt(b) => a.floor_mod(b),
            _ => return None,
        })
    }
}

/// One beyond 64 bits is a formula of its digits.
impl From<&BigInt> for Scalar {
    fn from(value: &BigInt) -> Scalar {
        const BASE: i64 = 1 << 62;
        i64::try_from(value).map(Scalar::from).unwrap_or_else(|_| {
            let high = Scalar::apply(ScalarOp::Mul, &[(&(value / BASE)).into(), BASE.into()]);
            Scalar::apply(ScalarOp::Add, &[high, (&(value % BASE)).into()])
        })
    }
}

impl From<Element> for Scalar {
    fn from(element: Element) -> Scalar {
        match element.dtype {
            DType::Bool => element.is_true().into(),
            dtype if dtype.is_float() => element.to_f64().into(),
            _ => element.to_i64().into(),
        }
    }
}

impl From<Symbol> for Scalar {
    fn from(symbol: Symbol) -> Scalar {
        if symbol.kind == ScalarKind::Int { Self::Int(symbol.into()) } else { Self::Symbol(symbol) }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Scalar {
        Self::Bool(value)
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Scalar {
        Self::Int(value.into())
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Scalar {
        Self::Float(value.to_bits())
    }
}

impl From<Size> for Scalar {
    fn from(size: Size) -> Scalar {
        Self::Int(size)
    }
}

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "s{}", self.id)
    }
}

impl fmt::Display for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.op {
            ScalarOp::Math(function) => format!("math.{function:?}"),
            ScalarOp::Compare(compare) => format!("py.{compare:?}"),
            op => format!("py.{op:?}"),
        };
        let operands: Vec<_> = self.operands.iter().map(Scalar::to_string).collect();
        write!(f, "{}({})", name.to_lowercase(), operands.join(", "))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => write!(f, "{value}"),
            Self::Int(size) => write!(f, "{size}"),
            Self::Float(bits) => write!(f, "{:?}", f64::from_bits(*bits)),
            Self::Symbol(symbol) => write!(f, "{symbol}"),
            Self::Formula(formula) => write!(f, "{formula}"),
        }
    }
}
