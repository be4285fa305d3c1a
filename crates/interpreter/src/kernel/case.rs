//! A kernel with its inputs, and the comparison of a back end's results with the interpreter's.

use std::cell::OnceCell;
use std::fmt;

use firesteel_ir::Element;
use firesteel_ir::kernel::{Fault, Kernel};

use super::interpret::{interpret, read};

/// Bytes on either side of a buffer that a launch must leave alone.
const MARGIN: usize = 128;
const UNTOUCHED: u8 = 0xa5;

pub struct Case {
    pub seed: u64,
    pub kernel: Kernel,
    pub params: Vec<u64>,
    /// The memory before the launch.
    pub buffers: Vec<Vec<u8>>,
    /// For each buffer, how many ulps a result may be off. At 0, only the bits of a NaN are free.
    tolerances: Vec<u64>,
    expected: OnceCell<(Vec<Vec<u8>>, Vec<Fault>)>,
}

impl Case {
    /// A case written by hand, with a tolerance in ulps for each buffer.
    pub fn new(kernel: Kernel, params: Vec<u64>, buffers: Vec<Vec<u8>>, tolerances: Vec<u64>) -> Self {
        Self { seed: 0, kernel, params, buffers, tolerances, expected: OnceCell::new() }
    }

    /// Calls `launch` on a copy of the buffers, each aligned to one element and no more. The interpreter runs only
    /// once, however many back ends are checked.
    ///
    /// # Panics
    /// With the difference and the kernel, unless `launch` does what the interpreter does.
    #[track_caller]
    pub fn check(&self, launch: impl FnOnce(&mut [&mut [u8]]) -> Result<(), Fault>) {
        if let Err(difference) = self.compare(launch) {
            panic!("seed {}: {difference}\n{self}", self.seed);
        }
    }

    /// Like [`Self::check`], but returns the first difference.
    pub fn compare(&self, launch: impl FnOnce(&mut [&mut [u8]]) -> Result<(), Fault>) -> Result<(), String> {
        let (expected, faults) = self.expected.get_or_init(|| {
            let mut buffers = self.buffers.clone();
            let faults = interpret(&self.kernel, &mut buffers, &self.params);
            (buffers, faults.unwrap_or_else(|error| panic!("seed {}: {error}\n{self}", self.seed)))
        });
        let mut blocks: Vec<_> = self.buffers.iter().map(|bytes| vec![UNTOUCHED; bytes.len() + 3 * MARGIN]).collect();
        let mut margins = Vec::new();
        let mut actual = Vec::new();
        for (index, (block, bytes)) in blocks.iter_mut().zip(&self.buffers).enumerate() {
            let skew = (self.seed as usize).wrapping_add(index) % 4 * self.kernel.buffers[index].bytes();
            let start = MARGIN + block.as_ptr().align_offset(64) + skew;
            let (below, rest) = block.split_at_mut(start);
            let (buffer, above) = rest.split_at_mut(bytes.len());
            buffer.copy_from_slice(bytes);
            actual.push(buffer);
            margins.push([below, above]);
        }
        let outcome = launch(&mut actual);
        if let Some(index) = margins.iter().position(|sides| sides.concat().iter().any(|&byte| byte != UNTOUCHED)) {
            return Err(format!("memory beside buffer {index} was written"));
        }
        match (outcome, faults.first()) {
            (Err(fault), _) if faults.contains(&fault) => Ok(()),
            (Ok(()), None) => (0..actual.len()).try_for_each(|i| self.compare_buffer(i, actual[i], &expected[i])),
            (outcome, fault) => Err(format!("the launch gave {outcome:?}, and the first failed check is {fault:?}")),
        }
    }

    fn compare_buffer(&self, buffer: usize, actual: &[u8], expected: &[u8]) -> Result<(), String> {
        let (dtype, tolerance) = (self.kernel.buffers[buffer], self.tolerances[buffer]);
        let mut wrong = (0..actual.len() / dtype.bytes())
            .map(|index| (index, read(actual, dtype, index), read(expected, dtype, index)))
            .filter(|&(_, actual, expected)| ulps_apart(actual, expected).is_none_or(|ulps| ulps > tolerance));
        let Some((index, actual, expected)) = wrong.next() else { return Ok(()) };
        Err(format!(
            "{dtype} buffer {buffer} has {actual} ({:#x}) at {index}, not {expected} ({:#x}) within {tolerance} ulp; \
             {} more differ",
            actual.bits,
            expected.bits,
            wrong.count()
        ))
    }
}

/// How many floats lie between two elements of one type. Any two NaNs are equal. `None` if the elements differ and
/// are not floats of one sign.
pub fn ulps_apart(a: Element, b: Element) -> Option<u64> {
    let (x, y) = (a.to_f64(), b.to_f64());
    if a == b || (x.is_nan() && y.is_nan()) {
        return Some(0);
    }
    let comparable = a.dtype.is_float() && !x.is_nan() && !y.is_nan() && x.is_sign_negative() == y.is_sign_negative();
    comparable.then(|| a.bits.abs_diff(b.bits))
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Kernel { rows, spaces, buffers, params, insts, effects } = &self.kernel;
        writeln!(f, "rows {rows:?}\nspaces {spaces:?}")?;
        for (index, (dtype, bytes)) in buffers.iter().zip(&self.buffers).enumerate() {
            writeln!(f, "buffer {index}: {dtype}[{}]", bytes.len() / dtype.bytes())?;
        }
        for (index, (&dtype, &bits)) in params.iter().zip(&self.params).enumerate() {
            writeln!(f, "param {index}: {dtype} = {}", Element::from_bits(dtype, bits))?;
        }
        for (reg, inst) in insts {
            writeln!(f, "{reg}: {} = {:?}", inst.dtype, inst.op)?;
        }
        effects.iter().try_for_each(|effect| writeln!(f, "{effect:?}"))
    }
}
