//! Holds back the writes to arguments until an operator that may fail, and commits them before it.
//!
//! Of several writes with no such operator between them only the last is committed, and none after the last such
//! operator. So a program that cannot fail, such as an optimizer's step, has no commit and fuses freely.

use std::collections::BTreeMap;

use firesteel_ir::graph::Value;
use firesteel_ir::{Arg, Call, Commit, Effect, ScalarKind};
use firesteel_ops::{Refusal, facts};

/// The latest write to each input that is not yet committed, by its position.
#[derive(Default)]
pub struct Pending(BTreeMap<usize, Commit<Value>>);

impl Pending {
    pub fn add(&mut self, commit: Commit<Value>) {
        self.0.insert(commit.input, commit);
    }

    /// The commits that must come before `call`.
    pub fn due_before(&mut self, call: &Call<Value>) -> impl Iterator<Item = Commit<Value>> + use<> {
        if may_fail(call) { std::mem::take(&mut self.0) } else { BTreeMap::new() }.into_values()
    }
}

fn may_fail(call: &Call<Value>) -> bool {
    let is_sound = |arg: &Arg<Value>| match arg {
        Arg::Scalar(rate) if rate.kind() == ScalarKind::Float => {
            rate.as_const().is_some_and(|rate| (0.0..=1.0).contains(&rate.to_f64()))
        }
        _ => true,
    };
    match call.effect {
        Effect::Pure => false,
        Effect::Checked => true,
        Effect::Ordered | Effect::Async => match facts(call.op).refusal {
            Refusal::Anything => true,
            Refusal::BadRate => !call.args.iter().all(is_sound),
            Refusal::Nothing => false,
        },
    }
}
