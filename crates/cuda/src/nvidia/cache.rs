//! Compiled binaries on disk, each named by the hash of all that it was made from.
//!
//! Any number of processes may share the folder with no lock: a file appears by rename, and ends in a checksum of its
//! name and contents. Whatever goes wrong with the folder costs only the time to compile again.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

const DEFAULT_LIMIT: u64 = 256 << 20;
const CHECKSUM_BYTES: usize = 32;

pub struct Cache {
    folder: Option<PathBuf>,
    limit: u64,
    /// Bytes written since the folder was last measured, which is done at the first write and then now and again.
    unmeasured: AtomicU64,
}

impl Cache {
    /// Keeps about `limit` bytes in `folder`, or nothing if there is none.
    pub fn new(folder: Option<PathBuf>, limit: u64) -> Self {
        Self { folder, limit, unmeasured: AtomicU64::new(limit) }
    }

    /// In `FIRESTEEL_CACHE_DIR`, or else the user's cache folder.
    pub fn from_environment() -> Self {
        let path = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let users = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
        let folder = path("FIRESTEEL_CACHE_DIR").or_else(|| Some(users()?.join("firesteel")));
        Self::new(folder.map(|folder| folder.join("cuda")), DEFAULT_LIMIT)
    }

    pub(super) fn get_or_make<E>(&self, recipe: &str, make: impl FnOnce() -> Result<Vec<u8>, E>) -> Result<Vec<u8>, E> {
        let Some(folder) = &self.folder else { return make() };
        let key = format!("{:x}", Sha256::digest(recipe));
        let path = folder.join(&key).with_extension("cubin");
        if let Some(binary) = read(&path, &key) {
            return Ok(binary);
        }
        let binary = make()?;
        if let Err(error) = self.write(folder, &path, &[&binary, &checksum(&key, &binary)[..]].concat()) {
            tracing::debug!(?path, %error, "not cached");
        }
        Ok(binary)
    }

    fn write(&self, folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        if self.unmeasured.fetch_add(contents.len() as u64, Ordering::Relaxed) >= self.limit / 8 {
            self.unmeasured.store(contents.len() as u64, Ordering::Relaxed);
            trim(folder, self.limit - self.limit / 4)?;
        }
        // Ranks on several hosts may share the folder, so a process id would not make the name unique.
        let unique = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
        let draft = path.with_extension(format!("{unique:x}.draft"));
        fs::write(&draft, contents)
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }
}

fn checksum(key: &str, binary: &[u8]) -> [u8; CHECKSUM_BYTES] {
    Sha256::new().chain_update(key).chain_update(binary).finalize().into()
}

fn read(path: &Path, key: &str) -> Option<Vec<u8>> {
    let mut binary = fs::read(path).ok()?;
    let stored = binary.split_off(binary.len().checked_sub(CHECKSUM_BYTES)?);
    // The time of the last use decides what is trimmed.
    let _ = fs::File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
    (stored == checksum(key, &binary)).then_some(binary)
}

/// Removes the files of ours that were used longest ago, until `keep` bytes are left.
fn trim(folder: &Path, keep: u64) -> io::Result<()> {
    let ours = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "cubin" || extension == "draft");
    let describe = |path: PathBuf| {
        let metadata = fs::metadata(&path).ok()?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    };
    let mut files: Vec<_> =
        fs::read_dir(folder)?.flatten().map(|entry| entry.path()).filter(ours).filter_map(describe).collect();
    files.sort_unstable();
    let mut total = 0;
    for (_, bytes, path) in files.into_iter().rev() {
        total += bytes;
        if total > keep {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Folder(PathBuf);

    impl Folder {
        fn new(name: &str) -> Self {
            Self(std::env::temp_dir().join(format!("firesteel-cache-{name}-{}", std::process::id())))
        }

        fn cache(&self, limit: u64) -> Cache {
            Cache::new(Some(self.0.clone()), limit)
        }

        fn files(&self) -> Vec<PathBuf> {
            fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path()).collect()
        }
    }

    impl Drop for Folder {
        fn drop(&mut self) {
            let _ = fs::remove_dir_all(&self.0).or_else(|_| fs::remove_file(&self.0));
        }
    }

    /// Whether the binary had to be made.
    fn misses(cache: &Cache, recipe: &str) -> bool {
        let (binary, mut made) = (recipe.repeat(100).into_bytes(), false);
        let found = cache.get_or_make(recipe, || {
            made = true;
            Ok::<_, ()>(binary.clone())
        });
        assert_eq!(found, Ok(binary));
        made
    }

    #[test]
    fn a_binary_is_made_once_and_again_if_its_file_is_damaged() {
        let folder = Folder::new("damaged");
        assert!(misses(&folder.cache(1 << 20), "a"));
        assert!(!misses(&folder.cache(1 << 20), "a"));
        let path = &folder.files()[0];
        let whole = fs::read(path).unwrap();
        for damaged in [&whole[..0], &whole[..70], &[b"b", &whole[1..]].concat()] {
            fs::write(path, damaged).unwrap();
            assert!(misses(&folder.cache(1 << 20), "a"));
            assert!(!misses(&folder.cache(1 << 20), "a"));
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_costs_only_time() {
        let folder = Folder::new("blocked");
        fs::write(&folder.0, "a file is in the way").unwrap();
        assert!(misses(&folder.cache(1 << 20), "a") && misses(&folder.cache(1 << 20), "a"));
    }

    #[test]
    fn the_folder_stays_within_its_limit_and_keeps_foreign_files() {
        let folder = Folder::new("bounded");
        let cache = folder.cache(8000);
        misses(&cache, "first");
        fs::write(folder.0.join("notes.txt"), "").unwrap();
        for recipe in 0..100 {
            misses(&cache, &recipe.to_string());
            assert!(folder.files().iter().map(|path| fs::metadata(path).unwrap().len()).sum::<u64>() <= 8000);
        }
        assert!(folder.0.join("notes.txt").exists() && !misses(&cache, "99"));
    }

    #[test]
    fn many_writers_share_a_folder() {
        let folder = Folder::new("shared");
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..20).filter(|recipe| misses(&folder.cache(1 << 20), &recipe.to_string())).count());
            }
        });
        assert_eq!(folder.files().len(), 20);
    }
}
