//! Makes the kernel that computes a factor of a product its *prologue*, which runs on each block of that factor as it is
//! needed. Quantized weights are thus read where they lie, and never exist as floats.
//!
//! It is the very kernel that would have run on its own, put on the axes that [`Factor`] describes, so it rounds the same.

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_ir::kernel::{Address, Axis, Int, Kernel};
use firesteel_ir::program::{Buffer, Factor, Launch, Param};
use firesteel_ir::structured::{Operation, Product};
use firesteel_ir::{Arg, DType, Size, TensorType};
use firesteel_target::Target;
use smallvec::SmallVec;

use super::epilogue::{as_int, as_size, overwritten_by};
use super::select::takes_prologue;
use crate::{Origin, Schedule, Task, Work};

/// Each product computes the factor again. For more than these, as in an unrolled loop, it is better stored.
const MOST_PRODUCTS: usize = 4;

type Buffers = PrimaryMap<Buffer, TensorType>;

pub fn attach(schedule: &mut Schedule, target: &Target) {
    let uses = Uses::of(schedule);
    let mut is_attached = vec![false; schedule.tasks.len()];
    for (at, is_attached) in is_attached.iter_mut().enumerate() {
        let Some((factor, prologues)) = prologues(schedule, at, &uses, target) else { continue };
        *is_attached = true;
        for (reader, (kernel, mut launch)) in prologues {
            // Each product has a factor of its own.
            let own = schedule.buffers.push(schedule.buffers[factor].clone());
            let Work::Routine { structured, prologue, .. } = &mut schedule.tasks[reader].work else {
                unreachable!("only a routine takes a prologue");
            };
            let views = structured.call.args.iter_mut().filter_map(|arg| match arg {
                Arg::Tensor(view) => Some(&mut view.buffer),
                _ => None,
            });
            views.chain(&mut launch.buffers).filter(|buffer| **buffer == factor).for_each(|buffer| *buffer = own);
            *prologue = Some(Box::new((kernel, launch)));
        }
    }
    let mut is_attached = is_attached.into_iter();
    schedule.tasks.retain(|_| is_attached.next() == Some(false));
}

/// What decides whether a kernel may run later than its turn.
#[derive(Default)]
struct Uses {
    /// The tasks that need each buffer, in order and with repeats.
    readers: SecondaryMap<Buffer, SmallVec<[usize; 2]>>,
    /// The first task that would write over each.
    overwriter: SecondaryMap<Buffer, Option<usize>>,
    /// How many commits come before each task.
    commits: Vec<usize>,
    inputs: EntitySet<Buffer>,
    results: EntitySet<Buffer>,
}

impl Uses {
    fn of(schedule: &Schedule) -> Self {
        let (mut uses, mut commits) = (Self::default(), 0);
        for (at, task) in schedule.tasks.iter().enumerate() {
            task.needs().into_iter().for_each(|buffer| uses.readers[buffer].push(at));
            overwritten_by(task).into_iter().for_each(|buffer| _ = uses.overwriter[buffer].get_or_insert(at));
            uses.commits.push(commits);
            commits += usize::from(matches!(task.work, Work::Commit(_)));
        }
        uses.inputs.extend(schedule.inputs.iter().copied());
        uses.results.extend(schedule.outputs.iter().map(|view| view.buffer));
        uses.results.extend(schedule.overwrites.iter().map(|&(_, contents)| contents));
        uses
    }
}

/// The buffer that the task at `at` computes, and each task that reads it with its prologue, if all of them take one.
#[expect(clippy::type_complexity, reason = "it is used once")]
fn prologues(
    Schedule { tasks, buffers, .. }: &Schedule,
    at: usize,
    uses: &Uses,
    target: &Target,
) -> Option<(Buffer, Vec<(usize, (Kernel, Launch))>)> {
    let (Work::Launch(kernel, launch), &[(factor, Origin::Fresh)]) = (&tasks[at].work, &tasks[at].defines[..]) else {
        return None;
    };
    let (readers, sources) = (&uses.readers[factor], tasks[at].reads());
    let last = *readers.last().filter(|_| !uses.results.contains(factor) && !kernel.reduces_rows())?;
    let is_kept = |&source: &Buffer| uses.overwriter[source].is_none_or(|overwriter| overwriter > last);
    if !sources.iter().all(is_kept) || uses.commits[at] != uses.commits[last] {
        return None;
    }
    let bytes = |buffer: &Buffer| buffers[*buffer].bytes_hint();
    let temporaries = sources.iter().filter(|&&source| !uses.inputs.contains(source));
    let is_quantized = is_quantized(kernel, bytes(&factor));
    // The temporaries that it reads live longer, and must not take more memory than the factor would.
    if temporaries.map(bytes).sum::<i64>() > bytes(&factor)
        || readers.len() > if is_quantized { MOST_PRODUCTS } else { 1 }
    {
        return None;
    }
    let mut prologues = Vec::new();
    for &reader in readers {
        let lines = factor_of(&tasks[reader], factor, is_quantized, buffers, target)?;
        prologues.push((reader, on_lines(&lines, kernel, launch)?));
    }
    Some((factor, prologues))
}

/// Whether the kernel reads mostly integers, and far fewer bytes than it stores, given that each stays in the cache for
/// as long as it is used.
fn is_quantized(kernel: &Kernel, bytes_stored: i64) -> bool {
    let points = |extents: &mut dyn Iterator<Item = Int>| extents.fold(1, |all, it| it.hint().saturating_mul(all));
    let bytes = |load: &Address| {
        let is_table = load.indirect.is_none_or(|offset| kernel.table_length(offset).is_some());
        let points = match is_table {
            true => points(&mut load.strides.iter().map(|&(axis, _)| kernel.extent(axis))),
            false => points(&mut kernel.rows.iter().chain(&kernel.spaces[0]).copied()),
        };
        points.saturating_mul(kernel.buffers[load.buffer].bytes() as i64)
    };
    let largest = kernel.loads().max_by_key(|load| bytes(load));
    largest.is_some_and(|load| !kernel.buffers[load.buffer].is_float())
        && kernel.loads().map(bytes).fold(0, i64::saturating_add) <= bytes_stored / 4 * 3
}

/// How `buffer` is a factor of the task's product, if that would gain by computing it.
fn factor_of(task: &Task, buffer: Buffer, is_quantized: bool, buffers: &Buffers, target: &Target) -> Option<Factor> {
    let Work::Routine { structured, prologue: None, .. } = &task.work else { return None };
    let Operation::Product(product @ Product { scales: None, .. }) = &structured.op else { return None };
    let (operands, matrices) = (structured.call.operands(), product.as_matrices(&structured.windows(buffers))?);
    let places: Vec<usize> = (0..operands.len()).filter(|&at| operands[at].buffer == buffer).collect();
    let (&[at], ty) = (&places[..], &buffers[buffer]) else { return None };
    let widens = structured.call.tensor_results().any(|result| buffers[result.buffer].dtype != ty.dtype);
    let is_factor = at + 2 >= operands.len() && (ty.dtype.is_float() || widens);
    Factor::of(&matrices[at], &ty.numel())
        .filter(|_| is_factor && takes_prologue(&matrices, at, ty, is_quantized, target))
}

/// One step along a new axis is `step` positions along the kernel's `old` one.
struct Part {
    old: Axis,
    step: Size,
    extent: Size,
}

/// The kernel on the axes of a prologue, if its own walk the factor in the order of memory and read in vectors.
fn on_lines(factor: &Factor, kernel: &Kernel, launch: &Launch) -> Option<(Kernel, Launch)> {
    let (store, _) = kernel.stores().next()?;
    let [lines, within] = split_axes(factor, store, kernel, launch)?;
    let is_vector = |load: &Address| (-1..=2).contains(&load.stride(within[within.len() - 1].old).hint());
    if !kernel.loads().all(is_vector) || launch.params.iter().any(|param| matches!(param, Param::Element { .. })) {
        return None;
    }
    // Where the first axis does not step through all of a line, as in a concatenation of halves, a line is one piece.
    let is_one_piece = as_size(store.stride(within[0].old), launch)? * &within[0].extent != factor.length;
    let inner = |axis| Axis::Inner { space: 0, axis: axis + usize::from(is_one_piece) };
    let parts: Vec<_> = (lines.iter().zip((0..).map(Axis::Row))).chain(within.iter().zip((0..).map(inner))).collect();

    let (mut moved, mut params) = (kernel.clone(), launch.params.clone());
    let mut int = |size: &Size| as_int(size, &mut params);
    for address in moved.addresses_mut() {
        let mut strides = Vec::new();
        for &(part, axis) in &parts {
            let stride = as_size(address.stride(part.old), launch)? * &part.step;
            strides.extend((stride != 0).then(|| (axis, int(&stride))));
        }
        if is_one_piece && address.buffer == store.buffer {
            strides.insert(lines.len(), (Factor::PIECES, int(&factor.length)));
        }
        address.strides = strides;
    }
    let terms: Vec<_> = parts.iter().map(|&(part, axis)| (part.old, (Some(axis), int(&part.step)))).collect();
    moved.substitute_positions(|axis| terms.iter().filter(|term| term.0 == axis).map(|term| term.1).collect());
    moved.rows = lines.iter().map(|part| int(&part.extent)).collect();
    let whole_line = is_one_piece.then_some(Int::Const(1));
    moved.spaces = vec![whole_line.into_iter().chain(within.iter().map(|part| int(&part.extent))).collect()];
    moved.params.resize(params.len(), DType::I64);
    let launch = Launch { params, ..launch.clone() };
    Factor::computed_by(&moved, &launch).map(|_| (moved, launch))
}

/// The parts that count the lines, and those within a line. Neither is empty.
fn split_axes(factor: &Factor, store: &Address, kernel: &Kernel, launch: &Launch) -> Option<[Vec<Part>; 2]> {
    let inner = (0..kernel.spaces[0].len()).map(|axis| Axis::Inner { space: 0, axis });
    let (mut lines, mut within, mut lines_left) = (Vec::new(), Vec::new(), factor.lines.clone());
    for old in (0..kernel.rows.len()).map(Axis::Row).chain(inner) {
        let (extent, stride) = (as_size(kernel.extent(old), launch)?, as_size(store.stride(old), launch)?);
        if lines_left == 1 {
            within.push(Part { old, step: Size::ONE, extent });
        } else if &extent * &stride != &lines_left * &factor.length {
            return None;
        } else if let Some(rest) = lines_left.exact_div(&extent) {
            lines.push(Part { old, step: Size::ONE, extent });
            lines_left = rest;
        } else {
            let step = extent.exact_div(&lines_left)?;
            within.push(Part { old, step: Size::ONE, extent: step.clone() });
            lines.push(Part { old, step, extent: std::mem::replace(&mut lines_left, Size::ONE) });
        }
    }
    let points = Size::product(within.iter().map(|part| &part.extent)) * kernel.effects.len() as i64;
    (!lines.is_empty() && !within.is_empty() && points == factor.length).then_some([lines, within])
}
