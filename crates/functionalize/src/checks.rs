//! Refuses what eager refuses because memory overlaps or runs out, by eager's rules.
//!
//! Where the answer depends on a symbol, the check is left in the graph.

use firesteel_ir::trace::TensorInfo;
use firesteel_ir::{Arg, Call, Compare, CompileError, Effect, ErrorKind, Scalar, ScalarOp, Size};

use crate::emit::Emitter;
use crate::geometry;

fn message(subject: &str) -> String {
    format!(
        "unsupported operation: {subject} to a single memory location. \
         Please clone() the tensor before performing the operation."
    )
}

fn refuse(emit: &Emitter, message: String) -> CompileError {
    CompileError::Refused { kind: ErrorKind::Runtime, message, loc: emit.loc.clone() }
}

pub fn check_target(emit: &Emitter, target: &TensorInfo) -> Result<(), CompileError> {
    if geometry::is_expanded(&target.ty) {
        return Err(refuse(emit, message("more than one element of the written-to tensor refers")));
    }
    Ok(())
}

/// Checks a tensor that is read while `target`, in the same storage, is written. Eager looks at dense ones only.
pub fn check_read(emit: &mut Emitter, target: &TensorInfo, read: &TensorInfo) -> Result<(), CompileError> {
    if !geometry::is_dense(&target.ty) || !geometry::is_dense(&read.ty) {
        return Ok(());
    }
    let ((start, end), (read_start, read_end)) = (geometry::byte_range(target), geometry::byte_range(read));
    let same_strides = (target.ty.rank() == read.ty.rank()).then(|| target.ty.strides.iter().zip(&read.ty.strides));
    let coincide = same_strides.map_or(false.into(), |strides| {
        let pairs = [(&start, &read_start), (&end, &read_end)].into_iter().chain(strides);
        join(ScalarOp::And, pairs.flat_map(|(a, b)| [at_most(a, b), at_most(b, a)]))
    });
    let apart = [(&end, &read_start), (&read_end, &start), (&end, &start), (&read_end, &read_start)];
    let allowed = join(ScalarOp::Or, apart.into_iter().map(|(a, b)| at_most(a, b)).chain([coincide]));
    require(emit, allowed, message("some elements of the input tensor and the written-to tensor refer"))
}

/// Whether `inner` lies between the first and the last element of `outer`.
pub fn lies_within(inner: &TensorInfo, outer: &TensorInfo) -> Scalar {
    let ((start, end), (origin, limit)) = (geometry::byte_range(inner), geometry::byte_range(outer));
    let within = join(ScalarOp::And, [at_most(&origin, &start), at_most(&end, &limit)].into_iter());
    join(ScalarOp::Or, [at_most(&inner.ty.numel(), &Size::ZERO), within].into_iter())
}

pub fn require(emit: &mut Emitter, allowed: Scalar, message: String) -> Result<(), CompileError> {
    match allowed {
        Scalar::Bool(true) => {}
        Scalar::Bool(false) => return Err(refuse(emit, message)),
        _ => {
            let args = vec![Arg::Scalar(allowed), Arg::Str(message.into())];
            let check = Call::new("aten._assert_scalar.default", args, emit.loc.clone());
            emit.push(Call { effect: Effect::Checked, ..check }, Vec::new());
        }
    }
    Ok(())
}

fn at_most(a: &Size, b: &Size) -> Scalar {
    match (a.surely_le(b), b.surely_lt(a)) {
        (false, false) => Scalar::apply(ScalarOp::Compare(Compare::Le), &[a.clone().into(), b.clone().into()]),
        (holds, _) => holds.into(),
    }
}

/// `And` or `Or` of the conditions, without those that are known.
fn join(op: ScalarOp, conditions: impl Iterator<Item = Scalar>) -> Scalar {
    let neutral = Scalar::Bool(op == ScalarOp::And);
    conditions.fold(neutral.clone(), |all, next| match (all, next) {
        (known, other) | (other, known) if known == neutral => other,
        (decisive @ Scalar::Bool(_), _) | (_, decisive @ Scalar::Bool(_)) => decisive,
        (all, next) => Scalar::apply(op, &[all, next]),
    })
}
