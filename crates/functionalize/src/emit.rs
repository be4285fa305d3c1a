//! Appends nodes whose types are already known. `flows` says whether gradients pass through the new node.

use firesteel_ir::graph::{Graph, Node, NodeId, Value};
use firesteel_ir::{Arg, Call, OpId, Outcome, Size, SourceLoc, TensorType, aten, builtin};

use crate::commits::Pending;

#[derive(Default)]
pub struct Emitter {
    pub graph: Graph,
    /// These two describe the statement that the next nodes belong to.
    pub loc: SourceLoc,
    pub checkpointed: bool,
    pub pending: Pending,
}

pub fn int(value: usize) -> Arg<Value> {
    Arg::Scalar((value as i64).into())
}

pub fn size(size: &Size) -> Arg<Value> {
    Arg::Scalar(size.clone().into())
}

impl Emitter {
    pub fn requires_grad(&self, value: Value) -> bool {
        self.graph.values[value].requires_grad
    }

    pub fn push(&mut self, call: Call<Value>, results: Vec<Outcome<TensorType>>) -> NodeId {
        for commit in self.pending.due_before(&call) {
            self.graph.push(commit.to_call(self.loc.clone()), Vec::new());
        }
        self.graph.push(Node { checkpointed: self.checkpointed, ..call.into() }, results)
    }

    pub fn call(&mut self, call: Call<Value>, ty: TensorType, flows: bool) -> Value {
        let value = self.graph.values.next_key();
        self.push(call, vec![Outcome::Tensor(ty)]);
        self.graph.values[value].requires_grad = flows;
        value
    }

    /// `op(operand, *args)`.
    pub fn unary(&mut self, op: OpId, operand: Value, mut args: Vec<Arg<Value>>, ty: TensorType, flows: bool) -> Value {
        args.insert(0, Arg::Tensor(operand));
        self.call(Call::new(op, args, self.loc.clone()), ty, flows)
    }

    /// `op(base, source, *args)`, which is shaped like `base`.
    pub fn update(&mut self, op: OpId, base: Value, source: Value, mut args: Vec<Arg<Value>>, flows: bool) -> Value {
        args.insert(0, Arg::Tensor(source));
        self.unary(op, base, args, self.graph.ty(base).densified(), flows)
    }

    pub fn zeros(&mut self, ty: TensorType) -> Value {
        let args = vec![Arg::sizes(&ty.sizes), Arg::DType(ty.dtype), Arg::None, Arg::Device(ty.device)];
        self.call(Call::new(aten::zeros, args, self.loc.clone()), ty, false)
    }

    pub fn detach(&mut self, value: Value) -> Value {
        if !self.requires_grad(value) {
            return value;
        }
        self.unary(aten::detach, value, Vec::new(), self.graph.ty(value).clone(), false)
    }

    /// `value`, which passes no gradient, with the history of `path` if that has one.
    pub fn graft(&mut self, value: Value, path: Option<Value>) -> Value {
        match path.filter(|&path| self.requires_grad(path)) {
            Some(path) => {
                self.unary(builtin::graft, value, vec![Arg::Tensor(path)], self.graph.ty(value).clone(), true)
            }
            None => value,
        }
    }

    /// `value` with the strides of `ty`, if those are dense.
    pub fn lay_out(&mut self, value: Value, ty: &TensorType) -> Value {
        if self.graph.ty(value) == ty || !crate::geometry::is_dense(ty) {
            return value;
        }
        self.unary(aten::clone, value, Vec::new(), ty.clone(), self.requires_grad(value))
    }
}
