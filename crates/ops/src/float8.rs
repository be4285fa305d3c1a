//! Conversions in which a float8 type may take part, and the other operators that have a lowering for such types.

use firesteel_ir::{DType, aten};

use crate::args::{Typed, require};
use crate::entry::{Bytes, Table};
use crate::expr::Expr;
use crate::site::Site;

pub(crate) fn mark_operators(t: &mut Table) {
    for op in [aten::clone, aten::cat, aten::index::Tensor, aten::slice_scatter, aten::select_scatter] {
        t.entry(op).bytes(Bytes::Moved);
    }
    for op in [aten::_to_copy, aten::copy] {
        t.entry(op).bytes(Bytes::Converted);
    }
    t.entry(aten::_neg_view).bytes(Bytes::Declined);
}

/// `x` as a `dtype`. Eager reaches and leaves float8 through float32.
pub(crate) fn convert<'a>(c: &Site<'a>, x: Expr<'a>, dtype: DType) -> Option<Expr<'a>> {
    let ends = [x.dtype(), dtype];
    if x.dtype() == dtype || ends.iter().all(|end| !end.is_foreign() || end.is_complex()) {
        return Some(x.cast(dtype));
    }
    require(ends.iter().all(|end| !end.is_foreign() || end.float8().is_some()))?;
    let single = x.cast(DType::F32);
    let Some(format) = dtype.float8().filter(|_| dtype == DType::F8E4M3FN && c.known.float8_saturates) else {
        return Some(single.cast(dtype));
    };
    // A NaN keeps its sign, which it might not through a minimum.
    let largest = single.number(format.magnitude(format.largest));
    Some(single.abs().gt(largest).select(largest.copysign(single), single).cast(dtype))
}
