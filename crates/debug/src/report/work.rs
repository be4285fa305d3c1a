//! How many bytes a step must move and how much arithmetic it does, at the sizes of one run.

use firesteel_ir::kernel::{Action, Address, Analysis, Axis, Int, Kernel, Op, Variation, Write};
use firesteel_ir::program::{Launch, Param, Program, View};
use firesteel_ir::{Bindings, Call, Combine, ElementOp, Size, TensorType, aten};
use firesteel_ops::{Workload, facts};

pub struct Work {
    pub bytes: i64,
    /// `None` for a library call that we have no formula for.
    pub flops: Option<i64>,
    pub is_matmul: bool,
}

/// The type of the tensor that a view shows.
pub fn type_of(program: &Program, view: &View) -> TensorType {
    view.type_in(&program.buffers[view.buffer])
}

pub fn number(size: &Size, bindings: &Bindings) -> i64 {
    size.evaluate(bindings).unwrap_or_else(|_| size.hint())
}

pub fn numbers(sizes: &[Size], bindings: &Bindings) -> Vec<i64> {
    sizes.iter().map(|size| number(size, bindings)).collect()
}

fn product(factors: impl IntoIterator<Item = i64>) -> i64 {
    factors.into_iter().fold(1, i64::saturating_mul)
}

/// The bytes of a tensor's distinct elements.
pub fn bytes(ty: &TensorType, bindings: &Bindings) -> i64 {
    let is_broadcast = |dim: usize| ty.strides.get(dim).is_some_and(|stride| *stride == 0);
    let sizes = (0..ty.rank()).filter(|&dim| !is_broadcast(dim)).map(|dim| number(&ty.sizes[dim], bindings));
    product(sizes.chain([ty.dtype.bytes() as i64]))
}

/// Each element counts once for reading and once for writing, and each operation on floats once, whatever it costs.
pub fn of_kernel(program: &Program, launch: &Launch, bindings: &Bindings) -> Work {
    let kernel = &program.kernels[launch.kernel];
    let analysis = Analysis::of(kernel);
    let extent = |axis| match kernel.extent(axis) {
        Int::Param { index, .. } if let Param::Scalar(size) = &launch.params[index] => {
            size.evaluate(bindings).map_or(kernel.extent(axis).hint(), |size| size.to_i64())
        }
        known => known.hint(),
    };
    let points = |variation: Variation| product(axes(kernel).filter(|&axis| variation.includes(axis)).map(extent));
    let traffic = |addresses: Vec<&Address>| -> i64 {
        let mut touched = vec![0i64; launch.buffers.len()];
        for address in addresses {
            let more = product([points(analysis.of_address(address)), kernel.buffers[address.buffer].bytes() as i64]);
            touched[address.buffer] = touched[address.buffer].saturating_add(more);
        }
        let whole = launch.buffers.iter().map(|&buffer| bytes(&program.buffers[buffer], bindings));
        whole.zip(touched).map(|(whole, touched)| whole.min(touched)).sum()
    };
    let operations = kernel.insts.iter().map(|(reg, inst)| match &inst.op {
        Op::Apply(ElementOp::Fma, _) => 2 * points(analysis.variation[reg]),
        Op::Apply(ElementOp::Unary(_) | ElementOp::Binary(_), _) if inst.dtype.is_float() => {
            points(analysis.variation[reg])
        }
        Op::Reduce { value, .. } if inst.dtype.is_float() => points(analysis.variation[*value]),
        _ => 0,
    });
    let folds = kernel.effects.iter().map(|effect| match &effect.action {
        Action::Store {
            value,
            write: Write::Columns(_) | Write::Total(_) | Write::Scatter(Combine::Add | Combine::SegmentSum),
            ..
        } if kernel.insts[*value].dtype.is_float() => points(analysis.variation[*value]),
        _ => 0,
    });
    Work {
        bytes: traffic(kernel.loads().collect()) + traffic(kernel.stores().map(|(address, _)| address).collect()),
        flops: Some(operations.chain(folds).sum()),
        is_matmul: false,
    }
}

fn axes(kernel: &Kernel) -> impl Iterator<Item = Axis> {
    let spaces = kernel.spaces.iter().enumerate();
    let inner = spaces.flat_map(|(space, axes)| (0..axes.len()).map(move |axis| Axis::Inner { space, axis }));
    (0..kernel.rows.len()).map(Axis::Row).chain(inner)
}

pub fn of_call(program: &Program, call: &Call<View>, bindings: &Bindings) -> Work {
    let views = call.operands().into_iter().chain(call.tensor_results());
    let bytes = views.map(|view| bytes(&type_of(program, view), bindings)).sum();
    let sizes_of = |view: &View| numbers(&type_of(program, view).sizes, bindings);
    let encoded = encoded_product(call, sizes_of);
    let multiplications = firesteel_ops::multiplications(call, sizes_of).or(encoded);
    Work {
        bytes,
        flops: multiplications.map(|count| count.saturating_mul(2)),
        is_matmul: facts(call.op).workload == Workload::Matmul || encoded.is_some(),
    }
}

/// The multiplications of a library's product of scaled, packed or grouped factors, which no cost model counts.
fn encoded_product(call: &Call<View>, sizes_of: impl Fn(&View) -> Vec<i64>) -> Option<i64> {
    let is_grouped = matches!(call.op, aten::_grouped_mm | aten::_scaled_grouped_mm);
    if !is_grouped && !matches!(call.op, aten::_scaled_mm | aten::_weight_int4pack_mm | aten::_weight_int8pack_mm) {
        return None;
    }
    let [left, right, ..] = call.operands()[..] else { return None };
    let (left, result) = (sizes_of(left), sizes_of(call.tensor_results().next()?));
    // The groups of two matrices divide the K dimension among them, and each gives one matrix of the result.
    let splits_depth = is_grouped && left.len() == 2 && sizes_of(right).len() == 2;
    Some(product(result.into_iter().skip(splits_depth.into()).chain(left.last().copied())))
}
