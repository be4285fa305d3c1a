//! The choice between saving and computing again, in plain numbers: no graph, no operator, no symbol.
//!
//! A [`Choice`] is a set of steps to run twice. Whatever the backward then reads, and none of those steps gives, is
//! saved. For any price of memory in terms of time, the cheapest choice is a minimum cut: an item is an edge that costs
//! what saving it does, and a step on the backward's side pays for an edge from the source.

use crate::partition::flow::{INFINITE, Network, SINK, SOURCE};

/// A value that the backward may read.
#[derive(Clone, Debug)]
pub struct Item {
    /// What saving it costs.
    pub price: Price,
    /// The step that gives it, if that may run twice.
    pub step: Option<usize>,
    /// Whether a formula reads it.
    pub needed: bool,
}

/// A node that may run twice.
#[derive(Clone, Debug)]
pub struct Step {
    pub time: u64,
    pub operands: Vec<usize>,
    pub results: Vec<usize>,
}

/// Time counts the bytes that could move in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Price {
    pub time: u64,
    pub bytes: u64,
}

/// Each step comes after those that give its operands.
#[derive(Clone, Debug, Default)]
pub struct Problem {
    pub items: Vec<Item>,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub struct Choice {
    /// By step. The backward reads some result of each that is set.
    pub repeats: Vec<bool>,
    /// By item: how many repeated steps read it, plus one if it is needed.
    pub readers: Vec<u32>,
    pub price: Price,
}

impl std::ops::AddAssign for Price {
    fn add_assign(&mut self, other: Self) {
        *self = Self { time: self.time.saturating_add(other.time), bytes: self.bytes.saturating_add(other.bytes) };
    }
}

impl Problem {
    /// The choice with the least sum of `weigh` over its parts, and of those the one that repeats least.
    pub fn cheapest(&self, weigh: impl Fn(Price) -> u64) -> Choice {
        let mut network = Network::new();
        let mut edges = Vec::new();
        for item in &self.items {
            let (made, available) = (network.add_vertex(), network.add_vertex());
            network.add_edge(made, available, weigh(item.price));
            if item.step.is_none() {
                network.add_edge(SOURCE, made, INFINITE);
            }
            if item.needed {
                network.add_edge(available, SINK, INFINITE);
            }
            edges.push((made, available));
        }
        let mut vertices = vec![SOURCE; self.steps.len()];
        for (step, vertex) in self.steps.iter().zip(&mut vertices).rev() {
            *vertex = network.add_vertex();
            network.add_edge(SOURCE, *vertex, weigh(Price { time: step.time, bytes: 0 }));
            step.operands.iter().for_each(|&operand| network.add_edge(edges[operand].1, *vertex, INFINITE));
            step.results.iter().for_each(|&result| network.add_edge(*vertex, edges[result].0, INFINITE));
        }
        let in_backward = network.sink_side();
        self.choice(vertices.into_iter().map(|vertex| in_backward[vertex]).collect())
    }

    /// The choice that repeats those of `repeats` that lead to something needed.
    pub fn choice(&self, mut repeats: Vec<bool>) -> Choice {
        let mut readers: Vec<u32> = self.items.iter().map(|item| item.needed.into()).collect();
        let mut price = Price::default();
        for (step, repeats) in self.steps.iter().zip(&mut repeats).rev() {
            *repeats &= step.results.iter().any(|&result| readers[result] > 0);
            if *repeats {
                price += Price { time: step.time, bytes: 0 };
                step.operands.iter().for_each(|&operand| readers[operand] += 1);
            }
        }
        let choice = Choice { repeats, readers, price };
        self.saved(&choice).for_each(|item| price += self.items[item].price);
        Choice { price, ..choice }
    }

    pub fn saved(&self, choice: &Choice) -> impl Iterator<Item = usize> {
        let is_repeated = |item: usize| self.items[item].step.is_some_and(|step| choice.repeats[step]);
        (0..self.items.len()).filter(move |&item| choice.readers[item] > 0 && !is_repeated(item))
    }
}
