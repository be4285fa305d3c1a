//! What each step of a program does and why, and what is saved for backward.

use std::collections::{BTreeMap, VecDeque};

use cranelift_entity::SecondaryMap;
use firesteel_autograd::{Decision, Reason};
use firesteel_ir::graph::Graph;
use firesteel_ir::program::{Buffer, Factor, Program, Step, View};
use firesteel_ir::{
    Bindings, BrokenIr, Call, Device, Effect, OpId, Outcome, Region, SourceLoc, TensorType, aten, builtin,
};
use firesteel_ops::Workload;
use rustc_hash::{FxHashMap, FxHashSet};

use super::members::Members;
use super::work::{self, Work, bytes, numbers, type_of};
use super::{Error, Host, Line, Run, SavedValue, StepKind, StepReport};

/// A program at the sizes of one run, without times. The steps of a body that it invokes stand in the place of the call.
#[derive(Clone, Default)]
pub struct Plan {
    pub steps: Vec<StepReport>,
    /// By the `kernel` of the steps: the body that has it, unless the program itself does, and its position there.
    pub kernels: BTreeMap<usize, (Option<Region>, usize)>,
    /// The bytes of each output.
    pub outputs: Vec<i64>,
}

/// `program` was made from `graph`, and `run` is one of its runs.
pub fn plan(graph: &Graph, program: &Program, run: &Run, host: &dyn Host) -> Result<Plan, Error> {
    let mut walk = Walk {
        bindings: &run.bindings,
        times: FxHashMap::default(),
        first_kernels: FxHashMap::default(),
        kernel_count: program.kernels.len(),
        plan: Plan::default(),
    };
    run.steps.iter().enumerate().for_each(|(at, step)| walk.times.entry(&step.buffers).or_default().push_back(at));
    let (members, memory) = (Members::of(graph, program, host)?, Memory::of(program));
    walk.follow(Frame { program, body: None, members, memory, writers: SecondaryMap::new() })?;
    let output = |view: &View| bytes(&program.buffers[view.buffer], &run.bindings);
    Ok(Plan { outputs: program.outputs.iter().map(output).collect(), ..walk.plan })
}

struct Walk<'a> {
    bindings: &'a Bindings,
    /// The positions among the run's times, by the buffers that identify a step.
    times: FxHashMap<&'a [Buffer], VecDeque<usize>>,
    /// The kernels of bodies are numbered after the program's own.
    first_kernels: FxHashMap<Region, usize>,
    kernel_count: usize,
    plan: Plan,
}

/// The program itself, or one call of a body.
struct Frame<'a> {
    program: &'a Program,
    body: Option<&'a Region>,
    members: Members,
    memory: Memory,
    /// The step that wrote each buffer last.
    writers: SecondaryMap<Buffer, Option<usize>>,
}

impl Walk<'_> {
    /// Adds the frame's steps, and gives the one that wrote each output.
    fn follow(&mut self, mut frame: Frame<'_>) -> Result<Vec<Option<usize>>, BrokenIr> {
        let program = frame.program;
        for step in &program.steps {
            let held = frame.memory.held;
            let dropped = frame.memory.follow(program, step, self.bindings).filter(|_| frame.body.is_none());
            self.plan.steps.last_mut().into_iter().for_each(|last| last.drops.extend(dropped));
            match step {
                Step::Call(call) if call.op == builtin::invoke => self.invoke(&mut frame, call, held)?,
                &Step::Reuse { from, to } => frame.writers[to] = frame.writers[from],
                _ => self.add(&mut frame, step, true),
            }
            // An epilogue is reported as a kernel after its routine.
            if let Step::Routine(routine) = step
                && let Some(epilogue) = &routine.epilogue
            {
                self.add(&mut frame, &Step::Launch(epilogue.clone()), false);
            }
        }
        Ok(program.outputs.iter().map(|output| frame.writers[output.buffer]).collect())
    }

    /// The caller has `held` so many bytes before the call.
    fn invoke(&mut self, caller: &mut Frame<'_>, call: &Call<View>, held: i64) -> Result<(), BrokenIr> {
        let body = call.regions().next().ok_or_else(|| BrokenIr("a call has lost its body".into()))?;
        let program: &Program = body.get()?;
        self.first_kernels.entry(body.clone()).or_insert_with(|| {
            self.kernel_count += program.kernels.len();
            self.kernel_count - program.kernels.len()
        });
        let mut writers = SecondaryMap::new();
        for (&input, operand) in program.inputs.iter().zip(call.operands()) {
            writers[input] = caller.writers[operand.buffer];
        }
        let members = caller.members.take(call.op.name()).body.as_deref().cloned().unwrap_or_default();
        let memory = Memory { held, ..Memory::of(program) };
        let written = self.follow(Frame { program, body: Some(body), members, memory, writers })?;
        call.tensor_results().zip(written).for_each(|(result, writer)| caller.writers[result.buffer] = writer);
        Ok(())
    }

    /// Reports `step`, if it computes something.
    fn add(&mut self, frame: &mut Frame<'_>, step: &Step, is_timed: bool) {
        let (program, bindings) = (frame.program, self.bindings);
        let whole = |&buffer: &Buffer| View { buffer, window: None };
        let of_call = |call: &Call<View>| {
            let reads: Vec<View> = call.operands().into_iter().cloned().collect();
            let key: Vec<Buffer> = call.tensor_results().map(|view| view.buffer).collect();
            let writes = call.tensor_results().chain(call.writes.iter().map(|&at| &reads[at])).cloned().collect();
            (call.op.to_string(), None, key, reads, writes, work::of_call(program, call, bindings))
        };
        let (name, kernel, key, reads, writes, Work { bytes, flops, is_matmul }) = match step {
            Step::Launch(launch) => {
                let kernel = &program.kernels[launch.kernel];
                let views = |mut slots: Vec<usize>| {
                    slots.sort_unstable();
                    slots.dedup();
                    slots.iter().map(|&slot| whole(&launch.buffers[slot])).collect::<Vec<_>>()
                };
                let reads = views(kernel.loads().map(|address| address.buffer).collect());
                let writes = views(kernel.stores().map(|(address, _)| address.buffer).collect());
                let work = work::of_kernel(program, launch, bindings);
                let number = frame.body.map_or(0, |body| self.first_kernels[body]) + launch.kernel;
                self.plan.kernels.insert(number, (frame.body.cloned(), launch.kernel));
                (launch.name.clone(), Some(number), launch.buffers.clone(), reads, writes, work)
            }
            Step::Routine(routine) => {
                let (name, kernel, key, mut reads, writes, mut work) = of_call(&routine.structured.call);
                if let Some(launch) = &routine.prologue {
                    // The factor that it computes is never in memory.
                    let factor = Factor::computed_by(&program.kernels[launch.kernel], launch);
                    reads.retain(|view| Some(view.buffer) != factor);
                    reads.extend(launch.buffers.iter().filter(|&&buffer| Some(buffer) != factor).map(whole));
                    let views = reads.iter().cloned().chain(routine.structured.call.tensor_results().cloned());
                    work.bytes = views.map(|view| work::bytes(&type_of(program, &view), bindings)).sum();
                }
                (name, kernel, key, reads, writes, work)
            }
            Step::Call(call) | Step::Start { call, .. } => of_call(call),
            _ => return,
        };
        let timed = self.times.get_mut(&key[..]).filter(|_| is_timed).and_then(VecDeque::pop_front);
        let mut remedy = "";
        let (kind, why) = match step {
            Step::Call(call) if call.has_regions() => (StepKind::Routine, Some(what_bodies_run(call))),
            Step::Call(call) | Step::Start { call, .. } => {
                let why;
                (why, remedy) = why_library(program, call);
                (StepKind::Library, Some(why))
            }
            Step::Routine(_) => {
                (StepKind::Routine, Some("it stays whole, and runs on firesteel's own routine".to_owned()))
            }
            _ => (StepKind::Kernel, None),
        };
        let mut after: Vec<_> = reads.iter().chain(&writes).filter_map(|view| frame.writers[view.buffer]).collect();
        after.sort_unstable();
        after.dedup();
        writes.iter().for_each(|view| frame.writers[view.buffer] = Some(self.plan.steps.len()));
        let operators = frame.members.take(&name).operators;
        let types = |views: &[View]| views.iter().map(|view| spell(&type_of(program, view), bindings)).collect();
        let main = writes.first().or(reads.first()).map(|view| &program.buffers[view.buffer]);
        let device = match step {
            // A kernel that only checks positions reads and writes nothing.
            Step::Launch(launch) => launch.device,
            _ => main.map_or(Device::Cpu, |ty| ty.device),
        };
        self.plan.steps.push(StepReport {
            kind,
            name,
            operators,
            why,
            kernel,
            device: device.to_string(),
            dtype: main.map_or(String::new(), |ty| ty.dtype.to_string()),
            reads: types(&reads),
            writes: types(&writes),
            after,
            same_as: None,
            bytes,
            flops,
            seconds: None,
            limit: None,
            share_of_limit: None,
            remedy,
            least_seconds: 0.0,
            is_matmul,
            timed,
            held: frame.memory.held,
            drops: Vec::new(),
        });
    }
}

fn what_bodies_run(call: &Call<View>) -> String {
    let (mut bodies, mut ours, mut library): (Vec<&Program>, _, _) = (Vec::new(), 0, Vec::new());
    bodies.extend(call.regions().filter_map(|region| region.get::<Program>().ok()));
    while let Some(body) = bodies.pop() {
        bodies.extend(body.bodies());
        for step in &body.steps {
            match step {
                Step::Launch(_) | Step::Routine(_) => ours += 1,
                Step::Call(call) | Step::Start { call, .. } if !call.has_regions() => library.push(call.op.name()),
                _ => {}
            }
        }
    }
    let library = if library.is_empty() { "none".into() } else { library.join(", ") };
    format!("it runs its bodies inside the program; kernels and routines in them: {ours}; library calls: {library}")
}

/// Also what the user can do about it.
fn why_library(program: &Program, call: &Call<View>) -> (String, &'static str) {
    let types = || call.operands().into_iter().chain(call.tensor_results()).map(|view| &program.buffers[view.buffer]);
    let facts = firesteel_ops::facts(call.op);
    let stays_whole = !matches!(facts.workload, Workload::Unknown | Workload::Pooling | Workload::Streaming);
    let reads_data = call.results.iter().any(|result| matches!(result, Outcome::Symbol(_)));

    let remedy = if call.op.is_collective() {
        "Send less, or give the program other work to do before it uses the result"
    } else if !call.op.is_aten() {
        "If it is only arithmetic on tensors, call it as a plain function, so that it can be fused"
    } else if facts.is_random {
        "It has to give eager's numbers, so only drawing fewer of them is quicker"
    } else if reads_data {
        "Keep the number in a tensor, or the size independent of the data"
    } else {
        "Nothing fuses across it. If other operators give the same result, write it with those"
    };
    let why = match types().next().map(|ty| ty.device) {
        _ if !call.op.is_aten() => "it is a custom operator or a collective, which only PyTorch can run".into(),
        _ if types().any(|ty| ty.opaque) => "kernels cannot read sparse tensors".into(),
        _ if types().any(|ty| ty.dtype.is_foreign()) => {
            "firesteel has no kernel for this operator on complex numbers or rare dtypes".into()
        }
        Some(device) if stays_whole => {
            format!("it stays whole, and PyTorch's kernel is preferred for this dtype and layout on {device}")
        }
        _ if matches!(
            call.op,
            aten::_assert_async | aten::_assert_async::msg | aten::_assert_scalar | aten::_assert_tensor_metadata
        ) =>
        {
            "it checks a condition on the host".into()
        }
        _ if reads_data => "it hands a number to the host".into(),
        _ if call.effect == Effect::Ordered && facts.is_random => "it draws from eager's random stream".into(),
        _ if call.effect == Effect::Ordered => "its sizes depend on data, or it must run in program order".into(),
        Some(device) if types().any(|ty| ty.device != device) => "it moves data between devices".into(),
        _ if firesteel_ops::has_kernel(call.op) => {
            "firesteel's rule for this operator does not cover these arguments".into()
        }
        _ => "firesteel has no kernel for this operator".into(),
    };
    (why, remedy)
}

/// What a program holds, step by step.
struct Memory {
    held: i64,
    /// For a buffer in the memory of an input, the position of that input.
    inputs: SecondaryMap<Buffer, Option<usize>>,
}

impl Memory {
    fn of(program: &Program) -> Self {
        let mut inputs = SecondaryMap::new();
        program.inputs.iter().enumerate().for_each(|(at, &input)| inputs[input] = Some(at));
        Self { held: 0, inputs }
    }

    /// Gives the position of the input that the step lets go, if it does.
    fn follow(&mut self, program: &Program, step: &Step, bindings: &Bindings) -> Option<usize> {
        let size = |buffer: Buffer| bytes(&program.buffers[buffer], bindings);
        match step {
            Step::Allocate(buffer) => self.held += size(*buffer),
            Step::Call(call) | Step::Start { call, .. } => {
                self.held += call.tensor_results().map(|view| size(view.buffer)).sum::<i64>()
            }
            Step::Reuse { from, to } => self.inputs[*to] = self.inputs[*from],
            Step::Release(buffer) if self.inputs[*buffer].is_some() => return self.inputs[*buffer],
            Step::Release(buffer) => self.held -= size(*buffer),
            Step::Launch(_) | Step::Routine(_) | Step::Batch(_) | Step::Wait(_) => {}
        }
        None
    }
}

/// `run` is a run of the forward, and gives the sizes. Views are left out.
pub fn saved_values(decisions: &[Decision], run: &Run) -> Vec<SavedValue> {
    let mut slots = FxHashSet::default();
    let listed = decisions.iter().filter(|decision| decision.reason != Reason::View);
    let distinct = listed.filter(|decision| decision.slot.is_none_or(|slot| slots.insert(slot)));
    let facts = |Decision { op, ty, loc, reason, .. }: &Decision| SavedValue {
        op: op.map(OpId::name).map(str::to_owned),
        tensor: spell(ty, &run.bindings),
        bytes: bytes(ty, &run.bindings),
        line: line_of(loc),
        is_saved: reason.is_saved(),
        is_borrowed: *reason == Reason::Borrowed,
        reason: reason.to_string(),
    };
    distinct.map(facts).collect()
}

fn spell(ty: &TensorType, bindings: &Bindings) -> String {
    format!("{}{:?}", ty.dtype, numbers(&ty.sizes, bindings))
}

pub fn line_of(loc: &SourceLoc) -> Line {
    loc.0.as_deref().filter(|line| line.line > 0).map(|line| (line.file.clone(), line.line))
}
