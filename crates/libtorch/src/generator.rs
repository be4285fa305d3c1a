//! `bernoulli_` on torch's default CPU generator, by our own [`Twister`].
//!
//! Some builds of torch draw these numbers in another way. So ours is used only if a trial shows that it gives the same
//! numbers and leaves the generator in the same state.

use std::ptr;

use firesteel_ir::Element;
use firesteel_runtime::Twister;

use crate::tensor::TensorRef;

/// Byte offsets in any `GeneratorImpl`, and in a `CPUGeneratorImpl`.
pub(crate) const MUTEX: usize = 16;
const ENGINE_CANDIDATES: [usize; 3] = [72, 80, 88];

/// The default generator, which lives as long as the process.
#[derive(Clone, Copy)]
pub struct Generator {
    address: usize,
    engine: usize,
}

/// The addresses of two generators that began with `seed`, of which torch has used the second to flip `flips`.
pub struct BernoulliTrial {
    pub seed: u64,
    pub probability: f64,
    pub fresh: usize,
    pub used: usize,
    pub flips: Vec<bool>,
}

impl Generator {
    /// `None` unless torch's engine behaves as ours does.
    ///
    /// # Safety
    /// The trial's generators are alive and idle, and the one at `address` lives as long as the process.
    pub unsafe fn find(address: usize, trial: &BernoulliTrial) -> Option<Self> {
        let BernoulliTrial { seed, probability, fresh, used, .. } = *trial;
        // SAFETY: every candidate is within a generator.
        let holds_seed = |&at: &usize| unsafe { ptr::with_exposed_provenance::<u64>(fresh + at).read() } == seed;
        let engine = ENGINE_CANDIDATES.into_iter().find(holds_seed)?;
        // SAFETY: the seed begins an engine, in which any bits are valid.
        let [before, after] = [fresh, used].map(|at| unsafe { &*ptr::with_exposed_provenance::<Twister>(at + engine) });
        let (mut ours, mut flips) = (Twister::new(seed), vec![false; trial.flips.len()]);
        let begins_alike = ours == *before;
        ours.flip(&mut flips, probability, true);
        (begins_alike && flips == trial.flips && ours == *after).then_some(Self { address, engine })
    }

    /// Does what `tensor.bernoulli_(probability)` does, for a CPU tensor of a native type. Does nothing and says so
    /// if the tensor has gaps or the probability is invalid. It needs no GIL.
    pub(crate) fn flip(self, tensor: TensorRef<'_>, probability: f64) -> bool {
        let Some(layout) = tensor.layout().filter(|layout| !layout.lazy && layout.is_dense()) else { return false };
        let count = layout.sizes.iter().product::<i64>();
        let valid = (1..=layout.capacity).contains(&count) && (0.0..=1.0).contains(&probability);
        let Some(data) = valid.then(|| tensor.address(true)).flatten() else { return false };
        let (count, one) = (count as usize, Element::bool(true).cast(layout.dtype).bits);
        let mutex = ptr::with_exposed_provenance_mut(self.address + MUTEX);
        // SAFETY: the generator's own mutex guards its engine, and the tensor is a private one of `count` elements.
        unsafe {
            libc::pthread_mutex_lock(mutex);
            let twister = &mut *ptr::with_exposed_provenance_mut::<Twister>(self.address + self.engine);
            match layout.dtype.bytes() {
                1 => twister.flip(std::slice::from_raw_parts_mut(data, count), probability, one as u8),
                2 => twister.flip(std::slice::from_raw_parts_mut(data.cast(), count), probability, one as u16),
                4 => twister.flip(std::slice::from_raw_parts_mut(data.cast(), count), probability, one as u32),
                _ => twister.flip(std::slice::from_raw_parts_mut(data.cast(), count), probability, one),
            }
            libc::pthread_mutex_unlock(mutex);
        }
        true
    }
}
