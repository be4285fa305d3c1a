//! Data on its way into and out of a run. All of it is dense and in row-major order.

use std::any::Any;
use std::fmt;
use std::marker::PhantomData;

use firesteel_ir as ir;
use firesteel_runtime::plain;

use crate::error::{Error, Result};

mod sealed {
    pub trait Sealed {}
}

/// The Rust type that holds elements of a [`DType`]. The two of 16 bits are those of the `half` crate.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The type of a tensor of these.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($dtype:ident: $type:ty),*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`.")] $dtype),*
        }

        $(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const DTYPE: DType = DType::$dtype;
            }
        )*

        impl DType {
            pub(crate) fn inner(self) -> ir::DType {
                match self {
                    $(Self::$dtype => ir::DType::$dtype),*
                }
            }

            pub(crate) fn of(dtype: ir::DType) -> Result<Self> {
                match dtype {
                    $(ir::DType::$dtype => Ok(Self::$dtype),)*
                    foreign => Err(Error::Unsupported(format!("only PyTorch takes and gives the dtype {foreign}"))),
                }
            }

            /// `elements` is a `Vec` of this type, here and below.
            fn input<'a>(self, elements: &'a dyn Any, sizes: &[usize]) -> Input<'a> {
                match self {
                    $(Self::$dtype => Input::new(elements.downcast_ref::<Vec<$type>>().expect("it is one"), sizes)),*
                }
            }

            fn mutable_input<'a>(self, elements: &'a mut dyn Any, sizes: &[usize]) -> Input<'a> {
                match self {
                    $(Self::$dtype => Input::mutable(elements.downcast_mut::<Vec<$type>>().expect("it is one"), sizes)),*
                }
            }

            /// # Safety
            /// `first` leads to `count` elements of this type.
            unsafe fn copy(self, first: *const u8, count: usize) -> Option<Box<dyn Any + Send + Sync>> {
                // SAFETY: the caller's promise.
                unsafe {
                    match self {
                        $(Self::$dtype => Some(Box::new(to_vec::<$type>(first, count)?))),*
                    }
                }
            }
        }
    };
}
dtypes!(Bool: bool, U8: u8, I8: i8, I16: i16, I32: i32, I64: i64, F16: half::f16, BF16: half::bf16, F32: f32, F64: f64);

/// # Safety
/// `first` leads to `count` elements, which need not be aligned.
unsafe fn to_vec<T: Copy>(first: *const u8, count: usize) -> Option<Vec<T>> {
    let mut elements = Vec::<T>::new();
    elements.try_reserve_exact(count).ok()?;
    // SAFETY: the caller's promise, and the vector has room for them.
    unsafe {
        first.copy_to_nonoverlapping(elements.as_mut_ptr().cast(), count * size_of::<T>());
        elements.set_len(count);
    }
    Some(elements)
}

/// As in the text form: `f32`.
impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner().fmt(f)
    }
}

/// A slice that a run uses as a tensor, without copying it.
#[derive(Debug)]
pub struct Input<'a> {
    pub(crate) dtype: DType,
    pub(crate) sizes: Vec<usize>,
    pub(crate) is_mutable: bool,
    first: *mut u8,
    length: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Input<'a> {
    /// An input that the graph only reads. The run checks that `sizes` multiply to the length of `elements`.
    pub fn new<T: Element>(elements: &'a [T], sizes: &[usize]) -> Self {
        let (first, length) = (elements.as_ptr().cast_mut().cast(), elements.len());
        Self { dtype: T::DTYPE, sizes: sizes.to_vec(), is_mutable: false, first, length, borrow: PhantomData }
    }

    /// An input that the graph may write to.
    pub fn mutable<T: Element>(elements: &'a mut [T], sizes: &[usize]) -> Self {
        let (length, first) = (elements.len(), elements.as_mut_ptr().cast());
        Self { dtype: T::DTYPE, sizes: sizes.to_vec(), is_mutable: true, first, length, borrow: PhantomData }
    }

    /// Fails unless the sizes account for exactly the slice.
    ///
    /// # Safety
    /// The result does not outlive the borrow, and is written only if the input is mutable.
    pub(crate) unsafe fn lend(&self, name: impl fmt::Display) -> Result<plain::Tensor> {
        let sizes: Vec<i64> = self.sizes.iter().map(|&size| size.try_into().unwrap_or(-1)).collect();
        // SAFETY: the slice has that many elements, and the caller's promise covers the rest.
        let tensor = unsafe { plain::Tensor::borrowed(self.first, self.length, self.dtype.inner(), &sizes) };
        tensor.ok_or_else(|| {
            Error::Mismatch(format!("{name} has {} elements, and the sizes {:?}", self.length, self.sizes))
        })
    }
}

/// An output of a run or a tensor from a file, which owns its elements.
pub struct Tensor {
    dtype: DType,
    sizes: Vec<usize>,
    /// A `Vec` of the dtype's element.
    elements: Box<dyn Any + Send + Sync>,
}

impl Tensor {
    pub(crate) fn copy_of(tensor: &plain::Tensor) -> Result<Self> {
        let mut dims = tensor.sizes().iter().zip(tensor.strides()).rev();
        let count = dims.try_fold(1, |count, (&size, &by)| (size == 1 || by == count).then_some(count * size));
        if count.is_none() && !tensor.sizes().contains(&0) {
            return Err(Error::Internal("an output is not contiguous".into()));
        }
        // SAFETY: the elements lie in a row, in memory that began as zeros. Kernels store a bool as 0 or 1.
        unsafe { Self::copy_from(tensor.address(), DType::of(tensor.dtype())?, tensor.sizes()) }
    }

    /// # Safety
    /// `first` leads to the elements of such a tensor, which need not be aligned.
    pub(crate) unsafe fn copy_from(first: *const u8, dtype: DType, sizes: &[i64]) -> Result<Self> {
        let sizes: Vec<usize> = sizes.iter().map(|&size| size as usize).collect();
        // SAFETY: the caller's promise.
        let elements = unsafe { dtype.copy(first, sizes.iter().product()) };
        let elements = elements.ok_or_else(|| Error::Resources(format!("no memory for a tensor of {sizes:?}")))?;
        Ok(Self { dtype, sizes, elements })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        let Input { first, length, .. } = self.as_input();
        // SAFETY: those are its elements, which have no padding.
        unsafe { std::slice::from_raw_parts(first, length * self.dtype.inner().bytes()) }
    }

    /// For a run to read.
    pub fn as_input(&self) -> Input<'_> {
        self.dtype.input(&*self.elements, &self.sizes)
    }

    /// For a run that may write to it.
    pub fn as_mutable_input(&mut self) -> Input<'_> {
        self.dtype.mutable_input(&mut *self.elements, &self.sizes)
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each dimension, outermost first.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The elements, or [`Error::Mismatch`] if they are of another type.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], Error> {
        self.elements.downcast_ref::<Vec<T>>().map(Vec::as_slice).ok_or_else(|| wrong_type::<T>(self.dtype))
    }

    /// As [`Self::as_slice`], and without a copy.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>, Error> {
        self.elements.downcast().map(|elements| *elements).map_err(|_| wrong_type::<T>(self.dtype))
    }
}

fn wrong_type<T: Element>(dtype: DType) -> Error {
    Error::Mismatch(format!("a tensor of {dtype} was read as {}", T::DTYPE))
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({}{:?})", self.dtype, self.sizes)
    }
}
