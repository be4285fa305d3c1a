//! A pure graph:
//! ```text
//! v0: f32[4] grad = input
//! v1: f32[4] grad = aten.exp.default v0 !checkpointed !stale(v1) !altered(v0)
//! overwrite v0, v1
//! return v1
//! ```

use std::sync::Arc;

use firesteel_ir::Stamp;
use firesteel_ir::graph::{Graph, Node, Value, ValueInfo};
use rustc_hash::FxHashMap;

use crate::call::Operand;
use crate::parser::Parser;
use crate::printer::{Printer, commas, nonzero, tag, tag_list};
use crate::{Parsed, Text};

impl Text for Graph {
    fn print(&self, printer: &mut Printer) {
        let define = |printer: &mut Printer, &value: &Value| {
            printer.definition(value, self.ty(value)) + if self.values[value].requires_grad { " grad" } else { "" }
        };
        for input in &self.inputs {
            let line = define(printer, input) + " = input";
            printer.line(line);
        }
        for Node { call, derivative, checkpointed, stale, altered } in self.nodes.values() {
            let (results, tags) = (printer.results(&call.results, define), tag("checkpointed", *checkpointed));
            let tags = tags + &tag_list("stale", stale) + &tag_list("altered", altered);
            let line = format!("{results} {}{tags}", printer.call(call));
            printer.line_at(line, &call.loc);
            derivative.iter().for_each(|derivative| printer.derivative(derivative));
        }
        printer.ending(&self.inputs, &self.overwrites, &self.outputs);
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        let mut graph = Graph::default();
        while !matches!(p.next.text, "overwrite" | "return") {
            let results = p.results("v", |p| p.eat("grad"))?;
            if p.next.text == "input" {
                let only = p.only(results)?;
                p.define(only.name, graph.add_input(only.ty, only.extra).as_u32() as usize)?;
                p.after("input", Parser::end_of_line)?;
                continue;
            }
            let (mut call, node) = (p.call()?, Some(graph.nodes.next_key()));
            call.results = p.define_results(results, |ty, requires_grad| {
                graph.values.push(ValueInfo { ty, node, requires_grad })
            })?;
            let (checkpointed, stale) = (p.eat("!checkpointed")?, p.tagged_list("!stale", Parser::operand)?);
            let altered = p.tagged_list("!altered", Parser::operand)?;
            call.loc = p.end_with_location()?;
            let derivative = p.derivative(&call)?.map(Arc::new);
            graph.nodes.push(Node { call, derivative, checkpointed, stale, altered });
        }
        graph.overwrites = p.overwrites(&graph.inputs)?;
        let end;
        (end, graph.outputs) = p.returned(Parser::operand)?;
        p.verified(end, graph.verify()).map(|()| graph)
    }
}

impl Printer {
    /// The last lines of both kinds of graph.
    pub fn ending<V: std::fmt::Display>(&mut self, inputs: &[V], overwrites: &[(usize, V)], outputs: &[V]) {
        overwrites.iter().for_each(|(input, value)| self.line(format!("overwrite {}, {value}", inputs[*input])));
        self.line(format!("return {}", commas(outputs)));
    }
}

pub fn print_stamp(Stamp { versions, tracked }: Stamp) -> String {
    tag_list("versions", nonzero(versions)) + &tag("tracked", tracked)
}

impl Parser<'_> {
    /// Ends the line.
    pub fn stamp(&mut self) -> Parsed<Stamp> {
        let versions = self.tagged("!versions", Self::number)?.unwrap_or(0);
        let stamp = Stamp { versions, tracked: self.eat("!tracked")? };
        self.end_of_line().map(|()| stamp)
    }

    pub fn overwrites<V: Operand + Eq + std::hash::Hash>(&mut self, inputs: &[V]) -> Parsed<Vec<(usize, V)>> {
        let positions: FxHashMap<&V, usize> = inputs.iter().zip(0..).collect();
        let mut overwrites = Vec::new();
        while self.eat("overwrite")? {
            let (name, input) = (self.next, self.operand::<V>()?);
            let position = *positions.get(&input).ok_or_else(|| self.error(name, "only an input is overwritten"))?;
            overwrites.push((position, self.after(",", Self::operand)?));
            self.end_of_line()?;
        }
        Ok(overwrites)
    }
}
