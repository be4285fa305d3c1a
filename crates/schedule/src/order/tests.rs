use firesteel_ir::program::{Program, Step};

use super::{Entry, batches, gather, waits};

const COPY: &str = "kernel k0 {
    rows [] spaces [[8]] buffers [f32, f32] params []
    r0: f32 = load m0[0, inner0.0: 1]
    store m1[0, inner0.0: 1], r0 !space(0)
}";

/// Runs a pass on a program in which `b0` to `b2` are inputs, and gives its steps in the same shorthand: `+3` allocates,
/// `-3` releases, `0>3` copies, `3=4` calls a library, `3~4` starts a collective, and `?4` waits for that one.
/// `[2]` and `{2}` begin an ordered and an unordered batch.
fn reordered(pass: fn(&Program) -> Vec<Entry>, elements: usize, steps: &str) -> String {
    let ty = format!("f32[{elements}]@cuda:0");
    let spell = |step: &str| {
        let at = step.find(|c: char| !c.is_ascii_digit()).unwrap();
        match (&step[..at], &step[at..=at], &step[at + 1..]) {
            (_, "+", buffer) => format!("b{buffer}: {ty} = allocate"),
            (_, "-", buffer) => format!("release b{buffer}"),
            (_, "?", stream) => format!("wait stream{stream}"),
            (from, ">", to) => format!("launch k0 \"copy\" cuda:0 (b{from}, b{to}) ()"),
            (from, "~", to) => format!("b{to}: {ty} = start stream{to} test.gather b{from} !async"),
            (from, _, to) => format!("b{to}: {ty} = call test.sin b{from}"),
        }
    };
    let inputs = (0..3).map(|input| format!("b{input}: {ty} = input"));
    let lines: Vec<String> = inputs.chain(steps.split(' ').map(spell)).collect();
    let copy = COPY.replace('8', &elements.to_string());
    let program: Program = firesteel_text::parse(&format!("{copy}\n{}\nreturn", lines.join("\n"))).unwrap();
    let shorthand = |entry| match entry {
        Entry::Old(at) => steps.split(' ').nth(at).unwrap().to_owned(),
        Entry::New(Step::Batch(batch)) if batch.unordered => format!("{{{}}}", batch.launches),
        Entry::New(Step::Batch(batch)) => format!("[{}]", batch.launches),
        Entry::New(other) => panic!("{other:?}"),
    };
    pass(&program).into_iter().map(shorthand).collect::<Vec<_>>().join(" ")
}

#[test]
fn casts_of_inputs_move_up_unless_the_input_is_overwritten() {
    let gathered = |steps| reordered(gather::gather, 8, steps);
    assert_eq!(gathered("+3 0>3 3=4 +5 1>5 5=6 +7 2>7 7=8"), "+3 +5 +7 0>3 1>5 2>7 3=4 5=6 7=8");
    let overwritten = "+3 0>3 3=4 +5 1>5 5=6 6>2 +7 2>7 7=8";
    assert_eq!(gathered(overwritten), overwritten);
}

#[test]
fn casts_of_results_move_down_with_their_releases() {
    let steps = "0=3 +4 3>4 -3 1=5 +6 5>6 -5 2=7 +8 7>8 -7";
    assert_eq!(reordered(gather::gather, 8, steps), "0=3 1=5 2=7 +4 +6 +8 3>4 5>6 7>8 -3 -5 -7");
}

#[test]
fn independent_launches_form_waves_and_one_that_none_waits_for_goes_last() {
    let steps = "+3 0>3 +4 3>4 -3 +5 1>5 5>1 +6 2>6 +7 2>7";
    assert_eq!(reordered(batches::form, 8, steps), "+3 +4 +5 +6 +7 {2} 0>3 1>5 {4} 3>4 5>1 2>6 2>7 -3");
}

#[test]
fn a_chain_is_one_ordered_batch_whose_memory_outlasts_it() {
    let steps = "+3 0>3 +4 3>4 -3 +5 4>5 -4 5=6 6>0";
    assert_eq!(reordered(batches::form, 8, steps), "+3 [3] 0>3 +4 3>4 +5 4>5 -3 -4 5=6 6>0");
    assert_eq!(reordered(batches::form, 1 << 20, steps), steps);
}

#[test]
fn a_wait_sinks_to_the_first_use_and_holds_the_operand() {
    let sunk = |steps| reordered(waits::sink, 8, steps);
    assert_eq!(sunk("0=3 3~4 ?4 -3 1=5 4=6"), "0=3 3~4 1=5 ?4 -3 4=6");
    assert_eq!(sunk("0~3 ?3 1~4 ?4 0=5 4=6"), "0~3 1~4 0=5 ?4 4=6 ?3");
    assert_eq!(sunk("0~3 ?3 1=4 4>0 2=5"), "0~3 1=4 ?3 4>0 2=5");
}

#[test]
fn the_memory_in_flight_is_bounded() {
    let steps = "0~3 ?3 -0 1~4 ?4 -1 2~5 ?5 -2";
    assert_eq!(reordered(waits::sink, 8, steps), "0~3 1~4 2~5 ?3 -0 ?4 -1 ?5 -2");
    assert_eq!(reordered(waits::sink, 1 << 25, steps), "0~3 1~4 ?3 -0 2~5 ?4 -1 ?5 -2");
}

#[test]
fn operands_do_not_pile_up_across_layers_but_may_in_a_burst() {
    let sunk = |steps| reordered(waits::sink, 1 << 20, steps);
    assert_eq!(sunk("0=3 3~4 ?4 -3 1=5 5~6 ?6 -5 2=7 7~8 ?8 -7"), "0=3 3~4 1=5 5~6 2=7 ?4 -3 7~8 ?6 -5 ?8 -7");
    assert_eq!(sunk("0~3 ?3 -0 1~4 ?4 -1 2~5 ?5 -2"), "0~3 1~4 2~5 ?3 -0 ?4 -1 ?5 -2");
}

#[test]
fn independent_launches_in_a_chain_form_a_wave_unless_they_are_tiny() {
    let steps = "+3 0>3 +4 3>4 +5 4>5 +6 5>6 +7 5>7 -5";
    assert_eq!(reordered(batches::form, 8, steps), "+3 [5] 0>3 +4 3>4 +5 4>5 +6 5>6 +7 5>7 -5");
    assert_eq!(reordered(batches::form, 1 << 13, steps), "+3 +4 +5 +6 +7 [3] 0>3 3>4 4>5 {2} 5>6 5>7 -5");
}
