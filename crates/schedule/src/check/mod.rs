//! Proves that a plan means what its schedule does. It shares no code with the planner.
//!
//! It runs the program on names instead of numbers: each piece of memory holds one of the schedule's buffers, or
//! nothing. Every read must find the buffer that the schedule's task reads there. Wherever a step may raise, and in the
//! end, every input that is written must hold what the schedule has committed to it by then.
//!
//! The steps may be in any order that passes that and [`turns`]. The program's own verifier shows that batches, streams
//! and the arena change nothing of what they do one by one, each buffer in memory of its own.

mod turns;

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::kernel::{Address, Kernel};
use firesteel_ir::program::{Buffer, Launch, Param, Program, Step, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{BrokenIr, Call, Size, TensorType, ensure};

use self::turns::Turns;
use crate::{Origin, Plan, Purpose, Schedule, Task, Work};

pub fn check(schedule: &Schedule, plan: &Plan) -> Result<(), BrokenIr> {
    let program = &plan.program;
    ensure!(program.inputs == schedule.inputs && program.buffers == schedule.buffers, "the plan has other buffers");
    ensure!(program.steps.len() == plan.purposes.len(), "a step has no purpose");
    program.verify()?;
    let (mut machine, mut turns) = (Machine::new(schedule), Turns::new(schedule, program));
    for (at, (step, &purpose)) in program.steps.iter().zip(&plan.purposes).enumerate() {
        match purpose {
            Purpose::Memory => machine.manage(step)?,
            Purpose::Order => ensure!(matches!(step, Step::Wait(_) | Step::Batch(_)), "a step works with no task"),
            Purpose::Copy { from, to } => machine.copy(step, from, to)?,
            Purpose::Task(index) => {
                turns.run(index, at)?.into_iter().for_each(|(input, contents)| machine.commit(input, contents));
                machine.run(&schedule.tasks[index], step, program)?;
            }
        }
    }
    turns.finish(program.steps.len())?.into_iter().for_each(|(input, contents)| machine.commit(input, contents));
    ensure!(program.outputs.len() == schedule.outputs.len(), "an output is missing");
    for (meant, given) in schedule.outputs.iter().zip(&program.outputs) {
        machine.read_view(meant, given)?;
        ensure!(!schedule.inputs.contains(&given.buffer), "an output is the caller's {}", given.buffer);
    }
    schedule.overwrites.iter().for_each(|&(input, contents)| machine.commit(input, contents));
    machine.show_inputs()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Memory {
    #[default]
    Absent,
    Blank,
    Holds(Buffer),
}

struct Machine<'a> {
    schedule: &'a Schedule,
    memory: SecondaryMap<Buffer, Memory>,
    read_only: EntitySet<Buffer>,
    /// For each input that is written, what the caller must find there if the run ends now.
    committed: SecondaryMap<Buffer, Option<Buffer>>,
    /// The memory that was written or committed to since the run last could have ended.
    changed: Vec<Buffer>,
}

impl<'a> Machine<'a> {
    fn new(schedule: &'a Schedule) -> Self {
        let (memory, read_only, committed, changed) = Default::default();
        let mut machine = Self { schedule, memory, read_only, committed, changed };
        schedule.writes().for_each(|(_, input, _)| machine.committed[input] = Some(input));
        for &input in &schedule.inputs {
            machine.memory[input] = Memory::Holds(input);
            machine.read_only.extend(machine.committed[input].is_none().then_some(input));
        }
        machine
    }

    fn commit(&mut self, input: Buffer, contents: Buffer) {
        self.committed[input] = Some(contents);
        self.changed.push(input);
    }

    fn store(&mut self, memory: Buffer, contents: Memory) {
        self.memory[memory] = contents;
        self.changed.push(memory);
    }

    /// Checks what the caller finds if the run ends here.
    fn show_inputs(&mut self) -> Result<(), BrokenIr> {
        for memory in std::mem::take(&mut self.changed) {
            self.committed[memory].map_or(Ok(()), |contents| self.read(contents, memory))?;
        }
        Ok(())
    }

    fn ty(&self, buffer: Buffer) -> &TensorType {
        &self.schedule.buffers[buffer]
    }

    fn is_empty(&self, buffer: Buffer) -> bool {
        self.ty(buffer).numel() == 0
    }

    fn read(&self, meant: Buffer, memory: Buffer) -> Result<(), BrokenIr> {
        let found = self.memory[memory];
        let enough = found == Memory::Holds(meant) || (self.is_empty(meant) && found != Memory::Absent);
        ensure!(enough, "{meant} is read from {memory}, which is {found:?}");
        Ok(())
    }

    fn read_view(&self, meant: &View, given: &View) -> Result<(), BrokenIr> {
        let geometry = |view: &View| match (&view.window, self.ty(view.buffer)) {
            (Some(window), _) => (window.offset.clone(), window.sizes.clone(), window.strides.clone()),
            (None, ty) => (Size::ZERO, ty.sizes.clone(), ty.strides.clone()),
        };
        ensure!(geometry(meant) == geometry(given), "{} is seen through another window", meant.buffer);
        self.read(meant.buffer, given.buffer)
    }

    fn fits(&self, buffer: Buffer, memory: Buffer) -> Result<(), BrokenIr> {
        let (a, b) = (self.ty(buffer), self.ty(memory));
        let alike = (a.dtype, a.device, a.numel()) == (b.dtype, b.device, b.numel());
        ensure!(
            a == b || (alike && (!a.is_addressable() || (a.is_dense() && b.is_dense()))),
            "{buffer} does not fit {memory}"
        );
        Ok(())
    }

    /// Checks that `memory` is ready to become `buffer`.
    fn before_write(&self, task: &Task, buffer: Buffer, memory: Buffer) -> Result<(), BrokenIr> {
        ensure!(self.memory[memory] != Memory::Absent, "{buffer} is written to {memory}, which does not exist");
        ensure!(!self.read_only.contains(memory), "{buffer} is written to the caller's {memory}");
        if let Some(&(_, Origin::Continues(from))) = task.defines.iter().find(|(defined, _)| *defined == buffer) {
            self.read(from, memory)?;
        }
        self.fits(buffer, memory)
    }

    fn manage(&mut self, step: &Step) -> Result<(), BrokenIr> {
        match *step {
            Step::Allocate(buffer) => self.define(buffer, Memory::Blank),
            Step::Release(buffer) => self.take(buffer).map(drop),
            Step::Reuse { from, to } => {
                let is_ours = !self.schedule.inputs.contains(&from) || self.schedule.donated.contains(&from);
                ensure!(is_ours, "the caller's {from} is given away");
                self.fits(to, from)?;
                let contents = self.take(from)?;
                self.define(to, contents)
            }
            _ => Err(BrokenIr("a step works with no task".into())),
        }
    }

    fn define(&mut self, buffer: Buffer, contents: Memory) -> Result<(), BrokenIr> {
        ensure!(std::mem::replace(&mut self.memory[buffer], contents) == Memory::Absent, "{buffer} exists already");
        Ok(())
    }

    fn take(&mut self, buffer: Buffer) -> Result<Memory, BrokenIr> {
        ensure!(self.memory[buffer] != Memory::Absent, "{buffer} is given up but does not exist");
        Ok(std::mem::take(&mut self.memory[buffer]))
    }

    fn copy(&mut self, step: &Step, from: Buffer, to: Buffer) -> Result<(), BrokenIr> {
        let named = match step {
            Step::Launch(launch) => launch.buffers == [from, to],
            Step::Call(call) => call.operands().iter().map(|view| view.buffer).eq([to, from]),
            _ => false,
        };
        ensure!(named && !self.read_only.contains(to), "a copy to {to} is not allowed");
        ensure!(self.memory[from] != Memory::Absent && self.memory[to] != Memory::Absent, "a copy has no memory");
        self.fits(from, to)?;
        self.store(to, self.memory[from]);
        Ok(())
    }

    fn run(&mut self, task: &Task, step: &Step, program: &Program) -> Result<(), BrokenIr> {
        let written = match (&task.work, step) {
            (Work::Launch(kernel, meant), Step::Launch(given)) => {
                self.launch((kernel, meant), (&program.kernels[given.kernel], given))?
            }
            (Work::Routine { structured: meant, prologue, epilogue }, Step::Routine(given)) => {
                let factors = match (prologue.as_deref(), &given.prologue) {
                    (Some((kernel, meant)), Some(given)) => {
                        self.launch((kernel, meant), (&program.kernels[given.kernel], given))?
                    }
                    (None, None) => Vec::new(),
                    _ => return Err(BrokenIr("a routine has another prologue".into())),
                };
                let results = self.routine(meant, &given.structured, &factors)?;
                self.write(task, results)?;
                match (epilogue, &given.epilogue) {
                    (Some((kernel, meant)), Some(given)) => {
                        self.launch((kernel, meant), (&program.kernels[given.kernel], given))?
                    }
                    (None, None) => Vec::new(),
                    _ => return Err(BrokenIr("a routine has another epilogue".into())),
                }
            }
            (Work::Call(meant), Step::Call(given) | Step::Start { call: given, .. }) => self.call(meant, given)?,
            _ => return Err(BrokenIr("a step does not do its task".into())),
        };
        self.write(task, written)?;
        // A step that fails may have made any of its stores.
        if task.may_raise() { self.show_inputs() } else { Ok(()) }
    }

    fn write(&mut self, task: &Task, written: Vec<(Buffer, Buffer)>) -> Result<(), BrokenIr> {
        for &(buffer, memory) in &written {
            self.before_write(task, buffer, memory)?;
            ensure!(written.iter().all(|&(b, m)| (b == buffer) == (m == memory)), "two results share {memory}");
        }
        written.into_iter().for_each(|(buffer, memory)| self.store(memory, Memory::Holds(buffer)));
        Ok(())
    }

    /// Checks the reads of a routine itself, and returns its writes. `factors` are those of its prologue.
    fn routine(
        &self,
        meant: &Structured<View>,
        given: &Structured<View>,
        factors: &[(Buffer, Buffer)],
    ) -> Result<Vec<(Buffer, Buffer)>, BrokenIr> {
        let form = |it: &Structured<View>| {
            (it.op.clone(), it.call.results.iter().map(|result| result.map(|_| ())).collect::<Vec<_>>())
        };
        let are_alike = form(meant) == form(given)
            && meant.windows(&self.schedule.buffers) == given.windows(&self.schedule.buffers);
        ensure!(are_alike, "a routine was changed");
        let results: Vec<_> = meant.call.tensor_results().zip(given.call.tensor_results()).collect();
        for (operand, memory) in meant.call.operands().into_iter().zip(given.call.operands()) {
            match results.iter().find(|(result, _)| result.buffer == operand.buffer) {
                // An addend that the result continues, whose contents are checked with the write.
                Some((_, written)) => ensure!(written.buffer == memory.buffer, "a routine adds to other memory"),
                None if factors.contains(&(operand.buffer, memory.buffer)) => {}
                None => self.read(operand.buffer, memory.buffer)?,
            }
        }
        Ok(results.into_iter().map(|(result, memory)| (result.buffer, memory.buffer)).collect())
    }

    /// Checks the reads, and returns the writes as (buffer, memory).
    fn launch(&self, meant: (&Kernel, &Launch), given: (&Kernel, &Launch)) -> Result<Vec<(Buffer, Buffer)>, BrokenIr> {
        ensure!(without_buffers(meant.0) == without_buffers(given.0), "a kernel was changed");
        let distinct = given.1.buffers.iter().enumerate().all(|(at, buffer)| !given.1.buffers[..at].contains(buffer));
        ensure!(distinct, "a kernel is not told that two of its buffers are one");
        let pair = |(a, b): (&Address, &Address)| (meant.1.buffers[a.buffer], given.1.buffers[b.buffer]);
        meant.0.loads().zip(given.0.loads()).map(pair).try_for_each(|(buffer, memory)| self.read(buffer, memory))?;
        for params in meant.1.params.iter().zip(&given.1.params) {
            if let (Param::Element { buffer, .. }, Param::Element { buffer: memory, .. }) = params {
                self.read(*buffer, *memory)?;
            }
        }
        let mut written: Vec<_> = meant.0.stores().zip(given.0.stores()).map(|(a, b)| pair((a.0, b.0))).collect();
        written.sort_unstable();
        written.dedup();
        for memory in given.0.loads().map(|load| given.1.buffers[load.buffer]) {
            let races = written.iter().any(|pair| pair.1 == memory) && !self.ty(memory).is_disjoint();
            ensure!(!races, "a kernel loads and stores {memory}, whose elements may overlap");
        }
        Ok(written)
    }

    fn call(&mut self, meant: &Call<View>, given: &Call<View>) -> Result<Vec<(Buffer, Buffer)>, BrokenIr> {
        ensure!(meant.with_operands(|_| ()) == given.with_operands(|_| ()), "a call was changed");
        ensure!(meant.results == given.results, "a call has other results");
        let (operands, memories) = (meant.operands(), given.operands());
        let written: Vec<_> = meant.writes.iter().map(|&at| (operands[at].buffer, memories[at].buffer)).collect();
        for at in (0..operands.len()).filter(|at| !meant.writes.contains(at)) {
            self.read_view(operands[at], memories[at])?;
            ensure!(written.iter().all(|pair| pair.1 != memories[at].buffer), "a call writes over what it reads");
        }
        meant.tensor_results().try_for_each(|result| self.define(result.buffer, Memory::Holds(result.buffer)))?;
        Ok(written)
    }
}

fn without_buffers(kernel: &Kernel) -> Kernel {
    let mut bare = Kernel { buffers: Vec::new(), ..kernel.clone() };
    bare.addresses_mut().for_each(|address| address.buffer = 0);
    bare
}
