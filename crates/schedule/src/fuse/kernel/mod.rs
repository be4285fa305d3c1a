//! Writes a group of stages as one kernel.
//!
//! The first draft may find that its axes are too coarse: an index divides by part of an axis, or a concatenation
//! changes piece along one. It is then written again over finer [`axes`], until nothing more is to be gained.

mod axes;
mod draft;
mod finish;
mod float8;
mod index;
pub mod origins;
pub mod tile;
mod values;

use firesteel_ir::kernel::Kernel;
use firesteel_ir::prim::Value;
use firesteel_ir::program::{Buffer, Launch};

use self::axes::Axes;
use self::values::Writer;
use super::domain::Domain;
use super::stages::Stages;

const MOST_DRAFTS: usize = 8;
/// Unrolling stops where the kernel would evaluate more nodes than this.
const MOST_UNROLLED_NODES: usize = 1200;
const MOST_NAMED_OPERATORS: usize = 4;

/// `stored` lists the members that go to memory, and `buffer` names the memory of any value.
pub fn write(
    stages: &Stages,
    domain: &Domain,
    stored: &[Value],
    buffer: &mut impl FnMut(Value) -> Buffer,
) -> (Kernel, Launch) {
    let nodes: usize = domain.stages().filter_map(|stage| stages.get(stage)).map(|stage| stage.nodes).sum();
    let scatters = domain.stages().any(|stage| stages.scatters(stage));
    let (rows, spaces) = domain.extents(stages).expect("grouping found common axes");
    let mut axes = Axes::new(rows, spaces, if scatters { 1 } else { MOST_UNROLLED_NODES / nodes.max(1) });
    let mut draft = Writer::write(stages, domain, stored, &axes);
    for _ in 1..MOST_DRAFTS {
        if !axes.refine(&draft.wishes) {
            break;
        }
        draft = Writer::write(stages, domain, stored, &axes);
    }
    let (kernel, mut launch) = finish::finish(draft, &axes, domain.is_flat(), buffer);
    launch.device = stages.walked(domain.members[0].stage).device;
    launch.name = name(stages, domain);
    (kernel, launch)
}

fn name(stages: &Stages, domain: &Domain) -> String {
    let mut names: Vec<&str> = Vec::new();
    for stage in domain.stages() {
        let name = stages.graph.nodes[stage].op.short_name().unwrap_or("copy").trim_matches('_');
        if !names.contains(&name) && names.len() < MOST_NAMED_OPERATORS {
            names.push(name);
        }
    }
    names.join("_")
}
