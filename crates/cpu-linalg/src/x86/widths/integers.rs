//! Vectors each of whose lanes is an `i32` sum, or the four bytes or the two `i16` that are multiplied into one.
//!
//! VNNI takes one factor as unsigned and the other as signed. A vector's name says which the left one is.

use super::*;

macro_rules! wide {
    ($name:ident, $mul_add:ident) => {
        vector!(
            $name(__m512i): 16 x i32, 4 across, "avx512f,avx512vnni",
            _mm512_setzero_si512 _mm512_set1_epi32 _mm512_loadu_epi32 _mm512_storeu_epi32 _mm512_add_epi32 $mul_add
            _mm512_reduce_add_epi32,
            |at, lanes, value| _mm512_maskz_loadu_epi32((1 << lanes) - 1, at),
            _mm512_mask_storeu_epi32(at, (1 << lanes) - 1, value)
        );
    };
}

macro_rules! narrow {
    ($name:ident, $features:literal, $mul_add:ident) => {
        vector!(
            $name(__m256i): 8 x i32, 2 across, $features,
            _mm256_setzero_si256 _mm256_set1_epi32 load8 store8 _mm256_add_epi32 $mul_add total8,
            |at, lanes, value| _mm256_maskload_epi32(at, leading(4 * lanes)),
            _mm256_maskstore_epi32(at, leading(4 * lanes), value)
        );
    };
}

macro_rules! mul_add {
    ($name:ident($raw:ty), $features:literal, |$left:ident, $right:ident, $sums:ident| $body:expr) => {
        #[inline]
        #[target_feature(enable = $features)]
        fn $name($left: $raw, $right: $raw, $sums: $raw) -> $raw {
            $body
        }
    };
}

wide!(UnsignedQuads16, unsigned16);
wide!(SignedQuads16, signed16);
narrow!(UnsignedQuads8, "avx2,avxvnni", unsigned8);
narrow!(SignedQuads8, "avx2,avxvnni", signed8);
narrow!(Shorts8, "avx2", shorts8);

mul_add!(unsigned16(__m512i), "avx512f,avx512vnni", |left, right, sums| _mm512_dpbusd_epi32(sums, left, right));
mul_add!(signed16(__m512i), "avx512f,avx512vnni", |left, right, sums| _mm512_dpbusd_epi32(sums, right, left));
mul_add!(unsigned8(__m256i), "avx2,avxvnni", |left, right, sums| _mm256_dpbusd_avx_epi32(sums, left, right));
mul_add!(signed8(__m256i), "avx2,avxvnni", |left, right, sums| _mm256_dpbusd_avx_epi32(sums, right, left));
mul_add!(shorts8(__m256i), "avx2", |left, right, sums| _mm256_add_epi32(sums, _mm256_madd_epi16(left, right)));

#[inline(always)]
unsafe fn load8(from: *const i32) -> __m256i {
    // SAFETY: the contract of `Vector`.
    unsafe { _mm256_loadu_si256(from.cast()) }
}

#[inline(always)]
unsafe fn store8(to: *mut i32, lanes: __m256i) {
    // SAFETY: the contract of `Vector`.
    unsafe { _mm256_storeu_si256(to.cast(), lanes) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn total8(lanes: __m256i) -> i32 {
    let four = _mm_add_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256::<1>(lanes));
    let two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    _mm_cvtsi128_si32(two).wrapping_add(_mm_extract_epi32::<1>(two))
}

impl Transposable for i32 {
    const SIDE: usize = f32::SIDE;

    #[inline(always)]
    unsafe fn transpose(from: *const i32, from_stride: isize, to: *mut i32, to_stride: usize) {
        // SAFETY: the trait's contract, and it only moves bits.
        unsafe { f32::transpose(from.cast(), from_stride, to.cast(), to_stride) }
    }
}
