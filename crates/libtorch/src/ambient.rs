//! The settings that torch keeps for each thread, read without Python because every call asks for them.

pub mod engine;

use crate::symbols::libtorch;

pub fn is_grad_enabled() -> bool {
    // SAFETY: it only reads this thread's state.
    unsafe { (libtorch().functions.grad_enabled)() }
}

pub fn with_grad_mode<T>(enabled: bool, work: impl FnOnce() -> T) -> T {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_grad_enabled(self.0);
        }
    }
    let _restore = Restore(is_grad_enabled());
    set_grad_enabled(enabled);
    work()
}

fn set_grad_enabled(enabled: bool) {
    // SAFETY: it only sets a flag of this thread.
    unsafe { (libtorch().functions.set_grad_enabled)(enabled) }
}

pub fn is_inference_mode_enabled() -> bool {
    // SAFETY: it only reads this thread's state.
    unsafe { (libtorch().functions.inference_enabled)() }
}

/// Whether a `TorchDispatchMode` waits to see this thread's operators.
pub fn has_dispatch_modes() -> bool {
    // SAFETY: it only reads this thread's state.
    unsafe { (libtorch().functions.dispatch_modes)() > 0 }
}

/// Whether a `torch.func` transform is running.
pub fn is_under_transform() -> bool {
    // SAFETY: it only reads this thread's state, and the keys came from torch.
    libtorch().keys.transforms.iter().any(|&key| unsafe { (libtorch().functions.is_key_included)(key) })
}
