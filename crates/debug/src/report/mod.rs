//! What was compiled, whether that helped, where the time and the memory of a training step go, and what to do next.
//!
//! A [`Profile`] collects programs and their timed runs, and makes a [`Report`] of them. That is plain data, whose
//! fields are the keys of its JSON. It prints as a summary, and can be made into a page.

mod advice;
mod code;
mod costs;
mod describe;
mod dynamo;
mod members;
mod memory;
mod page;
mod profile;
mod roofline;
mod summary;
mod timing;
mod work;

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use firesteel_target::Target;
use serde::{Deserialize, Serialize};

pub use self::advice::{Advice, Obstacle};
pub use self::code::kernel_code;
pub use self::memory::EagerMemory;
pub use self::profile::{Loaded, Profile, Run, TimedStep};
pub use self::timing::{Comparison, Scope, StepTime, Timing};
pub use self::work::type_of;

pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// What a report asks of the process in which the programs ran.
pub trait Host {
    /// What the programs were compiled for.
    fn target(&self) -> Result<Target, Error>;
    fn multiprocessors(&self, gpu: u8) -> Result<NonZeroU32, Error>;
    /// Bytes a second, for a copy that moves so many.
    fn copy_rate(&self, device: &str, bytes: i64, threads: usize) -> Result<f64, Error>;
    /// FLOPs a second, for a large matmul.
    fn matmul_rate(&self, device: &str, dtype: &str, threads: usize) -> Result<f64, Error>;
    /// The lines of a source file, or none if it cannot be read.
    fn source(&self, file: &str) -> Result<Vec<String>, Error>;
}

/// A file and a line in it.
pub type Line = Option<(String, u32)>;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub title: String,
    pub versions: BTreeMap<String, String>,
    pub threads: usize,
    /// `None` if no step could be timed.
    pub timing: Option<Timing>,
    /// What would help most comes first.
    pub advice: Vec<Advice>,
    pub compile_seconds: CompileSeconds,
    pub graph_breaks: Vec<GraphBreak>,
    pub graphs: Vec<GraphReport>,
    pub memory: Memory,
    /// By file, the lines that are mentioned and some around them, each with its number.
    pub sources: BTreeMap<String, Vec<(u32, String)>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CompileSeconds {
    dynamo: f64,
    record: f64,
    functionalize: f64,
    differentiate: f64,
    lower: f64,
    schedule: f64,
    emit: f64,
}

impl CompileSeconds {
    fn total(&self) -> f64 {
        self.clone().stages().iter().map(|(_, seconds)| **seconds).sum()
    }

    fn stages(&mut self) -> [(&'static str, &mut f64); 7] {
        [
            ("dynamo", &mut self.dynamo),
            ("record", &mut self.record),
            ("functionalize", &mut self.functionalize),
            ("differentiate", &mut self.differentiate),
            ("lower", &mut self.lower),
            ("schedule", &mut self.schedule),
            ("emit", &mut self.emit),
        ]
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GraphBreak {
    pub reason: String,
    pub line: Line,
    /// The function, if Dynamo could not resume and has left all of it to eager.
    pub skipped: Option<String>,
}

/// One of the graphs that the front end captured.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GraphReport {
    pub function: String,
    pub line: Line,
    pub operators: usize,
    /// What ended it, unless the function returned.
    pub graph_break: Option<GraphBreak>,
    pub recompile_reasons: Vec<String>,
    /// Whether Dynamo has refused to compile its function once more, and runs the further cases in eager.
    pub reached_limit: bool,
    /// Why it runs eager, if it does.
    pub fallback: Option<String>,
    pub compile_seconds: f64,
    /// What the host spends in its calls in one step, without their backwards.
    pub call_seconds: f64,
    pub programs: Vec<ProgramReport>,
    pub saved: Vec<SavedValue>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramReport {
    /// `forward`, or a kind of backward.
    pub role: String,
    /// How often it ran in the training step that is shown.
    pub calls: usize,
    pub seconds: f64,
    pub steps: Vec<StepReport>,
    /// By the `kernel` of the steps.
    pub kernels: BTreeMap<String, KernelCode>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepKind {
    Kernel,
    Routine,
    Library,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepReport {
    pub kind: StepKind,
    pub name: String,
    pub operators: Vec<OperatorReport>,
    /// Why it is not fused.
    pub why: Option<String>,
    pub kernel: Option<usize>,
    pub device: String,
    pub dtype: String,
    pub reads: Vec<String>,
    pub writes: Vec<String>,
    /// The steps whose results it reads.
    pub after: Vec<usize>,
    /// The first step that does the same, as in an earlier layer, unless it is that one.
    pub same_as: Option<usize>,
    pub bytes: i64,
    pub flops: Option<i64>,
    /// `None` for a kernel that ran as the epilogue of a matmul.
    pub seconds: Option<f64>,
    /// `memory` or `arithmetic`, whichever it is nearer to. A library's product is always rated by its arithmetic.
    pub limit: Option<String>,
    pub share_of_limit: Option<f64>,
    /// What its user can do about a library call.
    #[serde(skip)]
    remedy: &'static str,
    /// What it would take at the nearer of the two limits.
    #[serde(skip)]
    least_seconds: f64,
    #[serde(skip)]
    is_matmul: bool,
    /// Its position among the times of a run.
    #[serde(skip)]
    timed: Option<usize>,
    /// The bytes that the program holds while it runs, other than its inputs.
    #[serde(skip)]
    held: i64,
    /// The positions of the inputs whose memory is given up between this step and the next.
    #[serde(skip)]
    drops: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OperatorReport {
    pub op: String,
    pub line: Line,
    pub is_view: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct KernelCode {
    /// The text form of the kernel.
    pub loops: String,
    pub target: String,
    /// Assembly or CUDA C, if the target has either.
    pub code: Option<String>,
}

/// A value of the forward that the backward needs.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedValue {
    pub op: Option<String>,
    pub tensor: String,
    pub bytes: i64,
    pub line: Line,
    /// Otherwise it is recomputed.
    pub is_saved: bool,
    /// Whether it is the caller's own memory.
    pub is_borrowed: bool,
    pub reason: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Memory {
    pub firesteel: Curve,
    pub eager: Option<Curve>,
}

/// Bytes after each operator or kernel.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curve {
    pub forward: Vec<i64>,
    pub backward: Vec<i64>,
    pub peak: i64,
}
