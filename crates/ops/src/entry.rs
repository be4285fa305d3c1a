//! An operator's entry in the table, and the methods that the families write one with.

use firesteel_ir::structured::Operation;
use firesteel_ir::{DType, OpId, TensorType};
use firesteel_target::Gpu;
use rustc_hash::FxHashMap;

use crate::args::{Args, Slots};
use crate::backward::Backward;
use crate::expr::Expr;
use crate::facts::{Aliasing, AttentionKernel, Facts, Linearity, Placement, Refusal, Workload};
use crate::site::Site;
use crate::var::Var;

pub(crate) type Lowering = dyn for<'a> Fn(&Site<'a>) -> Option<Slots<Expr<'a>>> + Send + Sync;
type TypeRule = dyn Fn(&Args<&TensorType>) -> Option<Slots<TensorType>> + Send + Sync;
type StructureRule = dyn Fn(&Args<&TensorType>) -> Option<Operation> + Send + Sync;
type CaptureRule = dyn Fn(&Args<DType>, &Gpu) -> bool + Send + Sync;
type GradientRule = dyn for<'a> Fn(&Backward<'a>) -> Option<Slots<Var<'a>>> + Send + Sync;

#[derive(Default)]
pub(crate) struct Operator {
    pub lowering: Option<Box<Lowering>>,
    /// Takes the place of `lowering` in a call with complex numbers.
    pub complex_lowering: Option<Box<Lowering>>,
    /// `lowering` does no arithmetic, and so serves a complex result too.
    pub moves_complex: bool,
    /// Asked where the lowering declines.
    pub structure: Option<Box<StructureRule>>,
    /// Eager begins by converting its first operand to the dtype of its result.
    pub converts_operand: bool,
    /// Asked before the lowering is. If it answers, the call cannot fail.
    pub types: Option<Box<TypeRule>>,
    /// Each rule with the positions of the arguments that it differentiates.
    pub gradients: Vec<(Vec<usize>, Box<GradientRule>)>,
    pub kind: Kind,
    pub facts: Facts,
    /// When a CUDA graph can hold a call, which must do nothing but queue work on the current stream.
    pub capture: Option<Box<CaptureRule>>,
    /// Those of its names that do not have the aliasing of `facts`.
    pub exceptions: Vec<(OpId, Aliasing)>,
    /// For a view, the operator that gives the same values in fresh memory.
    pub copying: Option<OpId>,
    /// Its types and derivative are the same for any dtype, foreign ones included.
    pub any_dtype: bool,
    pub bytes: Bytes,
    pub layout: Layout,
    /// Its rule serves only the calls that the compiler makes. For the user's own, eager's formula gives something else.
    pub differs_from_eager: bool,
}

#[derive(Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    /// Eager's results share the memory of the first operand.
    View,
    /// The results are the leading operands themselves, of whatever type.
    Identity,
    /// A library call that cannot fail once recorded, and whose result types only the recording knows.
    Library,
    /// The named operator, applied to each position of the lists among the arguments.
    ForEach(OpId),
}

/// How eager lays out the results.
#[derive(Clone, Copy, Default)]
pub(crate) enum Layout {
    /// Their dimensions lie in the order of the operands'.
    #[default]
    Followed,
    Contiguous,
    /// Channels-last if the operand is, and otherwise contiguous.
    Suggested,
}

/// What a lowering does with float8 and the other foreign types that kernels hold as bytes.
#[derive(Clone, Copy, Default)]
pub(crate) enum Bytes {
    /// It never sees them.
    #[default]
    Declined,
    /// It moves them about, if its operands other than indices have one dtype.
    Moved,
    /// It takes any mixture, and declines what it cannot convert.
    Converted,
}

#[derive(Default)]
pub(crate) struct Table {
    pub operators: Vec<Operator>,
    pub by_id: FxHashMap<OpId, usize>,
}

impl Table {
    /// The entry that `op` was just given.
    pub fn entry(&mut self, op: OpId) -> &mut Operator {
        &mut self.operators[self.by_id[&op]]
    }

    /// Adds one entry, for one operator or for several that have the same rules.
    pub fn op(&mut self, ops: impl AsRef<[OpId]>) -> &mut Operator {
        for &op in ops.as_ref() {
            let earlier = self.by_id.insert(op, self.operators.len());
            debug_assert!(earlier.is_none(), "{op} is defined twice");
        }
        self.operators.push_mut(Operator::default())
    }

    /// Adds a view, or several that are synonyms, with the `_copy` form.
    pub fn view(&mut self, views: impl AsRef<[OpId]>, copying: OpId) -> &mut Operator {
        let operator = self.op([views.as_ref(), &[copying]].concat());
        operator.copying = Some(copying);
        operator.bytes = Bytes::Moved;
        operator.kind(Kind::View).any_dtype().moves_complex().aliasing(Aliasing::View).except(copying, Aliasing::Fresh)
    }
}

impl Operator {
    pub fn kind(&mut self, kind: Kind) -> &mut Self {
        self.kind = kind;
        self
    }

    pub fn any_dtype(&mut self) -> &mut Self {
        self.any_dtype = true;
        self
    }

    pub fn bytes(&mut self, bytes: Bytes) -> &mut Self {
        self.bytes = bytes;
        self
    }

    pub fn differs_from_eager(&mut self) -> &mut Self {
        self.differs_from_eager = true;
        self
    }

    pub fn contiguous(&mut self) -> &mut Self {
        self.layout = Layout::Contiguous;
        self
    }

    pub fn suggested_format(&mut self) -> &mut Self {
        self.layout = Layout::Suggested;
        self
    }

    pub fn lower(&mut self, rule: impl for<'a> Fn(&Site<'a>) -> Option<Expr<'a>> + Send + Sync + 'static) -> &mut Self {
        self.lower_all(move |c| Some(vec![Some(rule(c)?)]))
    }

    pub fn lower_all(
        &mut self,
        rule: impl for<'a> Fn(&Site<'a>) -> Option<Slots<Expr<'a>>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.lowering = Some(Box::new(rule));
        self
    }

    pub fn lower_complex(
        &mut self,
        rule: impl for<'a> Fn(&Site<'a>) -> Option<Expr<'a>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.complex_lowering = Some(Box::new(move |c| Some(vec![Some(rule(c)?)])));
        self
    }

    pub fn moves_complex(&mut self) -> &mut Self {
        self.moves_complex = true;
        self
    }

    pub fn structure(
        &mut self,
        rule: impl Fn(&Args<&TensorType>) -> Option<Operation> + Send + Sync + 'static,
    ) -> &mut Self {
        self.structure = Some(Box::new(rule));
        self
    }

    pub fn converts_operand(&mut self) -> &mut Self {
        self.converts_operand = true;
        self
    }

    pub fn typed(
        &mut self,
        rule: impl Fn(&Args<&TensorType>) -> Option<TensorType> + Send + Sync + 'static,
    ) -> &mut Self {
        self.typed_all(move |args| Some(vec![Some(rule(args)?)]))
    }

    pub fn typed_all(
        &mut self,
        rule: impl Fn(&Args<&TensorType>) -> Option<Slots<TensorType>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.types = Some(Box::new(rule));
        self
    }

    /// The gradient of argument `arg`, given that of the first result. It is then summed, expanded and converted to
    /// the argument's type, as eager's engine does.
    pub fn grad(
        &mut self,
        arg: usize,
        rule: impl for<'a> Fn(&Backward<'a>, Var<'a>) -> Option<Var<'a>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.grads(&[arg], move |d, g| Some(vec![Some(rule(d, g)?)]))
    }

    /// The gradients of several arguments at once: one slot for each, or for each item of one that is a list.
    pub fn grads(
        &mut self,
        args: &[usize],
        rule: impl for<'a> Fn(&Backward<'a>, Var<'a>) -> Option<Slots<Var<'a>>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.grads_from_all(args, move |d| d.tangent(0).map_or(Some(Vec::new()), |g| rule(d, g)))
    }

    /// As [`Self::grads`], for an operator with more than one differentiable result.
    pub fn grads_from_all(
        &mut self,
        args: &[usize],
        rule: impl for<'a> Fn(&Backward<'a>) -> Option<Slots<Var<'a>>> + Send + Sync + 'static,
    ) -> &mut Self {
        self.gradients.push((args.to_vec(), Box::new(rule)));
        self
    }

    /// The gradient of `arg` is that of the result.
    pub fn passes(&mut self, arg: usize) -> &mut Self {
        self.grad(arg, |_, g| Some(g))
    }

    /// The gradient of `arg` is zeros, which is not the same as none.
    pub fn flat(&mut self, arg: usize) -> &mut Self {
        self.grad(arg, move |d, _| Some(d.tensor(arg)?.zeros()))
    }

    /// These arguments get no gradient.
    pub fn constant(&mut self, args: &[usize]) -> &mut Self {
        self.grads_from_all(args, |_| Some(Vec::new()))
    }
}

/// Its facts.
impl Operator {
    pub fn aliasing(&mut self, aliasing: Aliasing) -> &mut Self {
        self.facts.aliasing = aliasing;
        self
    }

    /// One of the entry's names gives the same values as the others, but shares memory in another way.
    pub fn except(&mut self, op: OpId, aliasing: Aliasing) -> &mut Self {
        self.exceptions.push((op, aliasing));
        self
    }

    pub fn linear(&mut self, linearity: Linearity) -> &mut Self {
        self.facts.linearity = linearity;
        self
    }

    pub fn workload(&mut self, workload: Workload) -> &mut Self {
        self.facts.workload = workload;
        self
    }

    pub fn placement(&mut self, placement: Placement) -> &mut Self {
        self.facts.placement = placement;
        self
    }

    pub fn attention(&mut self, kernel: AttentionKernel) -> &mut Self {
        self.facts.attention = Some(kernel);
        self
    }

    pub fn capturable(&mut self) -> &mut Self {
        self.capturable_if(|_, _| true)
    }

    pub fn capturable_if(&mut self, rule: impl Fn(&Args<DType>, &Gpu) -> bool + Send + Sync + 'static) -> &mut Self {
        self.capture = Some(Box::new(rule));
        self
    }

    pub fn refuses(&mut self, refusal: Refusal) -> &mut Self {
        self.facts.refusal = refusal;
        self
    }

    pub fn random(&mut self) -> &mut Self {
        self.facts.is_random = true;
        self
    }

    pub fn takes_template(&mut self) -> &mut Self {
        self.facts.takes_template = true;
        self
    }

    pub fn stops_gradient(&mut self) -> &mut Self {
        self.facts.stops_gradient = true;
        self
    }
}
