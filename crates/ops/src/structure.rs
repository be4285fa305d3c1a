//! Reads the parameters of structured primitives from the arguments of the operators that compute them.

use firesteel_ir::prim::{Graph, Prim};
use firesteel_ir::structured::{
    Attention, Cell, Convolution, Grouped, Operation, Product, Recurrent, Scan, ScanFold, Structured,
};
use firesteel_ir::{DType, Device, Element, OpId, TensorType};

use crate::args::{Args, require};
use crate::table::find;

type Types<'a> = Args<&'a TensorType>;

/// Turns each library call that its operator's entry can describe into a structured primitive.
pub(crate) fn describe_calls(graph: &mut Graph) {
    for value in graph.nodes.keys() {
        let Prim::Call(call) = &graph.nodes[value].prim else { continue };
        let types = Args(call.args.iter().map(|arg| arg.map(&mut |&it| graph.ty(it))).collect());
        let Some(op) = structure_of(call.op, &types) else { continue };
        let structured = Structured { op, call: (**call).clone() };
        if structured.is_well_typed(|&tensor| graph.ty(tensor).clone()) {
            graph.nodes[value].prim = Prim::Structured(Box::new(structured));
        }
    }
}

/// What a call computes, if its operator's entry can say. Its types are yet to be checked.
pub fn structure_of(op: OpId, args: &Types) -> Option<Operation> {
    find(op)?.structure.as_ref()?(args)
}

/// A matrix, or with `rank` 3 a batch of them, times another or a vector. It may have an addend, but no scaling.
pub(crate) fn product(args: &Types, rank: usize) -> Option<Operation> {
    let scales = if args.is_one(3) && args.is_one(4) { None } else { Some(scales(args)?) };
    let batch = (0..rank - 2).map(|dim| [dim, dim]).collect();
    Some(Operation::Product(Product { batch, contracted: vec![[rank - 1, rank - 2]], scales }))
}

/// The `alpha` and `beta` of an `addmm` or `baddbmm`, if eager on the CPU just multiplies by them.
pub fn plain_scales(beta: f64, alpha: f64) -> Option<[f64; 2]> {
    // With an `alpha` of zero, eager may not read the factors at all. It refuses a number beyond the dtype.
    let is_moderate = |number: f64| (f64::from(f32::MIN_POSITIVE)..=f64::from(f32::MAX)).contains(&number.abs());
    (is_moderate(alpha) && (beta == 0.0 || is_moderate(beta))).then_some([alpha, beta])
}

/// Wider types are scaled by an epilogue. In bfloat16 that would round twice.
fn scales(args: &Types) -> Option<[Element; 2]> {
    let right = args.tensor(2)?;
    require((right.dtype, right.device) == (DType::BF16, Device::Cpu) && right.rank() > 1)?;
    Some(plain_scales(args.number(3)?, args.number(4)?)?.map(|scale| Element::float(DType::F64, scale)))
}

/// The ranks of the factors say which dimension the offsets cut.
pub(crate) fn grouped(args: &Types) -> Option<Operation> {
    let ranks = [args.tensor(0)?.rank(), args.tensor(1)?.rank()];
    Grouped::ALL.into_iter().find(|ragged| ragged.ranks()[..2] == ranks).map(Operation::Grouped)
}

/// As the CPU's flash attention takes it. Dropout is left to the library.
pub(crate) fn attention(args: &Types, backward: bool) -> Option<Operation> {
    let [dropout, causal, mask, scale] = std::array::from_fn(|at| at + if backward { 6 } else { 3 });
    require(!args.given(dropout) || args.number(dropout) == Some(0.0))?;
    let scale = if args.given(scale) { Some(Element::float(DType::F64, args.number(scale)?)) } else { None };
    Some(Operation::Attention(Attention { causal: args.flag(causal)?, masked: args.given(mask), scale, backward }))
}

pub(crate) fn convolution(args: &Types, backward: bool) -> Option<Operation> {
    let [stride, padding, dilation, transposed, _, groups] = std::array::from_fn(|at| at + 3 + usize::from(backward));
    let spatial = args.tensor(0)?.rank().checked_sub(2)?;
    let steps = |at: usize| {
        let given: Vec<usize> = args.ints(at)?.into_iter().map(|step| step.try_into().ok()).collect::<Option<_>>()?;
        Some(if let [same] = given[..] { vec![same; spatial] } else { given })
    };
    Some(Operation::Convolution(Convolution {
        stride: steps(stride)?,
        padding: steps(padding)?,
        dilation: steps(dilation)?,
        groups: args.int(groups)?.try_into().ok()?,
        transposed: args.flag(transposed)?,
        backward,
    }))
}

pub(crate) fn recurrent(args: &Types, backward: bool) -> Option<Operation> {
    let (operands, _) = Recurrent::arity(backward);
    let cell = match args.text(operands)? {
        "lstm" => Cell::Lstm,
        "gru" => Cell::Gru,
        "rnn_tanh" => Cell::Tanh,
        "rnn_relu" => Cell::Relu,
        _ => return None,
    };
    let absent = (0..operands).filter(|&at| !args.given(at)).collect();
    let (reverse, packed) = (args.flag(operands + 1)?, args.given(operands + 2 + usize::from(backward)));
    Some(Operation::Recurrent(Recurrent { cell, reverse, backward, absent, packed }))
}

pub(crate) fn scan(args: &Types, fold: ScanFold) -> Option<Operation> {
    Some(Operation::Scan(Scan { fold, dim: args.dim(1, args.tensor(0)?.rank())? }))
}
