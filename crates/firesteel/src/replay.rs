//! Records a program again, statement by statement, with other sizes in the place of its symbols.
//!
//! That is how a text is checked, as the types in it are only claims, and how a graph is checked at the sizes of a run.

use cranelift_entity::{EntityRef, SecondaryMap};
use firesteel_ir::graph::Graph;
use firesteel_ir::trace::{Statement, Tensor, Trace};
use firesteel_ir::{Arg, Call, OpId, Outcome, Scalar, ScalarKind, Size, SourceLoc, Symbol, TensorType, aten, builtin};
use firesteel_model::substitute::Substitution;

use crate::error::{Error, Result};
use crate::names::reads_storage;
use crate::record::Recorder;

pub struct Replay<'a, T: EntityRef> {
    pub recorder: Recorder,
    /// What each tensor of the original has become.
    pub copies: SecondaryMap<T, Option<Tensor>>,
    /// How many inputs and statements have been recorded.
    pub done: usize,
    /// Whether a result must have the dtype and sizes that the original gives it.
    is_strict: bool,
    symbols: Substitution<'a>,
}

impl<'a, T: EntityRef> Replay<'a, T> {
    pub fn new(value_of: &'a dyn Fn(Symbol) -> Size, is_strict: bool) -> Self {
        Self {
            recorder: Recorder::default(),
            copies: SecondaryMap::new(),
            done: 0,
            is_strict,
            symbols: Substitution(value_of),
        }
    }

    fn copy_of(&self, tensor: T) -> Result<Tensor> {
        self.copies[tensor].ok_or_else(|| Error::Invalid("a result that an operator did not give is used".into()))
    }

    fn arg(&self, arg: &Arg<T>) -> Result<Arg<Tensor>> {
        Ok(match arg {
            Arg::Tensor(tensor) => Arg::Tensor(self.copy_of(*tensor)?),
            Arg::Scalar(scalar) => Arg::Scalar(self.symbols.scalar(scalar)),
            Arg::List(items) => Arg::List(items.iter().map(|item| self.arg(item)).collect::<Result<_>>()?),
            other => other.map(&mut |_| unreachable!("only lists hold tensors")),
        })
    }

    fn input(&mut self, original: T, ty: &TensorType) -> Result<()> {
        let sizes = ty.sizes.iter().map(|size| self.symbols.size(size)).collect();
        self.copies[original] = Some(self.recorder.input(TensorType { sizes, ..ty.clone() }, &SourceLoc::default())?);
        Ok(())
    }

    /// `original` gives a tensor's type, and whether it requires grad.
    fn call<'t>(&mut self, op: OpId, call: &Call<T>, original: impl Fn(T) -> (&'t TensorType, bool)) -> Result<()> {
        let (args, loc) = (call.args.iter().map(|arg| self.arg(arg)).collect::<Result<Vec<_>>>()?, &call.loc);
        let any_grad = |tensors: Vec<&T>| tensors.into_iter().any(|&tensor| original(tensor).1);
        let tracked = any_grad(call.tensor_results().collect()) || !any_grad(call.operands());
        let results = match (op, &args[..]) {
            _ if !call.writes.is_empty() => return Err(Error::needs_pytorch(op, loc)),
            (builtin::gradients, [Arg::Tensor(loss), Arg::List(positions)]) => {
                let position = |arg: &Arg<Tensor>| match arg {
                    Arg::Scalar(Scalar::Int(at)) => at.as_const().map_or(usize::MAX, |at| at as usize),
                    _ => usize::MAX,
                };
                let positions: Vec<_> = positions.iter().map(position).collect();
                self.recorder.gradients(*loss, &positions, loc)?.into_iter().map(Some).collect()
            }
            _ => self.recorder.call(op, args, tracked, loc)?,
        };
        if results.len() != call.results.len() {
            return Err(Error::invalid(format!("{op} has {} results here", results.len()), loc));
        }
        for (declared, result) in call.results.iter().zip(results) {
            let (&Outcome::Tensor(declared), Some(result)) = (declared, result) else { continue };
            let (claimed, found) = (original(declared).0, self.recorder.ty(result));
            let agree = |(claimed, found): (&Size, &Size)| self.symbols.size(claimed).hint() == found.hint();
            let is_right = (claimed.dtype, claimed.rank()) == (found.dtype, found.rank())
                && claimed.sizes.iter().zip(&found.sizes).all(agree);
            if self.is_strict && !is_right {
                return Err(Error::invalid(format!("{op} gives {found}, and not {claimed}"), loc));
            }
            self.copies[declared] = Some(result);
        }
        Ok(())
    }

    fn output(&mut self, output: T) -> Result<()> {
        self.recorder.trace.outputs.push(Arg::Tensor(self.copy_of(output)?));
        Ok(())
    }
}

impl Replay<'_, Tensor> {
    pub fn trace(&mut self, trace: &Trace) -> Result<()> {
        let original = |tensor: Tensor| (&trace.tensors[tensor].ty, trace.tensors[tensor].requires_grad);
        for argument in &trace.arguments {
            match argument {
                &Arg::Tensor(tensor) if self.copies[tensor].is_none() => self.input(tensor, original(tensor).0)?,
                // The tensors that have such a size bind it.
                Arg::Scalar(scalar) if scalar.kind() == ScalarKind::Int => {}
                Arg::None => {}
                _ => return Err(Error::Invalid("each argument must be a tensor of its own, or a size".into())),
            }
            self.done += 1;
        }
        for statement in &trace.statements {
            match statement {
                Statement::Compute { call, .. } | Statement::View { call, .. } => {
                    self.call(call.op, call, original)?;
                    match (statement, self.recorder.trace.statements.last_mut()) {
                        (Statement::View { grad_enabled, .. }, Some(Statement::View { grad_enabled: own, .. })) => {
                            *own &= *grad_enabled;
                        }
                        (Statement::Compute { .. }, Some(Statement::Compute { .. })) => {}
                        _ => {
                            return Err(Error::Invalid("`view` must stand before each view, and no other call".into()));
                        }
                    }
                }
                Statement::Write { target, source, tracked, exclusive, reads, loc, .. } => {
                    let (target, source) = (self.copy_of(*target)?, self.copy_of(*source)?);
                    let mut reads = reads.iter().map(|&read| self.copy_of(read)).collect::<Result<Vec<_>>>()?;
                    reads.extend(reads.is_empty().then_some(source));
                    self.recorder.write(target, source, reads, *tracked, *exclusive, loc)?;
                }
            }
            self.done += 1;
        }
        if !trace.shared.is_empty() || !trace.rebound.is_empty() {
            return Err(Error::Invalid("slices can be neither `shared` nor given to `rebind`".into()));
        }
        trace.outputs.iter().try_for_each(|output| match output {
            &Arg::Tensor(tensor) => self.output(tensor),
            _ => Err(Error::Invalid("only tensors can be returned".into())),
        })
    }
}

impl Replay<'_, firesteel_ir::graph::Value> {
    /// Nothing is written before the end, so it does not matter which results share memory.
    pub fn graph(&mut self, graph: &Graph) -> Result<()> {
        let (original, nowhere) = (|value| (graph.ty(value), graph.values[value].requires_grad), SourceLoc::default());
        for &input in &graph.inputs {
            self.input(input, graph.ty(input))?;
            self.done += 1;
        }
        for call in graph.nodes.values().map(|node| &node.call) {
            if firesteel_ir::Commit::of(call).is_some() {
                self.done += 1;
                continue;
            }
            if let Some(&&storage) = call.operands().first().filter(|_| reads_storage(call.op)) {
                self.copies[storage] = Some(self.recorder.contiguous_copy(self.copy_of(storage)?, &call.loc));
            }
            let is_reshape = matches!(call.op, aten::view | aten::_unsafe_view);
            self.call(if is_reshape { aten::reshape } else { call.op }, call, original)?;
            self.done += 1;
        }
        let inputs: Vec<_> = self.recorder.inputs().collect();
        if !graph.overwrites.is_empty() {
            for &value in graph.overwrites.iter().map(|(_, value)| value).chain(&graph.outputs) {
                self.copies[value] = Some(self.recorder.contiguous_copy(self.copy_of(value)?, &nowhere));
            }
        }
        for &(at, value) in &graph.overwrites {
            let source = self.copy_of(value)?;
            self.recorder.write(inputs[at], source, vec![source], true, true, &nowhere)?;
        }
        graph.outputs.iter().try_for_each(|&output| self.output(output))
    }
}
