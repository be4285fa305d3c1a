//! `firesteel-run`: runs an exported model on the tensors of a safetensors file.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use firesteel::{Error, Model, Port, Tensor, read_tensors, write_tensors};
use lexopt::prelude::*;

const USAGE: &str = "\
usage: firesteel-run MODEL [INPUTS...] [-o OUTPUTS] [--save MODEL] [--seed N] [--threads N]

Runs a model that firesteel.export has saved, once for each of INPUTS in turn. Those are safetensors files with a tensor
for each input, by name. With no INPUTS, -o or --save, it verifies the model and lists what it takes and gives.
The exit status is 1 if a file or a run fails, and 2 if the command line is wrong.

options:
  -o, --output FILE  write the last run's outputs, and the inputs that it has changed; without it they are only listed
      --save FILE    write the model with its weights as the runs have left them
      --seed N       for dropout, as torch.manual_seed takes it
      --threads N    by default, one for each core
  -h, --help
  -V, --version
";

#[derive(Default)]
struct Request {
    model: PathBuf,
    inputs: Vec<PathBuf>,
    output: Option<PathBuf>,
    save: Option<PathBuf>,
    seed: Option<u64>,
    threads: Option<usize>,
}

fn main() -> ExitCode {
    // The library turns a panic into an error, which is then the one line that is printed.
    std::panic::set_hook(Box::new(|_| ()));
    let outcome = match request() {
        Ok(Ok(request)) => run(&request).map_err(|error| error.to_string()),
        Ok(Err(answer)) => Ok(answer),
        Err(error) => {
            eprintln!("firesteel-run: {}: try `firesteel-run --help`", one_line(&error.to_string()));
            return ExitCode::from(2);
        }
    };
    match outcome.and_then(|text| print(&text).map_err(|error| format!("cannot print: {error}"))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("firesteel-run: {}", one_line(&message));
            ExitCode::FAILURE
        }
    }
}

/// What to do, or else what to print.
fn request() -> Result<Result<Request, String>, lexopt::Error> {
    let (mut request, mut model, mut parser) = (Request::default(), None, lexopt::Parser::from_env());
    while let Some(argument) = parser.next()? {
        match argument {
            Short('o') | Long("output") => request.output = Some(parser.value()?.into()),
            Long("save") => request.save = Some(parser.value()?.into()),
            Long("seed") => request.seed = Some(parser.value()?.parse()?),
            Long("threads") => request.threads = Some(parser.value()?.parse()?),
            Short('h') | Long("help") => return Ok(Err(USAGE.into())),
            Short('V') | Long("version") => return Ok(Err(format!("firesteel-run {}\n", env!("CARGO_PKG_VERSION")))),
            Value(path) if model.is_none() => model = Some(PathBuf::from(path)),
            Value(path) => request.inputs.push(path.into()),
            other => return Err(other.unexpected()),
        }
    }
    request.model = model.ok_or("no model is named")?;
    let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
    let would_replace = |path: &PathBuf| request.output.as_ref().is_some_and(|output| real(output) == real(path));
    if request.save.iter().chain([&request.model]).any(would_replace) {
        return Err("the outputs would replace the model".into());
    }
    Ok(Ok(request))
}

/// Gives what to print.
fn run(request: &Request) -> Result<String, Error> {
    let mut model = Model::load(&request.model)?;
    if request.inputs.is_empty() && request.output.is_none() && request.save.is_none() {
        return Ok(describe(&model));
    }
    if let Some(count) = request.threads {
        model = model.with_threads(count)?;
    }
    if let Some(seed) = request.seed {
        model = model.with_seed(seed);
    }
    let mut outputs = if request.inputs.is_empty() { step(&mut model, BTreeMap::new())? } else { BTreeMap::new() };
    for path in &request.inputs {
        outputs = step(&mut model, read_tensors(path)?).map_err(|error| match error {
            Error::Mismatch(message) | Error::Data(message) => {
                Error::Mismatch(format!("{}: {message}", path.display()))
            }
            other => other,
        })?;
    }
    request.output.iter().try_for_each(|path| write_tensors(path, &outputs))?;
    request.save.iter().try_for_each(|path| model.save(path))?;
    let unwritten = outputs.iter().filter(|_| request.output.is_none());
    Ok(unwritten.map(|(name, it)| format!("{}: {}{:?}\n", one_line(name), it.dtype(), it.sizes())).collect())
}

fn step(model: &mut Model, mut inputs: BTreeMap<String, Tensor>) -> Result<BTreeMap<String, Tensor>, Error> {
    let mut outputs = model.step(inputs.iter_mut().map(|(name, tensor)| (name.as_str(), tensor.as_mutable_input())))?;
    for Port { name, .. } in model.inputs().into_iter().filter(|input| input.is_written) {
        if let Some(written) = inputs.remove(&name) {
            outputs.insert(format!("input.{name}"), written);
        }
    }
    Ok(outputs)
}

fn describe(model: &Model) -> String {
    let (mut text, weights) = (String::new(), model.weights());
    for (kind, ports) in [("input", model.inputs()), ("output", model.outputs())] {
        for Port { name, dtype, sizes, is_written, .. } in ports {
            let note = if is_written { ", written" } else { "" };
            _ = writeln!(text, "{kind} {}: {dtype}{sizes:?}{note}", one_line(&name));
        }
    }
    model.conditions().iter().for_each(|condition| _ = writeln!(text, "{}", one_line(condition)));
    let written = weights.iter().filter(|weight| weight.is_written).count();
    text + &format!("{} weights, of which a run changes {written}\n", weights.len())
}

/// A name from a file may hold line ends, and what a terminal would obey.
fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}

fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome,
    }
}
