//! Operators that stay whole, as structured primitives or library calls, with their derivatives.
//!
//! Those that a derivative calls state their types. The strides are the ones that the real kernels return, since a
//! result that arrives in another layout is copied.

use firesteel_ir::{Device, dense_strides, layers};

use super::images::{Convolved, image, is_channels_last};
use super::prelude::*;
use crate::AttentionKernel;
use crate::capture::never_drops;
use crate::structure;

pub(super) fn define(t: &mut Table) {
    matrix_products(t);
    convolution(t);
    attention(t);
    // Ours, and defined with their derivatives in `python/firesteel/_record/recurrent_operators.py`.
    t.op(layers::recurrent).kind(Kind::Library).structure(|a| structure::recurrent(a, false));
    t.op(layers::recurrent_backward).kind(Kind::Library).structure(|a| structure::recurrent(a, true));
    t.op([layers::cudnn_layers, layers::cudnn_layers_backward])
        .kind(Kind::Library)
        .workload(Workload::Opaque)
        .capturable();
}

/// The type of a product of two matrices of `rank` 2, or of two batches of them.
fn product(a: &TensorType, b: &TensorType, rank: usize) -> Option<TensorType> {
    require(a.rank() == rank && b.rank() == rank && a.is_native() && b.is_native())?;
    require(a.dtype.is_float() && (a.dtype, a.device) == (b.dtype, b.device))?;
    require(a.sizes[rank - 1].may_equal(&b.sizes[rank - 2]) && may_match(&a.sizes[..rank - 2], &b.sizes[..rank - 2]))?;
    Some(TensorType::contiguous(a.dtype, a.device, replaced(&a.sizes, rank - 1, &b.sizes[rank - 1])))
}

fn biased_product(args: &Args<&TensorType>, rank: usize) -> Option<TensorType> {
    let (bias, ty) = (args.tensor(0)?, product(args.tensor(1)?, args.tensor(2)?, rank)?);
    let fits =
        (bias.dtype, bias.device, bias.opaque) == (ty.dtype, ty.device, false) && may_broadcast(&bias.sizes, &ty.sizes);
    fits.then_some(ty)
}

/// `left` times `right`, as the gradient of `operand` and in its layout: a transposed weight then needs no copy.
fn product_like<'a>(operand: Var<'a>, left: Var<'a>, right: Var<'a>) -> Var<'a> {
    if operand.rank() == 3 {
        return left.call(aten::bmm, args![right]);
    }
    let by_columns = operand.inspect(|ty| ty.rank() == 2 && ty.strides[0] == 1 && ty.strides[1] == ty.sizes[0]);
    if by_columns { right.t().call(aten::mm, args![left.t()]).t() } else { left.call(aten::mm, args![right]) }
}

/// Adds the gradients of the two factors at `first`. If there is a bias before them, `alpha` is argument 4.
fn factors(operator: &mut Operator, first: usize) -> &mut Operator {
    fn transposed(x: Var) -> Var {
        if x.rank() == 3 { x.call(aten::transpose::int, args![1, 2]) } else { x.t() }
    }
    operator
        .grad(first, move |d, g| Some(d.scaled(product_like(d.tensor(first)?, g, transposed(d.tensor(first + 1)?)), 4)))
        .grad(first + 1, move |d, g| {
            Some(d.scaled(product_like(d.tensor(first + 1)?, transposed(d.tensor(first)?), g), 4))
        })
}

fn matrix_products(t: &mut Table) {
    for (plain, biased, rank) in [(aten::mm, aten::addmm, 2), (aten::bmm, aten::baddbmm, 3)] {
        factors(t.op(plain), 0)
            .workload(Workload::Matmul)
            .capturable()
            .linear(Linearity::Multilinear)
            .structure(move |a| structure::product(a, rank))
            .typed(move |a| product(a.tensor(0)?, a.tensor(1)?, rank));
        factors(t.op(biased), 1)
            .workload(Workload::Matmul)
            .capturable()
            .structure(move |a| structure::product(a, rank))
            .typed(move |a| biased_product(a, rank))
            .grad(0, |d, g| Some(d.scaled(g, 3)));
    }
    t.op(aten::mv)
        .workload(Workload::Matmul)
        .capturable()
        .linear(Linearity::Multilinear)
        .structure(|a| structure::product(a, 2));
    t.op(aten::addmv).workload(Workload::Matmul).capturable().structure(|a| structure::product(a, 2));
    t.op([aten::mm::dtype, aten::bmm::dtype]).workload(Workload::Matmul).capturable().linear(Linearity::Multilinear);
    t.op([aten::addmm::dtype, aten::baddbmm::dtype]).workload(Workload::Matmul).capturable();
    // The memory planner makes these of a product that may overwrite its addend.
    t.op([aten::addmm::out, aten::addmm::dtype_out]).capturable();
    t.op(aten::_int_mm).workload(Workload::Matmul).capturable().structure(|a| structure::product(a, 2)).typed(|a| {
        // On a GPU the library refuses many sizes.
        let (left, right) = (a.tensor(0)?, a.tensor(1).filter(|ty| ty.device == Device::Cpu && ty.dtype == DType::I8)?);
        require(matches!(left.dtype, DType::I8 | DType::U8))?;
        product(&left.with_dtype(DType::F32), &right.with_dtype(DType::F32), 2).map(|ty| ty.with_dtype(DType::I32))
    });
}

/// Some of the library's kernels know only one layout, and the result of a forward tells whether it chose those.
fn rules_out_channels_last(result: &TensorType) -> bool {
    // The strides of one pixel may have forgotten the layout, and on the CPU the 2-D kernels know both.
    let is_silent = result.device == Device::Cpu && result.sizes[2..] == [Size::ONE, Size::ONE];
    result.rank() > 3 && !is_silent && !is_channels_last(result) && is_channels_last(&image(result, true))
}

fn convolution(t: &mut Table) {
    t.op(aten::convolution)
        .workload(Workload::Convolution)
        .structure(|a| structure::convolution(a, false))
        .capturable()
        .kind(Kind::Library)
        .grads(&[0, 1, 2], |d, g| {
            let bias_sizes = d.tensor(2).map_or(vec![Size::ZERO], Typed::sizes);
            // The gradient of the bias is a sum of ours, which fuses with whatever computes `g`.
            let sums = d.wants(2) && g.inspect(TensorType::is_native);
            let mask = vec![d.wants(0), d.wants(1), d.wants(2) && !sums];
            let mut gradients = vec![None; 3];
            if mask.contains(&true) {
                let args = [args![d.arg(0), d.arg(1), bias_sizes], d.rest(3), args![mask]].concat();
                gradients = g.call_all(aten::convolution_backward, args);
            }
            if d.result(0)?.inspect(rules_out_channels_last) {
                gradients.iter().flatten().for_each(|gradient| gradient.declare(image(&gradient.ty(), false)));
            }
            if sums {
                *gradients.get_mut(2)? = Some(g.sum(&without(&g.all_dims(), &[1])).reshape(vec![g.size(1)]));
            }
            Some(gradients)
        });
    t.op(aten::convolution_backward)
        .workload(Workload::ConvolutionBackward)
        .structure(|a| structure::convolution(a, true))
        .capturable()
        .grads_from_all(&[0, 1, 2], super::second_order::convolution)
        .typed_all(|a| {
            let (g, x, weight, mask) = (a.tensor(0)?, a.tensor(1)?, a.tensor(2)?, a.flags(10)?);
            let channels_last =
                Convolved::Input.asks_for_channels_last(x) || Convolved::Weight.asks_for_channels_last(weight);
            // cuDNN lays a weight's gradient out by the input alone. One that passes for both layouts is not converted.
            let is_unmoved = x.device != Device::Cpu && x.rank() > 3 && x.has_strides(&image(x, true).strides);
            let by_weight = image(weight, if is_unmoved { is_channels_last(x) } else { channels_last });
            let bias = TensorType::contiguous(g.dtype, g.device, vec![g.sizes.get(1)?.clone()]);
            Some(
                mask.into_iter()
                    .zip([image(x, channels_last), by_weight, bias])
                    .map(|(wanted, ty)| wanted.then_some(ty))
                    .collect(),
            )
        });
}

/// Adds an attention operator. `inputs` gives its backward's arguments after the gradient, query, key and value.
fn attention_kernel(
    t: &mut Table,
    [name, backward]: [OpId; 2],
    differentiated: &[usize],
    layout: fn(&TensorType) -> TensorType,
    inputs: for<'a> fn(&Backward<'a>) -> Vec<Arg<Var<'a>>>,
) {
    let with_bias = differentiated.len() == 4;
    // The one that differentiates its bias reads its seed on the host, and the others on the GPU.
    let is_safe = move |a: &Args<DType>, _: &_| !with_bias || never_drops(a, 9);
    t.op(backward).workload(Workload::AttentionBackward).capturable_if(is_safe).typed_all(move |a| {
        let mut types: Slots<TensorType> =
            (1..=3).map(|at| a.tensor(at).filter(|ty| ty.rank() == 4).map(layout).map(Some)).collect::<Option<_>>()?;
        if with_bias {
            let wanted = *a.flags(10)?.get(3)?;
            types.push(a.tensor(4).filter(|_| wanted).map(|bias| image(bias, false)));
        }
        Some(types)
    });
    t.op(name)
        .workload(Workload::Attention)
        .capturable()
        .kind(Kind::Library)
        .grads(differentiated, move |d, g| Some(g.call_all(backward, [d.rest(0)[..3].to_vec(), inputs(d)].concat())))
        .constant(&without(&[0, 1, 2, 3, 4, 5], differentiated));
}

/// Laid out as `[batch, position, head, feature]`.
fn heads_inside(ty: &TensorType) -> TensorType {
    TensorType { strides: dense_strides(&ty.sizes, &[0, 2, 1, 3]), ..ty.clone() }
}

fn attention(t: &mut Table) {
    /// The lengths of the queries and the keys, which the forward returns as plain numbers.
    fn lengths<'a>(d: &Backward<'a>) -> Vec<Arg<Var<'a>>> {
        args![d.tensor(0).map(|query| query.size(2)), d.tensor(1).map(|key| key.size(2))]
    }
    fn results<'a>(d: &Backward<'a>, positions: &[usize]) -> Vec<Arg<Var<'a>>> {
        positions.iter().map(|&at| d.result(at).map_or(Arg::None, Arg::Tensor)).collect()
    }
    let names =
        [aten::_scaled_dot_product_flash_attention_for_cpu, aten::_scaled_dot_product_flash_attention_for_cpu_backward];
    attention_kernel(t, names, &[0, 1, 2], heads_inside, |d| [results(d, &[0, 1]), d.rest(3)].concat());
    t.entry(names[0]).attention(AttentionKernel { mask_at: Some(5), rate_at: 3, causal_at: 4, groups_heads: true });
    t.entry(names[0]).structure(|a| structure::attention(a, false));
    t.entry(names[1]).structure(|a| structure::attention(a, true));
    let names = [aten::_scaled_dot_product_flash_attention, aten::_scaled_dot_product_flash_attention_backward];
    attention_kernel(t, names, &[0, 1, 2], TensorType::densified, |d| {
        [results(d, &[0, 1, 2, 3]), lengths(d), args![d.arg(3), d.arg(4)], results(d, &[6, 7]), args![d.arg(6)]]
            .concat()
    });
    t.entry(names[0]).attention(AttentionKernel { mask_at: None, rate_at: 3, causal_at: 4, groups_heads: true });
    let names = [aten::_scaled_dot_product_efficient_attention, aten::_scaled_dot_product_efficient_attention_backward];
    attention_kernel(t, names, &[0, 1, 2, 3], heads_inside, |d| {
        [
            args![d.arg(3)],
            results(d, &[0, 1, 2, 3]),
            args![d.arg(5), vec![true, true, true, d.wants(3)], d.arg(6), d.arg(7)],
        ]
        .concat()
    });
    t.entry(names[0]).attention(AttentionKernel { mask_at: Some(3), rate_at: 5, causal_at: 6, groups_heads: false });
    let names = [aten::_scaled_dot_product_cudnn_attention, aten::_scaled_dot_product_cudnn_attention_backward];
    attention_kernel(t, names, &[0, 1, 2], TensorType::densified, |d| {
        [
            results(d, &[0, 1, 6, 7]),
            args![d.arg(3)],
            results(d, &[2, 3]),
            lengths(d),
            args![d.arg(5), d.arg(6), d.arg(8)],
        ]
        .concat()
    });
    t.entry(names[0]).attention(AttentionKernel { mask_at: Some(3), rate_at: 5, causal_at: 6, groups_heads: true });
}
