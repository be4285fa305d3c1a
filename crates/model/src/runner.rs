//! Compiles a model for this machine, and hands out its code only for sizes at which it has been verified.

use std::sync::Arc;

use firesteel_driver::{Cache, Driver};
use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::prim::{self, Prim};
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{Arg, Bindings, BrokenIr, Call, DType, Device, Element, OpId, RegionMap, Size, SourceLoc, Symbol};
use firesteel_ir::{TensorType, aten};
use firesteel_rewrite::{Copier, Hidden};
use rustc_hash::FxHashMap;

use crate::error::refusing_panics;
use crate::stages::{Stage, stages};
use crate::substitute::Substitution;
use crate::{Error, Model, Result, attention, device, verify};

/// What turns a program into code for one host.
pub trait Linker {
    type Code;
    type Error: From<Error>;

    fn driver(&self) -> Result<Driver<'_>, Self::Error>;

    fn link(&self, driver: &Driver<'_>, program: Program) -> Result<Self::Code, Self::Error>;
}

/// Who answers a program's library calls.
#[derive(Clone, Debug)]
pub enum Library {
    /// The linker itself, in safe code, and it refuses the rest. Its outputs are contiguous.
    None,
    /// PyTorch, which is asked only for the operators that check their arguments, and for those that the user trusts.
    PyTorch { trusted: Vec<OpId> },
}

/// A model on one device. Any number of threads may use it at once.
pub struct Runner<Code> {
    model: Arc<Model>,
    library: Library,
    /// The values that stand for the weights and the inputs among those of the stages.
    inputs: Vec<Value>,
    stages: Vec<Compiles<Code>>,
}

/// What has been made of one stage so far.
struct Compiles<Code> {
    stage: Stage,
    /// Code for a symbol holds from its least value on, so a smaller one, such as a batch of 1, is compiled as a constant.
    variants: Cache<Vec<Option<i64>>, Variant<Code>>,
    /// By the values of the symbols.
    verified: Cache<Vec<i64>, Arc<Variant<Code>>, 4096>,
}

struct Variant<Code> {
    code: Code,
    primitives: prim::Graph,
    program: Program,
}

impl<Code> Runner<Code> {
    pub fn new(model: Arc<Model>, device: Device, library: Library) -> Result<Self> {
        let graph = refusing_panics(|| {
            let mut graph = without_conditions(&model);
            if matches!(library, Library::None) {
                make_outputs_contiguous(&mut graph);
            }
            Ok::<_, Error>(if device == Device::Cpu { graph } else { device::moved(&graph, device)? })
        })?;
        let compiles = |stage| Compiles { stage, variants: Cache::default(), verified: Cache::default() };
        let stages = stages(&graph, &model.shapes.symbols()).into_iter().map(compiles).collect();
        Ok(Self { model, library, inputs: graph.inputs, stages })
    }

    /// Compiles it, and verifies it at the sizes that it was exported with, as far as the inputs decide them.
    pub fn warm_up<L: Linker<Code = Code>>(&self, linker: &L) -> Result<(), L::Error> {
        let mut bindings = Bindings::default();
        self.model.shapes.symbols().into_iter().for_each(|it| bindings.set(it, Element::int(DType::I64, it.hint)));
        for compiles @ Compiles { stage, variants, .. } in &self.stages {
            if stage.symbols.iter().all(|&symbol| bindings.get(symbol).is_ok()) {
                self.verified(compiles, &bindings, linker, Error::invalid)?;
            } else {
                let general = vec![None; stage.symbols.len()];
                variants.get(&general, || refusing_panics(|| self.compile(stage, &general, linker, &|_| Ok(()))))?;
            }
        }
        Ok(())
    }

    /// Takes the weights and then the inputs, which are of these `types`, and gives the outputs.
    ///
    /// `execute` runs some code on a host's tensors. Only its last call overwrites any.
    pub fn run<L: Linker<Code = Code>, T: Clone>(
        &self,
        linker: &L,
        tensors: Vec<T>,
        types: &[(DType, &[i64])],
        mut execute: impl FnMut(&Code, Vec<T>, &mut Bindings) -> Result<Vec<T>, L::Error>,
    ) -> Result<Vec<T>, L::Error> {
        let mut bindings = self.model.shapes.bind(types)?;
        let mut run = |compiles: &Compiles<Code>, inputs: Vec<T>| {
            let misfit = |problem| Error::Mismatch(format!("at the sizes of this run, {problem}"));
            execute(&self.verified(compiles, &bindings, linker, misfit)?.code, inputs, &mut bindings)
        };
        if let [only] = &self.stages[..] {
            return run(only, tensors);
        }
        let (mut values, mut outputs): (FxHashMap<_, _>, _) = (self.inputs.iter().zip(tensors).collect(), Vec::new());
        for compiles in &self.stages {
            outputs = run(compiles, compiles.stage.inputs.iter().map(|input| values[input].clone()).collect())?;
            values.extend(compiles.stage.outputs.iter().zip(outputs.iter().cloned()));
        }
        Ok(outputs)
    }

    fn verified<L: Linker<Code = Code>>(
        &self,
        Compiles { stage, variants, verified }: &Compiles<Code>,
        bindings: &Bindings,
        linker: &L,
        blame: impl Fn(String) -> Error,
    ) -> Result<Arc<Variant<Code>>, L::Error> {
        let value =
            |&symbol: &Symbol| bindings.get(symbol).map_err(|_| Error::invalid(format!("nothing gives {symbol}")));
        let values = stage.symbols.iter().map(|it| value(it).map(Element::to_i64)).collect::<Result<Vec<_>>>()?;
        // The proof is kept for these values, so it may rest on no others.
        let mut own = Bindings::default();
        stage
            .symbols
            .iter()
            .zip(&values)
            .for_each(|(&symbol, &value)| own.set(symbol, Element::int(DType::I64, value)));
        let prove = |primitives: &prim::Graph| {
            let verdict = if stage.gives_sizes { Ok(()) } else { verify::primitives(primitives, &own) };
            verdict.map_err(|BrokenIr(problem)| blame(problem))
        };
        let verify = || {
            let is_small = |(symbol, &value): (&Symbol, &i64)| symbol.least.filter(|&it| value < it).map(|_| value);
            let constants: Vec<Option<i64>> = stage.symbols.iter().zip(&values).map(is_small).collect();
            let variant = variants.get(&constants, || self.compile(stage, &constants, linker, &prove))?;
            prove(&variant.primitives)?;
            let verdict = match stage.gives_sizes {
                true => verify::only_calls(&variant.program),
                false => verify::program(&variant.program, &own),
            };
            verdict.map_err(|BrokenIr(problem)| blame(problem))?;
            Ok::<_, L::Error>(variant)
        };
        Ok(Arc::clone(&*verified.get(&values, || refusing_panics(verify))?))
    }

    /// `prove` keeps from the scheduler what is not valid at any sizes.
    fn compile<L: Linker<Code = Code>>(
        &self,
        Stage { graph, symbols, .. }: &Stage,
        constants: &[Option<i64>],
        linker: &L,
        prove: &Check<'_>,
    ) -> Result<Variant<Code>, L::Error> {
        let value_of = |symbol: Symbol| {
            let constant = symbols.binary_search(&symbol).ok().and_then(|at| constants[at]);
            constant.map_or(symbol.into(), Size::from)
        };
        let graph = match constants.iter().any(Option::is_some) {
            true => &Substitution(&value_of).graph(graph.clone()).map_err(Error::from)?,
            false => graph,
        };
        let check = |primitives: &prim::Graph| {
            primitives.verify()?;
            if let Library::PyTorch { trusted } = &self.library {
                verify::library_calls(primitives, trusted)?;
            }
            prove(primitives)
        };
        let driver = linker.driver()?;
        let (primitives, program) = match self.library {
            Library::None => schedule_without_library(&driver, graph, &check)?,
            Library::PyTorch { .. } => schedule(&driver, graph, &check)?,
        };
        Ok(Variant { code: linker.link(&driver, program.clone())?, primitives, program })
    }
}

/// They are checked before anything runs.
fn without_conditions(Model { graph: stored, shapes, .. }: &Model) -> Graph {
    let (mut copier, mut graph) = Copier::with_inputs(stored);
    for (id, _) in stored.nodes.iter().filter(|(_, node)| shapes.as_condition(&node.call).is_none()) {
        copier.node(&mut graph, id);
    }
    copier.finish(&mut graph);
    graph
}

fn make_outputs_contiguous(graph: &mut Graph) {
    for at in 0..graph.outputs.len() {
        let (output, ty) = (graph.outputs[at], graph.ty(graph.outputs[at]));
        if !ty.is_contiguous() {
            let ty = TensorType::contiguous(ty.dtype, ty.device, ty.sizes.clone());
            graph.outputs[at] = graph.push_one(Call::new(aten::clone, vec![Arg::Tensor(output)], SourceLoc(None)), ty);
        }
    }
}

type Check<'a> = dyn Fn(&prim::Graph) -> Result<()> + 'a;

fn schedule(driver: &Driver<'_>, graph: &Graph, check: &Check<'_>) -> Result<(prim::Graph, Program)> {
    let primitives = zeroed(&driver.lower(graph, Hidden::default())?)?;
    check(&primitives)?;
    let program = driver.schedule(&primitives, &[])?;
    Ok((primitives, program))
}

/// Lowers and schedules a graph, with `check` between the two. Attention that no routine takes is spelled out.
pub fn schedule_without_library(
    driver: &Driver<'_>,
    graph: &Graph,
    check: &Check<'_>,
) -> Result<(prim::Graph, Program)> {
    fn calls_attention(program: &Program) -> bool {
        program.steps.iter().any(|step| matches!(step, Step::Call(call) if attention::is_fused(call.op)))
            || program.bodies().any(calls_attention)
    }
    let fused = schedule(driver, graph, check)?;
    if calls_attention(&fused.1) { schedule(driver, &attention::unfused(graph, false)?, check) } else { Ok(fused) }
}

/// With zeros for memory that is never written, which would otherwise show what the process has had there.
fn zeroed(graph: &prim::Graph) -> Result<prim::Graph, BrokenIr> {
    let (mut graph, mut regions) = (graph.clone(), RegionMap::default());
    for node in graph.nodes.values_mut() {
        match &mut node.prim {
            Prim::Undefined if node.ty.is_native() => node.prim = Prim::Const(Element::from_bits(node.ty.dtype, 0)),
            Prim::Call(call) => regions.rewrite(call, zeroed)?,
            _ => {}
        }
    }
    Ok(graph)
}
