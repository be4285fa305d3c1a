//! Launches that a GPU is spared. Sizes are large by their hints, and small when the programs run.

use firesteel_interpreter::{Tensor, evaluate_sizes, prim, program};
use firesteel_ir::prim::{Builder, Coord, Failure, Graph, Part, Value};
use firesteel_ir::program::Step;
use firesteel_ir::*;

use crate::random::subtract;

const TOKENS: Symbol = Symbol { id: 0, kind: ScalarKind::Int, least: Some(2), hint: 1 << 16 };

fn input(b: &mut Builder, dtype: DType, sizes: &[Size]) -> Value {
    b.input(TensorType::contiguous(dtype, Device::Cuda(0), sizes.to_vec()))
}

fn normed(b: &mut Builder, x: Value) -> Value {
    let largest = b.reduce(Reduction::Max, x, &[b.ty(x).rank() - 1]);
    b.map(ElementOp::Binary(Binary::Sub), &[x, largest])
}

/// Hands `x` to a library as a contiguous matrix with a row for each token.
fn to_library(b: &mut Builder, x: Value) -> Value {
    let sizes = [TOKENS.into(), b.ty(x).numel().exact_div(&TOKENS.into()).unwrap()];
    let matrix = b.reshape(x, &sizes);
    let (matrix, other) = (b.with_strides(matrix, &contiguous_strides(&sizes)), input(b, DType::F32, &sizes));
    let call = Call::new(aten::sub::Tensor, vec![Arg::Tensor(matrix), Arg::Tensor(other)], SourceLoc::default());
    *b.call(call, &[Outcome::Tensor(b.ty(other).clone())])[0].tensor().unwrap()
}

/// How many launches the graph takes, once its program has been seen to compute the same.
fn launches(graph: &Graph) -> usize {
    let mut bindings = Bindings::default();
    bindings.set(TOKENS, Element::int(DType::I64, 3));
    let mut rng = fastrand::Rng::with_seed(0);
    let random = |&input: &Value| {
        let TensorType { dtype, sizes, .. } = graph.ty(input);
        let element = |_: &[i64]| ElementOp::Cast(*dtype).apply(&[Element::int(DType::I64, rng.i64(0..7))]);
        Tensor::from_fn(*dtype, &evaluate_sizes(sizes, &bindings).unwrap(), element)
    };
    let mut wanted_inputs: Vec<Tensor> = graph.inputs.iter().map(random).collect();
    let mut got_inputs = wanted_inputs.clone();
    let program = firesteel_schedule::schedule(graph, &firesteel_target::Target::PORTABLE).unwrap();
    let want = prim::interpret_in_place(graph, &mut wanted_inputs, &mut bindings.clone(), &mut subtract).unwrap();
    let got = program::interpret_in_place(&program, &mut got_inputs, &mut bindings, &mut subtract).unwrap();
    assert!(got == want && got_inputs == wanted_inputs);
    program.steps.iter().filter(|step| matches!(step, Step::Launch(_))).count()
}

#[test]
fn norms_of_heads_are_written_straight_into_their_stack() {
    let b = &mut Builder::default();
    let pieces = [4, 2, 2].map(|heads| {
        let x = input(b, DType::F32, &[TOKENS.into(), heads.into(), 8.into()]);
        let x = normed(b, x);
        b.reshape(x, &[TOKENS.into(), (heads * 8).into()])
    });
    let stack = b.concat(1, &pieces);
    let result = to_library(b, stack);
    assert_eq!(launches(&std::mem::take(b).finish(vec![result], vec![])), 3);
}

#[test]
fn a_stack_that_is_permuted_is_written_in_its_last_layout() {
    let b = &mut Builder::default();
    let pieces = [(); 3].map(|()| {
        let x = input(b, DType::F32, &[1.into(), 4.into(), TOKENS.into(), 8.into()]);
        normed(b, x)
    });
    let stack = b.concat(0, &pieces);
    let by_token = b.permute(stack, &[2, 0, 1, 3]);
    let result = to_library(b, by_token);
    assert_eq!(launches(&std::mem::take(b).finish(vec![result], vec![])), 3);
}

#[test]
fn one_kernel_norms_a_key_and_stores_it_in_its_cache_whatever_is_checked_later() {
    let b = &mut Builder::default();
    let cache = input(b, DType::F32, &[4.into(), 7.into(), 8.into()]);
    let (key, position) = (input(b, DType::F32, &[4.into(), 1.into(), 8.into()]), input(b, DType::I64, &[]));
    let key = normed(b, key);
    let at =
        |index: &[Size]| vec![Coord::Index(index[0].clone()), Coord::Data(position), Coord::Index(index[2].clone())];
    let updated = b.update(cache, key, false, at);
    let later = input(b, DType::I64, &[2000.into()]);
    let holds = b.map(ElementOp::Compare(Compare::Eq), &[later, later]);
    b.check(holds, later, Failure { kind: ErrorKind::Index, message: "never".into(), bound: Size::ZERO });
    assert_eq!(launches(&std::mem::take(b).finish(vec![], vec![(0, updated)])), 2);
}

#[test]
fn complex_numbers_are_moved_by_parts_within_one_kernel() {
    let mut b = Builder::default();
    let [re, im] = [(); 2].map(|()| input(&mut b, DType::F32, &[2.into(), 2.into()]));
    let z = b.complex(re, im);
    let transposed = b.permute(z, &[1, 0]);
    let joined = b.concat(1, &[z, transposed]);
    let parts = Part::BOTH.map(|part| b.part(joined, part));
    let difference = b.map(ElementOp::Binary(Binary::Sub), &parts);
    let program =
        firesteel_schedule::schedule(&b.finish(vec![difference], Vec::new()), &firesteel_target::Target::PORTABLE)
            .unwrap();
    assert_eq!(program.steps.iter().filter(|step| matches!(step, Step::Launch(_))).count(), 1);
    let inputs =
        [[10.0, 20.0, 30.0, 40.0], [1.0, 2.0, 3.0, 4.0]].map(|values| Tensor::from_f64(DType::F32, &[2, 2], &values));
    let results = program::interpret(&program, &inputs, &mut Bindings::default(), &mut subtract).unwrap();
    assert_eq!(results.outputs[0].to_f64(), [9.0, 18.0, 9.0, 27.0, 27.0, 36.0, 18.0, 36.0]);
}
