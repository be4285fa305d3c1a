//! Convolution of channels-last `f32` images, and its gradients, with no unfolded copy of the input.
//!
//! All three are sums of products over the taps that meet the image. `geometry` finds which those are, so padding
//! costs nothing and a weight that is not finite spoils only what it really touches. `gather` computes the output and
//! the input's gradient, and `correlate` the weight's; both describe their work to the one inner loop in `sweep`.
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
use panels::Weights;
use sweep::Sweep;

use crate::tiling::threads_for;
use crate::{Finish, Matrix, Multiplier, Product};

/// A product never splits its depth, so it needs this many weights for each thread to be the quicker way to their gradient.
const WEIGHTS_OF_A_THREAD: usize = 1 << 13;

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
pub struct Images {
    pub first: *mut f32,
    /// To the next image, row and pixel, in elements.
    pub strides: [isize; 3],
}

/// A weight in memory. Its taps are numbered row by row.
#[derive(Clone, Copy, Debug)]
pub struct Filters {
    pub first: *mut f32,
    /// To the next filter, channel and tap, in elements.
    pub strides: [isize; 3],
}

// SAFETY: they only describe memory. Whoever computes with them promises that the memory is theirs for that long.
unsafe impl Sync for Images {}
// SAFETY: as above.
unsafe impl Sync for Filters {}

/// The inner loops for one instruction set.
#[derive(Clone, Copy)]
pub struct Convolver {
    sweep: unsafe fn(&Sweep),
    /// Copies so many rows and columns from one matrix to another.
    copy: unsafe fn(&Matrix<f32>, &Matrix<f32>, [usize; 2]),
    multiplier: Multiplier<f32>,
    /// The elements of a vector, and of a row of a register tile.
    lanes: usize,
    width: usize,
}

impl Convolver {
    /// `None` where we have no vector code.
    pub fn new(isa: Isa) -> Option<Self> {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 if isa.is_available() => Some(registers::AVX2),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 if isa.is_available() => Some(registers::AVX512),
            _ => None,
        }
    }

    /// `finish` gets each part of the output as soon as it is final, as part of a matrix with a row for each pixel.
    ///
    /// # Safety
    /// Each tensor has the elements that `convolution` gives it, and `bias` is null or has one for each channel of
    /// the result. No two elements of the result coincide, and nothing else touches them, or writes to the operands,
    /// until this returns.
    pub unsafe fn output(
        &self,
        convolution: &Convolution,
        (input, weight, bias): (Images, Filters, *const f32),
        output: Images,
        pool: &dyn ThreadPool,
        finish: &Finish,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            convolution.with_padding_read(input, |convolution, source| {
                let (zones, weights) =
                    (convolution.slides.map(|it| it.output_zones()), Weights::by_filter(convolution, weight));
                Gather { convolver: self, convolution, source, target: output, weights, bias, zones }.run(pool, finish);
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
        (tangent, weight, bias): (Images, Filters, *const f32),
        gradient: Images,
        pool: &dyn ThreadPool,
    ) {
        let (zones, weights) =
            (convolution.slides.map(|it| it.input_zones()), Weights::by_channel(convolution, weight));
        // SAFETY: the caller's promise.
        unsafe {
            Gather { convolver: self, convolution, source: tangent, target: gradient, weights, bias, zones }
                .run(pool, &|_| ())
        }
    }

    /// # Safety
    /// As for [`Self::output`], and the gradient has no gaps.
    pub unsafe fn weight_gradient(
        &self,
        convolution: &Convolution,
        (input, tangent): (Images, Images),
        gradient: Filters,
        pool: &dyn ThreadPool,
    ) {
        let is_wide = convolution.filters * convolution.channels >= WEIGHTS_OF_A_THREAD * pool.threads();
        if let Some(product) = convolution.pointwise_gradient(input, tangent, gradient).filter(|_| is_wide) {
            // SAFETY: the caller's promise, for the same elements.
            return unsafe { self.multiplier.run(&product, pool) };
        }
        // SAFETY: the caller's promise.
        unsafe {
            convolution.with_padding_read(input, |convolution, input| {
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
    fn pointwise_gradient(&self, input: Images, tangent: Images, gradient: Filters) -> Option<Product<f32>> {
        let is_pointwise =
            |slide: &Slide| (slide.taps, slide.stride, slide.padding, slide.input) == (1, 1, 0, slide.output);
        (self.groups == 1 && self.slides.iter().all(is_pointwise) && gradient.strides[1] == 1).then_some(())?;
        let sides = [self.images, self.slides[0].input, self.slides[1].input];
        let pixels = |images: Images| {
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
    unsafe fn with_padding_read(&self, input: Images, work: impl FnOnce(&Self, Images)) {
        if !self.multiplies_padding || self.slides.iter().all(|slide| slide.padding == 0) {
            return work(self, input);
        }
        let slides = self.slides.map(|slide| Slide { input: slide.input + 2 * slide.padding, padding: 0, ..slide });
        let ([down, across], channels) = (self.slides, self.groups * self.channels);
        let mut elements = Scratch::new::<f32>(self.images * slides[0].input * slides[1].input * channels);
        let padded = Images::packed(elements.first(), [slides[0].input, slides[1].input], channels);
        for (image, row) in (0..self.images).flat_map(|image| (0..down.input).map(move |row| (image, row))) {
            for column in 0..across.input {
                let to = padded.at([image, row + down.padding, column + across.padding]);
                // SAFETY: the pixel is within the input, and its place within the copy.
                unsafe { to.copy_from_nonoverlapping(input.at([image, row, column]), channels) };
            }
        }
        work(&Self { slides, ..*self }, padded);
    }
}

impl Images {
    /// Images without gaps between pixels, which are `pitch` elements apart.
    fn packed(first: *mut f32, [height, width]: [usize; 2], pitch: usize) -> Self {
        Self { first, strides: [height * width * pitch, width * pitch, pitch].map(|stride| stride as isize) }
    }

    fn offset(&self, [image, row, column]: [usize; 3]) -> isize {
        image as isize * self.strides[0] + row as isize * self.strides[1] + column as isize * self.strides[2]
    }

    fn at(&self, pixel: [usize; 3]) -> *mut f32 {
        self.first.wrapping_offset(self.offset(pixel))
    }
}
