//! Evaluates primitives at symbolic indices. Members of the group are inlined like anything else: grouping made
//! sure that they are asked for at the current point only, so each is computed once.
//!
//! A complex value is evaluated one part at a time, so a kernel knows only real numbers.

use firesteel_ir::kernel::{Reg, Write};
use firesteel_ir::prim::{Coord, Part, Prim, Value, broadcast_index};
use firesteel_ir::{Binary, Element, ElementOp, Reduction, Size, Unary};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::axes::Axes;
use super::draft::{Action, Draft, Op};
use super::index::Indexer;
use crate::fuse::domain::{Domain, Member, Role};
use crate::fuse::stages::Stages;

/// A real value, or one part of a complex one.
type Item = (Value, Option<Part>);

pub struct Writer<'a> {
    stages: &'a Stages<'a>,
    domain: &'a Domain,
    indexer: Indexer<'a>,
    known: FxHashMap<(Item, Vec<Size>, Option<Reg>), Reg>,
}

impl<'a> Writer<'a> {
    pub fn write(stages: &'a Stages<'a>, domain: &'a Domain, stored: &[Value], axes: &'a Axes) -> Draft {
        let mut writer = Self { stages, domain, indexer: Indexer::new(axes), known: FxHashMap::default() };
        for member in &domain.members {
            writer.member(member, stored.contains(&member.stage));
        }
        writer.indexer.draft
    }

    fn member(&mut self, member: &Member, stored: bool) {
        let (stages, axes, stage) = (self.stages, self.indexer.axes, member.stage);
        let (node, ty) = (&stages.graph.nodes[stage], stages.walked(stage));
        let origin = vec![Size::ZERO; ty.rank()];
        let space = axes.space_of(ty, &member.inner);
        let rows = |index: &[Size]| axes.walk(None, ty, &member.rows, index);
        let inner = |index: &[Size]| axes.walk(space, ty, &member.inner, index);
        let points = || rows(&origin).iter().flat_map(|row| inner(row)).collect::<Vec<_>>();
        let parts = if ty.dtype.is_complex() { &Part::BOTH.map(Some)[..] } else { &[None] };
        match (&node.prim, member.role) {
            (Prim::Check { holds, witness, failure }, _) => {
                for index in points() {
                    let (holds, witness) = (self.operand(*holds, &index, None), self.operand(*witness, &index, None));
                    let failure = (failure.as_ref().clone(), node.loc.clone());
                    self.indexer.draft.effects.push((space, Action::Check { holds, witness, failure }));
                }
            }
            (Prim::Update { source, at, combine, .. }, _) => {
                let write = if stages.scatters(stage) { Write::Scatter(*combine) } else { Write::Assign };
                for index in points() {
                    for &part in parts {
                        let (value, at) =
                            (self.item((*source, part), &index, None), self.coordinates(at, stage, &index, None));
                        self.store((stage, part), space, &at, value, write);
                    }
                }
            }
            (&Prim::Reduce { op, source, .. }, Role::FoldsColumns) => {
                for column in inner(&origin) {
                    let value = self.combined(op, source, &rows(&column));
                    self.store((stage, None), space, &column, value, Write::Columns(op));
                }
            }
            (&Prim::Reduce { op, source, .. }, Role::FoldsAll) => {
                let value = self.combined(op, source, &points());
                self.store((stage, None), space, &origin, value, Write::Total(op));
            }
            (_, role) => {
                let (space, indices) = if role == Role::FoldsRow { (None, rows(&origin)) } else { (space, points()) };
                for index in indices {
                    for &part in parts {
                        let value = self.item((stage, part), &index, None);
                        if stored {
                            self.store((stage, part), space, &index, value, Write::Assign);
                        }
                    }
                }
            }
        }
    }

    fn store(&mut self, (stage, part): Item, space: Option<usize>, index: &[Size], value: Reg, write: Write) {
        let address = self.indexer.address_of_part(stage, &self.stages.buffer_type(stage), index, part);
        self.indexer.draft.effects.push((space, Action::Store(address, value, write)));
    }

    /// Folds the unrolled copies of a reduction's source.
    fn combined(&mut self, op: Reduction, source: Value, copies: &[Vec<Size>]) -> Reg {
        let values: Vec<Reg> = copies.iter().map(|index| self.value(source, index, None)).collect();
        let combine = |a, b| self.indexer.draft.binary(op.combiner(), a, b);
        values.into_iter().reduce(combine).expect("there is at least one copy")
    }

    fn operand(&mut self, value: Value, index: &[Size], mask: Option<Reg>) -> Reg {
        self.value(value, &broadcast_index(&self.stages.graph.ty(value).sizes, index), mask)
    }

    fn value(&mut self, value: Value, index: &[Size], mask: Option<Reg>) -> Reg {
        self.item((value, None), index, mask)
    }

    /// Where `mask` is false, `index` may be out of range and the result is not used.
    fn item(&mut self, item @ (value, _): Item, index: &[Size], mask: Option<Reg>) -> Reg {
        let member = self.domain.members.iter().find(|member| member.stage == value);
        let mask = mask.filter(|_| member.is_none());
        let key = (item, index.to_vec(), mask);
        if let Some(&reg) = self.known.get(&key) {
            return reg;
        }
        let reg = match member {
            None if !self.stages.is_inlined(value) => self.load(item, index, mask),
            _ => self.compute(item, member, index, mask),
        };
        self.known.insert(key, reg);
        reg
    }

    fn load(&mut self, (value, part): Item, index: &[Size], mask: Option<Reg>) -> Reg {
        let ty = self.stages.buffer_type(value);
        let within =
            |(at, size): (&Size, &Size)| at.surely_nonnegative() && at.surely_lt(size) && Size::ZERO.surely_lt(size);
        let mask = mask.filter(|_| !index.iter().zip(&ty.sizes).all(within));
        let address = self.indexer.address_of_part(value, &ty, index, part);
        self.indexer.draft.add(Op::Load(address, mask), ty.dtype.held_as())
    }

    fn compute(&mut self, (value, part): Item, member: Option<&Member>, index: &[Size], mask: Option<Reg>) -> Reg {
        let (stages, axes) = (self.stages, self.indexer.axes);
        let node = &stages.graph.nodes[value];
        match &node.prim {
            Prim::Const(element) => self.indexer.draft.constant(*element),
            Prim::Undefined => self.indexer.draft.constant(Element::from_bits(node.ty.dtype.held_as(), 0)),
            Prim::Scalar(scalar) => self.indexer.draft.scalar(scalar.clone()),
            Prim::HostScalar(source) => {
                let place = stages.place(*source);
                let offset = place.window.as_ref().map_or(Size::ZERO, |window| window.offset.clone());
                self.indexer.draft.add(Op::HostElement(place.root, offset), node.ty.dtype)
            }
            Prim::Position(map) => self.indexer.compute(&map.substitute(index)),
            Prim::Map(op, operands) => {
                let regs: SmallVec<[Reg; 3]> = operands.iter().map(|&v| self.operand(v, index, mask)).collect();
                self.indexer.draft.map(*op, stages.graph.ty(operands[0]).dtype, &regs)
            }
            Prim::Complex(parts) => {
                self.operand(parts[part.expect("a complex value is asked for by parts") as usize], index, mask)
            }
            Prim::Part(part, source) => self.item((*source, Some(*part)), index, mask),
            Prim::Copy(source) => self.item((*source, part), index, mask),
            Prim::Read { source, at } => {
                let (coordinates, mut mask) = (self.coordinates(at, *source, index, mask), mask);
                // Clamping cannot make an index fit a dimension that turns out to be empty.
                for (_, size) in
                    at.iter().zip(&stages.graph.ty(*source).sizes).filter(|(c, _)| matches!(c, Coord::Data(_)))
                {
                    let filled = self.indexer.is_below(&Size::ZERO, size);
                    mask = self.both(mask, filled);
                }
                self.item((*source, part), &coordinates, mask)
            }
            Prim::Concat { dim, pieces } => self.concat(*dim, pieces, part, index, mask),
            Prim::Reduce { op, source, .. } => {
                let (ty, inner) = (stages.walked(value), &member.expect("a reduction is a stage").inner);
                let space = axes.space_of(ty, inner).expect("a reduction walks a space");
                let element = self.combined(*op, *source, &axes.walk(Some(space), ty, inner, index));
                self.indexer.draft.add(Op::Reduce(*op, element, space), node.ty.dtype)
            }
            Prim::Input
            | Prim::Update { .. }
            | Prim::Check { .. }
            | Prim::Call(_)
            | Prim::Structured(_)
            | Prim::Result(_) => {
                unreachable!("{value} is never inlined")
            }
        }
    }

    fn coordinates(&mut self, at: &[Coord], target: Value, index: &[Size], mask: Option<Reg>) -> Vec<Size> {
        let sizes = &self.stages.graph.ty(target).sizes;
        let coordinate = |(coord, extent): (&Coord, &Size)| match coord {
            Coord::Index(map) => map.substitute(index),
            Coord::Data(data) => {
                let data = self.operand(*data, index, mask);
                self.indexer.clamped(data, extent)
            }
        };
        at.iter().zip(sizes).map(coordinate).collect()
    }

    fn concat(&mut self, dim: usize, pieces: &[Value], part: Option<Part>, index: &[Size], mask: Option<Reg>) -> Reg {
        let (mut start, mut remaining, mut choices) = (Size::ZERO, mask, Vec::new());
        for (position, &piece) in pieces.iter().enumerate() {
            let mut at = index.to_vec();
            at[dim] = &index[dim] - &start;
            start = start + &self.stages.graph.ty(piece).sizes[dim];
            let chosen = match position + 1 == pieces.len() {
                true => self.indexer.draft.constant(Element::bool(true)),
                false => self.indexer.is_below(&index[dim], &start),
            };
            let known = self.indexer.draft.as_const(chosen).map(Element::is_true);
            if known != Some(false) {
                let mask = self.both(remaining, chosen);
                let at = broadcast_index(&self.stages.graph.ty(piece).sizes, &at);
                choices.push((chosen, self.item((piece, part), &at, mask)));
            }
            if known == Some(true) {
                break;
            }
            let passed = self.indexer.draft.apply(ElementOp::Unary(Unary::Not), &[chosen]);
            remaining = self.both(remaining, passed);
        }
        let (_, last) = choices.pop().expect("the last piece is chosen if no other is");
        let select =
            |otherwise, (chosen, value)| self.indexer.draft.apply(ElementOp::Select, &[chosen, value, otherwise]);
        choices.into_iter().rev().fold(last, select)
    }

    fn both(&mut self, mask: Option<Reg>, condition: Reg) -> Option<Reg> {
        if self.indexer.draft.as_const(condition).is_some_and(Element::is_true) {
            return mask;
        }
        Some(mask.map_or(condition, |mask| self.indexer.draft.binary(Binary::And, mask, condition)))
    }
}
