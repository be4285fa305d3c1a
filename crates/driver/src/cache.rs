//! A bounded cache of compiled things, which any thread may use.

use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

/// Keeps at most `CAPACITY` values, so that memory stays flat when keys never repeat.
///
/// It holds no lock while it makes or drops a value, which may run a front end's code. Two threads may then both make
/// one, and one is kept.
pub struct Cache<K, V, const CAPACITY: usize = 64>(Mutex<FxHashMap<K, Arc<V>>>);

impl<K, V, const CAPACITY: usize> Default for Cache<K, V, CAPACITY> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V, const CAPACITY: usize> Cache<K, V, CAPACITY> {
    pub fn get<E>(&self, key: &K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        if let Some(known) = lock(&self.0).get(key) {
            return Ok(known.clone());
        }
        let made = Arc::new(make()?);
        let mut entries = lock(&self.0);
        let evicted = (entries.len() >= CAPACITY).then(|| std::mem::take(&mut *entries));
        let kept = entries.entry(key.clone()).or_insert_with(|| made.clone()).clone();
        drop((entries, evicted));
        Ok(kept)
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
