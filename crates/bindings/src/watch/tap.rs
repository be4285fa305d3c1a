//! The runs of a program that was compiled under an observer: they may be timed, or left to an interpreter.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use firesteel_debug::report::{self, TimedStep};
use firesteel_ir::program::Program;
use firesteel_ir::{Bindings, Device};
use firesteel_runtime::Watched;
use pyo3::prelude::*;

use super::stand_in::Object;
use crate::host::TensorRef;

pub struct Tap {
    observer: Py<PyAny>,
    /// What the observer knows the program by.
    handle: Py<PyAny>,
    device: Device,
}

/// The values of a run's symbols.
#[pyclass(module = "firesteel._core")]
pub struct Symbols(pub Bindings);

/// What one run did.
#[pyclass(frozen, module = "firesteel._core")]
pub struct Run(pub Arc<report::Run>);

thread_local! {
    static TIMED_DEVICE: Cell<Option<Device>> = const { Cell::new(None) };
    static STEPS: RefCell<Vec<TimedStep>> = const { RefCell::new(Vec::new()) };
}

/// If a tap wants the times of this thread's run, the device to wait for after each step.
pub fn timed_device() -> Option<Device> {
    TIMED_DEVICE.get()
}

/// Times one step of a run that has a [`timed_device`]. It needs no GIL.
pub fn time_step<T>(step: Watched<'_>, work: impl FnOnce() -> T) -> T {
    // A custom operator may run other programs.
    let (before, start) = (TIMED_DEVICE.take(), Instant::now());
    let result = work();
    let seconds = start.elapsed().as_secs_f64();
    TIMED_DEVICE.set(before);
    let Watched { performer, buffers, .. } = step;
    STEPS.with_borrow_mut(|steps| steps.push(TimedStep { performer, buffers: buffers.into(), seconds }));
    result
}

impl Tap {
    /// Tells the observer that the program which it saw last is being loaded.
    pub fn of(program: &Program) -> PyResult<Option<Self>> {
        super::notify(|observer| {
            let device = program.buffers.values().map(|ty| ty.device).find(|&device| device != Device::Cpu);
            let handle = observer.call_method0("loaded")?.unbind();
            Ok(Self { observer: observer.unbind(), handle, device: device.unwrap_or(Device::Cpu) })
        })
    }

    pub fn is_open(&self, py: Python<'_>) -> PyResult<bool> {
        self.observer.bind(py).call_method1("is_listening", (&self.handle,))?.is_truthy()
    }

    /// `run` runs the program itself.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        inputs: Vec<Object<'py>>,
        bindings: &mut Bindings,
        run: impl FnOnce(Vec<Object<'py>>, &mut Bindings) -> PyResult<Vec<Object<'py>>>,
    ) -> PyResult<Vec<Object<'py>>> {
        let observer = self.observer.bind(py);
        let stand_in = observer.call_method1("stand_in", (&self.handle,))?;
        if !stand_in.is_none() {
            let symbols = Bound::new(py, Symbols(bindings.clone()))?;
            let outputs = stand_in.call1((inputs, &symbols))?.extract();
            *bindings = symbols.borrow().0.clone();
            return outputs;
        }
        let read = storages(&inputs);
        let (outer_device, outer_steps) = (TIMED_DEVICE.replace(Some(self.device)), STEPS.take());
        let outputs = run(inputs, bindings);
        TIMED_DEVICE.set(outer_device);
        let (steps, outputs) = (STEPS.replace(outer_steps), outputs?);
        let run = report::Run { bindings: bindings.clone(), steps, inputs: read, outputs: storages(&outputs) };
        observer.call_method1("ran", (&self.handle, Run(Arc::new(run))))?;
        Ok(outputs)
    }
}

fn storages(tensors: &[Object<'_>]) -> Vec<usize> {
    let storage = |tensor| TensorRef::of(tensor).and_then(TensorRef::layout).map_or(0, |layout| layout.storage);
    tensors.iter().map(storage).collect()
}
