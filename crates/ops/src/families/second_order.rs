//! The derivative of a normalization's backward operator.
//!
//! Under `create_graph`, eager spells the backward of group and RMS normalization out in other operators, so PyTorch
//! has no formula to record for the fused ones. The statistics count as operands of their own, as they do there.

use super::prelude::*;

/// The operands of a backward operator, shaped to broadcast. `x` was standardized over `dims`.
pub(super) struct NormBackward<'a, 'd> {
    pub g: Var<'a>,
    pub x: Var<'a>,
    /// `None` if `x` was not centred.
    pub mean: Option<Var<'a>>,
    pub rstd: Var<'a>,
    pub weight: Option<Var<'a>>,
    pub dims: &'d [usize],
}

pub(super) fn add_to<'a>(sum: &mut Option<Var<'a>>, term: Var<'a>) {
    *sum = Some(sum.map_or(term, |sum| sum + term));
}

impl<'a> NormBackward<'a, '_> {
    /// The gradients of the five tensors, before any sum over what broadcasts. `tangents` are those of the operator's
    /// results, which are the gradients of the input, the weight and the bias.
    pub fn gradients(&self, tangents: [Option<Var<'a>>; 3]) -> [Option<Var<'a>>; 5] {
        let wide = |tensor: Var<'a>| tensor.to(self.x.dtype().widened());
        let [of_input, of_weight, of_bias] = tangents.map(|tangent| tangent.map(wide));
        let (g, rstd) = (wide(self.g), wide(self.rstd));
        let centred = self.mean.map_or(wide(self.x), |mean| wide(self.x) - mean);
        let standard = centred * rstd;
        let average = |terms: Var<'a>| terms.sum(self.dims) / self.x.count(self.dims);
        let weighted = |tensor: Var<'a>| self.weight.map_or(tensor, |weight| tensor * weight);
        // The gradient of the input is `rstd * project(weighted(g))`, and this projection is its own transpose.
        let project = |tensor: Var<'a>| {
            let across = tensor - standard * average(tensor * standard);
            if self.mean.is_some() { across - average(tensor) } else { across }
        };
        let (mut by_g, mut by_standard, mut by_rstd, mut by_weight) = (of_bias, None, None, None);
        if let Some(tangent) = of_input {
            let (scaled, back) = (weighted(g), rstd * project(tangent));
            add_to(&mut by_g, weighted(back));
            by_weight = Some(back * g);
            by_standard = Some(-rstd * (tangent * average(scaled * standard) + scaled * average(tangent * standard)));
            by_rstd = Some(tangent * project(scaled));
        }
        if let Some(tangent) = of_weight {
            add_to(&mut by_g, tangent * standard);
            add_to(&mut by_standard, tangent * g);
        }
        if let Some(by_standard) = by_standard {
            add_to(&mut by_rstd, by_standard * centred);
        }
        let by_x = by_standard.map(|by_standard| by_standard * rstd);
        [by_g, by_x, by_x.map(|by_x| -by_x), by_rstd, by_weight]
    }
}
