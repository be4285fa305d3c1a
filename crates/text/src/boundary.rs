//! A boundary, which follows its graph and uses the graph's names:
//! ```text
//! boundary
//! argument v0 offset 2                 # also a scalar, or `None`
//! write 0 !history(1) !versions(2)
//! o0 = argument 0 !value(v0)
//! o1 = output 0 !version(1) !value(v3)
//! o2 = view aten.unbind.int o1, 0 !result(1) !no_grad
//! counter o2, 3
//! rebind 0, o2
//! return o1, None
//! ```

use firesteel_ir::SourceLoc;
use firesteel_ir::boundary::{Argument, ArgumentWrite, Boundary, Source, VisibleTensor};
use firesteel_ir::graph::Graph;

use crate::parser::Parser;
use crate::printer::{Printer, nonzero, tag, tag_list};
use crate::{Parsed, Text};

/// Rebuilding a view takes a slot for each result before it.
const MOST_RESULTS: usize = 1 << 22;

impl Text for (Graph, Boundary) {
    fn print(&self, printer: &mut Printer) {
        let (graph, boundary) = self;
        graph.print(printer);
        printer.line("boundary");
        for argument in &boundary.arguments {
            let argument = match argument {
                Argument::Tensor { input, offset: None } => input.to_string(),
                Argument::Tensor { input, offset: Some(offset) } => format!("{input} offset {}", printer.size(offset)),
                Argument::Scalar(scalar) => printer.scalar(scalar),
                Argument::Unused => "None".into(),
            };
            printer.line(format!("argument {argument}"));
        }
        for &ArgumentWrite { argument, history, versions } in &boundary.writes {
            let tags = tag_list("history", history) + &tag_list("versions", nonzero(versions));
            printer.line(format!("write {argument}{tags}"));
        }
        for (visible, VisibleTensor { source, value }) in &boundary.visible {
            let (source, loc) = match *source {
                Source::Argument(position) => (format!("argument {position}"), SourceLoc::default()),
                Source::Result { output, version } => {
                    (format!("output {output}{}", tag_list("version", nonzero(version))), SourceLoc::default())
                }
                Source::View { ref call, result, grad_enabled } => {
                    let tags = tag_list("result", nonzero(result)) + &tag("no_grad", !grad_enabled);
                    (format!("view {}{tags}", printer.call(call)), call.loc.clone())
                }
            };
            printer.line_at(format!("{visible} = {source}{}", tag_list("value", value)), &loc);
        }
        boundary.counters.iter().for_each(|(view, version)| printer.line(format!("counter {view}, {version}")));
        boundary.rebound.iter().for_each(|(position, visible)| printer.line(format!("rebind {position}, {visible}")));
        let outputs = printer.args(&boundary.outputs);
        printer.line(format!("return {outputs}"));
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        let (graph, mut boundary) = (Graph::parse(p)?, Boundary::default());
        p.after("boundary", Parser::end_of_line)?;
        while p.next.text != "return" {
            if p.eat("argument")? {
                boundary.arguments.push(argument(p)?);
            } else if p.eat("write")? {
                let (argument, history) = (p.number()?, p.tagged("!history", Parser::number)?);
                let versions = p.tagged("!versions", Parser::number)?.unwrap_or(0);
                boundary.writes.push(ArgumentWrite { argument, history, versions });
            } else if p.eat("counter")? {
                boundary.counters.push((p.operand()?, p.after(",", Parser::number)?));
            } else if p.eat("rebind")? {
                boundary.rebound.push((p.number()?, p.after(",", Parser::operand)?));
            } else {
                let (name, tensor) = (p.name("o")?, p.after("=", visible)?);
                p.define(name, boundary.visible.len())?;
                boundary.visible.push(tensor);
                continue;
            }
            p.end_of_line()?;
        }
        let end;
        (end, boundary.outputs) = p.returned(Parser::arg)?;
        p.verified(end, boundary.verify(&graph)).map(|()| (graph, boundary))
    }
}

fn argument(p: &mut Parser) -> Parsed<Argument> {
    if p.is_at_name("v") {
        return Ok(Argument::Tensor { input: p.operand()?, offset: p.given("offset", Parser::size)? });
    }
    if p.eat("None")? { Ok(Argument::Unused) } else { p.scalar().map(Argument::Scalar) }
}

fn visible(p: &mut Parser) -> Parsed<VisibleTensor> {
    let mut source = if p.eat("argument")? {
        Source::Argument(p.number()?)
    } else if p.eat("output")? {
        Source::Result { output: p.number()?, version: p.tagged("!version", Parser::number)?.unwrap_or(0) }
    } else if p.eat("view")? {
        let (call, result) = (p.call()?, p.tagged("!result", |p| p.position("a result", MOST_RESULTS))?.unwrap_or(0));
        Source::View { call, result, grad_enabled: !p.eat("!no_grad")? }
    } else {
        return p.expected("`argument`, `output` or `view`");
    };
    let (value, loc) = (p.tagged("!value", Parser::operand)?, p.end_with_location()?);
    if let Source::View { call, .. } = &mut source {
        call.loc = loc;
    }
    Ok(VisibleTensor { source, value })
}
