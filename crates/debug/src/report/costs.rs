//! Where the time of a step goes. A model's layers repeat the same steps, which count together.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Line, Report, StepKind, StepReport};

/// Tells each step the first one that does the same: the same operators of the same lines, on tensors of the same types.
///
/// Steps are compared one by one, and not as runs, because fusion crosses the ends of layers and a backward may put
/// off a part of each.
pub fn find_repeats(steps: &mut [StepReport]) {
    let mut first = FxHashMap::default();
    let mut originals = Vec::new();
    for (at, step) in steps.iter().enumerate() {
        let computed = step.operators.iter().filter(|operator| !operator.is_view);
        let operators: Vec<_> = computed.map(|operator| (&operator.op, &operator.line)).collect();
        let key = (step.kind, &step.name, operators, &step.reads, &step.writes, step.seconds.is_some());
        originals.push(Some(*first.entry(key).or_insert(at)).filter(|&original| original != at));
    }
    steps.iter_mut().zip(originals).for_each(|(step, original)| step.same_as = original);
}

/// The runs of the steps that have one role, name and line.
#[derive(Serialize)]
pub struct Cost<'a> {
    /// The slowest of them, and the positions of its graph, its program and itself.
    #[serde(skip)]
    pub step: &'a StepReport,
    pub place: [usize; 3],
    pub role: &'a str,
    pub line: Line,
    pub count: usize,
    pub seconds: f64,
    /// What they would take at the limit that they are rated by.
    pub seconds_at_limit: f64,
    /// What they would take at the nearer of the two limits.
    #[serde(skip)]
    pub least_seconds: f64,
}

impl Report {
    /// The largest first.
    pub(super) fn costs(&self) -> Vec<Cost<'_>> {
        let (mut costs, mut positions) = (Vec::<Cost>::new(), FxHashMap::default());
        for (graph_at, graph) in self.graphs.iter().enumerate() {
            for (program_at, program) in graph.programs.iter().enumerate().filter(|(_, it)| it.calls > 0) {
                for (step_at, step) in program.steps.iter().enumerate() {
                    let Some(each) = step.seconds.filter(|&seconds| seconds > 0.0) else { continue };
                    let (role, line, place) = (&program.role[..], step.line(), [graph_at, program_at, step_at]);
                    let at = *positions.entry((role, &step.name, line.clone())).or_insert(costs.len());
                    if at == costs.len() {
                        let (seconds, seconds_at_limit, least_seconds) = Default::default();
                        costs.push(Cost {
                            step,
                            place,
                            role,
                            line,
                            count: 0,
                            seconds,
                            seconds_at_limit,
                            least_seconds,
                        });
                    }
                    let (cost, calls) = (&mut costs[at], program.calls as f64);
                    if step.seconds > cost.step.seconds {
                        (cost.step, cost.place) = (step, place);
                    }
                    cost.count += program.calls;
                    cost.seconds += each * calls;
                    cost.seconds_at_limit += step.share_of_limit.unwrap_or(0.0) * each * calls;
                    cost.least_seconds += step.least_seconds * calls;
                }
            }
        }
        costs.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        costs
    }
}

impl StepReport {
    /// That of its last operator that computes something, or else of its last.
    fn line(&self) -> Line {
        let placed = || self.operators.iter().rev().filter(|operator| operator.line.is_some());
        placed().find(|operator| !operator.is_view).or(placed().next())?.line.clone()
    }

    /// As a user would write it: `mm` for `aten.mm.default`.
    pub(super) fn label(&self) -> &str {
        if self.kind == StepKind::Kernel {
            return &self.name;
        }
        let name = self.name.strip_prefix("aten.").map_or(&self.name[..], |name| name.trim_start_matches('_'));
        let is_builtin = name.starts_with("firesteel.") && name.matches('.').count() == 1;
        name.rsplit_once('.').map_or(name, |(packet, last)| if is_builtin { last } else { packet })
    }
}
