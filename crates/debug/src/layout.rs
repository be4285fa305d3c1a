//! Places the boxes of a graph in a narrow column, in about the order that they run.
//!
//! Dagre puts the boxes in rows, and orders each row and the edges that pass it so that few edges cross. Its picture
//! of a deep network drifts sideways, so each row is then closed up and centred.

use std::collections::BTreeMap;
use std::ops::Range;

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, NodeLabel};

pub type Point = (f64, f64);
pub type Route = Option<Vec<Point>>;

/// Dagre's time grows faster than the graph, so it gets this many consecutive boxes at once.
const BAND: usize = 96;
/// An edge that passes more boxes than this would only clutter the picture.
const LONGEST_ROUTE: usize = 32;
const BOXES_IN_A_ROW: usize = 2;
const ROW_GAP: f64 = 22.0;
const GAP: f64 = 9.0;

#[derive(Clone, Copy)]
enum Item {
    Box(usize),
    Edge(usize),
}

/// Takes the width and height of each box, and edges that lead to later boxes. Gives the top left corner of each box,
/// and for each edge the points where it enters and leaves the rows that it passes, or `None` if it has no route.
pub fn lay_out(boxes: &[Point], edges: &[(usize, usize)]) -> (Vec<Point>, Vec<Route>) {
    assert!(edges.iter().all(|&(from, to)| from < to && to < boxes.len()), "an edge leads to no later box");
    let (mut routed, mut routes) = (vec![Vec::new(); boxes.len().div_ceil(BAND)], vec![None; edges.len()]);
    for (at, &(from, to)) in edges.iter().enumerate() {
        if from / BAND == to / BAND && to - from <= LONGEST_ROUTE {
            routed[from / BAND].push(at);
            routes[at] = Some(Vec::new());
        }
    }
    let size = |item: &Item| if let Item::Box(at) = *item { boxes[at] } else { (0.0, 0.0) };
    let band =
        |(band, routed): (usize, &Vec<usize>)| rows(band * BAND..boxes.len().min((band + 1) * BAND), edges, routed);
    let (mut corners, mut top) = (vec![(0.0, 0.0); boxes.len()], 0.0);
    for row in routed.iter().enumerate().flat_map(band) {
        let height = row.iter().map(|item| size(item).1).fold(0.0, f64::max);
        let mut left = -(row.iter().map(|item| size(item).0 + GAP).sum::<f64>() - GAP) / 2.0;
        for item in &row {
            match *item {
                Item::Box(at) => corners[at] = (left, top),
                Item::Edge(at) => routes[at].get_or_insert_default().extend([(left, top), (left, top + height)]),
            }
            left += size(item).0 + GAP;
        }
        top += height + ROW_GAP;
    }
    (corners, routes)
}

/// The rows of some boxes from the top down, each from left to right.
fn rows(members: Range<usize>, edges: &[(usize, usize)], routed: &[usize]) -> Vec<Vec<Item>> {
    let mut graph = Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: false });
    for at in members.clone() {
        graph.set_node(at.to_string(), Some(NodeLabel { width: 100.0, height: 10.0, ..NodeLabel::default() }));
    }
    // Edges that are not drawn keep each row short.
    let unseen = members.clone().zip(members.clone().skip(BOXES_IN_A_ROW)).map(|edge| (edge, 1));
    for ((from, to), weight) in unseen.chain(routed.iter().map(|&at| (edges[at], 16))) {
        graph.set_edge(from.to_string(), to.to_string(), Some(EdgeLabel { weight, ..EdgeLabel::default() }), None);
    }
    dagre::layout(&mut graph, None);

    let mut rows = BTreeMap::<i64, Vec<(f64, Item)>>::new();
    for at in members {
        let (x, y) = graph.node(&at.to_string()).and_then(|node| node.x.zip(node.y)).unwrap_or_default();
        rows.entry(y.round() as i64).or_default().push((x, Item::Box(at)));
    }
    for &at in routed {
        let edge = graph.edge(&edges[at].0.to_string(), &edges[at].1.to_string(), None);
        let points = edge.map_or(&[][..], |edge| &edge.points);
        for point in points.iter().take(points.len().saturating_sub(1)).skip(1) {
            rows.entry(point.y.round() as i64).and_modify(|row| row.push((point.x, Item::Edge(at))));
        }
    }
    let in_order = |mut row: Vec<(f64, Item)>| {
        row.sort_by(|a, b| a.0.total_cmp(&b.0));
        row.into_iter().map(|(_, item)| item).collect()
    };
    rows.into_values().map(in_order).collect()
}
