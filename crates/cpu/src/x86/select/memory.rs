//! Loads and stores of one vector. None touches an element that its mask leaves out.

use firesteel_ir::DType::{self, Bool, I32, I64};
use firesteel_ir::{Binary, Element};
use iced_x86::Code::{self, *};
use iced_x86::Mnemonic::{
    Vblendps, Vgatherdps, Vgatherqpd, Vgatherqps, Vpbroadcastb, Vpbroadcastd, Vpbroadcastq, Vpbroadcastw, Vpermd,
};

use super::{Lanes, Selector};
use crate::x86::lir::{Inst, Mem, Op, V};

/// Where the elements of a vector are, from that of its first lane.
#[derive(Clone, Copy)]
pub(in crate::x86) enum Layout {
    /// All lanes are one element, and there is no mask.
    Single,
    /// This many elements apart.
    Strided(i64),
    /// At these `I64` numbers of elements.
    Scattered(Lanes),
}

#[derive(Clone, Copy)]
pub(in crate::x86) struct Memory {
    pub dtype: DType,
    pub first: Mem,
    pub layout: Layout,
    pub mask: Option<Lanes>,
    pub caching: Caching,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::x86) enum Caching {
    Usual,
    /// The kernel may have stored here before, so a load must stay in its place.
    Changing,
    /// An aligned store of whole vectors, which bypasses the caches. A [`Selector::fence`] must follow.
    Streaming,
}

impl Memory {
    pub fn single(dtype: DType, first: Mem) -> Self {
        Self { dtype, first, layout: Layout::Single, mask: None, caching: Caching::Usual }
    }
}

impl Selector {
    pub fn load(&mut self, memory: &Memory) -> Lanes {
        let (dtype, bytes) = (memory.dtype, memory.dtype.bytes());
        match memory.layout {
            Layout::Single => {
                let code = self
                    .target
                    .code([Vpbroadcastb, Vpbroadcastw, Vpbroadcastd, Vpbroadcastq][bytes.ilog2() as usize], false);
                let packed = self.read(memory, Inst::plain(code, &[]).at(memory.first));
                self.unpack(dtype, packed)
            }
            Layout::Strided(1) => self.load_consecutive(memory),
            Layout::Strided(-1) => {
                let forward = self.forward(memory, 1);
                let loaded = self.load_consecutive(&forward);
                self.reverse(loaded)
            }
            Layout::Strided(2) if bytes <= 4 && dtype != Bool && memory.mask.is_none() => self.load_alternate(memory),
            Layout::Strided(2) if bytes >= 4 => self.load_firsts(memory),
            Layout::Strided(stride) if bytes == 4 && self.moves_singly(memory, stride) => {
                self.load_singly(memory, stride)
            }
            Layout::Strided(stride) => {
                let offsets = self.multiples(stride);
                self.gather(memory, offsets)
            }
            Layout::Scattered(offsets) => self.gather(memory, offsets),
        }
    }

    pub fn store(&mut self, memory: &Memory, value: Lanes) {
        match memory.layout {
            Layout::Single => {
                let code = match memory.dtype.bytes() {
                    1 => self.target.pick(VEX_Vpextrb_r32m8_xmm_imm8, EVEX_Vpextrb_r32m8_xmm_imm8),
                    2 => self.target.pick(VEX_Vpextrw_r32m16_xmm_imm8, EVEX_Vpextrw_r32m16_xmm_imm8),
                    4 => self.target.pick(VEX_Vmovss_m32_xmm, EVEX_Vmovss_m32_k1_xmm),
                    _ => self.target.pick(VEX_Vmovsd_m64_xmm, EVEX_Vmovsd_m64_k1_xmm),
                };
                let store = Inst::plain(code, &[self.pack(value)]).at(memory.first);
                self.b.effect(if memory.dtype.bytes() < 4 { store.imm(0) } else { store });
            }
            Layout::Strided(1) => self.store_consecutive(memory, value),
            Layout::Strided(-1) => {
                let (forward, reversed) = (self.forward(memory, 1), self.reverse(value));
                self.store_consecutive(&forward, reversed);
            }
            Layout::Strided(stride) if memory.dtype.bytes() == 2 && self.moves_singly(memory, stride) => {
                let store = Inst::plain(VEX_Vpextrw_r32m16_xmm_imm8, &[self.pack(value)]);
                (0..8).for_each(|lane| {
                    self.b.effect(store.imm(lane as u8).at(memory.first.plus(2 * stride as i32 * lane)))
                });
            }
            Layout::Strided(stride) if memory.dtype.bytes() == 4 && self.moves_singly(memory, stride) => {
                let halves = [value.v(), self.upper_half(value.v())];
                for lane in 0..self.target.lanes() {
                    let store = Inst::plain(VEX_Vextractps_rm32_xmm_imm8, &[halves[lane / 4]]).imm(lane as u8 % 4);
                    self.b.effect(store.at(memory.first.plus(4 * stride as i32 * lane as i32)));
                }
            }
            Layout::Strided(stride) => {
                let offsets = self.multiples(stride);
                self.scatter(memory, offsets, value);
            }
            Layout::Scattered(offsets) => self.scatter(memory, offsets, value),
        }
    }

    /// A hint, which is harmless at any address.
    pub fn prefetch(&mut self, at: Mem) {
        self.b.effect(Inst::plain(Prefetcht1_m8, &[]).at(at));
    }

    /// Makes streaming stores visible to other threads, as ordinary ones are.
    pub fn fence(&mut self) {
        self.b.effect(Inst::plain(Sfence, &[]));
    }

    fn read(&mut self, memory: &Memory, load: Inst) -> V {
        if memory.caching == Caching::Changing { self.b.ordered(load) } else { self.b.pure(load) }
    }

    /// The offsets of a strided vector.
    fn multiples(&mut self, stride: i64) -> Lanes {
        if stride.unsigned_abs() >= 1 << 26 {
            return self.ramp(I64, 0, stride);
        }
        let narrow = self.ramp(I32, 0, stride);
        self.cast(narrow, I64)
    }

    /// The lanes' positions times `stride`, a general register.
    pub fn multiples_of(&mut self, stride: V) -> Lanes {
        let (lanes, stride) = (self.ramp(I64, 0, 1), self.broadcast(I64, stride));
        self.binary(Binary::Mul, lanes, stride)
    }

    /// The same elements as a reversed vector's, lowest first.
    pub(super) fn forward(&mut self, memory: &Memory, step: usize) -> Memory {
        let first = memory.first.plus(-(((self.target.lanes() - 1) * step * memory.dtype.bytes()) as i32));
        Memory {
            first,
            layout: Layout::Strided(step as i64),
            mask: memory.mask.map(|mask| self.reverse(mask)),
            ..*memory
        }
    }

    pub(super) fn reverse(&mut self, x: Lanes) -> Lanes {
        if x.dtype == Bool {
            let numbers = self.cast(x, I32);
            let reversed = self.reverse(numbers);
            return self.cast(reversed, Bool);
        }
        let last = self.target.lanes() - 1;
        let order = self.table(|lane| ((last - lane) ^ usize::from(x.is_wide())) as i32);
        self.each_part(x.dtype, |this, part| this.op(Vpermd, &[order, x.parts[1 - part]]))
    }

    /// The instructions that load and store a vector's worth of elements, or half of that for 64 bits.
    fn moves(&self, bytes: usize) -> (Code, Code) {
        match (bytes, self.target.is_512()) {
            (1, false) => (VEX_Vmovq_xmm_xmmm64, VEX_Vmovq_xmmm64_xmm),
            (2, false) => (VEX_Vmovups_xmm_xmmm128, VEX_Vmovups_xmmm128_xmm),
            (_, false) => (VEX_Vmovups_ymm_ymmm256, VEX_Vmovups_ymmm256_ymm),
            (1, true) => (EVEX_Vmovdqu8_xmm_k1z_xmmm128, EVEX_Vmovdqu8_xmmm128_k1z_xmm),
            (2, true) => (EVEX_Vmovdqu16_ymm_k1z_ymmm256, EVEX_Vmovdqu16_ymmm256_k1z_ymm),
            (4, true) => (EVEX_Vmovups_zmm_k1z_zmmm512, EVEX_Vmovups_zmmm512_k1z_zmm),
            (_, true) => (EVEX_Vmovupd_zmm_k1z_zmmm512, EVEX_Vmovupd_zmmm512_k1z_zmm),
        }
    }

    fn part_masks(&mut self, memory: &Memory) -> Option<[V; 2]> {
        memory.mask.map(|mask| if memory.dtype.bytes() == 8 { self.mask_halves(mask) } else { mask.parts })
    }

    fn mask_or_all(&mut self, memory: &Memory) -> Lanes {
        memory.mask.unwrap_or_else(|| self.constant(Element::bool(true)))
    }

    /// An operation that walks the lanes of `memory` from a bare base register.
    fn by_lanes(&mut self, op: Op, memory: &Memory, sources: &[V]) -> Inst {
        Inst::new(op, sources).at(Mem::at(self.b.address(memory.first)))
    }

    fn load_consecutive(&mut self, memory: &Memory) -> Lanes {
        let (bytes, masks) = (memory.dtype.bytes(), self.part_masks(memory));
        let whole = Inst::plain(self.moves(bytes).0, &[]);
        let packed = self.each_part(memory.dtype, |this, part| {
            let at = memory.first.plus((part * this.target.vector_bytes()) as i32);
            let load = match masks.zip(memory.mask) {
                None => whole.at(at),
                Some((masks, _)) if this.target.is_512() => whole.at(at).under(masks[part]),
                Some((masks, _)) if bytes >= 4 => Inst::plain(VEX_Vmaskmovps_ymm_ymm_m256, &[masks[part]]).at(at),
                Some((_, mask)) => {
                    let bits = this.bits(mask);
                    this.by_lanes(Op::LoadLanes(bytes as u8), memory, &[bits])
                }
            };
            this.read(memory, load)
        });
        if bytes == 8 { packed } else { self.unpack(memory.dtype, packed.v()) }
    }

    fn store_consecutive(&mut self, memory: &Memory, value: Lanes) {
        let (bytes, masks) = (memory.dtype.bytes(), self.part_masks(memory));
        for part in 0..bytes.div_ceil(4) {
            let packed = if bytes == 8 { value.parts[part] } else { self.pack(value) };
            let at = memory.first.plus((part * self.target.vector_bytes()) as i32);
            let whole = Inst::plain(self.moves(bytes).1, &[packed]).at(at);
            let store = match masks.zip(memory.mask) {
                None if memory.caching == Caching::Streaming => {
                    let halves = self.target.pick(VEX_Vmovntps_m128_xmm, EVEX_Vmovntps_m256_ymm);
                    let words = self.target.pick(VEX_Vmovntps_m256_ymm, EVEX_Vmovntps_m512_zmm);
                    Inst::plain(if bytes == 2 { halves } else { words }, &[packed]).at(at)
                }
                None => whole,
                Some((masks, _)) if self.target.is_512() => whole.under(masks[part]),
                Some((masks, _)) if bytes >= 4 => {
                    Inst::plain(VEX_Vmaskmovps_m256_ymm_ymm, &[masks[part], packed]).at(at)
                }
                Some((_, mask)) => {
                    let bits = self.bits(mask);
                    self.by_lanes(Op::StoreLanes(bytes as u8), memory, &[bits, packed])
                }
            };
            self.b.effect(store);
        }
    }

    /// Whether to spell out an instruction for each lane, which for eight beats a gather on most processors.
    fn moves_singly(&self, memory: &Memory, stride: i64) -> bool {
        !self.target.is_512() && memory.mask.is_none() && stride.unsigned_abs() < 1 << 24
    }

    /// Every other element, from two whole vectors. The second starts one early, so as to end at the last element.
    fn load_alternate(&mut self, memory: &Memory) -> Lanes {
        let second = memory.first.plus(((self.target.lanes() - 1) * memory.dtype.bytes()) as i32);
        let (evens, odds) =
            (self.load_consecutive(memory), self.load_consecutive(&Memory { first: second, ..*memory }));
        let odds = self.shift_right_unsigned(odds.retyped(I64), 32);
        Lanes::one(memory.dtype, self.low_words([evens.v(), odds.v()]))
    }

    fn load_singly(&mut self, memory: &Memory, stride: i64) -> Lanes {
        let mut vectors: [V; 8] = std::array::from_fn(|lane| {
            let at = memory.first.plus(4 * stride as i32 * lane as i32);
            self.read(memory, Inst::plain(VEX_Vbroadcastss_ymm_m32, &[]).at(at))
        });
        for (distance, pattern) in [(1, 0xaa), (2, 0xcc), (4, 0xf0)] {
            for lane in (0..8).step_by(2 * distance) {
                vectors[lane] = self.op_imm(Vblendps, &[vectors[lane], vectors[lane + distance]], pattern);
            }
        }
        Lanes::one(memory.dtype, vectors[0])
    }

    fn gather(&mut self, memory: &Memory, offsets: Lanes) -> Lanes {
        let (dtype, bytes, mask) = (memory.dtype, memory.dtype.bytes(), self.mask_or_all(memory));
        if bytes < 4 {
            let sources = [self.bits(mask), offsets.parts[0], offsets.parts[1]];
            let load = self.by_lanes(Op::LoadLanes(bytes as u8), memory, &sources);
            let packed = self.read(memory, load);
            return self.unpack(dtype, packed);
        }
        let base = Mem { scale: bytes as u8, ..Mem::at(self.b.address(memory.first)) };
        let gather = |this: &mut Self, mnemonic, offsets: V, mask: V| {
            this.read(memory, Inst::new(Op::Gather(this.target.code(mnemonic, false)), &[offsets, mask]).at(base))
        };
        if bytes == 8 {
            let masks = self.mask_halves(mask);
            return self.each_part(dtype, |this, part| gather(this, Vgatherqpd, offsets.parts[part], masks[part]));
        }
        if let Some(narrow) = self.narrow(offsets) {
            return Lanes::one(dtype, gather(self, Vgatherdps, narrow.v(), mask.v()));
        }
        let masks = if self.target.is_512() { self.mask_halves(mask) } else { [mask.v(), self.upper_half(mask.v())] };
        let halves = [0, 1].map(|part| gather(self, Vgatherqps, offsets.parts[part], masks[part]));
        Lanes::one(dtype, self.join_halves(halves))
    }

    fn scatter(&mut self, memory: &Memory, offsets: Lanes, value: Lanes) {
        let (op, mask) = (Op::StoreLanes(memory.dtype.bytes() as u8), self.mask_or_all(memory));
        if value.is_wide() {
            for (part, bits) in self.half_bits(mask).into_iter().enumerate() {
                let store = self.by_lanes(op, memory, &[bits, value.parts[part], offsets.parts[part]]);
                self.b.effect(store);
            }
        } else {
            let sources = [self.bits(mask), self.pack(value), offsets.parts[0], offsets.parts[1]];
            let store = self.by_lanes(op, memory, &sources);
            self.b.effect(store);
        }
    }
}
