//! Where a call keeps its objects, from the forward's end to the return.

use cranelift_entity::{EntityRef, entity_impl};

/// Holds an object during one call. The first hold the arguments, and the next the outputs of the forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(u32);
entity_impl!(Slot, "r");

impl Slot {
    pub(crate) fn at(position: usize) -> Self {
        Self::new(position)
    }
}
