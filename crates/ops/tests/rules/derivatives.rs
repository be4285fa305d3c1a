//! Each derivative against central differences of the operator's own lowering, with constant and symbolic sizes.

use firesteel_interpreter::prim::interpret;
use firesteel_interpreter::{Tensor, evaluate_sizes};
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Bindings, DType, Element, ScalarKind, Size, SourceLoc, Symbol, aten};
use firesteel_ops::{emit, has_derivative, lower, verify, vjp};

use crate::{Sample, parse};

const STEP: f64 = 1e-6;
const LARGEST_SIZE: i64 = 24;

fn symbol(size: i64) -> Symbol {
    Symbol { id: size as u32, kind: ScalarKind::Int, least: Some(2), hint: size }
}

fn bindings() -> Bindings {
    let mut bindings = Bindings::default();
    (2..=LARGEST_SIZE).for_each(|size| bindings.set(symbol(size), Element::int(DType::I64, size)));
    bindings
}

fn draw(sample: &Sample, rng: &mut fastrand::Rng) -> Tensor {
    Tensor::from_fn(sample.dtype, &sample.sizes, |_| match sample.dtype {
        DType::F64 => {
            Element::float(DType::F64, (0.2 + 0.7 * rng.f64()) * if sample.signed && rng.bool() { -1.0 } else { 1.0 })
        }
        dtype => Element::int(dtype, rng.i64(0..sample.below)),
    })
}

fn run(graph: &Graph, outputs: &[Value], inputs: &[Tensor]) -> Vec<Tensor> {
    let graph = Graph { outputs: outputs.to_vec(), ..graph.clone() };
    verify(&graph).unwrap();
    let lowered = lower(&graph).unwrap();
    lowered.verify().unwrap();
    interpret(&lowered, inputs, &mut bindings()).unwrap().outputs
}

fn dot(a: &[Tensor], b: &[Tensor]) -> f64 {
    a.iter().zip(b).flat_map(|(a, b)| a.to_f64().into_iter().zip(b.to_f64())).map(|(a, b)| a * b).sum()
}

/// Checks the gradient of each float operand but those in `fixed`, given gradients for the first `results` results.
fn check_call(text: &str, results: usize, fixed: &[usize], size: fn(i64) -> Size) {
    let ((op, args), mut rng) = (parse(text), fastrand::Rng::with_seed(7));
    assert_eq!(has_derivative(op, &args, |sample| sample.ty(size)), op != aten::as_strided_scatter, "{text}");
    let (mut graph, mut inputs) = (Graph::default(), Vec::new());
    let mut add_input = |sample: &Sample| {
        inputs.push(draw(sample, &mut rng));
        graph.add_input(sample.ty(size), false)
    };
    let args = args.iter().map(|arg| arg.map(&mut add_input)).collect();
    let wanted: Vec<bool> = (0..inputs.len()).map(|at| inputs[at].dtype.is_float() && !fixed.contains(&at)).collect();
    let outputs: Vec<Value> =
        emit(&mut graph, op, args, SourceLoc::default()).unwrap().into_iter().flatten().take(results).collect();
    let node = graph.values[outputs[0]].node.unwrap();

    let mut tangents = Vec::new();
    for &output in &outputs {
        let ty = graph.ty(output).densified();
        let sizes = evaluate_sizes(&ty.sizes, &bindings()).unwrap();
        inputs.push(draw(&Sample { dtype: DType::F64, sizes, signed: true, below: 0 }, &mut rng));
        tangents.push(Some(graph.add_input(ty, false)));
    }
    let gradients = vjp(&mut graph, node, &tangents, &wanted).unwrap();

    for at in (0..wanted.len()).filter(|&at| wanted[at]) {
        let gradient = gradients[at].unwrap_or_else(|| panic!("{text}: operand {at} has no gradient"));
        assert_eq!(graph.ty(gradient).sizes, graph.ty(graph.inputs[at]).sizes, "{text}: operand {at}");
        let direction =
            draw(&Sample { dtype: DType::F64, sizes: inputs[at].sizes.clone(), signed: true, below: 0 }, &mut rng);
        let loss_at = |step: f64| {
            let moved = inputs[at].to_f64().into_iter().zip(direction.to_f64()).map(|(x, dx)| x + step * dx);
            let mut inputs = inputs.clone();
            inputs[at] = Tensor::from_f64(DType::F64, &direction.sizes, &moved.collect::<Vec<_>>());
            dot(&run(&graph, &outputs, &inputs), &inputs[wanted.len()..])
        };
        let expected = (loss_at(STEP) - loss_at(-STEP)) / (2.0 * STEP);
        let found = dot(&run(&graph, &[gradient], &inputs), std::slice::from_ref(&direction));
        assert!(
            (found - expected).abs() <= 1e-6 * (1.0 + expected.abs()),
            "{text}: operand {at}: {found} is not {expected}"
        );
    }
}

/// Calls are separated by `|` or by lines.
fn each(calls: &str) -> impl Iterator<Item = &str> {
    calls.split(['|', '\n']).map(str::trim).filter(|call| !call.is_empty())
}

/// For calls that are native only with constant sizes.
fn check_static(calls: &str) {
    each(calls).for_each(|call| check_call(call, 1, &[], Size::from));
}

fn check_with(calls: &str, results: usize, fixed: &[usize]) {
    for call in each(calls) {
        check_call(call, results, fixed, Size::from);
        check_call(call, results, fixed, |size| if size < 2 { size.into() } else { symbol(size).into() });
    }
}

fn check(calls: &str) {
    check_with(calls, 1, &[]);
}

#[test]
fn functions_of_one_tensor() {
    let positive = "sqrt rsqrt log log2 log10 log1p logit special_entr";
    let signed = "neg abs sign reciprocal exp exp2 expm1 erf erfc sigmoid sin cos tan asin acos atan sinh cosh tanh asinh \
                  atanh deg2rad rad2deg floor ceil trunc round frac nan_to_num relu gelu silu mish hardsigmoid hardswish \
                  log_sigmoid_forward clone alias zero lgamma digamma special_erfcx special_log_ndtr i0 \
                  special_i0e special_i1 special_i1e frexp.Tensor";
    positive.split_whitespace().for_each(|name| check(&format!("{name} [2,3]")));
    signed.split_whitespace().for_each(|name| check(&format!("{name} [2,3]~")));
}

#[test]
fn arithmetic_sums_over_what_broadcasts() {
    check(
        "add.Tensor [2,1,4] [3,1] 0.5 | sub.Tensor [3] [2,3] 2 | rsub.Scalar [3] 2 3 | mul.Tensor [2,3]~ [] | mul.Scalar [3] 2
        div.Tensor [2,3] [3]~ | div.Tensor_mode [3] [3] floor | remainder.Tensor [4]~ [4]~ | fmod.Tensor [4]~ [4]~
        pow.Tensor_Scalar [4]~ 3 | pow.Tensor_Scalar [4] -0.5 | pow.Tensor_Scalar [4] 0 | pow.Tensor_Tensor [2,3] [3]~
        pow.Scalar 2.5 [3]~ | addcmul [3] [2,3] [2,1] 0.5 | addcdiv [3] [2,3] [2,1] 0.5 | lerp.Scalar [3] [2,3] 0.7
        lerp.Tensor [6] [6] [6] | maximum [2,3] [3] | minimum [2,3] [3] | clamp [9]~ -0.5 0.5 | clamp_min [6] 0.5
        clamp_max [6] 0.5 | where.self [2,3]? [3] [2,1] | masked_fill.Tensor [2,3] [3]? [] | copysign.Tensor [4]~ [4]~
        fill.Tensor [2,3] [] | copy [2,3] [3] | hypot [2,3]~ [3]~ | logaddexp [2,3]~ [3]~ | logaddexp2 [3]~ [2,1]~
        polygamma 1 [4]~ | polygamma 3 [4]~ | mvlgamma [2,2] 3 | logit [9] 0.3 | logit_backward [4]~ [4]",
    );
}

#[test]
fn activations_and_their_backward_operators() {
    check(
        "gelu [6]~ tanh | leaky_relu [6]~ 0.1 | elu [6]~ 1.5 2 0.5 | celu [6]~ 0.7 | softplus [6]~ 2 1 | threshold [6] 0.5 3
        hardtanh [9]~ -0.5 0.5 | hardshrink [6]~ 0.5 | softshrink [6]~ 0.5 | glu [3,4]~ -1 | _prelu_kernel [4,3]~ [3]
        sigmoid_backward [4] [4] | tanh_backward [4] [4]~ | silu_backward [4] [4]~ | mish_backward [4] [4]~ | threshold_backward [6] [6]~ 0
        gelu_backward [4] [4]~ none | gelu_backward [4] [4]~ tanh | native_dropout_backward [6] [6]? 2.0
        leaky_relu_backward [6] [6]~ 0.1 false | hardtanh_backward [9] [9]~ -0.5 0.5 | hardshrink_backward [6] [6]~ 0.5
        softshrink_backward [6] [6]~ 0.5 | round.decimals [3] 1 | _to_copy [3] f64 | fill.Scalar [3] 2 | _neg_view [3]
        _softmax [3,4] 0 false | _log_softmax [3,4] -1 false | _safe_softmax [3,4] 1
        _softmax_backward_data [3,4] [3,4] 1 f64 | _log_softmax_backward_data [3,4] [3,4] 1 f64",
    );
}

#[test]
fn views_and_their_scatters() {
    check(
        "view [2,6] (3;-1) | unsqueeze [2,3] -1 | squeeze.dims [1,3,1] (0;1) | expand [3,1] (2;-1;4) | t [2,3]
        transpose.int [2,3,4] 0 -1 | permute [2,3,4] (1;2;0) | slice.Tensor [3,7] 1 -5 99 2 | slice.Tensor [5] 0 1 -1 1
        slice.Tensor [5] 0 4 2 1 | select.int [3,4] 1 -1 | diagonal [3,2,4] 1 0 2 | diagonal [4,3] -2 0 1 | unfold [2,7] 1 3 2
        as_strided [12] (2;3) (1;4) 1 | as_strided [9] (3;4) (2;1) 0 | slice_scatter [3,7] [3,3] 1 1 _ 2
        select_scatter [3,4] [4] 0 1 | diagonal_scatter [3,4] [3] 1 0 1 | as_strided_scatter [12] [2,3] (2;3) (1;4) 1
        as_strided_scatter [6] [2,3] (2;3) (1;2) 0 | slice_backward [2] (5) 0 1 3 1 | select_backward [3] (3;4) 1 2
        diagonal_backward [2] (3;3) 1 0 1 | unfold_backward [3,3] (7) 0 3 2 | diag_embed [2,3] 1 -2 -1",
    );
    check_with("split_with_sizes [2,6] (1;3;2) 1 | split.Tensor [1,4] 1 0 | unbind.int [1,3] 0", 2, &[]);
}

#[test]
fn movement_and_indexing() {
    check(
        "cat ([2,3];[0];[2,1]) 1 | stack ([2,3];[2,3]) -1 | flip [2,3] (1) | roll [3,4] (1;-5) (0;1) | roll [2,3] (2) ()
        repeat [2,3] (2;1;2) | tril [3,4] 1 | triu [2,3,3] -1 | constant_pad_nd [3,4] (2;-1;0;1) 5 | reflection_pad1d [2,4] (2;3)
        replication_pad2d [2,3,4] (1;2;0;3) | index.Tensor [4,3,5] ([2,1]<4;_;[6]<5) | index.Tensor [4,3] (_;[7]<3)
        index_put [4,3] ([6]<4) [3] true | index_put [4,3] (_;[1]<3) [4,1] false | index_select [3,4] 1 [6]<4
        index_add [3,4] 1 [6]<4 [3,6] 2 | index_copy [3,4] 0 [1]<3 [1,4] | index_fill.int_Scalar [3,4] 1 [2]<4 7
        gather [3,4] 1 [2,6]<4 | scatter.src [3,4] 1 [3,1]<4 [3,1] | scatter.value [3,4] 0 [2,2]<3 1
        scatter_add [3,4] 1 [3,6]<4 [3,6] | embedding [4,3] [2,5]<4 | embedding_dense_backward [6,3] [6]<4 4 1 false
        rot90 [2,3,4] 3 (2;0) | block_diag ([2,3];[2];[]) | pixel_shuffle [4,2,3] 2
        pixel_unshuffle [1,2,4] 2 | reflection_pad2d [2,3,4] (1;2;0;1) | reflection_pad3d [1,2,3,4] (1;2;0;1;1;0)
        replication_pad1d [2,3] (4;1) | replication_pad3d [1,2,3,2] (1;2;0;1;1;0) | scatter_add [3] 0 [2]<3 [2]
        im2col [2,2,4,5] (2;3) (2;1) (1;0) (1;2) | col2im [8,6] (3;4) (2;2) (1;1) (0;1) (1;2)",
    );
}

#[test]
fn resampling() {
    check_static(
        "upsample_nearest1d [2,2,5] (8) | upsample_nearest2d [1,2,3,4] (6;12) | upsample_nearest3d [1,1,2,5,3] (3;2;4)
        _upsample_nearest_exact1d [1,2,5] (7) 1.5 | _upsample_nearest_exact2d [1,1,3,8] (5;3)
        _upsample_nearest_exact3d [1,1,2,3,4] (4;5;4) | upsample_linear1d [1,2,9] (20) false 2.3
        upsample_bilinear2d [1,2,7,1] (16;3) true | upsample_bilinear2d [1,1,9,8] (4;1) false
        upsample_trilinear3d [1,1,2,3,4] (2;7;3) false | upsample_bicubic2d [1,1,9,12] (20;5) false
        upsample_bicubic2d [1,1,8,3] (17;1) true | upsample_nearest1d_backward [1,2,8] (8) (1;2;5)
        upsample_bilinear2d_backward [1,1,5,2] (5;2) (1;1;3;4) false",
    );
}

#[test]
fn reductions_and_products() {
    check(
        "sum [2,3] | sum.dim_IntList [2,3,4] (0;-1) false | sum.dim_IntList [] (0) true | mean [2,3] | mean.dim [2,3] (1) true
        max [2,3] | min [2,3] | amax [2,3,4] (0;2) false | amin [2,3] (1) true | max.dim [3,4] 0 false | min.dim [3,4] -1 true
        logsumexp [3,4] (1) false | dot [4] [4] | mm [2,3] [3,4] | bmm [2,2,3] [2,3,4] | addmm [4] [2,3] [3,4] 0.5 2
        baddbmm [2,1,4] [2,2,3] [2,3,4] 2 -1 | nansum [2,3] (1) | linalg_vector_norm [3,4]~ 2 (0) | dist [2,3] [3]
        var.correction [3,4] (1) 1 | std.correction [3,4] _ 0 true | addr [3] [2] [3] 2 0.5
        prod [2,3]~ | prod.dim_int [3,4]~ 0 | trace [3,4]",
    );
    check_with("var_mean.correction [3,4] (0) 1 | std_mean.correction [3,4] (1) 1 true", 2, &[]);
    check_static(
        "channel_shuffle [2,6,2] 2 | cumsum [3,5] 1 | cumsum [] 0 | cummax [5,2]~ 0 | cummin [2,5]~ -1 | linalg_cross [2,3]~ [1,3]~",
    );
}

#[test]
fn normalizations() {
    check(
        "native_layer_norm [2,3,4] (3;4) [3,4] [3,4] 0.1 | native_layer_norm [4] (4) _ [4] 0.1
        native_batch_norm [4,3,2] [3] [3] _ _ true 0.1 0.1 | _native_batch_norm_legit.no_stats [4,3] _ _ true 0.1 0.1
        _weight_norm_interface [3,4]~ [3,1]~ 0 | _weight_norm_interface [2,3,4]~ [1,1,4] 2",
    );
    check_with("native_batch_norm [4,3,2] [3] [3] [3] [3] false 0.1 0.1", 1, &[3, 4]);
    check_with("native_group_norm [2,6,5] [6] [6] 2 6 5 3 0.1", 3, &[]);
    check_with("native_group_norm_backward [2,6,5] [2,6,5] [2,3] [2,3] [6] 2 6 5 3 (true;true;true)", 3, &[]);
    check_with(
        "_fused_rms_norm [2,3,4] (4) [4] 0.1 | _fused_rms_norm_backward [3,4] [3,4] (4) [3,1] [4] (true;true)",
        2,
        &[],
    );
}

#[test]
fn losses() {
    check(
        "mse_loss [2,3] [2,3] 1 | mse_loss [2,3] [2,3] 0 | smooth_l1_loss [9]~ [9]~ 2 0.5 | huber_loss [9]~ [9]~ 1 0.5
        mse_loss_backward [] [2,3] [2,3] 1 | mse_loss_backward [3] [3] [3] 0
        nll_loss_forward [6,3] [6]<3 _ 1 2 | nll_loss_forward [3] []<3 _ 0 -100 | nll_loss2d_forward [2,3,2,4] [2,2,4]<3 _ 2 0",
    );
    check_with("nll_loss_forward [6,3] [6]<3 [3] 1 -100 | nll_loss_forward [6,3] [6]<3 [3] 0 1", 1, &[2]);
    check_with("soft_margin_loss [2,3]~ [2,3]~ 1", 1, &[1]);
    check_with("nll_loss2d_backward [] [2,3,2,4] [2,2,4]<3 _ 2 1 []", 1, &[3]);
    check_with("nll_loss_backward [6] [6,3] [6]<3 _ 0 1 []", 1, &[3]);
}
