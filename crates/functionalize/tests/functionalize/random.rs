//! The pure graph computes what the trace does on real memory.

use firesteel_functionalize::functionalize;
use firesteel_interpreter::{RunError, Tensor, evaluate_sizes, prim, trace};
use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::trace::Trace;
use firesteel_ir::{Arg, Bindings, Call, Element, aten};
use firesteel_text::{parse, print};

use crate::generate::Generator;

/// `view(dtype)` between widths, which lowering leaves to the library.
fn reinterpret(call: &Call<&Tensor>, _: &mut Bindings) -> Result<Vec<Tensor>, RunError> {
    // These put the result in the view's order, which means nothing to tensors without strides.
    if let (aten::new_empty_strided, [tensor]) | (aten::copy, [_, tensor]) = (call.op, &call.operands()[..]) {
        return Ok(vec![(**tensor).clone()]);
    }
    let (aten::view_copy::dtype, &[Arg::Tensor(from), Arg::DType(dtype)]) = (call.op, &call.args[..]) else {
        return Err(RunError::UnknownOperator(call.op.to_string()));
    };
    let bytes =
        from.elements.iter().flat_map(|element| element.bits.to_le_bytes().into_iter().take(from.dtype.bytes()));
    let join = |bytes: &[u8]| Element::from_bits(dtype, bytes.iter().rfold(0, |bits, &b| bits << 8 | u64::from(b)));
    let elements = bytes.collect::<Vec<_>>().chunks(dtype.bytes()).map(join).collect();
    let mut sizes = from.sizes.clone();
    sizes[from.sizes.len() - 1] = from.sizes[from.sizes.len() - 1] * from.dtype.bytes() as i64 / dtype.bytes() as i64;
    Ok(vec![Tensor { dtype, sizes, elements }])
}

/// The three operators that the generator computes with.
fn library(call: &Call<&Tensor>, bindings: &mut Bindings) -> Result<Vec<Tensor>, RunError> {
    let number = if let Some(Arg::Scalar(number)) = call.args.get(1) { number.evaluate(bindings)?.to_i64() } else { 0 };
    let mut result = (*call.operands()[0]).clone();
    for element in &mut result.elements {
        let old = if call.op == aten::fill::Scalar { 0 } else { element.to_i64() };
        *element = Element::int(element.dtype, old + number);
    }
    Ok(vec![result])
}

fn assert_same_values(program: &Trace) {
    let (text, mut rng, bindings) = (print(program), fastrand::Rng::with_seed(0), &mut Bindings::default());
    let mut pure = functionalize(program).unwrap_or_else(|error| panic!("{error}\n{text}"));
    assert_eq!(parse::<Trace>(&text).as_ref(), Ok(program));
    assert_eq!(parse::<(Graph, Boundary)>(&print(&pure)).as_ref(), Ok(&pure));

    let graph = &mut pure.0;
    let inputs: Vec<Tensor> = (graph.inputs.iter().map(|&input| graph.ty(input)))
        .map(|ty| {
            let sizes = evaluate_sizes(&ty.sizes, bindings).unwrap();
            Tensor::from_fn(ty.dtype, &sizes, |_| Element::int(ty.dtype, rng.i64(..)))
        })
        .collect();
    let want = trace::interpret(program, &inputs, bindings, &mut library).unwrap();
    let mut inputs = inputs;
    if !program.shared.is_empty() {
        let idle = Trace { statements: Vec::new(), outputs: Vec::new(), ..program.clone() };
        inputs = trace::interpret(&idle, &inputs, bindings, &mut library).unwrap().inputs;
    }
    // A copy with gaps is returned inside its storage, so ask for the copy itself.
    let copies = graph.nodes.values().filter(|node| node.call.op == aten::clone);
    let copies: Vec<_> = copies.flat_map(|node| node.call.tensor_results().copied()).collect();
    graph.outputs = copies[copies.len() - want.outputs.len()..].to_vec();
    let lowered = firesteel_ops::lower(graph).unwrap_or_else(|error| panic!("{error}\n{text}"));
    let got = prim::interpret_with(&lowered, &inputs, bindings, &mut reinterpret);
    let got = got.unwrap_or_else(|error| panic!("{error}\n{text}"));
    // The members of a shared storage come last, and change through the whole.
    let own = inputs.len() - program.shared.iter().map(|shared| shared.members.len()).sum::<usize>();
    assert!(got.outputs == want.outputs && got.inputs[..own] == want.inputs[..own], "{text}\n{}", print(&pure));
}

/// Set `FIRESTEEL_SEEDS` for a longer run.
#[test]
fn random_views_and_writes_keep_their_values() {
    let seeds = std::env::var("FIRESTEEL_SEEDS").map_or(500, |seeds| seeds.parse().unwrap());
    (0..seeds).for_each(|seed| assert_same_values(&Generator::program(seed)));
}

/// `count` steps, each of which cuts one element off the last view and adds to what is left.
fn ever_shorter_slices(count: usize) -> Trace {
    let mut text = format!("t0: i32[{}] = argument\n", count + 1);
    for step in 1..=count {
        let (parent, view, sum, ty) = (2 * step - 2, 2 * step, 2 * step + 1, format!("i32[{}]", count + 1 - step));
        text += &format!("t{view}: {ty} offset {step} = view aten.slice.Tensor t{parent}, 0, 1, None, 1\n");
        text += &format!("t{sum}: {ty} = aten.add.Scalar t{view}, 1; write t{view}, t{sum}\n");
    }
    parse(&(text + "return")).unwrap()
}

fn nodes(program: &Trace) -> usize {
    functionalize(program).unwrap().0.nodes.len()
}

#[test]
fn writes_along_a_long_chain_take_linear_work() {
    assert_same_values(&ever_shorter_slices(60));
    assert!(nodes(&ever_shorter_slices(5000)) < 25 * 5000);
}

#[test]
fn writes_to_every_piece_of_an_unbind_take_linear_work() {
    let pieces: Vec<String> = (1..=300).map(|row| format!("t{row}: f32[4] offset {} grad", 4 * (row - 1))).collect();
    let mut text = format!("t0: f32[300, 4] grad = argument; {} = view aten.unbind.int t0, 0\n", pieces.join(", "));
    for row in 1..=300 {
        text += &format!("t{0}: f32[4] grad = aten.exp.default t{row}; write t{row}, t{0}\n", 300 + row);
    }
    let (graph, _) = functionalize(&parse(&(text + "return")).unwrap()).unwrap();
    assert!(graph.values.len() <= 4 * 300, "{} values", graph.values.len());
}
