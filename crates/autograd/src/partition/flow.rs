//! Minimum cuts, by Dinic's algorithm. It keeps its own stack, because paths are as long as the graph.

pub type Vertex = usize;

pub const SOURCE: Vertex = 0;
pub const SINK: Vertex = 1;
/// No cut crosses such an edge. Each path from source to sink must have a finite one.
pub const INFINITE: u64 = u64::MAX / 2;

/// Edge `e ^ 1` is the reverse of edge `e`.
struct Edge {
    to: Vertex,
    spare: u64,
}

pub struct Network {
    edges: Vec<Edge>,
    leaving: Vec<Vec<usize>>,
}

impl Network {
    pub fn new() -> Self {
        Self { edges: Vec::new(), leaving: vec![Vec::new(); 2] }
    }

    pub fn add_vertex(&mut self) -> Vertex {
        self.leaving.push(Vec::new());
        self.leaving.len() - 1
    }

    pub fn add_edge(&mut self, from: Vertex, to: Vertex, capacity: u64) {
        for (from, to, spare) in [(from, to, capacity), (to, from, 0)] {
            self.leaving[from].push(self.edges.len());
            self.edges.push(Edge { to, spare });
        }
    }

    /// For each vertex, whether it is on the sink's side of the minimum cut that lies nearest to the sink.
    pub fn sink_side(mut self) -> Vec<bool> {
        loop {
            let distances = self.distances_to_sink();
            if distances[SOURCE].is_none() {
                return distances.iter().map(Option::is_some).collect();
            }
            self.saturate_shortest_paths(&distances);
        }
    }

    fn distances_to_sink(&self) -> Vec<Option<u32>> {
        let mut distances = vec![None; self.leaving.len()];
        distances[SINK] = Some(0);
        let mut queue = std::collections::VecDeque::from([(SINK, 0)]);
        while let Some((vertex, distance)) = queue.pop_front() {
            for &edge in &self.leaving[vertex] {
                let neighbor = self.edges[edge].to;
                if self.edges[edge ^ 1].spare > 0 && distances[neighbor].is_none() {
                    distances[neighbor] = Some(distance + 1);
                    // No path goes through the source, and every edge that leaves it is tried in each round.
                    queue.extend((neighbor != SOURCE).then_some((neighbor, distance + 1)));
                }
            }
        }
        distances
    }

    /// Pushes flow from each neighbor of the source along its shortest paths, until they are all full.
    fn saturate_shortest_paths(&mut self, distances: &[Option<u32>]) {
        let mut tried = vec![0; self.leaving.len()];
        let mut path: Vec<usize> = Vec::new();
        loop {
            let vertex = path.last().map_or(SOURCE, |&edge| self.edges[edge].to);
            if vertex == SINK {
                let amount = path.iter().map(|&edge| self.edges[edge].spare).min().unwrap_or(0);
                for &edge in &path {
                    self.edges[edge].spare -= amount;
                    self.edges[edge ^ 1].spare += amount;
                }
                path.truncate(path.iter().position(|&edge| self.edges[edge].spare == 0).unwrap_or(0));
                continue;
            }
            let Some(&edge) = self.leaving[vertex].get(tried[vertex]) else {
                let Some(dead_end) = path.pop() else { return };
                tried[self.edges[dead_end ^ 1].to] += 1;
                continue;
            };
            let Edge { to, spare } = self.edges[edge];
            let nearer = distances[to].is_some() && (vertex == SOURCE || distances[to] < distances[vertex]);
            if spare > 0 && to != SOURCE && nearer {
                path.push(edge);
            } else {
                tried[vertex] += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cut_is_the_cheapest_and_of_those_the_nearest_to_the_sink() {
        for seed in 0..300 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let edges: Vec<_> = (0..rng.usize(..24)).map(|_| (rng.usize(..8), rng.usize(..8), rng.u64(..6))).collect();
            let mut network = Network::new();
            (2..8).for_each(|_| _ = network.add_vertex());
            edges.iter().for_each(|&(from, to, capacity)| network.add_edge(from, to, capacity));

            let sides = (0..64usize).map(|bits| (0..8).map(|at| (bits << 2 | 1 << SINK) >> at & 1 == 1).collect());
            let best = sides.min_by_key(|side: &Vec<bool>| {
                let crossing = edges.iter().filter(|&&(from, to, _)| !side[from] && side[to]);
                (crossing.map(|edge| edge.2).sum::<u64>(), side.iter().filter(|&&inside| inside).count())
            });
            assert_eq!(Some(network.sink_side()), best, "seed {seed}");
        }
    }
}
