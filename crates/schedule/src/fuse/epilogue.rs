//! Makes the kernel that consumes a product its *epilogue*, which runs on each part of the result as that is finished.
//!
//! An activation, a residual, a mask or the sum of two gradients thus finds the product in the cache. It is the very
//! kernel that would have run on its own, put on the product's axes, so it rounds the same.

use cranelift_entity::PrimaryMap;
use firesteel_ir::kernel::{Axis, Int, Kernel, Write};
use firesteel_ir::program::{Buffer, Launch, Param, Routine};
use firesteel_ir::{DType, Scalar, Size, TensorType, contiguous_strides};
use firesteel_target::Target;

use super::select::epilogue_sides;
use crate::{Origin, Task, Work};

/// How many tasks back a product is looked for, which keeps this pass linear.
const REACH: usize = 16;
/// Making a larger buffer before the product instead of after it could raise the peak of memory.
const TABLE_BYTES: i64 = 1 << 16;

type Buffers = PrimaryMap<Buffer, TensorType>;

/// Appends `task` to `tasks`, or makes it the epilogue of one of the last of them.
pub fn push_or_attach(tasks: &mut Vec<Task>, task: Task, buffers: &Buffers, target: &Target) {
    let Some((at, tables, epilogue)) = placement(tasks, &task, buffers, target) else { return tasks.push(task) };
    let Work::Routine { epilogue: slot, .. } = &mut tasks[at].work else { unreachable!("a producer is a routine") };
    *slot = Some(epilogue);
    tasks[at].defines.extend(task.defines);
    for (moved, table) in tables.into_iter().rev().enumerate() {
        tasks[at + moved..=table].rotate_right(1);
    }
}

/// The routine that can take `task`, the tables that must move ahead of it, and the epilogue.
fn placement(
    tasks: &[Task],
    task: &Task,
    buffers: &Buffers,
    target: &Target,
) -> Option<(usize, Vec<usize>, (Kernel, Launch))> {
    let Work::Launch(kernel, launch) = &task.work else { return None };
    let assigns = kernel.stores().filter(|&(_, write)| write == Write::Assign).count() == kernel.effects.len();
    if kernel.reduces_rows() || !assigns {
        return None;
    }
    let (at, tables) = producer(tasks, task, buffers)?;
    let (Work::Routine { structured, epilogue: None, .. }, &[(product, _)]) = (&tasks[at].work, &tasks[at].defines[..])
    else {
        return None;
    };
    if launch.device != buffers[product].device {
        return None;
    }
    Some((at, tables, on_axes_of(product, &epilogue_sides(structured, kernel, buffers, target)?, kernel, launch)?))
}

/// The routine that `consumer` can run along with, because it needs its result and nothing after it but small tables,
/// such as a batch norm's scales. Also gives the tasks that make those, last first.
fn producer(tasks: &[Task], consumer: &Task, buffers: &Buffers) -> Option<(usize, Vec<usize>)> {
    let reach = || tasks.iter().enumerate().rev().take(REACH);
    reach().find(|(_, task)| matches!(task.work, Work::Routine { epilogue: None, .. }))?;
    let (needed, mut overwritten) = (consumer.reads(), overwritten_by(consumer));
    let (mut tables, mut needed_earlier) = (Vec::new(), overwritten.clone());
    for (at, task) in reach() {
        if matches!(task.work, Work::Commit(_))
            || task.may_fail()
            || task.needs().iter().any(|need| overwritten.contains(need))
        {
            return None;
        }
        let defines = |wanted: &[Buffer]| task.defines.iter().any(|(buffer, _)| wanted.contains(buffer));
        if !defines(&needed) && !defines(&needed_earlier) {
            continue;
        }
        if let Work::Routine { .. } = task.work {
            return (!defines(&needed_earlier)).then_some((at, tables));
        }
        let is_large = task.defines.iter().any(|&(buffer, _)| buffers[buffer].bytes_hint() > TABLE_BYTES);
        if is_large || matches!(task.work, Work::Call(_)) {
            return None;
        }
        tables.push(at);
        needed_earlier.extend(task.reads().into_iter().chain(overwritten_by(task)));
        overwritten.extend(overwritten_by(task));
    }
    None
}

pub(super) fn overwritten_by(task: &Task) -> Vec<Buffer> {
    let old = |&(_, origin): &(Buffer, Origin)| match origin {
        Origin::Continues(old) | Origin::Replaces(old) => Some(old),
        Origin::Fresh | Origin::Library => None,
    };
    task.defines.iter().filter_map(old).collect()
}

/// The kernel on [`Routine::AXES`], if each point reads only its own element of `product`, a dense matrix of `sides`,
/// and every access can be made in vectors along its rows.
fn on_axes_of(product: Buffer, sides: &[Size; 3], kernel: &Kernel, launch: &Launch) -> Option<(Kernel, Launch)> {
    let own = launch.buffers.iter().position(|&buffer| buffer == product)?;
    let parts = split_axes(sides, kernel, launch)?;
    let (mut moved, mut params) = (kernel.clone(), launch.params.clone());
    let mut int = |size: &Size| as_int(size, &mut params);
    for address in moved.addresses_mut() {
        let mut strides = Vec::new();
        for Part { side, axis, step } in &parts {
            strides.push((*side, as_size(address.stride(*axis), launch)? * step));
        }
        let is_in_step = address.offset == Int::Const(0)
            && address.indirect.is_none()
            && strides.iter().all(|(side, stride)| *stride == contiguous_strides(sides)[*side]);
        let is_vector = strides.iter().all(|(side, stride)| *side != 2 || *stride == 0 || *stride == 1);
        if !is_vector || (address.buffer == own && !is_in_step) {
            return None;
        }
        strides.retain(|(_, stride)| *stride != 0);
        address.strides = strides.iter().map(|(side, stride)| (Routine::AXES[*side], int(stride))).collect();
    }
    let terms: Vec<_> =
        parts.iter().map(|part| (part.axis, (Some(Routine::AXES[part.side]), int(&part.step)))).collect();
    moved.substitute_positions(|axis| terms.iter().filter(|term| term.0 == axis).map(|term| term.1).collect());
    let [batch, rows, columns] = sides.each_ref().map(int);
    (moved.rows, moved.spaces) = (vec![batch, rows], vec![vec![columns]]);
    moved.params.resize(params.len(), DType::I64);
    Some((moved, Launch { params, ..launch.clone() }))
}

/// One step along `side` of the product is `step` positions along `axis` of the kernel.
struct Part {
    side: usize,
    axis: Axis,
    step: Size,
}

/// A part for each side that is not 1, if the kernel's axes are made of the sides in order.
fn split_axes(sides: &[Size; 3], kernel: &Kernel, launch: &Launch) -> Option<Vec<Part>> {
    let inner = (0..kernel.spaces[0].len()).map(|axis| Axis::Inner { space: 0, axis });
    let mut sides = sides.iter().enumerate().rev().filter(|(_, length)| **length != 1);
    let mut parts = Vec::new();
    for axis in (0..kernel.rows.len()).map(Axis::Row).chain(inner).rev() {
        let (mut left, mut step) = (as_size(kernel.extent(axis), launch)?, Size::ONE);
        while left != 1 {
            let (side, length) = sides.next()?;
            parts.insert(0, Part { side, axis, step: step.clone() });
            (left, step) = (left.exact_div(length)?, step * length);
        }
    }
    sides.next().is_none().then_some(parts)
}

pub(super) fn as_size(int: Int, launch: &Launch) -> Option<Size> {
    match int {
        Int::Const(value) => Some(value.into()),
        Int::Param { index, .. } if let Param::Scalar(Scalar::Int(size)) = &launch.params[index] => Some(size.clone()),
        Int::Param { .. } => None,
    }
}

pub(super) fn as_int(size: &Size, params: &mut Vec<Param>) -> Int {
    if let Some(value) = size.as_const() {
        return Int::Const(value);
    }
    let param = Param::Scalar(size.clone().into());
    let index = params.iter().position(|known| *known == param).unwrap_or_else(|| {
        params.push(param);
        params.len() - 1
    });
    Int::Param { index, hint: size.hint() }
}
