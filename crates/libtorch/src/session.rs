//! Torch as the runtime's [`Host`], for one run on one thread.
//!
//! While a session lives, operators skip autograd, autocast and torch-function modes, whose effects the recording
//! has captured. The embedder's lock is released before the first library call or long piece of work.

use std::cell::Cell;
use std::time::{Duration, Instant};

use firesteel_cpu::ThreadPool;
use firesteel_ir::{Bindings, BrokenIr, DType, Device, SourceLoc, Stamp};
use firesteel_runtime::{Capturer, Host, Layout, Performer, Returned, Returns, RunError, Watched};

use crate::allocator::Pooling;
use crate::library::{Library, Route};
use crate::symbols::libtorch;
use crate::tensor::{CPU, CUDA, Tensor, dtype_code};
use crate::threads::{self, TorchThreads};
use crate::{Embedder, dispatcher, profiler};

/// `at::impl::TorchFunctionDisabledState::ALL_DISABLED`.
const NO_TORCH_FUNCTION: u32 = 2;
/// A copy or a product over fewer elements than this ends within microseconds.
const LONG_CALL_ELEMENTS: i64 = 1 << 13;
/// Looking for a signal takes the GIL, for which a busy thread can make us wait for 5 milliseconds.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(100);

pub struct Session<E> {
    /// When signals were last looked for, or else when the first long step began.
    polled: Cell<Option<Instant>>,
    /// `None` only while the user's code runs.
    state: Cell<Option<ThreadState>>,
    /// Until the user's code runs, which may change them.
    pub(crate) library_settings: Cell<Option<u64>>,
    pub(crate) embedder: E,
}

/// The settings of this thread under which operators run.
struct ThreadState {
    /// A `c10::impl::ExcludeDispatchKeyGuard`.
    excluded_keys: [u64; 2],
    function_state: Option<u32>,
    _pooling: Pooling,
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

impl<E: Embedder> Session<E> {
    pub fn begin(embedder: E) -> Self {
        let state = Cell::new(Some(ThreadState::enter()));
        Self { polled: Cell::new(None), state, library_settings: Cell::new(None), embedder }
    }

    /// Runs the user's code under the caller's own settings.
    fn as_caller<T>(&self, work: impl FnOnce(&E) -> T) -> T {
        drop(self.state.take());
        let result = work(&self.embedder);
        self.state.set(Some(ThreadState::enter()));
        result
    }

    fn expect_work_on(&self, tensors: &[&Tensor]) {
        if tensors.iter().any(|tensor| tensor.borrow().sizes().iter().product::<i64>() >= LONG_CALL_ELEMENTS) {
            self.expect_long_work();
        }
    }
}

// SAFETY: a layout's capacity is read from the tensor's storage, and `empty_strided` gives fresh memory.
unsafe impl<E: Embedder> Host for Session<E> {
    type Tensor = Tensor;
    type Operator = Library<E::Operator>;
    type Error = E::Error;

    fn layout<'t>(&self, tensor: &'t Tensor) -> Option<Layout<'t>> {
        tensor.borrow().layout()
    }

    fn address(&self, tensor: &Tensor, for_writing: bool) -> Result<*mut u8, E::Error> {
        let inaccessible =
            || RunError::Mismatch("cannot access the data of a tensor in a compiled graph".into()).into();
        tensor.borrow().address(for_writing).ok_or_else(inaccessible)
    }

    fn allocate(&self, dtype: DType, device: Device, sizes: &[i64], strides: &[i64]) -> Result<Tensor, E::Error> {
        let (kind, index) = match device {
            Device::Cpu => (CPU, -1),
            Device::Cuda(index) => (CUDA, index.into()),
        };
        let (empty, rank, code) = (libtorch().functions.empty_strided, sizes.len() as i64, dtype_code(dtype).into());
        // SAFETY: there are as many strides as sizes, and the function gives a new handle.
        let made =
            unsafe { Tensor::create(|new| empty(rank, sizes.as_ptr(), strides.as_ptr(), code, kind, index, new)) };
        made.map_or_else(|| self.embedder.allocate(dtype, device, sizes, strides), Ok)
    }

    fn view(&self, base: &Tensor, offset: i64, sizes: &[i64], strides: &[i64]) -> Result<Tensor, E::Error> {
        let (view, rank) = (libtorch().functions.reinterpret, sizes.len() as i64);
        // SAFETY: as in `allocate`.
        let made =
            unsafe { Tensor::create(|new| view(base.handle(), rank, sizes.as_ptr(), strides.as_ptr(), offset, new)) };
        let outside = || BrokenIr(format!("a view {sizes:?} with strides {strides:?} at {offset} leaves its buffer"));
        Ok(made.ok_or_else(|| RunError::from(outside()))?)
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<(), E::Error> {
        self.expect_work_on(&[to]);
        // SAFETY: both handles are alive.
        if unsafe { (libtorch().functions.copy)(to.handle(), from.handle(), 0) } != 0 {
            self.embedder.copy(to, from)?;
        }
        Ok(())
    }

    fn call(
        &self,
        library: &Self::Operator,
        operands: &[&Tensor],
        bindings: &Bindings,
    ) -> Result<Returns<Tensor>, E::Error> {
        let binding = match &library.0 {
            Route::Dispatcher(boxed, binding) => {
                if let Some(mut stack) = boxed.push_arguments(operands, bindings) {
                    // Its operands do not tell how long it takes, nor whether it waits for another thread.
                    self.expect_long_work();
                    // SAFETY: the stack is this call's, and the guard catches.
                    self.embedder.guard(&boxed.loc, || unsafe { boxed.invoke(&mut stack) })?;
                    return Ok(boxed.pop_results(stack)?);
                }
                binding
            }
            Route::Product(product, binding) => {
                let (result, factors) = operands.split_last().expect("the runtime passes the result");
                self.expect_work_on(operands);
                // The C interface says only that it failed. The product has no effects, so the binding may repeat it.
                if !product.run(factors, result)
                    && let [Returned::Tensor { tensor, .. }] = &self.embedder.call(binding, factors, bindings)?[..]
                {
                    self.copy(result, tensor)?;
                }
                return Ok(Returns::new());
            }
            Route::Bernoulli { generator, probability, binding } => {
                let probability = probability.evaluate(bindings).map_err(RunError::from)?.cast(DType::F64).to_f64();
                // Whoever holds the generator may be waiting for the GIL.
                self.expect_long_work();
                if generator.flip(operands[0].borrow(), probability) {
                    return Ok(Returns::new());
                }
                binding
            }
            Route::Reservation(reservation) => return reservation.run(self, operands, bindings),
            Route::Binding(binding) => binding,
        };
        self.library_settings.set(None);
        self.embedder.call(binding, operands, bindings)
    }

    fn wait(&self, tensor: &Tensor) -> Result<(), E::Error> {
        let Some(wait) = dispatcher::wait_for(tensor) else { return self.embedder.wait(tensor) };
        self.expect_long_work();
        self.embedder.guard(&SourceLoc::default(), wait)
    }

    fn is_watched(&self) -> bool {
        profiler::is_on() || self.embedder.is_timing()
    }

    fn watch(&self, step: Watched<'_>, work: &mut dyn FnMut() -> Result<(), E::Error>) -> Result<(), E::Error> {
        let _ranges = (step.performer != Performer::Library).then(|| profiler::begin_ranges(step));
        self.embedder.time(step, work)
    }

    fn threads(&self) -> &dyn ThreadPool {
        &TorchThreads
    }

    fn threads_for(&self, elements: i64) -> &dyn ThreadPool {
        threads::for_elements(elements)
    }

    fn check_interrupt(&self) -> Result<(), E::Error> {
        let now = Instant::now();
        match self.polled.get() {
            Some(polled) if now - polled < SIGNAL_INTERVAL => return Ok(()),
            Some(_) => self.as_caller(E::check_signals)?,
            None => {}
        }
        self.polled.set(Some(now));
        Ok(())
    }

    fn stamp(&self, input: &Tensor, Stamp { versions, tracked }: Stamp) {
        // That moves the version by one itself.
        let is_marked = tracked && self.as_caller(|embedder| embedder.lose_history(input));
        input.borrow().bump_version(versions.saturating_sub(is_marked.into()));
    }

    fn cuda_stream(&self, ordinal: u8) -> Result<usize, E::Error> {
        Ok(crate::cuda::current_stream(ordinal)?)
    }

    fn deterministic(&self) -> Result<bool, E::Error> {
        Ok(crate::cuda::deterministic()?)
    }

    fn capturer(&self) -> Option<&dyn Capturer<Self>> {
        (!self.embedder.is_timing() && !crate::ambient::has_dispatch_modes()).then_some(self)
    }

    fn expect_long_work(&self) {
        self.embedder.unlock();
    }
}
