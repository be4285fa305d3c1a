//! Brings short GPU launches at the edge of a program together, so that they can share a batch.
//!
//! Under autocast every parameter is cast where it is first used, and every gradient where it is made. A launch that
//! reads only the program's inputs can run earlier, and one whose results no step uses can run later.

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::program::{Access, Buffer, Launch, Param, Program, Step};

use super::hazards::Hazards;
use super::{Entry, is_gpu_launch};

/// A kernel over more bytes than this takes longer to run than to launch.
const SHORT_BYTES: i64 = 16 << 20;
/// The most memory that a group keeps for longer than the plan did.
const HELD_BYTES: i64 = 32 << 20;
const SMALLEST_GROUP: usize = 3;

/// A step's new place: before, at or after the step that was at an index.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Before,
    At,
    After,
}

struct Movable {
    step: usize,
    reads: Vec<Buffer>,
    writes: Vec<Buffer>,
    /// The bytes that moving it keeps alive.
    held: i64,
}

pub(super) fn gather(program: &Program) -> Vec<Entry> {
    let hazards = Hazards::of(program);
    let (early, late) = movable_launches(program, &hazards);
    let mut places: Vec<(usize, Side)> = (0..program.steps.len()).map(|step| (step, Side::At)).collect();
    let early = groups(&early).into_iter().map(|group| (group, group[0].step));
    let late = groups(&late).into_iter().map(|group| (group, group[group.len() - 1].step));
    for (group, anchor) in early.chain(late) {
        for member in group {
            places[member.step] = (anchor, Side::At);
            for &buffer in &member.writes {
                let (definition, _) = hazards.history(buffer)[0];
                places[definition] = (anchor, Side::Before);
            }
            for &buffer in &member.reads {
                if let Some(&(release, Access::Free)) = hazards.history(buffer).last() {
                    places[release] = places[release].max((anchor, Side::After));
                }
            }
        }
    }
    let mut order: Vec<usize> = (0..program.steps.len()).collect();
    order.sort_by_key(|&step| places[step]);
    order.into_iter().map(Entry::Old).collect()
}

/// Those that can run earlier, and those that can run later.
fn movable_launches(program: &Program, hazards: &Hazards) -> (Vec<Movable>, Vec<Movable>) {
    let mut inputs = EntitySet::new();
    inputs.extend(program.inputs.iter().copied());
    // Handing its memory on changes a buffer too, but a release can move along with the launch.
    let changes =
        |&&(at, access): &&(usize, Access)| access != Access::Read && !matches!(program.steps[at], Step::Release(_));
    let mut last_change = SecondaryMap::<Buffer, Option<usize>>::new();
    for buffer in program.buffers.keys() {
        last_change[buffer] = hazards.history(buffer).iter().rfind(changes).map(|&(at, _)| at);
    }
    let bytes = |buffers: &[Buffer]| buffers.iter().map(|&buffer| program.buffers[buffer].bytes_hint()).sum();

    let (mut early, mut late) = (Vec::new(), Vec::new());
    for (at, step) in program.steps.iter().enumerate() {
        if !matches!(step, Step::Launch(launch) if is_gpu_launch(step) && is_short(program, launch)) {
            continue;
        }
        let accesses = program.accesses(step);
        let with = |wanted| accesses.iter().filter(|pair| pair.1 == wanted).map(|pair| pair.0).collect::<Vec<_>>();
        let (reads, writes) = (with(Access::Read), with(Access::Write));
        // The step that gives a buffer its memory, if this launch is the next to touch it.
        let provider = |buffer| match *hazards.history(buffer) {
            [(definition, Access::Define), (first, _), ..] if first == at => Some(&program.steps[definition]),
            _ => None,
        };
        let is_fresh = |&buffer: &Buffer| matches!(provider(buffer), Some(Step::Allocate(_)));
        let is_unused = |&buffer: &Buffer| {
            matches!(provider(buffer), Some(Step::Allocate(_) | Step::Reuse { .. }))
                && hazards.history(buffer).len() == 2
        };
        let is_constant = |&buffer: &Buffer| inputs.contains(buffer) && last_change[buffer].is_none();
        if writes.iter().all(is_fresh) && reads.iter().all(is_constant) {
            early.push(Movable { step: at, held: bytes(&writes), reads, writes });
        } else if writes.iter().all(is_unused) && reads.iter().all(|&buffer| last_change[buffer] < Some(at)) {
            late.push(Movable { step: at, held: bytes(&reads), reads, writes });
        }
    }
    (early, late)
}

fn groups(mut launches: &[Movable]) -> Vec<&[Movable]> {
    let mut groups = Vec::new();
    while !launches.is_empty() {
        let totals = launches.iter().scan(0, |held, launch| {
            *held += launch.held;
            Some(*held)
        });
        let group;
        (group, launches) = launches.split_at(totals.take_while(|&held| held <= HELD_BYTES).count().max(1));
        groups.extend((group.len() >= SMALLEST_GROUP).then_some(group));
    }
    groups
}

/// Whether it is pointwise and short, depends on nothing but its buffers, and cannot fail.
fn is_short(program: &Program, launch: &Launch) -> bool {
    let short = launch.buffers.iter().map(|&buffer| &program.buffers[buffer]).all(|ty| {
        ty.sizes.iter().chain(&ty.strides).all(|size| size.as_const().is_some()) && ty.bytes_hint() <= SHORT_BYTES
    });
    let constant = launch.params.iter().all(Param::is_constant);
    short && constant && launch.failures.is_empty() && !program.kernels[launch.kernel].reduces_rows()
}
