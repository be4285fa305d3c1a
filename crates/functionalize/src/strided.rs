//! `as_strided` and its two pure forms, whose results depend on the storage behind their first operand.

use std::sync::Arc;

use firesteel_ir::graph::{Derivative, DerivativeInput, Graph, Value};
use firesteel_ir::trace::Tensor;
use firesteel_ir::{Arg, Call, CompileError, builtin};

use crate::memory::Memory;
use crate::{checks, geometry, unsupported};

/// The elements of `window`, which `as_strided` takes from the storage of `parent`.
pub fn read(memory: &mut Memory, window: Tensor, parent: Tensor, flows: bool) -> Result<Value, CompileError> {
    let aliases = memory.aliases;
    check_bounds(memory, window)?;
    // The gradient of an in-place operator goes straight to the base, even for elements that the parent lacks.
    let skips_parent = aliases.rebased.contains(window) || geometry::copies(&aliases[parent].info.ty).is_none();
    memory.read_by_geometry(window, flows.then_some(if skips_parent { aliases[parent].base } else { parent }))
}

/// The result of a pure form, before it is laid out. A recorded derivative takes the place of the flow of gradients.
pub fn compute(
    memory: &mut Memory,
    call: &Call<Tensor>,
    window: Tensor,
    flows: bool,
    derivative: Option<Derivative<Graph>>,
) -> Result<Value, CompileError> {
    let tensors: Vec<Tensor> = call.operands().into_iter().copied().collect();
    let operands = tensors.iter().map(|&tensor| memory.read(tensor)).collect::<Result<Vec<_>, _>>()?;
    // A formula is recorded on an operand without its offset, which only that of the scatter can do without.
    let derivative = derivative.filter(|_| operands.len() > 1);
    let (parent, own_flow) = (tensors[0], flows && derivative.is_none());
    let value = match operands.get(1) {
        None => read(memory, window, parent, own_flow)?,
        Some(_) if memory.aliases[parent].overlaps => {
            return Err(unsupported("as_strided_scatter into a tensor that overlaps itself", &call.loc));
        }
        Some(&source) => {
            check_bounds(memory, window)?;
            checks::check_target(&memory.emit, &memory.aliases[window].info)?;
            let storage = memory.storage_for(window, own_flow.then_some(parent))?;
            let storage = memory.scatter(storage, window, source, own_flow)?;
            memory.window(storage, parent, own_flow)?
        }
    };
    let Some(mut derivative) = derivative else { return Ok(value) };
    // In `firesteel.custom`, the value comes before the operands.
    derivative.gradients.iter_mut().for_each(|at| *at += 1);
    for input in &mut derivative.inputs {
        if let DerivativeInput::Operand(at) = input {
            *at += 1;
        }
    }
    let lists = [vec![value], operands].map(|values| Arg::List(values.into_iter().map(Arg::Tensor).collect()));
    let (emit, custom) = (&mut memory.emit, Call::new(builtin::custom, lists.into(), call.loc.clone()));
    let (node, ty) = (emit.graph.nodes.next_key(), emit.graph.ty(value).clone());
    let value = emit.call(custom, ty, flows);
    emit.graph.nodes[node].derivative = Some(Arc::new(derivative));
    Ok(value)
}

/// Makes sure that `window` lies in memory that the graph knows.
fn check_bounds(memory: &mut Memory, window: Tensor) -> Result<(), CompileError> {
    let (aliases, emit) = (memory.aliases, &mut memory.emit);
    let (place, root) = (&aliases[window], &aliases[aliases[window].root]);
    let inside = checks::lies_within(&place.info, &root.info);
    if root.argument.is_none() || aliases.wholes.contains(place.root) {
        return checks::require(emit, inside, "setStorage: a strided view is out of bounds for its storage".into());
    }
    if inside == true.into() && root.info.ty.is_dense() {
        return Ok(());
    }
    Err(unsupported("a strided view that may reach outside the elements of an argument", &emit.loc))
}
