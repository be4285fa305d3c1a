//! Conversions around bfloat16 dot products: terms are joined in pairs on the way in, and sums rounded on the way out.

use std::arch::x86_64::*;

use half::bf16;

use super::vectors::Vector;
use super::widths::{EmulatedPairs8, Pairs16};
use crate::Matrix;
use crate::halves::Scales;

/// A vector each of whose lanes is a float32 sum, or two bfloat16 terms. The contract is that of [`Vector`].
pub trait Pairs: Vector<Element = f32> {
    /// The first `lanes` elements as float32, and zeros after them.
    unsafe fn widen(from: *const bf16, lanes: usize) -> Self;
    /// Stores the first `lanes`, each rounded to the nearest.
    unsafe fn narrow(self, to: *mut bf16, lanes: usize);
    unsafe fn times(self, factor: f32) -> Self;
    /// Pairs of the lanes of two widened vectors.
    unsafe fn join(self, second: Self) -> Self;
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each body is a few intrinsics, under the trait's contract")]
impl Pairs for Pairs16 {
    #[inline(always)]
    unsafe fn widen(from: *const bf16, lanes: usize) -> Self {
        let halves = match lanes {
            Self::LANES => _mm256_loadu_si256(from.cast()),
            _ => _mm256_maskz_loadu_epi16((1 << lanes) - 1, from.cast()),
        };
        Self(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(halves))))
    }

    #[inline(always)]
    unsafe fn narrow(self, to: *mut bf16, lanes: usize) {
        let halves = std::mem::transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(self.0));
        match lanes {
            Self::LANES => _mm256_storeu_si256(to.cast(), halves),
            _ => _mm256_mask_storeu_epi16(to.cast(), (1 << lanes) - 1, halves),
        }
    }

    #[inline(always)]
    unsafe fn times(self, factor: f32) -> Self {
        Self(_mm512_mul_ps(self.0, _mm512_set1_ps(factor)))
    }

    #[inline(always)]
    unsafe fn join(self, second: Self) -> Self {
        let low = _mm512_srli_epi32::<16>(_mm512_castps_si512(self.0));
        Self(_mm512_castsi512_ps(_mm512_or_si512(low, _mm512_castps_si512(second.0))))
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each body is a few intrinsics, under the trait's contract")]
impl Pairs for EmulatedPairs8 {
    #[inline(always)]
    unsafe fn widen(from: *const bf16, lanes: usize) -> Self {
        let mut halves = _mm_setzero_si128();
        match lanes {
            Self::LANES => halves = _mm_loadu_si128(from.cast()),
            _ => from.copy_to_nonoverlapping((&raw mut halves).cast(), lanes),
        }
        Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))))
    }

    #[inline(always)]
    unsafe fn narrow(self, to: *mut bf16, lanes: usize) {
        let bits = _mm256_castps_si256(self.0);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
        let nearest = _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff))));
        let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
        let words = _mm256_blendv_epi8(nearest, _mm256_set1_epi32(bf16::NAN.to_bits().into()), is_nan);
        let halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256::<1>(words));
        match lanes {
            Self::LANES => _mm_storeu_si128(to.cast(), halves),
            _ => to.copy_from_nonoverlapping((&raw const halves).cast(), lanes),
        }
    }

    #[inline(always)]
    unsafe fn times(self, factor: f32) -> Self {
        Self(_mm256_mul_ps(self.0, _mm256_set1_ps(factor)))
    }

    #[inline(always)]
    unsafe fn join(self, second: Self) -> Self {
        Self(_mm256_or_ps(_mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0))), second.0))
    }
}

/// Calls `work` with the start and the lanes of each vector of a row. Whole ones get a loop of their own, without masks.
#[inline(always)]
fn for_each_vector<V: Vector>(length: usize, mut work: impl FnMut(usize, usize)) {
    for vector in 0..length / V::LANES {
        work(vector * V::LANES, V::LANES);
    }
    if !length.is_multiple_of(V::LANES) {
        work(length / V::LANES * V::LANES, length % V::LANES);
    }
}

/// Joins `length` neighbouring elements with as many others, or with zeros.
///
/// # Safety
/// Those elements and their places are valid, and the processor has `V`.
#[inline(always)]
pub unsafe fn join_runs<V: Pairs>(first: *const bf16, second: Option<*const bf16>, length: usize, to: *mut f32) {
    for_each_vector::<V>(
        length,
        #[inline(always)]
        // SAFETY: the caller's promise.
        |at, lanes| unsafe {
            let high = if let Some(second) = second { V::widen(second.add(at), lanes) } else { V::zero() };
            V::widen(first.add(at), lanes).join(high).store_first(to.add(at), lanes);
        },
    );
}

/// Copies `rows` by `depth` elements with each two columns as one, and a zero after an odd last one. It is quick if both
/// matrices lie the same way.
///
/// # Safety
/// Both have these elements, and the processor has `V`.
#[inline(always)]
pub unsafe fn pair<V: Pairs>(from: &Matrix<bf16>, [rows, depth]: [usize; 2], to: &Matrix<f32>) {
    // SAFETY: the caller's promise.
    unsafe {
        if from.column_stride == 1 && to.column_stride == 1 {
            for row in 0..rows {
                let to = to.at(row, 0).cast::<bf16>();
                to.copy_from_nonoverlapping(from.at(row, 0), depth);
                if depth % 2 == 1 {
                    *to.add(depth) = bf16::ZERO;
                }
            }
            return;
        }
        for term in (0..depth).step_by(2) {
            let second = |row| (term + 1 < depth).then(|| from.at(row, term + 1).cast_const());
            if from.row_stride == 1 && to.row_stride == 1 {
                join_runs::<V>(from.at(0, term), second(0), rows, to.at(0, term / 2));
                continue;
            }
            for row in 0..rows {
                *to.at(row, term / 2).cast() = [*from.at(row, term), second(row).map_or(bf16::ZERO, |it| *it)];
            }
        }
    }
}

/// Stores `sums` and the addend, rounded to the nearest.
///
/// # Safety
/// All three have `rows` by `columns` elements, the rows of `sums` are contiguous, and the processor has `V`.
#[inline(always)]
pub unsafe fn round<V: Pairs>(
    sums: &Matrix<f32>,
    [rows, columns]: [usize; 2],
    addend: Option<Matrix<bf16>>,
    scales: Scales,
    result: &Matrix<bf16>,
) {
    let is_contiguous = result.column_stride == 1 && addend.is_none_or(|addend| addend.column_stride == 1);
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            if is_contiguous {
                let (sums, start, to) = (sums.at(row, 0), addend.map(|addend| addend.at(row, 0)), result.at(row, 0));
                for_each_vector::<V>(
                    columns,
                    #[inline(always)]
                    |at, lanes| {
                        round_lanes::<V>(sums.add(at), start.map(|start| start.add(at)), scales, to.add(at), lanes)
                    },
                );
            } else {
                for at in 0..columns {
                    round_lanes::<V>(
                        sums.at(row, at),
                        addend.map(|addend| addend.at(row, at)),
                        scales,
                        result.at(row, at),
                        1,
                    );
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn round_lanes<V: Pairs>(
    sums: *const f32,
    addend: Option<*mut bf16>,
    [alpha, beta]: Scales,
    to: *mut bf16,
    lanes: usize,
) {
    // SAFETY: as for `round`.
    unsafe {
        let sums = V::load_first(sums, lanes).times(alpha);
        if let Some(addend) = addend { sums.add(V::widen(addend, lanes).times(beta)) } else { sums }.narrow(to, lanes);
    }
}
