//! Brings short GPU launches at the edge of a program together, so that they can share a launch.
//!
//! Under autocast every parameter is cast where it is first used, and every gradient where it is made. A launch that
//! reads only the program's inputs can run earlier, and one whose results no step uses can run later.

use cranelift_entity::SecondaryMap;
use firesteel_ir::Device;
use firesteel_ir::program::{Buffer, Launch, Param, Program, Step};

/// A kernel over more bytes than this takes longer to run than to launch.
const SHORT_BYTES: i64 = 16 << 20;
/// The most memory that a group keeps for longer than the plan did.
const HELD_BYTES: i64 = 32 << 20;
const SMALLEST_GROUP: usize = 3;

/// The steps that concern a buffer.
#[derive(Clone, Default)]
struct Life {
    definition: Option<usize>,
    uses: Vec<usize>,
    /// Handing its memory on counts as a write.
    last_write: Option<usize>,
    release: Option<usize>,
    is_input: bool,
}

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

pub(crate) fn gather(mut program: Program) -> Program {
    if program.buffers.values().all(|ty| ty.device == Device::Cpu) {
        return program;
    }
    let lives = lives(&program);
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for (step, launch) in program.steps.iter().enumerate() {
        let Step::Launch(launch) = launch else { continue };
        let Some((reads, writes)) = short_launch(&program, launch) else { continue };
        let bytes = |buffers: &[Buffer]| buffers.iter().map(|&buffer| program.buffers[buffer].bytes_hint()).sum();
        let fresh = |it: &Life| {
            it.uses[0] == step && it.definition.is_some_and(|at| matches!(program.steps[at], Step::Allocate(_)))
        };
        let unused = |it: &Life| {
            it.uses == [step] && it.definition.is_some() && it.release.is_none() && it.last_write == Some(step)
        };
        let all = |buffers: &[Buffer], test: &dyn Fn(&Life) -> bool| buffers.iter().all(|&buffer| test(&lives[buffer]));
        if all(&writes, &fresh) && all(&reads, &|it| it.is_input && it.last_write.is_none()) {
            early.push(Movable { step, held: bytes(&writes), reads, writes });
        } else if all(&writes, &unused) && all(&reads, &|it| it.last_write < Some(step)) {
            late.push(Movable { step, held: bytes(&reads), reads, writes });
        }
    }

    let mut places: Vec<(usize, Side)> = (0..program.steps.len()).map(|step| (step, Side::At)).collect();
    let early = groups(&early).into_iter().map(|group| (group, group[0].step));
    let late = groups(&late).into_iter().map(|group| (group, group[group.len() - 1].step));
    for (group, anchor) in early.chain(late) {
        for member in group {
            places[member.step] = (anchor, Side::At);
            for step in member.writes.iter().filter_map(|&buffer| lives[buffer].definition) {
                places[step] = (anchor, Side::Before);
            }
            for step in member.reads.iter().filter_map(|&buffer| lives[buffer].release) {
                places[step] = places[step].max((anchor, Side::After));
            }
        }
    }
    let mut steps: Vec<_> = places.into_iter().zip(program.steps).collect();
    steps.sort_by_key(|(place, _)| *place);
    program.steps = steps.into_iter().map(|(_, step)| step).collect();
    program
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

/// What a short pointwise launch only reads and what it writes, if it depends on nothing else and cannot fail.
fn short_launch(program: &Program, launch: &Launch) -> Option<(Vec<Buffer>, Vec<Buffer>)> {
    let kernel = &program.kernels[launch.kernel];
    let short = launch.buffers.iter().map(|&buffer| &program.buffers[buffer]).all(|ty| {
        ty.sizes.iter().chain(&ty.strides).all(|size| size.as_const().is_some()) && ty.bytes_hint() <= SHORT_BYTES
    });
    let constant = launch.params.iter().all(|param| matches!(param, Param::Scalar(it) if it.as_const().is_some()));
    let writes: Vec<Buffer> = kernel.stores().map(|(store, _)| launch.buffers[store.buffer]).collect();
    let reads = launch.buffers.iter().copied().filter(|buffer| !writes.contains(buffer)).collect();
    let plain = launch.device != Device::Cpu && launch.failures.is_empty() && !kernel.reduces_rows();
    (short && constant && plain).then_some((reads, writes))
}

fn lives(program: &Program) -> SecondaryMap<Buffer, Life> {
    let mut lives = SecondaryMap::<Buffer, Life>::new();
    program.inputs.iter().for_each(|&input| lives[input].is_input = true);
    for (index, step) in program.steps.iter().enumerate() {
        let (used, written): (Vec<Buffer>, Vec<Buffer>) = match step {
            Step::Allocate(buffer) => {
                lives[*buffer].definition = Some(index);
                continue;
            }
            Step::Release(buffer) => {
                lives[*buffer].release = Some(index);
                continue;
            }
            Step::Reuse { from, to } => {
                lives[*to].definition = Some(index);
                (vec![*from], vec![*from])
            }
            Step::Launch(launch) => {
                let stores = program.kernels[launch.kernel].stores();
                (launch.buffers.clone(), stores.map(|(store, _)| launch.buffers[store.buffer]).collect())
            }
            Step::Call(call) => {
                let operands: Vec<Buffer> = call.operands().iter().map(|view| view.buffer).collect();
                let written = call.writes.iter().map(|&at| operands[at]).collect();
                (operands, written)
            }
        };
        used.into_iter().for_each(|buffer| lives[buffer].uses.push(index));
        written.into_iter().for_each(|buffer| lives[buffer].last_write = Some(index));
    }
    lives
}

#[cfg(test)]
mod tests {
    use super::*;

    const COPY: &str = "kernel k0 {
        rows [] spaces [[8]] buffers [f32, f32] params []
        r0: f32 = load m0[0, inner0.0: 1]
        store m1[0, inner0.0: 1], r0 !space(0)
    }";

    /// Gathers a program in which `b0` to `b2` are inputs, and gives its steps in the same shorthand:
    /// `+3` allocates, `-3` releases, `0>3` copies, and `3=4` calls a library.
    fn gathered(steps: &str) -> String {
        let ty = "f32[8]@cuda:0";
        let spell = |step: &str| match (step.split_at(1), step.split_once('>'), step.split_once('=')) {
            (("+", buffer), ..) => format!("b{buffer}: {ty} = allocate"),
            (("-", buffer), ..) => format!("release b{buffer}"),
            (_, Some((from, to)), _) => format!("launch k0 \"copy\" cuda:0 (b{from}, b{to}) ()"),
            (_, _, call) => call.map(|(from, to)| format!("b{to}: {ty} = call aten.sin.default b{from}")).unwrap(),
        };
        let inputs = (0..3).map(|input| format!("b{input}: {ty} = input"));
        let lines: Vec<String> = inputs.chain(steps.split(' ').map(spell)).collect();
        let program: Program = firesteel_text::parse(&format!("{COPY}\n{}\nreturn", lines.join("\n"))).unwrap();
        let shorthand = |step: &Step| {
            let at = program.steps.iter().position(|other| other == step).unwrap();
            steps.split(' ').nth(at).unwrap()
        };
        gather(program.clone()).steps.iter().map(shorthand).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn casts_of_inputs_move_up_unless_the_input_is_overwritten() {
        assert_eq!(gathered("+3 0>3 3=4 +5 1>5 5=6 +7 2>7 7=8"), "+3 +5 +7 0>3 1>5 2>7 3=4 5=6 7=8");
        let overwritten = "+3 0>3 3=4 +5 1>5 5=6 6>2 +7 2>7 7=8";
        assert_eq!(gathered(overwritten), overwritten);
    }

    #[test]
    fn casts_of_results_move_down_with_their_releases() {
        let steps = "0=3 +4 3>4 -3 1=5 +6 5>6 -5 2=7 +8 7>8 -7";
        assert_eq!(gathered(steps), "0=3 1=5 2=7 +4 +6 +8 3>4 5>6 7>8 -3 -5 -7");
    }
}
