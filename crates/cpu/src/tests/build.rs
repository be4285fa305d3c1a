//! Kernels of constant sizes, in which each load and store has a buffer of its own.

use std::ops::{Deref, DerefMut};

use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Int, Kernel, Op, Reg, Write};

use crate::KernelBuilder;

/// A kernel with one space. Strides are given for the row axes and then for the inner ones.
pub(super) struct Build(pub Kernel);

impl Deref for Build {
    type Target = Kernel;
    fn deref(&self) -> &Kernel {
        &self.0
    }
}

impl DerefMut for Build {
    fn deref_mut(&mut self) -> &mut Kernel {
        &mut self.0
    }
}

impl Build {
    pub fn new(rows: &[i64], inner: &[i64]) -> Self {
        let extents = |sizes: &[i64]| sizes.iter().copied().map(Int::Const).collect();
        Self(Kernel { rows: extents(rows), spaces: vec![extents(inner)], ..Kernel::default() })
    }

    pub fn address(&mut self, dtype: DType, strides: &[i64]) -> Address {
        let inner = (0..).map(|axis| Axis::Inner { space: 0, axis });
        let axes = (0..self.0.rows.len()).map(Axis::Row).chain(inner).zip(strides);
        let strides = axes.filter(|(_, stride)| **stride != 0).map(|(axis, &stride)| (axis, Int::Const(stride)));
        self.0.buffers.push(dtype);
        Address { buffer: self.0.buffers.len() - 1, offset: Int::Const(0), strides: strides.collect(), indirect: None }
    }

    pub fn load(&mut self, dtype: DType, strides: &[i64]) -> Reg {
        let address = self.address(dtype, strides);
        self.push(dtype, Op::Load { address, mask: None })
    }

    /// Stores at every point, or once a row if there are no strides for the inner axes.
    pub fn store(&mut self, value: Reg, strides: &[i64], write: Write) {
        let space = (strides.len() > self.0.rows.len() || !self.0.reduces_rows()).then_some(0);
        let address = self.address(self.0.dtype(value), strides);
        self.0.effects.push(Effect { space, action: Action::Store { address, value, write } });
    }
}
