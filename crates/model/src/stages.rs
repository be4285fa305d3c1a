//! Cuts a graph around each call that gives a size, as `nonzero` and `item` do.
//!
//! A program is verified for the sizes that it will run at, so all of those must be known when it starts. What follows such
//! a call is therefore a program of its own, to which that size is given like any other.

use firesteel_ir::graph::{Graph, NodeId, Value};
use firesteel_ir::{Outcome, Region, ScalarKind, Symbol};
use firesteel_rewrite::Copier;
use rustc_hash::FxHashSet;

pub(crate) struct Stage {
    pub graph: Graph,
    /// The values of the whole graph that its inputs and its outputs are.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// Those that it uses and that have values when it starts.
    pub symbols: Vec<Symbol>,
    /// Whether it is one call, whose results give their own sizes.
    pub gives_sizes: bool,
}

/// The last stage has the graph's outputs and overwrites. A lone one has its inputs too. `given` are the inputs' symbols.
pub(crate) fn stages(graph: &Graph, given: &[Symbol]) -> Vec<Stage> {
    let used = integers_of(graph);
    let (mut known, mut runs) = (FxHashSet::from_iter(given.iter().copied()), vec![(Vec::new(), false)]);
    for (id, node) in &graph.nodes {
        let mut in_types = Vec::new();
        node.call.tensor_results().for_each(|&result| graph.ty(result).collect_symbols(&mut in_types));
        let gives_sizes = in_types.iter().any(|symbol| !known.contains(symbol));
        let number = |result: &Outcome<Value>| if let Outcome::Symbol(symbol) = *result { Some(symbol) } else { None };
        let numbers = Vec::from_iter(node.call.results.iter().filter_map(number).filter(|it| used.contains(it)));
        if gives_sizes || !numbers.is_empty() {
            known.extend(in_types.into_iter().chain(numbers));
            runs.extend([(vec![id], gives_sizes), (Vec::new(), false)]);
        } else {
            runs.last_mut().expect("there is a first").0.push(id);
        }
    }
    let last = runs.len() - 1;
    let ends = graph.overwrites.iter().flat_map(|&(input, value)| [graph.inputs[input], value]);
    let mut live: FxHashSet<Value> = ends.chain(graph.outputs.iter().copied()).collect();
    let mut stages = Vec::new();
    for (at, (nodes, gives_sizes)) in runs.into_iter().enumerate().rev() {
        let calls = || nodes.iter().map(|&id| &graph.nodes[id].call);
        let defined: FxHashSet<Value> = calls().flat_map(|call| call.tensor_results()).copied().collect();
        let mut outputs = Vec::from_iter(defined.intersection(&live).copied());
        let mut inputs = Vec::from_iter(calls().flat_map(|call| call.operands()).copied());
        inputs.extend(live.iter().filter(|_| at == last));
        inputs.retain(|input| !defined.contains(input));
        [&mut inputs, &mut outputs].into_iter().for_each(|values| values.sort_unstable());
        inputs.dedup();
        live.extend(&inputs);
        let inputs = if last == 0 { graph.inputs.clone() } else { inputs };
        let outputs = if at == last { graph.outputs.clone() } else { outputs };
        let (own, symbols) = (part_of(graph, &nodes, &inputs, &outputs, at == last), Vec::new());
        stages.push(Stage { graph: own, inputs, outputs, symbols, gives_sizes });
    }
    stages.reverse();
    give_symbols(&mut stages, given);
    stages
}

fn part_of(graph: &Graph, nodes: &[NodeId], inputs: &[Value], outputs: &[Value], is_last: bool) -> Graph {
    let (mut copier, mut part) = (Copier::new(graph), Graph::default());
    inputs.iter().for_each(|&input| _ = copier.input(&mut part, input, graph.ty(input).densified()));
    nodes.iter().for_each(|&node| _ = copier.node(&mut part, node));
    part.outputs = outputs.iter().map(|&output| copier.copy_of(output)).collect();
    for &(input, value) in graph.overwrites.iter().filter(|_| is_last) {
        let position = inputs.binary_search(&graph.inputs[input]).expect("the last stage takes what it overwrites");
        part.overwrites.push((position, copier.copy_of(value)));
    }
    part
}

fn give_symbols(stages: &mut [Stage], given: &[Symbol]) {
    let mut known = FxHashSet::from_iter(given.iter().copied());
    for Stage { graph, symbols, .. } in stages {
        let mut used = integers_of(graph);
        *symbols = used.intersection(&known).copied().collect();
        symbols.sort_unstable();
        let results = graph.nodes.values().flat_map(|node| &node.call.results);
        used.extend(
            results.filter_map(|result| if let Outcome::Symbol(symbol) = *result { Some(symbol) } else { None }),
        );
        known.extend(used);
    }
}

/// The integer symbols in its types, its arguments and its bodies.
fn integers_of(graph: &Graph) -> FxHashSet<Symbol> {
    let (calls, mut symbols) = (graph.nodes.values().map(|node| &node.call), Vec::new());
    graph.values.values().for_each(|info| info.ty.collect_symbols(&mut symbols));
    calls.clone().for_each(|call| call.collect_symbols(&mut symbols));
    for body in Region::distinct(calls).filter_map(|region| region.get::<Graph>().ok()) {
        symbols.extend(integers_of(body));
    }
    symbols.into_iter().filter(|symbol| symbol.kind == ScalarKind::Int).collect()
}
