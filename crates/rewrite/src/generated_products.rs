//! Matrix products that gain nothing from tiles, as a multiplication and a sum.
//!
//! An outer product only writes, and a product with a vector uses each element of its matrix once, so both run at the
//! memory's speed in a generated kernel. A tiny product is over before cuBLAS has been called. As primitives, they
//! share a kernel with their neighbours: a dequantization or a norm's scale before them, and a bias, a gate or a residual
//! after. On the CPU only an outer product gains by it.

use std::cell::RefCell;

use firesteel_ir::prim::{Builder, Value};
use firesteel_ir::{Call, Device, Outcome, Size, TensorType, aten};
use firesteel_ops::rules::{Args, Expr, Typed, may_broadcast, require};

/// From here on, cuBLAS makes up for its call by reading each operand less often.
const MANY_MULTIPLICATIONS: i64 = 1 << 18;
/// Up to here, a side of two is as good as a vector.
const MANY_WITH_A_PAIR: i64 = 1 << 23;

/// Whether a product with this result and depth is such a one, given that its larger factor lies along the depth.
pub(crate) fn is_generated(ty: &TensorType, depth: &Size) -> bool {
    let has_side = |length: i64| ty.sizes.iter().rev().take(2).chain([depth]).any(|side| *side == length);
    let is_thin = ty.rank() == 1 || has_side(1) || (has_side(2) && is_below(ty, depth, MANY_WITH_A_PAIR));
    *depth == 1 || (ty.device != Device::Cpu && (is_thin || is_below(ty, depth, MANY_MULTIPLICATIONS)))
}

fn is_below(ty: &TensorType, depth: &Size, multiplications: i64) -> bool {
    (ty.numel() * depth).as_const().is_some_and(|count| (1..multiplications).contains(&count))
}

/// The operands of a call that multiplies matrices, or a matrix and a vector, and perhaps adds to that, with no scaling.
pub(crate) struct Factors {
    pub left: Value,
    pub right: Value,
    pub addend: Option<Value>,
    pub depth: Size,
    /// Those of the result, and then the depth: there a reduction's operands and its consumers agree on the rows.
    sizes: Vec<Size>,
}

impl Factors {
    /// `None` unless they surely fit each other and the result's type `ty`.
    pub fn of(builder: &Builder, call: &Call<Value>, ty: &TensorType) -> Option<Self> {
        let (first, rank) = match call.op {
            aten::mv => (0, 1),
            aten::mm => (0, 2),
            aten::bmm => (0, 3),
            aten::addmv => (1, 1),
            aten::addmm => (1, 2),
            aten::baddbmm => (1, 3),
            _ => return None,
        };
        let args = Args(call.args.clone());
        let (left, right, addend) =
            (args.tensor(first)?, args.tensor(first + 1)?, args.tensor(0).filter(|_| first == 1));
        let is_alike = |operand: &Value| {
            let own = builder.ty(*operand);
            (own.dtype, own.device, own.opaque) == (ty.dtype, ty.device, false)
        };
        require([left, right].iter().chain(&addend).all(is_alike) && ty.rank() == rank)?;
        let is_plain = |addend| may_broadcast(&builder.ty(addend).sizes, &ty.sizes) && args.is_one(3) && args.is_one(4);
        require(addend.is_none_or(is_plain))?;
        let depth = builder.ty(left).sizes.last()?.clone();
        let sizes = [&ty.sizes[..], std::slice::from_ref(&depth)].concat();
        require(builder.ty(left).sizes == of_left(&sizes) && builder.ty(right).sizes == of_right(&sizes))?;
        Some(Self { left, right, addend, depth, sizes })
    }

    /// The left factor, or a tensor of its sizes, with an element for each term of each sum.
    pub fn spread_left<'a>(&self, left: Expr<'a>) -> Expr<'a> {
        left.view(&self.sizes, of_left)
    }

    pub fn spread_right<'a>(&self, right: Expr<'a>) -> Expr<'a> {
        right.view(&self.sizes, of_right)
    }
}

/// Of the sizes or the index of a term, those of the left factor.
fn of_left(all: &[Size]) -> Vec<Size> {
    let (rank, rows) = (all.len() - 1, all.len().saturating_sub(3));
    [&all[..=rows], &all[rank..]].concat()
}

fn of_right(all: &[Size]) -> Vec<Size> {
    let (rank, rows) = (all.len() - 1, all.len().saturating_sub(3));
    [&all[..rows], &all[rank..], &all[rows + 1..rank]].concat()
}

/// The result of `call`, if it is such a product.
pub(crate) fn generated_product(
    builder: &mut Builder,
    call: &Call<Value>,
    results: &[Outcome<TensorType>],
) -> Option<Value> {
    let ty = results.first()?.tensor().filter(|ty| ty.is_native() && ty.dtype.is_float())?;
    let factors = Factors::of(builder, call, ty)?;
    let (a, b, bias, depth) = (factors.left, factors.right, factors.addend, factors.depth.clone());
    let (rank, rows) = (ty.rank(), ty.rank().saturating_sub(2));
    // Sums that run across memory are slower than cuBLAS, unless they are short or few.
    let is_tall = rank == 1 || ty.sizes[rows].hint() > ty.sizes[rows + 1].hint();
    let step = if is_tall { &builder.ty(a).strides[rows + 1] } else { &builder.ty(b).strides[rows] };
    let lies_well = *step == 1 || depth == 1 || depth == 2;
    require(is_generated(ty, &depth) && (lies_well || is_below(ty, &depth, MANY_MULTIPLICATIONS)))?;

    let shared = RefCell::new(std::mem::take(builder));
    let wide = |value| Expr { builder: &shared, value }.widen();
    let sum = (factors.spread_left(wide(a)) * factors.spread_right(wide(b))).sum(&[rank]).squeeze(&[rank]);
    // A sum starts from plus zero, even if it has one term.
    let sum = sum + bias.map_or_else(|| sum.number(0), wide);
    let product = sum.cast(ty.dtype).with_strides(&ty.strides).value;
    debug_assert_eq!(sum.sizes(), ty.sizes);
    *builder = shared.take();
    Some(product)
}
