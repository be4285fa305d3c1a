//! NVIDIA's own libraries, loaded at run time, and the cache of what they compile.

mod cache;
mod driver;
mod library;
mod nvrtc;

pub use cache::Cache;
pub use driver::{Gpu, is_in_green_context};
pub use nvrtc::Nvrtc;
