//! How a write to a view becomes a new value of the tensor that it was taken from.

use firesteel_ir::graph::Value;
use firesteel_ir::trace::{Tensor, Trace};
use firesteel_ir::{Arg, Call, OpId, Scalar, Size, TensorType, aten};

use crate::emit::{Emitter, int, size};

/// A view step that can be undone. Operators without one, such as `unfold`, are addressed by their geometry.
#[derive(Clone, Debug)]
pub enum Inverse {
    /// The view has all the parent's elements, and this call on it gives the parent.
    Whole { op: OpId, args: Vec<Arg<Value>> },
    /// The view has some of them: `read` takes it out and `scatter` puts it back, both with `args`.
    Part { read: OpId, scatter: OpId, args: Vec<Arg<Value>> },
}

impl Inverse {
    /// One for each result of a view operator.
    pub fn of_results(trace: &Trace, call: &Call<Tensor>, parent: &TensorType) -> Option<Vec<Self>> {
        let results: Vec<&TensorType> = call.tensor_results().map(|&result| &trace.tensors[result].ty).collect();
        if parent.opaque || results.iter().any(|ty| ty.opaque) {
            return None;
        }
        let args = || call.with_operands(|_| Value::from_u32(0)).args.split_off(1);
        let dim_at = |at: usize| call.args.get(at).map_or(Some(0), |arg| dimension(arg, parent.rank()));
        let whole = |op, args| Some(vec![Self::Whole { op, args }]);
        let reshape = || whole(aten::view, vec![Arg::sizes(&parent.sizes)]);
        match call.op {
            aten::slice::Tensor => Some(vec![Self::slice(args())]),
            aten::select::int => Some(vec![Self::select(args())]),
            aten::diagonal => {
                let (read, scatter) = (aten::diagonal, aten::diagonal_scatter);
                Some(vec![Self::Part { read, scatter, args: args() }])
            }
            aten::split::Tensor
            | aten::split_with_sizes
            | aten::unsafe_split::Tensor
            | aten::unsafe_split_with_sizes => {
                let (dim, mut end) = (dim_at(2)?, Size::ZERO);
                let piece = |ty: &&TensorType| {
                    let start = end.clone();
                    end = &start + ty.sizes.get(dim)?;
                    Some(Self::slice(vec![int(dim), size(&start), size(&end), int(1)]))
                };
                results.iter().map(piece).collect()
            }
            aten::unbind::int => {
                let dim = dim_at(1)?;
                Some((0..results.len()).map(|at| Self::select(vec![int(dim), int(at)])).collect())
            }
            aten::permute => {
                let Some(Arg::List(dims)) = call.args.get(1) else { return None };
                let dims = dims.iter().map(|dim| dimension(dim, parent.rank())).collect::<Option<Vec<_>>>()?;
                whole(aten::permute, vec![inverse_permutation(&dims)])
            }
            aten::t => whole(aten::t, args()),
            aten::transpose::int => whole(aten::transpose::int, args()),
            aten::_conj => whole(aten::_conj, args()),
            aten::_neg_view => whole(aten::_neg_view, args()),
            aten::view_as_real => whole(aten::view_as_complex, args()),
            aten::view_as_complex => whole(aten::view_as_real, args()),
            aten::view::dtype => whole(aten::view::dtype, vec![Arg::DType(parent.dtype)]),
            aten::view
            | aten::_unsafe_view
            | aten::_reshape_alias
            | aten::unsqueeze
            | aten::squeeze
            | aten::squeeze::dim
            | aten::squeeze::dims
            | aten::alias
            | aten::detach
            | aten::data
            | aten::lift_fresh => reshape(),
            aten::expand if results.first()?.numel() == parent.numel() => reshape(),
            _ => None,
        }
    }

    fn slice(args: Vec<Arg<Value>>) -> Self {
        Self::Part { read: aten::slice::Tensor, scatter: aten::slice_scatter, args }
    }

    fn select(args: Vec<Arg<Value>>) -> Self {
        Self::Part { read: aten::select::int, scatter: aten::select_scatter, args }
    }
}

impl Emitter {
    /// `value` with its dimensions in the order of their strides, as one dimension. `ty` must be dense.
    pub fn flatten(&mut self, mut value: Value, ty: &TensorType, flows: bool) -> Value {
        if !ty.is_contiguous() {
            let dims = Arg::List(ty.order().into_iter().map(int).collect());
            value = self.unary(aten::permute, value, vec![dims], in_memory_order(ty), flows);
        }
        self.reshape(value, TensorType::contiguous(ty.dtype, ty.device, vec![ty.numel()]), flows)
    }

    /// The inverse of [`Self::flatten`].
    pub fn unflatten(&mut self, flat: Value, ty: &TensorType, flows: bool) -> Value {
        if ty.is_contiguous() {
            return self.reshape(flat, ty.clone(), flows);
        }
        let ordered = self.reshape(flat, in_memory_order(ty), flows);
        self.unary(aten::permute, ordered, vec![inverse_permutation(&ty.order())], ty.clone(), flows)
    }

    fn reshape(&mut self, value: Value, ty: TensorType, flows: bool) -> Value {
        if *self.graph.ty(value) == ty && self.requires_grad(value) == flows {
            return value;
        }
        self.unary(aten::view, value, vec![Arg::sizes(&ty.sizes)], ty, flows)
    }
}

fn in_memory_order(ty: &TensorType) -> TensorType {
    TensorType::contiguous(ty.dtype, ty.device, ty.order().into_iter().map(|dim| ty.sizes[dim].clone()).collect())
}

fn inverse_permutation(dims: &[usize]) -> Arg<Value> {
    let mut inverse: Vec<usize> = (0..dims.len()).collect();
    inverse.sort_by_key(|&at| dims[at]);
    Arg::List(inverse.into_iter().map(int).collect())
}

fn dimension(arg: &Arg<Tensor>, rank: usize) -> Option<usize> {
    let Arg::Scalar(Scalar::Int(dim)) = arg else { return None };
    Some(dim.as_const()?.checked_rem_euclid(rank as i64)? as usize)
}
