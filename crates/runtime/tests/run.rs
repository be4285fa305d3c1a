//! Small hand-written programs on the plain host.

use firesteel_ir::OpId;
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Write};
use firesteel_ir::prim::Failure;
use firesteel_ir::program::{Arena, Buffer, Launch, Param, Program, Step, View, Window};
use firesteel_ir::*;
use firesteel_runtime::plain::{Operator, PlainHost, Tensor};
use firesteel_runtime::{Executable, Resolved, RunError};
use firesteel_target::Target;

const N: Symbol = Symbol { id: 0, kind: ScalarKind::Int, least: None, hint: 4 };

/// Adds an `I64` parameter to each element of a range, and checks that no result is negative.
fn shift_kernel(in_place: bool) -> Kernel {
    let mut kernel = Kernel {
        spaces: vec![vec![Int::Param { index: 0, hint: 4 }]],
        buffers: vec![DType::I64; if in_place { 1 } else { 2 }],
        params: vec![DType::I64; 2],
        ..Kernel::default()
    };
    let strides = vec![(Axis::Inner { space: 0, axis: 0 }, Int::Const(1))];
    let at = |buffer| Address { buffer, offset: Int::Const(0), strides: strides.clone(), indirect: None };
    let mut push = |dtype, op| kernel.insts.push(Inst { dtype, op });
    let loaded = push(DType::I64, Op::Load { address: at(0), mask: None });
    let amount = push(DType::I64, Op::Param(1));
    let value = push(DType::I64, Op::Apply(ElementOp::Binary(Binary::Add), [loaded, amount][..].into()));
    let zero = push(DType::I64, Op::Const(Element::int(DType::I64, 0)));
    let holds = push(DType::Bool, Op::Apply(ElementOp::Compare(Compare::Le), [zero, value][..].into()));
    let store = Action::Store { address: at(usize::from(!in_place)), value, write: Write::Assign };
    let check = Action::Check { holds, witness: value, code: 0 };
    kernel.effects = [check, store].map(|action| Effect { space: Some(0), action }).into();
    kernel
}

/// Builds a program over contiguous `I64` buffers.
#[derive(Default)]
struct Sketch(Program);

fn whole(buffer: Buffer) -> View {
    View { buffer, window: None }
}

impl Sketch {
    fn buffer(&mut self, sizes: &[impl Into<Size> + Copy]) -> Buffer {
        let sizes = sizes.iter().map(|&size| size.into()).collect();
        self.0.buffers.push(TensorType::contiguous(DType::I64, Device::Cpu, sizes))
    }

    fn input(&mut self, sizes: &[impl Into<Size> + Copy]) -> Buffer {
        let buffer = self.buffer(sizes);
        self.0.inputs.push(buffer);
        buffer
    }

    fn launch(&mut self, buffers: &[Buffer], amount: impl Into<Scalar>) {
        let count = self.0.buffers[buffers[0]].numel();
        let failure = Failure { kind: ErrorKind::Index, message: "{witness} of {bound}".into(), bound: count.clone() };
        let line = SourceLine { file: "model.py".into(), line: 7, function: "f".into(), code: "x + k".into() };
        self.0.kernels = vec![shift_kernel(true), shift_kernel(false)];
        self.0.steps.push(Step::Launch(Launch {
            kernel: buffers.len() - 1,
            device: Device::Cpu,
            name: "shift".into(),
            buffers: buffers.to_vec(),
            params: vec![Param::Scalar(count.into()), Param::Scalar(amount.into())],
            failures: vec![(failure, SourceLoc(Some(line.into())))],
        }));
    }

    fn shifted(&mut self, source: Buffer, amount: impl Into<Scalar>) -> Buffer {
        let result = self.0.buffers.push(self.0.buffers[source].clone());
        self.0.steps.push(Step::Allocate(result));
        self.launch(&[source, result], amount);
        result
    }

    fn call(&mut self, op: &str, operand: View, result: Outcome<View>) {
        let call = Call::new(OpId::named(op), vec![Arg::Tensor(operand)], SourceLoc::default());
        self.0.steps.push(Step::Call(Call { results: vec![result], ..call }));
    }

    fn library(&mut self, op: &str, operand: Buffer, sizes: &[impl Into<Size> + Copy]) -> Buffer {
        let result = self.buffer(sizes);
        self.call(op, whole(operand), Outcome::Tensor(whole(result)));
        result
    }

    fn run(mut self, inputs: &[&Tensor], outputs: &[Buffer]) -> Result<Vec<Tensor>, RunError> {
        self.0.outputs.extend(outputs.iter().copied().map(whole));
        let resolve = |call: &Call<View>, _: &_| Ok::<_, CompileError>(library(call.op.name()));
        let executable = Executable::load(self.0, &Target::host(), resolve).unwrap();
        executable.run(&PlainHost, inputs.iter().copied().cloned().collect(), &mut Bindings::default())
    }
}

fn library(op: &str) -> Resolved<Operator> {
    Resolved::Returns(match op {
        "item" => return Resolved::Item(Box::new(|_| panic!("the library is not needed"))),
        "alias" => Box::new(|operands| vec![operands[0].clone()]),
        "column_major" => Box::new(|operands| vec![tensor(&[2, 3], &[1, 2], &values(operands[0]))]),
        "odd" => Box::new(|operands| {
            let odd: Vec<_> = values(operands[0]).into_iter().filter(|value| value % 2 == 1).collect();
            vec![vector(&odd)]
        }),
        "reverse_into" => {
            return Resolved::Fills(Box::new(|operands| {
                operands[1].fill(operands[0].elements().into_iter().rev());
                vec![]
            }));
        }
        _ => panic!("{op} was not meant to reach the library"),
    })
}

fn tensor(sizes: &[i64], strides: &[i64], values: &[i64]) -> Tensor {
    let tensor = Tensor::zeros(DType::I64, sizes, strides).unwrap();
    tensor.fill(values.iter().map(|&value| Element::int(DType::I64, value)));
    tensor
}

fn vector(values: &[i64]) -> Tensor {
    tensor(&[values.len() as i64], &[1], values)
}

fn values(tensor: &Tensor) -> Vec<i64> {
    tensor.elements().into_iter().map(Element::to_i64).collect()
}

fn error_of(result: Result<Vec<Tensor>, RunError>) -> RunError {
    result.err().expect("the run should fail")
}

#[test]
fn sizes_come_from_the_inputs() {
    for length in [0, 3, 5_000] {
        let mut sketch = Sketch::default();
        let x = sketch.input(&[N]);
        let temporary = sketch.shifted(x, 1);
        let y = sketch.shifted(temporary, N);
        let outputs = sketch.run(&[&vector(&Vec::from_iter(0..length))], &[y]).unwrap();
        assert_eq!(values(&outputs[0]), Vec::from_iter(length + 1..2 * length + 1));
    }
}

#[test]
fn temporaries_share_an_arena_until_their_sizes_outgrow_it() {
    let length = Symbol { least: Some(0), ..N };
    for count in [0, 3, Arena::MOST_BYTES / 16, Arena::MOST_BYTES] {
        let mut sketch = Sketch::default();
        let x = sketch.input(&[length]);
        let (first, second) = (sketch.shifted(x, 1), sketch.shifted(x, 20));
        let (y, z) = (sketch.shifted(first, 300), sketch.shifted(second, 4000));
        let bytes = Arena::footprint(&sketch.0.buffers[first]).unwrap();
        sketch.0.arena = Arena { bytes: &bytes * 2, offsets: [(first, Size::ZERO), (second, bytes)].into() };
        let outputs = sketch.run(&[&vector(&Vec::from_iter(0..count))], &[y, z]).unwrap();
        assert_eq!(values(&outputs[0]), Vec::from_iter(301..count + 301));
        assert_eq!(values(&outputs[1]), Vec::from_iter(4020..count + 4020));
    }
}

#[test]
fn a_broken_program_is_not_loaded() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[2]);
    sketch.0.steps.push(Step::Release(x));
    sketch.shifted(x, 1);
    let loaded = Executable::<Operator>::load::<CompileError>(sketch.0, &Target::host(), |_, _| unreachable!());
    assert!(loaded.err().unwrap().to_string().ends_with("b0 is used after it is freed"));
}

#[test]
fn an_overwritten_input_with_other_strides_is_copied_back() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[2, 3]);
    sketch.launch(&[x], 10);
    sketch.0.steps.push(Step::Release(x));
    let input = tensor(&[2, 3], &[2, 4], &[1, 2, 3, 4, 5, 6]);
    sketch.run(&[&input], &[]).unwrap();
    assert_eq!(values(&input), [11, 12, 13, 14, 15, 16]);
}

#[test]
fn kernels_read_a_copy_of_a_result_and_the_caller_gets_the_original() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[6]);
    let result = sketch.library("column_major", x, &[2, 3]);
    let y = sketch.shifted(result, 10);
    let outputs = sketch.run(&[&vector(&[1, 2, 3, 4, 5, 6])], &[result, y]).unwrap();
    assert_eq!((outputs[0].strides(), outputs[1].strides()), (&[1, 2][..], &[3, 1][..]));
    assert_eq!(values(&outputs[1]), [11, 12, 13, 14, 15, 16]);
}

#[test]
fn wrong_types_never_reach_a_kernel() {
    let float = Tensor::zeros(DType::F32, &[4], &[1]).unwrap();
    for (input, real) in [(vector(&[1, 2]), "i64[2]"), (float, "f32[4]")] {
        let mut sketch = Sketch::default();
        let x = sketch.input(&[4]);
        let y = sketch.shifted(x, 1);
        let expected = format!("input 0 of a compiled graph is {real} on cpu, but was compiled as i64[4] on cpu");
        assert_eq!(error_of(sketch.run(&[&input], &[y])).to_string(), expected);
    }
    let mut sketch = Sketch::default();
    let x = sketch.input(&[2]);
    let odd = sketch.library("odd", x, &[2]);
    let y = sketch.shifted(odd, 1);
    assert!(error_of(sketch.run(&[&vector(&[1, 2])], &[y])).to_string().starts_with("a result of odd is i64[1]"));
}

#[test]
fn a_dense_input_is_not_squeezed_into_expanded_strides() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[2]);
    sketch.0.buffers[x].strides = vec![Size::ZERO];
    sketch
        .0
        .outputs
        .push(View { buffer: x, window: Some(Window { offset: Size::ZERO, sizes: vec![], strides: vec![] }) });
    assert!(error_of(sketch.run(&[&vector(&[1, 2])], &[])).to_string().contains("compiled as expanded"));
}

#[test]
fn a_result_binds_a_size_that_depends_on_data() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[5]);
    let odd = sketch.library("odd", x, &[N]);
    let y = sketch.shifted(odd, N);
    assert_eq!(values(&sketch.run(&[&vector(&[1, 2, 3, 4, 5])], &[y]).unwrap()[0]), [4, 6, 8]);
}

#[test]
fn item_reads_memory_without_the_library() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[3]);
    let last = View { buffer: x, window: Some(Window { offset: 2.into(), sizes: vec![], strides: vec![] }) };
    sketch.call("item", last, Outcome::Symbol(N));
    let y = sketch.shifted(x, N);
    assert_eq!(values(&sketch.run(&[&vector(&[1, 2, 30])], &[y]).unwrap()[0]), [31, 32, 60]);
}

#[test]
fn overwriting_a_result_spares_the_operand_that_it_aliases() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[4]);
    let (from, to) = (sketch.library("alias", x, &[4]), sketch.buffer(&[2, 2]));
    sketch.0.steps.push(Step::Reuse { from, to });
    sketch.launch(&[to], 10);
    let input = vector(&[1, 2, 3, 4]);
    let outputs = sketch.run(&[&input], &[to]).unwrap();
    assert_eq!((values(&input), values(&outputs[0])), (vec![1, 2, 3, 4], vec![11, 12, 13, 14]));
    assert_eq!(outputs[0].sizes(), [2, 2]);
}

#[test]
fn an_operator_can_fill_a_buffer_of_ours() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[3]);
    let y = sketch.library("reverse_into", x, &[3]);
    assert_eq!(values(&sketch.run(&[&vector(&[1, 2, 3])], &[y]).unwrap()[0]), [3, 2, 1]);
}

#[test]
fn a_fault_has_eagers_kind_and_the_users_line() {
    let mut sketch = Sketch::default();
    let x = sketch.input(&[N]);
    let y = sketch.shifted(x, -5);
    let error = error_of(sketch.run(&[&vector(&[9, 2, 7])], &[y]));
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Index, "-3 of 3\n  model.py:7, in f: x + k"));
}

#[test]
fn an_impossible_size_is_an_error() {
    for size in [-1, i64::MAX / 2] {
        let mut sketch = Sketch::default();
        let buffer = sketch.buffer(&[size]);
        sketch.0.steps.push(Step::Allocate(buffer));
        assert!(matches!(error_of(sketch.run(&[], &[])), RunError::Allocation(_)));
    }
}
