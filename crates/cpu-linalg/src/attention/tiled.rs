//! [`Tiled`] attention: a band of rows at a time, over runs of its live tiles.

use std::ops::Range;

use firesteel_cpu::scratch::Scratch;
use firesteel_cpu::{CpuError, Isa, Serial, ThreadPool};
use firesteel_ir::kernel::Int;
use firesteel_ir::structured::{Tiled, TiledTensors};
use firesteel_ir::{Reduction, Unary};
use smallvec::SmallVec;

use super::{Form, Heads, rows};
use crate::formula::{Compiled, Formula};
use crate::tiling::{TILE_ROWS, for_each_claimed, threads_for};
use crate::{Epilogue, Matrix, Multiplier, Real};

const SIDE: usize = Tiled::SIDE as usize;
/// The most columns that are taken at once, so that a band's products and weights stay in the cache.
const RUN: usize = 8 * SIDE;
/// An odd number of cache lines, to spread the rows over the sets.
const PITCH: usize = RUN + 16;

/// One of [`TiledTensors`], whose elements are bytes, bools or numbers by its role.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub first: *mut u8,
    /// Those of a captured tensor mean nothing.
    pub sizes: [usize; 4],
    pub strides: [isize; 4],
}

// SAFETY: threads write different rows of the results, and only read the rest.
unsafe impl Sync for Tensor {}

pub struct TiledAttender<T> {
    products: usize,
    locals: usize,
    multiplier: Multiplier<T>,
    weights: Epilogue,
    /// That of a sum, and the division that ends it.
    softmax: Option<[Compiled; 2]>,
    /// That of a total, which takes the place of `total`.
    normalizer: Option<Compiled>,
    total: Compiled,
    copy: Compiled,
}

/// Some rows of one head of a run, and the memory that one thread works in.
struct Band<'a, T> {
    tensors: &'a TiledTensors<Tensor>,
    sizes: [usize; 4],
    params: &'a [u64],
    locals: &'a [Matrix<T>],
    batch: usize,
    head: usize,
    rows: Range<usize>,
}

impl<T> Band<'_, T> {
    /// The band's matrix of a tensor, from `position` on.
    fn of<U>(&self, Tensor { first, sizes, strides }: &Tensor, position: usize) -> Matrix<U> {
        let matrices =
            Matrix { first: first.cast(), batch_stride: strides[0], row_stride: strides[2], column_stride: strides[3] };
        let (batch, head) = (self.batch / (self.sizes[0] / sizes[0]), self.head / (self.sizes[1] / sizes[1]));
        Heads { matrices, head_stride: strides[1] }.at(batch, head, position)
    }

    /// # Safety
    /// The live tiles are valid.
    unsafe fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let (live, columns, mut next) = (self.of::<u8>(&self.tensors.live, self.rows.start / SIDE), self.sizes[3], 0);
        // SAFETY: the caller's promise.
        let is_live = move |column: usize| column < columns && unsafe { *live.at(0, column / SIDE) } != 0;
        std::iter::from_fn(move || {
            let start = (next..columns).step_by(SIDE).find(|&column| is_live(column))?;
            next = start + SIDE * (start..start + RUN).step_by(SIDE).take_while(|&column| is_live(column)).count();
            Some(start..next.min(columns))
        })
    }
}

/// Brings a row's sum of exponentials and its largest weight up to date with a further run of weights.
fn normalizer<T: Real>() -> Formula {
    let (f, [weights, sum, peak]) = (Formula::new(T::DTYPE, 3), [0, 1, 2]);
    let highest = f.load(weights).reduce(Reduction::Max).max(f.load_column(peak));
    let shift = highest.replacing(f64::NEG_INFINITY, 0.0);
    let earlier = f.load_column(sum) * (f.load_column(peak) - shift).unary(Unary::Exp);
    f.store_column(sum, earlier + (f.load(weights) - shift).unary(Unary::Exp).reduce(Reduction::Sum));
    f.store_column(peak, highest);
    f
}

impl<T: Real> TiledAttender<T> {
    /// `None` where we have no vector code.
    pub fn new(op: &Tiled, isa: Isa) -> Result<Option<Self>, CpuError> {
        let Some(multiplier) = T::multiplier(isa) else { return Ok(None) };
        let (mut kernel, [.., row, column]) = (op.kernel.clone(), Tiled::AXES);
        for local in kernel.addresses_mut().filter(|address| address.buffer < op.locals()) {
            local.strides = vec![(row, Int::Const(PITCH as i64)), (column, Int::Const(1))];
        }
        let softmax = || {
            let weights = rows::formula::<T>(Form { causal: false, masked: false, backward: false }, true);
            Ok::<_, CpuError>([weights.compile(isa)?, rows::quotient::<T>().compile(isa)?])
        };
        let total = Formula::new(T::DTYPE, 2);
        total.store_column(1, total.load_column(1) + total.load(0).reduce(Reduction::Sum));
        let copy = Formula::new(T::DTYPE, 2);
        copy.store(1, copy.load(0));
        Ok(Some(Self {
            products: op.products,
            locals: op.locals(),
            multiplier,
            weights: Epilogue::compile(&kernel, isa)?,
            softmax: (op.softmax && op.sums > 0).then(softmax).transpose()?,
            normalizer: (op.softmax && op.sums == 0).then(|| normalizer::<T>().compile(isa)).transpose()?,
            copy: copy.compile(isa)?,
            total: total.compile(isa)?,
        }))
    }

    /// `sizes` are the kernel's extents, and `params` its parameters.
    ///
    /// # Safety
    /// The tensors are valid and fit the sizes. The results are ours alone, and the features of a sum are neighbours.
    pub unsafe fn run(&self, tensors: &TiledTensors<Tensor>, sizes: [usize; 4], params: &[u64], pool: &dyn ThreadPool) {
        let ([batches, heads, rows, columns], bands) = (sizes, sizes[2].div_ceil(SIDE));
        let threads = threads_for([batches * heads, rows.max(TILE_ROWS), columns, 2 * SIDE], pool);
        for_each_claimed(batches * heads * bands, threads, pool, &|claims| {
            let height = rows.min(SIDE);
            let mut memory = Scratch::new::<T>(self.locals * height * PITCH);
            let all = Matrix::<T>::by_rows(memory.first(), PITCH);
            let locals: SmallVec<[_; 4]> = (0..self.locals).map(|at| all.from(0, at * height, 0)).collect();
            for (head, start) in claims.map(|index| (index / bands, index % bands * SIDE)) {
                let (batch, head, rows) = (head / heads, head % heads, start..rows.min(start + SIDE));
                // SAFETY: the caller's promise, and no two bands share a row of the results.
                unsafe { self.band(&Band { tensors, sizes, params, locals: &locals, batch, head, rows }) };
            }
        });
    }

    unsafe fn band(&self, band: &Band<T>) {
        let (TiledTensors { values, sums, totals, stored, .. }, height) = (band.tensors, band.rows.len());
        let own = |result: &Tensor| band.of::<T>(result, band.rows.start);
        let mut links = rows::Links::<T, SIDE>::new();
        let [peaks, denominators, decays] = links.columns();
        // SAFETY: as for `run`.
        unsafe {
            sums.iter().chain(totals).for_each(|result| own(result).fill([height, result.sizes[3]], None));
            for (turn, columns) in band.runs().enumerate() {
                self.fill_weights(band, &columns);
                let (weights, sides) = (&band.locals[self.products..], [height, columns.len()]);
                if let Some([softmax, _]) = &self.softmax {
                    let (it, normalizer) = (weights[0], own(&totals[0]));
                    let matrices = [it, it, it, it, normalizer, it, peaks, denominators, decays];
                    softmax.run(sides, &matrices, &[1f64.to_bits(), 0], &Serial);
                    if turn > 0 {
                        own(&sums[0]).scale([height, sums[0].sizes[3]], &decays);
                    }
                }
                for ((&weight, values), sum) in weights.iter().zip(values).zip(sums) {
                    let sides = [height, columns.len(), sum.sizes[3]];
                    super::multiply(
                        &self.multiplier,
                        sides,
                        weight,
                        band.of(values, columns.start),
                        own(sum),
                        turn > 0,
                    );
                }
                for (&weight, total) in weights[sums.len()..].iter().zip(totals) {
                    match &self.normalizer {
                        Some(normalizer) => normalizer.run(sides, &[weight, own(total), peaks], &[], &Serial),
                        None => self.total.run(sides, &[weight, own(total)], &[], &Serial),
                    }
                }
                if let Some((stored, &weight)) = stored.as_ref().zip(weights.last()) {
                    self.copy.run(sides, &[weight, own(stored).from(0, 0, columns.start)], &[], &Serial);
                }
            }
            if let Some([_, quotient]) = &self.softmax {
                quotient.run([height, sums[0].sizes[3]], &[own(&sums[0]), denominators, own(&sums[0])], &[], &Serial);
            }
            for row in (0..height).filter(|_| self.softmax.is_some() || self.normalizer.is_some()) {
                let peak = *peaks.at(row, 0);
                *own(&totals[1]).at(row, 0) = peak;
                if peak == T::NEG_INFINITY && self.softmax.is_some() {
                    *own(&totals[0]).at(row, 0) = peak;
                }
            }
        }
    }

    unsafe fn fill_weights(&self, band: &Band<T>, columns: &Range<usize>) {
        let Band { tensors, rows, .. } = band;
        // The kernel counts from the first row and column of the whole.
        let origin = |local: &Matrix<T>| local.first.wrapping_sub(rows.start * PITCH + columns.start).cast();
        let buffers: SmallVec<[*mut u8; 16]> =
            band.locals.iter().map(origin).chain(tensors.captured.iter().map(|tensor| tensor.first)).collect();
        // SAFETY: as for `run`.
        unsafe {
            for ([left, right], &product) in tensors.factors.iter().zip(band.locals) {
                let (sides, right) =
                    ([rows.len(), left.sizes[3], columns.len()], band.of(right, columns.start).transposed());
                super::multiply::<T>(&self.multiplier, sides, band.of(left, rows.start), right, product, false);
            }
            let corner = [band.batch, band.head, rows.start, columns.start];
            self.weights.bind(&buffers, band.params).run_at(&corner, [rows.len(), columns.len()]);
        }
    }
}
