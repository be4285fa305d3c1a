//! Overlaps memory traffic with arithmetic.
//!
//! A row's light walks would wait for memory while its heaviest walk leaves memory idle, so the heaviest walk asks
//! for what the light ones need: the rest of this row, and the start of the next.

use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Axis, Int, Kernel, Op, Write};

use super::{Direction, Step, Walk};

/// Smaller kernels find their data in cache.
const MIN_KERNEL_BYTES: i64 = 1 << 20;
/// What is fetched further ahead than this may be evicted before it is used.
const MAX_ROW_BYTES: i64 = 1 << 20;
/// The cost from which a walk no longer runs far enough ahead of its arithmetic by itself.
const HEAVY: usize = 20;
/// How many elements of another space a walk may ask for at each of its own points.
const MAX_PACE: i64 = 4;

pub(crate) struct Prefetch {
    /// In terms of the axes of the walk that asks.
    pub address: Address,
    pub ahead: Ahead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ahead {
    /// Further along the same walk.
    Along,
    SameRow,
    NextRow,
}

pub(super) fn add_prefetches(kernel: &Kernel, direction: Direction, walks: &mut [Walk]) {
    let points = |extents: &[Int]| extents.iter().fold(1i64, |points, extent| points.saturating_mul(extent.hint()));
    let last_row = kernel.rows.len().checked_sub(1).map(Axis::Row);
    // Each run of memory that is new in every row, with the first walk that touches it and that walk's vectors.
    let mut streams: Vec<(&Address, usize, Axis)> = Vec::new();
    let mut row_bytes = 0i64;
    for (index, walk) in walks.iter().enumerate() {
        let Some(vectors @ Axis::Inner { space, .. }) = direction.axis(kernel, walk.space) else { continue };
        for address in walk.steps.iter().filter_map(|&step| accessed(kernel, walk, step)) {
            let is_dense = address.indirect.is_none() && address.stride(vectors) == Int::Const(1);
            let is_new = last_row.is_none_or(|axis| address.stride(axis).hint() != 0);
            if is_dense && is_new && streams.iter().all(|(known, ..)| *known != address) {
                streams.push((address, index, vectors));
                let bytes = points(&kernel.spaces[space]).saturating_mul(kernel.buffers[address.buffer].bytes() as i64);
                row_bytes = row_bytes.saturating_add(bytes);
            }
        }
    }
    let heaviest = (0..walks.len()).max_by_key(|&walk| walks[walk].cost);
    let Some(heaviest) = heaviest.filter(|_| row_bytes.saturating_mul(points(&kernel.rows)) >= MIN_KERNEL_BYTES) else {
        return;
    };
    let host = direction.axis(kernel, walks[heaviest].space).filter(|_| walks[heaviest].cost >= HEAVY);
    for (address, walk, vectors) in streams {
        let ahead = if walk > heaviest { Ahead::SameRow } else { Ahead::NextRow };
        // A line of bytes lasts for four times as many vectors as a line of floats.
        let is_bytes = matches!(kernel.buffers[address.buffer], DType::I8 | DType::U8);
        if walks[walk].cost >= if is_bytes { HEAVY / 4 } else { HEAVY } {
            walks[walk].prefetches.push(Prefetch { address: address.clone(), ahead: Ahead::Along });
        } else if row_bytes <= MAX_ROW_BYTES && (ahead == Ahead::SameRow || last_row.is_some()) {
            let address = host.and_then(|host| as_seen_along(kernel, address, vectors, host));
            walks[heaviest].prefetches.extend(address.map(|address| Prefetch { address, ahead }));
        }
    }
}

/// An address that sweeps the same run while a walk goes along `host` instead of `own`.
fn as_seen_along(kernel: &Kernel, address: &Address, own: Axis, host: Axis) -> Option<Address> {
    let mut address = address.clone();
    if own != host {
        let pace = (kernel.extent(own).hint() - 1) / kernel.extent(host).hint().max(1) + 1;
        let are_lines = [own, host].iter().all(|axis| matches!(axis, Axis::Inner { axis: 0, .. }));
        *address.strides.last_mut().filter(|_| are_lines && (1..=MAX_PACE).contains(&pace))? = (host, Int::Const(pace));
    }
    Some(address)
}

fn accessed<'k>(kernel: &'k Kernel, walk: &Walk, step: Step) -> Option<&'k Address> {
    match step {
        Step::Compute(reg) if let Op::Load { address, mask: None } = &kernel.insts[reg].op => Some(address),
        Step::Effect(at) if !walk.streams.contains(&at) => match &kernel.effects[at].action {
            Action::Store { address, write: Write::Assign, .. } => Some(address),
            _ => None,
        },
        _ => None,
    }
}
