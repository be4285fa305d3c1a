//! Delta debugging, for anything that is a list: a graph's operators, its results, a program's statements.

pub mod graph;

/// A part of `items`, in their order, that still `suffices` and has no item that it could do without.
///
/// All the items are taken to suffice. Ever shorter runs of them are dropped, of at most `longest` items and the latest
/// first, so that of two faults the earlier one is left.
pub fn minimize<T: Clone, E>(
    mut items: Vec<T>,
    longest: usize,
    mut suffices: impl FnMut(&[T]) -> Result<bool, E>,
) -> Result<Vec<T>, E> {
    let mut length = items.len().div_ceil(2).clamp(1, longest.max(1));
    loop {
        let count = items.len();
        let mut end = count;
        while end > 0 {
            let start = end.saturating_sub(length);
            let rest = [&items[..start], &items[end..]].concat();
            if suffices(&rest)? {
                items = rest;
            }
            end = start;
        }
        if items.is_empty() || (length == 1 && items.len() == count) {
            return Ok(items);
        }
        length = length.min(items.len()).div_ceil(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The result for a hundred numbers, and how many candidates were tried.
    fn check(longest: usize, suffices: impl Fn(&[u32]) -> bool) -> (Vec<u32>, usize) {
        let mut tries = 0;
        let Ok(kept) = minimize((0..100).collect(), longest, |items| {
            tries += 1;
            Ok::<_, std::convert::Infallible>(suffices(items))
        });
        (kept, tries)
    }

    #[test]
    fn only_what_is_needed_stays() {
        let (kept, tries) = check(usize::MAX, |items| items.contains(&7) && items.contains(&93));
        assert_eq!(kept, [7, 93]);
        assert!(tries < 40, "{tries}");
        assert_eq!(check(usize::MAX, |_| true).0, [0; 0]);
    }

    #[test]
    fn of_two_faults_the_earlier_is_left() {
        assert_eq!(check(usize::MAX, |items| items.contains(&7) || items.contains(&93)).0, [7]);
    }

    #[test]
    fn no_run_is_longer_than_asked() {
        assert_eq!(check(1, |items| items.contains(&7)), (vec![7], 101));
    }
}
