//! A program. `b0(4, [2, 2], [4, 1])` is a window on a buffer: offset, sizes and strides.
//! ```text
//! kernel k0 {
//!     ...
//! }
//! arena 64                                         # its bytes
//! b0: f32[8] = input
//! b1: f32[8] = allocate
//! b2: f32[4] = allocate !arena(32)                 # its offset
//! stamp b0 !versions(1)                            # if a later step fails
//! launch k0 "exp" cpu (b0, b1) (s0, b2[3])         # buffers, then parameters
//! fails index "{witness} is out of range" 8        # one line for each code of a fault
//! b3: f32[2, 4] = reuse b1
//! b4: f32[2, 2] = call aten.mm.default b3, b0(0, [4, 2], [2, 1])
//! b5: f32[2, 2] = start stream0 _c10d_functional.all_reduce.default b4, "sum", "0" !async
//! batch 3 !unordered                               # the next three launches on a GPU
//! wait stream0
//! routine (b5, _) = convolution !stride(1) ...     # its results exist, and `call` has its operands
//! epilogue k1 "relu" cpu (b5) ()                   # of the routine before it
//! b6: f32[8, 8] = virtual                          # a factor that has no memory
//! routine (b7) = product !contract(1:0) ...
//! prologue k2 "mul" cpu (b0, b6) ()                # it computes that factor
//! release b0
//! return b4
//! ```

use firesteel_ir::kernel::Kernel;
use firesteel_ir::program::{Batch, Buffer, Factor, Launch, Param, Program, Routine, Step, Stream, View, Window};
use firesteel_ir::structured::Structured;
use firesteel_ir::{Call, Outcome};

use crate::call::Operand;
use crate::graph::print_stamp;
use crate::parser::Parser;
use crate::printer::{Printer, commas, quote, tag};
use crate::structured::print_operation;
use crate::{Parsed, Text};

impl Operand for View {
    const PREFIX: &str = "b";

    fn print(&self, printer: &mut Printer) -> String {
        format!("{}{}", self.buffer, self.window.as_ref().map(|window| printer.window(window)).unwrap_or_default())
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        Ok(View { buffer: p.operand()?, window: (p.next.text == "(").then(|| p.window()).transpose()? })
    }
}

impl Printer {
    pub fn window(&mut self, Window { offset, sizes, strides }: &Window) -> String {
        format!("({}, {}, {})", self.size(offset), self.sizes(sizes), self.sizes(strides))
    }
}

impl Parser<'_> {
    pub fn window(&mut self) -> Parsed<Window> {
        self.within("()", |p| {
            let (offset, sizes) = (p.size()?, p.after(",", Parser::sizes)?);
            let strides = p.after(",", Parser::sizes)?;
            if sizes.len() != strides.len() {
                return Err(p.error(p.next, "a window needs one stride for each size"));
            }
            Ok(Window { offset, sizes, strides })
        })
    }
}

impl Text for Program {
    fn print(&self, printer: &mut Printer) {
        for (index, kernel) in self.kernels.iter().enumerate() {
            printer.block(format!("kernel k{index}"), |printer| kernel.print(printer));
        }
        if !self.arena.offsets.is_empty() {
            let line = format!("arena {}", printer.size(&self.arena.bytes));
            printer.line(line);
        }
        let define = |printer: &mut Printer, buffer: Buffer| printer.definition(buffer, &self.buffers[buffer]);
        let define_as = |printer: &mut Printer, buffer, how: &str| {
            let line = format!("{} = {how}", define(printer, buffer));
            printer.line(line);
        };
        self.inputs.iter().for_each(|&input| define_as(printer, input, "input"));
        let mut stamps = self.stamps.iter().peekable();
        let mut print_stamps = |printer: &mut Printer, next: usize| {
            while let Some(&(_, input, stamp)) = stamps.next_if(|(before, ..)| *before <= next) {
                printer.line(format!("stamp {input}{}", print_stamp(stamp)));
            }
        };
        for (at, step) in self.steps.iter().enumerate() {
            print_stamps(printer, at);
            match step {
                &Step::Allocate(buffer) => {
                    let offset = self.arena.offsets.get(&buffer).map(|at| format!(" !arena({})", printer.size(at)));
                    define_as(printer, buffer, &format!("allocate{}", offset.unwrap_or_default()));
                }
                Step::Wait(stream) => printer.line(format!("wait {stream}")),
                Step::Batch(it) => printer.line(format!("batch {}{}", it.launches, tag("unordered", it.unordered))),
                &Step::Reuse { from, to } => define_as(printer, to, &format!("reuse {from}")),
                Step::Release(buffer) => printer.line(format!("release {buffer}")),
                Step::Launch(launch) => print_launch(printer, "launch", launch),
                Step::Routine(routine) => {
                    let computed = |launch: &Launch| Factor::computed_by(self.kernels.get(launch.kernel)?, launch);
                    routine.prologue.iter().filter_map(computed).for_each(|it| define_as(printer, it, "virtual"));
                    print_routine(printer, routine);
                }
                Step::Call(call) | Step::Start { call, .. } => {
                    let how = if let Step::Start { stream, .. } = step { &format!("start {stream}") } else { "call" };
                    let results = printer.results(&call.results, |printer, view| define(printer, view.buffer));
                    let line = format!("{results} {how} {}", printer.call(call));
                    printer.line_at(line, &call.loc);
                }
            }
        }
        print_stamps(printer, self.steps.len());
        let outputs = commas(self.outputs.iter().map(|output| output.print(printer)));
        printer.line(format!("return {outputs}"));
    }

    fn parse(p: &mut Parser) -> Parsed<Self> {
        let mut program = Program::default();
        while p.next.text != "return" {
            if p.eat("kernel")? {
                let name = p.name("k")?;
                p.define(name, program.kernels.len())?;
                program.kernels.push(p.block(Kernel::parse)?);
            } else if p.eat("launch")? {
                program.steps.push(Step::Launch(launch(p)?));
            } else if p.eat("arena")? {
                program.arena.bytes = p.size()?;
                p.end_of_line()?;
            } else if p.eat("batch")? {
                program.steps.push(Step::Batch(Batch { launches: p.number()?, unordered: p.eat("!unordered")? }));
                p.end_of_line()?;
            } else if p.eat("wait")? {
                program.steps.push(Step::Wait(stream(p)?));
                p.end_of_line()?;
            } else if p.eat("routine")? {
                program.steps.push(Step::Routine(Box::new(routine(p)?)));
            } else if p.eat("stamp")? {
                program.stamps.push((program.steps.len(), p.operand()?, p.stamp()?));
            } else if p.eat("release")? {
                program.steps.push(Step::Release(p.undefine("b")?));
                p.end_of_line()?;
            } else {
                definition(p, &mut program)?;
            }
        }
        let last;
        (last, program.outputs) = p.returned(Parser::operand)?;
        p.verified(last, program.verify()).map(|()| program)
    }
}

fn print_routine(printer: &mut Printer, routine: &Routine) {
    let Routine { structured: Structured { op, call }, prologue, epilogue } = routine;
    let results = commas(call.results.iter().map(|it| it.tensor().map_or("_".into(), |view| view.print(printer))));
    let line = format!("routine ({results}) = {} call {}", print_operation(op), printer.call(call));
    printer.line_at(line, &call.loc);
    prologue.iter().for_each(|launch| print_launch(printer, "prologue", launch));
    epilogue.iter().for_each(|launch| print_launch(printer, "epilogue", launch));
}

fn routine(p: &mut Parser) -> Parsed<Routine> {
    let result = |p: &mut Parser| if p.eat("_")? { Ok(Outcome::Absent) } else { p.operand().map(Outcome::Tensor) };
    let results = p.list("()", result)?;
    let Some(op) = p.after("=", Parser::operation)? else { return p.expected("an operation such as `product`") };
    let call = p.after("call", Parser::call)?;
    let structured = Structured { op, call: Call { results, loc: p.end_with_location()?, ..call } };
    Ok(Routine { structured, prologue: p.given("prologue", launch)?, epilogue: p.given("epilogue", launch)? })
}

fn print_launch(
    printer: &mut Printer,
    word: &str,
    Launch { kernel, device, name, buffers, params, failures }: &Launch,
) {
    let params = commas(params.iter().map(|param| match param {
        Param::Scalar(scalar) => printer.scalar(scalar),
        Param::Element { buffer, offset } => format!("{buffer}[{}]", printer.size(offset)),
    }));
    printer.line(format!("{word} k{kernel} {} {device} ({}) ({params})", quote(name), commas(buffers)));
    for (failure, loc) in failures {
        let line = format!("fails {}", printer.failure(failure));
        printer.line_at(line, loc);
    }
}

fn definition(p: &mut Parser, program: &mut Program) -> Parsed<()> {
    let results = p.results("b", |_| Ok(()))?;
    let stream = p.given("start", stream)?;
    if stream.is_some() || p.eat("call")? {
        let mut call = p.call()?;
        let buffers = p.define_results(results, |ty, ()| program.buffers.push(ty))?;
        call.results = buffers.iter().map(|result| result.map(|&buffer| View { buffer, window: None })).collect();
        call.loc = p.end_with_location()?;
        program.steps.push(match stream {
            Some(stream) => Step::Start { stream, call },
            None => Step::Call(call),
        });
        return Ok(());
    }
    let (only, buffer) = (p.only(results)?, program.buffers.next_key());
    if p.eat("input")? {
        program.inputs.push(buffer);
    } else if p.eat("allocate")? {
        program.steps.push(Step::Allocate(buffer));
        program.arena.offsets.extend(p.tagged("!arena", Parser::size)?.map(|offset| (buffer, offset)));
    } else if p.eat("reuse")? {
        program.steps.push(Step::Reuse { from: p.undefine("b")?, to: buffer });
    } else if !p.eat("virtual")? {
        return p.expected("`input`, `allocate`, `reuse`, `virtual`, `call` or `start`");
    }
    p.define(only.name, program.buffers.len())?;
    program.buffers.push(only.ty);
    p.end_of_line()
}

fn stream(p: &mut Parser) -> Parsed<Stream> {
    p.convert("a stream", |text| text.strip_prefix("stream")?.parse().ok().map(Stream))
}

fn launch(p: &mut Parser) -> Parsed<Launch> {
    let param = |p: &mut Parser| {
        if p.is_at_name("b") {
            return Ok(Param::Element { buffer: p.operand()?, offset: p.within("[]", Parser::size)? });
        }
        p.scalar().map(Param::Scalar)
    };
    let (kernel, name, device) = (p.index("k")?, p.string()?, p.device()?);
    let (buffers, params) = (p.list("()", Parser::operand)?, p.list("()", param)?);
    p.end_of_line()?;
    let mut failures = Vec::new();
    while p.eat("fails")? {
        failures.push((p.failure()?, p.end_with_location()?));
    }
    Ok(Launch { kernel, device, name, buffers, params, failures })
}
