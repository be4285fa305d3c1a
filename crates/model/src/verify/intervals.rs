//! The values that an index map takes over a box of positions.
//!
//! Interval arithmetic bounds them. It overestimates where a position occurs twice, so a box that it cannot prove is
//! halved until it can, or until one position shows the map to be wrong.

use firesteel_ir::{Atom, Bindings, Size};

/// No part of a map may be larger. Kernels compute maps in 64 bits, and the fuser multiplies them by strides.
const LARGEST: i128 = 1 << 48;
/// Of one proof. A map that needs more is refused.
const MOST_BOXES: usize = 1 << 18;

/// From the least value to the greatest.
type Interval = [i128; 2];

/// Whether `map` is within `0..end` at every index of a tensor of `sizes`, which has elements.
pub(super) fn stays_below(map: &Size, end: i64, sizes: &[i64], bindings: &Bindings) -> bool {
    let is_inside = |[low, high]: Interval| low >= 0 && high < end.into();
    holds_everywhere(map, sizes, bindings, is_inside)
}

/// Whether it can be computed at every such index, with no overflow and no division by zero.
pub(super) fn is_defined(map: &Size, sizes: &[i64], bindings: &Bindings) -> bool {
    holds_everywhere(map, sizes, bindings, |_| true)
}

fn holds_everywhere(map: &Size, sizes: &[i64], bindings: &Bindings, holds: impl Fn(Interval) -> bool) -> bool {
    let mut boxes = vec![sizes.iter().map(|&size| [0, i128::from(size) - 1]).collect::<Vec<Interval>>()];
    for _ in 0..MOST_BOXES {
        let Some(mut lower) = boxes.pop() else { return true };
        if interval(map, &lower, bindings).is_some_and(&holds) {
            continue;
        }
        let mut dims = Vec::new();
        map.visit(&mut |atom| dims.extend(if let Atom::Index { id, .. } = atom { Some(*id) } else { None }));
        let width = |&dim: &usize| lower.get(dim).map_or(0, |[low, high]| high - low);
        let Some(widest) = dims.into_iter().max_by_key(width).filter(|dim| width(dim) > 0) else { return false };
        let (mut upper, middle) = (lower.clone(), (lower[widest][0] + lower[widest][1]) / 2);
        (lower[widest][1], upper[widest][0]) = (middle, middle + 1);
        boxes.extend([lower, upper]);
    }
    false
}

fn interval(map: &Size, positions: &[Interval], bindings: &Bindings) -> Option<Interval> {
    let mut sum = [0, 0];
    for term in map.terms() {
        let mut product = within_limits([term.coefficient.into(); 2])?;
        for factor in &term.factors {
            product = within_limits(at_corners(product, of_atom(factor, positions, bindings)?, |a, b| a * b))?;
        }
        sum = within_limits([sum[0] + product[0], sum[1] + product[1]])?;
    }
    Some(sum)
}

fn of_atom(atom: &Atom, positions: &[Interval], bindings: &Bindings) -> Option<Interval> {
    let both = |a: &Size, b: &Size| Some((interval(a, positions, bindings)?, interval(b, positions, bindings)?));
    // The rewrites of divisions take a divisor to be positive.
    let division = |a: &Size, b: &Size| both(a, b).filter(|(_, divisor)| divisor[0] > 0);
    Some(match atom {
        Atom::Index { id, extent } => {
            // Proofs about the map have relied on its own extent.
            let positions = *positions.get(*id)?;
            Some(positions).filter(|_| extent.evaluate(bindings).is_ok_and(|extent| positions[1] < extent.into()))?
        }
        Atom::FloorDiv(a, b) if atom.has_index() => division(a, b).map(|(a, b)| at_corners(a, b, i128::div_euclid))?,
        Atom::Mod(a, b) if atom.has_index() => match division(a, b)? {
            (a, [b, most]) if b == most && a[0].div_euclid(b) == a[1].div_euclid(b) => a.map(|a| a.rem_euclid(b)),
            (_, [_, most]) => [0, most - 1],
        },
        Atom::Min(a, b) if atom.has_index() => both(a, b).map(|(a, b)| at_corners(a, b, i128::min))?,
        Atom::Max(a, b) if atom.has_index() => both(a, b).map(|(a, b)| at_corners(a, b, i128::max))?,
        fixed => within_limits([Size::from(fixed.clone()).evaluate(bindings).ok()?.into(); 2])?,
    })
}

/// For a function that is monotonic in each operand.
fn at_corners(a: Interval, b: Interval, function: impl Fn(i128, i128) -> i128) -> Interval {
    let corners = [function(a[0], b[0]), function(a[0], b[1]), function(a[1], b[0]), function(a[1], b[1])];
    corners.into_iter().fold([i128::MAX, i128::MIN], |[low, high], value| [low.min(value), high.max(value)])
}

fn within_limits(interval: Interval) -> Option<Interval> {
    interval.iter().all(|end| end.abs() <= LARGEST).then_some(interval)
}
