//! Runs programs on Python's tensors, through [`firesteel_libtorch`].

mod boxing;
mod cuda;
mod operator;
mod pointers;
mod probes;
mod python;
mod replayed;
mod tensor;
mod trials;

use cranelift_entity::PrimaryMap;
use firesteel_cpu::Isa;
use firesteel_ir::program::{Buffer, Program, View};
use firesteel_ir::{Bindings, Call, TensorType};
use firesteel_libtorch::{Library, Session, allocator, threads};
pub use firesteel_libtorch::{Tensor as Bare, TensorRef, ambient};
use firesteel_runtime::{Executable, ReplayPolicy, memory};
use firesteel_target::Target;
pub use operator::Operator;
pub use pointers::PointerCall;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use python::{Binding, Failure, Interpreter};
pub use replayed::Replayed;
pub use tensor::{Held, to_bare, to_objects};
pub use trials::{fuses_dropout, tiles_attention};

use crate::convert::{Raise, catch_panic};

/// The option `cuda_graphs`. Where it is not set, work on a GPU is replayed if that pays.
pub type Replay = Option<bool>;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    probes::load_libtorch(module.py())?;
    cuda::suggest_folders(module.py())?;
    module.add_function(wrap_pyfunction!(trials::run_attention, module)?)?;
    module.add_function(wrap_pyfunction!(trials::run_dropout, module)?)?;
    module.add_function(wrap_pyfunction!(empty_cache, module)?)?;
    module.add_function(wrap_pyfunction!(memory_statistics, module)?)?;
    module.add_function(wrap_pyfunction!(_spin, module)?)?;
    module.add_function(wrap_pyfunction!(chosen_isa, module)?)?;
    module.add_function(wrap_pyfunction!(available_isas, module)?)
}

/// A loaded program. Any number of threads may run it at once.
pub struct Runner {
    loaded: Loaded,
    tap: Option<crate::watch::Tap>,
}

struct Loaded(Executable<Library<Binding>>);

impl Runner {
    /// With `replay`, its work on a GPU is replayed as CUDA graphs.
    pub fn load(py: Python<'_>, program: Program, replay: Replay) -> PyResult<Self> {
        let tap = crate::watch::Tap::of(&program)?;
        Ok(Self { loaded: Loaded::new(py, program, replay)?, tap })
    }

    /// Autograd sees nothing of the run, and no version counter moves. An input is freed after its last use if the
    /// caller keeps no other reference. Sizes that depend on data are added to `bindings`.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Bound<'py, PyAny>>,
        bindings: &mut Bindings,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        to_objects(py, self.run_bare(py, to_bare(inputs)?, bindings)?)
    }

    /// As [`Self::run`], on tensors that need no Python objects.
    pub fn run_bare(&self, py: Python<'_>, inputs: Vec<Bare>, bindings: &mut Bindings) -> PyResult<Vec<Bare>> {
        if let Some(tap) = &self.tap
            && tap.is_open(py)?
        {
            let run = |inputs, bindings: &mut _| to_objects(py, self.loaded.run(py, to_bare(inputs)?, bindings)?);
            return to_bare(tap.run(py, to_objects(py, inputs)?, bindings, run)?);
        }
        self.loaded.run(py, inputs, bindings)
    }
}

impl Loaded {
    fn new(py: Python<'_>, program: Program, replay: Replay) -> PyResult<Self> {
        allocator::install_for(&program);
        catch_panic(|| {
            let python = Interpreter::new(py);
            let resolve = |call: &_, types: &_| Library::resolve(&python, call, types);
            let target = target()?;
            let is_capturable = |call: &Call<View>, types: &PrimaryMap<Buffer, TensorType>| {
                firesteel_ops::is_capturable(call, |view| types[view.buffer].dtype, &target.gpu)
            };
            let policy = ReplayPolicy { is_capturable: &is_capturable, insists: replay.is_some() };
            let loaded = match replay {
                Some(false) => Executable::load(program, &target, resolve),
                _ => Executable::load_to_replay(program, &target, resolve, policy),
            };
            loaded.map(Self).map_err(Failure::raise)
        })
    }

    fn run(&self, py: Python<'_>, inputs: Vec<Bare>, bindings: &mut Bindings) -> PyResult<Vec<Bare>> {
        catch_panic(|| self.0.run(&Session::begin(Interpreter::new(py)), inputs, bindings).map_err(Raise::raise))
    }
}

/// The instruction set that `FIRESTEEL_ISA` names, or else the best one.
fn isa() -> PyResult<Isa> {
    Isa::named_or_preferred(std::env::var("FIRESTEEL_ISA").ok().as_deref())
        .map_err(|problem| PyValueError::new_err(format!("FIRESTEEL_ISA: {problem}")))
}

/// This processor and this torch. Whether dropout may be fused is known only for a graph: see [`fuses_dropout`].
pub fn target() -> PyResult<Target> {
    let mut target = Target::host().with_isa(isa()?);
    if let Some((architecture, multiprocessors)) = firesteel_cuda::common_chip() {
        (target.gpu.architecture, target.gpu.multiprocessors) = (Some(architecture), multiprocessors);
    }
    target.gpu.tiles_spelled_attention = false;
    target.gpu.clamps_order_zeros =
        Python::attach(|py| py.import("firesteel._compat")?.getattr("GPU_CLAMPS_ORDER_ZEROS")?.extract())?;
    target.cpu.int4_block = Python::attach(|py| py.import("firesteel._compat")?.call_method0("int4_block")?.extract())?;
    target.float8_saturates =
        Python::attach(|py| py.import("firesteel._compat")?.call_method0("float8_saturates")?.extract())?;
    target.gpu.is_deterministic =
        Python::attach(|py| py.import("firesteel._compat")?.call_method0("is_deterministic")?.extract())?;
    target.gpu.allows_tf32 = Python::attach(|py| {
        py.import("torch.backends.cuda")?.getattr("matmul")?.getattr("fp32_precision")?.eq("tf32")
    })?;
    Ok(target)
}

#[pyfunction]
fn chosen_isa() -> PyResult<String> {
    Ok(isa()?.to_string())
}

/// The values of `FIRESTEEL_ISA` that this processor can run, widest first.
#[pyfunction]
fn available_isas() -> Vec<String> {
    Isa::available().iter().map(Isa::to_string).collect()
}

/// For benchmarks: multiplies and adds float32 vectors of the widest kind in registers, on each of torch's threads.
/// Returns the count of operations, which is 0 where we have no vector code.
#[pyfunction]
fn _spin(rounds: usize) -> usize {
    use firesteel_cpu::ThreadPool;
    let Some(multiplier) = <f32 as firesteel_cpu_linalg::Real>::multiplier(Isa::available()[0]) else { return 0 };
    let count = threads::TorchThreads.threads();
    threads::TorchThreads.run(count, &|_| _ = multiplier.spin(rounds));
    count * rounds * multiplier.spin(1)
}

/// Returns to the system the CPU memory that firesteel keeps for later calls. Live tensors are not affected.
#[pyfunction]
fn empty_cache() {
    memory::empty_cache();
}

/// The bytes of pooled CPU memory that are in use, and those that are held in all.
#[pyfunction]
fn memory_statistics() -> (usize, usize) {
    let statistics = memory::statistics();
    (statistics.in_use, statistics.held)
}
