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
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::process::{Child, Command, Stdio};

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

        /// The folder that a [rank](Self::start_rank) uses.
        fn of_ranks(&self) -> Self {
            Self(self.0.join("cuda"))
        }

        /// Runs [`rank`] in a process of its own, after the shell's commands `setup`.
        fn start_rank(&self, setup: &str) -> Child {
            let script = format!("{setup}\nexec \"$0\" --ignored --exact --nocapture nvidia::cache::tests::rank");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script]).arg(std::env::current_exe().unwrap());
            shell.env("FIRESTEEL_CACHE_DIR", &self.0).stdout(Stdio::piped()).spawn().unwrap()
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
    fn the_binary_that_was_used_longest_ago_goes_first() {
        let folder = Folder::new("recent");
        assert!(misses(&folder.cache(1 << 20), "a") && misses(&folder.cache(1 << 20), "b"));
        for path in folder.files() {
            fs::File::open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert!(!misses(&folder.cache(1 << 20), "a"));
        trim(&folder.0, 200).unwrap();
        assert!(!misses(&folder.cache(1 << 20), "a") && misses(&folder.cache(1 << 20), "b"));
    }

    #[test]
    fn a_file_is_replaced_and_never_written_in_place() {
        let folder = Folder::new("atomic");
        misses(&folder.cache(1 << 20), "a");
        let path = &folder.files()[0];
        fs::write(path, "damaged").unwrap();
        let reader = fs::File::open(path).unwrap();
        assert!(misses(&folder.cache(1 << 20), "a"));
        assert_ne!(fs::metadata(path).unwrap().ino(), reader.metadata().unwrap().ino());
        assert_eq!(io::read_to_string(reader).unwrap(), "damaged");
    }

    const RECIPES: usize = 20;

    #[test]
    #[ignore = "other tests run it, in processes of its own"]
    fn rank() {
        unsafe extern "C" {
            safe fn seteuid(user: u32) -> i32;
        }
        if std::env::var_os("FIRESTEEL_TEST_UNPRIVILEGED").is_some() {
            // Root may write anywhere. For anyone else this fails, and is not needed.
            seteuid(65534);
        }
        let cache = Cache::from_environment();
        let made = (0..2 * RECIPES).filter(|turn| misses(&cache, &(turn % RECIPES).to_string())).count();
        println!("made <{made}>");
    }

    /// How many binaries a rank had to make. It asks for each twice.
    fn made_by(rank: Child) -> usize {
        let output = rank.wait_with_output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stdout).unwrap().split(['<', '>']).nth(1).unwrap().parse().unwrap()
    }

    #[test]
    fn many_processes_share_a_folder() {
        let folder = Folder::new("shared");
        let ranks: Vec<Child> = (0..8).map(|_| folder.start_rank("")).collect();
        ranks.into_iter().for_each(|rank| assert!(made_by(rank) <= RECIPES));
        assert_eq!(made_by(folder.start_rank("")), 0);
        assert_eq!(folder.of_ranks().files().len(), RECIPES);
    }

    #[test]
    fn a_read_only_folder_still_gives_what_it_has() {
        let folder = Folder::new("read-only");
        let inner = folder.of_ranks();
        misses(&inner.cache(1 << 20), "0");
        let allow = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        allow(&inner.files()[0], 0o444);
        allow(&inner.0, 0o555);
        allow(&folder.0, 0o755);
        let made = made_by(folder.start_rank("export FIRESTEEL_TEST_UNPRIVILEGED=1"));
        allow(&inner.0, 0o755);
        assert_eq!((made, inner.files().len()), (2 * (RECIPES - 1), 1));
    }

    #[test]
    fn a_full_folder_costs_only_time_and_keeps_no_draft() {
        let folder = Folder::new("full");
        // As on a full disk, a file can be created and then not written.
        assert_eq!(made_by(folder.start_rank("trap '' XFSZ; ulimit -f 0")), 2 * RECIPES);
        assert!(folder.of_ranks().files().is_empty());
    }
}
