//! Runs a trace on memory that its views really share.
//!
//! A view is nothing but its recorded sizes, strides and offset here, so this knows none of the view operators that
//! functionalization replays. It follows values only: no gradients, and no lazy conjugation or negation.

use std::collections::HashMap;
use std::ops::Range;

use cranelift_entity::SecondaryMap;
use firesteel_ir::trace::{self, Statement, TensorInfo, Trace};
use firesteel_ir::{Arg, Bindings, BrokenIr, Element, Size, ensure};

use crate::{Library, Results, RunError, Tensor, evaluate_sizes, indices};

/// Takes one of `inputs` for each tensor argument, and gives the tensors among the outputs. A member of a shared
/// storage ignores its input, and sees that of the whole. `library` runs each `Compute`. The caller binds the symbols.
pub fn interpret(
    trace: &Trace,
    inputs: &[Tensor],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Results, RunError> {
    trace.verify()?;
    let as_tensor =
        |argument: &Arg<trace::Tensor>| if let Arg::Tensor(tensor) = argument { Some(*tensor) } else { None };
    let arguments: Vec<trace::Tensor> = trace.arguments.iter().filter_map(as_tensor).collect();
    ensure!(inputs.len() == arguments.len(), "the trace takes {} tensors", arguments.len());
    let mut memory = Memory { trace, bindings, storages: Vec::new(), storage_of: SecondaryMap::new() };
    arguments.iter().zip(inputs).try_for_each(|(&argument, input)| memory.allocate(argument, input))?;
    for shared in &trace.shared {
        shared.members.iter().for_each(|&member| memory.storage_of[member] = memory.storage_of[shared.whole]);
    }
    for statement in &trace.statements {
        let operands = statement.operands();
        match statement {
            Statement::View { call, .. } => {
                call.tensor_results().for_each(|&view| memory.storage_of[view] = memory.storage_of[operands[0]]);
            }
            &Statement::Write { target, source, .. } => memory.store(target, &memory.load(source)?)?,
            Statement::Compute { call, .. } => {
                let loaded: HashMap<_, _> = operands.iter().zip(memory.load_all(&operands)?).collect();
                let results = library(&call.with_operands(|operand| &loaded[operand]), memory.bindings)?;
                call.tensor_results()
                    .zip(&results)
                    .try_for_each(|(&result, tensor)| memory.allocate(result, tensor))?;
            }
        }
    }
    let mut outputs = trace.escaping();
    outputs.truncate(outputs.len() - trace.rebound.len());
    Ok(Results { outputs: memory.load_all(&outputs)?, inputs: memory.load_all(&arguments)? })
}

/// An element's index, and its bytes in the storage.
type Located = (Vec<i64>, Range<usize>);

struct Memory<'a> {
    trace: &'a Trace,
    bindings: &'a mut Bindings,
    storages: Vec<Vec<u8>>,
    storage_of: SecondaryMap<trace::Tensor, usize>,
}

impl Memory<'_> {
    fn allocate(&mut self, tensor: trace::Tensor, contents: &Tensor) -> Result<(), RunError> {
        let length = self.elements(tensor)?.iter().map(|(_, bytes)| bytes.end).max().unwrap_or(0);
        self.storage_of[tensor] = self.storages.len();
        self.storages.push(vec![0; length]);
        self.store(tensor, contents)
    }

    fn elements(&self, tensor: trace::Tensor) -> Result<Vec<Located>, RunError> {
        let TensorInfo { ty, offset, .. } = &self.trace.tensors[tensor];
        let address = Size::dot(&Size::indices(&ty.sizes), &ty.strides) + offset;
        let locate = |index: Vec<i64>| {
            let place = usize::try_from(address.evaluate_at(self.bindings, &index)?).map_err(|_| outside(tensor))?;
            Ok((index, place * ty.dtype.bytes()..(place + 1) * ty.dtype.bytes()))
        };
        indices(&evaluate_sizes(&ty.sizes, self.bindings)?).map(locate).collect()
    }

    fn load(&self, tensor: trace::Tensor) -> Result<Tensor, RunError> {
        let (ty, storage) = (&self.trace.tensors[tensor].ty, &self.storages[self.storage_of[tensor]]);
        let mut elements = Vec::new();
        for (_, bytes) in self.elements(tensor)? {
            let bytes = storage.get(bytes).ok_or_else(|| outside(tensor))?;
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            elements.push(Element::from_bits(ty.dtype, bits));
        }
        Ok(Tensor { dtype: ty.dtype, sizes: evaluate_sizes(&ty.sizes, self.bindings)?, elements })
    }

    fn load_all(&self, tensors: &[trace::Tensor]) -> Result<Vec<Tensor>, RunError> {
        tensors.iter().map(|&tensor| self.load(tensor)).collect()
    }

    /// Broadcasts and converts `source`, as `copy_` does.
    fn store(&mut self, target: trace::Tensor, source: &Tensor) -> Result<(), RunError> {
        let dtype = self.trace.tensors[target].ty.dtype;
        ensure!(!dtype.is_foreign(), "{target} has a dtype that only the host knows");
        for (index, bytes) in self.elements(target)? {
            let element = source.get_broadcast(&index).ok_or_else(|| outside(target))?;
            let bits = if element.dtype == dtype { element.bits } else { element.cast(dtype).bits };
            let bytes = self.storages[self.storage_of[target]].get_mut(bytes).ok_or_else(|| outside(target))?;
            bytes.copy_from_slice(&bits.to_le_bytes()[..dtype.bytes()]);
        }
        Ok(())
    }
}

fn outside(tensor: trace::Tensor) -> RunError {
    BrokenIr(format!("{tensor} reaches outside its storage or its source")).into()
}
