//! How a front end watches a compile, and puts a stage of its own in the place of one.

use std::time::Duration;

use firesteel_autograd::Decision;
use firesteel_ir::boundary::Boundary;
use firesteel_ir::graph::Graph;
use firesteel_ir::prim;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;
use firesteel_text::ParseError;

use crate::Error;

pub trait Observer {
    /// Sees a copy of a stage's result, and may answer with another of its kind for the compile to go on with.
    ///
    /// The answer is ignored for "trace", "layouts" and "derivatives".
    fn made(&self, name: &str, stage: Stage) -> Result<Option<Stage>, Error>;

    fn took(&self, pass: &str, time: Duration);

    /// What the autograd nodes of the next forward save, and what they compute again.
    fn decided(&self, decisions: Vec<Decision>) -> Result<(), Error>;
}

/// The result of a stage.
pub trait Shown: Clone + firesteel_text::Stage {
    fn into_stage(self) -> Stage;
    fn from_stage(stage: Stage) -> Option<Self>;
}

macro_rules! stages {
    ($($form:ident: $ty:ty),*) => {
        #[derive(Clone)]
        pub enum Stage {
            $($form($ty),)*
        }

        $(impl Shown for $ty {
            fn into_stage(self) -> Stage {
                Stage::$form(self)
            }

            fn from_stage(stage: Stage) -> Option<Self> {
                if let Stage::$form(own) = stage { Some(own) } else { None }
            }
        })*

        impl Stage {
            pub fn text(&self) -> String {
                match self {
                    $(Self::$form(stage) => firesteel_text::print(stage),)*
                }
            }

            /// Reads a stage of the same kind.
            pub fn parse_alike(&self, text: &str) -> Result<Self, ParseError> {
                match self {
                    $(Self::$form(_) => firesteel_text::parse(text).map(Self::$form),)*
                }
            }
        }
    };
}

stages!(Trace: Trace, Pure: (Graph, Boundary), Graph: Graph, Primitives: prim::Graph, Program: Program);
