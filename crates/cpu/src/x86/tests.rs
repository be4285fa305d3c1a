//! Checks that need no processor with the instructions.

use firesteel_reference::kernel::{self, Case};

use super::plan::Plan;
use super::{Target, emit, lower};

#[test]
fn random_kernels_encode_for_both_targets() {
    for seed in crate::tests::seeds(0..1000) {
        let kernel = Case::generate(seed, kernel::Target::Cpu).kernel;
        for target in [Target::Avx2, Target::Avx512] {
            let object = emit::emit(target, lower::lower(&kernel, &Plan::of(&kernel, target), target));
            assert_eq!(object.err(), None, "seed {seed} on {target:?}");
        }
    }
}
