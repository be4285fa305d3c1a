//! A graph of primitives. `i0` and `i1` are positions along the node's dimensions, or for `update` the source's.
//! ```text
//! p2: f32[3, 2] = read p0[i1, p1] !of(aten.index.Tensor)
//! p3: f32[3, 2] = mul p2, p2
//! p4: f32[3, 1] = reduce sum p3, [1]
//! p5: f32[2, 3] = update p4 into p0[1, i0] !add
//! commit p0, p5 !versions(1)
//! p6: bool[2] = check p7, p1, index "{witness} is not below {bound}" 3
//! p9: f32[2, 2] = product !contract(1:0) call aten.mm.default p0, p3
//! p11: f32[2, 2] = call aten.linalg_matrix_exp.default p9
//! ```
//! A library call and its results share a line, on which only the results have names.

use firesteel_ir::prim::{Coord, Failure, Graph, Node, Part, Prim, Value};
use firesteel_ir::structured::Structured;
use firesteel_ir::{Combine, Commit, DType, Device, OpId, Size, TensorType};

use crate::call::print_op;
use crate::graph::print_stamp;
use crate::names::{ERRORS, REDUCTIONS, combine_tag, element_op, element_op_name, name_of, tagged_combine};
use crate::parser::Parser;
use crate::printer::{Printer, commas, nonzero, quote, tag_list};
use crate::scalar::print_element;
use crate::structured::print_operation;
use crate::{Parsed, Text};

impl Text for Graph {
    fn print(&self, printer: &mut Printer) {
        let define = |printer: &mut Printer, &value: &Value| printer.definition(value, self.ty(value));
        let mut commits = self.commits.iter().peekable();
        let mut print_commits = |printer: &mut Printer, next: Value| {
            while let Some((_, Commit { input, contents, stamp })) = commits.next_if(|(before, _)| *before <= next) {
                let named = commas([self.inputs[*input]].into_iter().chain(*contents));
                printer.line(format!("commit {named}{}", print_stamp(*stamp)));
            }
        };
        for (value, Node { prim, op, loc, .. }) in &self.nodes {
            print_commits(printer, value);
            let (results, own_op) = match prim {
                Prim::Result(_) => continue,
                _ if let Some(call) = prim.call() => (printer.results(&call.results, define), call.op),
                _ => (define(printer, &value) + " =", OpId::default()),
            };
            let origin = tag_list("of", nonzero(*op).filter(|&op| op != own_op).map(print_op));
            let line = format!("{results} {}{origin}", print_prim(printer, prim));
            printer.line_at(line, loc);
        }
        print_commits(printer, self.nodes.next_key());
        printer.ending(&self.inputs, &self.overwrites, &self.outputs);
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        let mut graph = Graph::default();
        while !matches!(p.next.text, "overwrite" | "return") {
            if p.eat("commit")? {
                let (name, input) = (p.next, p.operand::<Value>()?);
                let input =
                    graph.inputs.binary_search(&input).map_err(|_| p.error(name, "only an input is committed"))?;
                let commit = Commit { input, contents: p.given(",", Parser::operand)?, stamp: p.stamp()? };
                graph.commits.push((graph.nodes.next_key(), commit));
                continue;
            }
            let (results, value) = (p.results("p", |_| Ok(()))?, graph.nodes.next_key());
            let operation = p.operation()?;
            if operation.is_some() || p.next.text == "call" {
                let mut call = p.after("call", Parser::call)?;
                let op = p.tagged("!of", Parser::op)?.unwrap_or(call.op);
                let loc = p.end_with_location()?;
                let mut add = |prim, ty| graph.nodes.push(Node { prim, ty, op, loc: loc.clone() });
                add(Prim::Undefined, TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new()));
                (call.results, call.loc) = (p.define_results(results, |ty, ()| add(Prim::Result(value), ty))?, loc);
                graph.nodes[value].prim = match operation {
                    Some(op) => Prim::Structured(Box::new(Structured { op, call })),
                    None => Prim::Call(Box::new(call)),
                };
                continue;
            }
            let only = p.only(results)?;
            let (prim, op) = (prim(p, &graph, &only.ty)?, p.tagged("!of", Parser::op)?.unwrap_or_default());
            graph.inputs.extend((prim == Prim::Input).then_some(value));
            p.define(only.name, graph.nodes.len())?;
            graph.nodes.push(Node { prim, ty: only.ty, op, loc: p.end_with_location()? });
        }
        graph.overwrites = p.overwrites(&graph.inputs)?;
        let end;
        (end, graph.outputs) = p.returned(Parser::operand)?;
        p.verified(end, graph.verify()).map(|()| graph)
    }
}

fn print_prim(printer: &mut Printer, prim: &Prim) -> String {
    let mut coords = |at: &[Coord]| {
        commas(at.iter().map(|coord| match coord {
            Coord::Index(map) => printer.size(map),
            Coord::Data(value) => value.to_string(),
        }))
    };
    match prim {
        Prim::Input => "input".into(),
        Prim::Undefined => "undefined".into(),
        Prim::Const(element) => format!("const {}", print_element(*element)),
        Prim::Scalar(scalar) => format!("scalar {}", printer.scalar(scalar)),
        Prim::HostScalar(source) => format!("host_scalar {source}"),
        Prim::Position(map) => format!("position {}", printer.size(map)),
        Prim::Map(op, operands) => format!("{} {}", element_op_name(*op), commas(operands)),
        Prim::Complex(parts) => format!("complex {}", commas(parts)),
        Prim::Part(part, source) => format!("{} {source}", name_of(part)),
        Prim::Copy(source) => format!("copy {source}"),
        Prim::Read { source, at } => format!("read {source}[{}]", coords(at)),
        Prim::Reduce { op, source, dims } => format!("reduce {} {source}, [{}]", name_of(op), commas(dims)),
        Prim::Concat { dim, pieces } => format!("concat {dim}, [{}]", commas(pieces)),
        Prim::Update { base, source, at, combine: Combine::Replace } => {
            format!("update {source} into {base}[{}]", coords(at))
        }
        Prim::Update { base, source, at, combine } => {
            format!("update {source} into {base}[{}] {}", coords(at), combine_tag(*combine))
        }
        Prim::Check { holds, witness, failure } => format!("check {holds}, {witness}, {}", printer.failure(failure)),
        Prim::Call(call) => format!("call {}", printer.call(call)),
        Prim::Structured(it) => format!("{} call {}", print_operation(&it.op), printer.call(&it.call)),
        Prim::Result(call) => format!("result {call}"),
    }
}

fn prim(p: &mut Parser, graph: &Graph, ty: &TensorType) -> Parsed<Prim> {
    let word = p.advance()?;
    Ok(match word.text {
        "input" => Prim::Input,
        "undefined" => Prim::Undefined,
        "const" => Prim::Const(p.element(ty.dtype)?),
        "scalar" => Prim::Scalar(p.scalar()?),
        "host_scalar" => Prim::HostScalar(p.operand()?),
        "position" => Prim::Position(over(p, &ty.sizes, Parser::size)?),
        "complex" => Prim::Complex([p.operand()?, p.after(",", Parser::operand)?]),
        "real" => Prim::Part(Part::Real, p.operand()?),
        "imag" => Prim::Part(Part::Imag, p.operand()?),
        "copy" => Prim::Copy(p.operand()?),
        "read" => Prim::Read { source: p.operand()?, at: over(p, &ty.sizes, coords)? },
        "reduce" => Prim::Reduce {
            op: p.choice("a reduction", &REDUCTIONS)?,
            source: p.operand()?,
            dims: p.after(",", |p| p.list("[]", Parser::number))?,
        },
        "concat" => Prim::Concat {
            dim: p.convert("a dimension", |text| text.parse().ok().filter(|&dim| dim < ty.rank()))?,
            pieces: p.after(",", |p| p.list("[]", Parser::operand))?,
        },
        "update" => {
            let (source, base) = (p.operand()?, p.after("into", Parser::operand)?);
            let at = over(p, &graph.ty(source).sizes, coords)?;
            let combine = match tagged_combine(p.next.text) {
                Some(combine) => p.advance().map(|_| combine)?,
                None => Combine::Replace,
            };
            Prim::Update { base, source, at, combine }
        }
        "check" => Prim::Check {
            holds: p.operand()?,
            witness: p.after(",", Parser::operand)?,
            failure: Box::new(p.after(",", Parser::failure)?),
        },
        name => match element_op(name, ty.dtype) {
            Some(op) => Prim::Map(op, p.commas(Parser::operand)?.into()),
            None => return Err(p.error(word, "expected a primitive such as `read` or `add`")),
        },
    })
}

/// `inner`, with a loop variable in scope for each of `extents`.
fn over<'a, T>(p: &mut Parser<'a>, extents: &[Size], inner: impl FnOnce(&mut Parser<'a>) -> Parsed<T>) -> Parsed<T> {
    p.extents = extents.to_vec();
    let inner = inner(p);
    p.extents.clear();
    inner
}

fn coords(p: &mut Parser) -> Parsed<Vec<Coord>> {
    p.list("[]", |p| if p.is_at_name("p") { p.operand().map(Coord::Data) } else { p.size().map(Coord::Index) })
}

impl Printer {
    pub fn failure(&mut self, Failure { kind, message, bound }: &Failure) -> String {
        format!("{} {} {}", name_of(kind), quote(message), self.size(bound))
    }
}

impl Parser<'_> {
    pub fn failure(&mut self) -> Parsed<Failure> {
        Ok(Failure { kind: self.choice("a kind of error", &ERRORS)?, message: self.string()?, bound: self.size()? })
    }
}
