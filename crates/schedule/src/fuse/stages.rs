//! Picks the *stages*: the values that are computed by a loop nest of their own. Every other value is inlined into
//! the stages that need it.
//!
//! The graph is walked from its end, so that when a value's turn comes, every place where it would be evaluated is
//! known: in which stage, and at what index. Evaluating it twice at one index of one stage is free.

use cranelift_entity::{EntityRef, EntitySet, SecondaryMap};
use firesteel_ir::prim::{Coord, Graph, Prim, Value, broadcast_index};
use firesteel_ir::program::Window;
use firesteel_ir::structured::Operation;
use firesteel_ir::{Atom, Combine, Device, Size, TensorType, dense_strides};
use rustc_hash::{FxHashMap, FxHashSet};

use super::estimate::{Estimate, MANY_LOOKUPS, MANY_READS, elements, estimates, is_view, only_enlarges};
use super::prepare::{backup, is_empty};

/// These bound the size of a stage, and so keep the whole pass linear.
const MOST_NODES: usize = 200;
const MOST_VIEWS: u32 = 48;
const MOST_INDEX_ATOMS: usize = 96;

/// Repeating some work fewer times than this costs a CPU less than a launch that does it once.
const MANY_EVALUATIONS: f64 = 32768.0;

/// Loop variables from here on stand for indices that have no known relation to a stage's own.
const UNRELATED: usize = 1 << 16;

pub struct Stages<'a> {
    pub graph: &'a Graph,
    stages: FxHashMap<Value, Stage>,
    places: FxHashMap<Value, Place>,
    /// Values that something other than a kernel needs in memory.
    pinned: EntitySet<Value>,
    /// From an input's new contents to the value that is in its memory before: the input, or an earlier such stage.
    evicted: FxHashMap<Value, Value>,
    /// The new contents that are stages, computed straight into the input's memory.
    direct: EntitySet<Value>,
    /// Stages whose memory is laid out for the kernels that read it, and not as in eager.
    transposed: FxHashMap<Value, Vec<Size>>,
}

#[derive(Default)]
pub struct Stage {
    pub reads: Vec<Access>,
    /// How many nodes it evaluates.
    pub nodes: usize,
}

/// A read of an input, a library's result or another stage, in terms of the reader's loop variables.
pub struct Access {
    pub source: Value,
    pub index: Vec<Size>,
}

/// Where a library or the caller finds a value.
pub struct Place {
    pub root: Value,
    pub window: Option<Window>,
}

impl<'a> Stages<'a> {
    pub fn choose(graph: &'a Graph) -> Self {
        let (estimates, mut waiting) = (estimates(graph), EntitySet::new());
        loop {
            let (stages, places, pinned, evicted, direct, transposed) = Default::default();
            let mut chooser = Chooser {
                chosen: Self { graph, stages, places, pinned, evicted, direct, transposed },
                estimates: &estimates,
                waiting: &waiting,
                demands: SecondaryMap::new(),
                taken: EntitySet::new(),
                consumer: SecondaryMap::new(),
            };
            chooser.place_results();
            graph.nodes.keys().rev().for_each(|value| chooser.visit(value));
            let chosen = chooser.chosen;
            let racing = chosen.races();
            if racing.is_empty() {
                return chosen;
            }
            waiting.extend(racing);
        }
    }

    /// The values that must become stages, because something reads an element of an input that may have been
    /// overwritten by then: any whose turn came earlier, or another than the one that it is itself writing.
    fn races(&self) -> Vec<Value> {
        let mut turns: FxHashMap<Value, Value> = FxHashMap::default();
        for (&new, &old) in &self.evicted {
            turns.entry(old).and_modify(|turn| *turn = new.min(*turn)).or_insert(new);
        }
        let mut waiting = Vec::new();
        for (reader, node) in self.graph.nodes.iter().filter(|_| !turns.is_empty()) {
            let mut read = |source: Value, index: Option<&[Size]>| {
                let Some(&turn) = turns.get(&source).filter(|&&turn| turn <= reader) else { return };
                let ty = self.graph.ty(source);
                if turn == reader && ty.is_disjoint() && index.is_some_and(|index| is_identity(index, ty)) {
                    return;
                }
                // New contents can be completed ahead of the writes around them. Others need a copy of the old ones.
                let ahead = self.direct.contains(reader).then(|| node.prim.operands()[0]).filter(|&inner| inner < turn);
                waiting.push(ahead.unwrap_or_else(|| backup(source)));
            };
            for access in self.get(reader).iter().flat_map(|stage| &stage.reads) {
                read(access.source, Some(&access.index));
            }
            let in_memory = match &node.prim {
                Prim::Call(_) | Prim::Structured(_) => node.prim.operands(),
                Prim::Update { base, .. } => [*base].into_iter().collect(),
                _ => continue,
            };
            in_memory.into_iter().filter_map(|operand| self.continued(operand)).for_each(|root| read(root, None));
        }
        waiting
    }

    pub fn get(&self, value: Value) -> Option<&Stage> {
        self.stages.get(&value)
    }

    pub fn reads(&self, stage: Value) -> &[Access] {
        &self.stages[&stage].reads
    }

    pub fn is_inlined(&self, value: Value) -> bool {
        !self.stages.contains_key(&value) && !matches!(self.graph.nodes[value].prim, Prim::Input | Prim::Result(_))
    }

    pub fn is_pinned(&self, value: Value) -> bool {
        self.pinned.contains(value)
    }

    pub fn place(&self, value: Value) -> &Place {
        &self.places[&value]
    }

    /// The value whose memory an update of `base` starts from, unless its contents are undefined.
    pub fn continued(&self, base: Value) -> Option<Value> {
        self.places.get(&base).map(|place| place.root)
    }

    /// The value that loses its memory by the time that an input holds `contents`.
    pub fn evicted(&self, contents: Value) -> Option<Value> {
        self.evicted.get(&contents).copied()
    }

    /// The value that a stage is computed on top of, in the memory of an input.
    pub fn replaced(&self, stage: Value) -> Option<Value> {
        self.evicted(stage).filter(|_| self.direct.contains(stage))
    }

    pub fn buffer_type(&self, value: Value) -> TensorType {
        let node = &self.graph.nodes[value];
        let given = matches!(node.prim, Prim::Input | Prim::Result(_)) || self.direct.contains(value);
        match self.transposed.get(&value) {
            Some(strides) => TensorType { strides: strides.clone(), ..node.ty.clone() },
            None if given => node.ty.clone(),
            None => node.ty.densified(),
        }
    }

    /// The tensor whose elements a stage's loop nest visits.
    pub fn walked(&self, stage: Value) -> &'a TensorType {
        match self.graph.nodes[stage].prim {
            Prim::Reduce { source, .. } | Prim::Update { source, .. } => self.graph.ty(source),
            _ => self.graph.ty(stage),
        }
    }

    /// Whether two of a stage's points may store to one place. One position that is read from data, as in the update of
    /// a key-value cache, moves them all alike.
    pub fn scatters(&self, stage: Value) -> bool {
        let Prim::Update { source, at, combine, .. } = &self.graph.nodes[stage].prim else { return false };
        let is_uniform = |coord: &Coord| !matches!(coord, Coord::Data(data) if self.graph.ty(*data).numel() != 1);
        let is_kept = |index: Size| index == 0 || at.contains(&Coord::Index(index));
        let is_shifted =
            || at.iter().all(is_uniform) && Size::indices(&self.graph.ty(*source).sizes).into_iter().all(is_kept);
        *combine != Combine::Replace || !(Coord::all_indices(at).is_some() || is_shifted())
    }
}

/// One evaluation of a value.
#[derive(Clone)]
struct Demand {
    stage: Value,
    index: Vec<Size>,
    /// About how many times it happens.
    times: f64,
}

struct Chooser<'a, 'b> {
    chosen: Stages<'a>,
    estimates: &'b SecondaryMap<Value, Estimate>,
    /// New contents of inputs, and backups of old ones, that must be stages to be complete before an input is written.
    waiting: &'b EntitySet<Value>,
    demands: SecondaryMap<Value, Vec<Demand>>,
    /// Values whose buffer an output already has.
    taken: EntitySet<Value>,
    /// The update that would like to overwrite a value's memory.
    consumer: SecondaryMap<Value, Option<Value>>,
}

impl Chooser<'_, '_> {
    fn place_results(&mut self) {
        let graph = self.chosen.graph;
        let mut residents = graph.inputs.clone();
        for (_, commit) in &graph.commits {
            if let Some(contents) = commit.contents {
                self.place_contents(&mut residents[commit.input], contents, false);
            }
        }
        for &(input, contents) in &graph.overwrites {
            self.place_contents(&mut residents[input], contents, true);
        }
        for &output in &graph.outputs {
            let is_callers =
                |this: &Self, root| graph.nodes[root].prim == Prim::Input || this.chosen.direct.contains(root);
            let root = self.place_whole(output, |this, root| !is_callers(this, root) && !this.taken.contains(root));
            self.taken.insert(root);
        }
    }

    /// Places the new contents of the input whose memory `resident` has.
    fn place_contents(&mut self, resident: &mut Value, contents: Value, is_last: bool) {
        let graph = self.chosen.graph;
        // A chain of updates is left to the planner, which may run all of it in the input's own memory.
        let is_updated = |root: Value| matches!(graph.nodes[root].prim, Prim::Update { .. } | Prim::Result(_));
        let finished =
            self.routes(contents).into_iter().find(|route| is_updated(route.root) && self.fills(route, contents));
        // Whatever the planner copies in the end comes after every read.
        if graph.ty(contents).is_addressable() && !(is_last && finished.is_some()) {
            self.chosen.evicted.insert(contents, *resident);
            if finished.is_none() {
                self.chosen.direct.insert(contents);
                *resident = contents;
            }
        }
        self.settle(contents, finished.unwrap_or(Place { root: contents, window: None }));
    }

    /// The ways to find `value` in the memory of something that it is a view of, the most remote first.
    fn routes(&self, value: Value) -> Vec<Place> {
        let (graph, wanted) = (self.chosen.graph, self.chosen.graph.ty(value));
        if !wanted.is_addressable() {
            return vec![Place { root: value, window: None }];
        }
        let (mut root, mut index, mut routes) = (value, Size::indices(&wanted.sizes), Vec::new());
        for _ in 0..MOST_VIEWS {
            let ty = self.chosen.buffer_type(root);
            let address = Size::dot(&index, &ty.strides).rejoin_digits().as_affine(wanted.rank());
            if let Some((offset, mut strides)) = address.filter(|(_, strides)| strides.iter().all(|s| s.hint() >= 0)) {
                // These strides move nothing, but libraries read a memory format from them.
                for dim in (0..wanted.rank()).filter(|&dim| wanted.sizes[dim] == 1 || is_empty(wanted)) {
                    strides[dim] = wanted.strides[dim].clone();
                }
                let whole = offset == 0 && ty.sizes == wanted.sizes && ty.strides == strides;
                routes.push(Place {
                    root,
                    window: (!whole).then(|| Window { offset, sizes: wanted.sizes.clone(), strides }),
                });
            }
            root = match &graph.nodes[root].prim {
                _ if self.waiting.contains(root) || self.chosen.direct.contains(root) => break,
                Prim::Copy(source) => *source,
                Prim::Read { source, at } if let Some(at) = Coord::all_indices(at) => {
                    index = at.iter().map(|coord| coord.substitute(&index)).collect();
                    *source
                }
                _ => break,
            };
            if atoms(&index) > MOST_INDEX_ATOMS {
                break;
            }
        }
        routes.reverse();
        routes
    }

    fn seen_through(&self, route: &Place) -> TensorType {
        let ty = self.chosen.buffer_type(route.root);
        match &route.window {
            Some(Window { sizes, strides, .. }) => TensorType { sizes: sizes.clone(), strides: strides.clone(), ..ty },
            None => ty,
        }
    }

    /// Whether `value`, laid out as its type says, is all of the route's buffer.
    fn fills(&self, route: &Place, value: Value) -> bool {
        let (wanted, root) = (self.chosen.graph.ty(value), self.chosen.buffer_type(route.root));
        let is_dense = |ty: &TensorType| !ty.opaque && ty.is_dense();
        let same_span = is_dense(wanted) && is_dense(&root) && wanted.numel() == root.numel();
        same_span && self.seen_through(route).has_strides(&wanted.strides)
    }

    fn place_whole(&mut self, value: Value, allowed: impl Fn(&Self, Value) -> bool) -> Value {
        let route = self.routes(value).into_iter().find(|route| allowed(self, route.root) && self.fills(route, value));
        self.settle(value, route.unwrap_or(Place { root: value, window: None }))
    }

    /// A library gets eager's strides, or at least their order where eager's tensor has gaps too.
    fn place_operand(&mut self, value: Value) {
        let wanted = self.chosen.graph.ty(value);
        let moves = |ty: &TensorType| {
            ty.order()
                .into_iter()
                .filter(|&d| ty.sizes[d] != 1)
                .map(|d| (d, ty.strides[d] == 0, ty.strides[d] == 1))
                .collect::<Vec<_>>()
        };
        let route = self.routes(value).into_iter().find(|route| {
            let seen = self.seen_through(route);
            wanted.opaque || seen.has_strides(&wanted.strides) || (!wanted.is_dense() && moves(&seen) == moves(wanted))
        });
        self.settle(value, route.unwrap_or(Place { root: value, window: None }));
    }

    /// Tiles read vectors wherever they lie, if their features are neighbours.
    fn place_vectors(&mut self, value: Value) {
        let is_whole = |route: &Place| self.seen_through(route).strides.last() == Some(&Size::ONE);
        let route = self.routes(value).into_iter().find(is_whole);
        self.settle(value, route.unwrap_or(Place { root: value, window: None }));
    }

    fn place_base(&mut self, base: Value, consumer: Value) {
        let routes = self.routes(base);
        if self.chosen.graph.nodes[routes[0].root].prim != Prim::Undefined {
            let root = self.place_whole(base, |_, _| true);
            for route in routes.iter().skip_while(|route| route.root != root) {
                self.consumer[route.root] = Some(consumer);
            }
        }
    }

    fn settle(&mut self, value: Value, place: Place) -> Value {
        let root = place.root;
        self.chosen.pinned.insert(root);
        self.chosen.places.insert(value, place);
        root
    }

    fn visit(&mut self, value: Value) {
        let graph = self.chosen.graph;
        let node = &graph.nodes[value];
        let mut demands = std::mem::take(&mut self.demands[value]);
        if demands.len() > 1 {
            let mut seen = FxHashSet::default();
            demands.retain(|demand| seen.insert((demand.stage, demand.index.clone())));
        }
        let is_stage = match &node.prim {
            Prim::Input | Prim::Result(_) => false,
            prim if let Some(call) = prim.call() => {
                let vectors = match prim {
                    Prim::Structured(it) if let Operation::Tiled(tiled) = &it.op => tiled.vector_operands(),
                    _ => 0..0,
                };
                for (position, &operand) in call.operands().into_iter().enumerate() {
                    if call.writes.contains(&position) {
                        self.place_base(operand, value)
                    } else if vectors.contains(&position) {
                        self.place_vectors(operand)
                    } else {
                        self.place_operand(operand)
                    }
                }
                return;
            }
            Prim::Check { .. } => true,
            _ if self.chosen.is_pinned(value) => true,
            _ if demands.is_empty() => return,
            Prim::Reduce { .. } | Prim::Update { .. } => true,
            _ => !self.should_inline(value, &demands),
        };
        if is_stage {
            self.chosen.stages.insert(value, Stage::default());
            if let Some(strides) = self.strides_for_readers(value, &demands) {
                self.chosen.transposed.insert(value, strides);
            }
            let (walked, times) = (self.chosen.walked(value), self.chosen.walked(value).numel().hint().max(1) as f64);
            if !is_empty(walked) {
                self.expand(value, &Demand { stage: value, index: Size::indices(&walked.sizes), times });
            }
        }
        for demand in demands {
            if self.chosen.is_inlined(value) {
                self.expand(value, &demand);
            } else {
                self.stage_mut(demand.stage).reads.push(Access { source: value, index: demand.index });
            }
        }
    }

    fn stage_mut(&mut self, stage: Value) -> &mut Stage {
        self.chosen.stages.get_mut(&stage).expect("only stages make demands")
    }

    fn should_inline(&self, value: Value, demands: &[Demand]) -> bool {
        let (node, estimate) = (&self.chosen.graph.nodes[value], self.estimates[value]);
        if node.prim.operands().is_empty() {
            return true;
        }
        if self.waiting.contains(value)
            || self.would_outlive_its_source(value, demands)
            || self.is_gathered_often(value, demands)
        {
            return false;
        }
        if is_view(&node.prim) {
            return !estimate.views.is_multiple_of(MOST_VIEWS)
                && demands.iter().all(|d| atoms(&d.index) <= MOST_INDEX_ATOMS);
        }
        if self.is_worth_a_table(value, demands) {
            return false;
        }
        let repeats =
            if node.ty.device != Device::Cpu && estimate.is_cheap_twice(elements(node)) { 2.02 } else { 1.01 };
        let is_seldom = demands.iter().map(|demand| demand.times).sum::<f64>() <= repeats * elements(node);
        let fits = |most: usize| demands.iter().all(|demand| self.chosen.stages[&demand.stage].nodes < most);
        let is_cheap = estimate.is_cheap() || only_enlarges(self.chosen.graph, node);
        (is_cheap && fits(2 * MOST_NODES)) || (is_seldom && fits(MOST_NODES))
    }

    /// Whether the same few values would be computed again for row after row. What is constant along a row is hoisted by
    /// the kernel itself. On a GPU another launch costs more than arithmetic, and less than many lookups.
    fn is_worth_a_table(&self, value: Value, demands: &[Demand]) -> bool {
        let (node, estimate) = (&self.chosen.graph.nodes[value], self.estimates[value]);
        let (suits, fewest) = match node.ty.device {
            Device::Cpu => (estimate.suits_a_table(), 0.0),
            _ => (estimate.looks_up, MANY_LOOKUPS),
        };
        let repeats_across_rows = |demand: &Demand| {
            demand.times >= fewest.max(MANY_READS * elements(node)) && !self.dims_along_row(demand).is_empty()
        };
        suits && demands.iter().any(repeats_across_rows)
    }

    /// Whether a CPU kernel would collect the same elements of a view one by one, for row after row.
    fn is_gathered_often(&self, value: Value, demands: &[Demand]) -> bool {
        let node = &self.chosen.graph.nodes[value];
        if node.ty.device != Device::Cpu || !matches!(node.prim, Prim::Read { .. }) || !is_view(&node.prim) {
            return false;
        }
        let Some(dim) = innermost(&node.ty).filter(|&dim| node.ty.strides[dim].hint() > 2) else { return false };
        let is_often = |demand: &Demand| demand.times >= MANY_EVALUATIONS.max(MANY_READS * elements(node));
        demands.iter().all(|demand| is_often(demand) && self.dims_along_row(demand) == [dim])
    }

    /// The dimensions of a value that its reader moves along in its innermost loop.
    fn dims_along_row(&self, demand: &Demand) -> Vec<usize> {
        let innermost = innermost(self.chosen.walked(demand.stage));
        let varies = |dim: &usize| {
            let mut varies = false;
            demand.index[*dim]
                .visit(&mut |atom| varies |= matches!(atom, Atom::Index { id, .. } if Some(*id) == innermost));
            varies
        };
        (0..demand.index.len()).filter(varies).collect()
    }

    /// For a GPU's temporary that is read many times, and always across its layout: strides that make those reads vectors.
    fn strides_for_readers(&self, stage: Value, demands: &[Demand]) -> Option<Vec<Size>> {
        let node = &self.chosen.graph.nodes[stage];
        let is_free = matches!(node.prim, Prim::Map(..) | Prim::Read { .. }) && !self.chosen.is_pinned(stage);
        let reads: f64 = demands.iter().map(|demand| demand.times).sum();
        if node.ty.device == Device::Cpu || !is_free || reads < MANY_READS * elements(node) {
            return None;
        }
        let [dim] = self.dims_along_row(&demands[0])[..] else { return None };
        if Some(dim) == innermost(&node.ty) || demands.iter().any(|demand| self.dims_along_row(demand) != [dim]) {
            return None;
        }
        let order: Vec<usize> = node.ty.order().into_iter().filter(|&other| other != dim).chain([dim]).collect();
        Some(dense_strides(&node.ty.sizes, &order))
    }

    /// Whether inlining would read a buffer after an update has taken it over, which would force a copy of all of it.
    fn would_outlive_its_source(&self, value: Value, demands: &[Demand]) -> bool {
        let graph = self.chosen.graph;
        let Prim::Read { source, at } = &graph.nodes[value].prim else { return false };
        let Some(update) = self.consumer[*source].filter(|&update| value < update) else { return false };
        let in_step = matches!(&graph.nodes[update].prim, Prim::Update { at: written, combine: Combine::Replace, .. }
            if written == at);
        let late = |demand: &Demand| {
            demand.stage > update
                || (demand.stage == update && !(in_step && is_identity(&demand.index, graph.ty(value))))
        };
        elements(&graph.nodes[value]) < elements(&graph.nodes[*source]) && demands.iter().any(late)
    }

    /// Passes one evaluation of `value` on to its operands.
    fn expand(&mut self, value: Value, demand: &Demand) {
        let graph = self.chosen.graph;
        self.stage_mut(demand.stage).nodes += 1;
        let Demand { stage, index, times } = demand;
        let ask = |this: &mut Self, operand: Value, index: Vec<Size>, times: f64| {
            this.demands[operand].push(Demand { stage: *stage, index, times });
        };
        let prim = &graph.nodes[value].prim;
        match prim {
            Prim::HostScalar(source) => {
                self.place_operand(*source);
                let source = self.chosen.place(*source).root;
                self.stage_mut(*stage).reads.push(Access { source, index: Vec::new() });
                return;
            }
            Prim::Read { source, at } => {
                let coordinate = |(coord, extent): (&Coord, &Size)| match coord {
                    Coord::Index(map) => map.substitute(index),
                    Coord::Data(data) => Size::index(2 * UNRELATED + data.index(), extent),
                };
                ask(self, *source, at.iter().zip(&graph.ty(*source).sizes).map(coordinate).collect(), *times);
            }
            Prim::Concat { dim, pieces } => {
                for &piece in pieces {
                    // Equal pieces get equal indices: a kernel computes them side by side, sharing what they share.
                    let mut at = index.clone();
                    at[*dim] = Size::index(UNRELATED + dim, &graph.ty(piece).sizes[*dim]);
                    ask(self, piece, at, times * elements(&graph.nodes[piece]) / elements(&graph.nodes[value]));
                }
                return;
            }
            Prim::Update { base, .. } => self.place_base(*base, value),
            _ => {}
        }
        let addressed = usize::from(matches!(prim, Prim::Read { .. } | Prim::Update { .. }));
        for &operand in &prim.operands()[addressed..] {
            ask(self, operand, broadcast_index(&graph.ty(operand).sizes, index), *times);
        }
    }
}

fn innermost(ty: &TensorType) -> Option<usize> {
    ty.order().into_iter().rfind(|&dim| ty.sizes[dim] != 1)
}

fn is_identity(index: &[Size], ty: &TensorType) -> bool {
    index == Size::indices(&ty.sizes)
}

fn atoms(index: &[Size]) -> usize {
    let mut count = 0;
    index.iter().for_each(|size| size.visit(&mut |atom| count += usize::from(atom.has_index())));
    count
}
