//! What the compiler knows of the machine that a program is for.
//!
//! A front end finds its [`Target`] once, by [`Target::host`], and passes it down. No pass asks the processor or the
//! environment, so any target can be planned and tested on any host. Only loading a program needs the real thing.

mod host;
mod isa;
mod products;

use firesteel_ir::{DType, Device};
pub use isa::{Isa, UnknownIsa};
pub use products::ProductCosts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub cpu: Cpu,
    pub gpu: Gpu,
    /// Whether the installed PyTorch converts what is too large for `float8_e4m3fn` to its largest number, and not to NaN.
    pub float8_saturates: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    /// What our kernels are written in, which may be less than the processor has.
    pub isa: Isa,
    /// The half-precision types that the processor has no dot-product instructions for.
    pub slow_dtypes: &'static [DType],
    /// Whether PyTorch's BLAS and oneDNN run near the processor's peak. They do on Intel's, and hold back on AMD's.
    pub library_is_tuned: bool,
    /// How many columns of 4-bit weights PyTorch packs together, if it does so in the layout that we know.
    pub int4_block: Option<u8>,
    pub costs: CostModel,
}

/// What the GPUs are, and how the installed PyTorch behaves on them, where our kernels must do the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gpu {
    /// Their compute capability, such as 90, if it is known and they all have the same.
    pub architecture: Option<u32>,
    /// Of each, if the architecture is known, and else those of an H100.
    pub multiprocessors: u32,
    /// Whether our kernels are known to draw the numbers that eager's dropout does, and so may take its place.
    pub fuses_dropout: bool,
    /// Whether our kernels for attention may be used.
    pub tiles_attention: bool,
    /// Whether they also take attention that is spelled out, which has not been timed against the library's products.
    pub tiles_spelled_attention: bool,
    /// Whether eager's clamps take -0.0 as less than 0.0, as they do before torch 2.14.
    pub clamps_order_zeros: bool,
    /// Whether the user asks for deterministic algorithms. A program is right either way, but slow if this was wrong.
    pub is_deterministic: bool,
    /// Whether cuBLAS may multiply float32 on the tensor cores, where it outruns our exact products.
    pub allows_tf32: bool,
    pub costs: CostModel,
}

/// Prices for choosing between saving a value and computing it again. Their unit is the time to move one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CostModel {
    /// Instructions on one element that take as long as moving one byte.
    pub instructions_per_byte: u64,
    /// What it costs to make a tensor of any size and hand it to autograd.
    pub tensor_overhead: u64,
    /// What it costs to hold a byte until the backward. Up to 1, no value is written twice for the sake of memory.
    pub memory_price: u64,
    /// The bytes from which logits are worked through in chunks.
    pub large_logits: i64,
    /// The rows that a chunk needs to repay reading the weight, and to repay updating the weight's gradient too.
    pub chunk_rows: i64,
    pub accumulating_chunk_rows: i64,
}

/// Vector CPUs and GPUs have about the same ratio of arithmetic to bandwidth.
const CPU_COSTS: CostModel = CostModel {
    instructions_per_byte: 8,
    tensor_overhead: 1 << 10,
    memory_price: 0,
    large_logits: 64 << 20,
    chunk_rows: 512,
    accumulating_chunk_rows: 512,
};
/// A GPU is short of memory, and its tensor cores do far more multiplications for each byte.
const GPU_COSTS: CostModel = CostModel {
    memory_price: 1,
    large_logits: 128 << 20,
    chunk_rows: 1024,
    accumulating_chunk_rows: 2048,
    ..CPU_COSTS
};

impl Target {
    /// Runs on any machine: it has no generated code, and leaves products and convolutions to the library.
    pub const PORTABLE: Self = Self {
        cpu: Cpu { isa: Isa::Portable, slow_dtypes: &[], library_is_tuned: true, int4_block: None, costs: CPU_COSTS },
        gpu: Gpu {
            architecture: None,
            multiprocessors: 132,
            fuses_dropout: false,
            tiles_attention: true,
            tiles_spelled_attention: true,
            clamps_order_zeros: false,
            is_deterministic: false,
            allows_tf32: false,
            costs: GPU_COSTS,
        },
        float8_saturates: true,
    };

    pub const fn with_isa(self, isa: Isa) -> Self {
        Self { cpu: Cpu { isa, ..self.cpu }, ..self }
    }

    pub const fn with_fused_dropout(self, fuses_dropout: bool) -> Self {
        Self { gpu: Gpu { fuses_dropout, ..self.gpu }, ..self }
    }

    pub const fn with_gpu_architecture(self, architecture: Option<u32>) -> Self {
        Self { gpu: Gpu { architecture, ..self.gpu }, ..self }
    }

    pub fn costs(&self, device: Device) -> CostModel {
        if device == Device::Cpu { self.cpu.costs } else { self.gpu.costs }
    }
}

impl Gpu {
    /// The compute capability of the H100 and the H200.
    pub const HOPPER: u32 = 90;

    /// The most bytes of shared memory that a block may have. Every GPU from compute capability 8.0 has 99 KiB.
    pub fn shared_memory(architecture: Option<u32>) -> u64 {
        match architecture {
            Some(90 | 100 | 103) => 227 << 10,
            Some(80 | 87) => 163 << 10,
            _ => 99 << 10,
        }
    }

    /// Whether float64 arithmetic keeps up with memory. It does on an A100, an H100 and a B200, and not on a GeForce.
    pub fn has_fast_float64(&self) -> bool {
        matches!(self.architecture, Some(80 | 90 | 100))
    }
}

impl Cpu {
    /// Whether we have kernels for products, attention and convolution in its instruction set.
    pub fn has_linalg_kernels(&self) -> bool {
        self.isa != Isa::Portable
    }

    /// Whether our attention and convolution on the processor's bfloat16 dot products are the quickest there are.
    pub fn has_bfloat16_kernels(&self) -> bool {
        self.isa == Isa::Avx512 && !self.is_slow(DType::BF16) && !self.library_is_tuned
    }

    /// Whether products and convolutions of `dtype` are quicker in float32.
    pub fn is_slow(&self, dtype: DType) -> bool {
        self.slow_dtypes.contains(&dtype)
    }
}
