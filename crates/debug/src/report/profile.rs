//! Collects the graphs of a session, their programs and the timed runs of those, and makes a report of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;

use firesteel_autograd::Decision;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Buffer, Program};
use firesteel_ir::{Bindings, Region};
use firesteel_runtime::Performer;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::describe::{self, Plan};
use super::memory::{self, EagerMemory};
use super::timing::{Comparison, Scope, Timing, median};
use super::{CompileSeconds, Error, GraphReport, Host, Memory, ProgramReport, Report};
use super::{advice, costs, dynamo, kernel_code, roofline};

/// Later iterations run unwatched, but for the first few runs of anything new.
const TIMED_ITERATIONS: usize = 12;
const RUNS_OF_NEWCOMERS: usize = 3;
const RUNS_KEPT: usize = 32;
const CONTEXT_LINES: u32 = 6;

/// A program, and what it was made from.
pub struct Loaded {
    /// `forward`, `backward`, or another kind of backward.
    pub role: String,
    /// With its layouts chosen.
    pub graph: Graph,
    pub program: Program,
    /// For a forward, what it saves and what is recomputed.
    pub decisions: Vec<Decision>,
}

/// What one run of a program did.
pub struct Run {
    pub bindings: Bindings,
    /// One for each kernel and library call, in the order that they ran.
    pub steps: Vec<TimedStep>,
    /// Numbers that are equal for tensors in the same memory.
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

pub struct TimedStep {
    pub performer: Performer,
    pub buffers: Vec<Buffer>,
    pub seconds: f64,
}

impl Run {
    /// Equal for runs at the same sizes.
    fn sizes(&self) -> u64 {
        FxBuildHasher.hash_one((&self.bindings, self.steps.len()))
    }
}

/// Graphs and programs are known by the order in which they were added.
#[derive(Clone, Default)]
pub struct Profile {
    graphs: Vec<(GraphReport, Option<EagerMemory>)>,
    programs: Vec<Profiled>,
    compile_seconds: CompileSeconds,
    past: Vec<Iteration>,
    current: Iteration,
    has_stopped_timing: bool,
    is_paused: bool,
    /// By graph, how long its last calls took.
    call_seconds: Vec<VecDeque<f64>>,
    /// By graph, or of the whole function.
    comparisons: FxHashMap<Option<usize>, Comparison>,
}

#[derive(Clone)]
struct Profiled {
    graph: usize,
    loaded: Arc<Loaded>,
    runs: VecDeque<Arc<Run>>,
}

/// The calls of graphs in one step of training or inference, and the runs of their programs.
#[derive(Clone, Default)]
struct Iteration {
    calls: Vec<usize>,
    runs: Vec<(usize, Arc<Run>)>,
    has_backward: bool,
}

impl Profile {
    /// `graph` has what the front end knows. Its times and programs are filled in here.
    pub fn add_graph(&mut self, mut graph: GraphReport) -> usize {
        graph.function = dynamo::function_name(&graph.function);
        self.graphs.push((graph, None));
        self.call_seconds.push(VecDeque::new());
        self.graphs.len() - 1
    }

    pub fn add_program(&mut self, graph: usize, loaded: Loaded) -> usize {
        self.programs.push(Profiled { graph, loaded: Arc::new(loaded), runs: VecDeque::new() });
        self.programs.len() - 1
    }

    pub fn graph_count(&self) -> usize {
        self.graphs.len()
    }

    /// Dynamo's own time belongs to no graph.
    pub fn took(&mut self, graph: Option<usize>, stage: &str, seconds: f64) {
        if let Some(graph) = graph {
            self.graphs[graph].0.compile_seconds += seconds;
        }
        if let Some((_, total)) = self.compile_seconds.stages().into_iter().find(|(name, _)| *name == stage) {
            *total += seconds;
        }
    }

    pub fn fell_back(&mut self, graph: usize, why: String) {
        self.graphs[graph].0.fallback = Some(why);
    }

    pub fn measured_eager(&mut self, graph: usize, memory: EagerMemory) {
        self.graphs[graph].1 = Some(memory);
    }

    /// `comparison` is of one call of a graph, or of the whole function.
    pub fn compared(&mut self, graph: Option<usize>, comparison: Comparison) {
        self.comparisons.insert(graph, comparison);
    }

    /// While it is paused, programs run as they do without a report.
    pub fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
    }

    pub fn begin_iteration(&mut self) {
        self.has_stopped_timing = self.past.len() + 1 >= TIMED_ITERATIONS;
        if !self.has_stopped_timing && !self.current.calls.is_empty() {
            self.past.push(std::mem::take(&mut self.current));
        }
    }

    /// Notes a call of a graph. If it `may_begin` an iteration, it does so by coming again, unless it may be a layer
    /// that a step of training uses twice.
    pub fn calling(&mut self, graph: usize, may_begin: bool) {
        let awaits_backward = !self.current.has_backward && self.past.iter().any(|past| past.has_backward);
        let function = |graph: usize| (&self.graphs[graph].0.function, &self.graphs[graph].0.line);
        // After a backward, a function comes again also by another of its compiles.
        let is_same =
            |&other: &usize| other == graph || self.current.has_backward && function(other) == function(graph);
        if may_begin && !self.has_stopped_timing && !awaits_backward && self.current.calls.iter().any(is_same) {
            self.begin_iteration();
        }
        if !self.has_stopped_timing && !self.is_paused {
            self.current.calls.push(graph);
        }
    }

    pub fn called(&mut self, graph: usize, seconds: f64) {
        push_recent(&mut self.call_seconds[graph], seconds);
    }

    /// Whether the next run of a program is to be timed.
    pub fn wants_run(&self, program: usize) -> bool {
        !self.is_paused && (!self.has_stopped_timing || self.programs[program].runs.len() < RUNS_OF_NEWCOMERS)
    }

    pub fn ran(&mut self, program: usize, run: Arc<Run>) {
        let Profiled { loaded, runs, .. } = &mut self.programs[program];
        push_recent(runs, run.clone());
        if !self.has_stopped_timing {
            self.current.runs.push((program, run));
            self.current.has_backward |= loaded.role == "backward";
        }
    }

    /// Whether this iteration has had one.
    pub fn has_backward(&self) -> bool {
        self.current.has_backward
    }

    /// The last of those with the commonest calls, and one with a backward if there is any.
    ///
    /// An iteration that was found may have taken in what followed it, such as an evaluation.
    fn typical_iteration(&self) -> &Iteration {
        let all = || self.past.iter().chain([&self.current]);
        let merit = |it: &&Iteration| {
            let alike = all().filter(|other| other.has_backward == it.has_backward && other.calls == it.calls);
            (it.has_backward, alike.count())
        };
        all().max_by_key(merit).unwrap_or(&self.current)
    }

    /// Completes `report`, which has what the front end knows: the title, versions, threads and graph breaks.
    pub fn report(&self, mut report: Report, host: &dyn Host) -> Result<Report, Error> {
        let iteration = self.typical_iteration();
        let mut plans = Plans { profile: self, host, known: FxHashMap::default() };
        report.compile_seconds = self.compile_seconds.clone();
        report.graphs = self.graphs.iter().map(|(graph, _)| graph.clone()).collect();
        for (number, graph) in report.graphs.iter_mut().enumerate() {
            let calls = iteration.calls.iter().filter(|&&called| called == number).count();
            graph.call_seconds = median(self.call_seconds[number].clone().into()).unwrap_or(0.0) * calls as f64;
        }
        dynamo::move_recompile_limit(&mut report);
        let endings = report.graphs.iter_mut().flat_map(|graph| &mut graph.graph_break);
        endings.chain(&mut report.graph_breaks).for_each(|found| found.reason = dynamo::break_reason(&found.reason));
        for (number, profiled) in self.programs.iter().enumerate() {
            let in_iteration: Vec<_> = iteration.runs.iter().filter(|(program, _)| *program == number).collect();
            let Some(shown) = in_iteration.last().map(|(_, run)| run).or(profiled.runs.back()) else { continue };
            let graph = &mut report.graphs[profiled.graph];
            graph.programs.push(profiled.report(shown, plans.of(number, shown)?, in_iteration.len(), host)?);
            graph.saved.extend(describe::saved_values(&profiled.loaded.decisions, shown));
        }
        let programs = report.graphs.iter_mut().flat_map(|graph| &mut graph.programs);
        roofline::rate(programs.flat_map(|program| &mut program.steps).collect(), report.threads, host)?;
        report.memory = self.memory(iteration, &mut plans)?;
        report.timing = self.timing(iteration, &report.graphs);
        report.advice = advice::advise(&report);
        report.sources = sources(&report, host)?;
        Ok(report)
    }

    fn timing(&self, iteration: &Iteration, graphs: &[GraphReport]) -> Option<Timing> {
        let compile_seconds = self.compile_seconds.total();
        if let Some(whole) = self.comparisons.get(&None) {
            let backwards = graphs.iter().flat_map(|graph| &graph.programs).filter(|it| it.role != "forward");
            let in_backwards = backwards.map(|program| program.seconds * program.calls as f64).sum();
            let in_calls = graphs.iter().map(|graph| graph.call_seconds).sum();
            let seconds_between_graphs = whole.seconds_between_graphs(in_calls, in_backwards);
            let timing = Timing::of(Scope::Function, &[whole], usize::MAX, compile_seconds)?;
            return Some(Timing { seconds_between_graphs, ..timing });
        }
        let calls = iteration.calls.iter().map(|&graph| self.comparisons.get(&Some(graph)));
        let laps = if iteration.has_backward { 2 } else { 1 };
        Timing::of(Scope::Graphs, &calls.collect::<Option<Vec<_>>>()?, laps, compile_seconds)
    }

    fn memory(&self, iteration: &Iteration, plans: &mut Plans) -> Result<Memory, Error> {
        let mut runs = Vec::new();
        for (program, run) in &iteration.runs {
            runs.push((&**run, self.programs[*program].loaded.role == "forward", plans.of(*program, run)?));
        }
        let measured = iteration.calls.iter().map(|&graph| Some((graph, self.graphs[graph].1.as_ref()?)));
        let measured = measured.collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty());
        Ok(Memory {
            firesteel: memory::compiled_curve(&runs),
            eager: measured.map(|calls| memory::eager_curve(&calls, iteration.has_backward)),
        })
    }
}

fn push_recent<T>(recent: &mut VecDeque<T>, item: T) {
    if recent.len() == RUNS_KEPT {
        recent.pop_front();
    }
    recent.push_back(item);
}

/// Describes a program once for each set of sizes.
struct Plans<'a> {
    profile: &'a Profile,
    host: &'a dyn Host,
    known: FxHashMap<(usize, u64), Plan>,
}

impl Plans<'_> {
    fn of(&mut self, program: usize, run: &Run) -> Result<Plan, Error> {
        if let Some(plan) = self.known.get(&(program, run.sizes())) {
            return Ok(plan.clone());
        }
        let loaded = &self.profile.programs[program].loaded;
        let plan = describe::plan(&loaded.graph, &loaded.program, run, self.host)?;
        self.known.insert((program, run.sizes()), plan.clone());
        Ok(plan)
    }
}

impl Profiled {
    fn report(&self, shown: &Run, plan: Plan, calls: usize, host: &dyn Host) -> Result<ProgramReport, Error> {
        let (times, mut steps, mut kernels) = (self.median_times(shown), plan.steps, BTreeMap::new());
        for step in &mut steps {
            step.seconds = step.timed.map(|at| times[at]);
        }
        costs::find_repeats(&mut steps);
        for (number, (body, kernel)) in &plan.kernels {
            let program = body.as_ref().map_or(Ok(&self.loaded.program), Region::get)?;
            kernels.insert(number.to_string(), kernel_code(program, *kernel, host)?);
        }
        let seconds = times.iter().fold(0.0, |sum, time| sum + time);
        Ok(ProgramReport { role: self.loaded.role.clone(), calls, seconds, steps, kernels })
    }

    /// For each timed step, over the runs at the sizes of `shown`.
    fn median_times(&self, shown: &Run) -> Vec<f64> {
        let mut alike: Vec<&Run> = self.runs.iter().map(|run| &**run).collect();
        alike.retain(|run| run.sizes() == shown.sizes());
        match alike.len() {
            0 => alike.push(shown),
            1 => {}
            // The first run pays for fresh memory and cold caches.
            _ => _ = alike.remove(0),
        }
        (0..shown.steps.len())
            .filter_map(|at| median(alike.iter().map(|run| run.steps[at].seconds).collect()))
            .collect()
    }
}

fn sources(report: &Report, host: &dyn Host) -> Result<BTreeMap<String, Vec<(u32, String)>>, Error> {
    let breaks = report.graph_breaks.iter().map(|found| &found.line);
    let advice = report.advice.iter().map(|advice| &advice.line);
    let saved = report.graphs.iter().flat_map(|graph| &graph.saved).map(|value| &value.line);
    let steps = report.graphs.iter().flat_map(|graph| &graph.programs).flat_map(|program| &program.steps);
    let operators = steps.flat_map(|step| &step.operators).map(|operator| &operator.line);
    let mut mentioned = BTreeMap::<&str, BTreeSet<u32>>::new();
    for (file, line) in breaks.chain(advice).chain(saved).chain(operators).flatten() {
        mentioned.entry(file).or_default().insert(*line);
    }

    let mut sources = BTreeMap::new();
    for (file, lines) in mentioned {
        let texts = host.source(file)?;
        let around = |&line: &u32| line.saturating_sub(CONTEXT_LINES).max(1)..=line.saturating_add(CONTEXT_LINES);
        let context = lines.iter().flat_map(around).filter(|&line| line as usize <= texts.len());
        let shown: BTreeSet<u32> = context.chain(lines.iter().copied()).collect();
        let text = |line: u32| texts.get((line as usize).wrapping_sub(1)).map_or("", |text| text.trim_end());
        sources.insert(file.to_owned(), shown.into_iter().map(|line| (line, text(line).to_owned())).collect());
    }
    Ok(sources)
}
