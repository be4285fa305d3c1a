//! Shows our steps to `torch.profiler`, as ranges named `firesteel::NAME`. A library call shows by itself.
//!
//! The profiler takes no count of FLOPs. It derives one from the shapes of a few operators that it knows by name. So
//! where it records shapes, a routine runs inside a range for the operator that it stands for, such as `aten::mm`.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use firesteel_ir::structured::Operation;
use firesteel_ir::{DType, Element};
use firesteel_runtime::{TensorShape, Watched};

use crate::dispatcher::{self, Value};
use crate::symbols::{Status, function, libtorch};
use crate::tensor::{CPU, Tensor, dtype_code};

type Start = unsafe extern "C" fn(*const c_char, *mut c_void, *const &Value, u64, *mut *mut c_void) -> Status;
type End = unsafe extern "C" fn(*mut c_void) -> Status;

struct Functions {
    has_callbacks: unsafe extern "C" fn() -> bool,
    /// The first argument is the place for the result.
    step_callbacks: unsafe extern "C" fn(*mut StepCallbacks, scope: u8),
    thread_id: unsafe extern "C" fn() -> u64,
    free: unsafe extern "C" fn(*mut c_void),
    start: Start,
    end: End,
}

/// `at::StepCallbacks`, with room to grow.
#[repr(C)]
#[derive(Default)]
struct StepCallbacks {
    /// A `SmallVector`, which points at its own `inline` unless it has more items.
    first: *mut c_void,
    counts: [u32; 2],
    inline: [usize; 8],
    thread_id: u64,
    scope: u8,
    needs_inputs: u8,
    spare: [usize; 32],
}

/// `None` for a torch that lacks them, where our steps then go unnamed.
fn functions() -> Option<&'static Functions> {
    static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
    // SAFETY: these are the signatures that libtorch's headers give the symbols.
    let find = || unsafe {
        Some(Functions {
            has_callbacks: function(c"_ZN2at12hasCallbacksEv").ok()?,
            step_callbacks: function(c"_ZN2at16getStepCallbacksENS_11RecordScopeE").ok()?,
            thread_id: function(c"_ZN2at14RecordFunction15currentThreadIdEv").ok()?,
            free: function(c"free").ok()?,
            start: function(c"aoti_record_function_start").ok()?,
            end: function(c"aoti_record_function_end").ok()?,
        })
    };
    FUNCTIONS.get_or_init(find).as_ref()
}

/// Whether anything listens to the operators of this thread.
pub fn is_on() -> bool {
    // SAFETY: it only reads a setting.
    functions().is_some_and(|functions| unsafe { (functions.has_callbacks)() })
}

impl Functions {
    /// Whether a listener has asked for the inputs of operators, as `record_shapes` and `with_flops` do.
    fn records_shapes(&self) -> bool {
        // It is loaded only where a result is returned in this way, and it boxes the inputs.
        if !dispatcher::is_loaded() {
            return false;
        }
        let mut callbacks = StepCallbacks::default();
        // SAFETY: the result fits, and is not used unless its thread shows that the layout is the one we know.
        unsafe {
            (self.step_callbacks)(&mut callbacks, 0);
            if callbacks.thread_id != (self.thread_id)() {
                return false;
            }
            if callbacks.first != (&raw mut callbacks.inline).cast() {
                (self.free)(callbacks.first);
            }
        }
        callbacks.needs_inputs == 1
    }

    fn begin(&self, name: String, inputs: &[Value]) -> Option<Range> {
        let (name, inputs, mut record) = (CString::new(name).ok()?, Vec::from_iter(inputs), null_mut());
        // SAFETY: the name outlives the record, which has its own copies of the inputs. There are no keywords.
        let status =
            unsafe { (self.start)(name.as_ptr(), null_mut(), inputs.as_ptr(), inputs.len() as u64, &mut record) };
        (status == 0).then(|| Range { record, end: self.end, _name: name })
    }
}

/// Ends when it is dropped.
pub struct Range {
    record: *mut c_void,
    end: End,
    _name: CString,
}

/// The range of a step and the one around it, in the order in which they must end.
pub fn begin_ranges(step: Watched<'_>) -> [Option<Range>; 2] {
    let Some(functions) = functions().filter(|_| is_on()) else { return [None, None] };
    let shapes = if functions.records_shapes() { step.shapes } else { &[] };
    let inputs = || shapes.iter().map(stand_in).collect::<Option<Vec<_>>>().filter(|inputs| !inputs.is_empty());
    let outer = counted_operator(step, inputs).and_then(|(name, inputs)| functions.begin(name, &inputs));
    [functions.begin(format!("firesteel::{}", step.name), &inputs().unwrap_or_default()), outer]
}

/// The name and the inputs under which the profiler counts the FLOPs of a routine, as it does in eager.
fn counted_operator(step: Watched<'_>, tensors: impl Fn() -> Option<Vec<Value>>) -> Option<(String, Vec<Value>)> {
    let structured = step.structured?;
    match &structured.op {
        Operation::Product(_) => Some((format!("aten::{}", structured.call.op.short_name()?), tensors()?)),
        Operation::Convolution(it) if it.stride.len() == 2 && !it.transposed && !it.backward => {
            let mut inputs = tensors()?;
            inputs.resize_with(3, Value::none);
            inputs.extend([&it.stride, &it.padding, &it.dilation].map(|numbers| dispatcher::integers(numbers)));
            inputs.push(Value::number(Element::int(DType::I64, it.groups as i64)));
            Some(("aten::conv2d".to_owned(), inputs))
        }
        _ => None,
    }
}

/// A tensor of this shape with one element of memory. Most of a program's buffers are no tensors.
fn stand_in(TensorShape { dtype, sizes }: &TensorShape) -> Option<Value> {
    let (empty, strides, code) = (libtorch().functions.empty_strided, vec![0; sizes.len()], dtype_code(*dtype).into());
    // SAFETY: there are as many strides as sizes, and the function gives a new handle.
    let made = unsafe {
        Tensor::create(|new| empty(sizes.len() as i64, sizes.as_ptr(), strides.as_ptr(), code, CPU, -1, new))
    };
    made.map(|tensor| Value::tensor(tensor.borrow()))
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the record came from `start`, on this thread, and is ended once.
        unsafe { (self.end)(self.record) };
    }
}
