//! Builds a graph of primitives, inferring types and merging equal nodes.
//!
//! Nothing here validates the user's arguments: an operator's lowering does that first, or declines.

use rustc_hash::FxHashMap;

use super::{Coord, Failure, Graph, Node, Part, Prim, Value, broadcast_index, broadcast_sizes};
use crate::{
    Binary, Call, Combine, DType, Device, Element, ElementOp, OpId, Outcome, Reduction, Scalar, Size, SourceLoc,
    TensorType, contiguous_strides, dense_strides,
};

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    known: FxHashMap<(Prim, TensorType), Value>,
    op: OpId,
    loc: SourceLoc,
}

impl Builder {
    /// Names the operator and the line that the next nodes belong to.
    pub fn begin(&mut self, op: OpId, loc: SourceLoc) {
        (self.op, self.loc) = (op, loc);
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn ty(&self, value: Value) -> &TensorType {
        self.graph.ty(value)
    }

    pub fn finish(self, outputs: Vec<Value>, overwrites: Vec<(usize, Value)>) -> Graph {
        Graph { outputs, overwrites, ..self.graph }
    }

    pub fn input(&mut self, ty: TensorType) -> Value {
        let value = self.append(Prim::Input, ty);
        self.graph.inputs.push(value);
        value
    }

    pub fn full(&mut self, element: Element, device: Device, sizes: &[Size]) -> Value {
        self.intern(Prim::Const(element), TensorType::contiguous(element.dtype, device, sizes.to_vec()))
    }

    pub fn undefined(&mut self, ty: &TensorType) -> Value {
        self.append(Prim::Undefined, ty.densified())
    }

    /// `scalar` converted to `dtype`, with no dimensions.
    pub fn scalar(&mut self, scalar: &Scalar, dtype: DType, device: Device) -> Value {
        if let Some(part) = dtype.part() {
            let real = self.scalar(scalar, part, device);
            return self.cast(real, dtype);
        }
        if let Some(element) = scalar.as_const() {
            let folded = ElementOp::Cast(dtype).fold(&[element]);
            let value = self.full(folded.unwrap_or(element), device, &[]);
            return self.cast(value, dtype);
        }
        let ty = TensorType::contiguous(scalar.kind().dtype(), device, Vec::new());
        let value = self.intern(Prim::Scalar(scalar.clone()), ty);
        self.cast(value, dtype)
    }

    /// A tensor on `device` as it is, or a CPU tensor with no dimensions brought there.
    pub fn host_scalar(&mut self, value: Value, device: Device) -> Value {
        let ty = TensorType { device, ..self.ty(value).clone() };
        match self.graph.nodes[value].prim {
            _ if self.ty(value).device == device => value,
            Prim::Const(element) => self.intern(Prim::Const(element), ty),
            _ if ty.dtype.is_complex() => self.by_parts([value], |this, [part]| this.host_scalar(part, device)),
            _ => self.intern(Prim::HostScalar(value), ty),
        }
    }

    /// An `I64` tensor whose element at `index` is `position(index)`.
    pub fn position(&mut self, device: Device, sizes: &[Size], position: impl FnOnce(&[Size]) -> Size) -> Value {
        let prim = Prim::Position(position(&Size::indices(sizes)));
        self.intern(prim, TensorType::contiguous(DType::I64, device, sizes.to_vec()))
    }

    /// # Panics
    /// If `op` does not take the operands' types.
    pub fn map(&mut self, op: ElementOp, operands: &[Value]) -> Value {
        if let (ElementOp::Select, &[condition, yes, no]) = (op, operands)
            && self.ty(yes).dtype.is_complex()
        {
            return self.by_parts([yes, no], |this, [yes, no]| this.map(op, &[condition, yes, no]));
        }
        let types: Vec<&TensorType> = operands.iter().map(|&operand| self.ty(operand)).collect();
        let dtypes: Vec<DType> = types.iter().map(|ty| ty.dtype).collect();
        let dtype = op.result_type(&dtypes).unwrap_or_else(|| panic!("{}: {op:?} does not take {dtypes:?}", self.op));
        let ty = pointwise_type(dtype, &types);
        let constant =
            |&value| if let Prim::Const(element) = self.graph.nodes[value].prim { Some(element) } else { None };
        match operands.iter().map(constant).collect::<Option<Vec<_>>>().and_then(|elements| op.fold(&elements)) {
            Some(element) => self.intern(Prim::Const(element), ty),
            None => self.intern(Prim::Map(op, operands.into()), ty),
        }
    }

    pub fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let from = self.ty(value).dtype;
        match (from.is_complex(), dtype.part()) {
            _ if from == dtype => value,
            (false, None) => self.map(ElementOp::Cast(dtype), &[value]),
            (false, Some(part)) => {
                let real = self.cast(value, part);
                let zero = self.full(Element::float(part, 0.0), self.ty(value).device, &[]);
                self.complex(real, zero)
            }
            (true, Some(part)) => self.by_parts([value], |this, [own]| this.cast(own, part)),
            (true, None) => {
                let parts = Part::BOTH.map(|part| self.part(value, part)).map(|part| self.cast(part, dtype));
                if dtype == DType::Bool { self.map(ElementOp::Binary(Binary::Or), &parts) } else { parts[0] }
            }
        }
    }

    /// # Panics
    /// Unless the parts are `F32` or `F64`.
    pub fn complex(&mut self, real: Value, imaginary: Value) -> Value {
        let dtype = self.ty(real).dtype.complex().expect("the parts are single or double floats");
        let ty = pointwise_type(dtype, &[self.ty(real), self.ty(imaginary)]);
        let parts = [real, imaginary].map(|part| match self.graph.nodes[part].prim {
            Prim::Const(element) => self.full(element, ty.device, &[]),
            _ => part,
        });
        self.intern(Prim::Complex(parts), ty)
    }

    /// # Panics
    /// Unless `source` is complex.
    pub fn part(&mut self, source: Value, part: Part) -> Value {
        let ty = pointwise_type(self.ty(source).dtype.part().expect("the source is complex"), &[self.ty(source)]);
        match self.graph.nodes[source].prim {
            Prim::Complex(parts) if let Prim::Const(element) = self.graph.nodes[parts[part as usize]].prim => {
                self.intern(Prim::Const(element), ty)
            }
            _ => self.intern(Prim::Part(part, source), ty),
        }
    }

    /// The complex tensor whose parts `compute` gives from those of `operands`.
    fn by_parts<const N: usize>(
        &mut self,
        operands: [Value; N],
        compute: impl Fn(&mut Self, [Value; N]) -> Value,
    ) -> Value {
        let [real, imaginary] = Part::BOTH.map(|part| {
            let parts = operands.map(|operand| self.part(operand, part));
            compute(self, parts)
        });
        self.complex(real, imaginary)
    }

    /// The same elements, laid out by `strides`. Free if it has those already.
    pub fn with_strides(&mut self, value: Value, strides: &[Size]) -> Value {
        if self.ty(value).strides == strides {
            return value;
        }
        let ty = TensorType { strides: strides.to_vec(), ..self.ty(value).clone() };
        match &self.graph.nodes[value].prim {
            prim if self.graph.is_uniform(value) => self.intern(prim.clone(), ty),
            Prim::Undefined => self.append(Prim::Undefined, ty),
            &Prim::Copy(source) => self.with_strides(source, strides),
            _ => self.intern(Prim::Copy(value), ty),
        }
    }

    /// A tensor of `sizes` whose element at `index` is `source[at(index)]`.
    pub fn view(&mut self, source: Value, sizes: &[Size], at: impl FnOnce(&[Size]) -> Vec<Size>) -> Value {
        let index = Size::indices(sizes);
        let (mut at, from) = (at(&index), self.ty(source));
        // A slice from a symbol spells the only position in its own way, and a write in place must recognize it.
        for (coord, _) in at.iter_mut().zip(&from.sizes).filter(|(coord, size)| **size == 1 && **coord != 0) {
            if coord.as_affine(sizes.len()).is_some_and(|(_, steps)| steps.iter().all(|step| *step == 0)) {
                *coord = Size::ZERO;
            }
        }
        if at == index && from.sizes == sizes {
            return source;
        }
        let mut ty = TensorType::contiguous(from.dtype, from.device, sizes.to_vec());
        if self.graph.is_uniform(source) {
            return self.intern(self.graph.nodes[source].prim.clone(), ty);
        }
        if let Some((_, mut strides)) = Size::dot(&at, &from.strides).rejoin_digits().as_affine(sizes.len()) {
            for dim in (0..sizes.len()).rev().filter(|&dim| sizes[dim] == 1) {
                strides[dim] = strides.get(dim + 1).map_or(Size::ONE, |inner| inner * &sizes[dim + 1]);
            }
            ty.strides = strides;
            if ty.strides.iter().any(|stride| stride.hint() < 0) {
                ty.strides = dense_strides(sizes, &ty.order());
            }
        }
        self.intern(Prim::Read { source, at: at.into_iter().map(Coord::Index).collect() }, ty)
    }

    /// As [`Self::view`], with coordinates that may come from data.
    pub fn gather(&mut self, source: Value, sizes: &[Size], at: impl FnOnce(&[Size]) -> Vec<Coord>) -> Value {
        let (at, from) = (at(&Size::indices(sizes)), self.ty(source));
        self.intern(Prim::Read { source, at }, TensorType::contiguous(from.dtype, from.device, sizes.to_vec()))
    }

    pub fn expand(&mut self, source: Value, sizes: &[Size]) -> Value {
        let from = self.ty(source).sizes.clone();
        self.view(source, sizes, |index| broadcast_index(&from, index))
    }

    /// Dimension `d` of the result is dimension `dims[d]` of the source.
    pub fn permute(&mut self, source: Value, dims: &[usize]) -> Value {
        let sizes: Vec<Size> = dims.iter().map(|&dim| self.ty(source).sizes[dim].clone()).collect();
        self.view(source, &sizes, |index| {
            let mut at = index.to_vec();
            dims.iter().zip(index).for_each(|(&dim, index)| at[dim] = index.clone());
            at
        })
    }

    /// The same elements in row-major order, as `sizes`.
    pub fn reshape(&mut self, source: Value, sizes: &[Size]) -> Value {
        let from = self.ty(source).sizes.clone();
        if from.iter().any(|size| *size == 0) {
            let zero = self.scalar(&0.into(), self.ty(source).dtype, self.ty(source).device);
            return self.view(zero, sizes, |_| Vec::new());
        }
        let wide = |sizes: &[Size]| (0..sizes.len()).filter(|&dim| sizes[dim] != 1).collect::<Vec<_>>();
        let (old, new) = (wide(&from), wide(sizes));
        self.view(source, sizes, |index| {
            // Dimensions that agree at either end map directly, so that they need no proof about symbolic sizes.
            let same = |pair: &(&usize, &usize)| from[*pair.0] == sizes[*pair.1];
            let head = old.iter().zip(&new).take_while(same).count();
            let tail = old[head..].iter().rev().zip(new[head..].iter().rev()).take_while(same).count();
            let pick = |all: &[Size], dims: &[usize]| dims.iter().map(|&dim| all[dim].clone()).collect::<Vec<_>>();
            let middle = &new[head..new.len() - tail];
            let flat = Size::dot(&pick(index, middle), &contiguous_strides(&pick(sizes, middle)));
            let digits = flat.unflatten(&pick(&from, &old[head..old.len() - tail]));
            let mut at = vec![Size::ZERO; from.len()];
            let placed = [pick(index, &new[..head]), digits, pick(index, &new[new.len() - tail..])].concat();
            old.iter().zip(placed).for_each(|(&dim, index)| at[dim] = index);
            at
        })
    }

    /// `length` elements along `dim`, from `start` and `step` apart, all of them in range.
    pub fn slice(&mut self, source: Value, dim: usize, start: &Size, length: &Size, step: &Size) -> Value {
        let mut sizes = self.ty(source).sizes.clone();
        sizes[dim] = length.clone();
        self.view(source, &sizes, |index| {
            let mut at = index.to_vec();
            at[dim] = &at[dim] * step + start;
            at
        })
    }

    /// Keeps the reduced dimensions, with size 1. The source's dtype must be widened, and not bool.
    pub fn reduce(&mut self, op: Reduction, source: Value, dims: &[usize]) -> Value {
        let from = self.ty(source);
        let dims: Vec<usize> = (0..from.rank()).filter(|dim| dims.contains(dim) && from.sizes[*dim] != 1).collect();
        if dims.is_empty() {
            return source;
        }
        let mut sizes = from.sizes.clone();
        dims.iter().for_each(|&dim| sizes[dim] = Size::ONE);
        let ty = TensorType { strides: dense_strides(&sizes, &from.order()), sizes, ..from.clone() };
        self.intern(Prim::Reduce { op, source, dims }, ty)
    }

    /// Joins one or more pieces of one dtype and rank.
    pub fn concat(&mut self, dim: usize, pieces: &[Value]) -> Value {
        let filled: Vec<Value> = pieces.iter().copied().filter(|&piece| self.ty(piece).sizes[dim] != 0).collect();
        if filled.len() < 2 {
            return *filled.first().unwrap_or(&pieces[0]);
        }
        let varied = filled.iter().find(|&&piece| !self.graph.is_uniform(piece));
        let mut ty = self.ty(*varied.unwrap_or(&filled[0])).clone();
        let order = if ty.sizes[dim] == 1 { (0..ty.rank()).collect() } else { ty.order() };
        ty.sizes[dim] = filled.iter().fold(Size::ZERO, |sum, &piece| sum + &self.ty(piece).sizes[dim]);
        ty.strides = dense_strides(&ty.sizes, &order);
        self.intern(Prim::Concat { dim, pieces: filled }, ty)
    }

    /// `base` with `source[index]` written, or added if `add`, at `at(index)`. The two have one dtype. Coordinates
    /// that depend on no data may repeat a place only when adding, or when all write the same value there.
    pub fn update(&mut self, base: Value, source: Value, add: bool, at: impl FnOnce(&[Size]) -> Vec<Coord>) -> Value {
        let at = at(&Size::indices(&self.ty(source).sizes));
        self.scatter(base, source, at, if add { Combine::Add } else { Combine::Replace })
    }

    /// A [`Prim::Update`].
    pub fn scatter(&mut self, base: Value, source: Value, at: Vec<Coord>, combine: Combine) -> Value {
        self.intern(Prim::Update { base, source, at, combine }, self.ty(base).densified())
    }

    pub fn check(&mut self, holds: Value, witness: Value, failure: Failure) {
        if !matches!(self.graph.nodes[holds].prim, Prim::Const(element) if element.is_true()) {
            self.intern(Prim::Check { holds, witness, failure: Box::new(failure) }, self.ty(holds).densified());
        }
    }

    /// A library call, whose operands arrive in the order of their strides. Its tensors must be in fresh memory, so a
    /// view operator goes by its `_copy` name.
    pub fn call(&mut self, call: Call<Value>, results: &[Outcome<TensorType>]) -> Vec<Outcome<Value>> {
        let node = self.append(Prim::Undefined, TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new()));
        let results: Vec<_> = results.iter().map(|r| r.map(|ty| self.append(Prim::Result(node), ty.clone()))).collect();
        self.graph.nodes[node].prim = Prim::Call(Box::new(Call { results: results.clone(), ..call }));
        results
    }

    /// As [`Self::call`], for a pure one. An equal call that is there already serves instead.
    pub fn shared_call(&mut self, call: Call<Value>, results: &[TensorType]) -> Vec<Value> {
        let key = (Prim::Call(Box::new(Call { loc: SourceLoc::default(), ..call.clone() })), results[0].clone());
        // A failed attempt leaves its nodes undefined.
        if let Some(earlier) = self.known.get(&key).and_then(|&node| self.graph.nodes[node].prim.call()) {
            return earlier.tensor_results().copied().collect();
        }
        self.known.insert(key, self.graph.nodes.next_key());
        let results: Vec<_> = results.iter().cloned().map(Outcome::Tensor).collect();
        self.call(call, &results).iter().filter_map(Outcome::tensor).copied().collect()
    }

    /// Runs `build`, and forgets its nodes if it fails: a lowering that declines must leave no check behind.
    pub fn attempt<T, E>(&mut self, build: impl FnOnce(&mut Self) -> Result<T, E>) -> Result<T, E> {
        let first = self.graph.nodes.len();
        let outcome = build(self);
        if outcome.is_err() {
            for node in self.graph.nodes.values_mut().skip(first) {
                self.known.remove(&(std::mem::replace(&mut node.prim, Prim::Undefined), node.ty.clone()));
            }
        }
        outcome
    }

    fn intern(&mut self, prim: Prim, ty: TensorType) -> Value {
        let key = (prim, ty);
        if let Some(&value) = self.known.get(&key) {
            return value;
        }
        let value = self.append(key.0.clone(), key.1.clone());
        self.known.insert(key, value);
        value
    }

    fn append(&mut self, prim: Prim, ty: TensorType) -> Value {
        self.graph.nodes.push(Node { prim, ty, op: self.op, loc: self.loc.clone() })
    }
}

fn pointwise_type(dtype: DType, operands: &[&TensorType]) -> TensorType {
    let sizes = broadcast_sizes(operands.iter().map(|ty| &ty.sizes[..]));
    let strides = dense_strides(&sizes, &pointwise_order(&sizes, operands));
    TensorType { dtype, device: operands[0].device, sizes, strides, opaque: false }
}

/// The order in memory of a pointwise result, outermost first: for each pair of dimensions, the first operand that
/// moves along both decides.
fn pointwise_order(sizes: &[Size], operands: &[&TensorType]) -> Vec<usize> {
    let stride = |ty: &TensorType, dim: usize| {
        let own = (dim + ty.rank()).checked_sub(sizes.len())?;
        (ty.sizes[own] != 1 && ty.strides[own] != 0).then(|| ty.strides[own].hint())
    };
    let is_inside = |a: usize, b: usize| {
        let strides = operands.iter().filter_map(|ty| stride(ty, a).zip(stride(ty, b)));
        strides.filter(|(a, b)| a != b).map(|(a, b)| a < b).next()
    };
    let mut order: Vec<usize> = (0..sizes.len()).collect();
    for first in (0..order.len()).rev() {
        let mut moving = first;
        for other in first + 1..order.len() {
            match is_inside(order[moving], order[other]) {
                Some(true) => {
                    order.swap(moving, other);
                    moving = other;
                }
                Some(false) => break,
                None => {}
            }
        }
    }
    order
}
