//! Programs that are broken on purpose, each of which the verifier must refuse for its own reason.

use firesteel_ir::program::{Program, Step};
use firesteel_text::{parse, print};

const COPY: &str = "symbol s0: int !least(2) !hint(5)
symbol s1: int !least(0) !hint(3)
kernel k0 {
    rows [] spaces [[8]] buffers [f32, f32] params []
    r0: f32 = load m0[0, inner0.0: 1]
    store m1[0, inner0.0: 1], r0 !space(0)
}
";

fn program(steps: &str) -> Result<Program, String> {
    parse(&format!("{COPY}{steps}")).map_err(|error| error.message)
}

#[track_caller]
fn assert_refused(steps: &str, reason: &str) {
    let message = program(steps).expect_err("it is broken");
    assert!(message.ends_with(reason), "{message}");
}

#[test]
fn buffers_are_used_only_while_they_are_alive() {
    let sound =
        program("b0: f32[8] = input; b1: f32[8] = allocate; launch k0 \"copy\" cpu (b0, b1) (); release b0; return b1");
    let damaged = |damage: fn(&mut Vec<Step>)| {
        let mut program = sound.clone().unwrap();
        damage(&mut program.steps);
        program.verify().unwrap_err().0
    };
    assert_eq!(damaged(|steps| steps.swap(0, 1)), "b1 is used before it is defined");
    assert_eq!(damaged(|steps| steps.swap(1, 2)), "b0 is used after it is freed");
    assert_eq!(damaged(|steps| steps.push(steps[0].clone())), "b1 is defined twice");
    assert_eq!(damaged(|steps| steps.clear()), "the output b1 is not alive");
    assert_refused("b0: f32[8] = allocate; return b0, b0", "b0 is returned twice");
    assert_refused("b0: f32[8] = allocate; stamp b0; return", "b0 is stamped, but no held input");
}

#[test]
fn types_agree() {
    let launch =
        |ty: &str, rest: &str| format!("b0: f32[8] = input; b1: {ty} = input; launch k0 \"copy\" cpu {rest}; return");
    assert_refused(&launch("i32[8]", "(b0, b1) ()"), "`copy` takes f32 on cpu, and b1 is a i32[8]");
    assert_refused(&launch("f32[8]@cuda:0", "(b0, b1) ()"), "b1 is a f32[8]@cuda:0");
    assert_refused(&launch("f32[8]", "(b0) ()"), "`copy` takes 2 buffers");
    assert_refused(&launch("f32[8]", "(b0, b1) (1)"), "`copy` takes 0 parameters");
    assert_refused(&launch("f32[8]", "(b1, b1) ()"), "`copy` stores to b1, which it is given twice");
    assert_refused("b0: f32[8] = allocate; b1: f32[9] = reuse b0; return", "b1 is a f32[9], and reuses a f32[8]");
}

#[test]
fn windows_stay_within_their_buffers() {
    let window = |window: &str| format!("b0: f32[s0, 4] = input; () = call test.read b0{window}; return");
    program(&window("(3, [s0], [4])")).unwrap();
    program(&window("(99, [0], [4])")).unwrap();
    assert_refused(&window("(4, [s0], [4])"), "a window leaves b0");
    assert_refused(&window("(-1, [2], [1])"), "a window leaves b0");
}

#[test]
fn a_symbol_is_bound_before_its_use() {
    let (bind, using) = ("s1 = call test.item b0 !ordered", "b1: f32[s1] = allocate");
    program(&format!("b0: f32[] = input; {bind}; {using}; return")).unwrap();
    assert_refused(&format!("b0: f32[] = input; {using}; {bind}; return"), "s1 is used before it is bound");
}

#[test]
fn a_batch_is_whole_and_an_unordered_one_has_no_hazard() {
    let inputs = "b0: f32[8]@cuda:0 = input; b1: f32[8]@cuda:0 = input; b2: f32[8]@cuda:0 = input";
    let batch = |head: &str, between: &str, second: &str| {
        let launch = |buffers| format!("launch k0 \"copy\" cuda:0 ({buffers}) ()");
        format!("{inputs}\n{head}\n{}\n{between}\n{}\nreturn", launch("b0, b1"), launch(second))
    };
    program(&batch("batch 2", "", "b1, b2")).unwrap();
    program(&batch("batch 2 !unordered", "", "b0, b2")).unwrap();
    assert_refused(&batch("batch 2 !unordered", "", "b1, b2"), "race on b1");
    assert_refused(&batch("batch 2 !unordered", "", "b2, b0"), "race on b0");
    assert_refused(&batch("batch 2", "release b0", "b1, b2"), "a batch is interrupted");
    assert_refused(&batch("batch 3", "", "b1, b2"), "a batch has too few launches");
}

#[test]
fn buffers_in_flight_are_left_alone_until_the_wait() {
    let started =
        |rest: &str| format!("b0: f32[8] = input; b1: f32[8] = start stream0 test.sum b0 !async; {rest}; return");
    let sound = program(&started("() = call test.read b0; wait stream0; release b0")).unwrap();
    assert_eq!(parse::<Program>(&print(&sound)).unwrap(), sound);
    assert_refused(&started("release b0; wait stream0"), "b0 is touched before the wait for stream0");
    assert_refused(
        &started("() = call test.fill b0 !writes(0); wait stream0"),
        "b0 is touched before the wait for stream0",
    );
    assert_refused(&started("() = call test.read b1; wait stream0"), "b1 is touched before the wait for stream0");
    assert_refused(&started("wait stream1"), "nothing was started on stream1");
    assert_refused(&started("() = call test.read b0"), "stream0 is never waited for");
    assert_refused("() = call test.sum !async; return", "test.sum must be started and waited for");
}

#[test]
fn live_buffers_do_not_overlap_in_the_arena() {
    let placed = |between: &str, offset: &str, end: &str| {
        let second = format!("b2: f32[8] = allocate !arena({offset})");
        format!("arena 32*s0 + 32\nb1: f32[s0, 8] = allocate !arena(0)\n{between}\n{second}\n{end}")
    };
    let sound = program(&placed("", "32*s0", "return")).unwrap();
    assert_eq!(parse::<Program>(&print(&sound)).unwrap(), sound);
    program(&placed("release b1", "16", "return")).unwrap();
    // It is clear of the first at the hint, and not at every size.
    assert_refused(&placed("", "160", "return").replace("+ 32", "+ 320"), "b1 may overlap b0 in the arena");
    assert_refused(&placed("b3: f32[8, s0] = reuse b1", "0", "return"), "may overlap b0 in the arena");
    assert_refused(&placed("", "32*s0 + 16", "return"), "b1 may leave the arena");
    assert_refused(&placed("release b1", "4", "return"), "b1 is not aligned");
    assert_refused(&placed("", "32*s0", "return b2"), "b1 is in the arena, but must be a tensor");
    assert_refused(&placed("() = call test.read b1", "32*s0", "return"), "b0 is in the arena, but must be a tensor");
}
