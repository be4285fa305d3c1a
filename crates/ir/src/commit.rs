//! Writes that the caller must find done if a later operator fails.
//!
//! A graph's `overwrites` say what the inputs hold in the end. Eager makes each write at once, so a caller that catches
//! an exception sees those that came before it. A [`Commit`] states them, in program order among the operators that
//! may fail: when one does, each input is as its latest commit says, or untouched if it has had none.
//!
//! A commit changes no value of the graph, not even that of its input, and a run that succeeds may skip it.

use crate::program::Window;
use crate::{Arg, Call, Effect, Scalar, SourceLoc, builtin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Commit<T> {
    /// A position among the graph's inputs.
    pub input: usize,
    /// `None` if its elements stay, or are written through another input that shares their memory.
    pub contents: Option<T>,
    pub stamp: Stamp,
}

/// What autograd must be told of an input if the run fails. After a run that succeeds, the boundary tells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// How far its version counter has moved since the run began.
    pub versions: u32,
    /// Whether a write has changed its history.
    pub tracked: bool,
}

/// Where eager makes one of a call's [`Call::writes`] in the caller's memory. If the call itself fails, whatever it has
/// done to its private copy by then is put there. A commit of the input comes before the call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WriteThrough {
    /// A position in [`Call::operands`].
    pub operand: usize,
    /// A position among the graph's inputs, and the part of that input.
    pub input: usize,
    pub window: Window,
}

impl<T: Copy> Commit<T> {
    /// The commit that a node of a pure graph stands for: `firesteel.commit input, contents, versions, tracked`.
    pub fn of(call: &Call<T>) -> Option<Self> {
        let (
            builtin::commit,
            [Arg::Scalar(input), contents, Arg::Scalar(versions), Arg::Scalar(Scalar::Bool(tracked))],
        ) = (call.op, &call.args[..])
        else {
            return None;
        };
        let number = |scalar: &Scalar| if let Scalar::Int(size) = scalar { size.as_const() } else { None };
        let contents = if let Arg::Tensor(contents) = contents { Some(*contents) } else { None };
        let stamp = Stamp { versions: number(versions)?.try_into().ok()?, tracked: *tracked };
        Some(Self { input: number(input)?.try_into().ok()?, contents, stamp })
    }

    pub fn to_call(self, loc: SourceLoc) -> Call<T> {
        let Self { input, contents, stamp: Stamp { versions, tracked } } = self;
        let [input, versions] = [input as i64, versions.into()].map(|number| Arg::Scalar(number.into()));
        let args = vec![input, contents.map_or(Arg::None, Arg::Tensor), versions, Arg::Scalar(tracked.into())];
        Call { effect: Effect::Ordered, ..Call::new(builtin::commit, args, loc) }
    }

    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Commit<U> {
        Commit { input: self.input, contents: self.contents.map(convert), stamp: self.stamp }
    }
}
