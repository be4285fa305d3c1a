//! The gradients of attention. Each band's weights are computed again.

use std::ops::Range;

use firesteel_cpu::scratch::Scratch;
use firesteel_cpu::{Serial, ThreadPool};

use super::rows::Links;
use super::{Attender, Attention, BAND_ROWS, Band, Gradients, Heads, Scores, multiply};
use crate::tiling::for_each_claimed;
use crate::{Factor, Matrix, Real};

/// Where a band adds its part of the three gradients.
struct Sums<T> {
    query: Matrix<T>,
    key: Matrix<T>,
    value: Matrix<T>,
}

impl<T: Factor> Attender<T> {
    /// # Safety
    /// As for [`Self::forward`], with the three gradients of the operands as the results.
    pub unsafe fn backward(&self, attention: &Attention<T>, gradients: &Gradients<T>, pool: &dyn ThreadPool) {
        let &Attention { batch, heads, queries, features, .. } = attention;
        // A query's gradient waits unrounded from one tile to the next.
        let waits = !T::IS_WIDE && self.is_tiled(attention);
        let mut memory = Scratch::new::<T::Sum>(if waits { batch * heads * queries * features } else { 0 });
        let head_stride = (queries * features) as isize;
        let matrices =
            Matrix { batch_stride: heads as isize * head_stride, ..Matrix::by_rows(memory.first(), features) };
        let waiting = waits.then_some(Heads { matrices, head_stride });
        for tile in self.tiles(attention) {
            // SAFETY: the caller's promise.
            unsafe { self.tile_backward(attention, gradients, waiting, tile, pool) };
        }
    }

    /// Completes the gradients of a tile's keys and values, and adds its part to those of the queries.
    unsafe fn tile_backward(
        &self,
        attention: &Attention<T>,
        gradients: &Gradients<T>,
        waiting: Option<Heads<T::Sum>>,
        tile: Range<usize>,
        pool: &dyn ThreadPool,
    ) {
        let (bands, group) = (self.band_count(attention), attention.heads / attention.key_heads.max(1));
        let (&Attention { key_heads, features, .. }, keys) = (attention, tile.len());
        let (count, threads) = (attention.batch * key_heads, attention.threads(pool));
        // With too few key heads to go round, each is shared by several parts, which keep sums of their own.
        let is_even = count.is_multiple_of(threads) || count >= 4 * threads;
        let parts = if is_even { 1 } else { (2 * threads / count).clamp(2, threads).min(group * bands) };
        let results = |head: usize| {
            [gradients.key, gradients.value].map(|it| it.at(head / key_heads, head % key_heads, tile.start))
        };
        let pair =
            |first: *mut T::Sum| [0, 1].map(|at| Matrix::by_rows(first.wrapping_add(at * keys * features), features));

        let (in_place, size) = (usize::from(T::IS_WIDE), 2 * keys * features);
        let mut spare = Scratch::new::<T::Sum>(if parts > 1 { (parts - in_place) * count * size } else { 0 });
        let spare = Matrix::<T::Sum>::by_rows(spare.first(), size);
        let kept_sums = |head: usize, part: usize| match part.checked_sub(in_place) {
            None => Some(results(head).map(|result| result.cast())),
            Some(part) => (parts > 1).then(|| pair(spare.at(part * count + head, 0))),
        };
        for_each_claimed(count * parts, threads, pool, &|claims| {
            self.with_rooms(attention, 2 * keys, |scores, [band_room, key_room]| {
                for (head, part) in claims.map(|index| (index / parts, index % parts)) {
                    let [key, value] = kept_sums(head, part).unwrap_or_else(|| pair(key_room.first));
                    let band = |index| self.band(attention, head * group + index / bands, index % bands, tile.clone());
                    // SAFETY: the caller's promise, and each part has one thread, and its own sums and bands.
                    unsafe {
                        [key, value].iter().for_each(|sums| sums.fill([keys, features], None));
                        for band in (part..group * bands).step_by(parts).filter_map(band) {
                            let result = attention.own(&gradients.query, &band);
                            let query =
                                waiting.map(|it| attention.own(&it, &band)).or(result.as_sums()).unwrap_or(band_room);
                            self.band_backward(attention, gradients, &band, scores, &Sums { query, key, value });
                            self.round([band.rows.len(), features], query, result);
                        }
                        for (sums, result) in [key, value].into_iter().zip(results(head)).filter(|_| parts == 1) {
                            self.round([keys, features], sums, result);
                        }
                    }
                }
            });
        });
        for_each_claimed(if parts > 1 { 2 * count } else { 0 }, threads, pool, &|claims| {
            for (head, which) in claims.map(|index| (index / 2, index % 2)) {
                let sums = |part| kept_sums(head, part).expect("shared heads keep their sums")[which];
                // SAFETY: as above, and each total has one thread.
                unsafe {
                    (1..parts).for_each(|part| sums(0).add([keys, features], &sums(part)));
                    self.round([keys, features], sums(0), results(head)[which]);
                }
            }
        });
    }

    /// Wide sums are their own result.
    unsafe fn round(&self, sides: [usize; 2], sums: Matrix<T::Sum>, result: Matrix<T>) {
        if !T::IS_WIDE {
            let mut one = T::Sum::ONE;
            // SAFETY: as for `backward`.
            unsafe { self.quotient.run(sides, &[sums, Matrix::by_rows(&raw mut one, 0), result.cast()], &[], &Serial) };
        }
    }

    unsafe fn band_backward(
        &self,
        attention: &Attention<T>,
        gradients: &Gradients<T>,
        band: &Band,
        scores @ [weights, slopes]: [Scores<T>; 2],
        sums: &Sums<T::Sum>,
    ) {
        let (own, shared) = (|heads| attention.own(heads, band), |heads| attention.shared(heads, band));
        let (rows, keys, features) = (band.rows.len(), band.keys.len(), attention.features);
        let (output, tangent, continues) = (own(&attention.output), own(&gradients.output), band.keys.start > 0);
        let (products, mut links) = (&self.products, Links::<_, BAND_ROWS>::new());
        // SAFETY: as for `backward`.
        unsafe {
            let links @ [means, ..] = links.columns();
            // The weighted mean of a row's slopes is its output times that output's gradient.
            for row in (0..rows).filter(|_| self.is_tiled(attention)) {
                let terms = (0..features).map(|at| (*output.at(row, at)).widened() * (*tangent.at(row, at)).widened());
                *means.at(row, 0) = terms.fold(T::Sum::default(), |sum, term| sum + term);
            }
            multiply(
                products,
                [rows, features, keys],
                tangent,
                shared(&attention.value).transposed(),
                slopes.sums,
                false,
            );
            self.weights(attention, band, scores, links);
            let [weights, slopes] = [weights.factors, slopes.factors];
            multiply(products, [rows, keys, features], slopes, shared(&attention.key), sums.query, continues);
            multiply(products, [keys, rows, features], slopes.transposed(), own(&attention.query), sums.key, true);
            multiply(products, [keys, rows, features], weights.transposed(), tangent, sums.value, true);
        }
    }
}
