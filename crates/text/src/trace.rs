//! A trace:
//! ```text
//! t0: f32[4] offset 2 grad = argument
//! argument s0                          # also `None`, or a tensor that is passed again
//! assume py.eq(div(s0, 2), 3)
//! shared t1: t0, t2 !bases(t0: t2)
//! t3: f32[4] = aten.exp.default t0 !checkpointed
//! t4: f32[] offset 1 = view aten.select.int t3, 0, 1 !no_grad
//! write t4, t5 !untracked !uncounted !may_overlap !reads(t5)
//! rebind 0, t4
//! return t3, None
//! ```

use cranelift_entity::EntitySet;
use firesteel_ir::trace::{SharedStorage, Statement, Tensor, TensorInfo, Trace};
use firesteel_ir::{Arg, Outcome};

use crate::parser::Parser;
use crate::printer::{Printer, commas, tag, tag_list};
use crate::{Parsed, Text};

impl Text for Trace {
    fn print(&self, printer: &mut Printer) {
        let define = |printer: &mut Printer, &tensor: &Tensor| {
            let TensorInfo { ty, offset, requires_grad } = &self.tensors[tensor];
            let offset = if *offset == 0 { String::new() } else { format!(" offset {}", printer.size(offset)) };
            printer.definition(tensor, ty) + &offset + if *requires_grad { " grad" } else { "" }
        };
        let mut defined = EntitySet::new();
        for argument in &self.arguments {
            let line = match argument {
                Arg::Tensor(tensor) if defined.insert(*tensor) => define(printer, tensor) + " = argument",
                _ => format!("argument {}", printer.arg(argument)),
            };
            printer.line(line);
        }
        for condition in &self.assumed {
            let condition = printer.scalar(condition);
            printer.line(format!("assume {condition}"));
        }
        for SharedStorage { whole, members, bases } in &self.shared {
            let bases = tag_list("bases", bases.iter().map(|(view, base)| format!("{view}: {base}")));
            printer.line(format!("shared {whole}: {}{bases}", commas(members)));
        }
        for statement in &self.statements {
            let line = match statement {
                Statement::Compute { call, checkpointed, .. } => {
                    let results = printer.results(&call.results, define);
                    format!("{results} {}{}", printer.call(call), tag("checkpointed", *checkpointed))
                }
                Statement::View { call, grad_enabled } => {
                    let results = printer.results(&call.results, define);
                    format!("{results} view {}{}", printer.call(call), tag("no_grad", !grad_enabled))
                }
                Statement::Write { target, source, tracked, counted, exclusive, reads, .. } => {
                    let tags = [tag("untracked", !tracked), tag("uncounted", !counted), tag("may_overlap", !exclusive)];
                    format!("write {target}, {source}{}{}", tags.concat(), tag_list("reads", reads))
                }
            };
            printer.line_at(line, statement.loc());
            if let Statement::Compute { derivative: Some(derivative), .. } = statement {
                printer.derivative(derivative);
            }
        }
        self.rebound.iter().for_each(|(position, tensor)| printer.line(format!("rebind {position}, {tensor}")));
        let outputs = printer.args(&self.outputs);
        printer.line(format!("return {outputs}"));
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        let mut trace = Trace::default();
        while p.next.text != "return" {
            if p.eat("argument")? {
                trace.arguments.push(p.arg()?);
                p.end_of_line()?;
            } else if p.eat("assume")? {
                trace.assumed.push(p.scalar()?);
                p.end_of_line()?;
            } else if p.eat("shared")? {
                let (whole, members) = (p.operand()?, p.after(":", |p| p.commas(Parser::operand))?);
                let bases = p.tagged_list("!bases", |p| Ok((p.operand()?, p.after(":", Parser::operand)?)))?;
                trace.shared.push(SharedStorage { whole, members, bases });
                p.end_of_line()?;
            } else if p.eat("rebind")? {
                trace.rebound.push((p.number()?, p.after(",", Parser::operand)?));
                p.end_of_line()?;
            } else if p.eat("write")? {
                trace.statements.push(Statement::Write {
                    target: p.operand()?,
                    source: p.after(",", Parser::operand)?,
                    tracked: !p.eat("!untracked")?,
                    counted: !p.eat("!uncounted")?,
                    exclusive: !p.eat("!may_overlap")?,
                    reads: p.tagged_list("!reads", Parser::operand)?,
                    loc: p.end_with_location()?,
                });
            } else {
                definition(p, &mut trace)?;
            }
        }
        let end;
        (end, trace.outputs) = p.returned(Parser::arg)?;
        p.verified(end, trace.verify()).map(|()| trace)
    }
}

fn definition(p: &mut Parser, trace: &mut Trace) -> Parsed<()> {
    let results = p.results("t", |p| Ok((p.given("offset", Parser::size)?.unwrap_or_default(), p.eat("grad")?)))?;
    let mut add = |ty, (offset, requires_grad)| trace.tensors.push(TensorInfo { ty, offset, requires_grad });
    if p.next.text == "argument" {
        let only = p.only(results)?;
        let tensor = add(only.ty, only.extra);
        p.define(only.name, tensor.as_u32() as usize)?;
        trace.arguments.push(Arg::Tensor(tensor));
        return p.after("argument", Parser::end_of_line);
    }
    let (is_view, mut call) = (p.eat("view")?, p.call()?);
    let results: Vec<Outcome<Tensor>> = p.define_results(results, add)?;
    let is_tagged = p.eat(if is_view { "!no_grad" } else { "!checkpointed" })?;
    (call.results, call.loc) = (results, p.end_with_location()?);
    trace.statements.push(if is_view {
        Statement::View { call, grad_enabled: !is_tagged }
    } else {
        Statement::Compute { derivative: p.derivative(&call)?.map(Box::new), call, checkpointed: is_tagged }
    });
    Ok(())
}
