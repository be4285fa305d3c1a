//! What small traces become.

use expect_test::{Expect, expect};
use firesteel_functionalize::functionalize;
use firesteel_text::{parse, print};

fn check(trace: &str, expected: Expect) {
    match functionalize(&parse(trace).unwrap()) {
        Ok(pure) => {
            firesteel_ops::verify(&pure.0).unwrap();
            expected.assert_eq(&print(&pure));
        }
        Err(error) => expected.assert_eq(&format!("{error}\n")),
    }
}

#[test]
fn a_write_through_a_view_becomes_the_history_of_its_base() {
    check(
        "t0: f32[4] grad = argument
         t1: f32[4] grad = aten.mul.Tensor t0, 2
         t2: f32[2, 2] grad = view aten.view.default t1, [2, 2]
         t3: f32[2, 2] grad = aten.relu.default t2; write t2, t3
         return t2",
        expect![[r#"
            v0: f32[4] grad = input
            v1: f32[4] grad = aten.mul.Tensor v0, 2 !stale(v1)
            v2: f32[2, 2] grad = aten.view.default v1, [2, 2]
            v3: f32[2, 2] grad = aten.relu.default v2
            v4: f32[4] grad = aten.view.default v3, [4]
            return v4
            boundary
            argument v0
            o0 = output 0 !version(1) !value(v4)
            o1 = view aten.view.default o0, [2, 2]
            return o1
        "#]],
    );
}

#[test]
fn an_untracked_write_keeps_the_old_history() {
    check(
        "t0: f32[4] grad = argument
         t1: f32[4] = view aten.detach.default t0
         t2: f32[4] = aten.neg.default t1; write t1, t2 !untracked !uncounted
         t3: f32[4] grad = aten.exp.default t0
         return t3, t0",
        expect![[r#"
            v0: f32[4] grad = input
            v1: f32[4] = aten.detach.default v0
            v2: f32[4] = aten.neg.default v1
            v3: f32[4] = aten.view.default v2, [4]
            v4: f32[4] grad = firesteel.graft v3, v0
            v5: f32[4] grad = aten.exp.default v4
            overwrite v0, v4
            return v5
            boundary
            argument v0
            write 0
            o0 = output 0 !value(v5)
            o1 = argument 0 !value(v4)
            return o0, o1
        "#]],
    );
}

#[test]
fn a_tracked_write_gives_an_argument_a_history() {
    check(
        "t0: f32[2, 3] = argument; t1: f32[] grad = argument
         t2: f32[3] offset 3 = view aten.select.int t0, 0, 1
         write t2, t1 !reads(t1)
         return t2",
        expect![[r#"
            v0: f32[2, 3] = input
            v1: f32[] grad = input
            v2: f32[3] = aten.select.int v0, 0, 1
            v3: f32[3] grad = aten.copy.default v2, v1
            v4: f32[2, 3] grad = aten.select_scatter.default v0, v3, 0, 1
            return v4
            boundary
            argument v0
            argument v1
            write 0 !history(0) !versions(1)
            o0 = argument 0 !value(v4)
            o1 = view aten.select.int o0, 0, 1
            return o1
        "#]],
    );
}

#[test]
fn a_part_of_a_part_is_written_in_one_step() {
    check(
        "t0: f32[2, 3] = argument; t1: f32[] = argument
         t2: f32[3] offset 3 = view aten.select.int t0, 0, 1
         t3: f32[] offset 5 = view aten.select.int t2, 0, 2
         write t3, t1 !reads(t1)
         return",
        expect![[r#"
            v0: f32[2, 3] = input
            v1: f32[] = input
            v2: f32[3] = aten.select.int v0, 0, 1
            v3: f32[] = aten.select.int v2, 0, 2
            v4: f32[] = aten.copy.default v3, v1
            v5: f32[6] = aten.view.default v0, [6]
            v6: f32[6] = aten.as_strided_scatter.default v5, v4, [], [], 5
            v7: f32[2, 3] = aten.view.default v6, [2, 3]
            overwrite v0, v7
            return
            boundary
            argument v0
            argument v1
            write 0 !versions(1)
            return
        "#]],
    );
}

#[test]
fn copying_a_view_onto_itself_only_moves_the_version() {
    check(
        "t0: f32[4] = argument
         t1: f32[] offset 1 = view aten.select.int t0, 0, 1
         t2: f32[] offset 1 = view aten.select.int t0, 0, 1
         write t2, t1 !reads(t1)
         return",
        expect![[r#"
            v0: f32[4] = input
            v1: f32[] = aten.select.int v0, 0, 1
            v2: f32[] = aten.select.int v0, 0, 1
            return
            boundary
            argument v0
            write 0 !versions(1)
            return
        "#]],
    );
}

#[test]
fn what_is_overwritten_later_is_stale_but_not_the_old_self() {
    check(
        "t0: f32[4] grad = argument
         t1: f32[4] grad = aten.exp.default t0
         t2: f32[4] grad = aten.sin.default t1; write t1, t2
         t3: f32[4] grad = aten.cos.default t1; write t1, t3
         return t1",
        expect![[r#"
            v0: f32[4] grad = input
            v1: f32[4] grad = aten.exp.default v0 !stale(v1)
            v2: f32[4] grad = aten.sin.default v1 !stale(v2)
            v3: f32[4] grad = aten.cos.default v2
            return v3
            boundary
            argument v0
            o0 = output 0 !version(2) !value(v3)
            return o0
        "#]],
    );
}

#[test]
fn pieces_of_an_unsafe_split_do_not_disturb_each_other() {
    check(
        "t0: f32[4] grad = argument
         t1: f32[4] grad = aten.neg.default t0
         t2: f32[2] grad, t3: f32[2] offset 2 grad = view aten.unsafe_split.Tensor t1, 2, 0
         t4: f32[2] grad = aten.sigmoid.default t2; write t2, t4
         t5: f32[2] grad = aten.tanh.default t3; write t3, t5
         t6: f32[2] grad = aten.mul.Tensor t2, t3
         return t6",
        expect![[r#"
            v0: f32[4] grad = input
            v1: f32[4] grad = aten.neg.default v0 !altered(v1)
            v2: f32[2] grad, v3: f32[2] grad = aten.unsafe_split.Tensor v1, 2, 0
            v4: f32[2] grad = aten.sigmoid.default v2
            v5: f32[4] = aten.slice_scatter.default v1, v4, 0, 0, 2, 1
            v6: f32[4] grad = firesteel.graft v5, v1
            v7: f32[2] grad = aten.tanh.default v3
            v8: f32[4] = aten.slice_scatter.default v6, v7, 0, 2, 4, 1
            v9: f32[4] grad = firesteel.graft v8, v6
            v10: f32[2] grad = aten.mul.Tensor v4, v7
            return v10
            boundary
            argument v0
            o0 = output 0 !value(v10)
            return o0
        "#]],
    );
}

#[test]
fn an_unsafe_view_is_returned_as_an_ordinary_tensor() {
    check(
        "t0: f32[4] = argument
         t1: f32[4] = aten.neg.default t0
         t2: f32[2, 2] = view aten._unsafe_view.default t1, [2, 2]
         return t2",
        expect![[r#"
            v0: f32[4] = input
            v1: f32[4] = aten.neg.default v0
            v2: f32[2, 2] = aten._unsafe_view.default v1, [2, 2]
            return v2
            boundary
            argument v0
            o0 = output 0 !value(v2)
            return o0
        "#]],
    );
}

#[test]
fn a_result_with_gaps_is_cut_from_its_storage() {
    check(
        "t0: f32[2] grad = argument
         t1: f32[2]{3} offset 1 grad = aten.neg.default t0
         return t1",
        expect![[r#"
            v0: f32[2] grad = input
            v1: f32[2]{3} grad = aten.neg.default v0
            v2: f32[5] = aten.zeros.default [5], f32, None, cpu
            v3: f32[5] = aten.as_strided_scatter.default v2, v1, [2], [3], 1
            v4: f32[5] grad = aten.as_strided_scatter.default v3, v1, [2], [3], 1
            return v4
            boundary
            argument v0
            o0 = output 0
            o1 = view aten.as_strided.default o0, [2], [3], 1
            o2 = view aten._unsafe_view.default o1, [2]
            return o2
        "#]],
    );
}

#[test]
fn views_of_one_base_among_the_arguments_share_its_history() {
    check(
        "t0: f32[6] = argument; t1: f32[6] grad = argument
         t2: f32[4] grad = argument; t3: f32[4] offset 2 grad = argument
         shared t0: t1, t2, t3 !bases(t2: t1, t3: t1)
         t4: f32[4] grad = aten.neg.default t2; write t2, t4
         t5: f32[4] grad = aten.exp.default t3
         return t5",
        expect![[r#"
            v0: f32[6] = input
            v1: f32[6] grad = input
            v2: f32[4] grad = input
            v3: f32[4] grad = input
            v4: f32[6] grad = firesteel.graft v0, v1
            v5: f32[4] grad = aten.as_strided.default v4, [4], [1], 0
            v6: f32[4] grad = aten.neg.default v5
            v7: f32[6] grad = aten.as_strided_scatter.default v4, v6, [4], [1], 0
            v8: f32[6] = aten.view.default v7, [6]
            v9: f32[4] grad = aten.as_strided.default v7, [4], [1], 2
            v10: f32[4] grad = aten.exp.default v9
            overwrite v0, v8
            return v7, v10
            boundary
            argument v0
            argument v1 offset 0
            argument v2 offset 0
            argument v3 offset 2
            write 0
            write 1 !history(0) !versions(1)
            o0 = output 1 !value(v10)
            return o0
        "#]],
    );
}

#[test]
fn overlap_that_depends_on_a_symbol_is_checked_when_running() {
    check(
        "symbol s0: int !least(0) !hint(3)
         t0: f32[6] = argument; argument s0
         t1: f32[3] = view aten.slice.Tensor t0, 0, 0, 3, 1
         t2: f32[3] offset s0 = view aten.slice.Tensor t0, 0, s0, s0 + 3, 1
         write t1, t2 !reads(t2)
         return",
        expect![[r#"
            symbol s0: int !least(0) !hint(3)
            v0: f32[6] = input
            v1: f32[3] = aten.slice.Tensor v0, 0, 0, 3, 1
            v2: f32[3] = aten.slice.Tensor v0, 0, s0, s0 + 3, 1
            () = aten._assert_scalar.default py.or(py.le(12, 4*s0), py.and(py.le(4*s0, 0), py.le(4*s0 + 12, 12))), "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation." !checked
            v3: f32[3] = aten.copy.default v1, v2
            v4: f32[6] = aten.slice_scatter.default v0, v3, 0, 0, 3, 1
            overwrite v0, v4
            return
            boundary
            argument v0
            argument s0
            write 0 !versions(1)
            return
        "#]],
    );
}

#[test]
fn a_derivative_is_functionalized_too() {
    check(
        "t0: f32[2] grad = argument; t1: f32[2] = argument
         t2: f32[2] grad = user.op.default t0, t1
         derivative (operand 1, tangent 0) for (0) {
             t0: f32[2] = argument; t1: f32[2] = argument
             t2: f32[2] = aten.neg.default t1; write t1, t2
             write t0, t1 !reads(t1)
             return t1
         }
         return t2",
        expect![[r#"
            v0: f32[2] grad = input
            v1: f32[2] = input
            v2: f32[2] grad = user.op.default v0, v1
            derivative (operand 1, tangent 0) for (0) {
                v0: f32[2] = input
                v1: f32[2] = input
                v2: f32[2] = aten.neg.default v1
                v3: f32[2] = aten.copy.default v0, v2
                overwrite v0, v3
                return v2
            }
            return v2
            boundary
            argument v0
            argument v1
            o0 = output 0 !value(v2)
            return o0
        "#]],
    );
}

#[test]
fn an_expanded_target_is_refused() {
    check(
        "t0: f32[2, 3]{0, 1} = argument; t1: f32[] = argument
         write t0, t1 !reads(t1)
         return",
        expect![[r#"
            unsupported operation: more than one element of the written-to tensor refers to a single memory location. Please clone() the tensor before performing the operation.
              at an unknown line
        "#]],
    );
}

#[test]
fn a_partly_overlapping_source_is_refused() {
    check(
        "t0: f32[4] = argument
         t1: f32[3] = view aten.slice.Tensor t0, 0, 0, 3, 1
         t2: f32[3] offset 1 = view aten.slice.Tensor t0, 0, 1, 4, 1
         write t1, t2 !reads(t2)
         return",
        expect![[r#"
            unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory location. Please clone() the tensor before performing the operation.
              at an unknown line
        "#]],
    );
}

#[test]
fn the_gaps_of_an_argument_are_not_guessed() {
    check(
        "t0: f32[3]{2} = argument
         t1: f32[3] = view aten.as_strided.default t0, [3], [1], None
         return t1",
        expect![[r#"
            a strided view that may reach outside the elements of an argument is not compiled
              at an unknown line
        "#]],
    );
}

#[test]
fn a_source_with_gaps_may_lie_between_the_elements_of_its_target_but_not_on_them() {
    let columns = |offset: usize| {
        let text = format!(
            "t0: f32[3, 4] = argument
             t1: f32[2]{{4}} = view aten.as_strided.default t0, [2], [4], 0
             t2: f32[2]{{4}} offset {offset} = view aten.as_strided.default t0, [2], [4], {offset}
             write t1, t2 !reads(t2)
             return"
        );
        functionalize(&parse(&text).unwrap()).is_ok()
    };
    assert_eq!([0, 1, 3, 4, 5].map(columns), [true, true, true, false, true]);
}

#[test]
fn only_the_last_write_before_an_operator_that_may_fail_is_committed() {
    check(
        "t0: f32[4] = argument
         t1: i64[2] = argument
         t2: f32[4] = aten.add.Tensor t0, 1; write t0, t2
         t3: f32[4] = aten.mul.Tensor t0, 2; write t0, t3
         t4: f32[2] = aten.index_select.default t0, 0, t1 !checked
         t5: f32[4] = aten.neg.default t0; write t0, t5
         return t4",
        expect![[r#"
            v0: f32[4] = input
            v1: i64[2] = input
            v2: f32[4] = aten.add.Tensor v0, 1
            v3: f32[4] = aten.mul.Tensor v2, 2
            () = firesteel.commit 0, v3, 2, false !ordered
            v4: f32[2] = aten.index_select.default v3, 0, v1 !checked
            v5: f32[4] = aten.neg.default v3
            overwrite v0, v5
            return v4
            boundary
            argument v0
            argument v1
            write 0 !versions(3)
            o0 = output 0 !value(v4)
            return o0
        "#]],
    );
}
