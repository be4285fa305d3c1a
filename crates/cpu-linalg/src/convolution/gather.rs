//! An image each of whose pixels is a weighted sum of nearby pixels of another: the output, or the input's gradient.
//!
//! A strip of panels is packed, one layer of terms at a time, and stays in the cache while the positions pass it, chunk
//! by chunk. The positions of a chunk that have the same taps make one sweep, whichever images they are in.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::Scratch;

use super::geometry::{Chunk, Chunks, Zone, overlap};
use super::panels::{CACHED_ELEMENTS, LINE, Lanes, Packing, Weights, with_scratch};
use super::sweep::{Panel, Results, Row, Sweep};
use super::{Channel, Convolution, Convolver, Images};
use crate::Finish;
use crate::tiling::{Rectangle, for_each_claimed, share};

/// With more terms over all taps, or more of each, a tile's left factors leave the first-level cache.
const LAYER_ROWS: usize = 1152;
const LAYER_TERMS: usize = 384;
const CHUNK_POSITIONS: usize = 384;
/// With no more chunks than this, waiting for the weights to be packed is a large part of the time.
const FEW_CHUNKS: usize = 1;

pub(super) struct Gather<'a, T: Channel> {
    pub convolver: &'a Convolver<T>,
    pub convolution: &'a Convolution,
    /// Its channels are lanes, as the terms of the weights are.
    pub source: Images,
    pub target: Images<T>,
    pub weights: Weights<T>,
    pub bias: Option<&'a [f32]>,
    /// Of the target, down and across.
    pub zones: [Vec<Zone>; 2],
}

impl<T: Channel> Gather<'_, T> {
    /// # Safety
    /// As for [`Convolver::output`].
    pub unsafe fn run(&self, pool: &dyn ThreadPool, finish: &Finish) {
        thread_local!(static WAITING: Cell<Scratch> = Cell::default());
        let Self { convolver, weights, .. } = self;
        let met: usize =
            self.zones.iter().map(|zones| zones.iter().fold(1, |most, it| it.taps.len().max(most))).product();
        let fitting = 2 * CACHED_ELEMENTS / weights.packing(convolver, 1).elements;
        let terms = (LAYER_ROWS / met).min(fitting).clamp(LINE, LAYER_TERMS) / LINE * LINE;
        let layers = weights.depth.div_ceil(terms);
        // Sums that will be rounded wait from one layer to the next in an image of their own.
        let waiting = if T::IS_WIDE || layers == 1 { 0 } else { self.span() };
        Scratch::lend(&WAITING, waiting, |first| {
            let sums = Images {
                first: if T::IS_WIDE { self.target.first.cast() } else { first },
                strides: self.target.strides,
            };
            // SAFETY: the caller's promise.
            unsafe { self.run_layers(layers, &sums, pool, finish) }
        });
    }

    /// The elements from the first of the target to its last.
    fn span(&self) -> usize {
        let last = |zone: &Zone| zone.first + (zone.steps.end - 1) * zone.leap;
        let [row, column] = self.zones.each_ref().map(|zones| zones.iter().map(last).max().unwrap_or(0));
        self.target.offset([self.convolution.images - 1, row, column]) as usize
            + self.weights.groups * self.weights.lanes
    }

    unsafe fn run_layers(&self, layers: usize, sums: &Images, pool: &dyn ThreadPool, finish: &Finish) {
        let Self { convolver, weights, .. } = self;
        let packing =
            weights.packing(convolver, weights.depth.min(weights.depth.div_ceil(LINE).div_ceil(layers) * LINE));
        let [down, across] = [0, 1].map(|side| self.zones[side].iter().map(|zone| zone.steps.end).max().unwrap_or(1));
        let chunks = Chunks::new([self.convolution.images, down, across], CHUNK_POSITIONS);
        let (panels, threads) = (weights.panels(convolver), self.convolution.threads(pool));
        let (strips, slices) = chunks.deal(panels.len(), CACHED_ELEMENTS / packing.elements, 1, threads);
        for_each_claimed(strips * slices, threads, pool, &|pieces| {
            with_scratch((panels.len().div_ceil(strips) + usize::from(!T::IS_WIDE)) * packing.elements, |scratch| {
                let mut sweep = Sweep {
                    results: Results { sums: sums.first, rounded: None },
                    is_lanewise: weights.is_lanewise,
                    ..Sweep::default()
                };
                let blocks = pieces.flat_map(|piece| (0..layers).map(move |layer| (piece, layer)));
                let (mut blocks, mut packed) = (blocks.peekable(), None);
                let block = |piece: usize, layer| {
                    (&panels[share(panels.len(), 1, piece / slices, strips)], share(weights.depth, LINE, layer, layers))
                };
                while let Some((piece, index)) = blocks.next() {
                    let (strip, layer) = block(piece, index);
                    if packed.replace((piece / slices, index)) != Some((piece / slices, index)) {
                        // SAFETY: the caller's promise, and the scratch holds a strip, and a stage if that is needed.
                        unsafe { self.pack(strip, &layer, (scratch, packing), &mut sweep) };
                    }
                    sweep.expect_nothing();
                    if let Some(&(piece, index)) =
                        (chunks.count() <= FEW_CHUNKS * slices).then(|| blocks.peek()).flatten()
                    {
                        let (strip, layer) = block(piece, index);
                        weights.announce(strip, &layer, &mut sweep);
                    }
                    for chunk in chunks.slice(piece % slices, slices) {
                        // SAFETY: the caller's promise, and pieces have different results.
                        unsafe { self.chunk(&chunk, layer.len(), packing, &mut sweep) };
                        if layer.end == weights.depth {
                            finish(&Rectangle {
                                batch: 0,
                                rows: chunks.positions(&chunk),
                                columns: weights.targets(strip),
                            });
                        }
                    }
                }
            });
        });
    }

    unsafe fn pack(
        &self,
        strip: &[Lanes],
        layer: &Range<usize>,
        (scratch, packing): (*mut f32, Packing),
        sweep: &mut Sweep,
    ) {
        sweep.accumulates = layer.start > 0;
        sweep.results.rounded = (!T::IS_WIDE && layer.end == self.weights.depth).then_some(self.target.first.cast());
        sweep.panels.clear();
        let stage = scratch.wrapping_add(strip.len() * packing.elements);
        for (at, lanes) in strip.iter().enumerate() {
            let (right, target) = (scratch.wrapping_add(at * packing.elements), self.weights.target(lanes));
            // SAFETY: as for `run`.
            unsafe { self.weights.pack(self.convolver, (lanes, layer), (right, packing), stage) };
            let bias = self.bias.map_or(std::ptr::null(), |bias| bias[target..].as_ptr());
            let source = self.weights.source(lanes) + layer.start;
            sweep.panels.push(Panel { source, target, width: lanes.width, right, bias });
        }
    }

    unsafe fn chunk(&self, [images, rows, columns]: &Chunk, terms: usize, packing: Packing, sweep: &mut Sweep) {
        for down in &self.zones[0] {
            for across in &self.zones[1] {
                let (rows, columns) = (overlap(rows, &down.steps), overlap(columns, &across.steps));
                if rows.is_empty() || columns.is_empty() {
                    continue;
                }
                self.set_runs([down, across], terms, packing, sweep);
                let (pace, leap) = (self.source.offset([0, 0, across.pace]), self.target.offset([0, 0, across.leap]));
                for image in images.clone() {
                    for row in rows.clone() {
                        let source = self.source.at([image, row * down.pace, 0]).cast_const();
                        let target = self.target.offset([image, down.first + row * down.leap, across.first]);
                        sweep.rows.extend(columns.clone().map(|column| Row {
                            source: source.wrapping_offset(column as isize * pace),
                            target: target + column as isize * leap,
                        }));
                    }
                }
                // SAFETY: as for `run`, and a zone has only the taps that are over the source.
                unsafe { sweep.run(self.convolver) };
            }
        }
    }

    fn set_runs(&self, [down, across]: [&Zone; 2], terms: usize, packing: Packing, sweep: &mut Sweep) {
        let ([_, row, pixel], width) = (self.source.strides, self.convolution.slides[1].taps);
        sweep.restart(match across.taps[..] {
            // With one term to a tap, runs go along the taps instead.
            [(tap, shift), (next_tap, next_shift), ..] if terms == 1 => {
                [(next_shift - shift) * pixel, ((next_tap - tap) * packing.tap) as isize]
            }
            _ => [1, packing.pitch as isize],
        });
        // Under the last taps are the pixels that no earlier position has read.
        let (first, last) = (sweep.panels[0], sweep.panels[sweep.panels.len() - 1]);
        let channels = first.source..last.source + if sweep.is_lanewise { last.width } else { terms };
        for drop in newest(down) {
            for shift in newest(across) {
                sweep.fresh.extend(
                    channels.clone().step_by(LINE).map(|channel| drop * row + shift * pixel + channel as isize),
                );
            }
        }
        for &(upper, drop) in &down.taps {
            for &(tap, shift) in &across.taps {
                sweep.add_run([drop * row + shift * pixel, ((upper * width + tap) * packing.tap) as isize], terms);
            }
        }
    }
}

/// The greatest shifts of a zone, as many as its source moves by at each step.
fn newest(zone: &Zone) -> impl Iterator<Item = isize> {
    let greatest = zone.taps.iter().map(|&(_, shift)| shift).max().unwrap_or(0);
    zone.taps.iter().map(|&(_, shift)| shift).filter(move |shift| greatest - shift < zone.pace.min(2) as isize)
}
