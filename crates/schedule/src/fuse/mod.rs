//! Fusion, in eight steps:
//!
//! 1. [`prepare`] puts the graph in the form that the others expect, after [`attention`] has taken in score functions.
//! 2. [`stages`] picks the values that get a loop nest of their own, and inlines the rest into them.
//! 3. [`groups`] gathers stages that can walk one [`domain`], and orders the groups among the library calls and
//!    the commits.
//! 4. [`kernel`] writes each group as a kernel. A stage that only its own group reads never reaches memory.
//! 5. [`prologue`] attaches a kernel to the products whose factor it computes.
//! 6. [`select`] gives each other structured primitive to a routine of ours or to the library.
//! 7. [`epilogue`] attaches a kernel to the routine whose result it consumes.
//! 8. [`overlap`] moves work between the start of a collective and the first use of its result.

mod attention;
mod concat;
mod domain;
mod epilogue;
mod estimate;
mod gpu_products;
mod groups;
mod kernel;
mod overlap;
mod prepare;
mod prologue;
mod select;
pub mod sources;
mod stages;

use cranelift_entity::SecondaryMap;
use firesteel_ir::prim::{self, Prim, Value};
use firesteel_ir::program::{Buffer, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{Call, Outcome};
use firesteel_target::Target;

use self::groups::{Group, Groups};
use self::select::Choice;
use self::stages::{Place, Stages};
use crate::{Origin, Schedule, Task, Work};

pub fn fuse(graph: &prim::Graph, target: &Target) -> Schedule {
    let fused = attention::fuse(graph, target);
    assemble(&Stages::choose(&prepare::prepare(fused.as_ref().unwrap_or(graph))), target, |_, _| ())
}

/// `observe` sees each group and its task, before that may become a prologue or an epilogue.
fn assemble(stages: &Stages, target: &Target, mut observe: impl FnMut(&Group, &Task)) -> Schedule {
    let (graph, groups) = (stages.graph, Groups::form(stages));
    let mut assembly = Assembly { stages, schedule: Schedule::default(), buffers: SecondaryMap::new() };
    assembly.schedule.inputs = graph.inputs.iter().map(|&input| assembly.buffer(input)).collect();
    for group in groups.in_order() {
        let task = assembly.task(group, &groups);
        observe(group, &task);
        assembly.schedule.tasks.push(task);
    }
    assembly.schedule.outputs = graph.outputs.iter().map(|&output| assembly.view(stages.place(output))).collect();
    for &(input, value) in &graph.overwrites {
        let pair = (assembly.schedule.inputs[input], assembly.buffer(stages.place(value).root));
        assembly.schedule.overwrites.push(pair);
    }

    let mut schedule = assembly.schedule;
    prologue::attach(&mut schedule, target);
    let mut in_flight = overlap::InFlight::default();
    for mut task in std::mem::take(&mut schedule.tasks) {
        select::leave_to_library(&mut task, Choice::Library, &schedule.buffers, target);
        // As an epilogue it would make the whole routine wait.
        let waits = in_flight.holds_up(&task);
        in_flight.run(&task);
        if waits {
            schedule.tasks.push(task);
        } else {
            epilogue::push_or_attach(&mut schedule.tasks, task, &schedule.buffers, target);
        }
    }
    for task in &mut schedule.tasks {
        select::leave_to_library(task, Choice::RoutineWithEpilogue, &schedule.buffers, target);
    }
    overlap::overlap(&mut schedule);
    schedule
}

/// Turns groups into tasks, and the values that reach memory into buffers.
struct Assembly<'a> {
    stages: &'a Stages<'a>,
    schedule: Schedule,
    buffers: SecondaryMap<Value, Option<Buffer>>,
}

impl Assembly<'_> {
    fn buffer(&mut self, value: Value) -> Buffer {
        *self.buffers[value].get_or_insert_with(|| self.schedule.buffers.push(self.stages.buffer_type(value)))
    }

    fn view(&mut self, place: &Place) -> View {
        View { buffer: self.buffer(place.root), window: place.window.clone() }
    }

    fn task(&mut self, group: &Group, groups: &Groups) -> Task {
        let stages = self.stages;
        match group {
            Group::Call(value) => match &stages.graph.nodes[*value].prim {
                Prim::Call(call) => self.call(call),
                Prim::Structured(structured) => self.structured(structured),
                _ => unreachable!("{value} is a call"),
            },
            Group::Commit(commit) => {
                let commit = commit.map(|contents| self.buffer(stages.place(contents).root));
                Task { work: Work::Commit(commit), defines: Vec::new() }
            }
            Group::Empty(value) => Task { work: Work::Nothing, defines: vec![self.definition(*value)] },
            Group::Kernel(domain) => {
                let stored: Vec<Value> = domain.stages().filter(|&stage| groups.is_stored(stage)).collect();
                let (kernel, launch) = kernel::write(stages, domain, &stored, &mut |value| self.buffer(value));
                let defines = stored.into_iter().map(|stage| self.definition(stage)).collect();
                Task { work: Work::Launch(kernel, launch), defines }
            }
        }
    }

    fn definition(&mut self, stage: Value) -> (Buffer, Origin) {
        let origin = match (&self.stages.graph.nodes[stage].prim, self.stages.replaced(stage)) {
            (Prim::Update { base, .. }, _) => self.continuation(*base),
            (_, Some(old)) => Origin::Replaces(self.buffer(old)),
            _ => Origin::Fresh,
        };
        (self.buffer(stage), origin)
    }

    fn continuation(&mut self, base: Value) -> Origin {
        self.stages.continued(base).map_or(Origin::Fresh, |root| Origin::Continues(self.buffer(root)))
    }

    fn structured(&mut self, Structured { op, call }: &Structured<Value>) -> Task {
        let Task { work: Work::Call(call), mut defines } = self.call(call) else { unreachable!("a call is placed") };
        let structured = Box::new(Structured { op: op.clone(), call });
        defines.iter_mut().for_each(|(_, origin)| *origin = Origin::Fresh);
        Task { work: Work::Routine { structured, prologue: None, epilogue: None }, defines }
    }

    fn call(&mut self, call: &Call<Value>) -> Task {
        let (own, written) = call.results.split_at(call.results.len() - call.writes.len());
        let mut defines = Vec::new();
        let mut position = 0;
        let mut placed = call.with_operands(|&operand| {
            let write = call.writes.iter().position(|&at| at == position);
            position += 1;
            let Some(&result) = write.and_then(|write| written[write].tensor()) else {
                return self.view(self.stages.place(operand));
            };
            let buffer = self.buffer(result);
            defines.push((buffer, self.continuation(operand)));
            View { buffer, window: None }
        });
        placed.results =
            own.iter().map(|r| r.map(|&value| View { buffer: self.buffer(value), window: None })).collect();
        defines.extend(placed.results.iter().filter_map(Outcome::tensor).map(|view| (view.buffer, Origin::Library)));
        Task { work: Work::Call(placed), defines }
    }
}
