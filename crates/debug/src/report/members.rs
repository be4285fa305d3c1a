//! Finds the operators that each kernel and call of a program computes.
//!
//! The graph is scheduled again with a source line of its own for each node. Lines are told apart by their addresses
//! and still compare as before, so the schedule comes out the same.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{BrokenIr, Region, RegionMap, SourceLine, SourceLoc, builtin, prim};
use firesteel_target::Target;
use rustc_hash::FxHashMap;

use super::describe::line_of;
use super::{Error, Host, OperatorReport};

/// By the names of a program's steps, in order. Steps of different names may run in another order on a GPU.
#[derive(Clone, Default)]
pub struct Members(FxHashMap<String, VecDeque<Member>>);

#[derive(Clone, Default)]
pub struct Member {
    pub operators: Vec<OperatorReport>,
    /// Those of the body that it invokes.
    pub body: Option<Rc<Members>>,
}

impl Members {
    /// `program` was made from `graph`.
    pub fn of(graph: &Graph, program: &Program, host: &dyn Host) -> Result<Self, Error> {
        let fuses_dropout =
            program.steps.iter().any(|step| matches!(step, Step::Call(call) if call.op == builtin::reserve_draws));
        let target = host.target()?.with_fused_dropout(fuses_dropout);
        let mut tags = Tags::default();
        let tagged = tags.tag(graph)?;
        Ok(tags.members(&firesteel_rewrite::lower(&tagged, &target)?, &target)?)
    }

    /// For the next step of this name.
    pub fn take(&mut self, name: &str) -> Member {
        self.0.get_mut(name).and_then(VecDeque::pop_front).unwrap_or_default()
    }
}

#[derive(Default)]
struct Tags {
    /// Each with its line, whose address must not be used again.
    operators: Vec<(OperatorReport, Arc<SourceLine>)>,
    positions: FxHashMap<*const SourceLine, usize>,
}

impl Tags {
    fn tag(&mut self, graph: &Graph) -> Result<Graph, BrokenIr> {
        let (mut tagged, mut regions) = (graph.clone(), RegionMap::default());
        for (id, node) in &mut tagged.nodes {
            let is_view = firesteel_ops::cost(graph, id) == firesteel_ops::Cost::View;
            let operator = OperatorReport { op: node.call.op.to_string(), line: line_of(&node.call.loc), is_view };
            let (file, line) = operator.line.clone().unwrap_or_default();
            let tag = Arc::new(SourceLine { file, line, function: String::new(), code: String::new() });
            self.positions.insert(Arc::as_ptr(&tag), self.operators.len());
            self.operators.push((operator, tag.clone()));
            node.call.loc = SourceLoc(Some(tag));
            regions.rewrite(&mut node.call, |body: &Graph| self.tag(body))?;
        }
        Ok(tagged)
    }

    fn position(&self, loc: &SourceLoc) -> Option<usize> {
        self.positions.get(&Arc::as_ptr(loc.0.as_ref()?)).copied()
    }

    fn members(&self, primitives: &prim::Graph, target: &Target) -> Result<Members, BrokenIr> {
        let (mut bodies, mut invoked) = (FxHashMap::<&Region, Rc<Members>>::default(), FxHashMap::default());
        let calls = primitives.nodes.values().filter_map(|node| node.prim.call());
        for call in calls.filter(|call| call.op == builtin::invoke) {
            for region in call.regions() {
                if !bodies.contains_key(region) {
                    bodies.insert(region, Rc::new(self.members(region.get()?, target)?));
                }
                invoked.extend(self.position(&call.loc).map(|at| (at, bodies[region].clone())));
            }
        }
        let mut members = Members::default();
        for (name, locs) in firesteel_schedule::sources(primitives, target) {
            let mut found: Vec<_> = locs.iter().filter_map(|loc| self.position(loc)).collect();
            found.sort_unstable();
            found.dedup();
            members.0.entry(name).or_default().push_back(Member {
                operators: found.iter().map(|&at| self.operators[at].0.clone()).collect(),
                body: found.first().and_then(|at| invoked.get(at)).cloned(),
            });
        }
        Ok(members)
    }
}
