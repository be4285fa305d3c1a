//! Writes the kernel of a [`Tiled`] primitive: all that lies between the products of scores and the weights.
//!
//! Whatever has an element for each row and column is inlined, at any cost. The rest is captured, and so computed once.
//! So is what a program that spells attention out has computed whole, unless it takes only a few instructions.

use cranelift_entity::EntityRef;
use firesteel_ir::kernel::{Kernel, Reg, Write};
use firesteel_ir::prim::{Coord, Graph, Prim, Value, broadcast_index};
use firesteel_ir::program::{Buffer, Param};
use firesteel_ir::structured::Tiled;
use firesteel_ir::{Atom, DType, ElementOp, Scalar, Size, TensorType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::axes::Axes;
use super::draft::{Action, Address, Op};
use super::finish::finish_on_all_axes;
use super::index::Indexer;
use super::origins::{Origins, Products, as_scores, is_pointwise};

const ROW: usize = 2;
const COLUMN: usize = 3;
/// Bounds the work for each primitive. What lies beyond is captured.
const MOST_NODES: usize = 2000;
/// More instructions than these at each point take longer than a load.
const CHEAP_WORK: u32 = 12;

pub struct TileKernel {
    pub kernel: Kernel,
    pub params: Vec<Scalar>,
    /// For each product, the factor along the rows and that along the columns.
    pub factors: Vec<[Value; 2]>,
    /// Each with the strides that the kernel expects of it.
    pub captured: Vec<(Value, TensorType)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Slot {
    Product([Value; 2]),
    Weight(usize),
    Captured(Value),
}

struct Writer<'a> {
    graph: &'a Graph,
    origins: &'a Origins,
    /// Those that the weights come from.
    products: Products,
    /// The number of scores, if the program has spelled them out.
    spelled: Option<Size>,
    point: Vec<Size>,
    dtype: DType,
    indexer: Indexer<'a>,
    /// In the draft, an address names one of these by its position, in place of a value.
    slots: Vec<Slot>,
    known: FxHashMap<(Value, Vec<Size>), Reg>,
}

/// Each of `weights` comes with its index at the point `Size::indices(sizes)`. Products and weights have `dtype`.
pub fn write(
    graph: &Graph,
    origins: &Origins,
    sizes: &[Size],
    dtype: DType,
    weights: &[(Value, Vec<Size>)],
    is_spelled: bool,
) -> TileKernel {
    let axes = Axes::new(sizes[..COLUMN].to_vec(), vec![sizes[COLUMN..].to_vec()], 1);
    let (point, indexer, slots, known) = (Size::indices(sizes), Indexer::new(&axes), Vec::new(), FxHashMap::default());
    let products = weights.iter().flat_map(|&(weight, _)| origins.products[weight].clone()).collect();
    let spelled = is_spelled.then(|| Size::product(sizes));
    let mut writer = Writer { graph, origins, products, spelled, point, dtype, indexer, slots, known };
    for (at, (weight, index)) in weights.iter().enumerate() {
        let value = writer.value(*weight, index);
        let value = writer.indexer.draft.apply(ElementOp::Cast(dtype), &[value]);
        let address = writer.local(Slot::Weight(at));
        writer.indexer.draft.effects.push((Some(0), Action::Store(address, value, Write::Assign)));
    }
    let Writer { indexer, slots, .. } = writer;
    let (mut kernel, launch) = finish_on_all_axes(indexer.draft, &axes, &mut |slot| Buffer::new(slot.index()));

    let mut order: Vec<usize> = (0..launch.buffers.len()).collect();
    order.sort_by_key(|&at| slots[launch.buffers[at].index()]);
    kernel.buffers = order.iter().map(|&at| kernel.buffers[at]).collect();
    kernel.addresses_mut().for_each(|it| it.buffer = order.iter().position(|&at| at == it.buffer).unwrap_or_default());
    let (mut factors, mut captured) = (Vec::new(), Vec::new());
    for slot in order.iter().map(|&at| slots[launch.buffers[at].index()]) {
        match slot {
            Slot::Product(pair) => factors.push(pair),
            Slot::Captured(value) => captured.push((value, type_in_memory(graph, value))),
            Slot::Weight(_) => {}
        }
    }
    let scalar = |param| if let Param::Scalar(scalar) = param { Some(scalar) } else { None };
    TileKernel { kernel, params: launch.params.into_iter().filter_map(scalar).collect(), factors, captured }
}

fn type_in_memory(graph: &Graph, value: Value) -> TensorType {
    let ty = graph.ty(value);
    TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone())
}

fn moves_along(index: &[Size], axis: usize) -> bool {
    let mut moves = false;
    index.iter().for_each(|at| {
        at.visit(&mut |atom| moves |= matches!(atom, Atom::Index { id, .. } if *id == axis || *id > COLUMN))
    });
    moves
}

impl Writer<'_> {
    fn slot(&mut self, slot: Slot) -> Value {
        let at = self.slots.iter().position(|&known| known == slot).unwrap_or(self.slots.len());
        self.slots.resize(self.slots.len().max(at + 1), slot);
        Value::new(at)
    }

    fn local(&mut self, slot: Slot) -> Address {
        Address {
            value: self.slot(slot),
            dtype: self.dtype,
            offset: Size::ZERO,
            strides: vec![Size::ONE; 4],
            indirect: None,
        }
    }

    fn operand(&mut self, value: Value, index: &[Size]) -> Reg {
        self.value(value, &broadcast_index(&self.graph.ty(value).sizes, index))
    }

    fn value(&mut self, value: Value, index: &[Size]) -> Reg {
        let key = (value, index.to_vec());
        if let Some(&reg) = self.known.get(&key) {
            return reg;
        }
        let computed = (self.known.len() < MOST_NODES).then(|| self.compute(value, index)).flatten();
        let reg = computed.unwrap_or_else(|| {
            let (slot, ty) = (self.slot(Slot::Captured(value)), type_in_memory(self.graph, value));
            let address = self.indexer.address(slot, &ty, index);
            self.indexer.draft.add(Op::Load(address, None), ty.dtype.held_as())
        });
        self.known.insert(key, reg);
        reg
    }

    /// Whether a value that has an element for each row and column is better read than computed.
    fn is_read(&self, value: Value) -> bool {
        let (graph, origins, node) = (self.graph, self.origins, &self.graph.nodes[value]);
        if origins.is_scored(value) {
            return origins.stored.contains(value) && !origins.comes_from(value, &self.products);
        }
        let Some(count) = &self.spelled else { return false };
        let grows = match node.prim.operands()[..] {
            [operand] => is_pointwise(&node.prim) && graph.ty(operand).bytes_hint() < node.ty.bytes_hint(),
            _ => false,
        };
        let is_step = is_pointwise(&node.prim) && node.ty.numel() == *count;
        !grows && (origins.work[value] > CHEAP_WORK || !(is_step || origins.formulas.contains(value)))
    }

    fn compute(&mut self, value: Value, index: &[Size]) -> Option<Reg> {
        let (graph, is_everywhere) = (self.graph, moves_along(index, ROW) && moves_along(index, COLUMN));
        if is_everywhere && self.is_read(value) {
            return None;
        }
        // A routine takes no foreign tensor, so what converts one is captured instead.
        let is_native = graph.nodes[value].prim.operands().iter().all(|&operand| graph.ty(operand).is_native());
        let is_inlined =
            self.origins.is_scored(value) || (is_native && (is_everywhere || self.origins.formulas.contains(value)));
        Some(match &graph.nodes[value].prim {
            Prim::Const(element) => self.indexer.draft.constant(*element),
            Prim::Scalar(scalar) => self.indexer.draft.scalar(scalar.clone()),
            Prim::Position(map) => self.indexer.compute(&map.substitute(index)),
            Prim::Copy(source) => self.value(*source, index),
            Prim::Map(op, operands) if is_inlined => {
                let regs: SmallVec<[Reg; 3]> = operands.iter().map(|&operand| self.operand(operand, index)).collect();
                self.indexer.draft.map(*op, graph.ty(operands[0]).dtype, &regs)
            }
            Prim::Read { source, at } => {
                let sizes = &graph.ty(*source).sizes;
                let can_clamp = is_inlined && sizes.iter().all(|size| Size::ZERO.surely_lt(size));
                let mut coordinate = |(coord, extent): (&Coord, &Size)| match coord {
                    Coord::Index(map) => Some(map.substitute(index)),
                    Coord::Data(data) => can_clamp.then(|| {
                        let data = self.operand(*data, index);
                        self.indexer.clamped(data, extent)
                    }),
                };
                let at: Vec<Size> = at.iter().zip(sizes).map(&mut coordinate).collect::<Option<_>>()?;
                self.value(*source, &at)
            }
            _ => return self.product(value, index),
        })
    }

    /// The product of scores at this very point, which for a pass over the keys has its factors the other way round.
    fn product(&mut self, value: Value, index: &[Size]) -> Option<Reg> {
        let (([left, right], _), point) = (as_scores(self.graph, value)?, &self.point);
        let index: Vec<Size> = index.iter().map(Size::rejoin_digits).collect();
        let slot = match &index[..] {
            index if index == point => Slot::Product([left, right]),
            [batch, head, row, column] if [batch, head, column, row].into_iter().eq(point) => {
                Slot::Product([right, left])
            }
            _ => return None,
        };
        let others = self.slots.iter().filter(|&&known| matches!(known, Slot::Product(_)) && known != slot).count();
        if others == Tiled::MOST_PRODUCTS || self.graph.ty(value).dtype != self.dtype {
            return None;
        }
        let address = self.local(slot);
        Some(self.indexer.draft.add(Op::Load(address, None), self.dtype))
    }
}
