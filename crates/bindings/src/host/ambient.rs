//! [`firesteel_libtorch::ambient`], for callers that hold Python objects.

pub use firesteel_libtorch::ambient::*;

pub mod engine {
    use firesteel_libtorch::ambient::engine;
    use pyo3::prelude::*;

    pub fn has_targets(_: Python<'_>) -> PyResult<bool> {
        Ok(engine::has_targets())
    }

    pub fn keeps_graph(_: Python<'_>) -> PyResult<bool> {
        Ok(engine::keeps_graph())
    }

    /// # Safety
    /// `node` is a `THPCppFunction`.
    pub unsafe fn will_run(node: &Bound<'_, PyAny>) -> PyResult<bool> {
        // SAFETY: such an object has a pointer to its node right after its header.
        Ok(engine::will_run(unsafe { node.as_ptr().add(1).cast::<usize>().read() }))
    }
}
