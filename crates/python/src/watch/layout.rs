//! Places the boxes of a report's graph, from top to bottom, with dagre.

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::catch_panic;

type Point = (f64, f64);

/// Dagre's time grows faster than the graph, so it gets this many consecutive boxes at once.
const BAND: usize = 96;
/// An edge that passes more boxes than this would only widen the picture.
const LONGEST_ROUTE: usize = 32;
const GAP: f64 = 22.0;

/// Takes the width and height of each box, and edges that lead to later boxes. Gives the centre of each box, and the
/// points of each edge, or none for an edge that is left to the page to draw.
#[pyfunction]
pub fn lay_out(boxes: Vec<Point>, edges: Vec<(usize, usize)>) -> PyResult<(Vec<Point>, Vec<Vec<Point>>)> {
    if edges.iter().any(|&(from, to)| from >= to || to >= boxes.len()) {
        return Err(PyValueError::new_err("every edge must lead from a box to a later one"));
    }
    let mut routed = vec![Vec::new(); boxes.len().div_ceil(BAND)];
    for (at, &(from, to)) in edges.iter().enumerate() {
        routed[from / BAND].extend((from / BAND == to / BAND && to - from <= LONGEST_ROUTE).then_some(at));
    }
    catch_panic(|| {
        let (mut centres, mut routes, mut top) = (Vec::new(), vec![Vec::new(); edges.len()], 0.0);
        for (band, routed) in boxes.chunks(BAND).zip(routed) {
            let members = centres.len()..centres.len() + band.len();
            let mut graph = Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: false });
            for (at, &(width, height)) in members.clone().zip(band) {
                graph.set_node(at.to_string(), Some(NodeLabel { width, height, ..NodeLabel::default() }));
            }
            for &at in &routed {
                graph.set_edge(edges[at].0.to_string(), edges[at].1.to_string(), Some(EdgeLabel::default()), None);
            }
            let options = LayoutOptions { nodesep: 14.0, edgesep: 8.0, ranksep: GAP, ..LayoutOptions::default() };
            dagre::layout(&mut graph, Some(options));

            let centre =
                |at: usize| graph.node(&at.to_string()).and_then(|node| node.x.zip(node.y)).unwrap_or_default();
            let placed: Vec<Point> = members.map(centre).collect();
            // Bands line up at the mean of their boxes.
            let middle = placed.iter().map(|&(x, _)| x).sum::<f64>() / band.len() as f64;
            let shift = |(x, y): Point| ((x - middle).round(), (y + top).round());
            for at in routed {
                let edge = graph.edge(&edges[at].0.to_string(), &edges[at].1.to_string(), None);
                routes[at] = edge.iter().flat_map(|edge| &edge.points).map(|point| shift((point.x, point.y))).collect();
            }
            centres.extend(placed.iter().copied().map(shift));
            top +=
                placed.iter().zip(band).map(|(centre, size)| centre.1 + size.1 / 2.0).fold(0.0, f64::max) + 2.0 * GAP;
        }
        Ok((centres, routes))
    })
}
