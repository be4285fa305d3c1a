use firesteel_interpreter::{RunError, Tensor, prim, program};
use firesteel_ir::{Binary, Bindings, Call};

use crate::generate::{Case, generate};

fn subtract(call: &Call<&Tensor>, _: &mut Bindings) -> Result<Vec<Tensor>, RunError> {
    let [a, b] = call.operands()[..] else { panic!("two operands") };
    let elements = a.elements.iter().zip(&b.elements).map(|(&a, &b)| Binary::Sub.apply(a, b)).collect();
    Ok(vec![Tensor { elements, ..(*a).clone() }])
}

#[test]
fn programs_compute_what_their_graphs_do() {
    let count = std::env::var("FIRESTEEL_TEST_SEEDS").map_or(1500, |count| count.parse().unwrap());
    for seed in 0..count {
        let Case { graph, inputs, bindings } = generate(seed);
        let (mut wanted_inputs, mut got_inputs) = (inputs.clone(), inputs.clone());
        let want = prim::interpret_in_place(&graph, &mut wanted_inputs, &mut bindings.clone(), &mut subtract);
        assert!(!matches!(want, Err(RunError::Broken(_))), "seed {seed} is not a valid graph: {want:?}");
        let is_kept = |at: &usize| seed % 2 == 0 || graph.overwrites.iter().any(|(input, _)| input == at);
        let donated: Vec<usize> = (0..inputs.len()).filter(|at| !is_kept(at)).collect();
        let scheduled = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            firesteel_schedule::schedule_donating(&graph, &donated)
        }));
        let program =
            scheduled.unwrap_or_else(|_| panic!("seed {seed}")).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
        let got = program::interpret_in_place(&program, &mut got_inputs, &mut bindings.clone(), &mut subtract);
        assert!(got == want, "seed {seed}: {:?}", got.as_ref().err());
        assert!(got_inputs == wanted_inputs, "seed {seed}: the inputs differ after {:?}", got.err());
    }
}
