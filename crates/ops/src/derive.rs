//! Applies an operator's derivative rules to a node.
//!
//! A rule uses the value of an operand or a result only where eager saves it, and takes sizes from types. So the
//! uses that a derivative adds to the graph tell which tensors eager's backward would need.

use std::ops::Deref;

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Arg, Call, CompileError, ErrorKind, OpId, Outcome, SourceLoc, TensorType};

use crate::args::{Args, Typed};
use crate::infer::{infer, outcomes, types_of};
use crate::table::{Kind, Operator, Slots, find};
use crate::var::{Emitter, Var};

/// What a derivative rule is given: the arguments and results of a call, and the gradients of those results.
pub(crate) struct Backward<'a> {
    args: Args<Var<'a>>,
    results: Slots<Var<'a>>,
    tangents: Slots<Var<'a>>,
    /// For each argument, its position among the operands; or that of each item, if it is a list.
    operands: Vec<Slots<usize>>,
    wanted: &'a [bool],
}

impl<'a> Deref for Backward<'a> {
    type Target = Args<Var<'a>>;
    fn deref(&self) -> &Self::Target {
        &self.args
    }
}

impl<'a> Backward<'a> {
    pub fn result(&self, at: usize) -> Option<Var<'a>> {
        self.results.get(at).copied().flatten()
    }

    pub fn tangent(&self, at: usize) -> Option<Var<'a>> {
        self.tangents.get(at).copied().flatten()
    }

    /// The gradient of every result, with zeros for those that get none.
    pub fn tangents_or_zeros(&self) -> Option<Vec<Var<'a>>> {
        (0..self.results.len()).map(|at| self.tangent(at).or_else(|| Some(self.result(at)?.zeros()))).collect()
    }

    fn slots(&self, arg: usize) -> &[Option<usize>] {
        self.operands.get(arg).map_or(&[None], Vec::as_slice)
    }

    fn is_wanted(&self, operand: usize) -> bool {
        self.wanted.get(operand) == Some(&true)
    }

    /// Whether a gradient is wanted for an argument, or for any item of it.
    pub fn wants(&self, arg: usize) -> bool {
        self.slots(arg).iter().flatten().any(|&operand| self.is_wanted(operand))
    }

    /// The `output_mask` of a backward operator that differentiates `args`.
    pub fn mask(&self, args: &[usize]) -> Vec<bool> {
        args.iter().map(|&arg| self.wants(arg)).collect()
    }

    /// `g` times the coefficient at `arg`, which is 1 by default.
    pub fn scaled(&self, g: Var<'a>, arg: usize) -> Var<'a> {
        if self.is_one(arg) { g } else { g * self.arg(arg) }
    }

    fn gradients(&self, operator: &Operator) -> Option<Slots<Value>> {
        let covered = |arg: usize| operator.gradients.iter().any(|(args, _)| args.contains(&arg));
        if (0..self.operands.len()).any(|arg| self.wants(arg) && !covered(arg)) {
            return None;
        }
        let tensors = Arg::tensors(&self.args.0);
        let mut gradients = vec![None; tensors.len()];
        for (args, rule) in operator.gradients.iter().filter(|(args, _)| args.iter().any(|&arg| self.wants(arg))) {
            for (&slot, gradient) in args.iter().flat_map(|&arg| self.slots(arg)).zip(rule(self)?) {
                if let Some((operand, gradient)) = slot.filter(|&operand| self.is_wanted(operand)).zip(gradient) {
                    gradients[operand] = Some(gradient.conformed(&tensors[operand].ty()).value);
                }
            }
        }
        Some(gradients)
    }
}

/// Appends the gradients of a node's `wanted` operands, given `tangents` for its results, and returns one slot for
/// each operand. A gradient has its operand's sizes, dtype and device. A recorded derivative is not looked at.
pub fn vjp(
    graph: &mut Graph,
    node: NodeId,
    tangents: &[Option<Value>],
    wanted: &[bool],
) -> Result<Vec<Option<Value>>, CompileError> {
    let call = graph.nodes[node].call.clone();
    if tangents.iter().all(Option::is_none) || !wanted.contains(&true) {
        return Ok(vec![None; call.operands().len()]);
    }
    let gradients = Emitter::run(graph, &call.loc, |emitter| {
        find(call.op).and_then(|operator| backward(emitter, &call, tangents, wanted).gradients(operator))
    })?;
    let message = || format!("firesteel has no derivative for this call of {}", call.op);
    gradients.ok_or_else(|| CompileError::Unsupported { message: message(), loc: call.loc.clone() })
}

/// Sums and converts a gradient to the sizes and dtype of its operand, as eager's engine does after every node.
pub fn conform_gradient(
    graph: &mut Graph,
    gradient: Value,
    operand: &TensorType,
    loc: &SourceLoc,
) -> Result<Value, CompileError> {
    let ty = graph.ty(gradient);
    if ty.rank() < operand.rank() {
        let message = format!("invalid gradient: got {ty} but expected a shape compatible with {operand}");
        return Err(CompileError::Refused { kind: ErrorKind::Runtime, message, loc: loc.clone() });
    }
    if ty.opaque {
        return Ok(gradient);
    }
    Emitter::run(graph, loc, |emitter| Var { emitter, value: gradient }.conformed(operand).value)
}

fn backward<'a>(
    emitter: &'a Emitter,
    call: &Call<Value>,
    tangents: &[Option<Value>],
    wanted: &'a [bool],
) -> Backward<'a> {
    let var = |&value: &Value| Var { emitter, value };
    let mut positions = 0..;
    let mut slots = |arg: &Arg<Value>| {
        let mut slots = Vec::new();
        arg.for_each_leaf(&mut |leaf| slots.push(if let Arg::Tensor(_) = leaf { positions.next() } else { None }));
        slots
    };
    Backward {
        args: Args(call.args.iter().map(|arg| arg.map(&mut &var)).collect()),
        results: call.results.iter().map(|result| result.tensor().map(var)).collect(),
        tangents: tangents.iter().map(|tangent| tangent.as_ref().map(var)).collect(),
        operands: call.args.iter().map(&mut slots).collect(),
        wanted,
    }
}

/// Whether [`vjp`] gives eager's gradients for such a call, whichever gradients arrive and whichever are wanted.
pub fn has_derivative<T>(op: OpId, args: &[Arg<T>], type_of: impl Fn(&T) -> TensorType) -> bool {
    let Some(operator) = find(op).filter(|operator| !operator.gradients.is_empty() && !operator.differs_from_eager)
    else {
        return false;
    };
    let args = types_of(args, type_of);
    let types = Arg::tensors(&args);
    let moves_only = matches!(operator.kind, Kind::View | Kind::Identity);
    if types.iter().any(|ty| ty.opaque || ty.dtype.is_foreign() && !moves_only) {
        return false;
    }
    if operator.kind == Kind::Library {
        return true;
    }
    let Some(results) = infer(op, &args) else { return false };
    if !moves_only && results.iter().flatten().any(|ty| ty.dtype.is_foreign()) {
        return false;
    }
    let differentiable = |ty: &TensorType| ty.dtype.is_float() || ty.dtype.is_foreign();
    let mut graph = Graph::default();
    let args = args.iter().map(|arg| arg.map(&mut |ty| graph.add_input(ty.clone(), false))).collect();
    let results = outcomes(results);
    let mut tangent = |result: &Outcome<TensorType>| {
        result.tensor().filter(|ty| differentiable(ty)).map(|ty| graph.add_input(ty.clone(), false))
    };
    let tangents: Slots<Value> = results.iter().map(&mut tangent).collect();
    let node = graph.push(Call::new(op, args, SourceLoc::default()), results);
    let wanted: Vec<bool> = types.into_iter().map(differentiable).collect();
    tangents.iter().any(Option::is_some) && vjp(&mut graph, node, &tangents, &wanted).is_ok()
}
