//! The table of operators, by overload name.

use std::sync::LazyLock;

use firesteel_ir::TensorType;
use rustc_hash::FxHashMap;

use crate::args::Args;
use crate::derive::Backward;
use crate::expr::Expr;
use crate::families;
use crate::site::Site;
use crate::var::Var;

/// One entry for each result of an operator, or for each tensor that a rule differentiates. `None` is an absent one.
pub(crate) type Slots<T> = Vec<Option<T>>;

type Lowering = dyn for<'a> Fn(&Site<'a>) -> Option<Slots<Expr<'a>>> + Send + Sync;
type TypeRule = dyn Fn(&Args<&TensorType>) -> Option<Slots<TensorType>> + Send + Sync;
type GradientRule = dyn for<'a> Fn(&Backward<'a>) -> Option<Slots<Var<'a>>> + Send + Sync;

#[derive(Default)]
pub(crate) struct Operator {
    pub lowering: Option<Box<Lowering>>,
    /// Asked before the lowering is. If it answers, the call cannot fail.
    pub types: Option<Box<TypeRule>>,
    /// Each rule with the positions of the arguments that it differentiates.
    pub gradients: Vec<(Vec<usize>, Box<GradientRule>)>,
    pub kind: Kind,
    /// Its types and derivative are the same for any dtype, foreign ones included.
    pub any_dtype: bool,
    /// Eager's results are contiguous, however its operands are laid out.
    pub contiguous: bool,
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
    ForEach(String),
}

#[derive(Default)]
pub(crate) struct Table {
    operators: Vec<Operator>,
    by_name: FxHashMap<String, usize>,
    /// For a view, the operator that gives the same values in fresh memory.
    copying: FxHashMap<String, String>,
}

static TABLE: LazyLock<Table> = LazyLock::new(families::all);

pub(crate) fn find(op: &str) -> Option<&'static Operator> {
    TABLE.by_name.get(op).map(|&at| &TABLE.operators[at])
}

/// The name under which the library returns the results of `op` in fresh memory, if that is not its own.
pub(crate) fn copying_name(op: &str) -> Option<&'static str> {
    TABLE.copying.get(op).map(String::as_str)
}

/// The overloads that have a lowering, sorted. Views, and the `_copy` forms of views, are left out.
pub fn native_operators() -> Vec<&'static str> {
    let computes = |name: &str, operator: &Operator| match operator.kind {
        Kind::Plain => operator.lowering.is_some() && name.starts_with("aten."),
        Kind::ForEach(_) => true,
        Kind::View | Kind::Identity | Kind::Library => false,
    };
    let entries = TABLE.by_name.iter().filter(|(name, at)| computes(name, &TABLE.operators[**at]));
    let mut names: Vec<&str> = entries.map(|(name, _)| name.as_str()).collect();
    names.sort_unstable();
    names
}

/// Every overload of ATen's that a rule may lower, views included, in no order.
pub fn lowered_operators() -> impl Iterator<Item = &'static str> {
    let lowers = |op: &Operator| op.lowering.is_some() || matches!(op.kind, Kind::Identity | Kind::ForEach(_));
    let entries = TABLE.by_name.iter().filter(move |(_, at)| lowers(&TABLE.operators[**at]));
    entries.map(|(name, _)| name.as_str()).filter(|name| name.starts_with("aten."))
}

/// Spells out the short names that rules use: `relu` is `aten.relu.default`, and `prims::fma` is `prims.fma.default`.
pub(crate) fn full_name(short: &str) -> String {
    match short.split_once("::").unwrap_or(("aten", short)) {
        ("firesteel", name) => format!("firesteel.{name}"),
        (space, name) if name.contains('.') => format!("{space}.{name}"),
        (space, name) => format!("{space}.{name}.default"),
    }
}

impl Table {
    /// Adds one operator under each of the short `names`, which spaces separate.
    pub fn op(&mut self, names: &str) -> &mut Operator {
        for name in names.split_whitespace() {
            let earlier = self.by_name.insert(full_name(name), self.operators.len());
            debug_assert!(earlier.is_none(), "{name} is defined twice");
        }
        self.operators.push_mut(Operator::default())
    }

    /// Adds a view and its `_copy` form. Further names are synonyms, which have no such form of their own.
    pub fn view(&mut self, names: &str) -> &mut Operator {
        let first = names.split_whitespace().next().unwrap_or(names);
        let (base, overload) = first.split_once('.').unwrap_or((first, "default"));
        let copying = format!("{base}_copy.{overload}");
        self.copying.extend(names.split_whitespace().map(|name| (full_name(name), full_name(&copying))));
        self.op(&format!("{names} {copying}")).kind(Kind::View).any_dtype()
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

    pub fn differs_from_eager(&mut self) -> &mut Self {
        self.differs_from_eager = true;
        self
    }

    pub fn contiguous(&mut self) -> &mut Self {
        self.contiguous = true;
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
