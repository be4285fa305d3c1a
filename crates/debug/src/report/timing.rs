//! Whether compiling helped: the time of a step in eager and compiled, and how many steps repay the compile.

use serde::{Deserialize, Serialize};

use crate::format::time;

/// A smaller gain is within the spread of such short measurements.
const LEAST_GAIN: f64 = 0.03;

/// What a stopwatch saw of one way to run a step. A run has a lap for its forward, and then one for any backward.
#[derive(Clone, Default, Deserialize)]
pub struct Samples {
    /// By run and lap, in seconds.
    pub runs: Vec<Vec<f64>>,
    /// By lap of one more run, when each of the GPU's kernels and copies began and ended, in microseconds.
    pub device_work: Vec<Vec<(f64, f64)>>,
}

/// The same work, run both ways.
#[derive(Clone, Deserialize)]
pub struct Comparison {
    pub firesteel: Samples,
    pub eager: Samples,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// A whole call and its backward, with Python.
    Function,
    /// The calls of graphs in one step of a script, without what lies between them.
    Graphs,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Timing {
    pub scope: Scope,
    pub firesteel: StepTime,
    /// `None` if eager could not run it.
    pub eager: Option<StepTime>,
    pub speedup: Option<f64>,
    /// `None` if no number of steps does.
    pub steps_to_repay: Option<u64>,
    /// What a whole function spends in Python and eager operators, outside its graphs and their backwards.
    pub seconds_between_graphs: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepTime {
    /// The median of the runs, and the least.
    pub seconds: f64,
    pub fastest_seconds: f64,
    /// For how much of that a GPU had work, and for how much it waited for the host.
    pub device_seconds: Option<f64>,
    pub waiting_seconds: Option<f64>,
}

impl Comparison {
    /// Of a whole function, whose calls of graphs take `in_calls` and whose compiled backwards take `in_backwards`.
    pub fn seconds_between_graphs(&self, in_calls: f64, in_backwards: f64) -> Option<f64> {
        let call = StepTime::of([&self.firesteel].into_iter(), 1)?;
        let has_own_backward = self.firesteel.runs.iter().all(|laps| laps.len() == 1);
        let between = call.seconds - in_calls - if has_own_backward { in_backwards } else { 0.0 };
        // A call of a graph returns before a GPU has done its work.
        Some(between.min(call.waiting_seconds.unwrap_or(between)).max(0.0))
    }
}

impl Timing {
    /// Of a step that consists of the first `laps` of each of these `parts`.
    pub fn of(scope: Scope, parts: &[&Comparison], laps: usize, compile_seconds: f64) -> Option<Self> {
        let firesteel = StepTime::of(parts.iter().map(|part| &part.firesteel), laps)?;
        let eager = StepTime::of(parts.iter().map(|part| &part.eager), laps);
        let slower = eager.filter(|eager| firesteel.seconds < (1.0 - LEAST_GAIN) * eager.seconds);
        Some(Self {
            scope,
            seconds_between_graphs: None,
            firesteel,
            eager,
            speedup: eager.map(|eager| eager.seconds / firesteel.seconds),
            steps_to_repay: slower.map(|eager| (compile_seconds / (eager.seconds - firesteel.seconds)).ceil() as u64),
        })
    }

    /// Ours against eager, in a few words.
    pub fn verdict(&self) -> String {
        let times = |ratio: f64| format!("{ratio:.*}x", if ratio < 1.2 { 2 } else { 1 });
        match (self.speedup, self.steps_to_repay) {
            (None, _) => "eager could not be timed".to_owned(),
            (Some(speedup), Some(_)) => format!("{} as fast as eager", times(speedup)),
            (Some(speedup), None) if speedup > 1.0 - LEAST_GAIN => "about as fast as eager".to_owned(),
            (Some(speedup), None) => format!("{} as slow as eager", times(1.0 / speedup)),
        }
    }

    pub fn repayment(&self, compile_seconds: f64) -> Option<String> {
        let compile = time(compile_seconds);
        self.eager.map(|_| match self.steps_to_repay {
            Some(0 | 1) => format!("one step repays the compile of {compile}"),
            Some(steps) => format!("{} steps repay the compile of {compile}", rounded_up(steps)),
            None => format!("no number of steps repays the compile of {compile}"),
        })
    }
}

/// To two significant digits.
fn rounded_up(count: u64) -> u64 {
    count.checked_next_multiple_of(10u64.pow(count.ilog10().saturating_sub(1))).unwrap_or(count)
}

impl StepTime {
    fn of<'a>(parts: impl Iterator<Item = &'a Samples>, laps: usize) -> Option<Self> {
        let (mut seconds, mut fastest_seconds, mut busy) = (0.0, 0.0, 0.0);
        for part in parts {
            // The first runs find cold caches, and on a GPU they record what later ones replay.
            let warm = part.runs.iter().skip((part.runs.len() + 1) / 3);
            let times: Vec<f64> = warm.map(|run| run.iter().take(laps).sum()).collect();
            fastest_seconds += times.iter().copied().reduce(f64::min)?;
            seconds += median(times)?;
            busy += part.device_work.iter().take(laps).map(|work| covered(work) * 1e-6).sum::<f64>();
        }
        // Kernels take a little longer while they are traced.
        let device_seconds = (busy > 0.0).then(|| busy.min(seconds));
        let waiting_seconds = device_seconds.map(|busy| seconds - busy);
        (seconds > 0.0).then_some(Self { seconds, fastest_seconds, device_seconds, waiting_seconds })
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values[values.len().checked_sub(1)? / 2] + values[values.len() / 2]) / 2.0)
}

/// The length of the union of intervals. Kernels on several streams overlap.
fn covered(intervals: &[(f64, f64)]) -> f64 {
    let mut intervals = intervals.to_vec();
    intervals.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (mut length, mut reached) = (0.0, f64::NEG_INFINITY);
    for (start, end) in intervals {
        length += (end - start.max(reached)).max(0.0);
        reached = reached.max(end);
    }
    length
}
