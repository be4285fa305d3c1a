//! Finds a quick [`Choice`] that saves at most so many bytes.
//!
//! The quickest is a knapsack problem, so this approximates it in two stages. Minimum cuts find the price of memory at
//! which the cheapest choice crosses the limit, and give a choice that no other of its size beats. The bytes that it
//! leaves unspent then go to the steps that win most time for each byte.
//!
//! Among steps that win equally, as those of equal layers do, the chosen ones are spread evenly over the program. The
//! backward holds one stretch between saved values at a time, so that is what keeps its peak low.

use rustc_hash::FxHashMap;

use crate::partition::choice::{Choice, Price, Problem};

/// These bound the work to a constant number of passes over the graph.
const MOST_CUTS: usize = 24;
const MOST_ROUNDS: usize = 48;
const LONGEST_TRIAL: usize = 256;
/// Gains within this ratio of each other count as equal: the estimates are no better than that.
const AS_GOOD: f64 = 0.9;

/// A choice that saves as few bytes as any.
pub fn smallest(problem: &Problem) -> Choice {
    problem.cheapest(|price| price.bytes)
}

/// `smallest` must be within the limit.
pub fn within(problem: &Problem, smallest: Choice, limit: u64) -> Choice {
    let (mut over, mut under) = (problem.cheapest(|price| price.time), smallest);
    if over.price.bytes <= limit {
        return over;
    }
    for _ in 0..MOST_CUTS {
        // At this rate the two cost the same, so whatever is cheaper lies between them.
        let rate =
            under.price.time.saturating_sub(over.price.time) as f64 / (over.price.bytes - under.price.bytes) as f64;
        let cost = |price: Price| price.time as f64 + rate * price.bytes as f64;
        let scale = (1u64 << 48) as f64 / cost(under.price).max(1.0);
        let between = problem.cheapest(|price| ((cost(price) * scale) as u64).min(1 << 49));
        if cost(between.price) >= cost(under.price) * (1.0 - 1e-6) {
            break;
        }
        let side = if between.price.bytes <= limit { &mut under } else { &mut over };
        *side = between;
    }
    for _ in 0..MOST_ROUNDS {
        if !spend(problem, &mut under, limit) {
            break;
        }
    }
    under
}

/// What it changes to save the results of a step that is repeated now.
struct Trade {
    /// The step, and those that ran only for its sake.
    dropped: Vec<usize>,
    added: Price,
    removed: Price,
}

impl Trade {
    /// Follows at most `longest` steps. One that is cut short understates what it removes.
    fn of(problem: &Problem, choice: &Choice, step: usize, longest: usize) -> Self {
        let mut trade = Self { dropped: vec![step], added: Price::default(), removed: Price::default() };
        let read = problem.steps[step].results.iter().filter(|&&result| choice.readers[result] > 0);
        read.for_each(|&result| trade.added += problem.items[result].price);
        let mut left: FxHashMap<usize, u32> = FxHashMap::default();
        let mut done = 0;
        while let Some(&next) = trade.dropped.get(done).filter(|_| done < longest) {
            done += 1;
            trade.removed += Price { time: problem.steps[next].time, bytes: 0 };
            for &operand in &problem.steps[next].operands {
                let readers = left.entry(operand).or_insert(choice.readers[operand]);
                *readers -= 1;
                if *readers > 0 {
                    continue;
                }
                let is_unread = |result: &usize| *left.get(result).unwrap_or(&choice.readers[*result]) == 0;
                match problem.items[operand].step.filter(|&source| choice.repeats[source]) {
                    Some(source) if problem.steps[source].results.iter().all(is_unread) => trade.dropped.push(source),
                    Some(_) => {}
                    None => trade.removed += problem.items[operand].price,
                }
            }
        }
        trade
    }

    fn bytes(&self) -> u64 {
        self.added.bytes.saturating_sub(self.removed.bytes)
    }

    /// The time won for each byte, if some is won and the bytes are to be had.
    fn gain(&self, choice: &Choice, limit: u64) -> Option<f64> {
        let won = self.removed.time.checked_sub(self.added.time).filter(|&won| won > 0)?;
        (self.bytes() <= limit - choice.price.bytes).then(|| won as f64 / self.bytes() as f64)
    }

    fn make(&self, problem: &Problem, choice: &mut Choice) {
        for &step in &self.dropped {
            choice.repeats[step] = false;
            problem.steps[step].operands.iter().for_each(|&operand| choice.readers[operand] -= 1);
        }
        choice.price += self.added;
        choice.price.time = choice.price.time.saturating_sub(self.removed.time);
        choice.price.bytes = choice.price.bytes.saturating_sub(self.removed.bytes);
    }
}

/// Makes the best trades, or as many as the limit allows, evenly spaced. Says whether there was one.
fn spend(problem: &Problem, choice: &mut Choice, limit: u64) -> bool {
    let offer = |step: usize| {
        let trade = Trade::of(problem, choice, step, LONGEST_TRIAL);
        Some((trade.gain(choice, limit)?, trade))
    };
    let mut offers: Vec<_> = (0..problem.steps.len()).filter(|&step| choice.repeats[step]).filter_map(offer).collect();
    let Some(best) = offers.iter().map(|&(gain, _)| gain).reduce(f64::max) else { return false };
    offers.retain(|&(gain, _)| gain >= best * AS_GOOD);
    // Trades that drop the same step are rivals, of which one stays.
    offers.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut taken = vec![false; problem.steps.len()];
    offers.retain(|(_, trade)| {
        let is_free = trade.dropped.iter().all(|&step| !taken[step]);
        trade.dropped.iter().for_each(|&step| taken[step] |= is_free);
        is_free
    });
    offers.sort_by_key(|(_, trade)| trade.dropped[0]);

    let total = offers.iter().fold(1u64, |total, (_, trade)| total.saturating_add(trade.bytes()));
    let share = (limit - choice.price.bytes + 1) as f64 / total as f64;
    let count = ((share * offers.len() as f64 + 1e-9) as usize).clamp(1, offers.len());
    for at in (1..=count).map(|nth| nth * (offers.len() + 1) / (count + 1) - 1) {
        let step = offers[at].1.dropped[0];
        let trade = choice.repeats[step].then(|| Trade::of(problem, choice, step, usize::MAX));
        if let Some(trade) = trade.filter(|trade| trade.gain(choice, limit).is_some()) {
            trade.make(problem, choice);
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::partition::choice::{Item, Step};

    fn add_step(problem: &mut Problem, time: u64, operands: Vec<usize>, results: &[(u64, bool)]) {
        let (step, first) = (Some(problem.steps.len()), problem.items.len());
        let item = |&(bytes, needed): &(u64, bool)| Item { price: Price { time: bytes, bytes }, step, needed };
        problem.items.extend(results.iter().map(item));
        problem.steps.push(Step { time, operands, results: (first..problem.items.len()).collect() });
    }

    fn with_input(bytes: u64) -> Problem {
        Problem { items: vec![Item { price: Price { time: 1, bytes }, step: None, needed: true }], steps: Vec::new() }
    }

    #[test]
    fn every_limit_that_can_be_met_is_met_and_nearly_as_quickly_as_by_trying_all_choices() {
        let (mut found, mut best) = (0, 0);
        for seed in 0..200 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let mut problem = with_input(rng.u64(..3));
            for _ in 0..8 {
                let operands = (0..rng.usize(1..3)).map(|_| rng.usize(..problem.items.len())).collect();
                let results: Vec<_> = (0..rng.usize(1..3)).map(|_| (rng.u64(1..9), rng.bool())).collect();
                add_step(&mut problem, rng.u64(..200), operands, &results);
            }
            let repeats = |bits: u32| (0..8).map(|step| bits >> step & 1 == 1).collect();
            let all: Vec<Price> = (0..256).map(|bits| problem.choice(repeats(bits)).price).collect();
            let least = smallest(&problem);
            assert_eq!(Some(least.price.bytes), all.iter().map(|price| price.bytes).min(), "seed {seed}");
            for limit in least.price.bytes..least.price.bytes + 30 {
                let choice = within(&problem, least.clone(), limit);
                assert_eq!(choice.price, problem.choice(choice.repeats.clone()).price, "seed {seed}");
                assert!(choice.price.bytes <= limit, "seed {seed}");
                found += choice.price.time;
                best += all.iter().filter(|price| price.bytes <= limit).map(|price| price.time).min().unwrap();
            }
        }
        assert!(found * 100 <= best * 105, "{found} against {best}");
    }

    #[test]
    fn equal_layers_are_saved_at_even_distances() {
        let mut problem = with_input(0);
        for layer in 0..23 {
            add_step(&mut problem, 1000, vec![2 * layer], &[(8, false)]);
            add_step(&mut problem, 10, vec![2 * layer + 1], &[(8, true)]);
        }
        let choice = within(&problem, smallest(&problem), 3 * 8);
        assert_eq!(problem.saved(&choice).map(|item| item / 2).collect::<Vec<_>>(), [0, 6, 12, 18]);
    }
}
