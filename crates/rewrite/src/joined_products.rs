//! Turns a sum of thin matrix products into one product: `a @ b + c @ d` is `[a c] @ [b; d]`.
//!
//! A weight that a loop uses at every step gets such a gradient. Each term is as large as the weight and has to be
//! written and read back, while the factors are small. This only reorders a sum of products, as a library may.

use cranelift_entity::SecondaryMap;
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Arg, CompileError, SourceLoc, aten};
use rustc_hash::FxHashMap;

use crate::copier::{Copier, emit};
use crate::simplify::{prune, with_type};

/// `left @ right`, or its transpose.
#[derive(Clone, Copy)]
struct Term {
    left: Value,
    right: Value,
    transposed: bool,
}

pub fn join_products(graph: Graph) -> Result<Graph, CompileError> {
    let graph = graph.map_regions(|body| join_products(crate::simplify(body)))?;
    let sums = find_sums(&graph);
    if sums.is_empty() {
        return Ok(graph);
    }
    let (mut copier, mut joined) = Copier::with_inputs(&graph);
    for (id, node) in &graph.nodes {
        let Some((&sum, terms)) = node.call.tensor_results().next().and_then(|sum| sums.get_key_value(sum)) else {
            copier.node(&mut joined, id);
            continue;
        };
        let terms = terms.iter().map(|t| Term { left: copier.copy_of(t.left), right: copier.copy_of(t.right), ..*t });
        // A library writes rows, so a sum that is laid out by columns is computed as its transpose.
        let by_columns = !graph.ty(sum).is_contiguous();
        let product = product(&mut joined, terms, by_columns, &node.call.loc)?;
        copier.bind(sum, with_type(&mut joined, product, graph.ty(sum), &node.call.loc));
    }
    copier.finish(&mut joined);
    Ok(prune(&joined))
}

/// The largest sums of two or more thin products whose partial sums nothing else reads.
fn find_sums(graph: &Graph) -> FxHashMap<Value, Vec<Term>> {
    let mut uses: SecondaryMap<Value, u32> = SecondaryMap::new();
    let operands = graph.nodes.values().flat_map(|node| node.call.operands());
    operands.chain(&graph.outputs).for_each(|&value| uses[value] += 1);

    let mut sums: FxHashMap<Value, Vec<Term>> = FxHashMap::default();
    for call in graph.nodes.values().map(|node| &node.call) {
        let Some(&result) = call.tensor_results().next() else { continue };
        let is_part = |value: &Value| uses[*value] == 1 && sums.contains_key(value);
        let is_like = |value: &Value| {
            let (ty, whole) = (graph.ty(*value), graph.ty(result));
            (ty.dtype, &ty.sizes) == (whole.dtype, &whole.sizes)
        };
        let is_one = |alpha: &Arg<Value>| *alpha == Arg::Scalar(1.into());
        let terms = match (call.op, call.args.as_slice()) {
            (aten::mm, &[Arg::Tensor(left), Arg::Tensor(right)]) if is_thin(graph, left, right, result) => {
                vec![Term { left, right, transposed: false }]
            }
            (aten::t, [Arg::Tensor(matrix)]) if is_part(matrix) => {
                let terms = sums.remove(matrix).into_iter().flatten();
                terms.map(|term| Term { transposed: !term.transposed, ..term }).collect()
            }
            (aten::add::Tensor, [Arg::Tensor(a), Arg::Tensor(b), alpha @ ..])
                if [a, b].into_iter().all(|part| is_part(part) && is_like(part)) && alpha.iter().all(is_one) =>
            {
                let mut terms = sums.remove(a).unwrap_or_default();
                terms.extend(sums.remove(b).into_iter().flatten());
                terms
            }
            _ => continue,
        };
        sums.insert(result, terms);
    }
    sums.retain(|_, terms| terms.len() > 1);
    sums
}

/// Whether copying the factors moves less memory than writing their product.
fn is_thin(graph: &Graph, left: Value, right: Value, product: Value) -> bool {
    let [left, right, product] = [left, right, product].map(|value| graph.ty(value));
    let is_plain = left.is_native() && right.is_native() && product.dtype.is_float();
    is_plain && left.bytes_hint().saturating_add(right.bytes_hint()) < product.bytes_hint()
}

fn product(
    graph: &mut Graph,
    terms: impl Iterator<Item = Term>,
    by_columns: bool,
    loc: &SourceLoc,
) -> Result<Value, CompileError> {
    let transpose = |graph: &mut Graph, matrix| emit(graph, aten::t, vec![Arg::Tensor(matrix)], loc);
    // Both stacks grow along the dimension that is summed over, so that each factor is one block of memory.
    let (mut lefts, mut rights) = (Vec::new(), Vec::new());
    for Term { left, right, transposed } in terms {
        let left = transpose(graph, left)?;
        let (left, right) = if transposed == by_columns { (left, right) } else { (right, left) };
        lefts.push(Arg::Tensor(left));
        rights.push(Arg::Tensor(right));
    }
    let mut stack = |pieces| emit(graph, aten::cat, vec![Arg::List(pieces), Arg::Scalar(0.into())], loc);
    let (left, right) = (stack(lefts)?, stack(rights)?);
    let left = transpose(graph, left)?;
    let product = emit(graph, aten::mm, vec![Arg::Tensor(left), Arg::Tensor(right)], loc)?;
    if by_columns { transpose(graph, product) } else { Ok(product) }
}
