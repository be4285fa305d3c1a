//! The stages in their order. Each is timed, logged, shown to the observer and, in a debug build, verified.

use std::borrow::Cow;
use std::time::Instant;

use firesteel_autograd::{Backward, Budget, Gradients, Origin, Prepared, Request, Results};
use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;
use firesteel_ir::{Bindings, BrokenIr, prim};
use firesteel_rewrite::{
    Hidden, assign_layouts, chunk_heads, concatenate_tiles, flatten_volumes, join_products, simplify, tile_attention,
};
use firesteel_target::Target;

use crate::specialize::Extra;
use crate::{Code, Convention, Error, Guards, Module, Observer, Options, PureGraph, Shown};

/// Differentiates a pure graph for a user's partitioner and compilers. It is told of the arguments that were added.
pub type Delegate<'a> = dyn Fn(Graph, &Boundary, &[Extra]) -> Result<Prepared, Error> + 'a;

/// Whether our dropout is known to equal the host's, for each one in a graph. Finding out means running both.
pub type DropoutProbe<'a> = dyn Fn(&Graph) -> Result<bool, Error> + 'a;

/// Whether our tiled attention is known to be right on the GPUs that a graph uses.
pub type AttentionProbe<'a> = dyn Fn(&prim::Graph) -> Result<bool, Error> + 'a;

/// A target, and what a front end adds to a compile. It keeps nothing, so one may be made for each use.
pub struct Driver<'a> {
    pub target: Target,
    pub observer: Option<Box<dyn Observer + 'a>>,
    pub delegate: Option<Box<Delegate<'a>>>,
    /// Without one, the target says whether dropout is fused.
    pub dropout_probe: Option<Box<DropoutProbe<'a>>>,
    pub attention_probe: Option<Box<AttentionProbe<'a>>>,
}

impl Driver<'_> {
    pub fn new(target: Target) -> Self {
        Self { target, observer: None, delegate: None, dropout_probe: None, attention_probe: None }
    }

    pub fn compile(&self, trace: &Trace, options: &Options) -> Result<Module, Error> {
        let Options { convention, budget, constants, sharing, origin } = options.clone();
        let mut trace = Cow::Borrowed(trace);
        let extras = match &sharing {
            Some(sharing) => sharing.describe_in(trace.to_mut(), constants.len())?,
            None => Vec::new(),
        };
        let (graph, boundary) = self.functionalize(&trace)?;
        let guards = Guards::new(&trace, &graph, &boundary, sharing.is_none());
        let seen = graph.outputs.len();
        let origin = origin.map(|origin| Origin { relay: extras.len() + constants.len() + origin.relay, ..origin });
        let pure = |_| PureGraph { graph: graph.clone(), boundary: boundary.clone(), origin: origin.clone(), budget };
        let pure = budget.bytes.map(pure);
        let code = match (convention, &self.delegate) {
            (Convention::Values, _) => self.whole_call(graph, &boundary, trace.outputs.len())?,
            (Convention::Autograd, Some(delegate)) => {
                self.code(self.timed("differentiate", || delegate(graph, &boundary, &extras))?, seen)?
            }
            (Convention::Autograd, None) => {
                self.code(self.differentiate(graph, &boundary, origin.as_ref(), budget, &Bindings::default())?, seen)?
            }
        };
        Ok(Module { sharing, extras, constants, guards, code, pure })
    }

    /// The program of one autograd node, for the tangents that have arrived.
    ///
    /// It may overwrite the saved tensors at the positions `donated`. Those at `channels_last` have that layout.
    pub fn backward(
        &self,
        backward: &Backward,
        request: &Request,
        donated: &[usize],
        channels_last: &[usize],
    ) -> Result<(Program, Results), Error> {
        if let Some(observer) = &self.observer {
            observer.made("derivatives", backward.unsimplified(request)?.graph.into_stage())?;
        }
        let Gradients { graph, results } = self.timed("differentiate", || backward.gradients(request))?;
        Ok((self.program("backward", &graph, Hidden { outputs: 0, channels_last }, donated)?, results))
    }

    /// The program that gives, from what a node has saved, the operands at these positions.
    pub fn recall(&self, backward: &Backward, operands: &[usize], channels_last: &[usize]) -> Result<Program, Error> {
        self.program("recall", &backward.recall(operands), Hidden { outputs: 0, channels_last }, &[])
    }

    pub fn functionalize(&self, trace: &Trace) -> Result<(Graph, Boundary), Error> {
        self.show("trace", trace)?;
        let pure = self.timed("functionalize", || firesteel_functionalize::functionalize(trace))?;
        let pure = self.pass_on("pure graph", pure)?;
        verify(&pure.0)?;
        Ok(pure)
    }

    /// Saves what `budget` allows where symbols have the values `sizes`, or else their hints.
    pub fn differentiate(
        &self,
        graph: Graph,
        boundary: &Boundary,
        origin: Option<&Origin>,
        budget: Budget,
        sizes: &Bindings,
    ) -> Result<Prepared, Error> {
        let mut graph = firesteel_rewrite::simplify_attention(graph, boundary)?;
        firesteel_rewrite::simplify_routing(&mut graph);
        let prepare = || firesteel_autograd::prepare_within(graph, boundary, origin, budget, sizes, &self.target);
        Ok(self.timed("differentiate", prepare)?)
    }

    /// Computes in the graph itself the gradients that it asks for.
    pub fn expand_gradients(&self, graph: &Graph) -> Result<Graph, Error> {
        Ok(self.timed("differentiate", || firesteel_autograd::expand_gradients(graph))?)
    }

    /// Takes a graph that is to run through all the later stages. It may overwrite the inputs at `donated`.
    pub fn program(&self, name: &str, graph: &Graph, hidden: Hidden, donated: &[usize]) -> Result<Program, Error> {
        let replaced = self.show(name, graph)?;
        self.schedule(&self.lower(replaced.as_ref().unwrap_or(graph), hidden)?, donated)
    }

    /// Tiles attention, chunks logits, joins products, chooses layouts, and lowers the result.
    pub fn lower(&self, graph: &Graph, hidden: Hidden) -> Result<prim::Graph, Error> {
        let target = match &self.dropout_probe {
            Some(probe) => self.target.with_fused_dropout(probe(graph)?),
            None => self.target,
        };
        let primitives = self.timed("lower", || {
            let tiled = tile_attention(graph, &target)?.map(|tiled| simplify(&tiled.graph));
            let mut graph = tiled.map_or(Cow::Borrowed(graph), Cow::Owned);
            graph = chunk_heads(&graph, &target)?.map_or(graph, Cow::Owned);
            graph = concatenate_tiles(&graph).map_or(graph, Cow::Owned);
            graph = join_products(&graph, &target).map_or(graph, Cow::Owned);
            graph = flatten_volumes(&graph, &target).map_or(graph, Cow::Owned);
            graph = assign_layouts(&graph, hidden, &target).map_or(graph, Cow::Owned);
            if matches!(graph, Cow::Owned(_)) || self.observer.is_some() {
                self.show("layouts", &*graph)?;
            }
            verify(&graph)?;
            Ok::<_, Error>(firesteel_rewrite::lower(&graph, &target)?)
        })?;
        if cfg!(debug_assertions) {
            primitives.verify()?;
        }
        self.pass_on("primitives", primitives)
    }

    pub fn schedule(&self, primitives: &prim::Graph, donated: &[usize]) -> Result<Program, Error> {
        let mut target = self.target;
        if let Some(probe) = &self.attention_probe {
            target.gpu.tiles_attention = probe(primitives)?;
        }
        let program = self.timed("schedule", || firesteel_schedule::schedule_donating(primitives, donated, &target))?;
        self.pass_on("program", program)
    }

    /// Reports how long a pass takes. A front end's linking is one too.
    pub fn timed<T>(&self, pass: &str, work: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = work();
        let time = start.elapsed();
        tracing::info!("{pass} took {time:.1?}");
        if let Some(observer) = &self.observer {
            observer.took(pass, time);
        }
        result
    }

    /// The caller sees the first `seen` outputs of the forward.
    pub(crate) fn code(&self, prepared: Prepared, seen: usize) -> Result<Code, Error> {
        let Prepared { forward, backwards, plan, footprint } = prepared;
        tracing::debug!("call plan:\n{plan}");
        if let Some(observer) = &self.observer {
            observer.decided(backwards.iter().flat_map(|backward| backward.decisions.iter().cloned()).collect())?;
        }
        let hidden = Hidden { outputs: forward.outputs.len() - seen, channels_last: &[] };
        Ok(Code { forward: self.program("forward", &forward, hidden, &[])?, plan, backwards, footprint })
    }

    fn whole_call(&self, graph: Graph, boundary: &Boundary, outputs: usize) -> Result<Code, Error> {
        let forward = self.program("graph", &self.values_graph(graph, boundary, outputs)?, Hidden::default(), &[])?;
        Ok(Code { forward, plan: Default::default(), backwards: Vec::new(), footprint: Default::default() })
    }

    /// A graph that gives just the trace's `outputs`, which are the graph's last, and leaves nothing to a plan.
    pub fn values_graph(&self, graph: Graph, boundary: &Boundary, outputs: usize) -> Result<Graph, Error> {
        let mut graph = firesteel_rewrite::simplify_attention(graph, boundary)?;
        // There is no autograd outside to tell of a write, so every input is simply overwritten.
        for write in &boundary.writes {
            if let Some(history) = write.history {
                graph.overwrites.push((write.argument, graph.outputs[history]));
            }
        }
        graph.outputs.drain(..graph.outputs.len() - outputs);
        self.expand_gradients(&graph)
    }

    /// Gives what the observer wants in its place, if anything.
    fn show<T: Shown>(&self, name: &str, stage: &T) -> Result<Option<T>, Error> {
        tracing::debug!("{name}:\n{}", firesteel_text::print(stage));
        let Some(observer) = &self.observer else { return Ok(None) };
        Ok(observer.made(name, stage.clone().into_stage())?.and_then(T::from_stage))
    }

    fn pass_on<T: Shown>(&self, name: &str, stage: T) -> Result<T, Error> {
        Ok(self.show(name, &stage)?.unwrap_or(stage))
    }
}

fn verify(graph: &Graph) -> Result<(), BrokenIr> {
    if cfg!(debug_assertions) { firesteel_ops::verify(graph) } else { Ok(()) }
}
