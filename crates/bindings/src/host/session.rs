//! Torch as the runtime's [`Host`], for one run on one thread.
//!
//! While a session lives, operators skip autograd, autocast and torch-function modes, whose effects the recording
//! has captured. The GIL is released before the first long piece of work, and taken again only when Python is needed.

use std::cell::Cell;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use firesteel_cpu::ThreadPool;
use firesteel_ir::{Bindings, BrokenIr, CompileError, DType, Device, Stamp};
use firesteel_runtime::{Host, Layout, Performer, Returned, Returns, RunError, Watched};
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::allocator::Pooling;
use super::library::{Library, Shortcut};
use super::libtorch::libtorch;
use super::profiler;
use super::tensor::{CPU, CUDA, Tensor, TensorRef};
use super::threads::{self, TorchThreads};
use crate::convert::{Raise, device_to_py, dtype_code, dtype_to_py};
use crate::watch;

/// `at::impl::TorchFunctionDisabledState::ALL_DISABLED`.
const NO_TORCH_FUNCTION: u32 = 2;
/// A copy or a product over fewer elements than this ends within microseconds.
const LONG_CALL_ELEMENTS: i64 = 1 << 13;
/// Looking for a signal takes the GIL, for which a busy thread can make us wait for 5 milliseconds.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Session<'py> {
    /// Only through [`Self::python`], as the GIL may be released.
    py: Python<'py>,
    released: Cell<Option<NonNull<ffi::PyThreadState>>>,
    /// When signals were last looked for, or else when the first long step began.
    polled: Cell<Option<Instant>>,
    /// `None` only while the user's code runs.
    state: Cell<Option<ThreadState>>,
}

/// The settings of this thread under which operators run.
struct ThreadState {
    /// A `c10::impl::ExcludeDispatchKeyGuard`.
    excluded_keys: [u64; 2],
    function_state: Option<u32>,
    _pooling: Pooling,
}

/// Our own errors stay Rust values until the session ends, because they may arise without the GIL.
pub enum Failure {
    Python(PyErr),
    Compile(Box<CompileError>),
    Run(Box<RunError>),
}

impl ThreadState {
    fn enter() -> Self {
        let (functions, keys) = (&libtorch().functions, &libtorch().keys);
        let mut excluded_keys = [0; 2];
        // SAFETY: these change this thread's state, and `drop` undoes it. The guard does not point into itself.
        let function_state = unsafe {
            (functions.exclude_keys)(&mut excluded_keys, keys.autograd | keys.autocast);
            ((functions.function_modes)() > 0).then(|| {
                let before = (functions.function_state)();
                (functions.set_function_state)(NO_TORCH_FUNCTION);
                before
            })
        };
        Self { excluded_keys, function_state, _pooling: Pooling::begin() }
    }
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        let functions = &libtorch().functions;
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            self.function_state.into_iter().for_each(|state| (functions.set_function_state)(state));
            (functions.restore_keys)(&mut self.excluded_keys);
        }
    }
}

impl<'py> Session<'py> {
    pub fn begin(py: Python<'py>) -> Self {
        Self { py, released: Cell::new(None), polled: Cell::new(None), state: Cell::new(Some(ThreadState::enter())) }
    }

    /// Runs Python under the caller's own settings.
    fn as_caller<T>(&self, work: impl FnOnce(Python<'py>) -> T) -> T {
        drop(self.state.take());
        let result = work(self.python());
        self.state.set(Some(ThreadState::enter()));
        result
    }

    /// Takes the GIL if it was released. Nothing made with the token may outlive the next release.
    fn python(&self) -> Python<'py> {
        if let Some(state) = self.released.take() {
            // SAFETY: this thread saved the state.
            unsafe { ffi::PyEval_RestoreThread(state.as_ptr()) };
        }
        self.py
    }

    fn expect_work_on(&self, tensors: &[&Tensor]) {
        if tensors.iter().any(|tensor| tensor.borrow().sizes().iter().product::<i64>() >= LONG_CALL_ELEMENTS) {
            self.expect_long_work();
        }
    }

    fn allocate_in_python(&self, dtype: DType, device: Device, sizes: &[i64], strides: &[i64]) -> PyResult<Tensor> {
        let py = self.python();
        let options = [("dtype", dtype_to_py(py, dtype)?), ("device", device_to_py(py, device)?)].into_py_dict(py)?;
        let made = py.import("torch")?.call_method("empty_strided", (sizes, strides), Some(&options))?;
        TensorRef::of(&made).map(TensorRef::to_owned).ok_or_else(|| BrokenIr("torch made no tensor".into()).raise())
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.python();
    }
}

// The C interface says only that a function failed. Each is then repeated in Python, which raises the real exception.
// SAFETY: a layout's capacity is read from the tensor's storage, and `empty_strided` gives fresh memory.
unsafe impl Host for Session<'_> {
    type Tensor = Tensor;
    type Operator = Library;
    type Error = Failure;

    fn layout<'t>(&self, tensor: &'t Tensor) -> Option<Layout<'t>> {
        tensor.borrow().layout()
    }

    fn address(&self, tensor: &Tensor, for_writing: bool) -> Result<*mut u8, Failure> {
        let inaccessible =
            || RunError::Mismatch("cannot access the data of a tensor in a compiled graph".into()).into();
        tensor.borrow().address(for_writing).ok_or_else(inaccessible)
    }

    fn allocate(&self, dtype: DType, device: Device, sizes: &[i64], strides: &[i64]) -> Result<Tensor, Failure> {
        let (kind, index) = match device {
            Device::Cpu => (CPU, -1),
            Device::Cuda(index) => (CUDA, index.into()),
        };
        let (empty, rank, code) = (libtorch().functions.empty_strided, sizes.len() as i64, dtype_code(dtype).into());
        // SAFETY: there are as many strides as sizes, and the function gives a new handle.
        let made =
            unsafe { Tensor::create(|new| empty(rank, sizes.as_ptr(), strides.as_ptr(), code, kind, index, new)) };
        Ok(made.map_or_else(|| self.allocate_in_python(dtype, device, sizes, strides), Ok)?)
    }

    fn view(&self, base: &Tensor, offset: i64, sizes: &[i64], strides: &[i64]) -> Result<Tensor, Failure> {
        let (view, rank) = (libtorch().functions.reinterpret, sizes.len() as i64);
        // SAFETY: as in `allocate`.
        let made =
            unsafe { Tensor::create(|new| view(base.handle(), rank, sizes.as_ptr(), strides.as_ptr(), offset, new)) };
        let outside = || BrokenIr(format!("a view {sizes:?} with strides {strides:?} at {offset} leaves its buffer"));
        Ok(made.ok_or_else(|| RunError::from(outside()))?)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<(), Failure> {
        self.expect_work_on(&[to]);
        // SAFETY: both handles are alive.
        if unsafe { (libtorch().functions.copy)(to.handle(), from.handle(), 0) } != 0 {
            let py = self.python();
            to.to_py(py)?.call_method1("copy_", (from.to_py(py)?,))?;
        }
        Ok(())
    }

    fn call(&self, library: &Library, operands: &[&Tensor], bindings: &Bindings) -> Result<Returns<Tensor>, Failure> {
        match (&library.shortcut, operands) {
            (Some(Shortcut::Product(product)), [factors @ .., result]) => {
                self.expect_work_on(operands);
                if !product.run(factors, result)
                    && let [Returned::Tensor { tensor, .. }] = &library.call(self.python(), factors, bindings)?[..]
                {
                    self.copy(result, tensor)?;
                }
                return Ok(Returns::new());
            }
            (Some(Shortcut::Reservation(reservation)), _) => return reservation.run(self, operands, bindings),
            (Some(Shortcut::Bernoulli { generator, probability }), [tensor]) => {
                let probability = probability.evaluate(bindings).map_err(RunError::from)?.cast(DType::F64).to_f64();
                // Whoever holds the generator may be waiting for the GIL.
                self.expect_long_work();
                if generator.flip(tensor.borrow(), probability) {
                    return Ok(Returns::new());
                }
            }
            _ => {}
        }
        Ok(library.call(self.python(), operands, bindings)?)
    }

    fn wait(&self, tensor: &Tensor) -> Result<(), Failure> {
        let py = self.python();
        py.import("firesteel._compat")?.call_method1("wait_for_collective", (tensor.to_py(py)?,))?;
        Ok(())
    }

    fn is_watched(&self) -> bool {
        profiler::is_on() || watch::timed_device().is_some()
    }

    fn watch(&self, step: Watched<'_>, work: &mut dyn FnMut() -> Result<(), Failure>) -> Result<(), Failure> {
        let _range = (step.performer != Performer::Library).then(|| profiler::Range::begin(step.name));
        match watch::timed_device() {
            None => work(),
            Some(Device::Cpu) => watch::time_step(step, work),
            Some(Device::Cuda(index)) => {
                let wait = || self.python().import("torch.cuda")?.call_method1("synchronize", (index,)).map(drop);
                wait()?;
                watch::time_step(step, || work().and_then(|()| Ok(wait()?)))
            }
        }
    }

    fn threads(&self) -> &dyn ThreadPool {
        &TorchThreads
    }

    fn threads_for(&self, elements: i64) -> &dyn ThreadPool {
        threads::for_elements(elements)
    }

    fn check_interrupt(&self) -> Result<(), Failure> {
        let now = Instant::now();
        match self.polled.get() {
            Some(polled) if now - polled < SIGNAL_INTERVAL => return Ok(()),
            Some(_) => self.as_caller(Python::check_signals)?,
            None => {}
        }
        self.polled.set(Some(now));
        Ok(())
    }

    fn stamp(&self, input: &Tensor, Stamp { versions, tracked }: Stamp) {
        let mark = |py: Python<'_>| {
            py.import("firesteel._run.failures")?.call_method1("lose_history", (input.to_py(py)?,)).map(drop)
        };
        // That moves the version by one itself.
        let is_marked =
            tracked && self.as_caller(|py| mark(py).map_err(|error| error.write_unraisable(py, None)).is_ok());
        input.borrow().bump_version(versions.saturating_sub(is_marked.into()));
    }

    fn cuda_stream(&self, ordinal: u8) -> Result<usize, Failure> {
        Ok(super::cuda::current_stream(ordinal)?)
    }

    fn deterministic(&self) -> Result<bool, Failure> {
        Ok(super::cuda::deterministic()?)
    }

    fn expect_long_work(&self) {
        if self.released.get().is_none() {
            // SAFETY: we hold the GIL, and the runtime handles only C++ references until `python` takes it again.
            self.released.set(NonNull::new(unsafe { ffi::PyEval_SaveThread() }));
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<CompileError> for Failure {
    fn from(error: CompileError) -> Self {
        Self::Compile(Box::new(error))
    }
}

impl From<RunError> for Failure {
    fn from(error: RunError) -> Self {
        Self::Run(Box::new(error))
    }
}

impl Raise for Failure {
    fn raise(self) -> PyErr {
        match self {
            Self::Python(error) => error,
            Self::Compile(error) => error.raise(),
            // Eager's words, by which libraries know to try a smaller batch.
            Self::Run(error) if matches!(*error, RunError::Allocation(_) | RunError::Scratch(_)) => {
                PyRuntimeError::new_err(format!("DefaultCPUAllocator: can't allocate memory (firesteel {error})"))
            }
            Self::Run(error) => error.raise(),
        }
    }
}
