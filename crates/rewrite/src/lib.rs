//! Rewrites of a pure graph that keep its meaning and make it quicker.
//!
//! [`simplify`] holds for any machine, and others go by the [`Target`]. [`join_products`] makes fewer, larger products,
//! [`assign_layouts`] gives convolutions and products the strides and the padding that their fast kernels need, and
//! [`lower`] then turns into primitives some calls that the table of operators would leave to a library.

mod attention;
mod checks;
mod chunks;
mod complex_products;
mod convolution;
mod copier;
mod generated_products;
mod gpu_dropout;
mod layout;
mod narrowing;
mod products;
mod prover;
mod quantized_products;
mod routing;
mod scaled_products;
mod separate;
mod simplify;
mod tiled_sums;
mod volumes;
mod widening;

pub use attention::spelled::{TiledAttention, tile_attention};
pub use attention::{Pattern, pattern_of, simplify_attention};
pub use chunks::{Head, cast, chunk_heads, find_heads, unrounded};
pub use copier::{Copier, emit};
use firesteel_ir::graph::Graph;
use firesteel_ir::{CompileError, prim};
use firesteel_ops::Declined;
use firesteel_target::Target;
pub use gpu_dropout::fusable_dropouts;
pub use layout::{Hidden, assign_layouts, may_become_channels_last};
pub use narrowing::MOST_NARROWED_TERMS;
pub use products::{join_forward_products, join_products};
pub use routing::simplify_routing;
pub use separate::separate_steps;
pub use simplify::{live_nodes, merge, prune, push_copy, push_zeros, simplify, with_type};
pub use tiled_sums::concatenate_tiles;
pub use volumes::flatten_volumes;

/// Lowers each node by its rule in the table, or else in a way that suits `target`, or else as a library call.
pub fn lower(graph: &Graph, target: &Target) -> Result<prim::Graph, CompileError> {
    firesteel_ops::lower_with(
        graph,
        target,
        &|body| lower_body(body, target),
        |builder, &Declined { node, call, results, lowered }| {
            if target.gpu.fuses_dropout
                && let Some(values) = gpu_dropout::dropout(builder, graph, node, lowered)
            {
                return Some(values);
            }
            let product = generated_products::generated_product(builder, call, results)
                .or_else(|| complex_products::complex_product(builder, call, results, target))
                .or_else(|| attention::tiles::live_tiles(builder, call, results))
                .or_else(|| scaled_products::scaled_product(builder, call, results))
                .or_else(|| quantized_products::quantized_product(builder, call, results, target))
                .or_else(|| narrowing::narrowed(builder, call, results));
            match product {
                Some(product) => Some(vec![Some(product)]),
                None => widening::widened(builder, call, results, target),
            }
        },
    )
}

/// The passes around a region leave its body as differentiation needs it, so it has all its rewrites now.
fn lower_body(body: &Graph, target: &Target) -> Result<prim::Graph, CompileError> {
    let mut target = *target;
    // Only the dropouts of the outermost graph have been tried against eager's.
    target.gpu.fuses_dropout = false;
    let body = simplify(body);
    let body = join_products(&body, &target).unwrap_or(body);
    let body = flatten_volumes(&body, &target).unwrap_or(body);
    lower(assign_layouts(&body, Hidden::default(), &target).as_ref().unwrap_or(&body), &target)
}
