//! Appends checked statements to a trace, with the types and offsets that PyTorch would have recorded.
//!
//! Every trace that this crate compiles is made here, whether from calls or from text. Each float tensor requires grad,
//! and gradients are taken only where they are asked for.

use cranelift_entity::EntitySet;
use firesteel_ir::trace::{Statement, Tensor, TensorInfo, Trace};
use firesteel_ir::{
    Arg, Call, DType, Device, OpId, Outcome, Size, SourceLoc, TensorType, aten, builtin, contiguous_strides, layers,
};

use crate::check::{check_call, check_type};
use crate::defaults::fill_defaults;
use crate::error::{Error, Result};
use crate::layers::recurrent_derivative;
use crate::names::reads_storage;

#[derive(Clone, Debug, Default)]
pub struct Recorder {
    pub trace: Trace,
    views: EntitySet<Tensor>,
}

impl Recorder {
    pub fn ty(&self, tensor: Tensor) -> &TensorType {
        &self.trace.tensors[tensor].ty
    }

    pub fn inputs(&self) -> impl Iterator<Item = Tensor> {
        self.trace.arguments.iter().filter_map(|arg| if let Arg::Tensor(tensor) = arg { Some(*tensor) } else { None })
    }

    pub fn input(&mut self, ty: TensorType, loc: &SourceLoc) -> Result<Tensor> {
        let ty = TensorType { strides: contiguous_strides(&ty.sizes), ..ty };
        check_type(&ty, loc)?;
        let tensor = self.define(ty, Size::ZERO, true);
        self.trace.arguments.push(Arg::Tensor(tensor));
        Ok(tensor)
    }

    /// Records an operator that writes to no argument. Gradients pass it if it is `tracked`.
    pub fn call(
        &mut self,
        op: OpId,
        mut args: Vec<Arg<Tensor>>,
        tracked: bool,
        loc: &SourceLoc,
    ) -> Result<Vec<Option<Tensor>>> {
        fill_defaults(op, &mut args);
        let may_copy = op == aten::reshape;
        let is_reshape = may_copy || matches!(op, aten::_unsafe_view | aten::_reshape_alias);
        let op = if is_reshape { aten::view } else { op };
        let types: Vec<_> = args.iter().map(|arg| arg.map(&mut |&tensor| self.ty(tensor).clone())).collect();
        let checked = check_call(op, &types, loc)?;
        let first = if let Some(&Arg::Tensor(first)) = args.first() { Some(first) } else { None };
        if reads_storage(op) && first.is_some_and(|base| self.views.contains(base)) {
            return Err(Error::invalid(format!("{op} takes no view: clone it first"), loc));
        }
        let tracked = tracked && !firesteel_ops::facts(op).stops_gradient;
        let mut geometries = Vec::new();
        if checked.is_view {
            let only = Call::new(op, args.clone(), SourceLoc::default()).operands().len() == 1;
            let base = first.filter(|_| only).ok_or_else(|| Error::invalid(format!("{op} takes one tensor"), loc))?;
            geometries = match checked.geometries(self.ty(base)) {
                Some(geometries) => geometries,
                None if may_copy => {
                    args[0] = Arg::Tensor(self.contiguous_copy(base, loc));
                    return self.call(op, args, tracked, loc);
                }
                None if op == aten::view => {
                    let message = format!("no view of {} has these sizes: use reshape, which copies", self.ty(base));
                    return Err(Error::invalid(message, loc));
                }
                None => return Err(Error::invalid(format!("{op} cannot share memory here: use its _copy form"), loc)),
            };
            geometries.iter_mut().for_each(|(offset, _)| *offset = &*offset + &self.trace.tensors[base].offset);
        }
        let mut geometries = geometries.into_iter();
        let mut define = |ty: TensorType| match geometries.next() {
            Some((offset, strides)) => self.define(TensorType { strides, ..ty }, offset, tracked),
            None => self.define(ty.densified(), Size::ZERO, tracked),
        };
        let results: Vec<_> = checked.results.into_iter().map(|ty| ty.map(&mut define)).collect();
        let outcomes = results.iter().map(|result| result.map_or(Outcome::Absent, Outcome::Tensor)).collect();
        let call = Call { results: outcomes, effect: checked.effect, ..Call::new(op, args, loc.clone()) };
        if checked.is_view {
            self.views.extend(results.iter().flatten().copied());
            self.trace.statements.push(Statement::View { call, grad_enabled: tracked || op == aten::detach });
        } else if op == layers::recurrent {
            let results = results.iter().flatten().map(|&result| Outcome::Tensor(self.ty(result).clone())).collect();
            let derivative = recurrent_derivative(&Call { results, ..Call::new(op, types, loc.clone()) });
            let derivative = Some(Box::new(derivative));
            self.trace.statements.push(Statement::Compute { call, derivative, checkpointed: false });
        } else {
            self.push(call);
        }
        Ok(results)
    }

    /// Records `op`, and the write of its result to its first argument.
    pub fn call_in_place(&mut self, op: OpId, args: Vec<Arg<Tensor>>, loc: &SourceLoc) -> Result<Tensor> {
        let refuse = |problem: &str| Err(Error::invalid(format!("{op} cannot run in place: {problem}"), loc));
        let Some(&Arg::Tensor(target)) = args.first() else { return refuse("its first argument is no tensor") };
        let reads: Vec<_> = Call::new(op, args.clone(), SourceLoc::default()).operands().into_iter().copied().collect();
        if let (aten::copy, &[_, source]) = (op, &reads[..]) {
            return self.write(target, source, vec![source], true, true, loc).map(|()| target);
        }
        let [Some(source)] = self.call(op, args, true, loc)?[..] else { return refuse("it has several results") };
        let (to, from) = (self.ty(target), self.ty(source));
        let kind = |dtype: DType| (dtype.is_float(), dtype != DType::Bool);
        if self.views.contains(source) {
            return refuse("it is a view");
        } else if to.rank() != from.rank() || kind(from.dtype) > kind(to.dtype) {
            return refuse(&format!("its result, {from}, does not fit {to}"));
        }
        let exclusive = !matches!(op, aten::fill::Scalar | aten::fill::Tensor | aten::zero);
        self.write(target, source, reads, true, exclusive, loc).map(|()| target)
    }

    /// Records `target.copy_(source)`, with the fields of [`Statement::Write`].
    pub fn write(
        &mut self,
        target: Tensor,
        source: Tensor,
        reads: Vec<Tensor>,
        tracked: bool,
        exclusive: bool,
        loc: &SourceLoc,
    ) -> Result<()> {
        let (to, from) = (self.ty(target), self.ty(source));
        let differ = |(a, b): (&Size, &Size)| a.as_const().zip(b.as_const()).is_some_and(|(a, b)| a != b);
        // Only `copy_` broadcasts.
        if !reads.contains(&source) && to.rank() == from.rank() && to.sizes.iter().zip(&from.sizes).any(differ) {
            return Err(Error::invalid(format!("a result of {from} cannot be written to {to}"), loc));
        }
        check_call(aten::copy, &[Arg::Tensor(to.clone()), Arg::Tensor(from.clone())], loc)?;
        let loc = loc.clone();
        self.trace.statements.push(Statement::Write { target, source, tracked, counted: true, exclusive, reads, loc });
        Ok(())
    }

    /// Records the gradients of `loss` by the inputs at `positions`.
    pub fn gradients(&mut self, loss: Tensor, positions: &[usize], loc: &SourceLoc) -> Result<Vec<Tensor>> {
        if !self.ty(loss).dtype.is_float() || self.ty(loss).numel() != 1 {
            return Err(Error::invalid(format!("only one float has gradients, and this is {}", self.ty(loss)), loc));
        }
        let inputs: Vec<_> = self.inputs().collect();
        let mut gradients = Vec::new();
        for &at in positions {
            let ty = inputs.get(at).map(|&input| self.ty(input).clone()).filter(|ty| ty.dtype.is_float());
            let ty =
                ty.ok_or_else(|| Error::invalid(format!("input {at} is no float tensor, and has no gradient"), loc))?;
            gradients.push(self.define(ty, Size::ZERO, true));
        }
        let positions: Vec<Size> = positions.iter().map(|&at| (at as i64).into()).collect();
        let call = Call::new(builtin::gradients, vec![Arg::Tensor(loss), Arg::sizes(&positions)], loc.clone());
        self.push(Call { results: gradients.iter().copied().map(Outcome::Tensor).collect(), ..call });
        Ok(gradients)
    }

    pub fn contiguous_copy(&mut self, tensor: Tensor, loc: &SourceLoc) -> Tensor {
        let ty = TensorType::contiguous(self.ty(tensor).dtype, Device::Cpu, self.ty(tensor).sizes.clone());
        let copy = self.define(ty, Size::ZERO, true);
        let args = vec![Arg::Tensor(tensor), Arg::Named("contiguous_format".into())];
        self.push(Call { results: vec![Outcome::Tensor(copy)], ..Call::new(aten::clone, args, loc.clone()) });
        copy
    }

    /// Runs `work`, which leaves no statement behind if it fails.
    pub fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.trace.statements.len();
        crate::error::guarded(|| work(self)).inspect_err(|_| self.trace.statements.truncate(before))
    }

    fn push(&mut self, call: Call<Tensor>) {
        self.trace.statements.push(Statement::Compute { call, derivative: None, checkpointed: false });
    }

    fn define(&mut self, ty: TensorType, offset: Size, tracked: bool) -> Tensor {
        self.trace.tensors.push(TensorInfo { requires_grad: tracked && ty.dtype.is_float(), ty, offset })
    }
}
