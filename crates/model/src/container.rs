//! Reads and writes safetensors files, straight from and into the caller's memory.
//!
//! Nothing is mapped, so a file that is changed or cut later cannot hurt a process that has read it.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crc32fast::Hasher;
use firesteel_driver::lock;
use firesteel_ir::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::limits::{MOST_DIMENSIONS, MOST_ELEMENTS, MOST_HEADER_BYTES, is_too_large};
use crate::{Error, Result};

/// The header is padded to this, and tensors whose bytes are a multiple of it come first.
const ALIGNMENT: usize = 64;
/// A thread reads this much at once, and sums it while it is in the cache.
const PIECE_BYTES: usize = 1 << 20;
const MOST_READERS: usize = 8;

/// The codes are those of `c10::ScalarType`.
const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::COMPLEX64, Dtype::C64),
    (DType::Foreign { code: 23, bytes: 1 }, Dtype::F8_E5M2),
    (DType::Foreign { code: 24, bytes: 1 }, Dtype::F8_E4M3),
];

/// `None` for a type that no file holds.
pub(crate) fn stored_dtype(dtype: DType) -> Option<Dtype> {
    DTYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

/// A tensor in a file. Its elements are in row-major order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    pub dtype: DType,
    pub sizes: Vec<i64>,
}

impl Entry {
    pub fn bytes(&self) -> usize {
        self.sizes.iter().product::<i64>() as usize * self.dtype.bytes()
    }

    fn of(name: String, info: &TensorInfo) -> Result<Self> {
        let sizes: Vec<i64> = info.shape.iter().map(|&size| size.try_into().unwrap_or(i64::MAX)).collect();
        let problem = match DTYPES.iter().find(|pair| pair.1 == info.dtype) {
            None => format!("has the dtype {}, which firesteel does not compute with", info.dtype),
            Some(_) if sizes.len() > MOST_DIMENSIONS => format!("has more than {MOST_DIMENSIONS} dimensions"),
            Some(_) if is_too_large(&sizes) => format!("has sizes that multiply to more than {MOST_ELEMENTS}"),
            Some(&(dtype, _)) => return Ok(Self { name, dtype, sizes }),
        };
        Err(Error::BadFile(format!("the tensor {name} {problem}")))
    }
}

/// A file of which only the header has been read, and not yet understood.
pub(crate) struct Header {
    pub bytes: Vec<u8>,
    path: PathBuf,
    file: File,
    data_bytes: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let bad = |problem: String| Err(Error::BadFile(problem).in_file(path));
        // Opening a pipe would wait for a writer.
        if !std::fs::metadata(path).map_err(Error::io(path))?.is_file() {
            return bad("this is not a regular file".into());
        }
        let mut file = File::open(path).map_err(Error::io(path))?;
        let (length, mut start) = (file.metadata().map_err(Error::io(path))?.len(), [0; 9]);
        if length < start.len() as u64 {
            return bad(format!("the file is cut short: it has only {length} bytes"));
        }
        file.read_exact(&mut start).map_err(Error::io(path))?;
        let [digits @ .., first] = start;
        let declared = u64::from_le_bytes(digits);
        if first != b'{' || declared == 0 {
            return bad("this is not a safetensors file, or its start is damaged".into());
        } else if declared > MOST_HEADER_BYTES {
            return bad(format!("the header has {declared} bytes, and the most is {MOST_HEADER_BYTES}"));
        }
        let Some(data_bytes) = (length - 8).checked_sub(declared) else {
            return bad(format!("the file is cut short: it has {length} bytes, and its header alone {declared}"));
        };
        let mut bytes = vec![first; declared as usize];
        file.read_exact(&mut bytes[1..]).map_err(Error::io(path))?;
        Ok(Self { bytes, path: path.into(), file, data_bytes })
    }

    pub fn parse(self) -> Result<Reader> {
        let bad = |problem: String| Error::BadFile(problem).in_file(&self.path);
        let metadata: Metadata =
            serde_json::from_slice(&self.bytes).map_err(|error| bad(format!("the header is damaged: {error}")))?;
        let (wanted, found) = (metadata.data_len() as u64, self.data_bytes);
        if found != wanted {
            let problem = if found < wanted { "cut short" } else { "damaged" };
            return Err(bad(format!("the file is {problem}: its tensors take {wanted} bytes, and it has {found}")));
        }
        let mut tensors = Vec::from_iter(metadata.tensors());
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        let offsets = tensors.iter().map(|(_, info)| (8 + self.bytes.len() + info.data_offsets.0) as u64).collect();
        let entries = tensors.into_iter().map(|(name, info)| Entry::of(name, info)).collect::<Result<_>>();
        let entries = entries.map_err(|error| error.in_file(&self.path))?;
        let texts = metadata.metadata().clone().unwrap_or_default();
        Ok(Reader { entries, offsets, texts, path: self.path, file: self.file })
    }
}

/// A file whose header is consistent with itself and with the file's length.
pub struct Reader {
    entries: Vec<Entry>,
    offsets: Vec<u64>,
    pub(crate) texts: HashMap<String, String>,
    pub(crate) path: PathBuf,
    file: File,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        Header::read(path)?.parse()
    }

    /// In the order of their names.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Fills `memory`, which has [`Entry::bytes`] for each entry.
    pub fn read(&self, mut memory: Vec<&mut [u8]>) -> Result<()> {
        self.read_and_sum(&mut memory)?;
        self.check_bools(&memory)
    }

    /// Gives the checksum of all that follows the header.
    pub(crate) fn read_and_sum(&self, memory: &mut [&mut [u8]]) -> Result<Hasher> {
        assert!(memory.iter().map(|bytes| bytes.len()).eq(self.entries.iter().map(Entry::bytes)));
        let mut pieces = Vec::new();
        for (bytes, &offset) in memory.iter_mut().zip(&self.offsets) {
            pieces.extend((offset..).step_by(PIECE_BYTES).zip(bytes.chunks_mut(PIECE_BYTES)));
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let readers = cores.min(MOST_READERS).min(self.entries.iter().map(Entry::bytes).sum::<usize>() / PIECE_BYTES);
        let (pieces, sums) = (Mutex::new(pieces.into_iter()), Mutex::new(Vec::new()));
        let work = || {
            for (offset, piece) in std::iter::from_fn(|| lock(&pieces).next()) {
                let sum = self.file.read_exact_at(piece, offset).map(|()| checksum(piece));
                lock(&sums).push((offset, sum));
            }
        };
        std::thread::scope(|scope| {
            // A thread that cannot be started leaves its share to the others.
            (1..readers).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        let (mut sums, mut total) = (std::mem::take(&mut *lock(&sums)), Hasher::new());
        sums.sort_by_key(|&(offset, _)| offset);
        for (_, sum) in sums {
            total.combine(&sum.map_err(Error::io(&self.path))?);
        }
        Ok(total)
    }

    pub(crate) fn check_bools(&self, memory: &[&mut [u8]]) -> Result<()> {
        for (Entry { name, dtype, .. }, bytes) in self.entries.iter().zip(memory) {
            if *dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
                let problem = format!("the tensor {name} has a bool that is neither 0 nor 1");
                return Err(Error::BadFile(problem).in_file(&self.path));
            }
        }
        Ok(())
    }
}

pub(crate) fn checksum(bytes: &[u8]) -> Hasher {
    let mut sum = Hasher::new();
    sum.update(bytes);
    sum
}

/// The bytes of a file that is yet to be written.
pub struct Contents<'a> {
    pub(crate) header: Vec<u8>,
    pub(crate) data: Vec<&'a [u8]>,
}

impl<'a> Contents<'a> {
    /// Equal texts and tensors give equal bytes.
    pub fn new(texts: &[(&str, &str)], tensors: impl IntoIterator<Item = (&'a Entry, &'a [u8])>) -> Result<Self> {
        let mut tensors = Vec::from_iter(tensors);
        tensors.sort_by_key(|(_, bytes)| std::cmp::Reverse((bytes.len() | ALIGNMENT).trailing_zeros()));
        let texts: Vec<_> = texts.iter().map(|(key, text)| member(key, text)).collect();
        let (mut members, mut start) = (vec![format!("\"__metadata__\":{{{}}}", texts.join(","))], 0);
        for &(entry @ Entry { name, dtype, sizes }, bytes) in &tensors {
            assert_eq!(entry.bytes(), bytes.len());
            let Some(dtype) = stored_dtype(*dtype).filter(|_| name != "__metadata__") else {
                return Err(Error::Unsupported(format!("safetensors cannot hold a tensor of {dtype} named {name}")));
            };
            let shape = sizes.iter().map(|&size| size as usize).collect();
            members.push(member(name, &TensorInfo { dtype, shape, data_offsets: (start, start + bytes.len()) }));
            start += bytes.len();
        }
        let mut header = format!("{{{}}}", members.join(",")).into_bytes();
        header.resize((8 + header.len()).next_multiple_of(ALIGNMENT) - 8, b' ');
        if header.len() as u64 > MOST_HEADER_BYTES {
            return Err(Error::Unsupported(format!("the header would have more than {MOST_HEADER_BYTES} bytes")));
        }
        Ok(Self { header, data: tensors.into_iter().map(|(_, bytes)| bytes).collect() })
    }

    /// Whatever fails, and whenever the machine stops, `path` has what it had or all of the new file.
    pub fn write(&self, path: &Path) -> Result<()> {
        self.replace(path).map_err(Error::io(path))
    }

    fn replace(&self, path: &Path) -> io::Result<()> {
        // A link stays one, and what it leads to is replaced.
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let old = std::fs::metadata(&path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::other("this is not a regular file"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let permissions = old.map(|old| old.permissions());
        let first_permissions = permissions.clone().unwrap_or(Permissions::from_mode(0o666));
        let draft =
            tempfile::Builder::new().prefix(".firesteel-").permissions(first_permissions).tempfile_in(folder)?;
        let mut writer = BufWriter::new(draft.as_file());
        writer.write_all(&(self.header.len() as u64).to_le_bytes())?;
        writer.write_all(&self.header)?;
        self.data.iter().try_for_each(|bytes| writer.write_all(bytes))?;
        let file = writer.into_inner()?;
        permissions.into_iter().try_for_each(|permissions| file.set_permissions(permissions))?;
        file.sync_all()?;
        draft.persist(&path)?;
        // Not every file system can do this, and the file is in place either way.
        _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// A member of a JSON object. A map would not keep the members in order.
fn member(key: &str, value: &impl serde::Serialize) -> String {
    format!("{}:{}", serde_json::json!(key), serde_json::json!(value))
}
