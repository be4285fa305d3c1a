//! Decides how the caller comes to see what eager would show: which tensors the graph gives, which are rebuilt as
//! views of those or of arguments, and what becomes of each argument.

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::boundary::{Argument, ArgumentWrite, Boundary, Source, Visible, VisibleTensor};
use firesteel_ir::graph::Value;
use firesteel_ir::trace::{Tensor, Trace};
use firesteel_ir::{Arg, Call, CompileError, aten};

use crate::aliases::{Aliases, ViewKind};
use crate::memory::Memory;
use crate::unsupported;
use crate::versions::Versions;

/// Also fills in the graph's outputs and overwrites.
pub fn describe<'a>(
    trace: &Trace,
    aliases: &'a Aliases<'a>,
    memory: &mut Memory<'a>,
    versions: &Versions,
) -> Result<Boundary, CompileError> {
    let (boundary, visible, claimed, families) = Default::default();
    let mut exit = Exit { aliases, memory, versions, boundary, visible, claimed, families };
    exit.arguments(trace)?;
    for &tensor in &aliases.escaping {
        let (families, base) = (&mut exit.families[aliases[tensor].root], aliases[tensor].base);
        if families.len() < 2 && !families.contains(&base) {
            families.push(base);
        }
    }
    aliases.escaping.iter().try_for_each(|&tensor| exit.expose(tensor))?;
    let Exit { boundary, visible, .. } = exit;
    let mut name = |&tensor: &Tensor| visible[tensor].expect("every tensor that escapes was exposed");
    let outputs = trace.outputs.iter().map(|output| output.map(&mut name)).collect();
    let rebound = trace.rebound.iter().map(|(position, tensor)| (*position, name(tensor))).collect();
    Ok(Boundary { outputs, rebound, ..boundary })
}

struct Exit<'a, 'm> {
    aliases: &'a Aliases<'a>,
    memory: &'m mut Memory<'a>,
    versions: &'m Versions<'m>,
    boundary: Boundary,
    visible: SecondaryMap<Tensor, Option<Visible>>,
    /// The values that some visible tensor has.
    claimed: EntitySet<Value>,
    /// For each root, the bases of the first two families that escape.
    families: SecondaryMap<Tensor, Vec<Tensor>>,
}

impl Exit<'_, '_> {
    fn arguments(&mut self, trace: &Trace) -> Result<(), CompileError> {
        let mut inputs = self.memory.emit.graph.inputs.clone().into_iter().enumerate();
        for (position, argument) in trace.arguments.iter().enumerate() {
            let argument = match argument {
                &Arg::Tensor(tensor) if let Some((index, input)) = inputs.next() => {
                    let place = &self.aliases[tensor];
                    if place.argument == Some(position) {
                        self.write_back(tensor, position, index)?;
                    }
                    let placed = place.root != tensor || self.aliases.strided.contains(tensor);
                    let offset = Some(place.info.offset.clone()).filter(|offset| placed || offset.as_const().is_none());
                    Argument::Tensor { input, offset }
                }
                Arg::Scalar(scalar) => Argument::Scalar(scalar.clone()),
                _ => Argument::Unused,
            };
            self.boundary.arguments.push(argument);
        }
        Ok(())
    }

    fn write_back(&mut self, tensor: Tensor, argument: usize, input: usize) -> Result<(), CompileError> {
        let mut history = None;
        if self.memory.is_rewritten(tensor) {
            let value = self.memory.read(tensor)?;
            history = Some(self.output(value));
        } else if self.aliases.written.contains(tensor) {
            let value = self.memory.read(tensor)?;
            let graph = &mut self.memory.emit.graph;
            graph.overwrites.extend((graph.inputs[input] != value).then_some((input, value)));
        }
        let versions = if self.aliases[tensor].counter == tensor { self.versions.of(tensor) } else { 0 };
        if history.is_some() || versions > 0 || self.aliases.written.contains(tensor) {
            self.boundary.writes.push(ArgumentWrite { argument, history, versions });
        }
        Ok(())
    }

    /// Makes `tensor` visible, after each tensor that it is rebuilt from.
    fn expose(&mut self, tensor: Tensor) -> Result<(), CompileError> {
        let aliases = self.aliases;
        let (mut top, mut views) = (tensor, Vec::new());
        while let Some(view) = aliases[top].view.as_ref().filter(|_| self.visible[top].is_none() && !self.leads(top)) {
            views.push((top, view));
            top = view.parent;
        }
        let mut parent = match (self.visible[top], aliases[top].argument) {
            (Some(visible), _) => visible,
            (None, Some(position)) => self.add(top, Source::Argument(position)),
            (None, None) => self.result(top)?,
        };
        let base = aliases[tensor].base;
        if let Some(view) = aliases[base].view.as_ref().filter(|_| self.has_own_history(base) && !self.leads(base)) {
            return Err(unsupported("a returned tensor that shares its memory but not its history", &view.call.loc));
        }
        for (tensor, view) in views.into_iter().rev() {
            let call = view.call.with_operands(|_| parent);
            parent = self.add(tensor, Source::View { call, result: view.result, grad_enabled: view.grad_enabled });
            self.count(tensor, parent);
        }
        Ok(())
    }

    /// Whether the graph gives this base itself, although it was made as a view: the caller sees no other family of
    /// its storage, and so cannot tell.
    fn leads(&self, base: Tensor) -> bool {
        let place = &self.aliases[base];
        let alone = self.families[place.root] == [base] && self.aliases[place.root].argument.is_none();
        let is_view = place.view.as_ref().is_some_and(|view| view.kind == ViewKind::Ordinary);
        alone && !is_view && !place.signed && (self.aliases.fills_storage(base) || self.has_own_history(base))
    }

    /// Whether rebuilding this base from its parent would give it the wrong gradient.
    fn has_own_history(&self, base: Tensor) -> bool {
        let place = &self.aliases[base];
        let is_unsafe = place.view.as_ref().is_some_and(|view| view.kind == ViewKind::Unsafe);
        let diverged = is_unsafe && self.memory.requires_grad(base) && self.aliases.written.contains(place.root);
        diverged || self.memory.is_rewritten(base)
    }

    fn result(&mut self, tensor: Tensor) -> Result<Visible, CompileError> {
        let (place, version) = (&self.aliases[tensor], self.versions.of(tensor));
        if let Some(call) = place.producer.filter(|_| place.overlaps) {
            return Err(unsupported("a returned tensor whose own elements overlap", &call.loc));
        }
        let value = self.memory.read(tensor)?;
        if place.root == tensor || self.aliases.fills_storage(tensor) {
            let output = self.output(value);
            return Ok(self.add(tensor, Source::Result { output, version }));
        }
        // An output has no gaps, so a tensor with gaps is cut from its whole storage, and then made no view.
        let storage = self.memory.storage_for(tensor, Some(tensor))?;
        let source = Source::Result { output: self.output(storage), version };
        let mut made = self.boundary.visible.push(VisibleTensor { source, value: None });
        let (ty, offset) = (&place.info.ty, Arg::Scalar(place.info.offset.clone().into()));
        let cut = [Arg::sizes(&ty.sizes), Arg::sizes(&ty.strides), offset];
        for (op, args) in [(aten::as_strided, &cut[..]), (aten::_unsafe_view, &cut[..1])] {
            let call = Call::new(op, [&[Arg::Tensor(made)], args].concat(), self.memory.emit.loc.clone());
            let source = Source::View { call, result: 0, grad_enabled: true };
            made = self.boundary.visible.push(VisibleTensor { source, value: None });
        }
        self.count(tensor, made);
        Ok(*self.visible[tensor].insert(made))
    }

    /// Gives a rebuilt view its version, if it does not share the counter of its parent.
    fn count(&mut self, tensor: Tensor, view: Visible) {
        let version = if self.aliases[tensor].counter == tensor { self.versions.of(tensor) } else { 0 };
        self.boundary.counters.extend((version > 0).then_some((view, version)));
    }

    fn output(&mut self, value: Value) -> usize {
        let outputs = &mut self.memory.emit.graph.outputs;
        outputs.push(value);
        outputs.len() - 1
    }

    fn add(&mut self, tensor: Tensor, source: Source) -> Visible {
        // A view of a member may be rebuilt before the member's base is written, and so cannot pass gradients on.
        let is_late = self.aliases[tensor].via_member && self.memory.is_rewritten(self.aliases[tensor].base);
        let value = self.memory.current(tensor).filter(|&value| !is_late && self.claimed.insert(value));
        *self.visible[tensor].insert(self.boundary.visible.push(VisibleTensor { source, value }))
    }
}
