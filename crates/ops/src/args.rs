//! Typed access to a call's arguments, shared by lowerings, derivatives and type rules.
//!
//! An accessor returns `None` if the argument is not of the kind asked for, so `?` declines the call. One that takes
//! a default uses it where the argument is `None` or left out.

use firesteel_ir::{Arg, DType, Device, Scalar, Size, TensorType};

/// One entry for each result of an operator, or for each tensor that a rule differentiates. `None` is an absent one.
pub type Slots<T> = Vec<Option<T>>;

pub struct Args<T>(pub Vec<Arg<T>>);

/// Declines unless `condition` holds.
pub fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// A dimension counted from the front. A tensor with no dimensions accepts 0 and -1, as in ATen.
pub(crate) fn wrap_dim(dim: i64, rank: usize) -> Option<usize> {
    let rank = rank.max(1) as i64;
    (-rank..rank).contains(&dim).then(|| dim.rem_euclid(rank) as usize)
}

pub(crate) fn may_match(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(b))
}

pub fn may_broadcast(from: &[Size], to: &[Size]) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(a, b)| *a == 1 || a.may_equal(b))
}

/// `items` with the one at `at` replaced.
pub fn replaced<T: Clone>(items: &[T], at: usize, item: impl Into<T>) -> Vec<T> {
    let mut items = items.to_vec();
    items[at] = item.into();
    items
}

/// `items` without those at `positions`.
pub(crate) fn without<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    (0..items.len()).filter(|at| !positions.contains(at)).map(|at| items[at].clone()).collect()
}

impl<T: Copy> Args<T> {
    fn get(&self, at: usize) -> Option<&Arg<T>> {
        self.0.get(at).filter(|arg| !matches!(arg, Arg::None))
    }

    pub fn arg(&self, at: usize) -> Arg<T> {
        self.get(at).cloned().unwrap_or(Arg::None)
    }

    /// The arguments from `first` on.
    pub fn rest(&self, first: usize) -> Vec<Arg<T>> {
        self.0.iter().skip(first).cloned().collect()
    }

    pub fn given(&self, at: usize) -> bool {
        self.get(at).is_some()
    }

    pub fn tensor(&self, at: usize) -> Option<T> {
        if let Arg::Tensor(tensor) = self.get(at)? { Some(*tensor) } else { None }
    }

    pub fn list(&self, at: usize) -> Option<&[Arg<T>]> {
        if let Arg::List(items) = self.get(at)? { Some(items) } else { None }
    }

    /// Reads each item of a list. Anything else counts as a list of one.
    fn each<U>(&self, at: usize, read: impl Fn(&Self, usize) -> Option<U>) -> Option<Vec<U>> {
        let items = Args(self.list(at).map_or_else(|| vec![self.arg(at)], <[_]>::to_vec));
        (0..items.0.len()).map(|item| read(&items, item)).collect()
    }

    pub fn tensors(&self, at: usize) -> Option<Vec<T>> {
        self.each(at, Self::tensor)
    }

    pub fn scalar(&self, at: usize) -> Option<Scalar> {
        if let Arg::Scalar(scalar) = self.get(at)? { Some(scalar.clone()) } else { None }
    }

    pub fn scalar_or(&self, at: usize, default: impl Into<Scalar>) -> Option<Scalar> {
        if self.given(at) { self.scalar(at) } else { Some(default.into()) }
    }

    /// A number of any kind that is known when compiling.
    pub fn number(&self, at: usize) -> Option<f64> {
        Some(self.scalar(at)?.as_const()?.to_f64())
    }

    /// Whether a coefficient is left out or known to be 1.
    pub fn is_one(&self, at: usize) -> bool {
        !self.given(at) || self.number(at) == Some(1.0)
    }

    pub fn size(&self, at: usize) -> Option<Size> {
        if let Scalar::Int(size) = self.scalar(at)? { Some(size) } else { None }
    }

    pub fn size_or(&self, at: usize, default: i64) -> Option<Size> {
        if self.given(at) { self.size(at) } else { Some(default.into()) }
    }

    pub fn sizes(&self, at: usize) -> Option<Vec<Size>> {
        self.each(at, Self::size)
    }

    pub fn int(&self, at: usize) -> Option<i64> {
        self.size(at)?.as_const()
    }

    pub fn int_or(&self, at: usize, default: i64) -> Option<i64> {
        self.size_or(at, default)?.as_const()
    }

    pub fn ints(&self, at: usize) -> Option<Vec<i64>> {
        self.each(at, Self::int)
    }

    /// False by default.
    pub fn flag(&self, at: usize) -> Option<bool> {
        Some(self.scalar_or(at, false)?.as_const()?.is_true())
    }

    pub fn flags(&self, at: usize) -> Option<Vec<bool>> {
        self.each(at, Self::flag)
    }

    /// A dimension of a tensor of `rank`; the first by default.
    pub fn dim(&self, at: usize, rank: usize) -> Option<usize> {
        wrap_dim(self.int_or(at, 0)?, rank)
    }

    /// Distinct dimensions of a tensor of `rank`, in the order given.
    pub fn dims(&self, at: usize, rank: usize) -> Option<Vec<usize>> {
        let mut dims = self.each(at, |items, item| wrap_dim(items.int(item)?, rank))?;
        require((0..dims.len()).all(|at| !dims[..at].contains(&dims[at])))?;
        dims.retain(|&dim| dim < rank);
        Some(dims)
    }

    /// The sorted dimensions of a reduction, where none at all means every one.
    pub fn reduced_dims(&self, at: usize, rank: usize) -> Option<Vec<usize>> {
        let mut dims = if self.given(at) { self.dims(at, rank)? } else { Vec::new() };
        dims.sort_unstable();
        Some(if dims.is_empty() { (0..rank).collect() } else { dims })
    }

    pub fn dtype(&self, at: usize) -> Option<DType> {
        if let Arg::DType(dtype) = self.get(at)? { Some(*dtype) } else { None }
    }

    pub fn device(&self, at: usize) -> Option<Device> {
        if let Arg::Device(device) = self.get(at)? { Some(*device) } else { None }
    }

    /// A string, or the name of a constant of the `torch` module.
    pub fn text(&self, at: usize) -> Option<&str> {
        if let Arg::Str(text) | Arg::Named(text) = self.get(at)? { Some(text) } else { None }
    }
}

/// A handle to a tensor in a graph under construction.
pub trait Typed: Copy {
    fn inspect<R>(self, read: impl FnOnce(&TensorType) -> R) -> R;

    fn ty(self) -> TensorType {
        self.inspect(TensorType::clone)
    }

    fn dtype(self) -> DType {
        self.inspect(|ty| ty.dtype)
    }

    fn device(self) -> Device {
        self.inspect(|ty| ty.device)
    }

    fn rank(self) -> usize {
        self.inspect(TensorType::rank)
    }

    fn sizes(self) -> Vec<Size> {
        self.inspect(|ty| ty.sizes.clone())
    }

    /// 1 past the last dimension, which is how ATen treats dimension 0 of a tensor that has none.
    fn size(self, dim: usize) -> Size {
        self.inspect(|ty| ty.sizes.get(dim).cloned().unwrap_or(Size::ONE))
    }

    fn numel(self) -> Size {
        self.inspect(TensorType::numel)
    }

    /// How many elements a reduction over `dims` folds into each result.
    fn count(self, dims: &[usize]) -> Size {
        dims.iter().fold(Size::ONE, |count, &dim| count * self.size(dim))
    }

    fn all_dims(self) -> Vec<usize> {
        (0..self.rank()).collect()
    }

    /// The sizes that a reduction over `dims` gives if it keeps them.
    fn kept_sizes(self, dims: &[usize]) -> Vec<Size> {
        (0..self.rank()).map(|dim| if dims.contains(&dim) { Size::ONE } else { self.size(dim) }).collect()
    }
}
