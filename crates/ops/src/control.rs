//! Lowers the calls that hold regions. Their bodies become primitives, and a loop comes to work in place.

use firesteel_ir::graph::Graph;
use firesteel_ir::prim::{self, Builder, Value};
use firesteel_ir::{
    Arg, Call, CompileError, Control, Flow, Loop, OpId, Outcome, RegionMap, SourceLoc, TensorType, aten,
};

use crate::args::Slots;

/// `control` is what `call` means, and `lower` lowers a body.
pub(crate) fn lower_control(
    builder: &mut Builder,
    call: &Call<Value>,
    mut control: Control<Value>,
    results: &[Outcome<TensorType>],
    regions: &mut RegionMap,
    lower: impl Fn(&Graph) -> Result<prim::Graph, CompileError>,
) -> Result<Slots<Value>, CompileError> {
    let mut types = results.to_vec();
    let (body, looping) = match &control.flow {
        Flow::Invoke(body) | Flow::If { then: body, .. } => (body.get::<Graph>()?, None),
        Flow::Loop(body, looping) => (body.get()?, Some(looping.clone())),
    };
    let (carried, scanned) = looping.as_ref().map_or((0, 0), |looping| (looping.carried, looping.scanned));
    for (at, operand) in control.operands.iter_mut().enumerate() {
        let mut ty = input_type(body, at, carried);
        if (carried..carried + scanned).contains(&at) {
            ty = ty.stacked(builder.ty(*operand).sizes[0].clone());
        }
        *operand = relaid(builder, *operand, &ty, call);
    }
    if looping.is_some() {
        for (result, &row) in types.iter_mut().zip(&body.outputs).skip(carried) {
            *result = result.map(|stack| body.ty(row).stacked(stack.sizes[0].clone()));
        }
        let finals = control.operands[..carried].iter().map(|&first| Outcome::Tensor(builder.ty(first).densified()));
        types = types.into_iter().skip(carried).chain(finals).collect();
    }
    control.residuals = 0;
    let mut lowered =
        Call { effect: call.effect, writes: (0..carried).collect(), ..control.into_call(call.loc.clone()) };
    regions.rewrite(&mut lowered, |body| lower(&with_dense_inputs(body, looping.as_ref())))?;
    let mut values = builder.call(lowered, &types);
    values.rotate_right(carried);
    let as_recorded = |(value, result): (Outcome<Value>, &Outcome<TensorType>)| {
        let (&value, ty) = value.tensor().zip(result.tensor())?;
        Some(relaid(builder, value, ty, call))
    };
    Ok(values.into_iter().zip(results).map(as_recorded).collect())
}

/// What is carried stays in the layout that a turn gives it.
fn input_type(body: &Graph, at: usize, carried: usize) -> TensorType {
    body.ty(if at < carried { body.outputs[at] } else { body.inputs[at] }).densified()
}

fn with_dense_inputs(body: &Graph, looping: Option<&Loop>) -> Graph {
    let (mut dense, carried) = (body.clone(), looping.map_or(0, |looping| looping.carried));
    for (at, &input) in body.inputs.iter().enumerate() {
        dense.values[input].ty = input_type(body, at, carried);
    }
    if looping.is_some() {
        for (at, output) in std::mem::take(&mut dense.outputs).into_iter().enumerate() {
            if at >= carried {
                dense.overwrites.push((dense.inputs.len(), output));
                dense.add_input(body.ty(output).densified(), false);
            } else if output != body.inputs[at] {
                dense.overwrites.push((at, output));
            }
        }
    }
    dense
}

/// `value` with the strides of `ty`.
fn relaid(builder: &mut Builder, value: Value, ty: &TensorType, call: &Call<Value>) -> Value {
    match builder.ty(value) {
        own if own.is_native() => builder.with_strides(value, &ty.strides),
        own if own.has_strides(&ty.strides) => value,
        _ => copy_by_library(builder, value, ty, &call.loc),
    }
}

/// A copy with the strides of `ty`, for a tensor that kernels cannot touch.
pub(crate) fn copy_by_library(builder: &mut Builder, value: Value, ty: &TensorType, loc: &SourceLoc) -> Value {
    let layout = vec![Arg::Tensor(value), Arg::sizes(&ty.sizes), Arg::sizes(&ty.strides)];
    let mut call = |op: OpId, args| {
        let results = builder.call(Call::new(op, args, loc.clone()), &[Outcome::Tensor(ty.clone())]);
        *results[0].tensor().expect("a tensor was asked for")
    };
    let blank = call(aten::new_empty_strided, layout);
    call(aten::copy, vec![Arg::Tensor(blank), Arg::Tensor(value)])
}
