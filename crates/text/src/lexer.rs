//! Cuts text into tokens, one at a time.

use crate::{ParseError, Parsed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Letters, digits, `_` and `.`, beginning with no digit.
    Word,
    Number,
    /// In double quotes, with Rust's escapes.
    Quoted,
    /// `!` and a word.
    Tag,
    /// `@`, a space and the rest of the line.
    Location,
    Punctuation,
    LineEnd,
    TextEnd,
}

#[derive(Clone, Copy, Debug)]
pub struct Token<'a> {
    pub kind: Kind,
    pub text: &'a str,
    /// In bytes from the start of the source.
    pub start: usize,
}

/// The first token of `source` at or after byte `from`.
pub fn token_at(source: &str, from: usize) -> Parsed<Token<'_>> {
    let mut rest = source[from..].trim_start_matches([' ', '\t', '\r']);
    if rest.starts_with('#') {
        rest = &rest[first_line(rest).len()..];
    }
    let start = source.len() - rest.len();
    let word = |from: usize| rest[from..].find(|c| !is_in_word(c)).map_or(rest.len(), |length| from + length);
    let (kind, length) = match rest.chars().next() {
        None => (Kind::TextEnd, 0),
        Some('\n' | ';') => (Kind::LineEnd, 1),
        Some('0'..='9') => {
            let end = word(0);
            let has_signed_exponent = rest[..end].ends_with('e') && !rest.starts_with("0x");
            (Kind::Number, if has_signed_exponent && rest[end..].starts_with(['-', '+']) { word(end + 1) } else { end })
        }
        Some('!') => (Kind::Tag, word(1)),
        Some('@') if rest.starts_with("@ ") => (Kind::Location, first_line(rest).trim_end().len()),
        Some('"') => (Kind::Quoted, quoted(rest).ok_or_else(|| error_at(source, start, "this string never ends"))?),
        Some('(' | ')' | '[' | ']' | '{' | '}' | ',' | ':' | '=' | '+' | '-' | '*' | '@' | '~') => {
            (Kind::Punctuation, 1)
        }
        Some(c) if is_in_word(c) => (Kind::Word, word(0)),
        Some(c) => return Err(error_at(source, start, format!("unexpected character {c:?}"))),
    };
    Ok(Token { kind, text: &rest[..length], start })
}

pub fn error_at(source: &str, at: usize, message: impl Into<String>) -> ParseError {
    let before = &source[..at];
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    ParseError { line: before.matches('\n').count() + 1, column, message: message.into() }
}

pub fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '.'
}

/// The inverse of `str::escape_debug`.
pub fn unescape(text: &str) -> Option<String> {
    let (mut plain, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        plain.push(match if c == '\\' { Some(chars.next()?) } else { None } {
            None => c,
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('0') => '\0',
            Some(c @ ('\\' | '"' | '\'')) => c,
            Some('u') => {
                let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
                chars = rest.chars();
                char::from_u32(u32::from_str_radix(digits, 16).ok()?)?
            }
            Some(_) => return None,
        });
    }
    Some(plain)
}

fn first_line(text: &str) -> &str {
    text.split_once('\n').map_or(text, |(line, _)| line)
}

/// The length of the string that `text` begins with, quotes included.
fn quoted(text: &str) -> Option<usize> {
    let mut chars = text.char_indices().skip(1).take_while(|&(_, c)| c != '\n');
    loop {
        match chars.next()? {
            (at, '"') => return Some(at + 1),
            (_, '\\') => _ = chars.next(),
            _ => {}
        }
    }
}
