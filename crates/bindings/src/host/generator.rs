//! `bernoulli_` on torch's default CPU generator, by our own [`Twister`].
//!
//! Some builds of torch draw these numbers in another way. So ours is used only if a trial shows that it gives the same
//! numbers and leaves the generator in the same state.

use std::ptr;

use firesteel_ir::Element;
use firesteel_runtime::Twister;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::tensor::TensorRef;

/// Byte offsets in any `GeneratorImpl`, and in a `CPUGeneratorImpl`.
pub(super) const MUTEX: usize = 16;
const ENGINE_CANDIDATES: [usize; 3] = [72, 80, 88];

/// The default generator, which lives as long as the process.
#[derive(Clone, Copy)]
pub struct Generator {
    address: usize,
    engine: usize,
}

/// Two generators that began with `seed`, of which torch has used the second to flip `flips`.
#[derive(FromPyObject)]
struct Trial<'py> {
    seed: u64,
    probability: f64,
    fresh: Bound<'py, PyAny>,
    used: Bound<'py, PyAny>,
    flips: Vec<bool>,
}

impl Generator {
    pub fn default_cpu(py: Python<'_>) -> PyResult<Option<Self>> {
        static GENERATOR: PyOnceLock<Option<Generator>> = PyOnceLock::new();
        let find = || {
            let trial: Trial<'_> = py.import("firesteel._run.host")?.call_method0("bernoulli_trial")?.extract()?;
            let address = address_of(&py.import("torch")?.getattr("default_generator")?)?;
            let engine = trial.locate_engine()?;
            tracing::debug!(native = engine.is_some(), "tried bernoulli_");
            PyResult::Ok(engine.map(|engine| Self { address, engine }))
        };
        GENERATOR.get_or_try_init(py, find).copied()
    }

    /// Does what `tensor.bernoulli_(probability)` does, for a CPU tensor of a native type. Does nothing and says so
    /// if the tensor has gaps or the probability is invalid. It needs no GIL.
    pub fn flip(self, tensor: TensorRef<'_>, probability: f64) -> bool {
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

impl Trial<'_> {
    /// Where a generator keeps its engine, if that behaves as ours does.
    fn locate_engine(&self) -> PyResult<Option<usize>> {
        let (fresh, used) = (address_of(&self.fresh)?, address_of(&self.used)?);
        // SAFETY: every candidate is within a generator, which nothing else is using.
        let holds_seed = |&at: &usize| unsafe { ptr::with_exposed_provenance::<u64>(fresh + at).read() } == self.seed;
        let Some(engine) = ENGINE_CANDIDATES.into_iter().find(holds_seed) else { return Ok(None) };
        // SAFETY: the seed begins an engine, in which any bits are valid.
        let [before, after] = [fresh, used].map(|at| unsafe { &*ptr::with_exposed_provenance::<Twister>(at + engine) });
        let (mut ours, mut flips) = (Twister::new(self.seed), vec![false; self.flips.len()]);
        let begins_alike = ours == *before;
        ours.flip(&mut flips, self.probability, true);
        Ok((begins_alike && flips == self.flips && ours == *after).then_some(engine))
    }
}

fn address_of(generator: &Bound<'_, PyAny>) -> PyResult<usize> {
    generator.py().import("firesteel._compat")?.call_method1("address_of", (generator,))?.extract()
}
