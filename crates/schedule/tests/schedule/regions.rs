//! Loops and branches mean the same before and after their bodies are scheduled.

use firesteel_interpreter::{Tensor, matrix_products, prim, program};
use firesteel_ir::{Bindings, DType};
use firesteel_target::Target;

/// From the last row to the first, swaps two carried values and adds the row to one. Then a branch doubles the stack.
const SWAPS: &str = "
p0: f32[2] = input; p1: f32[2] = input; p2: f32[3, 2] = input; p3: bool[] = input
region0 = primitives {
    p0: f32[2] = input; p1: f32[2] = input; p2: f32[2] = input; p3: f32[2] = input
    p4: f32[2] = add p0, p2
    overwrite p0, p1; overwrite p1, p4; overwrite p3, p0
    return
}
p4: f32[3, 2], p5: f32[2], p6: f32[2] = call firesteel.scan [p0, p1, p2], 0, region0, 2, 1, 3, true !writes(0, 1)
region1 = primitives {
    p0: f32[3, 2] = input; p1: f32[3, 2] = add p0, p0
    return p1
}
region2 = primitives {
    p0: f32[3, 2] = input
    return p0
}
p7: f32[3, 2] = call firesteel.if [p4], 0, p3, region1, region2
return p5, p6, p7
";

#[test]
fn a_reversed_loop_that_swaps_what_it_carries_feeds_a_branch() {
    let graph = firesteel_text::parse(SWAPS).unwrap();
    let scheduled = firesteel_schedule::schedule(&graph, &Target::PORTABLE).unwrap();
    let floats = |sizes: &[i64], values: &[f64]| Tensor::from_f64(DType::F32, sizes, values);
    for (taken, factor) in [(1.0, 2.0), (0.0, 1.0)] {
        let rows = floats(&[3, 2], &[10.0, 20.0, 30.0, 40.0, 50.0, 60.0]);
        let inputs =
            [floats(&[2], &[1.0, 2.0]), floats(&[2], &[3.0, 4.0]), rows, Tensor::from_f64(DType::Bool, &[], &[taken])];
        let stack = [51.0, 62.0, 3.0, 4.0, 1.0, 2.0].map(|element| element * factor);
        let expected = [floats(&[2], &[33.0, 44.0]), floats(&[2], &[61.0, 82.0]), floats(&[3, 2], &stack)];
        assert_eq!(prim::interpret(&graph, &inputs, &mut Bindings::default()).unwrap().outputs, expected);
        let results = program::interpret(&scheduled, &inputs, &mut Bindings::default(), &mut matrix_products);
        assert_eq!(results.unwrap().outputs, expected);
    }
}
