//! Finding values in a sorted sequence, or in a small set.

use firesteel_ir::prim::Coord;

use super::prelude::*;
use crate::expr::coords;

/// Each member of a set costs a comparison for every element. Eager sorts a large one.
const LARGEST_SET: i64 = 32;

pub(super) fn define(t: &mut Table) {
    t.op([aten::bucketize::Tensor, aten::bucketize::Scalar]).contiguous().lower(|c| {
        require(c.tensor(1)?.rank() == 1)?;
        search(c, [1, 0], c.flag(3)?)
    });
    t.op([aten::searchsorted::Tensor, aten::searchsorted::Scalar]).contiguous().lower(|c| {
        require(!c.given(5))?;
        match (c.text(4), c.flag(3)?) {
            (None, right) => search(c, [0, 1], right),
            (Some("left"), false) => search(c, [0, 1], false),
            (Some("right"), _) => search(c, [0, 1], true),
            _ => None,
        }
    });
    t.op([aten::isin::Tensor_Tensor, aten::isin::Tensor_Scalar, aten::isin::Scalar_Tensor]).contiguous().lower(|c| {
        // A false promise that elements are unique changes what eager's sorting finds.
        require(c.hosted.is_empty() && !c.flag(2)?)?;
        c.promoted(Numbers, &[0]).and(c.promoted(Numbers, &[1]))?;
        let dtype = c.promoted(Numbers, &[0, 1])?;
        let (elements, set) = (c.operand(0, dtype, false)?, c.operand(1, dtype, false)?);
        let count = set.numel().as_const().filter(|&count| count <= LARGEST_SET)?;
        // One comparison would promote a set with no dimensions differently.
        require(
            c.tensor(0).zip(c.tensor(1)).is_none_or(|(a, b)| a.dtype() == b.dtype() || a.rank().min(b.rank()) > 0),
        )?;
        let members = (0..count).map(|at| set.reshape(&[count.into()]).view(&[], |_| vec![at.into()]));
        let none = elements.cast(DType::Bool).filled(&elements.sizes(), false);
        let found = members.fold(none, |found, member| found | elements.eq(member));
        Some(if c.flag(3)? { !found } else { found })
    });
}

/// A binary search with eager's own probes, so that NaN and unsorted sequences give its answers too.
fn search<'a>(c: &Site<'a>, [sequence, values]: [usize; 2], right: bool) -> Option<Expr<'a>> {
    let dtype = c.promoted(Numbers, &[sequence, values]).filter(|_| c.hosted.is_empty())?;
    let (sequence, values) = (c.operand(sequence, dtype, false)?, c.operand(values, dtype, false)?);
    let (last, sizes) = (sequence.rank().checked_sub(1)?, values.sizes());
    require(last == 0 || values.rank() == sequence.rank() && may_match(&sizes[..last], &sequence.sizes()[..last]))?;
    let length = sequence.size(last).as_const().filter(|&length| length < i32::MAX.into())?;
    let mut start = values.cast(DType::I32).filled(&sizes, 0);
    let mut end = start.number(length);
    for _ in 0..i64::BITS - length.leading_zeros() {
        let middle = start + (end - start).binary(Binary::Shr, 1);
        let at = Coord::Data(middle.cast(DType::I64).value);
        let probe = sequence.gather(&sizes, |index| [coords(&index[..last]), vec![at]].concat());
        let is_before = start.eq(end) | if right { probe.gt(values) } else { probe.ge(values) };
        (start, end) = (is_before.select(start, middle + 1), is_before.select(middle, end));
    }
    Some(start.cast(if c.flag(2)? { DType::I32 } else { DType::I64 }))
}
