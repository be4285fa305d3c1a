//! Named tensors in a safetensors file.

use std::collections::BTreeMap;
use std::path::Path;

use firesteel_model::container::{Contents, Entry, Reader};

use crate::error::{Error, Result};
use crate::{DType, Tensor};

/// Reads all the tensors of a safetensors file.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>, Error> {
    let reader = Reader::open(path.as_ref()).map_err(Error::of_model)?;
    let mut bytes = Vec::new();
    for entry in reader.entries() {
        let mut zeros = Vec::new();
        zeros
            .try_reserve_exact(entry.bytes())
            .map_err(|_| Error::Resources(format!("no memory for {}", entry.name)))?;
        zeros.resize(entry.bytes(), 0);
        bytes.push(zeros);
    }
    reader.read(bytes.iter_mut().map(Vec::as_mut_slice).collect()).map_err(Error::of_model)?;
    let tensor = |(Entry { name, dtype, sizes }, bytes): (&Entry, Vec<u8>)| {
        // SAFETY: they are the bytes of such a tensor, and the reader has checked those of a bool.
        Ok((name.clone(), unsafe { Tensor::copy_from(bytes.as_ptr(), DType::of(*dtype)?, sizes) }?))
    };
    reader.entries().iter().zip(bytes).map(tensor).collect()
}

/// Writes a safetensors file, which is replaced at once, or not at all.
pub fn write_tensors(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<(), Error> {
    let entry = |(name, tensor): (&String, &Tensor)| {
        let sizes = tensor.sizes().iter().map(|&size| size as i64).collect();
        Entry { name: name.clone(), dtype: tensor.dtype().inner(), sizes }
    };
    let entries: Vec<Entry> = tensors.iter().map(entry).collect();
    let contents = Contents::new(&[], entries.iter().zip(tensors.values().map(Tensor::as_bytes)));
    contents.and_then(|contents| contents.write(path.as_ref())).map_err(Error::of_model)
}
