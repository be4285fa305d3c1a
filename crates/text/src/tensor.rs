//! Tensor types, such as `f32[s0, 8]{1, s0}@cuda:0`, and the definitions that give one to a name.

use firesteel_ir::{DType, Device, Outcome, Size, TensorType, contiguous_strides};

use crate::Parsed;
use crate::lexer::Token;
use crate::parser::Parser;
use crate::printer::{Printer, commas};

/// ATen's own limit.
const MOST_DIMENSIONS: usize = 64;
/// Strides are products of sizes, and a product of sums grows exponentially.
const MOST_TERMS: usize = 1 << 10;

/// `name: type`, and what the stage says after that.
pub struct Definition<'a, Extra> {
    pub name: Token<'a>,
    pub ty: TensorType,
    pub extra: Extra,
}

impl Printer {
    pub fn definition(&mut self, name: impl std::fmt::Display, ty: &TensorType) -> String {
        ty.collect_symbols(&mut self.symbols);
        format!("{name}: {ty}")
    }

    /// What comes before a call's `=`, that included: a definition, a symbol or `_` for each result, or `()`.
    pub fn results<T>(&mut self, results: &[Outcome<T>], define: impl Fn(&mut Self, &T) -> String) -> String {
        let results = commas(results.iter().map(|result| match result {
            Outcome::Tensor(tensor) => define(self, tensor),
            &Outcome::Symbol(symbol) => self.scalar(&symbol.into()),
            Outcome::Absent => "_".into(),
        }));
        if results.is_empty() { "() =".into() } else { results + " =" }
    }
}

pub fn read_dtype(text: &str) -> Option<DType> {
    match text.strip_prefix("foreign").and_then(|numbers| numbers.split_once('x')) {
        Some((code, bytes)) => Some(DType::Foreign { code: code.parse().ok()?, bytes: bytes.parse().ok()? }),
        None => DType::NATIVE.into_iter().find(|dtype| dtype.to_string() == text),
    }
    .filter(|dtype| dtype.bytes() > 0)
}

impl<'a> Parser<'a> {
    pub fn dtype(&mut self) -> Parsed<DType> {
        self.convert("a dtype such as `f32`", read_dtype)
    }

    pub fn device(&mut self) -> Parsed<Device> {
        match self.next.text {
            "cpu" => self.advance().map(|_| Device::Cpu),
            "cuda" => self.after("cuda", |p| p.after(":", Self::number)).map(Device::Cuda),
            _ => self.expected("`cpu` or `cuda`"),
        }
    }

    pub fn tensor_type(&mut self) -> Parsed<TensorType> {
        let (start, dtype, sizes) = (self.next, self.dtype()?, self.sizes()?);
        let terms = sizes.iter().fold(1, |terms: usize, size| terms.saturating_mul(size.terms().count().max(1)));
        if sizes.len() > MOST_DIMENSIONS || terms > MOST_TERMS {
            return Err(self.error(start, "this type has too many dimensions, or sizes that are too long"));
        }
        let mut fixed = sizes.iter().filter_map(Size::as_const);
        let is_empty = fixed.clone().any(|size| size == 0);
        if fixed.clone().any(|size| size < 0) || (!is_empty && fixed.try_fold(1, i64::checked_mul).is_none()) {
            return Err(self.error(start, "this type has a negative size, or more elements than 64 bits can count"));
        }
        let layout = |p: &mut Self| Ok(if p.eat("opaque")? { None } else { Some(p.commas(Self::size)?) });
        let strides: Option<Vec<Size>> =
            if self.next.text == "{" { self.within("{}", layout)? } else { Some(contiguous_strides(&sizes)) };
        if strides.as_ref().is_some_and(|strides| strides.len() != sizes.len()) {
            return Err(self.error(start, "this type needs one stride for each size"));
        }
        let device = self.given("@", Self::device)?.unwrap_or(Device::Cpu);
        let opaque = strides.is_none();
        Ok(TensorType { dtype, device, strides: strides.unwrap_or_else(|| contiguous_strides(&sizes)), sizes, opaque })
    }

    /// The inverse of [`Printer::results`].
    pub fn results<Extra>(
        &mut self,
        prefix: &str,
        extra: impl Fn(&mut Self) -> Parsed<Extra>,
    ) -> Parsed<Vec<Outcome<Definition<'a, Extra>>>> {
        self.region_definitions()?;
        let result = |p: &mut Self| match p.next.text {
            "_" => p.advance().map(|_| Outcome::Absent),
            _ if p.is_at_name("s") => p.symbol().map(Outcome::Symbol),
            _ if !p.is_at_name(prefix) => p.expected(&format!("a definition such as `{prefix}0: f32[2]`, or `return`")),
            _ => {
                let (name, ty) = (p.advance()?, p.after(":", Self::tensor_type)?);
                Ok(Outcome::Tensor(Definition { name, ty, extra: extra(p)? }))
            }
        };
        let results = if self.eat("(")? { self.expect(")").map(|()| Vec::new())? } else { self.commas(result)? };
        if results.is_empty() && self.next.text != "=" {
            return self.expected("a definition or `return`");
        }
        self.expect("=").map(|()| results)
    }

    /// The result of a line that must define one tensor.
    pub fn only<T>(&self, mut results: Vec<Outcome<T>>) -> Parsed<T> {
        match results.pop() {
            Some(Outcome::Tensor(tensor)) if results.is_empty() => Ok(tensor),
            _ => Err(self.error(self.next, "this line must define exactly one tensor")),
        }
    }

    /// Names the results, each of which `add` turns into an entity.
    pub fn define_results<Extra, E: cranelift_entity::EntityRef>(
        &mut self,
        results: Vec<Outcome<Definition<'a, Extra>>>,
        mut add: impl FnMut(TensorType, Extra) -> E,
    ) -> Parsed<Vec<Outcome<E>>> {
        let define = |result| match result {
            Outcome::Tensor(Definition { name, ty, extra }) => {
                let entity = add(ty, extra);
                self.define(name, entity.index()).map(|()| Outcome::Tensor(entity))
            }
            Outcome::Symbol(symbol) => Ok(Outcome::Symbol(symbol)),
            Outcome::Absent => Ok(Outcome::Absent),
        };
        results.into_iter().map(define).collect()
    }
}
