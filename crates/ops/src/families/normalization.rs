//! Layer, RMS, group and batch normalization.
//!
//! All four standardize a tensor over some dimensions, then scale and shift it by parameters that broadcast.

use super::prelude::*;

pub(super) fn define(t: &mut Table) {
    layer(t);
    rms(t);
    group(t);
    batch(t);
}

/// The mean and the biased variance, by two passes. The second also corrects the first one's rounding, so that equal
/// elements have exactly their own value as the mean, as with eager's running moments.
fn moments<'a>(x: Expr<'a>, dims: &[usize]) -> (Expr<'a>, Expr<'a>) {
    // Scaled term by term, since the sum may overflow where the mean does not.
    let rough = (x * (1.0 / x.number(x.count(dims)))).sum(dims);
    let (drift, spread) = ((x - rough).mean(dims), (x - rough).square().mean(dims));
    let mean = drift.abs().lt(f64::INFINITY).select(rough + drift, rough);
    (mean, spread.is_infinite().select(spread, (spread - drift.square()).max(0)))
}

fn affine<'a>(x: Expr<'a>, weight: Option<Expr<'a>>, bias: Option<Expr<'a>>) -> Expr<'a> {
    match (weight, bias) {
        (Some(weight), Some(bias)) => x.mul_add(weight, bias),
        (Some(weight), None) => x * weight,
        (None, Some(bias)) => x + bias,
        (None, None) => x,
    }
}

/// The gradient of a tensor, from the gradient `g` of its `standard` form over `dims`.
fn through_moments<'a>(g: Expr<'a>, standard: Expr<'a>, rstd: Expr<'a>, dims: &[usize]) -> Expr<'a> {
    standard.mul_add(-(g * standard).mean(dims), g - g.mean(dims)) * rstd
}

/// Optional parameters and statistics, widened and shaped to broadcast.
struct Parameters<'a, const N: usize> {
    values: [Option<Expr<'a>>; N],
    /// Their one dtype: the input's, or float32 beside a half-precision input.
    dtype: DType,
}

fn parameters<'a, const N: usize>(
    c: &Site<'a>,
    x: Expr<'a>,
    args: [usize; N],
    sizes: &[Size],
) -> Option<Parameters<'a, N>> {
    let given = args.map(|at| c.tensor(at));
    let dtype = given.iter().flatten().next().map_or(x.dtype(), |first| first.dtype());
    require([x.dtype(), x.dtype().widened()].contains(&dtype))?;
    require(
        given.iter().flatten().all(|value| value.dtype() == dtype && may_equal(&value.numel(), &Size::product(sizes))),
    )?;
    Some(Parameters { values: given.map(|value| Some(value?.widen().reshape(sizes))), dtype })
}

/// A saved statistic of a backward operator, widened and shaped to broadcast.
fn statistic<'a>(c: &Site<'a>, at: usize, like: Expr<'a>, sizes: &[Size]) -> Option<Expr<'a>> {
    let saved = c.float(at).filter(|saved| may_equal(&saved.numel(), &Size::product(sizes)))?;
    Some(saved.cast(like.dtype()).reshape(sizes))
}

/// Fake tensors and real kernels disagree about the dtype of some statistics. They are only passed to backward.
fn saved<'a>(c: &Site<'a>, result: usize, value: Expr<'a>, parameter_dtype: DType) -> Option<Expr<'a>> {
    let dtype = if c.on_cpu() { parameter_dtype } else { value.dtype() };
    Some(value.cast(c.recorded(result).map_or(dtype, |ty| ty.dtype)))
}

/// The results that the `output_mask` at `at` asks for.
fn masked<'a, const N: usize>(c: &Site<'a>, at: usize, results: [&dyn Fn() -> Expr<'a>; N]) -> Option<Slots<Expr<'a>>> {
    let mask = c.flags(at).filter(|mask| mask.len() == N)?;
    Some(mask.into_iter().zip(results).map(|(wanted, result)| wanted.then(result)).collect())
}

/// The gradient at argument 0 and the input at argument 1 of a backward operator.
fn gradient_and_input<'a>(c: &Site<'a>, args: [usize; 2]) -> Option<(Expr<'a>, Expr<'a>)> {
    let x = c.float(args[1]).filter(|x| x.numel() != 0)?;
    Some((c.tensor_of(args[0], x.dtype()).filter(|g| may_match(&g.sizes(), &x.sizes()))?, x))
}

/// The leading dimensions and the normalized ones, whose sizes are at `at`.
fn split_dims(c: &Site, x: Expr, at: usize) -> Option<(Vec<usize>, Vec<usize>, Vec<Size>)> {
    let shape = c.sizes(at).filter(|shape| !shape.is_empty())?;
    let first = x.rank().checked_sub(shape.len())?;
    let own = x.sizes().split_off(first);
    (may_match(&own, &shape) && x.numel() != 0).then(|| ((0..first).collect(), (first..x.rank()).collect(), own))
}

fn layer(t: &mut Table) {
    t.op("native_layer_norm")
        .contiguous()
        .lower_all(|c| {
            let x = c.float(0)?;
            let (_, dims, shape) = split_dims(c, x, 1)?;
            let Parameters { values: [weight, bias], dtype } = parameters(c, x, [2, 3], &shape)?;
            require(c.on_cpu() || dtype == x.dtype())?;
            let (mean, variance) = moments(x.widen(), &dims);
            let rstd = (variance + c.scalar(4)?).rsqrt();
            let y = affine((x.widen() - mean) * rstd, weight, bias);
            Some(vec![Some(y.cast(x.dtype())), saved(c, 1, mean, dtype), saved(c, 2, rstd, dtype)])
        })
        .grads(&[0, 2, 3], |d, g| {
            let args = args![d.arg(0), d.arg(1), d.result(1)?, d.result(2)?, d.arg(2), d.arg(3), d.mask(&[0, 2, 3])];
            Some(g.call_all("native_layer_norm_backward", args))
        });
    t.op("native_layer_norm_backward").contiguous().lower_all(|c| {
        let (g, x) = gradient_and_input(c, [0, 1])?;
        let (rows, dims, shape) = split_dims(c, x, 2)?;
        let Parameters { values: [weight, _], dtype } = parameters(c, x, [5, 6], &shape)?;
        let [mean, rstd] = [3, 4].map(|at| statistic(c, at, x.widen(), &x.kept_sizes(&dims)));
        let (g, rstd) = (g.widen(), rstd?);
        let standard = (x.widen() - mean?) * rstd;
        let by_input = || through_moments(affine(g, weight, None), standard, rstd, &dims).cast(x.dtype());
        let by_weight = || (g * standard).sum(&rows).cast(dtype).squeeze(&rows);
        masked(c, 7, [&by_input, &by_weight, &|| g.sum(&rows).cast(dtype).squeeze(&rows)])
    });
}

fn rms(t: &mut Table) {
    t.op("_fused_rms_norm").contiguous().lower_all(|c| {
        let x = c.float(0).filter(|_| !c.on_cpu())?;
        let (_, dims, shape) = split_dims(c, x, 1)?;
        let Parameters { values: [weight], dtype } = parameters(c, x, [2], &shape)?;
        require(dtype == x.dtype())?;
        let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let rstd = (x.widen().square().mean(&dims) + c.scalar_or(3, epsilon)?).rsqrt();
        Some(vec![Some(affine(x.widen() * rstd, weight, None).cast(dtype)), Some(rstd)])
    });
    t.op("_fused_rms_norm_backward").contiguous().lower_all(|c| {
        let (g, x) = gradient_and_input(c, [0, 1])?;
        let (rows, dims, shape) = split_dims(c, x, 2)?;
        let Parameters { values: [weight], dtype } = parameters(c, x, [4], &shape)?;
        let (g, rstd) = (g.widen(), statistic(c, 3, x.widen(), &x.kept_sizes(&dims))?);
        let (standard, weighted) = (x.widen() * rstd, affine(g, weight, None));
        let by_input = || (standard.mul_add(-(weighted * standard).mean(&dims), weighted) * rstd).cast(x.dtype());
        masked(c, 5, [&by_input, &|| (g * standard).sum(&rows).cast(dtype).squeeze(&rows)])
    });
}

/// `[batch, groups, channels of a group, rest]`, from the arguments `N`, `C`, `HxW` and `group` at `first`.
fn grouped_sizes<T: Copy>(args: &Args<T>, first: usize) -> Option<[Size; 4]> {
    let (channels, groups) = (args.size(first + 1)?, args.size(first + 3)?);
    let each = channels.floor_div(&groups);
    require(may_equal(&(&each * &groups), &channels))?;
    Some([args.size(first)?, groups, each, args.size(first + 2)?])
}

fn group(t: &mut Table) {
    const WITHIN: [usize; 2] = [2, 3];
    t.op("native_group_norm")
        .lower_all(|c| {
            let (x, sizes) = (c.float(0).filter(|x| x.numel() != 0)?, grouped_sizes(c, 3)?);
            let Parameters { values: [weight, bias], dtype } = parameters(c, x, [1, 2], &replaced(&sizes[1..], 2, 1))?;
            require(may_equal(&x.numel(), &Size::product(&sizes)) && (c.on_cpu() || dtype == x.dtype()))?;
            let grouped = x.widen().reshape(&sizes);
            let (mean, variance) = moments(grouped, &WITHIN);
            let rstd = (variance + c.scalar(7)?).rsqrt();
            let y = affine((grouped - mean) * rstd, weight, bias).cast(x.dtype()).reshape(&x.sizes());
            Some(vec![Some(y), saved(c, 1, mean.squeeze(&WITHIN), dtype), saved(c, 2, rstd.squeeze(&WITHIN), dtype)])
        })
        .grads_from_all(&[0, 1, 2], |d| {
            let (x, mean, rstd, sizes) = (d.tensor(0)?, d.result(1)?, d.result(2)?, grouped_sizes(d, 3)?);
            let args = [args![x, mean, rstd, d.arg(1)], d.rest(3)[..4].to_vec(), args![d.mask(&[0, 1, 2])]].concat();
            let mut gradients = d.tangent(0).map_or(vec![None], |g| g.call_all("native_group_norm_backward", args));
            // Unlike those of the other normalizations, these statistics are differentiable.
            let spread =
                |statistic| Var::reshape(statistic, vec![sizes[0].clone(), sizes[1].clone(), Size::ONE, Size::ONE]);
            let by_mean = d.tangent(1).map(spread);
            let by_rstd = d.tangent(2).map(|g| spread(-g * rstd.pow(3)) * (x.reshape(sizes.to_vec()) - spread(mean)));
            for part in by_mean.into_iter().chain(by_rstd) {
                let part = (part / (&sizes[2] * &sizes[3])).expand(sizes.to_vec()).reshape(x.sizes());
                let whole = gradients.first_mut()?;
                *whole = Some(whole.map_or(part, |whole| whole + part));
            }
            Some(gradients)
        });
    t.op("native_group_norm_backward").lower_all(|c| {
        let ((g, x), sizes) = (gradient_and_input(c, [0, 1])?, grouped_sizes(c, 5)?);
        let Parameters { values: [weight], dtype } = parameters(c, x, [4], &replaced(&sizes[1..], 2, 1))?;
        let (g, grouped) = (g.widen().reshape(&sizes), x.widen().reshape(&sizes));
        let [mean, rstd] = [2, 3].map(|at| statistic(c, at, g, &g.kept_sizes(&WITHIN)));
        let (rstd, channels) = (rstd?, [&sizes[1] * &sizes[2]]);
        let standard = (grouped - mean?) * rstd;
        let by_input =
            || through_moments(affine(g, weight, None), standard, rstd, &WITHIN).cast(x.dtype()).reshape(&x.sizes());
        let by_channel = |terms| Expr::sum(terms, &[0, 3]).cast(dtype).reshape(&channels);
        masked(c, 9, [&by_input, &|| by_channel(g * standard), &|| by_channel(g)])
    });
}

/// Where an overload of batch normalization has its arguments. Input, weight and bias always come first.
#[derive(Clone, Copy)]
struct BatchNorm {
    running: Option<[usize; 2]>,
    /// `None` if it never trains.
    training: Option<usize>,
    /// `eps` follows it.
    momentum: usize,
    results: Extra,
}

/// What an overload returns after the output and the two saved statistics.
#[derive(Clone, Copy, PartialEq)]
enum Extra {
    Nothing,
    Running,
    /// cuDNN's workspace, which our backward has no use for.
    Reserve,
}

/// Stands for an argument that an overload lacks.
const MISSING: usize = usize::MAX;

impl BatchNorm {
    fn is_training<T: Copy>(self, args: &Args<T>) -> Option<bool> {
        args.flag(self.training.unwrap_or(MISSING))
    }

    fn lower<'a>(self, c: &Site<'a>) -> Option<Slots<Expr<'a>>> {
        let x = c.float(0).filter(|x| x.rank() >= 2 && x.numel() != 0)?;
        let (dims, channels) = (without(&x.all_dims(), &[1]), [x.size(1)]);
        let [mean_at, variance_at] = self.running.unwrap_or([MISSING; 2]);
        let Parameters { values, dtype } = parameters(c, x, [1, 2, mean_at, variance_at], &x.kept_sizes(&dims))?;
        let [weight, bias, running @ ..] = values;
        let training = self.is_training(c)?;
        require(running[0].is_some() == running[1].is_some())?;
        let (mean, variance) = if training { moments(x.widen(), &dims) } else { (running[0]?, running[1]?) };
        let rstd = (variance + c.scalar(self.momentum + 1)?).rsqrt();
        let y = affine(x.widen() - mean, Some(affine(rstd, weight, None)), bias);

        let mut results = vec![Some(y.cast(x.dtype()))];
        for (result, value) in [(1, mean), (2, rstd)] {
            let unsaved = c.recorded(result).map_or(!training && c.on_cpu(), |ty| ty.numel() == 0);
            results.push(saved(
                c,
                result,
                if unsaved { value.filled(&[Size::ZERO], 0) } else { value.reshape(&channels) },
                dtype,
            ));
        }
        if self.results == Extra::Reserve {
            results.push(Some(mean.number(0).cast(DType::U8).expand(&[Size::ZERO])));
        }
        if c.known.writes || self.results == Extra::Running {
            let (momentum, count) = (mean.number(c.scalar(self.momentum)?), x.count(&dims));
            for (old, new) in running.into_iter().flatten().zip([mean, variance * count.clone() / (count - 1)]) {
                let blended = if training { new * momentum + old * (1.0 - momentum) } else { old };
                results.push(Some(blended.cast(dtype).reshape(&channels)));
            }
        }
        Some(results)
    }

    fn gradients<'a>(self, d: &Backward<'a>, g: Var<'a>) -> Option<Slots<Var<'a>>> {
        let training = self.is_training(d)?;
        let statistics = match self.running {
            Some([mean, variance]) if !training => args![d.arg(mean), d.arg(variance), Arg::None, Arg::None],
            _ => args![Arg::None, Arg::None, d.result(1)?, d.result(2)?],
        };
        let options = args![training, d.arg(self.momentum + 1), d.mask(&[0, 1, 2])];
        Some(g.call_all("native_batch_norm_backward", [args![d.arg(0), d.arg(1)], statistics, options].concat()))
    }
}

fn batch(t: &mut Table) {
    let usual = BatchNorm { running: Some([3, 4]), training: Some(5), momentum: 6, results: Extra::Nothing };
    for (names, overload) in [
        ("native_batch_norm _native_batch_norm_legit", usual),
        ("_native_batch_norm_legit_functional", BatchNorm { results: Extra::Running, ..usual }),
        ("_native_batch_norm_legit_no_training", BatchNorm { training: None, momentum: 5, ..usual }),
        ("_native_batch_norm_legit.no_stats", BatchNorm { running: None, training: Some(3), momentum: 4, ..usual }),
        ("cudnn_batch_norm", BatchNorm { results: Extra::Reserve, ..usual }),
    ] {
        t.op(names)
            .lower_all(move |c| overload.lower(c))
            .grads(&[0, 1, 2], move |d, g| overload.gradients(d, g))
            .constant(&[3, 4]);
    }
    t.op("native_batch_norm_backward").lower_all(|c| {
        let [by_input, by_weight, by_bias] = batch_backward(c, [0, 1], c.flag(7)?)?;
        masked(c, 9, [&|| by_input, &|| by_weight, &|| by_bias])
    });
    t.op("cudnn_batch_norm_backward").lower_all(|c| Some(batch_backward(c, [1, 0], true)?.map(Some).to_vec()));
}

fn batch_backward<'a>(c: &Site<'a>, args: [usize; 2], training: bool) -> Option<[Expr<'a>; 3]> {
    let (g, x) = gradient_and_input(c, args).filter(|(_, x)| x.rank() >= 2)?;
    let (g, dims) = (g.widen(), without(&x.all_dims(), &[1]));
    let Parameters { values: [weight], dtype } = parameters(c, x, [2], &x.kept_sizes(&dims))?;
    let read = |at: usize| statistic(c, at, g, &x.kept_sizes(&dims));
    let (mean, rstd) = if training { (read(5)?, read(6)?) } else { (read(3)?, (read(4)? + c.scalar(8)?).rsqrt()) };
    let (standard, scale) = ((x.widen() - mean) * rstd, affine(rstd, weight, None));
    let by_input = if training { through_moments(g, standard, scale, &dims) } else { g * scale };
    let by_channel = |result: usize, terms: Expr<'a>| {
        terms.sum(&dims).cast(c.recorded(result).map_or(dtype, |ty| ty.dtype)).reshape(&[x.size(1)])
    };
    Some([by_input.cast(x.dtype()), by_channel(1, g * standard), by_channel(2, g)])
}
