//! Element operations as typed loops over a block, which the Rust compiler vectorizes.

use bytemuck::{cast_slice, cast_slice_mut};
use firesteel_ir::Binary::{Add, And, Div, Max, Min, Mul, Or, Shl, Shr, Sub, Xor};
use firesteel_ir::Compare::{Eq, Le, Lt, Ne};
use firesteel_ir::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8};
use firesteel_ir::ElementOp::{self, Binary, Bitcast, Cast, Compare, Fma, Select, Unary};
use firesteel_ir::Unary::{Abs, Ceil, Floor, Neg, Not, Round, Sqrt, Trunc};
use half::{bf16, f16};

use super::block::with_word;

/// Fills all of the first argument from the operands, which are at least as long.
pub(super) type BlockFn = fn(&mut [u8], [&[u8]; 3]);

/// A [`BlockFn`] from what it does to one lane.
macro_rules! each {
    (|$($name:ident: $type:ty),+| $result:expr) => {
        |out: &mut [u8], operands: [&[u8]; 3]| {
            let (out, mut operands) = (cast_slice_mut(out), operands.into_iter());
            $(let $name = &cast_slice::<u8, $type>(operands.next().unwrap_or_default())[..out.len()];)+
            for (lane, out) in out.iter_mut().enumerate() {
                $(let $name = $name[lane];)+
                *out = $result;
            }
        }
    };
}

macro_rules! comparison {
    ($type:ty, $op:expr) => {
        match $op {
            Eq => each!(|a: $type, b: $type| u8::from(a == b)),
            Ne => each!(|a: $type, b: $type| u8::from(a != b)),
            Lt => each!(|a: $type, b: $type| u8::from(a < b)),
            Le => each!(|a: $type, b: $type| u8::from(a <= b)),
        }
    };
}

macro_rules! on_floats {
    ($type:ty, $op:expr) => {
        match $op {
            Unary(Neg) => each!(|a: $type| -a),
            Unary(Abs) => each!(|a: $type| a.abs()),
            Unary(Sqrt) => each!(|a: $type| a.sqrt()),
            Unary(Floor) => each!(|a: $type| a.floor()),
            Unary(Ceil) => each!(|a: $type| a.ceil()),
            Unary(Trunc) => each!(|a: $type| a.trunc()),
            Unary(Round) => each!(|a: $type| a.round_ties_even()),
            Binary(Add) => each!(|a: $type, b: $type| a + b),
            Binary(Sub) => each!(|a: $type, b: $type| a - b),
            Binary(Mul) => each!(|a: $type, b: $type| a * b),
            Binary(Div) => each!(|a: $type, b: $type| a / b),
            Binary(Min) => each!(|a: $type, b: $type| if a < b || a.is_nan() { a } else { b }),
            Binary(Max) => each!(|a: $type, b: $type| if a > b || a.is_nan() { a } else { b }),
            Compare(op) => comparison!($type, op),
            Fma => |out, operands| {
                // Baseline x86-64 has no such instruction, and would call a function for every lane.
                #[cfg(target_arch = "x86_64")]
                if std::arch::is_x86_feature_detected!("fma") {
                    #[target_feature(enable = "fma")]
                    fn fused(out: &mut [u8], operands: [&[u8]; 3]) {
                        each!(|a: $type, b: $type, c: $type| a.mul_add(b, c))(out, operands);
                    }
                    // SAFETY: the processor has the feature.
                    return unsafe { fused(out, operands) };
                }
                each!(|a: $type, b: $type, c: $type| a.mul_add(b, c))(out, operands);
            },
            _ => return None,
        }
    };
}

macro_rules! on_integers {
    ($type:ty, $op:expr) => {{
        const BITS: $type = <$type>::BITS as $type;
        match $op {
            Unary(Neg) => each!(|a: $type| a.wrapping_neg()),
            Unary(Abs) => each!(|a: $type| a.wrapping_abs()),
            Unary(Not) => each!(|a: $type| !a),
            Binary(Add) => each!(|a: $type, b: $type| a.wrapping_add(b)),
            Binary(Sub) => each!(|a: $type, b: $type| a.wrapping_sub(b)),
            Binary(Mul) => each!(|a: $type, b: $type| a.wrapping_mul(b)),
            Binary(Min) => each!(|a: $type, b: $type| a.min(b)),
            Binary(Max) => each!(|a: $type, b: $type| a.max(b)),
            Binary(And) => each!(|a: $type, b: $type| a & b),
            Binary(Or) => each!(|a: $type, b: $type| a | b),
            Binary(Xor) => each!(|a: $type, b: $type| a ^ b),
            Binary(Shl) => each!(|a: $type, b: $type| if (0..BITS).contains(&b) { a << b } else { 0 }),
            Binary(Shr) => each!(|a: $type, b: $type| a >> if (0..BITS).contains(&b) { b } else { BITS - 1 }),
            Compare(op) => comparison!($type, op),
            _ => return None,
        }
    }};
}

/// The loop for `op` whose last operand has type `dtype`. `None` for the rare ones, which go element by element.
pub(super) fn block_fn(op: ElementOp, dtype: DType) -> Option<BlockFn> {
    Some(match (op, dtype) {
        (Select, _) => {
            with_word!(dtype, Word => each!(|condition: u8, a: Word, b: Word| if condition != 0 { a } else { b }))
        }
        (Bitcast(_), _) => each!(|byte: u8| byte),
        (Cast(to), _) => return conversion(dtype, to),
        (Unary(Not), Bool) => each!(|a: u8| u8::from(a == 0)),
        (Binary(And), Bool) => each!(|a: u8, b: u8| u8::from((a != 0) & (b != 0))),
        (Binary(Or), Bool) => each!(|a: u8, b: u8| u8::from(a | b != 0)),
        (_, F32) => on_floats!(f32, op),
        (_, F64) => on_floats!(f64, op),
        (_, I32) => on_integers!(i32, op),
        (_, I64) => on_integers!(i64, op),
        _ => return None,
    })
}

fn conversion(from: DType, to: DType) -> Option<BlockFn> {
    Some(match (from, to) {
        (F32, F64) => each!(|a: f32| f64::from(a)),
        (F64, F32) => each!(|a: f64| a as f32),
        (F32, F16) => each!(|a: f32| f16::from_f32(a).to_bits()),
        (F16, F32) => each!(|a: u16| f16::from_bits(a).to_f32()),
        (F32, BF16) => each!(|a: f32| bf16::from_f32(a).to_bits()),
        (BF16, F32) => each!(|a: u16| u32::from(a) << 16),
        (Bool, F32) => each!(|a: u8| f32::from(a != 0)),
        (Bool, I32) => each!(|a: u8| i32::from(a != 0)),
        (Bool, I64) => each!(|a: u8| i64::from(a != 0)),
        (U8, I32) => each!(|a: u8| i32::from(a)),
        (I8, I32) => each!(|a: i8| i32::from(a)),
        (I16, I32) => each!(|a: i16| i32::from(a)),
        (I32, U8 | I8) => each!(|a: i32| a as u8),
        (I32, I16) => each!(|a: i32| a as i16),
        (I32, I64) => each!(|a: i32| i64::from(a)),
        (I64, I32) => each!(|a: i64| a as i32),
        (I32, F32) => each!(|a: i32| a as f32),
        (I64, F32) => each!(|a: i64| a as f32),
        _ => return None,
    })
}
