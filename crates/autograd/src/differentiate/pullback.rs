//! The derivative of a call that holds regions is another such call: a branch on the same predicate, a loop over the same
//! rows in the other direction, or an invocation. It reads the first call's operands and [residuals](crate::partition::residuals).
//!
//! As in eager, an operand of a branch or a loop gets a gradient of zeros where a body gives it none.

use firesteel_ir::graph::DerivativeInput::{self, Operand, Result as Residual, Tangent};
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{
    Arg, Call, CompileError, Control, Effect, Flow, Loop, Outcome, Region, Size, SourceLoc, TensorType, Trips, aten,
};
use firesteel_rewrite::{Copier, emit, push_zeros, with_type};
use rustc_hash::FxHashMap;

use crate::differentiate::recompute::{binders, lacking, unsupported};
use crate::differentiate::{Joint, differentiate};

type Gradients = Vec<Option<Value>>;

/// The backwards of the regions that one graph invokes, by the results that get tangents and the operands that are wanted.
#[derive(Default)]
pub struct Pullbacks(FxHashMap<(Region, Vec<bool>, Vec<bool>), Invoked>);

struct Invoked {
    body: Region,
    sources: Vec<DerivativeInput>,
    /// The operand whose gradient each output is.
    receivers: Vec<usize>,
}

impl Pullbacks {
    /// Appends the backward of `call`, which means `control`, and gives the gradient of each of its operands.
    pub fn append(
        &mut self,
        graph: &mut Graph,
        call: &Call<Value>,
        control: &Control<Value>,
        tangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Gradients, CompileError> {
        let mut site = Site { graph, call, control, tangents, wanted: &wanted[..control.operands.len()] };
        let gradients = match &control.flow {
            Flow::Invoke(body) => site.invocation(body, self),
            Flow::If { predicate, then, otherwise } => site.branch(*predicate, [then, otherwise]),
            Flow::Loop(body, looping) => site.reversed_loop(body.get()?, looping),
        };
        gradients.map_err(|error| error.at(&call.loc))
    }
}

/// The call that is being differentiated.
struct Site<'a> {
    graph: &'a mut Graph,
    call: &'a Call<Value>,
    control: &'a Control<Value>,
    tangents: &'a [Option<Value>],
    wanted: &'a [bool],
}

impl Site<'_> {
    fn invocation(&mut self, region: &Region, known: &mut Pullbacks) -> Result<Gradients, CompileError> {
        let key = (region.clone(), self.seeded(), self.wanted.to_vec());
        if !known.0.contains_key(&key) {
            let mut backward = Draft::of(region.get()?, 0, self.control.residuals, &key.1, self.wanted)?;
            let receivers = (0..self.wanted.len()).filter(|&at| backward.gradients[at].is_some()).collect();
            backward.graph.outputs = backward.gradients.iter().flatten().copied().collect();
            let sources = backward.sources().collect();
            known.0.insert(key.clone(), Invoked { body: Region::new(backward.graph), sources, receivers });
        }
        let Invoked { body, sources, receivers } = &known.0[&key];
        let operands = sources.iter().map(|&source| self.value(source)).collect();
        let results = self.emit(Flow::Invoke(body.clone()), operands, None)?;
        let mut gradients = vec![None; self.wanted.len()];
        receivers.iter().zip(results).for_each(|(&at, result)| gradients[at] = Some(result));
        Ok(gradients)
    }

    fn branch(&mut self, predicate: Value, regions: [&Region; 2]) -> Result<Gradients, CompileError> {
        let draft = |region: &Region| Draft::of(region.get()?, 0, self.control.residuals, &self.seeded(), self.wanted);
        let drafts = [draft(regions[0])?, draft(regions[1])?];
        let mut sources: Vec<_> = drafts[0].sources().collect();
        sources.extend(drafts[1].sources().filter(|&source| drafts[0].input(source).is_none()));
        let operands: Vec<_> = sources.iter().map(|&source| self.value(source)).collect();
        let receivers: Vec<_> = (0..self.wanted.len()).filter(|&at| self.wanted[at]).collect();
        let [then, otherwise] = drafts.map(|mut draft| {
            let mut input = |(&source, &operand)| draft.input_or_new(source, self.graph.ty(operand));
            draft.graph.inputs = sources.iter().zip(&operands).map(&mut input).collect();
            for &at in &receivers {
                let ty = self.graph.ty(self.control.operands[at]).densified();
                let gradient = draft.gradient_or_zeros(at, &ty, &self.call.loc);
                let gradient = with_type(&mut draft.graph, gradient, &ty, &self.call.loc);
                draft.graph.outputs.push(gradient);
            }
            Region::new(draft.graph)
        });
        let results = self.emit(Flow::If { predicate, then, otherwise }, operands, None)?;
        Ok(self.or_zeros(receivers.into_iter().zip(results)))
    }

    /// Carries the tangents of what was carried, and sums the gradients of what every turn reads.
    fn reversed_loop(&mut self, body: &Graph, looping: &Loop) -> Result<Gradients, CompileError> {
        let (&Loop { carried, scanned, ref trips }, loc) = (looping, &self.call.loc);
        let flows = |at: usize| body.values[body.inputs[at]].requires_grad;
        let (mut seeded, mut wanted) = (self.seeded(), self.wanted.to_vec());
        (0..carried).for_each(|at| (seeded[at], wanted[at]) = (flows(at), flows(at)));
        let mut draft = Draft::of(body, carried, self.control.residuals, &seeded, &wanted)?;

        // Each input of the new body with its operand, and the operand of ours whose gradient each output is.
        let (mut inputs, mut receivers) = (Vec::new(), Vec::new());
        for at in (0..carried).filter(|&at| flows(at)) {
            let ty = body.ty(body.outputs[at]).densified();
            let last = self.tangents[at].unwrap_or_else(|| push_zeros(self.graph, &ty, loc));
            inputs.push((draft.input_or_new(Tangent(at), &ty), last));
            let gradient = draft.gradient_or_zeros(at, &ty, loc);
            draft.graph.outputs.push(gradient);
            receivers.push(at);
        }
        for at in carried + scanned..wanted.len() {
            let Some(gradient) = draft.gradients[at] else { continue };
            let ty = draft.graph.ty(gradient).densified();
            let sum = draft.graph.add_input(ty.clone(), false);
            inputs.push((sum, push_zeros(self.graph, &ty, loc)));
            let sum = emit(&mut draft.graph, aten::add::Tensor, vec![Arg::Tensor(sum), Arg::Tensor(gradient)], loc)?;
            draft.graph.outputs.push(sum);
            receivers.push(at);
        }
        let now_carried = inputs.len();
        for at in carried..carried + scanned {
            draft.graph.outputs.extend(draft.gradients[at]);
            receivers.extend(draft.gradients[at].map(|_| at));
        }
        let read = draft.inputs.iter().filter(|(source, _)| !matches!(source, &Tangent(at) if at < carried));
        let (captured, rows): (Vec<_>, Vec<_>) =
            read.partition(|(source, _)| matches!(source, &Operand(at) if at >= carried + scanned));
        inputs.extend(rows.iter().chain(&captured).map(|&&(source, input)| (input, self.value(source))));

        let count = self.control.flow.rows(self.call).ok_or_else(|| unsupported("a loop without a count"))?;
        let trips =
            Trips::Counted { count: count.clone(), reverse: !matches!(trips, Trips::Counted { reverse: true, .. }) };
        let reversed = Loop { carried: now_carried, scanned: rows.len(), trips };
        let operands;
        (draft.graph.inputs, operands) = inputs.into_iter().unzip();
        let results =
            self.emit(Flow::Loop(Region::new(draft.graph), reversed), operands, Some((now_carried, count)))?;
        Ok(self.or_zeros(receivers.into_iter().zip(results)))
    }

    fn seeded(&self) -> Vec<bool> {
        self.tangents.iter().map(Option::is_some).collect()
    }

    fn value(&self, source: DerivativeInput) -> Value {
        let found = match source {
            Operand(at) => Some(self.control.operands[at]),
            Residual(at) => self.call.results[at].tensor().copied(),
            Tangent(at) => self.tangents[at],
        };
        found.expect("a backward reads only what its call has")
    }

    /// `stacks` are the position of the first result that has a row for each turn, and their number.
    fn emit(
        &mut self,
        flow: Flow<Value>,
        operands: Vec<Value>,
        stacks: Option<(usize, Size)>,
    ) -> Result<Vec<Value>, CompileError> {
        let bodies = flow.regions().map(Region::get::<Graph>).collect::<Result<Vec<_>, _>>()?;
        let ty = |(at, &output): (usize, &Value)| match &stacks {
            Some((first, rows)) if at >= *first => Outcome::Tensor(bodies[0].ty(output).stacked(rows.clone())),
            _ => Outcome::Tensor(bodies[0].ty(output).densified()),
        };
        let types = bodies[0].outputs.iter().enumerate().map(ty).collect();
        let call = Control { flow, operands, residuals: 0 }.into_call(self.call.loc.clone());
        let node = self.graph.push(Call { effect: call.effect_of_regions(), ..call }, types);
        Ok(self.graph.nodes[node].call.tensor_results().copied().collect())
    }

    /// A gradient for each wanted operand, given some of them by position.
    fn or_zeros(&mut self, given: impl Iterator<Item = (usize, Value)>) -> Gradients {
        let given: FxHashMap<_, _> = given.collect();
        let mut gradient = |at: usize| {
            let ty = self.graph.ty(self.control.operands[at]).clone();
            given.get(&at).copied().unwrap_or_else(|| push_zeros(self.graph, &ty, &self.call.loc))
        };
        (0..self.wanted.len()).map(|at| self.wanted[at].then(|| gradient(at))).collect()
    }
}

/// The backward of a body, before it has outputs and an order for its inputs.
struct Draft {
    graph: Graph,
    /// What each input stands for, in the call that is differentiated.
    inputs: Vec<(DerivativeInput, Value)>,
    /// One for each input of the body.
    gradients: Gradients,
}

impl Draft {
    /// `seeded` has an entry for each output of `body`, and `wanted` for each input.
    fn of(
        body: &Graph,
        carried: usize,
        residuals: usize,
        seeded: &[bool],
        wanted: &[bool],
    ) -> Result<Self, CompileError> {
        let is_seed = |&at: &usize| seeded[at] && body.values[body.outputs[at]].requires_grad;
        let seeds: Vec<_> = (0..body.outputs.len()).filter(is_seed).collect();
        let types: Vec<_> = seeds.iter().map(|&at| (body.outputs[at], body.ty(body.outputs[at]).densified())).collect();
        let receivers: Vec<_> = (0..wanted.len()).filter(|&at| wanted[at]).collect();
        let joint = differentiate_body(body, &types, &receivers.iter().map(|&at| body.inputs[at]).collect::<Vec<_>>())?;

        let lent = (carried..body.inputs.len()).map(|at| (body.inputs[at], Operand(at)));
        let saved = (body.outputs.len() - residuals..body.outputs.len()).map(|at| (body.outputs[at], Residual(at)));
        let mut held: FxHashMap<Value, DerivativeInput> = lent.chain(saved).collect();
        if !lacking(body, &joint.needed, |value| held.contains_key(&value), &[])?.is_empty() {
            return Err(unsupported("the gradient of a region that has no residuals"));
        }
        held.extend(joint.tangents.iter().copied().zip(seeds.into_iter().map(Tangent)));

        let (mut copier, mut graph, mut inputs) = (Copier::new(&joint.graph), Graph::default(), Vec::new());
        let mut fetch = |copier: &mut Copier, graph: &mut Graph, value: Value| {
            let first = graph.nodes.len();
            let copy = copier.demand_or(graph, value, |graph, value| {
                let source = *held.get(&value)?;
                let input = graph.add_input(joint.graph.ty(value).densified(), false);
                inputs.push((source, input));
                Some(input)
            });
            // The forward has made their checks.
            let repeats = graph.nodes.values_mut().skip(first).filter(|node| node.call.effect == Effect::Checked);
            repeats.for_each(|node| node.call.effect = Effect::Pure);
            copy
        };
        for node in binders(body).chain(joint.backward.iter().copied()) {
            joint.graph.nodes[node].call.operands().into_iter().for_each(|&it| _ = fetch(&mut copier, &mut graph, it));
            copier.node(&mut graph, node);
        }
        let mut gradients = vec![None; wanted.len()];
        for (at, gradient) in receivers.into_iter().zip(&joint.gradients) {
            gradients[at] = gradient.map(|gradient| fetch(&mut copier, &mut graph, gradient));
        }
        Ok(Self { graph, inputs, gradients })
    }

    fn sources(&self) -> impl Iterator<Item = DerivativeInput> {
        self.inputs.iter().map(|&(source, _)| source)
    }

    fn input(&self, source: DerivativeInput) -> Option<Value> {
        self.inputs.iter().find(|&&(own, _)| own == source).map(|&(_, input)| input)
    }

    fn input_or_new(&mut self, source: DerivativeInput, ty: &TensorType) -> Value {
        self.input(source).unwrap_or_else(|| self.graph.add_input(ty.densified(), false))
    }

    fn gradient_or_zeros(&mut self, at: usize, ty: &TensorType, loc: &SourceLoc) -> Value {
        self.gradients[at].unwrap_or_else(|| push_zeros(&mut self.graph, ty, loc))
    }
}

pub fn differentiate_body(
    body: &Graph,
    seeds: &[(Value, TensorType)],
    wanted: &[Value],
) -> Result<Joint, CompileError> {
    let joint = differentiate(body, seeds, wanted)?;
    let is_sparse = joint.gradients.iter().flatten().any(|&gradient| joint.graph.ty(gradient).opaque);
    if is_sparse || !joint.buffers.is_empty() || joint.refusal.is_some() {
        return Err(unsupported("a region whose backward is sparse, writes or raises"));
    }
    Ok(joint)
}
