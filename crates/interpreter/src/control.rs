//! Runs the calls that hold regions, for the interpreters of primitives and of programs.

use firesteel_ir::{Bindings, Body, BrokenIr, Call, Control, DType, Element, Flow, Loop, Region, Trips};

use crate::{Library, Results, RunError, Tensor, evaluate_sizes, prim, program};

/// As `library`, which gets every call that holds no region.
pub fn call(call: &Call<&Tensor>, bindings: &mut Bindings, library: &mut Library) -> Result<Vec<Tensor>, RunError> {
    let Some(Control { flow, operands, .. }) = Control::of(call) else { return library(call, bindings) };
    let operands: Vec<Tensor> = operands.into_iter().cloned().collect();
    let body = match &flow {
        Flow::Invoke(body) => body,
        Flow::If { predicate, then, .. } if is_true(predicate) => then,
        Flow::If { otherwise, .. } => otherwise,
        Flow::Loop(body, looping) => {
            let (turns, results) = iterate(body, looping, operands, bindings, library)?;
            call.trip_count().into_iter().for_each(|count| bindings.set(count, Element::int(DType::I64, turns)));
            return Ok(results);
        }
    };
    Ok(run(body, &operands, bindings, library)?.outputs)
}

/// The number of turns; and the stacks, followed by what is carried.
fn iterate(
    body: &Region,
    Loop { carried, scanned, trips }: &Loop,
    mut operands: Vec<Tensor>,
    bindings: &Bindings,
    library: &mut Library,
) -> Result<(i64, Vec<Tensor>), RunError> {
    let mut blanks = Vec::new();
    for ty in body.body().input_types().into_iter().skip(operands.len()) {
        blanks.push(Tensor::from_fn(ty.dtype, &evaluate_sizes(&ty.sizes, bindings)?, |_| {
            Element::int(DType::I64, 0).cast(ty.dtype)
        }));
    }
    let count = if let Trips::Counted { count, .. } = trips { Some(count.evaluate(bindings)?) } else { None };
    let (mut turns, mut rows) = (0, Vec::new());
    while count.map_or_else(|| is_true(&operands[0]), |count| turns < count) {
        let mut inputs = [&operands[..], &blanks].concat();
        for input in &mut inputs[*carried..carried + scanned] {
            *input = row(input, trips.row(turns, count.unwrap_or(0)))?;
        }
        let mut after = run(body, &inputs, bindings, library)?.inputs;
        rows.push(after.split_off(operands.len()));
        operands[..*carried].clone_from_slice(&after[..*carried]);
        turns += 1;
    }
    let stack = |(at, blank): (usize, &Tensor)| {
        let elements = (0..turns).flat_map(|turn| rows[trips.row(turn, turns) as usize][at].elements.iter().copied());
        Tensor { dtype: blank.dtype, sizes: [&[turns], &blank.sizes[..]].concat(), elements: elements.collect() }
    };
    Ok((turns, blanks.iter().enumerate().map(stack).chain(operands.drain(..*carried)).collect()))
}

fn run(region: &Region, inputs: &[Tensor], bindings: &Bindings, library: &mut Library) -> Result<Results, RunError> {
    match region.body() {
        Body::Primitives(body) => prim::interpret_with(body, inputs, &mut bindings.clone(), library),
        Body::Program(body) => program::interpret(body, inputs, &mut bindings.clone(), library),
        Body::Trace(_) | Body::Graph(_) => Err(BrokenIr("a region has not been lowered".into()).into()),
    }
}

fn row(tensor: &Tensor, at: i64) -> Result<Tensor, BrokenIr> {
    let missing = || BrokenIr(format!("a tensor of sizes {:?} has no row {at}", tensor.sizes));
    let sizes = tensor.sizes.get(1..).ok_or_else(missing)?;
    Tensor::try_from_fn(tensor.dtype, sizes, |index| tensor.get(&[&[at], index].concat()).ok_or_else(missing))
}

fn is_true(predicate: &Tensor) -> bool {
    predicate.elements.iter().all(|element| element.is_true())
}
