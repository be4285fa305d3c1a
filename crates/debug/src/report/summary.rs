//! A report as a screen of text: whether compiling helped, where the time goes, and what to do next.

use std::fmt;

use super::costs::Cost;
use super::timing::{Scope, StepTime};
use super::{Line, ProgramReport, Report, StepKind};
use crate::format::{counted, printable, size, time};

pub const MOST_COSTS: usize = 5;

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recompiles = self.graphs.iter().filter(|graph| !graph.recompile_reasons.is_empty()).count();
        let counts =
            [(self.graphs.len(), "graph"), (self.graph_breaks.len(), "graph break"), (recompiles, "recompile")];
        let counts = counts.map(|(count, noun)| counted(count, noun)).join(", ");
        let mut lines = vec![format!("firesteel report for {}: {counts}", self.title)];
        lines.extend(self.timing_summary());
        let programs = self.graphs.iter().flat_map(|graph| &graph.programs);
        let programs: Vec<_> = programs.filter(|program| program.calls > 0).collect();
        if !programs.is_empty() {
            let (forwards, backwards): (Vec<_>, Vec<_>) = programs.iter().partition(|it| it.role == "forward");
            lines.extend(slowest(&self.costs()));
            lines.extend(pass_summary("forward", &forwards));
            lines.extend(pass_summary("backward", &backwards));
            lines.extend(self.memory_summary());
        }
        if self.graphs.is_empty() {
            lines.push("  nothing was compiled: Dynamo has captured no operator on tensors".to_owned());
        } else {
            lines.push(self.compile_summary());
        }
        lines.extend(self.advice_summary());
        f.write_str(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
    }
}

impl Report {
    fn timing_summary(&self) -> Vec<String> {
        let Some(timing) = &self.timing else { return Vec::new() };
        let scope = if timing.scope == Scope::Graphs { " in the graphs" } else { "" };
        let eager = timing.eager.map(|eager| format!(", and {} in eager", time(eager.seconds))).unwrap_or_default();
        let mut lines =
            vec![format!("step      {}{scope}{eager}: {}", time(timing.firesteel.seconds), timing.verdict())];
        lines.extend(timing.repayment(self.compile_seconds.total()).map(|repayment| format!("          {repayment}")));
        let split = |it: StepTime| Some((time(it.device_seconds?), time(it.waiting_seconds?)));
        if let Some((busy, waiting)) = split(timing.firesteel) {
            let eager = timing.eager.and_then(split).map(|(busy, waiting)| format!("; in eager {busy} and {waiting}"));
            let eager = eager.unwrap_or_default();
            lines.push(format!("GPU       {busy} on the device and {waiting} waiting for the host{eager}"));
        }
        lines
    }

    fn compile_summary(&self) -> String {
        let stages = self.compile_seconds.clone().stages().map(|(stage, seconds)| (stage, *seconds));
        let timed = stages.iter().filter(|(_, seconds)| *seconds != 0.0);
        let timed: Vec<_> = timed.map(|(stage, seconds)| format!("{stage} {}", time(*seconds))).collect();
        format!("compile   {} ({})", time(self.compile_seconds.total()), timed.join(", "))
    }

    fn memory_summary(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let in_step = self.graphs.iter().filter(|graph| graph.programs.iter().any(|program| program.calls > 0));
        let values = in_step.flat_map(|graph| &graph.saved).filter(|value| !value.is_borrowed);
        let (saved, recomputed): (Vec<_>, Vec<_>) = values.partition(|value| value.is_saved);
        if !saved.is_empty() || !recomputed.is_empty() {
            let (bytes, tensors) = (size(saved.iter().map(|value| value.bytes).sum()), counted(saved.len(), "tensor"));
            lines.push(format!("saved     {bytes} in {tensors}; {} recomputed", recomputed.len()));
        }
        let eager = self.memory.eager.as_ref().map(|eager| format!(", and {} in eager", size(eager.peak)));
        lines.push(format!("memory    {} at the peak{}", size(self.memory.firesteel.peak), eager.unwrap_or_default()));
        lines
    }

    fn advice_summary(&self) -> Vec<String> {
        if self.advice.is_empty() {
            let all_is_well =
                "nothing to fix: no avoidable graph break, and no recompile, fallback or slow library call";
            return Vec::from_iter((!self.graphs.is_empty()).then(|| all_is_well.to_owned()));
        }
        let mut lines = vec!["what would help most".to_owned()];
        for (rank, advice) in (1..).zip(&self.advice) {
            let at = if advice.line.is_some() { format!(" at {}", place(&advice.line)) } else { String::new() };
            let price = advice.price().map(|price| format!(" (about {price})")).unwrap_or_default();
            lines.push(format!("  {rank}. {}{at}{price}: {}", advice.title, advice.cause));
            lines.push(format!("     {}", advice.remedy));
        }
        lines
    }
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

fn slowest(costs: &[Cost]) -> Vec<String> {
    let total: f64 = costs.iter().map(|cost| cost.seconds).sum();
    let mut lines = Vec::from_iter((!costs.is_empty()).then(|| "slowest".to_owned()));
    for Cost { step, role, line, count, seconds, seconds_at_limit, .. } in costs.iter().take(MOST_COSTS) {
        let (percent, time, kind) = (100.0 * seconds / total, time(*seconds), step.kind.names().0);
        let mut text =
            format!("  {percent:3.0}% {time:>8}  {count} x {} ({kind}), {role} of {}", step.label(), place(line));
        if let Some(limit) = &step.limit {
            let percent = 100.0 * seconds_at_limit / seconds;
            let share = if percent < 0.5 { "under 1%".to_owned() } else { format!("{percent:.0}%") };
            text += &format!(", at {share} of the {limit} limit");
        }
        lines.push(text);
    }
    lines
}
