//! The limits on a program that comes from outside. Within them no address overflows, and no rule loops for long.

use firesteel_ir::{Arg, OpId, Scalar, Size, TensorType, aten};

/// ATen's own limit.
pub const MOST_DIMENSIONS: usize = 64;
/// Far beyond any memory, and small enough that arithmetic on addresses does not overflow.
pub const MOST_ELEMENTS: i64 = 1 << 46;
/// Of one split.
pub const MOST_PIECES: i64 = 1 << 16;
/// That of safetensors.
pub const MOST_HEADER_BYTES: u64 = 100_000_000;

/// What is wrong with the constants of a type, if anything.
pub fn type_problem(ty: &TensorType) -> Option<String> {
    let sizes: Vec<i64> = ty.sizes.iter().filter_map(Size::as_const).collect();
    let mut strides = ty.strides.iter().filter_map(Size::as_const);
    if sizes.iter().any(|&size| size < 0) {
        Some(format!("a size is negative in {ty}"))
    } else if ty.rank() > MOST_DIMENSIONS {
        Some(format!("a tensor has {} dimensions, and the most is {MOST_DIMENSIONS}", ty.rank()))
    } else if is_too_large(&sizes) || strides.any(|stride| !(0..=MOST_ELEMENTS).contains(&stride)) {
        Some(format!("no memory could hold {ty}"))
    } else {
        None
    }
}

/// A size of 0 does not excuse the others, as strides are still made of them.
pub fn is_too_large(sizes: &[i64]) -> bool {
    sizes.iter().fold(1, |count: i64, &size| count.saturating_mul(size.max(1))) > MOST_ELEMENTS
}

/// Why a call is not even tried, if it is not.
pub fn call_problem<T>(op: OpId, args: &[Arg<T>], first: Option<&TensorType>) -> Option<String> {
    if first.is_some_and(|ty| has_too_many_pieces(op, args, ty)) {
        return Some(format!("{op} would give more than {MOST_PIECES} tensors"));
    }
    args.iter().any(would_overflow).then(|| format!("no memory could hold the sizes given to {op}"))
}

/// Whether it is a list with a number from which no strides can be computed. The lengths of a split are no such list.
fn would_overflow<T>(arg: &Arg<T>) -> bool {
    let Arg::List(items) = arg else { return false };
    let number = |item: &Arg<T>| if let Arg::Scalar(Scalar::Int(size)) = item { size.as_const() } else { None };
    items.iter().filter_map(number).any(|number| number.unsigned_abs() > MOST_ELEMENTS as u64)
}

fn has_too_many_pieces<T>(op: OpId, args: &[Arg<T>], ty: &TensorType) -> bool {
    let number = |at: usize| match args.get(at) {
        Some(Arg::Scalar(scalar)) => scalar.as_const().map(|number| number.to_i64()),
        _ => None,
    };
    let (length, dim) = match op {
        aten::unbind::int | aten::unbind_copy::int => (1, number(1)),
        aten::split::Tensor | aten::unsafe_split::Tensor | aten::split_copy::Tensor => {
            (number(1).unwrap_or(1).max(1), number(2))
        }
        _ => return false,
    };
    let size = ty.sizes.get(dim.unwrap_or(0).rem_euclid(ty.rank().max(1) as i64) as usize).and_then(Size::as_const);
    size.is_some_and(|size| size / length > MOST_PIECES)
}
