//! A model's weights as torch's tensors.

use std::ops::Range;
use std::path::Path;

use firesteel_ir::Device;
use firesteel_model::container::Entry;
use firesteel_model::{Model, ModelFile};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::convert::{Object, Raise, device_to_py, dtype_to_py, each};
use crate::host::TensorRef;

/// A contiguous tensor for a weight, in memory that nothing else knows of.
fn allocate<'py>(py: Python<'py>, entry: &Entry, device: Device) -> PyResult<Object<'py>> {
    let options = [("dtype", dtype_to_py(py, entry.dtype)?), ("device", device_to_py(py, device)?)].into_py_dict(py)?;
    py.import("torch")?.call_method("empty", (&entry.sizes,), Some(&options))
}

pub fn copies<'py>(entries: &[Entry], tensors: &[Object<'py>], device: Device) -> PyResult<Vec<Object<'py>>> {
    each(entries.iter().zip(tensors), |(entry, tensor)| {
        allocate(tensor.py(), entry, device)?.call_method1("copy_", (tensor.call_method0("detach")?,))
    })
}

/// Where the bytes are of a tensor that [`allocate`] has made on the CPU.
fn bytes_of(entry: &Entry, tensor: &Object<'_>) -> PyResult<*mut [u8]> {
    // A tensor mode may have made another kind of tensor, and the user may have resized its storage.
    let real = TensorRef::of(tensor).filter(|real| real.is_ordinary() && real.device() == Some(Device::Cpu));
    let real = real.filter(|real| real.storage_offset() == 0 && real.storage_bytes() >= entry.bytes());
    let real = real.ok_or_else(|| PyRuntimeError::new_err(format!("the weight {} has no memory", entry.name)))?;
    let start = if entry.bytes() == 0 { 1 } else { real.data_ptr() };
    Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), entry.bytes()))
}

pub fn read<'py>(py: Python<'py>, path: &Path) -> PyResult<(Model, Vec<Object<'py>>)> {
    let file = ModelFile::open(path).map_err(Raise::raise)?;
    let tensors = each(file.weights(), |entry| allocate(py, entry, Device::Cpu))?;
    // SAFETY: the tensors are new, so nothing else uses their memory, and they outlive the slices.
    let memory = each(file.weights().iter().zip(&tensors), |(entry, it)| Ok(unsafe { &mut *bytes_of(entry, it)? }))?;
    Ok((py.detach(|| file.read(memory)).map_err(Raise::raise)?, tensors))
}

/// `tensors` are on the CPU, and no run is under way.
pub fn write(path: &Path, model: &Model, tensors: &[Object<'_>]) -> PyResult<()> {
    // SAFETY: the tensors outlive the slices, and no other thread can reach them while we hold the GIL.
    let memory = each(model.weights().iter().zip(tensors), |(entry, it)| Ok(unsafe { &*bytes_of(entry, it)? }))?;
    firesteel_model::save(path, model, memory).map_err(Raise::raise)
}

/// Two positions, of which the first is `written`, whose tensors may have elements in common.
pub fn overlap(tensors: &[Object<'_>], mut written: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let addresses = |tensor: &Object<'_>| -> Range<usize> {
        let Some(real) = TensorRef::of(tensor).filter(|real| !real.sizes().contains(&0)) else { return 0..0 };
        let last: i64 = real.sizes().iter().zip(real.strides()).map(|(size, stride)| (size - 1) * stride).sum();
        real.data_ptr()..real.data_ptr() + (last as usize + 1) * real.dtype().bytes()
    };
    let ranges = std::cell::LazyCell::new(|| tensors.iter().map(addresses).collect::<Vec<_>>());
    written.find_map(|at| {
        let meets = |&other: &usize| ranges[at].start.max(ranges[other].start) < ranges[at].end.min(ranges[other].end);
        (0..tensors.len()).filter(|&other| other != at).find(meets).map(|other| (at, other))
    })
}
