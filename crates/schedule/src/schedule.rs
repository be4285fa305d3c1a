//! Kernels, routines and library calls in order, before any memory is shared: each buffer is defined once and never changes.

use cranelift_entity::{EntitySet, PrimaryMap};
use firesteel_ir::kernel::Kernel;
use firesteel_ir::program::{Buffer, Factor, Launch, Param, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{BrokenIr, Call, Commit, Device, Effect, TensorType, ensure};

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub inputs: Vec<Buffer>,
    /// Inputs that nobody will look at again, so that results may take their memory. None is overwritten.
    pub donated: Vec<Buffer>,
    pub buffers: PrimaryMap<Buffer, TensorType>,
    pub tasks: Vec<Task>,
    pub outputs: Vec<View>,
    /// As (input, the buffer whose contents it ends up with). If our kernels can copy them, they are laid out alike.
    pub overwrites: Vec<(Buffer, Buffer)>,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub work: Work,
    pub defines: Vec<(Buffer, Origin)>,
}

#[derive(Clone, Debug)]
pub enum Work {
    /// The launch's own kernel number is not yet assigned.
    Launch(Kernel, Launch),
    /// A structured primitive that our own code runs. The task defines its results and those of its epilogue. Nothing
    /// defines the factor that its prologue computes, which has no memory.
    Routine {
        structured: Box<Structured<View>>,
        prologue: Option<Box<(Kernel, Launch)>>,
        epilogue: Option<(Kernel, Launch)>,
    },
    /// An operand in [`Call::writes`] is a buffer that the task defines.
    Call(Call<View>),
    /// Its contents are laid out as those of an overwrite are. Tasks that may fail stay on their side of it.
    Commit(Commit<Buffer>),
    /// The task's buffers have no elements to compute.
    Nothing,
}

/// What a buffer holds before its task writes to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Nothing that matters.
    Fresh,
    /// The elements of another buffer, in memory order.
    Continues(Buffer),
    /// It is the new contents of an input, whose memory held this buffer, which no later task reads.
    Replaces(Buffer),
    /// The library makes it.
    Library,
}

impl Work {
    /// Its launch, or its epilogue.
    pub fn launch(&self) -> Option<(&Kernel, &Launch)> {
        match self {
            Self::Launch(kernel, launch) | Self::Routine { epilogue: Some((kernel, launch)), .. } => {
                Some((kernel, launch))
            }
            _ => None,
        }
    }

    /// The launch of its prologue, and the factor that it computes.
    pub fn prologue(&self) -> Option<(&Launch, Buffer)> {
        let Self::Routine { prologue: Some(prologue), .. } = self else { return None };
        let (kernel, launch) = &**prologue;
        Some((launch, Factor::computed_by(kernel, launch)?))
    }

    /// Its library call, or the one that has the tensors of its routine.
    pub fn call(&self) -> Option<&Call<View>> {
        match self {
            Self::Call(call) => Some(call),
            Self::Routine { structured, .. } => Some(&structured.call),
            _ => None,
        }
    }

    /// Whether `buffer` is a result of its routine, and so is computed before the epilogue runs.
    pub fn is_routine_result(&self, buffer: Buffer) -> bool {
        matches!(self, Self::Routine { structured: it, .. } if it.call.tensor_results().any(|result| result.buffer == buffer))
    }
}

impl Task {
    /// The buffers of earlier tasks that the work itself reads, with repeats.
    pub fn reads(&self) -> Vec<Buffer> {
        let mut reads: Vec<Buffer> =
            self.work.call().into_iter().flat_map(Call::operands).map(|it| it.buffer).collect();
        if let Some((_, launch)) = self.work.launch() {
            let elements = launch.params.iter().filter_map(|param| match param {
                Param::Element { buffer, .. } => Some(buffer),
                Param::Scalar(_) => None,
            });
            reads.extend(launch.buffers.iter().chain(elements));
        }
        if let Some((launch, factor)) = self.work.prologue() {
            reads.extend(&launch.buffers);
            reads.retain(|&read| read != factor);
        }
        if let Work::Commit(commit) = &self.work {
            reads.extend(commit.contents);
        }
        reads.retain(|read| self.defines.iter().all(|(defined, _)| defined != read));
        reads
    }

    /// Those, and the buffers that it continues.
    pub fn needs(&self) -> Vec<Buffer> {
        let mut needs = self.reads();
        needs.extend(self.defines.iter().filter_map(|(_, origin)| match origin {
            Origin::Continues(from) => Some(*from),
            Origin::Fresh | Origin::Replaces(_) | Origin::Library => None,
        }));
        needs
    }

    pub fn may_fail(&self) -> bool {
        match &self.work {
            Work::Launch(_, launch) => !launch.failures.is_empty(),
            Work::Routine { structured, .. } => structured.call.effect != Effect::Pure,
            Work::Call(call) => call.effect != Effect::Pure,
            Work::Commit(_) | Work::Nothing => false,
        }
    }

    /// Whether it may fail in a way that the caller can catch. A check that fails on a GPU ends the device's context.
    pub fn may_raise(&self) -> bool {
        self.may_fail() && !matches!(&self.work, Work::Launch(_, launch) if launch.device != Device::Cpu)
    }
}

impl Schedule {
    /// Each time that an input gets new contents, as (task, input, contents). Overwrites come after the last task.
    pub fn writes(&self) -> impl Iterator<Item = (usize, Buffer, Buffer)> {
        let commits = self.tasks.iter().enumerate().filter_map(|(index, task)| match task.work {
            Work::Commit(Commit { input, contents, .. }) => Some((index, self.inputs[input], contents?)),
            _ => None,
        });
        commits.chain(self.overwrites.iter().map(|&(input, contents)| (self.tasks.len(), input, contents)))
    }

    pub fn verify(&self) -> Result<(), BrokenIr> {
        let mut defined: EntitySet<Buffer> = EntitySet::new();
        defined.extend(self.inputs.iter().copied());
        for (index, task) in self.tasks.iter().enumerate() {
            ensure!(task.needs().iter().all(|&need| defined.contains(need)), "task {index} runs too early");
            for &(buffer, _) in &task.defines {
                ensure!(defined.insert(buffer), "{buffer} is defined twice");
            }
            if let Some((kernel, launch)) = task.work.launch() {
                kernel.verify()?;
                let dtypes = launch.buffers.iter().map(|&buffer| self.buffers[buffer].dtype.held_as());
                ensure!(dtypes.eq(kernel.buffers.iter().copied()), "task {index} passes buffers of other types");
                let is_own =
                    |buffer| task.defines.iter().any(|it| it.0 == buffer) && !task.work.is_routine_result(buffer);
                let defines = |slot: usize| is_own(launch.buffers[slot]);
                ensure!(kernel.stores().all(|(to, _)| defines(to.buffer)), "task {index} changes another's buffer");
                ensure!(kernel.loads().all(|from| !defines(from.buffer)), "task {index} loads what it defines");
            }
        }
        let results = self.outputs.iter().map(|view| view.buffer).chain(self.overwrites.iter().map(|pair| pair.1));
        for buffer in results {
            ensure!(defined.contains(buffer), "{buffer} is never defined");
        }
        Ok(())
    }
}
