//! Which kernels become prologues, and how kernels convert float8.

use firesteel_interpreter::{Tensor, matrix_products, prim, program};
use firesteel_ir::prim::Graph;
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{Bindings, DType, Element};
use firesteel_schedule::{check, fuse, plan, schedule};
use firesteel_target::{Isa, Target};

const TARGET: Target = Target::PORTABLE.with_isa(Isa::Avx2);

/// `p4` is `p0` times the dequantized `p3`.
fn dequantizing(device: &str, rest: &str) -> Graph {
    let text = format!(
        "p0: f32[2, 64]{device} = input
         p1: i8[64, 64]{device} = input
         p2: f32[64, 64]{device} = cast p1
         p3: f32[64, 64]{device} = mul p2, p2
         p4: f32[2, 64]{device} = product !contract(1:0) call aten.mm.default p0, p3
         {rest}"
    );
    firesteel_text::parse(&text).unwrap()
}

fn prologues(program: &Program) -> usize {
    program.steps.iter().filter(|step| matches!(step, Step::Routine(it) if it.prologue.is_some())).count()
}

/// The program is printed and parsed again first.
fn assert_computes(graph: &Graph, inputs: &[Tensor]) -> Program {
    let program: Program = firesteel_text::parse(&firesteel_text::print(&schedule(graph, &TARGET).unwrap())).unwrap();
    let got = program::interpret(&program, inputs, &mut Bindings::default(), &mut matrix_products);
    assert!(got.is_ok() && got == prim::interpret(graph, inputs, &mut Bindings::default()));
    program
}

#[test]
fn a_factor_that_only_products_read_is_their_prologue() {
    let input =
        |dtype, rows| Tensor::from_fn(dtype, &[rows, 64], |at| Element::int(dtype, (at[0] * 7 + at[1] * 3) % 5 - 2));
    let cases = [
        (1, "return p4"),
        (2, "p5: f32[2, 64] = product !contract(1:0) call aten.mm.default p4, p3; return p5"),
        (0, "return p4, p3"),
    ];
    for (expected, rest) in cases {
        let program = assert_computes(&dequantizing("", rest), &[input(DType::F32, 2), input(DType::I8, 64)]);
        assert_eq!(prologues(&program), expected, "{rest}");
    }
    assert_eq!(prologues(&schedule(&dequantizing("@cuda:0", "return p4"), &TARGET).unwrap()), 0);
}

#[test]
fn a_plan_that_loses_a_prologue_or_its_source_is_refused() {
    let schedule = fuse(&dequantizing("", "return p4"), &TARGET);
    let is_routine = |step: &Step| matches!(step, Step::Routine(_));

    let mut without = plan(&schedule);
    check(&schedule, &without).unwrap();
    let Some(Step::Routine(routine)) = without.program.steps.iter_mut().find(|step| is_routine(step)) else { panic!() };
    routine.prologue = None;
    assert!(check(&schedule, &without).unwrap_err().0.contains("used before it is defined"));

    let mut early = plan(&schedule).program;
    early.steps.insert(0, Step::Release(early.inputs[1]));
    early.steps.truncate(early.steps.iter().position(is_routine).unwrap() + 1);
    assert!(early.verify().unwrap_err().0.contains("used after it is freed"));
}

#[test]
fn kernels_convert_float8_as_its_definition_does() {
    // Every upper half of a float32 whose last three bits are clear, which includes each tie, and its neighbours.
    let floats = Tensor::from_fn(DType::F32, &[8192, 3], |at| {
        Element::from_bits(DType::F32, ((at[0] << 19) + at[1] - 1) as u64)
    });
    let bytes = Tensor::from_fn(DType::U8, &[256], |at| Element::int(DType::U8, at[0]));
    for narrow in [DType::F8E4M3FN, DType::F8E5M2, DType::F8E4M3FNUZ, DType::F8E5M2FNUZ] {
        let text = format!(
            "p0: f32[8192, 3] = input
             p1: u8[256] = input
             p2: {narrow}[8192, 3] = cast p0
             p3: {narrow}[256] = bitcast p1
             p4: f32[256] = cast p3
             p5: f32[256] = neg p4
             p6: {narrow}[256] = cast p5
             p7: f32[256] = cast p6
             p8: bool[256] = le p7, p4
             return p2, p8"
        );
        assert_computes(&firesteel_text::parse(&text).unwrap(), &[floats.clone(), bytes.clone()]);
    }
}
