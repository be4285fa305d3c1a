//! Refuses what eager refuses because memory overlaps or runs out, by eager's rules.
//!
//! Where the answer depends on a symbol, the check is left in the graph. Where eager fails to notice an overlap, its
//! result depends on the order of its own loops, so such a write is not compiled.

use firesteel_ir::trace::{Tensor, TensorInfo};
use firesteel_ir::{Arg, Call, Compare, CompileError, Effect, ErrorKind, Scalar, ScalarOp, Size, aten};
use firesteel_ops::{Placement, facts};

use crate::aliases::Aliases;
use crate::emit::Emitter;
use crate::{geometry, unsupported};

fn message(subject: &str) -> String {
    format!(
        "unsupported operation: {subject} to a single memory location. \
         Please clone() the tensor before performing the operation."
    )
}

fn refuse(emit: &Emitter, message: String) -> CompileError {
    CompileError::Refused { kind: ErrorKind::Runtime, message, loc: emit.loc.clone() }
}

pub fn check_write(
    emit: &mut Emitter,
    aliases: &Aliases,
    target: Tensor,
    source: Tensor,
    exclusive: bool,
    reads: &[Tensor],
) -> Result<(), CompileError> {
    let (to, from) = (&aliases[target], &aliases[source]);
    let placement = from.producer.map_or(Placement::Unknown, |call| facts(call.op).placement);
    if exclusive {
        check_target(emit, &to.info)?;
    }
    let sharing = |&tensor: &Tensor| aliases[tensor].root == to.root && !aliases.are_apart(tensor, target);
    for &read in reads.iter().filter(|&read| *read != target && sharing(read)) {
        check_read(emit, &to.info, &aliases[read].info, true)?;
    }
    // What moves elements about refuses even an operand that coincides with what it writes, but for a scatter's first.
    let moves = matches!(placement, Placement::Gather | Placement::Scatter);
    if let Some(call) = from.producer.filter(|_| moves && !reads.contains(&source)) {
        for &read in
            call.operands().into_iter().skip(usize::from(placement == Placement::Scatter)).filter(|read| sharing(read))
        {
            check_read(emit, &to.info, &aliases[read].info, false)?;
        }
    }
    if to.overlaps && from.info.ty.numel() != 1 && !(placement == Placement::Fill && aliases.is_temporary(source)) {
        return Err(unsupported("a write of different values to elements that share memory", &emit.loc));
    }
    Ok(())
}

/// An argument gets its new history from a `copy_`, which refuses a target whose elements overlap.
pub fn check_history(emit: &Emitter, aliases: &Aliases, target: Tensor, tracked: bool) -> Result<(), CompileError> {
    let base = &aliases[aliases[target].base];
    if tracked && base.argument.is_some() && base.overlaps {
        return Err(unsupported("the gradient of a write to an argument whose own elements overlap", &emit.loc));
    }
    if tracked && aliases[target].strided.is_some_and(|window| may_leave_its_parent(aliases, window)) {
        return Err(unsupported("the gradient of a write through as_strided beyond its operand", &emit.loc));
    }
    Ok(())
}

/// Eager gives such elements a gradient as a write's target, and none as any other operand.
fn may_leave_its_parent(aliases: &Aliases, window: Tensor) -> bool {
    let parent = aliases[window].view.as_ref().map(|view| view.parent).filter(|&it| it != aliases[window].base);
    parent.is_some_and(|parent| {
        let (window, parent) = (&aliases[window].info, &aliases[parent].info);
        let has_no_gaps = parent.ty.is_dense() || parent.ty.numel() == window.ty.numel();
        !(has_no_gaps && lies_within(window, parent) == true.into())
    })
}

/// A custom operator writes to private copies, so it would not see one of its writes through another operand.
pub fn check_private_copies(aliases: &Aliases, call: &Call<Tensor>) -> Result<(), CompileError> {
    if call.writes.is_empty() || call.op.is_aten() {
        return Ok(());
    }
    let places: Vec<_> = call.operands().into_iter().map(|&operand| &aliases[operand]).collect();
    let overlap = |a: usize, b: usize| {
        a != b && places[a].root == places[b].root && !geometry::are_disjoint(&places[a].info, &places[b].info)
    };
    if call.writes.iter().any(|&written| (0..places.len()).any(|other| overlap(written, other))) {
        return Err(unsupported("a custom operator that writes over another of its operands", &call.loc));
    }
    Ok(())
}

pub fn check_target(emit: &Emitter, target: &TensorInfo) -> Result<(), CompileError> {
    if geometry::is_expanded(&target.ty) {
        return Err(refuse(emit, message("more than one element of the written-to tensor refers")));
    }
    Ok(())
}

/// Checks a tensor that is read while `target`, in the same storage, is written. Eager refuses dense ones only.
fn check_read(
    emit: &mut Emitter,
    target: &TensorInfo,
    read: &TensorInfo,
    may_coincide: bool,
) -> Result<(), CompileError> {
    if !geometry::is_dense(&target.ty) || !geometry::is_dense(&read.ty) {
        let is_harmless = (may_coincide && geometry::line_up(target, read)) || geometry::are_disjoint(target, read);
        return is_harmless.then_some(()).ok_or_else(|| unsupported("a write over what it reads", &emit.loc));
    }
    let ((start, end), (read_start, read_end)) = (geometry::byte_range(target), geometry::byte_range(read));
    let same_strides =
        (may_coincide && target.ty.rank() == read.ty.rank()).then(|| target.ty.strides.iter().zip(&read.ty.strides));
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
            let check = Call::new(aten::_assert_scalar, args, emit.loc.clone());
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
