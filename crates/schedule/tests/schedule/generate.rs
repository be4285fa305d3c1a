//! Seeded random graphs of primitives. They compute on integers, so that every comparison is exact.

use std::collections::HashMap;

use fastrand::Rng;
use firesteel_interpreter::{Tensor, evaluate_sizes};
use firesteel_ir::OpId;
use firesteel_ir::prim::{Builder, Coord, Failure, Graph, Value};
use firesteel_ir::*;

pub struct Case {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
    pub bindings: Bindings,
}

struct Generator {
    rng: Rng,
    b: Builder,
    values: Vec<Value>,
    inputs: Vec<Tensor>,
    bindings: Bindings,
    extents: Vec<Size>,
    /// What was last committed to each input.
    held: HashMap<usize, Value>,
}

pub fn generate(seed: u64) -> Case {
    let mut rng = Rng::with_seed(seed);
    let (mut bindings, mut extents) = (Bindings::default(), [1, 2, 2, 3, 4, 6].map(Size::from).to_vec());
    for id in 0..rng.u32(0..3) {
        // The hint is not the value, and is at times large, so that choices made by it are exercised and never trusted.
        let symbol = Symbol { id, kind: ScalarKind::Int, least: Some(2), hint: [3, 5, 200][rng.usize(..3)] };
        bindings.set(symbol, Element::int(DType::I64, rng.i64(2..6)));
        extents.extend([symbol.into(), symbol.into(), Size::from(symbol) * 2]);
    }
    let (b, values, inputs, held) = Default::default();
    let mut g = Generator { rng, b, values, inputs, bindings, extents, held };
    let sizes = g.shape();
    let first = g.input(&sizes);
    g.values.push(first);
    let (mut commits, is_eventful) = (Vec::new(), g.rng.bool());
    for _ in 0..g.rng.usize(1..30) {
        if is_eventful && g.rng.u8(..3) == 0 {
            commits.push(g.commit());
        }
        if is_eventful && g.rng.u8(..4) == 0 {
            let (x, unlucky) = (g.recent(), g.rng.i64(-60..60));
            g.check(x, unlucky);
        }
        let x = g.recent();
        if let Some(value) = g.step(x).filter(|&value| g.value_of(&g.b.ty(value).numel()) <= 600) {
            g.values.push(value);
        }
    }
    let outputs = (0..g.rng.usize(1..4)).map(|_| g.recent()).collect();
    let mut overwrites = Vec::new();
    for (position, input) in g.b.graph().inputs.clone().into_iter().enumerate() {
        let committed = commits.iter().rev().find(|(_, commit)| commit.input == position);
        if g.rng.u8(..3) == 0 {
            let sizes = g.b.ty(input).sizes.clone();
            overwrites.push((position, g.existing(&sizes).expect("the input itself fits")));
        } else {
            overwrites.extend(committed.and_then(|(_, commit)| Some((position, commit.contents?))));
        }
    }
    Case { graph: Graph { commits, ..g.b.finish(outputs, overwrites) }, inputs: g.inputs, bindings: g.bindings }
}

impl Generator {
    /// Gives an input any value of its sizes, or an update of what it was last given.
    fn commit(&mut self) -> (Value, Commit<Value>) {
        let input = self.rng.usize(..self.inputs.len().min(3));
        let old = *self.held.entry(input).or_insert(self.b.graph().inputs[input]);
        let sizes = self.b.ty(old).sizes.clone();
        let mut new = self.existing(&sizes).expect("the input itself fits");
        match self.rng.u8(..3) {
            0 => new = self.combine(old, new),
            1 => new = self.b.update(old, new, self.rng.bool(), |at| at.iter().cloned().map(Coord::Index).collect()),
            _ => {}
        }
        self.values.push(new);
        self.held.insert(input, new);
        let stamp = Stamp { versions: self.values.len() as u32, tracked: false };
        (self.b.graph().nodes.next_key(), Commit { input, contents: Some(new), stamp })
    }

    fn check(&mut self, x: Value, unlucky: i64) {
        let unlucky = self.b.full(Element::int(DType::I64, unlucky), Device::Cpu, &[]);
        let holds = self.b.map(ElementOp::Compare(Compare::Ne), &[x, unlucky]);
        // Of several checks that fail, any may be reported, so they all read the same.
        self.b.check(holds, x, Failure { kind: ErrorKind::Index, message: "unlucky".into(), bound: Size::ZERO });
    }

    fn value_of(&self, size: &Size) -> i64 {
        size.evaluate(&self.bindings).unwrap()
    }

    fn extent(&mut self) -> Size {
        if self.rng.u8(..60) == 0 { Size::ZERO } else { self.rng.choice(&self.extents).unwrap().clone() }
    }

    fn shape(&mut self) -> Vec<Size> {
        (0..[0, 1, 2, 2, 2, 3, 3][self.rng.usize(..7)]).map(|_| self.extent()).collect()
    }

    fn order(&mut self, rank: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..rank).collect();
        if self.rng.u8(..3) == 0 {
            self.rng.shuffle(&mut order);
        }
        order
    }

    fn input(&mut self, sizes: &[Size]) -> Value {
        let gap = if self.rng.u8(..8) == 0 { 2 } else { 1 };
        let strides = dense_strides(sizes, &self.order(sizes.len())).iter().map(|stride| stride * gap).collect();
        let concrete = evaluate_sizes(sizes, &self.bindings).unwrap();
        self.inputs.push(Tensor::from_fn(DType::I64, &concrete, |_| Element::int(DType::I64, self.rng.i64(-9..10))));
        let input =
            self.b.input(TensorType { strides, ..TensorType::contiguous(DType::I64, Device::Cpu, sizes.to_vec()) });
        self.values.insert(0, input);
        input
    }

    fn recent(&mut self) -> Value {
        let back = if self.rng.u8(..4) == 0 { self.values.len() } else { self.values.len().min(2) };
        self.values[self.values.len() - 1 - self.rng.usize(..back)]
    }

    fn existing(&mut self, sizes: &[Size]) -> Option<Value> {
        self.rng
            .choice(self.values.iter().copied().filter(|&value| self.b.ty(value).sizes == sizes).collect::<Vec<_>>())
    }

    fn shaped(&mut self, sizes: &[Size]) -> Value {
        self.existing(sizes).filter(|_| self.rng.u8(..5) != 0).unwrap_or_else(|| self.input(sizes))
    }

    fn combine(&mut self, a: Value, b: Value) -> Value {
        let op =
            self.rng.choice([Binary::Add, Binary::Sub, Binary::Mul, Binary::Xor, Binary::Max, Binary::Rem]).unwrap();
        self.b.map(ElementOp::Binary(op), &[a, b])
    }

    fn reduce(&mut self, x: Value, dim: usize) -> Value {
        let dims: Vec<usize> =
            (0..self.b.ty(x).rank()).filter(|&other| other == dim || self.rng.u8(..3) == 0).collect();
        self.b.reduce(self.rng.choice([Reduction::Sum, Reduction::Sum, Reduction::Max]).unwrap(), x, &dims)
    }

    /// A start, a length and a step within `extent`.
    fn range(&mut self, extent: &Size) -> Option<(Size, Size, Size)> {
        let half = extent.exact_div(&2.into());
        match self.rng.u8(..5) {
            _ if self.value_of(extent) == 0 => None,
            0 => Some((Size::ONE, extent - 1, Size::ONE)),
            1 => Some((extent - 1, Size::ONE, Size::ONE)),
            2 => Some((Size::ZERO, extent.ceil_div(&2.into()), 2.into())),
            3 => Some((Size::ZERO, half?, Size::ONE)),
            _ => Some((half.clone()?, half?, Size::ONE)),
        }
    }

    fn step(&mut self, x: Value) -> Option<Value> {
        let sizes = self.b.ty(x).sizes.clone();
        let dim = self.rng.usize(..sizes.len().max(1));
        let with = |size: &Size| [&sizes[..dim], std::slice::from_ref(size), &sizes[dim + 1..]].concat();
        Some(match self.rng.u8(..if sizes.is_empty() { 7 } else { 26 }) {
            0..4 => {
                let other = self.shaped(&sizes);
                self.combine(x, other)
            }
            4 => {
                let skipped = self.rng.usize(..=sizes.len());
                let other = self.shaped(&sizes[skipped..]);
                self.combine(other, x)
            }
            5 => {
                let grown = [vec![self.extent()], sizes].concat();
                self.b.expand(x, &grown)
            }
            6 => {
                let strides = dense_strides(&sizes, &self.order(sizes.len()));
                self.b.with_strides(x, &strides)
            }
            7 | 8 => self.reduce(x, dim),
            9..12 => {
                let folded = self.reduce(x, dim);
                self.combine(x, folded)
            }
            12 => {
                let mut order: Vec<usize> = (0..sizes.len()).collect();
                self.rng.shuffle(&mut order);
                self.b.permute(x, &order)
            }
            13 | 14 => {
                let new = match (self.rng.u8(..3), sizes[dim].exact_div(&2.into())) {
                    (0, Some(half)) => [&sizes[..dim], &[2.into(), half], &sizes[dim + 1..]].concat(),
                    (1, _) => sizes.iter().rev().cloned().collect(),
                    _ => [&sizes[..dim], &[Size::product(&sizes[dim..])]].concat(),
                };
                self.b.reshape(x, &new)
            }
            15 | 16 => {
                let (start, length, step) = self.range(&sizes[dim])?;
                self.b.slice(x, dim, &start, &length, &step)
            }
            17 => {
                let flip = self.rng.bool();
                self.b.view(x, &sizes, |index| {
                    let moved =
                        if flip { &sizes[dim] - 1 - &index[dim] } else { (&index[dim] - 1).floor_mod(&sizes[dim]) };
                    [&index[..dim], &[moved], &index[dim + 1..]].concat()
                })
            }
            18 | 19 => {
                let (count, equal) = ([1, 1, 2, 4, 9][self.rng.usize(..5)], self.rng.bool());
                let mut pieces = vec![x];
                for _ in 0..count {
                    let length = if equal { sizes[dim].clone() } else { self.extent() };
                    pieces.push(self.shaped(&with(&length)));
                }
                self.rng.shuffle(&mut pieces);
                self.b.concat(dim, &pieces)
            }
            20 | 21 => {
                let (start, length, step) = self.range(&sizes[dim])?;
                let mut source = self.shaped(&with(&length));
                if self.rng.bool() {
                    let from = if self.rng.bool() { &start } else { &Size::ZERO };
                    let old = self.b.slice(x, dim, from, &length, &step);
                    source = self.combine(old, source);
                }
                self.b.update(x, source, self.rng.u8(..5) == 0, |index| {
                    let at = [&index[..dim], &[&index[dim] * &step + &start], &index[dim + 1..]].concat();
                    at.into_iter().map(Coord::Index).collect()
                })
            }
            22 | 23 if self.value_of(&sizes[dim]) != 0 => {
                let picked = with(&self.extent());
                let data = self.shaped(&picked);
                let at = |index: &[Size]| {
                    let mut at: Vec<Coord> = index.iter().cloned().map(Coord::Index).collect();
                    at[dim] = Coord::Data(data);
                    at
                };
                if self.rng.bool() {
                    self.b.gather(x, &picked, at)
                } else {
                    let source = self.shaped(&picked);
                    self.b.update(x, source, self.rng.bool(), at)
                }
            }
            24 => self.library(x)?,
            _ => {
                self.check(x, 77);
                self.b.position(Device::Cpu, &sizes, |index| &index[dim] * 3 + 1)
            }
        })
    }

    /// `x - other`, by a library that gives a new tensor or overwrites `x`.
    fn library(&mut self, x: Value) -> Option<Value> {
        let ty = self.b.ty(x).densified();
        let other = self.shaped(&ty.sizes);
        let mut call =
            Call::new(OpId::named("test.subtract"), vec![Arg::Tensor(x), Arg::Tensor(other)], SourceLoc::default());
        call.writes.extend(self.rng.bool().then_some(0));
        call.effect = self.rng.choice([Effect::Pure, Effect::Pure, Effect::Ordered]).unwrap();
        self.b.call(call, &[Outcome::Tensor(ty)])[0].tensor().copied()
    }
}
