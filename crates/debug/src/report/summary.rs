//! A report as a dozen lines of text.

use std::collections::BTreeMap;
use std::fmt;

use super::{Line, ProgramReport, Report, StepKind, StepReport};
use crate::format::{counted, size, time};

const MOST_LISTED: usize = 5;
const LONGEST_REASON: usize = 200;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = self.capture_summary();
        if self.graphs.is_empty() {
            lines.push("  nothing was compiled: Dynamo has captured no operator on tensors".to_owned());
        } else {
            lines.push(self.compile_summary());
        }
        let programs = self.graphs.iter().flat_map(|graph| &graph.programs);
        let programs: Vec<_> = programs.filter(|program| program.calls > 0).collect();
        if !programs.is_empty() {
            let (forwards, backwards): (Vec<_>, Vec<_>) = programs.iter().partition(|it| it.role == "forward");
            lines.extend(pass_summary("forward", &forwards));
            lines.extend(pass_summary("backward", &backwards));
            lines.extend(slowest(&programs));
            lines.extend(self.memory_summary());
        }
        f.write_str(&lines.join("\n"))
    }
}

impl Report {
    fn capture_summary(&self) -> Vec<String> {
        let breaks = self.graph_breaks.iter().map(|found| format!("break at {}: {}", place(&found.line), found.reason));
        let (mut recompiles, mut fallbacks) = (Vec::new(), Vec::new());
        for graph in &self.graphs {
            let function = &graph.function;
            recompiles.extend(graph.recompile_reasons.first().map(|reason| format!("{function} recompiled: {reason}")));
            fallbacks.extend(graph.fallback.as_ref().map(|why| format!("{function}: {why}")));
        }
        let counts = [(self.graphs.len(), "graph"), (breaks.len(), "graph break"), (recompiles.len(), "recompile")];
        let counts = counts.map(|(count, noun)| counted(count, noun)).join(", ");
        let heading = format!("firesteel report for {}: {counts}", self.title);
        [vec![heading], listed(breaks.collect()), listed(recompiles), listed(fallbacks)].concat()
    }

    fn compile_summary(&self) -> String {
        let stages = self.compile_seconds.clone().stages().map(|(stage, seconds)| (stage, *seconds));
        let total = stages.iter().map(|(_, seconds)| seconds).sum();
        let timed = stages.iter().filter(|(_, seconds)| *seconds != 0.0);
        let timed: Vec<_> = timed.map(|(stage, seconds)| format!("{stage} {}", time(*seconds))).collect();
        format!("compile   {} ({})", time(total), timed.join(", "))
    }

    fn memory_summary(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let values = self.graphs.iter().flat_map(|graph| &graph.saved).filter(|value| !value.is_borrowed);
        let (saved, recomputed): (Vec<_>, Vec<_>) = values.partition(|value| value.is_saved);
        if !saved.is_empty() || !recomputed.is_empty() {
            let (bytes, tensors) = (size(saved.iter().map(|value| value.bytes).sum()), counted(saved.len(), "tensor"));
            lines.push(format!("saved     {bytes} in {tensors}; {} recomputed", recomputed.len()));
        }
        let eager = self.memory.eager.as_ref().map(|eager| format!(", and {} in eager", size(eager.peak)));
        lines.push(format!("memory    {} at the peak{}", size(self.memory.firesteel.peak), eager.unwrap_or_default()));
        lines
    }
}

/// The beginnings of the first few items.
fn listed(items: Vec<String>) -> Vec<String> {
    let beginning =
        |item: &str| item.lines().next().unwrap_or_default().chars().take(LONGEST_REASON).collect::<String>();
    let mut lines: Vec<_> = items.iter().take(MOST_LISTED).map(|item| format!("  {}", beginning(item))).collect();
    if items.len() > MOST_LISTED {
        lines.push(format!("  and {} more", items.len() - MOST_LISTED));
    }
    lines
}

fn place(line: &Line) -> String {
    match line {
        Some((file, number)) => format!("{}:{number}", file.rsplit('/').next().unwrap_or(file)),
        None => "an unknown line".to_owned(),
    }
}

fn pass_summary(name: &str, programs: &[&ProgramReport]) -> Option<String> {
    if programs.is_empty() {
        return None;
    }
    let count = |kind: StepKind| {
        let runs = |program: &&ProgramReport| program.calls * program.steps.iter().filter(|it| it.kind == kind).count();
        counted(programs.iter().map(runs).sum(), kind.names().1)
    };
    let seconds = programs.iter().map(|program| program.seconds * program.calls as f64).sum();
    let counts = [StepKind::Kernel, StepKind::Routine, StepKind::Library].map(count);
    Some(format!("{name:<9} {} in {}", time(seconds), counts.join(", ")))
}

impl StepKind {
    /// Short, and in full.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Kernel => ("kernel", "fused kernel"),
            Self::Routine => ("routine", "matrix routine"),
            Self::Library => ("library", "library call"),
        }
    }
}

/// The runs of the steps that have one role, name and line.
struct Group<'a> {
    first: &'a StepReport,
    count: usize,
    seconds: f64,
    seconds_at_limit: f64,
}

fn slowest(programs: &[&ProgramReport]) -> Vec<String> {
    let mut groups = BTreeMap::new();
    for program in programs {
        for step in &program.steps {
            let Some(seconds) = step.seconds.filter(|&seconds| seconds > 0.0) else { continue };
            let line = step.operators.iter().rev().find_map(|operator| operator.line.clone());
            let empty = Group { first: step, count: 0, seconds: 0.0, seconds_at_limit: 0.0 };
            let group = groups.entry((&program.role, &step.name, place(&line))).or_insert(empty);
            group.count += program.calls;
            group.seconds += seconds * program.calls as f64;
            group.seconds_at_limit += step.share_of_limit.unwrap_or(0.0) * seconds * program.calls as f64;
        }
    }
    let total: f64 = groups.values().map(|group| group.seconds).sum();
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));

    let mut lines = Vec::from_iter((!groups.is_empty()).then(|| "slowest".to_owned()));
    for ((role, name, place), Group { first, count, seconds, seconds_at_limit }) in groups.into_iter().take(MOST_LISTED)
    {
        let (percent, time, kind) = (100.0 * seconds / total, time(seconds), first.kind.names().0);
        let mut line = format!("  {percent:3.0}% {time:>8}  {count} x {name} ({kind}), {role} of {place}");
        if let Some(limit) = &first.limit {
            let percent = 100.0 * seconds_at_limit / seconds;
            let share = if percent < 0.5 { "under 1%".to_owned() } else { format!("{percent:.0}%") };
            line += &format!(", at {share} of the {limit} limit");
        }
        lines.push(line);
    }
    lines
}
