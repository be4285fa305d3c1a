//! Calls of operators through libtorch's dispatcher, on a stack of `IValue`s.
//!
//! The C interface has such a call too, but it takes no `Scalar`, and it swallows the exception. `callBoxed` itself is
//! inline, so we borrow the closure around it that libtorch keeps for each operator, which `torch.ops` calls as well.
//!
//! A call is prepared from a *sample* of each argument, which torch's own converter has made for the parameter's type.
//! A constant is its sample. For an operand, a number or a list of those, the sample tells how to box the real one.

mod exception;
mod value;

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

pub use exception::{Exception, catch};
use firesteel_ir::{Arg, Bindings, Call, DType, Element, ErrorKind, Outcome, Scalar, SourceLoc};
use firesteel_runtime::{Returned, Returns, RunError};
use value::{ElementType, Tags};
pub use value::{Samples, Stack, Value};

use crate::symbols::{Incompatible, functions};
use crate::{Tensor, TensorRef};

// A first argument marked `out` is the place for a result that C++ returns by value.
functions! {
    struct Functions;
    new = c"_Znwm": fn(bytes: usize) -> *mut c_void;
    delete = c"_ZdlPv": fn(memory: *mut c_void);
    begin_catch = c"__cxa_begin_catch": fn(thrown: *mut c_void) -> *mut c_void;
    end_catch = c"__cxa_end_catch": fn();
    current_exception = c"_ZSt17current_exceptionv": fn(out: *mut *mut c_void);
    drop_exception = c"_ZNSt15__exception_ptr13exception_ptrD1Ev": fn(this: *mut Exception);

    delete_value = c"aoti_torch_delete_c10_value_object": fn(value: *mut Value) -> i32;
    construct_list = c"_ZN3c106detail8ListImplC1ESt6vectorINS_6IValueESaIS3_EENS_4Type24SingletonOrSharedTypePtrIS6_EE":
        fn(this: *mut c_void, items: *mut Stack, element_type: *mut [usize; 2]);

    dispatcher = c"_ZN3c1010Dispatcher13realSingletonEv": fn() -> *mut c_void;
    find_schema = c"_ZN3c1010Dispatcher10findSchemaERKNS_12OperatorNameE":
        fn(out: *mut FoundHandle, this: *mut c_void, name: *const [StringRef; 2]);
    find_operator = c"_ZN5torch3jit15findOperatorForERKN3c1012OperatorNameE":
        fn(out: *mut [*const Operator; 2], name: *const [StringRef; 2]);
}

struct Dispatcher {
    functions: Functions,
    tags: Tags,
    integer: ElementType,
    wait_tensor: Option<&'static Operator>,
}

static DISPATCHER: OnceLock<Dispatcher> = OnceLock::new();

fn dispatcher() -> &'static Dispatcher {
    DISPATCHER.get().expect("no value is made before the dispatcher is loaded")
}

/// Nothing else in this module may be used unless this has succeeded.
pub fn load(samples: Samples<'_>) -> Result<(), Incompatible> {
    let functions = Functions::find()?;
    let wait_tensor = Operator::find(&functions, "_c10d_functional::wait_tensor", "");
    let loaded =
        Dispatcher { functions, tags: Tags::learn(&samples)?, integer: ElementType(samples.list), wait_tensor };
    DISPATCHER.get_or_init(|| loaded);
    Ok(())
}

pub(crate) fn is_loaded() -> bool {
    DISPATCHER.get().is_some()
}

/// An `int[]`.
pub(crate) fn integers(numbers: &[usize]) -> Value {
    let mut items = Stack::with_capacity(numbers.len());
    numbers.iter().for_each(|&number| items.push(Value::number(Element::int(DType::I64, number as i64))));
    Value::list(items, &dispatcher().integer)
}

/// Whether [`catch`] and the calling conventions here are written for this processor.
pub const IS_PORTED: bool = cfg!(target_arch = "x86_64");

/// A libstdc++ `std::string` that is only read.
#[repr(C)]
struct StringRef {
    first: *const c_char,
    len: usize,
    capacity: [usize; 2],
}

/// `std::optional<c10::OperatorHandle>`.
#[repr(C)]
#[derive(Default)]
struct FoundHandle {
    handle: [usize; 2],
    is_found: bool,
}

/// The start of a `torch::jit::Operator` that stands for one of the dispatcher's: its handle and a `std::function`.
#[repr(C)]
struct Operator {
    handle: [usize; 2],
    closure: [usize; 2],
    manager: usize,
    invoke: unsafe extern "C-unwind" fn(closure: *const [usize; 2], stack: *mut Stack),
}

impl Operator {
    /// `None` unless the dispatcher has it. TorchScript has operators of its own, with another layout.
    fn find(functions: &Functions, name: &str, overload: &str) -> Option<&'static Self> {
        let texts = [name, overload].map(|text| format!("{text}\0"));
        let name = texts.each_ref().map(|text| StringRef {
            first: text.as_ptr().cast(),
            len: text.len() - 1,
            capacity: [text.len() - 1, 0],
        });
        let (mut found, mut shared) = (FoundHandle::default(), [std::ptr::null(); 2]);
        // SAFETY: both functions only read the name. The shared pointer is never released, so its object stays, and
        // an object that begins with the dispatcher's own handle holds the alternative that `Self` describes.
        unsafe {
            (functions.find_schema)(&mut found, (functions.dispatcher)(), &name);
            (functions.find_operator)(&mut shared, &name);
            let operator = shared[0];
            (found.is_found && !operator.is_null() && (*operator).handle == found.handle).then(|| &*operator)
        }
    }
}

/// Work that waits for the collective that gives `tensor`, and needs a [`catch`]. `None` if only the embedder can wait.
pub(crate) fn wait_for(tensor: &Tensor) -> Option<impl FnOnce()> {
    let operator = DISPATCHER.get()?.wait_tensor?;
    let mut stack = Stack::with_capacity(1);
    stack.push(Value::tensor(tensor.borrow()));
    // SAFETY: the operator takes one tensor.
    Some(move || unsafe { (operator.invoke)(&operator.closure, &mut stack) })
}

/// An operator's schema, for one call of it.
pub struct Signature<'s> {
    /// Such as `aten::add`. The operator must stay registered for as long as the process lives.
    pub name: &'s str,
    /// Empty for the default one.
    pub overload: &'s str,
    /// One for each parameter, with the defaults of those that the call leaves out.
    pub samples: Vec<Value>,
    /// For each result in the schema, whether it is an operand that was written to.
    pub returns_operand: &'s [bool],
}

/// One call in a program. Any number of threads may make it at once.
pub struct BoxedCall {
    operator: &'static Operator,
    arguments: Vec<Argument>,
    returns_operand: Vec<bool>,
    results: Vec<Outcome<()>>,
    pub(crate) loc: SourceLoc,
}

enum Argument {
    Constant(Value),
    /// The next of the operands.
    Operand,
    Number(Scalar, DType),
    List(Vec<Argument>, ElementType),
}

impl BoxedCall {
    /// `None` for an operator or an argument that only the binding can take.
    pub fn new<T>(call: &Call<T>, signature: Signature<'_>) -> Option<Self> {
        let args = call.args.iter().chain(std::iter::repeat(&Arg::None));
        let arguments = args.zip(&signature.samples).map(|(arg, sample)| Argument::new(arg, sample));
        Some(Self {
            operator: Operator::find(&dispatcher().functions, signature.name, signature.overload)?,
            arguments: arguments.collect::<Option<_>>()?,
            returns_operand: signature.returns_operand.to_vec(),
            results: call.results.iter().map(|result| result.map(|_| ())).collect(),
            loc: call.loc.clone(),
        })
    }

    /// `None` if an operand is undefined or a number does not fit in 64 bits, whose meaning is up to the binding.
    pub(crate) fn push_arguments(&self, operands: &[&Tensor], bindings: &Bindings) -> Option<Stack> {
        let room = self.arguments.len().max(self.returns_operand.len());
        Argument::box_all(&self.arguments, room, &mut operands.iter().map(|operand| operand.borrow()), bindings)
    }

    /// Calls an operator of one tensor in the thread's present state, so that autograd sees it, and gives its first.
    ///
    /// `None` if only the binding can take the arguments.
    pub fn apply(&self, operand: TensorRef<'_>, bindings: &Bindings) -> Result<Option<Tensor>, Exception> {
        let operands = &mut std::iter::once(operand);
        let Some(mut stack) = Argument::box_all(&self.arguments, self.arguments.len(), operands, bindings) else {
            return Ok(None);
        };
        // SAFETY: the stack is this call's.
        catch(|| unsafe { self.invoke(&mut stack) })?;
        let first = stack.values().first().and_then(|result| result.items().map_or(Some(result), <[Value]>::first));
        Ok(first.and_then(Value::to_tensor))
    }

    /// Replaces the arguments by the results.
    ///
    /// # Safety
    /// The stack is from [`Self::push_arguments`]. This throws what the operator throws, so it needs a [`catch`].
    pub(crate) unsafe fn invoke(&self, stack: &mut Stack) {
        // SAFETY: each value has the tag and the element type that torch's converter gives its parameter.
        unsafe { (self.operator.invoke)(&self.operator.closure, stack) }
    }

    pub(crate) fn pop_results(&self, stack: Stack) -> Result<Returns<Tensor>, RunError> {
        let declared = stack.values().iter().zip(&self.returns_operand).filter(|(_, is_operand)| !**is_operand);
        let flat = declared.flat_map(|(value, _)| value.items().unwrap_or(std::slice::from_ref(value)));
        let mut returns = Returns::new();
        for (position, value) in flat.enumerate() {
            returns.push(match self.results.get(position) {
                Some(Outcome::Tensor(())) => {
                    value.to_tensor().map_or(Returned::Nothing, |tensor| Returned::Tensor { tensor, shared: false })
                }
                Some(Outcome::Symbol(symbol)) => {
                    let number = value.to_number().ok_or_else(|| self.overflow())?;
                    Returned::Number(number.cast(symbol.kind.dtype()))
                }
                _ => Returned::Nothing,
            });
        }
        // Its references must not count as another owner's.
        drop(stack);
        for returned in &mut returns {
            if let Returned::Tensor { tensor, shared } = returned {
                *shared = tensor.borrow().has_other_owners();
            }
        }
        Ok(returns)
    }

    fn overflow(&self) -> RunError {
        let message = "a number read from a tensor does not fit in int64".into();
        RunError::Refused { kind: ErrorKind::Overflow, message, loc: self.loc.clone() }
    }
}

impl Argument {
    fn new<T>(arg: &Arg<T>, sample: &Value) -> Option<Self> {
        let mut varies = false;
        arg.for_each_leaf(&mut |leaf| {
            varies |= matches!(leaf, Arg::Tensor(_)) || matches!(leaf, Arg::Scalar(it) if it.as_const().is_none());
        });
        match arg {
            Arg::Tensor(_) => sample.is_tensor().then_some(Self::Operand),
            Arg::Scalar(scalar) if varies => Some(Self::Number(scalar.clone(), sample.to_number()?.dtype)),
            Arg::List(items) if varies => {
                let samples = sample.items().filter(|samples| samples.len() == items.len())?;
                let items = items.iter().zip(samples).map(|(item, sample)| Self::new(item, sample));
                Some(Self::List(items.collect::<Option<_>>()?, ElementType::of(sample)?))
            }
            _ => sample.try_clone().map(Self::Constant),
        }
    }

    fn box_all<'t>(
        arguments: &[Self],
        room: usize,
        operands: &mut impl Iterator<Item = TensorRef<'t>>,
        bindings: &Bindings,
    ) -> Option<Stack> {
        let mut stack = Stack::with_capacity(room);
        for argument in arguments {
            stack.push(match argument {
                Self::Constant(value) => value.try_clone()?,
                Self::Operand => Value::tensor(operands.next()?),
                Self::Number(scalar, dtype) => Value::number(scalar.evaluate(bindings).ok()?.cast(*dtype)),
                Self::List(items, element_type) => {
                    Value::list(Self::box_all(items, items.len(), operands, bindings)?, element_type)
                }
            });
        }
        Some(stack)
    }
}
