//! The gradient of a weight: for each tap, the input times the output's gradient, summed over all positions.
//!
//! A piece of work is a layer of channels, a strip of filters and a slice of the positions. Its sums lie in packed
//! panels, in the cache, while the chunks of its slice pass, and are then copied to their places. Where the weight
//! alone gives too few pieces, each further slice has a gradient of its own, and those are added in order at the end.
//!
//! A chunk counts its images in lanes: in bfloat16 each stands for two, which are paired as they are copied.

use std::ops::Range;
use std::slice;

use firesteel_cpu::ThreadPool;
use firesteel_cpu::scratch::reserved;

use super::geometry::{Bundle, Chunk, Chunks, Zone, overlap};
use super::panels::{CACHED_ELEMENTS, LINE, Lanes, Packing, Weights, with_scratch};
use super::sweep::{Panel, Results, Row, Sweep};
use super::{Channel, Convolution, Convolver, Filters, Images};
use crate::Matrix;
use crate::tiling::{for_each_claimed, share};

const CHUNK_POSITIONS: usize = 192;
/// The channels of a layer. A filter with few taps needs more of them to repay packing the tangent.
const LAYER_TERMS: usize = 48;
const FEW_TAPS: usize = 3;

pub(super) struct Correlation<'a, T: Channel> {
    pub convolver: &'a Convolver<T>,
    pub convolution: &'a Convolution,
    pub input: Images<T>,
    pub tangent: Images<T>,
    pub gradient: Filters<T>,
}

/// One piece of work, and its memory.
struct Piece<'a, T> {
    weights: Weights<T>,
    strip: &'a [Lanes],
    layer: Range<usize>,
    packing: Packing,
    /// Room for a chunk of the tangent as panels, and for the pixels under it.
    tangent: *mut f32,
    input: *mut f32,
    /// There the channels are this far apart. Each has a plane of its own, but pairs stay channels-last.
    plane: usize,
}

impl<T: Channel> Piece<'_, T> {
    /// Those of the input that it reads.
    fn channels(&self) -> Range<usize> {
        let source = |at: usize| self.weights.source(&self.strip[at]);
        source(0) + self.layer.start..source(self.strip.len() - 1) + self.layer.end
    }
}

impl<T: Channel> Correlation<'_, T> {
    /// # Safety
    /// As for [`Convolver::weight_gradient`].
    pub unsafe fn run(&self, pool: &dyn ThreadPool) {
        let (Self { convolver, convolution, .. }, slides) = (self, &self.convolution.slides);
        let weights = Weights::unjoined(convolution, self.gradient);
        let layers = weights.depth.div_ceil(LAYER_TERMS * if weights.taps <= FEW_TAPS { 2 } else { 1 });
        let terms = weights.depth.min(weights.depth.div_ceil(LINE).div_ceil(layers) * LINE);
        let chunks =
            Chunks::new([convolution.images.div_ceil(T::TERMS), slides[0].output, slides[1].output], CHUNK_POSITIONS);
        let (packing, [images, height, width]) = (weights.packing(convolver, terms), chunks.largest());
        let under = |side: usize, outputs: usize| {
            let slide = &slides[side];
            slide.input.min((outputs - 1) * slide.stride + (slide.taps - 1) * slide.dilation + 1)
        };
        // A depthwise gradient reads both images where they lie.
        let [tangent_room, plane] = match weights.is_lanewise {
            true => [0, 0],
            false => [images * height * width * packing.pitch, spaced(images * under(0, height) * under(1, width))],
        };

        // The channels of a strip must be consecutive, so with several layers no strip spans two groups.
        let (all, blocks) = (weights.panels(convolver), if layers > 1 { weights.groups } else { 1 });
        let (panels, threads) = (all.len() / blocks, convolution.threads(pool));
        let own_planes = if weights.groups > blocks { terms * plane } else { 0 };
        let widest = CACHED_ELEMENTS * 4 / 3 / (packing.elements + tangent_room + own_planes);
        let (strips, slices) = chunks.deal(panels, widest, blocks * layers, threads);
        let widest = panels.div_ceil(strips);
        let tangents_room = (widest * tangent_room).next_multiple_of(LINE);
        let input_room = (widest * own_planes).max(terms * plane);

        let size = weights.groups * weights.lanes * weights.depth * weights.taps;
        // A narrow gradient is rounded only once it is whole.
        let direct = usize::from(T::IS_WIDE || slices == 1);
        let mut partials = reserved((slices - direct) * size);
        partials.resize((slices - direct) * size, 0.0);
        let (further, stage_room) =
            (Matrix::by_rows(partials.as_mut_ptr(), size), usize::from(!T::IS_WIDE) * packing.elements);
        let (zones, bundles) = match weights.is_lanewise {
            true => (slides.map(|slide| slide.output_zones()), Default::default()),
            false => (Default::default(), slides.map(|slide| slide.bundles())),
        };
        for_each_claimed(slices * blocks * strips * layers, threads, pool, &|pieces| {
            with_scratch(widest * packing.elements + (tangents_room + input_room).max(stage_room), |sums| {
                let mut sweep = Sweep {
                    results: Results { sums, rounded: None },
                    is_lanewise: weights.is_lanewise,
                    accumulates: true,
                    ..Sweep::default()
                };
                let tangent = sums.wrapping_add(widest * packing.elements);
                for index in pieces {
                    let (strip, slice) = (index / layers % (blocks * strips), index / (layers * blocks * strips));
                    let strip = &all[strip / strips * panels..][share(panels, 1, strip % strips, strips)];
                    let layer = share(weights.depth, LINE, index % layers, layers);
                    let partial = slice.checked_sub(direct).map(|at| weights.moved_to(further.at(at, 0)));
                    let (input, plane) = (tangent.wrapping_add(tangents_room), if T::IS_WIDE { plane } else { 1 });
                    let piece = Piece { weights, strip, layer, packing, tangent, input, plane };
                    // SAFETY: the caller's promise; the scratch has the room counted above, and pieces have different
                    // results.
                    unsafe {
                        sums.write_bytes(0, strip.len() * packing.elements);
                        let mut chunks = chunks.slice(slice, slices).peekable();
                        while let Some(chunk) = chunks.next() {
                            sweep.expect_nothing();
                            match (chunks.peek(), partial) {
                                (Some(next), _) => self.announce(&piece, next, &mut sweep),
                                (None, Some(partial)) => partial.announce(strip, &piece.layer, &mut sweep),
                                (None, None) => weights.announce(strip, &piece.layer, &mut sweep),
                            }
                            match weights.is_lanewise {
                                true => self.add_lanewise(&piece, &chunk, &zones, &mut sweep),
                                false => self.add(&piece, &chunk, &bundles, &mut sweep),
                            }
                        }
                        for (at, lanes) in strip.iter().enumerate() {
                            let (part, panel) = ((lanes, &piece.layer), (sums.add(at * packing.elements), packing));
                            match partial {
                                Some(partial) => partial.transfer::<false, T>(convolver, part, panel),
                                None => weights.unpack(convolver, part, panel, tangent),
                            }
                        }
                    }
                }
            });
        });
        // SAFETY: the gradient has no gaps, and every piece has ended.
        unsafe { self.add_up(&mut partials, size) };
    }

    /// Completes the gradient from the `partials` of the slices that did not write to it, which each have `size`.
    unsafe fn add_up(&self, partials: &mut [f32], size: usize) {
        let (mut partials, gradient) = (partials.chunks_mut(size), Matrix::by_rows(self.gradient.first, size));
        // SAFETY: the caller's promise.
        let own = gradient.as_sums().map(|sums| unsafe { slice::from_raw_parts_mut(sums.first, size) });
        let Some(whole) = own.or_else(|| partials.next()) else { return };
        for partial in partials {
            whole.iter_mut().zip(partial).for_each(|(whole, part)| *whole += *part);
        }
        if let Some(round) = self.convolver.round {
            // SAFETY: the caller's promise.
            unsafe { round(&Matrix::by_rows(whole.as_mut_ptr(), size), &gradient, [1, 1, size]) };
        }
    }

    /// Has the sweeps of a chunk fetch what the `next` one reads.
    fn announce(&self, piece @ Piece { weights, strip, .. }: &Piece<T>, next: &Chunk, sweep: &mut Sweep) {
        if weights.is_lanewise {
            return;
        }
        let (channels, filters) = (piece.channels(), weights.targets(strip));
        for (from, [images, rows, columns], channels) in
            [(self.input, self.under(next), channels), (self.tangent, next.clone(), filters)]
        {
            let images = images.start * T::TERMS..self.convolution.images.min(images.end * T::TERMS);
            let joined = if from.strides[2] == channels.len() as isize { columns.len().max(1) } else { 1 };
            for (image, row) in images.flat_map(|image| rows.clone().map(move |row| (image, row))) {
                for column in columns.clone().step_by(joined) {
                    sweep.expect(from.at([image, row, column]).wrapping_add(channels.start), joined * channels.len());
                }
            }
        }
    }

    /// The pixels of the input that a chunk of the output meets.
    fn under(&self, [images, rows, columns]: &Chunk) -> Chunk {
        let [down, across] = &self.convolution.slides;
        [images.clone(), down.under(rows), across.under(columns)]
    }

    /// Taps that are over the input at the same positions make one sweep, with a row for each channel of each.
    unsafe fn add(&self, piece: &Piece<T>, chunk: &Chunk, bundles: &[Vec<Bundle>; 2], sweep: &mut Sweep) {
        let (pitch, channels) = (piece.packing.pitch, piece.channels());
        let steps = [if T::IS_WIDE { 1 } else { channels.len() }, piece.plane];
        // SAFETY: as for `run`.
        let input = unsafe { self.copy(self.input, &self.under(chunk), &channels, piece.input, steps) };
        let (room, mut tangent) = (chunk.iter().map(Range::len).product::<usize>() * pitch, input);
        sweep.panels.clear();
        for (at, lanes) in piece.strip.iter().enumerate() {
            let (first, packed) = (piece.weights.target(lanes), piece.tangent.wrapping_add(at * room));
            let width = lanes.width.next_multiple_of(self.convolver.lanes);
            // SAFETY: as for `run`.
            unsafe {
                packed.write_bytes(0, if width > lanes.width { room } else { 0 });
                tangent = self.copy(self.tangent, chunk, &(first..first + lanes.width), packed, [pitch, 1]);
            }
            let source = (piece.weights.source(lanes) + piece.layer.start - channels.start) * piece.plane;
            sweep.panels.push(Panel {
                source,
                target: at * piece.packing.elements,
                width,
                right: packed,
                bias: std::ptr::null(),
            });
        }
        let corner = tangent.offset([0, 1, 2].map(|side| chunk[side].start));
        for down in &bundles[0] {
            for across in &bundles[1] {
                let met = [chunk[0].clone(), overlap(&chunk[1], &down.outputs), overlap(&chunk[2], &across.outputs)];
                if !self.set_runs(&met, [input, tangent], -corner, sweep) {
                    continue;
                }
                for upper in down.taps.clone() {
                    for tap in across.taps.clone() {
                        let Row { source, target } = self.row_of(piece, input, [upper, tap]);
                        let row = |term| Row {
                            source: source.wrapping_add(term * piece.plane),
                            target: target + (term * pitch) as isize,
                        };
                        sweep.rows.extend((0..piece.layer.len()).map(row));
                    }
                }
                // SAFETY: as for `run`, and a bundle has only the positions at which its taps are over the input.
                unsafe { sweep.run(self.convolver) };
            }
        }
    }

    /// A tap has one row only, so the positions that have the same taps make one sweep.
    unsafe fn add_lanewise(&self, piece: &Piece<T>, chunk: &Chunk, zones: &[Vec<Zone>; 2], sweep: &mut Sweep) {
        // Only wide images are ever lanewise.
        let [input, tangent]: [Images; 2] =
            [self.input, self.tangent].map(|it| Images { first: it.first.cast(), strides: it.strides });
        sweep.panels.clear();
        sweep.panels.extend(piece.strip.iter().enumerate().map(|(at, &Lanes { first, width, .. })| Panel {
            source: first,
            target: at * piece.packing.elements,
            width,
            right: tangent.first.wrapping_add(first),
            bias: std::ptr::null(),
        }));
        for down in &zones[0] {
            for across in &zones[1] {
                let met = [chunk[0].clone(), overlap(&chunk[1], &down.steps), overlap(&chunk[2], &across.steps)];
                if self.set_runs(&met, [input, tangent], 0, sweep) {
                    for &(upper, _) in &down.taps {
                        sweep.rows.extend(across.taps.iter().map(|&(tap, _)| self.row_of(piece, input, [upper, tap])));
                    }
                    // SAFETY: as for `run`, and a zone has only the taps that are over the input.
                    unsafe { sweep.run(self.convolver) };
                }
            }
        }
    }

    /// That of a tap's first channel.
    fn row_of(&self, piece: &Piece<T>, input: Images, [upper, tap]: [usize; 2]) -> Row {
        let [down, across] = &self.convolution.slides;
        let shift = down.shift(upper) * input.strides[1] + across.shift(tap) * input.strides[2];
        let target = ((upper * across.taps + tap) * piece.packing.tap) as isize;
        Row { source: input.first.wrapping_offset(shift), target }
    }

    /// Gives the sweep a term for each position, with `shift` added on the right. Returns whether there are any.
    fn set_runs(
        &self,
        [images, rows, columns]: &Chunk,
        [input, tangent]: [Images; 2],
        shift: isize,
        sweep: &mut Sweep,
    ) -> bool {
        let [down, across] = self.convolution.slides.map(|slide| slide.stride);
        if rows.is_empty() || columns.is_empty() {
            return false;
        }
        // The border at the side is one column, which is best walked downwards.
        let (lines, terms, step) = if columns.len() > 1 {
            (rows.clone(), columns.len(), [0, 1])
        } else {
            (rows.start..rows.start + 1, rows.len(), [1, 0])
        };
        let offsets = |image, [row, column]: [usize; 2]| {
            [input.offset([image, row * down, column * across]), tangent.offset([image, row, column])]
        };
        sweep.restart(offsets(0, step));
        for image in images.clone() {
            for row in lines.clone() {
                let [left, right] = offsets(image, [row, columns.start]);
                sweep.add_run([left, right + shift], terms);
            }
        }
        true
    }

    /// Copies some channels of some pixels to `room`, with these steps to the next pixel and the next channel. The
    /// copy takes the original's coordinates.
    unsafe fn copy(
        &self,
        from: Images<T>,
        pixels: &Chunk,
        channels: &Range<usize>,
        room: *mut f32,
        [pitch, step]: [usize; 2],
    ) -> Images {
        let [images, lines, columns] = pixels;
        let mut to = Images::packed(room, [lines.len(), columns.len()], pitch);
        to.first = room.wrapping_offset(-to.offset([images.start, lines.start, columns.start]));
        // Whole rows of an image without gaps are one stretch.
        let joined = if from.strides[1] == columns.len() as isize * from.strides[2] { lines.len().max(1) } else { 1 };
        for image in images.clone() {
            for line in lines.clone().step_by(joined) {
                let (first, count) = (from.at([image * T::TERMS, line, columns.start]), joined * columns.len());
                let source =
                    Matrix { row_stride: from.strides[2], ..Matrix::by_rows(first.wrapping_add(channels.start), 0) };
                let target = Matrix {
                    column_stride: step as isize,
                    ..Matrix::by_rows(to.at([image, line, columns.start]), pitch)
                };
                // SAFETY: the caller gives pixels of the image, and room for them.
                unsafe {
                    let Some(pair) = self.convolver.pair else {
                        (self.convolver.copy)(&source.cast(), &target, [count, channels.len()]);
                        continue;
                    };
                    // Each pixel is a matrix of its channels in this image and the next, if there is one.
                    let source = Matrix {
                        batch_stride: source.row_stride,
                        row_stride: 1,
                        column_stride: from.strides[0],
                        ..source
                    };
                    let target = Matrix { batch_stride: target.row_stride, row_stride: 1, column_stride: 0, ..target };
                    pair(
                        &source,
                        &target,
                        [count, channels.len(), T::TERMS.min(self.convolution.images - image * T::TERMS)],
                    );
                }
            }
        }
        to
    }
}

/// Room for `elements` in an odd number of cache lines, so that consecutive planes use all sets of the cache.
fn spaced(elements: usize) -> usize {
    (elements.div_ceil(LINE) | 1) * LINE
}
