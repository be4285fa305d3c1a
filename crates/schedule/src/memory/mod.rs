//! Gives a schedule's buffers memory: a result takes over that of an operand that dies with it where that is safe,
//! and everything is released after its last use. Nothing here is trusted: [`crate::check`] proves each plan.

mod accumulate;
mod arena;

pub use accumulate::accumulate_in_place;
pub use arena::place_in_arena;
use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::kernel::{self, Action, Address, Axis, Inst, Int, Kernel, Op, Write};
use firesteel_ir::program::{Buffer, Launch, Param, Program, Routine, Step, Stream, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{Arg, Call, Commit, DType, Effect, SourceLoc, TensorType, aten};
use rustc_hash::FxHashMap;

use crate::{Origin, Schedule, Task, Work};

pub struct Plan {
    pub program: Program,
    /// One for each step of the program.
    pub purposes: Vec<Purpose>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It does the work of this task of the schedule.
    Task(usize),
    Copy {
        from: Buffer,
        to: Buffer,
    },
    Memory,
    /// It computes nothing, and only says when other steps run.
    Order,
}

pub fn plan(schedule: &Schedule) -> Plan {
    let program = Program { inputs: schedule.inputs.clone(), buffers: schedule.buffers.clone(), ..Program::default() };
    let mut planner = Planner {
        schedule,
        plan: Plan { program, purposes: Vec::new() },
        kernels: FxHashMap::default(),
        last_use: last_uses(schedule),
        home: SecondaryMap::new(),
        owned: EntitySet::new(),
        held: EntitySet::new(),
        streams: 0,
    };
    planner.held.extend(schedule.inputs.iter().copied());
    planner.owned.extend(schedule.donated.iter().copied());
    planner.keep_updates_in_inputs();
    planner.hold_written_inputs();
    for &input in &schedule.inputs {
        planner.release_if_dead(input, None);
    }
    for (index, task) in schedule.tasks.iter().enumerate() {
        planner.task(index, task);
    }
    for &(input, contents) in &schedule.overwrites {
        planner.write(input, contents);
    }
    planner.plan.program.outputs = schedule.outputs.clone();
    planner.plan
}

/// The last task that needs each buffer. Results are needed after all of them.
fn last_uses(schedule: &Schedule) -> SecondaryMap<Buffer, Option<usize>> {
    let mut last_use = SecondaryMap::new();
    for (index, task) in schedule.tasks.iter().enumerate() {
        task.needs().into_iter().for_each(|buffer| last_use[buffer] = Some(index));
    }
    let results = schedule.outputs.iter().map(|view| view.buffer).chain(schedule.overwrites.iter().map(|pair| pair.1));
    results.for_each(|buffer| last_use[buffer] = Some(usize::MAX));
    last_use
}

/// One time that an input gets new contents.
struct InputWrite {
    /// The task that commits them, or one past the last.
    at: usize,
    input: Buffer,
    old: Buffer,
    new: Buffer,
    /// The last task before `at` at which the caller may get to see `old`.
    fence: Option<usize>,
}

fn input_writes(schedule: &Schedule) -> Vec<InputWrite> {
    let failures: Vec<usize> = (0..schedule.tasks.len()).filter(|&index| schedule.tasks[index].may_raise()).collect();
    let mut latest = FxHashMap::default();
    let describe = |(at, input, new)| {
        let (committed, old) = latest.insert(input, (Some(at), new)).unwrap_or((None, input));
        let failure = failures[..failures.partition_point(|&index| index < at)].last().copied();
        InputWrite { at, input, old, new, fence: committed.max(failure) }
    };
    schedule.writes().map(describe).collect()
}

struct Planner<'a> {
    schedule: &'a Schedule,
    plan: Plan,
    kernels: FxHashMap<Kernel, usize>,
    last_use: SecondaryMap<Buffer, Option<usize>>,
    /// For a buffer that lives in an input's memory, that input.
    home: SecondaryMap<Buffer, Option<Buffer>>,
    /// Buffers whose memory nobody else can see.
    owned: EntitySet<Buffer>,
    /// Buffers that the program holds at this point.
    held: EntitySet<Buffer>,
    streams: u32,
}

impl Planner<'_> {
    fn memory(&self, buffer: Buffer) -> Buffer {
        self.home[buffer].unwrap_or(buffer)
    }

    fn push(&mut self, step: Step, purpose: Purpose) {
        self.plan.program.steps.push(step);
        self.plan.purposes.push(purpose);
    }

    /// Runs a chain of updates from an input's old contents to its new ones in the input itself, if each link may
    /// overwrite the one before, nothing can fail with the input half written, and the next write comes late enough.
    fn keep_updates_in_inputs(&mut self) {
        let schedule = self.schedule;
        let mut origins = FxHashMap::default();
        for (index, task) in schedule.tasks.iter().enumerate() {
            origins.extend(task.defines.iter().map(|&(buffer, origin)| (buffer, (index, origin))));
        }
        let mut outputs = EntitySet::new();
        outputs.extend(schedule.outputs.iter().map(|view| view.buffer));
        // For each input, the task that next writes its memory, and the buffer that it computes there, if it is no copy.
        let mut next_writes: FxHashMap<Buffer, (usize, Option<Buffer>)> = FxHashMap::default();
        for InputWrite { at, input, old, new, fence } in input_writes(schedule).into_iter().rev() {
            let (mut chain, mut link) = (Vec::new(), new);
            while let Some(&(index, Origin::Continues(from))) = origins.get(&link)
                && Some(index) > fence
                && self.home[link].is_none()
                && self.may_overwrite(index, from, link)
            {
                chain.push((index, std::mem::replace(&mut link, from)));
            }
            let is_gone_in_time = next_writes.get(&input).is_none_or(|&(index, heir)| {
                self.last_use[new] < Some(index) || heir.is_some_and(|heir| self.may_overwrite(index, new, heir))
            });
            if link != old || !schedule.buffers[input].is_addressable() || outputs.contains(new) || !is_gone_in_time {
                chain.clear();
            }
            let first = match (chain.last(), origins.get(&new)) {
                (Some(&(index, link)), _) => (index, Some(link)),
                (None, Some(&(index, Origin::Replaces(_)))) => (index, Some(new)),
                _ => (at, None),
            };
            next_writes.insert(input, first);
            chain.into_iter().for_each(|(_, link)| self.home[link] = Some(input));
        }
    }

    fn hold_written_inputs(&mut self) {
        let schedule = self.schedule;
        for task in &schedule.tasks {
            if let Work::Commit(commit) = task.work {
                self.last_use[schedule.inputs[commit.input]] = Some(usize::MAX);
            }
        }
        schedule.overwrites.iter().for_each(|&(input, _)| self.last_use[input] = Some(usize::MAX));
    }

    fn write(&mut self, input: Buffer, contents: Buffer) {
        if self.memory(contents) != input {
            self.copy(contents, input);
        }
    }

    /// Whether task `index` is the last to need `from`, and gives the same results if `to` is the same memory.
    fn may_overwrite(&self, index: usize, from: Buffer, to: Buffer) -> bool {
        let task = &self.schedule.tasks[index];
        let continuations =
            task.defines.iter().filter(|(other, origin)| *other != to && *origin == Origin::Continues(from));
        let is_operand = task.work.call().is_some_and(|call| call.operands().iter().any(|view| view.buffer == from));
        let feeds_prologue = task.work.prologue().is_some_and(|(launch, _)| launch.buffers.contains(&from));
        if self.last_use[from] > Some(index) || continuations.count() > 0 || is_operand || feeds_prologue {
            return false;
        }
        let Some((kernel, launch)) = task.work.launch() else { return !task.reads().contains(&from) };
        let is_stored_too = |load: &Address| {
            let same = |store: &Address| Address { buffer: load.buffer, ..store.clone() } == *load;
            let mut stores = kernel.stores().filter(|(store, _)| launch.buffers[store.buffer] == to);
            load.indirect.is_none() && stores.any(|(store, write)| write == Write::Assign && same(store))
        };
        kernel.loads().filter(|load| launch.buffers[load.buffer] == from).all(is_stored_too)
    }

    fn task(&mut self, index: usize, task: &Task) {
        let mut merged = FxHashMap::default();
        for &(buffer, origin) in &task.defines {
            merged.extend(self.provide(index, task, buffer, origin).map(|from| (from, buffer)));
        }
        let memory = |buffer: Buffer| self.memory(merged.get(&buffer).copied().unwrap_or(buffer));
        match &task.work {
            Work::Launch(kernel, launch) => {
                let (kernel, launch) = relocated(kernel, launch, memory);
                self.launch(kernel, launch, Purpose::Task(index));
            }
            Work::Routine { structured, prologue, epilogue } => {
                let Structured { op, call } = &**structured;
                let moved = |view: &View| self.view_in(memory(view.buffer), view);
                let results = call.results.iter().map(|result| result.map(moved)).collect();
                let structured = Structured { op: op.clone(), call: Call { results, ..call.with_operands(moved) } };
                let [prologue, epilogue] = [prologue.as_deref(), epilogue.as_ref()]
                    .map(|attached| attached.map(|(kernel, launch)| relocated(kernel, launch, memory)))
                    .map(|attached| attached.map(|(kernel, launch)| self.numbered(kernel, launch)));
                self.push(Step::Routine(Box::new(Routine { structured, prologue, epilogue })), Purpose::Task(index));
            }
            Work::Call(call) => {
                let call = Call {
                    results: call.results.clone(),
                    ..call.with_operands(|view| self.view_in(self.memory(view.buffer), view))
                };
                match call.effect {
                    Effect::Async => self.start(index, task, call),
                    _ => self.push(Step::Call(call), Purpose::Task(index)),
                }
            }
            &Work::Commit(Commit { input, contents, stamp }) => {
                let input = self.schedule.inputs[input];
                contents.into_iter().for_each(|contents| self.write(input, contents));
                self.plan.program.stamps.push((self.plan.program.steps.len(), input, stamp));
            }
            Work::Nothing => {}
        }
        for buffer in task.needs().into_iter().chain(task.defines.iter().map(|&(buffer, _)| buffer)) {
            self.release_if_dead(buffer, Some(index));
        }
    }

    /// Each call gets a stream of its own, so that it can be waited for alone. [`crate::order`] sinks that wait.
    fn start(&mut self, index: usize, task: &Task, call: Call<View>) {
        let stream = Stream(self.streams);
        self.streams += 1;
        self.push(Step::Start { stream, call }, Purpose::Task(index));
        self.push(Step::Wait(stream), Purpose::Order);
        // Whoever took an operand's memory would have to wait first.
        task.reads().into_iter().for_each(|operand| _ = self.owned.remove(operand));
    }

    /// Finds memory for a buffer that `task` defines, and returns the buffer that it was taken from, if any.
    fn provide(&mut self, index: usize, task: &Task, buffer: Buffer, origin: Origin) -> Option<Buffer> {
        let buffers = &self.schedule.buffers;
        let donor = match origin {
            Origin::Replaces(old) => {
                self.home[buffer] = Some(self.memory(old));
                return None;
            }
            Origin::Library => {
                self.held.insert(buffer);
                // Only what ATen's own kernels return is surely unknown to anybody else.
                self.owned
                    .extend(matches!(&task.work, Work::Call(call) if call.effect == Effect::Pure).then_some(buffer));
                return None;
            }
            _ if self.home[buffer].is_some() => return None,
            Origin::Continues(from) => Some(from).filter(|&from| self.may_give(index, from, buffer)),
            Origin::Fresh if task.work.is_routine_result(buffer) => None,
            Origin::Fresh => {
                task.work.launch().into_iter().flat_map(|(_, launch)| &launch.buffers).copied().find(|&from| {
                    let loaded = task.work.is_routine_result(from) || task.defines.iter().all(|it| it.0 != from);
                    loaded && span_alike(&buffers[from], &buffers[buffer]) && self.may_give(index, from, buffer)
                })
            }
        };
        self.held.insert(buffer);
        self.owned.insert(buffer);
        match (donor, origin) {
            (Some(from), _) => {
                self.held.remove(from);
                self.push(Step::Reuse { from, to: buffer }, Purpose::Memory);
            }
            (None, Origin::Continues(from)) => {
                self.push(Step::Allocate(buffer), Purpose::Memory);
                self.copy(from, buffer);
            }
            (None, _) => self.push(Step::Allocate(buffer), Purpose::Memory),
        }
        donor
    }

    fn may_give(&self, index: usize, from: Buffer, to: Buffer) -> bool {
        self.owned.contains(from) && self.held.contains(from) && self.may_overwrite(index, from, to)
    }

    fn release_if_dead(&mut self, buffer: Buffer, now: Option<usize>) {
        if self.last_use[buffer] <= now && self.held.remove(buffer) {
            self.push(Step::Release(buffer), Purpose::Memory);
        }
    }

    /// The same tensor, now that its buffer lives in `memory`.
    fn view_in(&self, memory: Buffer, view: &View) -> View {
        if memory == view.buffer {
            return view.clone();
        }
        View { buffer: memory, window: Some(view.window_in(&self.schedule.buffers[view.buffer])) }
    }

    fn numbered(&mut self, kernel: Kernel, launch: Launch) -> Launch {
        let kernels = &mut self.plan.program.kernels;
        let kernel = *self.kernels.entry(kernel).or_insert_with_key(|kernel| {
            kernels.push(kernel.clone());
            kernels.len() - 1
        });
        Launch { kernel, ..launch }
    }

    fn launch(&mut self, kernel: Kernel, launch: Launch, purpose: Purpose) {
        let launch = self.numbered(kernel, launch);
        self.push(Step::Launch(launch), purpose);
    }

    fn copy(&mut self, from: Buffer, to: Buffer) {
        let (ty, from) = (&self.schedule.buffers[to], self.memory(from));
        let purpose = Purpose::Copy { from, to };
        if !ty.is_addressable() {
            let args = [to, from].map(|buffer| Arg::Tensor(View { buffer, window: None }));
            let call = Call::new(aten::copy_, args.into(), SourceLoc::default());
            return self.push(Step::Call(Call { writes: vec![0], ..call }), purpose);
        }
        let dtype = ty.dtype.held_as();
        let count = ty.numel() * (ty.dtype.bytes() / dtype.bytes()) as i64;
        let (name, params) = ("copy".to_owned(), vec![Param::Scalar(count.clone().into())]);
        let launch =
            Launch { kernel: 0, device: ty.device, name, buffers: vec![from, to], params, failures: Vec::new() };
        self.launch(copy_kernel(dtype, count.hint()), launch, purpose);
    }
}

fn span_alike(a: &TensorType, b: &TensorType) -> bool {
    (a.dtype, a.device) == (b.dtype, b.device) && a.is_dense() && b.is_dense() && a.numel() == b.numel()
}

/// The launch on the memory that its buffers were given. Two that share memory become one buffer of the kernel.
fn relocated(kernel: &Kernel, launch: &Launch, memory: impl Fn(Buffer) -> Buffer) -> (Kernel, Launch) {
    let (mut kernel, mut launch) = (kernel.clone(), launch.clone());
    let mut slots = Vec::new();
    let dtypes = std::mem::take(&mut kernel.buffers);
    for (buffer, dtype) in std::mem::take(&mut launch.buffers).into_iter().map(&memory).zip(dtypes) {
        slots.push(launch.buffers.iter().position(|&known| known == buffer).unwrap_or_else(|| {
            launch.buffers.push(buffer);
            kernel.buffers.push(dtype);
            kernel.buffers.len() - 1
        }));
    }
    kernel.addresses_mut().for_each(|address| address.buffer = slots[address.buffer]);
    for param in &mut launch.params {
        if let Param::Element { buffer, .. } = param {
            *buffer = memory(*buffer);
        }
    }
    (kernel, launch)
}

fn copy_kernel(dtype: DType, hint: i64) -> Kernel {
    let strides = vec![(Axis::Inner { space: 0, axis: 0 }, Int::Const(1))];
    let address = |buffer| Address { buffer, offset: Int::Const(0), strides: strides.clone(), indirect: None };
    let spaces = vec![vec![Int::Param { index: 0, hint }]];
    let mut kernel = Kernel { spaces, buffers: vec![dtype; 2], params: vec![DType::I64], ..Kernel::default() };
    let value = kernel.insts.push(Inst { dtype, op: Op::Load { address: address(0), mask: None } });
    let action = Action::Store { address: address(1), value, write: Write::Assign };
    kernel.effects.push(kernel::Effect { space: Some(0), action });
    kernel
}
