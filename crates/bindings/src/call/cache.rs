//! A bounded cache of compiled things, which any thread may use while it holds the GIL.

use std::hash::Hash;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

/// Holds no lock while it makes a value, which runs Python. Two threads may then both make it, and one is kept.
pub struct Cache<K, V>(Mutex<FxHashMap<K, Arc<V>>>);

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> Cache<K, V> {
    /// Keeps memory flat when keys never repeat.
    const CAPACITY: usize = 64;

    pub fn get<E>(&self, key: &K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        if let Some(known) = lock(&self.0).get(key) {
            return Ok(known.clone());
        }
        let made = Arc::new(make()?);
        let mut entries = lock(&self.0);
        let evicted = (entries.len() >= Self::CAPACITY).then(|| std::mem::take(&mut *entries));
        let kept = entries.entry(key.clone()).or_insert_with(|| made.clone()).clone();
        // Dropping a value may run Python too.
        drop((entries, evicted));
        Ok(kept)
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
