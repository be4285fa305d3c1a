//! The type of a tensor.

use std::cmp::Reverse;
use std::fmt;

use crate::{DType, Device, Size, Symbol};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    pub dtype: DType,
    pub device: Device,
    pub sizes: Vec<Size>,
    /// The strides that eager gives this tensor. In a pure graph they never change a value: they say how it is laid
    /// out if it reaches memory, a library call or the caller.
    pub strides: Vec<Size>,
    /// Sparse and the like: only library calls may touch it, and `strides` means nothing.
    pub opaque: bool,
}

impl TensorType {
    pub fn contiguous(dtype: DType, device: Device, sizes: Vec<Size>) -> Self {
        let strides = contiguous_strides(&sizes);
        Self { dtype, device, sizes, strides, opaque: false }
    }

    pub fn rank(&self) -> usize {
        self.sizes.len()
    }

    pub fn numel(&self) -> Size {
        Size::product(&self.sizes)
    }

    /// Typical bytes of a dense tensor of this type.
    pub fn bytes_hint(&self) -> i64 {
        self.sizes.iter().fold(self.dtype.bytes() as i64, |bytes, size| bytes.saturating_mul(size.hint().max(0)))
    }

    /// Whether our kernels can read and write it, if only as bytes or as the parts of complex numbers.
    pub fn is_addressable(&self) -> bool {
        !self.opaque && !self.dtype.held_as().is_foreign()
    }

    /// Whether our kernels can compute with it too.
    pub fn is_native(&self) -> bool {
        !self.opaque && !self.dtype.is_foreign()
    }

    /// The dimensions from outermost to innermost in memory. Broadcast ones keep their place.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.rank()).collect();
        let placed: Vec<usize> = (0..self.rank()).filter(|&dim| self.strides[dim] != 0).collect();
        let mut sorted = placed.clone();
        sorted.sort_by_cached_key(|&dim| Reverse((self.strides[dim].hint().unsigned_abs(), self.sizes[dim] != 1)));
        placed.into_iter().zip(sorted).for_each(|(place, dim)| order[place] = dim);
        order
    }

    /// Whether its elements fill a range of memory exactly once, provably.
    pub fn is_dense(&self) -> bool {
        self.sizes.iter().any(|size| *size == 0) || self.has_strides(&dense_strides(&self.sizes, &self.order()))
    }

    /// Whether no two elements share a place, provably.
    pub fn is_disjoint(&self) -> bool {
        let mut reach = Size::ZERO;
        let nests = |dim: usize| {
            let clear = reach.surely_lt(&self.strides[dim]);
            reach = &reach + (&self.sizes[dim] - 1) * &self.strides[dim];
            clear
        };
        self.is_dense() || self.order().into_iter().rev().filter(|&dim| self.sizes[dim] != 1).all(nests)
    }

    pub fn is_contiguous(&self) -> bool {
        self.sizes.iter().any(|size| *size == 0) || self.has_strides(&contiguous_strides(&self.sizes))
    }

    /// Whether `strides` put every element where the type's own do.
    pub fn has_strides(&self, strides: &[Size]) -> bool {
        (0..self.rank()).all(|dim| self.sizes[dim] == 1 || self.strides[dim] == strides[dim])
    }

    /// The same tensor without gaps or overlap, in the same order.
    pub fn densified(&self) -> Self {
        if self.opaque || self.is_dense() {
            return self.clone();
        }
        Self { strides: dense_strides(&self.sizes, &self.order()), ..self.clone() }
    }

    /// A dense tensor of `count` such rows, one after the other.
    pub fn stacked(&self, count: Size) -> Self {
        let sizes: Vec<Size> = [count].into_iter().chain(self.sizes.iter().cloned()).collect();
        let order: Vec<usize> = [0].into_iter().chain(self.order().into_iter().map(|dim| dim + 1)).collect();
        Self { strides: dense_strides(&sizes, &order), sizes, ..self.clone() }
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    pub fn collect_symbols(&self, symbols: &mut Vec<Symbol>) {
        self.sizes.iter().chain(&self.strides).for_each(|size| size.collect_symbols(symbols));
    }
}

/// Strides that lay `sizes` out without gaps, with `order` running from the outermost dimension to the innermost.
pub fn dense_strides(sizes: &[Size], order: &[usize]) -> Vec<Size> {
    let (mut strides, mut next) = (vec![Size::ONE; sizes.len()], Size::ONE);
    for &dim in order.iter().rev() {
        strides[dim] = next.clone();
        if sizes[dim] != 0 {
            next = next * &sizes[dim];
        }
    }
    strides
}

pub fn contiguous_strides(sizes: &[Size]) -> Vec<Size> {
    dense_strides(sizes, &(0..sizes.len()).collect::<Vec<_>>())
}

/// `f32[s0, 8]`, followed by `{1, s0}` unless the strides are contiguous, and `@cuda:0` unless on the CPU.
impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |sizes: &[Size]| sizes.iter().map(Size::to_string).collect::<Vec<_>>().join(", ");
        write!(f, "{}[{}]", self.dtype, list(&self.sizes))?;
        if self.opaque {
            f.write_str("{opaque}")?;
        } else if self.strides != contiguous_strides(&self.sizes) {
            write!(f, "{{{}}}", list(&self.strides))?;
        }
        if self.device != Device::Cpu {
            write!(f, "@{}", self.device)?;
        }
        Ok(())
    }
}
