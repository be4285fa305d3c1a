//! What must be refused, with which error and which words.

use firesteel::{Arg, DType, Error, Graph, Input, Size, args, sizes};

use crate::{Result, input, run};

macro_rules! assert_refused {
    ($outcome:expr, $variant:pat, $words:expr) => {
        let error = $outcome.unwrap_err();
        assert!(matches!(error, $variant) && error.to_string().contains($words), "{error:?}");
    };
}

#[test]
fn a_bad_call_names_its_line_and_leaves_the_graph_as_it_was() -> Result {
    let mut g = Graph::new();
    let (x, row, count) = (input(&mut g, &[2, 3])?, input(&mut g, &[3])?, g.input(DType::I64, sizes![3])?);
    let (transposed, before) = (g.call("t", args![x])?, g.to_string());
    assert_refused!(g.call("add", args![x, transposed]), Error::Invalid(_), &format!("refusals.rs:{}", line!()));
    assert_refused!(g.call("view", args![transposed, [6]]), Error::Invalid(_), "use reshape");
    assert_refused!(g.call("select", args![x, 0, 2]), Error::Invalid(_), "does not take (f64[2, 3], 0, 2)");
    assert_refused!(g.call("as_strided", args![row, [2], [3], 0]), Error::Invalid(_), "does not take");
    assert_refused!(g.call("add_", args![row, x]), Error::Invalid(_), "does not fit");
    assert_refused!(g.call("mul_", args![count, 0.5]), Error::Invalid(_), "does not fit");
    assert_refused!(g.call("max", args![x, 1]), Error::Invalid(_), "name an overload of aten.max");
    assert_refused!(g.call("empty_like", args![x]), Error::Invalid(_), "use zeros");
    assert_refused!(g.call("zeros", args![[1i64 << 40, 1 << 40]]), Error::Invalid(_), "no memory could hold");
    assert_refused!(g.call("neg", args![input(&mut Graph::new(), &[])?]), Error::Invalid(_), "another graph");
    assert_refused!(g.call("linalg_qr", args![x]), Error::NeedsPyTorch { .. }, "aten.linalg_qr needs PyTorch");
    assert_refused!(g.input(DType::F32, sizes![-1]), Error::Invalid(_), "negative");
    assert_refused!(g.gradients(x, &[x]), Error::Invalid(_), "only one float");
    assert_eq!(g.to_string(), before);

    let loss = g.call("sum", args![x])?;
    assert_refused!(g.gradients(loss, &[transposed]), Error::Invalid(_), "own inputs");
    assert_refused!(g.gradients(loss, &[count]), Error::Invalid(_), "input 2 is no float");
    g.call("zeros", args![sizes![Size::symbol(3)]])?;
    assert_refused!(g.compile(), Error::Invalid(_), "s3 has no value");
    Ok(())
}

#[test]
fn a_write_that_overlaps_what_it_reads_is_refused_at_the_sizes_where_it_does() -> Result {
    let mut g = Graph::new();
    let x = g.input(DType::F64, sizes![Size::symbol(0)])?;
    let (head, tail) = (g.call("slice", args![x, 0, 0, 2])?, g.call("slice", args![x, 0, -2])?);
    g.call("add_", args![head, tail])?;
    let compiled = g.compile()?;
    assert_eq!(run(&compiled, &[(vec![4], vec![1., 2., 3., 4.])])?[0].1, [4., 6., 3., 4.]);
    assert_refused!(run(&compiled, &[(vec![3], vec![1.; 3])]), Error::Mismatch(_), "single memory location");
    Ok(())
}

#[test]
fn a_bad_run_changes_no_input_and_the_next_one_works() -> Result {
    let mut g = Graph::new();
    let (table, index) = (g.input(DType::F32, sizes![Size::symbol(0)])?, g.input(DType::I64, sizes![1])?);
    let picked = g.call("index_select", args![table, 0, index])?;
    g.call("add_", args![table, picked])?;
    let (compiled, mut data) = (g.compile()?, [1f32, 2.]);
    let mut call = |sizes: &[usize], at: i64| compiled.run([Input::mutable(&mut data, sizes), Input::new(&[at], &[1])]);
    assert_refused!(call(&[2], 2), Error::Data(_), "out of range");
    assert_refused!(call(&[3], 0), Error::Mismatch(_), "input 0 has 2 elements, and the sizes [3]");
    assert_refused!(call(&[usize::MAX], 0), Error::Mismatch(_), "input 0");
    assert_refused!(call(&[1, 2], 0), Error::Mismatch(_), "input 0 is f32[1, 2], and the graph takes f32[s0]");
    call(&[2], 1)?;
    assert_eq!(data, [3., 4.]);
    assert_refused!(compiled.run([]), Error::Mismatch(_), "takes 2 inputs, and got 0");
    assert_refused!(compiled.run([Input::new(&data, &[2]), Input::new(&[0i32], &[1])]), Error::Mismatch(_), "i32[1]");
    assert_refused!(compiled.with_threads(usize::MAX), Error::Resources(_), "the most is");
    Ok(())
}

#[test]
fn a_missing_derivative_is_named() -> Result {
    let mut g = Graph::new();
    let x = input(&mut g, &[])?;
    let loss = g.call("floor_divide", args![x, x, Arg::NONE])?;
    g.gradients(loss, &[x])?;
    assert_refused!(g.compile(), Error::Unsupported(_), "no derivative for this call of aten.floor_divide");
    Ok(())
}

#[test]
fn the_types_in_a_text_are_not_believed() {
    let parse = |line: &str| Graph::parse(&format!("t0: f32[4] = argument\n\n  {line}\nt9: f32[2] = argument\nreturn"));
    assert_refused!(parse("t1: f32[400] = aten.neg.default t0"), Error::Parse { line: 3, column: 3, .. }, "f32[4]");
    assert_refused!(
        parse("t1: f32[9] = view aten.view.default t0, [9]"),
        Error::Parse { line: 3, .. },
        "does not take"
    );
    assert_refused!(parse("t1: f32[4] = aten.t.default t0"), Error::Parse { line: 3, .. }, "`view` must stand");
    assert_refused!(parse("t1: f32[4]@cuda:0 = argument"), Error::Parse { line: 3, .. }, "only PyTorch");
    assert_refused!(parse("t1: f32[4] = my.op.default t0"), Error::NeedsPyTorch { .. }, "my.op.default needs PyTorch");
    assert_refused!(parse("t1: f32[4 = argument"), Error::Parse { line: 3, column: 13, .. }, "expected `]`");
    assert_refused!(Graph::parse("p0: f32[] = input\nreturn p0"), Error::Parse { line: 1, .. }, "a later stage");
}
