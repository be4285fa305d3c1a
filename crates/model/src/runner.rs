//! Compiles a model for this machine, and hands out its code only for sizes at which it has been verified.

use std::sync::Arc;

use firesteel_driver::{Cache, Driver};
use firesteel_ir::graph::Graph;
use firesteel_ir::prim::{self, Prim};
use firesteel_ir::program::{Program, Step};
use firesteel_ir::{Arg, Bindings, BrokenIr, Call, DType, Device, Element, OpId, RegionMap, Size, SourceLoc, Symbol};
use firesteel_ir::{TensorType, aten};
use firesteel_rewrite::{Copier, Hidden};

use crate::error::refusing_panics;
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
    device: Device,
    library: Library,
    symbols: Vec<Symbol>,
    /// Code for a symbol holds from its least value on, so a smaller one, such as a batch of 1, is compiled as a constant.
    variants: Cache<Vec<Option<i64>>, Variant<Code>>,
    /// By the values of the symbols.
    verified: Cache<Vec<i64>, Arc<Variant<Code>>, 4096>,
}

pub struct Variant<Code> {
    pub code: Code,
    primitives: prim::Graph,
    program: Program,
}

impl<Code> Runner<Code> {
    pub fn new(model: Arc<Model>, device: Device, library: Library) -> Self {
        let symbols = model.shapes.symbols();
        Self { model, device, library, symbols, variants: Cache::default(), verified: Cache::default() }
    }

    /// Compiles and verifies it at the sizes that it was exported with.
    pub fn warm_up<L: Linker<Code = Code>>(&self, linker: &L) -> Result<(), L::Error> {
        let mut bindings = Bindings::default();
        self.symbols.iter().for_each(|&symbol| bindings.set(symbol, Element::int(DType::I64, symbol.hint)));
        self.verified_at(&bindings, linker, Error::invalid).map(drop)
    }

    /// The code for inputs of these types, and the bindings that it must run with.
    pub fn prepare<L: Linker<Code = Code>>(
        &self,
        linker: &L,
        inputs: &[(DType, &[i64])],
    ) -> Result<(Arc<Variant<Code>>, Bindings), L::Error> {
        let bindings = self.model.shapes.bind(inputs)?;
        let misfit = |problem| Error::Mismatch(format!("at the sizes of these inputs, {problem}"));
        Ok((self.verified_at(&bindings, linker, misfit)?, bindings))
    }

    fn verified_at<L: Linker<Code = Code>>(
        &self,
        bindings: &Bindings,
        linker: &L,
        blame: impl Fn(String) -> Error,
    ) -> Result<Arc<Variant<Code>>, L::Error> {
        let values: Vec<i64> = self.symbols.iter().map(|&it| bindings.get(it).map_or(0, Element::to_i64)).collect();
        let prove = |primitives: &prim::Graph| verify::primitives(primitives, bindings).map_err(|it| blame(it.0));
        let verify = || {
            let is_small = |(symbol, &value): (&Symbol, &i64)| symbol.least.filter(|&it| value < it).map(|_| value);
            let constants: Vec<Option<i64>> = self.symbols.iter().zip(&values).map(is_small).collect();
            let variant = self.variants.get(&constants, || self.compile(&constants, linker, &prove))?;
            prove(&variant.primitives)?;
            verify::program(&variant.program, bindings).map_err(|BrokenIr(problem)| blame(problem))?;
            Ok::<_, L::Error>(variant)
        };
        Ok(Arc::clone(&*self.verified.get(&values, || refusing_panics(verify))?))
    }

    /// `prove` keeps from the scheduler what is not valid at any sizes.
    fn compile<L: Linker<Code = Code>>(
        &self,
        constants: &[Option<i64>],
        linker: &L,
        prove: &dyn Fn(&prim::Graph) -> Result<()>,
    ) -> Result<Variant<Code>, L::Error> {
        let (graph, driver) = (self.graph_for(constants)?, linker.driver()?);
        let check = |primitives: &prim::Graph| {
            primitives.verify()?;
            if let Library::PyTorch { trusted } = &self.library {
                verify::library_calls(primitives, trusted)?;
            }
            prove(primitives)
        };
        let (primitives, program) = match self.library {
            Library::None => schedule_without_library(&driver, &graph, &check)?,
            Library::PyTorch { .. } => schedule(&driver, &graph, &check)?,
        };
        Ok(Variant { code: linker.link(&driver, program.clone())?, primitives, program })
    }

    fn graph_for(&self, constants: &[Option<i64>]) -> Result<Graph> {
        let Model { graph: stored, shapes, .. } = &*self.model;
        let (mut copier, mut graph) = Copier::with_inputs(stored);
        for (id, _) in stored.nodes.iter().filter(|(_, node)| shapes.as_condition(&node.call).is_none()) {
            copier.node(&mut graph, id);
        }
        copier.finish(&mut graph);
        if constants.iter().any(Option::is_some) {
            let value_of = |symbol: Symbol| {
                let constant = self.symbols.iter().position(|&own| own == symbol).and_then(|at| constants[at]);
                constant.map_or(symbol.into(), Size::from)
            };
            graph = Substitution(&value_of).graph(graph)?;
        }
        if matches!(self.library, Library::None) {
            make_outputs_contiguous(&mut graph);
        }
        Ok(if self.device == Device::Cpu { graph } else { device::moved(&graph, self.device)? })
    }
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
