//! Keeps what each call saves within a budget in bytes, by choosing among programs that were cut for different sizes.
//!
//! All of them come from one pure graph and are right at any sizes, so a new one takes no recording and no guard.

use std::sync::{Arc, Mutex};

use firesteel_autograd::{Budget, Footprint, Prepared, guess_open_sizes, prepare_within};
use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::{Bindings, Element, Symbol};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::Loaded;
use super::cache::{Cache, lock};
use super::stages::stage;
use crate::convert::Raise;

/// A program serves other sizes at which it spends this much of the budget, so sizes that vary take few programs.
const WELL_SPENT: f64 = 0.875;
const MOST_PROGRAMS: usize = 32;

pub struct Budgeted {
    graph: Graph,
    boundary: Boundary,
    budget: Budget,
    replay: bool,
    /// Those in the graph's types.
    symbols: Vec<Symbol>,
    programs: Mutex<Vec<Arc<Loaded>>>,
    by_sizes: Cache<Vec<Option<Element>>, Arc<Loaded>>,
}

impl Budgeted {
    pub fn new(graph: Graph, boundary: Boundary, budget: Budget, replay: bool, first: Arc<Loaded>) -> Self {
        let mut symbols = Vec::new();
        graph.values.values().for_each(|value| value.ty.collect_symbols(&mut symbols));
        symbols.sort();
        symbols.dedup();
        Self { graph, boundary, budget, replay, symbols, programs: Mutex::new(vec![first]), by_sizes: Cache::default() }
    }

    /// The program for a call, which is refused here if its sizes already show that it would save too much.
    pub fn choose(&self, py: Python<'_>, bindings: &Bindings) -> PyResult<Arc<Loaded>> {
        let key = self.symbols.iter().map(|&symbol| bindings.get(symbol).ok()).collect();
        let chosen = self.by_sizes.get(&key, || self.find(py, bindings.clone()))?;
        self.check(&chosen.footprint, bindings)?;
        Ok(Arc::clone(&chosen))
    }

    /// Sizes that depend on data are known, and checked, only when the forward has run.
    pub fn check(&self, footprint: &Footprint, bindings: &Bindings) -> PyResult<()> {
        footprint
            .known_bytes(bindings)
            .map_or(Ok(()), |bytes| self.budget.check(bytes).map_err(PyRuntimeError::new_err))
    }

    fn find(&self, py: Python<'_>, mut sizes: Bindings) -> PyResult<Arc<Loaded>> {
        guess_open_sizes(&self.graph, &mut sizes);
        let (limit, known) = (self.budget.bytes.unwrap_or(u64::MAX), lock(&self.programs).clone());
        let spent = |program: &&Arc<Loaded>| program.footprint.bytes(&sizes);
        let is_good = |program: &&Arc<Loaded>| {
            spent(program) <= limit
                && (!program.footprint.is_reduced || spent(program) as f64 >= limit as f64 * WELL_SPENT)
        };
        if let Some(program) = known.iter().filter(is_good).max_by_key(spent) {
            return Ok(program.clone());
        }
        if self.symbols.is_empty() {
            return Ok(known[0].clone());
        }
        let target = crate::host::target()?;
        let prepare = || prepare_within(self.graph.clone(), &self.boundary, self.budget, &sizes, &target);
        let prepared: Prepared = stage("differentiate", prepare).map_err(Raise::raise)?;
        if let Some(program) = known.iter().find(|program| program.footprint == prepared.footprint) {
            return Ok(program.clone());
        }
        let program = Arc::new(Loaded::new(py, prepared, self.graph.outputs.len(), self.replay)?);
        // `known` keeps what leaves the list, whose end may run Python, until the lock is released.
        let mut programs = lock(&self.programs);
        if known.len() >= MOST_PROGRAMS {
            programs.clear();
        }
        programs.push(program.clone());
        Ok(program)
    }
}
