//! Matrix products of our own, each with a kernel as its epilogue.
//!
//! The loop over the depth is a template in CUDA C++, and the epilogue is printed as any kernel is. It gets the product
//! from registers, already rounded, so it computes the bits that it would have computed from memory.
//!
//! | Template | For |
//! |---|---|
//! | [`staged`] | Thin and small products, and any strides: float32 by FMA, half precision by `mma.sync` |
//! | [`hopper`] | Large products in half precision, by `wgmma` and TMA |
//!
//! Which one runs, and its tile, follow from the sizes and alignments of a launch and from the GPU. So results repeat.

mod hopper;
mod staged;

use std::fmt::Write as _;
use std::sync::{Arc, Mutex};

use firesteel_ir::DType;
use firesteel_ir::kernel::Int;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::backend::{Backend, lock};
use crate::emit::{Epilogue, Source, Subject, TENSOR_CORES, entry_name};
use crate::plan::{Instantiated, LONGEST_SIDE, Origin, Plan, Request, Variant};
use crate::tiling::{Call, Tiling, for_epilogue};
pub use hopper::TensorMap;

/// `addend + left · right`, in the buffers and parameters of its epilogue.
///
/// That kernel has the batches and the rows as its row axes, and the columns as its space. It only assigns.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matmul {
    pub depth: Int,
    /// Its strides are along the batches, the rows and the depth.
    pub left: Matrix,
    /// Along the batches, the columns and the depth.
    pub right: Matrix,
    /// Along the batches, the rows and the columns.
    pub addend: Option<Matrix>,
    /// The buffer whose loads stand for the product. They have no mask, and each is of its own point in a dense array.
    /// Only the kernel's own stores reach that memory.
    pub product: usize,
}

/// In a buffer that the kernel itself does not use.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub buffer: usize,
    pub offset: Int,
    pub strides: [Int; 3],
}

/// A [`Matmul`] at one launch.
struct Problem {
    dtype: DType,
    batches: u64,
    rows: u64,
    columns: u64,
    depth: u64,
    left: Operand,
    right: Operand,
    addend: Option<Operand>,
    /// The most neighbours in a row of the result that make an aligned vector.
    width: u32,
    multiprocessors: u64,
}

/// A [`Matrix`] at one launch.
#[derive(Clone, Copy, Default)]
struct Operand {
    buffer: usize,
    offset: u64,
    strides: [u64; 3],
    /// Whether its first element's address is a multiple of 16.
    is_aligned: bool,
}

/// A template, with all that it is compiled for but the epilogue.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Instance {
    /// Tells the templates apart in a profile.
    name: &'static str,
    texts: Vec<&'static str>,
    constants: Vec<(&'static str, u32)>,
    /// Functions that the template needs and cannot spell.
    helpers: String,
    shared_bytes: u32,
    /// The units that the epilogue takes at once, and their width. With no units, it is not run.
    units: u32,
    width: u32,
}

/// One launch of an [`Instance`]. The epilogue's words follow its own.
struct Pass {
    instance: Instance,
    blocks: u64,
    threads: u32,
    maps: Vec<TensorMap>,
    words: Vec<Origin>,
}

pub(crate) struct Multiplier {
    pub matmul: Matmul,
    variants: Mutex<FxHashMap<(Instance, Option<Tiling>), Instantiated>>,
}

impl Matmul {
    pub(crate) fn ints(&self) -> impl Iterator<Item = &Int> {
        let matrices = [&self.left, &self.right].into_iter().chain(&self.addend);
        matrices.flat_map(|matrix| matrix.strides.iter().chain([&matrix.offset])).chain([&self.depth])
    }

    fn problem(&self, Subject { kernel, .. }: &Subject, call: Call) -> Problem {
        let (dtype, value) = (kernel.buffers[self.product], |int: Int| int.value(call.params) as u64);
        let operand = |&Matrix { buffer, offset, strides }: &Matrix| {
            let start = u64::from(call.misalignments[buffer]) + value(offset) * dtype.bytes() as u64;
            Operand { buffer, offset: value(offset), strides: strides.map(value), is_aligned: start.is_multiple_of(16) }
        };
        let columns = value(kernel.spaces[0][0]);
        let elements = u64::from(call.misalignments[self.product] | 16) / dtype.bytes() as u64;
        Problem {
            dtype,
            batches: value(kernel.rows[0]),
            rows: value(kernel.rows[1]),
            columns,
            depth: value(self.depth),
            left: operand(&self.left),
            right: operand(&self.right),
            addend: self.addend.as_ref().map(operand),
            width: 1 << (columns | elements).trailing_zeros(),
            multiprocessors: call.multiprocessors.into(),
        }
    }
}

impl Operand {
    /// Whether neighbours along the depth, and not along the lines, are neighbours in memory.
    fn is_k_major(&self) -> bool {
        self.strides[2] == 1 || self.strides[1] != 1
    }

    /// The strides along memory and across it.
    fn inner_and_outer(&self) -> [u64; 2] {
        let [_, line, depth] = self.strides;
        if self.is_k_major() { [depth, line] } else { [line, depth] }
    }

    /// Whether it can be read 16 bytes at a time.
    fn has_vectors(&self, dtype: DType) -> bool {
        let [inner, outer] = self.inner_and_outer();
        self.is_aligned && inner == 1 && ((outer | self.strides[0]) * dtype.bytes() as u64).is_multiple_of(16)
    }
}

impl Problem {
    fn layout_constants(&self) -> [(&'static str, u32); 3] {
        [
            ("LEFT_K_MAJOR", self.left.is_k_major().into()),
            ("RIGHT_K_MAJOR", self.right.is_k_major().into()),
            ("ADDEND", self.addend.is_some().into()),
        ]
    }

    fn tiles(&self, rows: u32, columns: u32) -> u64 {
        self.batches * self.rows.div_ceil(rows.into()) * self.columns.div_ceil(columns.into())
    }

    fn sides(&self) -> [u64; 4] {
        [self.batches, self.rows, self.columns, self.depth]
    }
}

/// What PTX calls the type.
pub(crate) fn format(dtype: DType) -> &'static str {
    match dtype {
        DType::BF16 => "bf16",
        DType::F16 => "f16",
        _ => "f32",
    }
}

impl Multiplier {
    pub fn new(matmul: Matmul) -> Self {
        Self { matmul, variants: Mutex::default() }
    }

    /// Appends the launches for `request`, with `subject` as the epilogue.
    pub fn plan(&self, subject: &Subject, backend: &Backend, request: &Request, plan: &mut Plan) -> Result<(), Error> {
        let problem = self.matmul.problem(subject, request.call);
        if problem.tiles(1, 1) == 0 {
            return Ok(());
        }
        if problem.sides().into_iter().chain([problem.tiles(16, 16)]).any(|count| count > LONGEST_SIDE) {
            return Err(Error::Unsupported("a matrix product with a side of 2^31"));
        }
        let passes = match hopper::pass(&problem, request) {
            Some(pass) => vec![pass],
            None => staged::passes(&problem, request, plan),
        };
        for Pass { instance, blocks, threads, maps, mut words } in passes {
            let (variant, taken) = self.variant(subject, backend, instance, request.call);
            words.extend(taken.iter().map(|&word| request.origin(word).expect("an epilogue folds nothing")));
            // A struct is not empty, and it ends on a multiple of its alignment, which is that of a tensor map.
            let length =
                (words.len() + usize::from(taken.is_empty())).next_multiple_of(if maps.is_empty() { 1 } else { 8 });
            words.resize(length, Origin::Value(0));
            plan.steps.push(crate::plan::Step { variant, entry: 0, blocks: blocks as u32, threads, maps, words });
        }
        Ok(())
    }

    fn variant(&self, subject: &Subject, backend: &Backend, instance: Instance, call: Call) -> Instantiated {
        let Instance { units, width, .. } = instance;
        let tiling = (units > 0).then(|| for_epilogue(&subject.kernel, &subject.analysis, call, width, units));
        let mut variants = lock(&self.variants);
        let compiled = variants.entry((instance, tiling)).or_insert_with_key(|(instance, tiling)| {
            tracing::debug!(name = subject.name, template = instance.name, constants = ?instance.constants, "tiled");
            let dtype = subject.kernel.buffers[self.matmul.product];
            let (name, epilogue) = match tiling {
                Some(tiling) => (&*subject.name, Epilogue::of(subject, tiling, self.matmul.product)),
                None => ("partial_sums", Epilogue::none(dtype, width)),
            };
            let source = instance.source(entry_name(&format!("{}_{name}", instance.name)), dtype, &epilogue.text);
            (Arc::new(Variant { module: backend.module(source), code: None }), epilogue.words)
        });
        compiled.clone()
    }
}

impl Instance {
    fn source(&self, entry: String, dtype: DType, epilogue: &str) -> Source {
        let mut defined = vec![("ENTRY", entry.clone()), ("FORMAT", format!("{:?}", format(dtype)))];
        let implied = [("SHARED_BYTES", self.shared_bytes), ("UNITS", self.units), ("WIDTH", self.width)];
        defined.extend(self.constants.iter().chain(&implied).map(|&(name, value)| (name, value.to_string())));
        let mut text = epilogue.to_owned();
        defined.iter().for_each(|(name, value)| _ = writeln!(text, "#define {name} {value}"));
        text.extend([TENSOR_CORES, &self.helpers]);
        text.extend(self.texts.iter().copied());
        // The emulator builds many sources as one.
        defined.iter().for_each(|(name, _)| _ = writeln!(text, "#undef {name}"));
        Source { text, entries: vec![entry], shared_bytes: self.shared_bytes }
    }
}
