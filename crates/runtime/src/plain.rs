//! A host in plain Rust, for running programs without torch. Its library operators are closures.

use std::rc::Rc;

use firesteel_cpu::{Serial, ThreadPool};
use firesteel_ir::{Bindings, DType, Device, Element};

use crate::memory::Block;
use crate::shape::span;
use crate::{Host, Layout, Returned, Returns, RunError};

/// Runs on the calling thread.
pub struct PlainHost;

/// Takes a call's tensor operands, and gives its results.
pub type Operator = Box<dyn Fn(&[&Tensor]) -> Vec<Tensor>>;

/// A strided array on the CPU. A clone shares its memory.
#[derive(Clone)]
pub struct Tensor {
    memory: Rc<Block>,
    /// In elements, as are `offset` and `strides`.
    length: i64,
    dtype: DType,
    offset: i64,
    sizes: Vec<i64>,
    strides: Vec<i64>,
}

impl Tensor {
    pub fn zeros(dtype: DType, sizes: &[i64], strides: &[i64]) -> Result<Self, RunError> {
        let too_large = || RunError::Allocation(sizes.to_vec());
        let length = span(sizes, strides).filter(|_| sizes.len() == strides.len()).ok_or_else(too_large)?;
        let bytes = (length as usize).checked_mul(dtype.bytes()).ok_or_else(too_large)?;
        let memory = Block::new(bytes).ok_or_else(too_large)?;
        // SAFETY: the block has that many bytes.
        unsafe { memory.address().write_bytes(0, bytes) };
        Ok(Self { memory: Rc::new(memory), length, dtype, offset: 0, sizes: sizes.to_vec(), strides: strides.to_vec() })
    }

    pub fn sizes(&self) -> &[i64] {
        &self.sizes
    }

    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// In row-major order.
    pub fn elements(&self) -> Vec<Element> {
        let read = |address: *mut u8| {
            let mut bytes = [0; 8];
            // SAFETY: the address is that of an element.
            unsafe { address.copy_to(bytes.as_mut_ptr(), self.dtype.bytes().min(8)) };
            Element::from_bits(self.dtype, u64::from_le_bytes(bytes))
        };
        self.addresses().map(read).collect()
    }

    /// Writes elements, cast to the tensor's dtype, in row-major order.
    pub fn fill(&self, elements: impl IntoIterator<Item = Element>) {
        for (address, element) in self.addresses().zip(elements) {
            let bits = if element.dtype == self.dtype { element.bits } else { element.cast(self.dtype).bits };
            // SAFETY: the address is that of an element, and no reference to the memory exists.
            unsafe { address.copy_from(bits.to_le_bytes().as_ptr(), self.dtype.bytes().min(8)) };
        }
    }

    fn addresses(&self) -> impl Iterator<Item = *mut u8> {
        (0..self.sizes.iter().product()).map(|position: i64| {
            let step = |(rest, offset): (i64, i64), (size, stride)| (rest / size, offset + rest % size * stride);
            self.at(self.sizes.iter().zip(&self.strides).rev().fold((position, 0), step).1)
        })
    }

    fn at(&self, offset: i64) -> *mut u8 {
        self.memory.address().wrapping_add((self.offset + offset) as usize * self.dtype.bytes())
    }
}

// SAFETY: `zeros` and `view` keep every tensor within its block.
unsafe impl Host for PlainHost {
    type Tensor = Tensor;
    type Operator = Operator;
    type Error = RunError;

    fn layout<'t>(&self, tensor: &'t Tensor) -> Option<Layout<'t>> {
        Some(Layout {
            dtype: tensor.dtype,
            device: Device::Cpu,
            sizes: &tensor.sizes,
            strides: &tensor.strides,
            storage: Rc::as_ptr(&tensor.memory).addr(),
            capacity: tensor.length - tensor.offset,
            lazy: false,
        })
    }

    fn address(&self, tensor: &Tensor, _for_writing: bool) -> Result<*mut u8, RunError> {
        Ok(tensor.at(0))
    }

    fn allocate(&self, dtype: DType, device: Device, sizes: &[i64], strides: &[i64]) -> Result<Tensor, RunError> {
        match device {
            Device::Cpu => Tensor::zeros(dtype, sizes, strides),
            Device::Cuda(_) => Err(RunError::Mismatch(format!("the plain host has no {device}"))),
        }
    }

    fn view(&self, base: &Tensor, offset: i64, sizes: &[i64], strides: &[i64]) -> Result<Tensor, RunError> {
        let offset = base.offset + offset;
        if offset < 0
            || sizes.len() != strides.len()
            || span(sizes, strides).is_none_or(|span| span > base.length - offset)
        {
            return Err(RunError::Mismatch(format!("a view {sizes:?} at {offset} leaves its memory")));
        }
        Ok(Tensor { offset, sizes: sizes.to_vec(), strides: strides.to_vec(), ..base.clone() })
    }

    fn copy(&self, to: &Tensor, from: &Tensor) -> Result<(), RunError> {
        to.fill(from.elements());
        Ok(())
    }

    fn call(&self, operator: &Operator, operands: &[&Tensor], _: &Bindings) -> Result<Returns<Tensor>, RunError> {
        let returned = |tensor: Tensor| Returned::Tensor { shared: Rc::strong_count(&tensor.memory) > 1, tensor };
        Ok(operator(operands).into_iter().map(returned).collect())
    }

    fn threads(&self) -> &dyn ThreadPool {
        &Serial
    }
}
