//! What a call's lowering shows when it is tried in a scratch graph: its types, its effect and its cost.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::prim::{self, Builder, Prim};
use firesteel_ir::{
    Arg, BrokenIr, Call, CompileError, DType, Effect, OpId, Outcome, Region, SourceLoc, TensorType, contiguous_strides,
    ensure,
};

use crate::args::{Args, Slots, may_match, require};
use crate::entry::{Kind, Layout};
use crate::families::images::{image, is_channels_last};
use crate::lower::lower_natively;
use crate::site::Known;
use crate::table::find;

/// What running a node takes. Instructions are counted for each element, in the unit of `ElementOp::cost`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// Only changes how its operand is indexed.
    View,
    /// Runs inside its consumers' kernels.
    Fusible { instructions: u32 },
    /// Runs in one kernel with the producers and consumers that have the same rows.
    Reduction { instructions: u32 },
    /// Runs on its own and writes its results to memory: a library call, or a scatter of ours.
    Library,
}

/// A call lowered on its own.
struct Trial {
    builder: Builder,
    results: Slots<prim::Value>,
}

impl Trial {
    fn run(op: OpId, args: &[Arg<TensorType>], known: Known) -> Option<Self> {
        let mut builder = Builder::default();
        let args: Vec<_> = args.iter().map(|arg| arg.map(&mut |ty| builder.input(ty.clone()))).collect();
        let results = lower_natively(&mut builder, op, &args, known)?;
        Some(Self { builder, results })
    }

    fn of_node(graph: &Graph, node: NodeId) -> Option<Self> {
        Self::of_call(graph, &graph.nodes[node].call, &graph.result_types(node))
    }

    fn of_call(graph: &Graph, call: &Call<Value>, results: &[Outcome<TensorType>]) -> Option<Self> {
        let known = Known { results: Some(results), writes: !call.writes.is_empty(), ..Known::default() };
        Self::run(call.op, &types_of(&call.args, |&value| graph.ty(value).clone()), known)
    }

    /// The types of its operands and its results.
    fn ends(&self) -> impl Iterator<Item = &TensorType> {
        self.builder.graph().inputs.iter().chain(self.results.iter().flatten()).map(|&value| self.builder.ty(value))
    }

    /// For each element of its largest operand or result. Overlapping windows do their work several times for each.
    fn instructions(&self) -> u32 {
        const WALKING_AGAIN: u32 = 8;
        let largest = self.ends().fold(1, |largest, ty| ty.numel().hint().max(largest));
        let times = |ty: &TensorType| (ty.numel().hint() / largest).clamp(1, 1 << 10) as u32;
        let cost = |node: &prim::Node| match node.prim {
            Prim::Map(op, _) => op.cost() * times(&node.ty),
            Prim::Reduce { source, .. } => WALKING_AGAIN * (times(self.builder.ty(source)) - 1),
            _ => 0,
        };
        self.builder.graph().nodes.values().map(cost).fold(0, u32::saturating_add)
    }

    /// Whether it has a reduction, or one written out, which computes with more dimensions than it is given.
    fn folds(&self) -> bool {
        let rank = self.ends().map(TensorType::rank).max().unwrap_or(0);
        let results = self.results.iter().flatten().map(|&value| self.builder.ty(value).numel().hint()).max();
        self.builder.graph().nodes.values().any(|node| match node.prim {
            Prim::Map(..) => node.ty.rank() > rank && Some(node.ty.numel().hint()) > results,
            _ => matches!(node.prim, Prim::Reduce { .. }),
        })
    }

    fn prims(&self) -> impl Iterator<Item = &Prim> {
        self.builder.graph().nodes.values().map(|node| &node.prim)
    }
}

pub(crate) fn types_of<T>(args: &[Arg<T>], mut type_of: impl FnMut(&T) -> TensorType) -> Vec<Arg<TensorType>> {
    args.iter().map(|arg| arg.map(&mut type_of)).collect()
}

/// The types that the operator states for its results, if it does.
fn stated_types(op: OpId, args: &[Arg<TensorType>]) -> Option<Slots<TensorType>> {
    let rule = find(op)?.types.as_ref()?;
    let mut types = Arg::tensors(args).into_iter();
    rule(&Args(args.iter().map(|arg| arg.map(&mut |_| types.next().expect("one for each operand"))).collect()))
}

/// The types of a call's results, with the strides that eager gives them.
pub(crate) fn infer(op: OpId, args: &[Arg<TensorType>]) -> Option<Slots<TensorType>> {
    let operator = find(op)?;
    if let Some(types) = stated_types(op, args) {
        return Some(types);
    }
    let stand_in = if operator.any_dtype { StandIn::choose(args) } else { None };
    let trial = match &stand_in {
        Some(stand_in) => Trial::run(op, &stand_in.apply(args), Known::default())?,
        None => Trial::run(op, args, Known::default())?,
    };
    let type_of = |value: prim::Value| {
        let ty = trial.builder.ty(value);
        let ty = ty.with_dtype(stand_in.as_ref().map_or(ty.dtype, |stand_in| stand_in.undo(ty.dtype)));
        match (&operator.kind, operator.layout) {
            (Kind::View | Kind::Identity, _) => ty,
            (_, Layout::Followed) => ty.densified(),
            (_, Layout::Contiguous) => TensorType { strides: contiguous_strides(&ty.sizes), ..ty },
            (_, Layout::Suggested) => image(&ty, is_channels_last(&ty)),
        }
    };
    Some(trial.results.iter().map(|result| result.map(type_of)).collect())
}

/// A native dtype that takes the place of a foreign one while a lowering is run for its types.
struct StandIn {
    foreign: DType,
    native: DType,
}

impl StandIn {
    fn choose(args: &[Arg<TensorType>]) -> Option<Self> {
        let named = args.iter().filter_map(|arg| if let Arg::DType(dtype) = arg { Some(*dtype) } else { None });
        let operands = Arg::tensors(args);
        let dtypes: Vec<DType> = operands.iter().map(|ty| ty.dtype).chain(named).collect();
        let foreign = *dtypes.iter().find(|dtype| dtype.is_foreign())?;
        // The stand-in would promote as a real number does.
        let mut others = operands.iter().map(|ty| ty.dtype).filter(|&dtype| dtype != foreign);
        require(operands.len() == 1 || !others.any(|dtype| dtype.is_float() || dtype.is_foreign()))?;
        let native = [DType::F64, DType::F32].into_iter().find(|dtype| !dtypes.contains(dtype))?;
        Some(Self { foreign, native })
    }

    fn apply(&self, args: &[Arg<TensorType>]) -> Vec<Arg<TensorType>> {
        let swap = |dtype: DType| if dtype == self.foreign { self.native } else { dtype };
        let swap_arg = |arg: &Arg<TensorType>| match arg {
            Arg::DType(dtype) => Arg::DType(swap(*dtype)),
            _ => arg.map(&mut |ty| ty.with_dtype(swap(ty.dtype))),
        };
        args.iter().map(swap_arg).collect()
    }

    fn undo(&self, dtype: DType) -> DType {
        if dtype == self.native { self.foreign } else { dtype }
    }
}

/// Appends a pure call of `op`, and returns its results. Trailing default arguments may be left out.
pub fn emit(
    graph: &mut Graph,
    op: OpId,
    args: Vec<Arg<Value>>,
    loc: SourceLoc,
) -> Result<Vec<Option<Value>>, CompileError> {
    let types = types_of(&args, |&value| graph.ty(value).clone());
    let Some(results) = infer(op, &types) else {
        let operands: Vec<String> = Arg::tensors(&types).iter().map(ToString::to_string).collect();
        let message = format!("firesteel has no type rule for {op} on ({})", operands.join(", "));
        return Err(CompileError::Unsupported { message, loc });
    };
    let node = graph.push(Call::new(op, args, loc), outcomes(results));
    Ok(graph.nodes[node].call.results.iter().map(|result| result.tensor().copied()).collect())
}

pub(crate) fn outcomes(types: Slots<TensorType>) -> Vec<Outcome<TensorType>> {
    types.into_iter().map(|ty| ty.map_or(Outcome::Absent, Outcome::Tensor)).collect()
}

/// Whether a recorded call may raise: [`Effect::Pure`] or [`Effect::Checked`]. Ordering is the recorder's to decide.
pub fn effect<T>(call: &Call<T>, type_of: impl Fn(&T) -> TensorType) -> Effect {
    let Some(operator) = find(call.op) else { return Effect::Checked };
    let args = types_of(&call.args, &type_of);
    let results: Vec<_> = call.results.iter().map(|result| result.map(&type_of)).collect();
    let recorded = Some(&results[..]).filter(|results| !results.is_empty());
    let known = Known { results: recorded, writes: !call.writes.is_empty(), checked: true, ..Known::default() };
    let safe = match Trial::run(call.op, &args, known) {
        Some(trial) => !trial.prims().any(|prim| matches!(prim, Prim::Check { .. })),
        None => matches!(operator.kind, Kind::View | Kind::Library) || stated_types(call.op, &args).is_some(),
    };
    if safe { Effect::Pure } else { Effect::Checked }
}

/// Whether the table lowers the node.
pub fn is_native(graph: &Graph, node: NodeId) -> bool {
    Trial::of_node(graph, node).is_some()
}

/// Whether a call on values of `graph` would become primitives, if it were added with these results.
pub fn lowers_natively(graph: &Graph, call: &Call<Value>, results: &[Outcome<TensorType>]) -> bool {
    Trial::of_call(graph, call, results).is_some()
}

/// Whether the node has one result, each element of which follows from those of its operands in the same place, at
/// any sizes. It is tried on small matrices, so that no size of 1 can hide a reduction or a move.
pub fn is_elementwise(graph: &Graph, node: NodeId) -> bool {
    let call = &graph.nodes[node].call;
    let [Outcome::Tensor(result)] = call.results[..] else { return false };
    let sizes = prim::broadcast_sizes(call.operands().into_iter().map(|&operand| &graph.ty(operand).sizes[..]));
    let small = |&value: &Value| match graph.ty(value) {
        ty if ty.rank() == 0 || ty.opaque => ty.clone(),
        ty => TensorType::contiguous(ty.dtype, ty.device, vec![2.into(), 3.into()]),
    };
    let results = [Outcome::Tensor(small(&result))];
    let known = Known { results: Some(&results), writes: !call.writes.is_empty(), ..Known::default() };
    let stays_in_place = |prim: &Prim| {
        matches!(
            prim,
            Prim::Input
                | Prim::Const(_)
                | Prim::Scalar(_)
                | Prim::HostScalar(_)
                | Prim::Map(..)
                | Prim::Copy(_)
                | Prim::Complex(_)
                | Prim::Part(..)
        )
    };
    sizes == graph.ty(result).sizes
        && Trial::run(call.op, &types_of(&call.args, small), known).is_some_and(|it| it.prims().all(stays_in_place))
}

pub fn cost(graph: &Graph, node: NodeId) -> Cost {
    let Some(trial) = Trial::of_node(graph, node) else { return Cost::Library };
    if find(graph.nodes[node].call.op).is_some_and(|operator| matches!(operator.kind, Kind::View | Kind::Identity)) {
        return Cost::View;
    }
    let instructions = trial.instructions();
    if trial.prims().any(|prim| matches!(prim, Prim::Update { .. })) {
        Cost::Library
    } else if trial.folds() {
        Cost::Reduction { instructions }
    } else {
        Cost::Fusible { instructions }
    }
}

/// Checks the graph's structure, and that each first result has the device, rank and constant sizes that its operator
/// gives. Its dtype must agree too, unless PyTorch's default dtype, or its rules for a foreign one, may have chosen it.
pub fn verify(graph: &Graph) -> Result<(), BrokenIr> {
    graph.verify()?;
    Region::distinct(graph.nodes.values().map(|node| &node.call)).try_for_each(|region| verify(region.get()?))?;
    for (id, node) in &graph.nodes {
        if let Some(derivative) = &node.derivative {
            verify(&derivative.body)?;
        }
        let args = types_of(&node.call.args, |&value| graph.ty(value).clone());
        let inferred = infer(node.call.op, &args).and_then(|types| types.into_iter().next().flatten());
        let Some((inferred, &result)) = inferred.zip(node.call.results.first().and_then(Outcome::tensor)) else {
            continue;
        };
        let ty = graph.ty(result);
        let is_foreign = Arg::tensors(&args).iter().any(|ty| ty.dtype.is_foreign());
        let agrees = (inferred.dtype == ty.dtype || is_foreign)
            && inferred.device == ty.device
            && may_match(&inferred.sizes, &ty.sizes);
        ensure!(agrees || is_native(graph, id), "{result} is a {ty}, but {} gives a {inferred}", node.call.op);
    }
    Ok(())
}
