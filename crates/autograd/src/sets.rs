//! Sets of a graph's values, each held once, so that equal sets have equal handles.
//!
//! A set is a binary trie over the bits of its values' numbers, and sets share their branches. A loop that returns a
//! result of each step makes n sets of up to n members, which so take n log n time and not n².

use firesteel_ir::graph::{Graph, Value};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Set(usize);

impl Set {
    pub const EMPTY: Self = Self(0);
    /// What is left of a member after its last bit.
    const LEAF: Self = Self(1);
}

struct Branch {
    /// The members whose next bit is 0, and those where it is 1.
    halves: [Set; 2],
    len: usize,
}

pub struct Sets {
    bits: u32,
    branches: Vec<Branch>,
    known: FxHashMap<[Set; 2], Set>,
    unions: FxHashMap<[Set; 2], Set>,
}

impl Sets {
    pub fn of(graph: &Graph) -> Self {
        Self {
            bits: usize::BITS - graph.values.len().leading_zeros(),
            branches: [0, 1].map(|len| Branch { halves: [Set::EMPTY; 2], len }).into(),
            known: FxHashMap::default(),
            unions: FxHashMap::default(),
        }
    }

    pub fn single(&mut self, member: Value) -> Set {
        (0..self.bits).fold(Set::LEAF, |rest, bit| {
            self.join(if member.as_u32() >> bit & 1 == 0 { [rest, Set::EMPTY] } else { [Set::EMPTY, rest] })
        })
    }

    pub fn union(&mut self, a: Set, b: Set) -> Set {
        if a == b || b == Set::EMPTY {
            return a;
        }
        if a == Set::EMPTY {
            return b;
        }
        if let Some(&known) = self.unions.get(&[a, b]) {
            return known;
        }
        let halves = [0, 1].map(|half| self.union(self.branches[a.0].halves[half], self.branches[b.0].halves[half]));
        let union = self.join(halves);
        self.unions.insert([a, b], union);
        union
    }

    pub fn len(&self, set: Set) -> usize {
        self.branches[set.0].len
    }

    /// The earliest member of a set that has any.
    pub fn first(&self, mut set: Set) -> Value {
        Value::from_u32((0..self.bits).fold(0, |number, _| {
            let halves = self.branches[set.0].halves;
            let bit = halves[0] == Set::EMPTY;
            set = halves[usize::from(bit)];
            number << 1 | u32::from(bit)
        }))
    }

    fn join(&mut self, halves: [Set; 2]) -> Set {
        let len = self.len(halves[0]) + self.len(halves[1]);
        *self.known.entry(halves).or_insert_with(|| {
            self.branches.push(Branch { halves, len });
            Set(self.branches.len() - 1)
        })
    }
}

#[cfg(test)]
mod tests {
    use firesteel_ir::{DType, Device, TensorType};

    use super::*;

    #[test]
    fn nested_sets_share_their_branches_and_equal_ones_their_handle() {
        let (mut graph, ty) = (Graph::default(), TensorType::contiguous(DType::F32, Device::Cpu, Vec::new()));
        let values: Vec<Value> = (0..1000).map(|_| graph.add_input(ty.clone(), false)).collect();
        let mut sets = Sets::of(&graph);
        let singles: Vec<Set> = values.iter().map(|&value| sets.single(value)).collect();
        let mut suffix = Set::EMPTY;
        for (at, &single) in singles.iter().enumerate().rev() {
            suffix = sets.union(suffix, single);
            assert_eq!((sets.first(suffix), sets.len(suffix)), (values[at], values.len() - at));
        }
        assert!(sets.branches.len() < 20 * values.len());
        assert_eq!(singles.iter().fold(Set::EMPTY, |set, &single| sets.union(single, set)), suffix);
    }
}
