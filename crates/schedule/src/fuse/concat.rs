//! Chooses the concatenations that are written piece by piece, each by the kernel that computes it.
//!
//! Any other is one expression, which picks a piece at each element. That takes one launch or none, but it cannot share
//! a kernel with the row reductions of a piece, and unless its pieces are equal it evaluates all of them everywhere.

use firesteel_ir::prim::{Coord, Graph, Prim, Value};
use firesteel_ir::{Device, Size, TensorType, contiguous_strides};
use rustc_hash::{FxHashMap, FxHashSet};

/// Past these, choosing among the pieces at each element costs more than writing them one by one.
const MOST_EQUAL_PIECES: usize = 8;
const MOST_UNEQUAL_PIECES: usize = 3;
/// From here on, a pass over a concatenation takes a GPU longer than a launch for each piece.
const LARGE: i64 = 1 << 21;
/// The pieces of a shorter row share sectors of memory, which each of their kernels would fetch and write in part.
const SHORTEST_ROW: i64 = 128;
/// From here on, a CPU spends more on masking the loads of unequal pieces than on a launch for each.
const LARGE_ON_A_CPU: i64 = 1 << 15;
const SHORTEST_ROW_ON_A_CPU: i64 = 16;
/// No search visits more nodes than this.
const REACH: usize = 64;

/// For each such concatenation, the type of the memory that its pieces go to.
pub fn piecewise(graph: &Graph) -> FxHashMap<Value, TensorType> {
    let mut chosen = FxHashMap::default();
    for (value, node) in &graph.nodes {
        if let Prim::Concat { dim, pieces } = &node.prim
            && pieces.len() > if are_equal(graph, *dim, pieces) { MOST_EQUAL_PIECES } else { MOST_UNEQUAL_PIECES }
        {
            chosen.insert(value, node.ty.densified());
        }
        // What a library reads must reach memory anyway, and its pieces can go straight to the library's layout.
        for &operand in node.prim.call().iter().flat_map(|call| call.operands()) {
            let wanted = graph.ty(operand);
            chosen.extend(ragged_on_a_cpu(graph, operand));
            if wanted.device == Device::Cpu || wanted.numel().hint() < LARGE || !wanted.is_native() {
                continue;
            }
            let (root, at) = rearranged(graph, operand);
            let Some(ty) = laid_out(graph.ty(root), &Size::dot(&at, &wanted.strides)) else { continue };
            let Prim::Concat { dim, pieces } = &graph.nodes[root].prim else { continue };
            let has_long_rows = (&ty.sizes[*dim] * &ty.strides[*dim]).hint() >= SHORTEST_ROW;
            let is_ragged = !are_equal(graph, *dim, pieces) && ty.order()[0] != *dim && has_long_rows;
            if is_ragged || pieces.iter().any(|&piece| follows_row_reduction(graph, piece)) {
                chosen.entry(root).or_insert(ty);
            }
        }
    }
    chosen.extend(graph.outputs.iter().filter_map(|&output| ragged_on_a_cpu(graph, output)));
    chosen
}

/// The concatenation that `stored` is, and its type in that memory, if unequal pieces meet within its vectors.
fn ragged_on_a_cpu(graph: &Graph, stored: Value) -> Option<(Value, TensorType)> {
    let wanted = graph.ty(stored);
    if wanted.device != Device::Cpu || wanted.numel().hint() < LARGE_ON_A_CPU || !wanted.is_addressable() {
        return None;
    }
    let (root, at) = rearranged(graph, stored);
    let ty = laid_out(graph.ty(root), &Size::dot(&at, &wanted.strides))?;
    let (root, ty) = match graph.nodes[root].prim {
        // A vector that was given more dimensions.
        Prim::Read { source, .. } if graph.ty(source).sizes == [ty.numel()] && ty.is_contiguous() => {
            (source, graph.ty(source).densified())
        }
        _ => (root, ty),
    };
    let Prim::Concat { dim, pieces } = &graph.nodes[root].prim else { return None };
    let has_long_rows = ty.strides[*dim] == 1 && ty.sizes[*dim].hint() >= SHORTEST_ROW_ON_A_CPU;
    (has_long_rows && !are_equal(graph, *dim, pieces)).then_some((root, ty))
}

fn are_equal(graph: &Graph, dim: usize, pieces: &[Value]) -> bool {
    pieces.iter().all(|&piece| graph.ty(piece).sizes[dim] == graph.ty(pieces[0]).sizes[dim])
}

/// `ty` with its elements at `address`, if that leaves it dense.
fn laid_out(ty: &TensorType, address: &Size) -> Option<TensorType> {
    let (offset, strides) = address.rejoin_digits().as_affine(ty.rank())?;
    Some(TensorType { strides, ..ty.clone() }).filter(|ty| offset == 0 && ty.is_dense())
}

/// The tensor whose dimensions `value` only permutes and merges, and where in `value` each of its elements is.
pub fn rearranged(graph: &Graph, value: Value) -> (Value, Vec<Size>) {
    let (mut root, mut at) = (value, Size::indices(&graph.ty(value).sizes));
    for _ in 0..REACH {
        match &graph.nodes[root].prim {
            Prim::Copy(source) => root = *source,
            Prim::Read { source, at: read } if let Some(inverse) = inverse(graph.ty(root), graph.ty(*source), read) => {
                (root, at) = (*source, at.iter().map(|coordinate| coordinate.substitute(&inverse)).collect());
            }
            _ => break,
        }
    }
    (root, at)
}

/// Where each element of `source` is in a view that shows it once, if no division is needed to say so.
fn inverse(view: &TensorType, source: &TensorType, read: &[Coord]) -> Option<Vec<Size>> {
    (view.numel() == source.numel()).then_some(())?;
    let steps = contiguous_strides(&source.sizes);
    let order = laid_out(view, &Size::dot(&Coord::all_indices(read)?, &steps))?.order();
    let extents: Vec<Size> = order.iter().map(|&dim| view.sizes[dim].clone()).collect();
    let mut at = vec![Size::ZERO; view.rank()];
    for (&dim, digit) in order.iter().zip(Size::dot(&Size::indices(&source.sizes), &steps).unflatten(&extents)) {
        digit.as_affine(source.rank())?;
        at[dim] = digit;
    }
    Some(at)
}

/// Whether `piece` needs a reduction along the rows of a tensor of its own size, as the gradient of a norm does.
pub fn follows_row_reduction(graph: &Graph, piece: Value) -> bool {
    let (mut pending, mut seen) = (vec![piece], FxHashSet::default());
    while let Some(value) = pending.pop().filter(|_| seen.len() < REACH) {
        match &graph.nodes[value].prim {
            Prim::Reduce { source, dims, .. } => {
                let walked = graph.ty(*source);
                if walked.numel() == graph.ty(piece).numel() && walked.order().last().is_some_and(|it| dims == &[*it]) {
                    return true;
                }
            }
            prim @ (Prim::Map(..) | Prim::Copy(_) | Prim::Read { .. } | Prim::Concat { .. }) => {
                pending.extend(prim.operands().into_iter().filter(|&operand| seen.insert(operand)));
            }
            _ => {}
        }
    }
    false
}
