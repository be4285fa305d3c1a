//! Running sums, products and extremes along one dimension.
//!
//! Each line is folded in order by one thread, in the type that eager carries, so the bits are eager's. Lines are taken
//! side by side: as a vector where they are neighbours in memory, and else a few at a time, to hide the latency of a step.

use firesteel_cpu::ThreadPool;
use firesteel_ir::DType;
use firesteel_ir::structured::ScanFold;
use half::{bf16, f16};
use smallvec::SmallVec;

use crate::tiling::{for_each_claimed, share};

/// The most neighbouring lines that are taken at once. What they carry stays in the first-level cache.
const WIDEST: usize = 1024;
/// Threads take neighbouring lines in multiples of this, so that they seldom share a cache line.
const NEIGHBOURS: usize = 16;
/// Fewer neighbours than this are not worth a thread: the processor fetches ahead into what the next thread writes.
const NARROWEST: usize = 256;
const INTERLEAVED: usize = 4;
/// Below this many elements, waking another thread costs more than it saves.
const WORK_OF_A_THREAD: usize = 1 << 14;
const PIECES_OF_A_THREAD: usize = 4;

/// The tensors of a scan. Strides count elements.
pub struct Scan<'a> {
    pub fold: ScanFold,
    pub dtype: DType,
    pub dim: usize,
    pub sizes: &'a [i64],
    pub source: *const u8,
    pub source_strides: &'a [i64],
    pub values: *mut u8,
    /// Of the extremes, laid out as the values are. Null for another fold.
    pub positions: *mut i64,
    pub result_strides: &'a [i64],
}

// SAFETY: it only describes memory, of which each thread writes its own lines.
unsafe impl Sync for Scan<'_> {}

#[derive(Clone, Copy)]
struct Dim {
    length: usize,
    /// In the source and in the results.
    strides: [isize; 2],
}

/// What a line is folded in.
trait Carry: Copy + PartialOrd + Sync {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn log_add_exp(self, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! float_carry {
    ($($type:ty),*) => {$(
        impl Carry for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            fn plus(self, other: Self) -> Self {
                self + other
            }

            fn times(self, other: Self) -> Self {
                self * other
            }

            fn log_add_exp(self, other: Self) -> Self {
                let (low, high) = if self < other { (self, other) } else { (other, self) };
                if low == high && low.is_infinite() { low } else { (low - high).exp().ln_1p() + high }
            }
        }
    )*};
}
float_carry!(f32, f64);

impl Carry for i64 {
    const ZERO: Self = 0;
    const ONE: Self = 1;
    const LOWEST: Self = Self::MIN;
    const HIGHEST: Self = Self::MAX;

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn log_add_exp(self, _: Self) -> Self {
        unreachable!("the type rule admits only floats")
    }
}

impl Scan<'_> {
    /// # Safety
    /// Every element of the tensors is valid, no two of the results' coincide, and nothing else touches those, or writes
    /// to the source, until this returns.
    pub unsafe fn run(&self, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise, for elements of that dtype.
        unsafe {
            match self.dtype {
                DType::Bool | DType::U8 => self.run_as::<u8, i64>(i64::from, |x| x as u8, pool),
                DType::I8 => self.run_as::<i8, i64>(i64::from, |x| x as i8, pool),
                DType::I16 => self.run_as::<i16, i64>(i64::from, |x| x as i16, pool),
                DType::I32 => self.run_as::<i32, i64>(i64::from, |x| x as i32, pool),
                DType::I64 => self.run_as::<i64, i64>(|x| x, |x| x, pool),
                #[cfg(target_arch = "x86_64")]
                DType::F16 if is_x86_feature_detected!("f16c") => {
                    self.run_as(|x| f16c::widen(x), |x| f16c::round(x), pool)
                }
                DType::F16 => self.run_as(f16::to_f32, f16::from_f32, pool),
                DType::BF16 => self.run_as(|x: bf16| f32::from_bits(u32::from(x.to_bits()) << 16), round_to_bf16, pool),
                DType::F32 => self.run_as::<f32, f64>(f64::from, |x| x as f32, pool),
                DType::F64 => self.run_as::<f64, f64>(|x| x, |x| x, pool),
                DType::Foreign { .. } => unreachable!("the type rule admits only native dtypes"),
            }
        }
    }

    unsafe fn run_as<T: Copy, C: Carry>(
        &self,
        widen: impl Fn(T) -> C + Copy + Sync,
        narrow: impl Fn(C) -> T + Copy + Sync,
        pool: &dyn ThreadPool,
    ) {
        // Addresses, as pointers are not `Sync`.
        let [source, values, positions] =
            [self.source.cast_mut(), self.values, self.positions.cast()].map(<*mut u8>::expose_provenance);
        // SAFETY: the caller's promise, as `for_each_element` gives only the offsets of elements.
        let load = move |at: isize| widen(unsafe { *std::ptr::with_exposed_provenance::<T>(source).offset(at) });
        // SAFETY: likewise.
        let store = move |at: isize, x: C| unsafe {
            *std::ptr::with_exposed_provenance_mut::<T>(values).offset(at) = narrow(x);
        };
        let keep = move |carry: &mut C, next: C, to: isize| {
            *carry = next;
            store(to, next);
        };
        let keep_best = move |best: &mut (C, i64), x: C, wins: bool, position: usize, to: isize| {
            *best = if wins || x.is_nan() { (x, position as i64) } else { *best };
            store(to, best.0);
            // SAFETY: likewise.
            unsafe { *std::ptr::with_exposed_provenance_mut::<i64>(positions).offset(to) = best.1 };
        };
        match self.fold {
            ScanFold::Sum => {
                self.for_each_element(C::ZERO, pool, load, move |sum, x, _, to| keep(sum, sum.plus(x), to))
            }
            ScanFold::Prod => {
                self.for_each_element(C::ONE, pool, load, move |all, x, _, to| keep(all, all.times(x), to))
            }
            ScanFold::LogSumExp => {
                self.for_each_element(C::LOWEST, pool, load, move |log, x, _, to| keep(log, log.log_add_exp(x), to))
            }
            ScanFold::Min => self.for_each_element((C::HIGHEST, 0), pool, load, move |best, x, position, to| {
                keep_best(best, x, x <= best.0, position, to)
            }),
            ScanFold::Max => self.for_each_element((C::LOWEST, 0), pool, load, move |best, x, position, to| {
                keep_best(best, x, x >= best.0, position, to)
            }),
        }
    }

    /// Calls `step`, in order along each line, with what the line carries, the element that `load` finds at its offset in
    /// the source, its position in the line, and its offset in the results.
    fn for_each_element<C: Copy + Sync, X>(
        &self,
        start: C,
        pool: &dyn ThreadPool,
        load: impl Fn(isize) -> X + Copy + Sync,
        step: impl Fn(&mut C, X, usize, isize) + Copy + Sync,
    ) {
        let elements = self.sizes.iter().product::<i64>() as usize;
        if elements == 0 {
            return;
        }
        let (along, mut outer) = (self.dim(self.dim), self.other_dims());
        let across = outer.pop().unwrap_or(Dim { length: 1, strides: [0; 2] });
        let are_neighbours = across.strides == [1; 2] && across.length >= NEIGHBOURS;
        let planes: usize = outer.iter().map(|dim| dim.length).product();
        let cost = if self.fold == ScanFold::LogSumExp { 16 } else { 1 };
        let threads = (elements * cost / WORK_OF_A_THREAD).clamp(1, pool.threads());
        // A strip is some lines of one plane.
        let unit = if are_neighbours {
            NEIGHBOURS
        } else if across.length >= INTERLEAVED * threads {
            INTERLEAVED
        } else {
            1
        };
        let most =
            if are_neighbours && cost == 1 { (across.length / NARROWEST).max(1) } else { across.length.div_ceil(unit) };
        let strips = across.length.div_ceil(WIDEST).max(threads.div_ceil(planes)).min(most);
        let threads = threads.min(planes * strips);
        let pieces = (planes * strips).min(PIECES_OF_A_THREAD * threads);
        for_each_claimed(pieces, threads, pool, &|claims| {
            let mut carried = [start; WIDEST];
            for strip in claims.flat_map(|piece| share(planes * strips, 1, piece, pieces)) {
                let lines = share(across.length, unit, strip % strips, strips);
                let (mut plane, mut first) = (strip / strips, across.moved([0; 2], lines.start));
                for dim in outer.iter().rev() {
                    (plane, first) = (plane / dim.length, dim.moved(first, plane % dim.length));
                }
                if are_neighbours {
                    carried[..lines.len()].fill(start);
                    neighbours(&mut carried[..lines.len()], first, along, load, step);
                    continue;
                }
                let whole = lines.len() / INTERLEAVED * INTERLEAVED;
                for line in (0..whole).step_by(INTERLEAVED) {
                    interleaved([start; INTERLEAVED], across.moved(first, line), across, along, load, step);
                }
                for line in whole..lines.len() {
                    let first = across.moved(first, line);
                    match along.strides {
                        // Constant strides spare the loop two counters.
                        [1, 1] => interleaved([start], first, across, Dim { strides: [1, 1], ..along }, load, step),
                        _ => interleaved([start], first, across, along, load, step),
                    }
                }
            }
        });
    }

    fn dim(&self, dim: usize) -> Dim {
        let strides = [self.source_strides[dim], self.result_strides[dim]].map(|stride| stride as isize);
        Dim { length: self.sizes[dim] as usize, strides }
    }

    /// The dimensions that count lines, with those joined that memory walks as one.
    fn other_dims(&self) -> SmallVec<[Dim; 6]> {
        let mut dims = SmallVec::<[Dim; 6]>::new();
        for dim in (0..self.sizes.len()).filter(|&dim| dim != self.dim && self.sizes[dim] != 1).map(|dim| self.dim(dim))
        {
            match dims.last_mut() {
                Some(outer) if outer.strides == dim.moved([0; 2], dim.length) => {
                    *outer = Dim { length: outer.length * dim.length, ..dim };
                }
                _ => dims.push(dim),
            }
        }
        dims
    }
}

impl Dim {
    fn moved(&self, offsets: [isize; 2], by: usize) -> [isize; 2] {
        [offsets[0] + by as isize * self.strides[0], offsets[1] + by as isize * self.strides[1]]
    }
}

#[inline(never)]
fn neighbours<C, X>(
    carried: &mut [C],
    first: [isize; 2],
    along: Dim,
    load: impl Fn(isize) -> X,
    step: impl Fn(&mut C, X, usize, isize),
) {
    for position in 0..along.length {
        let [from, to] = along.moved(first, position);
        for (line, carry) in carried.iter_mut().enumerate() {
            step(carry, load(from + line as isize), position, to + line as isize);
        }
    }
}

#[inline(always)]
fn interleaved<C, X, const LINES: usize>(
    mut carried: [C; LINES],
    first: [isize; 2],
    across: Dim,
    along: Dim,
    load: impl Fn(isize) -> X,
    step: impl Fn(&mut C, X, usize, isize),
) {
    for position in 0..along.length {
        let offsets = |line| across.moved(along.moved(first, position), line);
        // A load would wait for an earlier store that is a whole number of pages away, as the next line often is.
        let elements: [X; LINES] = std::array::from_fn(|line| load(offsets(line)[0]));
        for (line, (carry, x)) in carried.iter_mut().zip(elements).enumerate() {
            step(carry, x, position, offsets(line)[1]);
        }
    }
}

/// To the nearest, and to even on a tie, without the branches that would keep a loop from being vectorized.
fn round_to_bf16(x: f32) -> bf16 {
    let rounded = x.to_bits().wrapping_add(0x7fff + (x.to_bits() >> 16 & 1)) >> 16;
    if x.is_nan() { bf16::NAN } else { bf16::from_bits(rounded as u16) }
}

/// The processor's conversions. Those of `half` ask for them at each element, behind a call. Intrinsics would be calls
/// too, unless every loop that takes them were compiled a second time.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::asm;

    use half::f16;

    /// # Safety
    /// The processor has F16C.
    #[inline(always)]
    pub unsafe fn widen(x: f16) -> f32 {
        let mut lanes = f32::from_bits(x.to_bits().into());
        // SAFETY: the caller's promise.
        unsafe { asm!("vcvtph2ps {0}, {0}", inout(xmm_reg) lanes, options(pure, nomem, nostack)) };
        lanes
    }

    /// # Safety
    /// The processor has F16C.
    #[inline(always)]
    pub unsafe fn round(mut x: f32) -> f16 {
        // SAFETY: the caller's promise. The 0 rounds to the nearest, and to even on a tie.
        unsafe { asm!("vcvtps2ph {0}, {0}, 0", inout(xmm_reg) x, options(pure, nomem, nostack)) };
        f16::from_bits(x.to_bits() as u16)
    }
}
