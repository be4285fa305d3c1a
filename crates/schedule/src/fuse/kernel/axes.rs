//! The axes of a kernel that is being written. Loop variable `id` is the position along axis `id`.

use firesteel_ir::{Size, TensorType};

use crate::fuse::domain::{Extents, count};

pub const MOST_COPIES: usize = 8;

pub struct Axes {
    /// The rows' first, then each space's, outermost first.
    pub all: Vec<Extent>,
    pub spaces: usize,
    /// By how much more unrolling may multiply the code.
    copies_left: usize,
}

#[derive(Clone)]
pub struct Extent {
    pub length: Size,
    /// `None` for a row axis.
    pub space: Option<usize>,
    /// Not a loop: the code is written once for each position, so that the pieces of a concatenation are computed
    /// side by side, with no choice left for run time.
    pub unrolled: bool,
}

/// That an axis be cut into two, of which the inner has `length`.
#[derive(Clone, PartialEq)]
pub struct Wish {
    pub axis: usize,
    pub length: Size,
    pub unroll_outer: bool,
}

impl Axes {
    pub fn new(rows: Extents, spaces: Vec<Extents>, copies: usize) -> Self {
        let count = spaces.len();
        let inner =
            spaces.into_iter().enumerate().flat_map(|(space, axes)| axes.into_iter().map(move |a| (a, Some(space))));
        let all = rows.into_iter().map(|length| (length, None)).chain(inner);
        let all = all.map(|(length, space)| Extent { length, space, unrolled: false }).collect();
        Self { all, spaces: count, copies_left: copies.min(MOST_COPIES) }
    }

    /// Grants at most one wish for each axis, and says whether any was granted.
    pub fn refine(&mut self, wishes: &[Wish]) -> bool {
        let before = self.all.len();
        for axis in (0..before).rev() {
            let whole = self.all[axis].clone();
            let granted = wishes.iter().filter(|wish| wish.axis == axis).find_map(|wish| {
                let outer = whole.length.exact_div(&wish.length)?;
                let copies = if wish.unroll_outer { usize::try_from(outer.as_const()?).ok()? } else { 1 };
                (outer != 1 && (1..=self.copies_left.max(1)).contains(&copies)).then_some((wish, outer, copies))
            });
            if let Some((wish, outer, copies)) = granted {
                self.copies_left /= copies;
                self.all[axis].length = wish.length.clone();
                self.all.insert(axis, Extent { length: outer, unrolled: wish.unroll_outer, ..whole });
            }
        }
        self.all.len() > before
    }

    fn of(&self, space: Option<usize>) -> impl DoubleEndedIterator<Item = (usize, &Extent)> {
        self.all.iter().enumerate().filter(move |(_, axis)| axis.space == space)
    }

    /// The space that has as many points as `dims` of `ty`.
    pub fn space_of(&self, ty: &TensorType, dims: &[usize]) -> Option<usize> {
        let points = count(ty, dims);
        (0..self.spaces).find(|&space| Size::product(self.of(Some(space)).map(|(_, axis)| &axis.length)) == points)
    }

    /// Copies of `index` with `dims` walking the rows or a space: one for each position along its unrolled axes.
    pub fn walk(&self, space: Option<usize>, ty: &TensorType, dims: &[usize], index: &[Size]) -> Vec<Vec<Size>> {
        let mut copies = vec![index.to_vec()];
        let mut axes = self.of(space).rev().filter(|(_, axis)| axis.length != 1);
        for &dim in dims.iter().rev() {
            copies.iter_mut().for_each(|copy| copy[dim] = Size::ZERO);
            let mut stride = Size::ONE;
            while stride != ty.sizes[dim] {
                let (id, axis) = axes.next().expect("a dimension is made of whole axes");
                let positions = match axis.length.as_const().filter(|_| axis.unrolled) {
                    Some(length) => (0..length).map(Size::from).collect(),
                    None => vec![Size::index(id, &axis.length)],
                };
                let moved = |(position, copy): (&Size, &Vec<Size>)| {
                    let mut copy = copy.clone();
                    copy[dim] = &copy[dim] + position * &stride;
                    copy
                };
                copies = positions.iter().flat_map(|p| copies.iter().map(move |copy| (p, copy))).map(moved).collect();
                stride = stride * &axis.length;
            }
        }
        copies
    }
}
