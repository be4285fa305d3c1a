//! Finds the target that this process runs on.

use crate::{Cpu, Isa, Target};

impl Target {
    /// This processor, with its widest instruction set. What depends on PyTorch is for the caller to fill in.
    pub fn host() -> Self {
        Self { cpu: processor(), ..Self::PORTABLE }.with_isa(Isa::preferred())
    }
}

#[cfg(target_arch = "x86_64")]
fn processor() -> Cpu {
    use firesteel_ir::DType;

    let slow_dtypes: &[DType] = match (is_x86_feature_detected!("avx512bf16"), is_x86_feature_detected!("avx512fp16")) {
        (false, _) => &[DType::BF16, DType::F16],
        (true, false) => &[DType::F16],
        (true, true) => &[],
    };
    let is_intel = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    Cpu { slow_dtypes, library_is_tuned: is_intel, ..Target::PORTABLE.cpu }
}

#[cfg(not(target_arch = "x86_64"))]
fn processor() -> Cpu {
    Target::PORTABLE.cpu
}
