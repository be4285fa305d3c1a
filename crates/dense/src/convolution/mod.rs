//! Two-dimensional convolution of contiguous `f32` images, and its gradients, as matrix products.
//!
//! The output's positions are taken a chunk at a time. The input is unfolded into a matrix with a row for each weight
//! of a filter and a column for each position, which stays in the cache while the filters are multiplied with it.

#[cfg(test)]
mod tests;
mod window;

use std::ops::Range;
use std::slice;

use firesteel_cpu::ThreadPool;
pub use window::Slide;
use window::Window;

use crate::tiling::share;
use crate::{Matrix, Multiplier, Product};

/// The unfolded input of a chunk should have about this many elements, but enough columns to pay for reading the
/// filters again.
const CHUNK_ELEMENTS: usize = 1 << 19;
const FEWEST_POSITIONS: usize = 512;
/// Moving fewer elements than this is not worth waking a thread.
const ELEMENTS_OF_A_THREAD: usize = 1 << 14;

/// The sizes of a convolution without groups, none of which is 0. Tensors are `[images, channels, height, width]`,
/// and the weight is `[filters, channels, height, width]`.
#[derive(Clone, Copy)]
pub struct Convolution {
    multiplier: Multiplier<f32>,
    images: usize,
    channels: usize,
    filters: usize,
    slides: [Slide; 2],
    height: usize,
    width: usize,
}

/// Where to put the gradients that are wanted.
pub struct Gradients<'g> {
    pub input: Option<&'g mut [f32]>,
    pub weight: Option<&'g mut [f32]>,
    pub bias: Option<&'g mut [f32]>,
}

/// The same band of output rows in each of some images.
struct Chunk {
    images: Range<usize>,
    /// The band's positions within a plane of the output.
    band: Range<usize>,
    /// For each tap.
    windows: Vec<Window>,
}

impl Convolution {
    pub fn new(
        multiplier: Multiplier<f32>,
        [images, channels, filters]: [usize; 3],
        slides: [Slide; 2],
    ) -> Option<Self> {
        let (height, width) = (slides[0].output()?, slides[1].output()?);
        (images.min(channels).min(filters) > 0).then_some(Self {
            multiplier,
            images,
            channels,
            filters,
            slides,
            height,
            width,
        })
    }

    pub fn output_sizes(&self) -> [usize; 4] {
        [self.images, self.filters, self.height, self.width]
    }

    pub fn scratch_elements(&self) -> usize {
        let (groups, bands) = self.cuts();
        (self.depth() + self.filters) * self.images.div_ceil(groups) * self.height.div_ceil(bands) * self.width
    }

    pub fn forward(
        &self,
        [input, weight]: [&[f32]; 2],
        bias: Option<&[f32]>,
        output: &mut [f32],
        scratch: &mut [f32],
        pool: &dyn ThreadPool,
    ) {
        let output = Planes::new(output, self.height * self.width);
        for chunk in self.chunks() {
            let (unfolded, staged) = self.split(&chunk, scratch);
            self.unfold(&chunk, input, unfolded, pool);
            let sizes = [self.filters, self.depth(), chunk.positions()];
            self.multiply(sizes, Factor::Plain(weight), Factor::Plain(unfolded), staged, false, pool);
            for_each_part(staged, self.filters, pool, |filter, row| {
                let bias = bias.map_or(-0.0, |bias| bias[filter]);
                for (image, from) in chunk.images.clone().zip(row.chunks(chunk.band.len())) {
                    // SAFETY: each task has filters of its own.
                    let to = unsafe { &mut output.plane(image * self.filters + filter)[chunk.band.clone()] };
                    to.iter_mut().zip(from).for_each(|(to, from)| *to = from + bias);
                }
            });
        }
    }

    /// `tangent` is the gradient of the output.
    pub fn backward(
        &self,
        [tangent, input, weight]: [&[f32]; 3],
        mut gradients: Gradients<'_>,
        scratch: &mut [f32],
        pool: &dyn ThreadPool,
    ) {
        let tangent_plane = |image, filter| plane(tangent, image * self.filters + filter, self.height * self.width);
        if let Some(bias) = gradients.bias {
            for_each_part(bias, self.filters, pool, |filter, total| {
                total[0] = (0..self.images).map(|image| sum(tangent_plane(image, filter))).sum::<f64>() as f32;
            });
        }
        let input_gradient = gradients.input.map(|gradient| Planes::new(gradient, self.input_plane()));
        for (index, chunk) in self.chunks().enumerate() {
            let ((unfolded, staged), positions) = (self.split(&chunk, scratch), chunk.positions());
            for_each_part(staged, self.filters, pool, |filter, row| {
                for (image, to) in chunk.images.clone().zip(row.chunks_mut(chunk.band.len())) {
                    to.copy_from_slice(&tangent_plane(image, filter)[chunk.band.clone()]);
                }
            });
            if let Some(gradient) = &mut gradients.weight {
                self.unfold(&chunk, input, unfolded, pool);
                let sizes = [self.filters, positions, self.depth()];
                self.multiply(sizes, Factor::Plain(staged), Factor::Transposed(unfolded), gradient, index > 0, pool);
            }
            if let Some(gradient) = &input_gradient {
                let sizes = [self.depth(), self.filters, positions];
                self.multiply(sizes, Factor::Transposed(weight), Factor::Plain(staged), unfolded, false, pool);
                self.fold(&chunk, unfolded, gradient, pool);
            }
        }
    }

    fn unfold(&self, chunk: &Chunk, input: &[f32], unfolded: &mut [f32], pool: &dyn ThreadPool) {
        for_each_part(unfolded, self.depth(), pool, |weight, row| {
            let (channel, window) = (weight / chunk.windows.len(), &chunk.windows[weight % chunk.windows.len()]);
            for (image, patch) in chunk.images.clone().zip(row.chunks_mut(chunk.band.len())) {
                window.unfold(plane(input, image * self.channels + channel, self.input_plane()), patch);
            }
        });
    }

    fn fold(&self, chunk: &Chunk, unfolded: &mut [f32], gradient: &Planes<'_>, pool: &dyn ThreadPool) {
        for_each_part(unfolded, self.channels, pool, |channel, rows| {
            for (index, image) in chunk.images.clone().enumerate() {
                // SAFETY: each task has channels of its own.
                let to = unsafe { gradient.plane(image * self.channels + channel) };
                if chunk.band.start == 0 {
                    to.fill(0.0);
                }
                for (window, row) in chunk.windows.iter().zip(rows.chunks_mut(chunk.positions())) {
                    window.fold(&mut row[index * chunk.band.len()..][..chunk.band.len()], to);
                }
            }
        });
    }

    fn multiply(
        &self,
        [rows, depth, columns]: [usize; 3],
        left: Factor<'_>,
        right: Factor<'_>,
        result: &mut [f32],
        accumulate: bool,
        pool: &dyn ThreadPool,
    ) {
        let (left, right) = (left.matrix(rows, depth), right.matrix(depth, columns));
        let shape = Factor::Plain(result).matrix(rows, columns);
        let result = Matrix { first: result.as_mut_ptr(), ..shape };
        let product =
            Product { batch: 1, rows, columns, depth, left, right, addend: accumulate.then_some(result), result };
        // SAFETY: `matrix` has checked that each slice holds its matrix, and the result's is borrowed exclusively.
        unsafe { self.multiplier.run(&product, pool) }
    }

    /// The weights of one filter.
    fn depth(&self) -> usize {
        self.channels * self.slides[0].taps * self.slides[1].taps
    }

    fn input_plane(&self) -> usize {
        self.slides[0].input * self.slides[1].input
    }

    /// Into how many groups the images are cut, and into how many bands each image.
    fn cuts(&self) -> (usize, usize) {
        let (wanted, plane) = ((CHUNK_ELEMENTS / self.depth()).max(FEWEST_POSITIONS), self.height * self.width);
        ((self.images * plane / wanted).clamp(1, self.images), (plane / wanted).clamp(1, self.height))
    }

    fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let ((groups, bands), taps) = (self.cuts(), self.depth() / self.channels);
        (0..groups * bands).map(move |index| {
            let rows = share(self.height, 1, index % bands, bands);
            Chunk {
                images: share(self.images, 1, index / bands, groups),
                band: rows.start * self.width..rows.end * self.width,
                windows: (0..taps).map(|tap| Window::new(&self.slides, tap, &rows, self.width)).collect(),
            }
        })
    }

    /// Room for a chunk's unfolded input, and for its output as `[filters, positions]`.
    fn split<'s>(&self, chunk: &Chunk, scratch: &'s mut [f32]) -> (&'s mut [f32], &'s mut [f32]) {
        scratch[..(self.depth() + self.filters) * chunk.positions()].split_at_mut(self.depth() * chunk.positions())
    }
}

impl Chunk {
    fn positions(&self) -> usize {
        self.images.len() * self.band.len()
    }
}

enum Factor<'f> {
    Plain(&'f [f32]),
    Transposed(&'f [f32]),
}

impl Factor<'_> {
    fn matrix(&self, rows: usize, columns: usize) -> Matrix<f32> {
        let (elements, row_stride, column_stride) = match self {
            Self::Plain(elements) => (elements, columns as isize, 1),
            Self::Transposed(elements) => (elements, 1, rows as isize),
        };
        assert_eq!(elements.len(), rows * columns);
        Matrix { first: elements.as_ptr().cast_mut(), batch_stride: 0, row_stride, column_stride }
    }
}

/// A slice cut into equal planes, which threads write to side by side.
struct Planes<'p> {
    first: *mut f32,
    count: usize,
    length: usize,
    borrowed: std::marker::PhantomData<&'p mut [f32]>,
}

// SAFETY: `plane` leaves it to its caller to keep threads apart.
unsafe impl Sync for Planes<'_> {}

impl<'p> Planes<'p> {
    fn new(elements: &'p mut [f32], length: usize) -> Self {
        Self {
            first: elements.as_mut_ptr(),
            count: elements.len() / length,
            length,
            borrowed: std::marker::PhantomData,
        }
    }

    /// # Safety
    /// No other reference to this plane is in use.
    unsafe fn plane(&self, index: usize) -> &'p mut [f32] {
        assert!(index < self.count);
        // SAFETY: the plane is within the slice, and the rest is the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.first.add(index * self.length), self.length) }
    }
}

fn plane(elements: &[f32], index: usize, length: usize) -> &[f32] {
    &elements[index * length..][..length]
}

/// Calls `visit` on each of `parts` equal parts of `elements`, in parallel.
fn for_each_part(elements: &mut [f32], parts: usize, pool: &dyn ThreadPool, visit: impl Fn(usize, &mut [f32]) + Sync) {
    let tasks = pool.threads().min(elements.len() / ELEMENTS_OF_A_THREAD).clamp(1, parts);
    let length = elements.len() / parts;
    let planes = Planes::new(elements, length);
    // SAFETY: the shares of the tasks are disjoint.
    let task = |task| share(parts, 1, task, tasks).for_each(|part| visit(part, unsafe { planes.plane(part) }));
    if tasks == 1 { task(0) } else { pool.run(tasks, &task) }
}

/// In double precision, and in several lanes so that it vectorizes.
fn sum(elements: &[f32]) -> f64 {
    let mut lanes = [0.0; 8];
    for group in elements.chunks(lanes.len()) {
        lanes.iter_mut().zip(group).for_each(|(lane, &element)| *lane += f64::from(element));
    }
    lanes.into_iter().sum()
}
