//! Runs the late stages on the reference interpreters, with PyTorch as their library.

use firesteel_interpreter::{Library, RunError, Tensor};
use firesteel_ir::program::Program;
use firesteel_ir::{Bindings, Call, Device, Element, Outcome, Size, TensorType, prim};
use pyo3::prelude::*;

use super::stand_in::{Object, Results, cannot_interpret, empty};
use crate::call::interpret::apply;
use crate::convert::{Raise, device_to_py, element_from_py, exception};
use crate::host::{Operator, TensorRef};

type Interpreted = Result<firesteel_interpreter::Results, RunError>;

pub fn run_primitives<'py>(
    py: Python<'py>,
    graph: &prim::Graph,
    inputs: &[Object<'py>],
    bindings: &mut Bindings,
) -> PyResult<Results<'py>> {
    run(py, graph.nodes.values().map(|node| &node.ty), inputs, |inputs, library| {
        firesteel_interpreter::prim::interpret_with(graph, inputs, bindings, library)
    })
}

pub fn run_program<'py>(
    py: Python<'py>,
    program: &Program,
    inputs: &[Object<'py>],
    bindings: &mut Bindings,
) -> PyResult<Results<'py>> {
    run(py, program.buffers.values(), inputs, |inputs, library| {
        firesteel_interpreter::program::interpret(program, inputs, bindings, library)
    })
}

fn run<'a, 'py>(
    py: Python<'py>,
    types: impl Iterator<Item = &'a TensorType>,
    inputs: &[Object<'py>],
    interpret: impl FnOnce(&[Tensor], &mut Library) -> Interpreted,
) -> PyResult<Results<'py>> {
    // Their tensors have no device, so library calls go to the GPU if the stage uses one.
    let device = types.map(|ty| ty.device).find(|&device| device != Device::Cpu).unwrap_or(Device::Cpu);
    let before = inputs.iter().map(read).collect::<PyResult<Vec<_>>>()?;
    let mut failure = None;
    let results = interpret(&before, &mut |call, bindings| {
        call_library(py, call, device, bindings).map_err(|error| {
            failure = Some(error);
            RunError::UnknownOperator(call.op.to_string())
        })
    });
    let results = results.map_err(|error| match (error, failure) {
        (_, Some(failure)) => failure,
        (RunError::Raised { kind, message }, None) => exception(kind, message),
        (RunError::Broken(broken), None) => broken.raise(),
        (unknown, None) => cannot_interpret(unknown),
    })?;
    let changed = results.inputs.iter().enumerate().filter(|&(at, after)| *after != before[at]);
    Ok(Results {
        outputs: results.outputs.iter().map(|output| write(py, output)).collect::<PyResult<_>>()?,
        overwrites: changed.map(|(at, after)| Ok((at, write(py, after)?))).collect::<PyResult<_>>()?,
    })
}

fn call_library(
    py: Python<'_>,
    call: &Call<&Tensor>,
    device: Device,
    bindings: &mut Bindings,
) -> PyResult<Vec<Tensor>> {
    let operand = |tensor: &&Tensor| {
        let device = device_to_py(py, if tensor.sizes.is_empty() { Device::Cpu } else { device })?;
        write(py, tensor)?.call_method1("to", (device,))
    };
    let operands = call.operands().into_iter().map(operand).collect::<PyResult<_>>()?;
    let mut tensors = Vec::new();
    for (at, result) in apply(py, call, &Operator::load(py, call)?, operands, bindings)?.iter().enumerate() {
        match call.results.get(at) {
            Some(&Outcome::Symbol(symbol)) => bindings.set(symbol, element_from_py(result, symbol.kind.dtype())?),
            Some(Outcome::Absent) => {}
            _ if result.is_none() => {}
            _ => tensors.push(read(result)?),
        }
    }
    Ok(tensors)
}

fn read(object: &Object<'_>) -> PyResult<Tensor> {
    let is_native = |real: TensorRef<'_>| real.layout().is_some_and(|layout| !layout.dtype.is_foreign());
    let Some(real) = TensorRef::of(object).filter(|&real| is_native(real)) else {
        return Err(cannot_interpret("complex, sparse or undefined tensors"));
    };
    let mut tensor = Tensor { dtype: real.dtype(), sizes: real.sizes().to_vec(), elements: Vec::new() };
    let copy = allocate(object.py(), &tensor)?.call_method1("copy_", (object,))?;
    let (first, width) = (first_byte(&copy), tensor.dtype.bytes());
    let element = |at: usize| {
        let mut bytes = [0; 8];
        // SAFETY: the copy is contiguous, on the CPU, and has this element, which is native and so at most 8 bytes.
        unsafe { first.add(at * width).copy_to(bytes.as_mut_ptr(), width) };
        Element::from_bits(tensor.dtype, u64::from_le_bytes(bytes))
    };
    tensor.elements = (0..tensor.sizes.iter().product::<i64>() as usize).map(element).collect();
    Ok(tensor)
}

fn write<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Object<'py>> {
    let object = allocate(py, tensor)?;
    let (first, width, count) =
        (first_byte(&object), tensor.dtype.bytes().min(8), tensor.sizes.iter().product::<i64>());
    for (at, element) in tensor.elements.iter().take(count as usize).enumerate() {
        // SAFETY: the object is contiguous, on the CPU, has `count` elements, and is ours alone.
        unsafe { first.add(at * width).copy_from(element.bits.to_le_bytes().as_ptr(), width) };
    }
    Ok(object)
}

fn allocate<'py>(py: Python<'py>, like: &Tensor) -> PyResult<Object<'py>> {
    let sizes = like.sizes.iter().map(|&size| Size::from(size)).collect();
    empty(py, &TensorType::contiguous(like.dtype, Device::Cpu, sizes), &Bindings::default())
}

fn first_byte(tensor: &Object<'_>) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(TensorRef::of(tensor).expect("torch made a tensor").data_ptr())
}
