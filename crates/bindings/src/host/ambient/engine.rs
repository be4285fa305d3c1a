//! The backward pass that this thread is running, read from autograd's engine without Python.

use std::ffi::c_void;
use std::mem::transmute;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::host::libtorch::symbol;

/// `GraphTask::exec_info_`, which is libstdc++'s `unordered_map<Node*, ExecInfo>`. It is empty if every node runs.
#[repr(C)]
struct ExecInfos {
    /// Each is null, or points to the link to its first entry.
    buckets: *const *const *const Entry,
    bucket_count: usize,
    first: *const Entry,
    len: usize,
}

#[repr(C)]
struct Entry {
    next: *const Entry,
    node: usize,
    is_needed: bool,
    captures: *const c_void,
}

struct Functions {
    exec_infos: unsafe extern "C" fn() -> *const ExecInfos,
    keeps_graph: unsafe extern "C" fn() -> bool,
}

fn functions(py: Python<'_>) -> PyResult<&'static Functions> {
    static FUNCTIONS: PyOnceLock<Functions> = PyOnceLock::new();
    FUNCTIONS.get_or_try_init(py, || {
        let exec_infos = symbol(c"_ZN5torch8autograd32get_current_graph_task_exec_infoEv")?;
        let keeps_graph = symbol(c"_ZN5torch8autograd33get_current_graph_task_keep_graphEv")?;
        // SAFETY: these are the signatures that `graph_task.h` gives the symbols.
        Ok(unsafe {
            Functions {
                exec_infos: transmute::<*mut c_void, unsafe extern "C" fn() -> *const ExecInfos>(exec_infos),
                keeps_graph: transmute::<*mut c_void, unsafe extern "C" fn() -> bool>(keeps_graph),
            }
        })
    })
}

/// `None` unless a pass is running that was told which gradients to compute.
fn exec_infos(py: Python<'_>) -> PyResult<Option<&ExecInfos>> {
    // SAFETY: the table does not change during a pass, which outlasts any call from one of its nodes.
    Ok(unsafe { (functions(py)?.exec_infos)().as_ref() }.filter(|infos| infos.len > 0))
}

/// Whether it is `autograd.grad`, or a `backward` with `inputs`.
pub fn has_targets(py: Python<'_>) -> PyResult<bool> {
    Ok(exec_infos(py)?.is_some())
}

/// Whether nodes keep their saved tensors, as under `retain_graph`.
pub fn keeps_graph(py: Python<'_>) -> PyResult<bool> {
    // SAFETY: it only reads this thread's state.
    Ok(unsafe { (functions(py)?.keeps_graph)() })
}

/// Whether the pass runs a node that it has reached, or returns the gradient that is sent to it.
///
/// # Safety
/// `node` is a `THPCppFunction`.
pub unsafe fn will_run(node: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Some(infos) = exec_infos(node.py())? else { return Ok(true) };
    // SAFETY: such an object has a pointer to its node right after its header.
    let address = unsafe { node.as_ptr().add(1).cast::<usize>().read() };
    // A pointer is its own hash. The entries of a bucket are neighbours in the one list of all entries.
    let bucket = address % infos.bucket_count;
    // SAFETY: the bucket is in range, and every pointer in the table is null or valid.
    let entries = unsafe {
        let first = infos.buckets.add(bucket).read().as_ref().and_then(|link| link.as_ref());
        std::iter::successors(first, |entry| entry.next.as_ref())
    };
    let entry =
        entries.take_while(|entry| entry.node % infos.bucket_count == bucket).find(|entry| entry.node == address);
    Ok(entry.is_some_and(|entry| entry.is_needed || !entry.captures.is_null()))
}
