//! Loading: a program is verified and linked, and all that does not depend on the call is worked out, once.

use std::sync::Arc;

use cranelift_entity::PrimaryMap;
use firesteel_ir::program::{Batch, Buffer, Program, Step, Stream, View};
use firesteel_ir::structured::Structured;
use firesteel_ir::{
    Call, CompileError, Control, DType, Device, Outcome, Size, SourceLoc, Stamp, Symbol, TensorType, WriteThrough,
};
use firesteel_target::Target;
use rustc_hash::FxHashMap;

use crate::Resolved;
use crate::control::{Bodies, Transfer};
use crate::cuda::{CudaCall, routine_launches};
use crate::kernels::{KernelCall, Kernels};
use crate::replay::{self, ReplayPolicy, Shelf, Span};
use crate::routines::Routine;
use crate::shape::Shape;
use crate::usage::{self, Usage};

/// A program with its kernels compiled and its library operators, of type `O`, resolved.
pub struct Executable<O> {
    pub(crate) inputs: Vec<Buffer>,
    pub(crate) buffers: PrimaryMap<Buffer, Declared>,
    pub(crate) kernels: Kernels,
    pub(crate) actions: Vec<Action<O>>,
    pub(crate) outputs: Vec<Place>,
    /// As in the program: actions and steps have the same positions.
    pub(crate) stamps: Vec<(usize, Buffer, Stamp)>,
    /// The bytes of the arena, if any buffer is in it.
    pub(crate) arena: Option<Size>,
    /// In order.
    pub(crate) spans: Vec<(Span, Shelf)>,
    /// For profiles, what each routine computes, by the position of its step.
    pub(crate) structured: FxHashMap<usize, Structured<View>>,
}

pub(crate) struct Declared {
    pub dtype: DType,
    pub device: Device,
    pub shape: Shape,
    pub usage: Usage,
    /// In the arena.
    pub offset: Option<Size>,
}

/// A [`View`], loaded.
pub(crate) struct Place {
    pub buffer: Buffer,
    pub window: Option<Shape>,
}

/// A [`Step`], loaded.
pub(crate) enum Action<O> {
    Allocate(Buffer),
    /// `reshape` if the tensor of `from` cannot stand for `to`.
    Reuse {
        from: Buffer,
        to: Buffer,
        reshape: bool,
    },
    Launch(Box<KernelCall>),
    Routine(Box<Routine>),
    Call(Box<LibraryCall<O>>),
    Start(Stream, Box<LibraryCall<O>>),
    Wait(Stream),
    Batch(Batch),
    Item {
        buffer: Buffer,
        offset: Size,
        symbol: Option<Symbol>,
    },
    Release(Buffer),
}

pub(crate) enum Callee<O> {
    Library(Resolved<O>),
    Regions(Transfer<O>),
}

pub(crate) struct LibraryCall<O> {
    pub callee: Callee<O>,
    pub operands: Vec<Place>,
    /// The buffers of the operands that it changes.
    pub written: Vec<Buffer>,
    pub through: Vec<WriteThrough>,
    pub results: Vec<Outcome<Buffer>>,
    pub name: Arc<str>,
    pub loc: SourceLoc,
}

type Resolver<'a, O, E> = dyn FnMut(&Call<View>, &PrimaryMap<Buffer, TensorType>) -> Result<Resolved<O>, E> + 'a;

impl<O> Executable<O> {
    /// Compiles the kernels of a program. `resolve` gets each library call, and the types of all buffers.
    pub fn load<E: From<CompileError>>(
        program: Program,
        target: &Target,
        mut resolve: impl FnMut(&Call<View>, &PrimaryMap<Buffer, TensorType>) -> Result<Resolved<O>, E>,
    ) -> Result<Self, E> {
        program.verify().map_err(CompileError::from)?;
        Self::link(program, target, &mut resolve, None)
    }

    /// Like [`Self::load`], for a host that can replay work on a GPU.
    pub fn load_to_replay<E: From<CompileError>>(
        program: Program,
        target: &Target,
        mut resolve: impl FnMut(&Call<View>, &PrimaryMap<Buffer, TensorType>) -> Result<Resolved<O>, E>,
        policy: ReplayPolicy<'_>,
    ) -> Result<Self, E> {
        program.verify().map_err(CompileError::from)?;
        Self::link(program, target, &mut resolve, Some(policy))
    }

    fn link<E: From<CompileError>>(
        program: Program,
        target: &Target,
        resolve: &mut Resolver<'_, O, E>,
        policy: Option<ReplayPolicy<'_>>,
    ) -> Result<Self, E> {
        let mut bodies = Bodies::new();
        let mut callees = Vec::new();
        for step in &program.steps {
            callees.push(match step {
                Step::Call(call) if let Some(control) = Control::of(call) => {
                    Some(Callee::Regions(bodies.transfer(control, |body| Self::link(body, target, resolve, policy))?))
                }
                Step::Call(call) | Step::Start { call, .. } => Some(Callee::Library(resolve(call, &program.buffers)?)),
                _ => None,
            });
        }
        let steps = program.steps.iter().zip(&callees);
        let items = steps.map(|pair| match pair {
            (Step::Call(call), Some(Callee::Library(Resolved::Item(_)))) => readable_element(call, &program),
            _ => None,
        });
        let items: Vec<Option<&View>> = items.collect();
        let usage = usage::analyze(&program, &items);
        let declare = |(buffer, ty): (Buffer, &TensorType)| Declared {
            dtype: ty.dtype,
            device: ty.device,
            shape: Shape::new(&Size::ZERO, &ty.sizes, &ty.strides),
            usage: usage[buffer],
            offset: program.arena.offsets.get(&buffer).cloned(),
        };
        let routines = routine_launches(&program, &usage).map_err(CompileError::from)?;
        let load_step = |((at, cuda), callee): ((usize, Option<CudaCall>), Option<Callee<O>>)| -> Result<_, E> {
            let linked = |call| Box::new(LibraryCall::new(call, callee.expect("a call has a callee")));
            Ok(match program.steps[at] {
                Step::Allocate(buffer) => Action::Allocate(buffer),
                Step::Release(buffer) => Action::Release(buffer),
                Step::Batch(batch) => Action::Batch(batch),
                Step::Wait(stream) => Action::Wait(stream),
                Step::Start { stream, ref call } => Action::Start(stream, linked(call)),
                Step::Reuse { from, to } => {
                    let reshape = usage[from].escapes && program.buffers[from] != program.buffers[to];
                    Action::Reuse { from, to, reshape }
                }
                Step::Launch(ref launch) => {
                    Action::Launch(Box::new(KernelCall::new(launch, &program.kernels[launch.kernel], cuda)))
                }
                Step::Routine(_) if let Some(routine) = routines.get(&at) => {
                    Action::Launch(Box::new(KernelCall::of_routine(routine, cuda)))
                }
                Step::Routine(ref routine) => {
                    Action::Routine(Box::new(Routine::link(routine, &program, target.cpu.isa)?))
                }
                Step::Call(ref call) if let Some(view) = items[at] => Action::item(view, call),
                Step::Call(ref call) => Action::Call(linked(call)),
            })
        };
        let steps = CudaCall::load_all(&program, &routines)?.into_iter().enumerate().zip(callees);
        let spans = policy.into_iter().flat_map(|policy| replay::spans(&program, policy));
        let structured = program.steps.iter().enumerate().filter_map(|(at, step)| match step {
            Step::Routine(routine) => Some((at, routine.structured.clone())),
            _ => None,
        });
        Ok(Self {
            structured: structured.collect(),
            spans: spans.map(|span| (span, Shelf::default())).collect(),
            actions: steps.map(load_step).collect::<Result<_, E>>()?,
            arena: (!program.arena.offsets.is_empty()).then(|| program.arena.bytes.clone()),
            kernels: Kernels::compile(&program, target.cpu.isa)?,
            buffers: program.buffers.iter().map(declare).collect(),
            outputs: program.outputs.iter().map(Place::new).collect(),
            inputs: program.inputs,
            stamps: program.stamps,
        })
    }
}

/// The operand of a [`Resolved::Item`], if the runtime can read its element from memory.
fn readable_element<'c>(call: &'c Call<View>, program: &Program) -> Option<&'c View> {
    let view = *call.operands().first()?;
    let ty = view.type_in(&program.buffers[view.buffer]);
    (ty.device == Device::Cpu && ty.is_native() && ty.sizes.iter().all(|size| *size == 1)).then_some(view)
}

impl Place {
    fn new(view: &View) -> Self {
        let window = view.window.as_ref().map(|window| Shape::new(&window.offset, &window.sizes, &window.strides));
        Self { buffer: view.buffer, window }
    }
}

impl<O> Action<O> {
    fn item(view: &View, call: &Call<View>) -> Self {
        let offset = view.window.as_ref().map_or(Size::ZERO, |window| window.offset.clone());
        let symbol = if let [Outcome::Symbol(symbol)] = call.results[..] { Some(symbol) } else { None };
        Self::Item { buffer: view.buffer, offset, symbol }
    }
}

impl<O> LibraryCall<O> {
    fn new(call: &Call<View>, callee: Callee<O>) -> Self {
        let operands: Vec<_> = call.operands().into_iter().map(Place::new).collect();
        Self {
            callee,
            written: call.writes.iter().map(|&position| operands[position].buffer).collect(),
            through: call.through.clone(),
            operands,
            results: call.results.iter().map(|result| result.map(|view| view.buffer)).collect(),
            name: call.op.name().into(),
            loc: call.loc.clone(),
        }
    }
}
