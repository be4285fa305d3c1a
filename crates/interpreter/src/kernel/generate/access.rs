//! Random addresses, each into a new buffer that is just large enough, and the loads from them.

use firesteel_ir::Binary::{Add, And, Mul, Rem};
use firesteel_ir::kernel::{Address, Axis, Int, Op, Reg};
use firesteel_ir::{DType, ElementOp, Unary};

use super::{Generator, Scope};

/// Where an index points when its mask is false: far from any mapped memory.
const NOWHERE: i64 = 1 << 42;

/// Places the points of some axes at distinct elements of `0..len`.
pub(super) struct Layout {
    offset: i64,
    strides: Vec<(Axis, i64)>,
    len: i64,
}

impl Generator {
    fn layout_of(&mut self, mut extents: Vec<(Axis, i64)>) -> Layout {
        let irregular = self.chance(self.irregular);
        if irregular && self.chance(40) {
            self.rng.shuffle(&mut extents);
        }
        let mut layout = Layout { offset: 0, strides: Vec::new(), len: 1 };
        for &(axis, extent) in extents.iter().rev() {
            let mut stride = layout.len.max(1);
            if irregular && self.chance(30) {
                stride += self.rng.i64(1..3);
            }
            layout.len = if layout.len == 0 || extent == 0 { 0 } else { layout.len + (extent - 1) * stride };
            if irregular && self.chance(20) {
                layout.offset += (extent - 1).max(0) * stride;
                stride = -stride;
            }
            layout.strides.push((axis, stride));
        }
        if irregular {
            let skipped = self.rng.i64(0..5);
            layout.offset += skipped;
            layout.len += skipped;
        }
        layout.strides.sort_unstable();
        layout
    }

    pub(super) fn layout(&mut self, axes: &[Axis]) -> Layout {
        self.layout_of(axes.iter().map(|&axis| (axis, self.extent(axis))).collect())
    }

    pub(super) fn address(&mut self, dtype: DType, layout: Layout, indirect: Option<Reg>) -> Address {
        let mut bytes = Vec::new();
        for _ in 0..layout.len {
            bytes.extend(&self.element(dtype).bits.to_le_bytes()[..dtype.bytes()]);
        }
        self.buffers.push(bytes);
        self.tolerances.push(0);
        self.kernel.buffers.push(dtype);
        let mut strides = Vec::new();
        for (axis, stride) in layout.strides {
            let known = stride == 1 && self.chance(80);
            strides.push((axis, if known { Int::Const(1) } else { self.int(stride) }));
        }
        Address { buffer: self.buffers.len() - 1, offset: self.int(layout.offset), strides, indirect }
    }

    /// An address of its own for every point of `axes`.
    pub(super) fn plain_address(&mut self, dtype: DType, axes: &[Axis]) -> Address {
        let layout = self.layout(axes);
        self.address(dtype, layout, None)
    }

    /// As [`Self::plain_address`], with one axis rotated by index arithmetic.
    pub(super) fn rolled_address(&mut self, dtype: DType, axes: &[Axis]) -> Address {
        let mut layout = self.layout(axes);
        let (axis, stride) = layout.strides.remove(self.rng.usize(..axes.len()));
        let position = self.push(DType::I64, Op::Position(axis));
        let shifted = self.with_number(Add, position, 5);
        let wrapped = self.with_number(Rem, shifted, self.extent(axis));
        let indirect = self.with_number(Mul, wrapped, stride);
        self.address(dtype, layout, Some(indirect))
    }

    /// Some of the axes in `scope`, each kept with the chance `percent`.
    pub(super) fn some_axes(&mut self, scope: Scope, percent: u32) -> Vec<Axis> {
        let mut axes = self.axes(scope);
        axes.retain(|_| self.chance(percent));
        axes
    }

    /// Makes `layout` into a table of several copies, and returns a data-dependent offset that picks one.
    pub(super) fn index_into(&mut self, scope: Scope, layout: &mut Layout) -> Reg {
        let copies = if layout.len > 5000 { 2 } else { self.one_of(&[1, 3, 17, 50]) };
        let index = self.value(scope, DType::I64);
        let index = self.with_number(And, index, 0xffff);
        let mut index = self.with_number(Rem, index, copies);
        if layout.len != 1 {
            index = self.with_number(Mul, index, layout.len);
        }
        layout.len *= copies;
        index
    }

    pub(super) fn load(&mut self, scope: Scope, dtype: DType) -> Reg {
        let (all, some) = (self.axes(scope), self.some_axes(scope, 50));
        let address = match self.rng.u32(..20) {
            0..2 => return self.gather(scope, dtype, &some),
            2..4 if !all.is_empty() => return self.padded(dtype, &all),
            4..9 => self.plain_address(dtype, &some),
            9..12 if scope.is_some() || self.reduces => {
                let address = self.plain_address(dtype, &all);
                self.in_place.push((scope, address.clone()));
                address
            }
            12 => {
                // Windows that overlap, as in `unfold`.
                let len = 1 + all.iter().map(|&axis| self.extent(axis)).sum::<i64>();
                self.address(
                    dtype,
                    Layout { offset: 0, strides: all.iter().map(|&axis| (axis, 1)).collect(), len },
                    None,
                )
            }
            _ => self.plain_address(dtype, &all),
        };
        self.push(dtype, Op::Load { address, mask: None })
    }

    fn gather(&mut self, scope: Scope, dtype: DType, axes: &[Axis]) -> Reg {
        let mut layout = self.layout(axes);
        let index_scope = scope.filter(|_| self.chance(70));
        let mut index = self.index_into(index_scope, &mut layout);
        let mask = self.chance(50).then(|| self.value(index_scope, DType::Bool));
        if let Some(mask) = mask {
            index = self.or_number(mask, index, NOWHERE);
        }
        let address = self.address(dtype, layout, Some(index));
        let loaded = self.push(dtype, Op::Load { address, mask });
        mask.map_or(loaded, |mask| self.or_number(mask, loaded, 3))
    }

    /// A load that covers only part of one axis, as in `cat` and `pad`.
    fn padded(&mut self, dtype: DType, axes: &[Axis]) -> Reg {
        let axis = self.one_of(axes);
        let start = self.rng.i64(0..=self.extent(axis));
        let end = self.rng.i64(start..=self.extent(axis));
        let extents = axes.iter().map(|&a| (a, if a == axis { end - start } else { self.extent(a) })).collect();
        let mut layout = self.layout_of(extents);
        layout.offset -=
            layout.strides.iter().filter(|(a, _)| *a == axis).map(|(_, stride)| stride * start).sum::<i64>();
        let position = self.push(DType::I64, Op::Position(axis));
        let (early, not_late) = (self.is_below(position, start), self.is_below(position, end));
        let not_early = self.apply(ElementOp::Unary(Unary::Not), &[early]);
        let mask = self.binary(And, not_early, not_late);
        let address = self.address(dtype, layout, None);
        let loaded = self.push(dtype, Op::Load { address, mask: Some(mask) });
        self.or_number(mask, loaded, 0)
    }
}
