//! Row-major arrays that the portable code works on, as slices and as the matrices of a product.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use firesteel_runtime::RunError;
use firesteel_runtime::plain::Tensor;

use crate::Element;

/// Its memory is its own. A matrix of it must not be used while a mutable slice of it is.
pub struct Dense<T> {
    tensor: Tensor,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Element> Dense<T> {
    pub fn zeros(sizes: &[usize]) -> Result<Self, RunError> {
        let length = sizes.iter().fold(1, |length: usize, &size| length.saturating_mul(size));
        let tensor = Tensor::zeros(T::DTYPE.inner(), &[length.try_into().unwrap_or(i64::MAX)], &[1])?;
        Ok(Self { tensor, length, element: PhantomData })
    }

    pub fn copy_of(source: &Tensor) -> Result<Self, RunError> {
        let copy = Self::zeros(&sizes_of(source))?;
        copy.tensor.fill(source.values());
        Ok(copy)
    }

    pub fn copy_to(&self, target: &Tensor) {
        target.fill(self.tensor.values());
    }

    /// The one at `index` of the matrices of these sizes that it is made of.
    pub fn matrix(&self, index: usize, [rows, columns]: [usize; 2]) -> Result<Tensor, RunError> {
        self.tensor.window((index * rows * columns) as i64, &[rows as i64, columns as i64], &[columns as i64, 1])
    }

    /// The transpose of that.
    pub fn transposed(&self, index: usize, [rows, columns]: [usize; 2]) -> Result<Tensor, RunError> {
        self.tensor.window((index * rows * columns) as i64, &[columns as i64, rows as i64], &[1, columns as i64])
    }
}

impl<T> Deref for Dense<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the tensor has that many elements of this type in a row.
        unsafe { std::slice::from_raw_parts(self.tensor.address().cast(), self.length) }
    }
}

impl<T> DerefMut for Dense<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and they are this array's alone.
        unsafe { std::slice::from_raw_parts_mut(self.tensor.address().cast(), self.length) }
    }
}

pub fn sizes_of(tensor: &Tensor) -> Vec<usize> {
    tensor.sizes().iter().map(|&size| size as usize).collect()
}
