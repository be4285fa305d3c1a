//! The derivatives of backward operators for which PyTorch has no formula to record, or none for symbolic sizes.
//!
//! Under `create_graph`, eager spells the backward of group and RMS normalization out in other operators. Their
//! statistics count as operands of their own, as they do there.

use super::images::Convolved;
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

/// Of `native_batch_norm_backward`. In training the saved statistics have no history, so they are computed again.
pub(super) fn batch_norm<'a>(d: &Backward<'a>) -> Option<Slots<Var<'a>>> {
    let (g, x, is_training) = (d.tensor(0)?, d.tensor(1)?, d.flag(7)?);
    let (dims, wide) = (without(&x.all_dims(), &[1]), x.dtype().widened());
    let by_channel = |tensor: Var<'a>| tensor.to(wide).reshape(x.kept_sizes(&dims));
    let average = |terms: Var<'a>| terms.sum(&dims) / x.count(&dims);
    let mean = if is_training { average(x.to(wide)) } else { by_channel(d.tensor(3)?) };
    let centred = x.to(wide) - mean;
    let variance = if is_training { average(centred * centred) } else { by_channel(d.tensor(4)?) };
    let (rstd, weight) = ((variance + d.arg(8)).apply(aten::rsqrt), d.tensor(2).map(by_channel));
    let tangents = [d.tangent(0), d.tangent(1).map(by_channel), d.tangent(2).map(by_channel)];
    let [by_g, by_x, by_weight] = if is_training {
        let [by_g, by_x, _, by_rstd, by_weight] =
            NormBackward { g, x, mean: Some(mean), rstd, weight, dims: &dims }.gradients(tangents);
        let through_statistics = |by_x| Some(by_x - average(by_x) - average(by_rstd?) * rstd.pow(3) * centred);
        [by_g, by_x.and_then(through_statistics), by_weight]
    } else {
        let [of_input, of_weight, mut by_g] = tangents;
        let [of_input, of_weight] = [of_input, of_weight].map(|tangent| Some(tangent?.to(wide) * rstd));
        let terms = [of_input.map(|of| weight.map_or(of, |weight| of * weight)), of_weight.map(|of| of * centred)];
        terms.into_iter().flatten().for_each(|term| add_to(&mut by_g, term));
        [by_g, of_weight.map(|of| of * g), of_input.map(|of| of * g)]
    };
    Some(vec![by_g, by_x, by_weight.map(|terms| terms.sum(&dims).reshape(vec![x.size(1)]))])
}

/// Of `convolution_backward`, whose results are each linear in the gradient and in one other operand.
pub(super) fn convolution<'a>(d: &Backward<'a>) -> Option<Slots<Var<'a>>> {
    let (g, x, weight, options) = (d.tensor(0)?, d.tensor(1)?, d.tensor(2)?, d.rest(4).get(..6)?.to_vec());
    // The library then takes the route that the first derivative took.
    let like = |at: usize, role: Convolved, operand: Var<'a>| {
        d.tangent(at).map(|tangent| tangent.apply_as(aten::clone, role.densified(&operand.ty())))
    };
    let (of_input, of_weight) = (like(0, Convolved::Input, x), like(1, Convolved::Weight, weight));
    let mut by_g = None;
    if d.wants(0) {
        let pairs = [of_input.zip(Some(weight)), Some(x).zip(of_weight)];
        for (input, weight) in pairs.into_iter().flatten() {
            let args = [args![weight, Arg::None], options.clone()].concat();
            add_to(&mut by_g, input.call_as(aten::convolution, args, g.ty().densified()));
        }
        if let Some(of_bias) = d.tangent(2) {
            add_to(&mut by_g, of_bias.reshape(replaced(&vec![Size::ONE; g.rank()], 1, g.size(1))));
        }
    }
    let backward = |input: Var<'a>, weight: Var<'a>, at: usize| {
        let args = [args![input, weight, d.arg(3)], options.clone(), args![vec![at == 0, at == 1, false]]];
        *g.call_all(aten::convolution_backward, args.concat()).get(at)?
    };
    let by_x = of_weight.filter(|_| d.wants(1)).and_then(|of_weight| backward(x, of_weight, 0));
    Some(vec![by_g, by_x, of_input.filter(|_| d.wants(2)).and_then(|of_input| backward(of_input, weight, 1))])
}

/// Of `glu_backward`, which gives `g * gate` beside `g * value * slope`.
pub(super) fn glu<'a>(d: &Backward<'a>, tangent: Var<'a>) -> Option<Slots<Var<'a>>> {
    let (g, x) = (d.tensor(0)?, d.tensor(1)?);
    let dim = wrap_dim(d.int_or(2, -1)?, x.rank())?;
    let halves = |whole: Var<'a>| {
        let part = |start: Size, end: Size| whole.call(aten::slice::Tensor, args![dim, start, end]).reshape(g.sizes());
        (part(Size::ZERO, g.size(dim)), part(g.size(dim), x.size(dim)))
    };
    let ((value, logit), (of_value, of_logit)) = (halves(x), halves(tangent));
    let gate = logit.apply(aten::sigmoid);
    let sloped = |terms: Var<'a>| terms.call(aten::sigmoid_backward, args![gate]);
    let by_logit = sloped(g * (of_value + of_logit * value * (gate * -2 + 1)));
    let by_x = g.emit(aten::cat, args![vec![sloped(g * of_logit), by_logit], dim]);
    Some(vec![Some(of_value * gate + sloped(of_logit * value)), Some(by_x)])
}
