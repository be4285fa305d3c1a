//! Matrix products: which method suits a shape, and how it is run on several threads.

use firesteel_cpu::{Serial, ThreadPool};

use crate::tiling::{FEWEST_ROWS, Rectangle, TILE_ROWS, for_each_claimed, for_each_rectangle, threads_for};
use crate::{Matrix, Product, Real, deep, gram};

/// With no more rows than this, packing the right matrix costs more than it saves.
pub(crate) const FEW_ROWS: usize = 2 * TILE_ROWS;
/// With more rows than this, packing it is a small part of the work.
const FEW_DOZEN_ROWS: usize = 192;
/// A dot product ends in a sum across its lanes, which takes this many terms for each row to repay.
const DOT_TERMS_PER_ROW: usize = 16;
/// A right matrix that spans no more than this stays in the first-level cache wherever it lies.
pub(crate) const NEAR_BYTES: usize = 20 << 10;
const SHORT_ROW_BYTES: usize = 1 << 10;
/// The terms and columns of a block of a product that waits for memory.
pub(crate) const SMALL_BLOCK: [usize; 2] = [128, 256];
/// A left matrix is read where it lies if it crosses no more than this many tiles.
const FEW_TILES: usize = 4;

/// Is told of each part of the result once it is final, on the thread that computed it. The parts are disjoint.
pub type Finish<'a> = dyn Fn(&Rectangle) + Sync + 'a;

/// The routines that compute products, for one element type and instruction set.
#[derive(Clone, Copy)]
pub struct Multiplier<T> {
    pub(crate) rectangle: unsafe fn(&Product<T>, Method, &Rectangle, Option<&Finish>),
    /// Packs `depth` by `columns` elements as panels of `width` columns.
    pub(crate) pack_panels: unsafe fn(from: &Matrix<T>, depth: usize, columns: usize, to: *mut T),
    pub(crate) spin: unsafe fn(rounds: usize) -> usize,
    /// The columns of one register tile.
    pub(crate) width: usize,
}

/// It depends on the whole product and never on a thread's part, so that each element is summed in one order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// A few rows against columns that each lie in a line, with vectors along the depth.
    Dots,
    /// A few dozen rows against such columns, with vectors along the columns of the result.
    FewRows,
    /// Register tiles, with vectors along the rows of the result.
    Tiles { packs_left: bool, right: Right },
}

/// How tiles get at the right matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Right {
    /// It is small, and read where it lies.
    Near,
    /// It is read once, where it lies, a few rows at a time.
    Streamed,
    /// It is copied into panels, a block at a time.
    Copied,
    /// The same in small blocks, as [`Product::waits_for_rows`].
    Trickled,
    /// The caller has made the panels.
    Packed,
}

impl Method {
    /// The way to read a column-major right matrix where it lies, if that is quicker than packing it.
    pub(crate) fn in_place([rows, depth, columns]: [usize; 3]) -> Option<Self> {
        if rows <= FEW_ROWS && depth >= DOT_TERMS_PER_ROW * rows {
            return Some(Self::Dots);
        }
        // It transposes the left matrix, on every thread, and the result, to spare transposing the right matrix.
        let transposes_less = rows.saturating_mul(2 * depth + columns) <= depth.saturating_mul(columns);
        (rows <= FEW_DOZEN_ROWS && depth > 0 && transposes_less).then_some(Self::FewRows)
    }

    /// The fewest rows and columns that a thread should take, where a register tile has `width`.
    pub(crate) fn smallest_part(self, width: usize) -> [usize; 2] {
        if self == Self::FewRows { [FEW_DOZEN_ROWS, width / 2] } else { [FEWEST_ROWS, width] }
    }
}

impl<T: Real> Multiplier<T> {
    /// # Safety
    /// Every element of the four batches is valid, no two of the result's coincide, and nothing else writes to any
    /// of them, or reads the result, until this returns. The addend may be the result itself.
    pub unsafe fn run(&self, product: &Product<T>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise.
        unsafe { self.run_finishing(product, None, pool) }
    }

    /// As [`Self::run`], and calls `finish` on each part of the result while that is still in the cache.
    ///
    /// # Safety
    /// As for [`Self::run`], except that `finish` may use the part of the result that it is given.
    pub unsafe fn run_then(&self, product: &Product<T>, pool: &dyn ThreadPool, finish: &Finish) {
        // SAFETY: the caller's promise.
        unsafe { self.run_finishing(product, Some(finish), pool) }
    }

    unsafe fn run_finishing(&self, product: &Product<T>, finish: Option<&Finish>, pool: &dyn ThreadPool) {
        let product = &product.with_contiguous_rows();
        if product.is_gram() {
            // SAFETY: the caller's promise, for the same elements.
            return unsafe { gram::run(product, pool, finish.unwrap_or(&|_| ()), &|block| self.run(block, pool)) };
        }
        if product.is_deep() {
            // SAFETY: the caller's promise, for the same factors and for sums that are the routine's own.
            return unsafe { deep::run(product, pool, finish.unwrap_or(&|_| ()), &|step| self.run(step, &Serial)) };
        }
        let turned = product.transposed();
        // A matrix times a few vectors is a few rows times a matrix.
        if product.columns < product.rows.min(TILE_ROWS) {
            let method = self.method(&turned);
            if method == Method::Dots || (turned.has_contiguous_rows() && turned.right.column_stride == 1) {
                let turn_back = |part: &Rectangle| finish.into_iter().for_each(|finish| finish(&part.transposed()));
                // SAFETY: the caller's promise, for the same elements.
                return unsafe { self.run_by(&turned, method, finish.and(Some(&turn_back)), pool) };
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.run_by(product, self.method(product), finish, pool) }
    }

    unsafe fn run_by(&self, product: &Product<T>, method: Method, finish: Option<&Finish>, pool: &dyn ThreadPool) {
        // SAFETY: the caller's promise, and the rectangles are disjoint parts of the result.
        let run = |part: &Rectangle| unsafe { (self.rectangle)(product, method, part, finish) };
        for_each_rectangle(product, method.smallest_part(self.width), pool, &run);
    }

    fn method(&self, product: &Product<T>) -> Method {
        let &Product { rows, depth, right, .. } = product;
        if let Some(method) = Method::in_place([rows, depth, product.columns]).filter(|_| right.row_stride == 1) {
            return method;
        }
        let span = depth.saturating_mul(right.row_stride.unsigned_abs().max(product.columns) * size_of::<T>());
        let right = match right.column_stride {
            // Short rows are fetched well enough one after another.
            1 if rows <= FEW_ROWS && product.columns * size_of::<T>() <= SHORT_ROW_BYTES => Right::Near,
            1 if span <= NEAR_BYTES && (rows <= FEW_ROWS || !product.left_is_scattered()) => Right::Near,
            1 if rows <= FEW_ROWS => Right::Streamed,
            _ if product.waits_for_rows() => Right::Trickled,
            _ => Right::Copied,
        };
        self.tiles(product, right)
    }

    fn tiles(&self, product: &Product<T>, right: Right) -> Method {
        let is_reused = product.columns > FEW_TILES * self.width;
        Method::Tiles {
            packs_left: !matches!(right, Right::Near | Right::Streamed) && (is_reused || product.left_is_scattered()),
            right,
        }
    }

    /// The columns of one register tile. A packed matrix can be entered only at multiples of it.
    pub fn width(&self) -> usize {
        self.width
    }

    /// How many elements [`Self::pack`] writes for `batch` matrices of `depth` by `columns`.
    pub fn packed_length(&self, [batch, depth, columns]: [usize; 3]) -> usize {
        batch * depth * columns.next_multiple_of(self.width)
    }

    /// Copies right matrices that many products will use into the order in which tiles read them. The result locates
    /// only the columns that are multiples of [`Self::width`], and serves only [`Self::run_packed`].
    ///
    /// # Safety
    /// The elements of `right` are valid, and `to` has room for [`Self::packed_length`].
    pub unsafe fn pack(&self, right: &Matrix<T>, sides: [usize; 3], to: *mut T, pool: &dyn ThreadPool) -> Matrix<T> {
        let [batch, depth, columns] = sides;
        let packed = Matrix {
            first: to,
            batch_stride: self.packed_length([1, depth, columns]) as isize,
            row_stride: self.width as isize,
            column_stride: depth as isize,
        };
        let step = FEW_TILES * self.width;
        let strips = columns.div_ceil(step);
        for_each_claimed(batch * strips, threads_for([batch, FEW_ROWS, columns, depth], pool), pool, &|claims| {
            for (matrix, column) in claims.map(|index| (index / strips, index % strips * step)) {
                let (from, to) = (right.from(matrix, 0, column), packed.from(matrix, 0, column).first);
                // SAFETY: the caller's promise, and no two strips share a panel.
                unsafe { (self.pack_panels)(&from, depth, step.min(columns - column), to) };
            }
        });
        packed
    }

    /// # Safety
    /// As for [`Self::run`]. The right matrix is what [`Self::pack`] gave, from some row and panel on.
    pub unsafe fn run_packed(&self, product: &Product<T>, pool: &dyn ThreadPool) {
        let product = &Product { right: product.right, ..product.with_contiguous_rows() };
        // SAFETY: the caller's promise.
        unsafe { self.run_by(product, self.tiles(product, Right::Packed), None, pool) }
    }

    /// Multiplies and adds in registers for `rounds`, and returns the count of operations: a measure of the peak.
    pub fn spin(&self, rounds: usize) -> usize {
        // SAFETY: a multiplier exists only on a processor that has its instructions.
        unsafe { (self.spin)(rounds) }
    }
}

impl<T: Copy, S: Copy> Product<T, S> {
    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.result.column_stride == 1 && self.addend.is_none_or(|addend| addend.column_stride == 1)
    }

    /// Whether the right matrix is wide and row-major, and takes about as long to fetch as to multiply by. Blocks are
    /// then small, so that little is fetched before the first multiplication or multiplied after the last fetch.
    pub(crate) fn waits_for_rows(&self) -> bool {
        self.right.column_stride == 1 && self.rows <= FEW_DOZEN_ROWS / 2 && self.columns > SMALL_BLOCK[1]
    }

    /// Whether the left matrix is large and lies by columns, so that tiles would read a part of a cache line at a time.
    fn left_is_scattered(&self) -> bool {
        let stride = self.left.column_stride.unsigned_abs();
        stride != 1 && self.depth.saturating_mul(stride * size_of::<T>()) > NEAR_BYTES
    }

    /// A stride along a side of 1 may be anything, and here becomes the one that is easiest to work with.
    pub(crate) fn with_contiguous_rows(&self) -> Self {
        let mut product = *self;
        if self.columns <= 1 {
            product.right.column_stride = 1;
            product.addend.iter_mut().chain([&mut product.result]).for_each(|matrix| matrix.column_stride = 1);
        }
        assert!(product.has_contiguous_rows(), "rows must be contiguous");
        product
    }

    pub(crate) fn transposed(&self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            left: self.right.transposed(),
            right: self.left.transposed(),
            addend: self.addend.as_ref().map(Matrix::transposed),
            result: self.result.transposed(),
            ..*self
        }
    }

    /// The single product that gives `part` of the result.
    pub(crate) fn part(&self, part: &Rectangle) -> Self {
        let corner = |matrix: &Matrix<S>| matrix.from(part.batch, part.rows.start, part.columns.start);
        Self {
            batch: 1,
            rows: part.rows.len(),
            columns: part.columns.len(),
            depth: self.depth,
            left: self.left.from(part.batch, part.rows.start, 0),
            right: self.right.from(part.batch, 0, part.columns.start),
            addend: self.addend.as_ref().map(corner),
            result: corner(&self.result),
        }
    }
}
