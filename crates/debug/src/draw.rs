//! Pictures of a graph whose nodes are lines of text: as Graphviz's source, or as an SVG that needs no other program.

use crate::format::printable;
use crate::layout::{Point, lay_out};

const LONGEST_LINE: usize = 80;
/// In pixels.
const LETTER_WIDTH: f64 = 7.3;
const LINE_HEIGHT: f64 = 15.0;
const PADDING: f64 = 8.0;
const MARGIN: f64 = 28.0;

pub struct Node {
    /// An identifier.
    pub name: String,
    pub label: Vec<String>,
    pub colour: String,
    /// The positions of earlier nodes.
    pub operands: Vec<usize>,
}

impl Node {
    fn lines(&self) -> impl Iterator<Item = String> {
        self.label.iter().map(|line| match line.chars().count() {
            0..=LONGEST_LINE => printable(line),
            _ => printable(line).chars().take(LONGEST_LINE - 3).chain("...".chars()).collect(),
        })
    }

    fn size(&self) -> Point {
        let letters = self.lines().map(|line| line.chars().count()).max().unwrap_or(0);
        (letters as f64 * LETTER_WIDTH + 2.0 * PADDING, self.label.len() as f64 * LINE_HEIGHT + 2.0 * PADDING)
    }
}

/// `shape` is Graphviz's name for that of the nodes.
pub fn dot(nodes: &[Node], title: &str, shape: &str) -> String {
    const IN_STRINGS: &str = "\\\"";
    let special = if shape.contains("record") { "\\\"{}|<>" } else { IN_STRINGS };
    let (title, shape) = (dot_escaped(&printable(title), IN_STRINGS), dot_escaped(shape, IN_STRINGS));
    let mut text = format!("digraph \"{title}\" {{\n");
    text += &format!("  node [shape=\"{shape}\", style=\"filled,rounded\", fontname=\"monospace\"];\n");
    for node in nodes {
        let label: Vec<_> = node.lines().map(|line| dot_escaped(&line, special)).collect();
        text += &format!("  \"{}\" [label=\"{}\", fillcolor=\"{}\"];\n", node.name, label.join("\\n"), node.colour);
        for &operand in &node.operands {
            text += &format!("  \"{}\" -> \"{}\";\n", nodes[operand].name, node.name);
        }
    }
    text + "}\n"
}

fn dot_escaped(text: &str, special: &str) -> String {
    let escaped = special.chars().fold(text.to_owned(), |text, letter| text.replace(letter, &format!("\\{letter}")));
    // Graphviz reads HTML's entities in plain strings too.
    escaped.replace('&', "&amp;")
}

pub fn svg(nodes: &[Node], title: &str) -> String {
    let order = inputs_late(nodes);
    let mut positions = vec![0; nodes.len()];
    order.iter().enumerate().for_each(|(position, &node)| positions[node] = position);
    let nodes: Vec<&Node> = order.iter().map(|&node| &nodes[node]).collect();
    let sizes: Vec<Point> = nodes.iter().map(|node| node.size()).collect();
    let mut edges = Vec::new();
    for (user, node) in nodes.iter().enumerate() {
        edges.extend(node.operands.iter().map(|&operand| (positions[operand], user)));
    }
    let (corners, routes) = lay_out(&sizes, &edges);

    // Rows are centred on zero.
    let points = corners.iter().chain(routes.iter().flatten().flatten());
    let left = points.map(|point| point.0).fold(0.0, f64::min) - MARGIN;
    let bottom = corners.iter().zip(&sizes).map(|(corner, size)| corner.1 + size.1).fold(0.0, f64::max);
    let frame = format!(r#"width="{:.0}" height="{:.0}""#, -2.0 * left, bottom + 2.0 * MARGIN);
    let mut parts = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="monospace" font-size="12">"#),
        format!(r#"<title>{}</title><rect {frame} fill="white"/>"#, xml_escaped(&printable(title))),
        r#"<marker id="tip" refX="6" refY="3" markerWidth="6" markerHeight="6" orient="auto">"#.to_owned(),
        r##"<path d="M0,0L6,3L0,6z" fill="#52525b"/></marker>"##.to_owned(),
        format!(r#"<g transform="translate({:.0} {MARGIN})">"#, -left),
    ];
    for (&(from, to), route) in edges.iter().zip(&routes) {
        let start = (corners[from].0 + sizes[from].0 / 2.0, corners[from].1 + sizes[from].1);
        let end = (corners[to].0 + sizes[to].0 / 2.0, corners[to].1);
        let path = curve(start, route.iter().flatten().copied().chain([end]));
        parts.push(format!(r##"<path d="{path}" fill="none" stroke="#52525b" marker-end="url(#tip)"/>"##));
    }
    for ((node, (x, y)), (width, height)) in nodes.iter().zip(corners).zip(sizes) {
        let place = format!(r#"x="{x:.0}" y="{y:.0}" width="{width:.0}" height="{height:.0}""#);
        parts.push(format!(r##"<rect {place} rx="6" fill="{}" stroke="#71717a"/>"##, node.colour));
        for (at, line) in node.lines().enumerate() {
            let baseline = y + PADDING + (at + 1) as f64 * LINE_HEIGHT - 4.0;
            parts.push(format!(r#"<text x="{:.0}" y="{baseline:.0}">{}</text>"#, x + PADDING, xml_escaped(&line)));
        }
    }
    parts.join("\n") + "\n</g></svg>\n"
}

/// An order of the nodes in which each input comes just before its first use.
fn inputs_late(nodes: &[Node]) -> Vec<usize> {
    let mut turns: Vec<usize> = (0..nodes.len()).collect();
    for (user, node) in nodes.iter().enumerate().rev() {
        for &input in node.operands.iter().filter(|&&operand| nodes[operand].operands.is_empty()) {
            turns[input] = user;
        }
    }
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|&node| turns[node]);
    order
}

/// A smooth path that leaves and reaches each point going down.
fn curve(mut from: Point, points: impl Iterator<Item = Point>) -> String {
    let mut path = format!("M{:.0},{:.0}", from.0, from.1);
    for (x, y) in points {
        let middle = (from.1 + y) / 2.0;
        path += &format!("C{:.0},{middle:.0} {x:.0},{middle:.0} {x:.0},{y:.0}", from.0);
        from = (x, y);
    }
    path
}

fn xml_escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
