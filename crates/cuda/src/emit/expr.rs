//! CUDA C for single elements: their types, literals and operations. The helpers named here are in `prelude.cuh`.

use firesteel_ir::{Binary, Compare, DType, Element, ElementOp, Reduction, Unary};

/// The type that holds an element in a register.
pub(super) fn register_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::BF16 => "float",
        _ => memory_type(dtype),
    }
}

pub(super) fn memory_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 | DType::Foreign { bytes: 1, .. } => "u8",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::F16 | DType::BF16 | DType::Foreign { bytes: 2, .. } => "u16",
        DType::I32 | DType::Foreign { bytes: 4, .. } => "i32",
        DType::I64 | DType::Foreign { .. } => "i64",
        DType::F32 => "float",
        DType::F64 => "double",
    }
}

/// The element whose bits are the low end of the integer `bits`.
pub(super) fn from_bits(dtype: DType, bits: &str) -> String {
    match dtype {
        DType::Bool => format!("((u8)({bits}) != 0)"),
        DType::BF16 => format!("__uint_as_float((u32)({bits}) << 16)"),
        DType::F32 => format!("__uint_as_float((u32)({bits}))"),
        DType::F64 => format!("__longlong_as_double((i64)({bits}))"),
        _ => format!("({})({bits})", register_type(dtype)),
    }
}

/// The bits of an element, zero-extended to at least 32.
pub(super) fn to_bits(dtype: DType, x: &str) -> String {
    match (dtype, dtype.bytes()) {
        (DType::BF16, _) => format!("(__float_as_uint({x}) >> 16)"),
        (DType::F32, _) => format!("__float_as_uint({x})"),
        (DType::F64, _) => format!("(u64)__double_as_longlong({x})"),
        (_, 8) => format!("(u64){x}"),
        (_, bytes) => format!("(u32)(u{}){x}", 8 * bytes),
    }
}

pub(super) fn from_memory(dtype: DType, stored: &str) -> String {
    if matches!(dtype, DType::Bool | DType::BF16) { from_bits(dtype, stored) } else { stored.to_owned() }
}

pub(super) fn to_memory(dtype: DType, x: &str) -> String {
    if dtype == DType::BF16 { to_bits(dtype, x) } else { x.to_owned() }
}

pub(super) fn literal(element: Element) -> String {
    match element.dtype {
        DType::Bool => element.is_true().to_string(),
        DType::I64 if element.to_i64() != i64::MIN => format!("{}ll", element.to_i64()),
        DType::F32 if element.to_f64().is_finite() => format!("{:e}f", element.to_f64() as f32),
        dtype => from_bits(dtype, &format!("{:#x}ull", element.bits)),
    }
}

/// `op` on `operands`, the last of which has type `dtype`.
pub(super) fn apply(op: ElementOp, dtype: DType, operands: &[String]) -> String {
    match (op, operands) {
        (ElementOp::Unary(op), [x]) => unary(op, dtype, x),
        (ElementOp::Binary(op), [a, b]) => binary(op, dtype, a, b),
        (ElementOp::Compare(op), [a, b]) => {
            let sign = match op {
                Compare::Eq => "==",
                Compare::Ne => "!=",
                Compare::Lt => "<",
                Compare::Le => "<=",
            };
            format!("{a} {sign} {b}")
        }
        (ElementOp::Fma, [a, b, c]) => format!("{}({a}, {b}, {c})", math("fma", dtype)),
        (ElementOp::Philox, [seed, stream, position]) => format!("philox({seed}, {stream}, {position})"),
        (ElementOp::Select, [condition, a, b]) => format!("{condition} ? {a} : {b}"),
        (ElementOp::Cast(to), [x]) => cast(dtype, to, x),
        (ElementOp::Bitcast(to), [x]) => from_bits(to, &to_bits(dtype, x)),
        _ => unreachable!("{op:?} does not take {} operands", operands.len()),
    }
}

/// The C name of a function on floats or doubles.
pub(super) fn math(name: &str, dtype: DType) -> String {
    format!("{name}{}", if dtype == DType::F32 { "f" } else { "" })
}

fn unary(op: Unary, dtype: DType, x: &str) -> String {
    match op {
        Unary::Not if dtype == DType::Bool => format!("!{x}"),
        Unary::Not => format!("~{x}"),
        Unary::Neg if dtype.is_float() => format!("-{x}"),
        Unary::Neg => format!("negated({x})"),
        Unary::Abs if dtype.is_float() => format!("{}({x})", math("fabs", dtype)),
        Unary::Abs => format!("magnitude({x})"),
        Unary::Round => format!("{}({x})", math("rint", dtype)),
        // The rest have their names in C. They are the functions that ATen's own kernels call.
        _ => format!("{}({x})", math(&format!("{op:?}").to_lowercase(), dtype)),
    }
}

fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    let infix = |sign| format!("({a} {sign} {b})");
    let call = |name: &str| format!("{name}({a}, {b})");
    match (op, dtype.is_float()) {
        (Binary::Add, true) => infix("+"),
        (Binary::Sub, true) => infix("-"),
        (Binary::Mul, true) => infix("*"),
        (Binary::Div, true) => infix("/"),
        (Binary::Rem, true) => call(&math("fmod", dtype)),
        (Binary::Add, false) => call("plus"),
        (Binary::Sub, false) => call("minus"),
        (Binary::Mul, false) => call("times"),
        (Binary::Div, false) => call("quotient"),
        (Binary::Rem, false) => call("residue"),
        (Binary::Min, _) => call("least"),
        (Binary::Max, _) => call("greatest"),
        (Binary::And, _) => infix("&"),
        (Binary::Or, _) => infix("|"),
        (Binary::Xor, _) => infix("^"),
        (Binary::Shl, _) => call("shift_left"),
        (Binary::Shr, _) => call("shift_right"),
        (Binary::Gcd, _) => call("euclid"),
        (Binary::Pow, _) => call(&math("pow", dtype)),
        (Binary::Atan2, _) => call(&math("atan2", dtype)),
        (Binary::Hypot, _) => call(&math("hypot", dtype)),
    }
}

/// Out of range, a float becomes the integer that the GPU makes of it, as in eager on that device.
pub(super) fn cast(from: DType, to: DType, x: &str) -> String {
    if from == to {
        return x.to_owned();
    }
    let x = if from == DType::F16 { format!("from_f16({x})") } else { x.to_owned() };
    let target = register_type(to);
    match to {
        DType::Bool => format!("{x} != 0"),
        DType::F16 => format!("to_f16((float){x})"),
        DType::BF16 => format!("to_bf16((float){x})"),
        DType::I64 | DType::U8 if from.is_float() => format!("({target})truncated<i64>({x})"),
        _ if from.is_float() && to.is_integer() => format!("({target})truncated<i32>({x})"),
        _ => format!("({target}){x}"),
    }
}

pub(super) fn combine(op: Reduction, dtype: DType, a: &str, b: &str) -> String {
    binary(op.combiner(), dtype, a, b)
}

/// Folds `terms` as a balanced tree.
pub(super) fn tree(op: Reduction, dtype: DType, terms: &[String]) -> String {
    match terms {
        [] => literal(op.identity(dtype)),
        [only] => only.clone(),
        _ => {
            let (left, right) = terms.split_at(terms.len() / 2);
            combine(op, dtype, &tree(op, dtype, left), &tree(op, dtype, right))
        }
    }
}

/// The sum of two elements of any type, rounded to that type.
pub(super) fn stored_sum(dtype: DType, a: &str, b: &str) -> String {
    let wide = if dtype == DType::Bool { DType::I32 } else { dtype.widened() };
    format!("({})", cast(wide, dtype, &binary(Binary::Add, wide, &cast(dtype, wide, a), &cast(dtype, wide, b))))
}

/// Adds `x` to the element at `pointer`, atomically.
pub(super) fn atomic_add(dtype: DType, pointer: &str, x: &str) -> String {
    match dtype {
        DType::I64 => format!("atomicAdd((u64*)({pointer}), (u64){x})"),
        DType::I32 | DType::F32 | DType::F64 => format!("atomicAdd({pointer}, {x})"),
        _ => {
            let bits = to_bits(dtype, &stored_sum(dtype, &from_bits(dtype, "old"), x));
            format!("add_within_word({pointer}, [=](u32 old) {{ return {bits}; }})")
        }
    }
}

/// The type of a vector of `width` elements. Narrow elements travel in words, which load as wider vectors.
pub(super) fn pack_type(dtype: DType, width: u32) -> String {
    match dtype.bytes() as u32 * width {
        _ if dtype.bytes() >= 4 => format!("Pack<{}, {width}>", memory_type(dtype)),
        2 => "Pack<u16, 1>".to_owned(),
        bytes => format!("Pack<u32, {}>", bytes / 4),
    }
}

pub(super) fn unpack(dtype: DType, pack: &str, element: u32) -> String {
    let byte = element * dtype.bytes() as u32;
    let word = format!("{pack}.at[{}]", byte / 4);
    match (dtype, byte % 4) {
        _ if dtype.bytes() >= 4 => format!("{pack}.at[{element}]"),
        (DType::BF16, 2) => format!("__uint_as_float({word} & 0xffff0000u)"),
        (_, byte) => from_bits(dtype, &format!("{word} >> {}", 8 * byte)),
    }
}

/// The members of a vector that holds `elements`.
pub(super) fn pack(dtype: DType, elements: &[String]) -> Vec<String> {
    let bytes = dtype.bytes();
    if bytes >= 4 {
        return elements.to_vec();
    }
    let word = |part: &[String]| {
        let shifted = part.iter().enumerate().map(|(at, x)| format!("{} << {}", to_bits(dtype, x), 8 * bytes * at));
        format!("(u{})({})", 8 * bytes * part.len(), shifted.collect::<Vec<_>>().join(" | "))
    };
    elements.chunks(4 / bytes).map(word).collect()
}

/// A C string literal. All but plain characters are escaped, so that any text stays text.
pub(super) fn string(text: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b" .,:;_-/()[]".contains(&byte);
    let escaped =
        text.bytes().map(|byte| if plain(byte) { char::from(byte).to_string() } else { format!("\\{byte:03o}") });
    format!("\"{}\"", escaped.collect::<String>())
}
