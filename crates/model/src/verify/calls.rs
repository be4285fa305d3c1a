//! The operators that a file may have PyTorch run.
//!
//! Others read files, resize what they are given, or trust their caller for sizes and indices, as most with `backward` in
//! their names do. So an operator is listed only if it is a function of its arguments that checks them itself. Those that
//! our rules lower never get here.

use std::sync::LazyLock;

use firesteel_ir::prim::{Graph, Prim};
use firesteel_ir::{OpId, Region};
use rustc_hash::FxHashSet;

use crate::{Error, Result};

/// The overload is `default` unless it is named.
const FUNCTIONS: &str = "
    mm mm.dtype bmm bmm.dtype addmm addmm.dtype baddbmm baddbmm.dtype addbmm mv addmv dot vdot _int_mm _scaled_mm
    _grouped_mm scaled_dot_product_attention _cdist_forward _euclidean_dist _pdist_forward _trilinear
    _local_scalar_dense _assert_scalar _assert_async _assert_async.msg _linalg_check_errors
    _to_copy clone copy cat stack view_copy expand_copy permute_copy slice_copy.Tensor select_copy.int t_copy
    transpose_copy.int unsqueeze_copy squeeze_copy.dim squeeze_copy.dims split_copy.Tensor split_with_sizes_copy
    alias_copy view_copy.dtype view_as_real_copy view_as_complex_copy _conj_copy _conj_physical complex polar
    add.Tensor sub.Tensor mul.Tensor div.Tensor neg abs angle exp sum sum.dim_IntList where.self constant_pad_nd flip roll
    reciprocal pow.Tensor_Scalar index.Tensor index_select gather slice_scatter select_scatter zeros ones full
    sort sort.stable topk kthvalue median median.dim nanmedian nanmedian.dim mode histc
    linspace logspace tril_indices triu_indices hann_window hann_window.periodic hamming_window hamming_window.periodic
    masked_scatter index_reduce scatter_reduce.two repeat_interleave.Tensor
    cumsum cumprod cummax cummin logcumsumexp
    avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices _adaptive_avg_pool2d _adaptive_avg_pool3d
    adaptive_max_pool2d adaptive_max_pool3d max_unpool2d max_unpool3d grid_sampler_2d grid_sampler_3d im2col col2im
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
    _fft_r2c _fft_c2r _fft_c2c
    linalg_inv_ex linalg_cholesky_ex linalg_qr linalg_solve_triangular linalg_matrix_exp _linalg_solve_ex _linalg_det
    _linalg_slogdet _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_lu linalg_lu_factor_ex linalg_lstsq
    linalg_pinv.atol_rtol_tensor linalg_householder_product cholesky_inverse cholesky_solve triangular_solve geqrf
    nonzero nonzero_static masked_select _unique2 unique_consecutive unique_dim bincount
    igamma igammac special_zeta special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
    special_modified_bessel_k0 special_modified_bessel_k1 special_scaled_modified_bessel_k0
    special_scaled_modified_bessel_k1 special_chebyshev_polynomial_t special_chebyshev_polynomial_u
    special_hermite_polynomial_h special_laguerre_polynomial_l special_legendre_polynomial_p
    rand randn rand_like randn_like randint randint.low randint_like randperm multinomial bernoulli bernoulli.p uniform
    normal_functional normal.Tensor_Tensor exponential
";
/// They overwrite the elements of their first operand.
const FILLS: &str = "bernoulli_.float bernoulli_.Tensor uniform_ normal_ exponential_ random_ random_.from random_.to";
/// Ours, which are written in Python with public operators.
const LAYERS: &str = "live_tiles scores weigh attend normalizers";

fn ids(namespace: &str, names: &str) -> impl Iterator<Item = OpId> {
    let overload = |name: &str| if name.contains('.') { "" } else { ".default" };
    names.split_whitespace().map(move |name| OpId::named(&format!("{namespace}.{name}{}", overload(name))))
}

static PURE: LazyLock<FxHashSet<OpId>> =
    LazyLock::new(|| ids("aten", FUNCTIONS).chain(ids("firesteel_dense", LAYERS)).collect());
static WRITING: LazyLock<FxHashSet<OpId>> = LazyLock::new(|| ids("aten", FILLS).collect());

/// The calls of structured primitives pass, as [`primitives`](super::primitives) checks their sizes.
pub fn library_calls(graph: &Graph, trusted: &[OpId]) -> Result<()> {
    for node in graph.nodes.values() {
        let Prim::Call(call) = &node.prim else { continue };
        let is_listed = match call.writes[..] {
            [] => PURE.contains(&call.op),
            [0] => WRITING.contains(&call.op),
            _ => false,
        };
        if !(is_listed || call.has_regions() || trusted.contains(&call.op)) {
            return Err(Error::Operator { op: call.op, loc: call.loc.clone() });
        }
    }
    let calls = graph.nodes.values().filter_map(|node| node.prim.call());
    Region::distinct(calls).try_for_each(|region| library_calls(region.get()?, trusted))
}
