//! Writes a failing case as a Python script that needs only torch and the backend.
//!
//! The front end spells each call and constant, as only it knows torch's names for them.

use std::collections::BTreeSet;

use serde::Deserialize;

use crate::format::{fill, printable, significant};

const TEMPLATE: &str = include_str!("script.txt");
/// What the front end calls an `autograd.Function` by, if that was traced into two graphs.
/// What a script calls in the place of operators that Dynamo cannot trace a second time.
const HELPERS: [(&str, &str); 2] =
    [("traced_function(", include_str!("traced_function.txt")), ("traced_scan(", include_str!("traced_scan.txt"))];

#[derive(Deserialize)]
pub struct Script {
    /// The text of the error.
    pub summary: String,
    pub versions: String,
    /// The modules that the functions name.
    pub imports: BTreeSet<String>,
    /// Each comes after those that it calls. The last is `program`.
    pub functions: Vec<Function>,
    pub arguments: Vec<Argument>,
    /// A list of the tensors that are not drawn: saved by torch, compressed by zlib, in base 64.
    pub stored: String,
    pub default_dtype: String,
    /// The context managers that the program runs in.
    pub contexts: Vec<String>,
    /// Keywords for `torch.compile`.
    pub settings: Vec<(String, String)>,
    /// The kind of the difference, what differs, and by how much.
    pub difference: (String, String, f64),
}

#[derive(Deserialize)]
pub struct Function {
    pub name: String,
    pub parameters: Vec<String>,
    pub statements: Vec<Statement>,
    pub result: String,
}

/// A variable, its expression, and the file and line that it comes from.
type Statement = (String, String, Option<(String, u32)>);

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Argument {
    Literal(String),
    /// The same object as the one at this position.
    Repeated(usize),
    Tensor(Tensor),
}

#[derive(Deserialize)]
pub struct Tensor {
    /// Otherwise it is the next of the stored ones.
    pub is_drawn: bool,
    pub sizes: Vec<i64>,
    pub dtype: String,
    pub device: String,
    pub is_parameter: bool,
    pub requires_grad: bool,
    pub is_leaf: bool,
}

impl Script {
    pub fn text(&self) -> String {
        let (kind, name, size) = &self.difference;
        let compared = match kind.as_str() {
            "error" => "error".to_owned(),
            "aliasing" => format!("memory of {name}"),
            _ => name.clone(),
        };
        let comment = |line: &str| format!("# {}", printable(line)).trim_end().to_owned();
        let stored =
            if self.has_tensor(false) { format!("STORED = \"\"\"\n{}\"\"\"\n\n", self.stored) } else { String::new() };
        let fields = [
            ("summary", self.summary.split('\n').map(comment).collect::<Vec<_>>().join("\n")),
            ("versions", self.versions.clone()),
            ("imports", self.import_lines()),
            ("functions", self.definitions()),
            ("arguments", format!("    {}", self.argument_lines().join("\n    "))),
            ("stored", stored),
            ("default_dtype", self.default_dtype.clone()),
            ("contexts", self.contexts.join(", ")),
            ("settings", self.settings.iter().map(|(name, value)| format!(", {name}={value}")).collect()),
            ("name", format!("{compared:?}")),
            ("tolerance", significant(size / 2.0, 3)),
        ];
        fill(TEMPLATE, &fields)
    }

    fn has_tensor(&self, is_drawn: bool) -> bool {
        self.arguments.iter().any(|argument| matches!(argument, Argument::Tensor(it) if it.is_drawn == is_drawn))
    }

    fn import_lines(&self) -> String {
        let mut modules: BTreeSet<&str> = self.imports.iter().map(String::as_str).chain(["torch"]).collect();
        if self.has_tensor(false) {
            modules.extend(["base64", "io", "zlib"]);
        }
        modules.iter().map(|module| format!("import {module}\n")).collect()
    }

    fn definitions(&self) -> String {
        let mut definitions: Vec<String> = self.functions.iter().map(Function::text).collect();
        for (call, definition) in HELPERS {
            if self
                .functions
                .iter()
                .flat_map(|it| &it.statements)
                .any(|(_, expression, _)| expression.starts_with(call))
            {
                definitions.insert(0, definition.to_owned());
            }
        }
        definitions.join("\n\n")
    }

    fn argument_lines(&self) -> Vec<String> {
        let (mut lines, mut stored) = (Vec::new(), 0);
        if self.has_tensor(false) {
            let file = "io.BytesIO(zlib.decompress(base64.b64decode(STORED)))";
            lines.push(format!("stored = torch.load({file}, weights_only=False)"));
        }
        if self.has_tensor(true) {
            lines.push("generator = torch.Generator().manual_seed(1)".to_owned());
        }
        for (at, argument) in self.arguments.iter().enumerate() {
            let expression = match argument {
                Argument::Literal(text) => text.clone(),
                Argument::Repeated(first) => format!("x{first}"),
                Argument::Tensor(tensor) if tensor.is_drawn => tensor.with_history(tensor.draw()),
                Argument::Tensor(tensor) => {
                    stored += 1;
                    tensor.with_history(format!("stored[{}]", stored - 1))
                }
            };
            lines.push(format!("x{at} = {expression}"));
        }
        let names: Vec<_> = (0..self.arguments.len()).map(|at| format!("x{at}")).collect();
        lines.push(format!("return [{}]", names.join(", ")));
        lines
    }
}

impl Function {
    fn text(&self) -> String {
        let mut text = format!("def {}({}):\n", self.name, self.parameters.join(", "));
        for (variable, expression, place) in &self.statements {
            let comment = place.as_ref().map(|(file, line)| format!("  # {}:{line}", printable(file)));
            text += &format!("    {variable} = {expression}{}\n", comment.unwrap_or_default());
        }
        text + &format!("    return {}\n", self.result)
    }
}

impl Tensor {
    fn draw(&self) -> String {
        let draw = format!("torch.randn({:?}, generator=generator, dtype=torch.float32)", self.sizes);
        match (self.device.as_str(), self.dtype.as_str()) {
            ("cpu", "torch.float32") => draw,
            (device, dtype) => format!("{draw}.to({device:?}, {dtype})"),
        }
    }

    fn with_history(&self, data: String) -> String {
        match (self.is_parameter, self.requires_grad) {
            (true, true) => format!("torch.nn.Parameter({data}, True)"),
            (true, false) => format!("torch.nn.Parameter({data}, False)"),
            (false, true) if self.is_leaf => format!("{data}.requires_grad_()"),
            (false, true) => format!("{data}.requires_grad_().clone()"),
            (false, false) => data,
        }
    }
}
