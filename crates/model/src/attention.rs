//! Other forms of the CPU's fused attention, for where neither its kernel nor our routine is to be had.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{
    Arg, BrokenIr, Call, CompileError, DType, OpId, Scalar, ScalarOp, Size, SourceLoc, TensorType, Unary, aten,
};
use firesteel_ops::rules::Args;
use firesteel_rewrite::{Copier, emit, with_type};
use rustc_hash::FxHashSet;

const FORWARD: OpId = aten::_scaled_dot_product_flash_attention_for_cpu;
const BACKWARD: OpId = aten::_scaled_dot_product_flash_attention_for_cpu_backward;

type Result<T> = std::result::Result<T, CompileError>;

pub(crate) fn is_fused(op: OpId) -> bool {
    matches!(op, FORWARD | BACKWARD)
}

/// Spells each out as products and a softmax. With `by_library`, a forward whose normalizer nothing reads is instead left
/// to PyTorch's public operator, which chooses a kernel for its device.
pub(crate) fn unfused(graph: &Graph, by_library: bool) -> Result<Graph> {
    let operands = graph.nodes.values().flat_map(|node| node.call.operands());
    let ends = graph.outputs.iter().chain(graph.overwrites.iter().map(|(_, value)| value));
    let used: FxHashSet<Value> = operands.chain(ends).copied().collect();
    let (mut copier, mut new) = Copier::with_inputs(graph);
    for (id, node) in &graph.nodes {
        if !is_fused(node.call.op) {
            copier.node(&mut new, id);
            continue;
        }
        let call = node.call.with_operands(|&operand| copier.copy_of(operand));
        let attention = Attention::of(&call, &new).ok_or_else(|| BrokenIr(format!("{} is mistyped", call.op)))?;
        let (old, mut writer) =
            (Vec::from_iter(node.call.tensor_results()), Writer { graph: &mut new, loc: &call.loc });
        let needs_only_output = call.op == FORWARD && old[1..].iter().all(|normalizer| !used.contains(normalizer));
        let results = match attention.saved {
            None if by_library && needs_only_output && !(attention.causal && attention.mask.is_some()) => {
                vec![attention.call_library(&mut writer, graph, id)]
            }
            None => attention.forward(&mut writer)?,
            Some(saved) => attention.backward(&mut writer, saved)?,
        };
        for (&old, result) in old.into_iter().zip(results) {
            let result = writer.cast(result, graph.ty(old).dtype)?;
            copier.bind(old, with_type(writer.graph, result, graph.ty(old), &call.loc));
        }
    }
    copier.finish(&mut new);
    new.map_regions(|body| unfused(body, by_library))
}

struct Attention {
    query: Value,
    key: Value,
    value: Value,
    mask: Option<Value>,
    causal: bool,
    scale: Scalar,
    /// In a backward: the output's gradient, the output and the normalizer.
    saved: Option<[Value; 3]>,
    /// Batch, head, query and key.
    scores: [Size; 4],
    key_heads: Size,
}

struct Writer<'a> {
    graph: &'a mut Graph,
    loc: &'a SourceLoc,
}

fn number<T>(number: impl Into<Scalar>) -> Arg<T> {
    Arg::Scalar(number.into())
}

impl Attention {
    fn of(call: &Call<Value>, graph: &Graph) -> Option<Self> {
        let (args, is_backward) = (Args(call.args.clone()), call.op == BACKWARD);
        let [query, key, value] = [0, 1, 2].map(|at| args.tensor(at + usize::from(is_backward)));
        let [dropout, causal, mask, scale] = std::array::from_fn(|at| at + if is_backward { 6 } else { 3 });
        let [batch, heads, queries, features] = graph.ty(query?).sizes.clone().try_into().ok()?;
        let [_, key_heads, keys, _] = graph.ty(key?).sizes.clone().try_into().ok()?;
        if args.given(dropout) && args.number(dropout) != Some(0.0) {
            return None;
        }
        let root = Scalar::apply(ScalarOp::Math(Unary::Sqrt), &[features.into()]);
        Some(Self {
            query: query?,
            key: key?,
            value: value?,
            mask: args.tensor(mask),
            causal: args.flag(causal)?,
            scale: args.scalar_or(scale, Scalar::apply(ScalarOp::TrueDiv, &[1.0.into(), root]))?,
            saved: if is_backward { Some([args.tensor(0)?, args.tensor(4)?, args.tensor(5)?]) } else { None },
            scores: [batch, heads, queries, keys],
            key_heads,
        })
    }

    fn call_library(&self, writer: &mut Writer, old: &Graph, node: NodeId) -> Value {
        let mut args = Vec::from([self.query, self.key, self.value].map(Arg::Tensor));
        args.extend([self.mask.map_or(Arg::None, Arg::Tensor), number(0.0), number(self.causal)]);
        args.extend([number(self.scale.clone()), number(self.key_heads != self.scores[1])]);
        let call = Call::new(OpId::named("aten.scaled_dot_product_attention.default"), args, writer.loc.clone());
        let output = old.nodes[node].call.tensor_results().next().expect("it has an output");
        writer.graph.push_one(call, old.ty(*output).clone())
    }

    fn forward(&self, writer: &mut Writer) -> Result<Vec<Value>> {
        let scores = self.masked_scores(writer)?;
        let normalizer = writer.apply(aten::logsumexp, scores, [Arg::sizes(&[3.into()]), number(false)])?;
        // A query that may see no key gives zeros.
        let is_blind = writer.apply(aten::isneginf, normalizer, [])?;
        let normalizer = writer.apply(aten::masked_fill::Scalar, normalizer, [Arg::Tensor(is_blind), number(0.0)])?;
        let weights = writer.weights(scores, normalizer)?;
        Ok(vec![self.product(writer, (weights, false), (self.value, false), self.query)?, normalizer])
    }

    fn backward(&self, writer: &mut Writer, [tangent, output, normalizer]: [Value; 3]) -> Result<Vec<Value>> {
        let scores = self.masked_scores(writer)?;
        let weights = writer.weights(scores, normalizer)?;
        let (tangent, output) = (writer.widen(tangent)?, writer.widen(output)?);
        let mean = writer.apply(aten::mul::Tensor, tangent, [Arg::Tensor(output)])?;
        let mean = writer.apply(aten::sum::dim_IntList, mean, [Arg::sizes(&[3.into()]), number(true)])?;
        let by_weights = self.product(writer, (tangent, false), (self.value, true), scores)?;
        let by_scores = writer.apply(aten::sub::Tensor, by_weights, [Arg::Tensor(mean)])?;
        let by_scores = writer.apply(aten::mul::Tensor, by_scores, [Arg::Tensor(weights)])?;
        let by_scores = writer.apply(aten::mul::Tensor, by_scores, [number(self.scale.clone())])?;
        Ok(vec![
            self.product(writer, (by_scores, false), (self.key, false), self.query)?,
            self.product(writer, (by_scores, true), (self.query, false), self.key)?,
            self.product(writer, (weights, true), (tangent, false), self.value)?,
        ])
    }

    fn masked_scores(&self, writer: &mut Writer) -> Result<Value> {
        let [query, key] = [(self.query, false), (self.key, true)].map(|factor| self.matrices(writer, factor));
        let scores = writer.apply(aten::bmm, query?, [Arg::Tensor(key?)])?;
        let scores = writer.apply(aten::view, scores, [Arg::sizes(&self.scores)])?;
        let mut scores = writer.apply(aten::mul::Tensor, scores, [number(self.scale.clone())])?;
        if let Some(mask) = self.mask {
            scores = writer.apply(aten::add::Tensor, scores, [Arg::Tensor(mask)])?;
        }
        if self.causal {
            let device = Arg::Device(writer.graph.ty(scores).device);
            let args = vec![Arg::sizes(&self.scores[2..]), Arg::DType(DType::Bool), Arg::None, device];
            let all = emit(writer.graph, aten::ones, args, writer.loc)?;
            let later = Arg::Tensor(writer.apply(aten::triu, all, [number(1)])?);
            scores = writer.apply(aten::masked_fill::Scalar, scores, [later, number(f64::NEG_INFINITY)])?;
        }
        Ok(scores)
    }

    /// One wide matrix for each head of keys, with the rows of all heads that share it, and transposed if asked.
    fn matrices(&self, writer: &mut Writer, (tensor, transposed): (Value, bool)) -> Result<Value> {
        let TensorType { sizes, .. } = writer.graph.ty(tensor).clone();
        let sizes = [&sizes[0] * &self.key_heads, sizes[1].floor_div(&self.key_heads) * &sizes[2], sizes[3].clone()];
        let wide = writer.widen(tensor)?;
        let matrices = writer.apply(aten::view, wide, [Arg::sizes(&sizes)])?;
        if transposed { writer.apply(aten::transpose::int, matrices, [number(1), number(2)]) } else { Ok(matrices) }
    }

    /// With the sizes of `like`.
    fn product(&self, writer: &mut Writer, left: (Value, bool), right: (Value, bool), like: Value) -> Result<Value> {
        let (left, right) = (self.matrices(writer, left)?, self.matrices(writer, right)?);
        let product = writer.apply(aten::bmm, left, [Arg::Tensor(right)])?;
        writer.apply(aten::view, product, [Arg::sizes(&writer.graph.ty(like).sizes)])
    }
}

impl Writer<'_> {
    fn apply<const N: usize>(&mut self, op: OpId, first: Value, rest: [Arg<Value>; N]) -> Result<Value> {
        emit(self.graph, op, [Arg::Tensor(first)].into_iter().chain(rest).collect(), self.loc)
    }

    fn cast(&mut self, value: Value, dtype: DType) -> Result<Value> {
        if self.graph.ty(value).dtype == dtype {
            Ok(value)
        } else {
            self.apply(aten::_to_copy, value, [Arg::DType(dtype)])
        }
    }

    fn widen(&mut self, value: Value) -> Result<Value> {
        self.cast(value, self.graph.ty(value).dtype.widened())
    }

    fn weights(&mut self, scores: Value, normalizer: Value) -> Result<Value> {
        let by_row = self.apply(aten::unsqueeze, normalizer, [number(3)])?;
        let shifted = self.apply(aten::sub::Tensor, scores, [Arg::Tensor(by_row)])?;
        self.apply(aten::exp, shifted, [])
    }
}
