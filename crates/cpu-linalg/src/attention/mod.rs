//! Scaled dot-product attention, a band of queries at a time, so that the matrix of scores is never stored.
//!
//! The products are ours, and the steps between them are small generated kernels. Long keys are taken a tile at a time,
//! with an online softmax, so that scratch memory does not grow with them. Scores and sums of bfloat16 are
//! float32, and the weights are rounded where eager rounds them: just before they are multiplied.

mod backward;
mod rows;
mod tiled;

use std::cell::Cell;
use std::ops::Range;

use firesteel_cpu::scratch::Scratch;
use firesteel_cpu::{CpuError, Isa, Serial, ThreadPool};
pub use tiled::{Tensor as TiledTensor, TiledAttender};

use self::rows::Links;
use crate::formula::Compiled;
use crate::tiling::{TILE_ROWS, for_each_claimed, share, threads_for};
use crate::{Factor, Matrix, Product};

const BAND_ROWS: usize = 96;
/// A causal band also computes the triangle above its diagonal, which for few keys outweighs the cost of packing.
const SHORT_CAUSAL_BAND_ROWS: usize = 32;
const SHORT_KEYS: usize = 256;
const TILE_KEYS: usize = 4096;
/// Tiles begin at multiples of this.
const KEY_UNIT: usize = 16;

/// A matrix for each head of each batch.
#[derive(Clone, Copy, Debug)]
pub struct Heads<T> {
    pub matrices: Matrix<T>,
    pub head_stride: isize,
}

/// The operands and results of the forward. Each key head serves `heads / key_heads` neighbouring query heads.
#[derive(Clone, Copy, Debug)]
pub struct Attention<T: Factor> {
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
    /// The forward writes it, with a column stride of 1.
    pub output: Heads<T>,
    /// One column: the logarithm of each row's sum of exponentials. The forward writes it.
    pub normalizer: Heads<T::Sum>,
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

pub struct Attender<T: Factor> {
    form: Form,
    products: T::Products,
    /// The most keys that are taken at once.
    tile_keys: usize,
    /// The formulas for rows that have all the keys, and for those of a tile.
    whole_rows: Compiled,
    tile_rows: Compiled,
    quotient: Compiled,
}

/// Some queries of one head, and those keys of a tile that they may see.
struct Band {
    batch: usize,
    head: usize,
    rows: Range<usize>,
    keys: Range<usize>,
}

/// Room for a number for each query and key of a band, as a product gives them and as the next one takes them.
#[derive(Clone, Copy)]
struct Scores<T: Factor> {
    sums: Matrix<T::Sum>,
    /// The same memory, if they are of one type.
    factors: Matrix<T>,
}

impl<T> Heads<T> {
    /// Each `count` heads of one row as one head.
    fn folded(self, count: usize) -> Self {
        let matrices = Matrix { row_stride: self.head_stride, ..self.matrices };
        Self { matrices, head_stride: self.head_stride * count as isize }
    }

    fn at(&self, batch: usize, head: usize, row: usize) -> Matrix<T> {
        let matrix = self.matrices.from(batch, row, 0);
        Matrix { first: matrix.first.wrapping_offset(head as isize * self.head_stride), ..matrix }
    }
}

impl<T: Factor> Attention<T> {
    fn own<U>(&self, heads: &Heads<U>, band: &Band) -> Matrix<U> {
        heads.at(band.batch, band.head, band.rows.start)
    }

    fn shared(&self, heads: &Heads<T>, band: &Band) -> Matrix<T> {
        heads.at(band.batch, band.head / (self.heads / self.key_heads), band.keys.start)
    }

    /// A step of decoding with heads that share their keys as the queries of one head, so that the keys are read once.
    fn with_heads_folded(&self, threads: usize) -> Self {
        let group = self.heads / self.key_heads;
        let suits = |&count: &usize| group.is_multiple_of(count) && self.batch * self.heads / count >= threads;
        let count = (1..=group).rev().find(suits).unwrap_or(1);
        Self {
            heads: self.heads / count,
            queries: count,
            query: self.query.folded(count),
            mask: self.mask.map(|mask| mask.folded(count)),
            output: self.output.folded(count),
            normalizer: self.normalizer.folded(count),
            ..*self
        }
    }

    fn threads(&self, pool: &dyn ThreadPool) -> usize {
        threads_for([self.batch * self.heads, self.queries.max(TILE_ROWS), self.keys, 2 * self.features], pool)
    }
}

impl<T: Factor> Attender<T> {
    /// `None` where we have no vector code.
    pub fn new(form: Form, isa: Isa) -> Result<Option<Self>, CpuError> {
        let Some(products) = T::products(isa) else { return Ok(None) };
        let rows = |is_tile| rows::formula::<T>(form, is_tile).compile(isa);
        let (whole_rows, tile_rows, quotient) = (rows(false)?, rows(true)?, rows::quotient::<T>().compile(isa)?);
        Ok(Some(Self { form, products, tile_keys: TILE_KEYS, whole_rows, tile_rows, quotient }))
    }

    /// The same, with tiles of about `keys`.
    pub fn with_tiles_of(self, keys: usize) -> Self {
        Self { tile_keys: keys.max(1).next_multiple_of(KEY_UNIT), ..self }
    }

    /// A query that may see no key gives zeros.
    ///
    /// # Safety
    /// Every element of the operands is valid, and those of the output and the normalizer are ours alone and distinct.
    /// There is a mask if the form has one, and `key_heads` divides `heads`.
    pub unsafe fn forward(&self, attention: &Attention<T>, pool: &dyn ThreadPool) {
        let (threads, is_decoding) = (attention.threads(pool), attention.queries == 1 && !self.form.causal);
        let attention = &if is_decoding { attention.with_heads_folded(threads) } else { *attention };
        let bands = self.band_count(attention);
        for_each_claimed(attention.batch * attention.heads * bands, threads, pool, &|claims| {
            self.with_rooms(attention, 0, |scores, [room, _]| {
                for index in claims {
                    // The longest causal bands go first, so that no thread is left alone with one.
                    let band = |tile| self.band(attention, index / bands, bands - 1 - index % bands, tile);
                    // SAFETY: the caller's promise, and no two bands share a row of the results.
                    unsafe { self.band_forward(attention, self.tiles(attention).map_while(band), scores, room) };
                }
            });
        });
    }

    /// Takes one band through its `tiles`.
    unsafe fn band_forward(
        &self,
        attention: &Attention<T>,
        tiles: impl Iterator<Item = Band>,
        scores: [Scores<T>; 2],
        room: Matrix<T::Sum>,
    ) {
        let (mut links, mut tiles) = (Links::<_, BAND_ROWS>::new(), tiles.peekable());
        let Some(first) = tiles.peek() else { return };
        let (output, sides @ [rows, features]) =
            (attention.own(&attention.output, first), [first.rows.len(), attention.features]);
        let (sums, links @ [_, totals, decays]) = (output.as_sums().unwrap_or(room), links.columns());
        // SAFETY: as for `forward`.
        unsafe {
            for band in tiles {
                let (values, continues) = (attention.shared(&attention.value, &band), band.keys.start > 0);
                self.weights(attention, &band, scores, links);
                if continues {
                    sums.scale(sides, &decays);
                }
                multiply(&self.products, [rows, band.keys.len(), features], scores[0].factors, values, sums, continues);
            }
            self.quotient.run(sides, &[sums, totals, output.cast()], &[], &Serial);
        }
    }

    fn is_tiled(&self, attention: &Attention<T>) -> bool {
        attention.keys > self.tile_keys
    }

    fn tiles(&self, attention: &Attention<T>) -> impl Iterator<Item = Range<usize>> {
        let (keys, count) = (attention.keys, attention.keys.div_ceil(self.tile_keys));
        (0..count).map(move |index| share(keys, KEY_UNIT, index, count))
    }

    /// Lends this thread's room for a band's scores and, in a backward, its slopes. Where results are rounded, there is
    /// also room for the sums of a band and for `further` rows of sums.
    fn with_rooms(
        &self,
        attention: &Attention<T>,
        further: usize,
        work: impl FnOnce([Scores<T>; 2], [Matrix<T::Sum>; 2]),
    ) {
        thread_local!(static KEPT: Cell<Scratch> = Cell::default());
        // Rows are whole cache lines, and an odd number of them, to spread over the sets.
        let stride = (attention.keys.min(self.tile_keys).div_ceil(16 * T::TERMS) | 1) * 16 * T::TERMS;
        let (rows, features, rounds) = (BAND_ROWS.min(attention.queries), attention.features, usize::from(!T::IS_WIDE));
        let size = rows * (stride + rounds * stride / T::TERMS);
        let all_scores = size * (1 + usize::from(self.form.backward));
        Scratch::lend(&KEPT, all_scores + rounds * (rows + further) * features, |first: *mut T::Sum| {
            let scores = [0, all_scores - size].map(|start| {
                let sums = Matrix::by_rows(first.wrapping_add(start), stride);
                Scores { sums, factors: sums.from(0, rounds * rows, 0).cast() }
            });
            let sums = Matrix::by_rows(first.wrapping_add(all_scores), features);
            work(scores, [sums, sums.from(0, rows, 0)]);
        });
    }

    fn band_count(&self, attention: &Attention<T>) -> usize {
        let short = self.form.causal && attention.keys <= SHORT_KEYS;
        attention.queries.div_ceil(if short { SHORT_CAUSAL_BAND_ROWS * T::TERMS } else { BAND_ROWS })
    }

    /// Band `index` of the head that is `head`-th over all batches, if it sees any key of the tile.
    fn band(&self, attention: &Attention<T>, head: usize, index: usize, tile: Range<usize>) -> Option<Band> {
        let rows = share(attention.queries, TILE_ROWS, index, self.band_count(attention));
        let keys = tile.start..if self.form.causal { tile.end.min(rows.end) } else { tile.end };
        (!keys.is_empty()).then(|| Band { batch: head / attention.heads, head: head % attention.heads, rows, keys })
    }

    /// Gives `scores` the band's weights. A backward also turns `slopes` from the gradient of the weights into that of
    /// the unscaled scores.
    unsafe fn weights(
        &self,
        attention: &Attention<T>,
        band: &Band,
        [scores, slopes]: [Scores<T>; 2],
        [first, second, third]: [Matrix<T::Sum>; 3],
    ) {
        let (query, key) = (attention.own(&attention.query, band), attention.shared(&attention.key, band));
        let normalizer = attention.own(&attention.normalizer, band);
        let mask = attention.mask.map_or(scores.factors, |it| attention.own(&it, band).from(0, 0, band.keys.start));
        let [weights, rounded_slopes, mask] = [scores.factors, slopes.factors, mask].map(|matrix| matrix.cast());
        let matrices = [scores.sums, slopes.sums, weights, rounded_slopes, normalizer, mask, first, second, third];
        let (rows, keys) = (band.rows.len(), band.keys.len());
        let lead = (band.rows.start as i64 - band.keys.start as i64).min(keys as i64);
        let formula = if self.is_tiled(attention) { &self.tile_rows } else { &self.whole_rows };
        // SAFETY: as for `forward`. The kernel touches the mask and the slopes only if its form has them.
        unsafe {
            multiply(&self.products, [rows, attention.features, keys], query, key.transposed(), scores.sums, false);
            formula.run([rows, keys], &matrices, &[attention.scale.to_bits(), lead as u64], &Serial);
        }
    }
}

unsafe fn multiply<T: Factor>(
    products: &T::Products,
    [rows, depth, columns]: [usize; 3],
    left: Matrix<T>,
    right: Matrix<T>,
    result: Matrix<T::Sum>,
    add: bool,
) {
    let product = Product { batch: 1, rows, columns, depth, left, right, addend: add.then_some(result), result };
    // SAFETY: the caller's promise.
    unsafe { T::accumulate(products, &product, &Serial) }
}
