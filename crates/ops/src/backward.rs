//! The call that a derivative rule differentiates.

use std::ops::Deref;

use firesteel_ir::graph::Value;
use firesteel_ir::{Arg, Call};

use crate::args::{Args, Slots};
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
    pub fn new(emitter: &'a Emitter, call: &Call<Value>, tangents: &[Option<Value>], wanted: &'a [bool]) -> Self {
        let var = |&value: &Value| Var { emitter, value };
        let mut positions = 0..;
        let mut slots = |arg: &Arg<Value>| {
            let mut slots = Vec::new();
            arg.for_each_leaf(&mut |leaf| slots.push(if let Arg::Tensor(_) = leaf { positions.next() } else { None }));
            slots
        };
        Self {
            args: Args(call.args.iter().map(|arg| arg.map(&mut &var)).collect()),
            results: call.results.iter().map(|result| result.tensor().map(var)).collect(),
            tangents: tangents.iter().map(|tangent| tangent.as_ref().map(var)).collect(),
            operands: call.args.iter().map(&mut slots).collect(),
            wanted,
        }
    }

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

    /// The position among the operands of an argument, or of each of its items.
    pub fn slots(&self, arg: usize) -> &[Option<usize>] {
        self.operands.get(arg).map_or(&[None], Vec::as_slice)
    }

    pub fn is_wanted(&self, operand: usize) -> bool {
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
}
