//! A weight cut into panels: for each tap and each term of a layer, a row of the lanes that one register tile computes.

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::scratch::Scratch;

use super::sweep::Sweep;
use super::{Convolution, Convolver, Filters};
use crate::Matrix;

/// The elements in a cache line.
pub(super) const LINE: usize = 16;
/// What a piece of work reuses should stay in the second-level cache.
pub(super) const CACHED_ELEMENTS: usize = 48 << 10;

/// A weight, as a sum over `depth` terms and `taps` taps for each of `lanes` results in each group.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    pub filters: Filters,
    pub groups: usize,
    pub lanes: usize,
    pub depth: usize,
    pub taps: usize,
    /// Whether each lane reads a channel of its own.
    pub is_lanewise: bool,
    /// To the next group, lane and term.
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

impl Weights {
    /// With a lane for each filter.
    pub fn by_filter(convolution: &Convolution, filters: Filters) -> Self {
        let (&Convolution { groups, filters: lanes, channels: depth, .. }, [filter, channel, _]) =
            (convolution, filters.strides);
        let (taps, is_lanewise) = (convolution.taps(), convolution.is_depthwise());
        let (groups, lanes) = if is_lanewise { (1, groups) } else { (groups, lanes) };
        Self { filters, groups, lanes, depth, taps, is_lanewise, strides: [lanes as isize * filter, filter, channel] }
    }

    /// With a lane for each channel.
    pub fn by_channel(convolution: &Convolution, filters: Filters) -> Self {
        let it @ Self { lanes, depth, strides: [group, lane, term], .. } = Self::by_filter(convolution, filters);
        if it.is_lanewise { it } else { Self { lanes: depth, depth: lanes, strides: [group, term, lane], ..it } }
    }

    pub fn panels(&self, convolver: &Convolver) -> Vec<Lanes> {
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
    pub fn packing(&self, convolver: &Convolver, terms: usize) -> Packing {
        let pitch = self.lanes.next_multiple_of(convolver.lanes).min(convolver.width);
        // Taps that are a power of two apart would all fall into one set of the cache.
        let tap = (terms + usize::from(terms.is_multiple_of(LINE))) * pitch;
        Packing { pitch, tap, elements: (self.taps * tap).next_multiple_of(LINE) }
    }

    /// Where a layer of a panel starts in the weight.
    fn corner(&self, lanes: &Lanes, layer: &Range<usize>) -> *mut f32 {
        let [group, lane, term] = self.strides;
        let offset = lanes.group as isize * group + lanes.first as isize * lane + layer.start as isize * term;
        self.filters.first.wrapping_offset(offset)
    }

    /// Has `sweep` fetch a layer of the weight.
    pub fn announce(&self, strip: &[Lanes], layer: &Range<usize>, sweep: &mut Sweep) {
        for lanes in strip {
            let mut sides =
                [(self.strides[1], lanes.width), (self.strides[2], layer.len()), (self.filters.strides[2], self.taps)];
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

    /// Copies a layer of the weight to a panel if `PACKS`, and otherwise back.
    ///
    /// # Safety
    /// The lanes and the layer are within the weight, and `panel` has room as `packing` says.
    pub unsafe fn transfer<const PACKS: bool>(
        &self,
        convolver: &Convolver,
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
