//! Library operators that have facts and no rules.
//!
//! Those that a CUDA graph may hold never wait for the GPU, read the host's memory or draw random numbers.

use super::prelude::*;
use crate::capture::never_drops;
use crate::structure;

pub(super) fn define(t: &mut Table) {
    t.op([aten::_local_scalar_dense, aten::item]).refuses(Refusal::Nothing);
    t.op(aten::data).aliasing(Aliasing::Data);
    products(t);
    recurrent_layers(t);
    images(t);
    selections(t);
    t.op([
        aten::_cdist_forward,
        aten::_cdist_backward,
        aten::_pdist_forward,
        aten::_pdist_backward,
        aten::_trilinear,
        aten::_weight_norm_interface_backward,
        aten::linspace,
        aten::logspace,
        aten::tril_indices,
        aten::triu_indices,
    ])
    .capturable();
}

/// Operators of other families that may be library calls on foreign types.
pub(super) fn mark_foreign_calls(t: &mut Table) {
    let arithmetic = [aten::add::Tensor, aten::sub::Tensor, aten::mul::Tensor, aten::div::Tensor, aten::neg];
    let moves = [aten::cat, aten::clone, aten::_to_copy, aten::view_as_complex, aten::view_as_real, aten::_conj];
    for op in arithmetic.into_iter().chain(moves) {
        t.entry(op).capturable();
    }
}

fn products(t: &mut Table) {
    t.op([
        aten::_scaled_dot_product_flash_attention::quantized,
        aten::_scaled_dot_product_fused_attention_overrideable,
    ])
    .workload(Workload::Attention);
    t.op(aten::_scaled_dot_product_fused_attention_overrideable_backward).workload(Workload::AttentionBackward);
    t.op([
        aten::addbmm,
        aten::_scaled_mm,
        aten::_weight_int4pack_mm,
        aten::_weight_int4pack_mm_for_cpu,
        aten::_weight_int8pack_mm,
        aten::cudnn_convolution,
    ])
    .workload(Workload::Opaque)
    .capturable();
    // Without its own kernel it copies the offsets to the host, and multiplies group after group.
    t.op(aten::_grouped_mm).workload(Workload::Opaque).structure(structure::grouped).capturable_if(|a, gpu| {
        let is_bfloat16 = [0, 1].iter().all(|&at| a.tensor(at) == Some(DType::BF16));
        !a.given(2) || (is_bfloat16 && matches!(gpu.architecture, Some(90..110)))
    });
    t.op([
        aten::_scaled_grouped_mm,
        aten::_convolution,
        aten::mkldnn_convolution,
        aten::_cudnn_attention_forward,
        aten::_cudnn_attention_backward,
        aten::_efficient_attention_forward,
        aten::_efficient_attention_backward,
        aten::_flash_attention_forward,
        aten::_flash_attention_backward,
        aten::_native_multi_head_attention,
    ])
    .workload(Workload::Opaque);
}

fn recurrent_layers(t: &mut Table) {
    // Dropout has a state of its own, behind an event. The lengths of packed sequences are on the host.
    for (op, rate_at) in [(aten::_cudnn_rnn, 11), (aten::_cudnn_rnn_backward, 15)] {
        t.op(op).workload(Workload::Opaque).capturable_if(move |a, _| {
            let is_training = a.flag(rate_at + 1) != Some(false);
            (never_drops(a, rate_at) || !is_training) && a.list(rate_at + 3).is_some_and(<[_]>::is_empty)
        });
    }
    t.op([
        aten::_thnn_fused_lstm_cell,
        aten::_thnn_fused_lstm_cell_backward_impl,
        aten::_thnn_fused_gru_cell,
        aten::_thnn_fused_gru_cell_backward,
    ])
    .workload(Workload::Opaque)
    .capturable();
    t.op([aten::mkldnn_rnn_layer, aten::mkldnn_rnn_layer_backward]).workload(Workload::Opaque);
}

fn images(t: &mut Table) {
    t.op([
        aten::max_pool2d_backward,
        aten::max_pool3d_with_indices,
        aten::max_pool3d_with_indices_backward,
        aten::avg_pool3d,
        aten::avg_pool3d_backward,
        aten::_adaptive_avg_pool3d,
        aten::_adaptive_avg_pool3d_backward,
        aten::adaptive_max_pool3d,
        aten::adaptive_max_pool3d_backward,
        aten::fractional_max_pool2d,
        aten::fractional_max_pool2d_backward,
        aten::fractional_max_pool3d,
        aten::fractional_max_pool3d_backward,
        aten::max_unpool2d,
        aten::max_unpool3d,
    ])
    .workload(Workload::Pooling)
    .capturable();
    t.op([aten::_upsample_bilinear2d_aa, aten::_upsample_bicubic2d_aa]).workload(Workload::Streaming).capturable();
    t.op([
        aten::_upsample_bilinear2d_aa_backward,
        aten::_upsample_bicubic2d_aa_backward,
        aten::grid_sampler_2d,
        aten::grid_sampler_2d_backward,
        aten::grid_sampler_3d,
        aten::grid_sampler_3d_backward,
        aten::cudnn_grid_sampler,
        aten::cudnn_grid_sampler_backward,
        aten::cudnn_affine_grid_generator,
        aten::cudnn_affine_grid_generator_backward,
    ])
    .capturable();
}

fn selections(t: &mut Table) {
    t.op([aten::kthvalue, aten::median::dim]).capturable();
    t.op([aten::_embedding_bag, aten::_embedding_bag_forward_only]).capturable();
    // With equal bounds it reads the least and the greatest element back.
    t.op(aten::histc).capturable_if(|a, _| a.number(2).zip(a.number(3)).is_some_and(|(low, high)| low + 1.0 <= high));
    // Without the size of its result it reads that back.
    t.op(aten::repeat_interleave::Tensor).capturable_if(|a, _| a.given(1));
    t.op(aten::masked_scatter).workload(Workload::Streaming).capturable();
    t.op([aten::index_reduce, aten::scatter_reduce::two])
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .capturable();
    t.op(aten::masked_select).placement(Placement::Gather);
}
