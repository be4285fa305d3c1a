//! Loads that run across memory, made consecutive by transposing them a tile at a time.
//!
//! A load that leaps along a kernel's last axis but is contiguous along another would use one element of each cache
//! line that it touches. [`Tiling`] rewrites the kernel to load from small arrays instead, and [`Tiled`] fills those
//! before it runs each tile.

use firesteel_ir::kernel::{Address, Axis, Fault, Int, Kernel, Op, Reg, Write};
use smallvec::SmallVec;

use crate::neighbours::paired_loads;
use crate::task::{Body, Granule, Span, Task, slot};

/// The side of a tile. A multiple of any body's granule, so tiles are cut where tasks may be.
const SIDE: usize = 64;
/// Along a shorter axis, tiles are too thin to repay the copy.
const MIN_EXTENT: i64 = 16;

/// A load that is served from a tile, or two that take neighbours.
#[derive(PartialEq)]
struct Source {
    buffer: usize,
    /// Of one of the buffer's elements, and of what a tile holds for each point.
    element_bytes: usize,
    bytes: usize,
    offset: Int,
    /// By slot.
    strides: Vec<(usize, Int)>,
    leap: Int,
}

impl Source {
    /// Its first element for a tile.
    fn corner(&self, task: &Task<'_>, tile: &[Span]) -> *mut u8 {
        let terms = self.strides.iter().map(|(slot, stride)| tile[*slot].start * stride.value(task.params));
        let first = self.offset.value(task.params) + terms.sum::<i64>();
        task.buffers[self.buffer].wrapping_offset(first as isize * self.element_bytes as isize)
    }
}

pub(crate) struct Tiling {
    /// The slots of the last axis, and of that along which the sources are contiguous.
    along: usize,
    across: usize,
    /// How many buffers the original kernel has. The tiles follow them.
    buffers: usize,
    sources: Vec<Source>,
}

impl Tiling {
    /// The rewritten kernel, if it gains from tiles.
    pub fn of(kernel: &Kernel) -> Option<(Self, Kernel)> {
        // Tiles change the order of points, and the shape of a box.
        if kernel.reduces_rows() || kernel.stores().any(|(_, write)| write != Write::Assign) {
            return None;
        }
        let along = Axis::Inner { space: 0, axis: kernel.spaces[0].len().checked_sub(1)? };
        let is_long = |axis| kernel.extent(axis).hint() >= MIN_EXTENT;
        let pairs = paired_loads(kernel);
        // The axis along which a load is contiguous, and how many elements each point has there.
        let contiguous_axis = |reg: Reg| {
            let Op::Load { address: address @ Address { indirect: None, .. }, mask: None } = &kernel.insts[reg].op
            else {
                return None;
            };
            let along_with = |width: i64| {
                address.strides.iter().find(|&&(axis, stride)| stride == Int::Const(width) && is_long(axis))
            };
            let &(axis, width) = along_with(1).or_else(|| along_with(2).filter(|_| pairs[reg].is_some()))?;
            let is_stored = || kernel.stores().any(|(store, _)| store.buffer == address.buffer);
            (is_long(along) && address.stride(along).hint() >= MIN_EXTENT && !is_stored())
                .then_some((axis, width.hint()))
        };
        let (across, _) = kernel.insts.keys().find_map(contiguous_axis)?;

        let (mut tiled, mut sources) = (kernel.clone(), Vec::new());
        for (reg, inst) in &mut tiled.insts {
            let Some((_, width)) = contiguous_axis(reg).filter(|&(axis, _)| axis == across) else { continue };
            let Op::Load { address, .. } = &mut inst.op else { continue };
            let within = i64::from(width == 2 && pairs[reg] == Some(true));
            let source = Source {
                buffer: address.buffer,
                element_bytes: inst.dtype.bytes(),
                bytes: inst.dtype.bytes() * width as usize,
                offset: address.shifted(-within).map_or(address.offset, |first| first.offset),
                strides: address.strides.iter().map(|&(axis, stride)| (slot(kernel, axis), stride)).collect(),
                leap: address.stride(along),
            };
            let tile = sources.iter().position(|known| *known == source).unwrap_or_else(|| {
                sources.push(source);
                tiled.buffers.push(inst.dtype);
                sources.len() - 1
            });
            let strides = vec![(across, Int::Const(width * SIDE as i64)), (along, Int::Const(width))];
            *address =
                Address { buffer: kernel.buffers.len() + tile, offset: Int::Const(within), strides, indirect: None };
        }
        let (along, across) = (slot(kernel, along), slot(kernel, across));
        Some((Self { along, across, buffers: kernel.buffers.len(), sources }, tiled))
    }

    pub fn granules(&self) -> [Granule; 2] {
        [self.along, self.across].map(|slot| Granule { slot, length: SIDE })
    }

    fn bytes(&self) -> usize {
        self.sources.iter().map(|source| SIDE * SIDE * source.bytes).sum()
    }
}

/// Runs the body of a rewritten kernel as that of the original.
pub(crate) struct Tiled {
    pub tiling: Tiling,
    pub body: Box<dyn Body>,
}

impl Body for Tiled {
    fn scratch_bytes(&self, whole: &[Span]) -> usize {
        self.tiling.bytes() + self.body.scratch_bytes(whole)
    }

    unsafe fn run(&self, task: &Task<'_>) -> Result<(), Fault> {
        let Tiling { along, across, buffers, sources } = &self.tiling;
        let step = |slot: usize| if slot == *along || slot == *across { SIDE as i64 } else { 1 };
        let piece = |slot: usize, start: i64| Span { start, end: (start + step(slot)).min(task.spans[slot].end) };
        let mut spans: SmallVec<[Span; 8]> =
            task.spans.iter().enumerate().map(|(slot, s)| piece(slot, s.start)).collect();
        let mut pointers: SmallVec<[*mut u8; 16]> = SmallVec::new();
        loop {
            pointers.clear();
            pointers.extend_from_slice(&task.buffers[..*buffers]);
            let mut scratch = task.scratch;
            let moving = (0..spans.len()).rfind(|&slot| spans[slot].end < task.spans[slot].end);
            let mut next = spans.clone();
            if let Some(slot) = moving {
                next[slot] = piece(slot, spans[slot].end);
                (slot + 1..spans.len()).for_each(|slot| next[slot] = piece(slot, task.spans[slot].start));
            }
            for source in sources {
                let [from, ahead] = [&spans, &next].map(|tile| source.corner(task, tile).cast_const());
                let leap = source.leap.value(task.params) as isize * source.element_bytes as isize;
                let runs = Runs { from, ahead, leap, count: spans[*along].len(), length: spans[*across].len() };
                // SAFETY: the original kernel loads all these elements, and scratch memory has room for the tile.
                unsafe {
                    match source.bytes {
                        1 => runs.transpose::<1, 16>(scratch),
                        2 => runs.transpose::<2, 8>(scratch),
                        4 => runs.transpose::<4, 4>(scratch),
                        8 => runs.transpose::<8, 2>(scratch),
                        _ => runs.transpose::<16, 1>(scratch),
                    }
                }
                // The kernel adds whole positions to the pointer, not those within the tile.
                let corner = spans[*across].start as usize * SIDE + spans[*along].start as usize;
                pointers.push(scratch.wrapping_sub(corner * source.bytes));
                scratch = scratch.wrapping_add(SIDE * SIDE * source.bytes);
            }
            // SAFETY: the tile is a box within the task's, and its loads are served.
            unsafe { self.body.run(&Task { buffers: &pointers, spans: &spans, scratch, ..*task }) }?;

            if moving.is_none() {
                return Ok(());
            }
            spans = next;
        }
    }
}

/// `count` runs of `length` elements, `leap` bytes apart.
struct Runs {
    from: *const u8,
    /// Those of the next tile, which are fetched meanwhile: runs are too short for the processor to foresee.
    ahead: *const u8,
    leap: isize,
    count: usize,
    length: usize,
}

impl Runs {
    /// Copies them to the columns of a tile, in squares whose side `N` fills 16 bytes.
    ///
    /// # Safety
    /// All their elements may be read, and `tile` has `length` rows of [`SIDE`] elements.
    unsafe fn transpose<const BYTES: usize, const N: usize>(&self, tile: *mut u8) {
        let offset = |run: usize, at: usize| run as isize * self.leap + (at * BYTES) as isize;
        let target = |run: usize, at: usize| tile.wrapping_add((at * SIDE + run) * BYTES);
        // Wide elements go four runs at a time, or the tile's lines would leave the cache before they are full.
        let band = N.max(4);
        let (runs, length) =
            if cfg!(target_arch = "x86_64") { (self.count / band * band, self.length / N * N) } else { (0, 0) };
        #[cfg(target_arch = "x86_64")]
        for first in (0..runs).step_by(band) {
            for at in (0..length).step_by(N) {
                // Four squares share each line of the cache, so each asks for a quarter of the next tile's.
                for quarter in 0..band / 4 {
                    let line = offset(first + 4 * quarter + at / N % 4, at / (4 * N) * 4 * N);
                    squares::prefetch(self.ahead.wrapping_offset(line));
                }
                for square in 0..band / N {
                    let run = first + square * N;
                    let from = self.from.wrapping_offset(offset(run, at));
                    // SAFETY: the caller's promise.
                    unsafe { squares::transpose::<N>(from, self.leap, target(run, at), SIDE * BYTES) };
                }
            }
        }
        for run in 0..self.count {
            for at in if run < runs { length } else { 0 }..self.length {
                // SAFETY: the caller's promise, for the two strips that remain.
                unsafe {
                    target(run, at)
                        .cast::<[u8; BYTES]>()
                        .write(self.from.offset(offset(run, at)).cast::<[u8; BYTES]>().read())
                };
            }
        }
    }
}

/// On SSE2, which every x86-64 processor has.
#[cfg(target_arch = "x86_64")]
mod squares {
    use std::arch::x86_64::*;

    #[inline(always)]
    pub fn prefetch(address: *const u8) {
        // SAFETY: a hint is harmless at any address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    /// Transposes `N` rows of `N` elements, by interleaving the upper rows with the lower ones until they are columns.
    ///
    /// # Safety
    /// Each row has 16 bytes, which may be read or written. They lie the given numbers of bytes apart.
    #[inline(always)]
    pub unsafe fn transpose<const N: usize>(from: *const u8, leap: isize, to: *mut u8, pitch: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let mut rows = [_mm_setzero_si128(); N];
            for (row, vector) in rows.iter_mut().enumerate() {
                *vector = _mm_loadu_si128(from.wrapping_offset(row as isize * leap).cast());
            }
            for _ in 0..N.ilog2() {
                let before = rows;
                for row in 0..N / 2 {
                    let (a, b) = (before[row], before[row + N / 2]);
                    (rows[2 * row], rows[2 * row + 1]) = match N {
                        16 => (_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)),
                        8 => (_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)),
                        4 => (_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)),
                        _ => (_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)),
                    };
                }
            }
            for (row, vector) in rows.into_iter().enumerate() {
                _mm_storeu_si128(to.wrapping_add(row * pitch).cast(), vector);
            }
        }
    }
}
