//! Who runs a structured primitive on which target, and which kernels become epilogues.

use firesteel_interpreter::{Tensor, matrix_products, prim, program};
use firesteel_ir::prim::Graph;
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{Bindings, Element};
use firesteel_schedule::{check, fuse, plan, schedule};
use firesteel_target::{Cpu, Isa, Target};

const TUNED: Target = Target::PORTABLE.with_isa(Isa::Avx2);
const UNTUNED: Target = Target { cpu: Cpu { library_is_tuned: false, ..TUNED.cpu }, ..TUNED };

/// `p3` is the product of `p0` and `p1`, and `p2` another matrix of its sizes.
fn after_a_product(columns: usize, device: &str, rest: &str) -> Graph {
    let text = format!(
        "p0: f32[128, 16]{device} = input
         p1: f32[16, {columns}]{device} = input
         p2: f32[128, {columns}]{device} = input
         p3: f32[128, {columns}]{device} = product !contract(1:0) call aten.mm.default p0, p1
         {rest}"
    );
    firesteel_text::parse(&text).unwrap()
}

fn steps(program: &Program) -> String {
    let names = program.steps.iter().filter_map(|step| match step {
        Step::Routine(routine) if routine.epilogue.is_some() => Some("routine+epilogue"),
        Step::Routine(_) => Some("routine"),
        Step::Call(_) => Some("library"),
        Step::Launch(_) => Some("kernel"),
        _ => None,
    });
    names.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_target_decides_between_a_routine_and_the_library() {
    let route = |columns, device: &str, target| {
        let graph = after_a_product(columns, device, &format!("p4: f32[128, {columns}]{device} = exp p3; return p4"));
        steps(&schedule(&graph, &target).unwrap())
    };
    assert_eq!(route(256, "", UNTUNED), "routine+epilogue");
    assert_eq!(route(256, "", TUNED), "library kernel");
    assert_eq!(route(64, "", TUNED), "routine kernel");
    assert_eq!(route(64, "", Target::PORTABLE), "library kernel");
    assert_eq!(route(256, "@cuda:0", UNTUNED), "library kernel");
}

#[test]
fn epilogues_compute_what_their_graphs_do() {
    let cases = [
        ("routine+epilogue", "p4: f32[128, 128] = add p3, p2; return p4, p3"),
        ("routine+epilogue", "p4: f32[128, 128] = add p3, p2; overwrite p2, p4; return"),
        (
            "routine+epilogue",
            "p4: i64[128, 128] = position 3*i0 + i1; p5: f32[128, 128] = cast p4; p6: f32[128, 128] = mul p5, p3; return p6",
        ),
        ("kernel routine+epilogue", "p4: f32[1, 128] = reduce sum p2, [0]; p5: f32[128, 128] = mul p3, p4; return p5"),
        ("routine kernel", "p4: f32[128, 128] = read p3[i1, i0]; p5: f32[128, 128] = add p3, p4; return p5"),
        ("routine kernel", "p4: f32[128, 1] = reduce sum p3, [1]; return p4"),
    ];
    let input = |sizes: &[i64]| {
        Tensor::from_fn(firesteel_ir::DType::F32, sizes, |at| {
            Element::float(firesteel_ir::DType::F32, ((at[0] * 7 + at[1] * 3) % 5 - 2) as f64)
        })
    };
    let inputs = [input(&[128, 16]), input(&[16, 128]), input(&[128, 128])];
    for (expected, rest) in cases {
        let graph = after_a_product(128, "", rest);
        let program = schedule(&graph, &UNTUNED).unwrap();
        let program: Program = firesteel_text::parse(&firesteel_text::print(&program)).unwrap();
        assert_eq!(steps(&program), expected, "{rest}");
        let got = program::interpret(&program, &inputs, &mut Bindings::default(), &mut matrix_products);
        assert!(got == prim::interpret(&graph, &inputs, &mut Bindings::default()), "{rest}");
    }
}

#[test]
fn an_epilogue_never_takes_the_memory_of_a_factor() {
    let text = "p0: f32[128, 128] = input
                p1: f32[128, 128] = exp p0
                p2: f32[128, 128] = product !contract(1:0) call aten.mm.default p1, p0
                p3: f32[128, 128] = add p1, p2
                return p3, p2";
    let schedule = fuse(&firesteel_text::parse(text).unwrap(), &UNTUNED);
    let mut plan = plan(&schedule);
    check(&schedule, &plan).unwrap();
    assert_eq!(steps(&plan.program), "kernel routine+epilogue");

    let Some(Step::Routine(routine)) = plan.program.steps.iter_mut().find(|step| matches!(step, Step::Routine(_)))
    else {
        unreachable!()
    };
    let (factor, epilogue) = (routine.structured.call.operands()[0].buffer, routine.epilogue.as_mut().unwrap());
    epilogue.buffers.swap(0, 2);
    assert_eq!(epilogue.buffers[2], factor);
    assert!(plan.program.verify().unwrap_err().0.contains("writes over what it reads"));
}
