//! A report as one file that needs no network. Its script makes the content from JSON, and only ever as text nodes.

use serde::Serialize;

use super::{Error, ProgramReport, Report, StepKind, StepReport};
use crate::format::fill;
use crate::layout::{Route, lay_out};

const DOCUMENT: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPTS: [&str; 4] = [
    include_str!("page/common.js"),
    include_str!("page/graphs.js"),
    include_str!("page/tables.js"),
    include_str!("page/main.js"),
];

/// Of a step's box, in pixels.
const WIDTH: f64 = 176.0;
const HEAD: f64 = 36.0;
const ROW: f64 = 15.0;
const FOOT: f64 = 4.0;
const MOST_ROWS: usize = 6;

#[derive(Serialize)]
struct Payload<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// By graph and program.
    drawings: Vec<Vec<Drawing>>,
}

/// A box for each step, with a row for each of a kernel's operators, and an edge for each use of a result.
#[derive(Serialize)]
struct Drawing {
    /// Left, top, width and height.
    boxes: Vec<[f64; 4]>,
    rows: Vec<usize>,
    edges: Vec<(usize, usize, Route)>,
}

impl Report {
    pub fn page(&self) -> Result<String, Error> {
        let drawings = self.graphs.iter().map(|graph| graph.programs.iter().map(drawing).collect()).collect();
        // With no `<` in it, no text of the user's can end the element that holds it.
        let payload = serde_json::to_string(&Payload { report: self, drawings })?.replace('<', "\\u003c");
        Ok(fill(DOCUMENT, &[("style", STYLE.to_owned()), ("data", payload), ("script", SCRIPTS.join("\n"))]))
    }
}

fn drawing(program: &ProgramReport) -> Drawing {
    let rows: Vec<usize> = program.steps.iter().map(row_count).collect();
    let height = |rows: usize| if rows == 0 { HEAD } else { HEAD + ROW * rows as f64 + FOOT };
    let sizes: Vec<_> = rows.iter().map(|&rows| (WIDTH, height(rows))).collect();
    let mut edges = Vec::new();
    for (user, step) in program.steps.iter().enumerate() {
        edges.extend(step.after.iter().map(|&source| (source, user)));
    }
    let (corners, routes) = lay_out(&sizes, &edges);
    Drawing {
        boxes: corners.iter().zip(&sizes).map(|(corner, size)| [corner.0, corner.1, size.0, size.1]).collect(),
        rows,
        edges: edges.into_iter().zip(routes).map(|((from, to), route)| (from, to, route)).collect(),
    }
}

fn row_count(step: &StepReport) -> usize {
    let computed = step.operators.iter().filter(|operator| !operator.is_view);
    if step.kind == StepKind::Kernel { computed.count().min(MOST_ROWS) } else { 0 }
}
