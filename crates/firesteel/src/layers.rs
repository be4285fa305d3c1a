//! The types of convolution, fused attention and recurrent layers, which under PyTorch come from its fake kernels, and the
//! derivative of the last.

use firesteel_ir::graph::{Derivative, DerivativeInput};
use firesteel_ir::structured::{Cell, Convolution, Operation, Recurrent};
use firesteel_ir::trace::{Statement, TensorInfo, Trace};
use firesteel_ir::{Arg, Call, OpId, Outcome, Size, TensorType, aten, layers};
use firesteel_ops::rules::{Args, replaced, require};

pub const LAYERS: [OpId; 3] = [aten::convolution, aten::_scaled_dot_product_flash_attention_for_cpu, layers::recurrent];

pub fn gates(cell: Cell) -> usize {
    match cell {
        Cell::Lstm => 4,
        Cell::Gru => 3,
        Cell::Tanh | Cell::Relu => 1,
    }
}

/// How many vectors of a step the backward needs: the gates, and a memory or a sum that a gate has multiplied.
pub fn kept(cell: Cell) -> usize {
    gates(cell) + usize::from(gates(cell) > 1)
}

/// `None` unless the operator takes these arguments.
pub fn result_types(call: &Call<TensorType>) -> Option<Vec<TensorType>> {
    let args = borrowed(&call.args);
    let first: &TensorType = args.tensor(0)?;
    require(first.dtype.is_float() && call.operands().iter().all(|ty| ty.dtype == first.dtype))?;
    let like = |sizes: Vec<Size>| TensorType::contiguous(first.dtype, first.device, sizes);
    Some(match firesteel_ops::structure_of(call.op, &args)? {
        Operation::Convolution(convolution) if call.args.len() == 9 => vec![like(convolved(&convolution, &args)?)],
        Operation::Attention(_) if call.args.len() == 7 => {
            let [query, key, value] = [0, 1, 2].map(|at| args.tensor(at).map(|ty| &ty.sizes[..]));
            let ([batch, heads, _, features], [_, key_heads, keys, _]) = (query?, key?) else { return None };
            let wanted = [batch, key_heads, keys, features].map(Size::clone);
            require(
                agree(key?, &wanted) && agree(value?, &wanted) && heads.floor_mod(key_heads).may_equal(&Size::ZERO),
            )?;
            vec![like(first.sizes.clone()), like(first.sizes[..3].to_vec()).with_dtype(first.dtype.widened())]
        }
        Operation::Recurrent(recurrent) if !recurrent.packed => recurred(&recurrent, &args)?.map(like).into(),
        _ => return None,
    })
}

pub fn borrowed(args: &[Arg<TensorType>]) -> Args<&TensorType> {
    let mut types = Arg::tensors(args).into_iter();
    Args(args.iter().map(|arg| arg.map(&mut |_| types.next().expect("one for each operand"))).collect())
}

fn agree(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(b))
}

fn convolved(op: &Convolution, args: &Args<&TensorType>) -> Option<Vec<Size>> {
    let (input, weight, sides) = (&args.tensor(0)?.sizes, &args.tensor(1)?.sizes, op.stride.len());
    let (extra, groups) = (args.ints(7)?, Size::from(op.groups as i64));
    require(sides > 0 && [input.len(), weight.len()] == [sides + 2; 2] && [1, sides].contains(&extra.len()))?;
    require([op.padding.len(), op.dilation.len()] == [sides; 2] && op.groups > 0)?;
    let mut channels = [&weight[1] * &groups, weight[0].clone()];
    channels.rotate_left(op.transposed.into());
    require(input[1].may_equal(&channels[0]) && weight[0].floor_mod(&groups).may_equal(&Size::ZERO))?;
    require(args.tensor(2).is_none_or(|bias| agree(&bias.sizes, &channels[1..])))?;
    let mut sizes = vec![input[0].clone(), channels[1].clone()];
    for side in 0..sides {
        let [stride, padding, dilation] = [&op.stride, &op.padding, &op.dilation].map(|steps| steps[side] as i64);
        let (reach, extra) = ((&weight[2 + side] - 1) * dilation + 1, extra[side % extra.len()]);
        require(
            stride > 0 && dilation > 0 && (0..if op.transposed { stride.max(dilation) } else { 1 }).contains(&extra),
        )?;
        sizes.push(match op.transposed {
            true => (&input[2 + side] - 1) * stride + reach + (extra - 2 * padding),
            false => (&input[2 + side] + 2 * padding - reach).floor_div(&stride.into()) + 1,
        });
    }
    let is_filled = |size: &Size| size.as_const().is_none_or(|size| size > 0);
    input[1..].iter().chain(weight).chain(&sizes[1..]).all(is_filled).then_some(sizes)
}

/// The sizes of the output, the hidden state, the memory and the reserve.
fn recurred(op: &Recurrent, args: &Args<&TensorType>) -> Option<[Vec<Size>; 4]> {
    let ([steps, batch, features], [sums, width]) = (&args.tensor(0)?.sizes[..], &args.tensor(4)?.sizes[..]) else {
        return None;
    };
    let (gates, is_lstm, is_projected) = (gates(op.cell) as i64, op.cell == Cell::Lstm, args.given(7));
    let units = &sums.exact_div(&gates.into())?;
    let wanted: [&[&Size]; 7] =
        [&[batch, width], &[batch, units], &[sums, features], &[sums, width], &[sums], &[sums], &[width, units]];
    let wanted = wanted.map(|sizes| sizes.iter().copied().cloned().collect::<Vec<_>>());
    require((1..8).zip(&wanted).all(|(at, sizes)| args.tensor(at).is_none_or(|ty| agree(&ty.sizes, sizes))))?;
    require(args.given(1) && args.given(3) && args.given(2) == is_lstm && *steps != 0)?;
    require(if is_projected { is_lstm } else { width.may_equal(units) })?;
    let [hidden, memory, ..] = wanted;
    let output = vec![steps.clone(), batch.clone(), width.clone()];
    let reserve = replaced(&output, 2, width + units * (kept(op.cell) as i64 + i64::from(is_projected)));
    Some([output, hidden, if is_lstm { memory } else { vec![Size::ZERO] }, reserve])
}

/// The derivative of a recurrent layer, which is one call of its backward.
pub fn recurrent_derivative(call: &Call<TensorType>) -> Derivative<Trace> {
    let (mut body, mut inputs) = (Trace::default(), Vec::new());
    let define = |body: &mut Trace, ty: TensorType| {
        body.tensors.push(TensorInfo { ty, offset: Size::ZERO, requires_grad: false })
    };
    let mut take = |input: DerivativeInput, ty: &TensorType| {
        let tensor = define(&mut body, ty.clone());
        body.arguments.push(Arg::Tensor(tensor));
        inputs.push(input);
        tensor
    };
    let (slots, options) = call.args.split_at(Recurrent::arity(false).0);
    let (results, mut positions): (Vec<&TensorType>, _) = (call.tensor_results().collect(), 0..);
    let mut operand = |ty: &TensorType| take(DerivativeInput::Operand(positions.next().expect("it is endless")), ty);
    let mut args: Vec<_> = slots.iter().map(|arg| arg.map(&mut operand)).collect();
    args.push(Arg::Tensor(take(DerivativeInput::Result(3), results[3])));
    for (at, ty) in results[..3].iter().enumerate() {
        args.push(if ty.rank() == 1 { Arg::None } else { Arg::Tensor(take(DerivativeInput::Tangent(at), ty)) });
    }
    args.extend(options.iter().take(2).map(|option| option.map(&mut |_| unreachable!("an option is no tensor"))));
    args.push(Arg::List(slots.iter().map(|slot| Arg::Scalar(matches!(slot, Arg::Tensor(_)).into())).collect()));

    let mut backward = Call::new(layers::recurrent_backward, args, call.loc.clone());
    for slot in slots {
        let sizes = if let Arg::Tensor(ty) = slot { ty.sizes.clone() } else { vec![Size::ZERO] };
        let gradient = define(&mut body, TensorType::contiguous(results[0].dtype, results[0].device, sizes));
        backward.results.push(Outcome::Tensor(gradient));
        body.outputs.extend(matches!(slot, Arg::Tensor(_)).then_some(Arg::Tensor(gradient)));
    }
    body.statements.push(Statement::Compute { call: backward, derivative: None, checkpointed: false });
    Derivative { gradients: (0..body.outputs.len()).collect(), body, inputs }
}
