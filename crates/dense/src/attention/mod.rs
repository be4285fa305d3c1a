//! Scaled dot-product attention, a band of queries at a time, so that the matrix of scores is never stored.
//!
//! The products are ours, and the steps between them are two small generated kernels.

mod rows;

use std::ops::Range;

use firesteel_cpu::{CpuError, Isa, Serial, ThreadPool};

use crate::formula::Compiled;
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
    rows: Compiled,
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
        Matrix::by_rows(memory.as_mut_ptr(), stride)
    }

    fn threads(&self, pool: &dyn ThreadPool) -> usize {
        threads_for([self.batch * self.heads, self.queries.max(TILE_ROWS), self.keys, 2 * self.features], pool)
    }
}

impl<T: Real> Attender<T> {
    /// `None` where we have no vector code.
    pub fn new(form: Form, isa: Isa) -> Result<Option<Self>, CpuError> {
        let Some(multiplier) = T::multiplier(isa) else { return Ok(None) };
        Ok(Some(Self { form, multiplier, rows: rows::formula(T::DTYPE, form).compile(isa)? }))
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
        let &Attention { key_heads, keys, features, .. } = attention;
        let (count, threads) = (attention.batch * key_heads, attention.threads(pool));
        // With too few key heads to go round, each is shared by several parts, which keep sums of their own.
        let is_even = count.is_multiple_of(threads) || count >= 4 * threads;
        let parts = if is_even { 1 } else { (2 * threads / count).clamp(2, threads).min(group * bands) };
        let mut spare = vec![T::default(); (parts - 1) * count * 2 * keys * features];
        let (batch_stride, row_stride) = ((keys * features) as isize, features as isize);
        let spare = Matrix { first: spare.as_mut_ptr(), batch_stride, row_stride, column_stride: 1 };
        let sums = |head: usize, part: usize| match part.checked_sub(1) {
            None => [gradients.key, gradients.value].map(|sums| sums.at(head / key_heads, head % key_heads, 0)),
            Some(part) => [0, 1].map(|which| spare.from((part * count + head) * 2 + which, 0, 0)),
        };
        for_each_claimed(count * parts, threads, pool, &|claims| {
            let mut memory = [Vec::new(), Vec::new()];
            let scores = memory.each_mut().map(|memory| attention.scores(memory));
            for (head, part) in claims.map(|index| (index / parts, index % parts)) {
                let sums = sums(head, part);
                // SAFETY: the caller's promise, and each part has one thread, and its own sums and bands.
                unsafe {
                    sums.iter().for_each(|sums| sums.fill([keys, features], None));
                    for index in (part..group * bands).step_by(parts) {
                        let band = self.band(attention, head * group + index / bands, index % bands);
                        self.band_backward(attention, gradients, &band, scores, sums);
                    }
                }
            }
        });
        for_each_claimed(if parts > 1 { 2 * count } else { 0 }, threads, pool, &|claims| {
            for (head, which) in claims.map(|index| (index / 2, index % 2)) {
                // SAFETY: as above, and each total has one thread.
                (1..parts)
                    .for_each(|part| unsafe { sums(head, 0)[which].add([keys, features], &sums(head, part)[which]) });
            }
        });
    }

    unsafe fn band_backward(
        &self,
        attention: &Attention<T>,
        gradients: &Gradients<T>,
        band: &Band,
        [weights, slopes]: [Matrix<T>; 2],
        [of_key, of_value]: [Matrix<T>; 2],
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
            self.multiply([keys, rows, features], slopes.transposed(), own(&attention.query), of_key, true);
            self.multiply([keys, rows, features], weights.transposed(), own(&gradients.output), of_value, true);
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
        let words = [attention.scale.to_bits(), band.rows.start as u64];
        // SAFETY: as for `forward`. The kernel touches the mask and the slopes only if its form has them.
        unsafe {
            self.multiply([band.rows.len(), attention.features, band.keys], query, key.transposed(), weights, false);
            self.rows.run([band.rows.len(), band.keys], &[weights, normalizer, mask, slopes], &words, &Serial);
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
