//! Programs that must run, and what they must give.

use fastrand::Rng;
use firesteel::{Arg, Compiled, DType, Graph, Input, Size, Tensor, args, sizes};

use crate::{Array, Result, assert_close, check_gradients, input, random, run};

#[test]
fn a_transformer_block_has_the_gradients_of_finite_differences() -> Result {
    let (mut g, rng, n) = (Graph::new(), &mut Rng::with_seed(0), Size::symbol(0));
    let x = g.input(DType::F64, sizes![&n, 4])?;
    let (scale, weight) = (input(&mut g, &[4])?, input(&mut g, &[4, 12])?);
    let normal = g.call("native_layer_norm", args![x, [4], scale, Arg::NONE, 1e-5])?;
    let projected = g.call("mm", args![normal, weight])?;
    let mut heads = g.call_all("split", args![projected, 4, 1])?;
    for head in &mut heads {
        let parted = g.call("view", args![*head, sizes![&n, 2, 2]])?;
        *head = g.call("transpose", args![parted, 0, 1])?;
    }
    let keys = g.call("transpose", args![heads[1], 1, 2])?;
    let scores = g.call("bmm", args![heads[0], keys])?;
    let weights = g.call("softmax", args![scores, -1, false])?;
    let mixed = g.call("bmm", args![weights, heads[2]])?;
    let mixed = g.call("permute", args![mixed, [1, 0, 2]])?;
    let mixed = g.call("reshape", args![mixed, [-1, 4]])?;
    g.call("add_", args![mixed, x])?;
    g.call("gelu_", args![mixed, "none"])?;
    let loss = g.call("mean", args![mixed])?;
    for rows in [3, 1] {
        check_gradients(&mut g, loss, &[random(&[rows, 4], rng), random(&[4], rng), random(&[4, 12], rng)])?;
    }
    Ok(())
}

#[test]
fn a_gradient_penalty_has_gradients_too() -> Result {
    let (mut g, rng) = (Graph::new(), &mut Rng::with_seed(0));
    let (x, weight) = (input(&mut g, &[3, 2])?, input(&mut g, &[2, 2])?);
    let hidden = g.call("mm", args![x, weight])?;
    let hidden = g.call("tanh", args![hidden])?;
    let score = g.call("sum", args![hidden])?;
    let slope = g.gradients(score, &[x])?[0];
    let squares = g.call("mul", args![slope, slope])?;
    let penalty = g.call("sum", args![squares])?;
    check_gradients(&mut g, penalty, &[random(&[3, 2], rng), random(&[2, 2], rng)])
}

#[test]
fn a_write_through_detach_is_an_optimizers_step_and_unread_inputs_get_zeros() -> Result {
    let mut g = Graph::new();
    let (w, unread) = (input(&mut g, &[])?, input(&mut g, &[2])?);
    let mut outputs = Vec::new();
    for _ in 0..2 {
        let loss = g.call("mul", args![w, w])?;
        outputs = g.gradients(loss, &[w, unread])?;
        let data = g.call("detach", args![w])?;
        g.call("sub_", args![data, outputs[0], 0.25])?;
    }
    let stopped = g.call("detach", args![w])?;
    outputs.extend(g.gradients(stopped, &[w])?);
    g.set_outputs(&outputs)?;
    let got = run(&g.compile()?, &[(vec![], vec![8.0]), (vec![2], vec![1.0; 2])])?;
    assert_eq!(got.into_iter().take(4).flat_map(|(_, elements)| elements).collect::<Vec<_>>(), [8., 0., 0., 0., 2.]);
    Ok(())
}

#[test]
fn symbols_broadcast_and_squeeze_at_one_and_may_be_zero() -> Result {
    let mut g = Graph::new();
    let (a, b) = (g.input(DType::F64, sizes![Size::symbol(0)])?, g.input(DType::F64, sizes![Size::symbol(1)])?);
    let tail = g.call("slice", args![b, 0, 1])?;
    let sum = g.call("add", args![a, tail])?;
    let squeezed = g.call("squeeze", args![a])?;
    g.set_outputs(&[sum, squeezed])?;
    let compiled = g.compile()?;
    let count = |length: usize| (vec![length], (0..length).map(|at| at as f64).collect::<Vec<_>>());
    let sums = |a, b| run(&compiled, &[count(a), count(b)]).map(|mut all| (all.remove(0).1, all.remove(0).0));
    assert_eq!(sums(3, 4)?, (vec![1., 3., 5.], vec![3]));
    assert_eq!(sums(3, 2)?, (vec![1., 2., 3.], vec![3]));
    assert_eq!(sums(1, 4)?, (vec![1., 2., 3.], vec![]));
    assert_eq!(sums(0, 1)?, (vec![], vec![0]));
    assert!(sums(3, 3).unwrap_err().to_string().contains("aten.add.Tensor does not take (f64[3], f64[2])"));
    Ok(())
}

/// A scale keeps a product from the runtime's own routines, so this is what runs on any other processor.
#[test]
fn products_of_every_float_type_and_layout_agree_with_a_loop() -> Result {
    let rng = &mut Rng::with_seed(0);
    for (dtype, tolerance) in [(DType::F64, 1e-12), (DType::F32, 1e-4), (DType::F16, 2e-2), (DType::BF16, 2e-1)] {
        for ([batch, rows, depth, columns], alpha) in
            [([2, 3, 5, 1], 2.), ([1, 131, 70, 67], 2.), ([3, 9, 4, 7], 1.), ([2, 2, 0, 3], 2.)]
        {
            let inputs =
                [random(&[columns], rng), random(&[batch, depth, rows], rng), random(&[batch, depth, columns], rng)];
            let mut g = Graph::new();
            let mut narrow =
                |(sizes, _): &Array| input(&mut g, sizes).and_then(|x| g.call("_to_copy", args![x, dtype]));
            let (bias, left, right) = (narrow(&inputs[0])?, narrow(&inputs[1])?, narrow(&inputs[2])?);
            let left = g.call("transpose", args![left, 1, 2])?;
            let product = g.call("baddbmm", args![bias, left, right, 1, alpha])?;
            let product = g.call("_to_copy", args![product, DType::F64])?;
            g.set_outputs(&[product])?;
            let element = |at: usize| {
                let (matrix, row, column) = (at / columns / rows, at / columns % rows, at % columns);
                let term = |k| {
                    inputs[1].1[(matrix * depth + k) * rows + row]
                        * inputs[2].1[(matrix * depth + k) * columns + column]
                };
                inputs[0].1[column] + alpha * (0..depth).map(term).sum::<f64>()
            };
            let want: Vec<_> = (0..batch * rows * columns).map(element).collect();
            assert_close(&run(&g.compile()?.with_threads(3)?, &inputs)?[0].1, &want, tolerance);
        }
    }
    Ok(())
}

#[test]
fn threads_share_one_compiled_graph() -> Result {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Graph, Compiled, Tensor, firesteel::Error)>();
    let mut g = Graph::new();
    let x = g.input(DType::I64, sizes![Size::symbol(0)])?;
    let sum = g.call("sum", args![x])?;
    g.set_outputs(&[sum])?;
    let compiled = &g.compile()?.with_threads(2)?;
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || {
                for length in [1, 7, 300_000 + thread] {
                    let outputs = compiled.run([Input::new(&vec![2i64; length], &[length])]).unwrap();
                    assert_eq!(outputs[0].as_slice(), Ok(&[2 * length as i64][..]));
                }
            });
        }
    });
    Ok(())
}

#[test]
fn a_pure_graph_parses_with_its_overwrites() -> Result {
    let graph: Graph = "\u{feff}v0: f64[2, 2] = input\r\n\r\nv1: f64[2, 2]{1, 2} = aten.t.default v0\r
        v2: f64[4] = aten.view.default v1, [4]
        v3: f64[2] = aten.as_strided.default v2, [2], [2], 1
        v4: f64[2, 2] = aten.neg.default v0
        overwrite v0, v4
        return v1, v3"
        .parse()?;
    let got = run(&graph.compile()?, &[(vec![2, 2], vec![1., 2., 3., 4.])])?;
    assert_eq!([&got[0].1[..], &got[1].1, &got[2].1].concat(), [1., 3., 2., 4., 3., 4., -1., -2., -3., -4.]);
    Ok(())
}

#[test]
fn defaults_may_be_left_out() -> Result {
    let (mut g, rng) = (Graph::new(), &mut Rng::with_seed(0));
    let (x, y) = (input(&mut g, &[3, 4])?, input(&mut g, &[3, 4])?);
    let calls = [
        ("celu", 1, args![x, 1.0].to_vec()),
        ("diag_embed", 1, args![x, 0, -2, -1].to_vec()),
        ("elu", 1, args![x, 1, 1, 1].to_vec()),
        ("hardshrink", 1, args![x, 0.5].to_vec()),
        ("hardtanh", 1, args![x, -1, 1].to_vec()),
        ("huber_loss", 2, args![x, y, 1, 1.0].to_vec()),
        ("rot90", 1, args![x, 1, [0, 1]].to_vec()),
        ("smooth_l1_loss", 2, args![x, y, 1, 1.0].to_vec()),
        ("softplus", 1, args![x, 1, 20].to_vec()),
        ("softshrink", 1, args![x, 0.5].to_vec()),
    ];
    let mut outputs = Vec::new();
    for (name, required, all) in &calls {
        outputs.extend([g.call(name, &all[..*required])?, g.call(name, all)?]);
    }
    g.set_outputs(&outputs)?;
    let inputs: [Array; 2] = [(); 2].map(|()| (vec![3, 4], (0..12).map(|_| 6.0 * rng.f64() - 3.0).collect()));
    for ((name, ..), pair) in calls.iter().zip(run(&g.compile()?, &inputs)?.chunks(2)) {
        assert_eq!(pair[0], pair[1], "{name}");
    }
    Ok(())
}

#[test]
fn the_size_of_a_slice_of_slices_stays_short() -> Result {
    let mut g = Graph::new();
    let mut tail = g.input(DType::F64, sizes![Size::symbol(0)])?;
    for _ in 0..14 {
        tail = g.call("slice", args![tail, 0, 1])?;
    }
    assert!(g.sizes(tail)?[0].to_string().len() < 1000);
    g.set_outputs(&[tail])?;
    let compiled = g.compile()?;
    let counted = |length: u32| -> Array { (vec![length as usize], (0..length).map(f64::from).collect()) };
    assert_eq!(run(&compiled, &[counted(17)])?[0].1, [14.0, 15.0, 16.0]);
    assert!(run(&compiled, &[counted(9)])?[0].1.is_empty());
    Ok(())
}
