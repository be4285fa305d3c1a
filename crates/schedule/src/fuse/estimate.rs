//! Which values are cheaper to compute again wherever they are needed than to store once.

use cranelift_entity::SecondaryMap;
use firesteel_ir::prim::{Coord, Graph, Node, Prim, Value};
use firesteel_ir::{DType, Device, ElementOp};

/// A gather whose rows are at least this long moves whole lines of the cache, and looks an index up once for many elements.
const LONG_ROW: f64 = 16.0;
/// From how many reads of each element a value counts as small beside its reader.
pub const MANY_READS: f64 = 4.0;
/// So many lookups take a GPU longer than a launch does.
pub const MANY_LOOKUPS: f64 = 1e6;
/// Instructions on one element that take a GPU as long as moving one byte.
const GPU_INSTRUCTIONS_PER_BYTE: f64 = 8.0;

/// What computing a value takes, given the values that will surely be in memory.
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    instructions: u32,
    nodes: u32,
    bytes_loaded: f64,
    bytes: f64,
    /// The length of the chain of views that ends here.
    pub views: u32,
    /// Whether it gathers single elements or short rows.
    pub looks_up: bool,
}

impl Estimate {
    pub fn is_cheap(self) -> bool {
        self.instructions <= 12 && self.nodes <= 32 && self.bytes_loaded <= 1.5 * self.bytes
    }

    /// Whether a GPU computes its `elements` a second time sooner than it stores and loads them.
    pub fn is_cheap_twice(self, elements: f64) -> bool {
        let arithmetic = elements * f64::from(self.instructions) / GPU_INSTRUCTIONS_PER_BYTE;
        self.nodes <= 32 && self.bytes_loaded + arithmetic < 2.0 * self.bytes
    }

    /// Whether loading it beats computing it, given that it is read often enough to stay in the cache.
    pub fn suits_a_table(self) -> bool {
        self.instructions >= 3 && (64.0..=65536.0).contains(&self.bytes)
    }

    fn in_memory(bytes: f64) -> Self {
        Self { instructions: 0, nodes: 1, bytes_loaded: bytes, bytes, views: 0, looks_up: false }
    }
}

/// Whether the primitive only moves its one operand's elements, by a map that depends on no data.
pub fn is_view(prim: &Prim) -> bool {
    match prim {
        Prim::Copy(_) => true,
        Prim::Read { at, .. } => at.iter().all(|coord| matches!(coord, Coord::Index(_))),
        _ => false,
    }
}

/// Whether the node widens its operand, or on a GPU pads it. The operand is then the better one to keep in memory.
pub fn only_enlarges(graph: &Graph, node: &Node) -> bool {
    match &node.prim {
        Prim::Map(ElementOp::Cast(to), from) => graph.ty(from[0]).dtype.bytes() < to.bytes(),
        Prim::Concat { pieces, .. } if node.ty.device != Device::Cpu => {
            pieces.iter().filter(|&&piece| !matches!(graph.nodes[piece].prim, Prim::Const(_))).count() == 1
        }
        _ => false,
    }
}

/// The elements that a gather takes for each position that it reads from data. `None` for any other node.
fn gathered_row(graph: &Graph, node: &Node) -> Option<f64> {
    let Prim::Read { .. } = node.prim else { return None };
    let positions = node.prim.operands()[1..].iter().map(|&index| elements(&graph.nodes[index])).reduce(f64::max)?;
    Some(elements(node) / positions)
}

/// The index that a node counts from the end where it is negative, if that is what it does.
fn wrapped_index(graph: &Graph, node: &Node) -> Option<Value> {
    let Prim::Map(ElementOp::Select, operands) = &node.prim else { return None };
    let Prim::Map(ElementOp::Compare(_), compared) = &graph.nodes[operands[0]].prim else { return None };
    (node.ty.dtype == DType::I64 && compared[0] == operands[2]).then_some(operands[2])
}

pub fn elements(node: &Node) -> f64 {
    node.ty.sizes.iter().map(|size| size.hint().max(1) as f64).product()
}

pub fn estimates(graph: &Graph) -> SecondaryMap<Value, Estimate> {
    let mut uses = SecondaryMap::<Value, u32>::new();
    graph.nodes.values().flat_map(|node| node.prim.operands()).for_each(|operand| uses[operand] += 1);
    let mut estimates = SecondaryMap::<Value, Estimate>::new();
    for (value, node) in &graph.nodes {
        let bytes = elements(node) * node.ty.dtype.bytes() as f64;
        let is_small = |operand: Value| MANY_READS * elements(&graph.nodes[operand]) <= elements(node);
        let row = gathered_row(graph, node);
        // Such as the features of a graph's nodes, for each of its edges. To store them would only move more memory.
        let repeats_rows = row.is_some_and(|row| row >= LONG_ROW) && is_small(node.prim.operands()[0]);
        let instructions = match &node.prim {
            Prim::Const(_) | Prim::Undefined | Prim::Scalar(_) | Prim::HostScalar(_) => 0,
            Prim::Complex(_) | Prim::Part(..) => 0,
            Prim::Position(_) => 1,
            Prim::Map(op, _) => op.cost(),
            Prim::Concat { pieces, .. } => 2 * pieces.len() as u32,
            prim if is_view(prim) => 0,
            Prim::Read { .. } if repeats_rows => 1,
            Prim::Read { .. } => 8,
            _ => {
                estimates[value] = Estimate::in_memory(bytes);
                continue;
            }
        };
        let looks_up = row.is_some_and(|row| row < LONG_ROW);
        let mut total = Estimate { instructions, nodes: 1, bytes_loaded: 0.0, bytes, views: 0, looks_up };
        for operand in node.prim.operands() {
            let own = estimates[operand];
            let is_broadcast = matches!(node.prim, Prim::Map(..)) && elements(&graph.nodes[operand]) < elements(node);
            let is_reread = uses[operand] > 1 || is_broadcast || (uses[value] > 1 && only_enlarges(graph, node));
            let is_table =
                own.looks_up && node.ty.device != Device::Cpu && is_small(operand) && elements(node) >= MANY_LOOKUPS;
            let is_stored = is_table || ((is_reread || repeats_rows) && !own.is_cheap());
            let seen = if is_stored { Estimate::in_memory(own.bytes) } else { own };
            let share = match node.prim {
                Prim::Read { .. } => elements(node) / elements(&graph.nodes[operand]),
                Prim::Part(..) => 0.5,
                _ => 1.0,
            };
            total.instructions = total.instructions.saturating_add(seen.instructions);
            total.looks_up |= seen.looks_up;
            total.nodes = total.nodes.saturating_add(seen.nodes);
            total.bytes_loaded += seen.bytes_loaded * share.min(1.0);
            total.views = if is_view(&node.prim) { own.views + 1 } else { 0 };
        }
        // The test and both arms of `i < 0 ? i + n : i` come from one load, and a GPU would need a launch to store either.
        if let Some(index) = wrapped_index(graph, node).filter(|_| node.ty.device != Device::Cpu) {
            let test = node.prim.operands()[0];
            (total.bytes_loaded, estimates[test].bytes) = (estimates[index].bytes_loaded.min(bytes), bytes);
        }
        estimates[value] = total;
    }
    estimates
}
