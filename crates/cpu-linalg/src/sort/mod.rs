//! Sorts each line of a tensor, or picks its first elements in order, with eager's order among equal ones.
//!
//! An element becomes a *word*: a key that compares as an unsigned integer, above the element's position. Words are
//! distinct, and their order is that of a stable sort. Eager's other algorithms are in [`unstable`].

mod unstable;

use firesteel_cpu::scratch::reserved;
use firesteel_cpu::{Isa, ThreadPool};
use firesteel_ir::DType;
use firesteel_ir::structured::{Sort, SortKind};

use crate::tiling::{for_each_claimed, share};
use crate::vectorized::vectorized;

/// Below this many elements, waking another thread costs more than it saves.
const WORK_OF_A_THREAD: usize = 1 << 12;
const PIECES_OF_A_THREAD: usize = 4;
/// From this length on, a pass for each byte of the keys beats comparing them.
const SHORTEST_RADIX_SORT: usize = 192;
/// Up to this many are picked by a pass each, which has no branch to mispredict.
const MOST_PASSES: usize = 17;
/// So many elements are tested against the top of a heap at once.
const BLOCK: usize = 32;
/// Eager's `topk` keeps a heap if a line is this many times longer than its result.
const HEAP_RATIO: usize = 64;
/// From this length on, eager sorts a vector of integers upwards by radix, which is stable.
const SHORTEST_RADIX_SORT_IN_EAGER: i64 = 1 << 15;

/// The tensors of a sort. Strides count elements.
pub struct Sorting<'a> {
    pub sort: Sort,
    pub dtype: DType,
    pub isa: Isa,
    /// Of the source.
    pub sizes: &'a [i64],
    /// The length of the results' lines.
    pub kept: usize,
    pub source: *const u8,
    pub values: *mut u8,
    pub positions: *mut i64,
    /// Of the source, the values and the positions.
    pub strides: [&'a [i64]; 3],
}

// SAFETY: it only describes memory, of which each thread writes its own lines.
unsafe impl Sync for Sorting<'_> {}

/// A key in the upper half, and a position in the lower.
trait Word: Copy + Ord + Default {
    const LAST: Self;

    fn new(key: u64, position: usize) -> Self;
    fn key(self) -> u64;
    fn position(self) -> usize;
    /// The least of `words` that is no less than `floor`. There must be one.
    fn least_from(words: &[Self], floor: Self) -> Self;
}

macro_rules! word {
    ($($type:ty),*) => {$(
        impl Word for $type {
            const LAST: Self = Self::MAX;

            #[inline(always)]
            fn new(key: u64, position: usize) -> Self {
                Self::from(key) << (Self::BITS / 2) | position as Self
            }

            #[inline(always)]
            fn key(self) -> u64 {
                (self >> (Self::BITS / 2)) as u64
            }

            #[inline(always)]
            fn position(self) -> usize {
                (self & Self::MAX >> (Self::BITS / 2)) as usize
            }

            #[inline(always)]
            fn least_from(words: &[Self], floor: Self) -> Self {
                // Those below the floor wrap around to the top.
                words.iter().fold(Self::MAX, |least, word| least.min(word.wrapping_sub(floor))) + floor
            }
        }
    )*};
}
word!(u64, u128);

/// The key of a float's bits, given those of infinity. The zeros are equal, and so are all NaNs, which come last.
macro_rules! float_key {
    ($type:ty, $infinity:expr) => {
        |bits: $type| {
            let (size, zero) = (bits & <$type>::MAX >> 1, !(<$type>::MAX >> 1));
            let key = if bits == size { zero + size } else { zero - size };
            u64::from(if size > $infinity { <$type>::MAX } else { key })
        }
    };
}

impl Sorting<'_> {
    /// # Safety
    /// Every element of the tensors is valid, no two of the results' coincide, and nothing else touches those, or writes
    /// to the source, until this returns. The processor has `isa`.
    pub unsafe fn run(&self, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise, for elements of that size.
        unsafe {
            match self.dtype {
                DType::Bool | DType::U8 => self.run_as(|bits: u8| bits.into(), pool),
                DType::I8 => self.run_as(|bits: u8| (bits ^ 1 << 7).into(), pool),
                DType::I16 => self.run_as(|bits: u16| (bits ^ 1 << 15).into(), pool),
                DType::I32 => self.run_as(|bits: u32| (bits ^ 1 << 31).into(), pool),
                DType::I64 => self.run_as(|bits: u64| bits ^ 1 << 63, pool),
                DType::F16 => self.run_as(float_key!(u16, half::f16::INFINITY.to_bits()), pool),
                DType::BF16 => self.run_as(float_key!(u16, half::bf16::INFINITY.to_bits()), pool),
                DType::F32 => self.run_as(float_key!(u32, f32::INFINITY.to_bits()), pool),
                DType::F64 => self.run_as(float_key!(u64, f64::INFINITY.to_bits()), pool),
                DType::Foreign { .. } => unreachable!("the type rule admits only native dtypes"),
            }
        }
    }

    unsafe fn run_as<T: Copy>(&self, key: impl Fn(T) -> u64 + Copy + Sync, pool: &dyn ThreadPool) {
        let reversal = if self.sort.descending { u64::MAX >> (64 - 8 * size_of::<T>()) } else { 0 };
        let key = move |element| key(element) ^ reversal;
        // SAFETY: the caller's promise.
        unsafe {
            if size_of::<T>() <= 4 && u32::try_from(self.sizes[self.sort.dim]).is_ok() {
                self.run_in::<T, u64>(key, pool)
            } else {
                self.run_in::<T, u128>(key, pool)
            }
        }
    }

    unsafe fn run_in<T: Copy, W: Word>(&self, key: impl Fn(T) -> u64 + Copy + Sync, pool: &dyn ThreadPool) {
        let (length, elements) = (self.sizes[self.sort.dim] as usize, self.sizes.iter().product::<i64>() as usize);
        if elements == 0 || self.kept == 0 {
            return;
        }
        let (lines, steps) = (elements / length, self.strides.map(|strides| strides[self.sort.dim] as isize));
        let threads = (elements / WORK_OF_A_THREAD).clamp(1, pool.threads()).min(lines);
        let (pieces, kind) = (lines.min(PIECES_OF_A_THREAD * threads), self.kind());
        let keeps_heap = matches!(kind, SortKind::Top | SortKind::UnsortedTop) && self.kept * HEAP_RATIO <= length;
        for_each_claimed(pieces, threads, pool, &|claims| {
            let (mut words, mut scratch) = (Vec::<W>::new(), Scratch::default());
            at_least(&mut words, if keeps_heap { self.kept } else { length });
            for line in claims.flat_map(|piece| share(lines, 1, piece, pieces)) {
                let [source, values, positions] = self.offsets(line);
                let source = self.source.cast::<T>().wrapping_offset(source);
                // SAFETY: the caller's promise, for a position within the line.
                let element = move |position: usize, step: isize| unsafe { *source.offset(position as isize * step) };
                match steps[0] {
                    // SAFETY: the caller's promise.
                    1 => unsafe {
                        vectorized(
                            self.isa,
                            #[inline(always)]
                            || read(&mut words, length, move |at| key(element(at, 1))),
                        )
                    },
                    step => read(&mut words, length, move |at| key(element(at, step))),
                }
                if !keeps_heap {
                    // SAFETY: the caller's promise.
                    unsafe { self.arrange(kind, &mut words, &mut scratch) };
                }
                for (at, word) in (0..).zip(&words[..self.kept]) {
                    // SAFETY: the caller's promise, for positions within the results' lines.
                    unsafe {
                        *self.values.cast::<T>().offset(values + at * steps[1]) = element(word.position(), steps[0]);
                        *self.positions.offset(positions + at * steps[2]) = word.position() as i64;
                    }
                }
            }
        });
    }

    /// Where a line starts in each tensor.
    fn offsets(&self, mut line: usize) -> [isize; 3] {
        let mut offsets = [0; 3];
        for dim in (0..self.sizes.len()).rev().filter(|&dim| dim != self.sort.dim) {
            let at = line % self.sizes[dim] as usize;
            line /= self.sizes[dim] as usize;
            offsets
                .iter_mut()
                .zip(self.strides)
                .for_each(|(offset, strides)| *offset += at as isize * strides[dim] as isize);
        }
        offsets
    }

    /// Some sorts that need not be stable are so in eager.
    fn kind(&self) -> SortKind {
        let Sort { kind, dim, descending } = self.sort;
        let is_long_vector = matches!(self.sizes, &[length] if length >= SHORTEST_RADIX_SORT_IN_EAGER);
        let is_by_radix = is_long_vector && self.dtype.is_integer() && !descending;
        if kind == SortKind::Unstable && (is_by_radix || self.strides[0][dim] == 0) { SortKind::Stable } else { kind }
    }

    /// Puts the words of the result first.
    ///
    /// # Safety
    /// The processor has `isa`.
    #[inline(never)]
    unsafe fn arrange<W: Word>(&self, kind: SortKind, words: &mut [W], Scratch { spare, stops }: &mut Scratch<W>) {
        let kept = self.kept;
        // Vectors cannot compare words of 128 bits.
        let is_few = kept < MOST_PASSES && size_of::<W>() == 8;
        // SAFETY: the caller's promise.
        unsafe {
            vectorized(
                self.isa,
                #[inline(always)]
                || {
                    let unsorted = match kind {
                        SortKind::Stable => return stable_sort(words, spare),
                        SortKind::Unstable => words,
                        SortKind::Top if is_few && pick_distinct(words, kept) => return,
                        SortKind::Top | SortKind::UnsortedTop => {
                            unstable::select(words, kept - 1, stops);
                            &mut words[..if kind == SortKind::Top { kept - 1 } else { 0 }]
                        }
                    };
                    unstable::sort(unsorted, stops);
                },
            )
        }
    }
}

#[derive(Default)]
struct Scratch<W> {
    spare: Vec<W>,
    stops: unstable::Stops,
}

/// The first `length` of `items`, which lose their contents if they have to grow.
#[inline(always)]
fn at_least<T: Clone + Default>(items: &mut Vec<T>, length: usize) -> &mut [T] {
    if items.len() < length {
        *items = reserved(length);
        items.resize(length, T::default());
    }
    &mut items[..length]
}

/// Fills `words` from a line of `length`. If they are fewer, they become its least ones in order, by way of a heap.
#[inline(always)]
fn read<W: Word>(words: &mut [W], length: usize, key_at: impl Fn(usize) -> u64) {
    for (position, word) in words.iter_mut().enumerate() {
        *word = W::new(key_at(position), position);
    }
    if words.len() == length {
        return;
    }
    unstable::make_heap(words);
    for first in (words.len()..length).step_by(BLOCK) {
        let top = words[0].key();
        let mut candidates = match length - first {
            BLOCK.. => (0..BLOCK).fold(0u32, |bits, at| bits | u32::from(key_at(first + at) < top) << at),
            rest => (1 << rest) - 1,
        };
        while candidates != 0 {
            let position = first + candidates.trailing_zeros() as usize;
            candidates &= candidates - 1;
            unstable::offer(words, &mut W::new(key_at(position), position));
        }
    }
    unstable::sort_heap(words);
}

/// Puts the `count` least words first, in order, unless equal keys leave a choice among them. Tells whether it did.
#[inline(always)]
fn pick_distinct<W: Word>(words: &mut [W], count: usize) -> bool {
    let mut found = [W::least_from(words, W::default()); MOST_PASSES];
    // One more shows whether the last has an equal that is left out.
    for at in 1..(count + 1).min(words.len()) {
        let last = found[at - 1];
        found[at] = W::least_from(words, W::new(last.key(), last.position() + 1));
        if found[at].key() == last.key() {
            return false;
        }
    }
    words[..count].copy_from_slice(&found[..count]);
    true
}

/// The words must be in the order of their positions.
fn stable_sort<W: Word>(words: &mut [W], spare: &mut Vec<W>) {
    if words.len() < SHORTEST_RADIX_SORT {
        return words.sort_unstable();
    }
    let (least, most) =
        words.iter().fold((u64::MAX, 0), |(least, most), word| (word.key().min(least), word.key().max(most)));
    let key_bytes = (u64::BITS - (most - least).leading_zeros()).div_ceil(8) as usize;
    let digit = |word: W, byte: usize| usize::from(((word.key() - least) >> (8 * byte)) as u8);
    let mut counts = [[0usize; 256]; 8];
    for &word in &*words {
        counts[..key_bytes].iter_mut().enumerate().for_each(|(byte, counts)| counts[digit(word, byte)] += 1);
    }
    let (mut to, mut from, mut is_in_spare) = (at_least(spare, words.len()), words, false);
    for (byte, places) in counts[..key_bytes].iter_mut().enumerate() {
        if places[digit(from[0], byte)] == from.len() {
            continue;
        }
        places.iter_mut().fold(0, |start, place| start + std::mem::replace(place, start));
        for &word in &*from {
            let place = &mut places[digit(word, byte)];
            to[*place] = word;
            *place += 1;
        }
        (from, to, is_in_spare) = (to, from, !is_in_spare);
    }
    if is_in_spare {
        to.copy_from_slice(from);
    }
}
