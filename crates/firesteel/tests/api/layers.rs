//! Convolution, attention and recurrent layers, against their definitions and against central differences.

use firesteel::{Arg, DType, Error, Graph, Input, Size, Value, args, sizes};

use crate::{Array, Result, assert_close, check_gradients, input, random, run};

/// A graph with an input of each of these sizes, and values for them.
fn with_inputs<const N: usize>(sizes: [&[usize]; N]) -> (Graph, [Value; N], Vec<Array>) {
    let (mut graph, mut rng) = (Graph::new(), fastrand::Rng::with_seed(N as u64));
    let values = sizes.map(|sizes| input(&mut graph, sizes).unwrap());
    (graph, values, sizes.iter().map(|sizes| random(sizes, &mut rng)).collect())
}

/// A loss to which no two elements are alike.
fn sum_of_sines(graph: &mut Graph, values: &[Value]) -> Result<Value> {
    let mut total = graph.call("zeros", args![sizes![], DType::F64])?;
    for &value in values {
        let sines = graph.call("sin", args![value])?;
        let sum = graph.call("sum", args![sines])?;
        total = graph.call("add", args![total, sum])?;
    }
    Ok(total)
}

#[test]
fn a_convolution_slides_its_filter_at_any_length() -> Result {
    let mut g = Graph::new();
    let (x, weight) = (g.input(DType::F32, sizes![1, 4, Size::symbol(0)])?, g.input(DType::F32, sizes![4, 4, 2])?);
    let y = g.call("conv1d", args![x, weight, Arg::NONE, 2, 1])?;
    g.set_outputs(&[y])?;
    let compiled = g.compile()?;
    let weight: Vec<f32> = (0..32).map(|at| at as f32 - 9.0).collect();
    for length in [1, 6, 7] {
        let x: Vec<f32> = (0..4 * length).map(|at| (at * at % 11) as f32).collect();
        let padded =
            |channel: usize, at: usize| if (1..=length).contains(&at) { x[channel * length + at - 1] } else { 0.0 };
        let sum = |filter: usize, place: usize| {
            (0..8).map(|at| weight[filter * 8 + at] * padded(at / 2, 2 * place + at % 2)).sum()
        };
        let want: Vec<f32> = (0..4).flat_map(|filter| (0..=length / 2).map(move |place| sum(filter, place))).collect();
        let got = compiled.run([Input::new(&x, &[1, 4, length]), Input::new(&weight, &[4, 4, 2])])?;
        assert_eq!(got[0].as_slice::<f32>()?, want);
    }
    Ok(())
}

#[test]
fn convolutions_have_gradients() -> Result {
    let (mut g, [x, weight, bias, back], inputs) = with_inputs([&[2, 4, 5, 4], &[6, 2, 2, 3], &[6], &[6, 1, 3, 2]]);
    let y = g.call("conv2d", args![x, weight, bias, [2, 1], [1, 2], [1, 2], 2])?;
    let z = g.call("conv_transpose2d", args![y, back, Arg::NONE, 2, 1, 1, 3])?;
    assert_eq!((g.sizes(y)?, g.sizes(z)?), (sizes![2, 6, 3, 4].into(), sizes![2, 3, 6, 7].into()));
    let loss = sum_of_sines(&mut g, &[z])?;
    check_gradients(&mut g, loss, &inputs)
}

#[test]
fn causal_attention_weighs_the_values_so_far() -> Result {
    let (mut g, [query, key, value], inputs) = with_inputs([&[1, 2, 2, 4], &[1, 1, 2, 4], &[1, 1, 2, 3]]);
    let y = g.call("scaled_dot_product_attention", args![query, key, value, Arg::NONE, 0.0, true, Arg::NONE, true])?;
    g.set_outputs(&[y])?;
    let [q, k, v] = [0, 1, 2].map(|at| &inputs[at].1);
    let mut want = Vec::new();
    for head in 0..2 {
        let score = |key: usize| ((0..4).map(|at| q[head * 8 + 4 + at] * k[key * 4 + at]).sum::<f64>() / 2.0).exp();
        want.extend(&v[..3]);
        want.extend((0..3).map(|at| (score(0) * v[at] + score(1) * v[3 + at]) / (score(0) + score(1))));
    }
    assert_close(&run(&g.compile()?, &inputs)?[0].1, &want, 1e-12);
    Ok(())
}

#[test]
fn attention_has_gradients_by_its_mask_too() -> Result {
    let (mut g, [query, key, value, mask], inputs) =
        with_inputs([&[2, 2, 3, 4], &[2, 2, 5, 4], &[2, 2, 5, 4], &[3, 5]]);
    let y = g.call("scaled_dot_product_attention", args![query, key, value, mask])?;
    let fused = args![query, key, value, 0.0, true, Arg::NONE, Arg::NONE];
    let z = g.call("_scaled_dot_product_flash_attention_for_cpu", fused)?;
    let loss = sum_of_sines(&mut g, &[y, z])?;
    check_gradients(&mut g, loss, &inputs)
}

#[test]
fn a_recurrent_layer_carries_its_state() -> Result {
    let (mut g, [x, first, of_input, of_state], inputs) = with_inputs([&[3, 1, 1], &[1, 1, 1], &[1, 1], &[1, 1]]);
    let results = g.call_all("rnn_tanh", args![x, first, [of_input, of_state], false])?;
    g.set_outputs(&results)?;
    let step = |state: &mut f64, x: &f64| {
        *state = (inputs[2].1[0] * x + inputs[3].1[0] * *state).tanh();
        Some(*state)
    };
    let want: Vec<f64> = inputs[0].1.iter().scan(inputs[1].1[0], step).collect();
    let got = run(&g.compile()?, &inputs)?;
    assert_close(&got[0].1, &want, 1e-12);
    assert_close(&got[1].1, &want[2..], 1e-12);
    Ok(())
}

#[test]
fn recurrent_layers_have_gradients_and_their_text_parses() -> Result {
    let (mut g, [x, hidden, memory, a, b, c, d, e], inputs) =
        with_inputs([&[2, 3, 2], &[2, 2, 3], &[2, 2, 3], &[12, 2], &[12, 3], &[12], &[9, 6], &[9, 3]]);
    let params = [a, b, c, c, a, b, c, c];
    let mut results = g.call_all("lstm", args![x, [hidden, memory], params, true, 1, 0.0, false, true, true])?;
    let first = g.call("slice", args![results[1], 0, 0, 1])?;
    results.extend(g.call_all("gru", args![results[0], first, [d, e], false, 1, 0.0, false, false, true])?);
    let loss = sum_of_sines(&mut g, &results)?;
    check_gradients(&mut g, loss, &inputs)?;
    assert_eq!(run(&Graph::parse(&g.to_string())?.compile()?, &inputs)?, run(&g.compile()?, &inputs)?);
    Ok(())
}

#[test]
fn sizes_that_do_not_fit_are_refused() {
    let (mut g, [x, weight, state], _) = with_inputs([&[1, 3, 4], &[2, 2, 3], &[1, 3, 2]]);
    assert!(matches!(g.call("conv1d", args![x, weight]), Err(Error::Invalid(_))));
    assert!(matches!(g.call("conv2d", args![x, weight]), Err(Error::Invalid(_))));
    assert!(matches!(g.call("scaled_dot_product_attention", args![x, weight, weight]), Err(Error::Invalid(_))));
    assert!(matches!(g.call("gru", args![x, state, [weight, weight], false]), Err(Error::Invalid(_))));
}
