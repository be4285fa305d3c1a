//! Chooses who runs a structured primitive: a routine of ours, or the library.
//!
//! The choice depends on types, on the strides that the operands were given and on the target, never on a timing, so
//! results repeat from run to run. A routine may rely on every condition here.

use cranelift_entity::PrimaryMap;
use firesteel_ir::kernel::Kernel;
use firesteel_ir::program::{Buffer, View, Window};
use firesteel_ir::structured::{Attention, AttentionTensors, Convolution, Operation, Product, Recurrent, Structured};
use firesteel_ir::{DType, Device, Size, TensorType, dense_strides};
use firesteel_target::{Cpu, Isa, Target};

use super::gpu_products;
use crate::{Origin, Task, Work};

/// Up to this many multiplications, calling the library costs more than its tuning can win back.
const SMALL_WORK: i64 = 1 << 18;
/// A smaller result stays in the cache until a kernel of its own reads it.
const FEWEST_EPILOGUE_ELEMENTS: i64 = 1 << 14;
/// A narrower product leaves its epilogue's vectors part empty, and a shallower one may wake too few threads for it.
const SHORTEST_EPILOGUE_SIDE: i64 = 16;
/// With fewer weights in a matrix, running a prologue block by block costs more than their trip through the cache.
const FEWEST_QUANTIZED_WEIGHTS: i64 = 1 << 12;
const FEWEST_COMPUTED_WEIGHTS: i64 = 1 << 18;
/// With more inputs, storing the weights is a small part of a product's time. A tuned library soon makes up for it.
const MOST_PROLOGUE_INPUTS: i64 = 256;
const MOST_TUNED_PROLOGUE_INPUTS: i64 = 32;

type Buffers = PrimaryMap<Buffer, TensorType>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    Library,
    Routine,
    /// The routine is no quicker than the library, but saves a pass over its result if it gets an epilogue.
    RoutineWithEpilogue,
}

pub fn choose(structured: &Structured<View>, buffers: &Buffers, target: &Target) -> Choice {
    let types: Vec<&TensorType> = structured.tensors().into_iter().map(|view| &buffers[view.buffer]).collect();
    let are_dense = structured.call.tensor_results().all(|result| buffers[result.buffer].is_dense());
    match (&structured.op, types[0].device) {
        // It was made only because the target has a routine.
        (Operation::Tiled(_), _) => Choice::Routine,
        _ if !are_dense => Choice::Library,
        (_, Device::Cpu) if suits_cpu(structured, &types, &structured.windows(buffers), &target.cpu) => Choice::Routine,
        (Operation::Product(product), Device::Cuda(_)) => {
            gpu_products::choose(product, &structured.windows(buffers), types[0].dtype, &target.gpu)
        }
        (Operation::Convolution(convolution), Device::Cuda(_)) if takes_depthwise(convolution, structured, buffers) => {
            Choice::Routine
        }
        _ => Choice::Library,
    }
}

/// Makes a library call of a routine that has neither a prologue nor an epilogue, if this is the choice for it.
pub fn leave_to_library(Task { work, defines }: &mut Task, choice: Choice, buffers: &Buffers, target: &Target) {
    if let Work::Routine { structured, prologue: None, epilogue: None } = work
        && choose(structured, buffers, target) == choice
    {
        *work = Work::Call(structured.call.clone());
        defines.iter_mut().for_each(|(_, origin)| *origin = Origin::Library);
    }
}

fn suits_cpu(structured: &Structured<View>, types: &[&TensorType], tensors: &[Window], cpu: &Cpu) -> bool {
    let dtype = types[0].dtype;
    let is_real = matches!(dtype, DType::F32 | DType::F64);
    match &structured.op {
        Operation::Tiled(_) => true,
        Operation::Scan(_) => tensors[1..].iter().all(|result| result.strides == tensors[1].strides),
        Operation::Sort(_) => true,
        // The library multiplies group after group, so in float32 ours gains also where that is tuned.
        Operation::Grouped(_) => {
            let is_quick =
                dtype == DType::F32 || (dtype == DType::BF16 && !cpu.is_slow(dtype) && !cpu.library_is_tuned);
            cpu.has_linalg_kernels() && is_quick && has_contiguous_rows(&tensors[3])
        }
        Operation::Product(product) if types.last().is_some_and(|result| result.dtype != dtype) => {
            cpu.has_linalg_kernels() && !cpu.library_is_tuned && takes_bytes(product, tensors)
        }
        _ if !cpu.has_linalg_kernels() => false,
        // Bfloat16 that has not been widened is on dot products, or is a step of decoding, which memory bounds.
        Operation::Attention(attention) => {
            let has_its_dtype = |it: AttentionTensors<&&TensorType>| it.mask.is_none_or(|mask| mask.dtype == dtype);
            (is_real || dtype == DType::BF16)
                && !cpu.library_is_tuned
                && attention.tensors(types).is_some_and(has_its_dtype)
                && takes_attention(attention, tensors)
        }
        Operation::Recurrent(recurrent) => is_real && takes_recurrent(recurrent, tensors),
        _ if types.iter().any(|ty| ty.dtype != dtype) => false,
        Operation::Product(product) => takes_product(product, tensors, dtype, cpu),
        Operation::Convolution(convolution) => {
            // Pairs of terms are neighbouring channels or filters, of which a depthwise group has one each.
            let weight = &tensors[1 + usize::from(convolution.backward)];
            let is_depthwise = weight.sizes[1] == 1 && weight.sizes[0].may_equal(&(convolution.groups as i64).into());
            let has_pairs = dtype == DType::BF16 && cpu.has_bfloat16_kernels() && !is_depthwise;
            (dtype == DType::F32 || has_pairs) && takes_convolution(convolution, structured, tensors)
        }
    }
}

/// The batch, rows and columns of the dense matrix that a routine's result is, if `kernel` repays as its epilogue.
pub fn epilogue_sides(
    structured: &Structured<View>,
    kernel: &Kernel,
    buffers: &Buffers,
    target: &Target,
) -> Option<[Size; 3]> {
    let result = &buffers[structured.call.tensor_results().next()?.buffer];
    let (sides, depth, order) = match &structured.op {
        Operation::Product(product) => {
            let [.., right, matrix] = &product.as_matrices(&structured.windows(buffers))?[..] else { return None };
            (matrix.sizes.clone().try_into().ok()?, right.sizes[1].hint(), Vec::from_iter(0..result.rank()))
        }
        // Channels-last, it has a row for each pixel.
        Operation::Convolution(Convolution { transposed: false, backward: false, .. })
            if result.device == Device::Cpu =>
        {
            let [images, filters, plane @ ..] = &result.sizes[..] else { return None };
            let order = [0].into_iter().chain(2..result.rank()).chain([1]).collect();
            ([Size::ONE, images * Size::product(plane), filters.clone()], filters.hint(), order)
        }
        _ => return None,
    };
    let [_, rows, columns]: [i64; 3] = sides.each_ref().map(Size::hint);
    let repays = match result.device {
        Device::Cpu => {
            rows.saturating_mul(columns) >= FEWEST_EPILOGUE_ELEMENTS && columns.min(depth) >= SHORTEST_EPILOGUE_SIDE
        }
        Device::Cuda(_) => gpu_products::repays(&sides, depth, kernel, &target.gpu),
    };
    (repays && result.has_strides(&dense_strides(&result.sizes, &order))).then_some(sides)
}

fn takes_product(product: &Product, tensors: &[Window], dtype: DType, cpu: &Cpu) -> bool {
    let matrices = product.as_matrices(tensors);
    let Some([addend @ .., left, right, result]) = matrices.as_deref() else { return false };
    if !addend.iter().chain([result]).all(has_contiguous_rows) {
        return false;
    }
    let [rows, depth, columns] = [&left.sizes[1], &left.sizes[2], &right.sizes[2]].map(Size::hint);
    let is_quicker = rows.saturating_mul(depth).saturating_mul(columns) <= SMALL_WORK || !cpu.library_is_tuned;
    match dtype {
        // On such a processor all products but the thin ones have been widened. Those are ours if read in place.
        DType::BF16 if cpu.is_slow(dtype) => right.strides[1] == 1 && (left.strides[2] == 1 || rows < columns),
        DType::BF16 => is_quicker && cpu.isa == Isa::Avx512,
        DType::F32 | DType::F64 => is_quicker,
        _ => false,
    }
}

/// A product of bytes reads its left matrix by rows, and its right one either way.
fn takes_bytes(product: &Product, tensors: &[Window]) -> bool {
    let matrices = product.as_matrices(tensors);
    let Some([left, right, result]) = matrices.as_deref() else { return false };
    has_contiguous_rows(left) && has_contiguous_rows(result) && right.strides[1..].contains(&Size::ONE)
}

/// Whether a product is ours, and quicker, if it computes the factor at `at` among its matrices a block at a time.
/// `is_quantized` if that is made of integers in far less memory. A GPU has no such product yet.
pub fn takes_prologue(matrices: &[Window], at: usize, ty: &TensorType, is_quantized: bool, target: &Target) -> bool {
    let ([addend @ .., left, right, result], cpu) = (matrices, &target.cpu) else { return false };
    let is_left = at == addend.len();
    let inputs = if is_left { &right.pick(&[0, 2, 1].map(Some)) } else { left };
    let [count, outputs] = if is_left { [2, 1] } else { [1, 2] }.map(|side| result.sizes[side].hint());
    let weights = outputs.saturating_mul(left.sizes[2].hint());
    let repays = match is_quantized {
        _ if cpu.library_is_tuned && count > MOST_TUNED_PROLOGUE_INPUTS => false,
        // Where both factors are computed, the smaller must not take the only prologue.
        true if is_left => weights >= FEWEST_QUANTIZED_WEIGHTS && outputs >= count,
        true => weights >= FEWEST_QUANTIZED_WEIGHTS && outputs >= count.min(MOST_PROLOGUE_INPUTS),
        false => weights >= FEWEST_COMPUTED_WEIGHTS && outputs >= 4 * count && count <= MOST_PROLOGUE_INPUTS,
    };
    let has_code = ty.device == Device::Cpu && cpu.has_linalg_kernels() && (ty.dtype.is_float() || !is_left);
    has_code && repays && addend.iter().chain([inputs, result]).all(has_contiguous_rows)
}

fn takes_attention(attention: &Attention, tensors: &[Window]) -> bool {
    let Some(AttentionTensors { query, key, output, mask, gradients, .. }) = attention.tensors(tensors) else {
        return false;
    };
    let written = if attention.backward { &gradients[1..] } else { &[output] };
    let suits = |mask: &Window| {
        let stretched = mask.broadcast(&Attention::scores(&query.sizes, &key.sizes));
        matches!(mask.sizes.len(), 2 | 4) && stretched.as_ref().is_some_and(has_contiguous_rows)
    };
    written.iter().copied().all(has_contiguous_rows)
        && attention.scale.is_none_or(|scale| scale.to_f64() > 0.0)
        && query.sizes.iter().chain(&key.sizes).all(|size| Size::ZERO.surely_lt(size))
        && query.sizes[0] == key.sizes[0]
        && mask.is_none_or(suits)
}

/// The layout pass decides which convolutions are worth making channels-last. Those that arrive so are ours: to decline
/// one that it routes here would hand the library a layout that eager does not give it.
fn takes_convolution(convolution: &Convolution, structured: &Structured<View>, tensors: &[Window]) -> bool {
    let gives = |at: usize| convolution.backward && structured.call.results[at].tensor().is_some();
    let weight_at = 1 + usize::from(convolution.backward);
    let is_weight = |at: usize| at == weight_at || (gives(1) && at + 1 == tensors.len());
    let suits = |(at, tensor @ Window { sizes, strides, .. }): (usize, &Window)| match (&sizes[..], &strides[..]) {
        ([_bias], _) => has_contiguous_rows(tensor),
        _ if sizes.iter().any(|size| size.hint() == 0) => false,
        ([.., height, width], [_, _, row, tap]) if is_weight(at) => *height == 1 || *width == 1 || *row == width * tap,
        _ => is_weight(at) || sizes[1] == 1 || strides[1] == 1,
    };
    // With one lane of a vector in use, the library does better.
    let fills_lanes = tensors[weight_at].sizes[..2].iter().any(|size| size.hint() > 1);
    matches!(convolution.stride.len(), 1 | 2) && !gives(2) && fills_lanes && tensors.iter().enumerate().all(suits)
}

/// On a GPU. A thread holds a row of the filter in registers, and a block all of it in shared memory.
fn takes_depthwise(convolution: &Convolution, structured: &Structured<View>, buffers: &Buffers) -> bool {
    let tensors = structured.windows(buffers);
    let Some([_, weight, _]) = convolution.as_depthwise(&structured.call, &tensors) else { return false };
    let taps = [2, 3].map(|dim| weight.sizes[dim].hint() as usize);
    let is_small = |dim: usize| taps[dim] <= 11 && convolution.stride[dim] <= 2 && convolution.padding[dim] < taps[dim];
    matches!(buffers[structured.tensors()[0].buffer].dtype, DType::BF16 | DType::F16)
        && convolution.groups.is_multiple_of(8)
        && (0..2).all(is_small)
        && taps[0] * taps[1] <= 81
}

fn takes_recurrent(recurrent: &Recurrent, tensors: &[Window]) -> bool {
    let places = recurrent.places(tensors);
    let results = &places[Recurrent::arity(recurrent.backward).0..];
    let reserve = if recurrent.backward { places[8] } else { results[3] };
    // The first result is the output, or the input's gradient.
    results.iter().chain([&reserve]).flatten().all(|&at| has_contiguous_rows(&tensors[at]))
        && [places[0], results[0], reserve].into_iter().flatten().all(|at| has_even_rows(&tensors[at]))
}

/// Whether the rows of all steps of a sequence are evenly spaced.
fn has_even_rows(sequence: &Window) -> bool {
    let ([steps, batch, _], [by_step, by_row, _]) = (&sequence.sizes[..], &sequence.strides[..]) else { return false };
    *steps == 1 || *batch == 1 || *by_step == batch * by_row
}

fn has_contiguous_rows(window: &Window) -> bool {
    window.sizes.last().zip(window.strides.last()).is_some_and(|(size, stride)| *size == 1 || *stride == 1)
}
