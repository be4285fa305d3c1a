//! Regions: the bodies that a [`Control`](crate::Control) call holds among its arguments.
//!
//! A body is in the form of the stage around it, and shares that stage's symbols. A symbol that it binds itself has a
//! value only until the body ends. Many calls may hold one region, and each pass then works on its body once.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::graph::Graph;
use crate::program::{Program, Step};
use crate::trace::Trace;
use crate::{Arg, BrokenIr, Call, Effect, TensorType, prim};

/// Equal only to itself and its clones.
#[derive(Clone)]
pub struct Region(Arc<Body>);

#[derive(Debug)]
pub enum Body {
    Trace(Trace),
    Graph(Graph),
    Primitives(prim::Graph),
    Program(Program),
}

/// A stage that can be a region's body.
pub trait Form: Sized {
    fn of(body: &Body) -> Option<&Self>;
    fn into_body(self) -> Body;
}

macro_rules! forms {
    ($($variant:ident: $ty:ty),*) => {
        $(impl Form for $ty {
            fn of(body: &Body) -> Option<&Self> {
                if let Body::$variant(own) = body { Some(own) } else { None }
            }

            fn into_body(self) -> Body {
                Body::$variant(self)
            }
        })*
    };
}
forms!(Trace: Trace, Graph: Graph, Primitives: prim::Graph, Program: Program);

impl Region {
    pub fn new(body: impl Form) -> Self {
        Self(Arc::new(body.into_body()))
    }

    pub fn body(&self) -> &Body {
        &self.0
    }

    pub fn get<F: Form>(&self) -> Result<&F, BrokenIr> {
        F::of(&self.0).ok_or_else(|| BrokenIr("a region is in the form of another stage".into()))
    }

    /// The regions that `calls` hold, each once.
    pub fn distinct<'a, T: 'a>(calls: impl IntoIterator<Item = &'a Call<T>>) -> impl Iterator<Item = &'a Self> {
        let mut seen = FxHashSet::default();
        calls.into_iter().flat_map(Call::regions).filter(move |&region| seen.insert(region))
    }
}

impl Body {
    pub fn input_types(&self) -> Vec<&TensorType> {
        match self {
            Self::Trace(trace) => Arg::tensors(&trace.arguments).into_iter().map(|&it| &trace.tensors[it].ty).collect(),
            Self::Graph(graph) => graph.inputs.iter().map(|&input| graph.ty(input)).collect(),
            Self::Primitives(graph) => graph.inputs.iter().map(|&input| graph.ty(input)).collect(),
            Self::Program(program) => program.inputs.iter().map(|&input| &program.buffers[input]).collect(),
        }
    }

    pub fn output_count(&self) -> usize {
        match self {
            Self::Trace(trace) => trace.outputs.len(),
            Self::Graph(graph) => graph.outputs.len(),
            Self::Primitives(graph) => graph.outputs.len(),
            Self::Program(program) => program.outputs.len(),
        }
    }
}

impl<T> Call<T> {
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        self.args.iter().filter_map(|arg| if let Arg::Region(region) = arg { Some(region) } else { None })
    }

    pub fn has_regions(&self) -> bool {
        self.regions().next().is_some()
    }

    /// The strongest effect in its bodies, which are graphs.
    pub fn effect_of_regions(&self) -> Effect {
        let nodes = self.regions().filter_map(|region| Graph::of(region.body())).flat_map(|body| body.nodes.values());
        nodes.map(|node| node.call.effect).max().unwrap_or(Effect::Pure)
    }
}

/// What one run of a pass has made of each region so far.
#[derive(Default)]
pub struct RegionMap(FxHashMap<Region, Region>);

impl RegionMap {
    /// Replaces the call's regions by what `pass` makes of their bodies.
    pub fn rewrite<T, Old: Form, New: Form, E: From<BrokenIr>>(
        &mut self,
        call: &mut Call<T>,
        mut pass: impl FnMut(&Old) -> Result<New, E>,
    ) -> Result<(), E> {
        for arg in &mut call.args {
            let Arg::Region(region) = arg else { continue };
            if !self.0.contains_key(region) {
                self.0.insert(region.clone(), Region::new(pass(region.get()?)?));
            }
            *region = self.0[region].clone();
        }
        Ok(())
    }
}

impl Graph {
    pub fn has_regions(&self) -> bool {
        self.nodes.values().any(|node| node.call.has_regions())
    }

    /// The graph with what `pass` makes of each body.
    pub fn map_regions<E: From<BrokenIr>>(mut self, mut pass: impl FnMut(&Self) -> Result<Self, E>) -> Result<Self, E> {
        let mut regions = RegionMap::default();
        self.nodes.values_mut().try_for_each(|node| regions.rewrite(&mut node.call, &mut pass))?;
        Ok(self)
    }
}

impl Program {
    /// The bodies that its own steps hold, each once.
    pub fn bodies(&self) -> impl Iterator<Item = &Self> {
        let calls = self.steps.iter().filter_map(|step| if let Step::Call(call) = step { Some(call) } else { None });
        Region::distinct(calls).filter_map(|region| Self::of(region.body()))
    }
}

impl PartialEq for Region {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Region {}

impl Hash for Region {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<region>")
    }
}
