//! The vectors of AVX2 and AVX-512, each with the generic routines compiled for it.

use std::arch::x86_64::*;

use super::pack::pack;
use super::prefetch::Prefetcher;
use super::vectors::{Transposable, Vector};
use super::{blocks, dots, tile};
use crate::{Matrix, Product};

/// A mask whose first `bytes` bytes are set.
#[inline(always)]
unsafe fn leading(bytes: usize) -> __m256i {
    static RAMP: [[u8; 32]; 2] = [[0xff; 32], [0; 32]];
    // SAFETY: `bytes` is at most 32, so the load stays within the table.
    unsafe { _mm256_loadu_si256(RAMP.as_ptr().cast::<u8>().add(32 - bytes).cast()) }
}

#[inline]
#[target_feature(enable = "avx2")]
fn total_f32(lanes: __m256) -> f32 {
    let four = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps::<1>(lanes));
    let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
}

#[inline]
#[target_feature(enable = "avx2")]
fn total_f64(lanes: __m256d) -> f64 {
    let two = _mm_add_pd(_mm256_castpd256_pd128(lanes), _mm256_extractf128_pd::<1>(lanes));
    _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
}

macro_rules! vector {
    (
        $name:ident($raw:ty): $lanes:literal x $element:ty, $vectors:literal across, $features:literal,
        $zero:ident $splat:ident $load:ident $store:ident $add:ident $mul_add:ident $total:ident,
        |$address:ident, $count:ident, $value:ident| $load_first:expr, $store_first:expr
    ) => {
        #[derive(Clone, Copy)]
        pub struct $name(pub(super) $raw);

        #[allow(unsafe_op_in_unsafe_fn, reason = "each body is one intrinsic, under the trait's contract")]
        impl Vector for $name {
            type Element = $element;
            const LANES: usize = $lanes;
            const TILE_WIDTH: usize = $lanes * $vectors;

            #[inline(always)]
            unsafe fn zero() -> Self {
                Self($zero())
            }
            #[inline(always)]
            unsafe fn splat(from: *const $element) -> Self {
                Self($splat(from.read_unaligned()))
            }
            #[inline(always)]
            unsafe fn load(from: *const $element) -> Self {
                Self($load(from))
            }
            #[inline(always)]
            unsafe fn store(self, to: *mut $element) {
                $store(to, self.0)
            }
            #[inline(always)]
            unsafe fn load_first($address: *const $element, $count: usize) -> Self {
                if $count == $lanes { Self::load($address) } else { Self($load_first) }
            }
            #[inline(always)]
            unsafe fn store_first(self, $address: *mut $element, $count: usize) {
                let $value = self.0;
                if $count == $lanes { self.store($address) } else { $store_first }
            }
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                Self($add(self.0, other.0))
            }
            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
                Self($mul_add(self.0, factor.0, addend.0))
            }
            #[inline(always)]
            unsafe fn total(self) -> $element {
                $total(self.0)
            }
            #[target_feature(enable = $features)]
            #[inline(never)]
            unsafe fn enabled(work: impl FnOnce()) {
                work()
            }
            #[target_feature(enable = $features)]
            unsafe fn pack_panels(from: &Matrix<$element>, depth: usize, width: usize, to: *mut $element) {
                blocks::pack_panels::<Self>(from, depth, width, to)
            }
            #[target_feature(enable = $features)]
            unsafe fn pack_rows(from: &Matrix<$element>, rows: usize, depth: usize, to: *mut $element, stride: usize) {
                pack::<Self>(from, rows, depth, stride, |row, column| to.wrapping_add(row * stride + column))
            }
            #[target_feature(enable = $features)]
            unsafe fn tile<const PACKED: bool, const ROWS: usize, const VECTORS: usize>(
                patch: &Product<$element>,
                top: usize,
                first: usize,
                ahead: &mut [Prefetcher; 2],
            ) {
                tile::tile::<Self, PACKED, ROWS, VECTORS>(patch, top, first, ahead)
            }
            #[target_feature(enable = $features)]
            unsafe fn dots(product: &Product<$element>) {
                dots::multiply::<Self>(product)
            }
            #[target_feature(enable = $features)]
            unsafe fn spin(rounds: usize) -> usize {
                tile::spin::<Self>(rounds)
            }
        }
    };
}

pub(crate) mod integers;

vector!(
    F32x8(__m256): 8 x f32, 2 across, "avx2,fma",
    _mm256_setzero_ps _mm256_set1_ps _mm256_loadu_ps _mm256_storeu_ps _mm256_add_ps _mm256_fmadd_ps total_f32,
    |at, lanes, value| _mm256_maskload_ps(at, leading(4 * lanes)), _mm256_maskstore_ps(at, leading(4 * lanes), value)
);
vector!(
    F64x4(__m256d): 4 x f64, 2 across, "avx2,fma",
    _mm256_setzero_pd _mm256_set1_pd _mm256_loadu_pd _mm256_storeu_pd _mm256_add_pd _mm256_fmadd_pd total_f64,
    |at, lanes, value| _mm256_maskload_pd(at, leading(8 * lanes)), _mm256_maskstore_pd(at, leading(8 * lanes), value)
);
vector!(
    F32x16(__m512): 16 x f32, 4 across, "avx512f",
    _mm512_setzero_ps _mm512_set1_ps _mm512_loadu_ps _mm512_storeu_ps _mm512_add_ps _mm512_fmadd_ps _mm512_reduce_add_ps,
    |at, lanes, value| _mm512_maskz_loadu_ps((1 << lanes) - 1, at), _mm512_mask_storeu_ps(at, (1 << lanes) - 1, value)
);
vector!(
    F64x8(__m512d): 8 x f64, 4 across, "avx512f",
    _mm512_setzero_pd _mm512_set1_pd _mm512_loadu_pd _mm512_storeu_pd _mm512_add_pd _mm512_fmadd_pd _mm512_reduce_add_pd,
    |at, lanes, value| _mm512_maskz_loadu_pd((1 << lanes) - 1, at), _mm512_mask_storeu_pd(at, (1 << lanes) - 1, value)
);

// In these, each lane of a factor holds two bfloat16 terms, and that of a sum one float32.

vector!(
    Pairs16(__m512): 16 x f32, 4 across, "avx512f,avx512bw,avx512vl,avx512bf16",
    _mm512_setzero_ps _mm512_set1_ps _mm512_loadu_ps _mm512_storeu_ps _mm512_add_ps add_pairs _mm512_reduce_add_ps,
    |at, lanes, value| _mm512_maskz_loadu_ps((1 << lanes) - 1, at), _mm512_mask_storeu_ps(at, (1 << lanes) - 1, value)
);
vector!(
    EmulatedPairs8(__m256): 8 x f32, 2 across, "avx2,fma",
    _mm256_setzero_ps _mm256_set1_ps _mm256_loadu_ps _mm256_storeu_ps _mm256_add_ps emulate_pairs total_f32,
    |at, lanes, value| _mm256_maskload_ps(at, leading(4 * lanes)), _mm256_maskstore_ps(at, leading(4 * lanes), value)
);

#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn add_pairs(a: __m512, b: __m512, sums: __m512) -> __m512 {
    // SAFETY: both types are 64 bytes that may hold any bits.
    let [a, b] = unsafe { std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([a, b]) };
    _mm512_dpbf16_ps(sums, a, b)
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn emulate_pairs(a: __m256, b: __m256, sums: __m256) -> __m256 {
    let low = |pairs| _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_castps_si256(pairs)));
    let high = |pairs| _mm256_and_ps(pairs, _mm256_castsi256_ps(_mm256_set1_epi32(-1 << 16)));
    _mm256_fmadd_ps(low(a), low(b), _mm256_fmadd_ps(high(a), high(b), sums))
}

// Both take the upper lane of each register from a second row as they load, which saves a round of shuffles.

impl Transposable for f32 {
    const SIDE: usize = 8;

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            for half in [0, 4] {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (row, register) in rows.iter_mut().enumerate() {
                    let low = from.offset(row as isize * from_stride).add(half);
                    *register = _mm256_loadu2_m128(low.offset(4 * from_stride), low);
                }
                let (a, b) = (_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]));
                let (c, d) = (_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3]));
                _mm256_storeu_ps(to.add(half * to_stride), _mm256_shuffle_ps::<0x44>(a, b));
                _mm256_storeu_ps(to.add((half + 1) * to_stride), _mm256_shuffle_ps::<0xee>(a, b));
                _mm256_storeu_ps(to.add((half + 2) * to_stride), _mm256_shuffle_ps::<0x44>(c, d));
                _mm256_storeu_ps(to.add((half + 3) * to_stride), _mm256_shuffle_ps::<0xee>(c, d));
            }
        }
    }
}

impl Transposable for f64 {
    const SIDE: usize = 4;

    #[inline(always)]
    unsafe fn transpose(from: *const f64, from_stride: isize, to: *mut f64, to_stride: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            for half in [0, 2] {
                let (first, second) = (from.add(half), from.offset(from_stride).add(half));
                let a = _mm256_loadu2_m128d(first.offset(2 * from_stride), first);
                let b = _mm256_loadu2_m128d(second.offset(2 * from_stride), second);
                _mm256_storeu_pd(to.add(half * to_stride), _mm256_unpacklo_pd(a, b));
                _mm256_storeu_pd(to.add((half + 1) * to_stride), _mm256_unpackhi_pd(a, b));
            }
        }
    }
}
