//! Scaled dot-product attention, a band of queries at a time, so that the matrix of scores is never stored.
//!
//! The products are ours, and the steps between them are two small generated kernels.

mod rows;

use std::ops::Range;

use firesteel_cpu::{CpuError, CpuKernel, Isa, Serial, ThreadPool};

use self::rows::Params;
use crate::tiling::{TILE_ROWS, for_each_claimed, share, threads_for};
use crate::{Matrix, Multiplier, Product, Real};

const BAND_ROWS: usize = 96;
/// A causal band also computes the triangle above its diagonal, which for few keys outweighs the cost of packing.
const SHORT_CAUSAL_BAND_ROWS: usize = 32;
const SHORT_KEYS: usize = 256;

/// A matrix for each head of each batch.
#[derive(Clone, Copy, Debug)]
pub struct Heads<T> {
    pub matrices: Matrix<T>,
    pub head_stride: isize,
}

/// The operands of the forward. Each key head serves `heads / key_heads` neighbouring query heads.
#[derive(Clone, Copy, Debug)]
pub struct Attention<T> {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub features: usize,
    pub scale: f64,
    pub query: Heads<T>,
    pub key: Heads<T>,
    pub value: Heads<T>,
    /// Added to the scores. Its column stride is 1.
    pub mask: Option<Heads<T>>,
    /// One column: the logarithm of each row's sum of exponentials. The forward writes it.
    pub normalizer: Heads<T>,
}

/// Their column strides are 1, except that of `output`.
#[derive(Clone, Copy, Debug)]
pub struct Gradients<T> {
    pub output: Heads<T>,
    pub query: Heads<T>,
    pub key: Heads<T>,
    pub value: Heads<T>,
}

/// Which attention to compute, in which direction.
#[derive(Clone, Copy, Debug)]
pub struct Form {
    /// Query `i` sees keys `0..=i`.
    pub causal: bool,
    pub masked: bool,
    pub backward: bool,
}

pub struct Attender<T> {
    form: Form,
    multiplier: Multiplier<T>,
    rows: CpuKernel,
}

/// Some queries of one head, and the keys that they may see.
struct Band {
    batch: usize,
    head: usize,
    rows: Range<usize>,
    keys: usize,
}

impl<T> Heads<T> {
    fn at(&self, batch: usize, head: usize, row: usize) -> Matrix<T> {
        let matrix = self.matrices.from(batch, row, 0);
        Matrix { first: matrix.first.wrapping_offset(head as isize * self.head_stride), ..matrix }
    }
}

impl<T> Attention<T> {
    fn own(&self, heads: &Heads<T>, band: &Band) -> Matrix<T> {
        heads.at(band.batch, band.head, band.rows.start)
    }

    fn shared(&self, heads: &Heads<T>, band: &Band) -> Matrix<T> {
        heads.at(band.batch, band.head / (self.heads / self.key_heads), 0)
    }

    /// Room for a band's scores. Its rows are whole cache lines, and an odd number of them, to spread over the sets.
    fn scores(&self, memory: &mut Vec<T>) -> Matrix<T>
    where
        T: Real,
    {
        let stride = (self.keys.div_ceil(16) | 1) * 16;
        memory.resize(BAND_ROWS.min(self.queries) * stride, T::default());
        Matrix { first: memory.as_mut_ptr(), batch_stride: 0, row_stride: stride as isize, column_stride: 1 }
    }

    fn threads(&self, pool: &dyn ThreadPool) -> usize {
        threads_for([self.batch * self.heads, self.queries, self.keys, 2 * self.features], pool)
    }
}

impl<T: Real> Attender<T> {
    /// `None` where we have no vector code.
    pub fn new(form: Form, isa: Isa) -> Result<Option<Self>, CpuError> {
        let Some(multiplier) = T::multiplier(isa) else { return Ok(None) };
        Ok(Some(Self { form, multiplier, rows: CpuKernel::compile(&rows::kernel(T::DTYPE, form), isa)? }))
    }

    /// A query that may see no key gives zeros.
    ///
    /// # Safety
    /// Every element of the operands is valid, and those of `output` and the normalizer are ours alone and distinct.
    /// There is a mask if the form has one, and `key_heads` divides `heads`.
    pub unsafe fn forward(&self, attention: &Attention<T>, output: &Heads<T>, pool: &dyn ThreadPool) {
        let bands = self.band_count(attention);
        let count = attention.batch * attention.heads * bands;
        for_each_claimed(count, attention.threads(pool), pool, &|claims| {
            let mut memory = Vec::new();
            let scores = attention.scores(&mut memory);
            for index in claims {
                // The longest causal bands go first, so that no thread is left alone with one.
                let band = self.band(attention, index / bands, bands - 1 - index % bands);
                let sides = [band.rows.len(), band.keys, attention.features];
                // SAFETY: the caller's promise, and no two bands share a row of the results.
                unsafe {
                    self.weights(attention, &band, scores, scores);
                    self.multiply(
                        sides,
                        scores,
                        attention.shared(&attention.value, &band),
                        attention.own(output, &band),
                        false,
                    );
                }
            }
        });
    }

    /// # Safety
    /// As for [`Self::forward`], with the three gradients of the operands as the results.
    pub unsafe fn backward(&self, attention: &Attention<T>, gradients: &Gradients<T>, pool: &dyn ThreadPool) {
        let (bands, group) = (self.band_count(attention), attention.heads / attention.key_heads.max(1));
        for_each_claimed(attention.batch * attention.key_heads, attention.threads(pool), pool, &|claims| {
            let mut memory = [Vec::new(), Vec::new()];
            let [weights, slopes] = memory.each_mut().map(|memory| attention.scores(memory));
            for key_head in claims {
                for sums in [&gradients.key, &gradients.value] {
                    let sums = sums.at(key_head / attention.key_heads, key_head % attention.key_heads, 0);
                    // SAFETY: the caller's promise, and each key head has one thread.
                    (0..attention.keys).for_each(|row| unsafe { sums.at(row, 0).write_bytes(0, attention.features) });
                }
                for index in 0..group * bands {
                    let band = self.band(attention, key_head * group + index / bands, index % bands);
                    // SAFETY: as above.
                    unsafe { self.band_backward(attention, gradients, &band, weights, slopes) };
                }
            }
        });
    }

    unsafe fn band_backward(
        &self,
        attention: &Attention<T>,
        gradients: &Gradients<T>,
        band: &Band,
        weights: Matrix<T>,
        slopes: Matrix<T>,
    ) {
        let (own, shared) = (|heads| attention.own(heads, band), |heads| attention.shared(heads, band));
        let (rows, keys, features) = (band.rows.len(), band.keys, attention.features);
        // SAFETY: as for `backward`.
        unsafe {
            self.multiply(
                [rows, features, keys],
                own(&gradients.output),
                shared(&attention.value).transposed(),
                slopes,
                false,
            );
            self.weights(attention, band, weights, slopes);
            self.multiply([rows, keys, features], slopes, shared(&attention.key), own(&gradients.query), false);
            self.multiply(
                [keys, rows, features],
                slopes.transposed(),
                own(&attention.query),
                shared(&gradients.key),
                true,
            );
            self.multiply(
                [keys, rows, features],
                weights.transposed(),
                own(&gradients.output),
                shared(&gradients.value),
                true,
            );
        }
    }

    fn band_count(&self, attention: &Attention<T>) -> usize {
        let short = self.form.causal && attention.keys <= SHORT_KEYS;
        attention.queries.div_ceil(if short { SHORT_CAUSAL_BAND_ROWS } else { BAND_ROWS })
    }

    /// Band `index` of the head that is `head`-th over all batches.
    fn band(&self, attention: &Attention<T>, head: usize, index: usize) -> Band {
        let rows = share(attention.queries, TILE_ROWS, index, self.band_count(attention));
        let keys = if self.form.causal { attention.keys.min(rows.end) } else { attention.keys };
        Band { batch: head / attention.heads, head: head % attention.heads, rows, keys }
    }

    /// Fills `weights` with the band's softmax. A backward also turns `slopes` from the gradient of the weights into
    /// that of the unscaled scores.
    unsafe fn weights(&self, attention: &Attention<T>, band: &Band, weights: Matrix<T>, slopes: Matrix<T>) {
        let (query, key) = (attention.own(&attention.query, band), attention.shared(&attention.key, band));
        let normalizer = attention.own(&attention.normalizer, band);
        let mask = attention.mask.as_ref().map_or(weights, |mask| attention.own(mask, band));
        let params = Params {
            rows: band.rows.clone(),
            keys: band.keys,
            strides: [weights, normalizer, mask].map(|matrix| matrix.row_stride),
            scale: attention.scale,
        };
        let buffers = [weights, normalizer, mask, slopes].map(|matrix| matrix.first.cast());
        // SAFETY: as for `forward`. The kernel touches the mask and the slopes only if its form has them.
        unsafe {
            self.multiply([band.rows.len(), attention.features, band.keys], query, key.transposed(), weights, false);
            self.rows.run(&buffers, &params.words(), &Serial).expect("the kernel has no checks");
        }
    }

    unsafe fn multiply(
        &self,
        [rows, depth, columns]: [usize; 3],
        left: Matrix<T>,
        right: Matrix<T>,
        result: Matrix<T>,
        add: bool,
    ) {
        let product = Product { batch: 1, rows, columns, depth, left, right, addend: add.then_some(result), result };
        // SAFETY: the caller's promise.
        unsafe { self.multiplier.run(&product, &Serial) }
    }
}
