//! Accesses that would take an instruction for each lane, as a few shuffles.

use firesteel_ir::DType::{BF16, I16, I32};
use firesteel_ir::{Binary, Compare};
use iced_x86::Mnemonic::{Vpermd, Vpslld, Vpsrld, Vunpckhps, Vunpcklps};

use super::{Lanes, Layout, Memory, Selector};

impl Selector {
    /// The elements at `offsets` of a table of `length` that begins at `table`. They have 32 bits at most.
    pub fn look_up(&mut self, table: &Memory, length: usize, offsets: Lanes) -> Lanes {
        let (lanes, offsets) = (self.target.lanes(), self.cast(offsets, I32));
        let mut found: Option<Lanes> = None;
        for start in (0..length).step_by(lanes) {
            let mask = (length - start < lanes).then(|| self.constant_mask(length - start));
            let first = table.first.plus((start * table.dtype.bytes()) as i32);
            let part = self.load(&Memory { first, layout: Layout::Strided(1), mask, ..*table });
            let own = Lanes::one(table.dtype, self.op(Vpermd, &[offsets.v(), part.v()]));
            found = Some(found.map_or(own, |earlier| {
                let start = self.int(I32, start as i64);
                let is_earlier = self.compare(Compare::Lt, offsets, start);
                self.select(is_earlier, earlier, own)
            }));
        }
        found.expect("a table has elements")
    }

    /// Stores `even` to `memory`, whose stride is 2, and `odd` between. They have 32 bits at most, and are no bools.
    pub fn store_interleaved(&mut self, memory: &Memory, [even, odd]: [Lanes; 2]) {
        let (dense, bits) = (Memory { layout: Layout::Strided(1), ..*memory }, 8 * memory.dtype.bytes() as u8);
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
            return self.store(&Memory { dtype, ..dense }, pairs.retyped(dtype));
        }
        if memory.mask.is_some() {
            self.store(memory, even);
            return self.store(&Memory { first: memory.first.plus(4), ..*memory }, odd);
        }
        // Unpacking stays within each four lanes, so those get two elements from each half of the vector.
        let half = self.target.lanes() / 2;
        let order = self.table(|lane| (lane / 4 * 2 + lane % 2 + lane % 4 / 2 * half) as i32);
        let spread = [even, odd].map(|values| self.op(Vpermd, &[order, values.v()]));
        for (part, unpack) in [Vunpcklps, Vunpckhps].into_iter().enumerate() {
            let (first, pairs) =
                (memory.first.plus((part * self.target.vector_bytes()) as i32), self.op(unpack, &spread));
            self.store(&Memory { first, ..dense }, Lanes::one(memory.dtype, pairs));
        }
    }
}
