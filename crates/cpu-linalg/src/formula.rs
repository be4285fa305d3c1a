//! The steps between products, written as formulas over matrices of one shape and compiled like any fused kernel.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use firesteel_cpu::{CpuError, CpuKernel, Isa, KernelBuilder, ThreadPool};
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Int, Kernel, Op, Reg, Write};
use firesteel_ir::{Binary, Compare, DType, ElementOp, Reduction, Unary};
use smallvec::SmallVec;

use crate::Matrix;

pub const ROW: Axis = Axis::Row(0);
pub const COLUMN: Axis = Axis::Inner { space: 0, axis: 0 };
/// The parameters are the two extents, then the row stride of each matrix, then the formula's own.
const FIRST_STRIDE: usize = 2;
const TYPICAL_ROWS: i64 = 96;
const TYPICAL_COLUMNS: i64 = 512;

/// A kernel in the making. Its matrices go by number, and have contiguous rows.
pub struct Formula {
    dtype: DType,
    kernel: RefCell<Kernel>,
}

/// A value at each point, or for each row.
#[derive(Clone, Copy)]
pub struct Term<'f> {
    formula: &'f Formula,
    reg: Reg,
}

pub struct Compiled(CpuKernel);

impl Formula {
    pub fn new(dtype: DType, matrices: usize) -> Self {
        let kernel = Kernel {
            rows: vec![Int::Param { index: 0, hint: TYPICAL_ROWS }],
            spaces: vec![vec![Int::Param { index: 1, hint: TYPICAL_COLUMNS }]],
            buffers: vec![dtype; matrices],
            params: vec![DType::I64; FIRST_STRIDE + matrices],
            ..Kernel::default()
        };
        Self { dtype, kernel: RefCell::new(kernel) }
    }

    /// The same, with `matrices` in another dtype, which loads and stores convert.
    pub fn storing(mut self, dtype: DType, matrices: &[usize]) -> Self {
        matrices.iter().for_each(|&matrix| self.kernel.get_mut().buffers[matrix] = dtype);
        self
    }

    pub fn compile(self, isa: Isa) -> Result<Compiled, CpuError> {
        CpuKernel::compile(&self.kernel.into_inner(), isa).map(Compiled)
    }

    fn term(&self, build: impl FnOnce(&mut Kernel) -> Reg) -> Term<'_> {
        Term { formula: self, reg: build(&mut self.kernel.borrow_mut()) }
    }

    pub fn constant(&self, value: f64) -> Term<'_> {
        self.term(|kernel| kernel.constant(self.dtype, value))
    }

    /// The next of the words that each run passes.
    pub fn parameter(&self, dtype: DType) -> Term<'_> {
        self.term(|kernel| {
            kernel.params.push(dtype);
            kernel.push(dtype, Op::Param(kernel.params.len() - 1))
        })
    }

    pub fn position(&self, axis: Axis) -> Term<'_> {
        self.term(|kernel| kernel.push(DType::I64, Op::Position(axis)))
    }

    pub fn load(&self, matrix: usize) -> Term<'_> {
        self.read(matrix, true)
    }

    /// Reads a matrix that has one column.
    pub fn load_column(&self, matrix: usize) -> Term<'_> {
        self.read(matrix, false)
    }

    fn read(&self, matrix: usize, is_wide: bool) -> Term<'_> {
        let (stored, address) = (self.kernel.borrow().buffers[matrix], address(matrix, is_wide));
        let value = self.term(|kernel| kernel.push(stored, Op::Load { address, mask: None }));
        if stored == self.dtype { value } else { value.cast(self.dtype) }
    }

    pub fn store(&self, matrix: usize, value: Term) {
        self.write(matrix, value, true);
    }

    pub fn store_column(&self, matrix: usize, value: Term) {
        self.write(matrix, value, false);
    }

    fn write(&self, matrix: usize, value: Term, is_wide: bool) {
        let stored = self.kernel.borrow().buffers[matrix];
        let value = if stored == self.dtype { value } else { value.cast(stored) };
        let action = Action::Store { address: address(matrix, is_wide), value: value.reg, write: Write::Assign };
        self.kernel.borrow_mut().effects.push(Effect { space: is_wide.then_some(0), action });
    }
}

fn address(matrix: usize, is_wide: bool) -> Address {
    let mut strides = vec![(ROW, Int::Param { index: FIRST_STRIDE + matrix, hint: TYPICAL_COLUMNS + 16 })];
    strides.extend(is_wide.then_some((COLUMN, Int::Const(1))));
    Address { buffer: matrix, offset: Int::Const(0), strides, indirect: None }
}

impl Term<'_> {
    fn apply(self, op: ElementOp, others: &[Self]) -> Self {
        let operands: Vec<Reg> = [self].iter().chain(others).map(|term| term.reg).collect();
        self.formula.term(|kernel| kernel.apply(op, &operands))
    }

    pub fn unary(self, op: Unary) -> Self {
        self.apply(ElementOp::Unary(op), &[])
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.apply(ElementOp::Cast(dtype), &[])
    }

    pub fn compare(self, op: Compare, other: Self) -> Self {
        self.apply(ElementOp::Compare(op), &[other])
    }

    pub fn select(self, yes: Self, no: Self) -> Self {
        self.apply(ElementOp::Select, &[yes, no])
    }

    pub fn max(self, other: Self) -> Self {
        self.apply(ElementOp::Binary(Binary::Max), &[other])
    }

    /// Folds each row.
    pub fn reduce(self, op: Reduction) -> Self {
        self.formula.term(|kernel| kernel.reduce(op, self.reg))
    }

    /// `1 - self`.
    pub fn complement(self) -> Self {
        self.formula.constant(1.0) - self
    }

    /// `new` where it equals `old`.
    pub fn replacing(self, old: f64, new: f64) -> Self {
        self.compare(Compare::Eq, self.formula.constant(old)).select(self.formula.constant(new), self)
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident),*) => {
        $(impl $Trait for Term<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.apply(ElementOp::Binary(Binary::$Trait), &[other])
            }
        })*
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl Compiled {
    /// # Safety
    /// The matrices that the formula uses have their dtypes and `sides`, and no element that it stores belongs to two of
    /// them or is used elsewhere until this returns.
    pub unsafe fn run<T>(&self, sides: [usize; 2], matrices: &[Matrix<T>], words: &[u64], pool: &dyn ThreadPool) {
        let buffers: SmallVec<[*mut u8; 16]> = matrices.iter().map(|matrix| matrix.first.cast()).collect();
        let mut params = SmallVec::<[u64; 24]>::from_slice(&sides.map(|side| side as u64));
        params.extend(matrices.iter().map(|matrix| matrix.row_stride as u64));
        params.extend_from_slice(words);
        // SAFETY: the caller's promise.
        unsafe { self.0.run(&buffers, &params, pool) }.expect("a formula has no checks");
    }
}
