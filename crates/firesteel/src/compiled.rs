//! Takes a trace through the stages, and runs the result.
//!
//! Code for symbolic sizes assumes that those which must agree do, and that none is 0 or 1, where broadcasting and
//! squeezing begin. So the first run at new sizes records the graph again with constants. That refuses what is wrong
//! at those sizes, and what is right but breaks an assumption gets code of its own.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use firesteel_driver::Driver;
use firesteel_ir::trace::Trace;
use firesteel_ir::{Arg, Atom, Bindings, DType, Element, Size, SourceLoc, Symbol};
use firesteel_model::schedule_without_library;
use firesteel_runtime::Executable;
use rustc_hash::FxHashMap;

use crate::error::{Error, Result, guarded};
use crate::host::{self, Operator, Session, Threads};
use crate::record::Recorder;
use crate::replay::Replay;
use crate::{Input, Tensor};

/// Keeps memory flat when sizes never repeat.
const MOST_SIZES: usize = 1 << 10;

/// Machine code for a [`Graph`](crate::Graph). Any number of threads may run it at once.
pub struct Compiled {
    recorder: Recorder,
    /// Each symbol, with the input and the dimension that give its value.
    symbols: Vec<(Symbol, usize, usize)>,
    general: Arc<Code>,
    by_sizes: Mutex<FxHashMap<Vec<usize>, Arc<Code>>>,
    threads: Threads,
}

struct Code {
    executable: Executable<Operator>,
    /// The positions of the inputs that it changes.
    written: Vec<usize>,
}

impl Compiled {
    pub(crate) fn new(recorder: &Recorder) -> Result<Self> {
        let mut symbols: Vec<(Symbol, usize, usize)> = Vec::new();
        for (at, input) in recorder.inputs().enumerate() {
            for (dim, size) in recorder.ty(input).sizes.iter().enumerate() {
                if let Some(&Atom::Symbol(symbol)) = size.as_atom()
                    && symbol.id <= u8::MAX.into()
                    && symbols.iter().all(|&(known, ..)| known != symbol)
                {
                    symbols.push((symbol, at, dim));
                }
            }
        }
        if let Some(free) = symbols_of(&recorder.trace).into_iter().find(|&s| symbols.iter().all(|known| known.0 != s))
        {
            return Err(Error::Invalid(format!(
                "{free} has no value: it must be one of s0 to s255, and a size of an input"
            )));
        }
        let general = Arc::new(Code::new(recorder.clone())?);
        Ok(Self {
            recorder: recorder.clone(),
            symbols,
            general,
            by_sizes: Mutex::default(),
            threads: Threads::shared()?,
        })
    }

    /// Gives it `count` threads of its own, the caller's included. With 0 or 1 it starts none.
    ///
    /// Otherwise all compiled graphs share one pool, with a thread for each core. Results repeat bit for bit on one
    /// machine with one number of threads.
    pub fn with_threads(self, count: usize) -> Result<Self, Error> {
        Ok(Self { threads: Threads::new(count)?, ..self })
    }

    /// Runs the graph, and gives its outputs. An input that it writes to must be [`Input::mutable`].
    ///
    /// ```
    /// # use firesteel::{DType, Error, Graph, Input, Size, args, sizes};
    /// let mut graph = Graph::new();
    /// let x = graph.input(DType::I64, sizes![Size::symbol(0)])?;
    /// let tail = graph.call("slice", args![x, 0, 1])?;
    /// graph.call("add_", args![tail, 10])?;
    /// let compiled = graph.compile()?;
    ///
    /// let mut numbers = [1i64, 2, 3];
    /// compiled.run([Input::mutable(&mut numbers, &[3])])?;
    /// assert_eq!(numbers, [1, 12, 13]);
    /// assert!(matches!(compiled.run([Input::new(&numbers, &[3])]), Err(Error::Mismatch(_))));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn run<'a>(&self, inputs: impl IntoIterator<Item = Input<'a>>) -> Result<Vec<Tensor>, Error> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        guarded(|| {
            let mut bindings = self.bind(&inputs)?;
            // SAFETY: the tensors end with this call, and those that are written are checked below.
            let lend = |(at, input): (usize, &Input)| unsafe { input.lend(format_args!("input {at}")) };
            let tensors = inputs.iter().enumerate().map(lend).collect::<Result<_>>()?;
            let code = self.code_for(&inputs, &bindings)?;
            if let Some(at) = code.written.iter().find(|&&at| !inputs[at].is_mutable) {
                return Err(Error::Mismatch(format!("the graph writes to input {at}, so it must be Input::mutable")));
            }
            let session = Session { threads: &self.threads, generator: None };
            let outputs = code.executable.run(&session, tensors, &mut bindings).map_err(Error::running)?;
            outputs.iter().map(Tensor::copy_of).collect()
        })
    }

    /// The values of the symbols, if the inputs have the graph's types.
    fn bind(&self, inputs: &[Input]) -> Result<Bindings> {
        let expected = self.recorder.trace.arguments.len();
        if inputs.len() != expected {
            return Err(Error::Mismatch(format!("the graph takes {expected} inputs, and got {}", inputs.len())));
        }
        let mut bindings = Bindings::default();
        for &(symbol, at, dim) in &self.symbols {
            let size = inputs[at].sizes.get(dim).map_or(0, |&size| size as i64);
            bindings.set(symbol, Element::int(DType::I64, size));
        }
        for (at, (input, tensor)) in inputs.iter().zip(self.recorder.inputs()).enumerate() {
            let ty = self.recorder.ty(tensor);
            let sizes = || ty.sizes.iter().map(|size| size.evaluate(&bindings).unwrap_or(-1));
            if input.dtype.inner() != ty.dtype || !sizes().eq(input.sizes.iter().map(|&size| size as i64)) {
                let (got, sizes) = (format!("{}{:?}", input.dtype, input.sizes), sizes().collect::<Vec<_>>());
                let here = if ty.numel().as_const().is_some() { String::new() } else { format!(", here {sizes:?}") };
                return Err(Error::Mismatch(format!("input {at} is {got}, and the graph takes {ty}{here}")));
            }
        }
        Ok(bindings)
    }

    fn code_for(&self, inputs: &[Input], bindings: &Bindings) -> Result<Arc<Code>> {
        if self.symbols.is_empty() {
            return Ok(self.general.clone());
        }
        let key: Vec<usize> = self.symbols.iter().map(|&(_, at, dim)| inputs[at].sizes[dim]).collect();
        let known = || self.by_sizes.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(code) = known().get(&key) {
            return Ok(code.clone());
        }
        let code = self.check_at(bindings).map_err(|error| match error {
            Error::Invalid(message) => Error::Mismatch(format!("at the sizes of these inputs, {message}")),
            other => other,
        })?;
        let mut known = known();
        if known.len() >= MOST_SIZES {
            known.clear();
        }
        Ok(known.entry(key).or_insert(code).clone())
    }

    fn check_at(&self, bindings: &Bindings) -> Result<Arc<Code>> {
        let value_of = |symbol| Size::from(bindings.get(symbol).map_or(0, Element::to_i64));
        let mut replay = Replay::new(&value_of, false);
        replay.trace(&self.recorder.trace)?;
        let is_as_assumed = replay.copies.iter().all(|(tensor, copy)| {
            let Some(copy) = copy else { return true };
            let (general, exact) = (self.recorder.ty(tensor), replay.recorder.ty(*copy));
            let agree = |(general, exact): (&Size, &Size)| {
                general == exact || general.evaluate(bindings).is_ok_and(|size| size >= 2 && *exact == size)
            };
            general.rank() == exact.rank() && general.sizes.iter().zip(&exact.sizes).all(agree)
        });
        Ok(if is_as_assumed { self.general.clone() } else { Arc::new(Code::new(replay.recorder)?) })
    }
}

fn symbols_of(trace: &Trace) -> Vec<Symbol> {
    use firesteel_ir::trace::Statement::{Compute, View};
    let mut symbols = Vec::new();
    for statement in &trace.statements {
        if let Compute { call, .. } | View { call, .. } = statement {
            call.collect_symbols(&mut symbols);
        }
    }
    for argument in &trace.arguments {
        argument.map(&mut |&input| trace.tensors[input].ty.collect_symbols(&mut symbols));
    }
    symbols
}

impl Code {
    fn new(mut recorder: Recorder) -> Result<Self> {
        let outputs = recorder.trace.escaping().into_iter();
        let outputs =
            outputs.map(|output| Arg::Tensor(recorder.contiguous_copy(output, &SourceLoc::default()))).collect();
        let trace = Trace { outputs, ..recorder.trace };
        let driver = Driver::new(host::target()?);
        let pure = driver.functionalize(&trace);
        let graph = pure.and_then(|(graph, boundary)| driver.values_graph(graph, &boundary, trace.outputs.len()));
        let graph = graph.map_err(|error| Error::compiling(error.into()))?;
        let (_, program) = schedule_without_library(&driver, &graph, &|_| Ok(())).map_err(|error| match error {
            firesteel_model::Error::BadFile(message) => Error::Internal(message),
            other => Error::of_model(other),
        })?;
        let written = graph.overwrites.iter().map(|&(input, _)| input).collect();
        Ok(Self { executable: host::link(program, &driver.target)?, written })
    }
}

impl fmt::Debug for Compiled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inputs = self.recorder.inputs().map(|input| self.recorder.ty(input).to_string());
        f.debug_struct("Compiled").field("inputs", &inputs.collect::<Vec<_>>()).finish_non_exhaustive()
    }
}
