//! The operators of ATen's that the compiler names, in the order of the alphabet but for leading underscores.

defaults! {
    "aten":
    abs acos acosh _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    adaptive_max_pool2d adaptive_max_pool2d_backward adaptive_max_pool3d adaptive_max_pool3d_backward addbmm addcdiv
    addcmul addmm addmv addr affine_grid_generator alias alias_copy all amax amin aminmax angle any arange argmax argmin
    as_strided as_strided_copy as_strided_scatter asin asinh _assert_async _assert_scalar _assert_tensor_metadata atan
    atan2 atanh avg_pool2d avg_pool2d_backward avg_pool3d avg_pool3d_backward
    baddbmm bernoulli binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits bitwise_not
    block_diag bmm
    cat ccol_indices ccol_indices_copy _cdist_backward _cdist_forward ceil celu channel_shuffle clamp clamp_max
    clamp_min clone col2im col_indices col_indices_copy complex _conj _conj_copy _conj_physical constant_pad_nd
    _convolution convolution convolution_backward copy copy_ cos cosh count_nonzero crow_indices crow_indices_copy
    cudnn_affine_grid_generator cudnn_affine_grid_generator_backward _cudnn_attention_backward _cudnn_attention_forward
    cudnn_batch_norm cudnn_batch_norm_backward cudnn_convolution cudnn_grid_sampler cudnn_grid_sampler_backward
    _cudnn_rnn _cudnn_rnn_backward cummax cummin cumprod cumsum
    data deg2rad detach detach_copy diag_embed diagonal diagonal_backward diagonal_copy diagonal_scatter digamma dist
    dot
    _efficient_attention_backward _efficient_attention_forward elu elu_backward embedding _embedding_bag
    _embedding_bag_forward_only embedding_dense_backward empty_like empty_strided erf erfc erfinv exp exp2 expand
    expand_copy expm1 eye
    _flash_attention_backward _flash_attention_forward flip floor floor_divide fmax fmin frac fractional_max_pool2d
    fractional_max_pool2d_backward fractional_max_pool3d fractional_max_pool3d_backward full full_like _fused_rms_norm
    _fused_rms_norm_backward
    _foreach_abs _foreach_acos _foreach_asin _foreach_atan _foreach_ceil _foreach_clone _foreach_copy _foreach_cos
    _foreach_cosh _foreach_erf _foreach_erfc _foreach_exp _foreach_expm1 _foreach_floor _foreach_frac _foreach_lgamma
    _foreach_log _foreach_log10 _foreach_log1p _foreach_log2 _foreach_max _foreach_neg _foreach_reciprocal
    _foreach_round _foreach_rsqrt _foreach_sigmoid _foreach_sign _foreach_sin _foreach_sinh _foreach_sqrt _foreach_tan
    _foreach_tanh _foreach_trunc _foreach_zero
    gather gcd gelu gelu_backward glu glu_backward grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d
    grid_sampler_3d_backward _grouped_mm
    hardshrink hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward heaviside histc huber_loss huber_loss_backward hypot
    i0 im2col index_add index_copy index_put _index_put_impl index_reduce index_select _indices indices _indices_copy
    indices_copy _int_mm isinf isnan isneginf isposinf item
    kthvalue
    lcm leaky_relu leaky_relu_backward lgamma lift_fresh lift_fresh_copy linalg__powsum _linalg_check_errors
    linalg_cross linalg_vector_norm linspace _local_scalar_dense log log10 log1p log2 log_normal_ log_sigmoid_backward
    log_sigmoid_forward _log_softmax _log_softmax_backward_data logaddexp logaddexp2 logcumsumexp logical_and
    logical_not logical_or logical_xor logit logit_backward logspace logsumexp
    masked_scatter masked_select max max_pool2d_backward max_pool2d_with_indices max_pool2d_with_indices_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward max_unpool2d max_unpool3d maximum mean min minimum mish
    mish_backward mkldnn_convolution mkldnn_rnn_layer mkldnn_rnn_layer_backward mm mse_loss mse_loss_backward
    multinomial mv mvlgamma
    nan_to_num nansum native_batch_norm native_batch_norm_backward _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training native_dropout native_dropout_backward
    native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
    _native_multi_head_attention neg _neg_view _neg_view_copy new_empty new_empty_strided new_full new_ones new_zeros
    nextafter nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward normal_ normal_functional
    ones ones_like
    _pdist_backward _pdist_forward permute permute_copy pixel_shuffle pixel_unshuffle polar polygamma _prelu_kernel
    _prelu_kernel_backward prod put
    rad2deg rand rand_like randint randint_like randn randn_like random random_ randperm reciprocal reflection_pad1d
    reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward reflection_pad3d reflection_pad3d_backward relu
    renorm repeat replication_pad1d replication_pad1d_backward replication_pad2d replication_pad2d_backward
    replication_pad3d replication_pad3d_backward reshape _reshape_alias _reshape_alias_copy roll rot90 round row_indices
    row_indices_copy rsqrt
    _safe_softmax scalar_tensor _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_fused_attention_overrideable_backward
    _scaled_grouped_mm _scaled_mm scatter_add select_backward select_scatter sgn sigmoid sigmoid_backward sign signbit
    silu silu_backward sin sinc sinh slice_backward slice_scatter smooth_l1_loss smooth_l1_loss_backward
    soft_margin_loss soft_margin_loss_backward _softmax _softmax_backward_data softplus softplus_backward softshrink
    softshrink_backward sort special_entr special_erfcx special_i0e special_i1 special_i1e special_log_ndtr
    special_modified_bessel_i0 special_modified_bessel_i1 special_ndtri special_spherical_bessel_j0 special_xlog1py
    split_with_sizes split_with_sizes_copy sqrt squeeze squeeze_copy stack sum
    t t_copy take tan tanh tanh_backward _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl threshold threshold_backward _to_copy topk trace tril tril_indices _trilinear
    triu triu_indices trunc
    unfold unfold_backward unfold_copy uniform uniform_ _unsafe_index_put unsafe_split_with_sizes _unsafe_view unsqueeze
    unsqueeze_copy upsample_bicubic2d _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward upsample_bicubic2d_backward
    upsample_bilinear2d _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward upsample_bilinear2d_backward
    upsample_linear1d upsample_linear1d_backward upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d
    upsample_nearest2d_backward upsample_nearest3d upsample_nearest3d_backward _upsample_nearest_exact1d
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d _upsample_nearest_exact3d_backward upsample_trilinear3d upsample_trilinear3d_backward
    _values values _values_copy values_copy vdot view view_as_complex view_as_complex_copy view_as_real
    view_as_real_copy view_copy
    _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int8pack_mm _weight_norm_interface
    _weight_norm_interface_backward
    zero zeros zeros_like
}

overloads! {
    "aten":
    add[Scalar Tensor] addmm[dtype dtype_out out] all[dim dims] any[dim dims] arange[start start_step]
    _assert_async[msg]
    baddbmm[dtype] bernoulli[Tensor p] bernoulli_[Tensor float] bitwise_and[Scalar Scalar_Tensor Tensor]
    bitwise_left_shift[Scalar_Tensor Tensor Tensor_Scalar] bitwise_or[Scalar Scalar_Tensor Tensor]
    bitwise_right_shift[Scalar_Tensor Tensor Tensor_Scalar] bitwise_xor[Scalar Scalar_Tensor Tensor] bmm[dtype]
    bucketize[Scalar Tensor]
    clamp[Tensor] clamp_max[Tensor] clamp_min[Tensor] copysign[Scalar Tensor] count_nonzero[dim_IntList]
    div[Scalar Scalar_mode Tensor Tensor_mode]
    empty[memory_format] eq[Scalar Tensor] eye[m]
    fill[Scalar Tensor] floor_divide[Scalar] fmod[Scalar Tensor] frexp[Tensor]
    _foreach_add[List Scalar ScalarList Tensor] _foreach_addcdiv[Scalar ScalarList] _foreach_addcmul[Scalar ScalarList]
    _foreach_clamp_max[List Scalar ScalarList] _foreach_clamp_min[List Scalar ScalarList]
    _foreach_div[List Scalar ScalarList Tensor] _foreach_lerp[List Scalar ScalarList]
    _foreach_maximum[List Scalar ScalarList] _foreach_minimum[List Scalar ScalarList]
    _foreach_mul[List Scalar ScalarList Tensor] _foreach_norm[Scalar]
    _foreach_pow[List Scalar ScalarAndTensor ScalarList] _foreach_powsum[Scalar] _foreach_sub[List Scalar ScalarList]
    ge[Scalar Tensor] gt[Scalar Tensor]
    index[Tensor] index_fill[int_Scalar int_Tensor] isin[Scalar_Tensor Tensor_Scalar Tensor_Tensor]
    ldexp[Tensor] le[Scalar Tensor] lerp[Scalar Tensor] __lshift__[Scalar Tensor] lt[Scalar Tensor]
    masked_fill[Scalar Tensor] max[dim] mean[dim] median[dim] min[dim] mm[dtype] mul[Scalar Tensor]
    _native_batch_norm_legit[no_stats] ne[Scalar Tensor] norm[Scalar ScalarOpt_dim ScalarOpt_dim_dtype]
    pow[Scalar Tensor_Scalar Tensor_Tensor] prod[dim_int]
    rand[generator] rand_like[generator] randint[generator low low_generator] randint_like[low_dtype] randn[generator]
    randn_like[generator] random[from to] random_[from to] randperm[generator] remainder[Scalar Scalar_Tensor Tensor]
    repeat_interleave[Tensor] round[decimals] __rshift__[Scalar Tensor] rsub[Scalar Tensor]
    _scaled_dot_product_flash_attention[quantized] scatter[reduce src value value_reduce] scatter_reduce[two]
    searchsorted[Scalar Tensor] select[int] select_copy[int] slice[Tensor] slice_copy[Tensor]
    sort[stable] special_xlog1py[other_scalar self_scalar] split[Tensor] split_copy[Tensor] squeeze[dim dims]
    squeeze_copy[dim dims] std[correction] std_mean[correction] sub[Scalar Tensor] sum[dim_IntList]
    transpose[int] transpose_copy[int]
    unbind[int] unbind_copy[int] _unsafe_index[Tensor] unsafe_split[Tensor]
    var[correction] var_mean[correction] view[dtype] view_copy[dtype]
    xlogy[Scalar_Other Scalar_Self Tensor]
}

/// Both parts of `aten.where.self` are keywords of Rust.
pub mod r#where {
    pub const self_: crate::OpId = crate::op::OpId("aten.where.self");
}
