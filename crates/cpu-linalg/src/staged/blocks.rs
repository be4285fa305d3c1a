//! More than a few inputs times weights that are made ready a block at a time.
//!
//! The weights are multiplied as their block lies, and are never transposed. Each thread takes a range of outputs and
//! completes them a *strip* at a time: for each *layer* of the depth, the strip's *bands* are computed and multiplied in
//! turn, while the memory of the next is being fetched.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::Scratch;

use super::Job;
use super::prologue::BoundPrologue;
use super::terms::{Terms, Word, inputs_as_words, weights_as_words};
use crate::tiling::{TILE_ROWS, for_each_claimed, share, threads_for};
use crate::x86::prefetch::Prefetcher;
use crate::x86::tile::{cover, instalments};
use crate::x86::vectors::Vector;
use crate::{Matrix, Product, Rectangle};

/// Up to this many inputs, vectors run along the lines of the weights: if those lie along the depth, and if they do not.
const FEW_INPUTS: [usize; 2] = [12, 28];
/// More inputs than this are taken in groups, and each group computes the weights again.
const MOST_INPUTS: usize = 256;
/// Sums start afresh after this many words, which keeps them as accurate as those of other products.
const RUN_WORDS: usize = 256;
/// The packed inputs of a layer, and a band, share the second-level cache. A band for dot products stays in the first.
const LAYER_BYTES: usize = 256 << 10;
const BAND_BYTES: usize = 96 << 10;
const DOTTED_BAND_BYTES: usize = 16 << 10;
/// The outputs of a strip, where a line holds the weights of one output.
const STRIP: usize = 192;
/// Otherwise the outputs and the words of a block: for few inputs, with which it stays in the first-level cache, and for many.
const CROSSING_BLOCKS: [[usize; 2]; 2] = [[512, 16], [256, RUN_WORDS]];
/// Threads share the outputs, and layers the depth, in multiples of this, and lines of scratch memory end in so much room.
const UNIT: usize = 16;

/// What the lanes of a vector run along.
#[derive(Clone, Copy, PartialEq)]
enum Lanes {
    /// In dot products.
    Depth,
    /// In tiles that broadcast the inputs.
    Outputs,
    /// In tiles that broadcast the weights. The inputs are packed into panels first.
    Inputs,
}

/// How a job is cut, which is the same on every thread.
#[derive(Clone, Copy)]
struct Cut {
    lies_along_depth: bool,
    lanes: Lanes,
    /// The outputs of a strip and of a band, and the terms of a layer.
    strip: usize,
    band: usize,
    layer: usize,
}

/// Some weights of one matrix.
#[derive(Clone)]
struct Block {
    outputs: Range<usize>,
    terms: Range<usize>,
}

/// A thread's work on one part of the result.
struct Worker<'a, T: Terms> {
    job: &'a Job<'a, T>,
    prologue: Option<&'a BoundPrologue<'a>>,
    cut: Cut,
    part: &'a Rectangle,
    /// The words of the inputs: panels with a column for each if the lanes run along them, and else a row for each.
    inputs: Matrix<Word<T>>,
    starts: *mut Word<T>,
    /// A band as the prologue gives it, and as words.
    computed: Matrix<T::Weight>,
    words: Matrix<Word<T>>,
    /// Those of a strip, with a row for each output, and room to transpose them.
    sums: Matrix<Word<T>>,
    turned: Matrix<Word<T>>,
}

/// # Safety
/// As for [`super::StagedMultiplier::run`], on a processor that has the vectors of `T`.
pub(super) unsafe fn multiply<T: Terms>(job: &Job<T>, prologue: Option<&BoundPrologue>, pool: &dyn ThreadPool) {
    let &Job { batch, inputs, outputs, depth, .. } = job;
    let cut = Cut::of(job, prologue);
    let unit = if cut.lies_along_depth { UNIT } else { whole_pieces(UNIT, prologue) };
    let threads = threads_for([batch, inputs.max(TILE_ROWS), outputs, depth / T::GROUP], pool);
    // Threads that the outputs cannot keep busy, as when a line is one piece, take groups of inputs.
    let most_shares = outputs.div_ceil(unit);
    let groups = inputs.div_ceil(MOST_INPUTS).max((threads / (batch * most_shares)).min(inputs / UNIT));
    let is_even = (batch * groups).is_multiple_of(threads) || batch * groups >= 8 * threads;
    let shares = if is_even { 1 } else { threads.min(most_shares) };
    for_each_claimed(batch * groups * shares, threads, pool, &|claims| {
        for index in claims {
            let rows = share(inputs, T::Tiles::LANES, index / shares % groups, groups);
            let part = Rectangle {
                batch: index / shares / groups,
                rows,
                columns: share(outputs, unit, index % shares, shares),
            };
            // SAFETY: the caller's promise, and the parts are disjoint.
            unsafe { Worker::run(job, prologue, cut, &part) };
        }
    });
}

/// The least multiple of `unit` that is whole pieces of the prologue's lines.
fn whole_pieces(unit: usize, prologue: Option<&BoundPrologue>) -> usize {
    let piece = prologue.map_or(1, |prologue| prologue.piece);
    (1..=unit).map(|count| count * piece).find(|length| length.is_multiple_of(unit)).unwrap_or(unit * piece)
}

impl Cut {
    fn of<T: Terms>(job: &Job<T>, prologue: Option<&BoundPrologue>) -> Self {
        let stored_along_depth = job.weights.column_stride == 1 || job.depth <= 1;
        let lies_along_depth = prologue.map_or(stored_along_depth, |prologue| prologue.whole.lies_along_depth);
        if !lies_along_depth {
            let is_few = job.inputs <= FEW_INPUTS[1];
            let (lanes, [usual, words]) =
                if is_few { (Lanes::Outputs, CROSSING_BLOCKS[0]) } else { (Lanes::Inputs, CROSSING_BLOCKS[1]) };
            let strip = usual.next_multiple_of(whole_pieces(UNIT, prologue)).min(job.outputs);
            let words = (words * usual / strip).clamp(UNIT, words);
            return Self { lies_along_depth, lanes, strip, band: strip, layer: words * T::GROUP };
        }
        let takes_dots = job.inputs <= FEW_INPUTS[0] && job.depth >= UNIT * T::GROUP * job.inputs;
        let word = size_of::<Word<T>>();
        let deepest = T::GROUP * LAYER_BYTES / word / job.inputs.min(MOST_INPUTS).next_multiple_of(UNIT);
        let layer = job.depth.div_ceil(job.depth.div_ceil(deepest).max(1));
        let layer = layer.next_multiple_of(whole_pieces(UNIT * T::GROUP, prologue)).min(job.depth).max(1);
        let (bytes, unit) = if takes_dots { (DOTTED_BAND_BYTES, 4) } else { (BAND_BYTES, TILE_ROWS) };
        let band = (bytes / word / layer.div_ceil(T::GROUP) / unit * unit).clamp(unit, STRIP);
        Self {
            lies_along_depth,
            lanes: if takes_dots { Lanes::Depth } else { Lanes::Inputs },
            strip: STRIP,
            band,
            layer,
        }
    }

    /// The block's lines and the elements of each, or the other way round.
    fn oriented<X>(self, outputs: X, terms: X) -> [X; 2] {
        if self.lies_along_depth { [outputs, terms] } else { [terms, outputs] }
    }
}

fn steps(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}

impl<'a, T: Terms> Worker<'a, T> {
    unsafe fn run(job: &'a Job<T>, prologue: Option<&'a BoundPrologue>, cut: Cut, part: &'a Rectangle) {
        thread_local!(static KEPT: Cell<Scratch> = Cell::default());
        let (count, words, width) = (part.rows.len(), job.depth.div_ceil(T::GROUP), T::Tiles::TILE_WIDTH);
        // An odd number of cache lines, so that the rows of a block fall into different sets.
        let pitch = |length: usize, per_word: usize| (length.div_ceil(UNIT * per_word) | 1) * UNIT * per_word;
        let per_word = size_of::<Word<T>>() / size_of::<T::Weight>();
        let [lines, length] = cut.oriented(cut.band, cut.layer);
        let [word_lines, word_length] = cut.oriented(cut.band, cut.layer.div_ceil(T::GROUP));
        let packs = cut.lanes == Lanes::Inputs;
        let at_once = if packs { width.min(count) } else { count };
        let shapes = [
            [at_once, pitch(words, 1)],
            [if packs { count.next_multiple_of(width) } else { 0 }, words],
            [1, count],
            [lines, pitch(length, per_word) / per_word],
            [word_lines, pitch(word_length, 1)],
            [cut.strip, pitch(count, 1)],
            [count, pitch(cut.strip, 1)],
        ];
        let lengths = shapes.map(|[rows, pitch]| (rows * pitch).next_multiple_of(UNIT));
        Scratch::lend(&KEPT, lengths.iter().sum(), |first: *mut Word<T>| {
            let [rows, panels, starts, computed, band, sums, turned] = std::array::from_fn(|at| {
                Matrix::by_rows(first.wrapping_add(lengths[..at].iter().sum()), shapes[at][1])
            });
            let panels = Matrix { row_stride: width as isize, column_stride: words as isize, ..panels };
            let computed = Matrix { row_stride: computed.row_stride * per_word as isize, ..computed.cast() };
            let (inputs, starts) = (if packs { panels } else { rows }, starts.first);
            let [sums, turned] = if cut.lanes == Lanes::Outputs { [turned.transposed(), sums] } else { [sums, turned] };
            // SAFETY: the caller's promise, and the scratch has room for each of those shapes.
            unsafe {
                for some in steps(0..count, at_once) {
                    let from = job.left.from(part.batch, part.rows.start + some.start, 0);
                    inputs_as_words::<T>(&from, [some.len(), job.depth], &rows, starts.add(some.start));
                    if packs {
                        T::Tiles::pack_panels(&rows.transposed(), words, some.len(), panels.at(0, some.start));
                    }
                }
                Self { job, prologue, cut, part, inputs, starts, computed, words: band, sums, turned }.strips();
            }
        });
    }

    unsafe fn strips(&self) {
        let (Cut { strip, band, layer, .. }, depth) = (self.cut, self.job.depth);
        for outputs in steps(self.part.columns.clone(), strip) {
            let bands = steps(outputs.clone(), band);
            let blocks = steps(0..depth, layer)
                .flat_map(|terms| bands.clone().map(move |outputs| Block { outputs, terms: terms.clone() }));
            let end = self.part.columns.end.min(outputs.end + band);
            let after = Block { outputs: outputs.end..end, terms: 0..depth.min(layer) };
            // SAFETY: as for `run`.
            unsafe {
                if self.cut.lanes == Lanes::Outputs {
                    for input in 0..self.part.rows.len() {
                        std::slice::from_raw_parts_mut(self.sums.at(0, input), outputs.len())
                            .fill(*self.starts.add(input));
                    }
                } else if depth == 0 {
                    self.sums.first.write_bytes(0, outputs.len() * self.sums.row_stride as usize);
                }
                for (block, next) in blocks.clone().zip(blocks.skip(1).chain([after])) {
                    self.add(&block, &next, &self.sums.from(0, block.outputs.start - outputs.start, 0));
                }
                self.deliver(outputs);
            }
        }
    }

    /// Adds the terms of a block to its `sums`.
    unsafe fn add(&self, block: &Block, next: &Block, sums: &Matrix<Word<T>>) {
        let (outputs, inputs) = (block.outputs.len(), self.part.rows.len());
        let words = block.terms.start / T::GROUP..block.terms.end.div_ceil(T::GROUP);
        let (starts, lanes) = (Matrix::by_rows(self.starts, 0), self.cut.lanes);
        let right = if lanes == Lanes::Inputs { self.inputs } else { self.inputs.transposed() };
        // SAFETY: as for `run`.
        unsafe {
            let sides = [outputs, block.terms.len()];
            let weights = weights_as_words::<T>(&self.weights(block), sides, self.cut.lies_along_depth, &self.words);
            let product = |run: Range<usize>| Product {
                batch: 1,
                rows: outputs,
                columns: inputs,
                depth: run.len(),
                left: weights.from(0, 0, run.start - words.start),
                right: right.from(0, run.start, 0),
                addend: Some(if run.start == 0 && lanes != Lanes::Outputs { starts } else { *sums }),
                result: *sums,
            };
            let ahead = |sides| [self.prefetcher(next, instalments::<T::Tiles>(sides)), Prefetcher::IDLE];
            match lanes {
                Lanes::Depth => T::Dots::dots(&product(words.clone()).transposed()),
                Lanes::Outputs => {
                    cover::<T::Dots, false>(
                        &product(words.clone()).transposed(),
                        &mut ahead([inputs, words.len(), outputs]),
                    );
                }
                Lanes::Inputs => {
                    let mut ahead = ahead([outputs, words.len(), inputs]);
                    steps(words.clone(), RUN_WORDS).for_each(|run| cover::<T::Tiles, false>(&product(run), &mut ahead));
                }
            }
        }
    }

    /// The weights of a block, with a row for each output.
    unsafe fn weights(&self, block: &Block) -> Matrix<T::Weight> {
        let Some(prologue) = self.prologue else {
            return self.job.weights.from(self.part.batch, block.outputs.start, block.terms.start);
        };
        let [lines, elements] = self.lines(block);
        // SAFETY: as for `run`, and blocks are cut between pieces.
        unsafe { prologue.run(lines, elements, &self.computed) };
        if self.cut.lies_along_depth { self.computed } else { self.computed.transposed() }
    }

    /// A block's lines, counted through the whole batch, and the elements of each.
    fn lines(&self, block: &Block) -> [Range<usize>; 2] {
        let [lines, elements] = self.cut.oriented(block.outputs.clone(), block.terms.clone());
        let before = self.part.batch * self.cut.oriented(self.job.outputs, self.job.depth)[0];
        [before + lines.start..before + lines.end, elements]
    }

    fn prefetcher(&self, Block { outputs, terms }: &Block, turns: usize) -> Prefetcher {
        let Some(prologue) = self.prologue else {
            let stored = self.job.weights.from(self.part.batch, outputs.start, terms.start);
            return Prefetcher::new(&stored, outputs.len(), terms.len(), turns);
        };
        let [lines, elements] = self.lines(&Block { outputs: outputs.clone(), terms: terms.clone() });
        let source = prologue.source(lines.start, &elements);
        source.map_or(Prefetcher::IDLE, |(first, bytes)| Prefetcher::new(&first, lines.len(), bytes, turns))
    }

    unsafe fn deliver(&self, outputs: Range<usize>) {
        let (is_transposed, inputs, turned) = (self.job.is_transposed, self.part.rows.len(), self.turned);
        let (mut sums, [rows, columns]) = match is_transposed {
            true => (self.sums, [outputs.len(), inputs]),
            false => (self.sums.transposed(), [inputs, outputs.len()]),
        };
        // SAFETY: as for `run`.
        unsafe {
            if sums.column_stride != 1 {
                T::Tiles::pack_rows(&sums, rows, columns, turned.first, turned.row_stride as usize);
                sums = turned;
            }
            self.job.deliver(&sums, &Rectangle { columns: outputs, ..self.part.clone() });
        }
    }
}
