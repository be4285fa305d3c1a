//! One allocation for many temporaries on the CPU, and the proof that they keep out of each other's way.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{Buffer, Program, Step};
use crate::{BrokenIr, Device, Size, TensorType, ensure};

/// Memory that lasts for a whole run. Only kernels see it, so no tensor of the host's ever points into it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arena {
    pub bytes: Size,
    /// In bytes, for buffers that a [`Step::Allocate`] defines. A buffer that reuses one of them takes its place.
    pub offsets: BTreeMap<Buffer, Size>,
}

impl Arena {
    /// Of every offset. It is enough for any element.
    pub const ALIGNMENT: i64 = 16;
    /// In a run whose sizes would make the arena larger, each buffer gets memory of its own.
    pub const MOST_BYTES: i64 = 64 << 10;

    /// The bytes that a buffer takes, if it can be in an arena.
    pub fn footprint(ty: &TensorType) -> Option<Size> {
        let is_array = ty.device == Device::Cpu && ty.is_addressable() && ty.is_dense();
        if !is_array || !ty.sizes.iter().all(Size::surely_nonnegative) {
            return None;
        }
        let elements_in_a_unit = Size::from(Self::ALIGNMENT / ty.dtype.bytes() as i64);
        let bytes = ty.numel().ceil_div(&elements_in_a_unit) * Self::ALIGNMENT;
        bytes.surely_nonnegative().then_some(bytes)
    }
}

/// The hint of an offset, and the buffer that was allocated there.
type Key = (i64, Buffer);

/// The live ranges of the arena, from start to end. Hints only sort them: each is proved to end before the next starts.
#[derive(Default)]
struct Ranges {
    sorted: BTreeMap<Key, (Size, Size)>,
    owners: FxHashMap<Buffer, Key>,
}

pub(super) fn verify(program: &Program) -> Result<(), BrokenIr> {
    let arena = &program.arena;
    if arena.offsets.is_empty() {
        return Ok(());
    }
    let (mut live, mut allocated) = (Ranges::default(), 0);
    for step in &program.steps {
        match *step {
            Step::Allocate(buffer) if let Some(start) = arena.offsets.get(&buffer) => {
                let Some(bytes) = Arena::footprint(&program.buffers[buffer]) else {
                    return Err(BrokenIr(format!("{buffer} cannot be in the arena")));
                };
                let end = start + bytes;
                ensure!(start.exact_div(&Arena::ALIGNMENT.into()).is_some(), "{buffer} is not aligned");
                ensure!(start.surely_nonnegative() && end.surely_le(&arena.bytes), "{buffer} may leave the arena");
                live.insert(buffer, start.clone(), end)?;
                allocated += 1;
            }
            Step::Reuse { from, to } if let Some(key) = live.owners.remove(&from) => {
                ensure!(program.buffers[from].numel() == program.buffers[to].numel(), "{to} may outgrow its place");
                live.owners.insert(to, key);
            }
            Step::Release(buffer) if let Some(key) = live.owners.remove(&buffer) => drop(live.sorted.remove(&key)),
            _ if step.needs_only_addresses() => {}
            _ => program.accesses(step).iter().try_for_each(|&(buffer, _)| live.exclude(buffer))?,
        }
    }
    ensure!(allocated == arena.offsets.len(), "a buffer in the arena is not allocated");
    program.outputs.iter().try_for_each(|output| live.exclude(output.buffer))
}

impl Ranges {
    fn insert(&mut self, buffer: Buffer, start: Size, end: Size) -> Result<(), BrokenIr> {
        let key = (start.hint(), buffer);
        if let Some(((_, below), (_, its_end))) = self.sorted.range(..key).next_back() {
            ensure!(its_end.surely_le(&start), "{buffer} may overlap {below} in the arena");
        }
        if let Some(((_, above), (its_start, _))) = self.sorted.range(key..).next() {
            ensure!(end.surely_le(its_start), "{buffer} may overlap {above} in the arena");
        }
        self.sorted.insert(key, (start, end));
        self.owners.insert(buffer, key);
        Ok(())
    }

    fn exclude(&self, buffer: Buffer) -> Result<(), BrokenIr> {
        ensure!(!self.owners.contains_key(&buffer), "{buffer} is in the arena, but must be a tensor");
        Ok(())
    }
}
