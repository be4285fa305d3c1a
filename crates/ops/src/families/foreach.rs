//! The `_foreach_` operators, each lowered by the operator that it applies to every tensor.

use super::prelude::*;
use crate::table::full_name;

pub(super) fn define(t: &mut Table) {
    let mut each = |name: &str, overloads: &str, op: &str| {
        let names: Vec<String> =
            overloads.split_whitespace().map(|overload| format!("_foreach_{name}.{overload}")).collect();
        t.op(&names.join(" ")).kind(Kind::ForEach(full_name(op)));
    };
    let unary = "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 max neg reciprocal \
                 round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero copy clone";
    for name in unary.split_whitespace() {
        each(name, "default", name);
    }
    for name in ["add", "sub", "mul", "div"] {
        each(name, "List Scalar ScalarList Tensor", &format!("{name}.Tensor"));
    }
    for (name, op) in
        [("clamp_min", "clamp_min"), ("maximum", "clamp_min"), ("clamp_max", "clamp_max"), ("minimum", "clamp_max")]
    {
        each(name, "List Scalar ScalarList", op);
    }
    each("addcmul", "Scalar ScalarList", "addcmul");
    each("addcdiv", "Scalar ScalarList", "addcdiv");
    each("lerp", "List Scalar ScalarList", "lerp.Tensor");
    each("pow", "List Scalar ScalarList ScalarAndTensor", "pow.Tensor_Tensor");
    each("norm", "Scalar", "linalg_vector_norm");
    each("powsum", "Scalar", "linalg__powsum");
}
