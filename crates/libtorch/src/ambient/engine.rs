//! The backward pass that this thread is running, read from autograd's engine without Python.

use std::ffi::c_void;

use crate::symbols::libtorch;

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

/// `None` unless a pass is running that was told which gradients to compute.
fn exec_infos<'pass>() -> Option<&'pass ExecInfos> {
    // SAFETY: the table does not change during a pass, which outlasts any call from one of its nodes.
    unsafe { (libtorch().functions.exec_infos)().cast::<ExecInfos>().as_ref() }.filter(|infos| infos.len > 0)
}

/// Whether it is `autograd.grad`, or a `backward` with `inputs`.
pub fn has_targets() -> bool {
    exec_infos().is_some()
}

/// Whether nodes keep their saved tensors, as under `retain_graph`.
pub fn keeps_graph() -> bool {
    // SAFETY: it only reads this thread's state.
    unsafe { (libtorch().functions.keeps_graph)() }
}

/// Whether the pass runs the node at `address`, which it has reached, or returns the gradient that is sent to it.
pub fn will_run(address: usize) -> bool {
    let Some(infos) = exec_infos() else { return true };
    // A pointer is its own hash. The entries of a bucket are neighbours in the one list of all entries.
    let bucket = address % infos.bucket_count;
    // SAFETY: the bucket is in range, and every pointer in the table is null or valid.
    let entries = unsafe {
        let first = infos.buckets.add(bucket).read().as_ref().and_then(|link| link.as_ref());
        std::iter::successors(first, |entry| entry.next.as_ref())
    };
    let entry =
        entries.take_while(|entry| entry.node % infos.bucket_count == bucket).find(|entry| entry.node == address);
    entry.is_some_and(|entry| entry.is_needed || !entry.captures.is_null())
}
