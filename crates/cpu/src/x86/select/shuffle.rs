//! Accesses that would take an instruction for each lane, as a few shuffles.

use firesteel_ir::Compare;
use firesteel_ir::DType::I32;
use iced_x86::Mnemonic::Vpermd;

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
}
