//! An image each of whose pixels is a weighted sum of nearby pixels of another: the output, or the input's gradient.
//!
//! A strip of panels is packed, one layer of terms at a time, and stays in the cache while the positions pass it, chunk
//! by chunk. The positions of a chunk that have the same taps make one sweep, whichever images they are in.

use std::ops::Range;

use firesteel_cpu::ThreadPool;

use super::geometry::{Chunk, Chunks, Zone, overlap};
use super::panels::{CACHED_ELEMENTS, LINE, Lanes, Packing, Weights, with_scratch};
use super::sweep::{Panel, Row, Sweep};
use super::{Convolution, Convolver, Images};
use crate::tiling::{for_each_claimed, share};

/// With more terms over all taps, or more of each, a tile's left factors leave the first-level cache.
const LAYER_ROWS: usize = 1152;
const LAYER_TERMS: usize = 384;
const CHUNK_POSITIONS: usize = 384;

pub(super) struct Gather<'a> {
    pub convolver: &'a Convolver,
    pub convolution: &'a Convolution,
    pub source: Images,
    pub target: Images,
    pub weights: Weights,
    pub bias: *const f32,
    /// Of the target, down and across.
    pub zones: [Vec<Zone>; 2],
}

// SAFETY: threads only read the bias, and each writes its own positions or lanes.
unsafe impl Sync for Gather<'_> {}

impl Gather<'_> {
    /// # Safety
    /// As for [`Convolver::output`].
    pub unsafe fn run(&self, pool: &dyn ThreadPool) {
        let Self { convolver, weights, .. } = self;
        let terms = (LAYER_ROWS / weights.taps).clamp(LINE, LAYER_TERMS) / LINE * LINE;
        let layers = weights.depth.div_ceil(terms);
        let packing =
            weights.packing(convolver, weights.depth.min(weights.depth.div_ceil(LINE).div_ceil(layers) * LINE));
        let [down, across] = [0, 1].map(|side| self.zones[side].iter().map(|zone| zone.steps.end).max().unwrap_or(1));
        let chunks = Chunks::new([self.convolution.images, down, across], CHUNK_POSITIONS);
        let (panels, threads) = (weights.panels(convolver), self.convolution.threads(pool));
        let (strips, slices) = chunks.deal(panels.len(), CACHED_ELEMENTS / packing.elements, 1, threads);
        for_each_claimed(strips * slices, threads, pool, &|pieces| {
            with_scratch(panels.len().div_ceil(strips) * packing.elements, |scratch| {
                let mut sweep = Sweep { is_lanewise: weights.is_lanewise, ..Sweep::default() };
                let mut packed = None;
                for piece in pieces {
                    let strip = &panels[share(panels.len(), 1, piece / slices, strips)];
                    for index in 0..layers {
                        let layer = share(weights.depth, LINE, index, layers);
                        // SAFETY: the caller's promise; the scratch holds a strip, and pieces have different results.
                        unsafe {
                            if packed.replace((piece / slices, index)) != Some((piece / slices, index)) {
                                self.pack(strip, &layer, (scratch, packing), &mut sweep);
                            }
                            for chunk in chunks.slice(piece % slices, slices) {
                                self.chunk(&chunk, layer.len(), packing, &mut sweep);
                            }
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
        sweep.panels.clear();
        for (at, lanes) in strip.iter().enumerate() {
            let (right, target) = (scratch.wrapping_add(at * packing.elements), self.weights.target(lanes));
            // SAFETY: as for `run`.
            unsafe { self.weights.transfer::<true>(self.convolver, (lanes, layer), (right, packing)) };
            let bias = if self.bias.is_null() { self.bias } else { self.bias.wrapping_add(target) };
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
                        let target = self.target.at([image, down.first + row * down.leap, across.first]);
                        sweep.rows.extend(columns.clone().map(|column| Row {
                            source: source.wrapping_offset(column as isize * pace),
                            target: target.wrapping_offset(column as isize * leap),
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
        for &(upper, drop) in &down.taps {
            for &(tap, shift) in &across.taps {
                sweep.add_run([drop * row + shift * pixel, ((upper * width + tap) * packing.tap) as isize], terms);
            }
        }
    }
}
