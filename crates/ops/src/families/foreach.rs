//! The `_foreach_` operators, each lowered by the operator that it applies to every tensor.

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    for (name, op) in [
        (aten::_foreach_abs, aten::abs),
        (aten::_foreach_acos, aten::acos),
        (aten::_foreach_asin, aten::asin),
        (aten::_foreach_atan, aten::atan),
        (aten::_foreach_ceil, aten::ceil),
        (aten::_foreach_cos, aten::cos),
        (aten::_foreach_cosh, aten::cosh),
        (aten::_foreach_erf, aten::erf),
        (aten::_foreach_erfc, aten::erfc),
        (aten::_foreach_exp, aten::exp),
        (aten::_foreach_expm1, aten::expm1),
        (aten::_foreach_floor, aten::floor),
        (aten::_foreach_frac, aten::frac),
        (aten::_foreach_lgamma, aten::lgamma),
        (aten::_foreach_log, aten::log),
        (aten::_foreach_log10, aten::log10),
        (aten::_foreach_log1p, aten::log1p),
        (aten::_foreach_log2, aten::log2),
        (aten::_foreach_max, aten::max),
        (aten::_foreach_neg, aten::neg),
        (aten::_foreach_reciprocal, aten::reciprocal),
        (aten::_foreach_round, aten::round),
        (aten::_foreach_rsqrt, aten::rsqrt),
        (aten::_foreach_sigmoid, aten::sigmoid),
        (aten::_foreach_sign, aten::sign),
        (aten::_foreach_sin, aten::sin),
        (aten::_foreach_sinh, aten::sinh),
        (aten::_foreach_sqrt, aten::sqrt),
        (aten::_foreach_tan, aten::tan),
        (aten::_foreach_tanh, aten::tanh),
        (aten::_foreach_trunc, aten::trunc),
        (aten::_foreach_zero, aten::zero),
        (aten::_foreach_copy, aten::copy),
        (aten::_foreach_clone, aten::clone),
    ] {
        each(t, name, op);
    }
    each(t, overloads!(_foreach_add: List, Scalar, ScalarList, Tensor), aten::add::Tensor);
    each(t, overloads!(_foreach_sub: List, Scalar, ScalarList), aten::sub::Tensor);
    each(t, overloads!(_foreach_mul: List, Scalar, ScalarList, Tensor), aten::mul::Tensor);
    each(t, overloads!(_foreach_div: List, Scalar, ScalarList, Tensor), aten::div::Tensor);
    each(t, overloads!(_foreach_clamp_min: List, Scalar, ScalarList), aten::clamp_min);
    each(t, overloads!(_foreach_maximum: List, Scalar, ScalarList), aten::clamp_min);
    each(t, overloads!(_foreach_clamp_max: List, Scalar, ScalarList), aten::clamp_max);
    each(t, overloads!(_foreach_minimum: List, Scalar, ScalarList), aten::clamp_max);
    each(t, overloads!(_foreach_addcmul: Scalar, ScalarList), aten::addcmul);
    each(t, overloads!(_foreach_addcdiv: Scalar, ScalarList), aten::addcdiv);
    each(t, overloads!(_foreach_lerp: List, Scalar, ScalarList), aten::lerp::Tensor);
    each(t, overloads!(_foreach_pow: List, Scalar, ScalarList, ScalarAndTensor), aten::pow::Tensor_Tensor);
    each(t, aten::_foreach_norm::Scalar, aten::linalg_vector_norm);
    each(t, aten::_foreach_powsum::Scalar, aten::linalg__powsum);
}

fn each(t: &mut Table, names: impl AsRef<[OpId]>, applied: OpId) {
    t.op(names).kind(Kind::ForEach(applied));
}
