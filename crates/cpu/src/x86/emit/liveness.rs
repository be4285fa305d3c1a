//! Removes unused instructions, and finds where each value is next used.
//!
//! A *block* is a stretch of code that is entered only at its top. A value used outside the block that defines it is
//! *global*, and so is every variable, constant and argument.

use crate::x86::lir::{Class, Function, Inst, Op, Source, V};

/// No use follows in this block.
pub(super) const NEVER: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub(super) struct NextUses {
    /// For each of [`Inst::uses`].
    pub uses: [u32; Inst::MAX_USES],
    pub result: u32,
}

pub(super) struct Liveness {
    pub next: Vec<NextUses>,
    pub global: Vec<bool>,
}

/// Also lets an instruction write straight to the variable that its result is assigned to.
pub(super) fn remove_unused(function: &mut Function) {
    let mut uses = vec![0u32; function.values.len()];
    let mut kept: Vec<Inst> = Vec::with_capacity(function.insts.len());
    for inst in function.insts.iter().rev() {
        let computed = inst.result.filter(|v| function.values[v.index()].source == Source::Computed);
        if computed.is_some_and(|v| uses[v.index()] == 0) {
            continue;
        }
        inst.uses().iter().flatten().for_each(|v| uses[v.index()] += 1);
        match (kept.last_mut(), inst.op, computed) {
            (Some(next), Op::Plain(_), Some(v))
                if next.op == Op::Assign && next.sources[0] == computed && uses[v.index()] == 1 =>
            {
                *next = Inst { result: next.result, ..*inst };
            }
            _ => kept.push(*inst),
        }
    }
    kept.reverse();
    function.insts = kept;
}

impl Liveness {
    pub fn of(function: &Function) -> Self {
        let mut global: Vec<_> = function.values.iter().map(|value| value.source != Source::Computed).collect();
        let mut next = vec![NextUses { uses: [NEVER; Inst::MAX_USES], result: NEVER }; function.insts.len()];
        let mut seen = vec![NEVER; function.values.len()];
        let mut block_end = NEVER;
        for (position, inst) in function.insts.iter().enumerate().rev() {
            if matches!(inst.op, Op::Label(_) | Op::LoopStart(_)) {
                block_end = position as u32;
            }
            let mut next_use = |v: V| {
                let at = seen[v.index()];
                global[v.index()] |= at != NEVER && at > block_end;
                if at > block_end { NEVER } else { at }
            };
            next[position].result = inst.result.map_or(NEVER, &mut next_use);
            let uses = inst.uses();
            next[position].uses = uses.map(|v| v.map_or(NEVER, &mut next_use));
            uses.iter().flatten().for_each(|v| seen[v.index()] = position as u32);
        }
        Self { next, global }
    }

    /// The most values of a class that the instructions from `start` on hold at once, not counting global ones.
    pub fn pressure(&self, function: &Function, start: usize, body: &[Inst], class: Class) -> usize {
        let counts = |v: V| !self.global[v.index()] && function.values[v.index()].class == class;
        let (mut live, mut most) = (0usize, 0);
        for (inst, next) in body.iter().zip(&self.next[start..]) {
            let uses = inst.uses();
            let dies =
                |at: usize| uses[at].is_some_and(counts) && next.uses[at] == NEVER && !uses[..at].contains(&uses[at]);
            live = live.saturating_sub((0..uses.len()).filter(|&at| dies(at)).count());
            live += usize::from(inst.result.is_some_and(counts));
            most = most.max(live);
        }
        most
    }
}
