//! Convolution of channels-last float32 or bfloat16 images, and its gradients, with no unfolded copy of the input.
//!
//! All three are sums of products over the taps that meet the image. `geometry` finds which those are, so padding
//! costs nothing and a weight that is not finite spoils only what it really touches. `gather` computes the output and
//! the input's gradient, and `correlate` the weight's; both describe their work to the one inner loop in `sweep`.
//!
//! In bfloat16 each lane takes two terms: neighbouring channels in `gather`, and one pixel of two images in `correlate`.
//! Sums are float32, and are rounded once.
//!
//! The same number of threads gives the same bits.

mod correlate;
mod gather;
mod geometry;
mod panels;
#[cfg(target_arch = "x86_64")]
mod registers;
mod sweep;
#[cfg(test)]
mod tests;

use firesteel_cpu::scratch::Scratch;
use firesteel_cpu::{Isa, ThreadPool};
use gather::Gather;
pub use geometry::Slide;
use half::bf16;
use panels::Weights;
use sweep::Sweep;

use crate::tiling::{for_each_claimed, threads_for};
use crate::{Factor, Finish, Matrix, Product};

/// A product never splits its depth, so it needs this many weights for each thread to be the quicker way to their gradient.
const WEIGHTS_OF_A_THREAD: usize = 1 << 13;
/// Copying an element takes as long as this many multiplications.
const COPY_COST: usize = 8;

/// The sizes of a convolution, none of which is 0.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub images: usize,
    pub groups: usize,
    /// These two count those of one group.
    pub channels: usize,
    pub filters: usize,
    /// Down and across.
    pub slides: [Slide; 2],
    /// Whether padding is multiplied as zeros are, where the input is read. Only a factor that is not finite can tell.
    pub multiplies_padding: bool,
}

/// A batch of images in memory, with each pixel's channels side by side.
#[derive(Clone, Copy, Debug)]
pub struct Images<T = f32> {
    pub first: *mut T,
    /// To the next image, row and pixel, in elements.
    pub strides: [isize; 3],
}

/// A weight in memory. Its taps are numbered row by row.
#[derive(Clone, Copy, Debug)]
pub struct Filters<T = f32> {
    pub first: *mut T,
    /// To the next filter, channel and tap, in elements.
    pub strides: [isize; 3],
}

// SAFETY: they only describe memory. Whoever computes with them promises that the memory is theirs for that long.
unsafe impl<T> Sync for Images<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Filters<T> {}

/// An element of an image.
pub trait Channel: Factor<Sum = f32> {
    /// `None` where we have no vector code.
    fn convolver(isa: Isa) -> Option<Convolver<Self>>;
}

impl Channel for f32 {
    fn convolver(isa: Isa) -> Option<Convolver<f32>> {
        #[cfg(target_arch = "x86_64")]
        return Self::products(isa).map(|products| registers::of_floats(products, isa));
        #[cfg(not(target_arch = "x86_64"))]
        None
    }
}

impl Channel for bf16 {
    fn convolver(isa: Isa) -> Option<Convolver<bf16>> {
        #[cfg(target_arch = "x86_64")]
        return Self::products(isa).map(|products| registers::of_pairs(products, isa));
        #[cfg(not(target_arch = "x86_64"))]
        None
    }
}

/// Converts each of so many matrices of so many rows and columns.
type Convert<From, To> = unsafe fn(&Matrix<From>, &Matrix<To>, [usize; 3]);

/// The inner loops for one element type and instruction set. Those of bfloat16 take no depthwise convolution.
#[derive(Clone, Copy)]
pub struct Convolver<T: Channel> {
    sweep: unsafe fn(&Sweep),
    /// Copies so many rows and columns from one matrix to another.
    copy: unsafe fn(&Matrix<f32>, &Matrix<f32>, [usize; 2]),
    /// These two are there unless `T` is wide. One joins each two columns as a pair, and the other rounds sums.
    pair: Option<Convert<T, f32>>,
    round: Option<Convert<f32, T>>,
    products: T::Products,
    /// The elements of a vector, and of a row of a register tile.
    lanes: usize,
    width: usize,
}

impl<T: Channel> Convolver<T> {
    /// `finish` gets each part of the output as soon as it is final, as part of a matrix with a row for each pixel.
    ///
    /// # Safety
    /// Each tensor has the elements that `convolution` gives it, and a bias has one for each channel of
    /// the result. No two elements of the result coincide, and nothing else touches them, or writes to the operands,
    /// until this returns.
    pub unsafe fn output(
        &self,
        convolution: &Convolution,
        (input, weight, bias): (Images<T>, Filters<T>, Option<&[f32]>),
        output: Images<T>,
        pool: &dyn ThreadPool,
        finish: &Finish,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            convolution.with_padding_read(input, pool, |convolution, source| {
                let (zones, weights) =
                    (convolution.slides.map(|it| it.output_zones()), Weights::by_filter(convolution, weight));
                let plane = convolution.slides.map(|it| it.input);
                convolution.with_lanes(source, plane, convolution.channels, pool, |source| {
                    Gather { convolver: self, convolution, source, target: output, weights, bias, zones }
                        .run(pool, finish);
                });
            });
        }
    }

    /// `tangent` is the gradient of the output. With a bias, this is a transposed convolution.
    ///
    /// # Safety
    /// As for [`Self::output`].
    pub unsafe fn input_gradient(
        &self,
        convolution: &Convolution,
        (tangent, weight, bias): (Images<T>, Filters<T>, Option<&[f32]>),
        gradient: Images<T>,
        pool: &dyn ThreadPool,
    ) {
        let (zones, weights) =
            (convolution.slides.map(|it| it.input_zones()), Weights::by_channel(convolution, weight));
        // SAFETY: the caller's promise.
        unsafe {
            convolution.with_lanes(
                tangent,
                convolution.slides.map(|it| it.output),
                convolution.filters,
                pool,
                |source| {
                    Gather { convolver: self, convolution, source, target: gradient, weights, bias, zones }
                        .run(pool, &|_| ());
                },
            );
        }
    }

    /// # Safety
    /// As for [`Self::output`], and the gradient has no gaps.
    pub unsafe fn weight_gradient(
        &self,
        convolution: &Convolution,
        (input, tangent): (Images<T>, Images<T>),
        gradient: Filters<T>,
        pool: &dyn ThreadPool,
    ) {
        let is_wide = convolution.filters * convolution.channels >= WEIGHTS_OF_A_THREAD * pool.threads();
        if let Some(product) = convolution.pointwise_gradient(input, tangent, gradient).filter(|_| is_wide) {
            // SAFETY: the caller's promise, for the same elements.
            return unsafe { T::multiply(&self.products, &product, pool) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            convolution.with_padding_read(input, pool, |convolution, input| {
                correlate::Correlation { convolver: self, convolution, input, tangent, gradient }.run(pool);
            });
        }
    }
}

impl Convolution {
    fn taps(&self) -> usize {
        self.slides[0].taps * self.slides[1].taps
    }

    /// Whether each channel has one filter of its own. Then a vector holds several groups.
    fn is_depthwise(&self) -> bool {
        self.channels == 1 && self.filters == 1
    }

    fn threads(&self, pool: &dyn ThreadPool) -> usize {
        let positions = self.images * self.slides[0].output * self.slides[1].output;
        // Depthwise work waits for memory, so it takes longer than its multiplications say.
        let filters = self.groups * self.filters * if self.is_depthwise() { 4 } else { 1 };
        threads_for([positions, filters, self.channels, self.taps()], pool)
    }

    /// The weight's gradient as one product, if each pixel of the output reads just its own, and all are evenly spaced.
    fn pointwise_gradient<T: Copy>(
        &self,
        input: Images<T>,
        tangent: Images<T>,
        gradient: Filters<T>,
    ) -> Option<Product<T>> {
        let is_pointwise =
            |slide: &Slide| (slide.taps, slide.stride, slide.padding, slide.input) == (1, 1, 0, slide.output);
        (self.groups == 1 && self.slides.iter().all(is_pointwise) && gradient.strides[1] == 1).then_some(())?;
        let sides = [self.images, self.slides[0].input, self.slides[1].input];
        let pixels = |images: Images<T>| {
            let even = Images::packed(images.first, [sides[1], sides[2]], images.strides[2].try_into().ok()?);
            let is_even = (0..2).all(|side| sides[side] == 1 || images.strides[side] == even.strides[side]);
            is_even.then_some(Matrix::by_rows(images.first, even.strides[2] as usize))
        };
        Some(Product {
            batch: 1,
            rows: self.filters,
            columns: self.channels,
            depth: sides.iter().product(),
            left: pixels(tangent)?.transposed(),
            right: pixels(input)?,
            addend: None,
            result: Matrix::by_rows(gradient.first, gradient.strides[0].try_into().ok()?),
        })
    }

    /// Calls `work` with this convolution, or, if padding counts, with the unpadded one of a padded copy.
    ///
    /// # Safety
    /// `input` has the elements that this convolution gives it.
    unsafe fn with_padding_read<T: Channel>(
        &self,
        input: Images<T>,
        pool: &dyn ThreadPool,
        work: impl FnOnce(&Self, Images<T>),
    ) {
        if !self.multiplies_padding || self.slides.iter().all(|slide| slide.padding == 0) {
            return work(self, input);
        }
        let slides = self.slides.map(|slide| Slide { input: slide.input + 2 * slide.padding, padding: 0, ..slide });
        let ([down, across], channels) = (self.slides, self.groups * self.channels);
        let mut elements = Scratch::new::<T>(self.images * slides[0].input * slides[1].input * channels);
        let padded = Images::packed(elements.first(), [slides[0].input, slides[1].input], channels);
        let inner = Images { first: padded.at([0, down.padding, across.padding]), ..padded };
        // SAFETY: the caller's promise, and the copy has room for each pixel.
        unsafe { self.copy_groups([input, inner], [down.input, across.input], [self.channels; 2], pool) };
        work(&Self { slides, ..*self }, padded);
    }

    /// Calls `work` with the images as 32-bit lanes. Pairs that cannot be read in place are copied, with a zero after
    /// the odd last channel of each group.
    ///
    /// # Safety
    /// Each image has a `plane` of pixels, and each of those has `channels` in each group.
    unsafe fn with_lanes<T: Channel>(
        &self,
        images: Images<T>,
        plane @ [height, width]: [usize; 2],
        channels: usize,
        pool: &dyn ThreadPool,
        work: impl FnOnce(Images),
    ) {
        let terms = T::TERMS as isize;
        let lanes = |it: Images<T>| Images { first: it.first.cast(), strides: it.strides.map(|stride| stride / terms) };
        if channels.is_multiple_of(T::TERMS) && images.strides.iter().all(|stride| stride % terms == 0) {
            return work(lanes(images));
        }
        let padded = channels.next_multiple_of(T::TERMS);
        let mut elements = Scratch::new::<T>(self.images * height * width * self.groups * padded);
        let copy = Images::packed(elements.first(), plane, self.groups * padded);
        // SAFETY: the caller's promise, and the copy has room for each pixel.
        unsafe { self.copy_groups([images, copy], plane, [channels, padded], pool) };
        work(lanes(copy));
    }

    /// Copies the `channels` of each group of each pixel to places that are `pitch` apart.
    unsafe fn copy_groups<T>(
        &self,
        [from, to]: [Images<T>; 2],
        [height, width]: [usize; 2],
        [channels, pitch]: [usize; 2],
        pool: &dyn ThreadPool,
    ) {
        let threads = threads_for([self.images * height, width, self.groups * channels, COPY_COST], pool);
        for_each_claimed(self.images * height, threads, pool, &|lines| {
            for (image, row) in lines.map(|line| (line / height, line % height)) {
                for column in 0..width {
                    let (from, to) = (from.at([image, row, column]), to.at([image, row, column]));
                    for group in 0..self.groups {
                        // SAFETY: the caller's promise that both have these pixels.
                        unsafe { to.add(group * pitch).copy_from_nonoverlapping(from.add(group * channels), channels) };
                    }
                }
            }
        });
    }
}

impl<T> Images<T> {
    /// Images without gaps between pixels, which are `pitch` elements apart.
    fn packed(first: *mut T, [height, width]: [usize; 2], pitch: usize) -> Self {
        Self { first, strides: [height * width * pitch, width * pitch, pitch].map(|stride| stride as isize) }
    }

    fn offset(&self, [image, row, column]: [usize; 3]) -> isize {
        image as isize * self.strides[0] + row as isize * self.strides[1] + column as isize * self.strides[2]
    }

    fn at(&self, pixel: [usize; 3]) -> *mut T {
        self.first.wrapping_offset(self.offset(pixel))
    }
}
