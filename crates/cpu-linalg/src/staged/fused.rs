//! A few inputs times computed weights. Each store of the prologue becomes a multiplication by the inputs and a sum, so
//! the weights never leave the registers.

use std::cell::Cell;

use firesteel_cpu::scratch::Scratch;
use firesteel_cpu::{CpuError, CpuKernel, Isa, KernelBuilder, Serial, ThreadPool};
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Binary, DType, ElementOp, Reduction};
use smallvec::SmallVec;

use super::terms::{Terms, Word};
use super::{Arguments, Job, Prologue};
use crate::{Matrix, Rectangle};

/// Each input adds a load, a multiplication and an addition to every weight, so more are better off with blocks.
pub(super) const MOST_INPUTS: usize = 4;
/// An axis this short, such as that over the nibbles of a word, is unrolled, and vectors run along the one before it.
const MOST_PACKED: i64 = 8;
/// Each plane, and each input's sums, begin at a multiple of this many elements, and so on a cache line.
const ALIGNMENT: usize = 16;

/// Both kernels take the prologue's buffers, then each input, then each one's sums, then each one's planes.
pub(super) struct Fused {
    multiply: CpuKernel,
    /// Where lines lie along the depth, it widens each input into *planes*: for each store of the prologue, the terms that
    /// it meets, without gaps.
    spread: Option<CpuKernel>,
    /// Of each input.
    planes: usize,
    /// The parameters after the prologue's, each a product of its extents.
    derived: Vec<Vec<Int>>,
}

struct Writer<'a> {
    whole: &'a Kernel,
    /// The prologue with no effects.
    kernel: Kernel,
    inputs: usize,
    /// That of the sums.
    wide: DType,
    derived: Vec<Vec<Int>>,
}

impl Fused {
    pub fn compile(prologue: &Prologue, inputs: usize, dtypes: [DType; 2], isa: Isa) -> Result<Self, CpuError> {
        let unrolled = prologue.kernel.unrolled(MOST_PACKED);
        let (whole, [narrow, wide]) = (unrolled.as_ref().unwrap_or(&prologue.kernel), dtypes);
        let planes = if prologue.lies_along_depth { whole.effects.len() } else { 0 };
        let mut kernel = Kernel { effects: Vec::new(), ..whole.clone() };
        kernel.buffers.extend([vec![narrow; inputs], vec![wide; inputs * (1 + planes)]].concat());
        let mut writer = Writer { whole, kernel, inputs, wide, derived: Vec::new() };
        let spread = if planes > 0 { Some(writer.dot_products(prologue.is_left)) } else { None };
        if spread.is_none() {
            writer.sum_of_lines();
        }
        let spread = spread.map(|kernel| CpuKernel::compile(&kernel, isa)).transpose()?;
        Ok(Self { multiply: CpuKernel::compile(&writer.kernel, isa)?, spread, planes, derived: writer.derived })
    }

    /// # Safety
    /// As for [`super::StagedMultiplier::run`]. The job has one matrix, and the inputs that this was compiled for.
    pub unsafe fn run<T: Terms>(&self, job: &Job<T>, arguments: Arguments, pool: &dyn ThreadPool) {
        thread_local!(static KEPT: Cell<Scratch> = Cell::default());
        let &Job { inputs, outputs, depth, .. } = job;
        let mut params = SmallVec::<[u64; 16]>::from_slice(arguments.params);
        let product = |extents: &Vec<Int>| extents.iter().map(|it| it.value(arguments.params) as u64).product::<u64>();
        params.extend(self.derived.iter().map(product));
        let [pitch, plane] = [outputs, depth / self.planes.max(1)].map(|length| length.next_multiple_of(ALIGNMENT));
        let planes = inputs * self.planes;
        Scratch::lend(&KEPT, inputs * pitch + planes * plane, |first: *mut Word<T>| {
            let sums = Matrix::by_rows(first, if job.is_transposed { inputs } else { pitch });
            let sums_of = |input| if job.is_transposed { sums.at(0, input) } else { sums.at(input, 0) };
            let mut buffers = SmallVec::<[*mut u8; 32]>::from_slice(arguments.buffers);
            buffers.extend((0..inputs).map(|input| job.left.at(input, 0).cast()));
            buffers.extend((0..inputs).map(|input| sums_of(input).cast()));
            buffers.extend((0..planes).map(|at| first.wrapping_add(inputs * pitch + at * plane).cast()));
            // SAFETY: the caller's promise, and the scratch holds the sums and the planes.
            unsafe {
                let spread = self.spread.iter().try_for_each(|spread| spread.run(&buffers, &params, &Serial));
                spread.and_then(|()| self.multiply.run(&buffers, &params, pool)).expect("neither has checks");
                job.deliver(&sums, &Rectangle { batch: 0, rows: 0..inputs, columns: 0..outputs });
            }
        });
    }
}

impl Writer<'_> {
    /// Makes each line a sum for each input, and gives the kernel that fills the planes.
    fn dot_products(&mut self, is_transposed: bool) -> Kernel {
        let lines = [&self.whole.rows[..], &[Int::Const(if is_transposed { self.inputs as i64 } else { 1 })]].concat();
        let mut by_line = self.dense_strides(&lines, Axis::Row);
        by_line.pop();
        let in_plane = self.dense_strides(&self.whole.spaces[0], |axis| Axis::Inner { space: 0, axis });
        let (weights, wide) = (self.weights(), self.wide);
        let mut spread = Kernel { rows: Vec::new(), insts: Default::default(), ..self.kernel.clone() };
        for input in 0..self.inputs {
            let mut sum = None;
            for (at, (within_line, weight)) in weights.iter().enumerate() {
                let plane = address(self.buffer(2, 0) + input * weights.len() + at, &in_plane);
                let value =
                    load_as(&mut spread, Address { buffer: self.buffer(0, input), ..within_line.clone() }, wide);
                store(&mut spread, Some(0), plane.clone(), value, Write::Assign);

                let term = load_as(&mut self.kernel, plane, wide);
                sum = Some(match sum {
                    Some(sum) if wide.is_float() => self.kernel.apply(ElementOp::Fma, &[*weight, term, sum]),
                    _ => {
                        let product = self.kernel.binary(Binary::Mul, *weight, term);
                        sum.map_or(product, |sum| self.kernel.binary(Binary::Add, sum, product))
                    }
                });
            }
            let total = self.kernel.reduce(Reduction::Sum, sum.expect("a prologue stores its factor"));
            let sums = address(self.buffer(1, input), &by_line);
            store(&mut self.kernel, None, sums, total, Write::Assign);
        }
        spread
    }

    /// Scales each line by one term of the only input, and sums over the lines.
    fn sum_of_lines(&mut self) {
        let by_line = self.dense_strides(&self.whole.rows, Axis::Row);
        let (terms, sums) = (address(self.buffer(0, 0), &by_line), self.buffer(1, 0));
        let term = load_as(&mut self.kernel, terms, self.wide);
        for (within_line, weight) in self.weights() {
            let product = self.kernel.binary(Binary::Mul, weight, term);
            store(
                &mut self.kernel,
                Some(0),
                Address { buffer: sums, ..within_line },
                product,
                Write::Columns(Reduction::Sum),
            );
        }
    }

    /// For each store of the prologue: its place within a line, and its value widened.
    fn weights(&mut self) -> Vec<(Address, Reg)> {
        let mut weights = Vec::new();
        for effect in &self.whole.effects {
            let Action::Store { address, value, .. } = &effect.action else { unreachable!("a prologue only stores") };
            let mut within_line = address.clone();
            within_line.strides.retain(|(axis, _)| matches!(axis, Axis::Inner { .. }));
            weights.push((within_line, self.kernel.apply(ElementOp::Cast(self.wide), &[*value])));
        }
        weights
    }

    /// The buffer of an input in the first, second or third group after the prologue's.
    fn buffer(&self, group: usize, input: usize) -> usize {
        self.whole.buffers.len() + group * self.inputs + input
    }

    fn dense_strides(&mut self, extents: &[Int], axis: impl Fn(usize) -> Axis) -> Vec<(Axis, Int)> {
        let mut strides = Vec::new();
        for at in 0..extents.len() {
            let inner = &extents[at + 1..];
            let (mut stride, hint) = (None, inner.iter().map(|extent| extent.hint()).product());
            if inner.iter().any(|extent| matches!(extent, Int::Param { .. })) {
                stride = Some(Int::Param { index: self.kernel.params.len(), hint });
                self.kernel.params.push(DType::I64);
                self.derived.push(inner.to_vec());
            }
            strides.push((axis(at), stride.unwrap_or(Int::Const(hint))));
        }
        strides
    }
}

fn address(buffer: usize, strides: &[(Axis, Int)]) -> Address {
    Address { buffer, offset: Int::Const(0), strides: strides.to_vec(), indirect: None }
}

fn load_as(kernel: &mut Kernel, address: Address, dtype: DType) -> Reg {
    let loaded = kernel.push(kernel.buffers[address.buffer], Op::Load { address, mask: None });
    kernel.apply(ElementOp::Cast(dtype), &[loaded])
}

fn store(kernel: &mut Kernel, space: Option<usize>, address: Address, value: Reg, write: Write) {
    kernel.effects.push(Effect { space, action: Action::Store { address, value, write } });
}
