//! Reads and writes by geometry: a tensor is its sizes, strides and offset on the storage as one dimension.
//!
//! That *flat* storage begins at the root's first element. Eager's gradient of `as_strided` takes the same way.

use firesteel_ir::graph::Value;
use firesteel_ir::trace::Tensor;
use firesteel_ir::{Arg, CompileError, DType, Size, TensorType, aten};

use super::Memory;
use crate::emit::{int, size};
use crate::{geometry, unsupported};

impl Memory<'_> {
    /// The elements of `tensor`. Those that `owner` also has pass their gradient to it.
    pub fn read_by_geometry(&mut self, tensor: Tensor, owner: Option<Tensor>) -> Result<Value, CompileError> {
        let storage = self.storage_for(tensor, owner)?;
        self.window(storage, tensor, owner.is_some())
    }

    /// The flat storage with `new` in the place of `tensor`.
    pub fn write_by_geometry(&mut self, tensor: Tensor, new: Value, flows: bool) -> Result<Value, CompileError> {
        let storage = self.storage_for(tensor, flows.then_some(self.aliases[tensor].base))?;
        self.scatter(storage, tensor, new, flows)
    }

    /// The flat storage in the dtype of `tensor`, with a gradient to `owner`.
    pub fn storage_for(&mut self, tensor: Tensor, owner: Option<Tensor>) -> Result<Value, CompileError> {
        let aliases = self.aliases;
        let (root, dtype) = (aliases[tensor].root, aliases[tensor].info.ty.dtype);
        self.first_element(tensor)?;
        let Some(owner) = owner.filter(|&owner| self.requires_grad(owner)) else { return self.storage(root, dtype) };
        let (value, place) = (self.read(owner)?, &aliases[owner]);
        let ty = &place.info.ty;
        let Some(copies) = geometry::copies(ty).filter(|_| ty.dtype == dtype) else {
            let what = "the gradient of a strided view of overlapping windows, or of another dtype";
            return Err(unsupported(what, &self.emit.loc));
        };
        if aliases.fills_storage(owner) {
            return Ok(self.emit.flatten(value, ty, true));
        }
        let around = self.storage(root, dtype)?;
        if !place.overlaps {
            return self.scatter(around, owner, value, true);
        }
        // The copies of an element get equal shares of its gradient.
        let share = self.emit.unary(aten::div::Scalar, value, vec![size(&copies)], ty.densified(), true);
        let path = self.scatter(around, owner, share, true)?;
        Ok(self.emit.graft(around, Some(path)))
    }

    /// The flat storage of a result that does not fill it, with zeros in the gaps.
    pub fn pad(&mut self, tensor: Tensor, value: Value) -> Result<Value, CompileError> {
        let root = &self.aliases[self.aliases[tensor].root].info.ty;
        let gaps = self.emit.zeros(TensorType::contiguous(root.dtype, root.device, vec![geometry::span(root)]));
        self.scatter(gaps, tensor, value, false)
    }

    pub fn window(&mut self, storage: Value, tensor: Tensor, flows: bool) -> Result<Value, CompileError> {
        let ty = &self.aliases[tensor].info.ty;
        if self.aliases.fills_storage(tensor) {
            return Ok(self.emit.unflatten(storage, ty, flows));
        }
        Ok(self.emit.unary(aten::as_strided, storage, self.geometry(tensor)?, ty.clone(), flows))
    }

    /// The root's value, given the flat storage in any dtype.
    pub(super) fn root_from_storage(&mut self, flat: Value, root: Tensor, flows: bool) -> Result<Value, CompileError> {
        let ty = &self.aliases[root].info.ty;
        if flows && self.emit.graph.ty(flat).dtype != ty.dtype {
            return Err(unsupported("the gradient of a strided view of another dtype", &self.emit.loc));
        }
        let mut storage = self.reinterpret(flat, ty.dtype);
        let length = self.emit.graph.ty(storage).numel();
        if storage != flat && length != geometry::span(ty) {
            let (old, args) = (self.storage(root, ty.dtype)?, vec![int(0), int(0), size(&length), int(1)]);
            storage = self.emit.update(aten::slice_scatter, old, storage, args, false);
        }
        self.window(storage, root, flows)
    }

    /// The flat storage as `dtype`, with no gradient.
    fn storage(&mut self, root: Tensor, dtype: DType) -> Result<Value, CompileError> {
        let (value, ty) = (self.read(root)?, &self.aliases[root].info.ty);
        let flat = if ty.is_dense() { self.emit.flatten(value, ty, false) } else { self.pad(root, value)? };
        Ok(self.reinterpret(flat, dtype))
    }

    /// The same bytes as `dtype`, less those at the end that do not make a whole element.
    fn reinterpret(&mut self, mut flat: Value, dtype: DType) -> Value {
        let from = self.emit.graph.ty(flat).clone();
        if from.dtype == dtype {
            return flat;
        }
        let (old, new) = (Size::from(from.dtype.bytes() as i64), Size::from(dtype.bytes() as i64));
        let length = (from.numel() * &old).floor_div(&new);
        let used = (&length * new).floor_div(&old);
        if used != from.numel() {
            let (args, ty) =
                (vec![int(0), int(0), size(&used), int(1)], TensorType { sizes: vec![used], ..from.clone() });
            flat = self.emit.unary(aten::slice::Tensor, flat, args, ty, false);
        }
        let ty = TensorType::contiguous(dtype, from.device, vec![length]);
        self.emit.unary(aten::view::dtype, flat, vec![Arg::DType(dtype)], ty, false)
    }

    pub fn scatter(&mut self, storage: Value, tensor: Tensor, new: Value, flows: bool) -> Result<Value, CompileError> {
        Ok(self.emit.update(aten::as_strided_scatter, storage, new, self.geometry(tensor)?, flows))
    }

    /// The arguments of `as_strided` that give `tensor`.
    fn geometry(&self, tensor: Tensor) -> Result<Vec<Arg<Value>>, CompileError> {
        let ty = &self.aliases[tensor].info.ty;
        Ok(vec![Arg::sizes(&ty.sizes), Arg::sizes(&ty.strides), size(&self.first_element(tensor)?)])
    }

    /// Where `tensor` begins in the flat storage, or why it cannot be found there.
    fn first_element(&self, tensor: Tensor) -> Result<Size, CompileError> {
        let place = &self.aliases[tensor];
        let (own, root) = (&place.info, &self.aliases[place.root].info);
        let refuse = |what: &str| unsupported(&format!("a strided view {what}"), &self.emit.loc);
        if place.signed || own.ty.opaque || root.ty.opaque {
            return Err(refuse("of a tensor that is sparse, or lazily conjugated or negated"));
        }
        if own.ty.numel() == 0 {
            return Ok(Size::ZERO);
        }
        let (start, origin) = (geometry::byte_range(own).0, geometry::byte_range(root).0);
        (start - origin).exact_div(&(own.ty.dtype.bytes() as i64).into()).ok_or_else(|| refuse("that is not aligned"))
    }
}
