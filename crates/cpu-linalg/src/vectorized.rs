//! Plain loops, compiled once for each instruction set so that the compiler can vectorize them.

use firesteel_cpu::Isa;

/// Runs `work`. Only what is inlined into it gets the vectors of `isa`, so mark it `#[inline(always)]`.
///
/// # Safety
/// The processor has `isa`.
#[inline(always)]
pub(crate) unsafe fn vectorized<R>(isa: Isa, work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn on_avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx2,fma,f16c")]
        fn on_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        match isa {
            // SAFETY: the caller's promise.
            Isa::Avx512 => return unsafe { on_avx512(work) },
            // SAFETY: likewise.
            Isa::Avx2 => return unsafe { on_avx2(work) },
            Isa::Portable => {}
        }
    }
    let _ = isa;
    work()
}
