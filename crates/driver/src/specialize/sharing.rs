//! How the arguments of one call share memory, for a compile that depends on it.

use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use firesteel_ir::trace::{self, SharedStorage, Statement, TensorInfo, Trace};
use firesteel_ir::{Arg, CompileError, Size, SourceLoc, TensorType, aten};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Arguments, Tensor};

/// What a front end finds out about a tensor, for an exact compile.
pub struct Observed<'a> {
    /// Without its lazy signs.
    pub tensor: Tensor<'a>,
    pub signs: Signs,
    /// Equal for one object, and for one storage.
    pub id: usize,
    pub storage_id: usize,
    /// `None` for a view that autograd refuses.
    pub is_leaf: Option<bool>,
    /// Whether it is a view whose history autograd cannot derive from its base's.
    pub has_own_history: bool,
    /// The id of the tensor that autograd knows it to be a view of, and that tensor.
    pub base: Option<(usize, Tensor<'a>)>,
}

/// Whether a tensor is lazily conjugated, and whether it is lazily negated.
pub type Signs = (bool, bool);

/// An argument that a compile adds, which each call makes from the caller's argument at this position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// Its whole storage as one dimension.
    Storage(usize),
    Base(usize),
}

/// Equal for two calls if their tensors lie alike in their storages and are views of like bases.
#[derive(Clone, Debug, PartialEq)]
pub struct Sharing(Vec<Option<Placement>>);

#[derive(Clone, Debug, PartialEq)]
struct Placement {
    info: TensorInfo,
    signs: Signs,
    /// The position of the first argument in its storage.
    storage: usize,
    storage_bytes: usize,
    /// Whether another storage has its memory too, as when two come from one NumPy array.
    is_lent_twice: bool,
    is_leaf: Option<bool>,
    has_own_history: bool,
    base: Option<(Base, TensorInfo)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Base {
    Argument(usize),
    /// It is no argument, and its first view is at this position.
    Behind(usize),
}

impl Sharing {
    /// `args` has `None` for what is no tensor.
    pub fn of(args: &[Option<Observed<'_>>]) -> Self {
        let tensors = || args.iter().enumerate().filter_map(|(at, arg)| Some((at, arg.as_ref()?)));
        let mut objects: FxHashMap<_, _> = tensors().map(|(at, arg)| (arg.id, Base::Argument(at))).collect();
        let mut storages = FxHashMap::default();
        tensors().for_each(|(at, arg)| _ = storages.entry(arg.storage_id).or_insert((at, &arg.tensor)));
        let lent = lent_twice(storages.values().copied().collect());
        let mut placements = vec![None; args.len()];
        for (at, arg) in tensors() {
            let storage = storages[&arg.storage_id].0;
            let base = arg.base.as_ref();
            placements[at] = Some(Placement {
                info: info(&arg.tensor),
                signs: arg.signs,
                storage,
                storage_bytes: arg.tensor.storage.len(),
                is_lent_twice: lent.contains(&storage),
                is_leaf: arg.is_leaf,
                has_own_history: arg.has_own_history,
                base: base.map(|(id, base)| (*objects.entry(*id).or_insert(Base::Behind(at)), info(base))),
            });
        }
        Self(placements)
    }

    /// A quick test that rules out most other calls, before a front end asks for their histories.
    pub fn may_be_of(&self, args: &impl Arguments) -> bool {
        let lies_at = |tensor: Tensor<'_>, TensorInfo { ty, offset, .. }: &TensorInfo| {
            *offset == tensor.offset && ty.sizes.iter().eq(tensor.sizes)
        };
        let agrees = |(at, placement): (usize, &Option<Placement>)| {
            placement.as_ref().is_none_or(|it| args.tensor(at).is_some_and(|tensor| lies_at(tensor, &it.info)))
        };
        args.count() == self.0.len() && self.0.iter().enumerate().all(agrees)
    }

    /// Tells a trace of the storages whose layout matters, and puts the arguments that this takes before its own.
    ///
    /// The caller's arguments follow the trace's first `constants`.
    pub(crate) fn describe_in(&self, trace: &mut Trace, constants: usize) -> Result<Vec<Extra>, CompileError> {
        let uses = Uses::of(trace);
        let mut groups: BTreeMap<usize, Vec<Member<'_>>> = BTreeMap::new();
        for (at, (argument, placement)) in trace.arguments[constants..].iter().zip(&self.0).enumerate() {
            if let (&Arg::Tensor(tensor), Some(placement)) = (argument, placement) {
                groups.entry(placement.storage).or_default().push(Member { at, tensor, placement });
            }
        }
        let mut added = Vec::new();
        for group in groups.values() {
            if uses.depends_on_layout(group)? {
                let shared = share(group, &uses, &mut |extra, info| {
                    added.push((extra, trace.tensors.push(info)));
                    added[added.len() - 1].1
                });
                trace.shared.push(shared);
            }
        }
        trace.arguments.splice(..0, added.iter().map(|&(_, tensor)| Arg::Tensor(tensor)));
        trace.rebound.iter_mut().for_each(|(position, _)| *position += added.len());
        Ok(added.into_iter().map(|(extra, _)| extra).collect())
    }
}

/// One of the arguments in a storage.
struct Member<'a> {
    at: usize,
    tensor: trace::Tensor,
    placement: &'a Placement,
}

fn share(group: &[Member<'_>], uses: &Uses, add: &mut dyn FnMut(Extra, TensorInfo) -> trace::Tensor) -> SharedStorage {
    let target = group.iter().find(|member| uses.written.contains_key(&member.tensor));
    let Member { at, placement, .. } = *target.unwrap_or(&group[0]);
    let TensorType { dtype, device, .. } = placement.info.ty;
    let ty = TensorType::contiguous(dtype, device, vec![Size::from((placement.storage_bytes / dtype.bytes()) as i64)]);
    let whole = add(Extra::Storage(at), TensorInfo { ty, offset: Size::ZERO, requires_grad: false });
    let mut shared = SharedStorage { whole, members: group.iter().map(|it| it.tensor).collect(), bases: Vec::new() };
    let has_history =
        |member: &Member<'_>| member.placement.info.requires_grad || uses.tracked.contains(&member.tensor);
    if target.is_none() || !group.iter().any(has_history) {
        return shared;
    }
    let mut known: FxHashMap<_, _> = group.iter().map(|member| (Base::Argument(member.at), member.tensor)).collect();
    for member in group {
        let Some((base, info)) = &member.placement.base else { continue };
        let base = *known.entry(*base).or_insert_with(|| {
            let base = add(Extra::Base(member.at), info.clone());
            shared.members.push(base);
            base
        });
        shared.bases.push((member.tensor, base));
    }
    shared
}

/// What a trace does to the memory of its arguments and results.
#[derive(Default)]
struct Uses {
    /// With the place of the first write, among the statements and in the source.
    written: FxHashMap<trace::Tensor, (usize, SourceLoc)>,
    /// Those that are written under autograd.
    tracked: FxHashSet<trace::Tensor>,
    /// Those whose storage is reached by `as_strided`.
    restrided: FxHashSet<trace::Tensor>,
    differentiates: bool,
}

impl Uses {
    fn of(trace: &Trace) -> Self {
        let mut uses = Self::default();
        let mut owners: SecondaryMap<trace::Tensor, Option<trace::Tensor>> = SecondaryMap::new();
        for (at, statement) in trace.statements.iter().enumerate() {
            let owner = statement.operands().first().map(|&first| owners[first].unwrap_or(first));
            let (call, is_followed) = match statement {
                Statement::Compute { call, .. } => (call, true),
                Statement::View { call, grad_enabled } => {
                    call.tensor_results().for_each(|&view| owners[view] = owner);
                    (call, *grad_enabled)
                }
                Statement::Write { target, tracked, loc, .. } => {
                    let owner = owner.unwrap_or(*target);
                    uses.written.entry(owner).or_insert_with(|| (at, loc.clone()));
                    if *tracked {
                        uses.tracked.insert(owner);
                        uses.differentiates = true;
                    }
                    continue;
                }
            };
            if matches!(call.op, aten::as_strided | aten::as_strided_copy | aten::as_strided_scatter) {
                uses.restrided.extend(owner);
            }
            uses.differentiates |= is_followed && call.tensor_results().any(|&it| trace.tensors[it].requires_grad);
        }
        uses
    }

    /// Whether it matters where the arguments lie in their storage. Refuses what a pure graph cannot express.
    fn depends_on_layout(&self, group: &[Member<'_>]) -> Result<bool, CompileError> {
        let is_restrided = group.iter().any(|member| self.restrided.contains(&member.tensor));
        let writes = group.iter().filter_map(|member| self.written.get(&member.tensor));
        let Some((_, loc)) = writes.min_by_key(|(at, _)| at) else { return Ok(is_restrided) };
        let refuse = |message: &str| Err(CompileError::Unsupported { message: message.into(), loc: loc.clone() });
        if group[0].placement.is_lent_twice {
            return refuse("a write to memory that two storages share is not compiled");
        }
        let matters = is_restrided || group.len() > 1;
        if matters && self.differentiates && group.iter().any(|member| member.placement.has_own_history) {
            return refuse("a write beside a view that has a history of its own is not compiled");
        }
        Ok(matters)
    }
}

/// The numbers of the storages whose memory overlaps another's.
fn lent_twice(mut storages: Vec<(usize, &Tensor<'_>)>) -> FxHashSet<usize> {
    storages.retain(|(_, tensor)| !tensor.storage.is_empty());
    storages.sort_by_key(|(number, tensor)| (tensor.storage.start, *number));
    let (mut lent, mut furthest) = (FxHashSet::default(), (0, 0));
    for (number, Tensor { storage, .. }) in storages {
        if storage.start < furthest.0 {
            lent.extend([number, furthest.1]);
        }
        furthest = furthest.max((storage.end, number));
    }
    lent
}

fn info(tensor: &Tensor<'_>) -> TensorInfo {
    let constants = |numbers: &[i64]| numbers.iter().map(|&number| Size::from(number)).collect();
    let Tensor { dtype, device, sizes, strides, offset, requires_grad, .. } = *tensor;
    let ty = TensorType { dtype, device, sizes: constants(sizes), strides: constants(strides), opaque: false };
    TensorInfo { ty, offset: offset.into(), requires_grad }
}
