//! Calls and their arguments, such as `aten.sum.dim_IntList v0, [1], false, None !ordered !writes(0)`, and the
//! derivatives that may follow one:
//! ```text
//! derivative (operand 0, result 0, tangent 0) for (0) {
//!     ...
//! }
//! ```

use std::sync::Arc;

use firesteel_ir::graph::{Derivative, DerivativeInput};
use firesteel_ir::{Arg, Call, DType, Effect, HostObject, OpId, SourceLoc, WriteThrough};

use crate::lexer::{Kind, is_in_word};
use crate::parser::Parser;
use crate::printer::{Printer, commas, quote, tag, tag_list};
use crate::scalar::print_element;
use crate::tensor::read_dtype;
use crate::{Parsed, Text};

/// What names a tensor at some stage.
pub trait Operand: Sized {
    const PREFIX: &str;
    fn print(&self, printer: &mut Printer) -> String;
    fn parse(parser: &mut Parser) -> Parsed<Self>;
}

macro_rules! entity_operand {
    ($Entity:ty, $prefix:literal) => {
        impl Operand for $Entity {
            const PREFIX: &str = $prefix;

            fn print(&self, _: &mut Printer) -> String {
                self.to_string()
            }

            fn parse(parser: &mut Parser) -> Parsed<Self> {
                parser.entity($prefix)
            }
        }
    };
}
entity_operand!(firesteel_ir::trace::Tensor, "t");
entity_operand!(firesteel_ir::graph::Value, "v");
entity_operand!(firesteel_ir::boundary::Visible, "o");
entity_operand!(firesteel_ir::prim::Value, "p");
entity_operand!(firesteel_ir::kernel::Reg, "r");
entity_operand!(firesteel_ir::program::Buffer, "b");

/// An operator's name, in quotes unless it is one word with a dot.
pub fn print_op(op: OpId) -> String {
    let op = op.name();
    let is_plain = op.chars().all(is_in_word) && op.contains('.') && !op.starts_with(|c: char| c.is_ascii_digit());
    if is_plain { op.into() } else { quote(op) }
}

impl Printer {
    pub fn call<T: Operand>(&mut self, call: &Call<T>) -> String {
        let head = format!("{} {}", print_op(call.op), self.args(&call.args));
        let effect = tag("checked", call.effect == Effect::Checked) + &tag("ordered", call.effect == Effect::Ordered);
        let effect = effect + &tag("async", call.effect == Effect::Async);
        let (grad_mode, writes) = (tag("grad_enabled", call.grad_enabled), tag_list("writes", &call.writes));
        let mut through = |it: &WriteThrough| format!("{} into {}{}", it.operand, it.input, self.window(&it.window));
        let writes = writes + &tag_list("through", call.through.iter().map(&mut through));
        format!("{}{effect}{grad_mode}{writes}", head.trim_end())
    }

    pub fn args<T: Operand>(&mut self, args: &[Arg<T>]) -> String {
        commas(args.iter().map(|arg| self.arg(arg)))
    }

    pub fn arg<T: Operand>(&mut self, arg: &Arg<T>) -> String {
        match arg {
            Arg::None => "None".into(),
            Arg::Tensor(tensor) => tensor.print(self),
            Arg::Scalar(scalar) => self.scalar(scalar),
            Arg::Complex(parts) => format!("complex({})", commas(parts.map(print_element))),
            Arg::List(items) => format!("[{}]", self.args(items)),
            Arg::DType(dtype) => dtype.to_string(),
            Arg::Device(device) => device.to_string(),
            Arg::Str(text) => quote(text),
            Arg::Named(name) => format!("torch.{name}"),
            Arg::Region(region) => self.region(region),
            Arg::Host(object) => {
                let count = self.hosts.len();
                format!("host{}", self.hosts.entry(object.clone()).or_insert(count))
            }
        }
    }

    pub fn derivative<Body: Text>(&mut self, Derivative { body, inputs, gradients }: &Derivative<Body>) {
        let inputs = commas(inputs.iter().map(|input| match input {
            DerivativeInput::Operand(at) => format!("operand {at}"),
            DerivativeInput::Result(at) => format!("result {at}"),
            DerivativeInput::Tangent(at) => format!("tangent {at}"),
        }));
        self.block(format!("derivative ({inputs}) for ({})", commas(gradients)), |printer| body.print(printer));
    }
}

impl Parser<'_> {
    pub fn operand<T: Operand>(&mut self) -> Parsed<T> {
        T::parse(self)
    }

    pub fn op(&mut self) -> Parsed<OpId> {
        match self.next.kind {
            Kind::Quoted => self.string().map(|name| OpId::named(&name)),
            Kind::Word if self.next.text.contains('.') => self.advance().map(|word| OpId::named(word.text)),
            _ => self.expected("an operator such as `aten.add.Tensor`"),
        }
    }

    /// A call that has neither results nor a location yet.
    pub fn call<T: Operand>(&mut self) -> Parsed<Call<T>> {
        let mut call = Call::new(self.op()?, self.commas(Self::arg)?, SourceLoc::default());
        if self.eat("!checked")? {
            call.effect = Effect::Checked;
        } else if self.eat("!ordered")? {
            call.effect = Effect::Ordered;
        } else if self.eat("!async")? {
            call.effect = Effect::Async;
        }
        call.grad_enabled = self.eat("!grad_enabled")?;
        let operands = call.operands().len();
        call.writes = self.tagged_list("!writes", |p| p.position("an operand", operands))?;
        call.through = self.tagged_list("!through", |p| {
            let operand = p.position("an operand", operands)?;
            Ok(WriteThrough { operand, input: p.after("into", Self::number)?, window: p.window()? })
        })?;
        Ok(call)
    }

    pub fn arg<T: Operand>(&mut self) -> Parsed<Arg<T>> {
        let text = self.next.text;
        match text {
            "None" => self.advance().map(|_| Arg::None),
            "[" => self.list("[]", Self::arg).map(Arg::List),
            "complex" => {
                let part = |p: &mut Self| p.element(DType::F64);
                self.after("complex", |p| p.within("()", |p| Ok(Arg::Complex([part(p)?, p.after(",", part)?]))))
            }
            "cpu" | "cuda" => self.device().map(Arg::Device),
            _ if self.next.kind == Kind::Quoted => self.string().map(|text| Arg::Str(text.into())),
            _ if self.is_at_name(T::PREFIX) => self.operand().map(Arg::Tensor),
            _ if self.is_at_name("region") => self.region().map(Arg::Region),
            _ if self.is_at_name("host") => {
                let object = self.hosts.entry(text).or_insert_with(|| HostObject(Arc::new(text.to_owned()))).clone();
                self.advance().map(|_| Arg::Host(object))
            }
            _ if let Some(name) = text.strip_prefix("torch.") => self.advance().map(|_| Arg::Named(name.into())),
            _ if read_dtype(text).is_some() => self.dtype().map(Arg::DType),
            _ => self.scalar().map(Arg::Scalar),
        }
    }

    pub fn derivative<T: Operand, Body: Text>(&mut self, call: &Call<T>) -> Parsed<Option<Derivative<Body>>> {
        let operand = |p: &mut Self| p.position("an operand", call.operands().len());
        let result = |p: &mut Self| p.position("a result", call.results.len());
        let input = |p: &mut Self| match p.next.text {
            "operand" => p.after("operand", operand).map(DerivativeInput::Operand),
            "result" => p.after("result", result).map(DerivativeInput::Result),
            "tangent" => p.after("tangent", result).map(DerivativeInput::Tangent),
            _ => p.expected("`operand`, `result` or `tangent`"),
        };
        self.given("derivative", |p| {
            let (inputs, gradients) = (p.list("()", input)?, p.after("for", |p| p.list("()", operand))?);
            Ok(Derivative { inputs, gradients, body: p.block(Body::parse)? })
        })
    }
}
