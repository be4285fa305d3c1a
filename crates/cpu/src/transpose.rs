//! Loads that run across memory, made consecutive by transposing them a tile at a time.
//!
//! A load that leaps along a kernel's last axis but is contiguous along another would use one element of each cache
//! line that it touches. [`Tiling`] rewrites the kernel to load from small arrays instead, and [`Tiled`] fills those
//! before it runs each tile.

use firesteel_ir::kernel::{Address, Axis, Fault, Int, Kernel, Op, Write};
use smallvec::SmallVec;

use crate::task::{Body, Granule, Span, Task, slot};

/// The side of a tile. A multiple of any body's granule, so tiles are cut where tasks may be.
const SIDE: usize = 64;
/// Along a shorter axis, tiles are too thin to repay the copy.
const MIN_EXTENT: i64 = 16;

/// A load that is served from a tile.
struct Source {
    buffer: usize,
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
        task.buffers[self.buffer].wrapping_offset(first as isize * self.bytes as isize)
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
        let contiguous_axis = |op: &Op| {
            let Op::Load { address: address @ Address { indirect: None, .. }, mask: None } = op else { return None };
            let &(axis, _) =
                address.strides.iter().find(|&&(axis, stride)| stride == Int::Const(1) && is_long(axis))?;
            let is_stored = || kernel.stores().any(|(store, _)| store.buffer == address.buffer);
            (is_long(along) && address.stride(along).hint() >= MIN_EXTENT && !is_stored()).then_some(axis)
        };
        let across = kernel.insts.values().find_map(|inst| contiguous_axis(&inst.op))?;

        let (mut tiled, mut sources) = (kernel.clone(), Vec::new());
        for inst in tiled.insts.values_mut().filter(|inst| contiguous_axis(&inst.op) == Some(across)) {
            let Op::Load { address, .. } = &mut inst.op else { continue };
            sources.push(Source {
                buffer: address.buffer,
                bytes: inst.dtype.bytes(),
                offset: address.offset,
                strides: address.strides.iter().map(|&(axis, stride)| (slot(kernel, axis), stride)).collect(),
                leap: address.stride(along),
            });
            let strides = vec![(across, Int::Const(SIDE as i64)), (along, Int::Const(1))];
            *address = Address { buffer: tiled.buffers.len(), offset: Int::Const(0), strides, indirect: None };
            tiled.buffers.push(inst.dtype);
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
                let from = source.corner(task, &spans);
                let (leap, sides) =
                    (source.leap.value(task.params) as isize, (spans[*along].len(), spans[*across].len()));
                // SAFETY: the original kernel loads all these elements, and scratch memory has room for the tile.
                unsafe {
                    match source.bytes {
                        1 => transpose(from, leap, scratch, sides),
                        2 => transpose::<u16>(from.cast(), leap, scratch.cast(), sides),
                        4 => transpose_words(
                            [from, source.corner(task, &next)].map(<*mut u8>::cast),
                            leap,
                            scratch.cast(),
                            sides,
                        ),
                        _ => transpose::<u64>(from.cast(), leap, scratch.cast(), sides),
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

/// Copies `lines` runs of `length` elements, `leap` apart, to the columns of a tile.
///
/// # Safety
/// All those elements may be read, and `tile` has `length` rows of [`SIDE`] elements.
unsafe fn transpose<T: Copy>(from: *const T, leap: isize, tile: *mut T, (lines, length): (usize, usize)) {
    for line in 0..lines {
        for at in 0..length {
            // SAFETY: the caller's promise.
            unsafe { tile.add(at * SIDE + line).write(from.offset(line as isize * leap + at as isize).read()) };
        }
    }
}

/// Fetches the `next` tile meanwhile: the runs are too short for the processor to foresee.
///
/// # Safety
/// As for [`transpose`].
unsafe fn transpose_words([from, next]: [*mut f32; 2], leap: isize, tile: *mut f32, (lines, length): (usize, usize)) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise; every x86-64 processor has these instructions.
    let done = unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_prefetch, _mm_storeu_ps};
        let done = (lines / 4 * 4, length / 4 * 4);
        for line in (0..done.0).step_by(4) {
            for at in (0..done.1).step_by(4) {
                let source = from.wrapping_offset(line as isize * leap + at as isize);
                let ahead = next.wrapping_offset((line + at / 4 % 4) as isize * leap + (at / 16 * 16) as isize);
                _mm_prefetch::<_MM_HINT_T1>(ahead.cast());
                let (mut a, mut b) = (_mm_loadu_ps(source), _mm_loadu_ps(source.wrapping_offset(leap)));
                let mut c = _mm_loadu_ps(source.wrapping_offset(2 * leap));
                let mut d = _mm_loadu_ps(source.wrapping_offset(3 * leap));
                _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
                let target = tile.wrapping_add(at * SIDE + line);
                _mm_storeu_ps(target, a);
                _mm_storeu_ps(target.wrapping_add(SIDE), b);
                _mm_storeu_ps(target.wrapping_add(2 * SIDE), c);
                _mm_storeu_ps(target.wrapping_add(3 * SIDE), d);
            }
        }
        done
    };
    #[cfg(not(target_arch = "x86_64"))]
    let (done, _) = ((0, 0), next);
    let (from, tile) = (from.cast::<u32>(), tile.cast::<u32>());
    // SAFETY: these are the two strips that remain.
    unsafe {
        transpose(from.wrapping_add(done.1), leap, tile.add(done.1 * SIDE), (done.0, length - done.1));
        transpose(from.wrapping_offset(done.0 as isize * leap), leap, tile.add(done.0), (lines - done.0, length));
    }
}
