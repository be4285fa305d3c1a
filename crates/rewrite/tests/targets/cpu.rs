//! What a graph becomes on processors that this one need not be.

use firesteel_ir::graph::Graph;
use firesteel_ir::prim::Prim;
use firesteel_ir::{Arg, Call, DType, Device, OpId, Size, SourceLoc, TensorType, aten};
use firesteel_rewrite::{Hidden, assign_layouts, lower};
use firesteel_target::{Cpu, Isa, Target};

fn x86(isa: Isa, slow_dtypes: &'static [DType], library_is_tuned: bool) -> Target {
    Target { cpu: Cpu { isa, slow_dtypes, library_is_tuned, ..Target::PORTABLE.cpu }, ..Target::PORTABLE }
}

fn one_call(op: OpId, dtype: DType, [left, right, result]: [&[i64]; 3], options: &[Arg<()>]) -> Graph {
    let ty =
        |sizes: &[i64]| TensorType::contiguous(dtype, Device::Cpu, sizes.iter().map(|&size| size.into()).collect());
    let mut graph = Graph::default();
    let mut args = [left, right].map(|sizes| Arg::Tensor(graph.add_input(ty(sizes), false))).to_vec();
    args.extend(options.iter().map(|option| option.map(&mut |()| unreachable!())));
    graph.outputs = vec![graph.push_one(Call::new(op, args, SourceLoc::default()), ty(result))];
    graph
}

#[test]
fn a_half_product_is_widened_where_the_processor_lacks_its_instructions() {
    let is_widened = |dtype, target: Target| {
        let lowered = lower(&one_call(aten::mm, dtype, [&[64, 32], &[32, 48], &[64, 48]], &[]), &target).unwrap();
        lowered.nodes.values().any(|node| matches!(node.prim, Prim::Result(_)) && node.ty.dtype == DType::F32)
    };
    let (zen3, zen5) = (x86(Isa::Avx2, &[DType::BF16, DType::F16], false), x86(Isa::Avx512, &[DType::F16], false));
    let targets = [zen3, zen5, x86(Isa::Avx512, &[], true), Target::PORTABLE];
    assert_eq!(targets.map(|target| is_widened(DType::BF16, target)), [true, false, false, false]);
    assert_eq!(targets.map(|target| is_widened(DType::F16, target)), [true, true, false, false]);
}

#[test]
fn images_become_channels_last_only_where_we_have_convolution_kernels() {
    let (ones, zeros) = (Arg::sizes(&[Size::ONE, Size::ONE]), Arg::sizes(&[Size::ZERO, Size::ZERO]));
    let options =
        [Arg::None, ones.clone(), zeros.clone(), ones, Arg::Scalar(false.into()), zeros, Arg::Scalar(1.into())];
    let graph = one_call(aten::convolution, DType::F32, [&[2, 8, 6, 6], &[16, 8, 3, 3], &[2, 16, 4, 4]], &options);
    let is_rewritten = |isa| assign_layouts(&graph, Hidden::default(), &x86(isa, &[], false)).is_some();
    assert_eq!([Isa::Avx512, Isa::Avx2, Isa::Portable].map(is_rewritten), [true, true, false]);
}
