//! The program under construction.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use firesteel_ir::trace::Tensor;
use firesteel_ir::{self as ir, Device, SourceLine, SourceLoc, TensorType};
use firesteel_text::{Any, ParseError, error_in_statement};

use crate::error::{Error, Result, guarded};
use crate::record::Recorder;
use crate::replay::Replay;
use crate::{Arg, Compiled, DType, Size, arg, composites, names};

/// A tensor in a [`Graph`]. Like a tensor in PyTorch it names memory, so a later write changes what it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    graph: u64,
    tensor: Tensor,
}

/// A tensor program: inputs, a sequence of operators that mean what they do in PyTorch, and outputs.
///
/// A method that fails leaves the graph as it was. It displays in the text form that [`Graph::parse`] reads.
pub struct Graph {
    id: u64,
    recorder: Recorder,
}

#[track_caller]
fn caller() -> SourceLoc {
    let (at, (function, code)) = (Location::caller(), Default::default());
    SourceLoc(Some(Arc::new(SourceLine { file: at.file().into(), line: at.line(), function, code })))
}

impl Graph {
    /// A graph with nothing in it.
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), recorder: Recorder::default() }
    }

    /// Reads a trace or a pure graph, and checks each statement as [`Graph::call`] does.
    ///
    /// Lines may end in CRLF, and blank lines, `#` comments and a byte-order mark are skipped. A text of more than
    /// 64 MiB, or with brackets nested more than 64 deep, is refused.
    ///
    /// ```
    /// # use firesteel::{Error, Graph, Input};
    /// let graph = Graph::parse(
    ///     "symbol s0: int
    ///      t0: f32[s0] = argument
    ///      t1: f32[s0] = aten.neg.default t0
    ///      return t1",
    /// )?;
    /// let outputs = graph.compile()?.run([Input::new(&[1f32, 2., 3.], &[3])])?;
    /// assert_eq!(outputs[0].as_slice::<f32>()?, [-1., -2., -3.]);
    /// assert!(matches!(Graph::parse("t0: f33[] = argument"), Err(Error::Parse { line: 1, column: 5, .. })));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn parse(text: &str) -> Result<Self, Error> {
        let malformed = |ParseError { line, column, message }| Error::Parse { line, column, message };
        let stage = Any::parse(text).map_err(malformed)?;
        // Symbols beyond those of `Size::symbol` stay as they are, and `compile` refuses them.
        let value_of = |symbol: ir::Symbol| u8::try_from(symbol.id).map_or(symbol, arg::symbol).into();
        let (outcome, done, recorder) = match &stage {
            Any::Trace(trace) => {
                let mut replay = Replay::new(&value_of, true);
                (guarded(|| replay.trace(trace)), replay.done, replay.recorder)
            }
            Any::Graph(graph) | Any::Bounded(graph, _) => {
                let mut replay = Replay::new(&value_of, true);
                (guarded(|| replay.graph(graph)), replay.done, replay.recorder)
            }
            _ => {
                (Err(Error::Invalid("expected a trace or a pure graph, found a later stage".into())), 0, <_>::default())
            }
        };
        match outcome {
            Ok(()) => Ok(Self { recorder, ..Self::new() }),
            Err(Error::Invalid(message)) => Err(malformed(error_in_statement(text, done, message))),
            Err(Error::NeedsPyTorch { operator, .. }) => {
                let ParseError { line, column, .. } = error_in_statement(text, done, String::new());
                Err(Error::NeedsPyTorch { operator, place: format!(" (at line {line}, column {column})") })
            }
            Err(other) => Err(other),
        }
    }

    /// Adds an input. A run takes its inputs in the order in which they were added.
    #[track_caller]
    pub fn input(&mut self, dtype: DType, sizes: &[Size]) -> Result<Value, Error> {
        let (sizes, loc) = (sizes.iter().map(|size| size.0.clone()).collect(), caller());
        let ty = TensorType { dtype: dtype.inner(), device: Device::Cpu, sizes, strides: Vec::new(), opaque: false };
        self.recorder.attempt(|recorder| recorder.input(ty, &loc)).map(|tensor| self.value(tensor))
    }

    /// Applies an ATen operator, and gives its first result.
    ///
    /// `operator` is a name such as `"tanh"`, `"sum.dim_IntList"` or `"aten.add.Tensor"`; the overload may be left out
    /// where no other could be meant. `args` go by their position in ATen's schema, and trailing defaults may be left
    /// out. A view such as `"slice"` or `"t"` shares the memory of its argument. A name that ends in `_` writes the
    /// result to the first argument, and gives that.
    ///
    /// ```
    /// # use firesteel::{DType, Error, Graph, args, sizes};
    /// let mut graph = Graph::new();
    /// let x = graph.input(DType::F64, sizes![2, 3])?;
    /// let sums = graph.call("sum.dim_IntList", args![x, [1], true])?;
    /// assert_eq!(graph.sizes(sums)?, sizes![2, 1]);
    /// assert!(matches!(graph.call("mm", args![x, x]), Err(Error::Invalid(_))));
    /// assert!(matches!(graph.call("linalg_qr", args![x]), Err(Error::NeedsPyTorch { .. })));
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn call(&mut self, operator: &str, args: &[Arg]) -> Result<Value, Error> {
        let (results, loc) = (self.call_all(operator, args)?, caller());
        results.first().copied().ok_or_else(|| Error::invalid(format!("{operator} gives no tensor"), &loc))
    }

    /// As [`Graph::call`], and gives every tensor that the operator does, as for `"split"` or `"max.dim"`.
    #[track_caller]
    pub fn call_all(&mut self, operator: &str, args: &[Arg]) -> Result<Vec<Value>, Error> {
        let (loc, mut foreign) = (caller(), Ok(()));
        let mut own = |&value: &Value| {
            self.tensor(value).unwrap_or_else(|error| {
                foreign = Err(error);
                value.tensor
            })
        };
        let args: Vec<_> = args.iter().map(|arg| arg.0.map(&mut own)).collect();
        foreign?;
        let results = self.recorder.attempt(|recorder| {
            if let Some(results) = composites::record(recorder, operator, &args, &loc) {
                return results;
            }
            Ok(match names::resolve(operator, &args, &loc)? {
                (op, true) => vec![recorder.call_in_place(op, args, &loc)?],
                (op, false) => recorder.call(op, args, true, &loc)?.into_iter().flatten().collect(),
            })
        })?;
        Ok(results.into_iter().map(|tensor| self.value(tensor)).collect())
    }

    /// The gradient of `loss`, a tensor of one float, by each of `inputs` as it is when a run begins.
    ///
    /// The gradients are values like any other, so the graph may go on to update the inputs, or take gradients of
    /// gradients. An input that `loss` does not depend on gets zeros. `"detach"` stops gradients. An operator without a
    /// derivative is reported by [`Graph::compile`].
    ///
    /// ```
    /// # use firesteel::{DType, Graph, Input, args, sizes};
    /// let mut graph = Graph::new();
    /// let x = graph.input(DType::F64, sizes![])?;
    /// let cube = graph.call("pow.Tensor_Scalar", args![x, 3])?;
    /// let slope = graph.gradients(cube, &[x])?[0];
    /// let curvature = graph.gradients(slope, &[x])?[0];
    /// graph.set_outputs(&[slope, curvature])?;
    /// let outputs = graph.compile()?.run([Input::new(&[5.0], &[])])?;
    /// assert_eq!((outputs[0].as_slice::<f64>()?, outputs[1].as_slice::<f64>()?), (&[75.][..], &[30.][..]));
    /// # Ok::<(), firesteel::Error>(())
    /// ```
    #[track_caller]
    pub fn gradients(&mut self, loss: Value, inputs: &[Value]) -> Result<Vec<Value>, Error> {
        let (loc, loss) = (caller(), self.tensor(loss)?);
        let positions: rustc_hash::FxHashMap<Value, usize> = self.inputs().into_iter().zip(0..).collect();
        let positions: Option<Vec<_>> = inputs.iter().map(|input| positions.get(input).copied()).collect();
        let positions = positions.ok_or_else(|| Error::invalid("only the graph's own inputs have gradients", &loc))?;
        let gradients = self.recorder.attempt(|recorder| recorder.gradients(loss, &positions, &loc))?;
        Ok(gradients.into_iter().map(|tensor| self.value(tensor)).collect())
    }

    /// Sets what a run returns: a copy of each of `outputs`, as it is after the last operator.
    pub fn set_outputs(&mut self, outputs: &[Value]) -> Result<(), Error> {
        let outputs = outputs.iter().map(|&output| self.tensor(output).map(ir::Arg::Tensor));
        self.recorder.trace.outputs = outputs.collect::<Result<_>>()?;
        Ok(())
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> Vec<Value> {
        self.recorder.inputs().map(|tensor| self.value(tensor)).collect()
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> Vec<Value> {
        self.recorder.trace.escaping().into_iter().map(|tensor| self.value(tensor)).collect()
    }

    /// The type of a value's elements.
    pub fn dtype(&self, value: Value) -> Result<DType, Error> {
        DType::of(self.recorder.ty(self.tensor(value)?).dtype)
    }

    /// The length of each of a value's dimensions, outermost first.
    pub fn sizes(&self, value: Value) -> Result<Vec<Size>, Error> {
        Ok(self.recorder.ty(self.tensor(value)?).sizes.iter().cloned().map(Size).collect())
    }

    /// Fuses the graph into kernels for this processor. The graph can be extended and compiled again.
    pub fn compile(&self) -> Result<Compiled, Error> {
        guarded(|| Compiled::new(&self.recorder))
    }

    fn value(&self, tensor: Tensor) -> Value {
        Value { graph: self.id, tensor }
    }

    fn tensor(&self, value: Value) -> Result<Tensor> {
        (value.graph == self.id)
            .then_some(value.tensor)
            .ok_or_else(|| Error::Invalid("a value is of another graph".into()))
    }
}

impl Default for Graph {
    fn default() -> Self {
        Self::new()
    }
}

impl std::str::FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&firesteel_text::print(&self.recorder.trace))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
