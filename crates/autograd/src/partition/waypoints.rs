//! Keeps the peak of a backward low when a budget leaves long stretches between saved values.
//!
//! To compute the last value of a stretch again is to compute all of it, and to hold all of it until its turn comes. If
//! that is most of what the budget was to avoid, a first pass keeps only a few *waypoints*, and each part of the stretch
//! is then computed from the waypoint before it. So `n` equal layers hold about `2 √n` values, for one more pass.

use cranelift_entity::{EntityRef, SecondaryMap};
use firesteel_ir::Bindings;
use firesteel_ir::graph::{Graph, Value};
use firesteel_target::Target;

use crate::partition::budget::bytes;
use crate::partition::{Demand, Partitioner};

const MOST_HALVINGS: u32 = 8;

/// The waypoints of `recall`, sorted, in a graph that saves `usual` bytes without a budget. Mostly there are none.
pub fn waypoints(recall: &Graph, usual: u64, sizes: &Bindings, target: &Target) -> Vec<Value> {
    let borrowed = recall.inputs.iter().copied().collect();
    let demand = Demand { needed: recall.outputs.clone(), borrowed, ..Demand::default() };
    let computed = |mut values: Vec<Value>| {
        values.retain(|&value| recall.values[value].node.is_some());
        values
    };
    // What is cheap to compute from these is not held.
    let held = computed(Partitioner::new(recall, sizes, target).cut(recall, &demand));
    let whole = peak(recall, &held, &[], sizes);
    if whole <= usual / 2 {
        return Vec::new();
    }
    // The further pass has to win a third.
    let (mut best, mut lowest, mut partitioner) = (Vec::new(), whole / 3 * 2, Partitioner::new(recall, sizes, target));
    for limit in (1..=MOST_HALVINGS).map(|halvings| whole >> halvings) {
        let waypoints = computed(partitioner.cut_within(recall, &demand, |_| limit));
        match peak(recall, &held, &waypoints, sizes) {
            peak if peak < lowest => (best, lowest) = (waypoints, peak),
            _ if waypoints.is_empty() || !best.is_empty() => break,
            _ => {}
        }
    }
    best
}

/// The most bytes of `held` and `waypoints` that are alive at once, if outputs are asked for from last to first.
fn peak(recall: &Graph, held: &[Value], waypoints: &[Value], sizes: &Bindings) -> u64 {
    let is_waypoint = |value: &Value| waypoints.binary_search(value).is_ok();
    // A value lives from the turn of the last output that needs it, down to its own turn.
    let mut born: SecondaryMap<Value, Option<Value>> = SecondaryMap::new();
    recall.outputs.iter().for_each(|&output| born[output] = Some(output));
    for call in recall.nodes.values().rev().map(|node| &node.call) {
        let turn = call.tensor_results().filter(|result| !is_waypoint(result)).filter_map(|&result| born[result]).max();
        call.operands().into_iter().for_each(|&operand| born[operand] = born[operand].max(turn));
    }
    let (size, mut changes) = (|&value: &Value| bytes(recall.ty(value), sizes), vec![0i64; recall.values.len() + 1]);
    for value in held.iter().filter(|value| !is_waypoint(value)) {
        changes[value.index()] += size(value) as i64;
        changes[born[*value].unwrap_or(*value).index() + 1] -= size(value) as i64;
    }
    let alive = changes.into_iter().scan(0, |alive, change| {
        *alive += change;
        Some(*alive)
    });
    alive.max().unwrap_or(0) as u64 + waypoints.iter().map(size).sum::<u64>()
}
