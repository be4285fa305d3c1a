//! The ways that compiling or launching a kernel fails.

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "firesteel compiles CUDA kernels with NVRTC, which was not found ({0}). Install it with `pip install \
         nvidia-cuda-nvrtc` for CUDA 13, or `pip install nvidia-cuda-nvrtc-cu12` for CUDA 12"
    )]
    NoNvrtc(String),
    #[error("the NVIDIA driver could not be loaded: {0}")]
    NoDriver(String),
    #[error("firesteel needs a GPU of compute capability 8.0 or later, and this one has {}.{}", .0 / 10, .0 % 10)]
    OldGpu(u32),
    #[error("NVRTC could not compile `{name}`:\n{log}")]
    Compile { name: String, log: String },
    #[error("CUDA error in {call}: {message}")]
    Driver { call: &'static str, message: String },
    #[error("the CUDA back end cannot schedule {0}")]
    Unsupported(&'static str),
}
