//! The few changes that would help most, ranked by the time that each stands for in one step.

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::costs::Cost;
use super::{GraphBreak, GraphReport, Line, Report, StepKind, dynamo};
use crate::format::{counted, time};

const MOST_ADVICE: usize = 5;
/// A recompile is paid for once, so it ranks as if it were spread over this many steps.
const STEPS_OF_A_RUN: f64 = 100.0;
/// A graph break also prevents fusion, which no measurement shows. It ranks as at least this share of the step.
const LEAST_SHARE_OF_BREAK: f64 = 0.02;
/// A library's matmul, convolution or attention is worth a word if it loses this share of the step, and half its time.
const LEAST_SHARE_OF_PRODUCT: f64 = 0.05;
/// After the slowest, any other library call is worth a word from this share of the kernels' time on.
const LEAST_SHARE_OF_CALL: f64 = 0.01;
/// Time outside the kernels is worth a word from this share of the step on.
const LEAST_SHARE_OF_HOST: f64 = 0.3;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    GraphBreak,
    Recompile,
    Fallback,
    LibraryCall,
    Host,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Advice {
    pub kind: Obstacle,
    /// Such as "graph break".
    pub title: String,
    pub line: Line,
    pub cause: String,
    pub remedy: String,
    /// About what it costs: in each step, or for a recompile in all.
    pub seconds: Option<f64>,
}

impl Advice {
    pub fn price(&self) -> Option<String> {
        let when = if self.kind == Obstacle::Recompile { "of compiling" } else { "a step" };
        self.seconds.map(|seconds| format!("{} {when}", time(seconds)))
    }

    fn weight(&self, step_seconds: f64) -> f64 {
        let seconds = self.seconds.unwrap_or(0.0);
        match self.kind {
            Obstacle::Recompile => seconds / STEPS_OF_A_RUN,
            Obstacle::GraphBreak | Obstacle::Fallback => seconds.max(LEAST_SHARE_OF_BREAK * step_seconds),
            Obstacle::LibraryCall | Obstacle::Host => seconds,
        }
    }
}

/// For a report that has all else.
pub fn advise(report: &Report) -> Vec<Advice> {
    let costs = report.costs();
    let in_kernels = costs.iter().map(|cost| cost.seconds).sum();
    let ours = report.timing.as_ref().map(|timing| timing.firesteel);
    let step_seconds = ours.map_or(in_kernels, |ours| ours.seconds);
    // Other processes disturb a whole step more often than one kernel, so the fastest step counts.
    let outside = ours.map(|ours| ours.waiting_seconds.unwrap_or(ours.fastest_seconds - in_kernels));

    let mut all = [fallbacks(report), graph_breaks(report)].concat();
    let explained: f64 = all.iter().filter_map(|advice| advice.seconds).sum();
    let rest = outside.map(|outside| outside - explained).filter(|&rest| rest >= LEAST_SHARE_OF_HOST * step_seconds);
    all.extend(rest.map(|seconds| host(report, seconds)));
    all.extend(recompiles(report));
    all.extend(library_calls(&costs, step_seconds));
    all.sort_by(|a, b| b.weight(step_seconds).total_cmp(&a.weight(step_seconds)));

    // The first of each kind has a place, however many of another outweigh it.
    let kinds: FxHashSet<_> = all.iter().map(|advice| advice.kind).collect();
    let (mut seen, mut spare) = (FxHashSet::default(), 0..MOST_ADVICE - kinds.len());
    all.retain(|advice| seen.insert(advice.kind) || spare.next().is_some());
    all
}

/// Each costs what the calls of its graph take outside our programs.
fn fallbacks(report: &Report) -> Vec<Advice> {
    let advise = |graph: &GraphReport| {
        let warning = graph.fallback.as_ref()?;
        let forwards = graph.programs.iter().filter(|program| program.role == "forward");
        let compiled: f64 = forwards.map(|program| program.seconds * program.calls as f64).sum();
        Some(Advice {
            kind: Obstacle::Fallback,
            title: "fallback to eager".to_owned(),
            line: dynamo::line_in(warning).or(graph.line.clone()),
            cause: first_line(warning),
            remedy: "Change what the cause names, or move it out of the compiled function".to_owned(),
            seconds: Some(graph.call_seconds - compiled).filter(|&seconds| seconds > 0.0),
        })
    };
    report.graphs.iter().filter_map(advise).collect()
}

/// They share the time between the graphs.
fn graph_breaks(report: &Report) -> Vec<Advice> {
    let between = report.timing.as_ref().and_then(|timing| timing.seconds_between_graphs);
    let advise = |ending: &GraphBreak| Advice {
        kind: Obstacle::GraphBreak,
        title: match &ending.skipped {
            Some(function) => format!("graph break that leaves {} to eager", dynamo::function_name(function)),
            None => "graph break".to_owned(),
        },
        line: ending.line.clone(),
        cause: first_line(&dynamo::break_cause(&ending.reason)),
        remedy: dynamo::break_remedy(&ending.reason).to_owned(),
        seconds: between.filter(|&seconds| seconds > 0.0).map(|seconds| seconds / report.graph_breaks.len() as f64),
    };
    report.graph_breaks.iter().filter(|ending| !dynamo::is_in_optimizer(&ending.line)).map(advise).collect()
}

fn host(report: &Report, seconds: f64) -> Advice {
    let is_on_gpu = report.timing.as_ref().is_some_and(|timing| timing.firesteel.waiting_seconds.is_some());
    let (title, cause, remedy) = if is_on_gpu {
        (
            "host-bound step",
            "The GPU finishes its kernels sooner than the host launches them",
            "Use a larger batch, compile the optimizer with the model, and keep item() and cpu() out of the step",
        )
    } else {
        (
            "time outside the kernels",
            "Python, guards, autograd and code that is not compiled take much of the step",
            "Use a larger batch, or compile a larger part of the program at once",
        )
    };
    Advice {
        kind: Obstacle::Host,
        title: title.to_owned(),
        line: None,
        cause: cause.to_owned(),
        remedy: remedy.to_owned(),
        seconds: Some(seconds),
    }
}

/// One for each function, with its last cause.
fn recompiles(report: &Report) -> Vec<Advice> {
    let mut functions = Vec::<Vec<&GraphReport>>::new();
    let mut positions = FxHashMap::default();
    for graph in report.graphs.iter().filter(|graph| !graph.recompile_reasons.is_empty()) {
        let at = *positions.entry((&graph.function, &graph.line)).or_insert(functions.len());
        functions.resize(positions.len(), Vec::new());
        functions[at].push(graph);
    }
    let advise = |graphs: Vec<&GraphReport>| {
        let last = graphs[graphs.len() - 1];
        let reason = &last.recompile_reasons[0];
        let ending = if last.reached_limit { " and then fell back to eager" } else { "" };
        // Dynamo's own time is known only for all graphs together.
        let dynamo = report.compile_seconds.dynamo * graphs.len() as f64 / report.graphs.len() as f64;
        Advice {
            kind: Obstacle::Recompile,
            title: format!("{} recompiled {}{ending}", last.function, counted(graphs.len(), "time")),
            line: dynamo::line_in(reason).or(last.line.clone()),
            cause: first_line(dynamo::failed_guard(reason)),
            remedy: dynamo::recompile_remedy(reason).to_owned(),
            seconds: Some(dynamo + graphs.iter().map(|graph| graph.compile_seconds).sum::<f64>()),
        }
    };
    functions.into_iter().map(advise).collect()
}

fn library_calls(costs: &[Cost], step_seconds: f64) -> Vec<Advice> {
    let (mut found, in_kernels) = (Vec::new(), costs.iter().map(|cost| cost.seconds).sum::<f64>());
    for cost in costs.iter().filter(|cost| cost.step.kind == StepKind::Library) {
        let lost = cost.seconds - cost.least_seconds;
        let remedy = match cost.step.flops {
            None if !found.is_empty() && cost.seconds < LEAST_SHARE_OF_CALL * in_kernels => continue,
            None => cost.step.remedy,
            Some(_) if lost < (LEAST_SHARE_OF_PRODUCT * step_seconds).max(cost.seconds / 2.0) => continue,
            Some(_) => "It runs at under half the machine's limit. Try larger sizes, multiples of 16, or another dtype",
        };
        let pass = if cost.role == "forward" { "" } else { " in the backward" };
        let count = if cost.count > 1 { format!(", {} times", cost.count) } else { String::new() };
        found.push(Advice {
            kind: Obstacle::LibraryCall,
            title: format!("library call {}{pass}{count}", cost.step.label()),
            line: cost.line.clone(),
            cause: cost.step.why.clone().unwrap_or_default(),
            remedy: remedy.to_owned(),
            seconds: Some(if cost.step.flops.is_some() { lost } else { cost.seconds }),
        });
    }
    found
}

fn first_line(text: &str) -> String {
    const LONGEST: usize = 200;
    text.trim().lines().next().unwrap_or_default().chars().take(LONGEST).collect()
}
