//! Which of the user's operators each kernel computes, for reports.

use firesteel_ir::SourceLoc;
use firesteel_ir::prim::{self, Value};
use rustc_hash::FxHashSet;

use super::groups::{Group, Groups};
use super::stages::Stages;
use super::{fuse, prepare};
use crate::Work;

/// For each launch and library call of [`fuse`], in order: its name, and the lines of the primitives in it.
pub fn sources(graph: &prim::Graph) -> Vec<(String, Vec<SourceLoc>)> {
    let (tasks, graph) = (fuse(graph).tasks, prepare::prepare(graph));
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
    let describe = |(group, work): (&Group, Work)| match (group, work) {
        (Group::Kernel(domain), Work::Launch(_, launch)) => {
            Some((launch.name, with_inlined(domain.stages().collect())))
        }
        (_, Work::Call(call)) => Some((call.op.to_string(), vec![call.loc])),
        _ => None,
    };
    Groups::form(&stages).in_order().zip(tasks.into_iter().map(|task| task.work)).filter_map(describe).collect()
}
