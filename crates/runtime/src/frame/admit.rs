//! Tensors that the runtime did not allocate: inputs and the results of library calls.
//!
//! Their declared types are a prediction. Before anything computes addresses from one, the real dtype, device and
//! sizes are checked against it, and a tensor with other strides is copied into the declared ones. A tensor that only
//! passes from library to library, or to the caller, is left as it is.

use std::fmt;

use firesteel_ir::program::Buffer;
use firesteel_ir::{Outcome, SourceLoc};

use super::{Frame, Memory, Slot};
use crate::executable::LibraryCall;
use crate::shape::{Extents, Numbers, Shape, span};
use crate::{Host, Layout, Returned, Returns, RunError};

#[derive(Clone, Copy)]
pub(super) enum Origin<'c> {
    Input(usize),
    Result(&'c str, &'c SourceLoc),
}

impl Origin<'_> {
    #[cold]
    fn mismatch(self, problem: fmt::Arguments<'_>) -> RunError {
        RunError::Mismatch(match self {
            Self::Input(position) => format!("input {position} of a compiled graph {problem}"),
            Self::Result(operator, loc) => format!("a result of {operator} {problem}\n  {loc}"),
        })
    }
}

impl<H: Host> Frame<'_, H> {
    pub(super) fn bind(&mut self, buffer: Buffer, tensor: &H::Tensor) {
        let shape = &self.executable.buffers[buffer].shape;
        if let (Shape::Symbolic { .. }, Some(real)) = (shape, self.host.layout(tensor)) {
            shape.bind(&real, self.bindings);
        }
    }

    pub(super) fn admit_results(
        &mut self,
        call: &LibraryCall<H::Operator>,
        returns: Returns<H::Tensor>,
    ) -> Result<(), H::Error> {
        let origin = Origin::Result(&call.name, &call.loc);
        if returns.len() != call.results.len() {
            let (expected, got) = (call.results.len(), returns.len());
            return Err(origin.mismatch(format_args!("is missing or extra: expected {expected}, got {got}")).into());
        }
        for (result, returned) in call.results.iter().zip(&returns) {
            match (result, returned) {
                (Outcome::Tensor(buffer), Returned::Tensor { tensor, .. }) => self.bind(*buffer, tensor),
                (Outcome::Symbol(symbol), Returned::Number(value)) => self.bindings.set(*symbol, *value),
                (Outcome::Absent, _) => {}
                _ => return Err(origin.mismatch(format_args!("is not the kind of value that was recorded")).into()),
            }
        }
        for (result, returned) in call.results.iter().zip(returns) {
            if let (&Outcome::Tensor(buffer), Returned::Tensor { tensor, shared }) = (result, returned) {
                // The program takes every result to be fresh, and may overwrite it or the operands.
                let written = self.executable.buffers[buffer].usage.written;
                let must_copy = shared && (written || self.is_in_an_operand(&tensor, call));
                self.admit(buffer, tensor, origin, must_copy)?;
            }
        }
        // An operator may resize what it writes to, which moves the memory.
        for &buffer in &call.written {
            if let Some(Slot { memory: Memory::Tensor(tensor), .. }) = self.slots[buffer].take() {
                self.admit(buffer, tensor, origin, false)?;
            }
        }
        Ok(())
    }

    fn is_in_an_operand(&self, result: &H::Tensor, call: &LibraryCall<H::Operator>) -> bool {
        let storage = |tensor| self.host.layout(tensor).map(|layout| layout.storage);
        let mut operands = call.operands.iter().filter_map(|place| self.tensor(place.buffer).ok());
        storage(result).is_some_and(|shared| operands.any(|operand| storage(operand) == Some(shared)))
    }

    /// Makes `tensor`, or a copy of it, the memory of `buffer`.
    pub(super) fn admit(
        &mut self,
        buffer: Buffer,
        tensor: H::Tensor,
        origin: Origin<'_>,
        must_copy: bool,
    ) -> Result<(), H::Error> {
        let declared = &self.executable.buffers[buffer];
        let usage = declared.usage;
        if !usage.addressed {
            let tensor = if must_copy { self.duplicate(tensor)? } else { tensor };
            self.slots[buffer] = Some(self.slot_of(buffer, tensor, false)?);
            return Ok(());
        }
        let extents = declared.shape.evaluate(self.bindings).map_err(RunError::from)?;
        let real = self.host.layout(&tensor).ok_or_else(|| origin.mismatch(format_args!("is not a dense tensor")))?;
        self.check(buffer, &extents, &real, origin)?;
        if !must_copy && !real.lazy && extents.has_strides(real.strides) {
            self.slots[buffer] = Some(self.slot_of(buffer, tensor, usage.written)?);
            return Ok(());
        }
        tracing::debug!(%buffer, real = ?real.strides, declared = ?extents.strides, "copying into the declared strides");
        let copy = self.allocate_tensor(buffer, &extents)?;
        self.copy_elements(&copy, &tensor)?;
        match origin {
            Origin::Input(_) if usage.written => {
                self.write_backs.push((buffer, tensor, self.view(&copy, &declared.shape)?))
            }
            Origin::Result(..) if usage.returned && !usage.written && !must_copy => {
                self.originals.push((buffer, tensor))
            }
            _ => {}
        }
        self.slots[buffer] = Some(self.slot_of(buffer, copy, true)?);
        Ok(())
    }

    fn check(&self, buffer: Buffer, extents: &Extents, real: &Layout<'_>, origin: Origin<'_>) -> Result<(), RunError> {
        let declared = &self.executable.buffers[buffer];
        let (dtype, device, sizes) = (declared.dtype, declared.device, &extents.sizes[..]);
        if (real.dtype, real.device, real.sizes) != (dtype, device, sizes) {
            let got = format!("{}{:?} on {}", real.dtype, real.sizes, real.device);
            return Err(origin.mismatch(format_args!("is {got}, but was compiled as {dtype}{sizes:?} on {device}")));
        }
        if !real.lazy && span(sizes, real.strides).is_none_or(|span| span > real.capacity.max(0)) {
            return Err(origin.mismatch(format_args!("has a storage that is too small for its sizes {sizes:?}")));
        }
        let loses_values = |dim: usize| sizes[dim] > 1 && extents.strides[dim] == 0 && real.strides[dim] != 0;
        if extents.span != Some(0) && (0..sizes.len()).any(loses_values) {
            let (got, expected) = (real.strides, &extents.strides);
            return Err(
                origin.mismatch(format_args!("has strides {got:?}, but was compiled as expanded: {expected:?}"))
            );
        }
        Ok(())
    }

    /// The same tensor in memory of its own, if it is dense.
    fn duplicate(&self, tensor: H::Tensor) -> Result<H::Tensor, H::Error> {
        let Some(real) = self.host.layout(&tensor) else { return Ok(tensor) };
        let copy = self.host.allocate(real.dtype, real.device, real.sizes, real.strides)?;
        self.copy_elements(&copy, &tensor)?;
        Ok(copy)
    }

    /// Like the host's copy, which refuses to write to an expanded tensor.
    pub(super) fn copy_elements(&self, to: &H::Tensor, from: &H::Tensor) -> Result<(), H::Error> {
        match (self.host.layout(to), self.host.layout(from)) {
            (Some(target), Some(source)) if target.strides.contains(&0) => {
                let once = |(&size, &stride): (&i64, &i64)| if stride == 0 { size.min(1) } else { size };
                let sizes: Numbers = target.sizes.iter().zip(target.strides).map(once).collect();
                let to = self.host.view(to, 0, &sizes, target.strides)?;
                self.host.copy(&to, &self.host.view(from, 0, &sizes, source.strides)?)
            }
            _ => self.host.copy(to, from),
        }
    }
}
