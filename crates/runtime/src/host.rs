//! What the runtime needs from the tensor library that it runs inside.

use firesteel_cpu::ThreadPool;
use firesteel_ir::program::{Buffer, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{Bindings, DType, Device, Element, Stamp};
use smallvec::SmallVec;

use crate::{Capturer, RunError};

/// A tensor library, for the length of one run on one thread.
///
/// # Safety
/// Kernels trust [`Host::layout`] and [`Host::address`]: while a tensor lives, its address must lead to
/// [`Layout::capacity`] elements of memory. [`Host::allocate`] must give memory that nothing else uses.
pub unsafe trait Host {
    /// A strong reference.
    type Tensor;
    /// A library call, resolved when the program was loaded.
    type Operator;
    type Error: From<RunError>;

    /// `None` for a tensor that is not an array in memory, such as a sparse one.
    fn layout<'t>(&self, tensor: &'t Self::Tensor) -> Option<Layout<'t>>;

    /// The first element of a tensor that has a layout and is not [`Layout::lazy`].
    fn address(&self, tensor: &Self::Tensor, for_writing: bool) -> Result<*mut u8, Self::Error>;

    fn allocate(
        &self,
        dtype: DType,
        device: Device,
        sizes: &[i64],
        strides: &[i64],
    ) -> Result<Self::Tensor, Self::Error>;

    /// A tensor in the memory of `base` that has no other tie to it. `offset` counts from the first element of `base`.
    fn view(
        &self,
        base: &Self::Tensor,
        offset: i64,
        sizes: &[i64],
        strides: &[i64],
    ) -> Result<Self::Tensor, Self::Error>;

    /// Copies values between tensors of equal sizes.
    fn copy(&self, to: &Self::Tensor, from: &Self::Tensor) -> Result<(), Self::Error>;

    /// Gives one value for each of the call's results, or none if the operator is [`Resolved::Fills`].
    fn call(
        &self,
        operator: &Self::Operator,
        operands: &[&Self::Tensor],
        bindings: &Bindings,
    ) -> Result<Returns<Self::Tensor>, Self::Error>;

    /// Completes a tensor that a started call has returned or writes to, for all later work of this thread's. A host whose
    /// calls are complete when they return has nothing to do.
    fn wait(&self, _tensor: &Self::Tensor) -> Result<(), Self::Error> {
        Ok(())
    }

    fn threads(&self) -> &dyn ThreadPool;

    /// The threads for a kernel or a routine whose largest tensor has about this many elements.
    fn threads_for(&self, _elements: i64) -> &dyn ThreadPool {
        self.threads()
    }

    /// The `CUstream` that the host's own work on a GPU goes to now.
    fn cuda_stream(&self, _ordinal: u8) -> Result<usize, Self::Error> {
        Ok(0)
    }

    /// Whether scatters on a GPU must give the same bits every time.
    fn deterministic(&self) -> Result<bool, Self::Error> {
        Ok(false)
    }

    /// `None` unless work on a GPU may be replayed now.
    fn capturer(&self) -> Option<&dyn Capturer<Self>> {
        None
    }

    /// Announces a kernel that takes long enough for other threads to make use of a lock that the host holds.
    fn expect_long_work(&self) {}

    /// Comes before each long kernel and each library call, and may end the run there.
    fn check_interrupt(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Tells of an input that was written to by a run which then failed.
    fn stamp(&self, _input: &Self::Tensor, _stamp: Stamp) {}

    /// Whether the run that is about to start should pass its steps through [`Host::watch`].
    fn is_watched(&self) -> bool {
        false
    }

    /// Calls `work`, which performs `step`, once.
    fn watch(&self, _step: Watched<'_>, work: &mut dyn FnMut() -> Result<(), Self::Error>) -> Result<(), Self::Error> {
        work()
    }
}

/// A step that computes something.
#[derive(Clone, Copy, Debug)]
pub struct Watched<'a> {
    pub performer: Performer,
    pub name: &'a str,
    /// Those of a launch, or the results of a call. They identify the step in the program.
    pub buffers: &'a [Buffer],
    /// Of a kernel's buffers, or of a routine's operands.
    pub shapes: &'a [TensorShape],
    /// What a routine computes.
    pub structured: Option<&'a Structured<View>>,
}

#[derive(Clone, Debug)]
pub struct TensorShape {
    pub dtype: DType,
    pub sizes: SmallVec<[i64; 6]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Performer {
    /// Generated code.
    Kernel,
    /// One of our dense routines.
    Routine,
    Library,
}

/// How a real tensor lies in memory.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'t> {
    pub dtype: DType,
    pub device: Device,
    pub sizes: &'t [i64],
    pub strides: &'t [i64],
    /// Equal for tensors that share their memory.
    pub storage: usize,
    /// How many elements the storage holds from the tensor's first one on.
    pub capacity: i64,
    /// Only [`Host::copy`] can get at its values, because of a pending negation, for example.
    pub lazy: bool,
}

impl Layout<'_> {
    /// Whether the elements fill a range of memory exactly once.
    pub fn is_dense(&self) -> bool {
        let mut dims: SmallVec<[_; 6]> = self.strides.iter().zip(self.sizes).filter(|&(_, &size)| size != 1).collect();
        dims.sort_unstable();
        dims.into_iter().try_fold(1, |next, (&stride, &size)| (stride == next).then_some(next * size)).is_some()
    }
}

/// How a library operator delivers its results.
pub enum Resolved<O> {
    Returns(O),
    /// It writes its one result into a tensor that the runtime allocates and passes as an extra, last operand.
    Fills(O),
    /// It returns the one element of its operand as a number. The runtime reads that from memory itself where it can.
    Item(O),
}

impl<O> Resolved<O> {
    pub(crate) fn operator(&self) -> &O {
        let (Self::Returns(operator) | Self::Fills(operator) | Self::Item(operator)) = self;
        operator
    }
}

pub enum Returned<T> {
    /// `shared` if something else may still refer to its memory.
    Tensor {
        tensor: T,
        shared: bool,
    },
    Number(Element),
    Nothing,
}

pub type Returns<T> = SmallVec<[Returned<T>; 4]>;
