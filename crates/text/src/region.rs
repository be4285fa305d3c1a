//! A region is defined, with the stage of its body, ahead of the first call that holds it:
//! ```text
//! region0 = graph {
//!     v0: f32[4] = input
//!     ...
//! }
//! v2: f32[4] = firesteel.invoke [v1], 0, region0
//! ```

use firesteel_ir::graph::Graph;
use firesteel_ir::program::Program;
use firesteel_ir::trace::Trace;
use firesteel_ir::{Body, Region, prim};

use crate::parser::Parser;
use crate::printer::Printer;
use crate::{Parsed, Text};

impl Printer {
    /// Its name, which is defined now if this is its first use in the block.
    pub fn region(&mut self, region: &Region) -> String {
        if let Some(known) = self.regions.get(region) {
            return format!("region{known}");
        }
        let name = format!("region{}", self.regions.len());
        self.regions.insert(region.clone(), self.regions.len());
        match region.body() {
            Body::Trace(body) => self.block(format!("{name} = trace"), |printer| body.print(printer)),
            Body::Graph(body) => self.block(format!("{name} = graph"), |printer| body.print(printer)),
            Body::Primitives(body) => self.block(format!("{name} = primitives"), |printer| body.print(printer)),
            Body::Program(body) => self.block(format!("{name} = program"), |printer| body.print(printer)),
        }
        name
    }
}

impl Parser<'_> {
    pub fn region_definitions(&mut self) -> Parsed<()> {
        while self.is_at_name("region") {
            let (name, stage) = (self.advance()?, self.after("=", Self::advance)?);
            let region = match stage.text {
                "trace" => Region::new(self.block(Trace::parse)?),
                "graph" => Region::new(self.block(Graph::parse)?),
                "primitives" => Region::new(self.block(prim::Graph::parse)?),
                "program" => Region::new(self.block(Program::parse)?),
                _ => return Err(self.error(stage, "expected `trace`, `graph`, `primitives` or `program`")),
            };
            self.define(name, self.regions.len())?;
            self.regions.push(region);
        }
        Ok(())
    }

    pub fn region(&mut self) -> Parsed<Region> {
        self.index("region").map(|at| self.regions[at].clone())
    }
}
