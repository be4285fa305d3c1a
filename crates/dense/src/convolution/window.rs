//! Which elements of an image one tap of a filter meets, and moving those to and from a row of a matrix.

use std::ops::Range;

/// One spatial dimension of a convolution.
#[derive(Clone, Copy, Debug)]
pub struct Slide {
    pub input: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

impl Slide {
    /// `None` if the filter does not fit, or if a number that must be positive is 0.
    pub fn output(&self) -> Option<usize> {
        let reach = self.taps.checked_sub(1)? * self.dilation + 1;
        (self.input > 0).then_some((self.input + 2 * self.padding).checked_sub(reach)?.checked_div(self.stride)? + 1)
    }

    /// The part of `outputs` at which `tap` is over the input and not the padding, and the input under its start.
    fn inside(&self, tap: usize, outputs: &Range<usize>) -> (Range<usize>, usize) {
        let shift = tap * self.dilation;
        let reaching =
            |padded: usize| padded.saturating_sub(shift).div_ceil(self.stride).clamp(outputs.start, outputs.end);
        let (start, end) = (reaching(self.padding), reaching(self.padding + self.input));
        (start - outputs.start..end - outputs.start, (start * self.stride + shift).saturating_sub(self.padding))
    }
}

/// One tap, over a band of whole rows of the output. Its *patch* has an element for each position of the band.
pub struct Window {
    width: usize,
    /// The positions at which the tap is over the image.
    rows: Range<usize>,
    columns: Range<usize>,
    /// The image's element for the first of those, and the steps to the next row's and the next column's.
    first: usize,
    steps: [usize; 2],
}

impl Window {
    pub fn new([down, across]: &[Slide; 2], tap: usize, band: &Range<usize>, width: usize) -> Self {
        let (rows, top) = down.inside(tap / across.taps, band);
        let (columns, left) = across.inside(tap % across.taps, &(0..width));
        let rows = if columns.is_empty() { 0..0 } else { rows };
        Self {
            width,
            rows,
            columns,
            first: top * across.input + left,
            steps: [down.stride * across.input, across.stride],
        }
    }

    pub fn unfold(&self, image: &[f32], patch: &mut [f32]) {
        patch[..self.rows.start * self.width].fill(0.0);
        patch[self.rows.end * self.width..].fill(0.0);
        for (run, first) in self.runs() {
            match (&mut patch[run], self.steps[1]) {
                (run, 1) => run.copy_from_slice(&image[first..][..run.len()]),
                // A constant step vectorizes.
                (run, 2) => gather(&image[first..], 2, run),
                (run, step) => gather(&image[first..], step, run),
            }
        }
        self.clear_margins(patch);
    }

    /// The transpose of [`Self::unfold`]: adds to the image. It spoils the patch.
    pub fn fold(&self, patch: &mut [f32], image: &mut [f32]) {
        self.clear_margins(patch);
        for (run, first) in self.runs() {
            match self.steps[1] {
                1 => image[first..].iter_mut().zip(&patch[run]).for_each(|(to, from)| *to += from),
                step => image[first..].chunks_mut(step).zip(&patch[run]).for_each(|(to, from)| to[0] += from),
            }
        }
    }

    /// Stretches of the patch, each with its first element in the image. Where the patch is just the image shifted,
    /// one stretch takes in all rows, and the margins between them too.
    fn runs(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        let joined = if self.steps == [self.width, 1] { self.rows.len().max(1) } else { 1 };
        self.rows.clone().step_by(joined).map(move |row| {
            let run = row * self.width + self.columns.start..(row + joined - 1) * self.width + self.columns.end;
            (run, self.first + (row - self.rows.start) * self.steps[0])
        })
    }

    fn clear_margins(&self, patch: &mut [f32]) {
        for column in (0..self.columns.start).chain(self.columns.end..self.width) {
            self.rows.clone().for_each(|row| patch[row * self.width + column] = 0.0);
        }
    }
}

#[inline(always)]
fn gather(from: &[f32], step: usize, to: &mut [f32]) {
    // The image may end right after the last element, short of a whole step.
    let Some((last, rest)) = to.split_last_mut() else { return };
    *last = from[rest.len() * step];
    rest.iter_mut().zip(from.chunks_exact(step)).for_each(|(to, from)| *to = from[0]);
}
