//! Chooses the stores that bypass the caches.
//!
//! An ordinary store first reads its line from memory. When a kernel moves more than the caches hold, its results
//! would not stay there anyway, and streaming them saves that read. A streaming store must be aligned.

use std::sync::OnceLock;

use firesteel_ir::kernel::{Action, Address, Axis, Int, Kernel, Write};

use super::{Direction, LINE, Step, Walk};

/// Smaller results are likely to be read again before they leave the cache.
const MIN_STORED_BYTES: i64 = 4 << 20;
/// The ends of a run of consecutive elements are stored as usual, so it must be mostly middle.
const MIN_RUN_BYTES: i64 = 256;
/// Finding the alignment of each run takes a few masked rounds.
const MIN_UNALIGNED_RUN_BYTES: i64 = 4096;

/// How many bytes a kernel must move, and store to one buffer, for that store to stream.
#[derive(Clone, Copy)]
pub(crate) struct Thresholds {
    pub moved: i64,
    pub stored: i64,
    pub run: i64,
    pub unaligned_run: i64,
}

impl Default for Thresholds {
    fn default() -> Self {
        // Processors with more cores have more cache, a few megabytes for each.
        static CORES: OnceLock<i64> = OnceLock::new();
        let cores = *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, |cores| cores.get() as i64));
        let moved = (cores * (4 << 20)).max(20 << 20);
        Self { moved, stored: MIN_STORED_BYTES, run: MIN_RUN_BYTES, unaligned_run: MIN_UNALIGNED_RUN_BYTES }
    }
}

/// Marks the walks' streaming stores, and returns the buffers that must then be aligned to a line.
pub(super) fn add_streams(kernel: &Kernel, direction: Direction, walks: &mut [Walk], least: Thresholds) -> Vec<usize> {
    let bytes = |address: &Address| {
        let extents = address.strides.iter().map(|&(axis, _)| kernel.extent(axis).hint());
        extents.fold(kernel.buffers[address.buffer].bytes() as i64, i64::saturating_mul)
    };
    let addresses = || kernel.loads().chain(kernel.stores().map(|(address, _)| address));
    let mut aligned = Vec::new();
    if addresses().map(bytes).fold(0, i64::saturating_add) < least.moved {
        return aligned;
    }
    for walk in walks {
        let Some(vectors @ Axis::Inner { .. }) = direction.axis(kernel, walk.space) else { continue };
        // Starting a walk's vectors elsewhere would make its sums, and its place in scratch memory, vary by address.
        let may_shift = !walk.uses_scratch && walk.steps.iter().all(|&step| !accumulates(kernel, step));
        let mut unaligned = None;
        for &step in &walk.steps {
            let Step::Effect(effect) = step else { continue };
            let Action::Store { address, write: Write::Assign, .. } = &kernel.effects[effect].action else { continue };
            let size = kernel.buffers[address.buffer].bytes() as i64;
            let run = kernel.extent(vectors).hint().saturating_mul(size);
            let is_dense = address.indirect.is_none() && address.stride(vectors) == Int::Const(1);
            let is_large = size > 1 && run >= least.run && bytes(address) >= least.stored;
            if !is_dense || !is_large || kernel.loads().any(|load| load.buffer == address.buffer) {
                continue;
            }
            let steps = address.strides.iter().filter(|(axis, _)| *axis != vectors).map(|&(_, stride)| stride);
            if steps.chain([address.offset]).all(|step| matches!(step, Int::Const(n) if n % (LINE as i64 / size) == 0))
            {
                walk.streams.push(effect);
                aligned.push(address.buffer);
            } else if may_shift && run >= least.unaligned_run {
                unaligned.get_or_insert((effect, address));
            }
        }
        if let Some((effect, address)) = unaligned.filter(|_| walk.streams.is_empty()) {
            walk.streams.push(effect);
            walk.aligns_to = Some(address.clone());
        }
    }
    aligned
}

fn accumulates(kernel: &Kernel, step: Step) -> bool {
    match step {
        Step::Effect(effect) => matches!(kernel.effects[effect].action, Action::Store { write: Write::Total(_), .. }),
        _ => matches!(step, Step::Reduce(_)),
    }
}
