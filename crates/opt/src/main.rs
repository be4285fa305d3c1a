//! `firesteel-opt`: reads the text form of any stage, runs passes on it, and prints the result.

mod check;
mod passes;

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use firesteel_autograd::Budget;
use firesteel_text::{MOST_BYTES, ParseError};
use lexopt::prelude::*;

use crate::passes::{PASSES, Pass};

const USAGE: &str = "\
usage: firesteel-opt [--passes PASS,...] [--memory-budget BYTES] [FILE]

Reads a trace, a graph, primitives, a kernel or a program from FILE or from standard input, checks it, runs the passes
in order and prints the result. The text is UTF-8, at most 64 MiB long and nested at most 64 deep.
The exit status is 1 if the text or a pass fails, and 2 if the command line is wrong.

options:
  -p, --passes PASS,...      may be given more than once
      --memory-budget BYTES  the most that `forward` and `backward` save
  -h, --help
  -V, --version

passes:";

#[derive(Default)]
struct Request {
    /// `None` for standard input.
    file: Option<PathBuf>,
    passes: Vec<Pass>,
    budget: Budget,
}

fn main() -> ExitCode {
    let request = match request() {
        Ok(Ok(request)) => request,
        Ok(Err(answer)) => return print(&answer),
        Err(error) => {
            eprintln!("firesteel-opt: {error}\nTry `firesteel-opt --help`.");
            return ExitCode::from(2);
        }
    };
    // A text may claim types that no recording would have, and a pass may trust them.
    std::panic::set_hook(Box::new(|panic| eprintln!("firesteel-opt: a pass cannot handle this text: {panic}")));
    match std::panic::catch_unwind(|| run(&request)) {
        Ok(Ok(text)) => return print(&text),
        Ok(Err(message)) => eprintln!("{message}"),
        Err(_) => {}
    }
    ExitCode::FAILURE
}

/// What to do, or else what to print.
fn request() -> Result<Result<Request, String>, lexopt::Error> {
    let (mut request, mut parser, mut has_file) = (Request::default(), lexopt::Parser::from_env(), false);
    while let Some(argument) = parser.next()? {
        match argument {
            Short('p') | Long("passes") => {
                for name in parser.value()?.string()?.split(',').map(str::trim).filter(|name| !name.is_empty()) {
                    request.passes.push(name.parse()?);
                }
            }
            Long("memory-budget") => request.budget.bytes = Some(parser.value()?.parse()?),
            Short('h') | Long("help") => {
                let passes: String = PASSES.iter().map(|(name, job)| format!("  {name:<14} {job}\n")).collect();
                return Ok(Err(format!("{USAGE}\n{passes}")));
            }
            Short('V') | Long("version") => return Ok(Err(format!("firesteel-opt {}\n", env!("CARGO_PKG_VERSION")))),
            Value(file) if !has_file => (has_file, request.file) = (true, (file != "-").then(|| file.into())),
            _ => return Err(argument.unexpected()),
        }
    }
    Ok(Ok(request))
}

fn run(Request { file, passes, budget }: &Request) -> Result<String, String> {
    let name = file.as_ref().map_or("<stdin>".into(), |file| file.to_string_lossy());
    let bytes = match file {
        Some(file) => File::open(file).and_then(read),
        None => read(io::stdin().lock()),
    };
    let bytes = bytes.map_err(|error| format!("{name}: error: {error}"))?;
    let stage = decode(&bytes).and_then(check::parse);
    let stage =
        stage.map_err(|ParseError { line, column, message }| format!("{name}:{line}:{column}: error: {message}"))?;
    passes::run(stage, passes, *budget).map_err(|message| format!("{name}: error: {message}"))
}

/// Stops as soon as there is too much, so that an endless stream is refused too.
fn read(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MOST_BYTES {
        return Err(io::Error::other(format!("the text is longer than {} MiB", MOST_BYTES >> 20)));
    }
    Ok(bytes)
}

fn decode(bytes: &[u8]) -> Result<&str, ParseError> {
    str::from_utf8(bytes).map_err(|error| {
        let before = String::from_utf8_lossy(&bytes[..error.valid_up_to()]);
        let last = before.trim_start_matches('\u{feff}').rsplit('\n').next().unwrap_or_default();
        let message = "this is not UTF-8: save the text in that encoding".into();
        ParseError { line: before.matches('\n').count() + 1, column: last.chars().count() + 1, message }
    })
}

fn print(text: &str) -> ExitCode {
    match io::stdout().lock().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            eprintln!("firesteel-opt: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}
