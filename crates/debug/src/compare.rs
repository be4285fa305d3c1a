//! Decides whether a result differs from eager's by more than rounding explains.
//!
//! How far rounding can move a result is measured, not assumed: a *sample* is the same result from a run of eager that
//! rounds differently, and its distance from eager's own is *noise*.

use std::fmt;

use crate::format::significant;

/// Elements this much larger than any that differs, as those of an attention mask are, make no noise.
const MASK_RATIO: f64 = 1e6;

/// The elements of a tensor, in the widest type of their kind.
#[derive(Clone, Copy)]
pub enum Numbers<'a> {
    Integers(&'a [i64]),
    Reals(&'a [f64]),
    Complex(&'a [[f64; 2]]),
}

impl Numbers<'_> {
    fn len(self) -> usize {
        match self {
            Self::Integers(elements) => elements.len(),
            Self::Reals(elements) => elements.len(),
            Self::Complex(elements) => elements.len(),
        }
    }

    /// Zero for integers, which have no rounding to scale.
    fn magnitude(self, at: usize) -> f64 {
        match self {
            Self::Integers(_) => 0.0,
            Self::Reals(elements) => elements[at].abs(),
            Self::Complex(elements) => elements[at][0].hypot(elements[at][1]),
        }
    }

    /// Infinite where either is not finite, unless they are alike. Integers are 0 or 1 apart.
    fn distance(self, other: Self, at: usize) -> f64 {
        let is_nan = |parts: [f64; 2]| parts.iter().any(|part| part.is_nan());
        let distance = match (self, other) {
            (Self::Integers(a), Self::Integers(b)) => f64::from(a[at] != b[at]),
            (Self::Reals(a), Self::Reals(b)) if a[at] == b[at] || (a[at].is_nan() && b[at].is_nan()) => 0.0,
            (Self::Reals(a), Self::Reals(b)) => (a[at] - b[at]).abs(),
            (Self::Complex(a), Self::Complex(b)) if a[at] == b[at] || (is_nan(a[at]) && is_nan(b[at])) => 0.0,
            (Self::Complex(a), Self::Complex(b)) => (a[at][0] - b[at][0]).hypot(a[at][1] - b[at][1]),
            _ => f64::INFINITY,
        };
        if distance.is_nan() { f64::INFINITY } else { distance }
    }

    fn has_other_zero(self, other: Self, at: usize) -> bool {
        let (Self::Reals(a), Self::Reals(b)) = (self, other) else { return false };
        a[at] == b[at] && a[at].to_bits() != b[at].to_bits()
    }
}

/// How far a result may be from eager's. The default demands equal elements.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tolerance {
    /// An element that is within this fraction of eager's counts as equal. Any other counts with its whole distance.
    pub negligible: f64,
    /// This much is taken off the distance of each element, and so is the fraction `relative` of eager's element.
    pub absolute: f64,
    pub relative: f64,
    /// How many times the largest element of the noise the largest distance may be. `None` sets no limit.
    pub peak_margin: Option<f64>,
    /// The same for L2 norms, beyond the fraction `relative_norm` of the norm of eager's result.
    pub norm_margin: Option<f64>,
    pub relative_norm: f64,
    /// Whether a zero must have eager's sign.
    pub zero_signs: bool,
    /// For programs of any kind: an element that rounding can make infinite, or that was never written, may be
    /// anything, and the huge elements of a mask make no noise.
    pub filters_noise: bool,
}

impl Default for Tolerance {
    fn default() -> Self {
        Self {
            negligible: 0.0,
            absolute: 0.0,
            relative: 0.0,
            peak_margin: Some(0.0),
            norm_margin: None,
            relative_norm: 0.0,
            zero_signs: false,
            filters_noise: false,
        }
    }
}

/// What a list of distances comes to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distances {
    /// Of those that are not zero.
    pub count: usize,
    /// The position of the largest.
    pub worst: usize,
    peak: f64,
    norm: f64,
}

impl Distances {
    fn of(length: usize, distance: impl Fn(usize) -> f64) -> Self {
        let (mut all, mut squares) = (Self::default(), 0.0);
        for at in 0..length {
            let distance = distance(at);
            all.count += usize::from(distance > 0.0);
            squares += distance * distance;
            if distance > all.peak {
                (all.peak, all.worst) = (distance, at);
            }
        }
        Self { norm: f64::sqrt(squares), ..all }
    }
}

/// How a result differs from eager's, and the largest noise seen so far. It keeps no copy of either.
pub struct Gap {
    pub distances: Distances,
    tolerance: Tolerance,
    is_of_integers: bool,
    length: usize,
    expected_norm: f64,
    noise_norm: f64,
    noise_peak: f64,
    /// By element, or empty while there is none.
    excused: Vec<bool>,
}

impl Gap {
    /// # Panics
    /// If the lengths differ.
    pub fn between(actual: Numbers, expected: Numbers, tolerance: Tolerance) -> Self {
        let length = expected.len();
        assert_eq!(actual.len(), length, "results of different sizes cannot be compared");
        let mut gap = Self {
            distances: Distances::default(),
            tolerance,
            is_of_integers: matches!(expected, Numbers::Integers(_)),
            length,
            expected_norm: Distances::of(length, |at| finite_or_zero(expected.magnitude(at))).norm,
            noise_norm: 0.0,
            noise_peak: 0.0,
            excused: Vec::new(),
        };
        gap.distances = Distances::of(length, |at| gap.excess(actual, expected, at));
        gap
    }

    /// The part of an element's distance that only noise can explain.
    fn excess(&self, actual: Numbers, expected: Numbers, at: usize) -> f64 {
        let Tolerance { negligible, absolute, relative, zero_signs, .. } = self.tolerance;
        if zero_signs && actual.has_other_zero(expected, at) {
            return f64::INFINITY;
        }
        let (distance, magnitude) = (actual.distance(expected, at), finite_or_zero(expected.magnitude(at)));
        if distance <= negligible * magnitude || self.excused.get(at) == Some(&true) {
            return 0.0;
        }
        (distance - absolute - relative * magnitude).max(0.0)
    }

    /// `actual` and `expected` are those that the gap is between.
    pub fn add_sample(&mut self, actual: Numbers, expected: Numbers, sample: Numbers) {
        let noise = |at| sample.distance(expected, at);
        let mut loudest = f64::INFINITY;
        if self.tolerance.filters_noise {
            for at in (0..self.length).filter(|&at| noise(at).is_infinite()) {
                self.excused.resize(self.length, false);
                self.excused[at] = true;
            }
            let excess = |at| self.excess(actual, expected, at);
            let differing = (0..self.length).filter(|&at| excess(at) > 0.0);
            loudest = MASK_RATIO * differing.map(|at| expected.magnitude(at) + excess(at)).fold(0.0, f64::max);
            self.distances = Distances::of(self.length, excess);
        }
        let heard = |at| if expected.magnitude(at) > loudest { 0.0 } else { finite_or_zero(noise(at)) };
        let heard = Distances::of(self.length, heard);
        self.noise_norm = self.noise_norm.max(heard.norm);
        self.noise_peak = self.noise_peak.max(heard.peak);
    }

    pub fn is_explained(&self) -> bool {
        let Tolerance { peak_margin, norm_margin, relative_norm, .. } = self.tolerance;
        let Distances { peak, norm, .. } = self.distances;
        peak.is_finite()
            && peak_margin.is_none_or(|margin| peak <= margin * self.noise_peak)
            && norm_margin.is_none_or(|margin| norm <= margin * self.noise_norm + relative_norm * self.expected_norm)
    }

    /// The largest distance, if that is a meaningful number, and else zero.
    pub fn size(&self) -> f64 {
        if self.is_of_integers { 0.0 } else { finite_or_zero(self.distances.peak) }
    }
}

fn finite_or_zero(number: f64) -> f64 {
    if number.is_finite() { number } else { 0.0 }
}

/// Completes a sentence that begins with the name of the result.
impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "differs from eager's in {} of {} elements", self.distances.count, self.length)?;
        if self.is_of_integers {
            return Ok(());
        }
        if self.distances.peak.is_infinite() {
            return write!(f, ", and is not finite in the same places");
        }
        let (size, noise) = (significant(self.distances.peak, 3), significant(self.noise_peak, 2));
        write!(f, ", by up to {size}; rounding accounts for {noise}")
    }
}

#[cfg(test)]
mod tests {
    use super::Numbers::{Complex, Integers, Reals};
    use super::*;

    const NAN: f64 = f64::NAN;
    const INFINITY: f64 = f64::INFINITY;

    fn agree(actual: &[f64], expected: &[f64], samples: &[&[f64]], tolerance: Tolerance) -> bool {
        let mut gap = Gap::between(Reals(actual), Reals(expected), tolerance);
        samples.iter().for_each(|sample| gap.add_sample(Reals(actual), Reals(expected), Reals(sample)));
        gap.is_explained()
    }

    #[test]
    fn the_default_is_exact() {
        let exact = Tolerance::default();
        assert!(agree(&[NAN, INFINITY, -0.0], &[NAN, INFINITY, 0.0], &[], exact));
        assert!(!agree(&[-0.0], &[0.0], &[], Tolerance { zero_signs: true, ..exact }));
        assert!(!agree(&[1e-300], &[0.0], &[&[1.0]], exact));
        assert!(!Gap::between(Integers(&[i64::MAX]), Integers(&[i64::MAX - 1]), exact).is_explained());
        assert!(!Gap::between(Complex(&[[1.0, 2.0]]), Complex(&[[1.0, -2.0]]), exact).is_explained());
    }

    #[test]
    fn no_tolerance_admits_a_number_for_one_that_is_not() {
        let loose = Tolerance { negligible: 1.0, relative: 1.0, peak_margin: None, ..Tolerance::default() };
        for (actual, expected) in [(1.0, INFINITY), (INFINITY, 1.0), (NAN, 1.0), (1.0, NAN), (-INFINITY, INFINITY)] {
            assert!(!agree(&[actual], &[expected], &[&[actual]], loose));
        }
    }

    #[test]
    fn both_margins_bind() {
        let margins = Tolerance { peak_margin: Some(8.0), norm_margin: Some(4.0), ..Tolerance::default() };
        let (zeros, spike) = ([0.0; 9], |height| [height, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        assert!(agree(&spike(8.0), &zeros, &[&[1.0; 9]], margins));
        assert!(!agree(&spike(9.0), &zeros, &[&[1.0; 9]], margins));
        assert!(!agree(&[2.0; 9], &zeros, &[&spike(1.0)], margins));
    }

    #[test]
    fn filtered_noise_excuses_unstable_elements_and_leaves_out_masks() {
        let plain = Tolerance { peak_margin: Some(8.0), ..Tolerance::default() };
        for (tolerance, filters) in [(plain, false), (Tolerance { filters_noise: true, ..plain }, true)] {
            assert_eq!(agree(&[5.0, 1.0], &[0.0, 1.0], &[&[NAN, 1.0]], tolerance), filters);
            assert_eq!(agree(&[2.0, -1e30], &[1.0, -1e30], &[&[1.0, -1.1e30]], tolerance), !filters);
        }
    }
}
