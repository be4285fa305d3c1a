//! How a graph's inputs and outputs are named and nested. Its JSON is part of the file format.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The name of a result that has none of its own.
const OUTPUT: &str = "output";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    /// Their tensors, in order, are the graph's inputs after the weights.
    pub arguments: Vec<Argument>,
    /// Its tensors and numbers, in order, are the graph's outputs.
    pub results: Tree,
    /// Further names of weights, each with the name that the weight is stored under.
    pub tied: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Argument {
    pub name: String,
    /// Whether it may be given by position too. Those that may come first.
    pub positional: bool,
    pub value: Tree,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Tree {
    Tensor,
    /// A result that a run computes, which the graph gives as a tensor with no dimensions.
    Number,
    Constant(Constant),
    Tuple(Vec<Tree>),
    List(Vec<Tree>),
    Dict(Vec<(Key, Tree)>),
    NamedTuple {
        class: String,
        fields: Vec<(String, Tree)>,
    },
    /// An object of another class, such as a dataclass.
    Record {
        class: String,
        fields: Vec<(String, Tree)>,
    },
}

/// What was fixed at export.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Constant {
    None,
    Bool(bool),
    Int(i64),
    /// Its digits, as JSON has no infinity.
    Float(String),
    Str(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Key {
    Int(i64),
    Str(String),
}

impl Signature {
    pub(crate) fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// Those of the inputs and of the outputs.
    pub(crate) fn names(&self) -> Result<(Vec<String>, Vec<String>)> {
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        self.arguments.iter().for_each(|argument| argument.value.name_leaves(&argument.name, &mut inputs));
        let has_own_names = matches!(self.results, Tree::Dict(_) | Tree::NamedTuple { .. } | Tree::Record { .. });
        self.results.name_leaves(if has_own_names { "" } else { OUTPUT }, &mut outputs);
        let arguments: Vec<_> = self.arguments.iter().map(|argument| argument.name.clone()).collect();
        for names in [&arguments, &inputs, &outputs] {
            let mut seen = FxHashSet::default();
            if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
                return Err(Error::invalid(format!("two of its inputs or outputs are both named {name}")));
            }
        }
        Ok((inputs, outputs))
    }
}

impl Tree {
    /// The items of a container, each with its position, key or field.
    pub fn children(&self) -> Vec<(Key, &Tree)> {
        match self {
            Self::Tensor | Self::Number | Self::Constant(_) => Vec::new(),
            Self::Tuple(items) | Self::List(items) => (0..).map(Key::Int).zip(items).collect(),
            Self::Dict(items) => items.iter().map(|(key, item)| (key.clone(), item)).collect(),
            Self::NamedTuple { fields, .. } | Self::Record { fields, .. } => {
                fields.iter().map(|(name, item)| (Key::Str(name.clone()), item)).collect()
            }
        }
    }

    /// How many tensors and numbers it has.
    pub fn leaves(&self) -> usize {
        let own = usize::from(matches!(self, Self::Tensor | Self::Number));
        own + self.children().into_iter().map(|(_, child)| child.leaves()).sum::<usize>()
    }

    fn name_leaves(&self, name: &str, names: &mut Vec<String>) {
        if matches!(self, Self::Tensor | Self::Number) {
            names.push(name.into());
        }
        for (key, child) in self.children() {
            child.name_leaves(&if name.is_empty() { key.to_string() } else { format!("{name}.{key}") }, names);
        }
    }
}

impl Constant {
    pub fn float(value: f64) -> Self {
        Self::Float(format!("{value:?}"))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(number) => number.fmt(f),
            Self::Str(name) => name.fmt(f),
        }
    }
}
