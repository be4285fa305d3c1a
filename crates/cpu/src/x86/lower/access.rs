//! Works out addresses, and reads and writes buffers, partial results and scratch memory.

use firesteel_ir::kernel::{Address, Axis, Int};
use firesteel_ir::{Binary, DType, Reduction};

use super::{Lowering, Wide};
use crate::jit::plan::{Ahead, LINE, Prefetch};
use crate::x86::lir::{Mem, V};
use crate::x86::select::{Caching, Lanes, Layout, Memory};

/// What a load reads, around the middle, when its mask is false in all lanes.
static NOWHERE: [u64; 512] = [0; 512];

/// Byte offsets below this can be added to each other within an instruction's 32 bits.
const NEAR: u64 = 1 << 28;

/// A longer table takes more registers and shuffles than a gather is worth.
const LONGEST_TABLE: usize = 32;

/// An address, split by what changes along the vectors.
#[derive(Clone, Copy)]
struct Place {
    dtype: DType,
    /// Position 0 of the vectors' axis. It has no index.
    origin: Mem,
    stride: Int,
    offsets: Option<Wide>,
    caching: Caching,
}

impl Lowering<'_> {
    fn place(&mut self, address: &Address) -> Place {
        let dtype = self.kernel.buffers[address.buffer];
        let mut base = self.s.b.load_word(self.arguments.buffers, address.buffer);
        let near = match address.offset {
            Int::Const(offset) if offset.unsigned_abs() < NEAR / 8 => offset as i32 * dtype.bytes() as i32,
            offset => {
                let offset = self.word(offset);
                base = self.s.b.address(Mem::indexed(base, offset, dtype.bytes()));
                0
            }
        };
        // Buffers of one layout share this sum.
        let mut elements = None;
        for &(axis, stride) in &address.strides {
            if !self.is_along(axis) {
                let term = self.times(self.position(axis), stride);
                elements = Some(elements.map_or(term, |sum| self.s.b.add(sum, term)));
            }
        }
        let indirect = address.indirect.map(|reg| self.value(reg));
        let uniform = indirect.filter(|value| value.is_uniform).map(|value| self.s.first_word(self.lanes(value, 0)));
        for term in elements.into_iter().chain(uniform) {
            base = self.s.b.address(Mem::indexed(base, term, dtype.bytes()));
        }
        let stride = self.vectors.map_or(Int::Const(0), |vectors| address.stride(vectors.axis));
        Place {
            dtype,
            origin: Mem::at(base).plus(near),
            stride,
            offsets: indirect.filter(|value| !value.is_uniform),
            caching: Caching::Usual,
        }
    }

    fn times(&mut self, word: V, factor: Int) -> V {
        if factor == Int::Const(1) {
            return word;
        }
        let factor = self.word(factor);
        self.s.b.mul(word, factor)
    }

    /// The elements of `place` in one vector of the round.
    fn memory(&mut self, place: &Place, vector: usize) -> Memory {
        let (dtype, lane) = (place.dtype, vector * self.target.lanes());
        let Some(vectors) = self.vectors else { return Memory::single(dtype, place.origin) };
        let mut first = place.origin;
        if place.stride != Int::Const(0) {
            let mut position = self.position(vectors.axis);
            match place.stride {
                Int::Const(stride) if stride.unsigned_abs() < NEAR >> 9 => {
                    first.offset += stride as i32 * (lane * dtype.bytes()) as i32
                }
                _ => position = self.s.b.address(Mem::at(position).plus(lane as i32)),
            }
            first = Mem::indexed(first.base, self.times(position, place.stride), dtype.bytes()).plus(first.offset);
        }
        let layout = match (place.stride, place.offsets.map(|offsets| self.lanes(offsets, vector))) {
            (Int::Const(stride), None) => Layout::Strided(stride),
            (Int::Const(0), Some(offsets)) => Layout::Scattered(offsets),
            (stride, offsets) => {
                let stride = self.word(stride);
                let multiples = self.s.multiples_of(stride);
                Layout::Scattered(offsets.map_or(multiples, |offsets| self.s.binary(Binary::Add, offsets, multiples)))
            }
        };
        Memory { dtype, first, layout, mask: self.tail(vector), caching: place.caching }
    }

    /// `is_second` is as in [`crate::jit::plan::Plan::pairs`].
    pub(super) fn load(&mut self, address: &Address, mut mask: Option<Wide>, is_second: Option<bool>) -> Wide {
        let mut place = self.place(address);
        let is_dense = place.offsets.is_none() && matches!(place.stride, Int::Const(-2..=2));
        // A mask that is one bool turns the address aside instead, and the load is whole.
        let gate = mask.take_if(|mask| is_dense && mask.is_uniform).map(|mask| {
            let (all, none) = (self.s.int(DType::I64, -1), self.s.int(DType::I64, 0));
            let gate = self.s.select(self.lanes(mask, 0), all, none);
            self.s.first_word(gate)
        });
        if let Some(gate) = gate {
            let nowhere = self.s.b.word(NOWHERE[NOWHERE.len() / 2..].as_ptr().expose_provenance() as i64);
            let origin = self.s.b.address(place.origin);
            let distance = self.s.b.sub(origin, nowhere);
            let distance = self.s.b.and(distance, gate);
            place.origin = Mem::at(self.s.b.add(distance, nowhere));
        }
        if is_dense && place.stride == Int::Const(0) && mask.is_none() {
            let lanes = self.s.load(&Memory::single(place.dtype, place.origin));
            return self.uniform(lanes);
        }
        let fits_lanes = place.dtype.bytes() <= 4 && place.dtype != DType::Bool;
        if let Some(offsets) = place.offsets.filter(|_| fits_lanes && mask.is_none() && place.stride == Int::Const(0))
            && let Some(length @ ..=LONGEST_TABLE) = address.indirect.and_then(|reg| self.kernel.table_length(reg))
        {
            let table = Memory::single(place.dtype, place.origin);
            return self.each_vector(false, |this, vector| this.s.look_up(&table, length, this.lanes(offsets, vector)));
        }
        self.each_vector(false, |this, vector| {
            let mut memory = this.memory(&place, vector);
            memory.first.index = memory.first.index.map(|index| gate.map_or(index, |gate| this.s.b.and(index, gate)));
            memory.mask = this.s.both(memory.mask, mask.map(|mask| this.lanes(mask, vector)));
            match (memory.layout, is_second) {
                (Layout::Strided(2 | -2), Some(is_second)) => {
                    let first = memory.first.plus(-i32::from(is_second) * memory.dtype.bytes() as i32);
                    this.s.load_half(&Memory { first, ..memory }, is_second)
                }
                _ => this.s.load(&memory),
            }
        })
    }

    /// The first position from `start` at which `address` is aligned to a line, or else `end`.
    pub(super) fn first_aligned(&mut self, address: &Address, start: V, end: V) -> V {
        let Place { dtype, origin, .. } = self.place(address);
        let (zero, within_line) = (self.s.b.word(0), self.s.b.word(LINE as i64 - 1));
        let first = self.s.b.address(Mem::indexed(origin.base, start, dtype.bytes()).plus(origin.offset));
        let negated = self.s.b.sub(zero, first);
        let gap = self.s.b.and(negated, within_line);
        let [gap, start, end] = [gap, start, end].map(|word| self.s.broadcast(DType::I64, word));
        let elements = self.s.shift_right_unsigned(gap, dtype.bytes().ilog2() as u8);
        let aligned = self.s.binary(Binary::Add, start, elements);
        let aligned = self.s.binary(Binary::Min, aligned, end);
        self.s.first_word(aligned)
    }

    pub(super) fn prefetch(&mut self, Prefetch { address, ahead }: &Prefetch) {
        const DISTANCE: i32 = 2048;
        let mut place = self.place(address);
        match ahead {
            Ahead::Along => place.origin.offset += DISTANCE,
            Ahead::SameRow => {}
            Ahead::NextRow => {
                let stride = self.word(address.stride(Axis::Row(self.kernel.rows.len() - 1)));
                place.origin.base = self.s.b.address(Mem::indexed(place.origin.base, stride, place.dtype.bytes()));
            }
        }
        let first = self.memory(&place, 0).first;
        let pace = place.stride.hint() as usize * place.dtype.bytes();
        for offset in (0..self.count() * self.target.lanes() * pace).step_by(LINE) {
            self.s.prefetch(first.plus(offset as i32));
        }
    }

    pub(super) fn store(&mut self, address: &Address, value: Wide, add: bool, streams: bool) {
        let is_aligned = self.vectors.is_some_and(|vectors| vectors.is_main);
        let caching = if streams && is_aligned { Caching::Streaming } else { Caching::Usual };
        let place = Place { caching, ..self.place(address) };
        let op = if place.dtype == DType::Bool { Binary::Or } else { Binary::Add };
        self.write(&place, value, add.then_some(op));
    }

    /// Stores the first value to `address`, and the second to the elements after those.
    pub(super) fn store_interleaved(&mut self, address: &Address, values: [Wide; 2]) {
        let place = self.place(address);
        for vector in 0..self.count() {
            let (memory, values) = (self.memory(&place, vector), values.map(|value| self.lanes(value, vector)));
            self.s.store_interleaved(&memory, values);
        }
    }

    fn write(&mut self, place: &Place, value: Wide, combiner: Option<Binary>) {
        for vector in 0..self.count() {
            let (memory, value) = (self.memory(place, vector), self.lanes(value, vector));
            match combiner {
                Some(op) => self.update(op, memory, value),
                None => self.s.store(&memory, value),
            }
        }
    }

    fn update(&mut self, op: Binary, memory: Memory, value: Lanes) {
        let memory = Memory { caching: Caching::Changing, ..memory };
        let old = self.s.load(&memory);
        let [old, value] = [old, value].map(|lanes| self.s.cast(lanes, memory.dtype.widened()));
        let new = self.s.binary(op, old, value);
        let new = self.s.cast(new, memory.dtype);
        self.s.store(&memory, new);
    }

    pub(super) fn combine_into_element(&mut self, op: Reduction, at: Mem, value: Lanes) {
        self.update(op.combiner(), Memory::single(value.dtype, at), value);
    }

    /// `partial` is laid out as [`crate::task::Task::partials`] says.
    pub(super) fn combine_into_columns(&mut self, op: Reduction, partial: V, space: usize, value: Wide) {
        let dtype = self.lanes(value, 0).dtype;
        let mut element = self.s.b.word(0);
        let mut stride = Int::Const(0);
        for axis in (0..self.kernel.spaces[space].len()).map(|axis| Axis::Inner { space, axis }) {
            let (start, end) = self.span(axis);
            let length = self.s.b.sub(end, start);
            element = self.s.b.mul(element, length);
            element = self.s.b.sub(element, start);
            if self.is_along(axis) {
                stride = Int::Const(1);
            } else {
                element = self.s.b.add(element, self.position(axis));
            }
        }
        let origin = Mem::at(self.s.b.address(Mem::indexed(partial, element, dtype.bytes())));
        if self.vectors.is_some() && stride == Int::Const(0) {
            let vectors = self.fold_vectors(op, value);
            let value = self.s.fold_lanes(op, vectors);
            self.combine_into_element(op, origin, value);
        } else {
            self.write(
                &Place { dtype, origin, stride, offsets: None, caching: Caching::Usual },
                value,
                Some(op.combiner()),
            );
        }
    }

    /// Scratch memory holds registers as they are, and has room for whole vectors.
    fn scratch(&self, at: Mem, dtype: DType, vector: usize) -> Memory {
        let dtype = if dtype.bytes() == 8 { dtype } else { DType::F32 };
        let first = at.plus((vector * self.plan.kept.record_bytes) as i32);
        Memory { dtype, first, layout: Layout::Strided(1), mask: None, caching: Caching::Changing }
    }

    pub(super) fn keep(&mut self, at: Mem, value: Wide) {
        for vector in 0..self.count() {
            let lanes = self.lanes(value, vector);
            let memory = self.scratch(at, lanes.dtype, vector);
            self.s.store(&memory, lanes.retyped(memory.dtype));
        }
    }

    pub(super) fn recall(&mut self, at: Mem, dtype: DType) -> Wide {
        self.each_vector(false, |this, vector| this.s.load(&this.scratch(at, dtype, vector)).retyped(dtype))
    }
}
