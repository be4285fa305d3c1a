//! Which of the user's operators each kernel computes, for reports.

use std::collections::VecDeque;

use firesteel_ir::SourceLoc;
use firesteel_ir::prim::{self, Value};
use firesteel_ir::program::Buffer;
use firesteel_target::Target;
use rustc_hash::{FxHashMap, FxHashSet};

use super::groups::Group;
use super::stages::Stages;
use super::{assemble, prepare};

/// For each launch, routine and library call of [`super::fuse`], in order: its name, and the lines of the primitives in it.
pub fn sources(graph: &prim::Graph, target: &Target) -> Vec<(String, Vec<SourceLoc>)> {
    let graph = prepare::prepare(graph);
    let stages = Stages::choose(&graph);
    let with_inlined = |mut pending: Vec<Value>| {
        let (mut seen, mut locs) = (FxHashSet::default(), Vec::new());
        while let Some(value) = pending.pop() {
            let node = &graph.nodes[value];
            // Equal constants are one node, whichever operators use them.
            locs.extend((!matches!(node.prim, prim::Prim::Const(_))).then(|| node.loc.clone()));
            pending.extend(node.prim.operands().into_iter().filter(|&it| stages.is_inlined(it) && seen.insert(it)));
        }
        locs
    };
    // An epilogue has moved, so a kernel is known by its buffers.
    let mut lines = FxHashMap::<Vec<Buffer>, VecDeque<_>>::default();
    // A prologue has another buffer for its result.
    let mut by_reads = FxHashMap::<Vec<Buffer>, Vec<SourceLoc>>::default();
    let schedule = assemble(&stages, target, |group, task| {
        if let (Group::Kernel(domain), Some((_, launch))) = (group, task.work.launch()) {
            let locs = with_inlined(domain.stages().collect());
            by_reads.entry(task.reads()).or_insert_with(|| locs.clone());
            lines.entry(launch.buffers.clone()).or_default().push_back(locs);
        }
    });
    let mut sources = Vec::new();
    for task in &schedule.tasks {
        if let Some(call) = task.work.call() {
            let mut locs = vec![call.loc.clone()];
            if let Some((launch, factor)) = task.work.prologue() {
                let read: Vec<Buffer> = launch.buffers.iter().copied().filter(|&buffer| buffer != factor).collect();
                locs.extend(by_reads.get(&read).into_iter().flatten().cloned());
            }
            sources.push((call.op.to_string(), locs));
        }
        if let Some((_, launch)) = task.work.launch() {
            let own = lines.get_mut(&launch.buffers).and_then(VecDeque::pop_front);
            sources.push((launch.name.clone(), own.unwrap_or_default()));
        }
    }
    sources
}
