//! The operators' rules, tested without PyTorch. `tests/operators/test_operators.py` compares their values with eager's.

mod derivatives;

mod queries;

use firesteel_ir::{Arg, DType, Device, OpId, Scalar, Size, TensorType};

/// Reads a call such as `roll [2,3]~ (1) (0)`, in which each tensor is its type and the range of its elements.
///
/// - `[2,3]` is a float64 tensor in 0.2..0.9, and `~` after it gives each element a random sign.
/// - `[2,3]<4` is an int64 tensor below 4, and `[2,3]?` a bool one.
/// - `(a;b)` is a list, `_` is `None`, `f64` is the dtype, and any other word is a number, a bool or a string.
fn parse(text: &str) -> (OpId, Vec<Arg<Sample>>) {
    let mut words = text.split_whitespace();
    let name = words.next().unwrap();
    let op = OpId::named(&format!("aten.{name}{}", if name.contains('.') { "" } else { ".default" }));
    (op, words.map(parse_arg).collect())
}

#[derive(Clone)]
struct Sample {
    dtype: DType,
    sizes: Vec<i64>,
    signed: bool,
    below: i64,
}

impl Sample {
    fn ty(&self, size: impl Fn(i64) -> Size) -> TensorType {
        TensorType::contiguous(self.dtype, Device::Cpu, self.sizes.iter().copied().map(size).collect())
    }
}

fn parse_arg(word: &str) -> Arg<Sample> {
    if let Some(items) = word.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
        return Arg::List(items.split_terminator(';').map(parse_arg).collect());
    }
    if let Some((sizes, suffix)) = word.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        let (dtype, below) = match suffix.strip_prefix('<') {
            Some(below) => (DType::I64, below.parse().unwrap()),
            None => (if suffix == "?" { DType::Bool } else { DType::F64 }, 2),
        };
        let sizes = sizes.split_terminator(',').map(|size| size.parse().unwrap()).collect();
        return Arg::Tensor(Sample { dtype, sizes, signed: suffix == "~", below });
    }
    let number = word.parse::<i64>().map(Scalar::from).or(word.parse::<f64>().map(Scalar::from));
    match number.ok().or(word.parse::<bool>().ok().map(Scalar::from)) {
        Some(scalar) => Arg::Scalar(scalar),
        None if word == "_" => Arg::None,
        None if word == "f64" => Arg::DType(DType::F64),
        None => Arg::Str(word.into()),
    }
}
