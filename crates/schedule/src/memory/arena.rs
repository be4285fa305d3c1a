//! Gives small temporaries on the CPU offsets in one arena, which saves a call of the allocator for each.
//!
//! The arena lasts for the whole run, so it is kept too small to matter to the peak of memory. It is a row of slots, and
//! a slot passes only between buffers of one size. That holds for symbolic sizes too, which cannot be packed.

use cranelift_entity::EntitySet;
use firesteel_ir::program::{Arena, Buffer, Program, Step};
use firesteel_ir::{Size, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

/// Products on larger buffers lose more in an arena than their allocations cost.
const LARGEST_BYTES: i64 = 1 << 10;

/// The steps must be in their final order.
pub fn place_in_arena(program: &mut Program) {
    let (tensors, mut known) = (tensors(program), Vec::new());
    program.inputs.iter().for_each(|&input| program.buffers[input].collect_symbols(&mut known));
    let known: FxHashSet<Symbol> = known.into_iter().collect();
    let footprint = |buffer: Buffer| {
        let (ty, mut symbols) = (&program.buffers[buffer], Vec::new());
        ty.collect_symbols(&mut symbols);
        // The arena is allocated before any step can bind a symbol.
        let is_known = symbols.iter().all(|symbol| known.contains(symbol));
        let suits = is_known && !tensors.contains(buffer) && (1..=LARGEST_BYTES).contains(&ty.bytes_hint());
        if suits { Arena::footprint(ty) } else { None }
    };

    let mut arena = Arena::default();
    // The offsets of the free slots by their size, and the size and offset of the slot that each buffer is in.
    let mut free = FxHashMap::<Size, Vec<Size>>::default();
    let mut taken = FxHashMap::<Buffer, (Size, Size)>::default();
    for step in &program.steps {
        match *step {
            Step::Allocate(buffer) if let Some(bytes) = footprint(buffer) => {
                let offset = free.get_mut(&bytes).and_then(Vec::pop).or_else(|| grow(&mut arena, &bytes));
                if let Some(offset) = offset {
                    arena.offsets.insert(buffer, offset.clone());
                    taken.insert(buffer, (bytes, offset));
                }
            }
            Step::Reuse { from, to } if let Some(slot) = taken.remove(&from) => drop(taken.insert(to, slot)),
            Step::Release(buffer) if let Some((bytes, offset)) = taken.remove(&buffer) => {
                free.entry(bytes).or_default().push(offset)
            }
            _ => {}
        }
    }
    // The arena costs one allocation itself.
    if arena.offsets.len() > 1 {
        program.arena = arena;
    }
}

/// Adds a slot if there is room, and gives its offset.
fn grow(arena: &mut Arena, bytes: &Size) -> Option<Size> {
    let end = &arena.bytes + bytes;
    (end.hint() <= Arena::MOST_BYTES).then(|| std::mem::replace(&mut arena.bytes, end))
}

/// The buffers whose memory must at some time be a tensor of the host's.
fn tensors(program: &Program) -> EntitySet<Buffer> {
    let mut tensors = EntitySet::new();
    tensors.extend(program.outputs.iter().map(|output| output.buffer));
    for step in program.steps.iter().rev() {
        match *step {
            Step::Reuse { from, to } if tensors.contains(to) => _ = tensors.insert(from),
            _ if step.needs_only_addresses() => {}
            _ => tensors.extend(program.accesses(step).into_iter().map(|(buffer, _)| buffer)),
        }
    }
    tensors
}
