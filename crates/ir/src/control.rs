//! Control flow: calls that run [regions](Region). A pass that does not care takes them for library calls.
//!
//! ```text
//! firesteel.invoke [operands], residuals, body
//! firesteel.if     [operands], residuals, predicate, then, else
//! firesteel.scan   [operands], residuals, body, carried, scanned, trips, reverse
//! firesteel.while  [operands], residuals, body, carried
//! ```
//! A body has one input for each operand, and one output for each tensor result. It writes to no input.
//!
//! A loop's first operands are *carried*: each turn's first outputs are the next turn's first inputs, and the last turn's
//! are the first results. Of the next ones, which are *scanned*, each turn gets one row. The rest are the same in every
//! turn. The body's further outputs are the rows of the further results, the *stacks*.
//!
//! Lowering makes a loop work in place, so that a turn allocates and copies nothing. The call then [writes](Call::writes)
//! its carried operands. The body has no outputs: it overwrites the carried inputs, and one further input for each stack.

use crate::graph::{Graph, Value};
use crate::{
    Arg, Atom, Body, BrokenIr, Call, DType, Device, Form, Outcome, Region, Scalar, Size, SourceLoc, Symbol, TensorType,
    builtin, ensure,
};

#[derive(Clone, Debug)]
pub struct Control<T> {
    pub flow: Flow<T>,
    pub operands: Vec<T>,
    /// How many of the last tensor results were added for the backward to read.
    pub residuals: usize,
}

#[derive(Clone, Debug)]
pub enum Flow<T> {
    Invoke(Region),
    /// `predicate` is a CPU `bool` with no dimensions. It is the last of [`Call::operands`].
    If {
        predicate: T,
        then: Region,
        otherwise: Region,
    },
    Loop(Region, Loop),
}

#[derive(Clone, Debug)]
pub struct Loop {
    /// How many operands are carried, and how many are scanned.
    pub carried: usize,
    pub scanned: usize,
    pub trips: Trips,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Trips {
    /// One turn for each row, from the first or from the last.
    Counted { count: Size, reverse: bool },
    /// While the first carried value, a CPU `bool` with no dimensions, is true. The call binds [`Call::trip_count`].
    While,
}

impl<T: Clone> Control<T> {
    /// `None` for any other call, and for one that is malformed, which the verifiers refuse.
    pub fn of(call: &Call<T>) -> Option<Self> {
        let [Arg::List(operands), residuals, rest @ ..] = &call.args[..] else { return None };
        let flow = match (call.op, rest) {
            (builtin::invoke, [Arg::Region(body)]) => Flow::Invoke(body.clone()),
            (builtin::r#if, [Arg::Tensor(predicate), Arg::Region(then), Arg::Region(otherwise)]) => {
                Flow::If { predicate: predicate.clone(), then: then.clone(), otherwise: otherwise.clone() }
            }
            (
                builtin::scan,
                [
                    Arg::Region(body),
                    carried,
                    scanned,
                    Arg::Scalar(Scalar::Int(rows)),
                    Arg::Scalar(Scalar::Bool(reverse)),
                ],
            ) => {
                let trips = Trips::Counted { count: rows.clone(), reverse: *reverse };
                Flow::Loop(body.clone(), Loop { carried: count(carried)?, scanned: count(scanned)?, trips })
            }
            (builtin::r#while, [Arg::Region(body), carried]) => {
                Flow::Loop(body.clone(), Loop { carried: count(carried)?, scanned: 0, trips: Trips::While })
            }
            _ => return None,
        };
        Some(Self {
            flow,
            operands: Arg::tensors(operands).into_iter().cloned().collect(),
            residuals: count(residuals)?,
        })
    }

    /// A pure call that has no results yet.
    pub fn into_call(self, loc: SourceLoc) -> Call<T> {
        let number = |number: usize| Arg::Scalar((number as i64).into());
        let mut args = vec![Arg::List(self.operands.into_iter().map(Arg::Tensor).collect()), number(self.residuals)];
        let (op, rest) = match self.flow {
            Flow::Invoke(body) => (builtin::invoke, vec![Arg::Region(body)]),
            Flow::If { predicate, then, otherwise } => {
                (builtin::r#if, vec![Arg::Tensor(predicate), Arg::Region(then), Arg::Region(otherwise)])
            }
            Flow::Loop(body, Loop { carried, scanned, trips: Trips::Counted { count, reverse } }) => {
                let (count, reverse) = (Arg::Scalar(count.into()), Arg::Scalar(reverse.into()));
                (builtin::scan, vec![Arg::Region(body), number(carried), number(scanned), count, reverse])
            }
            Flow::Loop(body, Loop { carried, trips: Trips::While, .. }) => {
                (builtin::r#while, vec![Arg::Region(body), number(carried)])
            }
        };
        args.extend(rest);
        Call::new(op, args, loc)
    }
}

fn count<T>(arg: &Arg<T>) -> Option<usize> {
    let Arg::Scalar(Scalar::Int(size)) = arg else { return None };
    size.as_const()?.try_into().ok()
}

impl<T> Call<T> {
    /// The symbol among the results of a `while`, which is how many turns it took.
    pub fn trip_count(&self) -> Option<Symbol> {
        self.results.iter().find_map(|result| if let Outcome::Symbol(symbol) = result { Some(*symbol) } else { None })
    }
}

impl<T> Flow<T> {
    pub fn regions(&self) -> impl Iterator<Item = &Region> {
        let (first, second) = match self {
            Self::Invoke(body) | Self::Loop(body, _) => (body, None),
            Self::If { then, otherwise, .. } => (then, Some(otherwise)),
        };
        [first].into_iter().chain(second)
    }

    /// How many rows the stacks of `call` have, if it is a loop.
    pub fn rows(&self, call: &Call<T>) -> Option<Size> {
        let Self::Loop(_, looping) = self else { return None };
        match &looping.trips {
            Trips::Counted { count, .. } => Some(count.clone()),
            Trips::While => call.trip_count().map(|symbol| Atom::Symbol(symbol).into()),
        }
    }
}

impl Trips {
    /// The row that a turn reads and writes, of `count` in all.
    pub fn row(&self, turn: i64, count: i64) -> i64 {
        if let Self::Counted { reverse: true, .. } = self { count - 1 - turn } else { turn }
    }
}

/// Checks that the calls which hold regions fit them, and each body by `verify`.
pub fn verify_regions<'a, T: Clone + 'a, F: Form>(
    calls: impl Iterator<Item = &'a Call<T>>,
    verify: impl Fn(&F) -> Result<(), BrokenIr>,
) -> Result<(), BrokenIr> {
    let calls: Vec<_> = calls.filter(|call| call.has_regions()).collect();
    Region::distinct(calls.iter().copied()).try_for_each(|region| verify(region.get()?))?;
    for call in calls {
        let Some(Control { flow, operands, residuals }) = Control::of(call) else {
            return Err(BrokenIr(format!("{} cannot take a region with these arguments", call.op)));
        };
        let results = call.tensor_results().count();
        let mut ends = (operands.len(), results);
        if let Flow::Loop(body, Loop { carried, scanned, trips }) = flow {
            let is_while = trips == Trips::While;
            let fits = carried + scanned <= operands.len() && is_while == call.trip_count().is_some();
            ensure!(fits && (carried > 0 || !is_while), "{} does not fit its operands", call.op);
            match body.body() {
                Body::Trace(_) | Body::Graph(_) => ensure!(carried + residuals <= results, "{} lacks results", call.op),
                Body::Primitives(_) => ends = (operands.len() + results.saturating_sub(carried), 0),
                Body::Program(_) => ends = (operands.len() + results, 0),
            }
        }
        let fits = |region: &Region| (region.body().input_types().len(), region.body().output_count()) == ends;
        ensure!(residuals <= results && call.regions().all(fits), "{} does not fit its body", call.op);
    }
    Ok(())
}

/// Checks the types that pass between a call of `graph` and its bodies, whose counts [`verify_regions`] has checked.
pub(crate) fn verify_types(graph: &Graph, call: &Call<Value>) -> Result<(), BrokenIr> {
    let Some(Control { flow, operands, .. }) = Control::of(call) else { return Ok(()) };
    let (carried, scanned) = if let Flow::Loop(_, it) = &flow { (it.carried, it.scanned) } else { (0, 0) };
    let rows = flow.rows(call);
    let fits = |outer: Value, inner: &TensorType, is_stack: bool| {
        let (outer, inner) =
            (graph.ty(outer), rows.clone().filter(|_| is_stack).map_or(inner.clone(), |it| inner.stacked(it)));
        (outer.dtype, outer.device, outer.rank(), outer.opaque) == (inner.dtype, inner.device, inner.rank(), false)
            && outer.sizes.iter().zip(&inner.sizes).all(|(a, b)| a.may_equal(b))
    };
    for region in flow.regions() {
        let body: &Graph = region.get()?;
        ensure!(body.overwrites.is_empty(), "a body of {} writes to an input", call.op);
        for (at, (&operand, &input)) in operands.iter().zip(&body.inputs).enumerate() {
            let returns_alike = at >= carried || fits(operand, body.ty(body.outputs[at]), false);
            let is_scanned = (carried..carried + scanned).contains(&at);
            ensure!(returns_alike && fits(operand, body.ty(input), is_scanned), "{} cannot take {operand}", call.op);
        }
        for (at, (&result, &output)) in call.tensor_results().zip(&body.outputs).enumerate() {
            ensure!(fits(result, body.ty(output), at >= carried), "{result} is not what the body of {} gives", call.op);
        }
    }
    let predicate = match flow {
        Flow::If { predicate, .. } => predicate,
        Flow::Loop(_, Loop { trips: Trips::While, .. }) => operands[0],
        Flow::Invoke(_) | Flow::Loop(..) => return Ok(()),
    };
    let flag = TensorType::contiguous(DType::Bool, Device::Cpu, Vec::new());
    ensure!(*graph.ty(predicate) == flag, "the predicate of {} is no {flag}", call.op);
    Ok(())
}
