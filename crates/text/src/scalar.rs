//! Symbols, sizes, scalars and elements: `2*s0 + div(s1, 4)`, `py.truediv(s0, 2.0)`, `true`.
//!
//! They print by their own `Display`. Parsing rebuilds exactly what is written, and simplifies no formula.

use std::sync::Arc;

use firesteel_ir::{Atom, DType, Element, Formula, Scalar, ScalarKind, Size, Symbol, Term};

use crate::Parsed;
use crate::lexer::Kind;
use crate::names::{KINDS, scalar_op, scalar_op_arity};
use crate::parser::Parser;
use crate::printer::{Printer, commas};

/// Bindings are indexed by a symbol's number.
const MOST_SYMBOLS: u32 = 1 << 20;

impl Printer {
    pub fn size(&mut self, size: &Size) -> String {
        size.collect_symbols(&mut self.symbols);
        size.to_string()
    }

    pub fn sizes(&mut self, sizes: &[Size]) -> String {
        format!("[{}]", commas(sizes.iter().map(|size| self.size(size))))
    }

    pub fn scalar(&mut self, scalar: &Scalar) -> String {
        scalar.collect_symbols(&mut self.symbols);
        scalar.to_string()
    }
}

/// The element as a number, or as `bits(…)` where no number tells it from others, as among NaNs.
pub fn print_element(element: Element) -> String {
    let number = element.to_string();
    if read_element(&number, element.dtype) == Some(element) { number } else { format!("bits({})", element.bits) }
}

fn read_element(text: &str, dtype: DType) -> Option<Element> {
    match dtype {
        DType::Bool => text.parse().ok().map(Element::bool),
        DType::F64 => text.parse().ok().map(|value| Element::float(dtype, value)),
        _ if dtype.is_float() => text.parse::<f32>().ok().map(|value| Element::float(dtype, value.into())),
        _ if dtype.is_foreign() => None,
        _ => text
            .parse()
            .ok()
            .map(|value| (Element::int(dtype, value), value))
            .and_then(|(element, value)| (element.to_i64() == value).then_some(element)),
    }
}

impl Parser<'_> {
    /// Lines such as `symbol s0: int !least(2) !hint(8)`.
    pub fn symbol_declarations(&mut self) -> Parsed<()> {
        while self.eat("symbol")? {
            let name = self.name("s")?;
            let id = name.text[1..].parse().ok().filter(|id| *id < MOST_SYMBOLS && name.text == format!("s{id}"));
            let id = id.ok_or_else(|| self.error(name, format!("symbols run from `s0` to `s{}`", MOST_SYMBOLS - 1)))?;
            let kind = self.after(":", |p| p.choice("`bool`, `int` or `float`", &KINDS))?;
            let (least, hint) = (self.tagged("!least", Self::number)?, self.tagged("!hint", Self::number)?);
            if self.symbols.insert(name.text, Symbol { id, kind, least, hint: hint.unwrap_or(0) }).is_some() {
                return Err(self.error(name, format!("`{}` is declared twice", name.text)));
            }
            self.end_of_line()?;
        }
        Ok(())
    }

    pub fn symbol(&mut self) -> Parsed<Symbol> {
        let name = self.name("s")?;
        let undeclared = || self.error(name, format!("`{0}` is not declared: begin with `symbol {0}: int`", name.text));
        self.symbols.get(name.text).copied().ok_or_else(undeclared)
    }

    pub fn element(&mut self, dtype: DType) -> Parsed<Element> {
        if !dtype.is_foreign() && self.eat("bits")? {
            return Ok(Element::from_bits(dtype, self.within("()", Self::number)?));
        }
        let sign = if self.eat("-")? { "-" } else { "" };
        self.convert(&format!("a value of {dtype}"), |text| read_element(&format!("{sign}{text}"), dtype))
    }

    pub fn sizes(&mut self) -> Parsed<Vec<Size>> {
        self.list("[]", Self::size)
    }

    pub fn size(&mut self) -> Parsed<Size> {
        let start = self.next;
        match self.scalar()? {
            Scalar::Int(size) => Ok(size),
            _ => Err(self.error(start, "expected an integer")),
        }
    }

    pub fn scalar(&mut self) -> Parsed<Scalar> {
        let mut terms = Vec::new();
        let mut negative = self.eat("-")?;
        loop {
            let mut term = Term { factors: Default::default(), coefficient: if negative { -1 } else { 1 } };
            let mut is_first = terms.is_empty();
            loop {
                let start = self.next;
                match self.factor()? {
                    Scalar::Int(factor) => match factor.as_const() {
                        Some(value) => term.coefficient = term.coefficient.wrapping_mul(value),
                        None => term.factors.extend(factor.as_atom().cloned()),
                    },
                    Scalar::Float(bits) if is_first => return Ok(Scalar::Float(bits ^ u64::from(negative) << 63)),
                    other if is_first && !negative => return Ok(other),
                    _ => return Err(self.error(start, "expected an integer")),
                }
                is_first = false;
                if !self.eat("*")? {
                    break;
                }
            }
            term.factors.sort();
            terms.push(term);
            negative = self.eat("-")?;
            if !negative && !self.eat("+")? {
                return Ok(Scalar::Int(Size::from_terms(terms)));
            }
        }
    }

    /// If it is an integer, it is a constant or one atom.
    fn factor(&mut self) -> Parsed<Scalar> {
        let (start, text) = (self.next, self.next.text);
        let pair = |p: &mut Self, atom: fn(Size, Size) -> Atom| {
            let (a, b) = p.after(text, |p| p.within("()", |p| Ok((p.size()?, p.after(",", Self::size)?))))?;
            Ok(Scalar::Int(atom(a, b).into()))
        };
        match text {
            "div" => pair(self, Atom::FloorDiv),
            "mod" => pair(self, Atom::Mod),
            "min" => pair(self, Atom::Min),
            "max" => pair(self, Atom::Max),
            "true" | "false" => self.number::<bool>().map(Scalar::from),
            // One more than the largest integer is the magnitude of the smallest.
            _ if start.kind == Kind::Number && text.bytes().all(|digit| digit.is_ascii_digit()) => {
                let magnitude = |text: &str| text.parse::<u64>().ok().filter(|&value| value <= 1 << 63);
                self.convert("an integer of 64 bits", magnitude).map(|value| (value as i64).into())
            }
            _ if start.kind == Kind::Number || matches!(text, "inf" | "NaN") => self.number::<f64>().map(Scalar::from),
            _ if self.is_at_name("s") => self.symbol().map(Scalar::from),
            _ if self.is_at_name("i") => {
                let variable = text[1..].parse::<usize>().ok().and_then(|id| Some((id, self.extents.get(id)?.clone())));
                let (id, extent) = self.convert("a loop variable that is in scope", |_| variable)?;
                Ok(Scalar::Int(Atom::Index { id, extent }.into()))
            }
            _ => {
                let op = self.convert("a number, a symbol or a formula", scalar_op)?;
                let outer = std::mem::take(&mut self.extents);
                let operands = self.list("()", Self::scalar)?;
                self.extents = outer;
                if operands.len() != scalar_op_arity(op) {
                    return Err(self.error(start, format!("`{text}` takes {} operands", scalar_op_arity(op))));
                }
                let formula = Arc::new(Formula { op, kind: op.result_kind(&operands), operands });
                let is_int = formula.kind == ScalarKind::Int;
                Ok(if is_int { Scalar::Int(Atom::Formula(formula).into()) } else { Scalar::Formula(formula) })
            }
        }
    }
}
