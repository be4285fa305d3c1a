//! The operators, by family. Arguments go by their position in the ATen schema.
//!
//! In a rule, `c` is the call being lowered, `d` the call being differentiated, and `g` the gradient of its result.

mod activations;
mod arithmetic;
mod attention;
mod comparisons;
mod complex;
mod creation;
mod foreach;
mod gamma;
pub(crate) mod images;
mod indexing;
mod library;
mod losses;
mod math;
mod movement;
pub(crate) mod normalization;
mod opaque;
mod patches;
mod pooling;
mod random;
mod reductions;
mod resampling;
mod scans;
mod searching;
mod second_order;
mod segments;
mod softmax;
mod sorting;
mod special;
mod vectors;
mod views;
mod windows;

use crate::entry::Table;

/// What every family's rules are written with.
mod prelude {
    pub(super) use firesteel_ir::{
        Arg, Binary, DType, OpId, Reduction, Scalar, ScalarKind, ScalarOp, Size, TensorType, Unary, aten, builtin,
        prims,
    };

    pub(super) use crate::args::{Args, Slots, Typed, may_broadcast, may_match, replaced, require, without, wrap_dim};
    pub(super) use crate::backward::Backward;
    pub(super) use crate::entry::{Kind, Operator, Table};
    pub(super) use crate::expr::Expr;
    pub(super) use crate::facts::{Aliasing, Linearity, Placement, Refusal, Workload};
    pub(super) use crate::site::Domain::{self, Any, Bits, Floats, Integers, Numbers, ToFloat};
    pub(super) use crate::site::Site;
    pub(super) use crate::var::{Var, args, overloads};
}

pub(crate) fn all() -> Table {
    let mut table = Table::default();
    activations::define(&mut table);
    arithmetic::define(&mut table);
    attention::define(&mut table);
    comparisons::define(&mut table);
    creation::define(&mut table);
    foreach::define(&mut table);
    gamma::define(&mut table);
    indexing::define(&mut table);
    library::define(&mut table);
    losses::define(&mut table);
    math::define(&mut table);
    movement::define(&mut table);
    normalization::define(&mut table);
    opaque::define(&mut table);
    patches::define(&mut table);
    pooling::define(&mut table);
    random::define(&mut table);
    reductions::define(&mut table);
    resampling::define(&mut table);
    scans::define(&mut table);
    searching::define(&mut table);
    softmax::define(&mut table);
    sorting::define(&mut table);
    special::define(&mut table);
    vectors::define(&mut table);
    views::define(&mut table);
    crate::float8::mark_operators(&mut table);
    complex::define(&mut table);
    opaque::mark_foreign_calls(&mut table);
    table
}
