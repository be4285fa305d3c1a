//! Turns a kernel and the facts of a call into launches: one for each phase, then those that finish its folds.

use std::sync::{Arc, Mutex};

use firesteel_ir::kernel::{Analysis, Axis, Kernel, Op};
use rustc_hash::FxHashMap;

use crate::backend::{Backend, Module, lock};
use crate::emit::{Code, Subject, Word, folded_type, segments_type};
use crate::finish::{carrying_kernel, finishers};
use crate::tiling::{Call, Grid, Tiling, Visit, choose};
use crate::{Error, TensorMap};

/// Scratch memory is handed out in pieces that keep this alignment.
const SCRATCH_ALIGNMENT: usize = 256;

/// The parameters of a launch.
pub(crate) type Words = smallvec::SmallVec<[u64; 32]>;

/// Where a word of a launch comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    Buffer(usize),
    Param(usize),
    Scratch(usize),
    Value(u64),
}

/// A kernel as compiled for one tiling.
pub(crate) struct Variant {
    /// A template has none, and shares no launch.
    pub code: Option<Code>,
    pub module: Arc<Module>,
}

/// An instance of a template, with the words that the kernel inside it takes.
pub(crate) type Instantiated = (Arc<Variant>, Vec<Word>);

/// Templates count rows, columns and blocks in 32 bits, with room for the tiles that reach past them.
pub(crate) const LONGEST_SIDE: u64 = (1 << 31) - (1 << 16);

pub(crate) struct Step {
    pub variant: Arc<Variant>,
    pub entry: usize,
    pub blocks: u32,
    pub threads: u32,
    /// They come before the other words.
    pub maps: Vec<TensorMap>,
    pub words: Vec<Origin>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub steps: Vec<Step>,
    pub scratch_bytes: usize,
}

pub(crate) struct Planner {
    pub subject: Subject,
    variants: Mutex<FxHashMap<Tiling, Arc<Variant>>>,
    /// With the effects that each finishes, and the space of their columns.
    finishers: Vec<(Planner, Vec<usize>, Option<usize>)>,
    /// Sums what a sum of segments carries over.
    carrier: Option<Box<Planner>>,
}

/// What a sum of segments has left in scratch memory.
#[derive(Clone, Copy)]
struct Carried {
    entries: u64,
    places: Origin,
    sums: Origin,
}

/// A call, and where its buffers and parameters will come from.
pub(crate) struct Request<'a> {
    pub call: Call<'a>,
    pub buffers: &'a [Origin],
    pub params: &'a [Origin],
}

impl Variant {
    pub fn generated(&self) -> &Code {
        self.code.as_ref().expect("a product is launched on its own")
    }
}

impl Request<'_> {
    /// Where a word comes from, unless that depends on the grid.
    pub fn origin(&self, word: Word) -> Option<Origin> {
        match word {
            Word::Buffer(index) => Some(self.buffers[index]),
            Word::Param(index) => Some(self.params[index]),
            Word::Backwards(stride) => Some(Origin::Value(stride as u64)),
            _ => None,
        }
    }

    /// Gives `then` this request with further buffers, which are aligned, and further parameters.
    fn extended<T>(&self, buffers: &[Origin], values: &[u64], then: impl FnOnce(&Request) -> T) -> T {
        let params = [self.call.params, values].concat();
        let misalignments = [self.call.misalignments, &vec![0; buffers.len()]].concat();
        let call = Call { params: &params, misalignments: &misalignments, ..self.call };
        let params: Vec<_> = self.params.iter().copied().chain(values.iter().copied().map(Origin::Value)).collect();
        then(&Request { call, buffers: &[self.buffers, buffers].concat(), params: &params })
    }
}

impl Plan {
    pub fn reserve(&mut self, bytes: u64) -> Origin {
        let start = self.scratch_bytes;
        self.scratch_bytes += (bytes as usize).next_multiple_of(SCRATCH_ALIGNMENT);
        Origin::Scratch(start)
    }
}

impl Planner {
    pub fn new(kernel: Kernel, name: String, messages: Vec<Option<String>>) -> Self {
        let carrier = carrying_kernel(&kernel).map(|kernel| Box::new(Self::of(kernel, "carry".to_owned(), Vec::new())));
        Self { carrier, ..Self::of(kernel, name, messages) }
    }

    fn of(kernel: Kernel, name: String, messages: Vec<Option<String>>) -> Self {
        let analysis = Analysis::of(&kernel);
        let finishers = finishers(&kernel, &analysis.passes).into_iter();
        let finishers =
            finishers.map(|it| (Self::of(it.kernel, "finish".to_owned(), Vec::new()), it.effects, it.space));
        Self {
            finishers: finishers.collect(),
            subject: Subject { kernel, analysis, name, messages },
            variants: Mutex::default(),
            carrier: None,
        }
    }

    /// Appends the launches for `request`. Their modules may be still to compile.
    pub fn plan(&self, backend: &Backend, request: &Request, plan: &mut Plan) -> Result<(), Error> {
        let mut carried = self.plan_once(backend, request, plan)?;
        while let (Some(Carried { entries, places, sums }), Some(carrier)) = (carried, &self.carrier) {
            let kernel = &self.subject.kernel;
            let slice = kernel.rows.iter().chain(&kernel.spaces[0]).skip(1);
            let slice: Vec<u64> = slice.map(|extent| extent.value(request.call.params) as u64).collect();
            let strides = (0..=slice.len()).map(|axis| slice[axis..].iter().product());
            let extra: Vec<u64> = [entries].into_iter().chain(strides).collect();
            carried = request.extended(&[places, sums], &extra, |request| carrier.plan_once(backend, request, plan))?;
        }
        Ok(())
    }

    fn plan_once(&self, backend: &Backend, request: &Request, plan: &mut Plan) -> Result<Option<Carried>, Error> {
        let Subject { kernel, analysis, .. } = &self.subject;
        let (tiling, grid) = choose(kernel, analysis, request.call)?;
        let phases = tiling.phases(kernel, analysis);

        let mut slots = vec![0; kernel.effects.len()];
        let mut folds = vec![Origin::Scratch(0); kernel.effects.len()];
        for (_, effects, space) in self.finishers.iter().filter(|_| tiling.visit != Visit::Alone) {
            for &effect in effects {
                let Some(phase) = phases.iter().find(|phase| phase.effects().any(|it| it == effect)) else { continue };
                slots[effect] = space.map_or(phase.blocks(&grid), |_| tiling.column_slots(&grid));
                let bytes = folded_type(kernel, effect).map_or(0, |dtype| dtype.bytes() as u64);
                folds[effect] = plan.reserve(slots[effect] * points(&tiling, &grid, *space) * bytes);
            }
        }

        let carried = tiling.carried_entries(&grid).zip(segments_type(kernel)).map(|(entries, dtype)| {
            let slice_bytes = grid.rows * u64::from(tiling.row_width) * dtype.bytes() as u64;
            Carried { entries, places: plan.reserve(entries * 8), sums: plan.reserve(entries * slice_bytes) }
        });

        if grid.row_blocks > 0 && phases.iter().any(|phase| !phase.passes.is_empty()) {
            let variant = self.variant(backend, &tiling);
            let origin = |&word| match word {
                Word::Buffer(_) | Word::Param(_) | Word::Backwards(_) => {
                    request.origin(word).expect("it is an argument")
                }
                Word::Rows => Origin::Value(grid.rows),
                Word::RowBlocks => Origin::Value(grid.row_blocks),
                Word::Chunks => Origin::Value(grid.chunks),
                Word::Length(space) => Origin::Value(grid.lengths[space]),
                Word::Folds(effect) => folds[effect],
                Word::CarriedPlaces => carried.map_or(Origin::Value(0), |carried| carried.places),
                Word::CarriedSums => carried.map_or(Origin::Value(0), |carried| carried.sums),
                Word::Partials(reg) => {
                    debug_assert!(matches!(kernel.insts[reg].op, Op::Reduce { .. }));
                    plan.reserve(
                        grid.rows * grid.chunks * u64::from(tiling.row_width) * kernel.dtype(reg).bytes() as u64,
                    )
                }
            };
            let words: Vec<Origin> = variant.generated().words.iter().map(origin).collect();
            for (entry, phase) in phases.iter().enumerate() {
                let (blocks, threads) = (phase.blocks(&grid) as u32, tiling.threads());
                plan.steps.push(Step {
                    variant: variant.clone(),
                    entry,
                    blocks,
                    threads,
                    maps: Vec::new(),
                    words: words.clone(),
                });
            }
        }

        for (finisher, effects, space) in self.finishers.iter().filter(|_| tiling.visit != Visit::Alone) {
            let mut extra = vec![slots[effects[0]], points(&tiling, &grid, *space)];
            extra.extend(space.map_or(Vec::new(), |space| self.walk_strides(&tiling, space, request.call.params)));
            let partials: Vec<Origin> = effects.iter().map(|&effect| folds[effect]).collect();
            request.extended(&partials, &extra, |request| finisher.plan(backend, request, plan))?;
        }
        Ok(carried)
    }

    fn variant(&self, backend: &Backend, tiling: &Tiling) -> Arc<Variant> {
        let mut variants = lock(&self.variants);
        let variant = variants.entry(tiling.clone()).or_insert_with(|| {
            let Tiling { tile, visit, across, walks, .. } = tiling;
            tracing::debug!(name = self.subject.name, ?tile, ?visit, across, ?walks, "tiled");
            let code = Code::of(&self.subject, tiling);
            Arc::new(Variant { module: backend.module(code.source()), code: Some(code) })
        });
        variant.clone()
    }

    /// The stride of each axis of `space` in memory that is laid out in the order of its walk.
    fn walk_strides(&self, tiling: &Tiling, space: usize, params: &[u64]) -> Vec<u64> {
        let axes = &tiling.walks[space].axes;
        let stride = |axis| {
            let inner = axes.iter().skip_while(|&&other| other != Axis::Inner { space, axis }).skip(1);
            inner.map(|&other| self.subject.kernel.extent(other).value(params) as u64).product()
        };
        (0..axes.len()).map(stride).collect()
    }
}

/// The elements in one slot of a fold.
fn points(tiling: &Tiling, grid: &Grid, space: Option<usize>) -> u64 {
    space.map_or(1, |space| grid.lengths[space] * u64::from(tiling.walks[space].width))
}
