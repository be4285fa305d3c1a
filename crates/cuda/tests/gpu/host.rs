//! A host whose GPU memory is the CPU's, for the emulator, and whose library plays back results that it was given.

use std::cell::RefCell;
use std::rc::Rc;

use firesteel_cpu::{Serial, ThreadPool};
use firesteel_ir::{Bindings, DType, Device, Element};
use firesteel_runtime::plain::{self, PlainHost};
use firesteel_runtime::{Host, Layout, Returned, Returns, RunError};

use crate::bench::POISON;

/// In elements.
const MARGIN: i64 = 64;

#[derive(Clone)]
pub struct Tensor {
    array: plain::Tensor,
    device: Device,
    _memory: Rc<Memory>,
}

/// Poisoned before its first use and after its last, and between margins that must stay so.
struct Memory(plain::Tensor);

impl Memory {
    fn poison(&self) -> Element {
        Element::from_bits(self.0.dtype(), u64::from_le_bytes([POISON; 8]))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let margins = [0, self.0.sizes()[0] - MARGIN].map(|at| PlainHost.view(&self.0, at, &[MARGIN], &[1]).unwrap());
        let intact = margins.iter().flat_map(plain::Tensor::elements).all(|element| element == self.poison());
        assert!(intact || std::thread::panicking(), "memory beside a buffer was written");
        self.0.fill(std::iter::repeat(self.poison()));
        // A launch that comes too late must find the poison.
        std::mem::forget(self.0.clone());
    }
}

impl Tensor {
    /// It starts `skew` elements after an aligned address.
    pub fn new(dtype: DType, device: Device, sizes: &[i64], strides: &[i64], skew: i64) -> Self {
        let span = 1 + sizes.iter().zip(strides).map(|(size, stride)| (size - 1).max(0) * stride).sum::<i64>();
        let memory = Memory(plain::Tensor::zeros(dtype, &[skew + span + 2 * MARGIN], &[1]).unwrap());
        memory.0.fill(std::iter::repeat(memory.poison()));
        let array = PlainHost.view(&memory.0, MARGIN + skew, sizes, strides).unwrap();
        Self { array, device, _memory: Rc::new(memory) }
    }

    pub fn filled(self, elements: impl IntoIterator<Item = Element>) -> Self {
        self.array.fill(elements);
        self
    }

    pub fn values(&self) -> firesteel_interpreter::Tensor {
        let array = &self.array;
        firesteel_interpreter::Tensor {
            dtype: array.dtype(),
            sizes: array.sizes().to_vec(),
            elements: array.elements(),
        }
    }
}

pub struct Playback {
    /// The results of each library call to come.
    pub results: RefCell<std::vec::IntoIter<Vec<Option<Tensor>>>>,
    /// The operands of all calls so far.
    pub operands: RefCell<Vec<firesteel_interpreter::Tensor>>,
}

// SAFETY: every tensor is one of the plain host's.
unsafe impl Host for Playback {
    type Tensor = Tensor;
    type Operator = ();
    type Error = RunError;

    fn layout<'t>(&self, tensor: &'t Tensor) -> Option<Layout<'t>> {
        PlainHost.layout(&tensor.array).map(|layout| Layout { device: tensor.device, ..layout })
    }

    fn address(&self, tensor: &Tensor, _: bool) -> Result<*mut u8, RunError> {
        Ok(tensor.array.address())
    }

    fn allocate(&self, dtype: DType, device: Device, sizes: &[i64], strides: &[i64]) -> Result<Tensor, RunError> {
        Ok(Tensor::new(dtype, device, sizes, strides, 0))
    }

    fn view(&self, base: &Tensor, offset: i64, sizes: &[i64], strides: &[i64]) -> Result<Tensor, RunError> {
        Ok(Tensor { array: PlainHost.view(&base.array, offset, sizes, strides)?, ..base.clone() })
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<(), RunError> {
        PlainHost.copy(&to.array, &from.array)
    }

    fn call(&self, (): &(), operands: &[&Tensor], _: &Bindings) -> Result<Returns<Tensor>, RunError> {
        self.operands.borrow_mut().extend(operands.iter().map(|operand| operand.values()));
        let results = self.results.borrow_mut().next().expect("results for every call").into_iter();
        Ok(results
            .map(|it| it.map_or(Returned::Nothing, |tensor| Returned::Tensor { tensor, shared: false }))
            .collect())
    }

    fn threads(&self) -> &dyn ThreadPool {
        &Serial
    }
}
