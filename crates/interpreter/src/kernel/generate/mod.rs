//! Seeded random kernels that keep the fuser's guarantees.
//!
//! Every value that other instructions may build on has one right answer, bit for bit. Where the contract leaves a
//! choice, the kernel itself removes it: sums add small integers, the sign of a minimum of zeros is cleared, and the
//! bits of a NaN are never looked at. An inexact result goes straight to a buffer of its own, which has a tolerance.

mod access;
mod effects;
mod values;

use fastrand::Rng;
use firesteel_ir::kernel::{Address, Axis, Inst, Int, Kernel, Op, Reg};
use firesteel_ir::{DType, Element};

use super::Case;

/// Which promises a back end makes beyond those that all make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Scatters act in row-major order, and floats out of an integer's range convert as on x86.
    Cpu,
    /// Neither is promised, so no result depends on them.
    Gpu,
}

/// The space that an instruction may vary along, or `None` at the level of the row.
type Scope = Option<usize>;

impl Case {
    /// The same seed and target always give the same case.
    pub fn generate(seed: u64, target: Target) -> Self {
        let mut generator = Generator::new(seed, target);
        generator.body();
        let Generator { kernel, params, buffers, tolerances, .. } = generator;
        let mut case = Self::new(kernel, params, buffers, tolerances);
        case.seed = seed;
        case
    }
}

/// An exact value that later instructions may use.
struct Known {
    reg: Reg,
    scope: Scope,
    used: bool,
}

struct Generator {
    rng: Rng,
    target: Target,
    /// In percent: how often an extent or stride is a parameter, an access is not dense, and an element is extreme.
    symbolic: u32,
    irregular: u32,
    extreme: u32,
    dtypes: Vec<DType>,
    large: bool,
    reduces: bool,
    kernel: Kernel,
    params: Vec<u64>,
    buffers: Vec<Vec<u8>>,
    tolerances: Vec<u64>,
    pool: Vec<Known>,
    /// Loaded addresses that are still to be stored to.
    in_place: Vec<(Scope, Address)>,
}

impl Generator {
    fn new(seed: u64, target: Target) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut dtypes = DType::NATIVE.to_vec();
        rng.shuffle(&mut dtypes);
        dtypes.truncate([0, 1, 3, 10][rng.usize(..4)]);
        dtypes.push(DType::F32);
        let mut generator = Self {
            symbolic: [0, 0, 40, 100][rng.usize(..4)],
            irregular: [0, 15, 50][rng.usize(..3)],
            extreme: [0, 1, 20][rng.usize(..3)],
            large: rng.u32(..40) == 0,
            reduces: rng.bool(),
            rng,
            target,
            dtypes,
            kernel: Kernel::default(),
            params: Vec::new(),
            buffers: Vec::new(),
            tolerances: Vec::new(),
            pool: Vec::new(),
            in_place: Vec::new(),
        };
        generator.shape();
        generator
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    fn one_of<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    fn any_dtype(&mut self) -> DType {
        self.dtypes[self.rng.usize(..self.dtypes.len())]
    }

    fn shape(&mut self) {
        let points: f64 = if self.large { 150_000.0 } else { self.one_of(&[30.0, 300.0, 2000.0]) };
        let rank = self.one_of(&[0, 1, 1, 1, 2, 3]);
        let rows = if rank == 0 { 1.0 } else { points.powf(self.rng.f64()) };
        self.kernel.rows = self.extents(rank, rows);
        for _ in 0..if self.reduces { self.one_of(&[1, 1, 1, 2, 3]) } else { 1 } {
            let rank = self.one_of(&[0, 1, 1, 1, 1, 1, 1, 2, 2, 2, 3]);
            let space = self.extents(rank, points / rows);
            self.kernel.spaces.push(space);
        }
    }

    /// `rank` extents whose product is near `points`, unless one is 0.
    fn extents(&mut self, rank: usize, mut points: f64) -> Vec<Int> {
        let mut extents = Vec::new();
        for axis in 0..rank {
            let share = if axis + 1 == rank { points } else { points.powf(self.rng.f64() * 0.7) };
            let extent = (share * (0.6 + self.rng.f64() * 0.6)).ceil() as i64;
            let extent = match self.rng.u32(..50) {
                0 => 0,
                1..10 if extent > 8 => extent / 8 * 8,
                10..15 => 1 << extent.max(1).ilog2(),
                _ => extent,
            };
            points = (points / extent.max(1) as f64).max(1.0);
            extents.push(self.int(extent));
        }
        extents
    }

    /// `value` as a constant or a parameter, whose hint may mislead.
    fn int(&mut self, value: i64) -> Int {
        if !self.chance(self.symbolic) {
            return Int::Const(value);
        }
        let shared = self.kernel.rows.iter().chain(self.kernel.spaces.iter().flatten());
        let shared = shared.copied().find(|int| matches!(int, Int::Param { .. }) && int.value(&self.params) == value);
        match shared {
            Some(int) if self.chance(80) => int,
            _ => {
                let hint = if self.chance(80) { value } else { self.one_of(&[1, 2, 16, 1000, 1 << 20]) };
                Int::Param { index: self.param(Element::int(DType::I64, value)), hint }
            }
        }
    }

    fn param(&mut self, value: Element) -> usize {
        self.kernel.params.push(value.dtype);
        self.params.push(value.bits);
        self.params.len() - 1
    }

    fn axes(&self, scope: Scope) -> Vec<Axis> {
        (0..self.kernel.rows.len()).map(Axis::Row).chain(self.inner_axes(scope)).collect()
    }

    fn inner_axes(&self, scope: Scope) -> Vec<Axis> {
        let axes = |space: usize| (0..self.kernel.spaces[space].len()).map(move |axis| Axis::Inner { space, axis });
        scope.into_iter().flat_map(axes).collect()
    }

    fn extent(&self, axis: Axis) -> i64 {
        self.kernel.extent(axis).value(&self.params)
    }

    fn points(&self, axes: &[Axis]) -> i64 {
        axes.iter().map(|&axis| self.extent(axis)).product()
    }

    fn push(&mut self, dtype: DType, op: Op) -> Reg {
        self.kernel.insts.push(Inst { dtype, op })
    }

    fn any_scope(&mut self) -> Scope {
        (!self.reduces || self.chance(85)).then(|| self.rng.usize(..self.kernel.spaces.len()))
    }

    fn body(&mut self) {
        let steps = if self.large { self.rng.usize(1..6) } else { self.one_of(&[1, 2, 4, 4, 8, 8, 16, 32, 80]) };
        let first_reduction = self.rng.usize(..steps);
        for step in 0..steps {
            let scope = self.any_scope();
            if self.reduces && (step == first_reduction || self.chance(12)) {
                let reg = self.reduction();
                self.pool.push(Known { reg, scope: None, used: false });
            } else if self.chance(if steps > 16 { 6 } else { 20 }) {
                self.effect(scope);
            } else {
                let reg = self.operation(scope);
                self.pool.push(Known { reg, scope, used: false });
            }
        }
        self.finish();
    }
}
