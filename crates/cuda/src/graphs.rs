//! Decides when a program is captured as a CUDA graph, and which of its graphs a call replays.
//!
//! A graph writes its outputs to the same memory every time, so it is replayed only while nobody holds any of them.
//! Otherwise another graph is captured, up to a limit, past which the program simply runs.
//!
//! Each graph keeps all the memory that its program uses. That much is granted to a program for one set of sizes, and
//! all further sizes on a GPU share a fixed amount.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

/// For one set of sizes.
const MOST_GRAPHS: usize = 4;
/// For one set of sizes, replaced graphs included: inputs that never settle are not worth more.
const MOST_CAPTURES: usize = 12;
const MOST_VARIANTS: usize = 256;
/// For each GPU. Programs that need much memory do enough work to gain little from a graph.
pub const MOST_FURTHER_BYTES: usize = 256 << 20;

/// One call of a program, in a host that can capture it.
pub trait Call {
    type Graph;
    type Error;

    /// Of the inputs.
    fn addresses(&self) -> &[usize];
    /// Whether a copy of this input can have its strides.
    fn is_dense(&self, input: usize) -> bool;
    /// Whether nobody holds an output of the graph.
    fn is_free(&self, graph: &Self::Graph) -> Result<bool, Self::Error>;
    /// A graph that reads copies of the inputs at `staged`, and the others where they lie. `None` if none can be had.
    fn capture(&self, staged: &[usize]) -> Result<Option<Captured<Self::Graph>>, Self::Error>;
}

pub struct Captured<G> {
    pub graph: G,
    /// The addresses of its outputs.
    pub outputs: Vec<usize>,
    pub bytes: usize,
}

/// The graphs of one program.
pub struct Graphs<G> {
    ordinal: u8,
    written: Vec<usize>,
    family: u64,
    variants: HashMap<Vec<u8>, Variant<G>>,
}

/// The graphs for one key.
struct Variant<G> {
    number: u64,
    first_addresses: Vec<usize>,
    /// The inputs that have been seen to move, and can be copied.
    moving: BTreeSet<usize>,
    graphs: Vec<Kept<G>>,
    captures: usize,
    threads: Vec<ThreadId>,
}

struct Kept<G> {
    captured: Captured<G>,
    /// The inputs that it reads where they lay, with those addresses.
    fixed: Vec<(usize, usize)>,
}

/// What the graphs of all programs hold.
struct Ledger {
    /// By the number of the variant.
    admitted: BTreeMap<u64, Admission>,
    /// How many graphs have an output at each address. Such an address comes back, so it is never worth a copy.
    outputs: BTreeMap<usize, usize>,
}

struct Admission {
    ordinal: u8,
    family: u64,
    key: Vec<u8>,
    /// Whether its family had a graph for another key before.
    is_further: bool,
    /// Those of replaced graphs included: the allocator keeps them until it runs out.
    bytes: usize,
}

fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { admitted: BTreeMap::new(), outputs: BTreeMap::new() });
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<G> Graphs<G> {
    /// For a program on the GPU `ordinal`, which overwrites the inputs at `written`.
    ///
    /// Programs of one `family` have the same steps, as those do that one function is compiled to for different sizes.
    pub fn new(ordinal: u8, written: Vec<usize>, family: u64) -> Self {
        Self { ordinal, written, family, variants: HashMap::new() }
    }

    /// The graph to replay, which is captured now if need be. `key` tells apart the calls that no one graph can serve.
    pub fn choose<C: Call<Graph = G>>(&mut self, key: &[u8], call: &C) -> Result<Option<&G>, C::Error> {
        let addresses = call.addresses();
        if !self.variants.contains_key(key) && self.variants.len() < MOST_VARIANTS {
            self.variants.insert(key.to_vec(), Variant::new(addresses));
        }
        let Some(variant) = self.variants.get_mut(key) else { return Ok(None) };
        if let Some(at) = variant.find(call)? {
            return Ok(Some(&variant.graphs[at].captured.graph));
        }
        if variant.captures == MOST_CAPTURES {
            return Ok(None);
        }
        // A thread's first call is an ordinary one, in which libraries choose their kernels and make its handles.
        if !variant.threads.contains(&thread::current().id()) {
            variant.threads.push(thread::current().id());
            return Ok(None);
        }
        let has_moved = |at: &usize| addresses[*at] != variant.first_addresses[*at];
        let can_be_staged = |at: &usize| !self.written.contains(at) && call.is_dense(*at) && !is_output(addresses[*at]);
        let stageable: BTreeSet<_> = (0..addresses.len()).filter(has_moved).filter(can_be_staged).collect();
        let has_settled = stageable.is_subset(&variant.moving);
        if has_settled && variant.graphs.len() == MOST_GRAPHS {
            return Ok(None);
        }
        if !ledger().admit(variant.number, self.ordinal, self.family, key) {
            tracing::info!("a program runs without a CUDA graph, because those for its other sizes hold enough memory");
            variant.captures = MOST_CAPTURES;
            return Ok(None);
        }
        if !has_settled {
            variant.moving.extend(stageable);
            variant.graphs.clear();
        }
        variant.capture(call)
    }
}

impl<G> Variant<G> {
    fn new(addresses: &[usize]) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self {
            number: COUNT.fetch_add(1, Ordering::Relaxed),
            first_addresses: addresses.to_vec(),
            moving: BTreeSet::new(),
            graphs: Vec::new(),
            captures: 0,
            threads: Vec::new(),
        }
    }

    /// The position of a graph that reads this call's inputs, and is free.
    fn find<C: Call<Graph = G>>(&self, call: &C) -> Result<Option<usize>, C::Error> {
        for (at, Kept { captured, fixed }) in self.graphs.iter().enumerate() {
            let reads_them = fixed.iter().all(|&(input, address)| call.addresses()[input] == address);
            if reads_them && call.is_free(&captured.graph)? {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }

    fn capture<C: Call<Graph = G>>(&mut self, call: &C) -> Result<Option<&G>, C::Error> {
        self.captures += 1;
        let addresses = call.addresses();
        let staged: Vec<_> = self.moving.iter().copied().filter(|&at| !is_output(addresses[at])).collect();
        let Some(captured) = call.capture(&staged)? else {
            self.captures = MOST_CAPTURES;
            return Ok(None);
        };
        let mut ledger = ledger();
        ledger.admitted.entry(self.number).and_modify(|admission| admission.bytes += captured.bytes);
        captured.outputs.iter().for_each(|&address| *ledger.outputs.entry(address).or_default() += 1);
        let fixed = addresses.iter().copied().enumerate().filter(|(at, _)| !staged.contains(at)).collect();
        self.graphs.push(Kept { captured, fixed });
        Ok(self.graphs.last().map(|kept| &kept.captured.graph))
    }
}

fn is_output(address: usize) -> bool {
    ledger().outputs.contains_key(&address)
}

impl Ledger {
    /// Whether this variant may capture a graph.
    fn admit(&mut self, variant: u64, ordinal: u8, family: u64, key: &[u8]) -> bool {
        let here = || self.admitted.values().filter(|other| other.ordinal == ordinal);
        let firsts = || here().filter(|other| other.family == family && !other.is_further);
        let is_further = firsts().next().is_some() && firsts().all(|first| first.key != key);
        let further_bytes: usize = here().filter(|other| other.is_further).map(|other| other.bytes).sum();
        if is_further && further_bytes >= MOST_FURTHER_BYTES {
            return false;
        }
        let bytes = self.admitted.get(&variant).map_or(0, |own| own.bytes);
        self.admitted.insert(variant, Admission { ordinal, family, key: key.to_vec(), is_further, bytes });
        true
    }
}

impl<G> Drop for Variant<G> {
    fn drop(&mut self) {
        ledger().admitted.remove(&self.number);
    }
}

impl<G> Drop for Kept<G> {
    fn drop(&mut self) {
        let outputs = &mut ledger().outputs;
        for address in &self.captured.outputs {
            if let Some(count) = outputs.remove(address).filter(|&count| count > 1) {
                outputs.insert(*address, count - 1);
            }
        }
    }
}
