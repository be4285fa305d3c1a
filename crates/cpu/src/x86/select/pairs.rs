//! Loads and stores of every other element, as whole vectors that are shuffled.

use firesteel_ir::DType::{BF16, Bool, I16, I32};
use firesteel_ir::{Binary, Element};
use iced_x86::Mnemonic::{Vpermd, Vpslld, Vpsrld, Vshufps, Vunpckhpd, Vunpckhps, Vunpcklpd, Vunpcklps};

use super::{Lanes, Layout, Memory, Selector};
use crate::x86::lir::V;

impl Selector {
    /// The first or the second element of each pair, from `memory` on. The other may be read too.
    pub fn load_half(&mut self, memory: &Memory, is_second: bool) -> Lanes {
        if let Layout::Strided(-2) = memory.layout {
            let forward = self.forward(memory, 2);
            let loaded = self.load_half(&forward, is_second);
            return self.reverse(loaded);
        }
        let halves = self.spanned(memory, memory.mask.map(|mask| [mask; 2])).map(|half| self.load(&half));
        self.deinterleave(halves, is_second)
    }

    /// The first element of each pair, whose second is left alone.
    pub(super) fn load_firsts(&mut self, memory: &Memory) -> Lanes {
        let [all, none] = [true, false].map(|holds| self.constant(Element::bool(holds)));
        let halves = self.spanned(memory, Some([memory.mask.unwrap_or(all), none])).map(|half| self.load(&half));
        self.deinterleave(halves, false)
    }

    /// Stores `even` to `memory`, whose stride is 2, and `odd` between. They are no bools.
    pub fn store_interleaved(&mut self, memory: &Memory, values @ [even, odd]: [Lanes; 2]) {
        let bits = 8 * memory.dtype.bytes() as u8;
        if bits < 32 {
            let [low, high] = match memory.dtype {
                BF16 => [self.op_imm(Vpsrld, &[even.v()], bits), odd.v()],
                _ => [
                    self.with_bits(Binary::And, even.retyped(I32), (1 << bits) - 1).v(),
                    self.op_imm(Vpslld, &[odd.v()], bits),
                ],
            };
            let dtype = if bits == 16 { I32 } else { I16 };
            let pairs = self.binary(Binary::Or, Lanes::one(I32, low), Lanes::one(I32, high));
            return self.store(&Memory { dtype, layout: Layout::Strided(1), ..*memory }, pairs.retyped(dtype));
        }
        let halves = self.spanned(memory, memory.mask.map(|mask| [mask; 2]));
        for (half, value) in halves.iter().zip(self.interleave(values)) {
            self.store(half, value);
        }
    }

    /// The two vectors of consecutive elements that a vector of pairs covers. `masks` are those of a pair's elements.
    fn spanned(&mut self, memory: &Memory, masks: Option<[Lanes; 2]>) -> [Memory; 2] {
        let masks = masks.map(|masks| {
            let numbers = masks.map(|mask| self.cast(mask, I32));
            self.interleave(numbers).map(|half| self.cast(half, Bool))
        });
        let bytes = self.target.lanes() * memory.dtype.bytes();
        [0, 1].map(|half| Memory {
            first: memory.first.plus((half * bytes) as i32),
            layout: Layout::Strided(1),
            mask: masks.map(|masks| masks[half]),
            ..*memory
        })
    }

    fn deinterleave(&mut self, [low, high]: [Lanes; 2], is_second: bool) -> Lanes {
        // A shuffle of two registers stays within blocks of four words, and takes two words from either.
        let blocks = self.target.lanes() / 4;
        let order = self.table(|word| (word / 2 % blocks * 4 + word / 2 / blocks * 2 + word % 2) as i32);
        self.each_part(low.dtype, |this, part| {
            let mixed = match low.is_wide() {
                true => this.op(if is_second { Vunpckhpd } else { Vunpcklpd }, &[low, high][part].parts),
                false => this.op_imm(Vshufps, &[low.v(), high.v()], if is_second { 0xdd } else { 0x88 }),
            };
            this.op(Vpermd, &[order, mixed])
        })
    }

    fn interleave(&mut self, values: [Lanes; 2]) -> [Lanes; 2] {
        let (blocks, dtype) = (self.target.lanes() / 4, values[0].dtype);
        let order = self.table(|word| ((word / 2 % 2 * blocks + word / 4) * 2 + word % 2) as i32);
        let mut registers = |part: usize, unpacks: [_; 2]| -> [V; 2] {
            let spread = values.map(|value| self.op(Vpermd, &[order, value.parts[part]]));
            unpacks.map(|unpack| self.op(unpack, &spread))
        };
        if values[0].is_wide() {
            [0, 1].map(|part| Lanes::two(dtype, registers(part, [Vunpcklpd, Vunpckhpd])))
        } else {
            registers(0, [Vunpcklps, Vunpckhps]).map(|register| Lanes::one(dtype, register))
        }
    }
}
