//! A weight cut into panels: for each tap and each term of a layer, a row of the lanes that one register tile computes.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::scratch::Scratch;

use super::sweep::Sweep;
use super::{Channel, Convolution, Convolver, Filters};
use crate::Matrix;

/// The elements in a cache line.
pub(super) const LINE: usize = 16;
/// What a piece of work reuses should stay in the second-level cache.
pub(super) const CACHED_ELEMENTS: usize = 48 << 10;

/// A weight, as a sum over `depth` terms and `taps` taps for each of `lanes` results in each group.
#[derive(Clone, Copy)]
pub(super) struct Weights<T> {
    pub filters: Filters<T>,
    pub groups: usize,
    pub lanes: usize,
    pub depth: usize,
    /// How many elements of the weight a term is made of, and how many there are along the depth.
    joined: usize,
    elements: usize,
    pub taps: usize,
    /// Whether each lane reads a channel of its own.
    pub is_lanewise: bool,
    /// To the next group, lane and element along the depth.
    strides: [isize; 3],
}

/// The lanes of one panel.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    pub group: usize,
    pub first: usize,
    pub width: usize,
}

/// How a panel lies in memory.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    /// The elements from one row to the next, from one tap to the next, and in all.
    pub pitch: usize,
    pub tap: usize,
    pub elements: usize,
}

impl<T: Channel> Weights<T> {
    /// With a lane for each filter, and a term for each element: the form of a gradient.
    pub fn unjoined(convolution: &Convolution, filters: Filters<T>) -> Self {
        let (&Convolution { groups, filters: lanes, channels: depth, .. }, [filter, channel, _]) =
            (convolution, filters.strides);
        let (taps, is_lanewise) = (convolution.taps(), convolution.is_depthwise());
        assert!(T::IS_WIDE || !is_lanewise, "a lanewise sum has no pairs of terms");
        let (groups, lanes) = if is_lanewise { (1, groups) } else { (groups, lanes) };
        let strides = [lanes as isize * filter, filter, channel];
        Self { filters, groups, lanes, depth, joined: 1, elements: depth, taps, is_lanewise, strides }
    }

    /// With a lane for each filter.
    pub fn by_filter(convolution: &Convolution, filters: Filters<T>) -> Self {
        Self::unjoined(convolution, filters).joined()
    }

    /// With a lane for each channel.
    pub fn by_channel(convolution: &Convolution, filters: Filters<T>) -> Self {
        let it @ Self { lanes, depth, strides: [group, lane, term], .. } = Self::unjoined(convolution, filters);
        if it.is_lanewise {
            it
        } else {
            Self { lanes: depth, depth: lanes, strides: [group, term, lane], ..it }.joined()
        }
    }

    fn joined(self) -> Self {
        Self { depth: self.depth.div_ceil(T::TERMS), joined: T::TERMS, elements: self.depth, ..self }
    }

    /// The same sizes and strides, for float32 elements elsewhere.
    pub fn moved_to(&self, first: *mut f32) -> Weights<f32> {
        let &Self { filters, groups, lanes, depth, joined, elements, taps, is_lanewise, strides } = self;
        let filters = Filters { first, strides: filters.strides };
        Weights { filters, groups, lanes, depth, joined, elements, taps, is_lanewise, strides }
    }

    pub fn panels(&self, convolver: &Convolver<T>) -> Vec<Lanes> {
        let mut panels = Vec::new();
        for group in 0..self.groups {
            let mut first = 0;
            while first < self.lanes {
                let rest = (self.lanes - first).min(convolver.width);
                let width =
                    if self.is_lanewise && rest > convolver.lanes { rest - rest % convolver.lanes } else { rest };
                panels.push(Lanes { group, first, width });
                first += width;
            }
        }
        panels
    }

    /// The first channel of the results of a panel.
    pub fn target(&self, lanes: &Lanes) -> usize {
        lanes.group * self.lanes + lanes.first
    }

    /// The channels of the results of consecutive panels.
    pub fn targets(&self, strip: &[Lanes]) -> Range<usize> {
        let first = self.target(&strip[0]);
        first..first + strip.iter().map(|lanes| lanes.width).sum::<usize>()
    }

    /// The first channel that a panel's sums read.
    pub fn source(&self, lanes: &Lanes) -> usize {
        if self.is_lanewise { lanes.first } else { lanes.group * self.depth }
    }

    /// For layers of up to `terms`.
    pub fn packing(&self, convolver: &Convolver<T>, terms: usize) -> Packing {
        let pitch = self.lanes.next_multiple_of(convolver.lanes).min(convolver.width);
        // Taps that are a power of two apart would all fall into one set of the cache.
        let tap = (terms + usize::from(terms.is_multiple_of(LINE))) * pitch;
        Packing { pitch, tap, elements: (self.taps * tap).next_multiple_of(LINE) }
    }

    /// Where a layer of a panel starts in the weight.
    fn corner(&self, lanes: &Lanes, layer: &Range<usize>) -> *mut T {
        let [group, lane, term] = self.strides;
        let offset =
            lanes.group as isize * group + lanes.first as isize * lane + (layer.start * self.joined) as isize * term;
        self.filters.first.wrapping_offset(offset)
    }

    fn elements_of(&self, layer: &Range<usize>) -> usize {
        self.elements.min(layer.end * self.joined) - layer.start * self.joined
    }

    /// Has `sweep` fetch a layer of the weight.
    pub fn announce(&self, strip: &[Lanes], layer: &Range<usize>, sweep: &mut Sweep) {
        for lanes in strip {
            let mut sides = [
                (self.strides[1], lanes.width),
                (self.strides[2], self.elements_of(layer)),
                (self.filters.strides[2], self.taps),
            ];
            sides.sort_unstable();
            // The innermost sides make one stretch, for as long as they leave no gap.
            let mut length = 1;
            for (stride, count) in &mut sides {
                if *stride == length as isize {
                    length *= std::mem::replace(count, 1);
                }
            }
            let (corner, [_, (inner, across), (outer, down)]) = (self.corner(lanes, layer), sides);
            for offset in
                (0..down as isize).flat_map(|row| (0..across as isize).map(move |at| row * outer + at * inner))
            {
                sweep.expect(corner.wrapping_offset(offset), length);
            }
        }
    }

    /// Copies a layer of the weight to a panel.
    ///
    /// # Safety
    /// As for [`Weights::transfer`]. Unless `T` is wide, `stage` has as much room as the panel.
    pub unsafe fn pack(
        &self,
        convolver: &Convolver<T>,
        part: (&Lanes, &Range<usize>),
        panel: (*mut f32, Packing),
        stage: *mut f32,
    ) {
        // SAFETY: the caller's promise, and the stage holds the layer.
        unsafe {
            let Some(pair) = convolver.pair else {
                return self.moved_to(self.filters.first.cast()).transfer::<true, T>(convolver, part, panel);
            };
            let staged = self.staged(part, stage);
            pair(&staged.stored, &staged.lanes, staged.sides);
            staged.weights.transfer::<true, T>(
                convolver,
                (&Lanes { group: 0, first: 0, ..*part.0 }, &(0..part.1.len())),
                panel,
            );
        }
    }

    /// Copies a panel of sums to a layer of the weight.
    ///
    /// # Safety
    /// As for [`Self::pack`].
    pub unsafe fn unpack(
        &self,
        convolver: &Convolver<T>,
        part: (&Lanes, &Range<usize>),
        panel: (*mut f32, Packing),
        stage: *mut f32,
    ) {
        // SAFETY: the caller's promise, and the stage holds the layer.
        unsafe {
            let Some(round) = convolver.round else {
                return self.moved_to(self.filters.first.cast()).transfer::<false, T>(convolver, part, panel);
            };
            let Staged { weights, stored, lanes, sides: sides @ [count, rows, columns] } = self.staged(part, stage);
            weights.transfer::<false, T>(
                convolver,
                (&Lanes { group: 0, first: 0, ..*part.0 }, &(0..part.1.len())),
                panel,
            );
            match lanes.column_stride {
                1 => round(&lanes, &stored, sides),
                _ => round(&lanes.transposed(), &stored.transposed(), [count, columns, rows]),
            }
        }
    }

    /// Lays a layer of a panel out in `stage`, in the weight's own order, so that converting it goes by whole vectors.
    fn staged(&self, (lanes, layer): (&Lanes, &Range<usize>), stage: *mut f32) -> Staged<T> {
        let (by_lane, by_tap) = ((self.strides[1], lanes.width), (self.filters.strides[2], self.taps));
        let taps_are_inner = self.taps > 1 && by_tap.0 < by_lane.0;
        let ((step, rows), (leap, count)) = if taps_are_inner { (by_tap, by_lane) } else { (by_lane, by_tap) };
        let (term, terms, is_one_run) = (self.strides[2], layer.len(), leap == step * rows as isize);
        let [outer, inner, across] = match (term, is_one_run) {
            (1, _) => [rows * terms, terms, 1],
            (_, true) => [rows, 1, count * rows],
            (_, false) => [rows * terms, 1, rows],
        }
        .map(|stride| stride as isize);
        let [lane, tap] = if taps_are_inner { [outer, inner] } else { [inner, outer] };
        let filters = Filters { first: stage, strides: [lane, across, tap] };
        let [count, rows] = if is_one_run { [1, count * rows] } else { [count, rows] };
        Staged {
            weights: Weights { filters, joined: 1, strides: [0, lane, across], ..self.moved_to(stage) },
            stored: Matrix {
                first: self.corner(lanes, layer),
                batch_stride: leap,
                row_stride: step,
                column_stride: term,
            },
            lanes: Matrix { first: stage, batch_stride: outer, row_stride: inner, column_stride: across },
            sides: [count, rows, self.elements_of(layer)],
        }
    }
}

/// A layer of a panel on its way between a narrow weight and the panel.
struct Staged<T> {
    weights: Weights<f32>,
    /// The same elements in the weight and in the stage, with the depth as columns, and the sides of the former.
    stored: Matrix<T>,
    lanes: Matrix<f32>,
    sides: [usize; 3],
}

impl Weights<f32> {
    /// Copies a layer of the weight to a panel if `PACKS`, and otherwise back.
    ///
    /// # Safety
    /// The lanes and the layer are within the weight, and `panel` has room as `packing` says.
    pub unsafe fn transfer<const PACKS: bool, T: Channel>(
        &self,
        convolver: &Convolver<T>,
        (lanes, layer): (&Lanes, &Range<usize>),
        (panel, packing): (*mut f32, Packing),
    ) {
        /// Room for the rows of a few terms, which the first-level cache holds.
        const STAGE: usize = 2048;
        let ([_, lane, term], tap, pitch) = (self.strides, self.filters.strides[2], packing.pitch);
        let corner = self.corner(lanes, layer);
        let weight = |start: isize, row_stride| Matrix {
            first: corner.wrapping_offset(start),
            batch_stride: 0,
            row_stride,
            column_stride: lane,
        };
        let packed = |start: usize, row_stride| Matrix::by_rows(panel.wrapping_add(start), row_stride);
        // SAFETY: the caller's promise, and each matrix below is a part of the layer, of the panel or of the stage.
        let exchange = |outer: Matrix<f32>, inner: Matrix<f32>, rows| unsafe {
            let (from, to) = if PACKS { (outer, inner) } else { (inner, outer) };
            (convolver.copy)(&from, &to, [rows, lanes.width]);
        };
        if PACKS && !lanes.width.is_multiple_of(convolver.lanes) {
            // SAFETY: the panel has this many. Its idle lanes must not hold numbers that are slow to multiply.
            unsafe { panel.write_bytes(0, packing.elements) };
        }
        let staged = (STAGE / (self.taps * pitch)).min(8);
        if self.taps == 1 || tap != 1 {
            (0..self.taps)
                .for_each(|at| exchange(weight(at as isize * tap, term), packed(at * packing.tap, pitch), layer.len()));
        } else if term != self.taps as isize || layer.len() == 1 || staged == 0 {
            for at in 0..layer.len() {
                exchange(weight(at as isize * term, 1), packed(at * pitch, packing.tap), self.taps);
            }
        } else {
            // Each lane's terms and taps are one stretch of memory, which is best transposed as a whole.
            let mut room = std::mem::MaybeUninit::<[f32; STAGE]>::uninit();
            let stage = room.as_mut_ptr().cast::<f32>();
            for start in (0..layer.len()).step_by(staged) {
                let terms = staged.min(layer.len() - start);
                let whole =
                    || exchange(weight(start as isize * term, 1), Matrix::by_rows(stage, pitch), terms * self.taps);
                if PACKS {
                    whole();
                }
                for at in 0..self.taps {
                    let own = Matrix::by_rows(stage.wrapping_add(at * pitch), self.taps * pitch);
                    exchange(own, packed(at * packing.tap + start * pitch, pitch), terms);
                }
                if !PACKS {
                    whole();
                }
            }
        }
    }
}

/// Lends this thread's memory, aligned to a cache line.
pub(super) fn with_scratch(elements: usize, work: impl FnOnce(*mut f32)) {
    thread_local!(static KEPT: Cell<Scratch> = Cell::default());
    Scratch::lend(&KEPT, elements, work);
}
