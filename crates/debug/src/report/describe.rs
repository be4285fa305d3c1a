//! What each step of a program does and why, and what is saved for backward.

use std::collections::VecDeque;
use std::sync::Arc;

use cranelift_entity::SecondaryMap;
use firesteel_autograd::{Decision, Reason};
use firesteel_ir::graph::{Graph, NodeId};
use firesteel_ir::program::{Buffer, Program, Step, View};
use firesteel_ir::{Bindings, Call, Device, Effect, OpId, Outcome, SourceLine, SourceLoc, TensorType, aten, builtin};
use firesteel_ops::Workload;
use rustc_hash::{FxHashMap, FxHashSet};

use super::work::{self, Work, bytes, numbers, type_of};
use super::{Error, Host, Line, OperatorReport, Run, SavedValue, StepKind, StepReport};

/// A program at the sizes of one run, without times.
#[derive(Clone)]
pub struct Plan {
    pub steps: Vec<StepReport>,
    /// The bytes of each output.
    pub outputs: Vec<i64>,
}

/// `program` was made from `graph`, and `run` is one of its runs.
pub fn plan(graph: &Graph, program: &Program, run: &Run, host: &dyn Host) -> Result<Plan, Error> {
    let bindings = &run.bindings;
    let mut members = members(graph, program, host)?;
    let mut times = FxHashMap::<&[Buffer], VecDeque<usize>>::default();
    run.steps.iter().enumerate().for_each(|(at, step)| times.entry(&step.buffers).or_default().push_back(at));
    let mut memory = Memory::of(program);
    let mut writers = SecondaryMap::<Buffer, Option<usize>>::new();
    let mut steps: Vec<StepReport> = Vec::new();
    // An epilogue is reported as a kernel after its routine.
    let epilogue =
        |step: &Step| if let Step::Routine(it) = step { it.epilogue.clone().map(Step::Launch) } else { None };
    for step in &Vec::from_iter(program.steps.iter().flat_map(|step| [Some(step.clone()), epilogue(step)]).flatten()) {
        let dropped = memory.follow(program, step, bindings);
        steps.last_mut().into_iter().for_each(|last| last.drops.extend(dropped));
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
                (launch.name.clone(), Some(launch.kernel), launch.buffers.clone(), reads, writes, work)
            }
            Step::Routine(routine) => of_call(&routine.structured.call),
            Step::Call(call) | Step::Start { call, .. } => of_call(call),
            &Step::Reuse { from, to } => {
                writers[to] = writers[from];
                continue;
            }
            Step::Allocate(_) | Step::Release(_) | Step::Batch(_) | Step::Wait(_) => continue,
        };
        let timed = times.get_mut(&key[..]).and_then(VecDeque::pop_front);
        let (kind, why) = match step {
            Step::Call(call) if call.has_regions() => (StepKind::Routine, Some(what_bodies_run(call))),
            Step::Call(call) | Step::Start { call, .. } => (StepKind::Library, Some(why_library(program, call))),
            Step::Routine(_) => {
                (StepKind::Routine, Some("it stays whole, and runs on firesteel's own routine".to_owned()))
            }
            _ => (StepKind::Kernel, None),
        };
        let mut after: Vec<_> = reads.iter().chain(&writes).filter_map(|view| writers[view.buffer]).collect();
        after.sort_unstable();
        after.dedup();
        writes.iter().for_each(|view| writers[view.buffer] = Some(steps.len()));
        let nodes = members.get_mut(&name).and_then(VecDeque::pop_front).unwrap_or_default();
        let types = |views: &[View]| views.iter().map(|view| spell(&type_of(program, view), bindings)).collect();
        let main = writes.first().or(reads.first()).map(|view| &program.buffers[view.buffer]);
        let device = match step {
            // A kernel that only checks positions reads and writes nothing.
            Step::Launch(launch) => launch.device,
            _ => main.map_or(Device::Cpu, |ty| ty.device),
        };
        steps.push(StepReport {
            kind,
            name,
            operators: nodes.into_iter().map(|node| operator_report(graph, node)).collect(),
            why,
            kernel,
            device: device.to_string(),
            dtype: main.map_or(String::new(), |ty| ty.dtype.to_string()),
            reads: types(&reads),
            writes: types(&writes),
            after,
            bytes,
            flops,
            seconds: None,
            limit: None,
            share_of_limit: None,
            is_matmul,
            timed,
            held: memory.held,
            drops: Vec::new(),
        });
    }
    let output = |view: &View| bytes(&program.buffers[view.buffer], bindings);
    Ok(Plan { steps, outputs: program.outputs.iter().map(output).collect() })
}

/// The nodes that each kernel and call of `graph` computes, by its name: launches on a GPU may run in another order.
///
/// The graph is scheduled again with a source line of its own for each node. Lines are told apart by their addresses
/// and still compare as before, so the schedule comes out the same.
fn members(
    graph: &Graph,
    program: &Program,
    host: &dyn Host,
) -> Result<FxHashMap<String, VecDeque<Vec<NodeId>>>, Error> {
    let (mut tagged, mut nodes) = (graph.clone(), FxHashMap::default());
    for (id, node) in &mut tagged.nodes {
        let (file, line) = line_of(&node.call.loc).unwrap_or_default();
        let tag = Arc::new(SourceLine { file, line, function: String::new(), code: String::new() });
        nodes.insert(Arc::as_ptr(&tag), id);
        node.call.loc = SourceLoc(Some(tag));
    }
    let fuses_dropout =
        program.steps.iter().any(|step| matches!(step, Step::Call(call) if call.op == builtin::reserve_draws));
    let target = host.target()?.with_fused_dropout(fuses_dropout);
    let primitives = firesteel_rewrite::lower(&tagged, &target)?;
    let mut members = FxHashMap::<String, VecDeque<_>>::default();
    for (name, locs) in firesteel_schedule::sources(&primitives, &target) {
        let mut found: Vec<_> =
            locs.iter().filter_map(|loc| nodes.get(&Arc::as_ptr(loc.0.as_ref()?))).copied().collect();
        found.sort();
        found.dedup();
        members.entry(name).or_default().push_back(found);
    }
    Ok(members)
}

fn operator_report(graph: &Graph, node: NodeId) -> OperatorReport {
    let call = &graph.nodes[node].call;
    let is_view = firesteel_ops::cost(graph, node) == firesteel_ops::Cost::View;
    OperatorReport { op: call.op.to_string(), line: line_of(&call.loc), is_view }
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

fn why_library(program: &Program, call: &Call<View>) -> String {
    let types = || call.operands().into_iter().chain(call.tensor_results()).map(|view| &program.buffers[view.buffer]);
    let facts = firesteel_ops::facts(call.op);
    let stays_whole = !matches!(facts.workload, Workload::Unknown | Workload::Pooling | Workload::Streaming);
    let reads_data = call.results.iter().any(|result| matches!(result, Outcome::Symbol(_)));

    match types().next().map(|ty| ty.device) {
        _ if !call.op.is_aten() => "it is a custom operator or a collective, which only PyTorch can run".into(),
        _ if types().any(|ty| ty.opaque) => "kernels cannot read sparse tensors".into(),
        _ if types().any(|ty| ty.dtype.is_foreign()) => {
            "kernels have no arithmetic for complex numbers and rare dtypes".into()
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
    }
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

fn line_of(loc: &SourceLoc) -> Line {
    loc.0.as_deref().filter(|line| line.line > 0).map(|line| (line.file.clone(), line.line))
}
