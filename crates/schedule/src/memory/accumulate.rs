//! Lets a product add to its addend in place, if that is a large temporary that dies with it.
//!
//! Otherwise the library would copy the addend first, and a sum of many products would take twice its memory.

use firesteel_ir::program::{Buffer, View};
use firesteel_ir::{Arg, Call, DType, Device, OpId, aten};
use firesteel_target::ProductCosts;

use super::last_uses;
use crate::{Origin, Schedule, Task, Work};

pub fn accumulate_in_place(schedule: &mut Schedule) {
    let last_use = last_uses(schedule);
    for index in 0..schedule.tasks.len() {
        let Some((addend, result)) = addend_and_result(schedule, &schedule.tasks[index]) else { continue };
        if last_use[addend] != Some(index) || schedule.inputs.contains(&addend) {
            continue;
        }
        let (Task { work, defines }, own) =
            (&mut schedule.tasks[index], Arg::Tensor(View { buffer: result, window: None }));
        defines.iter_mut().filter(|it| it.0 == result).for_each(|it| it.1 = Origin::Continues(addend));
        match work {
            Work::Routine { structured, .. } => structured.call.args[0] = own,
            Work::Call(call) => {
                let (op, before_out) = out_form(call.op).expect("only such a call has an addend");
                // `beta` and `alpha` may have been left out.
                call.args.resize(before_out, Arg::Scalar(1.into()));
                call.args[0] = own.clone();
                call.args.push(own);
                *call = Call { op, writes: vec![0, 3], ..call.with_operands(View::clone) };
            }
            _ => unreachable!("only a call has an addend"),
        }
    }
}

/// The overload that is given its result's memory, and how many arguments come before that.
fn out_form(op: OpId) -> Option<(OpId, usize)> {
    match op {
        aten::addmm => Some((aten::addmm::out, 5)),
        aten::addmm::dtype => Some((aten::addmm::dtype_out, 6)),
        _ => None,
    }
}

/// Those of a product that could run in place, if nothing else needed the addend.
fn addend_and_result(schedule: &Schedule, task: &Task) -> Option<(Buffer, Buffer)> {
    let call = task.work.call().filter(|call| out_form(call.op).is_some())?;
    let &[&View { buffer: addend, window: None }, _, _] = &call.operands()[..] else { return None };
    let result = call.tensor_results().next()?.buffer;
    let ty = &schedule.buffers[result];
    let is_able = match task.work {
        Work::Routine { .. } => ty.device == Device::Cpu && matches!(ty.dtype, DType::F32 | DType::F64),
        _ => ty.is_native(),
    };
    let is_read_once = task.reads().iter().filter(|&&read| read == addend).count() == 1;
    let fits =
        *ty == schedule.buffers[addend] && ty.is_contiguous() && ty.bytes_hint() >= ProductCosts::SMALLEST_ADDEND;
    (is_able && is_read_once && fits).then_some((addend, result))
}
