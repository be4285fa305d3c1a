//! A report as one file that needs no network. Its script makes the content from JSON, and only ever as text nodes.

use serde::Serialize;

use super::costs::Cost;
use super::summary::MOST_COSTS;
use super::{Error, ProgramReport, Report, StepKind, StepReport};
use crate::format::fill;
use crate::layout::{Route, lay_out};

const DOCUMENT: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPTS: [&str; 5] = [
    include_str!("page/common.js"),
    include_str!("page/overview.js"),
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
    verdict: Option<String>,
    repayment: Option<String>,
    costs: Vec<Cost<'a>>,
    /// By graph and program.
    drawings: Vec<Vec<Drawing>>,
}

/// A box for each step and all that repeat it, with a row for each of a kernel's operators, and an edge for each result
/// that the step uses. So a model's layers are drawn once.
#[derive(Serialize)]
struct Drawing {
    /// The position of each box's first step.
    steps: Vec<usize>,
    /// Left, top, width and height.
    boxes: Vec<[f64; 4]>,
    rows: Vec<usize>,
    edges: Vec<(usize, usize, Route)>,
}

impl Report {
    pub fn page(&self) -> Result<String, Error> {
        let drawings = self.graphs.iter().map(|graph| graph.programs.iter().map(drawing).collect()).collect();
        let payload = Payload {
            report: self,
            verdict: self.timing.as_ref().map(|timing| timing.verdict()),
            repayment: self.timing.as_ref().and_then(|timing| timing.repayment(self.compile_seconds.total())),
            costs: self.costs().into_iter().take(MOST_COSTS).collect(),
            drawings,
        };
        // With no `<` in it, no text of the user's can end the element that holds it.
        let payload = serde_json::to_string(&payload)?.replace('<', "\\u003c");
        Ok(fill(DOCUMENT, &[("style", STYLE.to_owned()), ("data", payload), ("script", SCRIPTS.join("\n"))]))
    }
}

fn drawing(program: &ProgramReport) -> Drawing {
    let (mut steps, mut box_of) = (Vec::new(), Vec::new());
    for (at, step) in program.steps.iter().enumerate() {
        let shared = step.same_as.and_then(|original| box_of.get(original).copied());
        box_of.push(shared.unwrap_or(steps.len()));
        steps.extend(shared.is_none().then_some(at));
    }
    let rows: Vec<usize> = steps.iter().map(|&at| row_count(&program.steps[at])).collect();
    let height = |rows: usize| if rows == 0 { HEAD } else { HEAD + ROW * rows as f64 + FOOT };
    let sizes: Vec<_> = rows.iter().map(|&rows| (WIDTH, height(rows))).collect();
    let mut edges = Vec::new();
    for (user, &at) in steps.iter().enumerate() {
        edges.extend(program.steps[at].after.iter().filter_map(|&source| Some((*box_of.get(source)?, user))));
    }
    edges.sort_unstable_by_key(|&(source, user)| (user, source));
    edges.dedup();
    let (corners, routes) = lay_out(&sizes, &edges);
    Drawing {
        steps,
        boxes: corners.iter().zip(&sizes).map(|(corner, size)| [corner.0, corner.1, size.0, size.1]).collect(),
        rows,
        edges: edges.into_iter().zip(routes).map(|((from, to), route)| (from, to, route)).collect(),
    }
}

fn row_count(step: &StepReport) -> usize {
    let computed = step.operators.iter().filter(|operator| !operator.is_view);
    if step.kind == StepKind::Kernel { computed.count().min(MOST_ROWS) } else { 0 }
}
