//! Text of a stage that is not known beforehand, as it comes from a user.

use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::kernel::Kernel;
use firesteel_ir::prim;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;

use crate::lexer::{Kind, Token, error_at, token_at};
use crate::parser::{Parser, without_mark};
use crate::{ParseError, parse, print};

#[derive(Clone, Debug, PartialEq)]
pub enum Any {
    Trace(Trace),
    Graph(Graph),
    Bounded(Graph, Boundary),
    Primitives(prim::Graph),
    Kernel(Kernel),
    Program(Program),
}

impl Any {
    /// The first name in the text tells the stage. A text without one is a trace.
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        // Refuses a text that is too long before anything is read.
        Parser::new(text)?;
        let stage = |token: Token| match token.text.split_at_checked(1) {
            _ if matches!(token.text, "kernel" | "rows" | "argument") => token.text.chars().next(),
            Some((letter @ ("t" | "v" | "p" | "b"), number)) if number.parse::<u64>().is_ok() => letter.chars().next(),
            _ => None,
        };
        match tokens(text).find_map(stage) {
            Some('v') if tokens(text).any(|token| token.text == "boundary") => {
                parse(text).map(|(graph, boundary)| Self::Bounded(graph, boundary))
            }
            Some('v') => parse(text).map(Self::Graph),
            Some('p') => parse(text).map(Self::Primitives),
            Some('r') => parse(text).map(Self::Kernel),
            Some('k' | 'b') => parse(text).map(Self::Program),
            _ => parse(text).map(Self::Trace),
        }
    }

    pub fn print(self) -> String {
        match self {
            Self::Trace(trace) => print(&trace),
            Self::Graph(graph) => print(&graph),
            Self::Bounded(graph, boundary) => print(&(graph, boundary)),
            Self::Primitives(primitives) => print(&primitives),
            Self::Kernel(kernel) => print(&kernel),
            Self::Program(program) => print(&program),
        }
    }
}

/// An error at one line of a trace or a graph that parses. Its arguments count first, then its statements, and any later
/// `position` is the line that ends it.
pub fn error_in_statement(text: &str, position: usize, message: String) -> ParseError {
    let (mut inputs, mut statements, mut end) = (Vec::new(), Vec::new(), 0);
    let (mut line, mut depth): (Vec<Token>, i32) = (Vec::new(), 0);
    for token in tokens(text) {
        depth += i32::from(token.text == "{") - i32::from(token.text == "}");
        if depth > 0 || !matches!(token.kind, Kind::LineEnd | Kind::TextEnd) {
            line.push(token);
            continue;
        }
        match line.first().map(|first| (first.text, first.start)) {
            None | Some(("symbol" | "derivative" | "shared" | "rebind", _)) => {}
            Some(("overwrite" | "return", start)) => {
                end = start;
                break;
            }
            Some((_, start)) if line.iter().any(|token| matches!(token.text, "argument" | "input")) => {
                inputs.push(start)
            }
            Some((_, start)) => statements.push(start),
        }
        line.clear();
    }
    error_at(without_mark(text), inputs.into_iter().chain(statements).nth(position).unwrap_or(end), message)
}

/// Up to the end of the text, which is the last, or to what is no token.
fn tokens(text: &str) -> impl Iterator<Item = Token<'_>> {
    let source = without_mark(text);
    std::iter::successors(token_at(source, 0).ok(), move |last| {
        token_at(source, last.start + last.text.len()).ok().filter(|_| last.kind != Kind::TextEnd)
    })
}
