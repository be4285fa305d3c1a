//! Limits on what a graph saves for backward, and how that is counted.
//!
//! What counts is each saved tensor that the forward makes, once, whether or not the caller gets it too. Arguments,
//! which exist before the call, do not.

use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Bindings, DType, Effect, Element, Outcome, Size, TensorType};

/// The default is no limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub bytes: Option<u64>,
    /// From 0, as little as can be saved, to 1, what is saved without a limit.
    pub fraction: f64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { bytes: None, fraction: 1.0 }
    }
}

impl Budget {
    /// Whether a graph may save all that it would without a limit, which is `usual` bytes.
    pub fn allows(&self, usual: u64) -> bool {
        self.fraction >= 1.0 && self.bytes.is_none_or(|bytes| usual <= bytes)
    }

    /// The limit for a graph that saves `usual` bytes without one. It is never below the `least` that can be met.
    pub(crate) fn limit(&self, least: u64, usual: u64) -> u64 {
        let share = least + (usual.saturating_sub(least) as f64 * self.fraction.clamp(0.0, 1.0)) as u64;
        share.min(self.bytes.unwrap_or(u64::MAX)).max(least)
    }

    /// Refuses, in these words, a call that saves too much although it saves as little as it can.
    pub fn check(&self, saved: u64) -> Result<(), String> {
        if self.bytes.is_none_or(|bytes| saved <= bytes) {
            return Ok(());
        }
        Err(format!("firesteel cannot meet this memory_budget: the smallest that can be met here is {saved} bytes"))
    }
}

/// The saved tensors that count against a budget. For one graph, equal footprints mean that the same values are saved.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub(crate) types: Vec<TensorType>,
    pub(crate) values: Vec<Value>,
    /// Whether more would be saved without a budget.
    pub is_reduced: bool,
}

impl Footprint {
    /// Symbols without a value count at their hints.
    pub fn bytes(&self, sizes: &Bindings) -> u64 {
        self.types.iter().fold(0, |sum, ty| sum.saturating_add(bytes(ty, sizes)))
    }

    /// `None` if a size has no value yet.
    pub fn known_bytes(&self, sizes: &Bindings) -> Option<u64> {
        self.types.iter().flat_map(|ty| &ty.sizes).all(|size| size.evaluate(sizes).is_ok()).then(|| self.bytes(sizes))
    }
}

/// Bounded, so that no cost overflows.
pub(crate) fn bytes(ty: &TensorType, sizes: &Bindings) -> u64 {
    let factors = ty.sizes.iter().map(|size| number(size, sizes));
    factors.fold(ty.dtype.bytes() as u64, u64::saturating_mul).min(1 << 44)
}

pub(crate) fn elements(ty: &TensorType, sizes: &Bindings) -> u64 {
    bytes(ty, sizes) / ty.dtype.bytes() as u64
}

pub(crate) fn number(size: &Size, sizes: &Bindings) -> u64 {
    size.evaluate(sizes).unwrap_or_else(|_| size.hint()).max(0) as u64
}

/// Gives each size that depends on data a generous value. A result of `nonzero`, `masked_select` or `unique` is no
/// longer than its largest operand, and an `item()` is taken to be no more than the longest dimension of any tensor.
pub fn guess_open_sizes(graph: &Graph, sizes: &mut Bindings) {
    let dimensions = graph.values.values().flat_map(|value| &value.ty.sizes);
    let longest = dimensions.filter_map(|size| size.evaluate(sizes).ok()).max().unwrap_or(0);
    for call in graph.nodes.values().map(|node| &node.call).filter(|call| call.effect == Effect::Ordered) {
        let choices = call.operands().into_iter().map(|&operand| elements(graph.ty(operand), sizes)).max();
        for result in &call.results {
            let mut symbols = Vec::new();
            match *result {
                Outcome::Tensor(value) => graph.ty(value).collect_symbols(&mut symbols),
                Outcome::Symbol(symbol) => symbols.push(symbol),
                Outcome::Absent => {}
            }
            let bound = choices.filter(|_| result.tensor().is_some()).map_or(longest, |choices| choices as i64);
            symbols.retain(|&symbol| sizes.get(symbol).is_err());
            symbols.into_iter().for_each(|symbol| sizes.set(symbol, Element::int(DType::I64, bound)));
        }
    }
}
