//! Finds each tensor's storage, family and version counter, and the way from the storage's root to it.

use std::ops::Index;

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_ir::graph::Value;
use firesteel_ir::trace::{Statement, Tensor, TensorInfo, Trace};
use firesteel_ir::{Arg, Call, CompileError, Scalar, Size, TensorType, aten};
use firesteel_ops::{Aliasing, facts};

use crate::inverse::Inverse;
use crate::{geometry, unsupported};

/// The longest chain of steps that a read or a write follows. A tensor beyond it is addressed by its geometry.
const MOST_STEPS: usize = 16;
/// Each scatter of a nest copies its whole parent, forward for a write and backward for a read. So a part of a part is
/// written by its geometry, and one nested deeper than this is read so too.
const MOST_NESTED_READS: usize = 3;

pub struct Aliases<'t> {
    /// The trace's tensors, and made-up ones: windows, and the roots of results that do not fill their storage.
    places: PrimaryMap<Tensor, Place<'t>>,
    /// How often each tensor is an operand, a source, a target or visible.
    uses: SecondaryMap<Tensor, u32>,
    /// The tensors that the program returns or leaves in an argument.
    pub escaping: Vec<Tensor>,
    /// The arguments that stand for a whole storage.
    pub wholes: EntitySet<Tensor>,
    /// These three hold roots: of storages that the caller can reach, that are written, and that `as_strided` sees.
    pub reachable: EntitySet<Tensor>,
    pub written: EntitySet<Tensor>,
    pub strided: EntitySet<Tensor>,
    /// The results of `as_strided` that autograd sees a write through.
    pub rebased: EntitySet<Tensor>,
}

#[derive(Clone)]
pub struct Place<'t> {
    pub info: TensorInfo,
    pub root: Tensor,
    pub base: Tensor,
    pub counter: Tensor,
    /// Its first position among the arguments.
    pub argument: Option<usize>,
    pub view: Option<View<'t>>,
    /// The call that it is a fresh result of.
    pub producer: Option<&'t Call<Tensor>>,
    /// For a result of `as_strided_copy` or `as_strided_scatter`: a made-up tensor with the geometry that it names.
    pub window: Option<Tensor>,
    /// Whether two of its elements may be one in memory.
    pub overlaps: bool,
    /// Whether a lazy conjugation or negation lies between it and the memory.
    pub signed: bool,
    /// Whether it is, or is a view of, an argument whose base is another argument.
    pub via_member: bool,
    /// The nearest split that it lies within a piece of, as (first piece, its own piece).
    piece: Option<(Tensor, Tensor)>,
    /// The nearest result of `as_strided` on the way to it.
    pub strided: Option<Tensor>,
    steps: usize,
    /// How many steps on the way to it took a part. `None` if its geometry cannot stand in for those steps.
    parts: Option<usize>,
}

#[derive(Clone)]
pub struct View<'t> {
    pub parent: Tensor,
    pub call: &'t Call<Tensor>,
    /// A position among the call's results.
    pub result: usize,
    pub kind: ViewKind,
    pub grad_enabled: bool,
    /// Whether a read takes this step. If not, it goes by the tensor's geometry.
    pub replayed: bool,
    /// Present if a write can take this step.
    pub inverse: Option<Inverse>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ViewKind {
    Ordinary,
    /// Shares the parent's version counter and passes no gradient.
    Detached,
    /// Passes no gradient and has a version counter of its own, as `.data` does.
    Data,
    /// Shares the parent's memory, while autograd takes it for a fresh result.
    Unsafe,
}

impl View<'_> {
    /// Whether its elements are chosen from the storage rather than from the parent.
    pub fn is_strided(&self) -> bool {
        self.call.op == aten::as_strided
    }

    pub fn passes_gradient(&self) -> bool {
        self.grad_enabled && !matches!(self.kind, ViewKind::Detached | ViewKind::Data)
    }

    /// Its call as the pure graph spells it, where there are no version counters.
    pub fn pure_call(&self, operand: Value) -> Call<Value> {
        let call = self.call.with_operands(|_| operand);
        if self.kind == ViewKind::Data { Call { op: aten::detach, ..call } } else { call }
    }
}

impl<'t> Aliases<'t> {
    pub fn of(trace: &'t Trace) -> Result<Self, CompileError> {
        let mut aliases = Self {
            places: trace.tensors.iter().map(|(tensor, info)| Place::alone(tensor, info.clone())).collect(),
            uses: SecondaryMap::new(),
            escaping: trace.escaping(),
            wholes: EntitySet::new(),
            reachable: EntitySet::new(),
            written: EntitySet::new(),
            strided: EntitySet::new(),
            rebased: EntitySet::new(),
        };
        aliases.add_arguments(trace);
        for statement in &trace.statements {
            statement.operands().into_iter().for_each(|tensor| aliases.uses[tensor] += 1);
            match statement {
                Statement::Compute { call, .. } => {
                    call.tensor_results().for_each(|&result| aliases.add_result(call, result))
                }
                Statement::View { call, grad_enabled } => aliases.add_views(trace, call, *grad_enabled)?,
                &Statement::Write { target, tracked, .. } => {
                    aliases.written.insert(aliases[target].root);
                    aliases.rebased.extend(aliases[target].strided.filter(|_| tracked));
                }
            }
        }
        for &tensor in &aliases.escaping {
            aliases.uses[tensor] += 1;
            aliases.reachable.insert(aliases.places[tensor].root);
        }
        Ok(aliases)
    }

    /// Whether `tensor` is a fresh result with one use.
    pub fn is_temporary(&self, tensor: Tensor) -> bool {
        self[tensor].producer.is_some() && self.uses[tensor] == 1
    }

    /// Whether the two lie in different pieces of one split.
    pub fn are_apart(&self, a: Tensor, b: Tensor) -> bool {
        self[a].piece.zip(self[b].piece).is_some_and(|(a, b)| a.0 == b.0 && a.1 != b.1)
    }

    /// Whether `tensor` comes from `.data`, and the caller can write to its memory without moving its version.
    pub fn is_unguarded(&self, tensor: Tensor) -> bool {
        let is_data = self[self[tensor].counter].view.as_ref().is_some_and(|view| view.kind == ViewKind::Data);
        is_data && self.reachable.contains(self[tensor].root)
    }

    /// Whether `tensor` has each element of its storage exactly once, provably.
    pub fn fills_storage(&self, tensor: Tensor) -> bool {
        let (own, root) = (&self[tensor].info, &self[self[tensor].root].info);
        !own.ty.opaque
            && !root.ty.opaque
            && own.ty.is_dense()
            && geometry::byte_range(own) == geometry::byte_range(root)
    }

    fn add_arguments(&mut self, trace: &Trace) {
        for shared in &trace.shared {
            self.wholes.insert(shared.whole);
            shared.members.iter().for_each(|&member| self.places[member].move_into(shared.whole));
            for &(member, base) in &shared.bases {
                (self.places[member].base, self.places[member].counter) = (base, base);
                self.places[member].via_member = true;
            }
        }
        for (position, argument) in trace.arguments.iter().enumerate() {
            if let &Arg::Tensor(tensor) = argument {
                self.places[tensor].argument.get_or_insert(position);
                self.reachable.insert(self.places[tensor].root);
            }
        }
    }

    fn add_result(&mut self, call: &'t Call<Tensor>, result: Tensor) {
        self.places[result].producer = Some(call);
        if let Some((operand, info)) = window_of(call, self) {
            let Place { root, signed, .. } = self[operand];
            let window = Place { root, signed, ..Place::alone(self.places.next_key(), info) };
            self.places[result].window = Some(self.places.push(window));
            self.strided.insert(root);
        }
        let Place { info: info @ TensorInfo { ty, offset, .. }, overlaps, .. } = &self.places[result];
        if ty.opaque || *overlaps || (*offset == 0 && geometry::is_dense(ty)) {
            return;
        }
        let ty = TensorType::contiguous(ty.dtype, ty.device, vec![offset + geometry::span(ty)]);
        let storage = TensorInfo { ty, offset: 0.into(), requires_grad: info.requires_grad };
        let root = self.places.push(Place::alone(self.places.next_key(), storage));
        self.places[result].move_into(root);
    }

    fn add_views(&mut self, trace: &Trace, call: &'t Call<Tensor>, grad_enabled: bool) -> Result<(), CompileError> {
        let [&parent] = call.operands()[..] else {
            return Err(unsupported(&format!("{}, a view that depends on a second tensor", call.op), &call.loc));
        };
        let from = self[parent].clone();
        let kind = match facts(call.op).aliasing {
            Aliasing::Detached => ViewKind::Detached,
            Aliasing::Data => ViewKind::Data,
            Aliasing::Unsafe => ViewKind::Unsafe,
            Aliasing::View | Aliasing::Fresh => ViewKind::Ordinary,
        };
        let is_sign = matches!(call.op, aten::_conj | aten::_neg_view);
        let mut inverses = Inverse::of_results(trace, call, &from.info.ty).unwrap_or_default().into_iter();
        let first_piece = call.tensor_results().next().copied().filter(|_| call.results.len() > 1 && !from.overlaps);
        for (result, &tensor) in call.results.iter().enumerate().filter_map(|(at, r)| Some((at, r.tensor()?))) {
            let mut view = View { parent, call, result, kind, grad_enabled, replayed: false, inverse: inverses.next() };
            // Replaying a call with n results for each of them would take quadratic time.
            let has_own_step = call.results.len() == 1 || view.inverse.is_some();
            let place = &mut self.places[tensor];
            let is_part =
                matches!(view.inverse, Some(Inverse::Part { .. })) && place.info.ty.sizes != from.info.ty.sizes;
            let is_plain = view.inverse.is_some() && !is_sign && place.info.ty.dtype == from.info.ty.dtype;
            let is_plain = is_plain && has_known_offset(&place.info, &from.info, call);
            place.parts = from.parts.filter(|_| is_plain).map(|parts| parts + usize::from(is_part));
            let is_near = from.steps < MOST_STEPS && place.parts <= Some(MOST_NESTED_READS);
            view.replayed = has_own_step && is_near && !view.is_strided();
            view.inverse = view.inverse.filter(|_| view.replayed && !from.overlaps);
            place.root = from.root;
            place.base = if kind == ViewKind::Ordinary && grad_enabled { from.base } else { tensor };
            place.counter = if matches!(kind, ViewKind::Unsafe | ViewKind::Data) { tensor } else { from.counter };
            place.via_member = from.via_member;
            place.signed = from.signed || is_sign;
            place.steps = if view.replayed { from.steps + 1 } else { 0 };
            place.piece = first_piece.map(|first| (first, tensor)).or(from.piece).filter(|_| !view.is_strided());
            place.strided = view.is_strided().then_some(tensor).or(from.strided);
            if view.is_strided() {
                self.strided.insert(from.root);
            }
            place.view = Some(view);
        }
        Ok(())
    }
}

/// If `call` is a pure form of `as_strided`: its first operand, and the part of that one's storage that the call names.
fn window_of(call: &Call<Tensor>, aliases: &Aliases) -> Option<(Tensor, TensorInfo)> {
    let (operand, sizes, strides, offset) = match (call.op, &call.args[..]) {
        (aten::as_strided_copy, [Arg::Tensor(operand), sizes, strides, offset])
        | (aten::as_strided_scatter, [Arg::Tensor(operand), Arg::Tensor(_), sizes, strides, offset]) => {
            (*operand, sizes, strides, offset)
        }
        _ => return None,
    };
    let size = |arg: &Arg<Tensor>| if let Arg::Scalar(Scalar::Int(size)) = arg { Some(size.clone()) } else { None };
    let list = |arg: &Arg<Tensor>| if let Arg::List(items) = arg { items.iter().map(size).collect() } else { None };
    let (sizes, strides, info): (Vec<Size>, Vec<Size>, _) = (list(sizes)?, list(strides)?, &aliases[operand].info);
    let ty = (sizes.len() == strides.len()).then(|| TensorType { sizes, strides, ..info.ty.clone() })?;
    Some((operand, TensorInfo { ty, offset: size(offset).unwrap_or(info.offset.clone()), requires_grad: false }))
}

/// Whether a view's offset follows from its parent and its call. One cut at an index from data may get a new symbol.
fn has_known_offset(view: &TensorInfo, parent: &TensorInfo, call: &Call<Tensor>) -> bool {
    let (mut used, mut known) = (Vec::new(), Vec::new());
    view.offset.collect_symbols(&mut used);
    if !used.is_empty() {
        parent.ty.collect_symbols(&mut known);
        parent.offset.collect_symbols(&mut known);
        call.collect_symbols(&mut known);
    }
    used.iter().all(|symbol| known.contains(symbol))
}

impl Place<'_> {
    /// The parent that a write goes to next, and how. Without one, it goes to the root by geometry.
    pub fn step_back(&self) -> Option<(Tensor, &Inverse)> {
        let view = self.view.as_ref().filter(|_| self.parts <= Some(1))?;
        Some((view.parent, view.inverse.as_ref()?))
    }

    fn move_into(&mut self, root: Tensor) {
        (self.root, self.parts) = (root, None);
    }

    fn alone(tensor: Tensor, info: TensorInfo) -> Self {
        Self {
            overlaps: geometry::may_overlap_itself(&info.ty),
            parts: (!info.ty.opaque && geometry::is_dense(&info.ty) && info.ty.is_dense()).then_some(0),
            info,
            root: tensor,
            base: tensor,
            counter: tensor,
            argument: None,
            view: None,
            producer: None,
            window: None,
            signed: false,
            via_member: false,
            piece: None,
            strided: None,
            steps: 0,
        }
    }
}

impl<'t> Index<Tensor> for Aliases<'t> {
    type Output = Place<'t>;

    fn index(&self, tensor: Tensor) -> &Place<'t> {
        &self.places[tensor]
    }
}
