//! Runs the elementwise kernel that consumes a product on each part of it, while that part is still in the cache.
//!
//! An activation, a residual, dropout's mask or the sum of two gradients is thus the product's epilogue. It is the very
//! kernel that the fuser wrote, so it rounds as it would on its own.
//!
//! The program has been checked, and two local conditions carry that proof over:
//! - The launch and the steps that give it memory move up to the product only past steps that write nothing they use
//!   and use nothing they write. The product's own operands count as used.
//! - At each point, the kernel touches only that point's element of the product.

use std::ops::Range;

use firesteel_cpu::{CpuKernel, Isa, Serial};
use firesteel_cpu_linalg::Rectangle;
use firesteel_ir::kernel::{self, Address, Axis, Int, Kernel, Op, Write};
use firesteel_ir::program::{Buffer, Launch, Param, Program, Step};
use firesteel_ir::{Bindings, DType, Device, Scalar, Size, aten, dense_strides};
use smallvec::SmallVec;

use super::Routine;
use crate::RunError;
use crate::executable::{Action, KernelCall};

/// A smaller result stays in the cache anyway.
const FEWEST_ELEMENTS: i64 = 1 << 14;
/// A narrower product leaves the kernel's vectors part empty, and a shallower one may wake too few threads for it.
const SHORTEST_SIDE: i64 = 16;
/// How many steps back a product is looked for, which keeps this pass linear.
const REACH: usize = 16;
/// Making a larger buffer before the product instead of after it could raise the peak of memory.
const TABLE_BYTES: i64 = 1 << 16;

const COLUMN: Axis = Axis::Inner { space: 0, axis: 0 };

pub(crate) struct Epilogue {
    pub call: KernelCall,
    tiled: Tiled,
}

/// A kernel that walks one rectangle. After its own parameters come the row stride of each buffer, and its two sides.
struct Tiled {
    kernel: CpuKernel,
    /// For each buffer, the bytes of an element and the strides along the product's batch, rows and columns.
    walks: Vec<(usize, [Size; 3])>,
}

/// An epilogue with the addresses and numbers of one run.
pub(crate) struct Bound<'e> {
    kernel: &'e CpuKernel,
    /// Each with its strides in bytes.
    buffers: SmallVec<[(*mut u8, [isize; 3]); 8]>,
    params: SmallVec<[u64; 24]>,
}

// SAFETY: threads use the buffers for different rectangles, whose stores do not meet.
unsafe impl Sync for Bound<'_> {}

/// `actions`, which has one for each step of `program`, with launches joined to the products that they follow.
pub(crate) fn fuse_epilogues<O>(actions: Vec<Action<O>>, program: &Program, isa: Isa) -> Vec<Action<O>> {
    let mut slots: Vec<SmallVec<[Action<O>; 1]>> = actions.into_iter().map(|action| [action].into()).collect();
    for (at, step) in program.steps.iter().enumerate() {
        let Step::Launch(launch) = step else { continue };
        let gives_memory = |step: &&Step| matches!(step, Step::Allocate(_) | Step::Reuse { .. });
        let moved = at - program.steps[..at].iter().rev().take_while(gives_memory).count()..at + 1;
        let Some((product, tables)) = producer(program, &moved, &slots) else {
            continue;
        };
        let [Action::Routine(routine)] = &mut slots[product][..] else { continue };
        let (Some(_), &[result]) = (routine.body.as_product(), &routine.results[..]) else { continue };
        let heir = program.steps[moved.clone()].iter().find_map(|step| match *step {
            Step::Reuse { from, to } if from == result => Some(to),
            _ => None,
        });
        let Some(tiled) = Tiled::of(program, &program.steps[product], launch, heir.unwrap_or(result), isa) else {
            continue;
        };
        let mut joined: SmallVec<[Action<O>; 1]> = [Action::Allocate(result)].into();
        joined.extend(tables.into_iter().rev().chain(moved).flat_map(|at| std::mem::take(&mut slots[at])));
        if let (Some(Action::Launch(call)), Some(Action::Routine(mut routine))) = (joined.pop(), slots[product].pop()) {
            routine.take_epilogue(Epilogue { call: *call, tiled }, heir.unwrap_or(result));
            joined.push(Action::Routine(routine));
        }
        slots[product] = joined;
    }
    slots.into_iter().flatten().collect()
}

impl Routine {
    /// From now on earlier steps give the result its memory, and by the time that the routine runs it is called `result`.
    fn take_epilogue(&mut self, epilogue: Epilogue, result: Buffer) {
        self.name =
            if self.name == "convolution" { "convolution_with_epilogue" } else { "matrix_product_with_epilogue" };
        self.epilogue = Some(epilogue);
        self.tensors.last_mut().expect("a product has a result").0 = result;
    }
}

/// The buffers that a step uses in any way, and those of them that it defines, changes or gives up.
fn footprint(program: &Program, step: &Step) -> (Vec<Buffer>, Vec<Buffer>) {
    let accesses = program.accesses(step);
    let changed = accesses.iter().filter(|pair| pair.1 != firesteel_ir::program::Access::Read);
    (accesses.iter().map(|pair| pair.0).collect(), changed.map(|pair| pair.0).collect())
}

/// The routine that the `moved` steps can run along with, because they need its result and nothing after it but
/// small tables, such as a batch norm's scales. Also gives the steps that make those, last first, which must move too.
fn producer<O>(
    program: &Program,
    moved: &Range<usize>,
    slots: &[SmallVec<[Action<O>; 1]>],
) -> Option<(usize, Vec<usize>)> {
    let is_routine = |at: usize| matches!(slots[at][..], [Action::Routine(_)]);
    let reach = || (0..moved.start).rev().take(REACH);
    reach().any(is_routine).then_some(())?;
    let (used, written): (Vec<_>, Vec<_>) =
        program.steps[moved.clone()].iter().map(|step| footprint(program, step)).unzip();
    let (mut used, mut written) = (used.concat(), written.concat());
    let (mut tables, mut used_by_tables) = (Vec::new(), Vec::new());
    for at in reach() {
        let step = &program.steps[at];
        let is_silent = match step {
            Step::Call(_) => is_routine(at),
            Step::Launch(launch) => launch.device == Device::Cpu && launch.failures.is_empty(),
            Step::Allocate(_) | Step::Reuse { .. } | Step::Release(_) => true,
            Step::Start { .. } | Step::Wait(_) | Step::Batch(_) => false,
        };
        let (uses, writes) = footprint(program, step);
        let is_disturbed = uses.iter().any(|buffer| written.contains(buffer) && !writes.contains(buffer));
        (is_silent && !is_disturbed).then_some(())?;
        if writes.iter().any(|buffer| used.contains(buffer)) {
            if is_routine(at) {
                return (!writes.iter().any(|buffer| used_by_tables.contains(buffer))).then_some((at, tables));
            }
            let is_small = writes.iter().all(|&buffer| program.buffers[buffer].bytes_hint() <= TABLE_BYTES);
            (is_small && slots[at].len() == 1).then_some(())?;
            tables.push(at);
            used_by_tables.extend(&uses);
            used.extend(uses);
            written.extend(writes);
        }
    }
    None
}

impl Tiled {
    /// `None` unless the launch visits each element of the product, which it knows as `result`, once and on its own.
    fn of(program: &Program, product: &Step, launch: &Launch, result: Buffer, isa: Isa) -> Option<Self> {
        let (Step::Call(call), kernel) = (product, &program.kernels[launch.kernel]) else { return None };
        let (ty, right) = (&program.buffers[call.tensor_results().next()?.buffer], *call.operands().last()?);
        let factor = right.window.as_ref().map_or(&program.buffers[right.buffer].sizes, |window| &window.sizes);
        // A convolution's result is channels-last: a matrix with a row for each pixel.
        let convolves = matches!(call.op, aten::convolution | aten::convolution_backward);
        let (sides, depth) = match (&ty.sizes[..], &factor[..]) {
            ([images, filters, plane @ ..], _) if convolves => {
                ([Size::ONE, images * Size::product(plane), filters.clone()], filters)
            }
            ([rows, columns], [depth, _]) => ([Size::ONE, rows.clone(), columns.clone()], depth),
            ([batch, rows, columns], [_, depth, _]) => ([batch, rows, columns].map(Size::clone), depth),
            _ => return None,
        };
        let repays = sides[1].hint().saturating_mul(sides[2].hint()) >= FEWEST_ELEMENTS
            && sides[2].hint().min(depth.hint()) >= SHORTEST_SIDE;
        let is_elementwise = kernel.insts.values().all(|inst| !matches!(inst.op, Op::Position(_) | Op::Reduce { .. }))
            && kernel.stores().filter(|(_, write)| *write == Write::Assign).count() == kernel.effects.len();
        let order = if convolves {
            [0].into_iter().chain(2..ty.rank()).chain([1]).collect()
        } else {
            Vec::from_iter(0..ty.rank())
        };
        let lies_by_rows = ty.has_strides(&dense_strides(&ty.sizes, &order));
        (repays && is_elementwise && launch.device == Device::Cpu && lies_by_rows).then_some(())?;

        let own = launch.buffers.iter().position(|&buffer| buffer == result)?;
        let mut walks: Vec<Option<[Size; 3]>> = vec![None; kernel.buffers.len()];
        walks[own] = Some([&sides[1] * &sides[2], sides[2].clone(), Size::ONE]);
        for address in kernel.loads().chain(kernel.stores().map(|(address, _)| address)) {
            let walk = strides_along(&sides, kernel, launch, address)?;
            let known = walks[address.buffer].get_or_insert_with(|| walk.clone());
            let agrees = (0..3).all(|side| sides[side] == 1 || known[side] == walk[side]);
            let is_at_point = address.buffer != own || (address.offset == Int::Const(0) && address.indirect.is_none());
            (agrees && is_at_point && (walk[2] == 0 || walk[2] == 1)).then_some(())?;
        }
        let walks: Vec<[Size; 3]> = walks.into_iter().map(Option::unwrap_or_default).collect();
        let tiled = CpuKernel::compile(&over_a_rectangle(kernel, &walks), isa).ok()?;
        Some(Self { kernel: tiled, walks: kernel.buffers.iter().map(|dtype| dtype.bytes()).zip(walks).collect() })
    }
}

/// How far an address moves along each of `sides`, if the kernel's axes are made of those in order.
fn strides_along(sides: &[Size; 3], kernel: &Kernel, launch: &Launch, address: &Address) -> Option<[Size; 3]> {
    let size = |int: Int| match int {
        Int::Const(value) => Some(Size::from(value)),
        Int::Param { index, .. } => match &launch.params[index] {
            Param::Scalar(Scalar::Int(size)) => Some(size.clone()),
            _ => None,
        },
    };
    let inner = (0..kernel.spaces[0].len()).map(|axis| Axis::Inner { space: 0, axis });
    let mut axes = (0..kernel.rows.len()).map(Axis::Row).chain(inner).rev();
    // What the sides so far have left of the current axis.
    let (mut length, mut stride) = (Size::ONE, Size::ZERO);
    let mut strides: [Size; 3] = Default::default();
    for (side, found) in sides.iter().zip(&mut strides).rev().filter(|(side, _)| **side != 1) {
        if length == 1 {
            let axis = axes.next()?;
            (length, stride) = (size(kernel.extent(axis))?, size(address.stride(axis))?);
        }
        (length, *found, stride) = (length.exact_div(side)?, stride.clone(), stride * side);
    }
    (length == 1 && axes.next().is_none()).then_some(strides)
}

fn over_a_rectangle(kernel: &Kernel, walks: &[[Size; 3]]) -> Kernel {
    const TYPICAL: Rectangle = Rectangle { batch: 0, rows: 0..48, columns: 0..192 };
    let (mut tiled, first) = (kernel.clone(), kernel.params.len());
    let side =
        |at: usize, typical: Range<usize>| Int::Param { index: first + walks.len() + at, hint: typical.end as i64 };
    tiled.params.extend(std::iter::repeat_n(DType::I64, walks.len() + 2));
    (tiled.rows, tiled.spaces) = (vec![side(0, TYPICAL.rows)], vec![vec![side(1, TYPICAL.columns)]]);
    let loads = tiled.insts.values_mut().filter_map(|inst| match &mut inst.op {
        Op::Load { address, .. } => Some(address),
        _ => None,
    });
    let stores = tiled.effects.iter_mut().filter_map(|effect| match &mut effect.action {
        kernel::Action::Store { address, .. } => Some(address),
        kernel::Action::Check { .. } => None,
    });
    for address in loads.chain(stores) {
        let [_, by_row, by_column] = &walks[address.buffer];
        let by_row =
            (*by_row != 0).then(|| (Axis::Row(0), Int::Param { index: first + address.buffer, hint: by_row.hint() }));
        address.strides = by_row.into_iter().chain((*by_column == 1).then_some((COLUMN, Int::Const(1)))).collect();
    }
    tiled
}

impl Epilogue {
    /// `buffers` and `params` are those of its launch.
    pub fn bind(&self, buffers: &[*mut u8], params: &[u64], bindings: &Bindings) -> Result<Bound<'_>, RunError> {
        let mut bound = Bound { kernel: &self.tiled.kernel, buffers: SmallVec::new(), params: params.into() };
        for (&first, (bytes, [by_batch, by_row, by_column])) in buffers.iter().zip(&self.tiled.walks) {
            let strides = [by_batch.evaluate(bindings)?, by_row.evaluate(bindings)?, by_column.evaluate(bindings)?];
            bound.buffers.push((first, strides.map(|stride| stride as isize * *bytes as isize)));
            bound.params.push(strides[1] as u64);
        }
        Ok(bound)
    }
}

impl Bound<'_> {
    /// # Safety
    /// As for the whole launch, except that only this part of the product need be final.
    pub unsafe fn run(&self, part: &Rectangle) {
        let corner = [part.batch, part.rows.start, part.columns.start];
        let offset = |strides: &[isize; 3]| strides.iter().zip(corner).map(|(stride, at)| stride * at as isize).sum();
        let buffers: SmallVec<[*mut u8; 8]> =
            self.buffers.iter().map(|(first, strides)| first.wrapping_offset(offset(strides))).collect();
        let mut params = self.params.clone();
        params.extend([part.rows.len() as u64, part.columns.len() as u64]);
        // SAFETY: the caller's promise, and these are the launch's own addresses for the points of the rectangle.
        unsafe { self.kernel.run(&buffers, &params, &Serial) }.expect("an epilogue has no checks");
    }
}
