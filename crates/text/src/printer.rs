//! Collects lines, and the symbols and host objects that they mention.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use firesteel_ir::{HostObject, Region, SourceLine, SourceLoc, Symbol};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::names::name_of;

#[derive(Default)]
pub struct Printer {
    body: String,
    depth: usize,
    pub symbols: Vec<Symbol>,
    pub hosts: FxHashMap<HostObject, usize>,
    pub lines: FxHashSet<Arc<SourceLine>>,
    /// Those that the current block has defined.
    pub regions: FxHashMap<Region, usize>,
}

impl Printer {
    pub fn line(&mut self, line: impl AsRef<str>) {
        self.body += &format!("{}{}\n", "    ".repeat(self.depth), line.as_ref().trim_end());
    }

    pub fn line_at(&mut self, line: String, loc: &SourceLoc) {
        self.lines.extend(loc.0.clone());
        match &loc.0 {
            Some(at) => self.line(format!("{}  @ {}:{}", line.trim_end(), at.file.escape_debug(), at.line)),
            None => self.line(line),
        }
    }

    pub fn block(&mut self, head: String, body: impl FnOnce(&mut Self)) {
        self.line(head + " {");
        self.depth += 1;
        let outer = std::mem::take(&mut self.regions);
        body(self);
        self.regions = outer;
        self.depth -= 1;
        self.line("}");
    }

    /// The lines, after a declaration of each symbol.
    pub fn finish(self) -> String {
        let declare = |symbol: Symbol| {
            let (least, hint) = (tag_list("least", symbol.least), tag_list("hint", nonzero(symbol.hint)));
            format!("symbol {symbol}: {}{least}{hint}\n", name_of(symbol.kind))
        };
        BTreeSet::from_iter(self.symbols).into_iter().map(declare).collect::<String>() + &self.body
    }
}

pub fn commas<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// ` !name`, or nothing.
pub fn tag(name: &str, present: bool) -> String {
    if present { format!(" !{name}") } else { String::new() }
}

/// ` !name(a, b)`, or nothing if there are no items.
pub fn tag_list<T: Display>(name: &str, items: impl IntoIterator<Item = T>) -> String {
    let items = commas(items);
    if items.is_empty() { items } else { format!(" !{name}({items})") }
}

pub fn nonzero<T: Default + PartialEq>(number: T) -> Option<T> {
    (number != T::default()).then_some(number)
}

pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.escape_debug())
}
