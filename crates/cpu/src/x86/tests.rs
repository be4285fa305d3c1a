//! What only generated code does.

use firesteel_interpreter::kernel::{self, Case};

use super::Target;
use crate::jit::Machine;
use crate::jit::backend::Backend;
use crate::jit::plan::{Plan, Thresholds};
use crate::launch::Launcher;
use crate::tests::{launch, seeds};
use crate::{CpuKernel, Isa};

const ALWAYS: Thresholds = Thresholds { moved: 0, stored: 0, run: 0, unaligned_run: 0 };

#[test]
fn random_kernels_match_with_streaming_stores() {
    for case in seeds(5000..5400).map(|seed| Case::generate(seed, kernel::Target::Cpu)) {
        for (_, target) in
            [(Isa::Avx2, Target::Avx2), (Isa::Avx512, Target::Avx512)].into_iter().filter(|(isa, _)| isa.is_available())
        {
            let machine = Machine::compile(&case.kernel, target, ALWAYS).unwrap();
            let kernel = CpuKernel {
                launcher: Launcher::new(&case.kernel, machine.granule().as_slice()),
                body: Box::new(machine),
            };
            case.check(|buffers| launch(&kernel, buffers, &case.params, 1));
        }
    }
}

#[test]
fn random_kernels_encode_for_both_targets() {
    for seed in seeds(0..300) {
        let kernel = Case::generate(seed, kernel::Target::Cpu).kernel;
        for target in [Target::Avx2, Target::Avx512] {
            let plan = Plan::of(&kernel, target.vector_unit(), Some(ALWAYS).filter(|_| seed % 2 == 0));
            assert_eq!(target.generate(&kernel, &plan).err(), None, "seed {seed} on {target:?}");
        }
    }
}
