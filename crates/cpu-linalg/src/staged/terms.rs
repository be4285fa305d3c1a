//! The formats in which vectors multiply: each lane of a factor is a *word* of one, two or four neighbouring terms.

use std::marker::PhantomData;

use firesteel_cpu::Isa;
use firesteel_ir::DType;
use half::{bf16, f16};

use super::{Multiply, StagedMultiplier};
use crate::Matrix;
use crate::x86::vectors::Vector;
use crate::x86::widths::integers::{Shorts8, SignedQuads8, SignedQuads16, UnsignedQuads8, UnsignedQuads16};
use crate::x86::widths::{F32x8, F32x16, F64x4, F64x8, Pairs16};

const LARGEST_GROUP: usize = 4;

/// A word, which is also the type of a sum.
pub(super) type Word<T> = <<T as Terms>::Tiles as Vector>::Element;

pub(super) trait Terms: 'static {
    type Input: Copy + Default;
    type Weight: Copy + Default;
    type Output: Copy;
    /// Its left factor is the weights.
    type Tiles: Vector<Element: Default>;
    /// Its left factor is the inputs.
    type Dots: Vector<Element = Word<Self>>;
    /// The terms in a word.
    const GROUP: usize;
    /// Whether the word of some weights has the very bytes that they have.
    const KEEPS_WEIGHTS: bool;

    /// Of the first [`Self::GROUP`] terms.
    fn of_inputs(terms: &[Self::Input]) -> Word<Self>;
    fn of_weights(terms: &[Self::Weight]) -> Word<Self>;

    /// What the sums of an input start from.
    fn start(_terms: &[Self::Input]) -> Word<Self> {
        Default::default()
    }
}

/// The quickest format for inputs of `dtype`.
pub(super) fn choose(dtype: DType, isa: Isa) -> Option<Multiply> {
    fn of<T: Terms>() -> Option<Multiply> {
        Some(StagedMultiplier::multiply::<T>)
    }
    fn by_width<Wide: Terms, Narrow: Terms>(is_wide: bool) -> Option<Multiply> {
        if is_wide { of::<Wide>() } else { of::<Narrow>() }
    }
    let is_wide = isa == Isa::Avx512;
    let wide_quads = is_wide && is_x86_feature_detected!("avx512vnni");
    let has_quads = wide_quads || is_x86_feature_detected!("avxvnni");
    match dtype {
        _ if isa == Isa::Portable || !isa.is_available() => None,
        DType::F64 => by_width::<Widened<f64, F64x8>, Widened<f64, F64x4>>(is_wide),
        DType::F32 => by_width::<Widened<f32, F32x16>, Widened<f32, F32x8>>(is_wide),
        DType::F16 => by_width::<Widened<f16, F32x16>, Widened<f16, F32x8>>(is_wide),
        DType::BF16 if is_wide && is_x86_feature_detected!("avx512bf16") => of::<Pairs>(),
        DType::BF16 => by_width::<Widened<bf16, F32x16>, Widened<bf16, F32x8>>(is_wide),
        DType::U8 if has_quads => {
            by_width::<Quads<u8, SignedQuads16, UnsignedQuads16>, Quads<u8, SignedQuads8, UnsignedQuads8>>(wide_quads)
        }
        DType::I8 if has_quads => {
            by_width::<Quads<i8, UnsignedQuads16, SignedQuads16>, Quads<i8, UnsignedQuads8, SignedQuads8>>(wide_quads)
        }
        DType::U8 => of::<Shorts<u8>>(),
        DType::I8 => of::<Shorts<i8>>(),
        _ => None,
    }
}

/// One float in each word.
struct Widened<F, V>(PhantomData<(F, V)>);

/// A float whose products are summed as `Wide`.
trait Widens<Wide>: Copy + Default + 'static {
    fn widen(self) -> Wide;
}

macro_rules! widens {
    ($($narrow:ty => $wide:ty, |$x:ident| $widened:expr;)*) => {
        $(impl Widens<$wide> for $narrow {
            #[inline(always)]
            fn widen(self) -> $wide {
                let $x = self;
                $widened
            }
        })*
    };
}
widens! {
    f64 => f64, |x| x;
    f32 => f32, |x| x;
    f16 => f32, |x| x.to_f32_const();
    bf16 => f32, |x| f32::from_bits(u32::from(x.to_bits()) << 16);
}

impl<V: Vector<Element: Default> + 'static, F: Widens<V::Element>> Terms for Widened<F, V> {
    type Input = F;
    type Weight = F;
    type Output = F;
    type Tiles = V;
    type Dots = V;
    const GROUP: usize = 1;
    const KEEPS_WEIGHTS: bool = size_of::<F>() == size_of::<V::Element>();

    #[inline(always)]
    fn of_inputs(terms: &[F]) -> V::Element {
        terms[0].widen()
    }

    #[inline(always)]
    fn of_weights(terms: &[F]) -> V::Element {
        terms[0].widen()
    }
}

/// For `vdpbf16ps`.
struct Pairs;

impl Terms for Pairs {
    type Input = bf16;
    type Weight = bf16;
    type Output = bf16;
    type Tiles = Pairs16;
    type Dots = Pairs16;
    const GROUP: usize = 2;
    const KEEPS_WEIGHTS: bool = true;

    #[inline(always)]
    fn of_inputs(terms: &[bf16]) -> f32 {
        f32::from_bits(two([0, 1].map(|at| terms[at].to_bits())))
    }

    #[inline(always)]
    fn of_weights(terms: &[bf16]) -> f32 {
        Self::of_inputs(terms)
    }
}

/// `u8` or `i8`.
trait Byte: Copy + Default + Into<i16> + 'static {
    const IS_SIGNED: bool;
}

impl Byte for u8 {
    const IS_SIGNED: bool = false;
}

impl Byte for i8 {
    const IS_SIGNED: bool = true;
}

/// For VNNI, which multiplies unsigned bytes by signed ones. Beside signed inputs the weights are raised by 128, and each
/// sum starts from minus what that adds.
struct Quads<B, Tiles, Dots>(PhantomData<(B, Tiles, Dots)>);

impl<B: Byte, Tiles, Dots> Terms for Quads<B, Tiles, Dots>
where
    Tiles: Vector<Element = i32> + 'static,
    Dots: Vector<Element = i32> + 'static,
{
    type Input = B;
    type Weight = i8;
    type Output = i32;
    type Tiles = Tiles;
    type Dots = Dots;
    const GROUP: usize = 4;
    const KEEPS_WEIGHTS: bool = !B::IS_SIGNED;

    #[inline(always)]
    fn of_inputs(terms: &[B]) -> i32 {
        i32::from_le_bytes([0, 1, 2, 3].map(|at| terms[at].into() as u8))
    }

    #[inline(always)]
    fn of_weights(terms: &[i8]) -> i32 {
        let raised = i32::from_le_bytes([if B::IS_SIGNED { 0x80 } else { 0 }; 4]);
        i32::from_le_bytes([0, 1, 2, 3].map(|at| terms[at] as u8)) ^ raised
    }

    #[inline(always)]
    fn start(terms: &[B]) -> i32 {
        let sum = || terms.iter().fold(0i32, |sum, &term| sum.wrapping_add(i32::from(term.into())));
        if B::IS_SIGNED { sum().wrapping_mul(-128) } else { 0 }
    }
}

/// For `vpmaddwd`, which is exact where `vpmaddubsw` would saturate.
struct Shorts<B>(PhantomData<B>);

impl<B: Byte> Terms for Shorts<B> {
    type Input = B;
    type Weight = i8;
    type Output = i32;
    type Tiles = Shorts8;
    type Dots = Shorts8;
    const GROUP: usize = 2;
    const KEEPS_WEIGHTS: bool = false;

    #[inline(always)]
    fn of_inputs(terms: &[B]) -> i32 {
        two([0, 1].map(|at| terms[at].into() as u16)) as i32
    }

    #[inline(always)]
    fn of_weights(terms: &[i8]) -> i32 {
        Shorts::<i8>::of_inputs(terms)
    }
}

#[inline(always)]
fn two([low, high]: [u16; 2]) -> u32 {
    u32::from(low) | u32::from(high) << 16
}

/// Writes the words of `rows` inputs to contiguous rows of `to`, and what their sums start from to `starts`.
///
/// # Safety
/// All have these elements, and the processor has AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn inputs_as_words<T: Terms>(
    from: &Matrix<T::Input>,
    [rows, depth]: [usize; 2],
    to: &Matrix<Word<T>>,
    starts: *mut Word<T>,
) {
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let terms = std::slice::from_raw_parts(from.at(row, 0), depth);
            join_line(terms, T::GROUP, to.at(row, 0), T::of_inputs);
            *starts.add(row) = T::start(terms);
        }
    }
}

/// The words of some weights, which have a row for each output: where they lie if they can be read there, and otherwise
/// in `room`, whose rows run as the lines of the weights do.
///
/// # Safety
/// Both have these elements, one of the weights' strides is 1 unless that side is, and the processor has AVX2.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn weights_as_words<T: Terms>(
    from: &Matrix<T::Weight>,
    [outputs, depth]: [usize; 2],
    lies_along_depth: bool,
    room: &Matrix<Word<T>>,
) -> Matrix<Word<T>> {
    let (words, group) = (from.cast::<Word<T>>(), T::GROUP as isize);
    if T::KEEPS_WEIGHTS && T::GROUP == 1 {
        return words;
    }
    // SAFETY: the caller's promise.
    unsafe {
        if lies_along_depth {
            if T::KEEPS_WEIGHTS && depth % T::GROUP == 0 && from.row_stride % group == 0 && words.first.is_aligned() {
                return Matrix { row_stride: from.row_stride / group, column_stride: 1, ..words };
            }
            for output in 0..outputs {
                let terms = std::slice::from_raw_parts(from.at(output, 0), depth);
                join_line(terms, T::GROUP, room.at(output, 0), T::of_weights);
            }
            return *room;
        }
        for word in 0..depth.div_ceil(T::GROUP) {
            let (left, to) = (depth - word * T::GROUP, std::slice::from_raw_parts_mut(room.at(word, 0), outputs));
            let lines: [_; LARGEST_GROUP] = std::array::from_fn(|at| from.at(0, word * T::GROUP + at));
            let mut join_lines = |count: usize| {
                for (output, to) in to.iter_mut().enumerate() {
                    let term = |at: usize| if at < count { *lines[at].add(output) } else { Default::default() };
                    *to = T::of_weights(&[term(0), term(1), term(2), term(3)]);
                }
            };
            // With a constant count the loop becomes vectors.
            if left >= T::GROUP { join_lines(T::GROUP) } else { join_lines(left) }
        }
    }
    room.transposed()
}

/// The last word is filled up with zeros.
#[inline(always)]
unsafe fn join_line<S: Copy + Default, W>(terms: &[S], group: usize, to: *mut W, join: impl Fn(&[S]) -> W) {
    let whole = terms.chunks_exact(group);
    let rest = whole.remainder();
    // SAFETY: the caller's promise that there is room for the words.
    let to = unsafe { std::slice::from_raw_parts_mut(to, terms.len().div_ceil(group)) };
    for (to, terms) in to.iter_mut().zip(whole) {
        *to = join(terms);
    }
    if !rest.is_empty() {
        to[terms.len() / group] =
            join(&std::array::from_fn::<_, LARGEST_GROUP, _>(|at| rest.get(at).copied().unwrap_or_default()));
    }
}
