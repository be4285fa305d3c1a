//! A tensor as a list of elements in row-major order. It has no strides and no device.

use firesteel_ir::{Bindings, DType, Element, ScalarError, Size};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub dtype: DType,
    pub sizes: Vec<i64>,
    pub elements: Vec<Element>,
}

impl Tensor {
    /// The tensor whose element at `index` is `element(index)`, called in row-major order.
    pub fn from_fn(dtype: DType, sizes: &[i64], mut element: impl FnMut(&[i64]) -> Element) -> Self {
        Self { dtype, sizes: sizes.to_vec(), elements: indices(sizes).map(|index| element(&index)).collect() }
    }

    pub fn try_from_fn<E>(
        dtype: DType,
        sizes: &[i64],
        mut element: impl FnMut(&[i64]) -> Result<Element, E>,
    ) -> Result<Self, E> {
        let elements = indices(sizes).map(|index| element(&index)).collect::<Result<_, _>>()?;
        Ok(Self { dtype, sizes: sizes.to_vec(), elements })
    }

    /// `values` converted to `dtype`.
    ///
    /// # Panics
    /// If they do not fill `sizes`.
    pub fn from_f64(dtype: DType, sizes: &[i64], values: &[f64]) -> Self {
        assert_eq!(values.len() as i64, sizes.iter().product::<i64>(), "the values must fill {sizes:?}");
        Self { dtype, sizes: sizes.to_vec(), elements: values.iter().map(|&x| Element::float(dtype, x)).collect() }
    }

    pub fn to_f64(&self) -> Vec<f64> {
        self.elements.iter().map(|element| element.to_f64()).collect()
    }

    /// The place of `index` in `elements`, if it is within the tensor.
    pub fn place(&self, index: &[i64]) -> Option<usize> {
        let step = |place: i64, (&at, &size): (&i64, &i64)| (0..size).contains(&at).then(|| place * size + at);
        let place = index.iter().zip(&self.sizes).try_fold(0, step)?;
        (index.len() == self.sizes.len()).then_some(place as usize)
    }

    pub fn get(&self, index: &[i64]) -> Option<Element> {
        self.elements.get(self.place(index)?).copied()
    }

    /// The element at `index` of a tensor that this one broadcasts to.
    pub fn get_broadcast(&self, index: &[i64]) -> Option<Element> {
        let index = &index[index.len().checked_sub(self.sizes.len())?..];
        self.get(&index.iter().zip(&self.sizes).map(|(&at, &size)| if size == 1 { 0 } else { at }).collect::<Vec<_>>())
    }
}

/// Every index into a tensor of `sizes`, in row-major order.
pub fn indices(sizes: &[i64]) -> impl Iterator<Item = Vec<i64>> + '_ {
    (0..sizes.iter().map(|&size| size.max(0)).product()).map(move |mut place: i64| {
        let mut index = vec![0; sizes.len()];
        for (at, size) in index.iter_mut().zip(sizes).rev() {
            (*at, place) = (place % size, place / size);
        }
        index
    })
}

pub fn evaluate_sizes(sizes: &[Size], bindings: &Bindings) -> Result<Vec<i64>, ScalarError> {
    sizes.iter().map(|size| size.evaluate(bindings)).collect()
}
