//! Lets Python build the [`Scalar`] of a symbolic number.

use firesteel_ir::{Compare, Scalar, ScalarKind, ScalarOp, Symbol, Unary};
use num_bigint::BigInt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt};

use crate::convert::catch_panic;

#[pyclass(frozen, eq, name = "Scalar", module = "firesteel._core")]
#[derive(PartialEq)]
pub struct PyScalar(pub Scalar);

#[pymethods]
impl PyScalar {
    /// `kind` is `"bool"`, `"int"` or `"float"`.
    #[staticmethod]
    fn symbol(id: u32, kind: &str, least: Option<i64>, hint: i64) -> PyResult<Self> {
        let kind = match kind {
            "bool" => ScalarKind::Bool,
            "int" => ScalarKind::Int,
            "float" => ScalarKind::Float,
            _ => return Err(PyValueError::new_err(format!("no kind of scalar is called {kind}"))),
        };
        Ok(Self(Symbol { id, kind, least, hint }.into()))
    }

    #[staticmethod]
    fn constant(number: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(constant(number).map_or_else(|| number.extract().map(|long: BigInt| Scalar::from(&long)), Ok)?))
    }

    /// `op` is a name from Python's `operator`, `math` or built-in functions, or `"select"`.
    #[staticmethod]
    fn apply(op: &str, operands: Vec<PyRef<'_, Self>>) -> PyResult<Self> {
        let mut operands: Vec<Scalar> = operands.iter().map(|operand| operand.0.clone()).collect();
        if matches!(op, "gt" | "ge") {
            operands.reverse();
        }
        let op = scalar_op(op).ok_or_else(|| PyValueError::new_err(format!("no scalar operation is called {op}")))?;
        catch_panic(|| Ok(Self(Scalar::apply(op, &operands))))
    }
}

/// A `bool`, a `float` or an `int` that fits in 64 bits.
pub fn constant(number: &Bound<'_, PyAny>) -> Option<Scalar> {
    if let Ok(flag) = number.cast::<PyBool>() {
        Some(flag.is_true().into())
    } else if number.is_instance_of::<PyInt>() {
        number.extract::<i64>().ok().map(Scalar::from)
    } else {
        number.cast::<PyFloat>().ok().map(|float| float.value().into())
    }
}

fn scalar_op(name: &str) -> Option<ScalarOp> {
    Some(match name {
        "add" => ScalarOp::Add,
        "sub" => ScalarOp::Sub,
        "mul" => ScalarOp::Mul,
        "truediv" => ScalarOp::TrueDiv,
        "floordiv" => ScalarOp::FloorDiv,
        "mod" => ScalarOp::Mod,
        "pow" => ScalarOp::Pow,
        "min" => ScalarOp::Min,
        "max" => ScalarOp::Max,
        "neg" => ScalarOp::Neg,
        "abs" => ScalarOp::Abs,
        "float" => ScalarOp::Float,
        "trunc" => ScalarOp::Trunc,
        "floor" => ScalarOp::Floor,
        "ceil" => ScalarOp::Ceil,
        "round" => ScalarOp::Round,
        "eq" => ScalarOp::Compare(Compare::Eq),
        "ne" => ScalarOp::Compare(Compare::Ne),
        "lt" | "gt" => ScalarOp::Compare(Compare::Lt),
        "le" | "ge" => ScalarOp::Compare(Compare::Le),
        "and" => ScalarOp::And,
        "or" => ScalarOp::Or,
        "xor" => ScalarOp::Xor,
        "not" => ScalarOp::Not,
        "select" => ScalarOp::Select,
        "sqrt" => ScalarOp::Math(Unary::Sqrt),
        "exp" => ScalarOp::Math(Unary::Exp),
        "log" => ScalarOp::Math(Unary::Log),
        "log2" => ScalarOp::Math(Unary::Log2),
        "sin" => ScalarOp::Math(Unary::Sin),
        "cos" => ScalarOp::Math(Unary::Cos),
        "tan" => ScalarOp::Math(Unary::Tan),
        "asin" => ScalarOp::Math(Unary::Asin),
        "acos" => ScalarOp::Math(Unary::Acos),
        "atan" => ScalarOp::Math(Unary::Atan),
        "sinh" => ScalarOp::Math(Unary::Sinh),
        "cosh" => ScalarOp::Math(Unary::Cosh),
        "tanh" => ScalarOp::Math(Unary::Tanh),
        _ => return None,
    })
}
