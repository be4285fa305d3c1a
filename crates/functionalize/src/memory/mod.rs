//! The value that each tensor holds at the current point of the trace.

mod flat;

use cranelift_entity::{EntitySet, SecondaryMap};
use firesteel_ir::CompileError;
use firesteel_ir::graph::Value;
use firesteel_ir::trace::Tensor;

use crate::aliases::Aliases;
use crate::emit::Emitter;
use crate::inverse::Inverse;

/// How many writes a read looks back over, to find that none of them touched its tensor.
const MOST_BYPASSED: usize = 8;

pub struct Memory<'a> {
    pub emit: Emitter,
    pub aliases: &'a Aliases<'a>,
    /// The latest value of each tensor. For a base it carries the family's history, even once it is out of date.
    latest: SecondaryMap<Tensor, Option<Value>>,
    /// How many writes the storage had seen when that value was made. `None` if it was never to be read.
    age: SecondaryMap<Tensor, Option<usize>>,
    /// The targets of the writes to each root's storage.
    writes: SecondaryMap<Tensor, Vec<Tensor>>,
    /// Bases whose family autograd saw a write to.
    rewritten: EntitySet<Tensor>,
}

impl<'a> Memory<'a> {
    pub fn new(aliases: &'a Aliases<'a>) -> Self {
        let (latest, age, writes, rewritten) = Default::default();
        Self { emit: Emitter::default(), aliases, latest, age, writes, rewritten }
    }

    /// Records what `tensor` holds now.
    pub fn hold(&mut self, tensor: Tensor, value: Value) {
        self.latest[tensor] = Some(value);
        self.age[tensor] = Some(self.writes[self.aliases[tensor].root].len());
    }

    /// Gives `tensor` the history of `path`, and leaves its elements to be read from the storage.
    pub fn hold_history(&mut self, tensor: Tensor, path: Value) {
        self.latest[tensor] = Some(path);
    }

    /// What `tensor` holds, if that takes no new node.
    pub fn current(&self, tensor: Tensor) -> Option<Value> {
        let place = &self.aliases[tensor];
        let since = &self.writes[place.root][self.age[tensor]?..];
        // A view takes a new history from its base after any write. A base keeps its own.
        let bypassed = place.base == tensor && since.len() <= MOST_BYPASSED;
        let untouched = since.iter().all(|&target| bypassed && self.aliases.are_apart(tensor, target));
        self.latest[tensor].filter(|_| untouched)
    }

    pub fn requires_grad(&self, tensor: Tensor) -> bool {
        self.latest[self.aliases[tensor].base].is_some_and(|value| self.emit.requires_grad(value))
    }

    /// Whether autograd saw a write to the family of `base`.
    pub fn is_rewritten(&self, base: Tensor) -> bool {
        self.rewritten.contains(base)
    }

    pub fn read(&mut self, tensor: Tensor) -> Result<Value, CompileError> {
        if let Some(value) = self.current(tensor) {
            return Ok(value);
        }
        let place = &self.aliases[tensor];
        let (ty, is_base) = (place.info.ty.clone(), place.base == tensor);
        let flows = !is_base && self.requires_grad(tensor);
        let mut value = match place.view.as_ref().filter(|view| view.replayed) {
            Some(view) => {
                let parent = self.read(view.parent)?;
                match &view.inverse {
                    Some(Inverse::Part { read, args, .. }) => self.emit.unary(*read, parent, args.clone(), ty, flows),
                    _ if view.call.results.len() > 1 => self.read_by_geometry(tensor, flows.then_some(place.base))?,
                    _ => self.emit.call(view.pure_call(parent), ty, flows),
                }
            }
            None => self.read_by_geometry(tensor, flows.then_some(place.base))?,
        };
        if is_base {
            value = self.emit.graft(value, self.latest[tensor]);
        }
        self.hold(tensor, value);
        Ok(value)
    }

    /// Makes `new` the contents of `target`. If it requires grad, it becomes part of the history of the family.
    pub fn write(&mut self, target: Tensor, mut new: Value) -> Result<(), CompileError> {
        let aliases = self.aliases;
        let (root, mut flows) = (aliases[target].root, self.emit.requires_grad(new));
        if flows {
            self.rewritten.insert(aliases[target].base);
        }
        // Nothing is recorded until the root is reached, as each step reads its parent's old value.
        let (mut tensor, mut changed) = (target, Vec::new());
        loop {
            let place = &aliases[tensor];
            if place.base == tensor {
                new = self.emit.lay_out(new, &place.info.ty);
                changed.push((tensor, if flows { new } else { self.emit.graft(new, self.latest[tensor]) }));
                flows = false;
            } else if if flows { !aliases.reachable.contains(root) } else { !self.requires_grad(tensor) } {
                // Later reads skip the way through the base, unless a gradient with respect to it could tell.
                changed.extend((!place.overlaps && self.emit.requires_grad(new) == flows).then_some((tensor, new)));
            }
            if tensor == root {
                break;
            }
            (tensor, new) = match place.step_back() {
                Some((parent, Inverse::Whole { op, args })) => {
                    (parent, self.emit.unary(*op, new, args.clone(), aliases[parent].info.ty.densified(), flows))
                }
                Some((parent, Inverse::Part { scatter, args, .. })) => {
                    let old = self.read(parent)?;
                    (parent, self.emit.update(*scatter, old, new, args.clone(), flows))
                }
                None => {
                    let storage = self.write_by_geometry(tensor, new, flows)?;
                    if flows && place.base != root {
                        changed.push((place.base, self.window(storage, place.base, true)?));
                        flows = false;
                    }
                    (root, self.root_from_storage(storage, root, flows)?)
                }
            };
        }
        self.writes[root].push(target);
        changed.into_iter().for_each(|(tensor, value)| self.hold(tensor, value));
        Ok(())
    }
}
