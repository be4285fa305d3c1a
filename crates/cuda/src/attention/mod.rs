//! Attention with any score function, and each pass of its backward, from the template in `attention.cuh`.
//!
//! Half precision goes through `wgmma` on Hopper and `mma.sync` elsewhere, and float32 through FMA. No two blocks add to
//! one result, so results repeat.

use std::fmt::Write as _;
use std::sync::{Arc, Mutex};

use firesteel_ir::DType;
use firesteel_ir::kernel::{Int, Kernel};
use firesteel_ir::structured::Tiled;
use firesteel_target::Gpu;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::backend::{Backend, lock};
use crate::emit::{ScoreFunction, Source, Subject, Surroundings, TENSOR_CORES, entry_name, loads_along_rows};
use crate::plan::{Instantiated, LONGEST_SIDE, Origin, Plan, Request, Step, Variant};

const SIDE: u64 = Tiled::SIDE as u64;
/// Up to so many squares in a row, one instance serves any length.
const FEWEST_SQUARES: u64 = 2048;
/// Where blocks are too few, as in decoding, at most so many share a row, and each takes at least so many squares.
const MOST_SPLITS: u64 = 32;
const SQUARES_OF_A_SPLIT: u64 = 4;
/// What a thread needs beside its sums and products, for addresses and the score function.
const OTHER_REGISTERS: u64 = 56;

/// A [`Tiled`] primitive, in the buffers and parameters of its kernel. That one's own products and weights are no memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub softmax: bool,
    pub precise: bool,
    pub live: Vectors,
    /// For each product, the factor along the rows, and which of `rights` is that along the columns.
    pub lefts: Vec<(Vectors, usize)>,
    pub rights: Vec<Vectors>,
    /// Each with the one of `rights` that it weighs.
    pub sums: Vec<(Vectors, usize)>,
    pub totals: Vec<Vectors>,
    pub stored: Option<Vectors>,
    /// By buffer, where a captured tensor starts.
    pub starts: Vec<Int>,
}

/// `[batch, head, position, feature]`, in a buffer that the kernel itself does not use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vectors {
    pub buffer: usize,
    pub offset: Int,
    pub batches: Int,
    pub heads: Int,
    pub features: u32,
    pub strides: [Int; 4],
}

/// All that the template is compiled for, besides the attention itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Instance {
    heads: u64,
    /// For each tensor, how many batches and heads each of its own serves.
    served: Vec<[u64; 2]>,
    has_vectors: bool,
    /// Whether the stored weights are neighbours, in aligned pairs.
    stores_pairs: bool,
    loads_pairs: bool,
    is_ragged: bool,
    most_squares: u64,
    /// The squares of rows in a block.
    groups: u64,
    /// The squares of columns that it has room for.
    stages: u64,
    is_split: bool,
}

pub(crate) struct Attender {
    pub attention: Attention,
    variants: Mutex<FxHashMap<Instance, Instantiated>>,
}

impl Attention {
    /// In the template's order, each with the right panel that it meets.
    fn tensors(&self) -> impl Iterator<Item = (&Vectors, usize)> {
        let alone = |it| (it, 0);
        let [lefts, sums] = [&self.lefts, &self.sums].map(|pairs| pairs.iter().map(|(it, right)| (it, *right)));
        let (operands, results) =
            (lefts.chain(self.rights.iter().map(alone)), sums.chain(self.totals.iter().chain(&self.stored).map(alone)));
        [alone(&self.live)].into_iter().chain(operands).chain(results)
    }

    fn vectors(&self) -> impl Iterator<Item = &Vectors> {
        self.lefts.iter().chain(&self.sums).map(|(vectors, _)| vectors).chain(&self.rights)
    }

    pub(crate) fn ints(&self) -> impl Iterator<Item = &Int> {
        let of_tensors =
            self.tensors().flat_map(|(it, _)| it.strides.iter().chain([&it.offset, &it.batches, &it.heads]));
        of_tensors.chain(&self.starts)
    }

    fn panel_bytes(&self, dtype: DType, groups: u64, stages: u64) -> u64 {
        let panels = groups * self.lefts.len() as u64 + stages * self.rights.len() as u64;
        panels * Tiled::panel_bytes(dtype, self.widest().into())
    }

    /// The shared memory of a block, but for what it knows of each column.
    fn fixed_bytes(&self, dtype: DType, instance: &Instance) -> u64 {
        self.panel_bytes(dtype, instance.groups, instance.stages) + instance.groups * instance.most_squares / 8
    }

    /// What a thread leaves of one row when that is split: its largest weight, its share of the sums, and its totals.
    fn numbers(&self, dtype: DType) -> u64 {
        let totals = if self.softmax { 1 } else { self.totals.len().max(1) };
        1 + self.sums.len() as u64 * Tiled::padded(dtype, self.widest().into()) / 4 + totals as u64
    }

    fn widest(&self) -> u32 {
        self.rights.iter().map(|right| right.features).max().unwrap_or(0)
    }
}

impl Attender {
    pub fn new(attention: Attention) -> Self {
        Self { attention, variants: Mutex::default() }
    }

    /// Appends the launch for `request`, with `subject` as the score function.
    pub fn plan(&self, subject: &Subject, backend: &Backend, request: &Request, plan: &mut Plan) -> Result<(), Error> {
        let (attention, call) = (&self.attention, request.call);
        let (dtype, value) =
            (subject.kernel.buffers[attention.rights[0].buffer], |int: Int| int.value(call.params) as u64);
        let [batches, heads, rows, columns] = Tiled::AXES.map(|axis| value(subject.kernel.extent(axis)));
        if [rows, columns, batches * heads * rows.div_ceil(SIDE)].into_iter().any(|count| count > LONGEST_SIDE) {
            return Err(Error::Unsupported("attention with a side of 2^31"));
        }
        let is_aligned = |it: &Vectors| {
            let steps = it.strides[..3].iter().map(|&stride| value(stride) * dtype.bytes() as u64);
            let start = u64::from(call.misalignments[it.buffer]) + value(it.offset) * dtype.bytes() as u64;
            steps.chain([start]).all(|bytes| bytes.is_multiple_of(16))
        };
        let has_pairs = |buffer: usize, steps: &mut dyn Iterator<Item = Int>| {
            let pair = 2 * subject.kernel.buffers[buffer].bytes() as u64;
            steps.map(value).chain([columns]).all(|step| step.is_multiple_of(2))
                && u64::from(call.misalignments[buffer]).is_multiple_of(pair)
        };
        let stores_pairs = attention.stored.as_ref().is_some_and(|&Vectors { buffer, offset, strides, .. }| {
            value(strides[3]) == 1 && has_pairs(buffer, &mut strides.into_iter().take(3).chain([offset]))
        });
        let loads_pairs = loads_along_rows(&subject.kernel, attention.lefts.len()).all(|(_, address)| {
            let strides = address.strides.iter().filter(|(axis, _)| *axis != Tiled::AXES[3]).map(|&(_, stride)| stride);
            has_pairs(address.buffer, &mut strides.chain([address.offset, attention.starts[address.buffer]]))
        });
        // A tensor of one batch has no stride there, so that its instance serves any number of them.
        let served = |own: Int, whole: u64| if value(own) == 1 { 1 } else { (whole / value(own).max(1)).max(1) };
        let fits = |groups, stages| {
            attention.panel_bytes(dtype, groups, stages) + Tiled::OTHER_BYTES
                <= Gpu::shared_memory(Some(call.architecture))
        };
        let (blocks, multiprocessors) =
            (|groups: u64| batches * heads * rows.div_ceil(groups * SIDE), call.multiprocessors.into());
        // Two groups halve the traffic, which is what limits wide vectors.
        let pairs = attention.widest() > 64 && rows > SIDE && blocks(2) >= multiprocessors && fits(2, 2);
        let groups = 1 + u64::from(pairs);
        let (blocks, threads) = (blocks(groups), 128 * groups);
        if blocks == 0 {
            return Ok(());
        }
        let splits = (2 * multiprocessors / blocks).min(columns / (SQUARES_OF_A_SPLIT * SIDE)).clamp(1, MOST_SPLITS);
        let instance = Instance {
            heads,
            served: attention.tensors().map(|(it, _)| [served(it.batches, batches), served(it.heads, heads)]).collect(),
            has_vectors: attention.vectors().all(is_aligned),
            stores_pairs,
            loads_pairs: loads_pairs && columns.is_multiple_of(2),
            is_ragged: !columns.is_multiple_of(SIDE),
            most_squares: columns.div_ceil(SIDE).next_power_of_two().max(FEWEST_SQUARES),
            groups,
            stages: 1 + u64::from(fits(groups, 2)),
            is_split: splits > 1,
        };

        // Under a causal mask the last queries and the first keys take longest, so those start first.
        let [.., row_stride, column_stride] = attention.live.strides.map(value);
        let mut words: Vec<_> = [rows, columns, (row_stride >= column_stride).into(), splits].map(Origin::Value).into();
        let partials = blocks * splits * 2 * attention.numbers(dtype) * threads * DType::F32.bytes() as u64;
        words.push(if instance.is_split { plan.reserve(partials) } else { Origin::Value(0) });
        for (tensor, _) in attention.tensors() {
            words.push(request.buffers[tensor.buffer]);
            words.extend([tensor.offset].iter().chain(&tensor.strides).map(|&int| Origin::Value(value(int))));
        }
        let (variant, taken) = self.variant(subject, backend, dtype, instance, call.architecture);
        words.extend(taken.iter().map(|&word| request.origin(word).expect("a score function folds nothing")));
        words.push(Origin::Value(0));
        for (entry, blocks) in [blocks * splits, blocks].into_iter().enumerate().take(splits.min(2) as usize) {
            let (variant, words, maps) = (variant.clone(), words.clone(), Vec::new());
            plan.steps.push(Step { variant, entry, blocks: blocks as u32, threads: threads as u32, maps, words });
        }
        Ok(())
    }

    fn variant(
        &self,
        subject: &Subject,
        backend: &Backend,
        dtype: DType,
        instance: Instance,
        architecture: u32,
    ) -> Instantiated {
        let Attention { precise, lefts, sums, starts, .. } = &self.attention;
        let new = |instance: &Instance| {
            tracing::debug!(name = subject.name, ?instance, "tiled");
            let spare =
                Gpu::shared_memory(Some(architecture)).saturating_sub(self.attention.fixed_bytes(dtype, instance));
            let (products, rounded) = (lefts.len(), if *precise { 0 } else { sums.len() });
            let (room, loads_pairs) = (spare / (2 * SIDE), instance.loads_pairs);
            let score =
                ScoreFunction::of(subject, &Surroundings { dtype, products, rounded, starts, room, loads_pairs });
            let source = self.source(&score, &subject.kernel, dtype, instance, architecture);
            (Arc::new(Variant { module: backend.module(source), code: None }), score.words)
        };
        lock(&self.variants).entry(instance).or_insert_with_key(new).clone()
    }

    fn source(
        &self,
        score: &ScoreFunction,
        kernel: &Kernel,
        dtype: DType,
        instance: &Instance,
        architecture: u32,
    ) -> Source {
        let attention @ Attention { softmax, precise, lefts, rights, sums, stored, .. } = &self.attention;
        let &Instance { heads, has_vectors, stores_pairs, is_ragged, most_squares, groups, stages, is_split, .. } =
            instance;
        let shared_bytes = attention.fixed_bytes(dtype, instance) + 2 * SIDE * score.column_bytes;
        // A thread holds half a register for each feature of a sum, 32 for a product, and 16 for a weight's second part.
        let of_sums: u32 = sums.iter().map(|(sum, _)| sum.features.next_multiple_of(64) / 2).sum();
        let of_extras = 16 * (sums.len() as u64 * u64::from(*precise) + u64::from(stored.is_some() && is_ragged));
        let registers = u64::from(of_sums) + of_extras + 32 * lefts.len() as u64 + OTHER_REGISTERS;
        let resident = (512 / (groups * registers)).min(Gpu::shared_memory(Some(architecture)) / shared_bytes).max(1);
        let constants = [
            ("SIDE", SIDE),
            ("PRODUCTS", lefts.len() as u64),
            ("RIGHTS", rights.len() as u64),
            ("SUMS", sums.len() as u64),
            ("TOTALS", (kernel.effects.len() - sums.len() - stored.iter().len()) as u64),
            ("STORES", stored.is_some().into()),
            ("STORES_WIDE", stored.as_ref().is_some_and(|it| kernel.buffers[it.buffer] != dtype).into()),
            ("STORES_PAIRS", stores_pairs.into()),
            ("PARTS", 1 + u64::from(*precise)),
            ("SOFTMAX", (*softmax).into()),
            ("TENSORS", instance.served.len() as u64),
            ("WIDEST", Tiled::padded(dtype, attention.widest().into())),
            ("HEADS", heads),
            ("VECTORS", has_vectors.into()),
            ("RAGGED", is_ragged.into()),
            ("MOST_SQUARES", most_squares),
            ("GROUPS", groups),
            ("STAGES", stages),
            ("SPLIT", is_split.into()),
            ("NUMBERS", attention.numbers(dtype)),
            ("SHARED_BYTES", shared_bytes),
        ];
        let mut text: String = constants.map(|(name, value)| format!("constexpr int {name} = {value};\n")).concat();
        text.push_str("struct Shape { int features, right; u32 batches_served, heads_served; };\n");
        text.push_str("DEV constexpr Shape shape(int tensor) {\n");
        for (at, ((tensor, right), [batches, heads])) in attention.tensors().zip(&instance.served).enumerate() {
            let _ =
                writeln!(text, "  if (tensor == {at}) return {{{}, {right}, {batches}, {heads}}};", tensor.features);
        }
        let entry = entry_name(if *softmax { "attention" } else { "attention_sums" });
        let (format, has_cores) = (crate::matmul::format(dtype), u8::from(dtype != DType::F32));
        let _ = writeln!(text, "  return {{}};\n}}\n#define FORMAT {format:?}\n#define TENSOR_CORES {has_cores}");
        text.extend([&score.text, TENSOR_CORES, include_str!("panels.cuh"), include_str!("attention.cuh")]);
        let stages = [("attend", entry), ("gather", entry_name("attention_gather"))];
        let stages = &stages[..=usize::from(is_split)];
        for (function, entry) in stages {
            let _ = writeln!(text, "extern \"C\" __global__ void __launch_bounds__(THREADS, {resident})");
            let _ = writeln!(text, "{entry}(const __grid_constant__ Args a) {{ {function}(a); }}");
        }
        // The emulator builds many sources as one.
        text.push_str("#undef FORMAT\n#undef TENSOR_CORES\n");
        Source {
            text,
            entries: stages.iter().map(|(_, entry)| entry.clone()).collect(),
            shared_bytes: shared_bytes as u32,
        }
    }
}
