//! A host in plain Rust, for running programs without torch: any [`Library`] is one.

use std::rc::Rc;

use firesteel_cpu::{Serial, ThreadPool};
use firesteel_ir::{Bindings, DType, Device, Element};

use crate::memory::Block;
use crate::shape::span;
use crate::{Host, Layout, Returned, Returns, RunError};

/// The operators and the threads of a host whose tensors are [`Tensor`]s.
pub trait Library {
    type Operator;

    /// Takes a call's tensor operands, and gives its results.
    fn apply(
        &self,
        operator: &Self::Operator,
        operands: &[&Tensor],
        bindings: &Bindings,
    ) -> Result<Vec<Tensor>, RunError>;

    fn pool(&self) -> &dyn ThreadPool;
}

/// Runs on the calling thread. Its operators are closures.
pub struct PlainHost;

pub type Operator = Box<dyn Fn(&[&Tensor]) -> Vec<Tensor>>;

impl Library for PlainHost {
    type Operator = Operator;

    fn apply(&self, operator: &Operator, operands: &[&Tensor], _: &Bindings) -> Result<Vec<Tensor>, RunError> {
        Ok(operator(operands))
    }

    fn pool(&self) -> &dyn ThreadPool {
        &Serial
    }
}

/// A strided array on the CPU. A clone shares its memory.
#[derive(Clone)]
pub struct Tensor {
    /// `None` inside if the memory is borrowed.
    memory: Rc<Option<Block>>,
    start: *mut u8,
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
        let (start, sizes, strides) = (memory.address(), sizes.to_vec(), strides.to_vec());
        Ok(Self { memory: Rc::new(Some(memory)), start, length, dtype, offset: 0, sizes, strides })
    }

    /// A row-major tensor in the caller's memory. `None` unless `sizes` multiply to `length`.
    ///
    /// # Safety
    /// `start` leads to `length` elements for as long as the tensor or a view of it is used. They are the caller's to
    /// write, if a program does.
    pub unsafe fn borrowed(start: *mut u8, length: usize, dtype: DType, sizes: &[i64]) -> Option<Self> {
        let (length, strides) = (length.try_into().ok()?, row_major(sizes)?);
        let tensor = Self { memory: Rc::new(None), start, length, dtype, offset: 0, sizes: sizes.to_vec(), strides };
        (span(sizes, &tensor.strides) == Some(length)).then_some(tensor)
    }

    /// A row-major copy with elements of another type.
    pub fn converted(&self, dtype: DType) -> Result<Self, RunError> {
        let strides = row_major(&self.sizes).ok_or_else(|| RunError::Allocation(self.sizes.clone()))?;
        Self::zeros(dtype, &self.sizes, &strides).inspect(|copy| copy.fill(self.values()))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// That of the first element.
    pub fn address(&self) -> *mut u8 {
        self.at(0)
    }

    pub fn sizes(&self) -> &[i64] {
        &self.sizes
    }

    pub fn strides(&self) -> &[i64] {
        &self.strides
    }

    /// Whether its elements fill a range of memory exactly once.
    pub fn is_dense(&self) -> bool {
        self.sizes.contains(&0) || PlainHost.layout(self).is_some_and(|layout| layout.is_dense())
    }

    /// A tensor in its memory. `offset` counts from its first element.
    pub fn window(&self, offset: i64, sizes: &[i64], strides: &[i64]) -> Result<Self, RunError> {
        PlainHost.view(self, offset, sizes, strides)
    }

    /// In row-major order.
    pub fn elements(&self) -> Vec<Element> {
        self.values().collect()
    }

    /// As [`Self::elements`], one by one.
    pub fn values(&self) -> impl Iterator<Item = Element> {
        let read = |address: *mut u8| {
            let mut bytes = [0; 8];
            // SAFETY: the address is that of an element.
            unsafe { address.copy_to(bytes.as_mut_ptr(), self.dtype.bytes().min(8)) };
            Element::from_bits(self.dtype, u64::from_le_bytes(bytes))
        };
        self.addresses().map(read)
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
        let (mut index, mut offset) = (vec![0; self.sizes.len()], 0);
        (0..self.sizes.iter().product::<i64>()).map(move |_| {
            let address = self.at(offset);
            for ((position, &size), &stride) in index.iter_mut().zip(&self.sizes).zip(&self.strides).rev() {
                if *position + 1 < size {
                    (*position, offset) = (*position + 1, offset + stride);
                    break;
                }
                (*position, offset) = (0, offset - (size - 1) * stride);
            }
            address
        })
    }

    fn at(&self, offset: i64) -> *mut u8 {
        self.start.wrapping_add((self.offset + offset) as usize * self.dtype.bytes())
    }
}

fn row_major(sizes: &[i64]) -> Option<Vec<i64>> {
    let stride = |dim: usize| sizes[dim + 1..].iter().try_fold(1, |stride: i64, &size| stride.checked_mul(size.max(1)));
    (0..sizes.len()).map(stride).collect()
}

// SAFETY: `zeros`, `borrowed` and `view` keep every tensor within its memory.
unsafe impl<L: Library> Host for L {
    type Tensor = Tensor;
    type Operator = L::Operator;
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
        to.fill(from.values());
        Ok(())
    }

    fn call(
        &self,
        operator: &L::Operator,
        operands: &[&Tensor],
        bindings: &Bindings,
    ) -> Result<Returns<Tensor>, RunError> {
        let returned = |tensor: Tensor| Returned::Tensor { shared: Rc::strong_count(&tensor.memory) > 1, tensor };
        Ok(self.apply(operator, operands, bindings)?.into_iter().map(returned).collect())
    }

    fn threads(&self) -> &dyn ThreadPool {
        self.pool()
    }
}
