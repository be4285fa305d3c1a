//! A difference from eager that verify mode has found, as the text of an error.

use std::fmt;

use serde::Deserialize;

const MOST_LISTED: usize = 10;

#[derive(Deserialize)]
pub struct Finding {
    /// A sentence that may mention arguments by position, as in `argument 3`.
    pub difference: String,
    /// The front end's names for the arguments.
    pub arguments: Vec<String>,
    /// The stage and a clause on it. `None` if a fresh compile does not show the difference.
    pub blamed: Option<(String, String)>,
    /// The name and the line of each operator that is left, the culprit first.
    pub operators: Vec<(String, String)>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "firesteel fails verification: {}", with_names(&self.difference, &self.arguments))?;
        let Some((stage, clause)) = &self.blamed else {
            return write!(
                f,
                "\n  A fresh compile of the graph agrees with eager, so it could not be shrunk or blamed."
            );
        };
        write!(f, "\n  stage:    {stage}, {clause}")?;
        let Some(((operator, line), others)) = self.operators.split_first() else { return Ok(()) };
        write!(f, "\n  operator: {operator}\n  line:     {line}")?;
        if others.len() < MOST_LISTED {
            for (operator, line) in others {
                write!(f, "\n  with:     {operator} at {line}")?;
            }
        }
        Ok(())
    }
}

/// Puts its name after each mention of an argument.
fn with_names(text: &str, names: &[String]) -> String {
    let mut pieces = text.split("argument ");
    let mut named = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(piece.len()));
        named += &match digits.parse::<usize>() {
            Ok(at) => format!("argument {digits} ({}){rest}", names.get(at).map_or("?".to_owned(), |name| path(name))),
            Err(_) => format!("argument {piece}"),
        };
    }
    named
}

/// The user's `self.head.weight` for Dynamo's `l_self_modules_head_parameters_weight_`.
fn path(name: &str) -> String {
    let name = name.strip_prefix("l_").or(name.strip_prefix("g_")).unwrap_or(name);
    let name = name.strip_suffix('_').unwrap_or(name);
    ["_modules_", "_parameters_", "_buffers_"].iter().fold(name.to_owned(), |name, table| name.replace(table, "."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_get_the_names_that_the_user_knows() {
        let names = ["l_x_", "l_self_modules_head_parameters_weight_"].map(str::to_owned);
        assert_eq!(
            with_names("argument 1 shares the memory of argument 0, an argument like argument 12", &names),
            "argument 1 (self.head.weight) shares the memory of argument 0 (x), an argument like argument 12 (?)"
        );
    }
}
