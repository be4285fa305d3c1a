//! What other stages ask about a call: its effect, its cost, its types, and whether it is ours.

use std::collections::BTreeSet;

use firesteel_ir::graph::{Graph, NodeId};
use firesteel_ir::prim::Prim;
use firesteel_ir::{Arg, Call, DType, Device, Effect, OpId, Size, SourceLoc, TensorType, aten};
use firesteel_ops::{
    Aliasing, Cost, Facts, cost, effect, emit, facts, has_derivative, has_kernel, is_capturable, is_native, lower,
    lowered_operators, verify, vjp,
};
use firesteel_target::Target;

use crate::parse;

/// A pair of float16, which kernels cannot take apart.
const COMPLEX: DType = DType::Foreign { code: 8, bytes: 4 };

fn call_of(text: &str) -> Call<TensorType> {
    let (op, args) = parse(text);
    Call::new(op, args.iter().map(|arg| arg.map(&mut |sample| sample.ty(Size::from))).collect(), SourceLoc::default())
}

fn graph_of(call: &Call<TensorType>) -> (Graph, NodeId) {
    let mut graph = Graph::default();
    let call = call.with_operands(|ty| graph.add_input(ty.clone(), false));
    graph.outputs = emit(&mut graph, call.op, call.args, call.loc).unwrap().into_iter().flatten().collect();
    let node = graph.nodes.keys().next().unwrap();
    (graph, node)
}

fn library_calls(graph: &Graph) -> Vec<OpId> {
    let lowered = lower(graph).unwrap();
    lowered.verify().unwrap();
    let name = |prim: &Prim| prim.call().map(|call| call.op);
    lowered.nodes.values().filter_map(|node| name(&node.prim)).collect()
}

#[test]
fn a_call_is_pure_only_if_it_cannot_fail() {
    for (text, expected) in [
        ("div.Tensor [3] [3]", Effect::Pure),
        ("floor_divide [3]<9 2", Effect::Pure),
        ("mm [2,3] [3,4]", Effect::Pure),
        ("floor_divide [3]<9 [3]<9", Effect::Checked),
        ("floor_divide [3]<9 0", Effect::Checked),
        ("embedding [4,3] [2]<4", Effect::Checked),
        ("mm [2,3] [3,4]<9", Effect::Checked),
        ("addmm [5,1] [1,3] [3,1]", Effect::Checked),
        ("gelu [3]<9", Effect::Checked),
        ("linalg_inv_ex [3,3]", Effect::Checked),
    ] {
        assert_eq!(effect(&call_of(text), TensorType::clone), expected, "{text}");
    }
}

#[test]
fn a_call_that_may_wait_for_the_gpu_is_not_capturable() {
    let on = |architecture| Target::PORTABLE.with_gpu_architecture(Some(architecture)).gpu;
    for (text, expected) in [
        ("topk [3,8] 2", true),
        ("histc [9] 4 0 3", true),
        ("histc [9] 4 0 0", false),
        ("histc [9]", false),
        ("repeat_interleave.Tensor [3]<3 6", true),
        ("repeat_interleave.Tensor [3]<3", false),
        ("nonzero [3]", false),
        ("rand_like [3]", false),
    ] {
        assert_eq!(is_capturable(&call_of(text), |ty| ty.dtype, &on(90)), expected, "{text}");
    }
    let grouped = call_of("_grouped_mm [8,8] [2,8,8] [2]<8");
    for (dtype, architecture, expected) in [(DType::BF16, 90, true), (DType::BF16, 80, false), (DType::F32, 90, false)]
    {
        assert_eq!(is_capturable(&grouped, |_| dtype, &on(architecture)), expected);
    }
}

#[test]
fn only_a_checked_call_checks_its_indices() {
    let (mut graph, node) = graph_of(&call_of("embedding [4,3] [2]<4"));
    let checks = |graph: &Graph| {
        lower(graph).unwrap().nodes.values().filter(|node| matches!(node.prim, Prim::Check { .. })).count()
    };
    assert_eq!(checks(&graph), 0);
    graph.nodes[node].call.effect = Effect::Checked;
    assert_eq!(checks(&graph), 1);
}

#[test]
fn cost_comes_from_the_lowering() {
    for (text, expected) in [
        ("transpose.int [2,3] 0 1", Cost::View),
        ("add.Tensor [3] [3]", Cost::Fusible { instructions: 1 }),
        ("sum.dim_IntList [2,3] (1)", Cost::Reduction { instructions: 0 }),
        ("scatter_add [3] 0 [2]<3 [2]", Cost::Library),
        ("mm [2,3] [3,4]", Cost::Library),
    ] {
        let (graph, node) = graph_of(&call_of(text));
        assert_eq!(cost(&graph, node), expected, "{text}");
        assert_eq!(is_native(&graph, node), !text.starts_with("mm"), "{text}");
    }
}

#[test]
fn a_view_of_a_foreign_dtype_is_a_copying_library_call() {
    let call = call_of("slice.Tensor [5] 0 1 3").with_operands(|ty| ty.with_dtype(COMPLEX));
    let (graph, _) = graph_of(&call);
    assert_eq!(graph.ty(graph.outputs[0]).dtype, COMPLEX);
    assert_eq!(library_calls(&graph), [aten::slice_copy::Tensor]);
    assert!(has_derivative(call.op, &call.args, TensorType::clone));
}

#[test]
fn complex_arithmetic_is_lowered_and_has_pytorchs_derivative() {
    let call = call_of("add.Tensor [3] [3]").with_operands(|ty| ty.with_dtype(DType::COMPLEX64));
    assert_eq!(library_calls(&graph_of(&call).0), []);
    assert!(!has_derivative(call.op, &call.args, TensorType::clone));
}

#[test]
fn a_result_that_disagrees_with_the_rule_goes_to_the_library_and_fails_verification() {
    let (mut graph, _) = graph_of(&call_of("exp [3]"));
    graph.values[graph.outputs[0]].ty.sizes[0] = 4.into();
    assert_eq!(library_calls(&graph), [aten::exp]);
    assert!(verify(&graph).is_err());
}

#[test]
fn a_cpu_number_joins_arithmetic_on_another_device() {
    let on_gpu =
        |ty: &TensorType| TensorType { device: if ty.rank() > 0 { Device::Cuda(0) } else { ty.device }, ..ty.clone() };
    let (mut graph, node) = graph_of(&call_of("mul.Tensor [] [3]").with_operands(on_gpu));
    assert!(library_calls(&graph).is_empty());
    let tangent = graph.add_input(graph.ty(graph.outputs[0]).clone(), false);
    let gradients = vjp(&mut graph, node, &[Some(tangent)], &[true, false]).unwrap();
    assert_eq!(graph.ty(gradients[0].unwrap()).device, Device::Cpu);
    assert_eq!(gradients[1], None);
}

#[test]
fn the_gradient_of_a_transposed_factor_has_its_layout() {
    let mut call = call_of("mm [2,3] [3,4]");
    let Arg::Tensor(weight) = &mut call.args[1] else { unreachable!() };
    weight.strides = vec![1.into(), 3.into()];
    let (mut graph, node) = graph_of(&call);
    let tangent = graph.add_input(graph.ty(graph.outputs[0]).clone(), false);
    let gradient = vjp(&mut graph, node, &[Some(tangent)], &[false, true]).unwrap()[1].unwrap();
    assert_eq!(graph.ty(gradient), graph.ty(graph.inputs[1]));
}

#[test]
fn the_backward_of_cross_entropy_has_no_reduction() {
    let (mut graph, _) = graph_of(&call_of("nll_loss_backward [] [6,3] [6]<3 _ 1 -100 []"));
    let [g, y] = [graph.outputs[0], graph.inputs[1]].map(Arg::Tensor);
    let args = vec![g, y, Arg::Scalar(1.into()), Arg::DType(DType::F64)];
    emit(&mut graph, aten::_log_softmax_backward_data, args, SourceLoc::default()).unwrap();
    assert!(!lower(&graph).unwrap().nodes.values().any(|node| matches!(node.prim, Prim::Reduce { .. })));
}

#[test]
fn the_forms_of_a_view_share_memory_in_their_own_ways() {
    let aliasing = [aten::view, aten::_unsafe_view, aten::view_copy, aten::detach, aten::detach_copy, aten::index_copy];
    let expected =
        [Aliasing::View, Aliasing::Unsafe, Aliasing::Fresh, Aliasing::Detached, Aliasing::Fresh, Aliasing::Fresh];
    assert_eq!(aliasing.map(|op| facts(op).aliasing), expected);
}

#[test]
fn a_name_says_nothing_of_an_operator() {
    for name in
        ["user.mm.default", "user.unsafe_max_pool.default", "user.rand_like.default", "aten.convolution_new.default"]
    {
        assert_eq!(facts(OpId::named(name)), Facts::default(), "{name}");
    }
}

#[test]
fn at_least_200_operators_are_native() {
    let names = lowered_operators().filter(|&op| has_kernel(op)).filter_map(OpId::short_name);
    let distinct: BTreeSet<&str> = names.filter(|name| !name.starts_with("_foreach")).collect();
    assert!(distinct.len() >= 200, "{}", distinct.len());
}
