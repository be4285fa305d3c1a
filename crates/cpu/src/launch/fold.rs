//! Partial results of `Columns` and `Total`: how they start, combine and reach their buffer.

use std::ops::{Add, Range, Sub};
use std::slice;

use firesteel_ir::kernel::{Action, Axis, Effect, Int, Kernel, Write};
use firesteel_ir::{DType, Element, Reduction};

use crate::task::{Span, slot};

/// An effect that folds over rows. Its arrays hold elements of [`Self::held`].
pub(super) struct Fold {
    op: Reduction,
    stored: DType,
    buffer: usize,
    offset: Int,
    /// The slots of the axes that the result keeps, and its stride along each.
    slots: Range<usize>,
    strides: Vec<Int>,
}

impl Fold {
    pub fn of(kernel: &Kernel, effect: &Effect) -> Option<Self> {
        let Action::Store { address, write, .. } = &effect.action else { return None };
        let (op, kept) = match *write {
            Write::Columns(op) => (op, effect.space),
            Write::Total(op) => (op, None),
            Write::Assign | Write::Scatter { .. } => return None,
        };
        let (first, strides) = kept.map_or((0, Vec::new()), |space| {
            let strides = (0..kernel.spaces[space].len()).map(|axis| address.stride(Axis::Inner { space, axis }));
            (slot(kernel, Axis::Inner { space, axis: 0 }), strides.collect())
        });
        let (buffer, slots) = (address.buffer, first..first + strides.len());
        Some(Self { op, stored: kernel.buffers[buffer], buffer, offset: address.offset, slots, strides })
    }

    pub fn has_columns(&self) -> bool {
        !self.strides.is_empty()
    }

    pub fn rounds(&self) -> bool {
        self.op == Reduction::Sum && self.stored.is_float()
    }

    fn held(&self) -> DType {
        self.stored.widened()
    }

    pub fn elements(&self, spans: &[Span]) -> usize {
        spans[self.slots.clone()].iter().map(|span| span.len()).product()
    }

    pub fn bytes(&self, spans: &[Span]) -> usize {
        self.elements(spans) * self.held().bytes()
    }

    /// # Safety
    /// `array` is aligned, and has room for `count` elements.
    pub unsafe fn reset(&self, array: *mut u8, count: usize) {
        let identity = self.op.identity(self.held()).bits;
        // SAFETY: the caller's promise.
        unsafe {
            match self.held().bytes() {
                4 => slice::from_raw_parts_mut(array.cast(), count).fill(identity as u32),
                _ => slice::from_raw_parts_mut(array.cast(), count).fill(identity),
            }
        }
    }

    /// Moves `part` into `whole`. A float sum leaves its rounding error in `part`, where it counts towards the next
    /// carry, so error does not grow with the number of carries. Other folds leave `part` used up.
    ///
    /// # Safety
    /// The arrays are distinct, aligned, and hold `count` elements.
    pub unsafe fn carry(&self, whole: *mut u8, part: *mut u8, count: usize) {
        let bytes = self.held().bytes();
        // SAFETY: the caller's promise.
        unsafe {
            match self.held() {
                DType::F32 if self.rounds() => compensated_add(whole.cast(), part.cast(), count, f32::is_finite),
                DType::F64 if self.rounds() => compensated_add(whole.cast(), part.cast(), count, f64::is_finite),
                held => (0..count).for_each(|index| {
                    let (whole, part) = (whole.add(index * bytes), part.add(index * bytes));
                    write(whole, self.op.combiner().apply(read(whole, held), read(part, held)));
                }),
            }
        }
    }

    /// Stores `array`, the finished result for the columns in `spans`.
    ///
    /// # Safety
    /// `array` holds [`Self::elements`] of `spans`, and `buffers` and `params` are those of a sound launch.
    pub unsafe fn finish(&self, mut array: *const u8, spans: &[Span], buffers: &[*mut u8], params: &[u64]) {
        let spans = &spans[self.slots.clone()];
        let (length, step) = spans.last().zip(self.strides.last()).map_or((1, 1), |(s, i)| (s.len(), i.value(params)));
        let outer = &spans[..spans.len().saturating_sub(1)];
        let (held, size) = (self.held(), self.stored.bytes());
        for line in 0..outer.iter().map(|span| span.len()).product::<usize>() {
            let (mut rest, mut index) = (line, self.offset.value(params) + step * spans.last().map_or(0, |s| s.start));
            for (span, stride) in outer.iter().zip(&self.strides).rev() {
                index += (span.start + (rest % span.len()) as i64) * stride.value(params);
                rest /= span.len();
            }
            let target =
                |at: usize| buffers[self.buffer].wrapping_offset((index + at as i64 * step) as isize * size as isize);
            // SAFETY: these are the addresses that the effect stores to, and `array` has `length` more elements.
            unsafe {
                if step == 1 && held == self.stored && length > 0 {
                    target(0).copy_from_nonoverlapping(array, length * size);
                } else {
                    for at in 0..length {
                        let value = read(array.add(at * held.bytes()), held);
                        write(target(at), if held == self.stored { value } else { value.cast(self.stored) });
                    }
                }
                array = array.add(length * held.bytes());
            }
        }
    }
}

/// # Safety
/// The arrays are distinct, aligned, and hold `count` elements.
unsafe fn compensated_add<T>(whole: *mut T, part: *mut T, count: usize, is_finite: impl Fn(T) -> bool)
where
    T: Copy + Default + Add<Output = T> + Sub<Output = T>,
{
    // SAFETY: the caller's promise.
    let (whole, part) = unsafe { (slice::from_raw_parts_mut(whole, count), slice::from_raw_parts_mut(part, count)) };
    for (whole, part) in whole.iter_mut().zip(part) {
        let sum = *whole + *part;
        let error = *part - (sum - *whole);
        (*whole, *part) = (sum, if is_finite(error) { error } else { T::default() });
    }
}

/// # Safety
/// `from` points to an element of the type, which is 4 or 8 bytes wide.
unsafe fn read(from: *const u8, dtype: DType) -> Element {
    // SAFETY: the caller's promise.
    let bits = unsafe { if dtype.bytes() == 4 { from.cast::<u32>().read().into() } else { from.cast::<u64>().read() } };
    Element { dtype, bits }
}

/// # Safety
/// `to` points to an element of the value's type.
unsafe fn write(to: *mut u8, value: Element) {
    // SAFETY: the caller's promise.
    unsafe {
        match value.dtype.bytes() {
            1 => to.write(value.bits as u8),
            2 => to.cast::<u16>().write(value.bits as u16),
            4 => to.cast::<u32>().write(value.bits as u32),
            _ => to.cast::<u64>().write(value.bits),
        }
    }
}
