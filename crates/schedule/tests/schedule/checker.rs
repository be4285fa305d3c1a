//! Plans broken on purpose, each of which the checker must refuse.

use firesteel_ir::program::{Buffer, Step};
use firesteel_schedule::{Plan, Purpose, check, fuse, plan};

use crate::generate::generate;

/// `damage` says whether it found something to break.
fn assert_all_refused(damage: impl Fn(&mut Plan) -> Option<()>) {
    let mut damaged = 0;
    for seed in 0..1000 {
        let schedule = fuse(&generate(seed).graph, &firesteel_target::Target::PORTABLE);
        let mut plan = plan(&schedule);
        check(&schedule, &plan).unwrap();
        if damage(&mut plan).is_some() {
            damaged += 1;
            assert!(check(&schedule, &plan).is_err(), "seed {seed}");
        }
    }
    assert!(damaged > 20, "too few plans could be damaged");
}

fn has_elements(plan: &Plan, buffer: Buffer) -> bool {
    plan.program.buffers[buffer].numel() != 0
}

#[test]
fn a_release_before_the_last_read_is_refused() {
    assert_all_refused(|plan| {
        let at = plan.program.steps.windows(2).position(|pair| match pair {
            [Step::Launch(launch), Step::Release(buffer)] => launch.buffers.contains(buffer),
            _ => false,
        })?;
        plan.program.steps.swap(at, at + 1);
        plan.purposes.swap(at, at + 1);
        Some(())
    });
}

#[test]
fn taking_over_a_live_buffer_is_refused() {
    assert_all_refused(|plan| {
        let outputs: Vec<Buffer> = plan.program.outputs.iter().map(|view| view.buffer).collect();
        let steps = &mut plan.program.steps;
        let first = steps.iter().position(|step| matches!(step, Step::Allocate(b) if outputs.contains(b)))?;
        let Step::Allocate(from) = steps[first] else { unreachable!() };
        let later = steps[first + 1..].iter_mut().find(|step| matches!(step, Step::Allocate(_)))?;
        let Step::Allocate(to) = *later else { unreachable!() };
        *later = Step::Reuse { from, to };
        Some(())
    });
}

#[test]
fn an_update_whose_base_was_not_copied_is_refused() {
    assert_all_refused(|plan| {
        let at = plan.purposes.iter().position(|p| matches!(*p, Purpose::Copy { to, .. } if has_elements(plan, to)))?;
        plan.program.steps.remove(at);
        plan.purposes.remove(at);
        Some(())
    });
}

#[test]
fn a_kernel_given_the_wrong_operand_is_refused() {
    assert_all_refused(|plan| {
        let launch = plan.program.steps.iter_mut().find_map(|step| match step {
            Step::Launch(launch) if launch.buffers.len() > 2 => Some(launch),
            _ => None,
        })?;
        launch.buffers.swap(0, 1);
        Some(())
    });
}

#[test]
fn a_commit_that_lands_after_the_next_failure_is_refused() {
    assert_all_refused(|plan| {
        let &(stamped, input, _) = plan.program.stamps.iter().find(|&&(at, input, _)| {
            at > 0 && matches!(plan.purposes[at - 1], Purpose::Copy { to, .. } if to == input && has_elements(plan, to))
        })?;
        let is_written_again = |purpose: &Purpose| matches!(*purpose, Purpose::Copy { to, .. } if to == input);
        plan.purposes[stamped..].iter().any(is_written_again).then_some(())?;
        // A copy onto itself keeps the positions of the stamps, and the later copy puts the end right.
        let Step::Launch(launch) = &mut plan.program.steps[stamped - 1] else { return None };
        launch.buffers[0] = input;
        plan.purposes[stamped - 1] = Purpose::Copy { from: input, to: input };
        Some(())
    });
}

#[test]
fn a_lost_stamp_is_refused() {
    assert_all_refused(|plan| plan.program.stamps.pop().map(drop));
}

#[test]
fn a_task_that_runs_twice_is_refused() {
    assert_all_refused(|plan| {
        let at = plan.program.steps.iter().rposition(|step| matches!(step, Step::Launch(_)))?;
        matches!(plan.purposes[at], Purpose::Task(_)).then_some(())?;
        plan.program.steps.insert(at, plan.program.steps[at].clone());
        plan.purposes.insert(at, plan.purposes[at]);
        Some(())
    });
}

#[test]
fn steps_that_may_raise_are_refused_in_another_order() {
    assert_all_refused(|plan| {
        let at = plan.program.steps.windows(2).position(|pair| pair.iter().all(Step::may_raise))?;
        plan.program.steps.swap(at, at + 1);
        plan.purposes.swap(at, at + 1);
        Some(())
    });
}
