//! The state of a parse, and the pieces of grammar that know nothing of tensors.

use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;

use cranelift_entity::EntityRef;
use firesteel_ir::{BrokenIr, HostObject, Region, Size, SourceLine, SourceLoc, Symbol};
use rustc_hash::FxHashMap;

use crate::lexer::{Kind, Token, error_at, token_at, unescape};
use crate::names::name_of;
use crate::{ParseError, Parsed};

pub const MOST_BYTES: usize = 64 << 20;
/// For lists, formulas and blocks together. It bounds the recursion of the parser and of all that reads its result.
const MOST_NESTING: usize = 64;

pub struct Parser<'a> {
    source: &'a str,
    pub next: Token<'a>,
    depth: usize,
    /// The entity that each name in scope stands for. A name's first letter tells its kind.
    names: FxHashMap<&'a str, usize>,
    pub symbols: FxHashMap<&'a str, Symbol>,
    pub hosts: FxHashMap<&'a str, HostObject>,
    /// Those whose function and code are known, by file and number.
    pub lines: FxHashMap<(&'a str, u32), &'a SourceLine>,
    pub regions: Vec<Region>,
    /// The extents of the loop variables in scope.
    pub extents: Vec<Size>,
}

pub fn without_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Parsed<Self> {
        let source = without_mark(text);
        if source.len() > MOST_BYTES {
            return Err(error_at(source, 0, format!("the text is longer than {} MiB", MOST_BYTES >> 20)));
        }
        let (names, symbols, hosts, lines, regions, extents) = Default::default();
        let next = token_at(source, 0)?;
        let mut parser = Self { source, next, depth: 0, names, symbols, hosts, lines, regions, extents };
        parser.skip_blank_lines()?;
        Ok(parser)
    }

    pub fn advance(&mut self) -> Parsed<Token<'a>> {
        let after = token_at(self.source, self.next.start + self.next.text.len())?;
        Ok(std::mem::replace(&mut self.next, after))
    }

    pub fn error(&self, token: Token, message: impl Into<String>) -> ParseError {
        error_at(self.source, token.start, message)
    }

    pub fn expected<T>(&self, what: &str) -> Parsed<T> {
        let found = match self.next.kind {
            Kind::LineEnd => "the end of the line".into(),
            Kind::TextEnd => "the end of the text".into(),
            _ => format!("`{}`", self.next.text.chars().take(40).collect::<String>()),
        };
        Err(self.error(self.next, format!("expected {what}, found {found}")))
    }

    pub fn eat(&mut self, text: &str) -> Parsed<bool> {
        if self.next.text == text { self.advance().map(|_| true) } else { Ok(false) }
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text)? { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    /// `item`, after `text`.
    pub fn after<T>(&mut self, text: &str, item: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        self.expect(text)?;
        item(self)
    }

    /// `item`, if `text` comes next.
    pub fn given<T>(&mut self, text: &str, item: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        self.eat(text)?.then(|| item(self)).transpose()
    }

    /// The next token, if `convert` makes something of its text.
    pub fn convert<T>(&mut self, what: &str, convert: impl FnOnce(&'a str) -> Option<T>) -> Parsed<T> {
        match convert(self.next.text) {
            Some(value) => self.advance().map(|_| value),
            None => self.expected(what),
        }
    }

    /// One of `choices`, by its name in lower case.
    pub fn choice<T: Copy + Debug>(&mut self, what: &str, choices: &[T]) -> Parsed<T> {
        self.convert(what, |text| choices.iter().copied().find(|&choice| name_of(choice) == text))
    }

    pub fn number<T: FromStr>(&mut self) -> Parsed<T> {
        let sign = if self.eat("-")? { "-" } else { "" };
        self.convert("a number in range", |digits| format!("{sign}{digits}").parse().ok())
    }

    /// The position of `what` among `count`.
    pub fn position(&mut self, what: &str, count: usize) -> Parsed<usize> {
        self.convert(&format!("the position of {what}"), |text| text.parse().ok().filter(|&at| at < count))
    }

    pub fn string(&mut self) -> Parsed<String> {
        self.convert("a string with valid escapes", |text| unescape(text.strip_prefix('"')?.strip_suffix('"')?))
    }

    pub fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth == MOST_NESTING {
            return Err(self.error(self.next, format!("this is nested more than {MOST_NESTING} deep")));
        }
        self.depth += 1;
        let inner = inner(self);
        self.depth -= 1;
        inner
    }

    /// Items with commas between them, up to a closing bracket, a tag or the end of the line.
    pub fn commas<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let ends = matches!(self.next.kind, Kind::Tag | Kind::Location | Kind::LineEnd | Kind::TextEnd);
        if ends || matches!(self.next.text, ")" | "]" | "}") {
            return Ok(Vec::new());
        }
        let mut items = vec![item(self)?];
        while self.eat(",")? {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `inner` between the two characters of `brackets`.
    pub fn within<T>(&mut self, brackets: &str, inner: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let inner = self.after(&brackets[..1], |p| p.nested(inner))?;
        self.expect(&brackets[1..]).map(|()| inner)
    }

    pub fn list<T>(&mut self, brackets: &str, item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.within(brackets, |p| p.commas(item))
    }

    /// The item of `!tag(item)`.
    pub fn tagged<T>(&mut self, tag: &str, item: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<Option<T>> {
        self.given(tag, |p| p.within("()", item))
    }

    pub fn tagged_list<T>(&mut self, tag: &str, item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        Ok(self.tagged(tag, |p| p.commas(item))?.unwrap_or_default())
    }

    /// Whether the next token is `prefix` followed by digits.
    pub fn is_at_name(&self, prefix: &str) -> bool {
        let digits = self.next.text.strip_prefix(prefix).unwrap_or("");
        !digits.is_empty() && digits.bytes().all(|digit| digit.is_ascii_digit())
    }

    pub fn name(&mut self, prefix: &str) -> Parsed<Token<'a>> {
        if self.is_at_name(prefix) { self.advance() } else { self.expected(&format!("a name such as `{prefix}0`")) }
    }

    pub fn define(&mut self, name: Token<'a>, index: usize) -> Parsed<()> {
        match self.names.insert(name.text, index) {
            Some(_) => Err(self.error(name, format!("`{}` is defined twice", name.text))),
            None => Ok(()),
        }
    }

    /// Ends the scope of the name that comes next, and gives its entity.
    pub fn undefine<E: EntityRef>(&mut self, prefix: &str) -> Parsed<E> {
        let (name, entity) = (self.next.text, self.entity(prefix)?);
        self.names.remove(name);
        Ok(entity)
    }

    pub fn index(&mut self, prefix: &str) -> Parsed<usize> {
        let name = self.name(prefix)?;
        self.names.get(name.text).copied().ok_or_else(|| self.error(name, format!("`{}` is not defined", name.text)))
    }

    pub fn entity<E: EntityRef>(&mut self, prefix: &str) -> Parsed<E> {
        self.index(prefix).map(E::new)
    }

    /// Lines in braces, with names of their own.
    pub fn block<T>(&mut self, body: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let body = self.inline_block(body)?;
        self.end_of_line().map(|()| body)
    }

    /// A block after which its line goes on.
    pub fn inline_block<T>(&mut self, body: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        let outer = std::mem::take(&mut self.names);
        let body = self.within("{}", |p| p.end_of_line().and_then(|()| body(p)))?;
        self.names = outer;
        Ok(body)
    }

    /// Ends a line that may close with a location.
    pub fn end_with_location(&mut self) -> Parsed<SourceLoc> {
        let read = |text: &str| {
            let (file, line) = text.strip_prefix("@ ")?.rsplit_once(':')?;
            Some((unescape(file)?, line.parse().ok()?))
        };
        let place = (self.next.kind == Kind::Location).then(|| self.convert("`@ file:line`", read)).transpose()?;
        let line = place.map(|(file, line): (String, u32)| {
            let known = self.lines.get(&(file.as_str(), line));
            let (function, code) = known.map(|it| (it.function.clone(), it.code.clone())).unwrap_or_default();
            Arc::new(SourceLine { file, line, function, code })
        });
        self.end_of_line().map(|()| SourceLoc(line))
    }

    pub fn end_of_line(&mut self) -> Parsed<()> {
        if !matches!(self.next.kind, Kind::LineEnd | Kind::TextEnd) {
            return self.expected("the end of the line");
        }
        self.skip_blank_lines()
    }

    pub fn end_of_text(&self) -> Parsed<()> {
        if self.next.kind == Kind::TextEnd { Ok(()) } else { self.expected("the end of the text") }
    }

    /// The last line of a stage, `return` and its items, which comes with the token to blame for a failed check.
    pub fn returned<T>(&mut self, item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<(Token<'a>, Vec<T>)> {
        let (token, items) = (self.next, self.after("return", |p| p.commas(item))?);
        self.end_of_line().map(|()| (token, items))
    }

    pub fn verified(&self, token: Token, verdict: Result<(), BrokenIr>) -> Parsed<()> {
        verdict.map_err(|BrokenIr(problem)| self.error(token, format!("what ends here is not valid: {problem}")))
    }

    fn skip_blank_lines(&mut self) -> Parsed<()> {
        while self.next.kind == Kind::LineEnd {
            self.advance()?;
        }
        Ok(())
    }
}
