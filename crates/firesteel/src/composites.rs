//! The operators by which `torch.nn` calls convolution, attention and recurrent layers, as calls of simpler ones.

use firesteel_ir::trace::Tensor;
use firesteel_ir::{Arg, DType, OpId, Scalar, ScalarOp, Size, SourceLoc, Unary, aten, layers};
use firesteel_ops::rules::{Args, replaced};

use crate::error::{Error, Result};
use crate::record::Recorder;

/// Records the operator of this name and gives its results, if it is one of them.
pub fn record(
    recorder: &mut Recorder,
    name: &str,
    args: &[Arg<Tensor>],
    loc: &SourceLoc,
) -> Option<Result<Vec<Tensor>>> {
    let name = name.strip_prefix("aten.").unwrap_or(name);
    let name = [".default", ".input"].iter().find_map(|overload| name.strip_suffix(overload)).unwrap_or(name);
    let mut composite = Composite { recorder, name, args: Args(args.to_vec()), loc };
    Some(match name {
        "conv1d" | "conv2d" | "conv3d" => composite.convolution(false),
        "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d" => composite.convolution(true),
        "scaled_dot_product_attention" => composite.attention(),
        "lstm" | "gru" | "rnn_tanh" | "rnn_relu" => composite.recurrent_layers(),
        _ => return None,
    })
}

struct Composite<'a> {
    recorder: &'a mut Recorder,
    name: &'a str,
    args: Args<Tensor>,
    loc: &'a SourceLoc,
}

fn number(number: impl Into<Scalar>) -> Arg<Tensor> {
    Arg::Scalar(number.into())
}

impl Composite<'_> {
    fn needs(&self, what: &str) -> Error {
        Error::invalid(format!("{} needs {what}", self.name), self.loc)
    }

    fn sizes(&self, tensor: Tensor) -> Vec<Size> {
        self.recorder.ty(tensor).sizes.clone()
    }

    fn call(&mut self, op: OpId, args: Vec<Arg<Tensor>>) -> Result<Vec<Tensor>> {
        Ok(self.recorder.call(op, args, true, self.loc)?.into_iter().flatten().collect())
    }

    fn apply<const N: usize>(&mut self, op: OpId, first: Tensor, rest: [Arg<Tensor>; N]) -> Result<Tensor> {
        Ok(self.call(op, [Arg::Tensor(first)].into_iter().chain(rest).collect())?[0])
    }

    fn join(&mut self, op: OpId, tensors: &[Tensor], dim: i64) -> Result<Tensor> {
        Ok(self.call(op, vec![Arg::List(tensors.iter().copied().map(Arg::Tensor).collect()), number(dim)])?[0])
    }

    fn convolution(&mut self, transposed: bool) -> Result<Vec<Tensor>> {
        let sides = self.name.bytes().find(u8::is_ascii_digit).map_or(0, |digit| usize::from(digit - b'0'));
        if self.args.tensor(0).is_none_or(|input| self.sizes(input).len() != sides + 2) {
            return Err(self.needs(&format!("a batch, with {} dimensions", sides + 2)));
        }
        let steps = |at: Option<usize>, default: i64| {
            let given =
                at.filter(|&at| self.args.given(at)).map_or(Some(vec![default.into()]), |at| self.args.sizes(at));
            let given = given.ok_or_else(|| self.needs("numbers for its stride, padding and dilation"))?;
            Ok(Arg::sizes(&if given.len() == 1 { vec![given[0].clone(); sides] } else { given }))
        };
        let (dilation, output_padding) = if transposed { (7, Some(5)) } else { (5, None) };
        let mut args = Vec::from([0, 1, 2].map(|at| self.args.arg(at)));
        args.extend([steps(Some(3), 1)?, steps(Some(4), 0)?, steps(Some(dilation), 1)?, number(transposed)]);
        args.extend([steps(output_padding, 0)?, if self.args.given(6) { self.args.arg(6) } else { number(1) }]);
        self.call(aten::convolution, args)
    }

    /// Spelled out, so that it has every derivative. The compiler fuses it again where that pays.
    fn attention(&mut self) -> Result<Vec<Tensor>> {
        let [Some(query), Some(key), Some(value)] = [0, 1, 2].map(|at| self.args.tensor(at)) else {
            return Err(self.needs("a query, a key and a value"));
        };
        if self.args.given(4) && self.args.number(4) != Some(0.0) {
            return Err(Error::needs_pytorch("attention with dropout", self.loc));
        }
        let ([of_query, of_key, of_value], dtype) =
            ([query, key, value].map(|it| self.sizes(it)), self.recorder.ty(query).dtype);
        let (Some(outer), causal) = (of_query.len().checked_sub(2), self.args.flag(5) == Some(true)) else {
            return Err(self.needs("tensors of two dimensions or more"));
        };
        // Several neighbouring heads of queries may share one of keys.
        let shared = outer.checked_sub(1).filter(|_| self.args.flag(7) == Some(true));
        let agree = |dim: usize| {
            of_key[dim].may_equal(&of_value[dim]) && (Some(dim) == shared || of_key[dim].may_equal(&of_query[dim]))
        };
        if [of_key.len(), of_value.len()] != [outer + 2; 2] || !(0..outer).all(agree) {
            return Err(self.needs("the same leading sizes for the query, the key and the value"));
        }
        let matrices = |this: &mut Self, tensor: Tensor| {
            let sizes = this.sizes(tensor);
            let rows = shared.map_or(Size::ONE, |dim| sizes[dim].floor_div(&of_key[dim])) * &sizes[outer];
            let wide = this.cast(tensor, dtype.widened())?;
            this.apply(
                aten::reshape,
                wide,
                [Arg::sizes(&[Size::product(&of_key[..outer]), rows, sizes[outer + 1].clone()])],
            )
        };
        let (queries, keys) = (matrices(self, query)?, matrices(self, key)?);
        let keys = self.apply(aten::transpose::int, keys, [number(1), number(2)])?;
        let scores = self.apply(aten::bmm, queries, [Arg::Tensor(keys)])?;
        let of_scores = replaced(&of_query, outer + 1, &of_key[outer]);
        let scores = self.apply(aten::reshape, scores, [Arg::sizes(&of_scores)])?;
        let root = Scalar::apply(ScalarOp::Math(Unary::Sqrt), &[of_query[outer + 1].clone().into()]);
        let scale = self.args.scalar_or(6, Scalar::apply(ScalarOp::TrueDiv, &[1.0.into(), root]));
        let scale = scale.ok_or_else(|| self.needs("a number for its scale"))?;
        let mut scores = self.apply(aten::mul::Scalar, scores, [number(scale)])?;
        let mut masks = Vec::from_iter(self.args.tensor(3));
        if causal {
            let all = self.call(aten::ones, vec![Arg::sizes(&of_scores[outer..]), Arg::DType(DType::Bool)])?[0];
            masks.push(self.apply(aten::tril, all, [number(0)])?);
        }
        for mask in masks {
            scores = if self.recorder.ty(mask).dtype == DType::Bool {
                let hidden = Arg::Tensor(self.apply(aten::logical_not, mask, [])?);
                self.apply(aten::masked_fill::Scalar, scores, [hidden, number(f64::NEG_INFINITY)])?
            } else {
                self.apply(aten::add::Tensor, scores, [Arg::Tensor(mask)])?
            };
        }
        let weights = self.apply(aten::_safe_softmax, scores, [number(-1)])?;
        let (weights, values) = (matrices(self, weights)?, matrices(self, value)?);
        let output = self.apply(aten::bmm, weights, [Arg::Tensor(values)])?;
        let output =
            self.apply(aten::reshape, output, [Arg::sizes(&replaced(&of_query, outer + 1, &of_value[outer + 1]))])?;
        Ok(vec![self.cast(output, dtype)?])
    }

    fn cast(&mut self, tensor: Tensor, dtype: DType) -> Result<Tensor> {
        if self.recorder.ty(tensor).dtype == dtype {
            Ok(tensor)
        } else {
            self.apply(aten::_to_copy, tensor, [Arg::DType(dtype)])
        }
    }

    /// `input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first`.
    fn recurrent_layers(&mut self) -> Result<Vec<Tensor>> {
        let [has_biases, trains, is_bidirectional, is_batch_first] =
            [3, 6, 7, 8].map(|at| self.args.flag(at) == Some(true));
        let (layers, directions) =
            (self.args.int_or(4, 1).unwrap_or(0).max(0) as usize, 1 + usize::from(is_bidirectional));
        let (Some(mut sequence), Some(states), Some(params)) =
            (self.args.tensor(0), self.args.tensors(1), self.args.tensors(2))
        else {
            return Err(self.needs("an input, the first states and a list of parameters"));
        };
        if trains && self.args.number(5).is_some_and(|rate| rate != 0.0) {
            return Err(Error::needs_pytorch("a recurrent layer with dropout", self.loc));
        }
        let (cells, plain) = (layers.saturating_mul(directions), if has_biases { 4 } else { 2 });
        let each =
            [plain, plain + 1].into_iter().find(|&each| cells > 0 && cells.checked_mul(each) == Some(params.len()));
        let each = each.ok_or_else(|| self.needs(&format!("{plain} parameters for each layer and direction")))?;
        let is_stack = |&state: &Tensor| matches!(&self.sizes(state)[..], [count, _, _] if *count == cells as i64);
        if states.len() != 1 + usize::from(self.name == "lstm") || !states.iter().all(is_stack) {
            return Err(self.needs("first states with a matrix for each layer and direction"));
        }
        if is_batch_first {
            sequence = self.apply(aten::transpose::int, sequence, [number(0), number(1)])?;
        }
        sequence = self.recorder.contiguous_copy(sequence, self.loc);
        let (mut finals, mut outputs) = (vec![Vec::new(); states.len()], Vec::new());
        for (at, own) in params.chunks(each).enumerate() {
            let mut args = vec![Arg::None; 8];
            args[0] = Arg::Tensor(sequence);
            for (slot, &state) in states.iter().enumerate() {
                args[1 + slot] = Arg::Tensor(self.apply(aten::select::int, state, [number(0), number(at as i64)])?);
            }
            (3..3 + plain).chain([7]).zip(own).for_each(|(slot, &param)| args[slot] = Arg::Tensor(param));
            args.extend([Arg::Str(self.name.into()), number(at % directions == 1)]);
            let results = self.call(layers::recurrent, args)?;
            finals.iter_mut().zip(&results[1..]).for_each(|(all, &state)| all.push(state));
            outputs.push(results[0]);
            if outputs.len() == directions {
                sequence = self.join(aten::cat, &std::mem::take(&mut outputs), 2)?;
            }
        }
        if is_batch_first {
            sequence = self.apply(aten::transpose::int, sequence, [number(0), number(1)])?;
        }
        [Ok(sequence)].into_iter().chain(finals.iter().map(|states| self.join(aten::stack, states, 0))).collect()
    }
}
